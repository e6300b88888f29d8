"""Copies in which the source and the target are contiguous along different axes.

The two axes form a matrix whose *rows* are contiguous in the source and whose *columns* are
contiguous in the target. It is moved in tiles that are transposed in registers. A last tile steps
back to overlap its neighbour, so only a matrix smaller than one tile needs masks.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from jitkern.generators.blocks import BLOCK_BYTES, STREAM_BYTES, Axis, BlockCopy, Span, blocked, merged_axes
from jitkern.generators.kernel import Passed
from jitkern.generators.splice import splicing
from jitkern.runtime.sizes import Dim, next_power_of_two, now, smaller
from jitkern.runtime.views import CACHE_LINE, ITEMSIZES, View
from jitkern.vector import Builder, Condition, Int, Vec, deinterleave, interleave, select, transpose
from jitkern.vector.dtypes import STORAGE
from jitkern.x86 import Isa

Steps: TypeAlias = tuple[Int, Int]  # a stride, and three times that

_TARGET, _SOURCE = range(2)  # the order of pointers and strides
_LARGE_BYTES = 1 << 19  # a smaller copy ignores its strides, so that one plan serves every length
_ALIGN_FROM = 256  # elements in a line
_LONGEST_RUN = 128  # bytes, for matrices whose elements are runs
_RUNS_AT_ONCE = 16  # more open lines would clash in the first cache
_PREFETCH_AHEAD = 4 * CACHE_LINE
_CONFLICTING_STRIDE = 2048  # lines near multiples of this fall in a few sets of the first cache


@dataclass(frozen=True)
class Transpose(BlockCopy):
    """Transposes a batch of matrices, converting as a store does. The last axes are the rows and columns."""

    strip: Passed  # columns
    source: str
    target: str
    lanes: int
    height: int  # of a tile; any other than `lanes` is the whole matrix's
    width: int
    packed: str  # "source" or "target" if, on that side, a tile's short lines lie end to end
    aligns: tuple[bool, bool]  # whether tiles shift to align their stores; their loads

    def copy_block(self, b: Builder, block: list[Span]) -> None:
        *batch, rows, columns = block
        with self.walk(b, batch, axes=1) as pointers:
            self._matrix(b, pointers, rows, columns)

    def _matrix(self, b: Builder, pointers: Sequence[Int], rows: Span, columns: Span) -> None:
        """Go down one narrow strip of columns after another, so that few target lines are open at once."""
        steps = [(step, step * 3) for step in (columns.strides[_TARGET], rows.strides[_SOURCE])]
        source_size, target_size = ITEMSIZES[self.source], ITEMSIZES[self.target]
        if self.aligns[_TARGET]:
            rows = self._shifted(rows, pointers[_TARGET] // target_size)
        if self.aligns[_SOURCE]:
            columns = self._shifted(columns, pointers[_SOURCE] // source_size)
        with self._strips(b, columns) as strip, self._tiles(b, rows, self.height) as row:
            target = pointers[_TARGET] + row * target_size
            source = pointers[_SOURCE] + row * steps[_SOURCE][0]

            def each_tile(move: Callable[[Builder, Int, Int, Sequence[Steps]], None]) -> None:
                with self._tiles(b, strip, self.width) as column:
                    move(b, target + column * steps[_TARGET][0], source + column * source_size, steps)

            needs_plain: Condition | bool = True
            if self.stream and not self.aligns[_TARGET]:
                per_line = CACHE_LINE // target_size
                group = row & -per_line
                has_next = group + 2 * per_line <= rows.extent
                needs_plain = (group == 0) | ~has_next
                with b.if_(has_next & (row == group)):
                    each_tile(self._stream_lines)
            with b.if_(needs_plain):
                each_tile(self._move_tile)

    def _move_tile(self, b: Builder, target: Int, source: Int, steps: Sequence[Steps]) -> None:
        lines = self._read(b, source, steps[_SOURCE])

        def write(stream: bool) -> None:
            if self.packed == "target":
                pieces = self._packed_pieces(target, self.target, self.height)
            else:
                pieces = ((at, self.height) for at in _line_starts(target, steps[_TARGET], self.width))
            for (at, count), line in zip(pieces, lines, strict=True):
                b.store(at, line, self.target, count=count, stream=stream)

        if not (self.stream and self.aligns[_TARGET]):
            write(stream=False)
            return
        with b.if_(target % CACHE_LINE == 0):  # the first and last tiles may be off a line
            write(stream=True)
        with b.else_():
            write(stream=False)

    def _stream_lines(self, b: Builder, target: Int, source: Int, steps: Sequence[Steps]) -> None:
        """Transpose two cache lines' worth of each column, and write the one whole line that lies in them."""
        staged = b.buffer(self.lanes * 2 * CACHE_LINE)
        for offset in range(0, 2 * CACHE_LINE, self.lanes * ITEMSIZES[self.target]):
            for column, line in enumerate(self._read(b, source, steps[_SOURCE])):
                b.store(staged + offset + column * 2 * CACHE_LINE, line, self.target)
            if offset >= CACHE_LINE:  # the rows before were read for the line above
                for start in _line_starts(source, steps[_SOURCE], self.lanes):
                    b.prefetch(start + _PREFETCH_AHEAD)
            source = source + steps[_SOURCE][0] * self.lanes
        for column, start in enumerate(_line_starts(target, steps[_TARGET], self.lanes)):
            gap = -start % CACHE_LINE
            for part in range(0, CACHE_LINE, b.isa.vector_bytes):
                line = b.load(staged + gap + column * 2 * CACHE_LINE + part, "int32")
                b.store(start + gap + part, line, stream=True)

    def _shifted(self, axis: Span, elements_from_zero: Int) -> Span:
        """Move the borders between blocks back to where a vector starts in memory."""
        shift = elements_from_zero % self.lanes
        return axis._replace(
            start=axis.start - shift, stop=select(axis.stop == axis.extent, axis.stop, axis.stop - shift)
        )

    @contextmanager
    def _strips(self, b: Builder, columns: Span) -> Iterator[Span]:
        if self.height != self.lanes or self.width != self.lanes:
            yield columns
            return
        with b.loop(columns.start, columns.stop, self.strip) as start:
            yield columns._replace(start=start, stop=(start + self.strip).min(columns.stop))

    @contextmanager
    def _tiles(self, b: Builder, axis: Span, side: int) -> Iterator[Int]:
        if side != self.lanes:
            yield b.int(0)
            return
        last = axis.extent - side
        with b.loop(axis.start, axis.stop, side) as start:
            yield start.min(last).max(0) if any(self.aligns) else start.min(last)

    def _read(self, b: Builder, tile: Int, steps: Steps) -> list[Vec]:
        """Return a tile as the vectors that the target takes."""
        if self.packed == "source":
            pieces = self._packed_pieces(tile, self.source, self.width)
            return deinterleave(*[b.load(at, self.source, lanes=self.lanes, count=n) for at, n in pieces])
        starts = _line_starts(tile, steps, self.height)
        rows = [b.load(at, self.source, lanes=self.lanes, count=self.width) for at in starts]
        if self.packed == "target":
            return interleave(*rows)
        return transpose(rows + rows[:1] * (self.lanes - self.height))[: self.width]

    def _packed_pieces(self, tile: Int, storage: str, vectors: int) -> Iterator[tuple[Int, int]]:
        """Yield the address of each vector of a tile that lies in one piece, and the elements left there."""
        for start in range(0, vectors * self.lanes, self.lanes):
            yield tile + start * ITEMSIZES[storage], self.height * self.width - start


