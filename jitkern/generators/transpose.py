"""Copies in which the source and the target are contiguous along different axes.

The two axes form a matrix whose *rows* are contiguous in the source and whose *columns* are
contiguous in the target. It is moved in tiles that are transposed in registers. A last tile steps
back to overlap its neighbour, so only a matrix smaller than one tile needs masks.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from jitkern.generators.jitcode import JitCode
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import Dim, ceil_div, now, product, smaller
from jitkern.runtime.views import View
from jitkern.vector import Builder, Int, Vec, deinterleave, interleave, transpose
from jitkern.vector.dtypes import STORAGE
from jitkern.x86 import Isa

_ITEM_ELEMENTS = 1 << 15  # in one work item, roughly
_MOST_ROWS = 1024  # in one work item
_BYTES_PER_NANOSECOND = 60
_LINE, _PAGE = 64, 4096


class _Axis(NamedTuple):
    """One axis of a copy, with strides in bytes."""

    extent: Dim
    source: Dim
    target: Dim


class _Range(NamedTuple):
    """The part of an axis that one work item covers."""

    start: Int
    stop: Int
    extent: Int
    source: Int
    target: Int


@dataclass(frozen=True)
class Transpose(JitCode):
    """Transposes a batch of matrices, converting as a store does.

    The arguments are the source, the target, the columns in a strip, and for each axis (batch axes,
    then rows, then columns) its extent, the length and number of its blocks, and its two strides.
    """

    source: str
    target: str
    batch_axes: int
    lanes: int
    height: int  # of a tile; any other than `lanes` is the whole matrix's
    width: int
    packed: str = ""  # "source" or "target": on that side, a tile's short lines lie end to end

    def gen_code(self, b: Builder) -> None:
        """Emit the loops over work items, matrices, strips and tiles."""
        with b.loop(b.begin, b.end) as item:
            *batch, rows, columns = self._ranges(b, item)
            source, target = b.arg(0), b.arg(1)
            for axis in batch:
                source, target = source + axis.start * axis.source, target + axis.start * axis.target
            if not batch:
                self._block(b, source, target, rows, columns)
                return
            source, target = b.var(source), b.var(target)
            with b.loop(batch[-1].start, batch[-1].stop):
                self._block(b, source, target, rows, columns)
                source.set(source + batch[-1].source)
                target.set(target + batch[-1].target)

    def _ranges(self, b: Builder, item: Int) -> list[_Range]:
        ranges = []
        for axis in reversed(range(self.batch_axes + 2)):
            extent, block, blocks, source, target = (b.arg(3 + 5 * axis + field) for field in range(5))
            item, index = item.divmod(blocks) if axis else (item, item)
            start = index * block
            ranges.append(_Range(start, (start + block).min(extent), extent, source, target))
        return ranges[::-1]

    def _block(self, b: Builder, source: Int, target: Int, rows: _Range, columns: _Range) -> None:
        """Go down one narrow strip of columns after another, so that few target lines are open at once."""
        sizes = STORAGE[self.source][0], STORAGE[self.target][0]
        row_steps, column_steps = (rows.source, rows.source * 3), (columns.target, columns.target * 3)
        with (
            self._strips(b, columns) as strip,
            self._tiles(b, rows, self.height) as row,
        ):
            row_source, row_target = source + row * rows.source, target + row * sizes[1]
            with self._tiles(b, strip, self.width) as column:
                lines = self._read(b, row_source + column * sizes[0], row_steps)
                self._write(b, row_target + column * columns.target, column_steps, lines)

    @contextmanager
    def _strips(self, b: Builder, columns: _Range) -> Iterator[_Range]:
        if self.height != self.lanes or self.width != self.lanes:
            yield columns
            return
        with b.loop(columns.start, columns.stop, b.arg(2)) as start:
            yield columns._replace(start=start, stop=(start + b.arg(2)).min(columns.stop))

    @contextmanager
    def _tiles(self, b: Builder, axis: _Range, side: int) -> Iterator[Int]:
        if side != self.lanes:
            yield b.int(0)
            return
        last = axis.extent - side
        with b.loop(axis.start, axis.stop, side) as start:
            yield start.min(last)

    def _read(self, b: Builder, corner: Int, steps: tuple[Int, Int]) -> list[Vec]:
        """Return a tile as the vectors that the target takes."""
        if self.packed == "source":
            pieces = self._packed_pieces(corner, self.source, self.width)
            return deinterleave(*[b.load(at, self.source, lanes=self.lanes, count=n) for at, n in pieces])
        starts = _walk(corner, steps, self.height)
        rows = [b.load(at, self.source, lanes=self.lanes, count=self.width) for at in starts]
        if self.packed == "target":
            return interleave(*rows)
        return transpose(rows + rows[:1] * (self.lanes - self.height))[: self.width]

    def _write(self, b: Builder, corner: Int, steps: tuple[Int, Int], lines: list[Vec]) -> None:
        pieces = ((at, self.height) for at in _walk(corner, steps, self.width))
        written = self._packed_pieces(corner, self.target, self.height) if self.packed == "target" else pieces
        for (at, count), line in zip(written, lines, strict=True):
            b.store(at, line, self.target, count=count)

    def _packed_pieces(self, corner: Int, storage: str, vectors: int) -> Iterator[tuple[Int, int]]:
        """Yield the address of each vector of a tile that lies in one piece, and the elements left there."""
        for start in range(0, vectors * self.lanes, self.lanes):
            yield corner + start * STORAGE[storage][0], self.height * self.width - start


def _walk(start: Int, steps: tuple[Int, Int], count: int) -> Iterator[Int]:
    """Yield `count` addresses a stride apart, given that stride and its triple. Four share a register."""
    stride, triple = steps
    for line in range(count):
        if line and line % 4 == 0:
            start = start + stride * 4
        yield (start, start + stride, start + stride * 2, start + triple)[line % 4]


def _merged_axes(source: View, target: View) -> list[_Axis]:
    """Return the axes in the target's order, with neighbours joined where both arrays allow."""
    merged: list[_Axis] = []
    for index in target.order:
        axis = _Axis(target.shape[index], source.byte_strides[index], target.byte_strides[index])
        if axis.extent == 1:
            continue
        if merged and merged[-1][1:] == (axis.extent * axis.source, axis.extent * axis.target):
            axis = axis._replace(extent=axis.extent * merged.pop().extent)
        merged.append(axis)
    return merged


