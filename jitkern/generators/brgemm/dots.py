"""Products with few rows or few columns, as dot products: the vectors of both A and B lie along k."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from jitkern.generators.brgemm.output import Place
from jitkern.generators.brgemm.problem import SMALL_PRODUCT, Cut, Operands, ProductKernel, Run, steps
from jitkern.generators.brgemm.tile import INDEPENDENT_SUMS, Format
from jitkern.generators.kernel import Fixed
from jitkern.runtime import host
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import ceil_div, now, smaller
from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Builder, Int, IntLike, Vec, fma, reduce_each, select
from jitkern.vector.scalar import known
from jitkern.x86 import Isa

LEAD = 512  # how many bytes ahead a long row is fetched; short ones at least a tile ahead


def launch_dots(plan: Plan, operands: Operands) -> None:
    """Add a product whose operands have their elements adjacent along k."""
    m, n, k, format = operands.m, operands.n, operands.k, Format(operands.a.dtype, operands.b.dtype)
    lanes = format.lanes(plan.isa)
    rows, columns = _best_tile(plan.isa, operands, lanes)
    by_rows = n == columns or m > n
    tiles = ceil_div(m, rows) if by_rows else ceil_div(n, columns)
    ways = INDEPENDENT_SUMS if m * n == 1 else 4 if m * n == 2 else 2 if m * n <= 4 else 1
    cost = m * n * (k // lanes + 8) // 4 + 1
    streamed, shared = (operands.a, operands.b) if by_rows else (operands.b, operands.a)
    # A copy that was just made lies in one core's cache, from which another would have to fetch it.
    is_fresh = not shared.buffer.is_argument and shared.buffer.data is None and operands.count == 1
    whole = cost < SMALL_PRODUCT + (shared.size * shared.itemsize // 16 if is_fresh else 0)
    cut = Cut(Fixed(1) if tiles == 1 else tiles)
    # Fetching ahead pays for an operand that is read just once, from beyond the second-level cache.
    is_once = n == columns if by_rows else m == rows
    distant = is_once and not whole and streamed.size * streamed.itemsize > 2 * host.cache_sizes().l2
    problem = operands.problem(exact_rows=m == rows)
    code = DotsCode(problem, operands.output, cut, whole, format, rows, columns, ways, by_rows, distant)
    code.launch(plan, work=operands.count * (1 if whole else tiles), cost=operands.count * cost)


def _best_tile(isa: Isa, operands: Operands, lanes: int) -> tuple[int, int]:
    """Return the rows and columns of the tiles that take the fewest cycles. They do not change the sums."""
    m, n, vectors = now(operands.m), now(operands.n), ceil_div(now(operands.k), lanes)

    def cycles(tile: tuple[int, int]) -> float:
        rows, columns = tile
        loads = rows + columns
        step = max(rows * columns / 2, loads, 4) + loads / 4  # 4 is the latency of a multiply-add
        each = vectors * step + rows * (1.5 * columns + 3) + 4
        streams = rows == m or columns == n  # so the other operand is read just once
        return ceil_div(m, rows) * ceil_div(n, columns) * each * (0.85 if streams else 1)

    widest = min(lanes, 12 if n <= 12 else 8)
    tiles = itertools.product(range(1, smaller(operands.m, 6) + 1), range(1, smaller(operands.n, widest) + 1))
    return min((x for x in tiles if x[0] * (x[1] + 1) < isa.registers), key=cycles)


@dataclass(frozen=True)
class DotsCode(ProductKernel):
    """C = A B by tiles of dot products. A tile that would pass an end reaches back instead."""

    format: Format
    rows: int
    columns: int
    ways: int  # the sets of sums that take turns, so that a small tile does not wait on itself
    by_rows: bool  # whether a work item is a tile's rows, and not its columns
    distant: bool  # whether to prefetch those

    def emit(self, b: Builder) -> None:
        sides = [(self.problem.m, self.rows), (self.problem.n, self.columns)]
        (outer_end, outer_step), (inner_end, inner_step) = sides if self.by_rows else sides[::-1]
        with (
            self.runs(b) as run,
            steps(b, run.first * outer_step, run.stop * outer_step, outer_step) as outer,
            steps(b, 0, inner_end, inner_step) as inner,
        ):
            corner = outer.min(outer_end - outer_step), inner.min(inner_end - inner_step)
            self._tile(run, *(corner if self.by_rows else corner[::-1]))

    def _tile(self, run: Run, row: Int, column: Int) -> None:
        b, (left, right) = row.b, self.problem.matrices[:2]
        rows = Place(run.starts[0] + row * left.row, left.row)
        columns = Place(run.starts[1] + column * right.column, right.column)
        totals = self._sums([*map(rows.row, range(self.rows))], [*map(columns.row, range(self.columns))])
        places = self.places(run, row, column)
        for index, vectors in enumerate(totals):
            self.output.store(
                b, [reduce_each(vectors, "sum")], [x.row(index) for x in places], [self.columns]
            )

    def _sums(self, rows: Sequence[Int], columns: Sequence[Int]) -> list[list[Vec]]:
        """Return, for each row and column, a vector whose lanes add up to their dot product."""
        b, depth, total = rows[0].b, self.problem.k, self.format.total
        lanes = b.lanes(total)
        copies = [[[b.var(b.zeros(total)) for _ in columns] for _ in rows] for _ in range(self.ways)]
        streams = [] if not self.distant else rows if self.by_rows else columns
        streamed_bytes = ITEMSIZES[self.format.a if self.by_rows else self.format.b]
        row_bytes = depth * streamed_bytes
        lead = select(row_bytes < 4 * LEAD, (row_bytes * len(streams)).max(4 * LEAD), LEAD)

        def step(totals: list[list[Vec]], at: Int, count: IntLike | None = None) -> None:
            def load(start: Int, storage: str) -> Vec:
                return b.load(start + at * ITEMSIZES[storage], storage, total, count=count)

            for start in streams:
                b.prefetch(start + at * streamed_bytes + lead)
            xs = [load(row, self.format.a) for row in rows]
            for index, column in enumerate(columns):
                y = load(column, self.format.b)
                for x, sums in zip(xs, totals, strict=True):
                    sums[index].set(fma(x, y, sums[index]))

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
