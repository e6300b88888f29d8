"""The three ways to put a nest's elements in vectors.

Each kernel's work items run along one kept axis, the "rows". Outer axes pick the item; inner ones are looped
over in full by every pass.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jitkern.generators.rows.folds import Accumulator, accumulator, across_lanes, tree
from jitkern.generators.rows.operands import STILL, UNIT, Operands, Pointers
from jitkern.generators.rows.phases import Phase, Port, ports
from jitkern.vector import (
    Builder,
    Int,
    IntLike,
    Mask,
    Vec,
    deinterleave,
    permute,
    permute2,
    select,
)
from jitkern.vector.dtypes import STORAGE

if TYPE_CHECKING:
    from jitkern.generators.rows.kernel import RowsCode

SUM_BLOCK = 32  # additions to one running sum before it joins its total
PEEL_FROM = 8  # vectors in a run, from which aligning its stores repays a partial vector
CHEAP = 12  # instructions in a step, up to which one more copy of it is worth its code
MAX_UNROLL = 4
PREFETCH_BYTES = 4096


@dataclass(frozen=True)
class Span:
    """Consecutive vectors along an axis. With a `count`, the last has only so many lanes."""

    axis: int
    vectors: int
    count: IntLike | None = None
    stream: bool = False

    def lanes(self, full: int) -> IntLike:
        """Return the lanes of the last vector."""
        return full if self.count is None else self.count

    def count_of(self, which: int) -> IntLike | None:
        """Return the lanes of one of the vectors, or None for all."""
        return self.count if which == self.vectors - 1 else None


Step = Callable[[Int, Span], None]


class Layout:
    """What the layouts share: loops, and the evaluation of a phase on some vectors."""

    def __init__(self, b: Builder, code: RowsCode) -> None:
        self.b, self.code, self.lanes = b, code, code.lanes
        self.memory = Operands(b, code.operands, code.lanes)
        self.rows = code.outer  # the axis
        self.last = len(self.memory.sizes) - 1
        self.scalars = {
            port: self.memory.load(port, self.memory.bases, 0)
            for phase in code.phases
            for port in phase.sources
            if not port.carried and set(code.operands[port.place].steps) == {STILL}
        }

    def run(self, pointers: Pointers, start: Int, stop: Int) -> None:
        """Emit all the phases for rows `start` to `stop`."""
        raise NotImplementedError

    def columns(self) -> list[Port]:
        """Return the operands that differ along the last axis alone, such as a bias."""
        sources = {port for phase in self.code.phases for port in phase.sources if not port.carried}
        moving = lambda port: [i for i in range(self.rows, self.last + 1) if self.memory.moves(port, i)]  # noqa: E731
        return [port for port in sorted(sources) if moving(port) == [self.last]]

    def hoisted(self, phase: Phase, pointers: Pointers, axis: int) -> dict[Port, Vec]:
        """Load the operands that stand still along an axis."""
        still = [port for port in phase.sources if not port.carried and not self.memory.moves(port, axis)]
        return {
            port: self.scalars[port] if port in self.scalars else self.memory.load(port, pointers, axis)
            for port in still
        }

    def evaluate(
        self, phase: Phase, pointers: Pointers, span: Span, known: Callable[[Port, int], Vec | None]
    ) -> list[dict[Port, Vec]]:
        """Evaluate and store a phase on each vector of a span. Return the results that are not stored."""

        def read(port: Port, which: int) -> Vec:
            value, offset = known(port, which), which * self.lanes
            return (
                self.memory.load(port, pointers, span.axis, offset, span.count_of(which))
                if value is None
                else value
            )

        self.prefetch(phase, pointers, span)
        inputs = [[read(port, which) for port in phase.sources] for which in range(span.vectors)]
        results = phase.formula.evaluate_each(self.b, inputs, self.lanes)
        kept: list[dict[Port, Vec]] = [{} for _ in results]
        for which, values in enumerate(results):
            for port, value in zip(phase.targets, values, strict=True):
                if port.carried or port.fold:
                    kept[which][port] = self.memory.vector(value, port.dtype)
                else:
                    stream = span.stream and port == phase.targets[0]
                    offset, count = which * self.lanes, span.count_of(which)
                    self.memory.store(port, pointers, span.axis, value, offset, count, stream)
        return kept

    def prefetch(self, phase: Phase, pointers: Pointers, span: Span) -> None:
        """Ask for memory that will soon be needed, so that it arrives while this pass computes.

        The second of several passes finds its own data in the cache, so it fetches the next tile's.
        """
        passes = [each for each in self.code.phases if each.on_elements]
        if not self.code.prefetch or phase is not passes[:2][-1]:
            return
        wanted = [port for each in passes for port in each.sources]
        if len(passes) > 1 and self.code.layout == "along":
            ahead = self.memory.moved(pointers, self.rows, self.code.tile)
        else:
            ahead = [pointer + PREFETCH_BYTES for pointer in pointers]
            wanted += () if span.stream else passes[-1].targets
        for place in sorted({port.place for port in wanted if not port.carried and not port.fold}):
            dtype, steps, cache = self.code.operands[place]
            if steps[span.axis] == UNIT and steps[self.rows] != STILL and not cache:
                for offset in range(0, span.vectors * self.lanes * STORAGE[dtype][0], 64):
                    self.b.prefetch(ahead[place] + offset)

    def unroll(self, phases: Sequence[Phase], axis: int) -> int:
        """Return how many vectors a step along an axis takes."""
        strided = any(operand.steps[axis] not in (STILL, UNIT) for operand in self.code.operands)
        cost = sum(phase.cost for phase in phases)
        return 1 if strided or cost > 100 else 2 if cost > 40 else MAX_UNROLL

    def sweep(
        self, phases: Sequence[Phase], axis: int, start: IntLike, stop: Int, head: Int | None, step: Step
    ) -> None:
        """Cover a run of positions. The first `head`, and the last few, share one partial step's code."""
        b, lanes = self.b, self.lanes
        position, unroll = b.var(b.int(start)), self.unroll(phases, axis)
        singles = unroll == 1 or sum(phase.cost for phase in phases) <= CHEAP

        def whole_vectors() -> None:
            for vectors in sorted({unroll, 1} if singles else {unroll}, reverse=True):
                last = stop - vectors * lanes
                with b.while_(lambda: position <= last):  # noqa: B023
                    step(position, Span(axis, vectors, stream=self.code.stream and head is not None))
                    position.set(position + vectors * lanes)

        def partial_vectors(limit: Int) -> None:
            with b.while_(lambda: position < limit):
                count = (limit - position).min(lanes)
                step(position, Span(axis, 1, count))
                position.set(position + count)

        if head is not None:
            limit = b.var((position + head).min(stop))
            with b.forever():
                partial_vectors(limit)
                b.break_if(position >= stop)
                whole_vectors()
                b.break_if(position >= stop)
                limit.set(stop)
            return
        whole_vectors()
        if not singles:
            partial_vectors(stop)
            return
        size = self.memory.sizes[axis]
        with b.if_(position < stop):  # every row ends alike, so one mask serves the whole kernel
            step(position, Span(axis, 1, b.derived(size, "tail", lambda: size & (lanes - 1))))

    def head(self, phase: Phase, pointers: Pointers, axis: int, length: Int) -> Int | None:
        """Return how many elements come before the output, or else a wider input, is aligned.

        A fold is never peeled, since its bits would then depend on an address.
        """
        operands, target = self.code.operands, phase.targets[0].place
        sources = [p.place for p in phase.sources if not p.carried and operands[p.place].steps[axis] == UNIT]
        if phase.folds or operands[target].steps[axis] != UNIT:
            return None
        sizes = {place: STORAGE[operands[place].dtype][0] for place in (target, *sources)}
        place = target if self.code.stream else max(sizes, key=sizes.__getitem__)
        address, last_byte = pointers[place], sizes[place] * self.lanes - 1
        if len(self.code.phases) > 1 and len(sources) > 1 and not self.code.stream:
            first, last = (
                pointers[sources[0]],
                pointers[sources[-1]],
            )  # if they agree, they outvote the output
            address = select(((first ^ last) & last_byte) == 0, first, address)
        head = (-address & last_byte) // sizes[place]
        return head if self.code.stream else select(length >= PEEL_FROM * self.lanes, head, 0)

    @contextmanager
    def nested(self, pointers: Pointers, axes: Sequence[int]) -> Iterator[Pointers]:
        """Loop over the whole of some axes."""
        with ExitStack() as stack:
            for axis in axes:
                index = stack.enter_context(self.b.loop(self.memory.sizes[axis]))
                pointers = self.memory.moved(pointers, axis, index)
            yield pointers

    @contextmanager
    def blocks(self, totals: dict[Port, Accumulator], positions: int) -> Iterator[tuple[IntLike, Int]]:
        """Cut the last axis into blocks if a sum needs that, and give each one's start and stop."""
        size = self.memory.sizes[self.last]
        if not any(total.blocked for total in totals.values()):
            yield 0, size
            return
        with self.b.loop(0, size, positions) as start:
            yield start, (start + positions).min(size)
            for total in totals.values():
                total.flush()

    def accumulators(self, phase: Phase, count: int) -> dict[Port, Accumulator]:
        """Start the folds of a phase."""
        blocked = self.code.blocked
        return {p: accumulator(self.b, p.fold, p.dtype, self.lanes, count, blocked) for p in phase.folds}

    def on_rows(self, phase: Phase, pointers: Pointers, span: Span, carried: dict[int, list[Vec]]) -> None:
        """Evaluate a phase of row values, with one row in each lane."""

        def known(port: Port, which: int) -> Vec | None:
            return carried[port.place][which] if port.carried else self.scalars.get(port)

        results = self.evaluate(phase, pointers, span, known)
        for port in results[0]:
            carried[port.place] = [result[port] for result in results]

    def deliver(
        self, port: Port, values: list[Vec], pointers: Pointers, span: Span, carried: dict[int, list[Vec]]
    ) -> None:
        """Hand on the result of a fold, with one row in each lane."""
        if port.carried:
            carried[port.place] = values
            return
        for which, value in enumerate(values):
            self.memory.store(port, pointers, span.axis, value, which * self.lanes, span.count_of(which))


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
            here = self.memory.moved(pointers, rows, position, caches=False)
            if flat:
                self.evaluate(first, here, span, lambda port, _: fixed.get(port))
                return
            carried: dict[int, list[Vec]] = {}
            for phase in self.code.phases:
                (self._on_elements if phase.on_elements else self.on_rows)(phase, here, span, carried)

        self.sweep(self.code.phases, rows, start, stop, head, step)

    def _on_elements(
        self, phase: Phase, pointers: Pointers, span: Span, carried: dict[int, list[Vec]]
    ) -> None:
        totals = self.accumulators(phase, span.vectors)

        def known(port: Port, which: int) -> Vec | None:
            return carried[port.place][which] if port.carried else self.scalars.get(port)

        def step(here: Pointers, position: IntLike) -> None:
            for which, results in enumerate(self.evaluate(phase, here, span, known)):
                for port, value in results.items():
                    totals[port].add(which, value, position)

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
            self.deliver(port, total.results(), pointers, span, carried)


