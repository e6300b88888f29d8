"""Copies columns of B into panels, whose rows are adjacent, aligned and padded with zeros."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

from jitkern.generators.brgemm.output import Place
from jitkern.generators.brgemm.problem import steps
from jitkern.generators.brgemm.tile import Format
from jitkern.generators.jitcode import JitCode
from jitkern.runtime.views import ITEMSIZES, View
from jitkern.vector import Builder, Int, Vec, deinterleave, select, transpose, where

MOST_INTERLEAVED = 12  # with more steps of k, sorting them takes more shuffles than transposing a square


def is_interleaved(b: View) -> bool:
    """Tell whether a B is short columns with no gaps between them, as the transpose of many points is."""
    k = b.shape[-2]
    return k <= MOST_INTERLEAVED and b.strides[-2:] == (1, k) and b.size >= 512


@dataclass(frozen=True)
class Packing:
    """From a matrix stored as `dtype` to panels of `format.b` that are `width` columns wide."""

    dtype: str
    format: Format
    width: int
    transposed: bool  # whether the source's steps of k, not its columns, are adjacent
    whole_groups: bool  # whether k is a multiple of the group
    interleaved: int = 0  # k, if the source `is_interleaved`

    @property
    def row_bytes(self) -> int:
        """The bytes in one row of a panel, which holds a group of steps of k."""
        return self.width * self.format.column_bytes

    @property
    def is_plain_copy(self) -> bool:
        """Whether a row of a panel is a row of the source, so that a tile can pack what it loads."""
        return not self.transposed and self.format.group == 1

    def pack(self, b: Builder, source: Place, target: Int, depth: Int, columns: Int) -> None:
        """Fill one panel from `columns` columns at `source`, whose stride is the one that is not 1."""
        if not self.transposed:
            self._copy(b, source, target, depth, columns)
        elif self.interleaved:
            self._deinterleave(b, source, target, columns)
        elif self.whole_groups and self.format.group > 1 and self.format.column_bytes == 4:
            # Each group fills a lane already, so it moves as the bits of one float32 would.
            lanes = replace(self, dtype="float32", format=Format("float32", "float32"))
            lanes._transpose(b, source, target, depth // self.format.group, columns)
        else:
            self._transpose(b, source, target, depth, columns)

    def _copy(self, b: Builder, source: Place, target: Int, depth: Int, columns: Int) -> None:
        group, lanes = self.format.group, self.format.lanes(b.isa)
        starts = range(0, self.width, lanes)
        counts = [columns - start for start in starts]
        reading, writing = b.var(source.address), b.var(target)

        def copy_group(present: Int) -> None:
            for start, count in zip(starts, counts, strict=True):
                rows = Place(reading + start * ITEMSIZES[self.dtype], source.stride)
                vectors = [self._load(b, rows.row(i), select(present > i, count, 0)) for i in range(group)]
                self._store(b, writing + start * self.format.column_bytes, vectors)
            reading.set(reading + b.int(source.stride) * group)
            writing.set(writing + self.row_bytes)

        with b.loop(depth // group, 0, -1):
            copy_group(b.int(group))
        if not self.whole_groups:
            with b.if_(depth % group != 0):
                copy_group(depth % group)

    def _deinterleave(self, b: Builder, source: Place, target: Int, columns: Int) -> None:
        lanes, k = self.format.lanes(b.isa), self.interleaved
        with steps(b, 0, self.width, lanes) as start:
            vectors = Place(source.row(start), lanes * ITEMSIZES[self.dtype])
            for is_whole in b.switch(select(start + lanes <= columns, 1, 0), (1, 0)):  # masks are slow
                count = b.int(lanes * k) if is_whole else (columns - start) * k
                rows = deinterleave(*(self._load(b, vectors.row(i), count - i * lanes) for i in range(k)))
                for step, row in enumerate(rows):
                    self._store(b, target + start * self.format.column_bytes + step * self.row_bytes, [row])

    def _transpose(self, b: Builder, source: Place, target: Int, depth: Int, columns: Int) -> None:
        group, lanes = self.format.group, self.format.lanes(b.isa)
        with steps(b, 0, self.width, lanes) as start:
            # Columns past the last read it again, and are then cleared.
            first, last = source.row(start.min(columns - 1)), source.row(columns - 1)
            inside = b.first(columns - start, self.format.total)
            writing = b.var(target + start * self.format.column_bytes)
            with steps(b, 0, depth, lanes) as step:
                left, offset = depth - step, step * ITEMSIZES[self.dtype]
                count, row, rows = left.min(lanes), first, []
                for _ in range(lanes):
                    rows.append(self._load(b, row + offset, count))
                    row = select(row == last, row, row + source.stride)
                vectors = transpose(rows)
                for index in range(0, lanes, group):
                    with b.if_(left > index):
                        grouped = [where(inside, x, 0) for x in vectors[index : index + group]]
                        self._store(b, writing + index // group * self.row_bytes, grouped)
                writing.set(writing + lanes // group * self.row_bytes)

    def _load(self, b: Builder, address: Int, count: Int) -> Vec:
        if self.format.group == 1:
            return b.load(address, self.dtype, self.format.total, count=count)
        return b.load(address, f"uint{8 * ITEMSIZES[self.dtype]}", count=count)  # the bits, to be joined

    def _store(self, b: Builder, address: Int, group: Sequence[Vec]) -> None:
        if len(group) == 1:
            b.store(address, group[0], self.format.b)
        else:
            bits = 8 * ITEMSIZES[self.dtype]
            joined = reduce(operator.or_, (x << bits * step for step, x in enumerate(group[1:], 1)), group[0])
            b.store(address, joined, "int32" if self.format.column_bytes == 4 else "uint16")


@dataclass(frozen=True)
class PackCode(JitCode):
    """Packs whole matrices. A work item is one panel."""

    packing: Packing

    def gen_code(self, b: Builder) -> None:
        source, target, matrix_stride, stride, depth, columns, panels, panel_bytes = b.args(8)
        packing = self.packing
        column_stride = stride if packing.transposed else ITEMSIZES[packing.dtype]
        with b.loop(b.begin, b.end) as item:
            matrix, panel = item.divmod(panels)
            first = panel * packing.width
            corner = Place(source + matrix * matrix_stride + first * column_stride, stride)
            packing.pack(b, corner, target + item * panel_bytes, depth, (columns - first).min(packing.width))
