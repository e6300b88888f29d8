"""Products of many short rows by one tiny matrix, such as points by a rotation: several rows to a vector."""

from dataclasses import dataclass

from jitkern.generators.brgemm.output import Output
from jitkern.generators.brgemm.problem import Operands
from jitkern.generators.kernel import Kernel, Passed
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import ceil_div
from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Builder, Int, fma, permute
from jitkern.vector.dtypes import INTEGER


def launch_flat(plan: Plan, operands: Operands) -> None:
    """Add a product of a dense A, whose epilogue's operands are dense or the same for every row."""
    m, n, k, output = operands.m, int(operands.n), int(operands.k), operands.output
    rows = plan.isa.vector_bytes // operands.a.itemsize // max(n, k)
    sources = zip(operands.views[2:], output.column_bytes, strict=True)
    repeated = tuple(step != 0 and x.strides[0] == 0 for x, step in sources)
    code = FlatCode(operands.problem(exact_rows=False), operands.a.dtype, output, n, k, rows, repeated)
    code.launch(plan, work=ceil_div(m, rows), cost=m * (k + 2) // (6 * rows))


@dataclass(frozen=True)
class FlatCode(Kernel):
    """C = A B. A work item is the rows that one vector holds."""

    problem: Passed
    total: str
    output: Output
    n: int
    k: int
    rows: int
    repeated: tuple[bool, ...]  # for C and each operand of the epilogue: whether it is one row, as a bias is

    def emit(self, b: Builder) -> None:
        (left, right, *results), n, k = self.problem.matrices, self.n, self.k
        lanes, size = b.lanes(self.total), ITEMSIZES[self.total]
        columns = [lane % n for lane in range(lanes)]
        firsts = [min(lane // n, self.rows - 1) * k for lane in range(lanes)]
        offsets = b.vector(columns, INTEGER[size]) * b.full(right.column, INTEGER[size])
        factors = [
            b.gather(right.address + right.row * step, offsets, self.total, scale=1) for step in range(k)
        ]
        origins = [matrix.address for matrix in results]
        for position, repeated in enumerate(self.repeated):
            if repeated:
                row = b.load(origins[position], self.total, count=n)
                origins[position] = b.buffer(lanes * size)
                b.store(origins[position], permute(row, columns))

        def multiply(row: Int, count: Int) -> None:
            x = b.load(left.address + row * left.row, self.total, count=count * k)
            total = b.zeros(self.total)
            for step, factor in enumerate(factors):
                total = fma(permute(x, [first + step for first in firsts]), factor, total)
            starts = [origin + row * matrix.row for origin, matrix in zip(origins, results, strict=True)]
            self.output.store(b, [total], starts, [count * n])

        end = (b.end * self.rows).min(self.problem.m)
        with b.loop(b.begin * self.rows, end - (self.rows - 1), self.rows) as first:
            multiply(first, b.int(self.rows))
        with b.if_(first < end):
            multiply(first, end - first)
