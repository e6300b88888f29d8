"""Updates of chosen rows of tables, in which the gradients of a repeated row are summed first."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from jitkern.generators.jitcode import JitCode
from jitkern.runtime.sizes import Dim, next_power_of_two
from jitkern.runtime.views import CACHE_LINE, ITEMSIZES
from jitkern.vector import Builder, Int, Mask, Vec
from jitkern.vector.math.common import add_carrying

# A position's link is twice the next position with the same row, or 0, plus 1 if an earlier one has it.
MAX_POSITIONS = 2**28
_SLOTS_PER_POSITION = 4
_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64
_PREFETCH_DISTANCE, _PREFETCH_BYTES = 8, 512
_ALIGN_FROM = 4  # vectors in a row


@dataclass(frozen=True)
class LinkRepeats(JitCode):
    """Chains the positions of equal indices, through a hash table in the scratch.

    Arguments: the indices, their count, and the int32 links to fill. The scratch has
    an int32 for each slot, then one for each position and a vector more, so that probing never wraps around.
    """

    indices: str

    @staticmethod
    def scratch_bytes(count: Dim) -> Dim:
        """The size of the hash table for `count` positions."""
        return count * (4 * (_SLOTS_PER_POSITION + 1)) + 64

    def gen_code(self, b: Builder) -> None:
        indices, count, links = b.args(3)
        size, slots = ITEMSIZES[self.indices], count * _SLOTS_PER_POSITION
        lanes = b.lanes("int32")
        with b.loop(0, slots + count, lanes) as first:
            b.store(b.scratch + first * 4, b.full(-1, "int32"))
        with b.loop(0, count, lanes) as first:
            b.store(links + first * 4, b.zeros("int32"), count=count - first)
        # Going backwards leaves each chain in the order of the positions.
        with b.loop(count - 1, -1, -1) as position:
            row = b.load_int(indices + position * size, self.indices)
            slot = b.var((row * _GOLDEN_RATIO).shift_right_logical(32) * slots >> 32)
            later = b.var(b.load_int(b.scratch + slot * 4, "int32"))
            with b.while_(lambda: later >= 0):
                with b.if_(b.load_int(indices + later * size, self.indices) == row):
                    b.store_int(links + position * 4, later * 2, "int32")
                    b.store_int(links + later * 4, b.load_int(links + later * 4, "int32") + 1, "int32")
                    b.break_if(True)
                slot.set(slot + 1)
                later.set(b.load_int(b.scratch + slot * 4, "int32"))
            b.store_int(b.scratch + slot * 4, position, "int32")


@dataclass(frozen=True)
class UpdateRows(JitCode):
    """Applies `rule(factors, gradient, *tables)`, which returns the tables' new values, at each position.

    Arguments: the indices, the links, the dense gradients, the address of each factor, then each table and
    its row stride. The scratch holds two rows of `dtype`.
    """

    rule: Callable[..., tuple[Vec, ...]]
    width: int
    dtype: str
    indices: str
    factors: tuple[str, ...]  # their storage
    tables: tuple[str, ...]  # likewise
    column_strides: tuple[int, ...]  # of the tables, in elements

    def gen_code(self, b: Builder) -> None:
        indices, links, gradients, *rest = b.args(3 + len(self.factors) + 2 * len(self.tables))
        factors = [
            b.broadcast(address, storage, self.dtype, lanes=self._lanes(b))
            for address, storage in zip(rest, self.factors, strict=False)
        ]
        bases, strides = rest[len(self.factors) :: 2], rest[len(self.factors) + 1 :: 2]

        def rows_at(position: Int) -> list[Int]:
            row = b.load_int(indices + position * ITEMSIZES[self.indices], self.indices)
            return [base + row * stride for base, stride in zip(bases, strides, strict=True)]

        with b.loop(b.begin, b.end) as position:
            for row, storage in zip(
                rows_at((position + _PREFETCH_DISTANCE).min(b.end - 1)), self.tables, strict=True
            ):
                for offset in range(0, min(self.width * ITEMSIZES[storage], _PREFETCH_BYTES), CACHE_LINE):
                    b.prefetch(row + offset)
            link = b.load_int(links + position * 4, "int32")
            with b.if_(link & 1 == 0):
                gradient = b.var(gradients + position * self._row_bytes)
                with b.if_(link != 0, rare=True):
                    self._sum_chain(b, gradients, links, position)
                    gradient.set(b.scratch)
                self._update(b, factors, gradient, rows_at(position))

    @property
    def _row_bytes(self) -> int:
        return self.width * ITEMSIZES[self.dtype]

    def _lanes(self, b: Builder) -> int:
        if set(self.column_strides) != {1}:
            return 1
        return min(b.lanes(self.dtype), next_power_of_two(max(self.width, 1)))

    def _across_row(self, b: Builder, emit: Callable[[Int | int, int], None], unrolled: int = 1) -> None:
        """Call `emit(column, count)` for each vector of a row. Up to `unrolled` vectors need no loop."""
        lanes = self._lanes(b)
        whole = self.width // lanes * lanes
        for column in _columns(b, 0, whole, lanes, unrolled):
            emit(column, lanes)
        if whole < self.width:
            emit(whole, self.width - whole)

    def _update(self, b: Builder, factors: list[Vec], gradient: Int, rows: list[Int]) -> None:
        lanes, layouts = self._lanes(b), list(zip(rows, self.tables, self.column_strides, strict=True))
        unrolled, size = 8 // len(self.tables), ITEMSIZES[self.tables[0]]

        def update(column: Int | int, count: Int | int | None = None, mask: Mask | None = None) -> None:
            places = [(row + column * (step * ITEMSIZES[storage]), storage) for row, storage, step in layouts]
            places.insert(0, (gradient + column * ITEMSIZES[self.dtype], self.dtype))
            old = [b.load(*place, self.dtype, lanes=lanes, count=count, mask=mask) for place in places]
            for (address, storage), new in zip(places[1:], self.rule(factors, *old), strict=True):
                b.store(address, new, storage, count=count, mask=mask)

        if lanes * size < CACHE_LINE or self.width < _ALIGN_FROM * lanes:
            self._across_row(b, update, unrolled)
            return
        # Start at the cache line in which the row does: stores across two lines take much longer.
        early, whole = rows[0] % CACHE_LINE // size, self.width // lanes * lanes
        update(-early, mask=~b.first(early, self.dtype))
        for column in _columns(b, lanes, whole, lanes, unrolled):
            update(column - early)
        for first in range(whole, self.width + lanes - 1, lanes):
            with b.if_(early > first - self.width):
                update(first - early, early + (self.width - first))

    def _sum_chain(self, b: Builder, gradients: Int, links: Int, first: Int) -> None:
        """Leave the sum of a chain's gradients in the scratch. It is compensated, for long chains."""
        size, lanes = ITEMSIZES[self.dtype], self._lanes(b)
        totals, errors = b.scratch, b.scratch + self._row_bytes
        position = b.var(first)

        def load(row: Int, column: Int | int, count: int) -> Vec:
            return b.load(row + column * size, self.dtype, lanes=lanes, count=count)

        def store(column: Int | int, count: int, total: Vec, error: Vec) -> None:
            b.store(totals + column * size, total, count=count)
            b.store(errors + column * size, error, count=count)

        def add(column: Int | int, count: int) -> None:
            terms = (load(row, column, count) for row in (totals, errors, gradient))
            store(column, count, *add_carrying(*terms))

        zero = b.zeros(self.dtype, lanes)
        self._across_row(b, lambda column, count: store(column, count, zero, zero))
        with b.forever():
            gradient = gradients + position * self._row_bytes
            self._across_row(b, add)
            position.set(b.load_int(links + position * 4, "int32") >> 1)
            b.break_if(position == 0)


def _columns(b: Builder, start: int, stop: int, lanes: int, unrolled: int) -> Iterator[Int | int]:
    """Loop over the first column of each vector, or write out up to `unrolled` of them."""
    if stop - start <= unrolled * lanes:
        yield from range(start, stop, lanes)
        return
    with b.loop(start, stop, lanes) as column:
        yield column
