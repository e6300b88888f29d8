"""The gradient of a convolution's weight: the direct kernel's tile, with its two tables exchanged.

A tile's rows are (input channel, tap) pairs, its columns are output channels, and it sums over the pixels
of a block. A work item adds up a run of blocks for some input channels and one panel. The runs are summed
afterwards, and do not depend on the number of threads.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from jitkern.generators.brgemm import Format, Output, Place, Tile
from jitkern.generators.conv import blocks, stage
from jitkern.generators.conv.blocks import Grid, Shape, dense_steps, flat_axes
from jitkern.generators.conv.direct import ENTRY
from jitkern.generators.conv.estimates import CYCLES_PER_NANOSECOND, channel_tile
from jitkern.generators.conv.move import ALONG_CHANNELS, Move, spacing
from jitkern.generators.conv.parts import Strided
from jitkern.generators.conv.problem import Problem, has_adjacent_channels
from jitkern.generators.kernel import Kernel, Passed
from jitkern.runtime import host
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import Dim, ceil_div, larger, now, product, smaller
from jitkern.runtime.views import ITEMSIZES, View
from jitkern.vector import Builder, Int
from jitkern.x86 import Isa

ITEM_ROWS = 576
BLOCK_PIXELS = 256
RUN_PIXELS = 1024  # the fewest that are worth a run of their own
ITEMS = 128  # enough for any number of threads


@dataclass(frozen=True)
class WeightGradient(Kernel):
    """Writes sums of shape (runs, output channels, input channels x taps)."""

    dtype: str
    rows: int
    width: int
    grid: Grid
    stage: stage.Stage
    grad: Strided
    panel: Strided  # a block of `grad` in the scratch memory
    move: Move
    flat: int  # the last axes of `grad` that are one run of pixels
    totals: Passed  # where an item's sums are in the scratch memory
    sums: Strided
    counts: Passed  # of runs, groups, chunks of input channels and panels
    blocks: Passed
    group_inputs: Passed
    group_outputs: Passed
    chunk_inputs: Passed
    taps: Passed
    row_table: Passed
    pixel_table: Passed

    def emit(self, b: Builder) -> None:
        zeros = self.stage.start(b)
        with b.loop(b.begin, b.end) as item:
            rest, panel = item.divmod(self.counts[3])
            rest, chunk = rest.divmod(self.counts[2])
            run, group = rest.divmod(self.counts[1])
            first, column = chunk * self.chunk_inputs, panel * self.width
            inputs = (self.group_inputs - first).min(self.chunk_inputs)
            outputs = (self.group_outputs - column).min(self.width)
            channel, output = group * self.group_inputs + first, group * self.group_outputs + column
            start, end = (index * self.blocks // self.counts[0] for index in (run, run + 1))
            with b.loop(start, end) as index:
                block = self.grid.locate(index)
                self.stage.fill(b, block.origin, channel, inputs, zeros)
                images = [self.grad.at(output, block.origin), self.panel.within(b.scratch)]
                self.move.copy_block(b, images, outputs, block.counts, self.flat)
                corner = self.stage.corner(b, block.origin, channel)
                self._add(b, corner, inputs * self.taps, block.pixels, index - start)
            self._store(b, self.sums.at(output, [run, first * self.taps]), outputs, inputs * self.taps)

    @property
    def row_bytes(self) -> int:
        """The bytes in a row of the panel, or of the totals."""
        return self.width * ITEMSIZES[self.dtype]

    def _add(self, b: Builder, corner: Int, count: Int, pixels: Int, earlier: Int) -> None:
        """Add one block to `count` rows of totals, which hold so many `earlier` blocks."""
        with b.loop(0, count, self.rows) as top:
            places = [(top + row).min(count - 1) for row in range(self.rows)]
            rows = [corner + b.load_int(self.row_table + place * ENTRY) for place in places]
            tile = Tile(b, Format(self.dtype, self.dtype), self.rows, self.width)
            grad = b.var(b.scratch + self.panel.address)
            with b.loop(self.pixel_table, self.pixel_table + pixels * ENTRY, ENTRY) as entry:
                offset = b.load_int(entry)
                tile.step([row + offset for row in rows], grad)
                grad.set(grad + self.row_bytes)
            totals = Place(b.scratch + self.totals + top * self.row_bytes, self.row_bytes)
            with b.if_(earlier != 0):
                tile.add(totals)
            tile.store(Output(self.dtype), [totals])

    def _store(self, b: Builder, sums: Strided, outputs: Int, count: Int) -> None:
        """Transpose the totals into the order of a weight."""
        totals = Strided(b.scratch + self.totals, ITEMSIZES[self.dtype], [self.row_bytes])
        move = Move(self.dtype, self.dtype, ALONG_CHANNELS, 1, Output(self.dtype), has_slack=True)
        move.copy(b, [totals, Strided(sums.address, sums.channel, sums.steps[1:])], outputs, [count])


class WeightGradientPlanner:
    """Plans it for a problem whose one output is the gradient of the result."""

    def __init__(self, problem: Problem, isa: Isa, dtype: str) -> None:
        self.problem, self.dtype, self.itemsize = problem, dtype, ITEMSIZES[dtype]
        self.rows, self.width = channel_tile(isa, Format(dtype, dtype), problem.group_outputs)
        self.lanes, self.taps = isa.vector_bytes // self.itemsize, problem.taps
        self.chunk_inputs = min(
            problem.group_inputs, ceil_div(ITEM_ROWS, self.taps * self.lanes) * self.lanes
        )
        self.block = min(
            blocks.block_shapes(problem.axes, BLOCK_PIXELS), key=lambda each: self._waste(*each)
        )[0]
        self.grid = Grid.of(problem.axes, self.block)
        shares = (
            problem.groups,
            ceil_div(problem.group_inputs, self.chunk_inputs),
            ceil_div(problem.group_outputs, self.width),
        )
        runs = larger(self.grid.size // ceil_div(RUN_PIXELS, math.prod(self.block)), 1)
        self.counts: tuple[Dim, ...] = (smaller(runs, ceil_div(ITEMS, math.prod(shares))), *shares)
        self.shape = (self.counts[0], problem.outputs[0].shape[0], problem.depth)

    def _waste(self, block: Shape, pieces: list[tuple[Shape, int]]) -> float:
        """Return the overhead of a block, in steps of a tile."""
        copied = stage.copied_pixels(stage.segments(self.problem.axes, block, adjacent=False))
        held = copied * self.chunk_inputs * self.itemsize / host.cache_sizes().l2
        return sum(number for _, number in pieces) * (4 + copied / self.taps / 8) * max(1, 4 * held) ** 2

    def launch(self, plan: Plan, sums: View) -> None:
        """Add the kernel."""
        problem, block, (grad,) = self.problem, self.block, self.problem.outputs
        interleaved = has_adjacent_channels(problem.x)
        crowded = now(problem.x.byte_strides[-1]) % 512 == 0  # a sum's pixels would share a few cache sets
        if stage.can_stay(problem, self.dtype) and not crowded:
            staging, reading = stage.in_place(problem)
        else:
            layout = stage.segments(problem.axes, block, adjacent=False)
            staging, reading = stage.staged(plan, problem, layout, self.chunk_inputs, self.dtype, interleaved)
        reads = ALONG_CHANNELS if has_adjacent_channels(grad) else spacing(int(grad.strides[-1]))
        row_bytes = self.width * self.itemsize
        totals = reading.scratch + row_bytes * math.prod(block)
        kernel = WeightGradient(
            self.dtype,
            self.rows,
            self.width,
            self.grid,
            staging,
            grad=Strided.of(grad),
            panel=Strided(reading.scratch, self.itemsize, dense_steps(block, row_bytes)),
            move=Move(grad.dtype, self.dtype, reads, ALONG_CHANNELS, Output(self.dtype)),
            flat=flat_axes([grad], block),
            totals=totals,
            sums=Strided.of(sums.transpose((1, 0, 2))),
            counts=self.counts,
            blocks=self.grid.size,
            group_inputs=problem.group_inputs,
            group_outputs=problem.group_outputs,
            chunk_inputs=self.chunk_inputs,
            taps=self.taps,
            row_table=plan.table(
                np.add.outer(blocks.offsets([self.chunk_inputs], [reading.channel]), reading.taps)
            ),
            pixel_table=plan.table(blocks.offsets(block, reading.steps)),
        )
        cost = grad.size * problem.depth // (self.lanes * 2 * CYCLES_PER_NANOSECOND)
        scratch = totals + row_bytes * (self.chunk_inputs * self.taps + self.rows + self.lanes)
        kernel.launch(plan, work=product(self.counts), cost=cost, scratch=scratch)
