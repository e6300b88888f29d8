"""Reading the rows of a table, in order or by index."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from jitkern.generators.kernel import Fixed, Part, Passed
from jitkern.generators.taps.columns import Flat, Piece
from jitkern.runtime.sizes import Dim, now
from jitkern.runtime.views import CACHE_LINE, ITEMSIZES, View
from jitkern.vector import Builder, Int, IntLike, Vec

MOST_ROWS_AHEAD = 96


@dataclass(frozen=True)
class Table(Part):
    """A position counts the rows that are read, and an index those that are stored."""

    data: Passed
    height: Passed
    row_step: Passed  # in bytes
    column_step: Passed
    length: Passed  # how many rows are read
    width: int
    dtype: str
    reads: str  # what a vector can take at once: "dense" rows, part of a "row" or "column", or an "element"
    bytes_ahead: int  # how far prefetching runs before the reads
    indices: Flat | None
    scales: Flat | None  # a factor for each row
    in_lines: bool = False  # whether rows are read a cache line at a time, wherever in one they start

    @classmethod
    def of(cls, data: View, indices: View | None = None, scales: View | None = None) -> "Table":
        """Describe all the rows of `data` in order, or those that `indices` picks."""
        height, width, dtype = data.shape[0], int(data.shape[1]), data.dtype
        down: Passed = data.byte_strides[0]
        along: Passed = data.byte_strides[1]
        if width == 1 or data.strides[1] == 1:
            reads, along = "row", Fixed(data.itemsize)
            if data.strides[0] == width:
                reads, down = "row" if indices else "dense", Fixed(width * data.itemsize)
        elif not indices and data.strides[0] == 1:
            reads, down = "column", Fixed(data.itemsize)
        else:
            reads = "element"
        ahead, length = _bytes_ahead(data, reads, bool(indices)), indices.size if indices else height
        return cls(
            data, height, down, along, length, width, dtype, reads, ahead, Flat.of(indices), Flat.of(scales)
        )

    def by_lines(self, dtype: str) -> "Table":
        """Return the table, set to be read in whole lines if it is small and much picked from."""
        row_bytes = self.width * ITEMSIZES[self.dtype]
        alike = self.row_step == Fixed(row_bytes) and row_bytes % CACHE_LINE == 0 and row_bytes > CACHE_LINE
        repays = self.indices and now(self.length) >= 256 and now(self.height) * row_bytes <= 1 << 19
        return (
            replace(self, in_lines=True, bytes_ahead=0) if alike and repays and self.dtype == dtype else self
        )

    @property
    def cost(self) -> Dim:
        """The nanoseconds that reading takes."""
        cost: Dim = self.length * (self.width * ITEMSIZES[self.dtype] + 32) // 100
        return cost

    def lanes(self, most: int) -> int:
        """Return the columns of a load. Two halves beat a masked whole, which straddles cache lines."""
        if self.reads == "element":
            return 1
        return most // 2 if self.width < most and most * ITEMSIZES[self.dtype] == CACHE_LINE else most

    def line_offsets(self, b: Builder) -> Iterator[Int | None]:
        """Generate a body for rows that all start so many columns into a line, and one for any (None)."""
        early = self.data % CACHE_LINE // ITEMSIZES[self.dtype]
        if self.in_lines:
            with b.if_(early != 0):
                yield early
                b.return_if(True)
        yield None

    def index(self, position: Int) -> Int:
        """Return the index at a position. It is checked again, as another thread may have changed it."""
        if not self.indices:
            return position
        index = self.indices.integer(position)
        position.b.fail_if(index.not_below(self.height))
        return index

    def load(self, row: Int, piece: Piece, dtype: str, count: IntLike | None = None, fill: float = 0) -> Vec:
        """Read a piece, or its first `count` elements, of the tile that starts at the address `row`."""
        address, count = row + piece.column * self.column_step, piece.width if count is None else count
        if piece.mask is not None:
            return row.b.load(address, self.dtype, dtype, mask=piece.mask)
        return row.b.load(address, self.dtype, dtype, lanes=piece.lanes, count=count, fill=fill)

    def prefetch(self, position: Int, tile: Int, pieces: list[Piece]) -> None:
        """Start fetching the same tile of a row that is read soon."""
        if not self.bytes_ahead:
            return
        if self.reads == "column":
            below = tile + position * self.row_step + self.bytes_ahead
            for piece in pieces:
                tile.b.prefetch(below + piece.column * self.column_step)
            return
        size = (pieces[-1].column + pieces[-1].width) * ITEMSIZES[self.dtype]
        distance = max(self.bytes_ahead // min(size, self.width * ITEMSIZES[self.dtype]), 2)
        if self.indices:
            index = self.indices.integer((position + min(distance, MOST_ROWS_AHEAD)).min(self.length - 1))
            offsets = [*range(0, size - 1, CACHE_LINE), size - 1]  # a row may start anywhere in a line
        else:
            index, offsets = position + distance, [*range(0, size, CACHE_LINE)]
        row = tile + index * self.row_step
        for offset in offsets:
            tile.b.prefetch(row + offset)
        if self.scales:
            tile.b.prefetch(self.scales.at(index))


def _bytes_ahead(data: View, reads: str, indexed: bool) -> int:
    """Return enough to cover the latency of where a table probably lies: memory, or one of the caches."""
    row_bytes = now(data.shape[1]) * data.itemsize
    size = now(data.shape[0]) * row_bytes
    if reads in ("column", "element"):
        return 512 if reads == "column" and size > 2 << 20 else 0
    if not indexed:  # the processor foresees very long rows in the caches by itself
        return 3072 if size > (8 << 20 if row_bytes > 8192 else 1 << 20) else 0
    if row_bytes <= 80 and size <= 16 << 20:  # the processor has enough such short rows in flight by itself
        return 0
    if size > 1 << 20 and row_bytes < 20 * CACHE_LINE:
        return 12288 if size > 16 << 20 else 6144
    return 3072 if size > 64 << 10 and row_bytes >= 4 * CACHE_LINE else 0
