"""The register tile: a few rows of C, a few vectors wide, summed from elements of A and rows of B."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jitkern.generators.brgemm.output import Output, Place
from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Builder, Int, IntLike, Vec, dot_bfloat16, dot_bytes, fma
from jitkern.vector.scalar import known
from jitkern.x86 import Isa

LINE = 64  # bytes in a cache line
MOST_ROWS = 8  # enough sums to hide the latency of an FMA, and few enough for a register to point at each


@dataclass(frozen=True)
class Format:
    """How A and B are stored. With a `group` above 1, so many steps of k share each 32-bit lane."""

    a: str
    b: str
    group: int = 1  # 2 for bfloat16 by bfloat16, and 4 for uint8 by int8

    @property
    def total(self) -> str:
        """The dtype of the sums."""
        return "int32" if self.group == 4 else "float64" if self.a == "float64" else "float32"

    @property
    def column_bytes(self) -> int:
        """The bytes from one column of a panel to the next."""
        return ITEMSIZES[self.b] * self.group

    def lanes(self, isa: Isa) -> int:
        """Return the columns in one vector."""
        return isa.vector_bytes // ITEMSIZES[self.total]

    def multiply_add(self, total: Vec, x: Vec, y: Vec) -> Vec:
        """Add the products of a vector of A and one of B."""
        if self.group == 1:
            return fma(x, y, total)
        return (dot_bfloat16 if self.group == 2 else dot_bytes)(total, x, y)

    def loaded(self, storage: str) -> tuple[str, str]:
        """Return the storage and dtype with which to load a lane of A or B."""
        return (storage, self.total) if self.group == 1 else ("int32", "int32")


class TileShape(NamedTuple):
    """The most rows of a tile, and the columns of a panel: a whole number of vectors."""

    rows: int
    width: int


def tile_shape(isa: Isa, format: Format, columns: int | None = None) -> TileShape:
    """Return the tile that fills the registers, for a C of so many columns; or of very many."""
    lanes = format.lanes(isa)
    widened = (format.group == 2 and not isa.bf16) or (format.group == 4 and not isa.vnni)
    vectors = isa.registers // 8
    if columns is not None:
        needed = max(-(-columns // lanes), 1)
        panels = -(-needed // vectors)
        vectors = -(-needed // panels)  # so that the last panel is not much narrower than the rest
    spare = 2 * vectors + 4 if widened else vectors + 2
    return TileShape(min((isa.registers - spare) // vectors, MOST_ROWS), vectors * lanes)


class Prefetch(NamedTuple):
    """Memory to bring into the second-level cache while a tile is summed."""

    address: Int  # a variable, which moves on by `advance` bytes with each step of k
    advance: IntLike
    lines: int = 1  # fetched in each step


class Tile:
    """Sums in registers, which start at zero. `totals[row][vector]` are variables.

    `columns` need not fill the last vector. Where it is only known at run time, pass the most that there can
    be, and the real number as `count`.
    """

    def __init__(self, b: Builder, format: Format, rows: int, columns: int, count: Int | None = None) -> None:
        self.b, self.format = b, format
        self.lanes = format.lanes(b.isa)
        self.counts = vector_counts(columns, self.lanes, count)
        self.totals = [[b.var(b.zeros(format.total)) for _ in self.counts] for _ in range(rows)]

    def accumulate(
        self,
        rows: Sequence[Int],
        panel: Int,
        depth: IntLike,
        panel_step: IntLike,
        *,
        a_step: IntLike | None = None,
        padded: bool = True,
        unroll: int = 1,
        prefetch: Prefetch | None = None,
    ) -> None:
        """Add A B, for the rows of A that start at `rows`, over `depth` steps of k: a multiple of the group.

        The rows of B start at `panel`, and are `panel_step` bytes apart; a group counts as one row. A's
        elements are `a_step` bytes apart, adjacent by default. Unless B is `padded` to whole vectors, nothing
        is read past its columns. `unroll` applies where `depth` is a number.
        """
        b, group = self.b, self.format.group
        a_step = ITEMSIZES[self.format.a] * group if a_step is None else a_step
        steps = b.int(depth) // group
        number = known(steps)
        if number is None:
            unroll = 1
        elif number < 2 * unroll:
            unroll = number + 1
        offset, source = b.var(0), b.var(panel)

        def advance(count: int) -> None:
            for step in range(count):
                at = offset + b.int(a_step) * step
                self.step([row + at for row in rows], source + b.int(panel_step) * step, padded=padded)
                if prefetch:
                    for line in range(prefetch.lines):
                        b.prefetch(prefetch.address + line * LINE, 2)
                    prefetch.address.set(prefetch.address + prefetch.advance)
            offset.set(offset + b.int(a_step) * count)
            source.set(source + b.int(panel_step) * count)

        if number is None or number >= unroll:
            with b.loop(steps if number is None else number // unroll, 0, -1):
                advance(unroll)
        advance((number or 0) % unroll)

    def step(self, elements: Sequence[Int], source: Int, *, padded: bool = True) -> None:
        """Add one step of k: the element of A at each address, times the row of B at `source`."""
        b, format = self.b, self.format
        vector_bytes = self.lanes * format.column_bytes
        vectors = [
            b.load(source + index * vector_bytes, *format.loaded(format.b), count=None if padded else count)
            for index, count in enumerate(self.counts)
        ]
        for address, totals in zip(elements, self.totals, strict=True):
            x = b.broadcast(address, *format.loaded(format.a))
            for total, y in zip(totals, vectors, strict=True):
                total.set(format.multiply_add(total, x, y))

    def add(self, place: Place) -> None:
        """Add partial sums from memory. A row stride of 0 adds the same row, such as a bias, to each."""
        for row, totals in enumerate(self.totals):
            start = place.row(row)
            for index, (total, count) in enumerate(zip(totals, self.counts, strict=True)):
                address = start + index * self.b.isa.vector_bytes
                total.set(total + self.b.load(address, self.format.total, count=count))

    def store(self, output: Output, places: Sequence[Place], rows: Int | None = None) -> None:
        """Apply the epilogue and store: all rows, or the first `rows`.

        `places` has the tile's corner in the output, and then in each operand of the epilogue.
        """
        if rows is None and output.is_short:
            for row, totals in enumerate(self.totals):
                output.store(self.b, totals, [place.row(row) for place in places], self.counts)
        else:
            rows_stored = len(self.totals) if rows is None else rows
            output.store_staged(self.b, self.stage(), self.format.total, places, rows_stored, self.counts)

    def stage(self) -> Place:
        """Put the sums on the stack, so that one loop can finish all the rows."""
        place = staging_place(self.b, len(self.counts))
        for row, totals in enumerate(self.totals):
            for index, total in enumerate(totals):
                self.b.store(place.row(row) + index * self.b.isa.vector_bytes, total)
        return place


def staging_place(b: Builder, vectors: int) -> Place:
    """Return where `Tile.stage` puts a tile that is so many vectors wide."""
    memory = b.derived(None, "staged tile", lambda: b.buffer(b.isa.registers * b.isa.vector_bytes))
    return Place(memory, vectors * b.isa.vector_bytes)


def vector_counts(columns: int, lanes: int, count: Int | None = None) -> list[IntLike | None]:
    """Return how many lanes of each vector are columns, with None for all."""
    starts = range(0, columns, lanes)
    if count is not None:
        return [count - start for start in starts]
    return [columns - start if columns - start < lanes else None for start in starts]
