"""Loops over strided arrays: element-wise work, reductions, and several passes over each row.

`statements` become `phases`, which `split` cuts where a reduction is long. `launch` lays out a `nest`,
and has `kernel` generate it in one of three layouts: `across`, `along` or `packed`.
"""
