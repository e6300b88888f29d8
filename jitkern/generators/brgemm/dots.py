"""Products with few rows or few columns, as dot products: the vectors of both A and B lie along k."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from jitkern.generators.brgemm.output import Output, Place
from jitkern.generators.brgemm.problem import Problem, Run, bind, least, output_places, products, runs, steps
from jitkern.generators.brgemm.tile import Format
from jitkern.generators.jitcode import JitCode
from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Builder, Int, IntLike, Vec, fma, reduce_each
from jitkern.vector.scalar import known

INDEPENDENT_SUMS = 8  # enough to hide the latency of an FMA


@dataclass(frozen=True)
class DotsCode(JitCode):
    """C = A B by tiles of dot products. A tile that would pass an end reaches back instead."""

    problem: Problem
    format: Format
    output: Output
    rows: int
    columns: int
    by_rows: bool  # whether a work item is a tile's rows, and not its columns
    whole: bool  # whether a work item is a whole product

    def gen_code(self, b: Builder) -> None:
        problem = bind(b, self.problem)
        cuts = [(problem.m, self.rows), (problem.n, self.columns)]
        (outer_end, outer_step), (inner_end, inner_step) = cuts if self.by_rows else cuts[::-1]
        tiles = (outer_end + (outer_step - 1)) // outer_step
        with (
            products(b, problem, tiles) if self.whole else runs(b, problem, b.int(1), tiles, b.int(1)) as run
        ):
            stop = outer_end if self.whole else run.stop * outer_step
            with (
                steps(b, run.first * outer_step, stop, outer_step) as outer,
                steps(b, 0, inner_end, inner_step) as inner,
            ):
                corner = least(outer, outer_end - outer_step), least(inner, inner_end - inner_step)
                self._tile(problem, run, *(corner if self.by_rows else corner[::-1]))

    def _tile(self, problem: Problem, run: Run, row: Int, column: Int) -> None:
        b, (left, right) = row.b, problem.matrices[:2]
        rows = Place(run.starts[0] + row * left.row, left.row)
        columns = Place(run.starts[1] + column * right.column, right.column)
        totals = self._sums(
            [rows.row(index) for index in range(self.rows)],
            [columns.row(index) for index in range(self.columns)],
            problem.k,
        )
        places = output_places(problem, self.output, run, row, column)
        count = None if self.columns == b.lanes(self.format.total) else self.columns
        for index, vectors in enumerate(totals):
            sums = reduce_each(vectors, "sum")
            self.output.store(b, [sums], [place.row(index) for place in places], [count])

    def _sums(self, rows: Sequence[Int], columns: Sequence[Int], depth: Int) -> list[list[Vec]]:
        """Return, for each row and column, a vector whose lanes add up to their dot product."""
        b, total = depth.b, self.format.total
        lanes = b.lanes(total)
        ways = 1 << max(INDEPENDENT_SUMS // (len(rows) * len(columns)), 1).bit_length() - 1
        copies = [[[b.var(b.zeros(total)) for _ in columns] for _ in rows] for _ in range(ways)]

        def step(totals: list[list[Vec]], at: Int, count: IntLike | None = None) -> None:
            def load(start: Int, storage: str) -> Vec:
                return b.load(start + at * ITEMSIZES[storage], storage, total, count=count)

            xs = [load(row, self.format.a) for row in rows]
            for index, column in enumerate(columns):
                y = load(column, self.format.b)
                for x, sums in zip(xs, totals, strict=True):
                    sums[index].set(fma(x, y, sums[index]))

        rounds, vectors = depth & -(ways * lanes), depth & -lanes
        with b.loop(0, rounds, ways * lanes) as at:
            for way, totals in enumerate(copies):
                step(totals, at + way * lanes)
        if ways > 1:
            with b.loop(rounds, vectors, lanes) as at:
                step(copies[0], at)
        if known(depth % lanes) != 0:
            step(copies[-1], vectors, depth % lanes)
        return [
            [reduce(add, (totals[row][column] for totals in copies)) for column in range(len(columns))]
            for row in range(len(rows))
        ]
