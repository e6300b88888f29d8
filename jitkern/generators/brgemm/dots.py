"""Products with few rows or few columns, as dot products: the vectors of both A and B lie along k."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import NamedTuple

from jitkern.generators.brgemm.output import ALIASING_STRIDE, Place, each_row
from jitkern.generators.brgemm.problem import SMALL_PRODUCT, Cut, Operands, ProductKernel, Run, steps
from jitkern.generators.brgemm.tile import Format
from jitkern.generators.kernel import Fixed
from jitkern.runtime import host
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import ceil_div, larger, now, smaller
from jitkern.runtime.views import CACHE_LINE, ITEMSIZES
from jitkern.vector import Builder, Int, IntLike, Vec, reduce_each, select, transpose
from jitkern.vector.scalar import known
from jitkern.x86 import Isa

LEAD = 512  # how many bytes ahead a distant stream is fetched


def launch_dots(plan: Plan, operands: Operands, format: Format) -> None:
    """Add a product whose operands have their elements adjacent along k."""
    m, n, k = operands.m, operands.n, operands.k // format.group
    lanes = format.lanes(plan.isa)
    if k <= lanes // 2:  # half vectors cross fewer cache lines, and are sooner summed
        lanes //= 2
    rows, columns = _best_tile(plan.isa, operands, format, lanes)
    by_rows = n == columns or m > n
    tiles = ceil_div(m, rows) if by_rows else ceil_div(n, columns)
    ways = 4 if m * n <= 2 else 2 if m * n <= 4 else 1
    cost = m * n * (k // lanes + 8) // 4 + 1
    streamed, shared = (operands.a, operands.b) if by_rows else (operands.b, operands.a)
    # A copy that was just made lies in one core's cache, from which another would have to fetch it.
    is_fresh = not shared.buffer.is_argument and shared.buffer.data is None and operands.count == 1
    whole = cost < SMALL_PRODUCT + (shared.size * shared.itemsize // 16 if is_fresh else 0)
    cut = Cut(Fixed(1) if tiles == 1 else tiles)
    is_once = n == columns if by_rows else m == rows  # whether `streamed` is read by just one tile
    size, caches, few = larger(m, n) * operands.k * streamed.itemsize, host.cache_sizes(), smaller(m, n)
    waits_on_reads = is_once and few <= 4 and k >= 2 * lanes * few and size > caches.l1
    spread = waits_on_reads and tiles >= (rows if by_rows else columns)
    near = caches.l3 // 4 if spread else 2 * caches.l2 if is_once else caches.l3 // 2
    # The processor follows streams better by itself, unless they crowd one another.
    crowded = streamed.byte_strides[-2 if by_rows else -1] % ALIASING_STRIDE == 0
    distant = size * operands.count > near and (crowded or not spread)
    problem = operands.problem(exact_rows=m == rows)
    code = DotsCode(
        problem, operands.output, cut, whole, format, lanes, rows, columns, ways, by_rows, spread, distant
    )
    code.launch(plan, work=operands.count * (1 if whole else tiles), cost=operands.count * cost)


def _best_tile(isa: Isa, operands: Operands, format: Format, lanes: int) -> tuple[int, int]:
    """Return the rows and columns of the tiles that take the fewest cycles. They do not change the sums."""
    m, n, vectors = now(operands.m), now(operands.n), ceil_div(now(operands.k), lanes * format.group)

    def cycles(tile: tuple[int, int]) -> float:
        rows, columns = tile
        loads = rows + columns
        step = max(rows * columns / 2, loads, 4) + loads / 4  # 4 is the latency of a multiply-add
        each = vectors * step + rows * (1.5 * columns + 3) + 4
        streams = rows == m or columns == n  # so the other operand is read just once
        return ceil_div(m, rows) * ceil_div(n, columns) * each * (0.85 if streams else 1)

    widest = min(lanes, 12 if n <= 12 else 8)
    parts = 1 if format.is_native(isa) else 2  # the registers that a vector of A or B takes
    # Each tile of rows reads B again. Beyond L1, a whole cache line of it takes as long as 4 multiply-adds.
    is_b_far = n * now(operands.k) * operands.b.itemsize > host.cache_sizes().l1
    lowest = 4 if is_b_far and isa.vector_bytes == CACHE_LINE and m > 8 * n else 1
    heights = range(lowest, smaller(operands.m, 6) + 1)
    tiles = itertools.product(heights, range(1, smaller(operands.n, widest) + 1))
    return min((x for x in tiles if x[0] * (x[1] + parts) + 3 * parts - 2 <= isa.registers), key=cycles)


class _Lines(NamedTuple):
    """The rows, or the columns, of a tile."""

    first: Int
    offsets: Sequence[IntLike]

    @classmethod
    def near(cls, first: Int, end: Int, count: int) -> "_Lines":
        """Return `count` lines from `first` on, or else the last so many."""
        return cls(first.min(end - count), range(count))

    @classmethod
    def spread(cls, first: Int, end: Int, count: int) -> "_Lines":
        """Return a line from each of `count` equal streams, of which the last reaches back."""
        length = (end + (count - 1)) // count
        return cls(first, [*(length * stream for stream in range(count - 1)), end - length])

    def starts(self, origin: Int, stride: Int) -> list[Int]:
        """Return the address of each line."""
        return [*map(Place(origin + self.first * stride, stride).row, self.offsets)]


@dataclass(frozen=True)
class DotsCode(ProductKernel):
    """C = A B by tiles of dot products. A tile that would pass an end reaches back instead."""

    format: Format
    lanes: int
    rows: int
    columns: int
    ways: int  # the sets of sums that take turns, so that a small tile does not wait on itself
    by_rows: bool  # whether a work item is a tile's rows, and not its columns
    spread: bool  # whether those lie far apart, so that each load goes on along a stream from tile to tile
    distant: bool  # whether to prefetch them

    def emit(self, b: Builder) -> None:
        sides = [(self.problem.m, self.rows), (self.problem.n, self.columns)]
        (end, count), (inner_end, inner_count) = sides if self.by_rows else sides[::-1]
        with self.runs(b) as run:
            if self.spread and not self.by_rows:
                self._spread_columns(run)
                return
            with steps(b, run.first, run.stop, 1) as tile, steps(b, 0, inner_end, inner_count) as inner:
                outer = (
                    _Lines.spread(tile, end, count) if self.spread else _Lines.near(tile * count, end, count)
                )
                lines = outer, _Lines.near(inner, inner_end, inner_count)
                rows, columns = lines if self.by_rows else lines[::-1]
                totals, places = self._tile(run, rows, columns), self.places(run, rows.first, columns.first)
                for row, sums in zip(rows.offsets, totals, strict=True):
                    self.output.store(b, [sums], [place.row(row) for place in places], [self.columns])

    def _spread_columns(self, run: Run) -> None:
        """Take as many tiles as there are lanes, and transpose their sums to get adjacent columns."""
        b, n, total, size = run.first.b, self.problem.n, self.format.total, run.first.b.isa.vector_bytes
        lanes, length = b.lanes(total), (n + (self.columns - 1)) // self.columns
        staged = Place(b.buffer(lanes * self.rows * size), self.rows * size)
        with b.loop(run.first, run.stop, lanes) as first:
            tiles = (run.stop - first).min(lanes)
            with b.loop(tiles) as tile:
                columns = _Lines.spread(first + tile, n, self.columns)
                for row, sums in enumerate(self._tile(run, _Lines(b.int(0), range(self.rows)), columns)):
                    b.store(staged.row(tile) + row * size, sums)
            with each_row(b, [Place(staged.address, size)], self.rows) as (row_start,):
                addresses = [*map(Place(row_start, staged.stride).row, range(lanes))]
                streams = transpose([b.load(address, total) for address in addresses])
                for address, sums in zip(addresses, streams[: self.columns], strict=False):
                    b.store(address, sums)
            with b.loop(self.columns) as stream:
                places = self.places(run, b.int(0), first + (stream * length).min(n - length))
                source = Place(staged.row(stream), size)
                self.output.store_staged(b, source, total, places, self.rows, [tiles])

    def _tile(self, run: Run, rows: _Lines, columns: _Lines) -> list[Vec]:
        """Return, for each row, its dot products with the columns."""
        left, right = self.problem.matrices[:2]
        sums = self._sums(rows.starts(run.starts[0], left.row), columns.starts(run.starts[1], right.column))
        return [reduce_each(vectors, "sum") for vectors in sums]

    def _sums(self, rows: Sequence[Int], columns: Sequence[Int]) -> list[list[Vec]]:
        """Return, for each row and column, a vector whose lanes add up to their dot product."""
        b, format, total, lanes = rows[0].b, self.format, self.format.total, self.lanes
        depth = self.problem.k // format.group
        a_storage, b_storage = (format.a, format.b) if format.group == 1 else ("int32", "int32")
        copies = [[[b.var(b.zeros(total, lanes)) for _ in columns] for _ in rows] for _ in range(self.ways)]
        streams = [] if not self.distant else rows if self.by_rows else columns
        streamed_bytes = ITEMSIZES[a_storage if self.by_rows else b_storage]
        row_bytes = depth * streamed_bytes
        # Short rows are fetched at least a tile ahead.
        lead = select(row_bytes < 16 * LEAD, row_bytes * len(streams), 0).max(4 * LEAD)

        def step(totals: list[list[Vec]], at: Int, count: IntLike | None = None) -> None:
            def load(start: Int, storage: str) -> Vec:
                return b.load(start + at * ITEMSIZES[storage], storage, total, lanes=lanes, count=count)

            for start in streams:
                b.prefetch(start + at * streamed_bytes + (LEAD if self.spread else lead))
            xs = [load(row, a_storage) for row in rows]
            for index, column in enumerate(columns):
                y = load(column, b_storage)
                for x, sums in zip(xs, totals, strict=True):
                    sums[index].set(format.multiply_add(sums[index], x, y))

        rounds, vectors = depth & -(self.ways * lanes), depth & -lanes
        with steps(b, 0, rounds, self.ways * lanes) as at:
            for way, totals in enumerate(copies):
                step(totals, at + way * lanes)
        if self.ways > 1:
            with steps(b, rounds, vectors, lanes) as at:
                step(copies[0], at)
        if known(depth % lanes) != 0:
            step(copies[-1], vectors, depth % lanes)
        return [[reduce(add, sums) for sums in zip(*row, strict=True)] for row in zip(*copies, strict=True)]
