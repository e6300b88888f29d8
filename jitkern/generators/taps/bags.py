"""Pools bags of rows: the kernel under `seq_pool` and `embedding_bag`."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from jitkern.generators.jitcode import JitCode
from jitkern.generators.taps.columns import Piece, register_for, tiles
from jitkern.generators.taps.table import TABLE_ARGUMENTS, Table, TableLayout, TableReader
from jitkern.runtime.plan import Argument, Plan
from jitkern.runtime.sizes import Dim, ceil_div
from jitkern.runtime.views import ITEMSIZES, View
from jitkern.vector import Builder, Int, Vec, fma, maximum, permute, where

MODES = ("sum", "mean", "sqrt", "max")
CHAIN = 64  # additions into one register, after which blocks are added pairwise
LEVELS = 18  # blocks grow so that a bag has at most about 2 ** LEVELS of them
SHARE_ELEMENTS = 1 << 15  # a single bag is shared among threads in parts of this size


class Bags(NamedTuple):
    """How rows are grouped: by a table of offsets, or else `length` at a time."""

    offsets: View | None
    length: Dim

    @property
    def offset_dtype(self) -> str | None:
        """The part that shapes the code."""
        return None if self.offsets is None else self.offsets.dtype


def bag_bounds(
    b: Builder, bag: Int, offset_dtype: str | None, bags: list[Int], total: Int
) -> tuple[Int, Int]:
    """Return a bag's first position and one past its last. `bags` are the arguments that `Bags` became."""
    offsets, length = bags
    if offset_dtype is None:
        start = bag * length
        return start, (start + length).min(total)
    size = ITEMSIZES[offset_dtype]
    start, stop = (b.load_int(offsets + bag * size + k, offset_dtype) for k in (0, size))
    b.fail_if(total.below(stop) | stop.below(start))  # another thread may have changed them since the check
    return start, stop


def divisor(count: Int, mode: str, dtype: str) -> Vec | None:
    """Return what the sum of `count` rows is divided by."""
    if mode not in ("mean", "sqrt"):
        return None
    rows = count.b.full(count.max(1), dtype)
    return rows if mode == "mean" else rows.sqrt()


