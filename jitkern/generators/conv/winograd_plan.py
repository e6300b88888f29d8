"""Chooses the patch, the block and the tile for the Winograd kernel, by estimating cycles."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from jitkern.generators.brgemm import Format
from jitkern.generators.conv import blocks, estimates, stage
from jitkern.generators.conv.blocks import Drain, Grid, Shape, dense_steps, odd_lines
from jitkern.generators.conv.estimates import Tiling, channel_tile, move_cycles, tile_cycles
from jitkern.generators.conv.filtering import POINTS, filtering, products
from jitkern.generators.conv.move import Strided
from jitkern.generators.conv.problem import Axis, Problem, has_adjacent_channels, typical
from jitkern.generators.conv.winograd import Patches, Winograd
from jitkern.runtime import host
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import ceil_div, round_up, smaller
from jitkern.runtime.views import CACHE_LINE, ITEMSIZES, Array, View
from jitkern.x86 import Isa

# Rounding errors grow with the patch, and with the square root of the input channels. This bound on the
# product keeps them near 3e-6 of the largest output, and allows 4x4 patches of a 3x3 window on 256 channels.
MOST_GROWTH = 135
MOST_POSITIONS = 256  # a patch is transformed on the stack
MOST_PATCHES = 256  # in a block
MEMORY_BYTES_PER_CYCLE = 11
PREPARING = 0.2, 0.5  # cycles to make a byte of transformed weights, in a cache and in memory
TRANSFORM = 1.7  # cycles for one vector along one axis


def patch_choices(problem: Problem) -> list[Shape]:
    """Return the patches that are accurate enough: their outputs along each axis that has several taps."""
    axes = [axis for axis in problem.axes if axis.size > 1]
    if any(axis.dilation > 1 or axis.stride > axis.size for axis in axes):
        return []
    longest = [min(max(POINTS) + 1 - ceil_div(axis.size, axis.stride), 6) for axis in axes]
    accurate, allowed = [], MOST_GROWTH / math.sqrt(max(problem.group_inputs, 64))
    for patch in itertools.product(*(range(1, most + 1) for most in longest)):
        windows = [(count, axis.size, axis.stride) for count, axis in zip(patch, axes, strict=True)]
        if max(patch, default=1) == 1 or math.prod(products(*window) for window in windows) > MOST_POSITIONS:
            continue
        if math.prod(filtering(*window).growth for window in windows) <= allowed:
            accurate.append(patch)
    return accurate


class WinogradPlanner:
    """Plans one problem for one size of patch."""

    def __init__(self, problem: Problem, isa: Isa, dtype: str, patch: Shape) -> None:
        self.problem, self.isa, self.dtype = problem, isa, dtype
        self.transformed = tuple(index for index, axis in enumerate(problem.axes) if axis.size > 1)
        sizes = dict(zip(self.transformed, patch, strict=True))
        self.patch = tuple(sizes.get(index, 1) for index in range(len(problem.axes)))
        self.filterings = [
            filtering(count, problem.axes[i].size, problem.axes[i].stride) for i, count in sizes.items()
        ]
        self.of_patches = problem._replace(axes=tuple(map(_of_patches, problem.axes, self.patch)))
        self.positions = math.prod(len(each.inputs) for each in self.filterings)
        self.inputs, self.outputs = problem.group_inputs, problem.group_outputs
        self.itemsize, self.lanes = ITEMSIZES[dtype], isa.vector_bytes // ITEMSIZES[dtype]
        # Each weight serves few patches, so a tall tile, which loads it fewer times, does better.
        self.rows, self.width = channel_tile(isa, Format(dtype, dtype), self.outputs, narrow=True)
        self.panels = problem.groups * ceil_div(self.outputs, self.width)
        self.weight_bytes = self.panels * self.positions * self.inputs * self.width * self.itemsize

    def weight_matrix(self) -> Array:
        """Return the matrix that takes a window's taps to its transformed positions."""
        return reduce(np.kron, (np.array(each.weights) for each in self.filterings)).astype(self.dtype)

    def least_cycles(self) -> float:
        """Return a bound on `choose().cycles` that is quick to find."""
        patches = math.prod(map(typical, self.of_patches.lengths))
        multiplying = self.weight_bytes / self.isa.vector_bytes / 2
        return self._with_memory(patches * (self._patch_cycles() + multiplying))

    def _with_memory(self, cycles: float) -> float:
        """Add the wait for the weights, which other layers will have pushed out of the caches."""
        fetching = self.weight_bytes / MEMORY_BYTES_PER_CYCLE
        return max(cycles, fetching) + 0.1 * min(cycles, fetching)

    def _patch_cycles(self) -> float:
        """Return the cycles of one patch's transforms."""
        inputs = self.problem.groups * ceil_div(self.inputs, self.lanes)
        vectors = inputs + self.panels * self.width // self.lanes
        return vectors * self.positions * len(self.filterings) * TRANSFORM

    def _block_cycles(self, block: Shape) -> float:
        """Return the cycles to stage a block, and to take its sums to the result."""
        problem, layout = self.problem, stage.segments(self.of_patches, block)
        orders = has_adjacent_channels(problem.x), True
        cycles = move_cycles(self.inputs, stage.copied_pixels(layout), layout[-1].extent, self.lanes, orders)
        pixels, row = math.prod((*block, *self.patch)), block[-1] * self.patch[-1]
        cycles += move_cycles(self.outputs, pixels, row, self.lanes, (True, problem.stores_channels))
        return problem.groups * cycles + estimates.ITEM * self.panels

    def choose(self, threads: int = 1, height: int = 0) -> Tiling:
        """Return the fastest block and tile, whose `height` may be given."""
        cache, choices = host.cache_sizes().l2, []
        for block, pieces in blocks.block_shapes(self.of_patches.lengths, MOST_PATCHES):
            sizes = [(math.prod(shape), number) for shape, number in pieces]
            count, patches = sum(n for _, n in sizes), sum(size * n for size, n in sizes)
            held = math.prod(block) * self.positions * (self.inputs + self.width) * self.itemsize * 1.5
            refetch = self.weight_bytes / (64 if self.weight_bytes + held > cache * 0.8 else 256)
            fixed = count * (refetch + self._block_cycles(block)) + patches * self._patch_cycles()
            slowdown = estimates.imbalance(pieces, self.panels, threads) * (1 + 0.08 * held / cache)
            for rows in [height] if height else range(self.rows, max(self.rows - 3, 2), -1):
                tiles = sum(n * ceil_div(size, rows) for size, n in sizes) * self.positions * self.panels
                cycles = fixed + tiles * tile_cycles(rows, self.width // self.lanes, self.inputs)
                choices.append(Tiling(self._with_memory(cycles * slowdown), block, rows, self.width))
        return min(choices)

    def _patches(
        self, block: Shape, pixels: Strided, advances: Shape, start: int, channels: int, back: bool
    ) -> Patches:
        """Lay out the transformed values of a block at `start`, given its pixels in the scratch memory."""
        shape = [len(each.inputs) for each in self.filterings]
        steps = dense_steps(shape, odd_lines(channels * self.itemsize))
        return Patches(
            tuple(each.outputs if back else each.inputs for each in self.filterings),
            Strided(pixels.address, 0, tuple(map(operator.mul, pixels.steps, advances))),
            Strided(start, 0, dense_steps(block, odd_lines(steps[0] * shape[0]))),
            tuple(pixels.steps[axis] for axis in self.transformed),
            steps,
        )

    def launch(self, plan: Plan, weights: View, plain_weights: View, like: Tiling) -> None:
        """Add the kernel, with the tile and the prefetching of another, so that the two share their code."""
        problem, tiling = self.problem, self.choose(plan.threads, like.rows)
        block, count = tiling.block, round_up(math.prod(tiling.block), tiling.rows)
        layout = stage.segments(self.of_patches, block)
        staging, reading = stage.Stage.of(plan, self.of_patches, layout, self.inputs, self.dtype, self.inputs)
        box, pitch = tuple(map(operator.mul, block, self.patch)), odd_lines(self.width * self.itemsize)
        results = Strided(reading.scratch, self.itemsize, dense_steps(box, pitch))
        end = results.address + pitch * (math.prod(box) + self.lanes)
        advances = tuple(axis.advance for axis in layout)
        inputs = self._patches(block, staging.copy, advances, end, self.inputs, back=False)
        end += inputs.values.steps[-1] * count
        sums = self._patches(block, results, self.patch, end, self.width, back=True)
        items = Grid.of((*self.of_patches.lengths, problem.groups, self.outputs), (*block, 1, self.width))
        ahead = ceil_div(self.width * self.itemsize, ceil_div(math.prod(like.block), like.rows))
        kernel = Winograd(
            self.dtype,
            tiling.rows,
            self.width,
            ceil_div(ahead, CACHE_LINE),
            self.patch,
            self.transformed,
            items,
            staging,
            inputs,
            sums,
            Drain.of(problem, box, results, self.dtype, along_channels=True),
            problem.lengths,
            tuple(problem.axes[axis].size for axis in self.transformed),
            tuple(problem.axes[axis].stride for axis in self.transformed),
            self.inputs,
            ahead,
            weights,
            plain_weights,
        )
        scratch = end + sums.values.steps[-1] * count
        kernel.launch(plan, work=items.size, cost=tiling.nanoseconds(problem), scratch=scratch)


def _of_patches(axis: Axis, count: int) -> Axis:
    """Return an axis whose outputs are patches of so many pixels."""
    size = products(count, axis.size, axis.stride)
    # The last patch must not see pixels that no output reads: a huge one would spoil all its outputs alike.
    length = smaller(axis.length, axis.end)
    return Axis(length, ceil_div(axis.outputs, count), size, axis.stride * count, 1, axis.before)


def best_patch(parts: Sequence[Problem], isa: Isa, dtype: str, is_constant: bool) -> tuple[float, Shape]:
    """Return the estimated cycles of the fastest patch, and that patch. Infinity means that none serves."""
    patches = patch_choices(parts[0])
    planners = {patch: [WinogradPlanner(part, isa, dtype, patch) for part in parts] for patch in patches}

    def total(cycles: Callable[[WinogradPlanner], float], patch: Shape) -> tuple[float, Shape]:
        size = 0 if is_constant else planners[patch][0].weight_bytes
        preparing = size * PREPARING[size > host.cache_sizes().l3 // 4]
        return sum(map(cycles, planners[patch])) + preparing, patch

    likely = sorted(total(WinogradPlanner.least_cycles, patch) for patch in patches)[:3]
    return min(
        (total(lambda each: each.choose().cycles, patch) for _, patch in likely), default=(math.inf, ())
    )
