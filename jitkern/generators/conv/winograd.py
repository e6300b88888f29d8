"""The Winograd kernel. A patch is the few outputs, along each axis, that one set of products gives.

A work item transforms the staged inputs of a block of patches, unless the item before did. For one panel of
output channels it then takes a matrix product for each transformed position, and transforms the sums back.

Transforms spread a NaN, an infinity or the rounding error of a huge value over a whole patch. So the
pixels that this spoils are summed again, directly.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from jitkern.generators.brgemm import Format, Output, Place, Prefetch, Tile
from jitkern.generators.conv.blocks import Block, Drain, Grid, dense_steps
from jitkern.generators.conv.filtering import Matrix
from jitkern.generators.conv.move import Strided
from jitkern.generators.conv.stage import Stage
from jitkern.generators.kernel import Kernel, Part, Passed
from jitkern.generators.walk import Run, positions, runs_of, walk
from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Builder, Int, IntLike, Vec, fma, fms, reduce

Box = tuple[Int, Sequence[IntLike]]  # an address, and the bytes along each axis

MOST_CONTRAST = 32.0  # of the sizes of a patch's outputs: their mean over the least


def transform(b: Builder, matrices: Sequence[Matrix], dtype: str, source: Box, target: Box) -> None:
    """Multiply a box of vectors by a matrix along each axis."""
    shape = [len(matrix[0]) for matrix in matrices]
    for axis, matrix in enumerate(matrices):
        shape[axis] = len(matrix)
        steps = dense_steps(shape, b.isa.vector_bytes)
        result = target if axis == len(matrices) - 1 else (b.buffer(steps[0] * shape[0]), steps)
        runs = runs_of(shape, source[1], result[1])
        read_step, write_step = runs.pop(axis).steps
        with walk(b, runs, [source[0], result[0]]) as (read, written):
            vectors = [b.load(address, dtype) for address in _line(read, read_step, len(matrix[0]))]
            for address, row in zip(_line(written, write_step, len(matrix)), matrix, strict=True):
                b.store(address, _combination(row, vectors))
        source = result


def _line(start: Int, step: IntLike, count: int) -> Iterator[Int]:
    return accumulate([step] * (count - 1), operator.add, initial=start)


def _combination(factors: Sequence[float], vectors: Sequence[Vec]) -> Vec:
    terms = [(factor, x) for factor, x in zip(factors, vectors, strict=True) if factor]
    (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)  # starting with a 1 saves a product
    total = total if factor == 1 else total * factor
    for factor, x in rest:
        total = total + x if factor == 1 else total - x if factor == -1 else fma(x, factor, total)
    return total


@dataclass(frozen=True)
class Patches(Part):
    """The pixels of a block's patches, and their transformed values, at offsets into the scratch memory."""

    matrices: tuple[Matrix, ...]
    pixels: Strided  # whose steps go from patch to patch
    values: Strided
    pixel_steps: Passed  # within a patch, along each transformed axis
    value_steps: Passed

    def boxes(self, b: Builder, position: Sequence[Int]) -> tuple[Box, Box]:
        """Return the pixels and the values of one patch."""
        pixels, values = (x.within(b.scratch).at(0, position).address for x in (self.pixels, self.values))
        return (pixels, self.pixel_steps), (values, self.value_steps)


