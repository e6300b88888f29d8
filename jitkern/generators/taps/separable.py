"""Combines taps one axis after another: the kernel under pooling, resampling and LRN.

For a block of output rows, the input rows of each are first combined into a staged row, with whole vectors
whatever the memory order. The staged rows, which stay in the first-level cache, are then combined along
their length. No length of the image is part of the code.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from jitkern.generators.blocks import STREAM_BYTES
from jitkern.generators.brgemm import Output
from jitkern.generators.formula import Formula
from jitkern.generators.kernel import Fixed, Kernel, Part, Passed
from jitkern.generators.taps.axes import OUTSIDE, ColumnSteps, Taps, column_steps, row_tables
from jitkern.generators.taps.columns import Flat, Piece, tiles
from jitkern.generators.taps.sums import combine, identity, in_blocks, stack_for
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import ceil_div, next_power_of_two, now
from jitkern.runtime.views import INTEGERS, ITEMSIZES, Array, View
from jitkern.vector import Builder, Int, IntLike, Mask, Vec, fma, permute, permute2, reduce, select, where
from jitkern.vector.scalar import known

UNROLLED = 9  # more taps than this are a loop
CHAIN = 256  # more taps than this are summed in blocks
STAGED_BYTES = 3072
CACHED_BYTES = 1 << 20  # a larger image is prefetched
READ_AHEAD, WRITE_AHEAD = 8192, 4096  # bytes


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
    register, last = "float64" if x.dtype == "float64" else "float32", axes[-1]
    size = ITEMSIZES[register]
    lanes = plan.isa.vector_bytes // size

    def fold(taps: int, weights: Array | None) -> Fold:
        per_tap = weights is not None and weights.shape[1] == taps
        factors = None if weights is None else Flat.table(plan, weights, register)
        return Fold(
            operation, register, Fixed(taps) if taps <= UNROLLED else taps, taps > CHAIN, factors, per_tap
        )

    offsets, weights = row_tables(axes[:-1], lengths, [int(step) for step in x.strides[1:-2]])
    (plane_rows, row_taps), width = offsets.shape, length * channels
    fresh_rows = ceil_div(math.prod(lengths), plane_rows)
    cached = CACHED_BYTES * (8 if channels >= lanes else 1)  # the processor foresees long rows by itself
    streams = now(x.size) * x.itemsize > cached and fresh_rows <= row_taps + 1
    outside = np.iinfo(x.dtype).min if x.dtype in INTEGERS else identity(operation)
    down = RowPass(
        fold(row_taps, weights),
        x.dtype,
        width,
        Flat.table(plan, offsets, "int64"),
        padding=Flat.table(plan, np.full(width, outside), x.dtype) if OUTSIDE in offsets else None,
        lanes=min(lanes, max(next_power_of_two(width), 4)),
        prefetched=min(fresh_rows, UNROLLED) if streams else 0,
    )

    steps, weights = column_steps(plan, last, length, channels, size)
    output, targets = Output.of(out, epilogue), (out, *(epilogue[1] if epilogue else ()))
    is_large = now(out.size) * out.itemsize >= STREAM_BYTES
    along = ColumnPass(fold(last.size, weights), steps, channels, last.dilation, output, targets, is_large)

    rows, out_width = x.shape[0] * plane_rows, len(last.first) * channels
    block = max(min(STAGED_BYTES // (steps.pitch * size), now(rows)) // steps.group, 1) * steps.group
    vectors = (row_taps + 1) * (width // lanes + 2) + (last.size + 2) * (out_width // lanes + 1)
    scratch = (2 * steps.gap + block * steps.pitch + 3 * lanes) * size
    kernel = CombineTaps(down, along, x, x.byte_strides[0], plane_rows, out_width, block)
    kernel.launch(plan, work=rows, cost=rows * vectors // 4, scratch=scratch)


@dataclass(frozen=True)
class Fold(Part):
    """How a pass combines its taps."""

    operation: str
    dtype: str
    taps: Passed
    is_long: bool
    weights: Flat | None
    per_tap: bool  # whether each tap has a weight, or only each output

    def run(
        self,
        lanes: Sequence[int],
        tap: Callable[[IntLike], tuple[list[Vec], Vec | None]],
        masked: bool = False,
    ) -> list[Vec]:
        """Combine the vectors of so many `lanes` that `tap` returns, with their weight, for each tap.

        If `masked`, a weight of 0 keeps out infinities and NaN too.
        """

        def add(total: Vec | None, x: Vec, weight: Vec | None) -> Vec:
            if weight is None:
                return x if total is None else combine(self.operation, total, x)
            weight = weight.low(x.lanes)
            result = x * weight if total is None else fma(x, weight, total)
            return where(weight != 0, result, 0.0 if total is None else total) if masked else result

        def add_tap(totals: Sequence[Vec], index: IntLike) -> list[Vec]:
            vectors, weight = tap(index)
            return [add(totals[k] if totals else None, x, weight) for k, x in enumerate(vectors)]

        b = self.taps.b
        totals: list[Vec] = []
        if unrolled := known(self.taps):
            for index in range(unrolled):
                totals = add_tap(totals, index)
            return totals
        totals = [b.var(b.full(identity(self.operation), self.dtype, count)) for count in lanes]
        for start, stop in self.blocks(totals, CHAIN):
            with b.loop(start, stop) as counter:
                for total, new in zip(totals, add_tap(totals, counter), strict=True):
                    total.set(new)
        return totals

    def blocks(self, totals: list[Vec], length: int) -> Iterable[tuple[Int, Int]]:
        """Return the ranges of taps to add to `totals`, for a Python `for`."""
        b = self.taps.b
        if self.is_long and self.operation != "max":
            return in_blocks(totals, b.int(0), self.taps, length, stack_for(b, len(totals)))
        return [(b.int(0), self.taps)]


@dataclass(frozen=True)
class RowPass(Part):
    """Combines the input rows of one output row into a staged row."""

    fold: Fold
    dtype: str
    width: Passed
    offsets: Flat  # of each output row's taps, from the start of a plane
    padding: Flat | None  # a row that stands for those outside the image
    lanes: int  # fewer than a vector's for short rows, so that fewer accesses straddle cache lines
    prefetched: int  # how many of the last taps prefetch: those that the output row before did not read

    def stage(self, plane: Int, row: Int, target: Flat, tail: Mask) -> None:
        """Emit the work for one `row` of the plane at an address. `tail` masks its last vector."""
        b, fold, lanes, first = row.b, self.fold, self.lanes, row * self.fold.taps

        def weight(entry: Int, per_tap: bool) -> Vec | None:
            if not fold.weights or per_tap != fold.per_tap:
                return None
            return b.broadcast(fold.weights.at(entry), fold.dtype, lanes=lanes)

        def look_up(index: IntLike) -> tuple[Flat, Vec | None]:
            offset = self.offsets.integer(first + index)
            source = Flat(plane, self.dtype).at(offset)
            source = select(offset == OUTSIDE, self.padding.address, source) if self.padding else source
            return Flat(source, self.dtype), weight(first + index, per_tap=True)

        scale = weight(row, per_tap=False)
        hoisted = [look_up(index) for index in range(known(fold.taps) or 0)]

        def combined(column: Int, mask: Mask | None) -> Vec:
            def tap(index: IntLike) -> tuple[list[Vec], Vec | None]:
                source, factor = hoisted[index] if isinstance(index, int) else look_up(index)
                x = b.load(source.at(column), self.dtype, fold.dtype, lanes=lanes, mask=mask)
                if self.prefetched > (len(hoisted) - 1 - index if hoisted else 0):
                    b.prefetch(source.at(column) + READ_AHEAD)
                return [x * x if fold.operation == "squares" else x], factor

            (total,) = fold.run([lanes], tap)
            return total if scale is None else total * scale

        with b.loop(0, self.width & -lanes, lanes) as column:
            b.store(target.at(column), combined(column, None))
        with b.if_(column < self.width):
            b.store(target.at(column), where(tail, combined(column, tail), identity(fold.operation)))


@dataclass(frozen=True)
class ColumnPass(Part):
    """Combines a group of staged rows along their length."""

    fold: Fold
    steps: ColumnSteps
    channels: int
    dilation: int
    output: Output
    targets: Passed  # the result, and the epilogue's operands
    prefetches: bool  # the result, which is too large for the caches

    def finish(self, staged: Flat, first: Int, end: Int) -> None:
        """Emit the steps that make the outputs from element `first` on. None from `end` on is written."""
        b, position = first.b, first.b.var(first)
        with b.loop(self.steps.count) as step:
            source = Flat(staged.at(self.steps.starts.integer(step)), staged.dtype)
            if self.steps.lanes_hold == "channels":
                self._finish_pixel(step, source, position)
            elif self.steps.lanes_hold == "taps":
                self._finish_window(step, source, position)
            else:
                self._finish_vector(step, source, position, end)
            position.set(position + self.steps.advance)

    def _along_row(self, step: Int, lanes: list[int], load: Callable[[IntLike], list[Vec]]) -> list[Vec]:
        """Combine what `load` reads at the distance of each tap."""
        b, fold = step.b, self.fold

        def weight(entry: Int, per_tap: bool) -> Vec | None:
            if not fold.weights or per_tap != fold.per_tap:
                return None
            if self.steps.lanes_hold == "channels":
                return b.broadcast(fold.weights.at(entry), fold.dtype)
            return b.load(fold.weights.at(entry * b.lanes(fold.dtype)), fold.dtype)

        def tap(index: IntLike) -> tuple[list[Vec], Vec | None]:
            return load(index * (self.dilation * self.channels)), weight(first + index, per_tap=True)

        first, scale = step * fold.taps, weight(step, per_tap=False)
        totals = fold.run(lanes, tap, masked=True)
        return totals if scale is None else [total * scale.low(total.lanes) for total in totals]

    def _finish_pixel(self, step: Int, source: Flat, position: Int) -> None:
        def load(tile: Flat, pieces: list[Piece], distance: IntLike) -> list[Vec]:
            return [tile.load(distance, piece) for piece in pieces]

        b, most = step.b, 8 if self.output.is_short else 1
        for column, pieces in tiles(b, self.channels, b.lanes(source.dtype), most):
            reads = partial(load, Flat(source.at(column), source.dtype), pieces)
            totals = self._along_row(step, [piece.lanes for piece in pieces], reads)
            for piece, total in zip(pieces, totals, strict=True):
                self._store(position + column, piece.column, total, piece.width)

    def _finish_window(self, step: Int, source: Flat, position: Int) -> None:
        b, fold, fill = step.b, self.fold, identity(self.fold.operation)
        total, add = b.var(b.full(fill, fold.dtype)), partial(combine, fold.operation)
        for start, stop in fold.blocks([total], CHAIN * total.lanes):
            with b.loop(start, stop - total.lanes, total.lanes) as tap:
                total.set(add(total, b.load(source.at(tap), fold.dtype)))
            total.set(add(total, b.load(source.at(tap), fold.dtype, count=stop - tap, fill=fill)))
        result = reduce(total, add).low(1)
        if fold.weights:
            result = result * b.load(fold.weights.at(step), fold.dtype, lanes=1)
        self._store(position, 0, result, None)

    def _finish_vector(self, step: Int, source: Flat, position: Int, end: Int) -> None:
        b, steps, lanes = step.b, self.steps, step.b.lanes(source.dtype)
        picks = b.load(steps.picks.at(step * lanes), steps.picks.dtype) if steps.picks else None

        def load(distance: IntLike) -> list[Vec]:
            return [b.load(source.at(distance + k * lanes), source.dtype) for k in range(steps.vectors)]

        def picked(distance: IntLike) -> list[Vec]:
            vectors, order = load(distance), picks
            if order is None:
                return vectors
            if steps.shares_loads and isinstance(distance, int):
                vectors, order = shared, order + distance if distance else order
            return [permute2(vectors[0], vectors[1], order) if vectors[1:] else permute(vectors[0], order)]

        shared = load(0)
        (total,) = self._along_row(step, [lanes], picked)
        # Lanes past the step's own are overwritten by the next, but another thread's rows must be left alone.
        with b.if_(position + lanes <= end):
            self._store(position, 0, total, None)
        with b.else_():
            self._store(position, 0, total, end - position)

    def _store(self, position: Int, offset: int, total: Vec, count: IntLike | None) -> None:
        steps = zip(self.targets, self.output.column_bytes, strict=True)
        starts = [start + position * size + offset * size for start, size in steps]
        if self.prefetches:
            total.b.prefetch(starts[0] + WRITE_AHEAD)
        self.output.store(total.b, [total], starts, [count])


@dataclass(frozen=True)
class CombineTaps(Kernel):
    """A work item is an output row."""

    down: RowPass
    along: ColumnPass
    x: Passed
    plane_bytes: Passed
    plane_rows: Passed  # of the output
    out_width: Passed
    block: Passed  # rows staged at a time

    def emit(self, b: Builder) -> None:
        down, steps, dtype = self.down, self.along.steps, self.down.fold.dtype
        staged, pitch = Flat(b.scratch, dtype).at(steps.gap), steps.pitch * ITEMSIZES[dtype]
        self._fill_padding(staged, pitch)
        planes, first_row = b.begin.divmod(self.plane_rows)
        plane, row = b.var(self.x + planes * self.plane_bytes), b.var(first_row)
        tail, end = b.first(down.width & (down.lanes - 1), dtype, down.lanes), b.end * self.out_width
        with b.loop(b.begin, b.end, self.block) as begin:
            stop = staged + (b.end - begin).min(self.block) * pitch
            with b.loop(staged, stop, pitch) as target:
                down.stage(plane, row, Flat(target, dtype), tail)
                row.set(row + 1)
                with b.if_(row == self.plane_rows):
                    row.set(0)
                    plane.set(plane + self.plane_bytes)
            first, outputs = b.var(begin * self.out_width), steps.group * self.out_width
            with b.loop(staged, stop, pitch * steps.group) as source:
                self.along.finish(Flat(source, dtype), first, end)
                first.set(first + outputs)

    def _fill_padding(self, staged: Int, pitch: Int) -> None:
        """Fill the space before each staged row, and after the last."""
        b, fold = staged.b, self.down.fold
        start = b.var(b.scratch)
        with b.loop(staged, staged + self.block * pitch + 1, pitch) as row:
            with b.loop(start, row, b.isa.vector_bytes) as address:
                b.store(address, b.full(identity(fold.operation), fold.dtype))
            start.set(Flat(row, fold.dtype).at(self.down.width))
