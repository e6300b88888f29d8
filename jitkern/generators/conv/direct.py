"""The direct kernel: register tiles over a staged block, with a table of where each product's input is.

Vectors lie either along the output channels, with packed weights, or along the pixels, with weights as they
are. A unit is the output channels of one tile. A work item is one block and one share: a few units.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from jitkern.generators.brgemm import Format, Output, Place, Tile
from jitkern.generators.brgemm.tile import vector_counts
from jitkern.generators.conv.blocks import ENTRY, Block, Drain, Grid, table_row
from jitkern.generators.conv.live_taps import LiveTaps
from jitkern.generators.conv.move import Strided
from jitkern.generators.conv.stage import InPlace, Stage
from jitkern.generators.kernel import Kernel, Part, Passed
from jitkern.runtime.sizes import round_up
from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Builder, Int, IntLike, select

SHARING_TAPS = 4  # of a lone filter, whose weights are in registers at once


class Share(NamedTuple):
    """A row of the table of shares."""

    first_input: Passed
    inputs: Passed  # the channels to stage
    follows: Passed  # 1 if the share before has the same inputs
    first_output: Passed
    outputs: Passed
    first_unit: Passed
    end_unit: Passed


class Unit(NamedTuple):
    """A row of the table of units."""

    input: Passed  # the first channel that it reads, from the share's first
    output: Passed  # likewise
    outputs: Passed  # the channels that are left in its group
    weights: Passed  # the offset of its own


class Site(NamedTuple):
    """One unit of one block."""

    block: Block
    inputs: Int
    weights: Int
    channels: Int
    sums: Strided  # in the scratch memory
    targets: list[Strided]  # the result and the epilogue's operands


@dataclass(frozen=True)
class Products(Part):
    """The sums of one unit over one block. Long sums are taken in passes, which meet in scratch memory."""

    format: Format
    rows: int
    columns: int
    many_passes: bool
    ragged: bool  # whether some unit has fewer channels than a tile
    output: Output | None  # None leaves the sums in scratch memory
    table: Passed  # the offset of each product's input
    depth: Passed
    pass_depth: Passed

    def run(self, b: Builder, site: Site) -> None:
        """Write the code."""
        if not self.many_passes:
            self._pass(b, site, b.int(0), self.depth)
            return
        with b.loop(0, self.depth, self.pass_depth) as start:
            self._pass(b, site, start, (start + self.pass_depth).min(self.depth))

    def _pass(self, b: Builder, site: Site, start: Int, end: Int) -> None:
        raise NotImplementedError

    @contextmanager
    def _offsets(self, b: Builder, start: Int, end: Int) -> Iterator[Int]:
        """Loop over the products from `start` to `end`, with the offset of each one's input."""
        with b.loop(self.table + start * ENTRY, self.table + end * ENTRY, ENTRY) as entry:
            yield b.load_int(entry)

    def _finish(
        self, tile: Tile, span: tuple[Int, Int], places: Sequence[Place], rows: Int, columns: Int | None
    ) -> None:
        """Store a tile, or keep it. `places` are in the sums and the targets, where so much is left."""
        b, (sums, *targets), kept = tile.b, places, Output(self.format.total)
        if self.many_passes:
            with b.if_(span[0] != 0):
                tile.add(sums)
        if self.output is None:
            tile.store(kept, [sums])
        elif self.many_passes:
            with b.if_(span[1] < self.depth):
                tile.store(kept, [sums])
            with b.else_():
                self._store(tile, self.output, targets, rows, columns)
        else:
            self._store(tile, self.output, targets, rows, columns)

    def _store(self, tile: Tile, output: Output, places: list[Place], rows: Int, columns: Int | None) -> None:
        """Store a whole tile from its registers, and any other through the stack."""
        b = tile.b
        if output.is_short:
            with b.if_((rows >= self.rows) & (columns is None or columns >= self.columns)):
                tile.store(output, places)
        with b.else_() if output.is_short else nullcontext():
            count = None if columns is None else columns.min(self.columns)
            counts = vector_counts(self.columns, tile.lanes, count)
            output.store_staged(b, tile.stage(), self.format.total, places, rows.min(self.rows), counts)


@dataclass(frozen=True)
class AlongChannels(Products):
    """A tile's rows are any pixels, and its columns are output channels."""

    in_place: bool  # then neither padding nor the inputs of pixels past a block's last may be read
    prefetch_step: Passed  # bytes of the next pass's weights to fetch with each product
    pixel_table: Passed  # the offset of each output's first input
    live_taps: LiveTaps | None  # None takes every tap

    def _pass(self, b: Builder, site: Site, start: Int, end: Int) -> None:
        row_bytes = round_up(self.columns, self.format.lanes(b.isa)) * self.format.column_bytes
        pixels, live = site.block.pixels, self.live_taps
        ahead = b.var(site.weights + end * row_bytes)  # the weights of the next pass
        with b.loop(0, pixels, self.rows) as pixel:
            tile = Tile(b, self.format, self.rows, self.columns)
            with self._spans(b, site, pixel, start, end) as (rows, first, stop):
                weights = b.var(site.weights + first * row_bytes)
                with self._offsets(b, first, stop) as offset:
                    tile.step([row + offset for row in rows], weights)
                    weights.set(weights + row_bytes)
                    b.prefetch(ahead, 2)
                    ahead.set(ahead + self.prefetch_step)
            if live:  # or the sign of a sum that underflows would depend on how pixels are cut into tiles
                for total in chain(*tile.totals):
                    total.set(total + 0.0)
            places = [Place(x.address + x.steps[-1] * pixel, x.steps[-1]) for x in (site.sums, *site.targets)]
            self._finish(tile, (start, end), places, pixels - pixel, site.channels if self.ragged else None)

    @contextmanager
    def _spans(
        self, b: Builder, site: Site, pixel: Int, start: Int, end: Int
    ) -> Iterator[tuple[list[Int], Int, Int]]:
        """Loop over the runs of products that a tile takes, with the first input of each of its rows."""
        live, last = self.live_taps, site.block.pixels - 1 - pixel
        numbers = [last.min(row) if self.in_place and row else row for row in range(self.rows)]
        entries = self.pixel_table + pixel * ENTRY
        rows = [site.inputs + b.load_int(entries + number * ENTRY) for number in numbers]
        if live is None:
            yield rows, start, end
            return
        place = live.place(site.block.origin, pixel)
        with live.spans(b, place, start, end) as (tap, first, stop):
            if self.in_place:
                zeros = live.zeros - table_row(b, self.table, tap * live.tap_depth, 1)[0]
                inside = (live.is_inside(b, place + number, tap) for number in numbers)
                rows = [select(is_inside, row, zeros) for is_inside, row in zip(inside, rows, strict=True)]
            yield rows, first, stop


