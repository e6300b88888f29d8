"""The Winograd kernel. A patch is the few outputs, along each axis, that one set of products gives.

A work item transforms the staged inputs of a block of patches, unless the item before did. For one panel of
output channels it then takes a matrix product for each transformed position, and transforms the sums back.
Transforms spread an infinity or a NaN over a whole patch, so an item that meets one sets its flag, and the
direct kernel then does the layer again.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jitkern.generators.brgemm import Format, Output, Place, Prefetch, Tile
from jitkern.generators.conv.blocks import Block, Drain, Grid, dense_steps
from jitkern.generators.conv.direct import ENTRY
from jitkern.generators.conv.filtering import Matrix
from jitkern.generators.conv.move import Run, walk
from jitkern.generators.conv.stage import Stage
from jitkern.generators.kernel import Kernel, Part, Passed
from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Builder, Int, IntLike, Vec, fma, select

Box = tuple[Int, Sequence[IntLike]]  # an address, and the bytes along each axis


def transform(
    b: Builder, matrices: Sequence[Matrix], dtype: str, source: Box, target: Box, check: Vec | None = None
) -> None:
    """Multiply a box of vectors by a matrix along each axis. `check` turns NaN if a result is not finite."""
    shape = [len(matrix[0]) for matrix in matrices]
    for axis, matrix in enumerate(matrices):
        shape[axis], last = len(matrix), axis == len(matrices) - 1
        steps = dense_steps(shape, b.isa.vector_bytes)
        result = target if last else (b.buffer(steps[0] * shape[0]), steps)
        runs = [Run(count, [source[1][i], result[1][i]]) for i, count in enumerate(shape) if i != axis]
        with walk(b, runs, [source[0], result[0]]) as (read, written):
            vectors = [b.load(address, dtype) for address in _line(read, source[1][axis], len(matrix[0]))]
            values = [_combination(row, vectors) for row in matrix]
            for address, value in zip(_line(written, result[1][axis], len(matrix)), values, strict=True):
                b.store(address, value)
            if last and check is not None:
                check.set(fma(sum(values[1:], values[0]), 0, check))
        source = result


def _line(start: Int, step: IntLike, count: int) -> list[Int]:
    addresses = [start]
    for _ in range(count - 1):
        addresses.append(addresses[-1] + step)
    return addresses


def _combination(factors: Sequence[float], vectors: Sequence[Vec]) -> Vec:
    terms = [(factor, x) for factor, x in zip(factors, vectors, strict=True) if factor]
    (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)  # starting with a 1 saves a product
    total = total if factor == 1 else total * factor
    for factor, x in rest:
        if factor == 1:
            total = total + x
        elif factor == -1:
            total = total - x
        else:
            total = fma(x, factor, total)
    return total


@dataclass(frozen=True)
class Patches(Part):
    """Transformed values in scratch memory, and the pixels that they come from or go to."""

    matrices: tuple[Matrix, ...]
    start: Passed
    patch_bytes: Passed
    position_steps: Passed  # along each transformed axis
    pixel_table: Passed  # where each patch's pixels start in the scratch memory
    pixel_steps: Passed

    def boxes(self, b: Builder, patch: Int) -> tuple[Int, Int]:
        """Return the address of a patch's pixels, and of its transformed values."""
        pixels = b.scratch + b.load_int(self.pixel_table + patch * ENTRY)
        return pixels, b.scratch + self.start + patch * self.patch_bytes


@dataclass(frozen=True)
class Winograd(Kernel):
    """The whole kernel. Weights are (panels, positions, input channels, width)."""

    dtype: str
    rows: int
    width: int
    prefetched_lines: int
    patch: tuple[int, ...]
    grid: Grid  # of patches
    stage: Stage
    inputs: Patches
    sums: Patches
    drain: Drain
    lengths: Passed  # of the result
    input_channels: Passed
    output_channels: Passed
    panels: Passed
    weights: Passed
    prefetch_step: Passed
    flags: Passed

    def emit(self, b: Builder) -> None:
        zeros = self.stage.start(b)
        with b.loop(b.begin, b.end) as item:
            index, panel = item.divmod(self.panels)
            block, first = self.grid.locate(index), panel * self.width
            with b.if_((panel == 0) | (item == b.begin)):
                self.stage.fill(b, block.origin, 0, self.input_channels, zeros)
                self._transform_inputs(b, block.pixels)
            self._multiply(b, block.pixels, panel)
            check = self._transform_sums(b, block.pixels)
            b.store_int(self.flags + item * 8, select(check.is_nan().any(), 1, 0))
            origin = [start * size for start, size in zip(block.origin, self.patch, strict=True)]
            axes = zip(block.counts, self.patch, self.lengths, origin, strict=True)
            counts = [(count * size).min(length - start) for count, size, length, start in axes]
            self.drain.run(b, Block(origin, counts), first, (self.output_channels - first).min(self.width))

    def _transform_inputs(self, b: Builder, count: Int) -> None:
        inputs, size = self.inputs, self.input_channels * ITEMSIZES[self.dtype]
        with b.loop(count) as patch:
            pixels, values = inputs.boxes(b, patch)
            with b.loop(0, size, b.isa.vector_bytes) as at:
                source, target = (pixels + at, inputs.pixel_steps), (values + at, inputs.position_steps)
                transform(b, inputs.matrices, self.dtype, source, target)

    def _multiply(self, b: Builder, count: Int, panel: Int) -> None:
        positions = math.prod(map(len, self.inputs.matrices))
        row_bytes, last = self.width * ITEMSIZES[self.dtype], count - 1
        matrix_bytes = self.input_channels * row_bytes
        starts = [
            self.weights + panel * positions * matrix_bytes,
            b.scratch + self.inputs.start,
            b.scratch + self.sums.start,
        ]
        run = Run(positions, [matrix_bytes, self.inputs.position_steps[-1], self.sums.position_steps[-1]])
        with walk(b, [run], starts) as (weights, inputs, sums):
            ahead = Prefetch(b.var(weights + matrix_bytes), self.prefetch_step, self.prefetched_lines)
            with b.loop(0, count, self.rows) as patch:
                rows = [
                    inputs + (patch + row).min(last) * self.inputs.patch_bytes for row in range(self.rows)
                ]
                tile = Tile(b, Format(self.dtype, self.dtype), self.rows, self.width)
                tile.accumulate(rows, weights, self.input_channels, row_bytes, prefetch=ahead)
                step = self.sums.patch_bytes
                tile.store(Output(self.dtype), [Place(sums + patch * step, step)])

    def _transform_sums(self, b: Builder, count: Int) -> Vec:
        sums, check = self.sums, b.var(b.zeros(self.dtype))
        with b.loop(count) as patch:
            pixels, values = sums.boxes(b, patch)
            with b.loop(0, self.width * ITEMSIZES[self.dtype], b.isa.vector_bytes) as at:
                source, target = (values + at, sums.position_steps), (pixels + at, sums.pixel_steps)
                transform(b, sums.matrices, self.dtype, source, target, check)
        return check
