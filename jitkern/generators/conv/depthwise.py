"""The depthwise kernel, which reads the image where it is.

A strip is one vector wide: some channels of one column, or some columns of one channel. The kernel slides down
it, and adds each input row to the sums of all the output rows that read it. So a row is loaded only once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jitkern.generators.brgemm import Output
from jitkern.generators.conv.parts import Kernel, Passed, Strided
from jitkern.generators.conv.problem import Axis, Problem, has_adjacent_channels, typical
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import ceil_div
from jitkern.runtime.views import ALIGNMENT, FLOATS, ITEMSIZES, View
from jitkern.vector import Builder, Int, Mask, Vec, deinterleave, fma, select

MOST_TAPS = 121
MOST_SPAN = 13  # rows; each needs a register for its sum
MOST_STRIDE = 4
BAND_ROWS = 16  # each is a stream of reads and one of writes
ITEM_VECTORS = 512


class Taps(NamedTuple):
    """The window along one axis."""

    offsets: tuple[int, ...]
    stride: int


class Strip(NamedTuple):
    """Where a strip lies."""

    image: Int
    channel: Int
    column: Int
    top: Int
    rows: Int


@dataclass(frozen=True)
class Depthwise(Kernel):
    """A work item is a band of rows, of a few lines: columns if vectors lie along channels, or else channels."""

    storage: str
    dtype: str
    along_channels: bool
    down: Taps
    across: Taps
    output: Output
    x: Strided
    targets: tuple[Strided, ...]
    weights: Passed  # (taps, channels) or (channels, taps), with the lanes' axis last
    channels: Passed
    lengths: Passed  # of the image: rows and columns
    outputs: Passed
    before: Passed
    band_rows: Passed
    bands: Passed
    item_lines: Passed
    chunks: Passed  # of lines
    zeros: Passed  # stands for a row of padding
    ahead: Passed  # bytes by which to prefetch the image and the result

    def gen_code(self, b: Builder) -> None:
        lanes = b.lanes(self.dtype)
        lines, length = (self.outputs[1], self.channels)[:: 1 if self.along_channels else -1]
        with b.loop(b.begin, b.end) as item:
            rest, fast = item.divmod(self.chunks if self.along_channels else self.bands)
            image, slow = rest.divmod(self.bands if self.along_channels else self.chunks)
            band, chunk = (slow, fast) if self.along_channels else (fast, slow)
            top, first = band * self.band_rows, chunk * self.item_lines
            rows = (self.outputs[0] - top).min(self.band_rows)
            with (
                b.loop(first, (first + self.item_lines).min(lines)) as line,
                b.loop(0, length, lanes) as lane,
            ):
                channel, column = (lane, line) if self.along_channels else (line, lane)
                strip, left = Strip(image, channel, column, top, rows), self._left(column)
                reach = self.across.offsets[-1] + (
                    1 if self.along_channels else (lanes + 1) * self.across.stride
                )
                with b.if_((left >= 0) & (left + reach <= self.lengths[1]) & (lane + lanes <= length)):
                    self._slide(b, strip, None)
                with b.else_():
                    self._slide(b, strip, (length - lane).min(lanes))

    def _left(self, column: Int) -> Int:
        """Return the first column that an output's window covers."""
        left: Int = column * self.across.stride - self.before[1]
        return left

    def _slide(self, b: Builder, strip: Strip, count: Int | None) -> None:
        """Compute a strip. `count` is the lanes in use, or None if all are and the sides need no padding."""
        stride, left = self.down.stride, self._left(strip.column)
        # Each step reads `stride` rows, of which the last completes an output. Those before the first are spare.
        spare = -(self.down.offsets[-1] + 1) % stride
        row = b.var(strip.top * stride - self.before[0] - spare)
        source = b.var(self.x.at(strip.channel, [strip.image, row, left]).address)
        weights, masks = self._weights(b, strip.channel, count), self._masks(b, left, count)

        def step(sums: list[Vec | None]) -> None:
            """Add to the sums, the newest first. Those that a list lacks belong to rows above the band."""
            for place in range(stride):
                address = select((row + place).below(self.lengths[0]), source, self.zeros)
                b.prefetch(source + self.ahead[0])
                inputs = self._load_row(b, address, masks)
                for offset, filters in zip(self.down.offsets, weights, strict=True):
                    age, phase = divmod(offset + spare, stride)
                    for x, weight in (
                        zip(inputs, filters, strict=True) if phase == place and age < len(sums) else ()
                    ):
                        total = sums[age]
                        sums[age] = x * weight if total is None else fma(x, weight, total)
                source.set(source + self.x.steps[1])
            row.set(row + stride)

        started: list[Vec | None] = []
        for _ in range((self.down.offsets[-1] + spare) // stride):
            started.insert(0, None)
            step(started)
        carried = [b.var(total) for total in started if total is not None]
        position = [strip.image, strip.top, strip.column]
        pointers = [b.var(target.at(strip.channel, position).address) for target in self.targets]
        with b.loop(strip.rows, 0, -1):
            sums: list[Vec | None] = [None, *carried]
            step(sums)
            *unfinished, finished = (total for total in sums if total is not None)
            self.output.store(b, [finished], pointers, [count])
            b.prefetch(pointers[0] + self.ahead[1])
            for variable, total in zip(carried[::-1], unfinished[::-1], strict=True):
                variable.set(total)
            for pointer, target in zip(pointers, self.targets, strict=True):
                pointer.set(pointer + target.steps[1])

    def _weights(self, b: Builder, channel: Int, count: Int | None) -> list[list[Vec]]:
        itemsize, width = ITEMSIZES[self.dtype], len(self.across.offsets)
        taps = len(self.down.offsets) * width
        if self.along_channels:
            address, step, flat = self.weights + channel * itemsize, self.channels * itemsize, []
            for _ in range(taps):
                flat.append(b.load(address, self.dtype, count=count))
                address = address + step
        else:
            address = self.weights + channel * (taps * itemsize)
            flat = [b.broadcast(address + tap * itemsize, self.dtype) for tap in range(taps)]
        return [flat[start : start + width] for start in range(0, taps, width)]

    def _pieces(self, lanes: int) -> list[int]:
        """Return the columns, from the window's first, at which vectors of a row are loaded."""
        offsets, stride = self.across
        if self.along_channels:
            return list(offsets)
        starts = sorted({offset // stride * stride for offset in offsets})
        return [start + piece * lanes for start in starts for piece in range(stride)]

    def _masks(self, b: Builder, left: Int, count: Int | None) -> list[Mask | None]:
        """Return the lanes of each piece that lie in the image."""
        columns, width = [left + offset for offset in self._pieces(b.lanes(self.dtype))], self.lengths[1]
        if count is None:
            return [None] * len(columns)
        if self.along_channels:
            return [b.first(select(at.below(width), count, 0), self.dtype) for at in columns]
        integer = "int64" if self.dtype == "float64" else "int32"
        places, end = b.full(left, integer) + b.iota(integer), b.full(width, integer)
        shifted = [places + offset for offset in self._pieces(b.lanes(self.dtype))]
        return [(place > -1) & (end > place) for place in shifted]

    def _load_row(self, b: Builder, address: Int, masks: Sequence[Mask | None]) -> list[Vec]:
        """Return what each tap of a row reads."""
        (offsets, stride), pieces = self.across, self._pieces(b.lanes(self.dtype))
        step = self.x.steps[2] if self.along_channels else ITEMSIZES[self.storage]
        vectors = [
            b.load(address + step * at, self.storage, self.dtype, mask=mask)
            for at, mask in zip(pieces, masks, strict=True)
        ]
        if self.along_channels:
            return vectors
        split = {pieces[i]: deinterleave(*vectors[i : i + stride]) for i in range(0, len(pieces), stride)}
        return [split[offset // stride * stride][offset % stride] for offset in offsets]


def reason_to_decline(problem: Problem, dtype: str) -> str | None:
    """Return why the kernel should not serve a problem whose axes have not been merged, if there is a reason."""
    x, y, along_channels = problem.x, problem.outputs[0], problem.lane_axis == 0
    if along_channels:
        suits = has_adjacent_channels(x) and x.shape[0] > 4 and x.strides[-1] > 0 and len(problem.axes) <= 3
    else:
        suits = x.strides[-1] == y.strides[-1] == 1 and len(problem.axes) == 3 and x.shape[-1] < 2**30
    if not suits or x.dtype not in FLOATS:
        return "the memory order or the number of axes does not suit it"
    down, across = [*problem.axes[1:], Axis(1, 1)][:2]
    small = down.span <= MOST_SPAN and down.size * across.size <= MOST_TAPS and across.span <= MOST_TAPS
    if not small or max(down.stride, across.stride) > MOST_STRIDE or down.dilation > 1 < down.stride:
        return "the window or its stride is too large"
    return None


def launch(plan: Plan, problem: Problem, weights: View) -> None:
    """Add the kernel."""
    batch, down, across = [*problem.axes, Axis(1, 1)][:3]
    x, *targets = (
        Strided(view, view.byte_strides[0], (*view.byte_strides[1:], 0)[:3])
        for view in (problem.x, *problem.outputs)
    )
    along_channels, channels, lanes = (
        problem.lane_axis == 0,
        problem.groups,
        plan.isa.vector_bytes // weights.itemsize,
    )
    lines, length = (across.outputs, channels) if along_channels else (channels, across.outputs)
    height = typical(down.outputs)
    band_rows = ceil_div(height, ceil_div(height, BAND_ROWS))
    bands, strip_count = ceil_div(down.outputs, band_rows), ceil_div(int(length), lanes)
    item_lines = (
        ceil_div(ITEM_VECTORS, band_rows * strip_count) if along_channels or height <= BAND_ROWS else 1
    )
    if along_channels:
        zeros, ahead = (
            across.span * int(x.steps[2]),
            ((across.span - 1) * x.steps[2] + 3 * ALIGNMENT, 3 * ALIGNMENT),
        )
    else:
        zeros, ahead = (
            across.span * problem.x.itemsize,
            (x.steps[1] * band_rows * down.stride, targets[0].steps[1] * band_rows),
        )
    kernel = Depthwise(
        problem.x.dtype,
        weights.dtype,
        along_channels,
        *(Taps(tuple(range(0, axis.span, axis.dilation)), axis.stride) for axis in (down, across)),
        output=problem.output,
        x=x,
        targets=tuple(targets),
        weights=weights,
        channels=channels,
        lengths=(down.length, across.length),
        outputs=(down.outputs, across.outputs),
        before=(down.before, across.before),
        band_rows=band_rows,
        bands=bands,
        item_lines=item_lines,
        chunks=ceil_div(lines, item_lines),
        zeros=plan.table(np.zeros(zeros + (MOST_STRIDE + 1) * ALIGNMENT, np.uint8)),
        ahead=ahead,
    )
    vectors = batch.outputs * down.outputs * lines * strip_count
    kernel.launch(
        plan, work=batch.outputs * bands * kernel.chunks, cost=vectors * (down.size * across.size + 4) // 8
    )
