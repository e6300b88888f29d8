"""Copies of a box of pixels between two layouts: into a thread's scratch memory, or from it to the result."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from jitkern.generators.brgemm import Output
from jitkern.generators.conv.problem import has_adjacent_channels
from jitkern.generators.kernel import Part, Passed
from jitkern.generators.walk import Run, runs_of, walk
from jitkern.runtime.views import ITEMSIZES, View
from jitkern.vector import Builder, Int, IntLike, Vec, deinterleave, permute, select, transpose

# The spacing of an image is the elements from one pixel of a row to the next, or else one of these.
ALONG_CHANNELS = 0  # vectors lie along the channels
FAR = -1  # elements are moved one by one
MOST_SPACING = 8


def spacing(view: View, step: int = 1) -> int:
    """Return the spacing of every `step`-th pixel of a row."""
    apart = int(view.strides[-1]) * step
    return apart if 1 <= apart <= MOST_SPACING else FAR


def best_spacing(view: View) -> int:
    """Return the spacing with which to move an image that may be in either memory order."""
    return ALONG_CHANNELS if has_adjacent_channels(view) else spacing(view)


@dataclass(frozen=True)
class Strided(Part):
    """An image in memory: its address, and the bytes to the next channel and along each other axis."""

    address: Passed
    channel: Passed
    steps: Passed

    @classmethod
    def of(cls, view: View) -> Strided:
        """Describe a view whose first axis is the channels."""
        return cls(view, view.byte_strides[0], view.byte_strides[1:])

    def at(self, channel: IntLike, position: Sequence[IntLike] = ()) -> Strided:
        """Return the image from a channel and position onwards."""
        moves = (step * index for step, index in zip(self.steps, position, strict=False))
        return Strided(sum(moves, self.address + self.channel * channel), self.channel, self.steps)

    def within(self, memory: IntLike) -> Strided:
        """Return an image whose address is an offset into some memory."""
        return Strided(memory + self.address, self.channel, self.steps)


@dataclass(frozen=True)
class Move(Part):
    """Reads `storage` as `dtype`, and finishes it through `output`. `reads` and `writes` are spacings."""

    storage: str
    dtype: str
    reads: int
    writes: int
    output: Output
    flat: int = 1  # the last axes of a box that are one even run of pixels in every image
    has_slack: bool = False  # whether a whole square may be read at the edge of the source
    ahead: Passed = ()  # nothing; or the bytes by which to prefetch the source

    def copy(self, b: Builder, images: Sequence[Strided], channels: IntLike, counts: Sequence[Int]) -> None:
        """Copy a box that is not empty. `images` are the source, the target and the epilogue's operands."""
        *rows, row = runs_of(counts, *(image.steps for image in images))
        outer = len(counts) - self.flat
        rows, row = rows[:outer], Run(math.prod(counts[outer:-1], start=counts[-1]), row.steps)
        across = Run(channels, [image.channel for image in images])
        starts = [image.address for image in images]
        if FAR in (self.reads, self.writes):
            with walk(b, [*rows, across, row], starts) as (source, *targets):
                self.output.store(b, [b.load(source, self.storage, self.dtype, lanes=1)], targets, [None])
        elif self.reads == self.writes == ALONG_CHANNELS:
            self._straight(b, [*rows, row], channels, starts)
        elif ALONG_CHANNELS not in (self.reads, self.writes):
            self._straight(b, [across, *rows], row.length, starts)
        else:
            read, written = (across, row) if self.reads == ALONG_CHANNELS else (row, across)
            with walk(b, rows, starts) as corners:
                self._transposed(b, read, written, corners)

    def _straight(self, b: Builder, outer: Sequence[Run], length: IntLike, starts: Sequence[Int]) -> None:
        """Move lines of `length` elements, which are loaded and stored along the same axis."""
        lanes, (target, *operands) = b.lanes(self.dtype), self.output.column_bytes
        steps = max(self.reads, 1) * ITEMSIZES[self.storage], max(self.writes, 1) * target, *operands
        whole, rest = b.int(length) & -lanes, b.int(length) & (lanes - 1)
        with walk(b, outer, starts) as pointers:

            def vector(index: Int, count: Int | None) -> None:
                source, *targets = (p + index * step for p, step in zip(pointers, steps, strict=True))
                self._store(b, self._load(b, source, count), targets, count)

            with b.loop(0, whole, lanes) as index:
                vector(index, None)
            with b.if_(rest != 0):
                vector(whole, rest)

    def _transposed(self, b: Builder, read: Run, written: Run, corners: Sequence[Int]) -> None:
        """Move squares, whose rows are loaded along one axis and stored along the other."""
        lanes, down = b.lanes(self.dtype), written.steps[0]
        with b.loop(0, written.length, lanes) as row, b.loop(0, read.length, lanes) as column:
            rows, columns = (written.length - row).min(lanes), (read.length - column).min(lanes)
            moves = zip(corners, written.steps, read.steps, strict=True)
            source, *targets = (corner + row * one + column * other for corner, one, other in moves)
            vectors = []
            for index in range(1, lanes + 1):  # the last row makes up the rest of a square
                vectors.append(self._load(b, source, None if self.has_slack else columns))
                source = source + (down if self.has_slack else select(rows > index, down, 0))
            self._store_square(b, transpose(vectors), targets, Run(columns, read.steps[1:]), rows)

    def _store_square(self, b: Builder, vectors: list[Vec], targets: list[Int], run: Run, count: Int) -> None:
        """Store `count` lanes of the first vectors, along a run."""
        if self.output.is_short and self.writes <= 1:
            with b.forever():  # left after the last one
                for index, vector in enumerate(vectors, 1):
                    self._store(b, vector, targets, count)
                    b.break_if(index == len(vectors) or run.length == index)
                    targets = [target + step for target, step in zip(targets, run.steps, strict=True)]
            return
        size = b.isa.vector_bytes
        square = b.buffer(len(vectors) * size)  # from there a loop stores them, to keep the code small
        for index, vector in enumerate(vectors):
            b.store(square + index * size, vector)
        with walk(b, [Run(run.length, [size, *run.steps])], [square, *targets]) as (source, *places):
            self._store(b, b.load(source, self.dtype), places, count)

    def _load(self, b: Builder, address: Int, count: Int | None) -> Vec:
        """Load `count` elements, or a whole vector, and touch nothing past the last."""
        lanes, apart = b.lanes(self.dtype), self.reads
        for ahead, piece in itertools.product(self.ahead, range(max(apart, 1))):
            b.prefetch(address + ahead + piece * lanes * ITEMSIZES[self.storage], 2)
        if apart <= 1:
            return b.load(address, self.storage, self.dtype, count=count)
        reach = (lanes if count is None else count) * apart - (apart - 1)
        pieces = [
            b.load(address + at * ITEMSIZES[self.storage], self.storage, self.dtype, count=reach - at)
            for at in range(0, apart * lanes, lanes)
        ]
        return deinterleave(*pieces)[0]

    def _store(self, b: Builder, x: Vec, targets: Sequence[Int], count: Int | None) -> None:
        if self.writes <= 1:
            self.output.store(b, [x], targets, [count])
            return
        finished, storage = b.buffer(b.isa.vector_bytes), self.output.dtype
        self.output.store(b, [x], [finished, *targets[1:]], [None])
        x = b.load(finished, storage, lanes=x.lanes)
        for start in range(0, self.writes * x.lanes, x.lanes):
            places = range(start, start + x.lanes)
            mask = b.mask([place % self.writes == 0 for place in places], x.dtype)
            spread = permute(x, [place // self.writes for place in places])
            reach = None if count is None else count * self.writes - start
            b.store(targets[0] + start * ITEMSIZES[storage], spread, storage, count=reach, mask=mask)
