"""Elements that are read, stored or added to at places that index arrays give.

The places form a *box*. A key says, for each axis of the array, which position every point of the box has
on it: by indices that broadcast to the box, or by the number of an axis of the box that it follows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from jitkern.generators.taps.indexed import move_indexed
from jitkern.graph.basic import copy, full
from jitkern.graph.primitive import Implementation, Primitive, implements
from jitkern.graph.tensor import Node, Tensor, apply, empty, number, record
from jitkern.primitives.bag_gradients import table_gradient
from jitkern.primitives.binary import where
from jitkern.primitives.logic import equal, logical_and
from jitkern.primitives.shared.indices import positions
from jitkern.reference import bags
from jitkern.runtime.callback import Callback
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import Dim, Shape, product
from jitkern.runtime.views import Array

Key: TypeAlias = Sequence[Tensor | int]


def take(x: Tensor, key: Key, box: Shape, order: Sequence[int] | None = None) -> Tensor:
    """Return the elements at these places, in C order by default."""
    return apply(Indexed("take", _follows(key)), [x, *_arrays(key)], box, x.dtype, order)


def put(x: Tensor, key: Key, box: Shape, values: Tensor, action: str = "put") -> None:
    """Store values, which broadcast to the box, or "add" them. Of those put at one place, the last stays."""
    *indices, values = (
        copy(each) if each.view.buffer is x.view.buffer else each
        for each in (*_arrays(key), values.astype(x.dtype))
    )
    record(Indexed(action, _follows(key)), [x, *indices, values.broadcast_to(box)], [x])


def from_front(indices: Tensor, length: Dim) -> Tensor:
    """Count negative indices from the end. Those out of range stay, for an error to name."""
    indices = indices.astype("int64")
    result: Tensor = where(logical_and(indices < 0, indices >= -length), indices + length, indices)
    return result


def _follows(key: Key) -> tuple[int | None, ...]:
    return tuple(None if isinstance(item, Tensor) else item for item in key)


def _arrays(key: Key) -> list[Tensor]:
    return [item for item in key if isinstance(item, Tensor)]


@dataclass(frozen=True)
class Indexed(Primitive):
    """A "take", "put" or "add". Its inputs are the array, the indices, and any values."""

    action: str
    follows: tuple[int | None, ...]  # None for the axes that have indices

    def key(self, indices: Sequence[Any]) -> list[Any]:
        """Return the key, given its index arrays."""
        rest = iter(indices)
        return [next(rest) if axis is None else axis for axis in self.follows]

    def check(self, x: Array, *rest: Array) -> None:
        """Raise an IndexError for an index that is out of range."""
        for item, length in zip(self.key(rest), x.shape, strict=True):
            if not isinstance(item, int):
                bags.check_indices("index", item, length, signed=True)

    def reference(self, *arrays: Array) -> Any:
        x, *rest = arrays
        self.check(*arrays)
        ndim = rest[0].ndim
        key = tuple(
            np.arange(length).reshape(-1, *[1] * (ndim - 1 - item)) if isinstance(item, int) else item
            for item, length in zip(self.key(rest), x.shape, strict=True)
        )
        if self.action == "take":
            return x[key]
        return np.add.at(x, key, rest[-1]) if self.action == "add" else x.__setitem__(key, rest[-1])

    def gradient(self, node: Node, grads: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        (x, *rest), (grad,) = node.inputs, grads
        key, box = self.key(rest), (grad if self.action == "take" else rest[-1]).shape
        if self.action == "take":
            table, rows = _as_rows(x, key, box)
            return [table_gradient(table, rows, grad.reshape((rows.size, table.shape[1]))).reshape(x.shape)]
        of_values = take(grad, key, box)
        if self.action == "put":
            of_values, grad = where(_stays(x, key, box), of_values, 0), copy(grad)
            put(grad, key, box, number(0))
        return grad, *[None] * (len(rest) - 1), of_values


def _is_whole(item: Tensor | int, key: Key) -> bool:
    """Tell whether an item follows an axis of the box along which no index changes."""
    return isinstance(item, int) and all(indices.shape[item] == 1 for indices in _arrays(key))


def _as_rows(x: Tensor, key: Key, box: Shape) -> tuple[Tensor, Tensor]:
    """Return a stand-in for `x` as a matrix of which the key picks whole rows, and the numbers of those."""
    leading, outer = x.ndim, len(box)
    while _is_whole(key[leading - 1], key) and key[leading - 1] == outer - 1:
        leading, outer = leading - 1, outer - 1
    rows = number(0)
    for item, length in zip(key[:leading], x.shape, strict=False):
        if isinstance(item, Tensor):
            rows = rows * length + from_front(item, length)
        elif length != 1:  # or else it broadcasts
            rows = rows * length + positions(box, item)
    table = empty((product(x.shape[:leading]), product(x.shape[leading:])), x.dtype)
    return table, rows.reshape(rows.shape[:outer]).broadcast_to(box[:outer]).dense()


def _stays(x: Tensor, key: Key, box: Shape) -> Any:
    """Return which of the values that are put are not overwritten by a later one."""
    whole = [item for item in key if _is_whole(item, key)]
    thin = [1 if _is_whole(item, key) else length for item, length in zip(key, x.shape, strict=True)]
    box = tuple(1 if axis in whole else length for axis, length in enumerate(box))
    turns, last_turns = positions((product(box),), 0).reshape(box), full(thin, 0, "int64")
    put(last_turns, key, box, turns)
    return equal(take(last_turns, key, box), turns)


@implements(Indexed)
class GeneratedIndexed(Implementation[Indexed]):
    """The array is read or written where it lies, whatever its strides."""

    def lower(self, plan: Plan) -> None:
        (x, *rest), action = self.inputs, self.attrs.action
        plain = self.outputs[0] if action == "take" else rest[-1]
        strides: list[Dim] = [0] * plain.ndim
        indexed = []
        for item, length, stride in zip(self.attrs.key(rest), x.shape, x.strides, strict=True):
            if isinstance(item, int):
                strides[item] = stride if length != 1 else 0
            else:
                indexed.append((item.broadcast_to(plain.shape), length, stride * x.itemsize))
        if plain.size != 0:
            table = x._replace(shape=plain.shape, strides=tuple(strides))
            move_indexed(plan, action, plain, table, indexed, Callback(self.attrs.check, self.inputs))
