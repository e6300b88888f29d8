"""A runtime x86-64 JIT for NumPy arrays."""
