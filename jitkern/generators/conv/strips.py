"""The walk over an image that the depthwise kernels share. They read it where it is.

A strip is a few rows of outputs, one vector wide: some columns of a channel, or some channels of a column.
Several may go abreast. A loop takes the window in slices, and loads each input once for all the taps of a
slice. A work item is a band of rows and columns, for some channels.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import NamedTuple

from jitkern.generators.conv.blocks import Block, Grid
from jitkern.generators.conv.move import Strided
from jitkern.generators.conv.problem import Axis
from jitkern.generators.kernel import Part
from jitkern.generators.walk import Run, walk
from jitkern.runtime.sizes import Dim, ceil_div, product
from jitkern.runtime.views import CACHE_LINE, ITEMSIZES
from jitkern.vector import Builder, Condition, Int, Mask, Vec, deinterleave, fma, permute2, select

CHANNELS, ROWS, COLUMNS = 2, 3, 4  # axes of the work items, after the images and the planes

Reads = dict[int, list[tuple[int, int]]]


class Extent(NamedTuple):
    """A strip and a slice, along one axis."""

    outputs: int
    taps: int
    apart: int  # from one of the outputs to the next

    @property
    def reach(self) -> int:
        """The outputs that a strip spans, with those that lie between its own."""
        return self.outputs * self.apart

    @property
    def advance(self) -> int:
        """The outputs to the next strip, which mostly lies between these if they are apart."""
        return 1 if self.apart > 1 else self.outputs

    @property
    def places(self) -> range:
        """Where its outputs are, from the first."""
        return range(0, self.reach, self.apart)

    def reads(self, axis: Axis) -> Reads:
        """Return the positions that are read, in order, each with the outputs and taps that read it."""
        return _reads(self, axis.stride, axis.dilation)


@lru_cache(maxsize=256)
def _reads(extent: Extent, stride: int, dilation: int) -> Reads:
    reads: Reads = {}
    for output, tap in itertools.product(range(extent.outputs), range(extent.taps)):
        reads.setdefault(output * extent.apart * stride + tap * dilation, []).append((output, tap))
    return dict(sorted(reads.items()))


class Strip(NamedTuple):
    """One strip of a band, with those abreast of it."""

    channel: Int
    corner: Sequence[Int]  # the plane, row and column of the first output's first tap
    source: Int  # the address of that
    targets: Sequence[Int]  # and those of the first output
    rows: Int  # of the result, from here on
    columns: Int | None  # likewise; or None if it needs no masks, being away from the edges
    lanes: Sequence[Int | None]  # that each of the strips has left

    def has_column(self, column: int) -> Condition | bool:
        """Tell whether the result has a column so far from the first."""
        return column == 0 or self.columns is None or self.columns > column


class Slice(NamedTuple):
    """Some rows and columns of the window, as a strip sees them."""

    tap: Int  # the number of the first, counted by plane, row and column
    top: Int  # the first row that they read
    source: Int  # and its address
    height: Int  # of the image, or 0 if they read only padding
    masks: dict[int, Mask]  # of the vectors to load in each row, by their first column


@dataclass(frozen=True)
class Strips(Part):
    """The image, and its division into bands."""

    storage: str
    dtype: str
    along_channels: bool
    rows: Extent
    columns: Extent
    top_padding: int
    streams: bool  # from memory, so that the next strip's inputs and outputs are prefetched
    deep: Axis
    down: Axis
    across: Axis
    x: Strided
    targets: tuple[Strided, ...]  # the outputs of the problem
    items: Grid
    skips: bool = True  # the padding, which only matters where it would make a sum NaN

    def one_by_one(self) -> Strips:
        """Return a slow walk that takes every product, those of the padding too, and no other."""
        return replace(self, rows=Extent(1, 1, 1), columns=Extent(1, 1, self.columns.apart), skips=False)

    @property
    def taps(self) -> int:
        """The number of taps."""
        return self.deep.size * self.down.size * self.across.size

    @property
    def is_one_slice(self) -> bool:
        """Whether a slice is the whole window."""
        return self.taps == self.rows.taps * self.columns.taps

    @property
    def cost(self) -> Dim:
        """Roughly, the nanoseconds of the walk."""
        work = self.taps + 4 * self.down.stride * self.across.stride
        return product(self.items.lengths) * ITEMSIZES[self.dtype] * work // 400

    def for_strips(self, b: Builder, band: Block, body: Callable[[Strip], None]) -> None:
        """Loop over a band's strips. The body is written once for those at an edge, and once for the rest."""
        across, lanes, sides = self.across, b.lanes(self.dtype), self.columns.outputs
        with self._positions(b, band) as ((_, plane, channel, row, column), (source, *targets)):
            corner, left = self._corner(plane, row, column), across.outputs - column
            counts = [left - side * lanes for side in range(sides)]
            if self.along_channels:
                counts = [self.items.lengths[CHANNELS] - channel] * sides
            strip = Strip(channel, corner, source, targets, self.down.outputs - row, left, counts)
            if not self.skips or b.avx512:  # whose masks cost next to nothing
                body(strip)
                return
            last = max(self._pieces(b)) + (across.size - self.columns.taps) * across.dilation
            fits = (corner[2] >= 0) & (corner[2] + last + self.columns.apart <= across.length)
            with b.if_((self._skips_columns or fits) & (counts[-1] >= lanes) & (left >= sides)):
                body(strip._replace(columns=None, lanes=[None] * sides))
            with b.else_():
                body(strip)

    def _corner(self, *position: Int) -> list[Int]:
        """Return the plane, row and column that an output reads first."""
        axes = zip(position, (self.deep, self.down, self.across), strict=True)
        return [at * axis.stride - axis.before for at, axis in axes]

    @contextmanager
    def _positions(self, b: Builder, band: Block) -> Iterator[tuple[list[Int], list[Int]]]:
        """Loop over a band in the order of memory, with the addresses in the image and in each target."""
        at, ends = list(band.origin), [first + count for first, count in zip(*band, strict=True)]
        (image, plane, channel, row, column), images = at, (self.x, *self.targets)
        corners = self._corner(plane, row, column), *[(plane, row, column)] * len(self.targets)
        pointers = [
            y.at(channel, [image, *corner]).address for y, corner in zip(images, corners, strict=True)
        ]
        # Where the rows of a strip are apart, a second loop takes the strips that lie between them.
        loops = [(ROWS, self.rows.reach), *[(ROWS, 1)] * (self.rows.apart > 1), (COLUMNS, self.columns.reach)]
        loops = [*loops, (CHANNELS, b.lanes(self.dtype))] if self.along_channels else [(CHANNELS, 1), *loops]
        moves = [self._moves(axis, step) for axis, step in loops]
        with ExitStack() as nest:
            for (axis, step), each in zip(loops, moves, strict=True):
                at[axis], pointers = nest.enter_context(_follow(at[axis], ends[axis], step, pointers, each))
                ends[axis] = (at[axis] + self.rows.apart).min(ends[axis])
            yield at, pointers

    def _moves(self, axis: int, count: int) -> list[Int]:
        """Return the bytes that so many outputs along an axis take, in the image and in each target."""
        steps = [y.channel if axis == CHANNELS else y.steps[axis - 1] for y in (self.x, *self.targets)]
        stride = {ROWS: self.down.stride, COLUMNS: self.across.stride}.get(axis, 1)
        return [steps[0] * (count * stride), *(step * count for step in steps[1:])]

    @property
    def _skips_columns(self) -> bool:
        """Whether a slice reads a single column, which is either inside the image or not."""
        return self.along_channels and self.columns.outputs == self.columns.taps == 1

    @contextmanager
    def slices(self, b: Builder, strip: Strip) -> Iterator[Slice]:
        """Loop over the slices of the window."""
        (front, top, left), (_, plane_bytes, row_bytes, column_bytes) = strip.corner, self.x.steps
        planes = _slicing(self.deep, 1, plane_bytes, self.down.size * self.across.size)
        columns = _slicing(self.across, self.columns.taps, column_bytes, 1)
        rows = _slicing(self.down, self.rows.taps, row_bytes, self.across.size)
        with (
            walk(b, planes, [front, strip.source, b.int(0)]) as (plane, *rest),
            walk(b, columns, [left, *rest]) as (column, *rest),
            walk(b, rows, [top, *rest]) as (row, source, tap),
        ):
            is_inside, count = plane.below(self.deep.length), strip.lanes[0]
            if self._skips_columns:
                is_inside &= column.below(self.across.length)
            if count is not None and not self.skips:
                count = select(is_inside & row.below(self.down.length), count, 0)
            height = select(is_inside, self.down.length, 0) if self.is_one_slice else self.down.length
            with b.if_(is_inside) if self.skips and not self.is_one_slice else nullcontext():
                yield Slice(tap, row, source, height, {} if count is None else self._masks(b, column, count))

    def _pieces(self, b: Builder) -> list[int]:
        """Return the columns, from a slice's first, at which vectors of a row are loaded."""
        places, stride = self.columns.reads(self.across), 1 if self.along_channels else self.across.stride
        return sorted(
            {at - at % stride + piece * b.lanes(self.dtype) for at in places for piece in range(stride)}
        )

    def _masks(self, b: Builder, left: Int, count: Int) -> dict[int, Mask]:
        """Return the lanes of each piece that lie in the image, for `count` lanes of outputs."""
        pieces, width, lanes = self._pieces(b), self.across.length, b.lanes(self.dtype)
        if self.along_channels:
            inside = {at: self._skips_columns or (left + at).below(width) for at in pieces}
            return {at: b.first(select(inside[at], count, 0), self.dtype) for at in pieces}
        integer = "int64" if self.dtype == "float64" else "int32"
        reach = width - left if self.skips else (width - left).min(count * self.across.stride)
        start, end = b.full(-1 - left, integer), b.full(reach, integer)
        numbers = {at: b.vector(list(range(at, at + lanes)), integer) for at in pieces}
        return {at: (each > start) & (end > each) for at, each in numbers.items()}

    def multiply(
        self, b: Builder, part: Slice, factors: Callable[[int, int, int], tuple[Vec, Vec]]
    ) -> Iterator[int]:
        """Add the products of a slice, one input row at a time. Yield each output row after its last.

        Given an output's row and side and a tap, each from the first, `factors` returns the variable that
        takes the product, and what multiplies the input.
        """
        down, columns, step = self.down, self.columns.reads(self.across), cache(self.x.steps[2].__mul__)
        address, last, room = part.source, 0, part.height - part.top
        reads, advance = self.rows.reads(down), self.rows.advance * down.stride
        # A strip of columns passes too many rows for the processor to foresee, even in a cache.
        ahead, prefetches = step(advance), self.streams or (self.rows.outputs > 1 and not self.along_channels)
        for at, rows in reads.items():
            address, last = address + step(at - last), at
            terms = [
                [
                    factors(row, side, top * self.across.size + left)
                    for row, top in rows
                    for side, left in sides
                ]
                for sides in columns.values()
            ]
            with b.if_(not self.skips or (room > at) & (at >= self.top_padding or part.top >= -at)):
                if prefetches and at + advance not in reads:
                    self._prefetch(b, address + ahead)
                for x, pairs in zip(self._read(b, part, address), terms, strict=True):
                    for total, factor in pairs:
                        total.set(fma(x, factor, total))
            yield from (row for row, top in rows if top == self.rows.taps - 1)

    def _prefetch(self, b: Builder, address: Int) -> None:
        count, apart = self.across.stride * self.columns.outputs, self.x.steps[3]
        if not self.along_channels:
            count, apart = ceil_div(count * b.isa.vector_bytes, CACHE_LINE), CACHE_LINE
        for index in range(count):
            b.prefetch(address + apart * index)

    def lane_order(self, b: Builder) -> list[int]:
        """Return the output that each lane sums. A stride of 2 is cheaper to take within runs of 16 bytes."""
        lanes, run = b.lanes(self.dtype), 8 // ITEMSIZES[self.dtype]
        if self.along_channels or self.across.stride != 2:
            return list(range(lanes))
        return sorted(range(lanes), key=lambda lane: lane % (lanes // 2) // run)

    def _read(self, b: Builder, part: Slice, address: Int) -> Iterator[Vec]:
        """Yield what a slice reads in one row, by column."""
        step, order = self.x.steps[3] if self.along_channels else ITEMSIZES[self.storage], self.lane_order(b)
        stride, lanes = 1 if self.along_channels else self.across.stride, b.lanes(self.dtype)

        @cache
        def split(start: int) -> list[Vec]:
            pieces = [
                b.load(address + step * at, self.storage, self.dtype, mask=part.masks.get(at))
                for at in range(start, start + stride * lanes, lanes)
            ]
            if stride != 2:
                return deinterleave(*pieces)
            return [permute2(pieces[0], pieces[1], [2 * at + odd for at in order]) for odd in (0, 1)]

        return (split(at - at % stride)[at % stride] for at in self.columns.reads(self.across))


def _slicing(axis: Axis, taps: int, step: Int, numbers: int) -> list[Run]:
    """Return the loop over slices of so many taps, if it takes one: of a position, an address and a tap."""
    apart = axis.dilation * taps
    return [Run(axis.size // taps, [apart, step * apart, numbers * taps])] if axis.size > taps else []


@contextmanager
def _follow(
    first: Int, end: Int, step: int, starts: Sequence[Int], moves: Sequence[Int]
) -> Iterator[tuple[Int, list[Int]]]:
    """Loop over a range, with pointers that follow."""
    pointers = [first.b.var(start) for start in starts]
    with first.b.loop(first, end, step) as index:
        yield index, pointers
        for pointer, move in zip(pointers, moves, strict=True):
            pointer.set(pointer + move)
