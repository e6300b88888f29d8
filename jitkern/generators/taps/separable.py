"""Combines taps one axis after another: the kernel under pooling, resampling and LRN.

For a block of output rows, the input rows of each are first combined into a staged row, with whole vectors
whatever the memory order. The staged rows, which stay in the first-level cache, are then combined along
their length.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jitkern.generators.brgemm import Output
from jitkern.generators.formula import Formula
from jitkern.generators.jitcode import JitCode
from jitkern.generators.taps.axes import OUTSIDE, Taps, column_tables, row_tables
from jitkern.generators.taps.columns import Piece, register_for, tiles
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import ceil_div, next_power_of_two, now
from jitkern.runtime.views import ITEMSIZES, Array, View, numpy_dtype
from jitkern.vector import Builder, Int, Mask, Vec, fma, maximum, permute, permute2, reduce, select, where
from jitkern.vector.dtypes import INTEGER
from jitkern.vector.math.common import add_carrying

UNROLLED = 9  # more taps than this are a loop
CHAIN = 256  # more taps than this are summed in blocks
STAGED_BYTES = 3072
CACHED_BYTES = 1 << 20  # a larger image is prefetched
BYTES_AHEAD = 8192


class _Arguments(NamedTuple):
    """The kernel's, which the output and the epilogue's operands follow."""

    x: Int
    plane_bytes: Int
    plane_rows: Int  # of the output
    width: Int
    out_width: Int
    block: Int  # rows staged at a time
    padding_row: Int
    row_taps: Int
    row_offsets: Int
    row_weights: Int
    gap: Int  # from here on, see `ColumnTables`
    pitch: Int
    group: Int
    advance: Int
    steps: Int
    starts: Int
    picks: Int
    column_taps: Int
    column_weights: Int


class Axis(NamedTuple):
    """What the code needs to know of one of its two passes."""

    unrolled: int  # the taps, or 0 for a loop over them
    weights: str | None  # one for each "output" or "tap"
    is_long: bool

    @classmethod
    def of(cls, taps: int, weights: Array | None) -> "Axis":
        """Describe `taps` taps whose weights have a second axis as `Taps.weights` has."""
        kind = None if weights is None else "output" if weights.shape[1] == 1 else "tap"
        return cls(taps if taps <= UNROLLED else 0, kind, taps > CHAIN)


def combine_taps(
    plan: Plan,
    operation: str,
    x: View,
    axes: Sequence[Taps],
    out: View,
    epilogue: tuple[Formula, Sequence[View]] | None,
) -> None:
    """Add the step that takes the "sum", "max" or sum of "squares" of the taps of each spatial axis.

    `x` is (planes, *spatial, channels), without gaps in its last two axes. `out` and the epilogue are flat.
    """
    *lengths, length, channels = map(int, x.shape[1:])
    register, last = register_for(x.dtype), axes[-1]
    size = ITEMSIZES[register]
    lanes = plan.isa.vector_bytes // size
    offsets, weights = row_tables(axes[:-1], lengths, [int(step) for step in x.byte_strides[1:-2]])
    columns = column_tables(last, length, channels, lanes)
    rows, width, out_width = x.shape[0] * len(offsets), length * channels, len(last.first) * channels
    block = max(min(STAGED_BYTES // (columns.pitch * size), now(rows)) // columns.group, 1) * columns.group
    padding = np.full(width, _identity(operation)) if OUTSIDE in offsets else None
    fresh_rows = ceil_div(math.prod(lengths), len(offsets))
    cached = CACHED_BYTES * (8 if channels >= lanes else 1)  # the processor foresees long rows by itself
    streams = now(x.size) * x.itemsize > cached and fresh_rows <= offsets.shape[1] + 1

    def table(array: Array | None, dtype: str) -> View | None:
        return None if array is None else plan.table(array.astype(numpy_dtype(dtype)))

    code = CombineTaps(
        operation,
        x.dtype,
        rows=Axis.of(offsets.shape[1], weights),
        row_lanes=min(lanes, max(next_power_of_two(width), 4)),
        prefetched=min(fresh_rows, UNROLLED) if streams else 0,
        padded=padding is not None,
        columns=Axis.of(last.size, columns.weights),
        tap_step=last.dilation * channels,
        lanes_hold=columns.lanes_hold,
        channels=channels,
        picked_from=0 if columns.picks is None else int(columns.picks.max()) // lanes + 1,
        output=Output.of(out, epilogue),
    )
    image = [x, x.byte_strides[0], len(offsets), width, out_width, block]
    of_rows = [table(padding, x.dtype), offsets.shape[1], plan.table(offsets), table(weights, register)]
    staging = [columns.gap, columns.pitch, columns.group, columns.advance, len(columns.starts)]
    of_columns = [table(columns.starts, "int64"), table(columns.picks, INTEGER[size]), last.size]
    arguments: list[Any] = [*image, *of_rows, *staging, *of_columns, table(columns.weights, register), out]
    vectors = (offsets.shape[1] + 1) * (width // lanes + 2) + (last.size + 2) * (out_width // lanes + 1)
    scratch = (2 * columns.gap + block * columns.pitch + 3 * lanes) * size
    operands = epilogue[1] if epilogue else ()
    plan.launch(code, [*arguments, *operands], work=rows, cost=rows * vectors // 4, scratch=scratch)


def _identity(operation: str) -> float:
    return -math.inf if operation == "max" else 0.0


@dataclass(frozen=True)
class CombineTaps(JitCode):
    """A work item is an output row. No length of the image is part of the code."""

    operation: str
    dtype: str
    rows: Axis
    row_lanes: int  # fewer than a vector's for short rows, so that fewer accesses straddle cache lines
    prefetched: int  # how many of the last row taps prefetch: those that the output row before did not read
    padded: bool  # whether some row taps lie outside the image
    columns: Axis
    tap_step: int  # elements from one column tap to the next
    lanes_hold: str
    channels: int
    picked_from: int  # the vectors from which a step permutes its lanes, if it does
    output: Output

    def gen_code(self, b: Builder) -> None:
        _Combiner(b, self).emit()


class _Combiner:
    def __init__(self, b: Builder, code: CombineTaps) -> None:
        self.b, self.code, self.dtype = b, code, register_for(code.dtype)
        self.size, self.lanes = ITEMSIZES[self.dtype], b.lanes(self.dtype)
        count = len(_Arguments._fields)
        self.a = _Arguments(*b.args(count))
        self.targets = b.args(count + len(code.output.column_bytes))[count:]
        self.identity = b.full(_identity(code.operation), self.dtype)

    def emit(self) -> None:
        b, a = self.b, self.a
        staged, pitch = b.scratch + a.gap * self.size, a.pitch * self.size
        self.fill_padding(staged, pitch)
        planes, first_row = b.begin.divmod(a.plane_rows)
        plane, row = b.var(a.x + planes * a.plane_bytes), b.var(first_row)
        tail = b.first(a.width & (self.code.row_lanes - 1), self.dtype, self.code.row_lanes)
        with b.loop(b.begin, b.end, a.block) as begin:
            stop = staged + (b.end - begin).min(a.block) * pitch
            with b.loop(staged, stop, pitch) as target:
                self.stage_row(plane, row, target, tail)
                row.set(row + 1)
                with b.if_(row == a.plane_rows):
                    row.set(0)
                    plane.set(plane + a.plane_bytes)
            self.finish_rows(staged, stop, begin * a.out_width)

    def fill_padding(self, staged: Int, pitch: Int) -> None:
        b, a = self.b, self.a

        def fill(start: Int, stop: Int) -> None:
            with b.loop(start, stop, b.isa.vector_bytes) as address:
                b.store(address, self.identity)

        fill(b.scratch, staged)
        with b.loop(staged, staged + a.block * pitch, pitch) as row:
            fill(row + a.width * self.size, row + pitch)

    def combine(self, total: Vec, x: Vec) -> Vec:
        return maximum(total, x) if self.code.operation == "max" else total + x

    def over_taps(
        self,
        axis: Axis,
        count: Int,
        tap: Callable[[Int | int], tuple[list[Vec], Vec | None]],
        masked: bool = False,
    ) -> list[Vec]:
        """Combine the vectors that `tap` returns, with their weight, for each tap.

        If `masked`, a weight of 0 keeps out infinities and NaN too.
        """

        def add(total: Vec | None, x: Vec, weight: Vec | None) -> Vec:
            if weight is None:
                return x if total is None else self.combine(total, x)
            weight = weight.low(x.lanes)
            result = x * weight if total is None else fma(x, weight, total)
            return where(weight != 0, result, 0.0 if total is None else total) if masked else result

        def add_tap(totals: Sequence[Vec] | None, index: Int | int) -> list[Vec]:
            vectors, weight = tap(index)
            return [add(None if totals is None else totals[k], x, weight) for k, x in enumerate(vectors)]

        def chain(start: Int | int, stop: Int) -> list[Vec]:
            totals = [self.b.var(total) for total in add_tap(None, start)]
            with self.b.loop(start + 1, stop) as counter:
                for total, new in zip(totals, add_tap(totals, counter), strict=True):
                    total.set(new)
            return totals

        if not axis.unrolled:
            return self.in_blocks(axis, count, CHAIN, chain)
        totals = add_tap(None, 0)
        for index in range(1, axis.unrolled):
            totals = add_tap(totals, index)
        return totals

    def in_blocks(
        self, axis: Axis, count: Int, block: int, chain: Callable[[Int | int, Int], list[Vec]]
    ) -> list[Vec]:
        """Return `chain(0, count)`. A long sum is added up from that of each block of taps."""
        if not axis.is_long or self.code.operation == "max":
            return chain(0, count)
        b = self.b
        totals = [b.var(total) for total in chain(0, count.min(block))]
        carries = [b.var(b.zeros(self.dtype, total.lanes)) for total in totals]
        with b.loop(block, count, block) as start:
            for total, carry, part in zip(
                totals, carries, chain(start, count.min(start + block)), strict=True
            ):
                new_total, new_carry = add_carrying(total, carry, part)
                total.set(new_total)
                carry.set(new_carry)
        return totals

    def stage_row(self, plane: Int, row: Int, target: Int, tail: Mask) -> None:
        """Combine the input rows of one output row."""
        b, a, code, axis = self.b, self.a, self.code, self.code.rows
        entry = row * (axis.unrolled or a.row_taps)
        weights = a.row_weights + (entry if axis.weights == "tap" else row) * self.size
        lanes = code.row_lanes
        scale = b.broadcast(weights, self.dtype, lanes=lanes) if axis.weights == "output" else None

        def look_up(index: Int | int) -> tuple[Int, Vec | None]:
            offset = b.load_int(a.row_offsets + (entry + index) * 8)
            source = (
                select(offset == OUTSIDE, a.padding_row, plane + offset) if code.padded else plane + offset
            )
            if axis.weights != "tap":
                return source, None
            return source, b.broadcast(weights + index * self.size, self.dtype)

        hoisted = [look_up(index) for index in range(axis.unrolled)]

        def combined(column: Int, mask: Mask | None) -> Vec:
            def tap(index: Int | int) -> tuple[list[Vec], Vec | None]:
                source, weight = hoisted[index] if hoisted and isinstance(index, int) else look_up(index)
                address = source + column * ITEMSIZES[code.dtype]
                x = b.load(address, code.dtype, lanes=lanes, mask=mask)
                if code.prefetched > (axis.unrolled - 1 - index if hoisted else 0):
                    b.prefetch(address + BYTES_AHEAD)
                return [x * x if code.operation == "squares" else x], weight

            (total,) = self.over_taps(axis, a.row_taps, tap)
            return total if scale is None else total * scale

        with b.loop(0, a.width & -lanes, lanes) as column:
            b.store(target + column * self.size, combined(column, None))
        with b.if_(column < a.width):
            b.store(
                target + column * self.size, where(tail, combined(column, tail), self.identity.low(lanes))
            )

    def finish_rows(self, staged: Int, stop: Int, first: Int) -> None:
        """Combine staged rows along their length, into the outputs from element `first` on."""
        b, a = self.b, self.a
        start, end = b.var(first), b.end * a.out_width
        with b.loop(staged, stop, a.pitch * a.group * self.size) as rows:
            position = b.var(start)
            with b.loop(a.steps) as step:
                source = rows + b.load_int(a.starts + step * 8) * self.size
                if self.code.lanes_hold == "channels":
                    self.finish_pixel(step, source, position)
                elif self.code.lanes_hold == "taps":
                    self.finish_window(step, source, position)
                else:
                    self.finish_vector(step, source, position, end)
                position.set(position + a.advance)
            start.set(start + a.group * a.out_width)

    def along_row(self, step: Int, load: Callable[[Int | int], list[Vec]]) -> list[Vec]:
        """Combine what `load` reads at the byte offset of each column tap."""
        b, a, axis = self.b, self.a, self.code.columns

        def weight(entry: Int) -> Vec:
            if self.code.lanes_hold == "channels":
                return b.broadcast(a.column_weights + entry * self.size, self.dtype)
            return b.load(a.column_weights + entry * b.isa.vector_bytes, self.dtype)

        def tap(index: Int | int) -> tuple[list[Vec], Vec | None]:
            factor = weight(first + index) if axis.weights == "tap" else None
            return load(index * (self.code.tap_step * self.size)), factor

        first = step * (axis.unrolled or a.column_taps)
        totals = self.over_taps(axis, a.column_taps, tap, masked=True)
        if axis.weights != "output":
            return totals
        scale = weight(step)
        if axis.unrolled == 1:  # the only tap's weight, which may leave it out
            return [where(scale.low(x.lanes) != 0, x * scale.low(x.lanes), 0.0) for x in totals]
        return [total * scale.low(total.lanes) for total in totals]

    def finish_pixel(self, step: Int, source: Int, position: Int) -> None:
        def load(tile: Int, pieces: list[Piece], offset: Int | int) -> list[Vec]:
            return [piece.load(self.b, tile + offset, self.dtype) for piece in pieces]

        most = 8 if self.code.output.is_short else 1
        for column, pieces in tiles(self.b, self.code.channels, self.lanes, most):
            totals = self.along_row(step, partial(load, source + column * self.size, pieces))
            for piece, total in zip(pieces, totals, strict=True):
                self.store(position + column, piece.column, total, piece.width)

    def finish_window(self, step: Int, source: Int, position: Int) -> None:
        b, a = self.b, self.a

        def chain(start: Int | int, stop: Int) -> list[Vec]:
            total = b.var(self.identity)
            with b.loop(start, stop - self.lanes, self.lanes) as tap:
                total.set(self.combine(total, b.load(source + tap * self.size, self.dtype)))
            rest = b.load(source + tap * self.size, self.dtype, count=stop - tap, fill=self.identity)
            return [self.combine(total, rest)]

        (total,) = self.in_blocks(self.code.columns, a.column_taps, CHAIN * self.lanes, chain)
        result = reduce(total, self.combine).low(1)
        if self.code.columns.weights:
            result = result * b.load(a.column_weights + step * self.size, self.dtype, lanes=1)
        self.store(position, 0, result, None)

    def finish_vector(self, step: Int, source: Int, position: Int, end: Int) -> None:
        b, code = self.b, self.code
        picks = b.load(self.a.picks + step * b.isa.vector_bytes, INTEGER[self.size])

        def picked(offset: Int | int) -> list[Vec]:
            low = b.load(source + offset, self.dtype)
            if code.picked_from < 2:
                return [permute(low, picks) if code.picked_from else low]
            return [permute2(low, b.load(source + offset + b.isa.vector_bytes, self.dtype), picks)]

        (total,) = self.along_row(step, picked)
        # Lanes past the step's own are overwritten by the next, but another thread's rows must be left alone.
        with b.if_(position + self.lanes <= end):
            self.store(position, 0, total, None)
        with b.else_():
            self.store(position, 0, total, end - position)

    def store(self, position: Int, offset: int, total: Vec, count: Int | int | None) -> None:
        output = self.code.output
        steps = zip(self.targets, output.column_bytes, strict=True)
        output.store(
            self.b, [total], [start + position * size + offset * size for start, size in steps], [count]
        )
