"""Chooses the tile, the block and the split among threads for the direct kernel, by estimating cycles."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from jitkern.generators.brgemm import Format, tile_shape
from jitkern.generators.conv import blocks, stage
from jitkern.generators.conv.blocks import Drain, Grid, Shape, dense_steps, is_flat, odd_lines
from jitkern.generators.conv.direct import AlongChannels, AlongPixels, Channels, Direct, Products
from jitkern.generators.conv.parts import Strided
from jitkern.generators.conv.problem import Problem, has_adjacent_channels, typical
from jitkern.runtime import host
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import Dim, now, product
from jitkern.runtime.views import ALIGNMENT, ITEMSIZES, Array, View
from jitkern.x86 import Isa

PASS_DEPTH = 648  # the most products that are added in one chain
MOST_PIXELS = 4096
PART_CHANNELS = 32  # output channels that are worth a work item
# Rough costs in cycles: of copying a vector as it is and transposed, and of starting a row, tile and item.
COPY, TRANSPOSE, ROW, TILE, ITEM = 1.5, 5, 3, 12, 250


def _up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class Choice(NamedTuple):
    """One way to run a problem, and its estimated cycles."""

    cycles: float
    block: Shape
    rows: int
    columns: int


class Planner:
    """Plans one problem with vectors along the output channels, or else along the pixels."""

    def __init__(self, problem: Problem, isa: Isa, format: Format, along_channels: bool) -> None:
        self.problem, self.isa, self.format, self.along_channels = problem, isa, format, along_channels
        self.lanes, self.itemsize = format.lanes(isa), ITEMSIZES[format.total]
        self.inputs, self.outputs = problem.group_inputs, problem.group_outputs
        self.depth = problem.depth // self.inputs * -(-self.inputs // format.group)
        self.source_interleaved = has_adjacent_channels(problem.x)
        self.interleaved = along_channels and (self.source_interleaved or format.group > 1)
        whole = not any(axis.is_padded for axis in problem.axes) and problem.x.dtype == format.a
        self.in_place = (
            along_channels and whole and self.source_interleaved and self.inputs % format.group == 0
        )
        self.tile = tile_shape(isa, format, self.outputs)
        self.width = self.tile.width if along_channels else self._channels_per_tile()
        self.group_units = -(-self.outputs // self.width)
        narrowest = max(min(self.inputs, self.outputs), 1)
        mixed = self.source_interleaved or problem.lane_axis == 0
        self.slab_groups = min(problem.groups, -(-self.lanes // narrowest) if mixed else 1)
        self.part_units = self.slab_groups * self.group_units
        if self.slab_groups == 1:
            fewest = self.lanes // math.gcd(self.width, self.lanes) if problem.lane_axis == 0 else 1
            self.part_units = min(self.part_units, _up(-(-PART_CHANNELS // self.width), fewest))
        self.parts = -(-self.slab_groups * self.group_units // self.part_units)
        self.slabs = -(-problem.groups // self.slab_groups)

    def _channels_per_tile(self) -> int:
        """Return the rows of a tile whose vectors lie along the pixels."""
        heights = (6, 5, 4) if self.isa.registers > 16 else (6, 4, 5)
        return (
            self.outputs
            if self.outputs < 6
            else min(heights, key=lambda rows: _up(self.outputs, rows) * (1 + 0.2 / rows))
        )

    def _tiles(self) -> list[tuple[int, int]]:
        """Return the rows and columns of the tiles to choose from."""
        if self.along_channels:
            return [(rows, self.width) for rows in (self.tile.rows, self.tile.rows - 1)]
        most = min((self.isa.registers - 1) // (self.width + 1), 8)
        return [
            (self.width, vectors * self.lanes) for vectors in sorted({most, most - 1, -(-most // 2)})[::-1]
        ]

    def choose(self, threads: int = 1) -> Choice:
        """Return the fastest block and tile."""
        choices = []
        for block, pieces in blocks.block_shapes(self.problem.axes, MOST_PIXELS):
            if block[0] > 1 and self.problem.pads_by_image:
                continue
            layout = stage.segments(self.problem.axes, block, not self.along_channels)
            count = sum(number for _, number in pieces)
            steps = dense_steps(block if self.along_channels else [axis.extent for axis in layout], 1)
            lengths = [
                (1 + sum((n - 1) * s for n, s in zip(shape, steps, strict=True)), k) for shape, k in pieces
            ]
            fixed, slowdown = self._overheads(block, layout)
            slowdown *= blocks.imbalance(count * self.slabs * self.parts, threads)
            for rows, columns in self._tiles():
                each = rows if self.along_channels else columns
                tiles = sum(-(-length // each) * number for length, number in lengths)
                cycles = count * fixed + tiles * self.problem.groups * self.group_units * self._tile_cycles(
                    rows, columns
                )
                choices.append(Choice(cycles * slowdown, block, rows, columns))
        return min(choices)

    def _tile_cycles(self, rows: int, columns: int) -> float:
        vectors = columns // self.lanes
        loads = rows + vectors * (1 if self.along_channels else 2)  # those along pixels straddle cache lines
        step = max(rows * vectors / 2, loads / 2, 4) + loads / 16
        return self.depth * step + rows * vectors + TILE

    def _overheads(self, block: Shape, layout: list[stage.Segments]) -> tuple[float, float]:
        """Return the cycles of a block apart from its tiles, and the factor by which cache misses slow it."""
        problem, caches = self.problem, host.cache_sizes()
        channels, outputs = self.inputs * problem.groups, self.outputs * problem.groups
        copied, pixels = stage.copied_pixels(layout), math.prod(block)
        cycles = float(ITEM * self.slabs * self.parts)
        if not self.in_place:
            turned = self.interleaved != self.source_interleaved
            cycles += self._move_cycles(channels, copied, layout[-1].extent, self.interleaved, turned)
        if not self._stores_directly(block, layout):
            turned = self.along_channels != (problem.lane_axis == 0)
            cycles += self._move_cycles(
                outputs, pixels, pixels if turned else block[-1], self.along_channels, turned
            )
        weights = outputs * self.depth * self.itemsize
        cycles += weights / (24 if weights > caches.l2 // 2 else 256)
        staged = copied * self.slab_groups * self.inputs * ITEMSIZES[self.format.a]
        held = staged + pixels * self.part_units * self.width * self.itemsize
        return cycles, 1 + 0.03 * (held > caches.l1 * 3 // 4) + max(held / caches.l2 - 0.4, 0)

    def _move_cycles(self, channels: int, pixels: int, row: int, interleaved: bool, turned: bool) -> float:
        if turned:
            return (
                _up(channels, self.lanes if channels > 8 else 2)
                * pixels
                / row
                * -(-row // self.lanes)
                * TRANSPOSE
            )
        if interleaved:
            return pixels * -(-channels // self.lanes) * COPY
        return channels * pixels / row * (-(-row // self.lanes) * COPY + ROW)

    def _stores_directly(self, block: Shape, layout: list[stage.Segments]) -> bool:
        """Tell whether tiles can go from registers to the result."""
        problem = self.problem
        if not all(is_flat(view, block) for view in problem.outputs):
            return False
        if self.along_channels:
            return problem.lane_axis == 0
        steps = zip(
            block, dense_steps(block, 1), dense_steps([axis.extent for axis in layout], 1), strict=True
        )
        gapless = all(count == 1 or dense == step for count, dense, step in steps)
        return gapless and problem.lane_axis == -1 and problem.outputs[0].strides[-1] == 1

    def launch(self, plan: Plan, weights: View | None, taps_first: bool, gate: View | None = None) -> None:
        """Add the kernel. Weights are (groups, panels, depth, width) if packed, or else (groups, out, depth).

        The depth runs over channels and then taps, or the other way if `taps_first`. Without weights, sums are 0.
        """
        problem, choice = self.problem, self.choose(plan.threads)
        layout = stage.segments(problem.axes, choice.block, not self.along_channels)
        if self.in_place:
            staging, reading = stage.in_place(problem)
        else:
            dtype = self.format.a if self.along_channels else self.format.b
            channels = self.slab_groups * self.inputs + -self.inputs % self.format.group
            staging, reading = stage.staged(plan, problem, layout, channels, dtype, self.interleaved)
        table = np.add.outer(
            np.arange(0, self.inputs, self.format.group) * int(reading.channel), reading.taps
        )
        table = (table.T if taps_first else table).ravel()[: None if weights else 0]
        direct = self._stores_directly(choice.block, layout)
        sums, scratch = self._sums(choice, reading, direct)
        strides = weights.byte_strides if weights else (0, 0)
        grid = Grid.of(problem.axes, choice.block)
        counts = problem.groups, self.inputs, self.outputs, self.group_units, self.slab_groups, self.slabs
        kernel = Direct(
            grid,
            Channels(self.width, *counts, self.parts, self.part_units),
            staging,
            self._products(plan, choice, reading, table, strides[1], direct),
            Drain.of(problem, choice.block, sums, self.format.total, self.along_channels),
            weights,
            (strides[0], strides[1] * (1 if self.along_channels else self.width)),
            (reading.channel * self.inputs, *reading.steps),
            gate,
            gate.size * gate.itemsize if gate else 0,
            gate is not None,
        )
        kernel.launch(
            plan,
            work=grid.size * self.slabs * self.parts,
            cost=nanoseconds(problem, choice.cycles),
            scratch=scratch,
        )

    def _sums(self, choice: Choice, reading: stage.Reading, direct: bool) -> tuple[Strided, int]:
        """Return where sums wait, after the staged block, and the bytes of scratch memory in all."""
        channels = self.width * (1 if direct else self.part_units)
        if self.along_channels:
            pitch = odd_lines(channels * self.itemsize)
            size = pitch * _up(math.prod(choice.block), choice.rows)
            return Strided(
                reading.scratch, self.itemsize, dense_steps(choice.block, pitch)
            ), reading.scratch + size
        reach = sum((count - 1) * now(step) for count, step in zip(choice.block, reading.steps, strict=True))
        plane = odd_lines(_up(reach + self.itemsize, choice.columns * self.itemsize))
        start = reading.scratch + _up(
            choice.columns * self.itemsize, ALIGNMENT
        )  # the last tile reads past the end
        return Strided(start, plane, reading.steps), start + plane * channels

    def _products(
        self, plan: Plan, choice: Choice, reading: stage.Reading, table: Array, row_stride: Dim, direct: bool
    ) -> Products:
        depth = len(table)
        sums = choice.rows * choice.columns // self.lanes
        unroll = next(count for count in ((2, 3, 1) if sums <= 16 else (1,)) if depth % count == 0)
        passes = max(-(-depth // PASS_DEPTH), 1)
        pass_depth = _up(-(-depth // passes), unroll)
        single = self.along_channels and self.group_units == 1 and direct
        shared: dict[str, Any] = {
            "format": self.format,
            "rows": choice.rows,
            "columns": self.outputs if single else choice.columns,
            "unroll": unroll,
            "many_passes": passes > 1,
            "ragged": self.outputs % self.width != 0 and not single,
            "output": self.problem.output if direct else None,
            "table": plan.table(table),
            "depth": depth,
            "pass_depth": pass_depth,
        }
        if not self.along_channels:
            return AlongPixels(**shared, weights_step=row_stride)
        pixels = blocks.offsets(choice.block, reading.steps)
        # Between them, the tiles of one pass fetch the weights of the next.
        tiles, row_bytes = -(-len(pixels) // choice.rows), self.width * self.format.column_bytes
        ahead = min(-(-row_bytes * (1 if self.isa.registers > 16 else unroll) // tiles), ALIGNMENT)
        padded = plan.table(np.concatenate([pixels, np.zeros(choice.rows, np.int64)]))
        return AlongChannels(**shared, weights_step=ahead, pixel_table=padded, clamped=self.in_place)


def nanoseconds(problem: Problem, cycles: float) -> Dim:
    """Scale an estimate that was made for typical lengths to those of the call."""
    planned = math.prod(typical(axis.outputs) for axis in problem.axes)
    return (
        product(axis.outputs for axis in problem.axes)
        * int(cycles / planned * 16 + 1)
        // (16 * blocks.CYCLES_PER_NANOSECOND)
    )
