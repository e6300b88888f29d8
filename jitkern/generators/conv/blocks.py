"""The division of a result into blocks of pixels, and the way from a finished block to the result.

A block is split along one axis, is one pixel thick before it, and whole after it. So the pixels that a
block at the edge has left are the first ones of a full block, and one table of offsets serves every block.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jitkern.generators.conv.move import ALONG_CHANNELS, Move, Strided, best_spacing
from jitkern.generators.conv.problem import Problem, is_open, typical
from jitkern.generators.kernel import Part, Passed
from jitkern.runtime.sizes import Dim, ceil_div, product, round_up
from jitkern.runtime.views import CACHE_LINE, Array, View
from jitkern.vector import Builder, Int, IntLike

Shape = tuple[int, ...]
Pieces = list[tuple[Shape, int]]  # the shapes that a block cuts the result into, and how many of each

ENTRY = 8  # bytes in an entry of a table


def block_shapes(lengths: Sequence[Dim], most_pixels: int) -> Iterator[tuple[Shape, Pieces]]:
    """Yield likely blocks for a result of these lengths."""
    planned = list(map(typical, lengths))
    for split in reversed(range(len(lengths))):
        length, inner, outer = planned[split], planned[split + 1 :], math.prod(planned[:split])
        most = min(length, most_pixels // math.prod(inner))
        even = {ceil_div(length, pieces) for pieces in (1, 2, 3, 4, 6, 8)}
        round_ = {factor << shift for factor in (1, 3) for shift in range(12)}
        for count in sorted(count for count in even | round_ if count <= most):
            block, rest = (*[1] * split, count, *inner), (*[1] * split, length % count, *inner)
            whole = (block, outer * (length // count))
            yield block, [whole, (rest, outer)] if length % count else [whole]
        if is_open(lengths[split]):
            return


def next_block(lengths: Sequence[Dim], block: Sequence[int], steps: Sequence[Dim]) -> Dim:
    """Return the distance from a block to the next, given that from an output to the next on each axis."""
    split = max((axis for axis, length in enumerate(lengths) if block[axis] < typical(length)), default=0)
    return steps[split] * block[split]


def evenly(length: int, most: int, multiple: int) -> int:
    """Return the size of equal pieces of a length, each about `most` or less."""
    return round_up(ceil_div(length, ceil_div(length, most)), multiple)


def offsets(places: Sequence[Sequence[int]], steps: Sequence[Dim]) -> Array:
    """Return the offset of every position of a box, in C order, given its places on each axis."""
    total = np.zeros(1, np.int64)
    for values, step in zip(places, steps, strict=True):
        if any(values):  # otherwise the step may stay open
            total = np.add.outer(total, np.array(values) * int(step)).ravel()
    return total


def table_row(b: Builder, table: Int, index: Int, width: int) -> list[Int]:
    """Load a row of a table that has `width` entries in each."""
    start = table + index * (width * ENTRY)
    return [b.load_int(start + column * ENTRY) for column in range(width)]


def dense_steps(shape: Sequence[int], last: int) -> Shape:
    """Return the steps of a box without gaps, given that of its last axis."""
    return tuple(last * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def odd_lines(size: int) -> int:
    """Round a stride up to an odd number of cache lines, so that rows spread over the cache's sets."""
    return round_up(size, CACHE_LINE) | CACHE_LINE


def flat_axes(views: Sequence[View], block: Shape, *others: Sequence[Dim]) -> int:
    """Return how many of a block's last axes are one even run of pixels, in some views and by other steps."""
    if block[-1] == 1:  # then the last axis does not say how an operand varies along the run
        return 1
    layouts, pixels = [*(view.strides[1:] for view in views), *others], 1
    for count, axis in enumerate(reversed(range(len(block)))):
        if block[axis] != 1 and any(steps[axis] != pixels * steps[-1] for steps in layouts):
            return count
        pixels *= block[axis]
    return len(block)


class Block(NamedTuple):
    """Where a block starts in the result, and its lengths there."""

    origin: list[Int]
    counts: list[Int]

    @property
    def pixels(self) -> Int:
        """The number of pixels."""
        return math.prod(self.counts[1:], start=self.counts[0])


@dataclass(frozen=True)
class Grid(Part):
    """The lengths of a box and of a block, and the number of blocks, on each axis."""

    lengths: Passed
    block: Passed
    counts: Passed

    @classmethod
    def of(cls, lengths: Sequence[Dim], block: Shape) -> Grid:
        """Cut a box into blocks."""
        return cls(tuple(lengths), block, tuple(map(ceil_div, lengths, block)))

    @property
    def size(self) -> Passed:
        """The number of blocks."""
        return product(self.counts)

    @contextmanager
    def blocks(self, b: Builder, start: Int, end: Int) -> Iterator[Block]:
        """Loop over the blocks with these numbers."""
        index, places = start, []
        for count in self.counts[:0:-1]:
            index, place = index.divmod(count)
            places.append(place)
        origin = [b.var(place * size) for place, size in zip([index, *places[::-1]], self.block, strict=True)]
        axes = list(zip(origin, self.block, self.lengths, strict=True))
        with b.loop(start, end), ExitStack() as carries:
            yield Block(origin, [(length - at).min(size) for at, size, length in axes])
            for at, size, length in reversed(axes):  # count as an odometer does, since dividing is slow
                at.set(at + size)
                carries.enter_context(b.if_(at >= length))
                at.set(0)


@dataclass(frozen=True)
class Drain(Part):
    """Takes sums from scratch memory through the epilogue to the result."""

    sums: Strided  # at an offset into the scratch memory, with room to read a square of vectors past the end
    targets: tuple[Strided, ...]
    move: Move

    @classmethod
    def of(cls, problem: Problem, block: Shape, sums: Strided, total: str, along_channels: bool) -> Drain:
        """Plan it for sums whose channels, or else whose pixels, are adjacent."""
        spacings = ALONG_CHANNELS if along_channels else 1, best_spacing(problem.outputs[0])
        flat = flat_axes(problem.outputs, block, sums.steps)
        move = Move(total, total, *spacings, problem.output, flat, has_slack=True)
        return cls(sums, tuple(map(Strided.of, problem.outputs)), move)

    def run(self, b: Builder, block: Block, first: IntLike, channels: IntLike) -> None:
        """Finish so many channels of a block, from channel `first` of the result."""
        images = [self.sums.within(b.scratch), *(image.at(first, block.origin) for image in self.targets)]
        self.move.copy(b, images, channels, block.counts)
