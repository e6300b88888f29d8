"""The two primitives that most others are composed of, and that fuse: maps and reductions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from jitkern.generators.formula import COPY, Operation
from jitkern.graph.primitive import Primitive
from jitkern.graph.tensor import Node, Tensor, apply, broadcast_shapes, number, record
from jitkern.runtime.sizes import Dim, Shape
from jitkern.runtime.views import FLOATS, HALF_FLOATS, Array, dtype_name, numpy_dtype


@dataclass(frozen=True)
class Map(Primitive):
    """An element-wise operation. Its inputs broadcast to the output, and are first converted to `dtypes`."""

    operation: Operation
    dtypes: tuple[str, ...]

    def reference(self, *arrays: Array) -> Any:
        operands = zip(arrays, self.dtypes, strict=True)
        return self.operation.reference(*(x.astype(computed_as(dtype), copy=False) for x, dtype in operands))

    def gradient(self, node: Node, grads: Sequence[Tensor | None], wanted: Sequence[bool]) -> Sequence[Any]:
        if self.operation.derivative is None:
            raise TypeError(f"{self.operation.name} has no gradient")
        result: Sequence[Any] = self.operation.derivative(grads[0], node.outputs[0], *node.inputs)
        return result

    def __str__(self) -> str:
        return self.operation.name


@dataclass(frozen=True)
class Reduce(Primitive):
    """A "sum", "prod", "max", "min" or "argmax" over `axes`, which stay in the output with length 1.

    "fmax" is a quicker maximum, which passes over NaN.
    """

    operation: str
    axes: tuple[int, ...]
    dtype: str

    def reference(self, *arrays: Array) -> Any:
        (x,) = arrays
        if self.operation == "argmax":
            return np.argmax(x, axis=self.axes[0], keepdims=True)
        if self.operation == "fmax":
            return np.fmax.reduce(x, axis=self.axes, keepdims=True, initial=-np.inf)
        wide = "float64" if self.dtype in FLOATS else self.dtype
        options = {"dtype": wide} if self.operation in ("sum", "prod") else {}
        return getattr(np, self.operation)(x, axis=self.axes, keepdims=True, **options)

    def gradient(self, node: Node, grads: Sequence[Tensor | None], wanted: Sequence[bool]) -> Sequence[Any]:
        (x,), (result,), (grad,) = node.inputs, node.outputs, grads
        if grad is None or self.operation == "argmax":
            return [None]
        if self.operation == "sum":
            return [grad.broadcast_to(x.shape)]
        if self.operation == "prod":  # the product of the others, which a division misses at a zero
            is_zero = (abs(x) <= 0).astype(x.dtype)
            nonzero = x + is_zero
            only_zero = (reduce("sum", is_zero, self.axes) <= is_zero).astype(x.dtype)
            return [grad * reduce("prod", nonzero, self.axes) / nonzero * only_zero]
        is_extreme = (x <= result if self.operation == "min" else x >= result).astype(grad.dtype)
        return [is_extreme * (grad / reduce("sum", is_extreme, self.axes))]  # ties share it

    def __str__(self) -> str:
        return f"{self.operation} over {self.axes}"


def computed_as(dtype: str) -> str:
    """Return the dtype in which arithmetic on `dtype` is done."""
    return "float32" if dtype in HALF_FLOATS else dtype


def summed_as(dtype: str) -> str:
    """Return the dtype that NumPy gives a sum or a product of `dtype`."""
    if dtype in FLOATS:
        return dtype
    return "uint64" if dtype.startswith("uint") else "int64"


def promote(*tensors: Tensor | None) -> str:
    """Return the common dtype, by the rules of NumPy 2."""
    return _promote(tuple((tensor.dtype, tensor.weak) for tensor in tensors if tensor is not None))


@cache
def _promote(kinds: tuple[tuple[str, bool], ...]) -> str:
    strong = {dtype for dtype, weak in kinds if not weak}
    if "bfloat16" in strong:  # it promotes as float16 does, and the two meet in float32
        common = _promote(tuple(("float16" if dtype == "bfloat16" else dtype, weak) for dtype, weak in kinds))
        if common != "float16":
            return common
        return "float32" if "float16" in strong else "bfloat16"
    return dtype_name(np.result_type(*(promotes_as(dtype, weak) for dtype, weak in kinds)))


def promotes_as(dtype: str, weak: bool) -> Any:
    """Return what `np.result_type` takes for a tensor: its dtype, or a Python number if it is weak."""
    return numpy_dtype(dtype).type(0).item() if weak else numpy_dtype(dtype)


def are_bytes(a: Tensor, b: Tensor) -> bool:
    """Tell whether these are uint8 or int8 by int8, whose products are exact in int32."""
    return a.dtype in ("uint8", "int8") and b.dtype == "int8"


def float_dtype(*tensors: Tensor | None) -> str:
    """Return the dtype of a function that needs floats: the common one, or float64 for integers."""
    common = promote(*tensors)
    return common if common in FLOATS else "float64"


def map_elements(
    operation: Operation, *operands: Tensor, dtypes: Sequence[str] | None = None, result: str | None = None
) -> Tensor:
    """Record an element-wise operation. Its operands and result have their common dtype unless given."""
    shape = broadcast_shapes(*(operand.shape for operand in operands))
    dtypes = (promote(*operands),) * len(operands) if dtypes is None else tuple(dtypes)
    output = apply(Map(operation, dtypes), operands, shape, result or dtypes[-1], _order(shape, operands))
    output.weak = all(operand.weak for operand in operands)
    return output


def reduce(operation: str, x: Tensor, axes: Sequence[int], result: str | None = None) -> Tensor:
    """Record a reduction that keeps its axes, with length 1. Of no elements, it is the neutral one."""
    axes = tuple(sorted(axis % x.ndim for axis in axes))
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    result = result or ("int64" if operation == "argmax" else x.dtype)
    if any(x.shape[axis] == 0 for axis in axes):
        return full(shape, {"sum": 0, "prod": 1, "min": np.inf}.get(operation, -np.inf), result)
    dtype = x.dtype if operation == "argmax" else result
    return apply(Reduce(operation, axes, dtype), [x], shape, result, x.view.order)


def copy(x: Tensor, dtype: str | None = None, order: Sequence[int] | None = None) -> Tensor:
    """Return a dense copy, in C order by default."""
    return apply(Map(COPY, (dtype or x.dtype,)), [x], x.shape, dtype or x.dtype, order)


def cast(x: Tensor, dtype: str) -> Tensor:
    """Return `x` as `dtype`, as NumPy's `astype` converts."""
    return x if x.dtype == dtype and not x.weak else copy(x, dtype, x.view.order)


def dense(x: Tensor, order: Sequence[int] | None = None) -> Tensor:
    """Return `x`, or a copy if it has gaps or is not in `order`."""
    return x if x.view.is_dense(order) else copy(x, None, order)


def full(shape: Sequence[Dim], value: float, dtype: str, order: Sequence[int] | None = None) -> Tensor:
    """Return a new tensor with one value everywhere."""
    return apply(Map(COPY, (dtype,)), [number(value)], shape, dtype, order)


def assign(target: Tensor, value: Tensor) -> None:
    """Store `value`, broadcast and converted, in the memory of `target`. Later reads see it."""
    source = value.view.broadcast_to(target.shape)
    if source.buffer is target.view.buffer and not source.same_elements(target.view):
        value = copy(value, None, value.view.order)
    record(Map(COPY, (target.dtype,)), [value], [target])


def _order(shape: Shape, operands: Sequence[Tensor]) -> tuple[int, ...] | None:
    """Return the memory order of the first operand that spans the whole result."""
    return next((operand.view.order for operand in operands if operand.shape == shape), None)
