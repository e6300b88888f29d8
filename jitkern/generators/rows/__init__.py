"""Loops over strided arrays: element-wise work, reductions, and several passes over each row.

`statements` become `phases` on a `nest` of loops, which `split` cuts where a reduction is long or narrow.
`launch` adds each `kernel` to a plan, in the layout that `tuning` picks: `across`, `along`, `packed`
or `search`. Bools and small integers can stay narrow, as `words`.
"""