def pool_bags(
    plan: Plan,
    table: Table,
    bags: Bags,
    mode: str,
    out: View,
    weights: View | None = None,
    padding: int | None = None,
) -> None:
    """Add the steps that pool each bag into a row of `out`, leaving out the index `padding`."""
    if out.size == 0:
        return

    def launch(table: Table, bags: Bags, mode: str, out: View, weights: View | None, rows: Dim = 0) -> None:
        flags = weights is not None, padding is not None, rows != 0
        code = PoolBags(table.layout, mode, out.dtype, bags.offset_dtype, *flags)
        arguments: list[Argument] = [*table.arguments, *bags, out, weights, padding, rows]
        plan.launch(code, arguments, work=out.shape[0], cost=table.cost + out.size // 16)

    width = int(out.shape[1])
    part = max(SHARE_ELEMENTS // width, CHAIN)
    if out.shape[0] == 1 and padding is None and table.length > 2 * part:
        parts = plan.temporary((ceil_div(table.length, part), width), register_for(out.dtype))
        launch(table, Bags(None, part), "max" if mode == "max" else "sum", parts, weights)
        launch(Table(parts), Bags(None, parts.shape[0]), mode, out, None, table.length)
    else:
        launch(table, bags, mode, out, weights)


@dataclass(frozen=True)
class PoolBags(JitCode):
    """A work item is a bag. Its totals stay in registers, a tile of columns at a time."""

    table: TableLayout
    mode: str
    dtype: str
    offset_dtype: str | None
    weighted: bool
    padded: bool
    of_parts: bool  # the rows are partial results, and the last argument is how many rows made them

    def gen_code(self, b: Builder) -> None:
        _Pooler(b, self).emit()


class _Pooler:
    def __init__(self, b: Builder, code: PoolBags) -> None:
        self.b, self.code, self.table = b, code, TableReader(b, code.table)
        *self.bags, self.out, self.weights, self.padding, self.rows = b.args(TABLE_ARGUMENTS + 6)[-6:]
        self.dtype = register_for(code.dtype)
        self.lanes = self.table.lanes(self.dtype)
        self.identity = -math.inf if code.mode == "max" else 0.0
        layout = code.table
        in_order = layout.spacing == "dense" and layout.index_dtype is None
        self.rows_per_vector = max(self.lanes // layout.width, 1) if in_order else 1
        # Rows in order are best read in one pass, even if some of the totals then spill to the stack.
        in_one_pass = layout.index_dtype is None and (layout.width <= 48 * self.lanes or not b.avx512)
        most = 48 if in_one_pass else 26 if b.avx512 else 16
        self.tile_vectors = 8 if self.lanes == 1 else most
        vectors = min(ceil_div(layout.width, self.lanes), self.tile_vectors)
        self.stack = b.buffer((LEVELS + 2) * vectors * b.isa.vector_bytes)

    def emit(self) -> None:
        b, code, width = self.b, self.code, self.code.table.width
        with b.loop(b.begin, b.end) as bag:
            start, stop = bag_bounds(b, bag, code.offset_dtype, self.bags, self.table.length)
            for column, pieces in tiles(b, width, self.lanes, self.tile_vectors):
                self.count = b.var(stop - start) if code.padded else stop - start
                totals = self.pool(start, stop, column, pieces)
                self.store(self.out + (bag * width + column) * ITEMSIZES[code.dtype], pieces, totals)

    def combine(self, total: Vec, x: Vec) -> Vec:
        return maximum(total, x) if self.code.mode == "max" else total + x

    def pool(self, start: Int, stop: Int, column: Int | int, pieces: list[Piece]) -> list[Vec]:
        """Return the totals of one tile of a bag."""
        b, packed = self.b, self.rows_per_vector
        if packed > 1:
            pieces = [Piece(0, packed * pieces[0].width, self.lanes)]
        tile = self.table.data + column * self.table.column_step
        ways = max(4 // len(pieces), 1)  # independent chains, to hide the latency of an addition
        totals = [b.var(b.full(self.identity, self.dtype, piece.lanes)) for piece in pieces]
        if self.code.mode == "max":
            self.add_rows(totals, start, stop, tile, pieces, ways)
        else:
            block = ((stop - start) >> LEVELS).max(CHAIN * ways * packed)
            position, blocks, top = b.var(start), b.var(0), b.var(self.stack)
            with b.forever():
                end = (position + block).min(stop)
                self.add_rows(totals, position, end, tile, pieces, ways)
                b.break_if(end == stop)
                position.set(end)
                self.push(totals, top, blocks)
            with b.while_(lambda: blocks != 0):
                self.pop(totals, top)
                blocks.set(blocks & (blocks - 1))
        return [self.fold(totals[0])] if packed > 1 else totals

    def push(self, totals: list[Vec], top: Int, blocks: Int) -> None:
        """Put a finished block on the stack, merged with those of its size as a binary counter carries."""
        b, carry = self.b, self.b.var(blocks)
        with b.while_(lambda: carry.has_bit(0)):
            self.pop(totals, top)
            carry.set(carry >> 1)
        for slot, total in enumerate(totals):
            b.store(top + slot * b.isa.vector_bytes, total)
            total.set(b.zeros(self.dtype, total.lanes))
        top.set(top + len(totals) * b.isa.vector_bytes)
        blocks.set(blocks + 1)

    def pop(self, totals: list[Vec], top: Int) -> None:
        b = self.b
        top.set(top - len(totals) * b.isa.vector_bytes)
        for slot, total in enumerate(totals):
            total.set(total + b.load(top + slot * b.isa.vector_bytes, self.dtype, lanes=total.lanes))

    def add_rows(
        self, totals: list[Vec], start: Int, stop: Int, tile: Int, pieces: list[Piece], ways: int
    ) -> None:
        b, packed = self.b, self.rows_per_vector
        if ways > 1:
            others = [
                [b.var(b.full(self.identity, self.dtype, p.lanes)) for p in pieces] for _ in range(1, ways)
            ]
            with b.loop(start, stop - (ways * packed - 1), ways * packed) as start:
                for way, chain in enumerate([totals, *others]):
                    self.add_row(chain, start + way * packed, tile, pieces)
            for chain in others:
                for total, other in zip(totals, chain, strict=True):
                    total.set(self.combine(total, other))
        with b.loop(start, stop, packed) as position:
            if packed == 1:
                self.add_row(totals, position, tile, pieces)
            else:
                address = tile + position * self.table.row_step
                count = (stop - position) * self.code.table.width
                rows = b.load(address, self.code.table.dtype, self.dtype, count=count, fill=self.identity)
                totals[0].set(self.combine(totals[0], rows))

    def add_row(self, totals: list[Vec], position: Int, tile: Int, pieces: list[Piece]) -> None:
        b, table = self.b, self.table
        table.prefetch(position, tile, pieces)
        index = table.index(position)
        if not self.code.padded:
            self.add_scaled(totals, position, index, tile, pieces)
            return
        with b.if_(index != self.padding):
            self.add_scaled(totals, position, index, tile, pieces)
        with b.else_():
            self.count.set(self.count - 1)

    def add_scaled(
        self, totals: list[Vec], position: Int, index: Int, tile: Int, pieces: list[Piece]
    ) -> None:
        row, lanes = tile + index * self.table.row_step, pieces[0].lanes
        factor = self.table.scale(index, self.dtype, lanes)
        if self.code.weighted:
            weight = self.b.broadcast(
                self.weights + position * ITEMSIZES[self.dtype], self.dtype, lanes=lanes
            )
            factor = weight if factor is None else factor * weight
        for total, piece in zip(totals, pieces, strict=True):
            x = self.table.load(row, piece, self.dtype)
            if factor is None:
                total.set(self.combine(total, x))
            elif self.code.mode == "max":
                total.set(maximum(total, x * factor.low(piece.lanes)))
            else:
                total.set(fma(factor.low(piece.lanes), x, total))

    def fold(self, total: Vec) -> Vec:
        """Combine the rows that lie side by side in a vector."""
        width, rows = self.code.table.width, self.rows_per_vector
        while rows > 1:
            moving, rows = rows // 2, rows - rows // 2
            moved = permute(total, [(lane + rows * width) % self.lanes for lane in range(self.lanes)])
            merged = self.combine(total, moved)
            total = (
                merged if moving == rows else where(self.b.first(moving * width, self.dtype), merged, total)
            )
        return total

    def store(self, out: Int, pieces: list[Piece], totals: list[Vec]) -> None:
        b, code = self.b, self.code
        if code.mode == "max":
            with b.if_(self.count == 0, rare=True):
                for piece in pieces:
                    piece.store(out, b.zeros(self.dtype, piece.lanes), code.dtype)
        by = divisor(self.rows if code.of_parts else self.count, code.mode, self.dtype)
        with b.if_(self.count != 0 if code.mode == "max" else True):
            for piece, total in zip(pieces, totals, strict=True):
                total = total.low(piece.lanes)
                piece.store(out, total if by is None else total / by.low(piece.lanes), code.dtype)
