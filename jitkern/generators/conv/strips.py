"""The walk over an image that the depthwise kernels share. They read it where it is.

A strip is one vector wide: some channels of one column, or some columns of one channel. Strips of channels
may go several abreast, to share their loads. A work item is a band of rows in one plane of the result, and a
chunk of the columns if vectors lie along the channels, or else of the channels.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from jitkern.generators.conv.parts import Strided
from jitkern.generators.conv.problem import Axis, Problem, has_adjacent_channels, typical
from jitkern.generators.kernel import Part, Passed
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import Dim, ceil_div, now, product, round_up
from jitkern.runtime.views import ALIGNMENT, FLOATS, ITEMSIZES, View
from jitkern.vector import Builder, Int, Mask, Vec, deinterleave, select

MOST_TAPS = 121
MOST_SPAN = 13  # rows; each needs a register for its sum
MOST_STRIDE = 4
FEWEST_VOLUME_COLUMNS = 12  # with fewer, the direct kernel fills its vectors better
BAND_ROWS = 16  # each is a stream of reads and one of writes
ITEM_COLUMNS = 16
MOST_ABREAST = 4
WEIGHT_REGISTERS = 16  # which the sums of strips abreast may not take
STEP_PRODUCTS = 54  # strips go abreast until they have about so many between them
AHEAD = 3  # columns by which to prefetch, where vectors lie along the channels
ITEM_VECTORS = 512

T = TypeVar("T")


class Taps(NamedTuple):
    """The window along one axis."""

    offsets: tuple[int, ...]
    stride: int


class Band(NamedTuple):
    """The rows and columns that a work item has of one vector of channels, or of one channel."""

    run: Int  # numbers the bands that have these channels
    image: Int
    plane: Int
    channel: Int
    lanes: Int | None  # in use, where they are channels
    top: Int
    rows: Int
    columns: tuple[Int, Int]

    def corner(self, strip: Strip) -> list[Int]:
        """Return the position of a strip's first output."""
        return [self.image, self.plane, self.top, strip.column]


class Strip(NamedTuple):
    """One strip of a band. Away from the edges it has no count of `lanes` in use, and no masks."""

    column: Int
    left: Int  # the first column that the window covers
    heights: Sequence[Int]  # of each plane that the window covers, which is 0 in the padding
    lanes: Int | None
    masks: Sequence[Mask | None]


def reason_to_decline(problem: Problem) -> str | None:
    """Return why strips do not suit a problem whose axes have not been merged, if there is a reason."""
    x, y = problem.x, problem.outputs[0]
    if not problem.groups == x.shape[0] == y.shape[0]:
        return "it needs one input and one output channel in each group"
    if problem.lane_axis == 0:
        suits = has_adjacent_channels(x) and x.shape[0] > 4 and x.strides[-1] > 0
    else:
        suits = x.strides[-1] == y.strides[-1] == 1 and len(problem.axes) >= 3 and x.shape[-1] < 2**30
        suits = suits and (len(problem.axes) == 3 or x.shape[-1] >= FEWEST_VOLUME_COLUMNS)
    if not suits or x.dtype not in FLOATS:
        return "the memory order or the number of axes does not suit it"
    _, _, down, across = _four_axes(problem)
    small = down.span <= MOST_SPAN and problem.taps <= MOST_TAPS and across.span <= MOST_TAPS
    if not small or max(down.stride, across.stride) > MOST_STRIDE or min(down.dilation, down.stride) > 1:
        return "the window or its stride is too large"
    return None


def _as_volume(values: Sequence[T], missing: T) -> tuple[T, ...]:
    """Return one value each for the batch, the planes, the rows and the columns. A sequence is one column."""
    return tuple(values) if len(values) == 4 else (values[0], missing, *values[1:], missing)[:4]


def _four_axes(problem: Problem) -> tuple[Axis, ...]:
    return _as_volume(problem.axes, Axis(1, 1))


def four_steps(view: View) -> Strided:
    """Describe an image along those four axes."""
    return Strided(view, view.byte_strides[0], _as_volume(view.byte_strides[1:], 0))