def _line_starts(start: Int, steps: Steps, count: int) -> Iterator[Int]:
    """Yield `count` addresses a stride apart. Four share a register."""
    stride, triple = steps
    for line in range(count):
        if line and line % 4 == 0:
            start = start + stride * 4
        yield (start, start + stride, start + stride * 2, start + triple)[line % 4]


def _worth_packing(short: int, long: int, lanes: int) -> bool:
    """Tell whether interleaving `short` vectors takes fewer shuffles than a square tile would."""
    halvings = (short & -short).bit_length() - 1
    odd = short >> halvings
    shuffles = short * (halvings + (odd if odd > 1 else 0))
    return short < lanes and short <= long and shuffles <= lanes * lanes.bit_length()


def _tile(rows: Axis, columns: Axis, source: View, target: View, most: int) -> tuple[int, int, int, str]:
    """Return the best tile for vectors of at `most` so many lanes: its lanes, height, width and packing."""
    height, width = (int(smaller(axis.extent, most)) for axis in (rows, columns))
    down, across = (max(4, next_power_of_two(side)) for side in (height, width))
    if _worth_packing(width, height, down) and rows.strides[_SOURCE] == width * source.itemsize:
        return down, height, width, "source"
    if _worth_packing(height, width, across) and columns.strides[_TARGET] == height * target.itemsize:
        return across, height, width, "target"
    lanes = min(down, across)
    return lanes, min(height, lanes), min(width, lanes), ""


