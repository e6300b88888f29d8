"""Loops over strided arrays: element-wise work, reductions, and several passes over each row.

`statements` become `phases`; `launch` splits them where they are long, lays out a `nest`, and has `kernel`
generate it in one of three `layouts`.
"""
