"""Vectors that run along a row."""

from __future__ import annotations

from jitkern.generators.rows.folds import across_lanes
from jitkern.generators.rows.layout import SUM_BLOCK, Layout, Span
from jitkern.generators.rows.operands import Pointers
from jitkern.generators.rows.phases import Phase, Port, ports
from jitkern.runtime.sizes import ceil_div
from jitkern.vector import Int, IntLike, Vec
from jitkern.vector.dtypes import STORAGE


class Along(Layout):
    """Vectors run along a row. Each pass covers a tile of rows, whose row values then share one vector.

    That hides the latency of combining lanes, and does a square root or a division once for all the rows.
    """

    def run(self, pointers: Pointers, start: Int, stop: Int) -> None:
        b, code = self.b, self.code
        self._row = self._whole_row()
        self._columns = {
            port: [self.read(port, pointers, self._row, which) for which in range(self._row.vectors)]
            for port in self.columns()
            if code.width
        }
        if not any(port.carried or port.fold for port in ports(code.phases)):
            with b.loop(start, stop) as row:
                self._pass(code.phases[0], self.memory.moved(pointers, self.rows, row), {})
            return
        with b.loop(start, stop, code.tile) as first:
            count = (stop - first).min(code.tile) if code.tile > 1 else 1
            self.tile(pointers, first, Span(self.rows, 1, count))

    def on_elements(self, phase: Phase, pointers: Pointers, span: Span) -> None:
        b, tile, size = self.b, self.code.tile, self.b.isa.vector_bytes
        given = {port: b.buffer(size) for port in phase.sources if port.carried}
        for port, buffer in given.items():
            b.store(buffer, self.carried[port.place][0])
        partial = {port: b.buffer(size * tile) for port in phase.folds}
        with b.loop(span.lanes(self.lanes)) as row:
            values = {
                port: b.broadcast(buffer + row * STORAGE[port.dtype][0], port.dtype, lanes=self.lanes)
                for port, buffer in given.items()
            }
            merged = self._pass(phase, self.memory.moved(pointers, self.rows, row), values)
            for port, vector in merged.items():
                b.store(partial[port] + row * size, vector)
        for port, vector in merged.items():
            vectors = [
                b.load(partial[port] + row * size, vector.dtype, lanes=self.lanes) for row in range(tile)
            ]
            self.deliver(port, [across_lanes(port.fold, vectors)], pointers, span)

    def _whole_row(self) -> Span:
        """Return the vectors of a row that is short enough to be written out."""
        width, lanes, size = self.code.width, self.lanes, self.memory.sizes[self.last]
        vectors = ceil_div(width, lanes)
        if self.code.ragged:
            return Span(self.last, vectors, self.b.derived(size, "tail", lambda: size - (width - lanes)))
        return Span(self.last, vectors, width % lanes or None)

    def _pass(self, phase: Phase, pointers: Pointers, values: dict[Port, Vec]) -> dict[Port, Vec]:
        """Go over one row. Return, for each fold, a vector whose lanes remain to be combined."""
        b, code, lanes, last = self.b, self.code, self.lanes, self.last
        unroll = self._row.vectors or self.unroll([phase], last)
        only_argmax = all(port.fold == "argmax" for port in phase.folds)  # whose vectors are dear to merge
        totals = self.accumulators(phase, min(unroll, 2) if only_argmax else unroll)
        with self.nested(pointers, range(self.rows + 1, last)) as line:
            fixed = values | self.hoisted(phase, line, last)

            def known(port: Port, which: int) -> Vec | None:
                return self._columns[port][which] if port in self._columns else fixed.get(port)

            def step(position: IntLike, span: Span) -> None:
                here = self.memory.moved(line, last, position)
                for port, vectors in self.evaluate(phase, here, span, known).items():
                    mask = None if span.count is None else b.first(span.count, port.dtype, lanes)
                    totals[port].add(vectors, position, mask)

            if code.width:
                step(0, self._row)
                for total in totals.values():
                    total.flush()
            else:
                with self.blocks(totals, SUM_BLOCK * unroll * lanes) as (start, stop):
                    self.sweep([phase], last, start, stop, self.head(phase, line, last, stop), step)
        return {port: total.merged() for port, total in totals.items()}
