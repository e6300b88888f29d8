"""Rows stored in an array, or added to it, at places that index arrays give."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitkern.generators.kernel import Kernel, Passed
from jitkern.generators.pieces import vectors
from jitkern.graph.basic import copy, full
from jitkern.graph.constant import Constant
from jitkern.graph.primitive import Implementation, Primitive, implements
from jitkern.graph.tensor import Node, Tensor, broadcast_shapes, record
from jitkern.primitives.binary import where
from jitkern.primitives.embedding import COPIED_AS, embedding
from jitkern.primitives.logic import equal
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import product
from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Builder, Int


def put(x: Tensor, indices: Sequence[Tensor], rows: Tensor, adds: bool = False) -> None:
    """Do `x[indices] = rows` in place, or `np.add.at`. The last axis of `x` is dense, and is not indexed.

    The indices are checked int64, one array for each other axis. They broadcast, and the rows to them.
    """
    are_dense = rows.shape[-1] == 1 or rows.view.strides[-1] == 1
    is_ready = are_dense and rows.dtype == x.dtype and rows.view.buffer is not x.view.buffer
    record(Put(adds, x.dtype), [x, rows if is_ready else copy(rows, x.dtype), *indices], [x])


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
            put(table, [place], full(rows.shape[-1:], 0, table.dtype))
        return table.reshape(x.shape), of_rows


@implements(Put)
class GeneratedPut(Implementation[Put]):
    """On one thread, since the order of the rows matters."""

    def can_use(self) -> bool | str:
        is_wide = self.attrs.dtype in ("float32", "float64", "int32", "int64")
        return is_wide or not self.attrs.adds or f"it does not add {self.attrs.dtype}"

    def lower(self, plan: Plan) -> None:
        x, rows, *indices = self.inputs
        shape = broadcast_shapes(*(each.shape for each in indices))
        sources = [rows.broadcast_to((*shape, x.shape[-1])), *(each.broadcast_to(shape) for each in indices)]
        steps = tuple(tuple(view.byte_strides[axis] for view in sources) for axis in range(len(shape)))
        storage = x.dtype if self.attrs.adds else COPIED_AS[x.itemsize]
        if x.size:
            cost = product(shape) * (2 + x.shape[-1] // 16)
            layout = x, x.byte_strides[:-1], tuple(sources), shape, steps
            PutRows(int(x.shape[-1]), storage, self.attrs.adds, *layout).launch(plan, work=1, cost=cost)


@dataclass(frozen=True)
class PutRows(Kernel):
    """Walks the rows and the indices together, in C order."""

    width: int
    storage: str
    adds: bool
    x: Passed
    strides: Passed  # of the indexed axes
    sources: Passed  # the rows, and each axis's indices
    lengths: Passed  # of the loops
    steps: Passed  # of each loop, through each source

    def emit(self, b: Builder) -> None:
        sources = self.sources
        with ExitStack() as loops:
            for length, steps in zip(self.lengths, self.steps, strict=True):
                turn = loops.enter_context(b.loop(length))
                sources = [source + turn * step for source, step in zip(sources, steps, strict=True)]
            row, *indices = sources
            offsets = (b.load_int(at) * stride for at, stride in zip(indices, self.strides, strict=True))
            self._put_row(b, row, sum(offsets, self.x))

    def _put_row(self, b: Builder, source: Int, target: Int) -> None:
        size = ITEMSIZES[self.storage]
        lanes = min(b.lanes(self.storage), 1 << (self.width.bit_length() - 1))
        for column, count in vectors(b, self.width, lanes):
            value = b.load(source + column * size, self.storage, lanes=lanes, count=count)
            if self.adds:
                value += b.load(target + column * size, self.storage, lanes=lanes, count=count)
            b.store(target + column * size, value, self.storage, count=count)