@dataclass(frozen=True)
class Winograd(Kernel):
    """The whole kernel."""

    dtype: str
    rows: int
    width: int
    prefetched_lines: int
    patch: tuple[int, ...]
    transformed: tuple[int, ...]  # the axes that have several taps
    items: Grid  # of patches, and then of groups and of their output channels
    stage: Stage
    inputs: Patches
    sums: Patches
    drain: Drain
    lengths: Passed  # of the result
    window: Passed  # the taps along each transformed axis
    strides: Passed
    input_channels: Passed  # of a group
    prefetch_step: Passed
    weights: Passed  # (panels, positions, input channels, width)
    plain_weights: Passed  # (panels, taps, input channels, width)

    @property
    def row_bytes(self) -> int:
        """The bytes in a row of a panel."""
        return self.width * ITEMSIZES[self.dtype]

    def emit(self, b: Builder) -> None:
        zeros = b.var(-1)
        with self.items.blocks(b, b.begin, b.end) as ((*origin, group, first), (*counts, _, channels)):
            patches, panel = Block(origin, counts), group * self.items.counts[-1] + first // self.width
            with b.if_((first == 0) | (zeros == -1)):
                self.stage.load(b, origin, group * self.input_channels, self.input_channels, zeros)
                with positions(b, counts) as position:
                    size = self.input_channels * ITEMSIZES[self.dtype]
                    self._transform(b, self.inputs.matrices, *self.inputs.boxes(b, position), size)
            self._multiply(b, patches.pixels, panel)
            starts = [start * size for start, size in zip(origin, self.patch, strict=True)]
            axes = zip(counts, self.patch, self.lengths, starts, strict=True)
            pixels = Block(starts, [(count * size).min(length - at) for count, size, length, at in axes])
            with positions(b, counts) as position:
                self._finish_patch(b, position, pixels, panel)
            self.drain.run(b, pixels, group * self.items.lengths[-1] + first, channels)

    def _finish_patch(self, b: Builder, position: Sequence[Int], block: Block, panel: Int) -> None:
        """Transform its sums back, and check that no pixel is far smaller than the rest, or not finite."""
        pixels, values = self.sums.boxes(b, position)
        self._transform(b, self.sums.matrices, values, pixels, self.row_bytes)
        inside = [
            (block.counts[i] - position[i] * self.patch[i]).min(self.patch[i]) for i in self.transformed
        ]
        total, least = b.var(b.zeros(self.dtype)), b.var(b.full(math.inf, self.dtype))
        with walk(b, runs_of(inside, pixels[1]), [pixels[0]]) as (pixel,):
            size = self._size(b, pixel)
            total.set(total + size)
            least.set(least.min(size))
        contrast = MOST_CONTRAST * math.prod(self.patch)
        # One lane can be small by chance, so it takes their sum to decide.
        with b.if_(~(reduce(fms(least, contrast, total), "sum") >= 0).all(), rare=True):
            inputs, steps = self.inputs.boxes(b, position)[0]
            strides = [step * stride for step, stride in zip(steps, self.strides, strict=True)]
            with walk(b, runs_of(inside, pixels[1], strides), [pixels[0], inputs]) as (pixel, corner):
                margin = reduce(fms(self._size(b, pixel), contrast, total), "sum")
                with b.if_(~(margin >= 0).all()):
                    self._sum_directly(b, (corner, steps), pixel, panel, total * 0)

    def _size(self, b: Builder, pixel: Int) -> Vec:
        first, *rest = (
            abs(b.load(pixel + at, self.dtype)) for at in range(0, self.row_bytes, b.isa.vector_bytes)
        )
        return sum(rest, first)

    def _transform(
        self, b: Builder, matrices: Sequence[Matrix], source: Box, target: Box, size: IntLike
    ) -> None:
        """Transform `size` bytes of channels."""
        with b.loop(0, size, b.isa.vector_bytes) as at:
            transform(b, matrices, self.dtype, (source[0] + at, source[1]), (target[0] + at, target[1]))

    def _multiply(self, b: Builder, count: Int, panel: Int) -> None:
        total, last = math.prod(map(len, self.inputs.matrices)), count - 1
        matrix_bytes, left, right = self.input_channels * self.row_bytes, self.inputs.values, self.sums.values
        starts = (
            self.weights + panel * total * matrix_bytes,
            b.scratch + left.address,
            b.scratch + right.address,
        )
        run = Run(total, [matrix_bytes, self.inputs.value_steps[-1], self.sums.value_steps[-1]])
        with walk(b, [run], starts) as (weights, inputs, sums):
            ahead = Prefetch(b.var(weights + matrix_bytes), self.prefetch_step, self.prefetched_lines)
            with b.loop(0, count, self.rows) as patch:
                rows = [inputs + (patch + row).min(last) * left.steps[-1] for row in range(self.rows)]
                tile = Tile(b, Format(self.dtype, self.dtype), self.rows, self.width)
                tile.accumulate(rows, weights, self.input_channels, self.row_bytes, prefetches=[ahead])
                tile.store(Output(self.dtype), [Place(sums + patch * right.steps[-1], right.steps[-1])])

    def _sum_directly(self, b: Builder, window: Box, target: Int, panel: Int, zero: Vec) -> None:
        """Compute one pixel as the direct kernel would.

        Most that come here lie in a region of zeros. Their taps are skipped, unless `zero` is NaN.
        """
        matrix_bytes, itemsize = self.input_channels * self.row_bytes, ITEMSIZES[self.dtype]
        tile = Tile(b, Format(self.dtype, self.dtype), 1, self.width)
        weights = b.var(self.plain_weights + panel * math.prod(self.window, start=matrix_bytes))
        with walk(b, runs_of(self.window, window[1]), [window[0]]) as (tap,):
            size = b.var(zero)
            with b.loop(0, self.input_channels, b.lanes(self.dtype)) as at:
                size.set(size + abs(b.load(tap + at * itemsize, self.dtype, count=self.input_channels - at)))
            is_settled = functools.reduce(operator.and_, (total.is_nan() for total in tile.totals[0])).all()
            with b.if_(~((size == 0).all() | is_settled)):
                tile.accumulate([tap], weights, self.input_channels, self.row_bytes, ways=2)
            weights.set(weights + matrix_bytes)
        tile.store(Output(self.dtype), [Place(target, 0)])