class Along(Layout):
    """Vectors run along a row. Each pass covers a tile of rows, whose row values then share one vector.

    That hides the latency of combining lanes, and does a square root or a division once for all the rows.
    """

    def run(self, pointers: Pointers, start: Int, stop: Int) -> None:
        b, code = self.b, self.code
        self._columns = (
            {port: self._whole_row(port, pointers) for port in self.columns()} if code.width else {}
        )
        if not any(port.carried or port.fold for port in ports(code.phases)):
            with b.loop(start, stop) as row:
                self._pass(code.phases[0], self.memory.moved(pointers, self.rows, row), {})
            return
        with b.loop(start, stop, code.tile) as first:
            count = (stop - first).min(code.tile) if code.tile > 1 else 1
            here, span = (
                self.memory.moved(pointers, self.rows, first, caches=False),
                Span(self.rows, 1, count),
            )
            carried: dict[int, list[Vec]] = {}
            for phase in code.phases:
                (self._on_elements if phase.on_elements else self.on_rows)(phase, here, span, carried)

    def _on_elements(
        self, phase: Phase, pointers: Pointers, span: Span, carried: dict[int, list[Vec]]
    ) -> None:
        b, tile, size = self.b, self.code.tile, self.b.isa.vector_bytes
        given = {port: b.buffer(size) for port in phase.sources if port.carried}
        for port, buffer in given.items():
            b.store(buffer, carried[port.place][0])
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
            self.deliver(port, [across_lanes(port.fold, vectors)], pointers, span, carried)

    def _whole_row(self, port: Port, pointers: Pointers) -> list[Vec]:
        starts = range(0, self.code.width, self.lanes)
        return [
            self.memory.load(port, pointers, self.last, i, min(self.code.width - i, self.lanes))
            for i in starts
        ]

    def _pass(self, phase: Phase, pointers: Pointers, values: dict[Port, Vec]) -> dict[Port, Vec]:
        """Go over one row. Return, for each fold, a vector whose lanes remain to be combined."""
        b, code, lanes, last = self.b, self.code, self.lanes, self.last
        unroll = -(-code.width // lanes) if code.width else self.unroll([phase], last)
        totals = self.accumulators(phase, unroll)
        with self.nested(pointers, range(self.rows + 1, last)) as line:
            fixed = values | self.hoisted(phase, line, last)

            def known(port: Port, which: int) -> Vec | None:
                return self._columns[port][which] if port in self._columns else fixed.get(port)

            def step(position: IntLike, span: Span) -> None:
                here = self.memory.moved(line, last, position)
                for which, results in enumerate(self.evaluate(phase, here, span, known)):
                    count = span.count_of(which)
                    for port, value in results.items():
                        mask = None if count is None else b.first(count, port.dtype, lanes)
                        totals[port].add(which, value, position, mask)

            if code.width:
                step(0, Span(last, unroll, code.width % lanes or None))
                for total in totals.values():
                    total.flush()
            else:
                with self.blocks(totals, SUM_BLOCK * unroll * lanes) as (start, stop):
                    self.sweep([phase], last, start, stop, self.head(phase, line, last, stop), step)
        return {port: total.merged() for port, total in totals.items()}


class Packed(Layout):
    """Narrow rows lie end to end in vectors, as in memory: `width` vectors hold `lanes` rows."""

    def run(self, pointers: Pointers, start: Int, stop: Int) -> None:
        b, phases = self.b, self.code.phases
        self._columns = {port: self._repeated(port, pointers) for port in self.columns()}
        with b.loop(start, stop, self.lanes) as first:
            span = Span(self.rows, 1, (stop - first).min(self.lanes))
            here = self.memory.moved(pointers, self.rows, first, caches=False)
            carried: dict[int, list[Vec]] = {}
            self._elements: dict[Port, list[Vec]] = {}  # loaded, or cached, in this tile
            for phase in phases:
                (self._on_elements if phase.on_elements else self.on_rows)(phase, here, span, carried)

    def _positions(self, which: int) -> range:
        return range(which * self.lanes, (which + 1) * self.lanes)

    def _repeated(self, port: Port, pointers: Pointers) -> list[Vec]:
        """Return an operand that is the same in every row, laid out as the rows are."""
        width, lanes = self.code.width, self.lanes
        low = self.memory.load(port, pointers, self.last, 0, width)
        high = self.memory.load(port, pointers, self.last, lanes, width - lanes) if width > lanes else low
        return [permute2(low, high, [i % width for i in self._positions(which)]) for which in range(width)]

    def _read(self, port: Port, pointers: Pointers, span: Span, carried: dict[int, list[Vec]]) -> list[Vec]:
        b, width, lanes = self.b, self.code.width, self.lanes
        if port in self.scalars:
            return [self.scalars[port]] * width
        if port in self._columns:
            return self._columns[port]
        if port.carried or not self.memory.moves(port, self.last):
            rows = (
                carried[port.place][0]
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

    def _on_elements(
        self, phase: Phase, pointers: Pointers, span: Span, carried: dict[int, list[Vec]]
    ) -> None:
        for port in phase.sources:
            if port not in self._elements:
                self._elements[port] = self._read(port, pointers, span, carried)
        inputs = [self._elements[port] for port in phase.sources]
        self.prefetch(phase, pointers, Span(self.last, self.code.width))
        width, results = self.code.width, []
        batches = -(-width // MAX_UNROLL)
        for batch in range(batches):
            chosen = range(batch * width // batches, (batch + 1) * width // batches)
            given = [[vectors[which] for vectors in inputs] for which in chosen]
            results += phase.formula.evaluate_each(self.b, given, self.lanes)
        for port, *values in zip(phase.targets, *results, strict=True):
            if port.fold:
                vectors = [self.memory.vector(value, port.dtype) for value in values]
                self.deliver(port, [self._fold(port, vectors)], pointers, span, carried)
            elif self.code.operands[port.place].cache:
                self._elements[port] = [self.memory.vector(value, port.dtype) for value in values]
            else:
                for count in self._counts(span):
                    for which, value in enumerate(values):
                        self.memory.store(port, pointers, self.last, value, which * self.lanes, count(which))

    def _fold(self, port: Port, vectors: list[Vec]) -> Vec:
        if port.fold == "argmax":
            (total,) = [accumulator(self.b, port.fold, port.dtype, self.lanes, 1, False)]
            for position, column in enumerate(deinterleave(*vectors)):
                total.add(0, column, position)
            return total.results()[0]
        while len(vectors) % 2 == 0:  # neighbours are in one row, and combining them halves the shuffles
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [tree(port.fold, deinterleave(*pair)) for pair in pairs]
        return tree(port.fold, deinterleave(*vectors))
