"""The direct kernel: register tiles over a staged block, with a table of where each product's input is.

Vectors lie either along the output channels, with packed weights, or along the pixels, with weights as they
are. A unit is the output channels of one tile. A work item is a few units of one block.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jitkern.generators.brgemm import Format, Output, Place, Tile
from jitkern.generators.brgemm.tile import vector_counts
from jitkern.generators.conv.blocks import Block, Drain, Grid
from jitkern.generators.conv.stage import Stage
from jitkern.generators.kernel import Kernel, Part, Passed
from jitkern.runtime.sizes import round_up
from jitkern.runtime.views import ALIGNMENT, ITEMSIZES
from jitkern.vector import Builder, Int, IntLike, fma

ENTRY = 8  # bytes in an entry of a table of offsets


@dataclass(frozen=True)
class Products(Part):
    """The sums of one unit over one block. Long sums are taken in passes, which meet in scratch memory."""

    format: Format
    rows: int
    columns: int
    unroll: int
    many_passes: bool
    ragged: bool  # whether some unit has fewer channels than a tile
    output: Output | None  # None leaves the sums in scratch memory
    table: Passed  # the offset of each product's input
    depth: Passed
    pass_depth: Passed

    def run(self, b: Builder, unit: Unit, block: Block, steps: Sequence[Int]) -> None:
        """Write the code. `steps` are the bytes between the inputs of neighbouring outputs."""
        if not self.many_passes:
            self._pass(b, unit, block, steps, b.int(0), self.depth)
            return
        with b.loop(0, self.depth, self.pass_depth) as start:
            self._pass(b, unit, block, steps, start, (start + self.pass_depth).min(self.depth))

    def _pass(self, b: Builder, unit: Unit, block: Block, steps: Sequence[Int], start: Int, end: Int) -> None:
        raise NotImplementedError

    def _accumulate(self, b: Builder, start: Int, end: Int, step: Callable[[Int, int], None]) -> None:
        """Call `step(input offset, place in the unrolled loop)` for the products from `start` to `end`."""
        with b.loop(self.table + start * ENTRY, self.table + end * ENTRY, self.unroll * ENTRY) as entry:
            for place in range(self.unroll):
                step(b.load_int(entry + place * ENTRY), place)

    def _finish(
        self,
        tile: Tile,
        span: tuple[Int, Int],
        sums: Place,
        targets: Callable[[], tuple[list[Place], Int, Int | None]],
    ) -> None:
        """Keep or store a tile. `targets` gives its corners, and the rows and columns that are left there."""
        b, total = tile.b, self.format.total
        if self.many_passes:
            with b.if_(span[0] != 0):
                tile.add(sums)
        if self.output is None:
            tile.store(Output(total), [sums])
        elif self.many_passes:
            with b.if_(span[1] < self.depth):
                tile.store(Output(total), [sums])
            with b.else_():
                self._store(tile, self.output, *targets())
        else:
            self._store(tile, self.output, *targets())

    def _store(self, tile: Tile, output: Output, places: list[Place], rows: Int, columns: Int | None) -> None:
        b = tile.b

        def through_stack() -> None:
            counts = vector_counts(
                self.columns, tile.lanes, None if columns is None else columns.min(self.columns)
            )
            output.store_staged(b, tile.stage(), self.format.total, places, rows.min(self.rows), counts)

        if not output.is_short:
            through_stack()
            return
        with b.if_((rows >= self.rows) & (columns is None or columns >= self.columns)):
            tile.store(output, places)
        with b.else_():
            through_stack()


@dataclass(frozen=True)
class Unit:
    """The addresses with which to compute one unit of one block."""

    inputs: Int
    weights: Int
    first: Int  # output channel
    channels: Int  # those that are left in the group
    sums: Place  # with the stride from one row of a tile to the next
    targets: list[Place]  # the result and the epilogue's operands, likewise


@dataclass(frozen=True)
class AlongChannels(Products):
    """A tile's rows are any pixels, and its columns are output channels."""

    prefetched_lines: int  # of the weights, in each turn of the loop
    prefetch_step: Passed
    pixel_table: Passed  # the offset of each output's first input
    by_lane: bool  # whether each output channel reads the input channel of its own number
    clamped: bool  # whether the inputs of pixels past a block's last may not be read

    def _pass(self, b: Builder, unit: Unit, block: Block, steps: Sequence[Int], start: Int, end: Int) -> None:
        row_bytes = round_up(self.columns, self.format.lanes(b.isa)) * self.format.column_bytes
        pixels, panel, targets = block.pixels, unit.weights + start * row_bytes, unit.targets
        ahead = b.var(unit.weights + end * row_bytes)  # the weights of the next pass
        inputs = unit.inputs + unit.first * ITEMSIZES[self.format.a] if self.by_lane else unit.inputs
        last = b.load_int(self.pixel_table + (pixels - 1) * ENTRY)
        with b.loop(0, pixels, self.rows) as pixel:
            offsets = (b.load_int(self.pixel_table + pixel * ENTRY + row * ENTRY) for row in range(self.rows))
            rows = [inputs + (offset.min(last) if self.clamped else offset) for offset in offsets]
            tile, weights = Tile(b, self.format, self.rows, self.columns), b.var(panel)

            def step(offset: Int, place: int) -> None:
                self._step(tile, [row + offset for row in rows], weights + place * row_bytes)
                if place < self.prefetched_lines:
                    b.prefetch(ahead + place * ALIGNMENT, 2)
                if place == self.unroll - 1:
                    weights.set(weights + self.unroll * row_bytes)
                    ahead.set(ahead + self.prefetch_step)

            def corners() -> tuple[list[Place], Int, Int | None]:
                found = [Place(target.row(pixel), target.stride) for target in targets]
                return found, pixels - pixel, unit.channels if self.ragged else None

            self._accumulate(b, start, end, step)
            self._finish(tile, (start, end), Place(unit.sums.row(pixel), unit.sums.stride), corners)

    def _step(self, tile: Tile, inputs: Sequence[Int], weights: Int) -> None:
        if not self.by_lane:
            tile.step(inputs, weights)
            return
        factors = tile.b.load(weights, self.format.b)
        for (total,), address in zip(tile.totals, inputs, strict=True):
            total.set(fma(tile.b.load(address, self.format.a), factors, total))


