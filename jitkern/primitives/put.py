"""Rows stored in an array, or added to it, at places that index arrays give."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitkern.generators.jitcode import JitCode
from jitkern.graph.basic import copy, full
from jitkern.graph.constant import Constant
from jitkern.graph.primitive import Implementation, Primitive, implements
from jitkern.graph.tensor import Node, Tensor, number, record
from jitkern.primitives.binary import where
from jitkern.primitives.embedding import embedding
from jitkern.primitives.logic import equal
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import product
from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Builder

_BITS = {1: "uint8", 2: "uint16", 4: "int32", 8: "int64"}  # by item size: these keep every bit


def put(x: Tensor, indices: Sequence[Tensor], rows: Tensor, adds: bool = False) -> None:
    """Do `x[indices] = rows` in place, or `np.add.at`. The last axis of `x` is dense, and is not indexed.

    The indices are checked int64, one array for each other axis.
    """
    shape = rows.shape[:-1]
    rows = copy(rows, x.dtype) if rows.view.buffer is x.view.buffer else rows.astype(x.dtype).dense()
    record(Put(adds, x.dtype), [x, rows, *(each.broadcast_to(shape).dense() for each in indices)], [x])


@dataclass(frozen=True)
class Put(Primitive):
    """The attributes of `put`. Of the rows that are stored at one place, the last stays."""

    adds: bool
    dtype: str

    def reference(self, *arrays: Any) -> None:
        x, rows, *indices = arrays
        if self.adds:
            np.add.at(x, tuple(indices), rows)
        else:
            x[tuple(indices)] = rows

    def gradient(self, node: Node, grads: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        (x, rows, place, *others), (grad,) = node.inputs, grads
        for indices, length in zip(others, x.shape[1:-1], strict=True):
            place = place * length + indices
        table = copy(grad).reshape((product(x.shape[:-1]), x.shape[-1]))
        of_rows = embedding(table, place)
        if not self.adds:
            turns = Constant(np.arange(int(place.size))).tensor().reshape((*place.shape, 1))
            last_turns = full((table.shape[0], 1), 0, "int64")
            put(last_turns, [place], turns)
            of_rows = where(equal(embedding(last_turns, place), turns), of_rows, 0)
            put(table, [place], number(0).broadcast_to(rows.shape))
        return table.reshape(x.shape), of_rows


@implements(Put)
class GeneratedPut(Implementation[Put]):
    """On one thread, since the order of the rows matters."""

    def can_use(self) -> bool | str:
        is_wide = self.attrs.dtype in ("float32", "float64", "int32", "int64")
        return is_wide or not self.attrs.adds or f"it does not add {self.attrs.dtype}"

    def lower(self, plan: Plan) -> None:
        x, rows, *indices = self.inputs
        storage = x.dtype if self.attrs.adds else _BITS[x.itemsize]
        if x.size:
            code = PutRows(len(indices), int(x.shape[-1]), storage, self.attrs.adds)
            plan.launch(code, [x, rows, indices[0].size, *indices, *x.byte_strides[:-1]])


@dataclass(frozen=True)
class PutRows(JitCode):
    """Arguments: the array, the dense rows, their count, each axis's indices, each axis's stride."""

    axes: int
    width: int
    storage: str
    adds: bool

    def gen_code(self, b: Builder) -> None:
        x, rows, count, *rest = b.args(3 + 2 * self.axes)
        size = ITEMSIZES[self.storage]
        lanes = min(b.lanes(self.storage), 1 << (self.width.bit_length() - 1))
        whole = self.width - self.width % lanes
        with b.loop(count) as row:
            source, target = rows + row * (self.width * size), x
            for indices, stride in zip(rest[: self.axes], rest[self.axes :], strict=True):
                target += b.load_int(indices + row * 8) * stride

            def move(column: Any, taken: int | None = None) -> None:
                value = b.load(source + column * size, self.storage, lanes=lanes, count=taken)
                if self.adds:
                    value += b.load(target + column * size, self.storage, lanes=lanes, count=taken)
                b.store(target + column * size, value, self.storage, count=taken)

            with b.loop(0, whole, lanes) as column:
                move(column)
            if whole < self.width:
                move(whole, self.width - whole)
