"""A stage's product for one chunk of units: register tiles, whose sums wait on the stack for the cell."""

from dataclasses import dataclass

from jitkern import lazy
from jitkern.generators.brgemm import Format, Place, Tile, tile_shape
from jitkern.runtime.sizes import ceil_div, round_up
from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Builder, Condition, Int, IntLike, select
from jitkern.x86 import Isa

SUMS_IN_FLIGHT = 8  # two FMA units, four cycles each


@dataclass(frozen=True)
class Chunks:
    """How a stage's units are cut up, so that all of a unit's gates are summed together.

    A whole chunk has one panel of weights for each gate. In the last chunk, the gates' columns follow one
    another without padding, which matters when the layer is small.
    """

    isa: Isa
    format: Format
    units: int
    gates: int
    single: bool  # whether there is only one sequence

    @lazy.cached_property
    def width(self) -> int:
        """The units in a whole chunk."""
        return tile_shape(self.isa, self.format).width

    @property
    def rows(self) -> int:
        """The most sequences in a tile."""
        return 1 if self.single else tile_shape(self.isa, self.format).rows

    @property
    def whole(self) -> int:
        """The chunks before the last."""
        return (self.units - 1) // self.width

    @property
    def last_units(self) -> int:
        """The units in the last chunk."""
        return self.units - self.whole * self.width

    @property
    def last_width(self) -> int:
        """The columns in a panel of the last chunk. One sequence has registers for all of a partial one."""
        lanes, panels = self.format.lanes(self.isa), 4 if self.single and self.units % self.width else 1
        return min(round_up(self.gates * self.last_units, lanes), panels * self.width)

    @property
    def row_bytes(self) -> int:
        """The size of one sequence's sums."""
        return self.gates * self.width * ITEMSIZES[self.format.total]


@dataclass
class Multiplier:
    """Writes the sums of `depth` products to `sums`, gate after gate, with a row for each sequence."""

    b: Builder
    chunks: Chunks
    depth: int  # a multiple of the format's group
    source_stride: int
    panels: Int  # of the whole chunks, as (gate, chunk)
    last_panels: Int
    sums: Int
    backwards: Condition  # whether to take the panels from the last to the first

    def run(self, chunk: Int, source: Int, height: Int) -> None:
        """Multiply `height` rows, from `source` on."""
        if self.chunks.single:
            self._run_rows(chunk, source, 1)
            return
        for rows in self.b.switch(height, range(self.chunks.rows, 0, -1)):
            self._run_rows(chunk, source, rows)

    def _panel_bytes(self, width: int) -> int:
        return self.depth * width * ITEMSIZES[self.chunks.format.b]

    def _run_rows(self, chunk: Int, source: Int, rows: int) -> None:
        b, chunks = self.b, self.chunks
        size = self._panel_bytes(chunks.width)
        full, rest = divmod(chunks.gates * chunks.last_units, chunks.width)
        if chunks.last_width > chunks.width:
            full, rest = 0, chunks.gates * chunks.last_units
        last = chunk == chunks.whole
        if chunks.whole:
            first = select(last, self.last_panels, self.panels + chunk * size)
            self._panels(
                source, rows, first, select(last, size, chunks.whole * size), select(last, full, chunks.gates)
            )
        elif full:
            self._panels(source, rows, self.last_panels, size, full)
        if rest:
            with b.if_(not chunks.whole or last):
                sums = self.sums + full * chunks.row_bytes // chunks.gates
                self._tile(source, rows, self.last_panels + full * size, chunks.last_width, rest, sums)

    def _panels(self, source: Int, rows: int, first: Int, stride: IntLike, count: IntLike) -> None:
        chunks = self.chunks
        with self.b.loop(count) as done:
            index = select(self.backwards, done.coerce(count) - 1 - done, done)
            sums = self.sums + index * (chunks.row_bytes // chunks.gates)
            self._tile(source, rows, first + index * stride, chunks.width, chunks.width, sums)

    def _tile(self, source: Int, rows: int, panel: Int, width: int, columns: int, sums: Int) -> None:
        b, format = self.b, self.chunks.format
        tile = Tile(b, format, rows, columns)
        # Only a lone sequence splits its sums: in a batch, a row's result must not depend on its tile.
        ways = ceil_div(SUMS_IN_FLIGHT, len(tile.counts)) if self.chunks.single else 1
        sources, step = Place(source, self.source_stride), width * format.column_bytes
        tile.accumulate(sources, panel, self.depth, step, unroll=2 if rows > 3 else 1, ways=ways)
        for row, totals in enumerate(tile.totals):
            for index, total in enumerate(totals):
                b.store(sums + (row * self.chunks.row_bytes + index * b.isa.vector_bytes), total)