def cut(problem: Problem, lanes: int) -> tuple[tuple[int, int], tuple[Dim, Dim, Dim]]:
    """Return the rows of a band and the size of a chunk; and the numbers of planes, bands and chunks."""
    batch, deep, down, across = _four_axes(problem)
    height, width = typical(down.outputs), int(across.outputs)
    crowded = now(four_steps(problem.x).steps[2]) % 2048 == 0  # then all rows share a few sets of the cache
    tallest = max(BAND_ROWS, 8 * (down.span - 1) // down.stride)  # a band's last rows start sums in vain
    rows = ceil_div(height, ceil_div(height, tallest // 2 if crowded else tallest))
    if problem.lane_axis == 0:
        most = ITEM_COLUMNS if problem.groups > 2 * lanes else ITEM_COLUMNS // 4
        lines, chunk = width, round_up(ceil_div(width, ceil_div(width, most)), MOST_ABREAST)
    else:
        lines = problem.groups
        chunk = 1 if rows < height else ceil_div(ITEM_VECTORS, rows * ceil_div(width, lanes))
    counts = batch.outputs * deep.outputs, ceil_div(down.outputs, rows), ceil_div(lines, chunk)
    return (int(rows), int(chunk)), counts


def _abreast(problem: Problem, registers: int) -> int:
    """Return how many strips of channels go together. Most should be away from the edges."""
    _, _, down, across = _four_axes(problem)
    sums = ceil_div(down.span, down.stride)
    by_width = int(across.outputs) // 6 + 1
    most = min((registers - WEIGHT_REGISTERS) // sums, STEP_PRODUCTS // problem.taps, by_width)
    return MOST_ABREAST if most >= MOST_ABREAST else 2 if most >= 2 else 1


@dataclass(frozen=True)
class Strips(Part):
    """The image, and its division into bands."""

    storage: str
    dtype: str
    along_channels: bool
    abreast: int
    is_volume: bool  # if not, the code spends nothing on planes
    deep: Taps
    down: Taps
    across: Taps
    x: Strided
    channels: Passed
    lengths: Passed  # of the image: planes, rows and columns
    outputs: Passed
    before: Passed
    sizes: Passed  # as `cut` returns them
    counts: Passed
    zeros: Passed  # stands for a row of padding
    ahead: Passed  # bytes by which to prefetch

    @classmethod
    def of(cls, plan: Plan, problem: Problem, dtype: str, share: bool = False) -> Strips:
        """Plan the walk. Strips only go abreast if they may `share`."""
        deep, down, across = axes = _four_axes(problem)[1:]
        x, along_channels = four_steps(problem.x), problem.lane_axis == 0
        sizes, counts = cut(problem, plan.isa.vector_bytes // ITEMSIZES[dtype])
        abreast = _abreast(problem, plan.isa.registers) if share and along_channels else 1
        span = across.span + (abreast - 1) * across.stride
        zeros = np.zeros(span * int(x.steps[3]) + (MOST_STRIDE + 1) * ALIGNMENT, np.uint8)
        columns = AHEAD * across.stride + across.span - 1
        return cls(
            problem.x.dtype,
            dtype,
            along_channels,
            abreast,
            len(problem.axes) == 4,
            Taps(tuple(range(0, deep.span, deep.dilation)), deep.stride),
            Taps(tuple(range(0, down.span, down.dilation)), down.stride),
            Taps(tuple(range(0, across.span, across.dilation)), across.stride),
            x,
            problem.groups,
            lengths=tuple(axis.length for axis in axes),
            outputs=tuple(axis.outputs for axis in axes),
            before=tuple(axis.before for axis in axes),
            sizes=sizes,
            counts=counts,
            zeros=plan.table(zeros),
            ahead=x.steps[3] * columns if along_channels else x.steps[2] * sizes[0] * down.stride,
        )

    @property
    def taps(self) -> int:
        """The number of taps."""
        return len(self.deep.offsets) * len(self.down.offsets) * len(self.across.offsets)

    @property
    def work(self) -> Dim:
        """The number of work items."""
        return product(self.counts)

    @property
    def cost(self) -> Dim:
        """Roughly, the nanoseconds that they take."""
        outputs = self.counts[0] * self.outputs[1] * self.outputs[2] * self.channels
        cost: Dim = outputs * ITEMSIZES[self.dtype] * (self.taps + 4) // 400
        return cost

    @contextmanager
    def bands(self, b: Builder) -> Iterator[Band]:
        """Loop over the kernel's work items, and over the channels of each."""
        (band_rows, chunk_size), (_, bands, chunks), lanes = self.sizes, self.counts, b.lanes(self.dtype)
        with b.loop(b.begin, b.end) as item:
            rest, fast = item.divmod(chunks if self.along_channels else bands)
            sheet, slow = rest.divmod(bands if self.along_channels else chunks)
            image, plane = sheet.divmod(self.outputs[0]) if self.is_volume else (sheet, b.int(0))
            band, chunk = (slow, fast) if self.along_channels else (fast, slow)
            top, first = band * band_rows, chunk * chunk_size
            rows = (self.outputs[1] - top).min(band_rows)
            if self.along_channels:
                columns = first, (first + chunk_size).min(self.outputs[2])
                with b.loop(0, self.channels, lanes) as channel:
                    used = (self.channels - channel).min(lanes)
                    yield Band(item, image, plane, channel, used, top, rows, columns)
            else:
                columns = b.int(0), self.outputs[2]
                with b.loop(first, (first + chunk_size).min(self.channels)) as channel:
                    yield Band(sheet * bands + band, image, plane, channel, None, top, rows, columns)

    def for_strips(self, b: Builder, band: Band, body: Callable[[Strip], None]) -> None:
        """Loop over a band's strips. The body is written once for those at an edge, and once for the rest."""
        lanes, pieces = b.lanes(self.dtype), self._pieces(b)
        heights = [self.lengths[1]]
        if self.is_volume:
            planes = (self._front(band) + at for at in self.deep.offsets)
            heights = [select(plane.below(self.lengths[0]), self.lengths[1], 0) for plane in planes]
        with b.loop(*band.columns, self.abreast if self.along_channels else lanes) as column:
            left = column * self.across.stride - self.before[2]
            count = (self.outputs[2] - column).min(lanes) if band.lanes is None else band.lanes
            reach = max(pieces) + (1 if self.along_channels else lanes)
            whole = (count == lanes) & (self.abreast == 1 or column + self.abreast <= band.columns[1])
            with b.if_((left >= 0) & (left + reach <= self.lengths[2]) & whole):
                body(Strip(column, left, heights, None, [None] * len(pieces)))
            with b.else_():
                body(Strip(column, left, heights, count, self._masks(b, left, count)))

    def _front(self, band: Band) -> Int:
        """Return the first plane that the window covers."""
        front: Int = band.plane * self.deep.stride - self.before[0] if self.is_volume else band.plane
        return front

    def source(self, band: Band, strip: Strip, row: Int) -> Int:
        """Return where a strip's window starts in a row."""
        address: Int = self.x.at(band.channel, [band.image, self._front(band), row, strip.left]).address
        return address

    def _pieces(self, b: Builder) -> list[int]:
        """Return the columns, from the window's first, at which vectors of a row are loaded."""
        offsets, stride = self.across
        if self.along_channels:
            return sorted({offset + side * stride for offset in offsets for side in range(self.abreast)})
        starts = sorted({offset // stride * stride for offset in offsets})
        return [start + piece * b.lanes(self.dtype) for start in starts for piece in range(stride)]

    def _masks(self, b: Builder, left: Int, count: Int) -> list[Mask]:
        """Return the lanes of each piece that lie in the image."""
        width = self.lengths[2]
        if self.along_channels:
            return [b.first(select((left + at).below(width), count, 0), self.dtype) for at in self._pieces(b)]
        integer = "int64" if self.dtype == "float64" else "int32"
        columns, end = b.full(left, integer) + b.iota(integer), b.full(width, integer)
        return [(places > -1) & (end > places) for places in (columns + at for at in self._pieces(b))]

    def readers(self, at: int) -> list[tuple[int, int]]:
        """Return the strips abreast that read a column, each with the number of its tap across the window."""
        offsets, stride = self.across
        own = [at - side * stride for side in range(self.abreast)]
        return [(side, offsets.index(offset)) for side, offset in enumerate(own) if offset in offsets]

    def read(self, b: Builder, strip: Strip, plane: int, row: Int, source: Int) -> Iterator[tuple[int, Vec]]:
        """Yield what the taps read in the row at `source`, in one of the window's planes, by column."""
        (offsets, stride), pieces = self.across, self._pieces(b)
        source = source + self.x.steps[1] * self.deep.offsets[plane]
        for side in range(self.abreast):
            b.prefetch(source + self.ahead + self.x.steps[3] * (side * stride))
        address = select(row.below(strip.heights[plane]), source, self.zeros)
        step = self.x.steps[3] if self.along_channels else ITEMSIZES[self.storage]
        places = zip(pieces, strip.masks, strict=True)
        vectors = (b.load(address + step * at, self.storage, self.dtype, mask=mask) for at, mask in places)
        if self.along_channels:
            yield from zip(pieces, vectors, strict=True)
            return
        for start in pieces[::stride]:
            split = deinterleave(*(next(vectors) for _ in range(stride)))
            yield from ((at, split[at - start]) for at in offsets if 0 <= at - start < stride)
