"""Copies of short runs of bytes: each row of the target is pieced together from one run of each source.

Writing a row in one go passes over the target once. A run ends with a move that overlaps the one
before it, so no dtype or length needs a mask.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jitkern.generators.blocks import (
    BLOCK_BYTES,
    BYTES_PER_NANOSECOND,
    STREAM_BYTES,
    Axis,
    block_arguments,
    corner,
    spans,
    walk,
)
from jitkern.generators.jitcode import JitCode
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import Dim, now, product, smaller
from jitkern.runtime.views import View
from jitkern.vector import Builder, Int, Vec

_UNROLLED_VECTORS = 4  # a longer run is a loop
_SHORTEST_STREAM = 4096  # bytes; the two ends of a streamed run still go through the cache, slowly


class Run(NamedTuple):
    """How one source fills its part of a row."""

    size: int  # in bytes; 0 for a long run, whose size is read at run time
    repeats: bool  # whether it is one element, the same in every row


@dataclass(frozen=True)
class Splice(JitCode):
    """The arguments are the target, the sources, the size of each run, and the blocks of rows."""

    runs: tuple[Run, ...]
    itemsize: int
    axes: int
    stream: bool  # whether long runs bypass the cache

    def gen_code(self, b: Builder) -> None:
        """Emit the loops over work items and their rows."""
        count = len(self.runs)
        target, *sources = b.args(1 + count)
        patterns = [
            self._pattern(b, source) for source, run in zip(sources, self.runs, strict=True) if run.repeats
        ]
        copied = [source for source, run in zip(sources, self.runs, strict=True) if not run.repeats]

        def row(pointers: Sequence[Int]) -> None:
            position, readers, fills = pointers[0], iter(pointers[1:]), iter(patterns)
            for index, run in enumerate(self.runs):
                size = run.size or b.arg(1 + count + index)
                _write_run(b, position, next(fills) if run.repeats else next(readers), size, self.stream)
                position = position + size

        with b.loop(b.begin, b.end) as item:
            block = spans(b, item, 1 + 2 * count, self.axes, 1 + len(copied))
            walk(b, corner([target, *copied], block), block[-2:], row)
        if self.stream:
            b.fence()

    def _pattern(self, b: Builder, element: Int) -> Vec:
        """Return a vector whose bytes are those of one element, over and over."""
        if self.itemsize >= 4:
            return b.broadcast(element, f"int{8 * self.itemsize}").bitcast("int32")
        repeating = 0x01010101 if self.itemsize == 1 else 0x00010001
        return b.broadcast(element, f"uint{8 * self.itemsize}") * repeating


def _write_run(b: Builder, target: Int, source: Int | Vec, size: Int | int, stream: bool) -> None:
    """Write `size` bytes from an address or a pattern."""
    widest = b.isa.vector_bytes
    piece = widest if isinstance(size, Int) else min(widest, 1 << size.bit_length() - 1)

    def move(offset: Int | int, stream: bool = False) -> None:
        if piece >= 4:
            lanes = piece // 4
            x = (
                source.low(lanes)
                if isinstance(source, Vec)
                else b.load(source + offset, "int32", lanes=lanes)
            )
            b.store(target + offset, x, stream=stream)
        else:
            storage = f"int{8 * piece}"
            number = source.to_int() if isinstance(source, Vec) else b.load_int(source + offset, storage)
            b.store_int(target + offset, number, storage)

    if isinstance(size, Int):  # all stores but the first and the last are aligned
        move(0)
        with b.loop(widest - (target & widest - 1), size - widest, widest) as offset:
            move(offset, stream)
    else:
        for start in range(0, size - piece, piece):
            move(start)
    move(size - piece)


class Source(NamedTuple):
    """An array, and the bytes that it gives to each row."""

    view: View
    size: Dim

    @property
    def repeats(self) -> bool:
        """Whether it is one element, broadcast."""
        return all(stride == 0 for stride in self.view.strides)


class Splicing(NamedTuple):
    """A use of `Splice`. `axes` number the rows, with strides for the target and each copied source."""

    target: View
    sources: Sequence[Source]
    axes: Sequence[Axis]
    most_rows: int = BLOCK_BYTES  # along the last axis before the one outside it takes a step

    def lower(self, plan: Plan) -> None:
        """Add the copy to a plan."""
        longest = _UNROLLED_VECTORS * plan.isa.vector_bytes
        runs = [Run(_size_in_code(source.size, longest), source.repeats) for source in self.sources]
        sizes = [source.size for source in self.sources]
        rows = max(1, BLOCK_BYTES // now(sum(sizes)))
        inner = min(rows, self.most_rows)
        blocks, items = block_arguments(
            self.axes, [max(1, rows // min(inner, now(self.axes[-1].extent))), inner]
        )
        all_rows = product(axis.extent for axis in self.axes)
        cost = all_rows * (sum(sizes) + 16 * len(sizes)) // BYTES_PER_NANOSECOND
        arguments = [self.target, *(source.view for source in self.sources), *sizes, *blocks]
        stream = self.target.size * self.target.itemsize >= STREAM_BYTES and all(
            run.size or size >= _SHORTEST_STREAM for run, size in zip(runs, sizes, strict=True)
        )
        kernel = Splice(tuple(runs), self.target.itemsize, len(self.axes), stream)
        plan.launch(kernel, arguments, work=items, cost=cost)


def _size_in_code(size: Dim, longest: int) -> int:
    """Return a run's size, or 0 if it is past `longest`: all such sizes share a plan."""
    capped = int(smaller(size, longest + 1))
    return capped if capped <= longest else 0
