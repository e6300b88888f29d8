"""Loops over strided arrays: element-wise work, reductions, and several passes over each row.

`statements` become `phases` on a `nest` of loops, which `split` cuts where a reduction is long or narrow.
`launch` tunes each `kernel`, and picks one of three layouts for it: `across`, `along` or `packed`.
"""
