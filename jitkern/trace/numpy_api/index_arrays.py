"""Indexing by arrays of integers, which are given by axis. Their shape goes at `position` in a result."""

import numpy as np

from jitkern.graph.tensor import Tensor, broadcast_shapes, is_constant
from jitkern.primitives.embedding import embedding
from jitkern.primitives.indexed import Key, from_front, put, take
from jitkern.runtime.sizes import Shape, product
from jitkern.runtime.views import CACHE_LINE
from jitkern.trace.numpy_api.indexing import fitted


def gather(x: Tensor, arrays: dict[int, Tensor], position: int) -> Tensor:
    """Index some axes by arrays that broadcast together."""
    key, box = _places(x, arrays)
    rest = [axis for axis in range(x.ndim) if axis not in arrays]
    picked, axes = box[: len(box) - len(rest)], [*arrays, *rest]
    # Seen as a table, `x` has a row for each position on the indexed axes.
    height, width = (product(x.shape[axis] for axis in group) for group in (arrays, rest))
    if width >= 4 and x.view.order[-1] in arrays and 4 * product(picked) >= height:
        x = x.dense(axes)  # one transpose, so that whole rows move
    is_table = x.view.transpose(axes).reshape((height, width)) is not None
    if is_table:
        x, key = x.transpose(axes), [key[axis] for axis in axes]
    if is_table and len(arrays) == 1 and (is_constant(x) or width * x.view.itemsize >= CACHE_LINE):
        rows = embedding(x.reshape((height, width)), from_front(arrays[axes[0]], height)).reshape(box)
    else:
        rows = take(x, key, box)
    result: Tensor = rows.transpose(_result_axes(len(picked), len(rest), position))
    return result


def scatter(x: Tensor, arrays: dict[int, Tensor], position: int, value: Tensor, action: str) -> None:
    """Do "put" or "add" where `gather` would read."""
    key, box = _places(x, arrays)
    others = x.ndim - len(arrays)
    axes = _result_axes(len(box) - others, others, position)
    value = fitted(value, tuple(box[axis] for axis in axes)).transpose(np.argsort(axes).tolist())
    put(x, key, box, value, action)


def take_along(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    """Return `np.take_along_axis`."""
    return take(x, *_places_along(x, axis, indices), indices.view.order)


def put_along(x: Tensor, axis: int, indices: Tensor, values: Tensor) -> None:
    """Do `np.put_along_axis`."""
    put(x, *_places_along(x, axis, indices), values)


def _places(x: Tensor, arrays: dict[int, Tensor]) -> tuple[Key, Shape]:
    """Return the key and the box for `take` or `put`: first the axes of the indices, then the others."""
    box = list(broadcast_shapes(*(indices.shape for indices in arrays.values())))
    ndim, others = len(box), (1,) * (x.ndim - len(arrays))
    key: list[Tensor | int] = []
    for axis, length in enumerate(x.shape):
        if (indices := arrays.get(axis)) is None:
            key.append(len(box))
            box.append(length)
        else:
            key.append(indices.reshape((1,) * (ndim - indices.ndim) + indices.shape + others))
    return key, tuple(box)


def _places_along(x: Tensor, axis: int, indices: Tensor) -> tuple[Key, Shape]:
    box = broadcast_shapes((*x.shape[:axis], 1, *x.shape[axis + 1 :]), indices.shape)
    return [indices if each == axis else each for each in range(x.ndim)], box


def _result_axes(picked: int, others: int, position: int) -> list[int]:
    """Return the order that moves the first `picked` axes to `position`."""
    rest = range(picked, picked + others)
    return [*rest[:position], *range(picked), *rest[position:]]
