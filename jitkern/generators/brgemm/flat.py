"""Products of many short rows by a tiny matrix, such as points by a rotation: several rows to a vector."""

from collections.abc import Callable
from dataclasses import dataclass

from jitkern.generators.brgemm.output import Place
from jitkern.generators.brgemm.problem import Cut, Operands, ProductKernel
from jitkern.generators.brgemm.tile import Format
from jitkern.runtime import host
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import ceil_div
from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Builder, Int, Vec, deinterleave, interleave, permute
from jitkern.vector.dtypes import INTEGER


def launch_flat(plan: Plan, operands: Operands) -> None:
    """Add a product of a dense or transposed A. The epilogue's operands are dense, or alike in every row."""
    n, k, output, total = int(operands.n), int(operands.k), operands.output, operands.a.dtype
    lanes = plan.isa.vector_bytes // ITEMSIZES[total]
    transposed = operands.a.strides[-2] == 1 != k
    # Interleaving many columns takes too many shuffles, but masked moves are slow beyond the cache.
    is_quick = (k == n and lanes % n == 0) or operands.c.size * ITEMSIZES[total] < host.cache_sizes().l2
    rows = lanes // n if is_quick and max(k, 3) <= n and operands.count == 1 and not transposed else lanes
    sources = zip(operands.views[2:], output.column_bytes, strict=True)
    repeated = tuple(step != 0 and x.strides[-2] == 0 for x, step in sources)
    problem, tiles = operands.problem(exact_rows=False), ceil_div(operands.m, rows)
    code = FlatCode(problem, output, Cut(tiles), False, total, n, k, transposed, rows, repeated)
    cost = operands.count * operands.m * (n + 1) * (k + 1) // (6 * lanes)
    code.launch(plan, work=operands.count * tiles, cost=cost)


@dataclass(frozen=True)
class FlatCode(ProductKernel):
    """C = A B. A work item is `rows` rows, of which the last reach back."""

    total: str
    n: int
    k: int
    transposed: bool  # whether the columns of A, and not its rows, are runs of adjacent elements
    rows: int  # one for each lane, or as many as one vector of C holds
    repeated: tuple[bool, ...]  # for C and each operand of the epilogue: whether it is one row, as a bias is

    def emit(self, b: Builder) -> None:
        (left, right, *results), rows, lanes = self.problem.matrices, self.rows, b.lanes(self.total)
        with self.runs(b) as run:
            method = self._in_columns if rows == lanes else self._in_one_vector
            multiply = method(Place(run.starts[1], right.row), right.column)
            origins = [
                self._repeat(x) if once else x for x, once in zip(run.starts[2:], self.repeated, strict=True)
            ]
            done, end = b.var(run.first * rows), (run.stop * rows).min(self.problem.m)
            with b.while_(lambda: done < end):  # a second time if the last rows reach back
                with b.loop(done.min(end - rows), end - (rows - 1), rows) as row:
                    sums = multiply(run.starts[0] + row * left.row)
                    starts = [start + row * x.row for start, x in zip(origins, results, strict=True)]
                    self.output.store(b, sums, starts, [rows * self.n] * len(sums))
                done.set(row)

    def _in_columns(self, right: Place, column_bytes: Int) -> Callable[[Int], list[Vec]]:
        """Load B, and return a function that multiplies the rows at an address, with a row to each lane."""
        b, total = column_bytes.b, self.total
        columns = [Place(right.address + column_bytes * column, right.stride) for column in range(self.n)]
        factors = [[b.broadcast(column.row(step), total) for column in columns] for step in range(self.k)]

        def multiply(source: Int) -> list[Vec]:
            vectors = Place(
                source, self.problem.matrices[0].column if self.transposed else b.isa.vector_bytes
            )
            xs = [b.load(vectors.row(step), total) for step in range(self.k)]
            xs = xs if self.transposed else deinterleave(*xs)
            sums = [b.zeros(total)] * self.n
            for x, ys in zip(xs, factors, strict=True):
                sums = [Format(total, total).multiply_add(old, x, y) for y, old in zip(ys, sums, strict=True)]
            return interleave(*sums)

        return multiply

    def _in_one_vector(self, right: Place, column_bytes: Int) -> Callable[[Int], list[Vec]]:
        """Do the same with an element of C to each lane."""
        b, total, integers = column_bytes.b, self.total, INTEGER[ITEMSIZES[self.total]]
        lanes = range(b.lanes(total))
        offsets = b.vector([lane % self.n for lane in lanes], integers) * b.full(column_bytes, integers)
        factors = [b.gather(right.row(step), offsets, total, scale=1) for step in range(self.k)]
        firsts = [min(lane // self.n, self.rows - 1) * self.k for lane in lanes]

        def multiply(source: Int) -> list[Vec]:
            x, sums = b.load(source, total, count=self.rows * self.k), b.zeros(total)
            for step, y in enumerate(factors):
                sums = Format(total, total).multiply_add(
                    sums, permute(x, [first + step for first in firsts]), y
                )
            return [sums]

        return multiply

    def _repeat(self, row: Int) -> Int:
        """Return the address of a copy of an operand's one row for each of the rows."""
        b, row_bytes = row.b, self.n * ITEMSIZES[self.total]
        values, copies = b.load(row, self.total, count=self.n), b.buffer((self.n + 1) * b.isa.vector_bytes)
        for index in range(self.rows):
            b.store(copies + index * row_bytes, values)
        return copies
