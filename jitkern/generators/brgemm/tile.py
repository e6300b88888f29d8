"""The register tile: a few rows of C, a few vectors wide, summed from elements of A and rows of B."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from jitkern.generators.brgemm.output import Output, Place
from jitkern.runtime.sizes import ceil_div
from jitkern.runtime.views import CACHE_LINE, FLOATS, ITEMSIZES
from jitkern.vector import Builder, Int, IntLike, Vec, dot_bfloat16, dot_bytes, dot_words, fma
from jitkern.vector.scalar import known
from jitkern.x86 import Isa

BLOCK_STEPS = 512  # the most multiply-adds that one register sums before a fresh sum starts
INDEPENDENT_SUMS = 8  # enough to hide the latency of an FMA
MOST_ROWS = 8  # few enough for a register to point at each


@dataclass(frozen=True)
class Format:
    """How A and B are stored. With a `group` above 1, so many steps of k share each 32-bit lane of A."""

    a: str
    b: str
    group: int = 1  # 2 for bfloat16 by bfloat16 and for int16 by int8; 4 for uint8 by int8

    @property
    def total(self) -> str:
        """The dtype of the sums."""
        return self.a if self.a in ("float64", "int64") else "float32" if self.a in FLOATS else "int32"

    @property
    def column_bytes(self) -> int:
        """The bytes from one column of a panel to the next."""
        return ITEMSIZES[self.b] * self.group

    def lanes(self, isa: Isa) -> int:
        """Return the columns in one vector."""
        return isa.vector_bytes // ITEMSIZES[self.total]

    def is_native(self, isa: Isa) -> bool:
        """Tell whether the vectors are multiplied as they are, and not first split in two."""
        return self.group == 1 or {"bfloat16": isa.bf16, "int16": True, "uint8": isa.vnni}[self.a]

    def multiply_add(self, total: Vec, x: Vec, y: Vec) -> Vec:
        """Add the products of a vector of A and one of B."""
        if self.group == 1:
            return fma(x, y, total) if self.total in FLOATS else total + x * y
        return {"bfloat16": dot_bfloat16, "int16": dot_words, "uint8": dot_bytes}[self.a](total, x, y)

    def load_a(self, address: Int) -> Vec:
        """Return one element or group of A, in every lane."""
        b = address.b
        return b.broadcast(address, self.a, self.total) if self.group == 1 else b.broadcast(address, "int32")

    def load_b(self, address: Int, count: IntLike | None) -> Vec:
        """Return a vector of columns of B."""
        b = address.b
        if (self.a, self.b) == ("int16", "int8"):  # only whole vectors, from panels
            return b.raw("vpmovsxbw", b.memory(address, b.isa.vector_bytes // 2), like=b.zeros("int32"))
        return b.load(address, *((self.b, self.total) if self.group == 1 else ("int32",)), count=count)


class TileShape(NamedTuple):
    """The most rows of a tile, and the columns of a panel: a whole number of vectors."""

    rows: int
    width: int


def tile_shape(isa: Isa, format: Format, columns: int | None = None, rows: int | None = None) -> TileShape:
    """Return the tile that fills the registers, for a C of so many columns; or of very many.

    Given `rows`, it is as wide as leaves room for that many.
    """
    lanes = format.lanes(isa)
    free, for_b = (isa.registers - 2, 1) if format.is_native(isa) else (isa.registers - 4, 2)
    vectors = isa.registers // 8 if rows is None else max((free + 1) // (rows + for_b), 1)
    if rows == 1:  # each vector of B is used once, straight from memory
        vectors, for_b = max(vectors, 12), 0
    if columns is not None:
        needed = max(ceil_div(columns, lanes), 1)
        panels = ceil_div(needed, vectors)
        vectors = ceil_div(needed, panels)  # so that the last panel is not much narrower than the rest
    return TileShape(min(free // vectors - for_b, MOST_ROWS), vectors * lanes)


class Prefetch(NamedTuple):
    """Memory to bring into a cache while a tile is summed."""

    address: Int  # a variable, which moves on by `advance` bytes with each step of k
    advance: IntLike
    lines: int = 1  # fetched in each step
    level: int = 2


class Tile:
    """Sums in registers, which start at zero. `totals[row][vector]` are variables.

    `columns` need not fill the last vector. In place of a number it may be the `vector_counts`.
    """

    def __init__(self, b: Builder, format: Format, rows: int, columns: int | list[IntLike]) -> None:
        self.b, self.format = b, format
        self.lanes = format.lanes(b.isa)
        self.counts = columns if isinstance(columns, list) else vector_counts(columns, self.lanes)
        self.totals = [[b.var(b.zeros(format.total)) for _ in self.counts] for _ in range(rows)]

    def accumulate(
        self,
        rows: Sequence[Int] | Place,
        panel: Int,
        depth: IntLike,
        panel_step: IntLike,
        *,
        a_step: IntLike | None = None,
        padded: bool = True,
        unroll: int = 1,
        ways: int = 1,
        prefetches: Sequence[Prefetch] = (),
        copy_to: Place | None = None,
    ) -> None:
        """Add A B, for the rows of A that start at `rows`, over `depth` steps of k: a multiple of the group.

        The rows of B start at `panel`, and are `panel_step` bytes apart; a group counts as one row. A's
        elements are `a_step` bytes apart, adjacent by default. Unless B is `padded` to whole vectors, nothing
        is read past its columns. With several `ways`, the steps take turns among so many sets of sums, which
        keeps a small tile from waiting on itself. `copy_to` packs B on the way, as it is in registers.
        """
        b, group = self.b, self.format.group
        a_bytes = b.int(ITEMSIZES[self.format.a] * group if a_step is None else a_step)
        if isinstance(rows, Place):  # with a stride in the code, one register points at every row
            left, starts = b.var(rows.address), [b.int(rows.stride) * row for row in range(len(self.totals))]
        else:
            left, starts = b.var(0), list(rows)
        right = Place(b.var(panel), panel_step)
        copy = copy_to and Place(b.var(copy_to.address), copy_to.stride)
        others = [[[b.var(b.zeros(x.dtype)) for x in row] for row in self.totals] for _ in range(ways - 1)]

        def advance(count: int) -> None:
            for step in range(count):
                vectors = self._load(right.row(step), padded)
                if copy:
                    for index, vector in enumerate(vectors):
                        b.store(copy.row(step) + index * b.isa.vector_bytes, vector)
                at = left + a_bytes * step
                # The last few steps go to one set, as they must where only the kernel knows the depth.
                way = step % ways if step < count - count % ways else 0
                self._multiply([at + start for start in starts], vectors, [self.totals, *others][way])
                for prefetch in prefetches:
                    for line in range(prefetch.lines):
                        b.prefetch(prefetch.address + line * CACHE_LINE, prefetch.level)
                    prefetch.address.set(prefetch.address + prefetch.advance)
            for place in filter(None, (Place(left, a_bytes), right, copy)):
                place.address.set(place.row(count))

        _repeat(b.int(depth) // group, max(unroll, ways), advance)
        for other in others:
            for total, part in zip(chain(*self.totals), chain(*other), strict=True):
                total.set(total + part)

    def step(self, elements: Sequence[Int], source: Int) -> None:
        """Add one step of k: the element of A at each address, times the padded row of B at `source`."""
        self._multiply(elements, self._load(source, padded=True), self.totals)

    def _load(self, source: Int, padded: bool) -> list[Vec]:
        vectors = Place(source, self.lanes * self.format.column_bytes)
        return [self.format.load_b(vectors.row(i), None if padded else n) for i, n in enumerate(self.counts)]

    def _multiply(self, elements: Sequence[Int], vectors: Sequence[Vec], sums: list[list[Vec]]) -> None:
        for address, totals in zip(elements, sums, strict=True):
            x = self.format.load_a(address)
            for total, y in zip(totals, vectors, strict=True):
                total.set(self.format.multiply_add(total, x, y))

    def add(self, place: Place) -> None:
        """Add partial sums from memory. A row stride of 0 adds the same row, such as a bias, to each."""
        for row, totals in enumerate(self.totals):
            start = place.row(row)
            for index, (total, count) in enumerate(zip(totals, self.counts, strict=True)):
                address = start + index * self.b.isa.vector_bytes
                total.set(total + self.b.load(address, self.format.total, count=count))

    def store(self, output: Output, places: Sequence[Place]) -> None:
        """Apply the epilogue and store. `places` has the tile's corner in the output, and in each operand."""
        if output.is_short:
            for row, totals in enumerate(self.totals):
                output.store(self.b, totals, [place.row(row) for place in places], self.counts)
        else:
            rows = len(self.totals)
            output.store_staged(self.b, self.stage(), self.format.total, places, rows, self.counts)

    def stage(self, first_row: int = 0) -> Place:
        """Put the sums on the stack, so that one loop can finish all the rows."""
        place = staging_place(self.b, len(self.counts))
        for row, totals in enumerate(self.totals, first_row):
            for index, total in enumerate(totals):
                self.b.store(place.row(row) + index * self.b.isa.vector_bytes, total)
        return place


def _repeat(count: Int, unroll: int, body: Callable[[int], None]) -> None:
    """Emit `count` steps, given a `body` that emits several."""
    b, number = count.b, known(count)
    if number is not None and number < 2 * unroll:
        body(number)
        return
    with b.loop(count // unroll, 0, -1):
        body(unroll)
    if number is not None:
        body(number % unroll)
    elif unroll > 1:
        with b.loop(count % unroll, 0, -1):
            body(1)


def staging_place(b: Builder, vectors: int) -> Place:
    """Return where `Tile.stage` puts a tile that is so many vectors wide."""
    memory = b.derived(None, "staged tile", lambda: b.buffer(b.isa.registers * b.isa.vector_bytes))
    return Place(memory, vectors * b.isa.vector_bytes)


def vector_counts(columns: int, lanes: int, count: Int | None = None) -> list[IntLike]:
    """Return how many columns are left at the start of each vector."""
    return [(columns if count is None else count) - start for start in range(0, columns, lanes)]
