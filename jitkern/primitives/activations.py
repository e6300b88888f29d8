"""The activation functions of neural networks, and the attributes of every function of one operand.

A derivative takes the gradient `g` of the result `y`, then the operands.
"""

from dataclasses import dataclass
from math import pi
from typing import Any

import numpy as np

from jitkern import vector
from jitkern.generators.formula import Operation
from jitkern.graph.checks import choice
from jitkern.graph.function import public
from jitkern.graph.primitive import Primitive
from jitkern.graph.tensor import Tensor
from jitkern.primitives.binary import clip, where
from jitkern.primitives.eltwise import erf, exp, expm1, tanh
from jitkern.primitives.shared.define import UNARY, OneOf, define, like_numpy
from jitkern.reference import eltwise as reference
from jitkern.runtime.views import Array
from jitkern.vector import Vec, math, raw_max, raw_min

# Beyond this, every smooth activation is straight. Derivatives hold x within it, to keep clear of inf * 0.
_STRAIGHT = 1000.0


def _silu_derivative(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    gate = sigmoid(x)
    return g * gate * (1 + clip(x, -_STRAIGHT, _STRAIGHT) * (1 - gate))


def _mish_derivative(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    gate = tanh(softplus(x))
    return g * (gate + clip(x, -_STRAIGHT, _STRAIGHT) * sigmoid(x) * (1 - gate * gate))


def _hardsigmoid(x: Vec) -> Vec:
    return raw_min(6.0, raw_max(0.0, x + 3.0)) * (1 / 6)


sigmoid = define(
    reference.sigmoid, math.sigmoid, lambda g, y, x: g * y * (1 - y), "Return 1 / (1 + e^-x).", cost=16
)
silu = define(reference.silu, math.silu, _silu_derivative, "Return x * sigmoid(x).", cost=17)
mish = define(reference.mish, math.mish, _mish_derivative, "Return x * tanh(softplus(x)).", cost=22)
softplus = define(
    reference.softplus, math.softplus, lambda g, y, x: g * sigmoid(x), "Return log(1 + e^x).", cost=30
)
log_sigmoid = define(
    reference.log_sigmoid,
    math.log_sigmoid,
    lambda g, y, x: g * sigmoid(-x),
    "Return log(sigmoid(x)).",
    cost=30,
)
hardsigmoid = define(
    reference.hardsigmoid,
    _hardsigmoid,
    lambda g, y, x: where(abs(x) < 3, g * (1 / 6), 0.0),
    "Return (x + 3) / 6, held between 0 and 1.",
    cost=4,
)
hardswish = define(
    reference.hardswish,
    lambda x: raw_max(-3.0, x) * _hardsigmoid(x),
    lambda g, y, x: where(x <= -3, 0.0, where(x < 3, g * (x * (1 / 3) + 0.5), g)),
    "Return x * hardsigmoid(x).",
    cost=6,
)

_RELU = Operation(
    "relu", reference.relu, lambda x: raw_max(0, x), lambda g, y, x: (where(y > 0, g, 0.0),), integers=True
)
_LEAKY_RELU = Operation(
    "leaky relu",
    reference.leaky_relu,
    lambda x, slope: vector.where(x < 0, x * slope, x),
    lambda g, y, x, slope: (where(x > 0, g, g * slope), where(x > 0, 0.0, g * x)),
    cost=2,
    integers=True,
)


@public()
def relu(x: Tensor, slope: Any = 0.0) -> Tensor:
    """Return `x` where it is positive, and `slope * x` elsewhere. NaN stays NaN."""
    if not slope.within(0, 0):
        return like_numpy(_LEAKY_RELU, x, slope, ufunc=np.power)
    return x if x.dtype == "bool" else like_numpy(_RELU, x, ufunc=np.positive)


@public()
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    """Return `relu` with one slope, or with one for each channel, which is axis 1."""
    channels = x.shape[1] if x.ndim > 1 else 1
    if weight.size == 1:
        slope = weight.reshape(())
    elif weight.shape == (channels,):
        slope = weight.reshape((channels, *[1] * (x.ndim - 2)))
    else:
        raise ValueError(
            f"weight must have shape (1,) or ({channels},) for x of shape {x.shape}, not {weight.shape}"
        )
    return like_numpy(_LEAKY_RELU, x, slope, ufunc=np.power)


_ELU = Operation(
    "elu",
    reference.elu,
    math.elu,
    lambda g, y, x, alpha: (where(x > 0, g, g * alpha * exp(x)), where(x > 0, 0.0, g * expm1(x))),
    cost=18,
)


@public()
def elu(x: Tensor, alpha: Any = 1.0) -> Tensor:
    """Return `x` where it is positive, and `alpha * (e^x - 1)` elsewhere."""
    return like_numpy(_ELU, x, alpha)


def _gelu_derivative(g: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
    x = clip(x, -40.0, 40.0)
    return (g * (0.5 + 0.5 * erf(x * 0.5**0.5) + x * exp(-0.5 * x * x) * (2 * pi) ** -0.5),)


def _gelu_tanh_derivative(g: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
    x = clip(x, -30.0, 30.0)
    linear, square = x * (2 * (2 / pi) ** 0.5), x * x
    gate = sigmoid(linear * (1 + 0.044715 * square))
    return (g * gate * (1 + (1 - gate) * linear * (1 + 3 * 0.044715 * square)),)


_GELUS = {
    "none": Operation("gelu", reference.gelu, math.gelu, _gelu_derivative, cost=18),
    "tanh": Operation("gelu tanh", reference.gelu_tanh, math.gelu_tanh, _gelu_tanh_derivative, cost=22),
}


@public(static=("approximate",))
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """Return `x` times the normal distribution function, or its approximation by "tanh"."""
    return like_numpy(_GELUS[choice("approximate", approximate, list(_GELUS))], x)


@dataclass(frozen=True)
class Eltwise(OneOf):
    """The attributes of a function of one array, such as "relu". Its kernel is called as that is."""

    functions = UNARY | {"relu": relu, "elu": elu, "gelu": gelu, "clip": clip}
    function: str = "relu"
    dtype: str = "float32"

    def example(self) -> tuple[Array | float, ...]:
        return self.example_array(1000), *((0, 1) if self.function == "clip" else ())


@dataclass(frozen=True)
class Prelu(Primitive):
    """The attributes of `prelu`. Its kernel is called as `kernel(x, weight)`."""

    dtype: str = "float32"

    def call(self, *tensors: Any, **named: Any) -> Any:
        return prelu(*tensors, **named)

    def example(self) -> tuple[Array, ...]:
        return self.example_array(2, 8, 100), self.example_array(8)
