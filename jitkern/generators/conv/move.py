"""Copies of a box of pixels between two layouts: into a thread's scratch memory, or from it to the result."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from jitkern.generators.brgemm import Output, Place
from jitkern.generators.conv.parts import Strided
from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Builder, Int, IntLike, Vec, deinterleave, permute, select, transpose

MOST_SPACING = 8  # elements that lie further apart are moved one by one
ALONG_CHANNELS = 0  # in place of a spacing: vectors lie along the channels
FAR = -1  # in place of a spacing: only known at run time


def spacing(elements: int) -> int:
    """Return how to describe pixels that lie so many elements apart."""
    return elements if 1 <= elements <= MOST_SPACING else FAR


class Run(NamedTuple):
    """One axis of a box: its length, and the bytes that each pointer moves along it."""

    length: IntLike
    steps: Sequence[IntLike]


@contextmanager
def walk(b: Builder, runs: Sequence[Run], pointers: Sequence[Int]) -> Iterator[Sequence[Int]]:
    """Loop over every position of some axes, the first one slowest."""
    with ExitStack() as loops:
        for run in runs:
            pointers = loops.enter_context(_along(b, run, pointers))
        yield pointers


@contextmanager
def _along(b: Builder, run: Run, starts: Sequence[Int]) -> Iterator[Sequence[Int]]:
    pointers = [b.var(start) for start in starts]
    with b.loop(run.length, 0, -1):
        yield pointers
        for pointer, step in zip(pointers, run.steps, strict=True):
            pointer.set(pointer + step)


def for_vectors(
    b: Builder, count: IntLike, lanes: int
) -> Callable[[Callable[[Int, Int | None], None]], None]:
    """Return a function that repeats `body(index, lanes in use or None)` over `count` elements."""
    whole, rest = b.int(count) & -lanes, b.int(count) & (lanes - 1)

    def repeat(body: Callable[[Int, Int | None], None]) -> None:
        with b.loop(0, whole, lanes) as index:
            body(index, None)
        with b.if_(rest != 0):
            body(whole, rest)

    return repeat


def load_spaced(b: Builder, address: Int, storage: str, dtype: str, apart: int, count: Int | None) -> Vec:
    """Load elements that lie a small number of elements `apart`, and nothing past the last."""
    lanes = b.lanes(dtype)
    if apart == 1:
        return b.load(address, storage, dtype, count=count)
    reach = (lanes - 1) * apart + 1 if count is None else count * apart - (apart - 1)
    starts = range(0, apart * lanes, lanes)
    pieces = [b.load(address + at * ITEMSIZES[storage], storage, dtype, count=reach - at) for at in starts]
    return deinterleave(*pieces)[0]


@dataclass(frozen=True)
class Move:
    """Reads `storage` as `dtype`, and finishes it through `output`.

    `reads` and `writes` are the spacing of the pixels on the last axis, or `ALONG_CHANNELS`.
    """

    storage: str
    dtype: str
    reads: int
    writes: int
    output: Output
    has_slack: bool = False  # whether a whole square may be read at the edge of the source

    def copy(
        self, b: Builder, images: Sequence[Strided], channels: IntLike, counts: Sequence[IntLike]
    ) -> None:
        """Copy a box that is not empty. `images` are the source, the target and the epilogue's operands."""
        across = Run(channels, [image.channel for image in images])
        runs = [Run(count, [image.steps[axis] for image in images]) for axis, count in enumerate(counts)]
        starts = [image.address for image in images]
        if self.reads == self.writes == ALONG_CHANNELS:
            self._straight(b, runs, across, starts)
        elif ALONG_CHANNELS not in (self.reads, self.writes):
            self._straight(b, [across, *runs[:-1]], runs[-1], starts)
        else:
            read, written = (across, runs[-1]) if self.reads == ALONG_CHANNELS else (runs[-1], across)
            with walk(b, runs[:-1], starts) as corners:
                self._transposed(b, read, written, corners)

    def copy_block(
        self, b: Builder, images: Sequence[Strided], channels: IntLike, counts: Sequence[Int], flat: int
    ) -> None:
        """Copy a box whose last `flat` axes are one run of pixels in every image."""
        images = [Strided(x.address, x.channel, (*x.steps[:-flat], x.steps[-1])) for x in images]
        self.copy(b, images, channels, [*counts[:-flat], math.prod(counts[-flat:-1], start=counts[-1])])

    def _straight(self, b: Builder, outer: Sequence[Run], inner: Run, starts: Sequence[Int]) -> None:
        repeat, steps = for_vectors(b, inner.length, b.lanes(self.dtype)), self._steps(inner)
        with walk(b, outer, starts) as pointers:

            def vector(index: Int, count: Int | None) -> None:
                source, *targets = (p + index * step for p, step in zip(pointers, steps, strict=True))
                self._store(b, self._load(b, source, inner, count), targets, inner, count)

            repeat(vector)

    def _steps(self, run: Run) -> list[IntLike]:
        """Return the steps along vectors, as numbers where the code fixes them."""
        target, *operands = self.output.column_bytes
        return [
            run.steps[0] if self.reads == FAR else max(self.reads, 1) * ITEMSIZES[self.storage],
            run.steps[1] if self.writes == FAR else max(self.writes, 1) * target,
            *operands,
        ]

    def _transposed(self, b: Builder, read: Run, written: Run, corners: Sequence[Int]) -> None:
        """Move squares, whose rows are loaded along one axis and stored along the other."""
        lanes = b.lanes(self.dtype)
        with b.loop(0, written.length, lanes) as row, b.loop(0, read.length, lanes) as column:
            rows, columns = (written.length - row).min(lanes), (read.length - column).min(lanes)
            moves = zip(corners, written.steps, read.steps, strict=True)
            source, *targets = (corner + row * down + column * across for corner, down, across in moves)
            vectors = transpose(self._load_square(b, Place(source, written.steps[0]), rows, read, columns))
            if self.output.is_short and self.writes in (ALONG_CHANNELS, 1):
                pointers = [b.var(target) for target in targets]
                with b.forever():  # left after the last column
                    for index, vector in enumerate(vectors, 1):
                        self.output.store(b, [vector], pointers, [rows])
                        b.break_if(index == lanes or columns == index)
                        for pointer, step in zip(pointers, read.steps[1:], strict=True):
                            pointer.set(pointer + step)
            else:  # a loop, to keep the code small
                square = _square(b, lanes)
                for index, vector in enumerate(vectors):
                    b.store(square.row(index), vector)
                run = Run(columns, [square.stride, *read.steps[1:]])
                with walk(b, [run], [square.address, *targets]) as (waiting, *others):
                    self._store(b, b.load(waiting, self.dtype), others, written, rows)

    def _load_square(self, b: Builder, source: Place, rows: Int, run: Run, columns: Int) -> list[Vec]:
        """Load `rows` vectors, and make up the rest of a square with anything."""
        lanes = b.lanes(self.dtype)
        if self.reads not in (ALONG_CHANNELS, 1):
            square = _square(b, lanes)
            with walk(b, [Run(rows, [source.stride, square.stride])], [source.address, square.address]) as at:
                b.store(at[1], self._load(b, at[0], run, columns))
            return [b.load(square.row(index), self.dtype) for index in range(lanes)]
        address, vectors = source.address, []
        for index in range(1, lanes + 1):
            vectors.append(self._load(b, address, run, None if self.has_slack else columns))
            address = address + (source.stride if self.has_slack else select(rows > index, source.stride, 0))
        return vectors

    def _load(self, b: Builder, address: Int, run: Run, count: Int | None) -> Vec:
        if self.reads != FAR:
            return load_spaced(b, address, self.storage, self.dtype, max(self.reads, 1), count)
        gathered = _stack(b, "vector", b.isa.vector_bytes)
        each = Run(b.lanes(self.dtype) if count is None else count, [run.steps[0], ITEMSIZES[self.dtype]])
        with walk(b, [each], [address, gathered]) as (source, target):
            b.store(target, b.load(source, self.storage, self.dtype, lanes=1))
        return b.load(gathered, self.dtype)

    def _store(self, b: Builder, x: Vec, targets: Sequence[Int], run: Run, count: Int | None) -> None:
        if self.writes in (ALONG_CHANNELS, 1):
            self.output.store(b, [x], targets, [count])
            return
        finished, storage = _stack(b, "vector", b.isa.vector_bytes), self.output.dtype
        self.output.store(b, [x], [finished, *targets[1:]], [None])
        if self.writes == FAR:
            each = Run(x.lanes if count is None else count, [ITEMSIZES[storage], run.steps[1]])
            with walk(b, [each], [finished, targets[0]]) as (source, target):
                b.store(target, b.load(source, storage, lanes=1), storage)
            return
        x = b.load(finished, storage, lanes=x.lanes)
        for start in range(0, self.writes * x.lanes, x.lanes):
            places = range(start, start + x.lanes)
            mask = b.mask([place % self.writes == 0 for place in places], x.dtype)
            spread = permute(x, [place // self.writes for place in places])
            reach = None if count is None else count * self.writes - start
            b.store(targets[0] + start * ITEMSIZES[storage], spread, storage, count=reach, mask=mask)


def _square(b: Builder, lanes: int) -> Place:
    return Place(_stack(b, "square", lanes * b.isa.vector_bytes), b.isa.vector_bytes)


def _stack(b: Builder, name: str, size: int) -> Int:
    memory: Int = b.derived(None, name, lambda: b.buffer(size))
    return memory
