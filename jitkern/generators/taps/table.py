"""Reading the rows of a table, in order or by index."""

from dataclasses import dataclass
from typing import NamedTuple

from jitkern.generators.taps.columns import Piece
from jitkern.runtime.plan import Argument
from jitkern.runtime.sizes import Dim, now
from jitkern.runtime.views import CACHE_LINE, ITEMSIZES, View
from jitkern.vector import Builder, Int, Vec

MOST_ROWS_AHEAD = 96
TABLE_ARGUMENTS = 7


@dataclass(frozen=True)
class TableLayout:
    """What a kernel's code needs to know of its rows."""

    width: int
    dtype: str
    spacing: str  # "dense"; "rows", at any distance; or "elements", at any distance in both directions
    index_dtype: str | None
    scaled: bool
    bytes_ahead: int  # how far prefetching runs before the reads


class Table(NamedTuple):
    """Rows as a plan sees them: all those of `data` in order, or those that `indices` picks."""

    data: View
    indices: View | None = None
    scales: View | None = None  # a float32 factor for each row of `data`

    @property
    def length(self) -> Dim:
        """How many rows are read."""
        return self.data.shape[0] if self.indices is None else self.indices.size

    @property
    def layout(self) -> TableLayout:
        """The part that shapes the code."""
        data, width = self.data, int(self.data.shape[1])
        adjacent = width == 1 or data.strides[1] == 1
        spacing = "elements" if not adjacent else "dense" if data.strides[0] == width else "rows"
        ahead = _bytes_ahead(data, self.indices is not None) if adjacent else 0
        index_dtype = None if self.indices is None else self.indices.dtype
        return TableLayout(width, data.dtype, spacing, index_dtype, self.scales is not None, ahead)

    @property
    def arguments(self) -> list[Argument]:
        """The first arguments of a kernel that has a `TableReader`."""
        return [
            self.data,
            self.data.shape[0],
            *self.data.byte_strides,
            self.indices,
            self.length,
            self.scales,
        ]

    @property
    def cost(self) -> Dim:
        """The nanoseconds that reading takes."""
        return self.length * (self.data.shape[1] * self.data.itemsize + 32) // 100


def _bytes_ahead(data: View, indexed: bool) -> int:
    """Return enough to cover the latency of where a table probably lies: memory, or one of the caches."""
    row_bytes = now(data.shape[1]) * data.itemsize
    size = now(data.shape[0]) * row_bytes
    if indexed and size > 16 << 20 and row_bytes < 16 * CACHE_LINE:
        return 12288
    return 3072 if size > (64 << 10 if indexed and row_bytes >= 4 * CACHE_LINE else 1 << 20) else 0


class TableReader:
    """Emits the reads of a `Table`. A position counts the rows that are read, and an index those stored."""

    def __init__(self, b: Builder, layout: TableLayout) -> None:
        self.b, self.layout, self.itemsize = b, layout, ITEMSIZES[layout.dtype]
        self.data, self.height, rows, columns, self.indices, self.length, self.scales = b.args(
            TABLE_ARGUMENTS
        )
        self.row_step: Int | int = layout.width * self.itemsize if layout.spacing == "dense" else rows
        self.column_step: Int | int = columns if layout.spacing == "elements" else self.itemsize
        self.last = self.length - 1

    def lanes(self, dtype: str) -> int:
        """Return how many columns one load can fetch as `dtype`."""
        return 1 if self.layout.spacing == "elements" else self.b.lanes(dtype)

    def index(self, position: Int) -> Int:
        """Return the index at a position. It is checked again, as another thread may have changed it."""
        if self.layout.index_dtype is None:
            return position
        index = self._read_index(position)
        self.b.fail_if(index.not_below(self.height))
        return index

    def load(self, row: Int, piece: Piece, dtype: str) -> Vec:
        """Read a piece of the tile that starts at the address `row`."""
        address = row + piece.column * self.column_step
        return self.b.load(address, self.layout.dtype, dtype, lanes=piece.lanes, count=piece.width)

    def scale(self, index: Int, dtype: str, lanes: int) -> Vec | None:
        """Return a row's factor, if rows have one."""
        if not self.layout.scaled:
            return None
        return self.b.broadcast(self.scales + index * 4, "float32", dtype, lanes=lanes)

    def prefetch(self, position: Int, tile: Int, pieces: list[Piece]) -> None:
        """Start fetching the same tile of a row that is read soon."""
        if not self.layout.bytes_ahead:
            return
        size = (pieces[-1].column + pieces[-1].width) * self.itemsize
        distance = max(self.layout.bytes_ahead // min(size, self.layout.width * self.itemsize), 2)
        if self.layout.index_dtype is None:
            index, offsets = position + distance, [*range(0, size, CACHE_LINE)]
        else:
            index = self._read_index((position + min(distance, MOST_ROWS_AHEAD)).min(self.last))
            offsets = [*range(0, size - 1, CACHE_LINE), size - 1]  # a row may start anywhere in a line
        row = tile + index * self.row_step
        for offset in offsets:
            self.b.prefetch(row + offset)
        if self.layout.scaled:
            self.b.prefetch(self.scales + index * 4)

    def _read_index(self, position: Int) -> Int:
        dtype = self.layout.index_dtype
        assert dtype is not None
        return self.b.load_int(self.indices + position * ITEMSIZES[dtype], dtype)