def _worth_packing(short: int, long: int, lanes: int) -> bool:
    """Tell whether interleaving `short` vectors takes fewer shuffles than a square tile would."""
    halvings = (short & -short).bit_length() - 1
    odd = short >> halvings
    shuffles = short * (halvings + (odd if odd > 1 else 0))
    return short < lanes and short <= long and shuffles <= lanes * lanes.bit_length()


@dataclass(frozen=True)
class TransposingCopy:
    """A copy that `Transpose` can do. The last two of `axes` are the matrix's rows and columns."""

    source: View
    target: View
    axes: tuple[_Axis, ...]
    isa: Isa

    def kernel(self) -> Transpose:
        """Return the generator with the best tile for this matrix."""
        source, target, (*batch, rows, columns) = self.source, self.target, self.axes
        dtypes = source.dtype, target.dtype
        if source.dtype == target.dtype:  # move the bits, so that every NaN keeps its payload
            dtypes = (f"int{8 * source.itemsize}",) * 2
        most = self.isa.vector_bytes // max(source.itemsize, target.itemsize, 4)
        height, width = (int(smaller(axis.extent, most)) for axis in (rows, columns))
        down, across = (max(4, 1 << (side - 1).bit_length()) for side in (height, width))
        if _worth_packing(width, height, down) and rows.source == width * source.itemsize:
            return Transpose(*dtypes, len(batch), down, height, width, "source")
        if _worth_packing(height, width, across) and columns.target == height * target.itemsize:
            return Transpose(*dtypes, len(batch), across, height, width, "target")
        lanes = min(down, across)
        return Transpose(*dtypes, len(batch), lanes, min(height, lanes), min(width, lanes))

    def lower(self, plan: Plan) -> None:
        """Add the copy to a plan."""
        kernel, (*batch, rows, columns) = self.kernel(), self.axes
        # Two lines of each source row at a time; one if the target's lines all compete for a cache set.
        lines = 1 if now(columns.target) % _PAGE == 0 else 2
        strip = max(kernel.lanes, lines * _LINE // self.source.itemsize)
        row_block = max(_MOST_ROWS, _ITEM_ELEMENTS // now(columns.extent) // _LINE * _LINE)
        height = min(row_block, now(rows.extent))
        column_block = strip * max(1, _ITEM_ELEMENTS // (height * strip))
        matrices = max(1, _ITEM_ELEMENTS // (height * min(column_block, now(columns.extent))))
        blocks = [*[1] * len(batch), matrices, row_block, column_block][1:]
        arguments: list[View | Dim] = [self.source, self.target, strip]
        counts = [ceil_div(axis.extent, block) for axis, block in zip(self.axes, blocks, strict=True)]
        for axis, block, count in zip(self.axes, blocks, counts, strict=True):
            arguments += [axis.extent, block, count, axis.source, axis.target]
        cost = self.target.size * self.target.itemsize // _BYTES_PER_NANOSECOND
        plan.launch(kernel, arguments, work=product(counts), cost=cost)


def transposing_copy(source: View, target: View, isa: Isa) -> TransposingCopy | None:
    """Return the copy between two views of one shape that do not overlap, if it transposes anything."""
    if target.size == 0 or (
        source.dtype != target.dtype and not {source.dtype, target.dtype} <= STORAGE.keys()
    ):
        return None
    *batch, rows = _merged_axes(source, target) or [_Axis(1, 0, 0)]
    if rows.target != target.itemsize or rows.source in (0, source.itemsize):
        return None
    for index, columns in enumerate(batch):
        if columns.source == source.itemsize:
            return TransposingCopy(source, target, (*batch[:index], *batch[index + 1 :], rows, columns), isa)
    return None
