"""The ISA-neutral language that kernels are written in. docs/vector.md is its reference."""

# Every import here is an export.
# mypy: implicit-reexport
# ruff: noqa: F401
from jitkern.vector.builder import Builder
from jitkern.vector.dot import dot_bfloat16, dot_bytes, dot_words
from jitkern.vector.lanes import (
    deinterleave,
    halves,
    interleave,
    join,
    lookup,
    permute,
    permute2,
    reduce,
    reduce_each,
    transpose,
)
from jitkern.vector.mask import Mask
from jitkern.vector.scalar import Condition, Int, IntLike, select
from jitkern.vector.vec import Vec, VecLike, fma, fms, fnma, fnms, maximum, minimum, raw_max, raw_min, where
