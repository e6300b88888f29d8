"""The gradient of a convolution's weight: the direct kernel's tile, with its two tables exchanged.

A tile's rows are (input channel, tap) pairs, its columns are output channels, and it sums over the pixels
of a block. A work item adds up a run of blocks for some input channels and one panel. The runs are summed
afterwards, and do not depend on the number of threads. Where much of the window meets padding, the rows of a
tile share a tap, and it skips the pixels at which that reads none of the image.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np

from jitkern.generators.brgemm import Format, Output, Place, Tile
from jitkern.generators.conv import blocks, stage
from jitkern.generators.conv.blocks import (
    Block,
    Grid,
    Pieces,
    Shape,
    dense_steps,
    evenly,
    flat_axes,
    table_row,
)
from jitkern.generators.conv.estimates import CYCLES_PER_NANOSECOND, channel_tile
from jitkern.generators.conv.live_taps import live_share, reached_outputs
from jitkern.generators.conv.move import ALONG_CHANNELS, Move, Strided, best_spacing
from jitkern.generators.conv.problem import Problem, has_adjacent_channels, rounded
from jitkern.generators.conv.stage import Reading, Stage
from jitkern.generators.kernel import Kernel, Passed
from jitkern.generators.walk import runs_of, walk
from jitkern.runtime import host
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import ceil_div, larger, round_up, smaller
from jitkern.runtime.views import ITEMSIZES, Array, View
from jitkern.vector import Builder, Int, IntLike, select
from jitkern.x86 import Isa

ITEM_ROWS = 576
BLOCK_PIXELS = 128
RUN_PIXELS = 1024  # the fewest that are worth a run of their own
ITEMS = 128  # enough for any number of threads
MOST_LIVE = 0.96  # of the products are left, for skipping to be worth it
FAR = 2**60  # past any pixel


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
    pixel_steps: Passed  # in the staged block
    skips: bool
    tiles: Passed
    tile_table: (
        Passed  # of each tile's place in the totals, the offsets of its rows, and the box that it needs
    )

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
                self._add(b, corner, block, earlier)
                earlier.set(earlier + 1)
            self._store(b, self.sums.at(output, [run, first * self.taps]), outputs, inputs * self.taps)

    def _add(self, b: Builder, corner: Int, block: Block, earlier: Int) -> None:
        """Add one block to the totals, which hold so many `earlier` blocks."""
        images = Strided(b.int(0), 0, self.pixel_steps), self.panel.within(b.scratch)
        margin, axes = self._margin(b, images[1].address, block) if self.skips else 0, len(block.counts)
        with b.loop(self.tiles) as number:
            place, *entries = table_row(b, self.tile_table, number, 1 + self.rows + 2 * axes)
            rows, (firsts, counts) = (
                [corner + offset for offset in entries[: self.rows]],
                ([b.int(0)] * axes, block.counts),
            )
            if self.skips:
                firsts, counts = _clipped(block, entries[self.rows :: 2], entries[self.rows + 1 :: 2], margin)
            tile = Tile(b, Format(self.dtype, self.dtype), self.rows, self.width)
            runs = runs_of(counts, *(image.steps for image in images))
            with walk(b, runs, [image.at(0, firsts).address for image in images]) as (offset, grad):
                tile.step([row + offset for row in rows], grad)
            totals = Place(b.scratch + self.totals + place, self.row_bytes * (self.taps if self.skips else 1))
            with b.if_(earlier != 0):
                tile.add(totals)
            with b.else_():  # or the sign of a sum that underflows would depend on what is skipped
                tile.add(Place(b.table(bytes(self.row_bytes)), 0))
            tile.store(Output(self.dtype), [totals])

    def _margin(self, b: Builder, panel: Int, block: Block) -> Int:
        """Return how far into the padding to go: all the way if it would make a NaN of the gradient."""
        checks = [b.var(b.zeros(self.dtype)) for _ in range(0, self.row_bytes, b.isa.vector_bytes)]
        with b.loop(panel, panel + block.pixels * self.row_bytes, self.row_bytes) as row:
            for index, check in enumerate(checks):
                check.set(check + b.load(row + index * b.isa.vector_bytes, self.dtype))
        return select((sum(checks[1:], checks[0]) * 0).is_nan().any(), b.int(FAR), 0)

    def _store(self, b: Builder, sums: Strided, outputs: Int, count: Int) -> None:
        """Transpose the totals into the order of a weight."""
        totals = Strided(b.scratch + self.totals, ITEMSIZES[self.dtype], [self.row_bytes])
        move = Move(self.dtype, self.dtype, ALONG_CHANNELS, 1, Output(self.dtype), has_slack=True)
        move.copy(b, [totals, Strided(sums.address, sums.channel, sums.steps[1:])], outputs, [count])


def _clipped(
    block: Block, firsts: list[Int], ends: list[Int], margin: IntLike
) -> tuple[list[Int], list[Int]]:
    """Return the part of a block that lies in a box with a margin: where it starts there, and its lengths."""
    starts = [(first - margin - at).max(0) for first, at in zip(firsts, block.origin, strict=True)]
    stops = [(end + margin - at).min(count) for end, at, count in zip(ends, *block, strict=True)]
    return starts, [stop - start for start, stop in zip(starts, stops, strict=True)]


class WeightGradientPlanner:
    """Plans it for a problem that is not merged, and whose one output is the gradient of the result."""

    def __init__(self, problem: Problem, isa: Isa, dtype: str) -> None:
        self.is_sequence, problem = len(problem.axes) == 2, problem.merged()
        self.problem, self.dtype, self.itemsize = problem, dtype, ITEMSIZES[dtype]
        inputs, outputs = problem.group_inputs, problem.group_outputs
        self.rows, self.width = channel_tile(isa, Format(dtype, dtype), outputs)
        self.lanes, self.taps = isa.vector_bytes // self.itemsize, problem.taps
        most = round_up(ceil_div(ITEM_ROWS, self.taps), self.lanes)
        self.inputs = min(inputs, evenly(inputs, most, self.lanes))  # of an item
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

    def _skips(self) -> bool:
        """Tell whether skipping saves more than tiles of one tap waste."""
        waste = round_up(self.inputs, self.rows) / self.inputs
        return not self.is_sequence and waste < 1.5 and live_share(self.problem, rows=1) * waste < MOST_LIVE

    def _tiles(self, reading: Reading, skips: bool) -> Array:
        """Return the table of tiles."""
        offsets = np.add.outer(blocks.offsets([range(self.inputs)], [reading.channel]), reading.taps).ravel()
        reached = (
            reached_outputs(axis) if skips and axis.is_padded else [(0, FAR)] * (axis.size if skips else 1)
            for axis in self.problem.axes
        )
        boxes = [sum(box, ()) for box in itertools.product(*reached)]  # one for each tap, or for all
        rows, row_bytes = np.arange(self.rows) * len(boxes), self.width * self.itemsize
        tops = range(0, offsets.size, self.rows * len(boxes))
        tiles = ((first, box) for top in tops for first, box in enumerate(boxes, top))
        return np.array([(at * row_bytes, *offsets.take(at + rows, mode="clip"), *box) for at, box in tiles])

    def launch(self, plan: Plan, sums: View) -> None:
        """Add the kernel."""
        problem, block, dtype, (grad,) = self.problem, self.block, self.dtype, self.problem.outputs
        pixel = self.inputs if has_adjacent_channels(problem.x) else 0
        staging, reading = Stage.of(plan, problem, stage.segments(problem, block), self.inputs, dtype, pixel)
        row_bytes = self.width * self.itemsize
        totals = reading.scratch + row_bytes * math.prod(block)
        skips = self._skips()
        tiles = self._tiles(reading, skips)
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
            pixel_steps=reading.steps,
            skips=skips,
            tiles=len(tiles),
            tile_table=plan.table(tiles),
        )
        cost = grad.size * problem.depth // (self.lanes * 2 * CYCLES_PER_NANOSECOND)
        scratch = totals + row_bytes * ((self.inputs + self.rows) * self.taps + self.lanes)
        kernel.launch(plan, work=self.items.size, cost=cost, scratch=scratch)
