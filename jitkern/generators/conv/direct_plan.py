"""Chooses the tile, the block and the split among threads for the direct kernel."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from jitkern.generators.brgemm import Format
from jitkern.generators.conv import blocks, estimates, stage
from jitkern.generators.conv.blocks import Drain, Grid, Shape, dense_steps, flat_axes, odd_lines
from jitkern.generators.conv.direct import AlongChannels, AlongPixels, Direct, Products, Share, Unit
from jitkern.generators.conv.estimates import Tiling, move_cycles, tile_cycles
from jitkern.generators.conv.live_taps import LiveTaps, live_share
from jitkern.generators.conv.move import ALONG_CHANNELS, Strided, best_spacing
from jitkern.generators.conv.problem import Problem, has_adjacent_channels, rounded
from jitkern.generators.conv.stage import InPlace, Reading, Segments, Stage
from jitkern.runtime import host
from jitkern.runtime.plan import MAX_CHUNKS, Plan
from jitkern.runtime.sizes import ceil_div, now, round_up
from jitkern.runtime.views import CACHE_LINE, ITEMSIZES, Array, View
from jitkern.x86 import Isa

PASS_DEPTH = 648  # the most products that are added in one chain
GAPLESS_DEPTH = 160  # with longer sums, a pass over the result to remove its gaps costs little
FILTER_VECTORS = (2, 4, 7, 8, 9, 10)  # in a tile whose taps share their loads
MOST_PIXELS = 4096  # in a block
SHARE_CHANNELS = 32  # output channels that are worth a work item
SHARE_RUN = 128  # channels that are worth copying together
MOST_SHARE_GROUPS = 8  # unless it takes more to fill a vector


def is_filter(problem: Problem, lanes: int) -> bool:
    """Tell whether a row's taps should share loads. That orders the sums, so its length counts roughly."""
    axis = problem.axes[-1]
    is_lone = problem.is_depthwise and problem.taps == axis.size and axis.stride == axis.dilation == 1
    return is_lone and lanes < axis.size <= PASS_DEPTH and rounded(axis.outputs) > lanes


