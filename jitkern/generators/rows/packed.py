"""Several narrow rows in each vector."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from jitkern.generators.rows.folds import accumulator, tree
from jitkern.generators.rows.layout import UNROLL, Layout, Span
from jitkern.generators.rows.operands import Pointers
from jitkern.generators.rows.phases import Phase, Port
from jitkern.runtime.sizes import ceil_div
from jitkern.vector import Int, Vec, deinterleave, permute, permute2


class Packed(Layout):
    """Narrow rows lie end to end in vectors, as in memory: `width` vectors hold `lanes` rows."""

    def run(self, pointers: Pointers, start: Int, stop: Int) -> None:
        self._columns = {port: self._repeated(port, pointers) for port in self.columns()}
        with self.b.loop(start, stop, self.lanes) as first:
            self._elements: dict[Port, list[Vec]] = {}  # loaded, or cached, in this tile
            self.tile(pointers, first, Span(self.rows, 1, (stop - first).min(self.lanes)))

    def _positions(self, which: int) -> range:
        return range(which * self.lanes, (which + 1) * self.lanes)

    def _repeated(self, port: Port, pointers: Pointers) -> list[Vec]:
        """Return an operand that is the same in every row, laid out as the rows are."""
        width, lanes = self.code.width, self.lanes
        low = self.memory.load(port, pointers, self.last, 0, width)
        high = self.memory.load(port, pointers, self.last, lanes, width - lanes) if width > lanes else low
        return [permute2(low, high, [i % width for i in self._positions(which)]) for which in range(width)]

    def _read(self, port: Port, pointers: Pointers, span: Span) -> list[Vec]:
        b, width, lanes = self.b, self.code.width, self.lanes
        if port in self.scalars:
            return [self.scalars[port]] * width
        if port in self._columns:
            return self._columns[port]
        if port.carried or not self.memory.moves(port, self.last):
            rows = (
                self.carried[port.place][0]
                if port.carried
                else self.memory.load(port, pointers, self.rows, 0, span.count)
            )
            return [permute(rows, [i // width for i in self._positions(which)]) for which in range(width)]
        vectors = [b.var(b.zeros(port.dtype, lanes)) for _ in range(width)]
        for count in self._counts(span):
            for which, vector in enumerate(vectors):
                vector.set(self.memory.load(port, pointers, self.last, which * lanes, count(which)))
        return vectors

    def _counts(self, span: Span) -> Iterator[Callable[[int], Int | None]]:
        """Generate an access twice: for a whole tile, and for the last one. Yield each vector's lanes."""
        b, rows = self.b, self.b.int(span.lanes(self.lanes))
        with b.if_(rows < self.lanes, rare=True):
            elements = rows * self.code.width
            yield lambda which: elements - which * self.lanes
        with b.else_():
            yield lambda _: None

    def on_elements(self, phase: Phase, pointers: Pointers, span: Span) -> None:
        for port in phase.sources:
            if port not in self._elements:
                self._elements[port] = self._read(port, pointers, span)
        inputs = [self._elements[port] for port in phase.sources]
        self.prefetch(phase, pointers, Span(self.last, self.code.width))
        width, results = self.code.width, []
        batches = ceil_div(width, UNROLL)
        for batch in range(batches):
            chosen = range(batch * width // batches, (batch + 1) * width // batches)
            given = [[vectors[which] for vectors in inputs] for which in chosen]
            results += phase.formula.evaluate_each(self.b, given, self.lanes)
        for port, *values in zip(phase.targets, *results, strict=True):
            if port.fold:
                vectors = [self.memory.vector(value, port.dtype) for value in values]
                self.deliver(port, [self._fold(port, vectors)], pointers, span)
            elif self.code.operands[port.place].cache:
                self._elements[port] = [self.memory.vector(value, port.dtype) for value in values]
            else:
                for count in self._counts(span):
                    for which, value in enumerate(values):
                        self.memory.store(port, pointers, self.last, value, which * self.lanes, count(which))

    def _fold(self, port: Port, vectors: list[Vec]) -> Vec:
        if port.fold == "argmax":
            total = accumulator(self.b, port.fold, port.dtype, self.lanes, count=1, blocked=False)
            for position, column in enumerate(deinterleave(*vectors)):
                total.add([column], position)
            return total.results()[0]
        while len(vectors) % 2 == 0:  # neighbours are in one row, and combining them halves the shuffles
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [tree(port.fold, deinterleave(*pair)) for pair in pairs]
        return tree(port.fold, deinterleave(*vectors))
