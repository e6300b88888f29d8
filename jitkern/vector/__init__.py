"""The ISA-neutral language that kernels are written in. docs/vector.md is its reference."""

from jitkern.vector.builder import Builder
from jitkern.vector.dot import dot_bfloat16, dot_bytes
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

__all__ = [
    "Builder",
    "Condition",
    "Int",
    "IntLike",
    "Mask",
    "Vec",
    "VecLike",
    "deinterleave",
    "dot_bfloat16",
    "dot_bytes",
    "fma",
    "fms",
    "fnma",
    "fnms",
    "halves",
    "interleave",
    "join",
    "lookup",
    "maximum",
    "minimum",
    "permute",
    "permute2",
    "raw_max",
    "raw_min",
    "reduce",
    "reduce_each",
    "select",
    "transpose",
    "where",
]