class DirectPlanner:
    """Plans one problem with vectors along the output channels, or else along the pixels.

    If it `skips`, tiles of packed weights leave out the taps that lie in the padding.
    """

    def __init__(
        self, problem: Problem, isa: Isa, format: Format, along_channels: bool, skips: bool = False
    ) -> None:
        self.problem, self.isa, self.format, self.along_channels = problem, isa, format, along_channels
        self.lanes, self.itemsize = format.lanes(isa), ITEMSIZES[format.total]
        self.inputs, self.outputs = problem.group_inputs, problem.group_outputs
        self.summed_inputs = range(0, self.inputs, format.group)
        self.depth = problem.taps * len(self.summed_inputs)

        adjacent = has_adjacent_channels(problem.x)
        self.interleaved = along_channels and (adjacent or format.group > 1)
        self.spare_inputs = -self.inputs % format.group  # in the last load
        is_readable = along_channels and self.interleaved == adjacent and not self.spare_inputs
        self.live_share = live_share(problem) if skips else 1
        needs_padding = problem.is_padded and not (adjacent and self.live_share < 1)
        self.in_place = is_readable and not needs_padding and InPlace.suits(problem, format.a)

        self.is_filter = not along_channels and is_filter(problem, self.lanes)
        self.tiles = self._tiles()
        self.width = self.tiles[0][1 if along_channels else 0]  # the channels in a unit
        # A share is several small groups, for a copy to move long runs of channels, or a part of a large one.
        fewest = min(self.inputs, self.outputs)
        filling = max(ceil_div(self.lanes, fewest), min(ceil_div(SHARE_RUN, fewest), MOST_SHARE_GROUPS))
        self.share_groups = min(problem.groups, filling) if adjacent or problem.stores_channels else 1
        part = round_up(SHARE_CHANNELS, math.lcm(self.width, self.lanes if problem.stores_channels else 1))
        self.part = self.outputs if self.share_groups > 1 else min(part, self.outputs)
        self.shares = ceil_div(problem.groups, self.share_groups) * ceil_div(self.outputs, self.part)

    def _tiles(self) -> list[tuple[int, int]]:
        """Return the rows and columns of the tiles to choose from. They have equally many channels."""
        if self.along_channels:
            rows, width = estimates.channel_tile(self.isa, self.format, self.outputs)
            return [(rows, width), (rows - 1, width)]

        def widest(rows: int) -> int:
            return min((self.isa.registers - 1) // (rows + 1), 8)

        def cycles(rows: int) -> float:
            vectors = widest(rows)
            return ceil_div(self.outputs, rows) * tile_cycles(rows, vectors, 64, aligned=False) / vectors

        rows = self.outputs if self.outputs < 6 else min((4, 5, 6, 8), key=cycles)
        if self.is_filter:
            return [(rows, vectors * self.lanes) for vectors in FILTER_VECTORS]
        most = widest(rows)
        return [(rows, vectors * self.lanes) for vectors in {most, max(most - 1, 1), ceil_div(most, 2)}]

    def choose(self, threads: int = 1) -> Tiling:
        """Return the fastest block and tile."""
        problem, choices = self.problem, []
        # Each chunk of work that starts within a block stages that block again.
        cuts = threads * MAX_CHUNKS if threads > 1 and self.part < self.outputs else 0
        units = problem.groups * ceil_div(self.outputs, self.width)
        keeps_gaps = self.along_channels or self.is_filter or problem.taps == 1 or self.depth > GAPLESS_DEPTH
        aligned = self.along_channels or self.is_filter or problem.taps == 1
        depth = math.ceil(self.depth * self.live_share)
        candidates = blocks.block_shapes(problem.lengths, MOST_PIXELS)
        for (block, pieces), gapless in itertools.product(candidates, {False, not keeps_gaps}):
            if block[0] > 1 and problem.pads_by_image:
                continue
            layout = stage.segments(problem, block, not self.along_channels, gapless)
            steps = dense_steps(block if self.along_channels else [axis.extent for axis in layout], 1)
            lengths = [(_reach(shape, steps) + 1, number) for shape, number in pieces]
            count = sum(number for _, number in pieces)
            fixed = count * self._block_cycles(block, layout) + (count + cuts) * self._stage_cycles(layout)
            slowdown = self._misses(block, layout) * estimates.imbalance(pieces, self.shares, threads)
            for rows, columns in self.tiles:
                pixels = rows if self.along_channels else columns
                tiles = units * sum(ceil_div(length, pixels) * number for length, number in lengths)
                each = tile_cycles(rows, columns // self.lanes, depth, aligned)
                choices.append(Tiling((fixed + tiles * each) * slowdown, block, rows, columns, gapless))
        return min(choices)

    def _stage_cycles(self, layout: Sequence[Segments]) -> float:
        """Return the cycles to copy what a block reads."""
        if self.in_place:
            return 0
        reads = stage.source_spacing(self.problem, layout, self.interleaved)
        inputs, orders = self.inputs * self.problem.groups, (reads == ALONG_CHANNELS, self.interleaved)
        cycles = move_cycles(inputs, stage.copied_pixels(layout), layout[-1].extent, self.lanes, orders)
        return cycles * max(reads, 1)  # it loads the pixels between too

    def _block_cycles(self, block: Shape, layout: Sequence[Segments]) -> float:
        """Return the cycles of a block apart from its copy and its tiles."""
        problem, outputs = self.problem, self.outputs * self.problem.groups
        weights = outputs * self.depth * self.live_share * self.itemsize
        bytes_per_cycle = 24 if weights > host.cache_sizes().l2 // 2 else 256
        cycles = estimates.ITEM * self.shares + weights / bytes_per_cycle
        if self._stores_directly(block, layout):
            return cycles
        row = math.prod(block[-flat_axes(problem.outputs, block) :]) if self.along_channels else block[-1]
        orders = self.along_channels, problem.stores_channels
        return cycles + move_cycles(outputs, math.prod(block), row, self.lanes, orders)

    def _misses(self, block: Shape, layout: Sequence[Segments]) -> float:
        """Return the factor by which cache misses slow a block."""
        pixels = math.prod(block) if self.in_place and self.live_share < 1 else stage.copied_pixels(layout)
        staged = pixels * self.inputs * ITEMSIZES[self.format.a]
        sums = math.prod(block) * round_up(self.part, self.width) * self.itemsize
        held, caches = self.share_groups * (staged + sums), host.cache_sizes()
        return 1 + 0.03 * (held > caches.l1 * 3 // 4) + max(held / caches.l2 - 0.4, 0.0)

    def _stores_directly(self, block: Shape, layout: Sequence[Segments]) -> bool:
        """Tell whether tiles can go from registers to the result."""
        outputs = self.problem.outputs
        if self.along_channels:
            return self.problem.stores_channels and flat_axes(outputs, block) == len(block)
        staged = dense_steps([axis.extent for axis in layout], 1)
        return best_spacing(outputs[0]) == 1 and flat_axes(outputs, block, staged) == len(block)

    def launch(
        self, plan: Plan, weights: View | None, taps_first: bool, weight_sum: View | None = None
    ) -> None:
        """Add the kernel. Without weights, the sums are 0.

        They are (1, groups, panels, depth, width) if packed, or else (1, groups, outputs, depth). The depth
        runs over channels and then taps, or the other way if `taps_first`. To skip taps, it needs their sum.
        """
        problem, tiling, live = self.problem, self.choose(plan.threads), None
        if weight_sum and self.live_share < 1:
            live = LiveTaps.of(plan, problem, tiling.rows, len(self.summed_inputs), weight_sum)
        layout = stage.segments(problem, tiling.block, not self.along_channels, tiling.gapless)
        channels = self.share_groups * self.inputs
        pixel = channels + self.spare_inputs if self.interleaved else 0
        staging, reading = (
            InPlace.of(problem)
            if self.in_place
            else Stage.of(plan, problem, layout, channels, self.format.a, pixel)
        )
        offsets = plan.table(self._offsets(reading, taps_first)[: None if weights else 0])
        direct = self._stores_directly(tiling.block, layout)
        sums, scratch = self._sums(tiling, reading, direct)
        group_step, row_step = map(now, weights.byte_strides[1:3] if weights else (0, 0))
        products = self._products(plan, tiling, reading, offsets, row_step, direct, live)
        drain = Drain.of(problem, tiling.block, sums, self.format.total, self.along_channels)
        items = Grid.of((*problem.lengths, self.shares), (*tiling.block, 1))
        tables = self._tables(plan, group_step, row_step)
        kernel = Direct(items, staging, products, drain, weights, reading.channel, *tables)
        kernel.launch(plan, work=items.size, cost=tiling.nanoseconds(problem), scratch=scratch)

    def _offsets(self, reading: Reading, taps_first: bool) -> Array:
        """Return the offset of each product's input."""
        table: Array = np.add.outer(blocks.offsets([self.summed_inputs], [reading.channel]), reading.taps)
        return (table.T if taps_first else table).ravel()

    def _tables(self, plan: Plan, group_step: int, row_step: int) -> tuple[View, View]:
        """Return the tables of shares and of units, given the strides of the weights."""
        shares: list[Share] = []
        units: list[Unit] = []
        unit_step = row_step if self.along_channels else row_step * self.width
        firsts = range(0, self.problem.groups, self.share_groups)
        for first, start in itertools.product(firsts, range(0, self.outputs, self.part)):
            groups = min(self.share_groups, self.problem.groups - first)
            end, known = min(start + self.part, self.outputs), len(units)
            for group, at in itertools.product(range(groups), range(start, end, self.width)):
                weights = (first + group) * group_step + at // self.width * unit_step
                output = group * self.outputs + at - start
                units.append(Unit(group * self.inputs, output, self.outputs - at, weights))
            inputs = first * self.inputs, groups * self.inputs
            outputs = first * self.outputs + start, groups * (end - start)
            shares.append(Share(*inputs, int(start > 0), *outputs, known, len(units)))
        return plan.table(np.array(shares)), plan.table(np.array(units))

    def _sums(self, tiling: Tiling, reading: Reading, direct: bool) -> tuple[Strided, int]:
        """Return where sums wait, after the staged block, and the bytes of scratch memory in all."""
        channels = self.width if direct else self.share_groups * round_up(self.part, self.width)
        if self.along_channels:
            pitch = odd_lines(channels * self.itemsize)
            sums = Strided(reading.scratch, self.itemsize, dense_steps(tiling.block, pitch))
            return sums, sums.address + pitch * (math.prod(tiling.block) + tiling.rows + self.lanes)
        tile_bytes = tiling.columns * self.itemsize
        reach = _reach(tiling.block, list(map(now, reading.steps)))
        plane = odd_lines(round_up(reach + self.itemsize, tile_bytes))
        start = reading.scratch + round_up(tile_bytes, CACHE_LINE)  # the last tile reads past the copy
        return Strided(start, plane, reading.steps), start + plane * (channels + self.lanes + 1)

    def _products(
        self,
        plan: Plan,
        tiling: Tiling,
        reading: Reading,
        table: View,
        row_step: int,
        direct: bool,
        live: LiveTaps | None,
    ) -> Products:
        depth, (_, _, rows, columns, _) = now(table.size), tiling
        passes, ragged = max(ceil_div(depth, PASS_DEPTH), 1), self.outputs % self.width != 0
        if self.along_channels and self.outputs <= self.width and direct:
            columns, ragged = self.outputs, False
        output = self.problem.output if direct else None
        shared = self.format, rows, columns, passes > 1, ragged, output, table, depth, ceil_div(depth, passes)
        if not self.along_channels:
            return AlongPixels(*shared, row_step, depth if self.is_filter else 0)
        pixels = blocks.offsets(list(map(range, tiling.block)), reading.steps)
        # Between them, the tiles of one pass fetch the weights of the next.
        ahead = min(ceil_div(self.width * self.format.column_bytes, ceil_div(len(pixels), rows)), CACHE_LINE)
        pixel_table = plan.table(np.append(pixels, [0] * rows))
        return AlongChannels(*shared, self.in_place, ahead, pixel_table, live)


class OverlapPlanner(DirectPlanner):
    """Plans to add shifted planes. Each output has a plane for every tap, which only that tap reads."""

    def __init__(self, problem: Problem, isa: Isa, format: Format) -> None:
        super().__init__(problem, isa, format, along_channels=False)
        self.depth = problem.taps

    def _offsets(self, reading: Reading, taps_first: bool) -> Array:
        return blocks.offsets([self.summed_inputs], [reading.channel]) + reading.taps

    @classmethod
    def add_to(cls, plan: Plan, problem: Problem, planes: View, factors: View) -> None:
        """Add the kernel. `planes` of (1, outputs * taps, N, *spatial) take the place of the image."""
        x = planes._replace(shape=planes.shape[1:], strides=planes.strides[1:])
        problem = problem._replace(x=x, groups=problem.group_outputs).merged()
        cls(problem, plan.isa, Format(x.dtype, x.dtype)).launch(plan, factors, taps_first=False)


def _reach(shape: Sequence[int], steps: Sequence[int]) -> int:
    """Return the distance from the first element of a box to the last."""
    return sum((count - 1) * step for count, step in zip(shape, steps, strict=True))
