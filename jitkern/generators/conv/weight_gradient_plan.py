"""Chooses the tiles, the block and the runs for the gradient of a weight."""

from __future__ import annotations

import itertools
import math

import numpy as np

from jitkern.generators.brgemm import Format, Output
from jitkern.generators.brgemm.tile import MOST_ROWS
from jitkern.generators.conv import blocks, stage
from jitkern.generators.conv.blocks import Grid, Pieces, Shape, dense_steps, evenly, flat_axes
from jitkern.generators.conv.estimates import CYCLES_PER_NANOSECOND, channel_tile, tile_cycles
from jitkern.generators.conv.live_taps import live_share, reached_outputs
from jitkern.generators.conv.move import ALONG_CHANNELS, FAR, Move, Strided, best_spacing
from jitkern.generators.conv.problem import Problem, has_adjacent_channels, rounded
from jitkern.generators.conv.stage import Reading, Stage
from jitkern.generators.conv.weight_gradient import ENDLESS, Tiles, WeightGradient
from jitkern.runtime import host
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import ceil_div, larger, round_up, smaller
from jitkern.runtime.views import CACHE_LINE, ITEMSIZES, View
from jitkern.x86 import Isa

ITEM_ROWS = 576  # inputs times taps
ITEM_CHANNELS = 64  # outputs, or the inputs of several groups
BLOCK_PIXELS = 128
RUN_PIXELS = 1024  # the fewest that are worth a run of their own
ITEMS = 128  # enough for any number of threads
MOST_LIVE = 0.96  # of the products are left, for skipping to be worth it
MOST_WASTE = 1.2  # the rows of tiles over those in use
SCATTER = 3  # cycles to move one element


