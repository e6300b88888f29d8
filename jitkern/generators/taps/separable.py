"""Combines taps one axis after another: the kernel under pooling, resampling and LRN.

For a block of output rows, the input rows of each are first combined into a staged row, with whole vectors
whatever the memory order. The staged rows, which stay in the first-level cache, are then combined along
their length. No length of the image is part of the code.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jitkern.generators.blocks import STREAM_BYTES
from jitkern.generators.brgemm import Output
from jitkern.generators.formula import Formula
from jitkern.generators.kernel import Fixed, Kernel, Passed
from jitkern.generators.taps.axes import OUTSIDE, Taps, column_steps, row_tables
from jitkern.generators.taps.columns import Flat
from jitkern.generators.taps.passes import CHAIN, ColumnPass, Fold, RowPass
from jitkern.generators.taps.sums import identity
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import ceil_div, next_power_of_two, now
from jitkern.runtime.views import ITEMSIZES, Array, View
from jitkern.vector import Builder, Int
from jitkern.vector.dtypes import STORAGE

UNROLLED = 9  # more taps than this are a loop
STAGED_BYTES = 3072
CACHED_BYTES = 1 << 20  # a larger image is prefetched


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
    register, last = STORAGE[x.dtype][1], axes[-1]
    size = ITEMSIZES[register]
    lanes = plan.isa.vector_bytes // size

    def fold(taps: int, weights: Array | None) -> Fold:
        per_tap = weights is not None and weights.shape[1] == taps
        factors = None if weights is None else Flat.table(plan, weights, register)
        count = Fixed(taps) if taps <= UNROLLED else taps
        return Fold(operation, register, count, taps > CHAIN, factors, per_tap)

    offsets, weights = row_tables(axes[:-1], lengths, [int(step) for step in x.strides[1:-2]])
    (plane_rows, row_taps), width = offsets.shape, length * channels
    fresh_rows = ceil_div(math.prod(lengths), plane_rows)
    cached = CACHED_BYTES * (8 if channels >= lanes else 1)  # the processor foresees long rows by itself
    streams = now(x.size) * x.itemsize > cached and fresh_rows <= row_taps + 1
    outside = identity(operation, x.dtype)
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
    is_copy = row_taps == 1 and operation != "squares" and x.dtype == register and not down.fold.weights
    in_place = is_copy and steps.group == 1 and not (down.padding or steps.gap)
    last_in_place = x.extent()[1] - (width + 2 * lanes) * size if in_place else None
    image = x, x.byte_strides[0], plane_rows, out_width
    kernel = CombineTaps(down, along, *image, block, in_place, last_in_place)
    kernel.launch(plan, work=rows, cost=rows * vectors // 4, scratch=scratch)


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
    in_place: bool  # whether rows that staging would only copy are read where they lie
    last_in_place: Passed  # the byte of `x` past which they are not, since steps read beyond a row's end

    def emit(self, b: Builder) -> None:
        down, steps, dtype = self.down, self.along.steps, self.down.fold.dtype
        staged, pitch = Flat(b.scratch, dtype).at(steps.gap), steps.pitch * ITEMSIZES[dtype]
        self._fill_padding(staged, pitch)
        planes, first_row = b.begin.divmod(self.plane_rows)
        plane, row = b.var(self.x + planes * self.plane_bytes), b.var(first_row)
        tail, end = b.first(down.width & (down.lanes - 1), dtype, down.lanes), b.end * self.out_width

        def next_row() -> None:
            row.set(row + 1)
            with b.if_(row == self.plane_rows):
                row.set(0)
                plane.set(plane + self.plane_bytes)

        if self.in_place:
            with b.loop(b.begin * self.out_width, end, self.out_width) as first:
                source = b.var(Flat(plane, dtype).at(down.offsets.integer(row)))
                with b.if_(source > self.x + self.last_in_place, rare=True):
                    down.stage(plane, row, Flat(staged, dtype), tail)
                    source.set(staged)
                self.along.finish(Flat(source, dtype), first, end, prefetch=down.prefetched > 0)
                next_row()
            return
        with b.loop(b.begin, b.end, self.block) as begin:
            stop = staged + (b.end - begin).min(self.block) * pitch
            with b.loop(staged, stop, pitch) as target:
                down.stage(plane, row, Flat(target, dtype), tail)
                next_row()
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
                b.store(address, b.full(fold.identity, fold.dtype))
            start.set(Flat(row, fold.dtype).at(self.down.width))
