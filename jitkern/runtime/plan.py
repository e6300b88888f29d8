"""A plan: the steps of one call, with the place of every buffer that they use."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from jitkern.runtime.callback import Callback
from jitkern.runtime.code import Code
from jitkern.runtime.sizes import Dim, Size, Sizes, larger, now, round_up, smaller
from jitkern.runtime.views import ALIGNMENT, Array, Buffer, View, aligned_bytes
from jitkern.x86 import Isa

Argument: TypeAlias = View | Dim | float | None

# A thread is worth its hand-off once it gets this much work, in nanoseconds.
WORK_PER_THREAD = 2500
# A thread's share is cut into chunks of about this much, which others can take over if it is held up.
WORK_PER_CHUNK = 50_000
MAX_CHUNKS = 4


class Generator(Protocol):
    """What a plan needs of a `JitCode`."""

    def build(self, isa: Isa) -> Code:
        """Return the machine code."""


class Launch(NamedTuple):
    """One kernel over work items 0 to `work`, shared among `threads`."""

    code: Code
    arguments: tuple[View | Dim, ...]
    work: Dim
    threads: Dim
    chunks: Dim  # for each thread
    cost: int
    scratch: View | None  # one row for each thread
    on_error: Callback | None


class Repeat(NamedTuple):
    """Steps that run many `times`, with `counter` going up from 0."""

    counter: Size
    times: Dim
    steps: list[Step]


Step: TypeAlias = Launch | Callback | Repeat


class Plan:
    """Collects steps. Implementations call `launch`, `temporary`, `table` and `repeat`."""

    def __init__(self, isa: Isa, threads: int, sizes: Sizes) -> None:
        self.isa = isa
        self.threads = threads  # may shape how work is split, but never the arithmetic
        self.sizes = sizes
        self.steps: list[Step] = []
        self.cost: Dim = 0
        self.arena_offsets: dict[Buffer, Dim] = {}
        self.arena_bytes: Dim = 0

    def launch(
        self,
        generator: Generator,
        arguments: Sequence[Argument],
        *,
        work: Dim = 1,
        cost: Dim | float = 0,
        scratch: Dim = 0,
        on_error: Callback | None = None,
    ) -> None:
        """Add a kernel, which receives a view as its address, None as 0 and a float as float64 bits.

        Threads may take any ranges of the `work` items, in any order; with none, the kernel is not called.
        `cost` estimates the nanoseconds on one core, and `scratch` is the bytes that each thread needs.
        If the kernel fails, `on_error` is called to raise the exception that says why.
        """
        cost = int(cost) if isinstance(cost, float) else cost
        threads: Dim = 1
        chunks: Dim = 1
        if self.threads > 1:
            threads = larger(smaller(smaller(cost // WORK_PER_THREAD, work), self.threads), 1)
            chunks = smaller(cost // (self.threads * WORK_PER_CHUNK) + 1, MAX_CHUNKS)
        rows = None
        if isinstance(scratch, Size) or scratch:
            rows = View.new((threads, round_up(scratch, ALIGNMENT)), "uint8")
        values = tuple(map(_as_integer_or_view, arguments))
        self.steps.append(
            Launch(generator.build(self.isa), values, work, threads, chunks, now(cost), rows, on_error)
        )
        self.cost = self.cost + cost

    def temporary(self, shape: Sequence[Dim], dtype: str) -> View:
        """Return aligned, uninitialized memory that lasts from the first step that uses it to the last."""
        return View.new(shape, dtype)

    def table(self, array: Array) -> View:
        """Return an aligned, constant copy of a small array, such as a table of offsets."""
        copy = aligned_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
        np.copyto(copy, array)
        return View.of(copy)

    @contextmanager
    def repeat(self, count: Dim) -> Iterator[Size]:
        """Run the steps that are added in the block `count` times, natively.

        The counter may go into arguments, offsets and `work`, through arithmetic, `smaller` and `larger`.
        It may not be compared, or shape code or a temporary.
        """
        loop = Repeat(self.sizes.symbol(0), count, [])
        outer, cost = self.steps, self.cost
        self.steps, self.cost = loop.steps, 0
        yield loop.counter
        assert not loop.counter.pinned, "the counter of a repeat was used as an int"
        self.steps, self.cost = [*outer, loop], cost + count * now(self.cost)

    def place_temporaries(self, external: set[Buffer]) -> None:
        """Give the buffers that are not `external` or constant a place in one arena, reusing dead ones'."""
        uses = [
            [b for b in dict.fromkeys(buffers_of(step)) if b not in external and _is_temporary(b)]
            for step in self.steps
        ]
        last_use = {buffer: index for index, used in enumerate(uses) for buffer in used}
        cell_sizes: list[Dim] = []
        cell_of: dict[Buffer, int] = {}
        free: list[int] = []
        for index, used in enumerate(uses):
            for buffer in (buffer for buffer in used if buffer not in cell_of):
                if not free:
                    free.append(len(cell_sizes))
                    cell_sizes.append(0)
                need = now(buffer.size)
                cell = min(reversed(free), key=lambda c: abs(now(cell_sizes[c]) - need))
                free.remove(cell)
                cell_of[buffer], cell_sizes[cell] = cell, larger(cell_sizes[cell], buffer.size)
            free += [cell_of[buffer] for buffer in used if last_use[buffer] == index]
        starts = []
        for size in cell_sizes:
            starts.append(self.arena_bytes)
            self.arena_bytes = self.arena_bytes + round_up(size, ALIGNMENT)
        self.arena_offsets = {buffer: starts[cell] for buffer, cell in cell_of.items()}


def leaf_steps(steps: Sequence[Step]) -> Iterator[Launch | Callback]:
    """Yield the steps, and those inside loops, once each."""
    for step in steps:
        if isinstance(step, Repeat):
            yield from leaf_steps(step.steps)
        else:
            yield step


def buffers_of(step: Step) -> Iterator[Buffer]:
    """Yield every buffer that a step may touch."""
    for leaf in leaf_steps([step]):
        views: list[object] = [*leaf.arguments]
        if isinstance(leaf, Launch):
            views += [leaf.scratch, *(leaf.on_error.inputs if leaf.on_error else ())]
        yield from (view.buffer for view in views if isinstance(view, View))


def float_bits(value: float) -> int:
    """Return the word that holds a float64."""
    return int.from_bytes(struct.pack("<d", value), "little", signed=True)


def _is_temporary(buffer: Buffer) -> bool:
    return buffer.data is None and buffer.number is None


def _as_integer_or_view(argument: Argument) -> View | Dim:
    if isinstance(argument, float):
        return float_bits(argument)
    return 0 if argument is None else argument
