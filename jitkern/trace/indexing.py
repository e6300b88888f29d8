"""NumPy's indexing, on tensors."""

import operator
from typing import Any, NamedTuple

import numpy as np

from jitkern.graph.arguments import lift
from jitkern.graph.basic import assign, copy
from jitkern.graph.tensor import Tensor
from jitkern.primitives.shared.define import check_integers
from jitkern.primitives.shared.indices import check_indices
from jitkern.runtime.sizes import Dim, product
from jitkern.runtime.views import INTEGERS
from jitkern.trace.errors import needs_value, unsupported
from jitkern.trace.library import jk


class _Selection(NamedTuple):
    """What a key selects."""

    view: Tensor  # after the integers, slices and new axes
    arrays: dict[int, Tensor]  # the index array for some axes of that view
    position: int  # where the axes of the index arrays go in the result


def read(x: Tensor, key: Any) -> Tensor:
    """Return `x[key]`: a view, unless the key holds arrays or selects one element."""
    items = _items(key)
    if any(isinstance(item, Tensor) and item.dtype == "bool" for item in items):
        raise unsupported("selecting by a mask", "the result's shape would depend on the data; use np.where")
    view, arrays, position = _select(x, items)
    if arrays:
        return gather(view, arrays, position)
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
    target, arrays, _ = _select(x, items)
    if arrays:
        raise unsupported("assigning through an index array", "use np.where, or jk.sgd with rows")
    while value.ndim > target.ndim and value.shape[0] == 1:
        value = value.reshape(value.shape[1:])
    if not value.view.same_elements(target.view):  # as it is after `x[key] += y`
        assign(target, value if value.weak and not value.ndim else value.broadcast_to(target.shape))


def gather(x: Tensor, arrays: dict[int, Tensor], position: int) -> Tensor:
    """Index some axes by arrays that broadcast together. Their shape goes at `position` in the result."""
    rest = [axis for axis in range(x.ndim) if axis not in arrays]
    flat = None
    for axis, indices in arrays.items():
        indices = _from_front(indices, x.shape[axis])
        flat = indices if flat is None else flat * x.shape[axis] + indices
    assert flat is not None
    kept = [x.shape[axis] for axis in rest]
    table = x.transpose([*arrays, *rest]).reshape((product(x.shape[axis] for axis in arrays), product(kept)))
    rows: Tensor = jk.embedding(table, flat.reshape((flat.size,))).reshape((*flat.shape, *kept))
    others = range(flat.ndim, rows.ndim)
    return rows.transpose([*others[:position], *range(flat.ndim), *others[position:]])


def _from_front(indices: Tensor, length: Dim) -> Tensor:
    """Return checked indices, with the negative ones counted from the end."""
    if indices.dtype not in INTEGERS and indices.size:
        raise IndexError(f"an index array must hold integers, not {indices.dtype}")
    indices = indices.astype("int64")
    wraps = jk.logical_and(indices < 0, indices >= -length)
    return check_indices("index", jk.where(wraps, indices + length, indices), length)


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
            arrays[len(shape)] = item
            shape.append(x.shape[axis])
        else:
            picks.append((place, len(shape)))
            x = x.narrow(axis, _position(item, axis, int(x.shape[axis])), 1)
        axis += 1
    are_adjacent = bool(picks) and picks[-1][0] - picks[0][0] == len(picks) - 1
    return _Selection(x.reshape((*shape, *x.shape[axis:])), arrays, picks[0][1] if are_adjacent else 0)


def _sliced(x: Tensor, axis: int, item: slice) -> Tensor:
    if any(isinstance(bound, Tensor) for bound in (item.start, item.stop, item.step)):
        raise needs_value("slice at")
    if item == slice(None):
        return x
    span = range(*item.indices(int(x.shape[axis])))
    return x.narrow(axis, span.start if span else 0, len(span), span.step if len(span) > 1 else 1)


def _position(item: Any, axis: int, length: int) -> int:
    if not hasattr(item, "__index__"):
        raise IndexError(f"an index must be an integer, a slice, None, ... or an integer array, not {item!r}")
    if not -length <= operator.index(item) < length:
        raise IndexError(f"index {item} is out of bounds for axis {axis} with size {length}")
    return operator.index(item) % length
