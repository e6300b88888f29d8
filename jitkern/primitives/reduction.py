"""Reductions over any axes."""

import builtins
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Annotated, Any, TypeAlias

import numpy as np

from jitkern import lazy
from jitkern.generators.formula import Operation
from jitkern.graph.arguments import lift
from jitkern.graph.basic import computed_as, float_dtype, map_elements, reduce, summed_as
from jitkern.graph.checks import Check, Flag, axis_index, choice, flag
from jitkern.graph.function import public
from jitkern.graph.primitive import Primitive
from jitkern.graph.tensor import Tensor, number, runtime_number
from jitkern.primitives import binary, eltwise, logic
from jitkern.runtime.sizes import Dim, product
from jitkern.runtime.views import FLOATS, Array
from jitkern.vector import where

AxisArgument: TypeAlias = int | Sequence[int] | None
Axes: TypeAlias = tuple[int, ...]

_SHORTEST_ARGMAX_ROW = 16  # below this, a maximum and a position for each row take as much memory as a copy

_reduction = public(static=["axis", "keepdims"])

# A shift that cancels out, so no gradient flows through it. An infinite one would turn inf - inf into NaN.
FINITE_SHIFT = Operation(
    "finite shift",
    lambda x: np.where(np.isfinite(x), x, 0),
    lambda x: where(abs(x) < inf, x, 0.0),
    lambda g, z, x: (None,),
    cost=3,
)
# A norm is flat at zero, as in PyTorch.
_ROOT = Operation(
    "sqrt", np.sqrt, lambda x: x.sqrt(), lambda g, z, x: (binary.where(z > 0, g / (z + z), 0.0),), cost=10
)


def axes_of(x: Tensor, axis: AxisArgument) -> Axes:
    """Return the axes that an `axis` argument names."""
    if axis is None:
        return tuple(range(x.ndim))
    if not x.ndim and axis in (0, -1):  # as NumPy allows
        return ()
    given = axis if isinstance(axis, tuple | list) else [axis]
    axes = tuple(sorted(axis_index("axis", each, x.ndim) for each in given))
    if len(set(axes)) != len(axes):
        raise ValueError(f"axis must not name an axis twice: {axis!r}")
    return axes


def count_of(x: Tensor, axes: Sequence[int]) -> Dim:
    """Return how many elements go into each result."""
    return product(x.shape[axis] for axis in axes)


def widened(x: Tensor) -> Tensor:
    """Return `x` as the floats that arithmetic on it uses."""
    return x.astype(computed_as(float_dtype(x)))


