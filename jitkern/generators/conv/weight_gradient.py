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
from jitkern.generators.conv.blocks import ENTRY, Grid, Pieces, Shape, dense_steps, flat_axes
from jitkern.generators.conv.estimates import CYCLES_PER_NANOSECOND, channel_tile
from jitkern.generators.conv.move import ALONG_CHANNELS, Move, Strided, best_spacing
from jitkern.generators.conv.problem import Problem, has_adjacent_channels, rounded
from jitkern.generators.conv.stage import Stage
from jitkern.generators.kernel import Kernel, Passed
from jitkern.runtime import host
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import ceil_div, larger, smaller
from jitkern.runtime.views import ITEMSIZES, View
from jitkern.vector import Builder, Int
from jitkern.x86 import Isa

ITEM_ROWS = 576
BLOCK_PIXELS = 128
RUN_PIXELS = 1024  # the fewest that are worth a run of their own
ITEMS = 128  # enough for any number of threads


@dataclass(frozen=True)
class WeightGradient(Kernel):
    """Writes sums of shape (runs, output channels, input channels x taps)."""

    dtype: str
    rows: int
    width: int
    grid: Grid  # of pixels
    items: Grid  # of runs, groups, and the input and output channels of a group
    stage: Stage
    grad: Strided
    panel: Strided  # a block of `grad` in the scratch memory
    move: Move
    sums: Strided
    totals: Passed  # where an item's sums are in the scratch memory
    taps: Passed
    row_table: Passed
    pixel_table: Passed

    @property
    def row_bytes(self) -> int:
        """The bytes in a row of the panel, or of the totals."""
        return self.width * ITEMSIZES[self.dtype]

    def emit(self, b: Builder) -> None:
        zeros, (runs, _, group_inputs, group_outputs) = b.var(-1), self.items.lengths
        with self.items.blocks(b, b.begin, b.end) as ((run, group, first, column), (_, _, inputs, outputs)):
            channel, output = group * group_inputs + first, group * group_outputs + column
            start, end = (self.grid.size * index // runs for index in (run, run + 1))
            earlier = b.var(0)
            with self.grid.blocks(b, start, end) as block:
                corner = self.stage.load(b, block.origin, channel, inputs, zeros)
                images = [self.grad.at(output, block.origin), self.panel.within(b.scratch)]
                self.move.copy(b, images, outputs, block.counts)
                self._add(b, corner, inputs * self.taps, block.pixels, earlier)
                earlier.set(earlier + 1)
            self._store(b, self.sums.at(output, [run, first * self.taps]), outputs, inputs * self.taps)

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
        inputs, outputs = problem.group_inputs, problem.group_outputs
        self.rows, self.width = channel_tile(isa, Format(dtype, dtype), outputs)
        self.lanes, self.taps = isa.vector_bytes // self.itemsize, problem.taps
        self.inputs = min(inputs, ceil_div(ITEM_ROWS, self.taps * self.lanes) * self.lanes)  # of an item
        first, *others = problem.lengths  # only lengths that fit into a block need be known
        lengths = rounded(first), *(int(n) if n <= BLOCK_PIXELS else rounded(n) for n in others)
        self.block, _ = min(blocks.block_shapes(lengths, BLOCK_PIXELS), key=self._waste)
        self.grid = Grid.of(problem.lengths, self.block)
        shares = problem.groups * ceil_div(inputs, self.inputs) * ceil_div(outputs, self.width)
        most_runs = larger(self.grid.size // ceil_div(RUN_PIXELS, math.prod(self.block)), 1)
        self.runs = smaller(most_runs, ceil_div(ITEMS, shares))
        self.items = Grid.of((self.runs, problem.groups, inputs, outputs), (1, 1, self.inputs, self.width))

    def _waste(self, candidate: tuple[Shape, Pieces]) -> float:
        """Return the overhead of a block, in steps of a tile."""
        block, pieces = candidate
        copied = stage.copied_pixels(stage.segments(self.problem, block))
        held = copied * self.inputs * self.itemsize / host.cache_sizes().l2
        return sum(number for _, number in pieces) * (4 + copied / self.taps / 8) * max(1, 4 * held) ** 2

    def launch(self, plan: Plan, sums: View) -> None:
        """Add the kernel."""
        problem, block, dtype, (grad,) = self.problem, self.block, self.dtype, self.problem.outputs
        pixel = self.inputs if has_adjacent_channels(problem.x) else 0
        staging, reading = Stage.of(plan, problem, stage.segments(problem, block), self.inputs, dtype, pixel)
        row_bytes = self.width * self.itemsize
        totals = reading.scratch + row_bytes * math.prod(block)
        rows = np.add.outer(blocks.offsets([range(self.inputs)], [reading.channel]), reading.taps)
        kernel = WeightGradient(
            dtype,
            self.rows,
            self.width,
            self.grid,
            self.items,
            staging,
            grad=Strided.of(grad),
            panel=Strided(reading.scratch, self.itemsize, dense_steps(block, row_bytes)),
            move=Move(
                grad.dtype, dtype, best_spacing(grad), ALONG_CHANNELS, Output(dtype), flat_axes([grad], block)
            ),
            sums=Strided.of(sums.transpose((1, 0, 2))),
            totals=totals,
            taps=self.taps,
            row_table=plan.table(rows),
            pixel_table=plan.table(blocks.offsets(list(map(range, block)), reading.steps)),
        )
        cost = grad.size * problem.depth // (self.lanes * 2 * CYCLES_PER_NANOSECOND)
        scratch = totals + row_bytes * (rows.size + self.rows + self.lanes)
        kernel.launch(plan, work=self.items.size, cost=cost, scratch=scratch)
