"""The copy of what a block of outputs reads, padding included, into the start of a thread's scratch memory.

Along each axis the copy has one or more segments. Taps share a segment unless they are far apart, or the
copy keeps only every `stride`-th pixel. Each tap is then a fixed offset from an output's place in the copy.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from jitkern.generators.brgemm import Output
from jitkern.generators.conv.blocks import Shape, combinations, dense_steps, odd_lines, outer_sums
from jitkern.generators.conv.move import ALONG_CHANNELS, MOST_SPACING, Move, spacing
from jitkern.generators.conv.parts import Strided
from jitkern.generators.conv.problem import Axis, Problem, has_adjacent_channels, is_open
from jitkern.generators.kernel import Part, Passed
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import Dim, round_up
from jitkern.runtime.views import ALIGNMENT, ITEMSIZES, Array
from jitkern.vector import Builder, Int, IntLike, select
from jitkern.vector.dtypes import STORAGE

PAGE = 4096


class Segments(NamedTuple):
    """The copy along one axis."""

    step: int  # pixels of the image from one of the copy to the next
    advance: int  # pixels of the copy from one output to the next
    extent: int  # pixels in a segment
    starts: Shape  # of each segment, in the image, from the window's first tap
    taps: tuple[tuple[int, int], ...]  # the segment of each tap, and its place there


@lru_cache(maxsize=1024)
def _segments(size: int, stride: int, dilation: int, outputs: int, adjacent: bool, gapless: bool) -> Segments:
    step = stride if adjacent or stride > size or dilation % stride == 0 else 1
    reach = (outputs - 1) * (stride // step) + 1
    farthest = 0 if gapless else max(reach // 2 if adjacent else reach, size)
    starts: list[int] = []
    latest: dict[int, int] = {}  # the last segment for each remainder of the step
    taps = []
    for offset in range(0, size * dilation, dilation):
        if offset % step not in latest or (offset - starts[latest[offset % step]]) // step > farthest:
            latest[offset % step] = len(starts)
            starts.append(offset)
        segment = latest[offset % step]
        taps.append((segment, (offset - starts[segment]) // step))
    return Segments(step, stride // step, reach + max(place for _, place in taps), tuple(starts), tuple(taps))


def segments(axes: Sequence[Axis], block: Shape, adjacent: bool, gapless: bool = False) -> list[Segments]:
    """Lay out the copy for a block.

    If `adjacent`, neighbouring outputs read neighbouring pixels of it. If also `gapless`, so do the last
    output of a row and the first of the next, for which each tap along a row needs its own segment.
    """
    return [
        _segments(
            axis.size, axis.stride, axis.dilation, count, adjacent, gapless and math.prod(block[:index]) > 1
        )
        for index, (axis, count) in enumerate(zip(axes, block, strict=True))
    ]


def copied_pixels(layout: Sequence[Segments]) -> int:
    """Return the pixels in a copy."""
    return math.prod(axis.extent * len(axis.starts) for axis in layout)


class Reading(NamedTuple):
    """Where a kernel finds the inputs of a block, in bytes from their first."""

    channel: Dim
    steps: tuple[Dim, ...]  # from one output to the next
    taps: Array
    scratch: int


@dataclass(frozen=True)
class Clipping(Part):
    """What it takes to find the part of a segment that lies in the image, along one axis."""

    step: int
    padded: bool
    stride: Passed
    length: Passed
    extent: Passed
    first: Passed  # the first and last positions that the block at the origin reads
    last: Passed

    def inside(self, start: Int) -> tuple[IntLike, Int]:
        """Return the first pixel of a segment that is in the image, and how many are."""
        end = ((self.length - start + (self.step - 1)) // self.step).min(self.extent)
        skipped = ((self.step - 1 - start) // self.step).max(0) if self.padded else 0
        return skipped, end - skipped


@dataclass(frozen=True)
class Stage(Part):
    """Makes the copies. Without a `move`, blocks are read where they are."""

    image: Strided
    axes: tuple[Clipping, ...]
    copy: Strided | None = None
    move: Move | None = None
    whole_rows: bool = False  # whether a row's pixels and channels are one run, in the image and in the copy
    table: Passed = 0  # for each segment: its offset in the copy, and its start on each axis
    table_bytes: Passed = 0
    size: Passed = 0
    zero: Passed = ()  # nothing; or the address of `Problem.zero`, and the bytes to the next image's

    def start(self, b: Builder) -> Int:
        """Return the variable in which `fill` notes where the copy holds zeros."""
        return b.var(-1)

    def corner(self, b: Builder, origin: Sequence[Int], channel: IntLike) -> Int:
        """Return the first input of the block at `origin`, whose channels start at `channel`."""
        if self.move:
            return b.scratch
        starts = [start * axis.stride + axis.first for start, axis in zip(origin, self.axes, strict=True)]
        address: Int = self.image.at(channel, starts).address
        return address

    def fill(self, b: Builder, origin: Sequence[Int], first: IntLike, channels: IntLike, zeros: Int) -> None:
        """Copy so many channels, from channel `first`, for the block at `origin`."""
        if self.move is None or self.copy is None:
            return
        corner = [start * axis.stride for start, axis in zip(origin, self.axes, strict=True)]
        self._clear(b, corner, zeros)
        with b.loop(self.table, self.table + self.table_bytes, 8 * (len(corner) + 1)) as entry:
            starts = [at + b.load_int(entry + 8 * (axis + 1)) for axis, at in enumerate(corner)]
            skipped, counts = zip(*map(Clipping.inside, self.axes, starts), strict=True)
            steps = [step * axis.step for step, axis in zip(self.image.steps, self.axes, strict=True)]
            source = Strided(self.image.at(first, starts).address, self.image.channel, steps).at(0, skipped)
            target = self.copy.within(b.scratch + b.load_int(entry)).at(0, skipped)
            with b.if_(counts[-1] > 0):
                if self.whole_rows:
                    self.move.copy(b, [source, target], counts[-1] * channels, counts[:-1])
                else:
                    self.move.copy(b, [source, target], channels, counts)

    def _clear(self, b: Builder, corner: Sequence[Int], zeros: Int) -> None:
        """Fill the copy with zeros, unless the last block had its padding in the same places."""
        zero = b.load_int(self.zero[0] + corner[0] * self.zero[1], "uint8") if self.zero else b.int(0)
        pattern = zero  # one number that tells the filling, and the block's place at each padded edge
        for start, axis in zip(corner, self.axes, strict=True):
            if axis.padded:
                at_edge = (start + axis.first < 0) | (start + axis.last >= axis.length)
                room = axis.length + (-axis.first).max(0) + 2
                pattern = pattern * room + select(at_edge, start.min(room - 2) + 1, 0)
        with b.if_(pattern != zeros):
            zeros.set(pattern)
            filling = b.full(zero, "int32") * 0x01010101 if self.zero else b.zeros("int32")
            with b.loop(b.scratch, b.scratch + self.size, ALIGNMENT) as line:
                for offset in range(0, ALIGNMENT, b.isa.vector_bytes):
                    b.store(line + offset, filling)


def _clipping(axis: Axis, layout: Segments) -> Clipping:
    last = layout.starts[-1] + (layout.extent - 1) * layout.step - axis.before
    return Clipping(layout.step, axis.is_padded, axis.stride, axis.length, layout.extent, -axis.before, last)


def reads_channels(problem: Problem, layout: Sequence[Segments], interleaved: bool) -> bool:
    """Tell whether a copy loads vectors along the channels. A few channels are rather picked apart."""
    x = problem.x
    few = x.shape[0] <= MOST_SPACING and 0 < x.strides[-1] * layout[-1].step <= MOST_SPACING
    return has_adjacent_channels(x) and (interleaved or not few)


def can_stay(problem: Problem, dtype: str) -> bool:
    """Tell whether tiles can broadcast from an image where it is, and about as fast as from a copy."""
    x, plane = problem.x, problem.x.byte_strides[0]
    is_padded = any(axis.is_padded for axis in problem.axes)
    if x.dtype != dtype or is_padded or any(step < 0 for step in x.strides):
        return False
    return has_adjacent_channels(x) or (not is_open(plane) and plane < PAGE and plane % 256 != 0)


def in_place(problem: Problem) -> tuple[Stage, Reading]:
    """Plan to read an image that has no padding where it is."""
    image = Strided.of(problem.x)
    axes = tuple(Clipping(1, False, axis.stride, 0, 0, -axis.before, 0) for axis in problem.axes)
    pairs = list(zip(problem.axes, image.steps, strict=True))
    taps = [[tap and tap * axis.dilation * int(step) for tap in range(axis.size)] for axis, step in pairs]
    steps = tuple(step * axis.stride for axis, step in pairs)
    return Stage(image, axes), Reading(image.channel, steps, outer_sums(taps), 0)


def staged(
    plan: Plan,
    problem: Problem,
    layout: Sequence[Segments],
    channels: int,
    dtype: str,
    interleaved: bool,
    spare: int = 0,
) -> tuple[Stage, Reading]:
    """Plan to copy so many channels as `dtype`: side by side if `interleaved`, or else in planes.

    Side by side, a pixel has room for `spare` more.
    """
    x, itemsize, extents = problem.x, ITEMSIZES[dtype], [axis.extent for axis in layout]
    pixel = (channels + spare) * itemsize if interleaved else itemsize
    pixel = odd_lines(pixel) if pixel % 512 == 0 else pixel
    steps = dense_steps(extents, pixel)
    segment_steps = dense_steps(
        [len(axis.starts) for axis in layout], round_up(pixel * math.prod(extents), ALIGNMENT)
    )
    plane = segment_steps[0] * len(layout[0].starts)
    channel, size = (itemsize, plane) if interleaved else (odd_lines(plane), odd_lines(plane) * channels)

    apart = int(x.strides[-1]) * layout[-1].step
    reads = ALONG_CHANNELS if reads_channels(problem, layout, interleaved) else spacing(apart)
    computed = STORAGE[dtype][1]
    move = Move(x.dtype, computed, reads, ALONG_CHANNELS if interleaved else 1, Output(dtype))
    whole_rows = (
        interleaved and reads == ALONG_CHANNELS and apart == x.shape[0] == channels == pixel // itemsize
    )

    starts = [
        [start - axis.before for start in s.starts] for axis, s in zip(problem.axes, layout, strict=True)
    ]
    places = combinations([range(len(axis.starts)) for axis in layout]) @ segment_steps
    table = np.column_stack([places, combinations(starts)])
    axes = tuple(map(_clipping, problem.axes, layout))
    copy = Strided(0, channel, steps)
    stage = Stage(Strided.of(x), axes, copy, move, whole_rows, plan.table(table), table.nbytes, size)
    if problem.zero is not None:
        stage = replace(stage, zero=(problem.zero, 4 * problem.pads_by_image))
    taps = [
        [segment * far + place * near for segment, place in axis.taps]
        for axis, far, near in zip(layout, segment_steps, steps, strict=True)
    ]
    advances = tuple(step * axis.advance for step, axis in zip(steps, layout, strict=True))
    return stage, Reading(channel, advances, outer_sums(taps), size)
