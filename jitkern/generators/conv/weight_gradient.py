"""The gradient of a convolution's weight: register tiles that sum over the pixels of a staged block.

A tile's rows are (input channel, tap) pairs, and its columns are output channels. Where much of the window
meets padding, its rows share a tap, and it skips the pixels at which that reads none of the image.
With few outputs the tile is transposed: its columns are the inputs of one row of the window, side by side.

A work item adds up a run of blocks for some groups, or a part of one. The runs are summed afterwards, and do
not depend on the number of threads.
"""

from __future__ import annotations

from dataclasses import dataclass

from jitkern.generators.brgemm import Format, Output, Place, Tile
from jitkern.generators.conv.blocks import Block, Grid, table_row
from jitkern.generators.conv.move import Move, Strided
from jitkern.generators.conv.stage import Stage
from jitkern.generators.kernel import Kernel, Part, Passed
from jitkern.generators.walk import Run, runs_of, walk
from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Builder, Int, IntLike, select

ENDLESS = 2**60  # past any pixel
CHECKS = 4  # vectors that are added side by side


@dataclass(frozen=True)
class Tiles(Part):
    """The tiles of a work item, whose sums wait in the scratch memory."""

    dtype: str
    rows: int
    width: int
    is_transposed: bool
    skips: bool
    totals: Strided  # by output channel, input channel and tap
    row_step: Passed  # there, from one row of a tile to the next
    counts: Passed  # in a panel, which is one tile wide: for most items, and for a group's last inputs
    # For each: its place in the totals, the offsets of its columns and of each row in what they read,
    # and if it skips, the first pixel that it needs and the one past the last, along each axis.
    table: Passed

    def add(
        self,
        b: Builder,
        block: Block,
        x: Strided,
        grad: Strided,
        count: Int,
        panels: IntLike,
        memory: Int,
        earlier: Int,
    ) -> None:
        """Add one block to the totals in some memory, which hold so many `earlier` blocks."""
        left, right = (grad, x) if self.is_transposed else (x, grad)
        margin = self._margin(b, block, grad) if self.skips else 0
        size = self.width * ITEMSIZES[self.dtype]
        with b.loop(0, panels * size, size) as panel, b.loop(count) as number:
            width = 2 + self.rows + 2 * len(block.counts) * self.skips
            place, column, *entries = table_row(b, self.table, number, width)
            rows, box = [left.address + offset for offset in entries[: self.rows]], entries[self.rows :]
            starts, counts = [b.int(0), right.address + column + panel], block.counts
            if self.skips:
                firsts, counts = _clipped(block, box[::2], box[1::2], margin)
                starts = [
                    Strided(at, 0, y.steps).at(0, firsts).address
                    for at, y in zip(starts, (left, right), strict=True)
                ]
            tile = Tile(b, Format(self.dtype, self.dtype), self.rows, self.width)
            with walk(b, runs_of(counts, left.steps, right.steps), starts) as (offset, vectors):
                tile.step([row + offset for row in rows], vectors)
            totals = Place(memory + self.totals.address + place + panel, self.row_step)
            with b.if_(earlier != 0):
                tile.add(totals)
            with b.else_():  # or the sign of a sum that underflows would depend on what is skipped
                tile.add(Place(b.table(bytes(size)), 0))
            tile.store(Output(self.dtype), [totals])

    def _margin(self, b: Builder, block: Block, grad: Strided) -> Int:
        """Return how far into the padding to go: all the way if it would make a NaN of the gradient."""
        checks, size = [b.var(b.zeros(self.dtype)) for _ in range(CHECKS)], b.isa.vector_bytes
        with b.loop(grad.address, grad.address + block.pixels * grad.steps[-1], CHECKS * size) as address:
            for index, check in enumerate(checks):
                check.set(check + b.load(address + index * size, self.dtype))
        return select((sum(checks[1:], checks[0]) * 0).is_nan().any(), b.int(ENDLESS), 0)


def _clipped(
    block: Block, firsts: list[Int], ends: list[Int], margin: IntLike
) -> tuple[list[Int], list[Int]]:
    """Return the part of a block that lies in a box with a margin: where it starts there, and its lengths."""
    starts = [(first - margin - at).max(0) for first, at in zip(firsts, block.origin, strict=True)]
    stops = [(end + margin - at).min(count) for end, at, count in zip(ends, *block, strict=True)]
    return starts, [stop - start for start, stop in zip(starts, stops, strict=True)]


@dataclass(frozen=True)
class WeightGradient(Kernel):
    """Writes sums of shape (runs, output channels, input channels, taps)."""

    grid: Grid  # of pixels
    items: Grid  # of runs, groups, and the input and output channels of a group
    stage: Stage
    pixel_steps: Passed  # in the staged block
    grad: Strided
    panel: Strided  # a block of `grad` in the scratch memory
    to_panel: Move
    tiles: Tiles
    totals_bytes: Passed  # of each group
    window: Passed  # the taps, along one axis or several
    sums: Strided
    to_sums: Move

    def emit(self, b: Builder) -> None:
        zeros, (runs, _, group_inputs, group_outputs) = b.var(-1), self.items.lengths
        panel = self.panel.within(b.scratch)
        with self.items.blocks(b, b.begin, b.end) as item:
            (run, first, channel, column), (_, groups, inputs, outputs) = item
            start, end = (self.grid.size * index // runs for index in (run, run + 1))
            panels = 1 if self.tiles.is_transposed else (outputs - 1) // self.tiles.width + 1
            count = select(channel + inputs < group_inputs, *self.tiles.counts)
            each_group = [Run(groups, [group_inputs, group_outputs, self.totals_bytes])]
            firsts = [first * group_inputs + channel, first * group_outputs + column, b.scratch]
            earlier = b.var(0)
            with self.grid.blocks(b, start, end) as block:
                with walk(b, each_group, firsts) as (source, output, memory):
                    x = Strided(self.stage.load(b, block.origin, source, inputs, zeros), 0, self.pixel_steps)
                    self.to_panel.copy(b, [self.grad.at(output, block.origin), panel], outputs, block.counts)
                    self.tiles.add(b, block, x, panel, count, panels, memory, earlier)
                earlier.set(earlier + 1)
            with walk(b, each_group, firsts) as (_, output, memory):
                sums = self.sums.at(output, [run, channel])
                images = self.tiles.totals.within(memory), Strided(sums.address, sums.channel, sums.steps[1:])
                self.to_sums.copy(b, images, outputs, [inputs, *self.window])
