"""The walk over an image that the depthwise kernels share. They read it where it is.

A strip is one vector wide: some channels of one column, or some columns of one channel. Strips of channels
may go several abreast, to share their loads. A work item is a band of rows and columns, for some channels.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from jitkern.generators.conv.blocks import Grid
from jitkern.generators.conv.move import Strided
from jitkern.generators.conv.problem import Axis, Problem, has_adjacent_channels, rounded, typical
from jitkern.generators.kernel import Part, Passed
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import Dim, ceil_div, product, round_up
from jitkern.runtime.views import CACHE_LINE, FLOATS, ITEMSIZES
from jitkern.vector import Builder, Int, Mask, Vec, deinterleave, select

MOST_TAPS = 121
MOST_SPAN = 13  # rows; each needs a register for its sum
MOST_STRIDE = 4
BAND_ROWS = 16  # each is a stream of reads and one of writes
BAND_COLUMNS = 16  # where vectors lie along the channels
ITEM_VECTORS = 512  # where they do not
MOST_ABREAST = 4
WEIGHT_REGISTERS = 16  # which the sums of strips abreast may not take
STEP_PRODUCTS = 54  # strips go abreast until they have about so many between them
AHEAD = 3  # columns by which to prefetch, where vectors lie along the channels
BAND_AXES = (0, 1, 3, 4)  # of the work items: all but that of the channels

T = TypeVar("T")


class Band(NamedTuple):
    """The rows and columns that a work item has of one vector of channels, or of one channel."""

    origin: Sequence[Int]  # of the work item
    channel: Int
    lanes: Int | None  # in use, where they are channels
    rows: Int
    columns: tuple[Int, Int]
    top: Int  # the first row that the window covers
    source: Int  # the address of that row
    heights: Sequence[Int]  # of each plane that the window covers, which is 0 in the padding
    targets: Sequence[Strided]  # from the band's first row


class Strip(NamedTuple):
    """One strip of a band. Away from the edges it has no count of `lanes` in use, and no masks."""

    band: Band
    column: Int
    source: Int  # the address of the window's first tap
    targets: Sequence[Int]  # and those of its first output
    lanes: Int | None
    masks: Sequence[Mask | None]


def reason_to_decline(problem: Problem) -> str | None:
    """Return why strips do not suit a problem whose axes have not been merged, if there is a reason."""
    x, y = problem.x, problem.outputs[0]
    if not problem.groups == x.shape[0] == y.shape[0]:
        return "it needs one input and one output channel in each group"
    if problem.stores_channels:
        suits = has_adjacent_channels(x) and x.strides[-1] > 0
    else:
        suits = x.strides[-1] == y.strides[-1] == 1 and x.shape[-1] < 2**30
    if not suits or x.dtype not in FLOATS:
        return "the memory order does not suit it"
    return None if takes_window(problem) else "the window or its stride is too large"


def takes_window(problem: Problem) -> bool:
    """Tell whether the registers hold what the window needs."""
    _, _, down, across = _four_axes(problem)
    small = down.span <= MOST_SPAN and problem.taps <= MOST_TAPS and across.span <= MOST_TAPS
    return small and max(down.stride, across.stride) <= MOST_STRIDE


def _as_volume(problem: Problem, values: Sequence[T], missing: T) -> tuple[T, ...]:
    """Return one value each for the batch, the planes, the rows and the columns."""
    if len(values) == 2 and problem.stores_channels:  # strips of channels run down a sequence
        return values[0], missing, values[1], missing
    return (values[0], *[missing] * (4 - len(values)), *values[1:])


def _four_axes(problem: Problem) -> tuple[Axis, ...]:
    return _as_volume(problem, problem.axes, Axis(1, 1))


def work_items(problem: Problem, lanes: int) -> Grid:
    """Cut the result along its images, planes, channels, rows and columns."""
    batch, deep, down, across = _four_axes(problem)
    height = rounded(down.outputs) if len(problem.axes) == 2 else down.outputs
    width, channels = typical(across.outputs), problem.groups
    _, _, row_bytes, _ = _as_volume(problem, problem.x.byte_strides[1:], 0)
    crowded = row_bytes % 2048 == 0  # then all rows share a few sets of the cache
    tallest = max(BAND_ROWS, 8 * (down.span - 1) // down.stride)  # a band's last rows start sums in vain
    rows = ceil_div(height, ceil_div(height, tallest // 2 if crowded else tallest))
    if problem.stores_channels:
        most = BAND_COLUMNS if channels > 2 * lanes else BAND_COLUMNS // 4
        block = channels, rows, round_up(ceil_div(width, ceil_div(width, most)), MOST_ABREAST)
    else:
        several = 1 if rows < height else ceil_div(ITEM_VECTORS, rows * ceil_div(width, lanes))
        block = several, rows, ITEM_VECTORS * lanes
    return Grid.of((batch.outputs, deep.outputs, channels, down.outputs, across.outputs), (1, 1, *block))


def _abreast(problem: Problem, registers: int) -> int:
    """Return how many strips of channels go together. Most should be away from the edges."""
    _, _, down, across = _four_axes(problem)
    sums = ceil_div(down.span, down.stride)
    most = min((registers - WEIGHT_REGISTERS) // sums, STEP_PRODUCTS // problem.taps, across.outputs // 6 + 1)
    return MOST_ABREAST if most >= MOST_ABREAST else 2 if most >= 2 else 1


@dataclass(frozen=True)
class Strips(Part):
    """The image, and its division into bands."""

    storage: str
    dtype: str
    along_channels: bool
    abreast: int
    deep: Axis
    down: Axis
    across: Axis
    x: Strided
    targets: tuple[Strided, ...]  # the outputs of the problem
    items: Grid
    zeros: Passed  # stands for a row of padding
    ahead: Passed  # bytes by which to prefetch

    @classmethod
    def of(cls, plan: Plan, problem: Problem, dtype: str, share: bool = False) -> Strips:
        """Plan the walk. Strips only go abreast if they may `share`."""
        _, deep, down, across = _four_axes(problem)
        views, along_channels = (problem.x, *problem.outputs), problem.stores_channels
        x, *targets = (
            Strided(y, y.byte_strides[0], _as_volume(problem, y.byte_strides[1:], 0)) for y in views
        )
        items = work_items(problem, plan.isa.vector_bytes // ITEMSIZES[dtype])
        abreast = _abreast(problem, plan.isa.registers) if share and along_channels else 1
        span = across.span + (abreast - 1) * across.stride
        zeros = plan.table(np.zeros(span * int(x.steps[3]) + (MOST_STRIDE + 1) * CACHE_LINE, np.uint8))
        columns = AHEAD * across.stride + across.span - 1
        ahead = x.steps[3] * columns if along_channels else x.steps[2] * items.block[3] * down.stride
        shape = problem.x.dtype, dtype, along_channels, abreast, deep, down, across
        return cls(*shape, x, tuple(targets), items, zeros, ahead)

    @property
    def taps(self) -> int:
        """The number of taps."""
        return self.deep.size * self.down.size * self.across.size

    @property
    def channels(self) -> Passed:
        """The number of channels."""
        return self.items.lengths[2]

    @property
    def cost(self) -> Dim:
        """Roughly, the nanoseconds of the walk."""
        return product(self.items.lengths) * ITEMSIZES[self.dtype] * (self.taps + 4) // 400

    @contextmanager
    def bands(self, b: Builder) -> Iterator[Band]:
        """Loop over the kernel's work items, and over the channels of each."""
        lanes, items, deep, down = b.lanes(self.dtype), self.items, self.deep, self.down
        with items.blocks(b, b.begin, b.end) as (origin, (_, _, channels, rows, width)):
            image, plane, first, row, left = origin
            front, top = plane * deep.stride - deep.before, row * down.stride - down.before
            heights = [select((front + at).below(deep.length), down.length, 0) for at in deep.taps]
            x = self.x.at(0, [image, front, top])
            targets = [y.at(0, [image, plane, row]) for y in self.targets]
            with b.loop(first, first + channels, lanes if self.along_channels else 1) as channel:
                used = (self.channels - channel).min(lanes) if self.along_channels else None
                source, own = x.at(channel).address, [y.at(channel) for y in targets]
                yield Band(origin, channel, used, rows, (left, left + width), top, source, heights, own)

    def for_strips(self, b: Builder, band: Band, body: Callable[[Strip], None]) -> None:
        """Loop over a band's strips. The body is written once for those at an edge, and once for the rest."""
        lanes, pieces = b.lanes(self.dtype), self._pieces(b)
        with b.loop(*band.columns, self.abreast if self.along_channels else lanes) as column:
            left = column * self.across.stride - self.across.before
            targets = [y.address + column * y.steps[3] for y in band.targets]
            place = band, column, band.source + left * self.x.steps[3], targets
            count = (self.across.outputs - column).min(lanes) if band.lanes is None else band.lanes
            reach = max(pieces) + (1 if self.along_channels else lanes)
            whole = (count == lanes) & (self.abreast == 1 or column + self.abreast <= band.columns[1])
            with b.if_((left >= 0) & (left + reach <= self.across.length) & whole):
                body(Strip(*place, None, [None] * len(pieces)))
            with b.else_():
                body(Strip(*place, count, self._masks(b, left, count)))

    def _pieces(self, b: Builder) -> list[int]:
        """Return the columns, from the window's first, at which vectors of a row are loaded."""
        taps, stride = self.across.taps, self.across.stride
        if self.along_channels:
            return sorted({tap + side * stride for tap in taps for side in range(self.abreast)})
        starts = sorted({tap // stride * stride for tap in taps})
        return [start + piece * b.lanes(self.dtype) for start in starts for piece in range(stride)]

    def _masks(self, b: Builder, left: Int, count: Int) -> list[Mask]:
        """Return the lanes of each piece that lie in the image."""
        width = self.across.length
        if self.along_channels:
            return [b.first(select((left + at).below(width), count, 0), self.dtype) for at in self._pieces(b)]
        integer = "int64" if self.dtype == "float64" else "int32"
        columns, end = b.full(left, integer) + b.iota(integer), b.full(width, integer)
        return [(places > -1) & (end > places) for places in (columns + at for at in self._pieces(b))]

    def read(self, b: Builder, strip: Strip, plane: int, row: Int, source: Int) -> Iterator[tuple[int, Vec]]:
        """Yield what the taps read in the row at `source`, in one of the window's planes, by column."""
        taps, stride, pieces = self.across.taps, self.across.stride, self._pieces(b)
        source = source + self.x.steps[1] * self.deep.taps[plane]
        for side in range(self.abreast):
            b.prefetch(source + self.ahead + self.x.steps[3] * (side * stride))
        address = select(row.below(strip.band.heights[plane]), source, self.zeros)
        step = self.x.steps[3] if self.along_channels else ITEMSIZES[self.storage]
        places = zip(pieces, strip.masks, strict=True)
        vectors = (b.load(address + step * at, self.storage, self.dtype, mask=mask) for at, mask in places)
        if self.along_channels:
            yield from zip(pieces, vectors, strict=True)
            return
        for start in pieces[::stride]:
            split = deinterleave(*(next(vectors) for _ in range(stride)))
            yield from ((at, split[at - start]) for at in taps if 0 <= at - start < stride)