def average(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Return the mean of floats, keeping the axes."""
    return reduce("sum", x, axes) / runtime_number(count_of(x, axes))


def _finish(result: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    if flag("keepdims", keepdims):
        return result
    return result.reshape([size for axis, size in enumerate(result.shape) if axis not in axes])


def _accumulate(operation: str, x: Tensor, axis: AxisArgument, keepdims: bool) -> Tensor:
    axes, dtype = axes_of(x, axis), summed_as(x.dtype)
    held = "int64" if dtype == "uint64" else dtype  # the same bits, in a dtype that vectors hold
    x = x.astype(held) if x.dtype in ("uint32", "uint64") else x
    return _finish(reduce(operation, x, axes, held).astype(dtype), axes, keepdims)


def _nonempty_axes(name: str, x: Tensor, axis: AxisArgument) -> Axes:
    axes = axes_of(x, axis)
    if count_of(x, axes) == 0:
        raise ValueError(f"{name} needs at least one element, but x has shape {x.shape} and axis is {axis}")
    return axes


def _in_signed_order(x: Tensor) -> Tensor:
    """Vectors compare only signed integers, to which a flip of the top bit takes wide unsigned ones."""
    is_wide = x.dtype in ("uint32", "uint64")
    return logic.bitwise_xor(x.astype(x.dtype[1:]), -(1 << 8 * x.view.itemsize - 1)) if is_wide else x


def _extreme(name: str, x: Tensor, axis: AxisArgument, keepdims: bool) -> Tensor:
    axes = _nonempty_axes(name, x, axis)
    result = reduce(name, _in_signed_order(x), axes)
    if result.dtype != x.dtype:
        result = _in_signed_order(result.astype(x.dtype)).astype(x.dtype)  # flips it back
    return _finish(result, axes, keepdims)


@_reduction
def sum(x: Tensor, axis: AxisArgument = None, keepdims: bool = False) -> Tensor:
    """Return the sum over some axes; all of them by default."""
    return _accumulate("sum", x, axis, keepdims)


@_reduction
def prod(x: Tensor, axis: AxisArgument = None, keepdims: bool = False) -> Tensor:
    """Return the product over some axes."""
    return _accumulate("prod", x, axis, keepdims)


@_reduction
def mean(x: Tensor, axis: AxisArgument = None, keepdims: bool = False) -> Tensor:
    """Return the mean over some axes."""
    axes = axes_of(x, axis)
    return _finish(average(widened(x), axes).astype(float_dtype(x)), axes, keepdims)


@_reduction
def max(x: Tensor, axis: AxisArgument = None, keepdims: bool = False) -> Tensor:
    """Return the largest element over some axes, or NaN if there is one."""
    return _extreme("max", x, axis, keepdims)


@_reduction
def min(x: Tensor, axis: AxisArgument = None, keepdims: bool = False) -> Tensor:
    """Return the smallest element over some axes, or NaN if there is one."""
    return _extreme("min", x, axis, keepdims)


@_reduction
def argmax(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Return the position of the first maximum, or NaN, along one axis; by default in the flattened array."""
    if isinstance(axis, tuple | list):
        raise TypeError(f"axis must be an integer or None, not {axis!r}")
    axes, x = _nonempty_axes("argmax", x, axis), _in_signed_order(x)
    if len(axes) == 1:
        return _finish(reduce("argmax", x, axes), axes, keepdims)
    return _finish(_flat_argmax(x).reshape([1] * x.ndim), axes, keepdims)


def _flat_argmax(x: Tensor) -> Tensor:
    """Where flattening would copy, find each row's first maximum, and then the first row with the largest."""
    if x.view.reshape((x.size,)) is not None or x.shape[-1] < _SHORTEST_ARGMAX_ROW:
        return reduce("argmax", x.reshape([x.size]), [0])
    row = _flat_argmax(reduce("max", x, [x.ndim - 1]))
    columns = reduce("argmax", x, [-1]).reshape([-1, 1])
    column: Tensor = lazy.load("jitkern.primitives.embedding").embedding(columns, row).reshape([1])
    return row * runtime_number(x.shape[-1]) + column


@_reduction
def argmin(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Return the position of the first minimum, or NaN, along one axis; by default in the flattened array."""
    _nonempty_axes("argmin", x, axis)
    return argmax(-x if x.dtype in FLOATS else logic.invert(x), axis, keepdims)


def _variance(x: Tensor, axes: Axes, ddof: Tensor) -> Tensor:
    wide = widened(x)
    squares = reduce("sum", eltwise.square(wide - average(wide, axes)), axes)
    count = runtime_number(count_of(x, axes))
    return squares / (count if ddof.within(0, 0) else binary.maximum(count - ddof, 0).astype(wide.dtype))


@_reduction
def var(x: Tensor, axis: AxisArgument = None, keepdims: bool = False, *, ddof: Any = 0) -> Tensor:
    """Return the variance over some axes: the squared deviations, divided by their count less `ddof`."""
    axes = axes_of(x, axis)
    return _finish(_variance(x, axes, ddof).astype(float_dtype(x)), axes, keepdims)


@_reduction
def std(x: Tensor, axis: AxisArgument = None, keepdims: bool = False, *, ddof: Any = 0) -> Tensor:
    """Return the standard deviation over some axes: the square root of `var`."""
    axes = axes_of(x, axis)
    return _finish(map_elements(_ROOT, _variance(x, axes, ddof)).astype(float_dtype(x)), axes, keepdims)


@_reduction
def logsumexp(x: Tensor, axis: AxisArgument = None, keepdims: bool = False) -> Tensor:
    """Return log(sum(exp(x))) over some axes, without overflow."""
    axes, wide = axes_of(x, axis), widened(x)
    shift = map_elements(FINITE_SHIFT, reduce("fmax", wide, axes))
    result = eltwise.log(reduce("sum", eltwise.exp(wide - shift), axes)) + shift
    return _finish(result.astype(float_dtype(x)), axes, keepdims)


@public(static=["p", "axis", "keepdims"])
def norm(x: Tensor, p: Any = 2, axis: AxisArgument = None, keepdims: bool = False) -> Tensor:
    """Return the vector `p`-norm over some axes. `p` may be any number, 0 and the infinities included."""
    p = lift("p", p)
    if p.ndim or p.within(-inf, inf) is not True:
        raise ValueError("p must be a number, not NaN, and under jit not computed or held in an array")
    axes, wide = axes_of(x, axis), widened(x)
    if p.within(2, 2):
        result = map_elements(_ROOT, reduce("sum", eltwise.square(wide), axes))
    elif p.within(1, 1) or (p.within(inf, inf) and count_of(x, axes) == 0):
        result = reduce("sum", eltwise.abs(wide), axes)
    elif p.within(inf, inf) or p.within(-inf, -inf):
        result = reduce("max" if p.within(0, inf) else "min", eltwise.abs(wide), axes)
    elif p.within(0, 0):
        result = reduce("sum", logic.not_equal(wide, number(0)), axes, wide.dtype)
    else:
        literal = p.view.buffer.number
        power = (p if literal is None else runtime_number(literal)).astype(wide.dtype)
        result = reduce("sum", eltwise.abs(wide) ** power, axes) ** (1 / power)
    return _finish(result.astype(float_dtype(x)), axes, keepdims)


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    function.__name__: function
    for function in (sum, prod, mean, max, min, argmax, argmin, var, std, logsumexp, norm)
}


@dataclass(frozen=True)
class Reduction(Primitive):
    """The attributes of a reduction, such as "sum". Its kernel is called as `kernel(x)`."""

    function: Annotated[str, Check(choice, choices=list(FUNCTIONS))] = "sum"
    axis: int | Axes | None = None
    keepdims: Flag = False
    dtype: str = "float32"

    def call(self, *tensors: Any, **named: Any) -> Any:
        return FUNCTIONS[self.function](*tensors, axis=self.axis, keepdims=self.keepdims, **named)

    def example(self) -> tuple[Array, ...]:
        axes = self.axis if isinstance(self.axis, tuple) else (self.axis or 0,)
        ndim = builtins.max([2, *(axis + 1 if axis >= 0 else -axis for axis in axes)])
        return (self.example_array(*[2] * (ndim - 2), 8, 200),)
