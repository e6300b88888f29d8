"""NumPy's indexing, on tensors."""

import operator
from typing import Any, NamedTuple

import numpy as np

from jitkern import lazy
from jitkern.graph.arguments import lift
from jitkern.graph.basic import assign, copy
from jitkern.graph.checks import axis_index, broadcasts_to
from jitkern.graph.lengths import size_of
from jitkern.graph.tensor import Tensor, current_graph
from jitkern.primitives.shared.define import check_integers
from jitkern.primitives.shared.indices import check_signed_indices
from jitkern.runtime.sizes import Dim, Shape, Size, ceil_div, product
from jitkern.runtime.views import FLOATS, INTEGERS
from jitkern.trace.errors import needs_value, unsupported, updates_plain_array
from jitkern.trace.literals import as_length
from jitkern.trace.numpy_api import jk


class _Selection(NamedTuple):
    """What a key selects."""

    view: Tensor  # after the integers, slices and new axes
    arrays: dict[int, Tensor]  # the index array for some axes of that view
    position: int  # where the axes of the index arrays go in the result


def by_arrays() -> Any:
    """Return the module for index arrays. Most functions have none, and need not load its kernels."""
    return lazy.load("jitkern.trace.numpy_api.index_arrays")


def along(x: Tensor, axis: int, key: Any) -> Tensor:
    """Index one axis."""
    return read(x, (*[slice(None)] * axis_index("axis", axis, x.ndim), key))


