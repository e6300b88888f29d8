"""The walk over an image that the depthwise kernels share. They read it where it is.

A strip is one vector wide: some channels of one column, or some columns of one channel. A work item is a band
of rows, and a chunk of the columns if vectors lie along the channels, or else of the channels.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jitkern.generators.conv.parts import Part, Passed, Strided
from jitkern.generators.conv.problem import Axis, Problem, has_adjacent_channels, typical
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import Dim, ceil_div, now, product
from jitkern.runtime.views import ALIGNMENT, FLOATS, ITEMSIZES, View
from jitkern.vector import Builder, Int, Mask, Vec, deinterleave, select

MOST_TAPS = 121
MOST_SPAN = 13  # rows; each needs a register for its sum
MOST_STRIDE = 4
BAND_ROWS = 16  # each is a stream of reads and one of writes
ITEM_COLUMNS = 16
AHEAD = 3  # columns by which to prefetch, where vectors lie along the channels
ITEM_VECTORS = 512


class Taps(NamedTuple):
    """The window along one axis."""

    offsets: tuple[int, ...]
    stride: int


class Band(NamedTuple):
    """The rows and columns that a work item has of one vector of channels, or of one channel."""

    run: Int  # numbers the bands that have these channels
    image: Int
    channel: Int
    lanes: Int | None  # in use, where they are channels
    top: Int
    rows: Int
    columns: tuple[Int, Int]


class Strip(NamedTuple):
    """One strip of a band. Away from the edges it has no count of `lanes` in use, and no masks."""

    column: Int
    left: Int  # the first column that the window covers
    lanes: Int | None
    masks: Sequence[Mask | None]


def reason_to_decline(problem: Problem) -> str | None:
    """Return why strips do not suit a problem whose axes have not been merged, if there is a reason."""
    x, y = problem.x, problem.outputs[0]
    if not problem.groups == x.shape[0] == y.shape[0]:
        return "it needs one input and one output channel in each group"
    if problem.lane_axis == 0:
        suits = has_adjacent_channels(x) and x.shape[0] > 4 and x.strides[-1] > 0 and len(problem.axes) <= 3
    else:
        suits = x.strides[-1] == y.strides[-1] == 1 and len(problem.axes) == 3 and x.shape[-1] < 2**30
    if not suits or x.dtype not in FLOATS:
        return "the memory order or the number of axes does not suit it"
    _, down, across = _three_axes(problem)
    small = down.span <= MOST_SPAN and down.size * across.size <= MOST_TAPS and across.span <= MOST_TAPS
    if not small or max(down.stride, across.stride) > MOST_STRIDE or min(down.dilation, down.stride) > 1:
        return "the window or its stride is too large"
    return None


def _three_axes(problem: Problem) -> list[Axis]:
    """Return the batch, the rows and the columns. A sequence is one column."""
    return [*problem.axes, Axis(1, 1)][:3]


def three_steps(view: View) -> Strided:
    """Describe an image along those three axes."""
    return Strided(view, view.byte_strides[0], (*view.byte_strides[1:], 0)[:3])


def cut(problem: Problem, lanes: int) -> tuple[tuple[int, int], tuple[Dim, Dim, Dim]]:
    """Return the rows of a band and the size of a chunk; and the numbers of images, bands and chunks."""
    batch, down, across = _three_axes(problem)
    height, width = typical(down.outputs), int(across.outputs)
    crowded = now(problem.x.byte_strides[2]) % 2048 == 0  # then all rows share a few sets of the cache
    rows = ceil_div(height, ceil_div(height, BAND_ROWS // 2 if crowded else BAND_ROWS))
    if problem.lane_axis == 0:
        most = ITEM_COLUMNS if problem.groups > 2 * lanes else ITEM_COLUMNS // 4
        lines, chunk = width, ceil_div(width, ceil_div(width, most))
    else:
        lines = problem.groups
        chunk = 1 if rows < height else ceil_div(ITEM_VECTORS, rows * ceil_div(width, lanes))
    return (int(rows), int(chunk)), (batch.outputs, ceil_div(down.outputs, rows), ceil_div(lines, chunk))


@dataclass(frozen=True)
class Strips(Part):
    """The image, and its division into bands."""

    storage: str
    dtype: str
    along_channels: bool
    down: Taps
    across: Taps
    x: Strided
    channels: Passed
    lengths: Passed  # of the image: rows and columns
    outputs: Passed
    before: Passed
    sizes: Passed  # as `cut` returns them
    counts: Passed
    zeros: Passed  # stands for a row of padding
    ahead: Passed  # bytes by which to prefetch

    @classmethod
    def of(cls, plan: Plan, problem: Problem, dtype: str) -> Strips:
        """Plan the walk."""
        _, down, across = _three_axes(problem)
        x, along_channels = three_steps(problem.x), problem.lane_axis == 0
        sizes, counts = cut(problem, plan.isa.vector_bytes // ITEMSIZES[dtype])
        zeros = np.zeros(across.span * int(x.steps[2]) + (MOST_STRIDE + 1) * ALIGNMENT, np.uint8)
        columns = AHEAD * across.stride + across.span - 1
        return cls(
            problem.x.dtype,
            dtype,
            along_channels,
            Taps(tuple(range(0, down.span, down.dilation)), down.stride),
            Taps(tuple(range(0, across.span, across.dilation)), across.stride),
            x,
            problem.groups,
            lengths=(down.length, across.length),
            outputs=(down.outputs, across.outputs),
            before=(down.before, across.before),
            sizes=sizes,
            counts=counts,
            zeros=plan.table(zeros),
            ahead=x.steps[2] * columns if along_channels else x.steps[1] * sizes[0] * down.stride,
        )

    @property
    def taps(self) -> int:
        """The number of taps."""
        return len(self.down.offsets) * len(self.across.offsets)

    @property
    def work(self) -> Dim:
        """The number of work items."""
        return product(self.counts)

    @property
    def cost(self) -> Dim:
        """Roughly, the nanoseconds that they take."""
        outputs = self.counts[0] * self.outputs[0] * self.outputs[1] * self.channels
        cost: Dim = outputs * ITEMSIZES[self.dtype] * (self.taps + 4) // 400
        return cost

    @contextmanager
    def bands(self, b: Builder) -> Iterator[Band]:
        """Loop over the kernel's work items, and over the channels of each."""
        (band_rows, chunk_size), (_, bands, chunks), lanes = self.sizes, self.counts, b.lanes(self.dtype)
        with b.loop(b.begin, b.end) as item:
            rest, fast = item.divmod(chunks if self.along_channels else bands)
            image, slow = rest.divmod(bands if self.along_channels else chunks)
            band, chunk = (slow, fast) if self.along_channels else (fast, slow)
            top, first = band * band_rows, chunk * chunk_size
            rows = (self.outputs[0] - top).min(band_rows)
            if self.along_channels:
                columns = first, (first + chunk_size).min(self.outputs[1])
                with b.loop(0, self.channels, lanes) as channel:
                    yield Band(item, image, channel, (self.channels - channel).min(lanes), top, rows, columns)
            else:
                with b.loop(first, (first + chunk_size).min(self.channels)) as channel:
                    yield Band(
                        image * bands + band, image, channel, None, top, rows, (b.int(0), self.outputs[1])
                    )

    def for_strips(self, b: Builder, band: Band, body: Callable[[Strip], None]) -> None:
        """Loop over a band's strips. The body is written once for those at an edge, and once for the rest."""
        lanes, pieces = b.lanes(self.dtype), self._pieces(b)
        with b.loop(*band.columns, 1 if self.along_channels else lanes) as column:
            left = column * self.across.stride - self.before[1]
            count = (self.outputs[1] - column).min(lanes) if band.lanes is None else band.lanes
            reach = max(pieces) + (1 if self.along_channels else lanes)
            with b.if_((left >= 0) & (left + reach <= self.lengths[1]) & (count == lanes)):
                body(Strip(column, left, None, [None] * len(pieces)))
            with b.else_():
                body(Strip(column, left, count, self._masks(b, left, count)))

    def _pieces(self, b: Builder) -> list[int]:
        """Return the columns, from the window's first, at which vectors of a row are loaded."""
        offsets, stride = self.across
        if self.along_channels:
            return list(offsets)
        starts = sorted({offset // stride * stride for offset in offsets})
        return [start + piece * b.lanes(self.dtype) for start in starts for piece in range(stride)]

    def _masks(self, b: Builder, left: Int, count: Int) -> list[Mask]:
        """Return the lanes of each piece that lie in the image."""
        width = self.lengths[1]
        if self.along_channels:
            return [b.first(select((left + at).below(width), count, 0), self.dtype) for at in self._pieces(b)]
        integer = "int64" if self.dtype == "float64" else "int32"
        columns, end = b.full(left, integer) + b.iota(integer), b.full(width, integer)
        return [(places > -1) & (end > places) for places in (columns + at for at in self._pieces(b))]

    def read(self, b: Builder, strip: Strip, row: Int, source: Int) -> Iterator[Vec]:
        """Yield what each tap across the window reads in one row, whose first is at `source`."""
        (offsets, stride), pieces = self.across, self._pieces(b)
        address = select(row.below(self.lengths[0]), source, self.zeros)
        step = self.x.steps[2] if self.along_channels else ITEMSIZES[self.storage]
        places = zip(pieces, strip.masks, strict=True)
        vectors = (b.load(address + step * at, self.storage, self.dtype, mask=mask) for at, mask in places)
        if self.along_channels:
            yield from vectors
            return
        for start in pieces[::stride]:
            split = deinterleave(*(next(vectors) for _ in range(stride)))
            yield from (split[offset - start] for offset in offsets if 0 <= offset - start < stride)
