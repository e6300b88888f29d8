"""The steps that `matmul`, `linear` and the other layers multiply matrices with."""
