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

from jitkern.generators.blocks import BlockCopy, Span
from jitkern.generators.kernel import Fixed, Part, Passed
from jitkern.runtime.views import CACHE_LINE, ITEMSIZES
from jitkern.vector import Builder, Condition, Int, Vec, deinterleave, interleave, select, transpose
from jitkern.vector.scalar import known

TARGET, SOURCE = range(2)  # the order of pointers and strides
PREFETCH_AHEAD = 4 * CACHE_LINE


class Side(NamedTuple):
    """The rows or the columns of a tile."""

    lines: int
    tiled: bool  # or else the matrix has no more than these
    fold: int = 1  # the lines for each position on the axis

    @property
    def positions(self) -> int:
        return self.lines // self.fold


@dataclass(frozen=True)
class Tile(Part):
    """The part of a matrix that is in registers at once."""

    lanes: int
    down: Side
    across: Side
    packed: str = ""  # "source" or "target" if, on that side, its short lines lie end to end
    fold_strides: Passed = (Fixed(0), Fixed(0))  # of folded columns in the target; of such rows in the source


class _Lines:
    """The addresses of a tile's lines in the array where they are contiguous."""

    def __init__(self, side: Side, stride: Int, fold_stride: Int) -> None:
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
    source: str
    target: str
    tile: Tile
    aligns: tuple[bool, bool]  # whether tiles shift to align their stores; their loads

    def copy_block(self, b: Builder, block: list[Span]) -> None:
        *batch, rows, columns = block
        with self.walk(b, batch, axes=1) as pointers:
            self._matrix(b, pointers, rows, columns)

    def _matrix(self, b: Builder, pointers: Sequence[Int], rows: Span, columns: Span) -> None:
        """Go down one narrow strip of columns after another, so that few target lines are open at once."""
        lines = (
            _Lines(self.tile.across, columns.strides[TARGET], self.tile.fold_strides[TARGET]),
            _Lines(self.tile.down, rows.strides[SOURCE], self.tile.fold_strides[SOURCE]),
        )
        source_size, target_size = ITEMSIZES[self.source], ITEMSIZES[self.target]
        if self.aligns[TARGET]:
            rows = self._shifted(rows, pointers[TARGET] // target_size)
        if self.aligns[SOURCE]:
            columns = self._shifted(columns, pointers[SOURCE] // source_size)
        with self._strips(b, columns) as strip, self._tiles(b, rows, self.tile.down) as row:
            target = pointers[TARGET] + row * (self.tile.down.fold * target_size)
            source = pointers[SOURCE] + row * rows.strides[SOURCE]

            def each_tile(move: Callable[[Builder, Int, Int, Sequence[_Lines]], None]) -> None:
                with self._tiles(b, strip, self.tile.across) as column:
                    right = column * (self.tile.across.fold * source_size)
                    move(b, target + column * columns.strides[TARGET], source + right, lines)

            needs_plain: Condition | bool = True
            if self.stream and not self.aligns[TARGET]:
                per_line = CACHE_LINE // target_size
                group = row & -per_line
                has_next = group + 2 * per_line <= rows.extent
                needs_plain = (group == 0) | ~has_next
                with b.if_(has_next & (row == group)):
                    each_tile(self._stream_lines)
            with b.if_(needs_plain):
                each_tile(self._move_tile)

    def _move_tile(self, b: Builder, target: Int, source: Int, lines: Sequence[_Lines]) -> None:
        vectors, height = self._read(b, source, lines[SOURCE]), self.tile.down.lines
        for array, tile in enumerate((target, source)):
            if known(self.ahead[array]) != 0:
                for start in lines[array].starts(tile + self.ahead[array]):
                    b.prefetch(start)

        def write(stream: bool) -> None:
            if self.tile.packed == "target":
                pieces = self._packed_pieces(target, self.target, height)
            else:
                pieces = ((at, height) for at in lines[TARGET].starts(target))
            for (at, count), x in zip(pieces, vectors, strict=True):
                b.store(at, x, self.target, count=count, stream=stream)

        if not (self.stream and self.aligns[TARGET]):
            write(stream=False)
            return
        with b.if_(target % CACHE_LINE == 0):  # the first and last tiles may be off a line
            write(stream=True)
        with b.else_():
            write(stream=False)

    def _stream_lines(self, b: Builder, target: Int, source: Int, lines: Sequence[_Lines]) -> None:
        """Transpose two cache lines' worth of each column, and write the one whole line that lies in them."""
        staged = b.buffer(self.tile.lanes * 2 * CACHE_LINE)
        for offset in range(0, 2 * CACHE_LINE, self.tile.lanes * ITEMSIZES[self.target]):
            for column, line in enumerate(self._read(b, source, lines[SOURCE])):
                b.store(staged + offset + column * 2 * CACHE_LINE, line, self.target)
            if offset >= CACHE_LINE:  # the rows before were read for the line above
                for start in lines[SOURCE].starts(source):
                    b.prefetch(start + PREFETCH_AHEAD)
            source = source + lines[SOURCE].outer[0] * self.tile.lanes
        for column, start in enumerate(lines[TARGET].starts(target)):
            gap = -start % CACHE_LINE
            for part in range(0, CACHE_LINE, b.isa.vector_bytes):
                line = b.load(staged + gap + column * 2 * CACHE_LINE + part, "int32")
                b.store(start + gap + part, line, stream=True)

    def _shifted(self, axis: Span, elements_from_zero: Int) -> Span:
        """Move the borders between blocks back to where a vector starts in memory."""
        shift = elements_from_zero % self.tile.lanes
        return axis._replace(
            start=axis.start - shift, stop=select(axis.stop == axis.extent, axis.stop, axis.stop - shift)
        )

    @contextmanager
    def _strips(self, b: Builder, columns: Span) -> Iterator[Span]:
        if not (self.tile.down.tiled and self.tile.across.tiled):
            yield columns
            return
        with b.loop(columns.start, columns.stop, self.strip) as start:
            yield columns._replace(start=start, stop=(start + self.strip).min(columns.stop))

    @contextmanager
    def _tiles(self, b: Builder, axis: Span, side: Side) -> Iterator[Int]:
        if not side.tiled:
            yield b.int(0)
            return
        last = axis.extent - side.positions
        with b.loop(axis.start, axis.stop, side.positions) as start:
            yield start.min(last).max(0) if any(self.aligns) else start.min(last)

    def _read(self, b: Builder, tile: Int, lines: _Lines) -> list[Vec]:
        """Return a tile as the vectors that the target takes."""
        width, lanes = self.tile.across.lines, self.tile.lanes
        if self.tile.packed == "source":
            pieces = self._packed_pieces(tile, self.source, width)
            return deinterleave(*[b.load(at, self.source, lanes=lanes, count=n) for at, n in pieces])
        rows = [b.load(at, self.source, lanes=lanes, count=width) for at in lines.starts(tile)]
        if self.tile.packed == "target":
            return interleave(*rows)
        return transpose(rows + rows[:1] * (lanes - len(rows)))[:width]

    def _packed_pieces(self, tile: Int, storage: str, vectors: int) -> Iterator[tuple[Int, int]]:
        """Yield the address of each vector of a tile that lies in one piece, and the elements left there."""
        for start in range(0, vectors * self.tile.lanes, self.tile.lanes):
            yield tile + start * ITEMSIZES[storage], self.tile.down.lines * self.tile.across.lines - start
