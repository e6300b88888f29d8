"""A time step's product of some sequences' rows with packed weights."""

from dataclasses import dataclass

from jitkern.generators.brgemm import Format, Place, Tile, tile_shape
from jitkern.generators.brgemm.narrow import NarrowCode
from jitkern.generators.pieces import vectors
from jitkern.generators.recurrent.site import Step
from jitkern.runtime.sizes import ceil_div, round_up
from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Int, fma, reduce_each, select
from jitkern.x86 import Isa

SUMS_IN_FLIGHT = 8  # two FMA units, four cycles each
SMALL = 48 << 10  # bytes of weights that stay in the first-level cache
_PLAIN = Format("float32", "float32")


@dataclass(frozen=True)
class Product:
    """`depth` elements of each row of `source`, times a block of `weights`, give `columns` of "sums".

    Its block is the array called `name`. With int8 there are also "<name> scales", and for a
    quantized source "<name> offsets": what its zero point adds to the sums.
    """

    source: str
    weights: str
    depth: int
    columns: int
    first_input: int = 0
    first_column: int = 0
    format: Format = _PLAIN  # until the weights are packed
    single: bool = False  # whether there is only one sequence
    is_packed: bool = True  # or else the weights are read in place, a vector of columns at a time

    @property
    def name(self) -> str:
        """That of its array of weights."""
        return f"{self.weights} {self.first_input} {self.first_column}"

    @property
    def weight_bytes(self) -> int:
        """The bytes that each step reads."""
        return self.depth * self.columns * ITEMSIZES[self.format.b]

    @property
    def scratch_row(self) -> int:
        """The scratch bytes for each sequence: its narrowed source row, and then that row's scale."""
        return (self.depth // 32 + 2) * 64 if self.format.group > 1 else 0

    def width(self, isa: Isa) -> int:
        """Return the columns in a panel. One sequence has the registers for all of a small layer."""
        lanes = self.format.lanes(isa)
        if not self.is_packed:
            return lanes
        if self.single and self.columns <= isa.registers // 2 * lanes and self.weight_bytes <= SMALL:
            return round_up(self.columns, lanes)
        return tile_shape(isa, self.format, self.columns).width

    def panels(self, isa: Isa) -> int:
        """Return the number of panels."""
        return ceil_div(self.columns, self.width(isa))

    def emit(self, step: Step, low: Int, high: Int, begin: Int, end: Int) -> None:
        """Multiply the sequences from `low` to `high` by the panels from `begin` to `end`."""
        b = step.b
        sources = Place(step.at(self.source, 0, self.first_input), step.layouts[self.source].row_bytes)
        if self.format.group > 1:
            sources = self._narrowed(step, sources, low, high)
        with b.loop(begin, end) as index:
            # Going back and forth starts each step with the weights that are still in the cache.
            panel = select(step.index.has_bit(0), begin + end - 1 - index, index)
            (self._multiply if self.is_packed else self._dots)(step, sources, panel, low, high)
            if self.format.b == "int8":
                self._rescale(step, sources, panel, low, high)

    def _narrowed(self, step: Step, sources: Place, low: Int, high: Int) -> Place:
        """Round, or quantize, the rows that the dot-product instructions will multiply."""
        b, narrowed = step.b, Place(step.b.scratch, self.scratch_row)
        lengths = b.int(self.depth), b.int(round_up(self.depth, self.format.group))
        with b.loop(low, high) as sequence:
            NarrowCode("float32", self.format.a).convert_row(
                b, sources.row(sequence), narrowed.row(sequence), *lengths, narrowed.row(sequence + 1) - 4
            )
        return narrowed

    def _dots(self, step: Step, sources: Place, panel: Int, low: Int, high: Int) -> None:
        b, dtype, lanes = step.b, self.format.total, self.width(step.b.isa)
        column = (panel * lanes).min(self.columns - lanes)  # the last panel reaches back
        weights, size = step.at(self.name, 0, column * self.depth), ITEMSIZES[self.format.b]
        with b.loop(low, high) as sequence:
            totals = [b.var(b.zeros(dtype)) for _ in range(lanes)]
            for k, count in vectors(b, self.depth, lanes):
                x = b.load(sources.row(sequence) + k * ITEMSIZES[dtype], dtype, count=count)
                corner = weights + k * size
                for row, total in enumerate(totals):
                    w = b.load(corner + row * self.depth * size, self.format.b, dtype, count=count)
                    total.set(fma(x, w, total))
            b.store(step.at("sums", sequence, column + self.first_column), reduce_each(totals, "sum"))

    def _multiply(self, step: Step, sources: Place, panel: Int, low: Int, high: Int) -> None:
        b, most = step.b, tile_shape(step.b.isa, self.format, self.columns).rows
        if self.single:
            with b.if_(step.is_running(low, b.int(1))):
                self._tile(step, sources, panel, low, 1)
            return
        first = b.var(low)
        with b.while_(lambda: first < high):
            left = high - first
            # Two even tiles are faster than a full one and a thin one.
            height = select(left <= most, left, select(left < 2 * most, (left + 1) >> 1, most))
            with b.if_(step.is_running(first, height)):
                for rows in b.switch(height, range(most, 0, -1)):
                    self._tile(step, sources, panel, first, rows)
            first.set(first + height)

    def _tile(self, step: Step, sources: Place, panel: Int, first: Int, rows: int) -> None:
        b, format, width = step.b, self.format, self.width(step.b.isa)
        depth, last = round_up(self.depth, format.group), self.panels(b.isa) - 1
        weights = step.at(self.name, 0, panel * (depth * width))
        corner = step.at("sums", first, panel * width + self.first_column)
        sums = Place(corner, step.layouts["sums"].row_bytes)
        last_width = round_up(self.columns - last * width, format.lanes(b.isa))
        for columns in b.switch(select(panel == last, last_width, width), sorted({width, last_width})):
            tile = Tile(b, format, rows, columns)
            # Only a lone sequence splits its sums: in a batch, a row's result must not depend on its tile.
            ways = ceil_div(SUMS_IN_FLIGHT, len(tile.counts)) if self.single else 1
            inputs, unroll = Place(sources.row(first), sources.stride), 2 if rows > 3 else 1
            tile.accumulate(inputs, weights, depth, width * format.column_bytes, unroll=unroll, ways=ways)
            for row, totals in enumerate(tile.totals):
                for index, total in enumerate(totals):
                    b.store(sums.row(row) + index * b.isa.vector_bytes, total)

    def _rescale(self, step: Step, sources: Place, panel: Int, low: Int, high: Int) -> None:
        """Apply the scales of int8 weights, and of a quantized source, to a panel's sums."""
        b, width = step.b, self.width(step.b.isa)
        start, end = panel * width, (panel * width + width).min(self.columns)
        with b.loop(low, high) as sequence, b.loop(start, end, b.lanes("float32")) as column:
            address, count = step.at("sums", sequence, column + self.first_column), end - column
            total = b.load(address, self.format.total)
            scale = b.load(step.at(f"{self.name} scales", 0, column), "float32", count=count)
            if self.format.a == "uint8":
                offset = b.load(step.at(f"{self.name} offsets", 0, column), "int32", count=count)
                total = (total - offset).astype("float32")
                scale = scale * b.broadcast(sources.row(sequence + 1) - 4, "float32")
            b.store(address, total * scale)
