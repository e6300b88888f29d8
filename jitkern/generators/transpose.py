"""Copies in which the source and the target are contiguous along different axes.

The two axes form a matrix whose *rows* are contiguous in the source and whose *columns* are
contiguous in the target. It is moved in tiles that are transposed in registers. A last tile steps
back to overlap its neighbour, so only a matrix smaller than one tile needs masks. An axis that is too
short for a tile, such as an image's colours, is *folded* into the one that continues it in memory.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from jitkern.generators.blocks import BLOCK_BYTES, STREAM_BYTES, Axis, BlockCopy, Span, blocked, merged_axes
from jitkern.generators.kernel import Fixed, Passed
from jitkern.generators.splice import splicing
from jitkern.runtime.sizes import Dim, next_power_of_two, now, smaller
from jitkern.runtime.views import CACHE_LINE, ITEMSIZES, View
from jitkern.vector import Builder, Condition, Int, Vec, deinterleave, interleave, select, transpose
from jitkern.vector.dtypes import STORAGE
from jitkern.vector.scalar import known
from jitkern.x86 import Isa

_TARGET, _SOURCE = range(2)  # the order of pointers and strides
_LARGE_BYTES = 1 << 19  # a smaller copy ignores its strides, so that one plan serves every length
_PREFETCHED_BYTES = 6 << 20  # from which the processor follows too few of a copy's lines by itself
_ALIGN_FROM = 256  # elements in a line
_LONGEST_RUN = 2048  # bytes, for matrices whose elements are runs
_RUNS_AT_ONCE = 16  # more open lines would clash in the first cache
_PREFETCH_AHEAD = 4 * CACHE_LINE
_CONFLICTING_STRIDE = 2048  # lines near multiples of this fall in a few sets of the first cache


class _Side(NamedTuple):
    """The rows or the columns of a tile."""

    lines: int
    tiled: bool  # or else the matrix has no more than these
    fold: int = 1  # the lines for each position on the axis

    @property
    def positions(self) -> int:
        return self.lines // self.fold


class _Lines:
    """The addresses of a tile's lines in the array where they are contiguous."""

    def __init__(self, side: _Side, stride: Int, fold_stride: Int) -> None:
        self.side, self.outer, self.inner = side, (stride, stride * 3), (fold_stride, fold_stride * 3)

    def starts(self, tile: Int) -> Iterator[Int]:
        for start in self._spaced(tile, *self.outer, self.side.positions):
            yield from self._spaced(start, *self.inner, self.side.fold)

    @staticmethod
    def _spaced(start: Int, stride: Int, triple: Int, count: int) -> Iterator[Int]:
        for line in range(count):  # four share a register
            if line and line % 4 == 0:
                start = start + stride * 4
            yield (start, start + stride, start + stride * 2, start + triple)[line % 4]


