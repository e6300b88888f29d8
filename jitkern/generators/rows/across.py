"""Vectors that run across the rows."""

from __future__ import annotations

from jitkern.generators.rows.layout import SUM_BLOCK, Layout, Span
from jitkern.generators.rows.operands import Pointers
from jitkern.generators.rows.phases import Phase
from jitkern.vector import Int, IntLike


class Across(Layout):
    """Each lane holds a row, so folds work lane by lane. Without inner axes, this is a flat map."""

    def run(self, pointers: Pointers, start: Int, stop: Int) -> None:
        first, rows = self.code.phases[0], self.rows
        flat = len(self.code.phases) == 1 and rows == self.last and not first.folds
        head = (
            self.head(first, self.memory.moved(pointers, rows, start), rows, stop - start) if flat else None
        )
        fixed = self.hoisted(first, pointers, rows) if flat else {}

        def step(position: Int, span: Span) -> None:
            if flat:
                here = self.memory.moved(pointers, rows, position)
                self.evaluate(first, here, span, lambda port, _: fixed.get(port))
            else:
                self.tile(pointers, position, span)

        self.sweep(self.code.phases, rows, start, stop, head, step)

    def on_elements(self, phase: Phase, pointers: Pointers, span: Span) -> None:
        totals = self.accumulators(phase, span.vectors)

        def step(here: Pointers, position: IntLike) -> None:
            for port, vectors in self.evaluate(phase, here, span, self.row_value).items():
                totals[port].add(vectors, position)

        if self.rows == self.last:
            step(pointers, 0)
        else:
            with (
                self.nested(pointers, range(self.rows + 1, self.last)) as line,
                self.blocks(totals, SUM_BLOCK) as (start, stop),
                self.b.loop(start, stop) as position,
            ):
                step(self.memory.moved(line, self.last, position), position)
        for port, total in totals.items():
            self.deliver(port, total.results(), pointers, span)
