"""Several narrow rows in each vector."""

from __future__ import annotations

from collections.abc import Iterator

from jitkern.generators.rows.folds import accumulators, tree
from jitkern.generators.rows.layout import Layout
from jitkern.generators.rows.operands import STILL, Known, Pointers, Span
from jitkern.generators.rows.phases import Phase, Port
from jitkern.runtime.sizes import ceil_div
from jitkern.runtime.views import CACHE_LINE
from jitkern.vector import Int, Mask, Vec, deinterleave, permute, permute2


class Packed(Layout):
    """Narrow rows lie end to end in vectors, as in memory: `width` vectors hold `lanes` rows."""

    def run(self, pointers: Pointers, count: Int) -> None:
        columns = {port: self._repeated(port, pointers) for port in self.columns}
        with self.b.loop(0, count, self.lanes) as first:
            self._elements = columns | self.scalars  # and what this tile has loaded or cached
            self._rows = (count - first).min(self.lanes)
            self.tile(self.memory.moved(pointers, self.rows, first, cached=0), Span(self.rows, 1, self._rows))

    def on_elements(self, phase: Phase, pointers: Pointers, span: Span, known: Known) -> Known:
        for port in phase.sources:
            if port in self._elements:
                continue
            if port.carried or self.code.operands[port.place].steps[-1] == STILL:
                (rows,) = known.get(port) or self.memory.read(port, pointers, span)
                self._elements[port] = [permute(rows, row) for row, _ in self._positions()]
            else:
                self._elements[port] = self._read(port, pointers)
        self.prefetch(phase, pointers, Span(self.last, self.code.width))
        results = self.computed(phase, [self._elements[port] for port in phase.sources], self.code.width)
        folded = {}
        for port, *values in zip(phase.targets, *results, strict=True):
            if port.fold:
                folded[port] = [self._fold(port, [self.memory.vector(x, port.dtype) for x in values])]
            elif self.code.operands[port.place].cache:
                self._elements[port] = [self.memory.vector(x, port.dtype) for x in values]
            else:
                self._write(port, pointers, values, self.code.stream and port == phase.targets[0])
        return folded

    def _positions(self) -> Iterator[tuple[list[int], list[int]]]:
        """Yield, for each vector of a tile, the row and the column of its lanes."""
        width = self.code.width
        for start in range(0, width * self.lanes, self.lanes):
            elements = range(start, start + self.lanes)
            yield [i // width for i in elements], [i % width for i in elements]

    def _repeated(self, port: Port, pointers: Pointers) -> list[Vec]:
        """Return an operand that is the same in every row, laid out as the rows are."""
        width, lanes = self.code.width, self.lanes
        row = self.memory.read(port, pointers, Span(self.last, ceil_div(width, lanes), width % lanes))
        return [permute2(row[0], row[-1], column) for _, column in self._positions()]

    def _masked(self, pointers: Pointers) -> Iterator[tuple[Pointers, Span]]:
        """Yield each vector of a tile, with as many lanes as its rows fill."""
        elements = self._rows * self.code.width
        for start in range(0, self.code.width * self.lanes, self.lanes):
            yield self.memory.moved(pointers, self.last, start), Span(self.last, 1, elements - start)

    def _read(self, port: Port, pointers: Pointers) -> list[Vec]:
        b, whole = self.b, Span(self.last, self.code.width)
        vectors = [b.var(b.zeros(port.dtype, self.lanes)) for _ in range(whole.vectors)]
        with b.if_(self._rows < self.lanes, rare=True):
            for vector, place in zip(vectors, self._masked(pointers), strict=True):
                vector.set(*self.memory.read(port, *place))
        with b.else_():
            for vector, loaded in zip(vectors, self.memory.read(port, pointers, whole), strict=True):
                vector.set(loaded)
        return vectors

    def _write(self, port: Port, pointers: Pointers, values: list[Vec | Mask], stream: bool) -> None:
        b = self.b
        cannot_stream = stream and pointers[port.place] & (CACHE_LINE - 1) != 0
        with b.if_((self._rows < self.lanes) | cannot_stream, rare=True):
            for value, place in zip(values, self._masked(pointers), strict=True):
                self.memory.write(port, *place, [value])
        with b.else_():
            self.memory.write(port, pointers, Span(self.last, len(values), stream=stream), values)

    def _fold(self, port: Port, vectors: list[Vec]) -> Vec:
        if port.fold == "argmax":
            total = accumulators(self.b, [port], self.lanes, 1)[port]
            for position, column in enumerate(deinterleave(*vectors)):
                total.add([column], position)
            return total.results()[0]
        while len(vectors) % 2 == 0:  # neighbours are in one row, and combining them halves the shuffles
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [tree(port.fold, deinterleave(*pair)) for pair in pairs]
        return tree(port.fold, deinterleave(*vectors))