@dataclass(frozen=True)
class Transpose(BlockCopy):
    """Transposes a batch of matrices, converting as a store does. The last axes are the rows and columns."""

    strip: Passed  # columns
    ahead: Passed  # the bytes by which each array is prefetched
    fold_strides: Passed  # of the folded columns in the target, and of the folded rows in the source
    source: str
    target: str
    lanes: int
    down: _Side
    across: _Side
    packed: str  # "source" or "target" if, on that side, a tile's short lines lie end to end
    aligns: tuple[bool, bool]  # whether tiles shift to align their stores; their loads

    def copy_block(self, b: Builder, block: list[Span]) -> None:
        *batch, rows, columns = block
        with self.walk(b, batch, axes=1) as pointers:
            self._matrix(b, pointers, rows, columns)

    def _matrix(self, b: Builder, pointers: Sequence[Int], rows: Span, columns: Span) -> None:
        """Go down one narrow strip of columns after another, so that few target lines are open at once."""
        lines = (
            _Lines(self.across, columns.strides[_TARGET], self.fold_strides[_TARGET]),
            _Lines(self.down, rows.strides[_SOURCE], self.fold_strides[_SOURCE]),
        )
        source_size, target_size = ITEMSIZES[self.source], ITEMSIZES[self.target]
        if self.aligns[_TARGET]:
            rows = self._shifted(rows, pointers[_TARGET] // target_size)
        if self.aligns[_SOURCE]:
            columns = self._shifted(columns, pointers[_SOURCE] // source_size)
        with self._strips(b, columns) as strip, self._tiles(b, rows, self.down) as row:
            target = pointers[_TARGET] + row * (self.down.fold * target_size)
            source = pointers[_SOURCE] + row * rows.strides[_SOURCE]

            def each_tile(move: Callable[[Builder, Int, Int, Sequence[_Lines]], None]) -> None:
                with self._tiles(b, strip, self.across) as column:
                    right = column * (self.across.fold * source_size)
                    move(b, target + column * columns.strides[_TARGET], source + right, lines)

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

    def _move_tile(self, b: Builder, target: Int, source: Int, lines: Sequence[_Lines]) -> None:
        vectors, height = self._read(b, source, lines[_SOURCE]), self.down.lines
        for array, tile in enumerate((target, source)):
            if known(self.ahead[array]) != 0:
                for start in lines[array].starts(tile + self.ahead[array]):
                    b.prefetch(start)

        def write(stream: bool) -> None:
            if self.packed == "target":
                pieces = self._packed_pieces(target, self.target, height)
            else:
                pieces = ((at, height) for at in lines[_TARGET].starts(target))
            for (at, count), x in zip(pieces, vectors, strict=True):
                b.store(at, x, self.target, count=count, stream=stream)

        if not (self.stream and self.aligns[_TARGET]):
            write(stream=False)
            return
        with b.if_(target % CACHE_LINE == 0):  # the first and last tiles may be off a line
            write(stream=True)
        with b.else_():
            write(stream=False)

    def _stream_lines(self, b: Builder, target: Int, source: Int, lines: Sequence[_Lines]) -> None:
        """Transpose two cache lines' worth of each column, and write the one whole line that lies in them."""
        staged = b.buffer(self.lanes * 2 * CACHE_LINE)
        for offset in range(0, 2 * CACHE_LINE, self.lanes * ITEMSIZES[self.target]):
            for column, line in enumerate(self._read(b, source, lines[_SOURCE])):
                b.store(staged + offset + column * 2 * CACHE_LINE, line, self.target)
            if offset >= CACHE_LINE:  # the rows before were read for the line above
                for start in lines[_SOURCE].starts(source):
                    b.prefetch(start + _PREFETCH_AHEAD)
            source = source + lines[_SOURCE].outer[0] * self.lanes
        for column, start in enumerate(lines[_TARGET].starts(target)):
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
        if not (self.down.tiled and self.across.tiled):
            yield columns
            return
        with b.loop(columns.start, columns.stop, self.strip) as start:
            yield columns._replace(start=start, stop=(start + self.strip).min(columns.stop))

    @contextmanager
    def _tiles(self, b: Builder, axis: Span, side: _Side) -> Iterator[Int]:
        if not side.tiled:
            yield b.int(0)
            return
        last = axis.extent - side.positions
        with b.loop(axis.start, axis.stop, side.positions) as start:
            yield start.min(last).max(0) if any(self.aligns) else start.min(last)

    def _read(self, b: Builder, tile: Int, lines: _Lines) -> list[Vec]:
        """Return a tile as the vectors that the target takes."""
        width = self.across.lines
        if self.packed == "source":
            pieces = self._packed_pieces(tile, self.source, width)
            return deinterleave(*[b.load(at, self.source, lanes=self.lanes, count=n) for at, n in pieces])
        rows = [b.load(at, self.source, lanes=self.lanes, count=width) for at in lines.starts(tile)]
        if self.packed == "target":
            return interleave(*rows)
        return transpose(rows + rows[:1] * (self.lanes - len(rows)))[:width]

    def _packed_pieces(self, tile: Int, storage: str, vectors: int) -> Iterator[tuple[Int, int]]:
        """Yield the address of each vector of a tile that lies in one piece, and the elements left there."""
        for start in range(0, vectors * self.lanes, self.lanes):
            yield tile + start * ITEMSIZES[storage], self.down.lines * self.across.lines - start


def _worth_packing(short: int, long: int, lanes: int) -> bool:
    """Tell whether interleaving `short` vectors takes fewer shuffles than a square tile would."""
    halvings = (short & -short).bit_length() - 1
    odd = short >> halvings
    shuffles = short * (halvings + (odd if odd > 1 else 0))
    return short < lanes and short <= long and shuffles <= lanes * lanes.bit_length()


def _tile(rows: Axis, columns: Axis, source: View, target: View, most: int) -> tuple[int, _Side, _Side, str]:
    """Return the best tile for vectors of at `most` so many lanes: its lanes, sides and packing."""
    height, width = (int(smaller(axis.extent, most)) for axis in (rows, columns))
    down, across = (max(4, next_power_of_two(side)) for side in (height, width))
    if _worth_packing(width, height, down) and rows.strides[_SOURCE] == width * source.itemsize:
        lanes, packed = down, "source"
    elif _worth_packing(height, width, across) and columns.strides[_TARGET] == height * target.itemsize:
        lanes, packed = across, "target"
    else:
        lanes, packed = min(down, across), ""
    return lanes, _Side(min(height, lanes), height >= lanes), _Side(min(width, lanes), width >= lanes), packed


def _distance(stride: int, lines: int, along: int) -> int:
    """Return the bytes by which to prefetch: so many `lines` on if they are short, or else `along` each."""
    return max(lines * stride, 4096) if 0 < stride < 2048 else along


def _square(lanes: int) -> tuple[int, _Side, _Side, str]:
    return lanes, _Side(lanes, True), _Side(lanes, True), ""


def _fold(batch: list[Axis], axis: Axis, array: int, lanes: int) -> tuple[Axis, _Side, Passed]:
    """Return an axis that is contiguous in one array, its side of a tile, and the stride within its fold.

    A short axis is folded into one that continues it, which then leaves the `batch`.
    """
    lines = int(smaller(axis.extent, lanes))
    for outer in batch if 2 * lines <= lanes else ():
        if outer.strides[array] == lines * axis.strides[array] and outer.extent >= lanes // lines:
            batch.remove(outer)
            return outer, _Side(lanes - lanes % lines, True, lines), axis.strides[1 - array]
    return axis, _Side(lines, lines == lanes), Fixed(0)


def _transposing(source: View, target: View, axes: Sequence[Axis], isa: Isa) -> Transpose:
    """Return the copy of the matrices whose rows and columns are the last two of `axes`."""
    (*batch, rows, columns), size = axes, target.size * target.itemsize
    bits = f"int{8 * source.itemsize}"  # which move if nothing converts, so that every NaN keeps its payload
    reads, writes = (bits, bits) if source.dtype == target.dtype else (source.dtype, target.dtype)
    most = isa.vector_bytes // max(source.itemsize, target.itemsize, 4)
    tile, is_large = _tile(rows, columns, source, target, most), size >= _LARGE_BYTES
    is_tuned = is_large and tile == _square(most)
    long_rows, down, within_rows = _fold(batch, rows, _TARGET, most)
    long_columns, across, within_columns = _fold(batch, columns, _SOURCE, most)
    folds = Fixed(0), Fixed(0)
    if down.fold * across.fold > 1 and 2 * min(down.lines, across.lines) > most:
        rows, columns, tile = long_rows, long_columns, (most, down, across, "")
        axes, folds = [*batch, rows, columns], (within_columns, within_rows)
    stream = is_tuned and rows.extent >= _ALIGN_FROM and target.itemsize >= 4 and size >= STREAM_BYTES
    # Aligning costs a tile in each line of tiles, and needs all lines to start alike.
    stores, loads = (
        is_tuned and along.extent >= _ALIGN_FROM and step % CACHE_LINE == 0
        for along, step in ((rows, columns.strides[_TARGET]), (columns, rows.strides[_SOURCE]))
    )
    stores &= not stream or most * target.itemsize == CACHE_LINE  # a streamed line must be written at once
    if stream and not stores and most > 8:  # shorter bursts of stores overlap better with the loads
        tile = _square(8)
    apart = columns.strides[_TARGET] if is_large else now(columns.strides[_TARGET])
    slack = 0 if stream else CACHE_LINE // 2
    # The cache lines of a source row in one strip, and the rows in one work item.
    if abs(apart) > CACHE_LINE and (apart + slack) % _CONFLICTING_STRIDE <= 2 * slack:
        lines, most_rows = 2 if stream else 1, 1024
    else:  # streaming leaves no target line open, so the source can be read along its rows
        lines, most_rows = (128, 64) if stream else (2, 1024)
    strip = tile[2].positions * max(1, lines * CACHE_LINE // source.itemsize // tile[0])
    elements = BLOCK_BYTES // (target.itemsize * tile[1].fold * tile[2].fold)
    row_block = max(most_rows, elements // now(columns.extent) // CACHE_LINE * CACHE_LINE)
    height = min(row_block, now(rows.extent))
    column_block = strip * max(1, elements // (height * strip))
    matrices = max(1, elements // (height * min(column_block, now(columns.extent))))
    ahead: Passed = Fixed(0), Fixed(0)
    if now(size) >= _PREFETCHED_BYTES and not (tile[3] and target.itemsize < 4):  # packed bytes are too busy
        target_ahead = Fixed(0) if stream else _distance(now(apart), strip, _PREFETCH_AHEAD)
        ahead = target_ahead, _distance(now(rows.strides[_SOURCE]), 64, 2 * _PREFETCH_AHEAD)
    blocks = blocked(axes, matrices, row_block, column_block)
    return Transpose(
        (target, source), blocks, stream, strip, ahead, folds, reads, writes, *tile, (stores, loads)
    )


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
    shortest = 32 if now(target.size) > 10_000 else 4 * CACHE_LINE  # a short run's size goes into the code
    if target.itemsize < 4 and shortest < run <= _LARGE_BYTES:  # other loops widen these to 32 bits
        return splicing(target, [(source, run)], axes[:-1] or [Axis(1, (0, 0))], isa)
    return None
