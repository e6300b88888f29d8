"""Products of many short rows by one tiny matrix, such as points by a rotation: several rows to a vector."""

from dataclasses import dataclass

from jitkern.generators.brgemm.output import Output
from jitkern.generators.brgemm.problem import Problem, bind
from jitkern.generators.jitcode import JitCode
from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Builder, Int, fma, permute
from jitkern.vector.dtypes import INTEGER


@dataclass(frozen=True)
class FlatCode(JitCode):
    """C = A B for a dense A and C. A work item is the rows that one vector holds."""

    problem: Problem
    total: str
    output: Output
    n: int
    k: int
    rows: int
    repeated: tuple[bool, ...]  # for each operand of the epilogue: whether it is one row, such as a bias

    def gen_code(self, b: Builder) -> None:
        problem, n, k = bind(b, self.problem), self.n, self.k
        left, right, *results = problem.matrices
        lanes, size = b.lanes(self.total), ITEMSIZES[self.total]
        columns = [lane % n for lane in range(lanes)]
        firsts = [min(lane // n, self.rows - 1) * k for lane in range(lanes)]
        offsets = b.vector(columns, INTEGER[size]) * b.full(right.column, INTEGER[size])
        factors = [
            b.gather(right.address + right.row * step, offsets, self.total, scale=1) for step in range(k)
        ]
        origins = [matrix.address for matrix in results]
        for position, repeated in enumerate(self.repeated, start=1):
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

        end = (b.end * self.rows).min(problem.m)
        with b.loop(b.begin * self.rows, end - (self.rows - 1), self.rows) as first:
            multiply(first, b.int(self.rows))
        with b.if_(first < end):
            multiply(first, end - first)
