"""Chooses the tile, the block and the split among threads for the direct kernel."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitkern.generators.brgemm import Format
from jitkern.generators.brgemm.tile import MOST_ROWS
from jitkern.generators.conv import blocks, estimates, stage
from jitkern.generators.conv.blocks import Drain, Grid, Shape, dense_steps, flat_axes, odd_lines
from jitkern.generators.conv.direct import AlongChannels, AlongPixels, Channels, Direct, Products
from jitkern.generators.conv.estimates import Choice, move_cycles, tile_cycles
from jitkern.generators.conv.parts import Strided
from jitkern.generators.conv.problem import Problem, has_adjacent_channels
from jitkern.generators.conv.stage import Reading, Segments
from jitkern.runtime import host
from jitkern.runtime.plan import MAX_CHUNKS, Plan
from jitkern.runtime.sizes import ceil_div, now, round_up
from jitkern.runtime.views import ALIGNMENT, ITEMSIZES, View
from jitkern.x86 import Isa

PASS_DEPTH = 648  # the most products that are added in one chain
GAPLESS_DEPTH = 160  # with longer sums, a pass over the result to remove its gaps costs little
MOST_PIXELS = 4096  # in a block
PART_CHANNELS = 32  # output channels that are worth a work item


class Planner:
    """Plans one problem with vectors along the output channels, or else along the pixels."""

    def __init__(self, problem: Problem, isa: Isa, format: Format, along_channels: bool) -> None:
        # A depthwise layer is one group, in which each lane reads its own input channel.
        one_each = problem.groups > 1 and problem.group_inputs == problem.group_outputs == 1
        self.by_lane = along_channels and one_each and format.group == 1
        problem = problem._replace(groups=1) if self.by_lane else problem
        self.problem, self.isa, self.format, self.along_channels = problem, isa, format, along_channels
        self.lanes, self.itemsize = format.lanes(isa), ITEMSIZES[format.total]
        self.inputs, self.outputs = problem.group_inputs, problem.group_outputs
        self.summed_inputs = range(0, 1 if self.by_lane else self.inputs, format.group)
        self.depth = problem.taps * len(self.summed_inputs)
        adjacent = has_adjacent_channels(problem.x)
        self.interleaved = along_channels and (adjacent or format.group > 1 or self.by_lane)
        read_together = self.lanes if self.by_lane else format.group
        whole_groups = self.inputs % read_together == 0 and self.interleaved == adjacent
        self.in_place = along_channels and whole_groups and stage.can_stay(problem, format.a)
        self.tiles = self._tiles()
        self.width = self.tiles[0][1 if along_channels else 0]
        self.channels = self._share_channels()
        self.block_items: int = self.channels.slabs * self.channels.parts

    def _tiles(self) -> list[tuple[int, int]]:
        """Return the rows and columns of the tiles to choose from. They have equally many channels."""
        if self.by_lane:
            return [(MOST_ROWS, self.lanes)]
        if self.along_channels:
            rows, width = estimates.channel_tile(self.isa, self.format, self.outputs)
            return [(rows, width), (rows - 1, width)]

        def widest(rows: int) -> int:
            return min((self.isa.registers - 1) // (rows + 1), 8)

        def cycles(rows: int) -> float:
            vectors = widest(rows)
            return ceil_div(self.outputs, rows) * tile_cycles(rows, vectors, 64, aligned=False) / vectors

        rows = self.outputs if self.outputs < 6 else min((4, 5, 6, 8), key=cycles)
        most = widest(rows)
        return [(rows, vectors * self.lanes) for vectors in {most, max(most - 1, 1), ceil_div(most, 2)}]

    def _share_channels(self) -> Channels:
        """Stage small groups together where that fills vectors, and cut large ones into several items."""
        problem, units = self.problem, ceil_div(self.outputs, self.width)
        mixed = has_adjacent_channels(problem.x) or problem.lane_axis == 0
        groups = min(problem.groups, ceil_div(self.lanes, min(self.inputs, self.outputs)) if mixed else 1)
        part_units = groups * units
        if groups == 1:
            whole_vectors = self.lanes // math.gcd(self.width, self.lanes) if problem.lane_axis == 0 else 1
            part_units = min(units, round_up(ceil_div(PART_CHANNELS, self.width), whole_vectors))
        slabs, parts = ceil_div(problem.groups, groups), ceil_div(groups * units, part_units)
        return Channels(
            self.width, problem.groups, self.inputs, self.outputs, units, groups, slabs, parts, part_units
        )

    def choose(self, threads: int = 1) -> Choice:
        """Return the fastest block and tile."""
        problem, choices = self.problem, []
        # Each chunk of work that starts within a block stages that block again.
        cuts = threads * MAX_CHUNKS if threads > 1 and self.channels.parts > 1 else 0
        units = problem.groups * self.channels.group_units
        keeps_gaps = self.along_channels or problem.taps == 1 or self.depth > GAPLESS_DEPTH
        candidates = blocks.block_shapes(problem.axes, MOST_PIXELS)
        for (block, shapes), gapless in itertools.product(
            candidates, [False] if keeps_gaps else [False, True]
        ):
            if block[0] > 1 and problem.pads_by_image:
                continue
            layout = stage.segments(problem.axes, block, not self.along_channels, gapless)
            steps = dense_steps(block if self.along_channels else [axis.extent for axis in layout], 1)
            lengths = [(_reach(shape, steps) + 1, number) for shape, number in shapes]
            count = sum(number for _, number in shapes)
            fixed = count * self._block_cycles(block, layout) + (count + cuts) * self._stage_cycles(layout)
            slowdown = self._misses(block, layout) * estimates.imbalance(shapes, self.block_items, threads)
            for rows, columns in self.tiles:
                tiles = sum(
                    ceil_div(n, rows if self.along_channels else columns) * times for n, times in lengths
                )
                each = tile_cycles(rows, columns // self.lanes, self.depth, self.along_channels)
                choices.append(
                    Choice((fixed + tiles * units * each) * slowdown, block, rows, columns, gapless)
                )
        return min(choices)

    def _stage_cycles(self, layout: Sequence[Segments]) -> float:
        """Return the cycles to copy what a block reads."""
        if self.in_place:
            return 0
        orders = stage.reads_channels(self.problem, layout, self.interleaved), self.interleaved
        inputs = self.inputs * self.problem.groups
        return move_cycles(inputs, stage.copied_pixels(layout), layout[-1].extent, self.lanes, orders)

    def _block_cycles(self, block: Shape, layout: Sequence[Segments]) -> float:
        """Return the cycles of a block apart from its copy and its tiles."""
        problem, lanes = self.problem, self.lanes
        outputs = self.outputs * problem.groups
        cycles = float(estimates.ITEM * self.block_items)
        if not self._stores_directly(block, layout):
            row = math.prod(block[-flat_axes(problem.outputs, block) :]) if self.along_channels else block[-1]
            cycles += move_cycles(
                outputs, math.prod(block), row, lanes, (self.along_channels, problem.lane_axis == 0)
            )
        weights = outputs * self.depth * self.itemsize
        return cycles + weights / (24 if weights > host.cache_sizes().l2 // 2 else 256)

    def _misses(self, block: Shape, layout: Sequence[Segments]) -> float:
        """Return the factor by which cache misses slow a block."""
        caches, channels = host.cache_sizes(), self.channels
        held = stage.copied_pixels(layout) * channels.slab_groups * self.inputs * ITEMSIZES[self.format.a]
        held = int(held + math.prod(block) * channels.part_units * self.width * self.itemsize)
        return 1 + 0.03 * (held > caches.l1 * 3 // 4) + max(held / caches.l2 - 0.4, 0.0)

    def _stores_directly(self, block: Shape, layout: Sequence[Segments]) -> bool:
        """Tell whether tiles can go from registers to the result."""
        problem = self.problem
        if self.along_channels:
            return problem.lane_axis == 0 and flat_axes(problem.outputs, block) == len(block)
        staged = dense_steps([axis.extent for axis in layout], 1)
        adjacent = problem.lane_axis == -1 and problem.outputs[0].strides[-1] == 1
        return adjacent and flat_axes(problem.outputs, block, staged) == len(block)

    def launch(self, plan: Plan, weights: View | None, taps_first: bool, gate: View | None = None) -> None:
        """Add the kernel. Weights are (groups, panels, depth, width) if packed, or else (groups, out, depth).

        The depth runs over channels and then taps, or the other way if `taps_first`. Without weights, the
        sums are 0. With a `gate`, the kernel does nothing unless one of those flags is set.
        """
        problem, format, choice = self.problem, self.format, self.choose(plan.threads)
        layout = stage.segments(problem.axes, choice.block, not self.along_channels, choice.gapless)
        if self.in_place:
            staging, reading = stage.in_place(problem)
        else:
            channels = self.channels.slab_groups * self.inputs
            spare = -self.inputs % (self.lanes if self.by_lane else format.group)  # to keep loads aligned
            staging, reading = stage.staged(
                plan, problem, layout, channels, format.a, self.interleaved, spare
            )
        table = np.add.outer(np.array(self.summed_inputs) * int(reading.channel), reading.taps)
        offsets = plan.table((table.T if taps_first else table).ravel()[: None if weights else 0])
        direct = self._stores_directly(choice.block, layout)
        sums, scratch = self._sums(choice, reading, direct)
        group_step, row_step = weights.byte_strides[:2] if weights else (0, 0)
        grid = Grid.of(problem.axes, choice.block)
        kernel = Direct(
            grid,
            self.channels,
            staging,
            self._products(plan, choice, reading, offsets, now(row_step), direct),
            Drain.of(problem, choice.block, sums, format.total, self.along_channels),
            weights,
            weight_steps=(group_step, row_step * (1 if self.along_channels else self.width)),
            input_steps=(reading.channel * self.inputs, *reading.steps),
            gate=(gate, gate.size * gate.itemsize) if gate else (),
        )
        cost = 0 if gate else choice.nanoseconds(problem)  # a gate is nearly always shut
        kernel.launch(plan, work=grid.size * self.block_items, cost=cost, scratch=scratch)

    def _sums(self, choice: Choice, reading: Reading, direct: bool) -> tuple[Strided, int]:
        """Return where sums wait, after the staged block, and the bytes of scratch memory in all."""
        channels = self.width * (1 if direct else self.channels.part_units)
        if self.along_channels:
            pitch = odd_lines(channels * self.itemsize)
            sums = Strided(reading.scratch, self.itemsize, dense_steps(choice.block, pitch))
            return sums, sums.address + pitch * (math.prod(choice.block) + choice.rows + self.lanes)
        tile_bytes = choice.columns * self.itemsize
        plane = odd_lines(
            round_up(_reach(choice.block, list(map(now, reading.steps))) + self.itemsize, tile_bytes)
        )
        start = reading.scratch + round_up(tile_bytes, ALIGNMENT)  # the last tile reads past the staged block
        return Strided(start, plane, reading.steps), start + plane * (channels + self.lanes + 1)

    def _products(
        self, plan: Plan, choice: Choice, reading: Reading, table: View, row_step: int, direct: bool
    ) -> Products:
        depth, small = now(table.size), choice.rows * choice.columns <= 16 * self.lanes
        unroll = next(count for count in ((2, 3, 1) if small else (1,)) if depth % count == 0)
        passes = max(ceil_div(depth, PASS_DEPTH), 1)
        single = self.along_channels and self.channels.group_units == 1 and direct
        shared: dict[str, Any] = {
            "format": self.format,
            "rows": choice.rows,
            "columns": self.outputs if single else choice.columns,
            "unroll": unroll,
            "many_passes": passes > 1,
            "ragged": self.outputs % self.width != 0 and not single,
            "output": self.problem.output if direct else None,
            "table": table,
            "depth": depth,
            "pass_depth": round_up(ceil_div(depth, passes), unroll),
        }
        if not self.along_channels:
            return AlongPixels(**shared, row_step=row_step)
        pixels = blocks.offsets(choice.block, reading.steps)
        padded = plan.table(np.concatenate([pixels, np.zeros(choice.rows, np.int64)]))
        # Between them, the tiles of one pass fetch the weights of the next, unless all stay in the cache.
        ahead = ceil_div(unroll * self.width * self.format.column_bytes, ceil_div(len(pixels), choice.rows))
        all_stay = row_step * self.channels.group_units <= host.cache_sizes().l1
        lines = 0 if all_stay else min(ceil_div(ahead, ALIGNMENT), unroll)
        return AlongChannels(
            **shared,
            pixel_table=padded,
            clamped=self.in_place,
            by_lane=self.by_lane,
            prefetched_lines=lines,
            prefetch_step=min(ahead, lines * ALIGNMENT),
        )


def _reach(shape: Sequence[int], steps: Sequence[int]) -> int:
    """Return the distance from the first element of a box to the last."""
    return sum((count - 1) * step for count, step in zip(shape, steps, strict=True))