def _transposing(source: View, target: View, axes: Sequence[Axis], isa: Isa) -> Transpose:
    """Return the copy of the matrices whose rows and columns are the last two of `axes`."""
    (rows, columns), size = axes[-2:], target.size * target.itemsize
    bits = f"int{8 * source.itemsize}"  # which move if nothing converts, so that every NaN keeps its payload
    reads, writes = (bits, bits) if source.dtype == target.dtype else (source.dtype, target.dtype)
    most = isa.vector_bytes // max(source.itemsize, target.itemsize, 4)
    tile, is_large = _tile(rows, columns, source, target, most), size >= _LARGE_BYTES
    is_tuned = is_large and tile == (most, most, most, "")
    stream = is_tuned and rows.extent >= _ALIGN_FROM and target.itemsize >= 4 and size >= STREAM_BYTES
    # Aligning costs a tile in each line of tiles, and needs all lines to start alike.
    stores, loads = (
        is_tuned and along.extent >= _ALIGN_FROM and step % CACHE_LINE == 0
        for along, step in ((rows, columns.strides[_TARGET]), (columns, rows.strides[_SOURCE]))
    )
    stores &= not stream or most * target.itemsize == CACHE_LINE  # a streamed line must be written at once
    if stream and not stores and most > 8:  # shorter bursts of stores overlap better with the loads
        tile = 8, 8, 8, ""
    apart = columns.strides[_TARGET] if is_large else now(columns.strides[_TARGET])
    slack = 0 if stream else CACHE_LINE // 2
    # The cache lines of a source row in one strip, and the rows in one work item.
    if abs(apart) > CACHE_LINE and (apart + slack) % _CONFLICTING_STRIDE <= 2 * slack:
        lines, most_rows = 2 if stream else 1, 1024
    else:  # streaming leaves no target line open, so the source can be read along its rows
        lines, most_rows = (128, 64) if stream else (2, 1024)
    strip, elements = max(tile[0], lines * CACHE_LINE // source.itemsize), BLOCK_BYTES // target.itemsize
    row_block = max(most_rows, elements // now(columns.extent) // CACHE_LINE * CACHE_LINE)
    height = min(row_block, now(rows.extent))
    column_block = strip * max(1, elements // (height * strip))
    matrices = max(1, elements // (height * min(column_block, now(columns.extent))))
    blocks = blocked(axes, matrices, row_block, column_block)
    return Transpose((target, source), blocks, stream, strip, reads, writes, *tile, aligns=(stores, loads))


def _as_matrices(axes: list[Axis], target_step: Dim, source_step: Dim) -> list[Axis] | None:
    """Return the batch axes, the rows and the columns, if elements of these sizes are transposed."""
    if not axes or axes[-1].strides[_TARGET] != target_step or axes[-1].strides[_SOURCE] in (0, source_step):
        return None
    for index, columns in enumerate(axes[:-1]):
        if columns.strides[_SOURCE] == source_step:
            return [*axes[:index], *axes[index + 1 :], columns]
    return None


def transposing_copy(source: View, target: View, isa: Isa) -> BlockCopy | None:
    """Return the copy between two separate views of one shape, if it transposes or moves narrow elements."""
    converts = source.dtype != target.dtype
    if target.size == 0 or (converts and not {source.dtype, target.dtype} <= STORAGE.keys()):
        return None
    for axis in target.order[:-1]:  # read forwards, as for a quarter turn
        if source.strides[axis] == -1:
            length = source.shape[axis]
            source, target = (view.narrow(axis, length - 1, length, -1) for view in (source, target))
    axes = merged_axes([target, source], target.order)
    if found := _as_matrices(axes, target.itemsize, source.itemsize):
        return _transposing(source, target, found, isa)
    if converts or not axes or axes[-1].strides != (target.itemsize, source.itemsize):
        return None
    run = axes[-1].extent * target.itemsize  # the last axis stays last, as in swapping an image's x and y
    if run <= _LONGEST_RUN and (found := _as_matrices(axes[:-1], run, run)):
        *batch, rows, columns = found
        return splicing(target, [(source, run)], [*batch, columns, rows], isa, _RUNS_AT_ONCE)
    if target.itemsize < 4 and 4 * CACHE_LINE < run <= _LARGE_BYTES:  # other loops widen these to 32 bits
        return splicing(target, [(source, run)], axes[:-1] or [Axis(1, (0, 0))], isa)
    return None
