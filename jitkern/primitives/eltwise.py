"""Element-wise functions of one operand that NumPy also has, with `rsqrt` and `erf`.

A derivative takes the gradient `g` of the result `y`, then the operand.
"""

import operator
from math import log as ln
from math import pi

import numpy as np

from jitkern import vector
from jitkern.generators.formula import Operation
from jitkern.graph.basic import copy
from jitkern.graph.tensor import Tensor
from jitkern.primitives.binary import hypot, minimum
from jitkern.primitives.shared.define import Elementwise, define, like_numpy
from jitkern.reference import eltwise as reference
from jitkern.runtime.views import FLOATS
from jitkern.vector import Vec, math


def _sign(x: Vec) -> Vec:
    if not x.is_float:
        return x.max(-1).min(1)
    return vector.where(x > 0, 1, vector.where(x < 0, -1, operator.abs(x)))


def _reciprocal(x: Vec) -> Vec:
    if x.is_float:
        return 1.0 / x
    lowest = 1 << (8 * x.itemsize - 1)  # what NumPy's conversion makes of infinity
    return vector.where(x == 0, lowest, vector.where(operator.abs(x) == 1, x, 0))


def _magnitude(operation: Operation, x: Tensor) -> Tensor:
    return copy(x, None, x.view.order) if x.dtype.startswith(("bool", "uint")) else like_numpy(operation, x)


def _by_sign(operation: Operation, x: Tensor) -> Tensor:
    return minimum(x, 1) if x.dtype.startswith("uint") else like_numpy(operation, x)


def _unless_whole(operation: Operation, x: Tensor) -> Tensor:
    gives_floats = x.dtype in FLOATS or (x.dtype, operation.name) == ("bool", "round")  # as in NumPy
    return like_numpy(operation, x) if gives_floats else copy(x, None, x.view.order)


def _flat(g: Tensor, y: Tensor, x: Tensor) -> None:
    """The derivative of steps, which pass no gradient on."""


abs = define(np.abs, operator.abs, lambda g, y, x: g * sign(x), "Return |x|.", name="abs", record=_magnitude)
negative = define(np.negative, operator.neg, lambda g, y, x: -g, "Return -x.")
sign: Elementwise = define(np.sign, _sign, _flat, "Return -1, 0, 1 or NaN.", cost=5, record=_by_sign)
square = define(np.square, lambda x: x * x, lambda g, y, x: g * (x + x), "Return x^2.")
reciprocal = define(np.reciprocal, _reciprocal, lambda g, y, x: -g * y * y, "Return 1 / x.", cost=6)
sqrt = define(np.sqrt, Vec.sqrt, lambda g, y, x: g / (y + y), "Return the square root.", cost=12)
rsqrt = define(
    reference.rsqrt, math.rsqrt, lambda g, y, x: -0.5 * g * y * y * y, "Return 1 / sqrt(x).", cost=8
)
cbrt = define(np.cbrt, math.cbrt, lambda g, y, x: g / (3 * y * y), "Return the cube root.", cost=24)

round = define(
    np.rint, Vec.round, _flat, "Round to a whole number, ties to even.", name="round", record=_unless_whole
)
rint = define(np.rint, Vec.round, _flat, "Round to a whole number, ties to even, as a float.")
floor = define(np.floor, Vec.floor, _flat, "Round down.", record=_unless_whole)
ceil = define(np.ceil, Vec.ceil, _flat, "Round up.", record=_unless_whole)
trunc = define(np.trunc, Vec.trunc, _flat, "Round towards zero.", record=_unless_whole)

exp = define(np.exp, math.exp, lambda g, y, x: g * y, "Return e^x.", cost=12)
exp2 = define(np.exp2, math.exp2, lambda g, y, x: g * y * ln(2), "Return 2^x.", cost=12)
expm1 = define(np.expm1, math.expm1, lambda g, y, x: g * exp(x), "Return e^x - 1.", cost=18)
log = define(np.log, math.log, lambda g, y, x: g / x, "Return the natural logarithm.", cost=16)
log2 = define(np.log2, math.log2, lambda g, y, x: g / (x * ln(2)), "Return the binary logarithm.", cost=18)
log10 = define(np.log10, math.log10, lambda g, y, x: g / (x * ln(10)), "Return log base 10.", cost=20)
log1p = define(np.log1p, math.log1p, lambda g, y, x: g / (1 + x), "Return log(1 + x).", cost=20)

sin = define(np.sin, math.sin, lambda g, y, x: g * cos(x), "Return the sine.", cost=18)
cos: Elementwise = define(np.cos, math.cos, lambda g, y, x: -g * sin(x), "Return the cosine.", cost=18)
tan = define(np.tan, math.tan, lambda g, y, x: g * (1 + y * y), "Return the tangent.", cost=25)
arcsin = define(
    np.arcsin, math.arcsin, lambda g, y, x: g * rsqrt((1 - x) * (1 + x)), "Return the inverse sine.", cost=20
)
arccos = define(
    np.arccos,
    math.arccos,
    lambda g, y, x: -g * rsqrt((1 - x) * (1 + x)),
    "Return the inverse cosine.",
    cost=20,
)
arctan = define(
    np.arctan, math.arctan, lambda g, y, x: g / (1 + x * x), "Return the inverse tangent.", cost=22
)

sinh = define(np.sinh, math.sinh, lambda g, y, x: g * cosh(x), "Return the hyperbolic sine.", cost=28)
cosh: Elementwise = define(
    np.cosh, math.cosh, lambda g, y, x: g * sinh(x), "Return the hyperbolic cosine.", cost=20
)
tanh = define(np.tanh, math.tanh, lambda g, y, x: g * (1 - y * y), "Return the hyperbolic tangent.", cost=16)
arcsinh = define(
    np.arcsinh, math.arcsinh, lambda g, y, x: g / hypot(x, 1), "Return the inverse of sinh.", cost=50
)
arccosh = define(
    np.arccosh,
    math.arccosh,
    lambda g, y, x: g * rsqrt(x - 1) * rsqrt(x + 1),
    "Return the inverse of cosh.",
    cost=45,
)
arctanh = define(
    np.arctanh, math.arctanh, lambda g, y, x: g / ((1 - x) * (1 + x)), "Return the inverse of tanh.", cost=32
)

erf = define(
    reference.erf,
    math.erf,
    lambda g, y, x: g * exp(-x * x) * (2 / pi**0.5),
    "Return the error function.",
    cost=17,
)
