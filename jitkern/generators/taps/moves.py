"""Kernels that move whole rows: out of a table, back into one, and from each bag to its members."""

from dataclasses import dataclass

from jitkern.generators.kernel import Kernel, Passed
from jitkern.generators.taps.bags import Bags
from jitkern.generators.taps.columns import Flat, tiles
from jitkern.generators.taps.table import Table
from jitkern.generators.taps.winners import take_winners
from jitkern.runtime.sizes import Dim
from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Builder, Int, Vec, fma


@dataclass(frozen=True)
class GatherRows(Kernel):
    """Copies the rows that a table's indices pick. A work item is an index."""

    table: Table
    out: Flat

    def emit(self, b: Builder) -> None:
        table, scales, register = self.table, self.table.scales, self.out.register
        with b.loop(b.begin, b.end) as position:
            index = table.index(position)
            scale = b.broadcast(scales.at(index), scales.dtype, register) if scales else None
            for column, pieces in tiles(b, table.width, table.lanes(b.lanes(register)), 12):
                tile = table.data + column * table.column_step
                table.prefetch(position, tile, pieces)
                row, first = tile + index * table.row_step, position * table.width + column
                for piece in pieces:
                    x = table.load(row, piece, register)
                    self.out.store(first, piece, x if scale is None else x * scale.low(piece.lanes))


@dataclass(frozen=True)
class ScatterRows(Kernel):
    """Adds each bag's row of `values` into a zeroed table, at each of its indices but `padding`.

    A work item is a `band` of the table, so no two threads meet.
    A byte counts each row's additions. Whenever it wraps, the row's sum moves to a queue, which is added
    after the values in the same way. So the sum of a row that is repeated often is a tree.
    """

    table: Flat
    height: Passed
    width: int
    band: Passed
    values: Passed
    bags: Bags
    indices: Flat
    weights: Flat | None
    padding: Passed

    @property
    def _row_bytes(self) -> int:
        return self.width * ITEMSIZES[self.table.dtype]

    @property
    def scratch_bytes(self) -> Dim:
        """The size of the counters, and of the queue, whose entries are an index and a row."""
        size: Dim = self.height + 4 + self.bags.total // 255 * (8 + self._row_bytes)
        return size

    def emit(self, b: Builder) -> None:
        table, width, dtype = self.table, self.width, self.table.dtype
        low, high = ((item * self.band).min(self.height) for item in (b.begin, b.end))
        span, lanes = high - low, b.lanes(dtype)
        table.clear(low * width, high * width)
        Flat(b.scratch + low, "int32").clear(b.int(0), (span + 3) >> 2)
        head, tail = (b.var(b.scratch + self.height + 4) for _ in range(2))

        def add(index: Int, source: Int, weight: Vec | None = None) -> None:
            row, values = Flat(table.at(index * width), dtype), Flat(source, dtype)
            for column, pieces in tiles(b, width, lanes, 8):
                terms = [(values.load(column, piece), row.load(column, piece)) for piece in pieces]
                sums = [old + x if weight is None else fma(x, weight.low(x.lanes), old) for x, old in terms]
                for piece, total in zip(pieces, sums, strict=True):
                    row.store(column, piece, total)
            additions = b.load_int(b.scratch + index, "uint8") + 1
            b.store_int(b.scratch + index, additions, "uint8")
            with b.if_(additions == 256, rare=True):
                b.store_int(tail, index)
                for column, (piece,) in tiles(b, width, lanes, 1):
                    Flat(tail + 8, dtype).store(column, piece, row.load(column, piece))
                row.clear(b.int(0), b.int(width))
                tail.set(tail + 8 + self._row_bytes)

        with b.loop(self.bags.count) as bag:
            source = self.values + bag * self._row_bytes
            with b.loop(*self.bags.bounds(bag)) as position:
                index = self.indices.integer(position)
                with b.if_((index - low).below(span) & (index != self.padding)):
                    add(
                        index, source, b.broadcast(self.weights.at(position), dtype) if self.weights else None
                    )
        with b.while_(lambda: head < tail):
            add(b.load_int(head), head + 8)
            head.set(head + 8 + self._row_bytes)


@dataclass(frozen=True)
class SpreadBags(Kernel):
    """Gives each row its share of its bag's gradient. For "max", the first largest row gets all of it."""

    bags: Bags
    width: int
    grad: Flat
    out: Flat
    compared: tuple[Flat, ...]  # for "max": the rows, and each bag's maxima

    def emit(self, b: Builder) -> None:
        with b.loop(b.begin, b.end) as bag:
            start, stop = self.bags.bounds(bag)
            for column, pieces in tiles(b, self.width, b.lanes(self.out.dtype), 8 if b.avx512 else 4):
                here = bag * self.width + column
                grads = self.bags.averaged([self.grad.load(here, piece) for piece in pieces], stop - start)
                shares = [b.var(grad) for grad in grads]
                with b.loop(start, stop) as row:
                    there = row * self.width + column
                    for piece, share in zip(pieces, shares, strict=True):
                        if self.compared:
                            rows, maxima = self.compared
                            share = take_winners(share, rows.load(there, piece), maxima.load(here, piece))
                        self.out.store(there, piece, share)
