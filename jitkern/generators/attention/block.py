"""A block of queries that lie along the lanes.

Scores and results are kept transposed, with a row for each key or feature. The softmax then needs nothing
across lanes, and the keys and values, whose elements the tiles broadcast, are read where they are.
"""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

from jitkern.generators.attention.problem import Call, Matrix, Scratch, pieces
from jitkern.generators.brgemm import Format, Place, Tile, tile_shape
from jitkern.runtime.sizes import round_up
from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Builder, Int, IntLike, Vec, transpose

MOST_VECTORS = 2  # of queries in a block
KEY_BLOCK = 192  # keys whose scores are kept at a time: a multiple of every tile's height and vector's length


def scratch_bytes(*rows: int) -> int:
    """Return enough scratch memory for a block's mask, and its arrays of these many rows."""
    return sum(count + 16 for count in (*rows, KEY_BLOCK)) * MOST_VECTORS * 64


class _Square(NamedTuple):
    """A vector of queries by a vector of columns."""

    row: Callable[[int], Int]  # the address of a query's row in the matrix
    column: Int
    width: Int | None  # the columns from here on, if the last vector may be a partial one
    corner: Int  # in the transposed array


def query_blocks(call: Call, matrices: dict[str, Matrix], first: Int) -> Iterator["QueryBlock"]:
    """Generate the body once for a block of full width, and once for a last block of one vector."""
    b, lanes = call.b, call.b.lanes(call.problem.dtype)
    count = (call.queries - first).min(MOST_VECTORS * lanes)
    for vectors in b.switch((count + (lanes - 1)) // lanes, range(MOST_VECTORS, 0, -1)):
        yield QueryBlock(call, matrices, first, count, vectors)


class QueryBlock:
    """`count` queries from `first` on. Lanes past the last repeat it."""

    def __init__(self, call: Call, matrices: dict[str, Matrix], first: Int, count: Int, vectors: int) -> None:
        self.call, self.matrices, self.first, self.count = call, matrices, first, count
        self.b: Builder = call.b
        self.problem, self.dtype = call.problem, call.problem.dtype
        self.lanes, self.vectors = self.b.lanes(self.dtype), range(vectors)
        self.row_bytes = vectors * self.b.isa.vector_bytes
        self.format = (
            Format("bfloat16", "bfloat16", 2) if self.problem.paired else Format(self.dtype, self.dtype)
        )
        self.height = tile_shape(self.b.isa, self.format, MOST_VECTORS * self.lanes).rows
        self._scratch = Scratch(self.b)
        self._mask = self.new_rows(KEY_BLOCK)

    def new_rows(self, count: int) -> Int:
        """Return scratch memory for a transposed array."""
        return self._scratch.take(round_up(count, self.lanes) * self.row_bytes)

    def at(self, rows: Int, row: IntLike, vector: int = 0) -> Int:
        """Return the address of one vector of a transposed array."""
        return rows + self.b.int(row) * self.row_bytes + vector * self.b.isa.vector_bytes

    def new_sums(self, count: int) -> Int:
        """Return a transposed array of zeros. In a long problem, as many rows of carries follow."""
        count *= 1 + self.problem.is_long
        rows = self.new_rows(count)
        with self.b.loop(rows, self.at(rows, count), 4 * self.row_bytes) as corner:
            for index in range(4 * len(self.vectors)):
                self.b.store(self.at(corner, 0, index), self.b.zeros(self.dtype))
        return rows

    def _squares(self, matrix: Matrix, rows: Int, columns: IntLike) -> Iterator[_Square]:
        b, whole = self.b, isinstance(columns, int) and columns % self.lanes == 0
        with b.loop(0, self.count, self.lanes) as start:
            top = matrix.at(self.first + start)
            last = self.count - start - 1
            offset = start * self.problem.itemsize
            with b.loop(0, columns, self.lanes) as column:
                count, corner = None if whole else columns - column, self.at(rows + offset, column)
                yield _Square(lambda row: top + last.min(row) * matrix.row_stride, column, count, corner)

    def _put(self, square: _Square, vectors: list[Vec]) -> None:
        for index, vector in enumerate(transpose(vectors)):
            self.b.store(self.at(square.corner, index), vector)

    def read_queries(self) -> Int:
        """Return the transposed queries. Pairs are left unscaled, since that would round them again."""
        if self.problem.paired:
            return self._read(self.matrices["q"]._replace(storage="int32"), self.problem.depth // 2, "int32")
        return self._read(self.matrices["q"], self.problem.depth, self.dtype, self.call.scale())

    def read_gradient(self) -> Int:
        """Return the transposed gradient of the results."""
        return self._read(self.matrices["d_out"], self.problem.value_depth, self.dtype)

    def _read(self, matrix: Matrix, columns: int, dtype: str, scale: Vec | None = None) -> Int:
        rows = self.new_rows(columns)
        for square in self._squares(matrix, rows, columns):
            offset = square.column * ITEMSIZES[matrix.storage]
            addresses = (square.row(row) + offset for row in range(self.lanes))
            vectors = [self.b.load(at, matrix.storage, dtype, count=square.width) for at in addresses]
            self._put(square, vectors if scale is None else [vector * scale for vector in vectors])
        return rows

    def write(self, rows: Int, columns: IntLike, matrix: Matrix) -> None:
        """Transpose back, into the queries' rows of a matrix."""
        b = self.b
        for square in self._squares(matrix, rows, columns):
            vectors = transpose(
                [b.load(self.at(square.corner, row), self.dtype) for row in range(self.lanes)]
            )
            for row in reversed(range(self.lanes)):  # so that the last query overwrites its repeats
                address = square.row(row) + square.column * ITEMSIZES[matrix.storage]
                b.store(address, vectors[row], matrix.storage, count=square.width)

    def _new_tile(self, rows: int) -> Tile:
        return Tile(self.b, self.format, rows, len(self.vectors) * self.lanes)

    def key_tiles(self, count: Int, height: int) -> Iterator[tuple[Int, int]]:
        """Loop over `count` keys, `height` at a time and then singly, as row and height."""
        with self.b.loop(0, count - (height - 1), height) as row:
            yield row, height
        with self.b.loop(row, count) as single:
            yield single, 1

    def key_products(self, name: str, first: Int, count: Int, features: Int) -> Iterator[tuple[Int, Tile]]:
        """Loop over tiles of `count` rows of "k" or "v" times transposed features, as row and tile."""
        depth, stride = self.problem.rows_of(name)
        for row, height in self.key_tiles(count, self.height):
            tile = self._new_tile(height)
            keys = Place(self.matrices[name].start + (first + row) * stride, stride)
            ways = 4 if height == 1 else 1  # a lone key's few sums would wait on themselves
            tile.accumulate(keys, features, depth, self.row_bytes, unroll=2, ways=ways)
            yield row, tile

    def feature_products(self, name: str, first: Int, count: Int, weights: Int) -> Iterator[tuple[Int, Tile]]:
        """Loop over tiles of the weighted sum of `count` rows of "k" or "v", as feature and tile."""
        depth, stride = self.problem.rows_of(name)
        group, itemsize = self.format.group, self.problem.itemsize
        start = self.matrices[name].start + first // group * stride
        for feature, height in pieces(self.b, depth, self.height):
            tile, columns = self._new_tile(height), Place(start + feature * itemsize, itemsize)
            tile.accumulate(columns, weights, count + (group - 1), group * self.row_bytes, a_step=stride)
            yield feature, tile

    def scores(self, queries: Int, first: Int, count: Int) -> Iterator[tuple[Int, list[list[Vec]]]]:
        """Loop over tiles of a key block's masked scores, as row and vectors."""
        b = self.b
        if "mask" in self.matrices:
            self._stage_mask(first, count)
        scale = self.call.scale() if self.problem.paired else None
        for row, tile in self.key_products("k", first, count, queries):
            if scale is not None:
                for total in chain(*tile.totals):
                    total.set(total * scale)
            if "mask" in self.matrices:
                self._add_mask(row, tile)
            if self.problem.causal:
                seen = self.first + self.call.diagonal - first - row  # the last row that query 0 sees
                with b.if_(seen < len(tile.totals) - 1):
                    limit = b.full(seen, self.call.positions)
                    for index, totals in enumerate(tile.totals):
                        for vector, total in enumerate(totals):
                            ahead = [index - vector * self.lanes - lane for lane in range(self.lanes)]
                            total.set(self.call.hide(total, ahead, limit))
            yield row, tile.totals

    def _stage_mask(self, first: Int, count: Int) -> None:
        b, mask, load = self.b, self.matrices["mask"], self.call.load_mask
        if self.problem.mask_per_query:
            for square in self._squares(mask, self._mask, count):
                key = first + square.column
                self._put(square, [load(square.row(row), key, square.width) for row in range(self.lanes)])
            return
        with b.loop(0, count, self.lanes) as key:
            b.store(self._mask + key * self.problem.itemsize, load(mask.start, first + key, count - key))

    def _add_mask(self, row: Int, tile: Tile) -> None:
        b, itemsize, per_query = self.b, self.problem.itemsize, self.problem.mask_per_query
        corner = self.at(self._mask, row) if per_query else self._mask + row * itemsize
        for index, totals in enumerate(tile.totals):
            for vector, total in enumerate(totals):
                if per_query:
                    total.set(total + b.load(self.at(corner, index, vector), self.dtype))
                else:
                    total.set(total + b.broadcast(corner + index * itemsize, self.dtype))

    def each(self, rows: Int, row: Int, vectors: list[list[Vec]]) -> Iterator[tuple[int, Int, Vec]]:
        """Yield a tile's vectors, each with its position in a row and its address in a transposed array."""
        corner = self.at(rows, row)
        for index, totals in enumerate(vectors):
            for vector, total in enumerate(totals):
                yield vector, self.at(corner, index, vector), total

    def statistic(self, name: str, vector: int) -> tuple[Int, Int]:
        """Return the address and count of a vector of an array that has one number for each query."""
        return self.matrices[name].at(0, self.first + vector * self.lanes), self.count - vector * self.lanes
