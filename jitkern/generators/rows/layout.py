"""What the three ways to put a nest's elements in vectors have in common.

A kernel's work items run along one kept axis, the "rows". Outer axes pick the item; inner ones are looped
over in full by every pass.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from jitkern.generators.rows.folds import Accumulator
from jitkern.generators.rows.operands import STILL, UNIT, Known, Operands, Pointers, Span
from jitkern.generators.rows.phases import Phase, Port
from jitkern.generators.rows.words import run_words, word_size
from jitkern.runtime.sizes import ceil_div
from jitkern.runtime.views import CACHE_LINE
from jitkern.vector import Builder, Int, IntLike, Vec, select

if TYPE_CHECKING:
    from jitkern.generators.rows.kernel import RowsCode

SUM_BLOCK = 32  # additions to one running sum before it joins its total
PEEL_FROM = 8  # vectors in a run, from which aligning its stores repays a partial vector
CHEAP = 12  # instructions in a step, up to which one more copy of it is worth its code
COMPUTING = 80  # and past which it is bound by arithmetic, however memory is laid out
UNROLL = 4


class Run(NamedTuple):
    """Work on the first `length` positions of an axis. Whole vectors start after the `head`, if any."""

    step: Callable[[IntLike, Span], None]  # emits the work on a span that starts at a position
    cost: int
    length: Int
    head: Int | None
    least: int = 0  # if not 0, the head and the rest are steps of so many vectors, which overlap others


class Layout:
    """What the layouts share: loops, and the evaluation of a phase on some vectors."""

    def __init__(self, b: Builder, code: RowsCode) -> None:
        self.b, self.code, self.lanes = b, code, code.lanes
        # Zeros in idle lanes would send functions such as power down their rare, slow branch.
        fill = int(len(code.phases) == 1 and code.phases[0].formula.cost >= 8)
        self.memory = Operands(b, code.operands, code.lanes, code.stream and code.layout == "along", fill)
        self.rows, self.last = code.outer, len(self.memory.sizes) - 1  # axes
        self.scalars: Known = {}
        self.columns: list[Port] = []  # these differ along the last axis alone, as a bias does
        for port in sorted({port for phase in code.phases for port in phase.loads}):
            steps = code.operands[port.place].steps
            if set(steps) == {STILL}:
                self.scalars[port] = self.memory.read(port, self.memory.bases, Span(0))
            elif set(steps[self.rows : -1]) == {STILL} and steps[-1] != STILL:
                self.columns.append(port)

    def run(self, pointers: Pointers, count: Int) -> None:
        """Emit all the phases for so many rows."""
        raise NotImplementedError

    def on_elements(self, phase: Phase, pointers: Pointers, span: Span, known: Known) -> Known:
        """Emit one pass over a span of rows. Return the results of its folds, with one row in each lane."""
        raise NotImplementedError

    def tile(self, pointers: Pointers, span: Span) -> None:
        """Emit every phase for a span of rows."""
        known = dict(self.scalars)
        for phase in self.code.phases:
            emit = self.on_elements if phase.on_elements else self.evaluate
            self.deliver(emit(phase, pointers, span, known), pointers, span, known)

    def deliver(self, results: Known, pointers: Pointers, span: Span, known: Known) -> None:
        """Add row values to the `known` ones, or store them if they go to memory."""
        for port, vectors in results.items():
            if port.carried:
                known[Port(port.place, vectors[0].dtype, carried=True)] = vectors
            else:
                self.memory.write(port, pointers, span, vectors)

    def hoisted(self, phase: Phase, pointers: Pointers, axis: int, span: Span | None = None) -> Known:
        """Load the operands that stand still along an axis: a span of another axis, or else one element."""
        still = [port for port in phase.loads if self.code.operands[port.place].steps[axis] == STILL]
        return {port: self.memory.read(port, pointers, span or Span(axis)) for port in still} | self.scalars

    def evaluate(self, phase: Phase, pointers: Pointers, span: Span, known: Known) -> Known:
        """Evaluate and store a phase on each vector of a span. Return the results that are not stored."""
        self.prefetch(phase, pointers, span)
        if not phase.folds and run_words(self.memory, phase, pointers, span, known) is not None:
            return {}
        sources = [
            known.get(port) or self.memory.read(port, pointers, span, masks=True) for port in phase.sources
        ]
        kept = {}
        for port, *values in zip(phase.targets, *self.computed(phase, sources, span.vectors), strict=True):
            if port.carried or port.fold:
                kept[port] = [self.memory.vector(value, port.dtype) for value in values]
            else:
                self.memory.write(port, pointers, span, values)
                span = span._replace(stream=False)  # only the first output is aligned for it
        return kept

    def computed(self, phase: Phase, sources: Sequence[Sequence[Vec]], count: int) -> list[list[Any]]:
        """Return the results for each of `count` vectors. As many as registers allow go side by side."""
        inputs = [[vectors[which % len(vectors)] for vectors in sources] for which in range(count)]
        batches = ceil_div(count, max(self.code.unroll, UNROLL))
        cuts = [batch * count // batches for batch in range(batches + 1)]
        return [
            each
            for i, j in pairwise(cuts)
            for each in phase.formula.evaluate_each(self.b, inputs[i:j], self.lanes)
        ]

    def prefetch(self, phase: Phase, pointers: Pointers, span: Span) -> None:
        """Ask for the memory that a pass is the first to use, so that it arrives while the pass computes."""
        code = self.code
        if not code.prefetch or not phase.on_elements:
            return
        earlier = {port.place for each in code.phases[: code.phases.index(phase)] for port in each.loads}
        wanted = phase.loads + (phase.stores if code.large and not code.stream else [])
        if code.lines_ahead:
            ahead = self.memory.moved(pointers, self.last - (span.axis == self.last), code.lines_ahead)
            if span.axis != self.last:  # a strip's first line came with the strip before, but not its last
                ahead = [pointer + (CACHE_LINE - 1) for pointer in ahead]
        else:
            ahead = [pointer + code.prefetch for pointer in pointers]
        for place in sorted({port.place for port in wanted} - earlier):
            operand = code.operands[place]
            repeats = operand.steps[self.rows] == STILL != code.operands[0].steps[self.rows]
            step = 0 if repeats or operand.cache else operand.steps[span.axis] or 0
            for offset in range(0, span.vectors * self.lanes * step * operand.itemsize, CACHE_LINE):
                self.b.prefetch(ahead[place] + offset)

    def run_of(
        self, phase: Phase, step: Callable[[IntLike, Span], None], pointers: Pointers, axis: int, length: Int
    ) -> Run:
        """Return the run of a phase. If it only reads what it does not write, steps may be repeated."""
        in_place = {port.place for port in phase.loads} & {port.place for port in phase.stores}
        # Small elements would be widened in fewer vectors than these.
        least = UNROLL if word_size(phase, self.code.operands, axis) else int(phase.cost <= CHEAP)
        least = 0 if phase.folds or in_place or self.code.stream else least
        head = self._head(phase, pointers, axis, length, PEEL_FROM * max(least, 1) ** 2)
        return Run(step, phase.cost, length, head, least)

    def _head(self, phase: Phase, pointers: Pointers, axis: int, length: Int, shortest: int) -> Int | None:
        """Return how many elements come before the widest operand is aligned.

        Among equals that is the output; but an input if there are several passes, whose loads add up.
        A fold is never peeled, since its bits would then depend on an address.
        """
        code, output = self.code, phase.targets[0].place
        if phase.folds or code.operands[output].steps[axis] != UNIT:
            return None
        if code.stream:
            return ((-pointers[output] & (CACHE_LINE - 1)) // code.operands[output].itemsize).min(length)
        if phase.cost > COMPUTING or not code.peels:
            return None
        inputs = [port.place for port in phase.loads if code.operands[port.place].steps[axis] == UNIT]
        places = [*inputs, output] if len(code.phases) > 1 else [output, *inputs]
        place = max(places, key=lambda place: code.operands[place].itemsize)
        if code.operands[place].cache:  # which is aligned already
            return None
        head = -pointers[place] // code.operands[place].itemsize & (self.lanes - 1)
        return select(length >= shortest * self.lanes, head, 0)

    def sweep(self, runs: Sequence[Run], axis: int, totals: Sequence[Accumulator] = ()) -> None:
        """Cover some runs. Their unrolled steps take turns in one loop; each has its own head and rest."""
        b, lanes, unroll = self.b, self.lanes, self.code.unroll
        whole = unroll * lanes
        starts = [b.int(0) if run.head is None else run.head for run in runs]
        unrolled = [(run.length - start) // whole * whole for run, start in zip(runs, starts, strict=True)]

        def whole_vectors(run: Run, position: Int, vectors: int) -> None:
            run.step(position, Span(axis, vectors, stream=self.code.stream and run.head is not None))

        def partial_vectors(run: Run, start: IntLike, stop: Int, stream: bool = False) -> None:
            with b.loop(start, stop, lanes) as position:
                run.step(position, Span(axis, 1, (stop - position).min(lanes), stream))

        for run in runs:
            if run.head is not None and run.least:
                with b.if_(run.head != 0):
                    whole_vectors(run, b.int(0), run.least)
            elif run.head is not None:
                partial_vectors(run, 0, run.head, self.code.stream)
        with self.in_blocks(reduce(Int.max, unrolled), whole, totals) as position:
            for run, start, length in zip(runs, starts, unrolled, strict=True):
                with b.if_(len(runs) == 1 or position < length):
                    whole_vectors(run, start + position, unroll)
        for run, start, length in zip(runs, starts, unrolled, strict=True):
            position, least = start + length, run.least * lanes
            for vectors in (UNROLL, 1) if run.cost <= CHEAP or self.code.stream else ():
                if run.least < vectors < unroll:
                    with b.loop(position, run.length - (vectors * lanes - 1), vectors * lanes) as position:
                        whole_vectors(run, position, vectors)
            if least:
                with b.loop(position, select(run.length >= least, run.length, 0), least) as position:
                    whole_vectors(run, position.min(run.length - least), run.least)
            partial_vectors(run, position, run.length)

    @contextmanager
    def nested(self, starts: list[Pointers]) -> Iterator[list[Pointers]]:
        """Loop over the axes between the rows and the last, from each of several starts."""
        with ExitStack() as stack:
            for axis in range(self.rows + 1, self.last):
                index = stack.enter_context(self.b.loop(self.memory.sizes[axis]))
                starts = [self.memory.moved(pointers, axis, index) for pointers in starts]
            yield starts

    @contextmanager
    def in_blocks(self, stop: Int, step: int, totals: Sequence[Accumulator]) -> Iterator[Int]:
        """Count up to `stop`, and end a block of the sums now and then."""
        b = self.b
        if not any(total.blocked for total in totals):
            with b.loop(0, stop, step) as position:
                yield position
            return
        with b.loop(0, stop, SUM_BLOCK * step) as start:
            with b.loop(start, (start + SUM_BLOCK * step).min(stop), step) as position:
                yield position
            for total in totals:
                total.flush()
