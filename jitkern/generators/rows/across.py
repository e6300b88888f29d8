"""Vectors that run across the rows."""

from __future__ import annotations

from jitkern.generators.rows.elements import Elements
from jitkern.generators.rows.folds import accumulators
from jitkern.generators.rows.layout import Layout, Run
from jitkern.generators.rows.operands import Known, Pointers, Span
from jitkern.generators.rows.phases import Phase
from jitkern.generators.rows.words import evaluate_words, has_narrow_extreme, result_dtypes, word_size
from jitkern.vector import Int, IntLike, Vec


class Across(Layout):
    """Each lane holds a row, so folds work lane by lane. Without inner axes, this is a flat map."""

    def run(self, pointers: Pointers, count: Int) -> None:
        if self.code.width:
            self._in_strips(pointers, count)
            return
        phases, rows = self.code.phases, self.rows
        flat = rows == self.last
        fixed = self.hoisted(phases[0], pointers, rows) if flat else {}

        def step(position: IntLike, span: Span) -> None:
            here = self.memory.moved(pointers, rows, position, cached=0)
            if flat:
                self.evaluate(phases[0], here, span, fixed)
            else:
                self.tile(here, span)

        cost = sum(phase.cost for phase in phases)
        run = self.run_of(phases[0], step, pointers, rows, count) if flat else Run(step, cost, count, None)
        self.sweep([run], rows)

    def _in_strips(self, pointers: Pointers, count: Int) -> None:
        """Take `width` rows at a time. The last strip overlaps the one before, and stores the same bits."""
        code, size = self.code, self.memory.sizes[self.rows]
        span = Span(self.rows, code.unroll, size - (code.width - self.lanes) if code.ragged else None)
        with self.b.loop(0, count, code.width) as first:
            start = 0 if code.ragged else first.min(count - code.width)
            self.tile(self.memory.moved(pointers, self.rows, start, cached=0), span)

    def on_elements(self, phase: Phase, pointers: Pointers, span: Span, known: Known) -> Known:
        fills = span.vectors * self.lanes % self.b.isa.vector_bytes == 0
        if span.tail is None and fills and has_narrow_extreme(phase, self.code.operands, self.rows):
            return self._narrow_extreme(phase, pointers, span, known)
        totals = accumulators(self.b, phase.folds, self.lanes, span.vectors, self.code.blocked)
        with self.nested([pointers]) as (line,):
            fixed = known | self.hoisted(phase, line, self.last, span)
            with self.in_blocks(self.memory.sizes[self.last], 1, list(totals.values())) as position:
                here = self.memory.moved(line, self.last, position)
                for port, vectors in self.evaluate(phase, here, span, fixed).items():
                    totals[port].add(vectors, position)
        return {port: total.results() for port, total in totals.items()}

    def _narrow_extreme(self, phase: Phase, pointers: Pointers, span: Span, known: Known) -> Known:
        """Fold small elements as memory holds them, and widen only the results."""
        b, (port,), size = self.b, phase.folds, word_size(phase, self.code.operands, self.rows)
        (dtype,) = result_dtypes(phase, self.code.operands, self.rows)
        kind, length = Elements(b, dtype, size), span.vectors * self.lanes * size
        places, buffer = range(0, length, b.isa.vector_bytes), b.buffer(length)

        def strip(start: Pointers) -> list[Vec]:
            return [evaluate_words(self.memory, phase, start, self.rows, known, at)[0] for at in places]

        running = [b.var(x) for x in strip(pointers)]  # to take these twice does no harm
        with self.nested([pointers]) as (line,), b.loop(self.memory.sizes[self.last]) as position:
            for total, x in zip(running, strip(self.memory.moved(line, self.last, position)), strict=True):
                total.set(kind.do(port.fold, total, x))
        for at, total in zip(places, running, strict=True):
            b.store(buffer + at, total)
        starts = range(0, length, self.lanes * size)
        return {port: [b.load(buffer + at, kind.storage, lanes=self.lanes) for at in starts]}


class Bytes(Layout):
    """A flat map that only copies needs no vectors."""

    def run(self, pointers: Pointers, count: Int) -> None:
        phase, size = self.code.phases[0], count * self.code.operands[0].itemsize
        self.b.copy_bytes(pointers[phase.targets[0].place], pointers[phase.sources[0].place], size)
