"""The copy of what a block of outputs reads, padding included, into the start of a thread's scratch memory.

Along each axis the copy has one or more segments. Taps share a segment unless they are far apart, or the
copy keeps only every `stride`-th pixel. Each tap is then a fixed offset from an output's place in the copy.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from jitkern.generators.brgemm import Output
from jitkern.generators.conv.blocks import Shape, dense_steps, next_block, odd_lines, offsets, table_row
from jitkern.generators.conv.move import ALONG_CHANNELS, FAR, MOST_SPACING, Move, Strided, spacing
from jitkern.generators.conv.problem import Axis, Problem, has_adjacent_channels, is_open
from jitkern.generators.kernel import Part, Passed
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import Dim, ceil_div, round_up
from jitkern.runtime.views import CACHE_LINE, ITEMSIZES, Array
from jitkern.vector import Builder, Int, IntLike, select
from jitkern.vector.dtypes import STORAGE

PAGE = 4096


class Segments(NamedTuple):
    """The copy along one axis."""

    outputs: int
    step: int  # pixels of the image from one of the copy to the next
    advance: int  # pixels of the copy from one output to the next
    extent: int  # pixels in a segment
    starts: Shape  # of each segment, in the image, from the window's first tap
    period: int  # so many taps in a row have different remainders of the step, and so different segments
    sharing: int  # the taps in a full segment
    gap: int  # pixels of the copy between them

    def tap_offsets(self, taps: int, segment_step: int, pixel_step: int) -> list[int]:
        """Return where each tap reads in the copy."""
        turn, remainder = np.divmod(np.arange(taps), self.period)
        segment, place = turn // self.sharing * self.period + remainder, turn % self.sharing * self.gap
        return list(segment * segment_step + place * pixel_step)


@lru_cache(maxsize=1024)
def _segments(taps: range, stride: int, outputs: int, adjacent: bool, gapless: bool) -> Segments:
    step = stride if adjacent or stride > len(taps) or taps.step % stride == 0 else 1
    reach = (outputs - 1) * (stride // step) + 1
    farthest = 0 if gapless else max(reach // 2 if adjacent else reach, len(taps))
    period, gap = step // math.gcd(step, taps.step), taps.step // math.gcd(step, taps.step)
    sharing = min(farthest // gap + 1, ceil_div(len(taps), period))
    starts = tuple(tap for at in range(0, len(taps), period * sharing) for tap in taps[at : at + period])
    return Segments(outputs, step, stride // step, reach + (sharing - 1) * gap, starts, period, sharing, gap)


def segments(problem: Problem, block: Shape, adjacent: bool = False, gapless: bool = False) -> list[Segments]:
    """Lay out the copy for a block.

    If `adjacent`, neighbouring outputs read neighbouring pixels of it. If also `gapless`, so do the last
    output of a row and the first of the next, for which each tap along a row needs its own segment.
    """
    return [
        _segments(axis.taps, axis.stride, block[index], adjacent, gapless and math.prod(block[:index]) > 1)
        for index, axis in enumerate(problem.axes)
    ]


def copied_pixels(layout: Sequence[Segments]) -> int:
    """Return the pixels in a copy."""
    return math.prod(axis.extent * len(axis.starts) for axis in layout)


def source_spacing(problem: Problem, layout: Sequence[Segments], interleaved: bool) -> int:
    """Return the spacing with which a copy reads the image. For planes, a few channels are picked apart."""
    x, apart = problem.x, spacing(problem.x, layout[-1].step)
    picks_apart = not interleaved and x.shape[0] <= MOST_SPACING and apart != FAR
    return ALONG_CHANNELS if has_adjacent_channels(x) and not picks_apart else apart


class Reading(NamedTuple):
    """Where a kernel finds the inputs of a block, in bytes from their first."""

    channel: Dim
    steps: tuple[Dim, ...]  # from one output to the next
    taps: Array
    scratch: int  # the bytes that the copy takes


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

    @classmethod
    def of(cls, axis: Axis, layout: Segments) -> Clipping:
        """Describe an axis."""
        last = layout.starts[-1] + (layout.extent - 1) * layout.step - axis.before
        return cls(layout.step, axis.is_padded, axis.stride, axis.length, layout.extent, -axis.before, last)

    def inside(self, start: Int) -> tuple[IntLike, Int]:
        """Return the first pixel of a segment that is in the image, and how many are."""
        end = ((self.length - start + (self.step - 1)) // self.step).min(self.extent)
        skipped = ((self.step - 1 - start) // self.step).max(0) if self.padded else 0
        return skipped, end - skipped


@dataclass(frozen=True)
class Stage(Part):
    """Makes the copies."""

    image: Strided
    axes: tuple[Clipping, ...]
    copy: Strided
    move: Move
    whole_rows: bool  # whether a row's pixels and channels are one run, in the image and in the copy
    table: Passed  # for each segment: its offset in the copy, and its start on each axis
    segments: Passed
    size: Passed
    zero: Passed  # nothing; or the address of `Problem.zero`, and the bytes to the next image's

    @classmethod
    def of(
        cls, plan: Plan, problem: Problem, layout: Sequence[Segments], channels: int, dtype: str, pixel: int
    ) -> tuple[Stage, Reading]:
        """Plan to copy `channels` as `dtype`: side by side in a `pixel` of so many, or in planes for 0."""
        x, itemsize, interleaved = problem.x, ITEMSIZES[dtype], pixel > 0
        pitch = max(pixel, 1) * itemsize
        steps = dense_steps([axis.extent for axis in layout], odd_lines(pitch) if pitch % 512 == 0 else pitch)
        counts = [len(axis.starts) for axis in layout]
        segment_steps = dense_steps(counts, round_up(steps[0] * layout[0].extent, CACHE_LINE))
        plane = segment_steps[0] * counts[0]
        channel, size = (itemsize, plane) if interleaved else (odd_lines(plane), odd_lines(plane) * channels)

        reads = source_spacing(problem, layout, interleaved)
        spacings = reads, ALONG_CHANNELS if interleaved else 1
        output_steps = [
            step * axis.stride for step, axis in zip(x.byte_strides[1:], problem.axes, strict=True)
        ]
        ahead = next_block(problem.lengths, [axis.outputs for axis in layout], output_steps)
        move = Move(x.dtype, STORAGE[dtype][1], *spacings, Output(dtype), ahead=(ahead,))
        is_packed = x.strides[-1] * layout[-1].step == x.shape[0] == channels == steps[-1] // itemsize
        whole_rows = interleaved and reads == ALONG_CHANNELS and is_packed
        starts = np.array(list(itertools.product(*(axis.starts for axis in layout))))
        table = plan.table(np.column_stack([offsets(list(map(range, counts)), segment_steps), starts]))
        axes = tuple(map(Clipping.of, problem.axes, layout))
        zero = () if problem.zero is None else (problem.zero, 4 * problem.pads_by_image)
        copy = Strided(0, channel, steps)
        stage = cls(Strided.of(x), axes, copy, move, whole_rows, table, len(starts), size, zero)

        sizes = [axis.size for axis in problem.axes]
        taps = list(map(Segments.tap_offsets, layout, sizes, segment_steps, steps))
        advances = tuple(step * axis.advance for step, axis in zip(steps, layout, strict=True))
        return stage, Reading(channel, advances, offsets(taps, [1] * len(taps)), size)

    def load(self, b: Builder, origin: Sequence[Int], first: IntLike, channels: IntLike, zeros: Int) -> Int:
        """Return the first input of the block at `origin`, for so many channels from channel `first`.

        `zeros` is a variable that starts at -1, in which it notes where the copy holds padding.
        """
        corner = [start * axis.stride for start, axis in zip(origin, self.axes, strict=True)]
        self._clear(b, corner, zeros)
        with b.loop(self.segments) as segment:
            place, *shifts = table_row(b, self.table, segment, len(corner) + 1)
            starts = [
                at + shift + axis.first for at, shift, axis in zip(corner, shifts, self.axes, strict=True)
            ]
            skipped, counts = zip(*map(Clipping.inside, self.axes, starts), strict=True)
            steps = [step * axis.step for step, axis in zip(self.image.steps, self.axes, strict=True)]
            source = Strided(self.image.at(first, starts).address, self.image.channel, steps).at(0, skipped)
            images = source, self.copy.within(b.scratch + place).at(0, skipped)
            with b.if_(counts[-1] > 0):
                if self.whole_rows:
                    self.move.copy(b, images, counts[-1] * channels, [*counts[:-1], b.int(1)])
                else:
                    self.move.copy(b, images, channels, counts)
        return b.scratch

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
            with b.loop(b.scratch, b.scratch + self.size, CACHE_LINE) as line:
                for offset in range(0, CACHE_LINE, b.isa.vector_bytes):
                    b.store(line + offset, filling)


@dataclass(frozen=True)
class InPlace(Part):
    """Takes the place of a `Stage` for an image that is read where it is."""

    corners: Strided  # the first input of each output

    @staticmethod
    def suits(problem: Problem, dtype: str) -> bool:
        """Tell whether tiles can broadcast from the image, and about as fast as from a copy."""
        x, plane = problem.x, problem.x.byte_strides[0]
        if x.dtype != dtype or any(step < 0 for step in x.strides):
            return False
        return has_adjacent_channels(x) or (not is_open(plane) and plane < PAGE and plane % 256 != 0)

    @classmethod
    def of(cls, problem: Problem) -> tuple[InPlace, Reading]:
        """Plan it."""
        corners = Strided.of(problem.first_taps)
        taps = offsets([axis.taps for axis in problem.axes], problem.x.byte_strides[1:])
        return cls(corners), Reading(corners.channel, corners.steps, taps, 0)

    def load(self, b: Builder, origin: Sequence[Int], first: IntLike, channels: IntLike, zeros: Int) -> Int:
        """Return the first input of the block at `origin`, in channel `first`."""
        address: Int = self.corners.at(first, origin).address
        return address
