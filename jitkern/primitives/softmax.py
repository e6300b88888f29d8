"""Softmax and its logarithm, along any axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitkern.generators.formula import Operation
from jitkern.graph.basic import float_dtype, map_elements, reduce
from jitkern.graph.checks import Flag, axis_index
from jitkern.graph.function import public
from jitkern.graph.primitive import Composition, Primitive, implements
from jitkern.graph.tensor import Node, Tensor, apply
from jitkern.primitives import eltwise
from jitkern.primitives.reduction import widened
from jitkern.reference import normalization as reference
from jitkern.runtime.views import Array
from jitkern.vector import math

_EXP = Operation("exp", np.exp, math.exp_below_maximum, cost=10)


@dataclass(frozen=True)
class Softmax(Primitive):
    """The attributes of `softmax`, or with `log` of `log_softmax`. Its kernel is called as `kernel(x)`."""

    axis: int = -1
    log: Flag = False
    dtype: str = "float32"

    def reference(self, *arrays: Array) -> Array:
        return reference.softmax(arrays[0], self.axis, self.log)

    def gradient(self, node: Node, grads: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        y, grad, axes = widened(node.outputs[0]), widened(grads[0]), [self.axis]
        if self.log:
            return [grad - eltwise.exp(y) * reduce("sum", grad, axes)]
        return [y * (grad - reduce("sum", grad * y, axes))]

    def call(self, *tensors: Any, **named: Any) -> Any:
        return (log_softmax if self.log else softmax)(*tensors, axis=self.axis, **named)

    def example(self) -> tuple[Array, ...]:
        ndim = max(2, self.axis + 1, -self.axis)
        return (self.example_array(*[2] * (ndim - 2), 8, 200),)


@implements(Softmax)
class InThreePasses(Composition[Softmax]):
    """The maximum, the sum and the result, which fuse into one kernel."""

    def expand(self, *tensors: Tensor) -> Tensor:
        x, axes = widened(tensors[0]), [self.attrs.axis]
        shifted = x - reduce("fmax", x, axes)  # a NaN that this skips still reaches the sum
        powers = map_elements(_EXP, shifted)
        total = reduce("sum", powers, axes)
        return shifted - eltwise.log(total) if self.attrs.log else powers * eltwise.reciprocal(total)


def _softmax(x: Tensor, axis: int, log: bool) -> Tensor:
    if not x.ndim:
        return _softmax(x.reshape([1]), axis, log).reshape([])
    attrs = Softmax(axis_index("axis", axis, x.ndim), log, float_dtype(x))
    return apply(attrs, [x], x.shape, attrs.dtype, x.view.order)


@public(static=["axis"])
def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """Return exp(x), scaled to add up to 1 along an axis."""
    return _softmax(x, axis, log=False)


@public(static=["axis"])
def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """Return the logarithm of `softmax`, which stays finite where that underflows."""
    return _softmax(x, axis, log=True)
