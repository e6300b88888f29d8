"""NumPy's functions that arrange elements, on tensors and under NumPy's names and signatures."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from jitkern.graph import basic
from jitkern.graph.arguments import lift
from jitkern.graph.checks import axis_index, choice, dtype_argument, integer
from jitkern.graph.tensor import Tensor, broadcast_shapes
from jitkern.trace import indexing
from jitkern.trace.errors import needs_value, unsupported
from jitkern.trace.library import jk

__all__ = [
    *("array_split", "astype", "atleast_1d", "atleast_2d", "broadcast_arrays", "broadcast_to"),
    *("column_stack", "concatenate", "copy", "copyto", "empty_like", "expand_dims", "flip", "full_like"),
    *("hstack", "matrix_transpose", "moveaxis", "ones_like", "pad", "ravel", "repeat", "reshape", "roll"),
    *("split", "squeeze", "stack", "swapaxes", "take", "take_along_axis", "tile", "transpose", "tril"),
    *("triu", "unstack", "vstack", "zeros_like"),
    *("append", "diagonal", "fliplr", "flipud"),
]


def _integers(name: str, value: Any, low: int | None = None) -> list[int]:
    items = value if isinstance(value, Sequence) or getattr(value, "shape", ()) != () else [value]
    if isinstance(value, Tensor) or any(isinstance(item, Tensor) for item in items):
        raise needs_value(f"take {name} from")
    return [integer(name, item, low) for item in items]


def _axes(value: Any, ndim: int) -> list[int]:
    axes = [axis_index("axis", axis, ndim) for axis in _integers("axis", value)]
    if len(set(axes)) < len(axes):
        raise ValueError(f"an axis is repeated in {value}")
    return axes


def _tensors(arrays: Any) -> list[Tensor]:
    items = unstack(arrays) if isinstance(arrays, Tensor) else arrays
    return [x.astype(x.dtype) for x in (lift("arrays", item) for item in items)]  # numbers are not weak here


def along(x: Tensor, axis: int, key: Any) -> Tensor:
    """Index one axis."""
    return indexing.read(x, (*[slice(None)] * axis_index("axis", axis, x.ndim), key))


def reshape(a: Tensor, shape: Any, order: str = "C") -> Tensor:
    sizes = _integers("shape", shape, -1)
    if sizes.count(-1) > 1:
        raise ValueError(f"shape can have only one unknown length, not {shape}")
    if choice("order", order, "CF") == "F":
        return a.transpose().reshape(sizes[::-1]).transpose()
    return a.reshape(sizes)


def ravel(a: Tensor, order: str = "C") -> Tensor:
    return reshape(a, -1, order).dense()


def transpose(a: Tensor, axes: Any = None) -> Tensor:
    if axes is not None and len(_axes(axes, a.ndim)) != a.ndim:
        raise ValueError(f"axes {axes} do not match an array of shape {a.shape}")
    return a.transpose(None if axes is None else _axes(axes, a.ndim))


def swapaxes(a: Tensor, axis1: int, axis2: int) -> Tensor:
    first, second = axis_index("axis1", axis1, a.ndim), axis_index("axis2", axis2, a.ndim)
    return a.transpose([{first: second, second: first}.get(axis, axis) for axis in range(a.ndim)])


def matrix_transpose(a: Tensor) -> Tensor:
    return swapaxes(a, -1, -2)


def moveaxis(a: Tensor, source: Any, destination: Any) -> Tensor:
    moved = dict(zip(_axes(destination, a.ndim), _axes(source, a.ndim), strict=True))
    others = (axis for axis in range(a.ndim) if axis not in moved.values())
    return a.transpose([moved[place] if place in moved else next(others) for place in range(a.ndim)])


def expand_dims(a: Tensor, axis: Any) -> Tensor:
    ndim = a.ndim + len(_integers("axis", axis))
    new, sizes = _axes(axis, ndim), iter(a.shape)
    return a.reshape([1 if place in new else next(sizes) for place in range(ndim)])


def squeeze(a: Tensor, axis: Any = None) -> Tensor:
    axes = [i for i, size in enumerate(a.shape) if size == 1] if axis is None else _axes(axis, a.ndim)
    if any(a.shape[i] != 1 for i in axes):
        raise ValueError(f"cannot squeeze axis {axis} of shape {a.shape}: its length is not 1")
    return a.reshape([size for i, size in enumerate(a.shape) if i not in axes])


def _at_least(a: Tensor, ndim: int) -> Tensor:
    return a.reshape((*[1] * (ndim - a.ndim), *a.shape))


def atleast_1d(a: Tensor) -> Tensor:
    return _at_least(a, 1)


def atleast_2d(a: Tensor) -> Tensor:
    return _at_least(a, 2)


def broadcast_to(a: Tensor, shape: Any) -> Tensor:
    return a.broadcast_to(_integers("shape", shape, 0))


def broadcast_arrays(*arrays: Any) -> tuple[Tensor, ...]:
    tensors = _tensors(arrays)
    return tuple(x.broadcast_to(broadcast_shapes(*(x.shape for x in tensors))) for x in tensors)


def flip(a: Tensor, axis: Any = None) -> Tensor:
    for flipped in range(a.ndim) if axis is None else _axes(axis, a.ndim):
        a = along(a, flipped, slice(None, None, -1))
    return a


def flipud(a: Tensor) -> Tensor:
    return flip(a, 0)


def fliplr(a: Tensor) -> Tensor:
    return flip(a, 1)


def copy(a: Tensor, order: str = "K") -> Tensor:
    orders = {"K": a.view.order, "C": None, "F": range(a.ndim)[::-1]}
    return basic.copy(a, None, orders[choice("order", order, "KCF")])


def astype(a: Tensor, dtype: Any, *, copy: bool = True) -> Tensor:
    name = dtype_argument("dtype", dtype)
    return basic.copy(a, name, a.view.order) if copy else a.astype(name)


def copyto(a: Tensor, src: Any) -> None:
    indexing.write(a, ..., src)


def full_like(a: Tensor, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Tensor:
    sizes = a.shape if shape is None else _integers("shape", shape, 0)
    name = a.dtype if dtype is None else dtype_argument("dtype", dtype)
    order = a.view.order if len(sizes) == a.ndim else None
    return basic.copy(lift("fill_value", fill_value).broadcast_to(sizes), name, order)


def zeros_like(a: Tensor, dtype: Any = None, *, shape: Any = None) -> Tensor:
    return full_like(a, 0, dtype, shape=shape)


def ones_like(a: Tensor, dtype: Any = None, *, shape: Any = None) -> Tensor:
    return full_like(a, 1, dtype, shape=shape)


empty_like = zeros_like


def concatenate(arrays: Any, axis: int | None = 0) -> Any:
    return jk.concat(_tensors(arrays), axis)


def append(a: Tensor, values: Any, axis: int | None = None) -> Any:
    return concatenate([a, values], axis)


def stack(arrays: Any, axis: int = 0) -> Any:
    return jk.concat([expand_dims(x, axis) for x in _tensors(arrays)], axis)


def vstack(arrays: Any) -> Any:
    return jk.concat([atleast_2d(x) for x in _tensors(arrays)])


def hstack(arrays: Any) -> Any:
    tensors = [atleast_1d(x) for x in _tensors(arrays)]
    return jk.concat(tensors, min(tensors[0].ndim - 1, 1))


def column_stack(arrays: Any) -> Any:
    return jk.concat([x if x.ndim > 1 else x.reshape((x.size, 1)) for x in _tensors(arrays)], 1)


def unstack(a: Tensor, axis: int = 0) -> tuple[Tensor, ...]:
    return tuple(along(a, axis, index) for index in range(a.shape[axis_index("axis", axis, a.ndim)]))


def array_split(a: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    cuts = _integers("indices_or_sections", indices_or_sections)
    if hasattr(indices_or_sections, "__index__") and not getattr(indices_or_sections, "ndim", 0):
        each, extra = divmod(int(a.shape[axis]), integer("sections", cuts[0], 1))
        cuts = [part * each + min(part, extra) for part in range(1, cuts[0])]
    return [along(a, axis, slice(start, stop)) for start, stop in pairwise([0, *cuts, None])]


def split(a: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    parts = array_split(a, indices_or_sections, axis)
    if not hasattr(indices_or_sections, "__len__") and a.shape[axis] % len(parts):
        raise ValueError(f"axis {axis} of shape {a.shape} does not split into {len(parts)} equal parts")
    return parts


def roll(a: Tensor, shift: Any, axis: Any = None) -> Tensor:
    if axis is None:
        return roll(ravel(a), sum(_integers("shift", shift)), 0).reshape(a.shape)
    shifts, axes = _integers("shift", shift), _integers("axis", axis)
    if len(shifts) == 1:
        shifts *= len(axes)
    elif len(axes) == 1:
        axes *= len(shifts)
    for count, rolled in zip(shifts, axes, strict=True):
        head, tail = array_split(a, [-count % max(int(a.shape[rolled]), 1)], rolled)
        a = jk.concat([tail, head], rolled)
    return a


def repeat(a: Tensor, repeats: Any, axis: int | None = None) -> Tensor:
    count, *more = _integers("repeats", repeats, 0)
    if more:
        raise unsupported("np.repeat with a count for each element")
    a, axis = (ravel(a), 0) if axis is None else (a, axis_index("axis", axis, a.ndim))
    before, after = a.shape[: axis + 1], a.shape[axis + 1 :]
    repeated = basic.copy(expand_dims(a, axis + 1).broadcast_to((*before, count, *after)))
    return repeated.reshape((*before[:-1], before[-1] * count, *after))


def tile(a: Tensor, reps: Any) -> Tensor:
    counts = _integers("reps", reps, 0)
    a = _at_least(a, len(counts))
    pairs = list(zip([1] * (a.ndim - len(counts)) + counts, a.shape, strict=True))
    tiled = expand_dims(a, range(0, 2 * a.ndim, 2)).broadcast_to([size for pair in pairs for size in pair])
    return basic.copy(tiled).reshape([count * size for count, size in pairs])


def pad(a: Tensor, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    if mode != "constant":
        raise unsupported(f"np.pad with mode {mode!r}")
    return jk.pad(a, pad_width, constant_values)


def take(a: Tensor, indices: Any, axis: int | None = None) -> Tensor:
    indices = lift("indices", indices)
    return along(ravel(a), 0, indices) if axis is None else along(a, axis, indices)


def _positions(a: Tensor, axis: int) -> Tensor:
    """Return 0, 1, 2... along one axis of `a`, ready to broadcast."""
    positions: Tensor = jk.constant(list(range(a.shape[axis]))).tensor().astype("int64")
    return positions.reshape((-1, *[1] * (a.ndim - 1 - axis % a.ndim)))


def take_along_axis(a: Tensor, indices: Any, axis: int | None = -1) -> Tensor:
    a, axis = (ravel(a), 0) if axis is None else (a, axis_index("axis", axis, a.ndim))
    indices = lift("indices", indices)
    if indices.ndim != a.ndim:
        raise ValueError(f"indices must have as many axes as shape {a.shape}, not shape {indices.shape}")
    return indexing.gather(a, {i: indices if i == axis else _positions(a, i) for i in range(a.ndim)}, 0)


def diagonal(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    offset = integer("offset", offset)
    a = moveaxis(a, (axis1, axis2), (-2, -1))
    rows, columns = map(int, a.shape[-2:])
    count = max(min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    start = (offset if offset >= 0 else -offset * columns) if count else 0
    return copy(a.reshape((*a.shape[:-2], rows * columns)).narrow(-1, start, count, columns + 1))


def tril(a: Tensor, k: int = 0) -> Any:
    a = a.broadcast_to(a.shape * 2) if a.ndim == 1 else a
    return jk.where(_positions(a, -1) <= _positions(a, -2) + k, a, False)


def triu(a: Tensor, k: int = 0) -> Any:
    a = a.broadcast_to(a.shape * 2) if a.ndim == 1 else a
    return jk.where(_positions(a, -1) >= _positions(a, -2) + k, a, False)
