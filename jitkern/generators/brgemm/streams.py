"""Products of few rows by a wide B, which is read once, along its rows. The sums stay in the nearest cache.

Such a product waits for B, and the processor fetches ahead best for a load whose stride never changes.
So each load reads a stream: a long stretch of consecutive rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from jitkern.generators.brgemm.output import Place
from jitkern.generators.brgemm.problem import Cut, Operands, ProductKernel, Run
from jitkern.generators.brgemm.tile import BLOCK_STEPS, Format
from jitkern.generators.kernel import Fixed, Passed
from jitkern.runtime import host
from jitkern.runtime.plan import WORK_PER_THREAD, Plan
from jitkern.runtime.sizes import Dim, ceil_div, larger, round_up, smaller
from jitkern.vector import Builder, Int, select
from jitkern.vector.scalar import known
from jitkern.x86 import Isa

FEWEST_STREAMS, MOST_STREAMS = 4, 8


def _streams(rows: Dim, isa: Isa) -> Dim:
    """Return for how many streams the registers hold an element of each row of A, beside the sums."""
    return smaller((isa.registers - 2) // rows - 1, MOST_STREAMS)


def suits_streams(operands: Operands, format: Format, isa: Isa) -> bool:
    """Tell whether A has few rows, and tiles would skip along a B that is beyond the first-level cache."""
    m, n, k, b, caches = operands.m, operands.n, operands.k, operands.b, host.cache_sizes()
    if format.group > 1 or b.strides[-1] != 1 or m > (isa.registers - 2) // (FEWEST_STREAMS + 1):
        return False
    is_wide = n > (12 if m <= 2 else 8) * format.lanes(isa) and k >= 16 * larger(m, 2)
    return is_wide and k * n * b.itemsize > (caches.l1 if m <= 4 else caches.l2)


def launch_streams(plan: Plan, operands: Operands, format: Format) -> None:
    """Add the kernel."""
    m, n, k, lanes = int(operands.m), operands.n, operands.k, format.lanes(plan.isa)
    vectors, row_bytes = ceil_div(n, lanes), m * plan.isa.vector_bytes
    cost = vectors * (m + 2) * (k + 4) // 10
    threads = larger(smaller(cost // WORK_PER_THREAD, ceil_div(plan.threads, operands.count)), 1)
    groups = round_up(ceil_div(vectors * row_bytes, host.cache_sizes().l2 // 4), threads)
    each = ceil_div(vectors, groups)
    groups = ceil_div(vectors, each)
    problem, cut, columns = operands.problem(exact_rows=True), Cut(Fixed(1), groups), each * lanes
    code = StreamsCode(problem, operands.output, cut, False, format, m, columns)
    code.launch(plan, work=operands.count * groups, cost=operands.count * cost, scratch=2 * each * row_bytes)


@dataclass(frozen=True)
class StreamsCode(ProductKernel):
    """C = A B. A work item is a group of columns. Each vector of them has the sums of all rows together."""

    format: Format
    rows: int
    columns: Passed  # in a group

    def emit(self, b: Builder) -> None:
        k, total, size = self.problem.k, self.format.total, b.isa.vector_bytes
        sum_bytes = self.columns // b.lanes(total) * (self.rows * size)
        with self.runs(b) as run:
            with b.loop(0, k, BLOCK_STEPS) as start:
                sums = b.scratch + select(start > 0, sum_bytes, 0)  # later blocks are added to the first
                with b.loop(sums, sums + sum_bytes, size) as address:
                    b.store(address, b.zeros(total))
                self._add_block(run, sums, start, (k - start).min(BLOCK_STEPS))
                with b.loop(b.scratch, sums, size) as part:
                    b.store(part, b.load(part, total) + b.load(part + sum_bytes, total))
            for column, sums, count in self._vectors(run, b.scratch):
                places = self.places(run, b.int(0), column)
                self.output.store_staged(b, Place(sums, size), total, places, self.rows, [count])

    def _vectors(self, run: Run, origin: Int) -> Iterator[tuple[Int, Int, Int | None]]:
        """Loop over the group's vectors, as first column, address of the sums, and count."""
        b, n = run.group.b, self.problem.n
        lanes, first, sums = b.lanes(self.format.total), run.group * self.columns, b.var(origin)
        end = (first + self.columns).min(n)
        with b.loop(first, end - (lanes - 1), lanes) as column:
            yield column, sums, None
            sums.set(sums + self.rows * b.isa.vector_bytes)
        if known(n % lanes) != 0:
            with b.if_(column < end):
                yield column, sums, n % lanes

    def _add_block(self, run: Run, origin: Int, start: Int, depth: Int) -> None:
        b, streams = start.b, int(_streams(self.rows, start.b.isa))
        length = depth // streams
        with b.loop(start, start + length) as step:
            self._add_steps(run, origin, [step + length * stream for stream in range(streams)])
        with b.loop(start + length * streams, start + depth) as step:
            self._add_steps(run, origin, [step])

    def _add_steps(self, run: Run, origin: Int, steps: list[Int]) -> None:
        b, format, (left, right) = run.group.b, self.format, self.problem.matrices[:2]
        rows = [run.starts[0] + left.row * row for row in range(self.rows)]
        factors = [[format.load_a(row + step * left.column) for row in rows] for step in steps]
        sources = [b.var(run.starts[1] + step * right.row) for step in steps]
        for column, sums, count in self._vectors(run, origin):
            places = [sums + row * b.isa.vector_bytes for row in range(self.rows)]
            totals = [b.load(place, format.total) for place in places]
            for source, xs in zip(sources, factors, strict=True):
                y = format.load_b(source + column * format.column_bytes, count)
                totals = [format.multiply_add(total, x, y) for total, x in zip(totals, xs, strict=True)]
            for place, total in zip(places, totals, strict=True):
                b.store(place, total)