def with_axis(x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """Return an array and its axis, where None stands for the only axis of the flattened array."""
    x = x.reshape((x.size,)) if axis is None or not x.ndim else x
    return x, axis_index("axis", 0 if axis is None else axis, x.ndim)


def read(x: Tensor, key: Any) -> Tensor:
    """Return `x[key]`: a view, unless the key holds arrays or selects one element."""
    items = _items(key)
    view, arrays, position = _select(x, items)
    if arrays:
        gathered: Tensor = by_arrays().gather(view, arrays, position)
        return gathered
    return view if view.ndim or any(item is ... for item in items) else copy(view)


def write(x: Tensor, key: Any, value: Any) -> None:
    """Do `x[key] = value`."""
    items, value = _items(key), lift("the assigned value", value)
    check_integers(x.dtype, value)
    if len(items) == 1 and isinstance(mask := items[0], Tensor) and mask.dtype == "bool":
        if mask.shape != x.shape[: mask.ndim]:
            raise IndexError(f"a mask of shape {mask.shape} does not match an array of shape {x.shape}")
        if value.ndim > x.ndim - mask.ndim:
            raise unsupported("assigning an array through a mask", "use np.where")
        mask = mask.reshape((*mask.shape, *[1] * (x.ndim - mask.ndim)))
        assign(x, jk.where(mask, value.astype(x.dtype), x))
        return
    target, arrays, position = _select(x, items)
    if arrays:
        by_arrays().scatter(target, arrays, position, value, "put")
    elif not value.view.same_elements(target.view):  # as it is after `x[key] += y`
        assign(target, fitted(value, target.shape) if value.ndim else value)


def add_at(x: Tensor, key: Any, value: Any) -> None:
    """Do `np.add.at(x, key, value)`."""
    if not isinstance(x, Tensor):
        raise updates_plain_array()
    (target, arrays, position), value = _select(x, _items(key)), lift("the added value", value)
    if not arrays:
        assign(target, target + value)
    elif x.dtype in INTEGERS and value.dtype in FLOATS:
        raise unsupported("np.add.at of floats to integers")
    else:
        by_arrays().scatter(target, arrays, position, value, "add")


def fitted(value: Tensor, shape: Shape) -> Tensor:
    """Return a value that is stored in an array of this shape, with as many axes."""
    padded = ((1,) * len(shape) + value.shape)[value.ndim :]
    if product(padded) != value.size or not broadcasts_to(padded, shape):
        raise ValueError(f"cannot broadcast shape {value.shape} to {shape}")
    return value.reshape(padded)


def index_array(indices: Tensor, length: Dim) -> Tensor:
    """Return an array that indexes an axis, checked."""
    if indices.dtype == "bool":
        advice = "use np.where, or np.flatnonzero(mask) for a mask that does not depend on the arguments"
        raise unsupported("selecting by a mask", advice)
    if indices.dtype not in INTEGERS and indices.size:
        raise IndexError(f"an index array must hold integers, not {indices.dtype}")
    if current_graph().has_gradients:
        indices = copy(indices)  # which the backward pass can still read if the function changes its own
    return check_signed_indices("index", indices, length)


def _items(key: Any) -> list[Any]:
    items = key if isinstance(key, tuple) else (key,)
    is_array = (list, tuple, range, np.ndarray, bool, np.bool_)
    return [
        lift("the index", list(item) if isinstance(item, range) else item)
        if isinstance(item, is_array)
        else item
        for item in items
    ]


def _select(x: Tensor, items: list[Any]) -> _Selection:
    used = sum(item is not None and item is not ... for item in items)
    if used > x.ndim:
        raise IndexError(f"{used} indices are too many for an array of shape {x.shape}")
    if sum(item is ... for item in items) > 1:
        raise IndexError("an index can only have a single ellipsis")
    shape: list[Dim] = []
    arrays: dict[int, Tensor] = {}
    picks: list[tuple[int, int]] = []  # of each integer or array: its place in the key, and in the result
    axis = 0
    for place, item in enumerate(items):
        if item is None:
            shape.append(1)
            continue
        if item is ...:
            shape += x.shape[axis : axis + x.ndim - used]
            axis += x.ndim - used
            continue
        if isinstance(item, slice):
            x = _sliced(x, axis, item)
            shape.append(x.shape[axis])
        elif isinstance(item, Tensor):
            picks.append((place, len(shape)))
            arrays[len(shape)] = index_array(item, x.shape[axis])
            shape.append(x.shape[axis])
        else:
            picks.append((place, len(shape)))
            x = x.narrow(axis, _position(item, axis, x.shape[axis]), 1)
        axis += 1
    are_adjacent = bool(picks) and picks[-1][0] - picks[0][0] == len(picks) - 1
    return _Selection(x.reshape((*shape, *x.shape[axis:])), arrays, picks[0][1] if are_adjacent else 0)


def _sliced(x: Tensor, axis: int, item: slice) -> Tensor:
    """Do what `slice.indices` does, but with lengths and bounds that may be run-time sizes."""
    length, step = x.shape[axis], 1 if item.step is None else int(_bound(item.step))
    if step == 0:
        raise ValueError("slice step cannot be zero")
    first, last = (0, length) if step > 0 else (-1, length - 1)

    def place(value: Any, default: Dim) -> Dim:
        if value is None:
            return default
        bound = _bound(value)
        return max(bound + length, first) if bound < 0 else min(bound, last)

    start, stop = map(place, (item.start, item.stop), (first, last) if step > 0 else (last, first))
    count = max(ceil_div(stop - start if step > 0 else start - stop, abs(step)), 0)
    if step == 1 and count == length:
        return x
    return x.narrow(axis, start if count else 0, count, step if count > 1 else 1)


def _bound(value: Any) -> Dim:
    if isinstance(value, Tensor) and (value := as_length(value)) is None:
        raise needs_value("slice at", "compute it from integer arguments and lengths, with + - * // %")
    return _integer(value)


def _integer(value: Any) -> Dim:
    size = size_of(value)
    return size if isinstance(size, Size) else operator.index(size)


def _position(item: Any, axis: int, length: Dim) -> Dim:
    if not hasattr(item, "__index__"):
        raise IndexError(f"an index must be an integer, a slice, None, ... or an integer array, not {item!r}")
    index = _integer(item)
    if not -length <= index < length:
        raise IndexError(f"index {index} is out of bounds for axis {axis} with size {length}")
    return index + length if index < 0 else index