class WeightGradientPlanner:
    """Plans a problem that is not merged, and whose one output is the gradient of the result."""

    def __init__(self, problem: Problem, isa: Isa, dtype: str) -> None:
        self.is_sequence, problem = len(problem.axes) == 2, problem.merged()
        self.problem, self.dtype, self.itemsize = problem, dtype, ITEMSIZES[dtype]
        inputs, outputs = problem.group_inputs, problem.group_outputs
        self.lanes, self.taps = isa.vector_bytes // self.itemsize, problem.taps
        most = round_up(ceil_div(ITEM_ROWS, self.taps), self.lanes)
        self.inputs = min(inputs, evenly(inputs, most, self.lanes))  # of an item
        first, *others = problem.lengths  # only lengths that fit into a block need be known
        lengths = rounded(first), *(int(n) if n <= BLOCK_PIXELS else rounded(n) for n in others)
        self.block, _ = min(blocks.block_shapes(lengths, BLOCK_PIXELS), key=self._waste)
        self.grid = Grid.of(problem.lengths, self.block)
        self.rows, self.width = channel_tile(isa, Format(dtype, dtype), outputs)
        transposed = self._transposed_tile(isa, min(math.prod(lengths), RUN_PIXELS))
        self.is_transposed, (self.rows, self.width) = bool(transposed), transposed or (self.rows, self.width)
        self.outputs = outputs if transposed else evenly(outputs, ITEM_CHANNELS, self.width)  # of an item
        self.items = self._items()

    def _items(self) -> Grid:
        """Cut the work into runs, groups, inputs and outputs."""
        problem, inputs = self.problem, self.problem.group_inputs
        # Small groups of a channels-last image share cache lines, so they take each block in turn.
        together = min(ceil_div(ITEM_CHANNELS, inputs), ceil_div(ITEM_ROWS, inputs * self.taps))
        groups = min(together, problem.groups) if has_adjacent_channels(problem.x) else 1
        channels, share = (problem.groups, inputs, problem.group_outputs), (groups, self.inputs, self.outputs)
        shares = Grid.of(channels, share).size
        runs = larger(self.grid.size // ceil_div(RUN_PIXELS, math.prod(self.block)), 1)
        if shares % 2:  # so that two threads have equally many items
            runs = smaller(round_up(runs, 2), larger(self.grid.size // 2, 1))
        return Grid.of((smaller(runs, ceil_div(ITEMS, shares)), *channels), (1, *share))

    def _waste(self, candidate: tuple[Shape, Pieces]) -> float:
        """Return the overhead of a block, in steps of a tile."""
        block, pieces = candidate
        copied = stage.copied_pixels(stage.segments(self.problem, block))
        held = copied * self.inputs * self.itemsize / host.cache_sizes().l2
        return sum(number for _, number in pieces) * (4 + copied / self.taps / 8) * max(1, 4 * held) ** 2

    def _transposed_tile(self, isa: Isa, pixels: int) -> tuple[int, int] | None:
        """Return the rows and width of a transposed tile, if that is faster over a run of so many pixels."""
        last, outputs, depth = self.problem.axes[-1], self.problem.group_outputs, self.inputs * self.taps
        # The stage must lay the inputs of a row of the window side by side.
        is_one_run = last.dilation == 1 and last.stride <= last.size and self.inputs * self.itemsize % 512
        if not is_one_run or outputs > 2 * self.lanes:
            return None
        lines, run = self.taps // last.size, ceil_div(self.inputs * last.size, self.lanes)

        def cycles(tile: tuple[int, int]) -> float:
            count = lines * ceil_div(outputs, tile[0]) * ceil_div(run, tile[1])
            return count * tile_cycles(*tile, pixels, aligned=self.inputs % self.lanes == 0)

        tiles = itertools.product(range(1, MOST_ROWS + 1), range(1, 7))
        rows, vectors = best = min((x for x in tiles if (x[0] + 1) * x[1] < isa.registers), key=cycles)
        count = ceil_div(depth, self.rows) * ceil_div(outputs, self.width)
        plain = count * tile_cycles(self.rows, self.width // self.lanes, pixels)
        return (rows, vectors * self.lanes) if cycles(best) + SCATTER * depth * outputs < plain else None

    def _tiles(self, plan: Plan, reading: Reading, start: int) -> Tiles:
        """Return tiles whose columns are outputs, with their totals at `start`."""
        waste, axes = round_up(self.inputs, self.rows) / self.inputs, self.problem.axes
        skips = not self.is_sequence and waste * live_share(self.problem, rows=1) < MOST_LIVE
        reached = (reached_outputs(axis) if axis.is_padded else [(0, ENDLESS)] * axis.size for axis in axes)
        boxes = [sum(box, ()) for box in itertools.product(*reached)] if skips else [()] * self.taps
        # Tiles of one tap leave rows idle. But these share a cache line, which pays under a stride.
        is_spread = reading.channel == self.itemsize and any(axis.stride > 1 for axis in axes)
        step = self.taps if skips or (is_spread and waste < MOST_WASTE) else 1
        offsets = np.add.outer(blocks.offsets([range(self.inputs)], [reading.channel]), reading.taps).ravel()
        rows, pitch = np.arange(self.rows) * step, self.outputs * self.itemsize
        table = [
            (first * pitch, 0, *offsets.take(first + rows, mode="clip"), *box)
            for top in range(0, offsets.size, self.rows * step)
            for first, box in enumerate(boxes[:step], top)
        ]
        last = (self.problem.group_inputs - 1) % self.inputs + 1
        counts = len(table), ceil_div(last * self.taps, self.rows * step) * step
        totals = Strided(start, self.itemsize, (self.taps * pitch, pitch))
        shape = self.dtype, self.rows, self.width, False, skips
        return Tiles(*shape, totals, pitch * step, counts, plan.table(np.array(table)))

    def _transposed_tiles(self, plan: Plan, reading: Reading, start: int) -> Tiles:
        """Return tiles whose rows are outputs."""
        size, pixel = self.problem.axes[-1].size, self.inputs * self.itemsize
        lines, piece = reading.taps[::size], self.width * self.itemsize
        line, offsets = round_up(size * pixel, piece), np.arange(self.outputs) * self.itemsize
        pitch, rows = len(lines) * line, np.arange(self.rows)
        table = [
            (top * pitch + index * line + at, tap + at, *offsets.take(top + rows, mode="clip"))
            for index, tap in enumerate(lines)
            for at, top in itertools.product(range(0, line, piece), range(0, self.outputs, self.rows))
        ]
        totals = Strided(start, pitch, (self.itemsize, line, pixel))
        shape = self.dtype, self.rows, self.width, True, False
        return Tiles(*shape, totals, pitch, (len(table),) * 2, plan.table(np.array(table)))

    def launch(self, plan: Plan, sums: View) -> None:
        """Add the kernel."""
        problem, block, dtype, (grad,) = self.problem, self.block, self.dtype, self.problem.outputs
        pixel = self.inputs if self.is_transposed or has_adjacent_channels(problem.x) else 0
        staging, reading = Stage.of(plan, problem, stage.segments(problem, block), self.inputs, dtype, pixel)
        panel = Strided(reading.scratch, self.itemsize, dense_steps(block, self.outputs * self.itemsize))
        start = round_up(panel.address + panel.steps[0] * block[0], CACHE_LINE)
        if self.is_transposed:
            tiles, size = self._transposed_tiles(plan, reading, start), problem.axes[-1].size
            window, to_sums = [self.taps // size, size], Move(dtype, dtype, FAR, 1, Output(dtype))
            end = tiles.totals.channel * round_up(self.outputs, self.rows)
        else:
            tiles, window = self._tiles(plan, reading, start), [self.taps]
            to_sums = Move(dtype, dtype, ALONG_CHANNELS, 1, Output(dtype), flat=2, has_slack=True)
            end = tiles.totals.steps[-1] * (self.inputs * self.taps + self.lanes) + self.rows * tiles.row_step
        spacings = best_spacing(grad), ALONG_CHANNELS
        ahead = blocks.next_block(problem.lengths, block, grad.byte_strides[1:])
        to_panel = Move(grad.dtype, dtype, *spacings, Output(dtype), flat_axes([grad], block), ahead=(ahead,))
        run, output, _ = sums.byte_strides
        target = Strided(sums, output, (run, *dense_steps([self.inputs, *window], self.itemsize)))
        inputs = staging, reading.steps, Strided.of(grad), panel, to_panel
        kernel = WeightGradient(self.grid, self.items, *inputs, tiles, end, tuple(window), target, to_sums)
        cost = grad.size * problem.depth // (self.lanes * 2 * CYCLES_PER_NANOSECOND)
        kernel.launch(plan, work=self.items.size, cost=cost, scratch=start + end * self.items.block[1])
