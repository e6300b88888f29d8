"""Dense copies: in another memory order, another dtype, quantized, or broadcast."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any

import numpy as np

from jitkern.generators.formula import Operation
from jitkern.graph import basic
from jitkern.graph.checks import Check, choice, dtype_argument
from jitkern.graph.function import public
from jitkern.graph.lengths import size_argument
from jitkern.graph.primitive import Composition, Primitive, implements
from jitkern.graph.tensor import Node, Tensor, apply, broadcast_shapes, number
from jitkern.reference import movement
from jitkern.runtime.sizes import Dim
from jitkern.runtime.views import FLOATS, HALF_FLOATS, INTEGERS, Array, numpy_dtype
from jitkern.vector import convert
from jitkern.vector.dtypes import STORAGE

_PAST_FLOAT32 = {"float64", "int32", "uint32", "int64", "uint64"}  # the dtypes that it cannot hold

QUANTIZE = Operation("quantize", movement.quantize, lambda x, scale, zero: (x / scale).round() + zero, cost=6)
DEQUANTIZE = Operation("dequantize", movement.dequantize, lambda x, scale, zero: (x - zero) * scale, cost=2)


@cache
def _rounding_to_odd(dtype: str) -> Operation:
    vector = lambda x: convert.to_float32_for_narrowing(x, dtype)  # noqa: E731
    return Operation("round_to_odd", movement.round_to_odd, vector, cost=5, integers=True)


@cache
def _saturation(dtype: str) -> Operation:
    vector = (lambda x: convert.saturate(x, dtype)) if dtype in STORAGE else None
    name = f"saturate_{dtype}"
    return Operation(name, lambda x: movement.saturate(x, dtype), vector, cost=5, integers=True)


@public(static=["dtype", "order"])
def reorder(
    x: Tensor,
    *,
    dtype: Any = None,
    order: str = "C",
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
) -> Tensor:
    """Return a dense copy of `x` as `dtype`, in `order`: "C", "F" or "channels_last".

    Conversion rounds to nearest even. Integers saturate, and NaN becomes 0 in them. With `scale` or
    `zero_point`, which broadcast to `x`, floats are quantized as `round(x / scale) + zero_point`, and
    integers are dequantized (to float32 by default) as `(x - zero_point) * scale`.
    """
    scaled = scale is not None or zero_point is not None
    default = "float32" if scaled and x.dtype in INTEGERS else x.dtype
    target = default if dtype is None else dtype_argument("dtype", dtype)
    attrs = Reorder(x.dtype, target, order)
    if scaled:
        scale = number(1) if scale is None else scale
        zero_point = number(0) if zero_point is None else zero_point
        _check_quantizing(x, target, scale, zero_point)
    return apply(attrs, [x, scale, zero_point], x.shape, target, _axes_in(order, x))


@public()
def copy(x: Tensor) -> Tensor:
    """Return a dense copy of `x`, in its own memory order."""
    return basic.copy(x, None, x.view.order)


@public(static=["shape"])
def broadcast_to(x: Tensor, shape: Dim | Sequence[Dim]) -> Tensor:
    """Return `x` repeated to fill `shape`, as a dense and writable array in C order."""
    sizes = shape if isinstance(shape, Sequence) else [shape]
    return basic.copy(x.broadcast_to([size_argument("shape", size, 0) for size in sizes]))


@dataclass(frozen=True)
class Reorder(Primitive):
    """A dense copy of `dtype` elements as `target` (by default the same), in a memory order."""

    dtype: str = "float32"
    target: str | None = None
    order: Annotated[str, Check(choice, choices=("C", "F", "channels_last"))] = "C"

    def __post_init__(self) -> None:
        super().__post_init__()
        target = self.dtype if self.target is None else dtype_argument("target", self.target)
        object.__setattr__(self, "target", target)

    @property
    def scaled_in(self) -> str:
        """The dtype in which a scale is applied: one that holds both sides' values."""
        return "float64" if {self.dtype, self.target} & _PAST_FLOAT32 else "float32"

    def reference(self, *arrays: Any) -> Array:
        x, scale, zero_point = arrays
        if scale is not None:
            function = movement.dequantize if self.dtype in INTEGERS else movement.quantize
            x = function(*(each.astype(self.scaled_in) for each in (x, scale, zero_point)))
        return movement.convert(x, numpy_dtype(self.target or self.dtype))

    def gradient(self, node: Node, grads: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        (x, scale, zero_point), (grad,) = node.inputs, grads
        if scale is None:
            return grad, None, None
        if self.dtype not in INTEGERS:
            raise TypeError("quantizing has no gradient")
        return None, grad * (basic.cast(x, grad.dtype) - zero_point), -grad * scale

    def call(self, *tensors: Any, **named: Any) -> Tensor:
        return reorder(*tensors, dtype=self.target, order=self.order, **named)

    def example(self) -> tuple[Array]:
        return (self.example_array(2, 16, 16),)


@implements(Reorder)
class Converted(Composition[Reorder]):
    """Element-wise conversion. The copy into the result's order fuses with it, or transposes."""

    def expand(self, *tensors: Any) -> Tensor:
        x, scale, zero_point = tensors
        target = self.outputs[0].dtype
        if scale is not None:
            operation = DEQUANTIZE if x.dtype in INTEGERS else QUANTIZE
            x = basic.map_elements(operation, x, scale, zero_point, dtypes=[self.attrs.scaled_in] * 3)
        if target in INTEGERS and not np.can_cast(numpy_dtype(x.dtype), target):
            return basic.map_elements(_saturation(target), x, dtypes=[x.dtype], result=target)
        if target in HALF_FLOATS and x.dtype in _PAST_FLOAT32:
            return basic.map_elements(_rounding_to_odd(target), x, dtypes=[x.dtype], result="float32")
        result: Tensor = x
        return result


def _axes_in(order: str, x: Tensor) -> Sequence[int]:
    if order == "channels_last" and x.ndim < 2:
        raise ValueError(f"order 'channels_last' needs the axes (N, C, ...), not shape {x.shape}")
    return {"C": range(x.ndim), "F": range(x.ndim)[::-1], "channels_last": (0, *range(2, x.ndim), 1)}[order]


def _check_quantizing(x: Tensor, target: str, scale: Tensor, zero_point: Tensor) -> None:
    if not any(a in INTEGERS and b in FLOATS for a, b in ((x.dtype, target), (target, x.dtype))):
        raise TypeError(
            f"scale and zero_point convert between a float and an integer dtype, not {x.dtype} and {target}"
        )
    for name, tensor in (("scale", scale), ("zero_point", zero_point)):
        if broadcast_shapes(tensor.shape, x.shape) != x.shape:
            raise ValueError(f"{name} has shape {tensor.shape}, which does not broadcast to {x.shape}")
    if scale.within(math.ulp(0.0), sys.float_info.max) is False:
        raise ValueError(f"scale must be positive and finite, not {scale.value_now}")
