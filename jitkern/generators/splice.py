"""Copies of short runs of bytes: each row of the target is pieced together from one run of each source.

Writing a row in one go passes over the target once. A run ends with a move that overlaps the one
before it, so no dtype or length needs a mask.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from jitkern.generators.blocks import BLOCK_BYTES, Axis, BlockCopy, Span, blocked
from jitkern.generators.jitcode import JitCode
from jitkern.generators.kernel import Fixed, Passed
from jitkern.generators.pieces import load_columns, store_columns, vectors_between
from jitkern.runtime.sizes import Dim, now, product
from jitkern.runtime.views import ITEMSIZES, View
from jitkern.vector import Builder, Int, Vec
from jitkern.vector.scalar import known
from jitkern.x86 import Isa

STREAM_RUNS_FROM = 16 << 20  # bytes; copies in order gain from the last cache for longer than transposes
_UNROLLED_VECTORS = 4  # a longer run is a loop, whose size is read at run time
_SHORTEST_STREAM = 4096  # bytes; the two ends of a streamed run still go through the cache, slowly
_SHORTEST_STRING = 8192  # bytes, from which the processor's own copy is quicker than vectors
_LOOP_BYTES = 32  # of a move in a loop; wider ones are slower, as every misaligned one spans two cache lines
_PREFETCH_AHEAD = 1024  # bytes


def repeats(source: View) -> bool:
    """Tell whether a source is one element, broadcast."""
    return all(stride == 0 for stride in source.strides)


def splicing(
    target: View,
    runs: Sequence[tuple[View, Dim]],
    axes: Sequence[Axis],
    isa: Isa,
    most_rows: int = BLOCK_BYTES,
) -> "Splice":
    """Return the copy that takes so many bytes of each source for a row.

    `axes` number the rows, with strides for the target and each source that does not repeat. After
    `most_rows` along the last, the one outside it takes a step.
    """
    longest, (sources, sizes) = _UNROLLED_VECTORS * isa.vector_bytes, zip(*runs, strict=True)
    rows = max(1, BLOCK_BYTES // now(sum(sizes)))
    inner = min(rows, most_rows)
    is_large = target.size * target.itemsize >= STREAM_RUNS_FROM
    return Splice(
        (target, *(source for source in sources if not repeats(source))),
        blocked(axes, max(1, rows // min(inner, now(axes[-1].extent))), inner),
        stream=is_large and not any(longest < size < _SHORTEST_STREAM for size in sizes),
        sizes=tuple(Fixed(int(size)) if size <= longest else size for size in sizes),
        fills=tuple((source,) if repeats(source) else () for source in sources),
        itemsize=target.itemsize,
    )


@dataclass(frozen=True)
class Splice(BlockCopy):
    """A work item is a block of rows."""

    sizes: Passed  # of each run, in bytes
    fills: Passed  # for each run, the element that it repeats; nothing if it copies the next array
    itemsize: int

    def written_bytes(self) -> Dim:
        runs = product(axis.extent for axis, *_ in self.blocks) * len(self.sizes)
        return super().written_bytes() + 16 * runs

    def copy_block(self, b: Builder, block: list[Span]) -> None:
        patterns = [pattern_of(fill[0], self.itemsize) if fill else None for fill in self.fills]
        with self.walk(b, block, axes=2) as (position, *sources):
            for pattern, size in zip(patterns, self.sizes, strict=True):
                write_run(b, position, sources.pop(0) if pattern is None else pattern, size, self.stream)
                position = position + size


@dataclass(frozen=True)
class JoinColumns(JitCode):
    """Joins dense arrays of a few columns, a vector of rows at a time. A work item is a row.

    Arguments: the target, and each source.
    """

    storage: str
    widths: tuple[int, ...]
    fills: tuple[bool, ...]  # whether each source is one element, which repeats

    def gen_code(self, b: Builder) -> None:
        target, *sources = b.args(1 + len(self.widths))
        lanes, size, storage = b.lanes(self.storage), ITEMSIZES[self.storage], self.storage
        for row, rows in vectors_between(b.begin, b.end, lanes):
            columns: list[Vec] = []
            for source, width, fills in zip(sources, self.widths, self.fills, strict=True):
                if fills:
                    columns += [b.broadcast(source, storage)] * width
                else:
                    columns += load_columns(source + row * (width * size), storage, width, lanes, rows)
            store_columns(target + row * (len(columns) * size), storage, columns, rows)


@dataclass(frozen=True)
class JoinRuns(JitCode):
    """A work item is one run, of at least a vector. Arguments: each run's target, source and bytes."""

    stream: bool

    def gen_code(self, b: Builder) -> None:
        with b.loop(b.begin, b.end) as run:
            target, source, size = (b.load_int(b.arguments + run * 24 + 8 * word) for word in range(3))
            write_run(b, target, source, size, self.stream)
        if self.stream:
            b.fence()


def pattern_of(element: Int, itemsize: int) -> Vec:
    """Return a vector whose bytes are those of one element, over and over."""
    if itemsize >= 4:
        return element.b.broadcast(element, f"int{8 * itemsize}").bitcast("int32")
    return element.b.broadcast(element, f"uint{8 * itemsize}") * (0x01010101 if itemsize == 1 else 0x00010001)


def write_run(b: Builder, target: Int, source: Int | Vec, size: Int, stream: bool = False) -> None:
    """Write `size` bytes from an address or a pattern."""
    short = known(size)
    piece = min(b.isa.vector_bytes, 1 << short.bit_length() - 1) if short else _LOOP_BYTES

    def move(offset: Int | int, streamed: bool = False) -> None:
        if piece >= (4 if isinstance(source, Vec) else 16):
            x = source if isinstance(source, Vec) else b.load(source + offset, "int32", lanes=piece // 4)
            b.store(target + offset, x.low(piece // 4), stream=streamed)
        else:
            storage = f"int{8 * piece}"
            number = source.to_int() if isinstance(source, Vec) else b.load_int(source + offset, storage)
            b.store_int(target + offset, number, storage)

    def in_vectors() -> None:  # all stores but the first and the last are aligned
        move(0)
        with b.loop(piece - (target & piece - 1), size - piece, piece) as offset:
            if stream and isinstance(source, Int):
                b.prefetch(source + offset + _PREFETCH_AHEAD)
            move(offset, stream)
        move(size - piece)

    if short:
        for start in (*range(0, short - piece, piece), short - piece):
            move(start)
    elif stream or isinstance(source, Vec):
        in_vectors()
    else:
        with b.if_(size >= _SHORTEST_STRING):
            b.copy_bytes(target, source, size)
        with b.else_():
            in_vectors()
