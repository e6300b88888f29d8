"""Transcendental functions of float32 and float64 vectors, written once for every instruction set.

They are within 4 ULP over the whole range (gelu and mish have bounds of their own), treat NaN and infinity
as NumPy does, and compute each lane from that lane alone.
"""

# Every import here is an export.
# mypy: implicit-reexport
# ruff: noqa: F401
from jitkern.vector.math.activation import (
    elu,
    erf,
    gelu,
    gelu_tanh,
    log_sigmoid,
    mish,
    sigmoid,
    silu,
    softplus,
)
from jitkern.vector.math.division import floor_divide, quick_division, remainder
from jitkern.vector.math.exponential import (
    cosh,
    exp,
    exp2,
    exp_below_maximum,
    exp_nonpositive,
    expm1,
    sinh,
    tanh,
)
from jitkern.vector.math.logarithm import arccosh, arcsinh, arctanh, log, log1p, log2, log10, logaddexp
from jitkern.vector.math.powers import cbrt, hypot, integer_power, power, rsqrt
from jitkern.vector.math.trigonometry import arccos, arcsin, arctan, arctan2, cos, sin, tan