@dataclass(frozen=True)
class AlongPixels(Products):
    """A tile's rows are output channels. Its columns run through the staged block, gaps and all."""

    row_step: Passed  # bytes from the weights of one output channel to the next
    filter_taps: int  # of a lone filter over adjacent pixels, if they share their loads; or else 0

    def _pass(self, b: Builder, site: Site, start: Int, end: Int) -> None:
        itemsize = ITEMSIZES[self.format.total]
        last = Strided(0, 0, site.sums.steps).at(0, [count - 1 for count in site.block.counts]).address
        length = last // itemsize + 1
        rows = [(site.channels - 1).min(row) if self.ragged else b.int(row) for row in range(self.rows)]
        weights = [site.weights + self.row_step * row for row in rows]
        with b.loop(0, length, self.columns) as column:
            tile = Tile(b, self.format, self.rows, self.columns)
            inputs, taken = site.inputs + column * itemsize, b.var(start * itemsize)
            if self.filter_taps:
                self._filter(tile, inputs, site.weights)
            else:
                with self._offsets(b, start, end) as offset:
                    tile.step([row + taken for row in weights], inputs + offset)
                    taken.set(taken + itemsize)
            sizes = [itemsize, *(self.output.column_bytes if self.output else ())]
            images = zip((site.sums, *site.targets), sizes, strict=False)
            places = [Place(x.address + column * size, x.channel) for x, size in images]
            self._finish(tile, (start, end), places, site.channels, length - column)

    def _filter(self, tile: Tile, inputs: Int, weights: Int) -> None:
        """Add taps that are whole vectors apart together. They share loads, which straddle cache lines."""
        b, format, size = tile.b, self.format, tile.b.isa.vector_bytes
        (totals,), itemsize = tile.totals, ITEMSIZES[format.total]

        def add(first: IntLike, end: IntLike, taps: int) -> None:
            with b.loop(first, end, itemsize) as at:
                factors = [format.load_a(weights + at + tap * size) for tap in range(taps)]
                for index in range(len(totals) + taps - 1):
                    vector = format.load_b(inputs + at + index * size, None)
                    for tap, factor in enumerate(factors):
                        if 0 <= index - tap < len(totals):
                            totals[index - tap].set(format.multiply_add(totals[index - tap], factor, vector))

        length = self.filter_taps * itemsize
        whole = length - length % (SHARING_TAPS * size)
        if whole:
            with b.loop(0, whole, SHARING_TAPS * size) as start:
                add(start, start + size, SHARING_TAPS)
        taps, longer = divmod(length - whole, size)  # the first of the rest have one tap more
        if longer:
            add(whole, whole + longer, taps + 1)
        if taps:
            add(whole + longer, whole + size, taps)


@dataclass(frozen=True)
class Direct(Kernel):
    """The whole kernel."""

    items: Grid  # of the result's pixels, and then of the shares
    stage: Stage | InPlace
    products: Products
    drain: Drain
    weights: Passed
    input_step: Passed  # bytes from one input channel to the next
    share_table: Passed
    unit_table: Passed

    def emit(self, b: Builder) -> None:
        zeros, inputs = b.var(-1), b.var(0)
        with self.items.blocks(b, b.begin, b.end) as ((*origin, number), (*counts, _)):
            block = Block(origin, counts)
            share = Share(*table_row(b, self.share_table, number, len(Share._fields)))
            with b.if_((share.follows == 0) | (inputs == 0)):
                inputs.set(self.stage.load(b, block.origin, share.first_input, share.inputs, zeros))
            self._units(b, block, share, inputs)
            if self.products.output is None:
                self.drain.run(b, block, share.first_output, share.outputs)

    def _units(self, b: Builder, block: Block, share: Share, inputs: Int) -> None:
        sums = self.drain.sums.within(b.scratch)
        with b.loop(share.first_unit, share.end_unit) as number:
            unit = Unit(*table_row(b, self.unit_table, number, len(Unit._fields)))
            site = Site(
                block,
                inputs + unit.input * self.input_step,
                self.weights + unit.weights,
                unit.outputs,
                sums if self.products.output else sums.at(unit.output),
                [image.at(share.first_output + unit.output, block.origin) for image in self.drain.targets],
            )
            self.products.run(b, site)