@dataclass(frozen=True)
class AlongPixels(Products):
    """A tile's rows are output channels. Its columns run through the staged block, gaps and all."""

    row_step: Passed  # bytes from the weights of one output channel to the next

    def _pass(self, b: Builder, unit: Unit, block: Block, steps: Sequence[Int], start: Int, end: Int) -> None:
        itemsize, weight_bytes = ITEMSIZES[self.format.b], ITEMSIZES[self.format.a]
        reach = sum(((count - 1) * step for count, step in zip(block.counts, steps, strict=True)), b.int(0))
        length, targets = reach // itemsize + 1, unit.targets
        rows: list[IntLike] = [
            (unit.channels - 1).min(row) if self.ragged else row for row in range(self.rows)
        ]
        weights = [Place(unit.weights, self.row_step).row(row) for row in rows]
        with b.loop(0, length, self.columns) as column:
            tile = Tile(b, self.format, self.rows, self.columns)
            inputs, taken = unit.inputs + column * itemsize, b.var(start * weight_bytes)

            def step(offset: Int, place: int) -> None:
                tile.step([row + taken + place * weight_bytes for row in weights], inputs + offset)
                if place == self.unroll - 1:
                    taken.set(taken + self.unroll * weight_bytes)

            def corners() -> tuple[list[Place], Int, Int | None]:
                assert self.output is not None
                moves = zip(targets, self.output.column_bytes, strict=True)
                found = [Place(target.address + column * size, target.stride) for target, size in moves]
                return found, unit.channels, length - column

            self._accumulate(b, start, end, step)
            self._finish(
                tile, (start, end), Place(unit.sums.address + column * itemsize, unit.sums.stride), corners
            )


@dataclass(frozen=True)
class Channels(Part):
    """How channels are shared out. A slab is the groups that are staged together, in one or more parts."""

    width: int  # output channels in a unit
    groups: Passed
    group_inputs: Passed
    group_outputs: Passed
    group_units: Passed
    slab_groups: Passed
    slabs: Passed
    parts: Passed  # in a slab
    part_units: Passed

    def locate(self, unit: Int) -> tuple[Int, Int, Int]:
        """Return a unit's group, its number there, and its first output channel."""
        group, index = unit.divmod(self.group_units)
        return group, index, group * self.group_outputs + index * self.width


@dataclass(frozen=True)
class Direct(Kernel):
    """The whole kernel."""

    grid: Grid
    channels: Channels
    stage: Stage
    products: Products
    drain: Drain
    weights: Passed
    weight_steps: Passed  # bytes to the next group, and to the next unit
    input_steps: Passed  # bytes to the next group, and then to the next output along each axis
    gate: Passed  # nothing; or the address and bytes of flags. Unless one is set, nothing is done

    def emit(self, b: Builder) -> None:
        if self.gate:
            flags = b.var(0)
            with b.loop(0, self.gate[1], 8) as offset:
                flags.set(flags | b.load_int(self.gate[0] + offset))
            b.return_if(flags == 0)
        channels, zeros = self.channels, self.stage.start(b)
        with b.loop(b.begin, b.end) as item:
            rest, part = item.divmod(channels.parts)
            index, slab = rest.divmod(channels.slabs)
            block, first = self.grid.locate(index), slab * channels.slab_groups
            groups = (channels.groups - first).min(channels.slab_groups)
            with b.if_((part == 0) | (item == b.begin)):
                inputs = channels.group_inputs
                self.stage.fill(b, block.origin, first * inputs, groups * inputs, zeros)
            start = first * channels.group_units + part * channels.part_units
            end = (start + channels.part_units).min((first + groups) * channels.group_units)
            self._units(b, block, first, start, end)

    def _units(self, b: Builder, block: Block, first_group: Int, start: Int, end: Int) -> None:
        channels, sums = self.channels, self.drain.sums.within(b.scratch)
        corner = self.stage.corner(b, block.origin, first_group * channels.group_inputs)
        first = channels.locate(start)[2]
        along_channels = isinstance(self.products, AlongChannels)
        with b.loop(start, end) as number:
            group, index, channel = channels.locate(number)
            images = [image.at(channel, block.origin) for image in self.drain.targets]
            kept = sums if self.products.output else sums.at(channel - first)
            unit = Unit(
                inputs=corner + (group - first_group) * self.input_steps[0],
                weights=self.weights + group * self.weight_steps[0] + index * self.weight_steps[1],
                first=channel,
                channels=channels.group_outputs - index * channels.width,
                sums=Place(kept.address, sums.steps[-1] if along_channels else sums.channel),
                targets=[Place(x.address, x.steps[-1] if along_channels else x.channel) for x in images],
            )
            self.products.run(b, unit, block, self.input_steps[1:])
        if self.products.output is None:
            self.drain.run(b, block, first, channels.locate(end)[2] - first)
