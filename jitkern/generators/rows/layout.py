"""What the three ways to put a nest's elements in vectors have in common.

A kernel's work items run along one kept axis, the "rows". Outer axes pick the item; inner ones are looped
over in full by every pass.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jitkern.generators.rows.folds import Accumulator, accumulator
from jitkern.generators.rows.operands import STILL, UNIT, Operands, Pointers
from jitkern.generators.rows.phases import Phase, Port
from jitkern.vector import Builder, Int, IntLike, Mask, Vec, select
from jitkern.vector.dtypes import STORAGE

if TYPE_CHECKING:
    from jitkern.generators.rows.kernel import RowsCode

SUM_BLOCK = 32  # additions to one running sum before it joins its total
PEEL_FROM = 8  # vectors in a run, from which aligning its stores repays a partial vector
CHEAP = 12  # instructions in a step, up to which one more copy of it is worth its code
COSTLY = 40  # and past which its unrolling depends on the size of the work
UNROLL = 4
LINE = 64  # bytes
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
        self.carried: dict[int, list[Vec]] = {}  # the row values of the current tile
        self.scalars = {
            port: self.memory.load(port, self.memory.bases, 0)
            for phase in code.phases
            for port in phase.sources
            if not port.carried and set(code.operands[port.place].steps) == {STILL}
        }

    def run(self, pointers: Pointers, start: Int, stop: Int) -> None:
        """Emit all the phases for rows `start` to `stop`."""
        raise NotImplementedError

    def on_elements(self, phase: Phase, pointers: Pointers, span: Span) -> None:
        """Emit one pass over the rows of a tile, and `deliver` its folds."""
        raise NotImplementedError

    def tile(self, pointers: Pointers, first: Int, span: Span) -> None:
        """Emit every phase for the span of rows that starts at `first`."""
        here = self.memory.moved(pointers, self.rows, first, caches=False)
        for phase in self.code.phases:
            (self.on_elements if phase.on_elements else self.on_rows)(phase, here, span)

    def row_value(self, port: Port, which: int) -> Vec | None:
        """Return a source with one row in each lane, if it is already in a register."""
        return self.carried[port.place][which] if port.carried else self.scalars.get(port)

    def columns(self) -> list[Port]:
        """Return the operands that differ along the last axis alone, such as a bias."""
        sources = {port for phase in self.code.phases for port in phase.sources if not port.carried}
        slower = range(self.rows, self.last)
        moving = (port for port in sorted(sources) if self.memory.moves(port, self.last))
        return [port for port in moving if not any(self.memory.moves(port, axis) for axis in slower)]

    def hoisted(self, phase: Phase, pointers: Pointers, axis: int) -> dict[Port, Vec]:
        """Load the operands that stand still along an axis."""
        still = [port for port in phase.sources if not port.carried and not self.memory.moves(port, axis)]
        return {
            port: self.scalars[port] if port in self.scalars else self.memory.load(port, pointers, axis)
            for port in still
        }

    def read(self, port: Port, pointers: Pointers, span: Span, which: int) -> Vec:
        """Load one vector of a span."""
        return self.memory.load(port, pointers, span.axis, which * self.lanes, span.count_of(which))

    def write(
        self, port: Port, pointers: Pointers, span: Span, values: Sequence[Vec | Mask], stream: bool = False
    ) -> None:
        """Store the vectors of a span."""
        masks = [value for value in values if isinstance(value, Mask)]
        storage, steps, _ = self.code.operands[port.place]
        if masks and storage == "bool" and steps[span.axis] == UNIT and span.count is None:
            self.b.store_masks(pointers[port.place], masks)
            return
        for which, value in enumerate(values):
            self.memory.store(
                port, pointers, span.axis, value, which * self.lanes, span.count_of(which), stream
            )

    def evaluate(
        self, phase: Phase, pointers: Pointers, span: Span, known: Callable[[Port, int], Vec | None]
    ) -> dict[Port, list[Vec]]:
        """Evaluate and store a phase on each vector of a span. Return the results that are not stored."""

        def source(port: Port, which: int) -> Vec:
            value = known(port, which)
            return self.read(port, pointers, span, which) if value is None else value

        self.prefetch(phase, pointers, span)
        inputs = [[source(port, which) for port in phase.sources] for which in range(span.vectors)]
        results = phase.formula.evaluate_each(self.b, inputs, self.lanes)
        kept = {}
        for port, *values in zip(phase.targets, *results, strict=True):
            if port.carried or port.fold:
                kept[port] = [self.memory.vector(value, port.dtype) for value in values]
            else:
                self.write(port, pointers, span, values, stream=span.stream and port == phase.targets[0])
        return kept

    def prefetch(self, phase: Phase, pointers: Pointers, span: Span) -> None:
        """Ask for memory that will soon be needed, so that it arrives while this pass computes.

        Passes over memory take turns at it. Within the caches, it is left to the second of several.
        """
        code = self.code
        passes = [each for each in code.phases if each.on_elements]
        fetching = passes if code.large and code.layout == "along" else passes[:2][-1:]
        if not code.prefetch or phase not in fetching:
            return
        wanted = [port for each in passes for port in each.sources]
        if code.rows_ahead:
            lines = code.layout == "along" and len(passes) == 1
            ahead = self.memory.moved(pointers, self.last - 1 if lines else self.rows, code.rows_ahead)
        else:
            ahead = [pointer + PREFETCH_BYTES for pointer in pointers]
        if code.large and not code.stream and not code.rows_ahead:
            wanted += passes[-1].targets
        for place in sorted({port.place for port in wanted if not port.carried and not port.fold}):
            dtype, steps, cache = code.operands[place]
            repeats = steps[self.rows] == STILL != code.operands[0].steps[self.rows]
            if steps[span.axis] == UNIT and not repeats and not cache:
                offsets = range(0, span.vectors * self.lanes * STORAGE[dtype][0], LINE)
                for offset in offsets[fetching.index(phase) :: len(fetching)]:
                    self.b.prefetch(ahead[place] + offset, code.prefetch)

    def unroll(self, phases: Sequence[Phase], axis: int) -> int:
        """Return how many vectors a step along an axis takes. More hide more latency, but take more code."""
        if any(operand.steps[axis] not in (STILL, UNIT) for operand in self.code.operands):
            return 1
        cost = sum(phase.cost for phase in phases if phase.on_elements)
        if axis < self.last and cost <= 4:
            return 2 * UNROLL  # going down the columns, take more of each row
        return UNROLL if cost <= COSTLY else self.code.unroll

    def sweep(
        self, phases: Sequence[Phase], axis: int, start: IntLike, stop: Int, head: Int | None, step: Step
    ) -> None:
        """Cover a run of positions. The first `head`, and the last few, share one partial step's code."""
        b, lanes = self.b, self.lanes
        position, unroll = b.var(b.int(start)), self.unroll(phases, axis)
        singles = unroll == 1 or sum(phase.cost for phase in phases) <= CHEAP

        def whole_vectors() -> None:
            for vectors in sorted({unroll, min(unroll, UNROLL), 1} if singles else {unroll}, reverse=True):
                last = stop - vectors * lanes
                # A cache line that is written partly past the caches, and partly through them, is very slow.
                stream = self.code.stream and head is not None and self._fills_lines(phases[-1], vectors)
                with b.while_(lambda: position <= last):  # noqa: B023
                    step(position, Span(axis, vectors, stream=stream))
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

    def _fills_lines(self, phase: Phase, vectors: int) -> bool:
        output = self.code.operands[phase.targets[0].place]
        return vectors * self.lanes * STORAGE[output.dtype][0] % LINE == 0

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
        address, last_byte = pointers[place], (LINE if self.code.stream else sizes[place] * self.lanes) - 1
        if len(self.code.phases) > 1 and len(sources) > 1 and not self.code.stream:
            first, last = (
                pointers[sources[0]],
                pointers[sources[-1]],
            )  # if aligned alike, they outvote the output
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

    def on_rows(self, phase: Phase, pointers: Pointers, span: Span) -> None:
        """Evaluate a phase of row values, with one row in each lane."""

        for port, values in self.evaluate(phase, pointers, span, self.row_value).items():
            self.carried[port.place] = values

    def deliver(self, port: Port, values: list[Vec], pointers: Pointers, span: Span) -> None:
        """Hand on the result of a fold, with one row in each lane."""
        if port.carried:
            self.carried[port.place] = values
        else:
            self.write(port, pointers, span, values)
