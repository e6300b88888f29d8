"""Updates of chosen rows of tables, in which the gradients of a repeated row are summed first."""

from collections.abc import Callable
from dataclasses import dataclass

from jitkern.generators.kernel import Kernel, Part, Passed
from jitkern.generators.pieces import vectors
from jitkern.runtime.sizes import Dim, next_power_of_two
from jitkern.runtime.views import CACHE_LINE, ITEMSIZES
from jitkern.vector import Builder, Int, IntLike, Mask, Vec
from jitkern.vector.math.common import add_carrying

MAX_POSITIONS = 2**28
_SLOTS_PER_POSITION = 4
_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64
_PREFETCH_DISTANCE, _PREFETCH_BYTES = 8, 512
_ALIGN_FROM = 4  # vectors in a row


@dataclass(frozen=True)
class Positions(Part):
    """The row of each position, and its int32 link.

    A link is twice the next position with the same row, or 0, plus 1 if an earlier one has it.
    """

    storage: str
    rows: Passed
    links: Passed
    count: Passed

    def row(self, position: Int) -> Int:
        """Return the row that a position updates."""
        return position.b.load_int(self.rows + position * ITEMSIZES[self.storage], self.storage)

    def link(self, position: Int) -> Int:
        """Return a position's link."""
        return position.b.load_int(self.links + position * 4, "int32")


@dataclass(frozen=True)
class LinkRepeats(Kernel):
    """Fills the links, through a hash table in the scratch."""

    positions: Positions

    @property
    def scratch_bytes(self) -> Dim:
        """An int32 for each slot, then one for each position and a vector more, so probing never wraps."""
        count: Dim = self.positions.count
        return count * (4 * (_SLOTS_PER_POSITION + 1)) + 64

    def emit(self, b: Builder) -> None:
        positions, lanes = self.positions, b.lanes("int32")
        count, links, slots = positions.count, positions.links, positions.count * _SLOTS_PER_POSITION
        with b.loop(0, slots + count, lanes) as first:
            b.store(b.scratch + first * 4, b.full(-1, "int32"))
        with b.loop(0, count, lanes) as first:
            b.store(links + first * 4, b.zeros("int32"), count=count - first)
        # Going backwards leaves each chain in the order of the positions.
        with b.loop(count - 1, -1, -1) as position:
            row = positions.row(position)
            slot = b.var((row * _GOLDEN_RATIO).shift_right_logical(32) * slots >> 32)
            later = b.var(b.load_int(b.scratch + slot * 4, "int32"))
            with b.while_(lambda: later >= 0):
                with b.if_(positions.row(later) == row):
                    b.store_int(links + position * 4, later * 2, "int32")
                    b.store_int(links + later * 4, positions.link(later) + 1, "int32")
                    b.break_if(True)
                slot.set(slot + 1)
                later.set(b.load_int(b.scratch + slot * 4, "int32"))
            b.store_int(b.scratch + slot * 4, position, "int32")


@dataclass(frozen=True)
class Table(Part):
    """A matrix; or, without strides, a number."""

    storage: str
    address: Passed
    row_bytes: Passed = ()
    column_bytes: int = 0


@dataclass(frozen=True)
class UpdateRows(Kernel):
    """Applies `rule(factors, gradient, *tables)`, which returns the tables' new values, at each position.

    The gradients are dense and have the dtype of the arithmetic. The scratch holds two rows of them.
    """

    rule: Callable[..., tuple[Vec, ...]]
    width: int
    positions: Positions
    factors: tuple[Table, ...]
    gradients: Table
    tables: tuple[Table, ...]

    def emit(self, b: Builder) -> None:
        positions, dtype = self.positions, self.gradients.storage
        is_dense = all(table.column_bytes == ITEMSIZES[table.storage] for table in self.tables)
        lanes = min(b.lanes(dtype), next_power_of_two(max(self.width, 1))) if is_dense else 1
        factors = [b.broadcast(x.address, x.storage, dtype, lanes=lanes) for x in self.factors]
        with b.loop(b.begin, b.end) as position:
            ahead = positions.row((position + _PREFETCH_DISTANCE).min(b.end - 1))
            for table in self.tables:
                for offset in range(0, min(self.width * table.column_bytes, _PREFETCH_BYTES), CACHE_LINE):
                    b.prefetch(table.address + ahead * table.row_bytes + offset)
            link = positions.link(position)
            with b.if_(link & 1 == 0):
                gradient = b.var(self._gradient(position))
                with b.if_(link != 0, rare=True):
                    self._sum_chain(b, position, lanes)
                    gradient.set(b.scratch)
                self._update(b, factors, gradient, positions.row(position), lanes)

    def _gradient(self, position: Int) -> Int:
        start: Int = self.gradients.address
        return start + position * (self.width * self.gradients.column_bytes)

    def _update(self, b: Builder, factors: list[Vec], gradient: Int, row: Int, lanes: int) -> None:
        dtype, tables = self.gradients.storage, (self.gradients, *self.tables)
        starts = [gradient, *(table.address + row * table.row_bytes for table in self.tables)]
        unrolled, size = 8 // len(self.tables), self.tables[0].column_bytes

        def update(column: Int, count: IntLike | None = None, mask: Mask | None = None) -> None:
            places = [(at + column * x.column_bytes, x.storage) for at, x in zip(starts, tables, strict=True)]
            old = [b.load(*place, dtype, lanes=lanes, count=count, mask=mask) for place in places]
            for (address, storage), new in zip(places[1:], self.rule(factors, *old), strict=True):
                b.store(address, new, storage, count=count, mask=mask)

        if lanes * ITEMSIZES[self.tables[0].storage] < CACHE_LINE or self.width < _ALIGN_FROM * lanes:
            for column, count in vectors(b, self.width, lanes, unrolled):
                update(column, count)
            return
        # Start at the cache line in which the row does: stores across two lines take much longer.
        early, whole = starts[1] % CACHE_LINE // size, self.width // lanes * lanes
        update(-early, mask=~b.first(early, dtype))
        for column, _ in vectors(b, whole - lanes, lanes, unrolled):
            update(column + lanes - early)
        for first in range(whole, self.width + lanes - 1, lanes):
            with b.if_(early > first - self.width):
                update(first - early, early + (self.width - first))

    def _sum_chain(self, b: Builder, first: Int, lanes: int) -> None:
        """Leave the sum of a chain's gradients in the scratch. It is compensated, for long chains."""
        dtype, size, position = self.gradients.storage, self.gradients.column_bytes, b.var(first)
        sums = b.scratch, b.scratch + self.width * size  # and their errors
        for column, count in vectors(b, 2 * self.width, lanes):
            b.store(b.scratch + column * size, b.zeros(dtype, lanes), count=count)
        with b.forever():
            rows = *sums, self._gradient(position)
            for column, count in vectors(b, self.width, lanes):
                terms = [b.load(row + column * size, dtype, lanes=lanes, count=count) for row in rows]
                for row, x in zip(sums, add_carrying(*terms), strict=True):
                    b.store(row + column * size, x, count=count)
            position.set(self.positions.link(position) >> 1)
            b.break_if(position == 0)
