"""Kernels that move whole rows: out of a table, back into one, and from each bag to its members."""

from dataclasses import dataclass

from jitkern.generators.jitcode import JitCode
from jitkern.generators.taps.bags import bag_bounds, divisor
from jitkern.generators.taps.columns import register_for, tiles
from jitkern.generators.taps.table import TABLE_ARGUMENTS, TableLayout, TableReader
from jitkern.runtime.sizes import Dim
from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Builder, Int, where
from jitkern.vector.dtypes import STORAGE


@dataclass(frozen=True)
class GatherRows(JitCode):
    """Arguments: a table, then the dense result. A work item is an index."""

    table: TableLayout
    dtype: str

    def gen_code(self, b: Builder) -> None:
        table, out = TableReader(b, self.table), b.arg(TABLE_ARGUMENTS)
        register, width = STORAGE[self.dtype][1], self.table.width
        with b.loop(b.begin, b.end) as position:
            index = table.index(position)
            for column, pieces in tiles(b, width, table.lanes(register), 12):
                tile = table.data + column * table.column_step
                table.prefetch(position, tile, pieces)
                row, scale = tile + index * table.row_step, table.scale(index, register, pieces[0].lanes)
                target = out + (position * width + column) * ITEMSIZES[self.dtype]
                for piece in pieces:
                    x = table.load(row, piece, register)
                    piece.store(target, x if scale is None else x * scale.low(piece.lanes), self.dtype)


@dataclass(frozen=True)
class ScatterRows(JitCode):
    """Adds dense rows into a zeroed table. A work item is a band of the table, so no two threads meet.

    Arguments: the table, its height, the rows in a band, indices, their count, values.
    A byte counts each row's additions. Whenever it wraps, the row's sum moves to a queue, which is added
    after the values in the same way. So the sum of a row that is repeated often is a tree.
    """

    width: int
    dtype: str
    index_dtype: str

    @property
    def _entry_bytes(self) -> int:
        return 8 + self.width * ITEMSIZES[self.dtype]  # of the queue: an index and a row

    def scratch_bytes(self, height: Dim, count: Dim) -> Dim:
        """The size of the counters and the queue."""
        return height + 4 + count // 255 * self._entry_bytes

    def gen_code(self, b: Builder) -> None:
        table, height, band, indices, count, values = b.args(6)
        size, lanes = ITEMSIZES[self.dtype], b.lanes(self.dtype)
        low, high = (b.begin * band).min(height), (b.end * band).min(height)
        span = high - low
        fill_with_zeros(b, table, low * self.width, high * self.width, self.dtype)
        fill_with_zeros(b, b.scratch + low, b.int(0), (span + 3) >> 2, "int32")
        head, tail = (b.var(b.scratch + height + 4) for _ in range(2))

        def add(index: Int, source: Int) -> None:
            row = table + index * (self.width * size)
            for column, pieces in tiles(b, self.width, lanes, 8):
                here, there = row + column * size, source + column * size
                sums = [p.load(b, here, self.dtype) + p.load(b, there, self.dtype) for p in pieces]
                for piece, total in zip(pieces, sums, strict=True):
                    piece.store(here, total, self.dtype)
            additions = b.load_int(b.scratch + index, "uint8") + 1
            b.store_int(b.scratch + index, additions, "uint8")
            with b.if_(additions == 256, rare=True):
                b.store_int(tail, index)
                with b.loop(0, self.width, lanes) as first:
                    total = b.load(row + first * size, self.dtype, count=self.width - first)
                    b.store(tail + 8 + first * size, total, count=self.width - first)
                    b.store(row + first * size, b.zeros(self.dtype), count=self.width - first)
                tail.set(tail + self._entry_bytes)

        with b.loop(count) as position:
            index = b.load_int(indices + position * ITEMSIZES[self.index_dtype], self.index_dtype)
            with b.if_((index - low).below(span)):
                add(index, values + position * (self.width * size))
        with b.while_(lambda: head < tail):
            add(b.load_int(head), head + 8)
            head.set(head + self._entry_bytes)


@dataclass(frozen=True)
class SpreadBags(JitCode):
    """Gives each row its share of its bag's gradient. For "max", the first largest row gets all of it.

    Arguments, all dense: offsets, bag length, row count, the bags' gradient, the result, rows, their maxima.
    """

    width: int
    mode: str
    dtype: str
    offset_dtype: str | None

    def gen_code(self, b: Builder) -> None:
        *bags, total, grad, out, rows, maxima = b.args(7)
        dtype, register, size = self.dtype, register_for(self.dtype), ITEMSIZES[self.dtype]
        with b.loop(b.begin, b.end) as bag:
            start, stop = bag_bounds(b, bag, self.offset_dtype, bags, total)
            by = divisor(stop - start, self.mode, register)
            for column, pieces in tiles(b, self.width, b.lanes(register), 8 if b.avx512 else 4):
                here = (bag * self.width + column) * size
                shares = [piece.load(b, grad + here, dtype) for piece in pieces]
                shares = [b.var(share if by is None else share / by.low(share.lanes)) for share in shares]
                with b.loop(start, stop) as row:
                    there = (row * self.width + column) * size
                    for piece, share in zip(pieces, shares, strict=True):
                        if self.mode != "max":
                            piece.store(out + there, share, dtype)
                            continue
                        x = piece.load(b, rows + there, dtype)
                        wins = (x == piece.load(b, maxima + here, dtype)) | x.is_nan()
                        piece.store(out + there, where(wins, share, 0.0), dtype)
                        share.set(where(wins, 0.0, share))


def fill_with_zeros(b: Builder, array: Int, start: Int, stop: Int, dtype: str) -> None:
    """Zero the elements of an array from `start` to `stop`."""
    size, lanes = ITEMSIZES[dtype], b.lanes(dtype)
    with b.loop(start, stop - (lanes - 1), lanes) as element:
        b.store(array + element * size, b.zeros(dtype))
    with b.if_(element < stop):
        b.store(array + element * size, b.zeros(dtype), count=stop - element)
