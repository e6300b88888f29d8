"""Folds of bools, which end at the first element that decides them."""

from __future__ import annotations

from jitkern.generators.rows.along import Along
from jitkern.generators.rows.folds import tree
from jitkern.generators.rows.layout import UNROLL
from jitkern.generators.rows.operands import Known, Pointers, Span
from jitkern.generators.rows.phases import Phase
from jitkern.generators.rows.words import run_words, word_size
from jitkern.vector import Int, IntLike, select


class Search(Along):
    """Looks along each row, of at least one vector, for a true element; or for a minimum, a false one."""

    def on_elements(self, phase: Phase, pointers: Pointers, span: Span, known: Known) -> Known:
        b, (port,), results = self.b, phase.folds, self.b.buffer(4 * self.lanes)
        assert span.tail is not None
        with b.loop(span.tail) as row:
            found = self._first(phase, self.memory.moved(pointers, self.rows, row))
            b.store_int(results + row * 4, found, "int32")
        positions = b.load(results, "int32", lanes=self.lanes)
        if port.fold == "argmax":
            return {port: [positions.max(0)]}
        truths = positions < 0 if port.fold == "min" else positions >= 0
        return {port: [self.memory.vector(truths, port.dtype)]}

    def _first(self, phase: Phase, line: Pointers) -> Int:
        """Return the position of a row's first hit, or -1."""
        b, (port,), length = self.b, phase.folds, self.memory.sizes[self.last]
        known = self.hoisted(phase, line, self.last)

        def hits(start: IntLike, vectors: int) -> Int:
            here = self.memory.moved(line, self.last, start), Span(self.last, vectors), known
            values = (run_words(self.memory, phase, *here) or self.evaluate(phase, *here))[port]
            return (tree("min", values) == 0 if port.fold == "min" else tree("max", values) != 0).bits()

        bits, start = b.var(hits(0, 1)), b.var(0)
        with b.if_(bits == 0):
            # Ever shorter steps close in on it. They are aligned, but for those at the ends, which overlap.
            position = -(line[0] & (b.isa.vector_bytes - 1)) // self.code.operands[0].itemsize
            for vectors in (32, 16, 1) if word_size(phase, self.code.operands, self.last) else (UNROLL, 1):
                step = vectors * self.lanes
                first = position.max(self.lanes) if vectors == 1 else position
                with b.loop(first, select(length >= step, length, first), step) as position:
                    start.set(position.max(0).min(length - step))
                    bits.set(hits(start, vectors))
                    b.break_if(bits != 0)
        return select(bits == 0, -1, start + b.raw("tzcnt", bits, like=bits))
