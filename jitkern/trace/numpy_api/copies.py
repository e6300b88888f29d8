"""NumPy's functions that copy elements into a new arrangement."""

import math
from collections import Counter
from typing import Any

import numpy as np

from jitkern import lazy
from jitkern.graph import basic
from jitkern.graph.arguments import lift
from jitkern.graph.checks import axis_index, choice, dtype_argument, has_ndim, integer
from jitkern.graph.tensor import Tensor
from jitkern.primitives.shared.define import check_integers
from jitkern.primitives.shared.indices import check_indices, positions
from jitkern.runtime.views import FLOATS
from jitkern.trace.errors import unsupported, updates_plain_array
from jitkern.trace.numpy_api import indexing, jk, views
from jitkern.trace.numpy_api.indexing import along
from jitkern.trace.numpy_api.views import integers


def copy(a: Tensor, order: str = "K") -> Tensor:
    orders = {"K": a.view.order, "C": None, "F": range(a.ndim)[::-1]}
    return basic.copy(a, None, orders[choice("order", order, "KCF")])


def astype(a: Tensor, dtype: Any, *, copy: bool = True) -> Tensor:
    name = dtype_argument("dtype", dtype)
    return basic.copy(a, name, a.view.order) if copy else a.astype(name)


def full_like(a: Tensor, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Tensor:
    sizes = a.shape if shape is None else views.sizes("shape", shape, 0)
    name = a.dtype if dtype is None else dtype_argument("dtype", dtype)
    order = a.view.order if len(sizes) == a.ndim else None
    value = lift("fill_value", fill_value)
    check_integers(name, value)
    return basic.copy(value.broadcast_to(sizes), name, order)


def zeros_like(a: Tensor, dtype: Any = None, *, shape: Any = None) -> Tensor:
    return full_like(a, 0, dtype, shape=shape)


def ones_like(a: Tensor, dtype: Any = None, *, shape: Any = None) -> Tensor:
    return full_like(a, 1, dtype, shape=shape)


empty_like = zeros_like


def _tensors(arrays: Any) -> list[Tensor]:
    items = views.unstack(arrays) if isinstance(arrays, Tensor) else arrays
    return [x.astype(x.dtype) for x in (lift("arrays", item) for item in items)]  # numbers are not weak here


def concatenate(arrays: Any, axis: int | None = 0) -> Any:
    return jk.concat(_tensors(arrays), axis)


def append(a: Tensor, values: Any, axis: int | None = None) -> Any:
    return concatenate([a, values], axis)


def stack(arrays: Any, axis: int = 0) -> Any:
    return jk.concat([views.expand_dims(x, axis) for x in _tensors(arrays)], axis)


def vstack(arrays: Any) -> Any:
    return jk.concat([views.atleast_2d(x) for x in _tensors(arrays)])


def hstack(arrays: Any) -> Any:
    tensors = [views.atleast_1d(x) for x in _tensors(arrays)]
    return jk.concat(tensors, min(tensors[0].ndim - 1, 1))


def dstack(arrays: Any) -> Any:
    return jk.concat([views.atleast_3d(x) for x in _tensors(arrays)], 2)


def column_stack(arrays: Any) -> Any:
    return jk.concat([x if x.ndim > 1 else x.reshape((x.size, 1)) for x in _tensors(arrays)], 1)


def roll(a: Tensor, shift: Any, axis: Any = None) -> Tensor:
    if axis is None:
        return roll(views.ravel(a), sum(integers("shift", shift)), 0).reshape(a.shape)
    counts: Counter[int] = Counter()
    for count, each in np.broadcast(integers("shift", shift), integers("axis", axis)):
        counts[axis_index("axis", each, a.ndim)] += int(count)
    rolled: Tensor = lazy.load("jitkern.trace.numpy_api.borders").roll(a, counts)
    return rolled


def _in_c_order(a: Tensor) -> Tensor:
    """Return an array that is about to be repeated, transposed once if it would be for each repetition."""
    return a if a.view.order == tuple(range(a.ndim)) else basic.copy(a)


def repeat(a: Tensor, repeats: Any, axis: int | None = None) -> Tensor:
    counts = integers("repeats", repeats, 0)
    a, axis = indexing.with_axis(a, axis)
    if len(counts) != 1:
        return along(a, axis, np.arange(int(a.shape[axis])).repeat(counts))
    before, after = a.shape[: axis + 1], a.shape[axis + 1 :]
    a = views.expand_dims(_in_c_order(a), axis + 1)
    repeated = basic.copy(a.broadcast_to((*before, *counts, *after)))
    return repeated.reshape((*before[:-1], before[-1] * counts[0], *after))


def tile(a: Tensor, reps: Any) -> Tensor:
    counts = integers("reps", reps, 0)
    if a.ndim > 1 and counts and 1 < counts[-1] <= 4 and 1 < a.shape[-1] <= 16:
        # Short rows move faster when they are joined than when they are broadcast.
        a, counts = jk.concat([_in_c_order(a)] * counts[-1], -1), [*counts[:-1], 1]
    sizes = [1] * (len(counts) - a.ndim) + list(a.shape)
    pairs = list(zip([1] * (a.ndim - len(counts)) + counts, sizes, strict=True))
    a = _in_c_order(a).reshape([length for size in sizes for length in (1, size)])
    tiled = basic.copy(a.broadcast_to([length for pair in pairs for length in pair]))
    return tiled.reshape([count * size for count, size in pairs])


def meshgrid(*arrays: Tensor, indexing: str = "xy") -> tuple[Tensor, ...]:
    lines = [x.reshape((x.size, *[1] * (len(arrays) - 1 - axis))) for axis, x in enumerate(arrays)]
    is_swapped = choice("indexing", indexing, ("xy", "ij")) == "xy" and len(arrays) > 1
    return tuple(basic.copy(x.move_axis(0, 1) if is_swapped else x) for x in views.broadcast_arrays(*lines))


def pad(a: Tensor, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    if mode == "constant" or not a.ndim:
        return jk.pad(a, pad_width, constant_values)
    if mode not in ("edge", "reflect", "symmetric", "wrap"):
        raise unsupported(f"np.pad with mode {mode!r}")
    return lazy.load("jitkern.trace.numpy_api.borders").pad_from_inside(a, pad_width, mode)


def take(a: Tensor, indices: Tensor, axis: int | None = None, *, mode: str = "raise") -> Tensor:
    a, axis = indexing.with_axis(a, axis)
    if choice("mode", mode, ("raise", "wrap", "clip")) != "raise":
        length = a.shape[axis]
        indices = indices if indices.dtype in FLOATS else indices.astype("int64")  # floats are refused below
        indices = jk.remainder(indices, length) if mode == "wrap" else jk.clip(indices, 0, length - 1)
    is_inner = axis > 0 and a.view.order == tuple(range(a.ndim))
    if not is_inner or (a.view.strides[axis] == 1 and indices.size >= a.shape[axis]):
        return along(a, axis, indices)  # which moves whole rows, if need be after a transpose
    flat = indices.reshape([indices.size if each == axis else 1 for each in range(a.ndim)])
    return take_along_axis(a, flat, axis).reshape((*a.shape[:axis], *indices.shape, *a.shape[axis + 1 :]))


def take_along_axis(a: Tensor, indices: Tensor, axis: int | None = -1) -> Tensor:
    a, axis = indexing.with_axis(a, axis)
    has_ndim("indices", indices, a.ndim)
    taken: Tensor = indexing.by_arrays().take_along(a, axis, indexing.index_array(indices, a.shape[axis]))
    return taken


def put_along_axis(a: Any, indices: Tensor, values: Tensor, axis: int) -> None:
    if not isinstance(a, Tensor):
        raise updates_plain_array()
    has_ndim("indices", indices, a.ndim)
    check_integers(a.dtype, values)
    axis = axis_index("axis", axis, a.ndim)
    indexing.by_arrays().put_along(a, axis, indexing.index_array(indices, a.shape[axis]), values)


def unravel_index(indices: Tensor, shape: Any) -> tuple[Tensor, ...]:
    sizes = integers("shape", shape, 1)
    flat = check_indices("indices", indices, math.prod(sizes)).astype("int64")
    steps = (math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
    return tuple(
        jk.remainder(jk.floor_divide(flat, step), size) for step, size in zip(steps, sizes, strict=True)
    )


def _above_diagonal(a: Tensor, k: int) -> Any:
    if not a.ndim:
        raise ValueError("the operand of np.tril or np.triu must have an axis, not shape ()")
    shape = a.shape * 2 if a.ndim == 1 else a.shape
    return positions(shape, -1) > positions(shape, -2) + k


def tril(a: Tensor, k: int = 0) -> Any:
    return jk.where(_above_diagonal(a, k), False, a)


def triu(a: Tensor, k: int = 0) -> Any:
    return jk.where(_above_diagonal(a, k - 1), a, False)


def diag(a: Tensor, k: int = 0) -> Tensor:
    has_ndim("the operand of np.diag", a, 1, 2)
    if a.ndim == 2:
        return views.diagonal(a, k)
    result = basic.full([a.size + abs(integer("k", k))] * 2, 0, a.dtype)
    copyto(views.diagonal(result, k), a)
    return result


def copyto(a: Tensor, src: Any) -> None:
    indexing.write(a, ..., src)


def fill_diagonal(a: Tensor, val: Any) -> None:
    has_ndim("the operand of np.fill_diagonal", a, 2)
    copyto(views.diagonal(a), val)
