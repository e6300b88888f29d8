"""A block of queries that lie along the lanes.

Scores and results are kept transposed, with a row for each key or feature. The softmax then needs nothing
across lanes, and the keys and values, whose elements the tiles broadcast, are read where they are.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from jitkern.generators.attention.problem import Head, Matrix, Problem, Scratch
from jitkern.generators.brgemm import Format, Place, Tile, tile_shape
from jitkern.generators.pieces import pieces
from jitkern.runtime.sizes import round_up
from jitkern.runtime.views import CACHE_LINE, ITEMSIZES
from jitkern.vector import Int, IntLike, Vec, transpose

MOST_VECTORS = 2  # of queries in a block
KEY_BLOCK = 192  # keys whose scores are kept at a time: a multiple of every tile's height and vector's length


def scratch_bytes(problem: Problem) -> int:
    """Return enough scratch memory for any of the kernels."""
    return (3 * problem.depth + 2 * problem.value_depth + 3 * KEY_BLOCK + 128) * MOST_VECTORS * 64


class _Square(NamedTuple):
    """A vector of queries by a vector of columns."""

    query: Callable[[int], Int]  # the position of a lane's query
    column: Int
    width: Int | None  # the columns from here on, if the last vector may be a partial one
    corner: Int  # in the transposed array


class QueryBlock:
    """The queries from `first` on, up to `end` or `most` vectors. Lanes past the last repeat it.

    With the matrix "pairs", whose rows interleave the values of two keys, it multiplies bfloat16 pairs.
    """

    def __init__(self, head: Head, first: Int, end: Int, most: int, following: Head | None = None) -> None:
        self.head, self.matrices, self.first = head, head.matrices, first
        self.most, self.count = most, (end - first).min(most * head.lanes)
        self.b, self.problem, self.dtype, self.lanes = head.b, head.problem, head.dtype, head.lanes
        self.vectors, self.row_bytes = range(most), most * self.b.isa.vector_bytes
        self.paired = "pairs" in self.matrices
        self.format = Format("bfloat16", "bfloat16", 2) if self.paired else Format(self.dtype, self.dtype)
        self.height = tile_shape(self.b.isa, self.format, MOST_VECTORS * self.lanes).rows
        self._scratch = Scratch(self.b)
        self._mask = self.new_rows(KEY_BLOCK)
        self._following, self._fetched = following, self.b.var(first)
        tiles = (self.problem.keys + self.problem.value_depth) // self.height + 1
        self._fetched_per_tile = self.count // tiles + 1 if following else 0

    def _fetch_ahead(self) -> None:
        """Fetch a few rows of the following head. Its blocks' tiles share out those of each matrix."""
        if self._following is None:
            return
        end = (self._fetched + self._fetched_per_tile).min(self.first + self.count)
        with self.b.loop(self._fetched, end) as row:
            for name in ("q", "k", "v", "out"):
                matrix = self._following.matrices[name]
                for offset in range(0, self.problem.depth_of(name) * ITEMSIZES[matrix.storage], CACHE_LINE):
                    self.b.prefetch(matrix.at(row) + offset, 2)
        self._fetched.set(end)

    def widths(self) -> Iterator[int]:
        """Generate the body for a full block, and for a last one of fewer `vectors`."""
        needed = (self.count + (self.lanes - 1)) // self.lanes
        for vectors in self.b.switch(needed, range(self.most, 0, -1)):
            self.vectors = range(vectors)
            yield vectors
        self.vectors = range(self.most)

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
        for _ in self.widths():
            with self.b.loop(rows, self.at(rows, count), 4 * self.row_bytes) as corner:
                for row, vector in product(range(4), self.vectors):
                    self.b.store(self.at(corner, row, vector), self.b.zeros(self.dtype))
        return rows

    def _squares(self, rows: Int, columns: IntLike) -> Iterator[_Square]:
        b, whole = self.b, isinstance(columns, int) and columns % self.lanes == 0
        with b.loop(0, self.count, self.lanes) as start:
            top, last = self.first + start, self.first + self.count - 1
            with b.loop(0, columns, self.lanes) as column:
                corner = self.at(rows + start * self.head.itemsize, column)
                width = None if whole else columns - column
                yield _Square(lambda lane: last.min(top + lane), column, width, corner)

    def _put(self, square: _Square, vectors: list[Vec]) -> None:
        for index, vector in enumerate(transpose(vectors)):
            self.b.store(self.at(square.corner, index), vector)

    def read_queries(self) -> Int:
        """Return the transposed queries. Pairs are left unscaled, since that would round them again."""
        if self.paired:
            return self.read(replace(self.matrices["q"], storage="int32"), self.problem.depth // 2, "int32")
        return self.read(self.matrices["q"], self.problem.depth, self.dtype, self.head.scale())

    def read(self, matrix: Matrix, columns: int, dtype: str, scale: Vec | None = None) -> Int:
        """Return the transpose of the queries' rows of a matrix."""
        rows = self.new_rows(columns)
        for square in self._squares(rows, columns):
            addresses = (matrix.at(square.query(lane), square.column) for lane in range(self.lanes))
            vectors = [self.b.load(at, matrix.storage, dtype, count=square.width) for at in addresses]
            self._put(square, vectors if scale is None else [vector * scale for vector in vectors])
        return rows

    def write(self, rows: Int, columns: IntLike, matrix: Matrix, first_column: IntLike = 0) -> None:
        """Transpose back, into the queries' rows of a matrix."""
        b, lanes = self.b, range(self.lanes)
        for square in self._squares(rows, columns):
            vectors = transpose([b.load(self.at(square.corner, row), self.dtype) for row in lanes])
            for lane in reversed(lanes):  # so that the last query overwrites its repeats
                address = matrix.at(square.query(lane), square.column + first_column)
                b.store(address, vectors[lane], matrix.storage, count=square.width)

    def key_blocks(self) -> Iterator[tuple[Int, Int]]:
        """Loop over the blocks of keys that the queries see, as first and count, with their mask staged."""
        for first, count in self.head.key_blocks(self.first, self.first + self.count, KEY_BLOCK):
            if self.head.mask:
                self._stage_mask(first, count)
            yield first, count

    def key_tiles(self, count: Int, height: int) -> Iterator[tuple[Int, int]]:
        """Loop over `count` keys, `height` at a time and then singly, as row and height."""
        with self.b.loop(0, count - (height - 1), height) as row:
            yield row, height
        with self.b.loop(row, count) as single:
            yield single, 1

    def key_products(self, name: str, first: Int, count: Int, features: Int) -> Iterator[tuple[Int, Tile]]:
        """Loop over tiles of `count` rows of "k" or "v" times transposed features, as row and tile."""
        keys, depth = self.matrices[name], self.problem.depth_of(name)
        for row, height in self.key_tiles(count, self.height):
            tile = Tile(self.b, self.format, height, len(self.vectors) * self.lanes)
            if height > 1:
                self._fetch_ahead()
            ways = 4 if height == 1 else 1  # a lone key's few sums would wait on themselves
            rows = Place(keys.at(first + row), keys.row_stride)
            tile.accumulate(rows, features, depth, self.row_bytes, unroll=2 // self.most, ways=ways)
            yield row, tile

    def weighted_sum(self, name: str, first: Int, count: Int, weights: Int) -> Iterator[tuple[int, Int, Vec]]:
        """Loop over the weighted sum of `count` rows of "k", "v" or "pairs", as `each` yields it."""
        keys, group, itemsize = self.matrices[name], self.format.group, self.head.itemsize
        start, steps = keys.at(first // group), count + (group - 1)
        for feature, height in pieces(self.b, self.problem.depth_of(name), self.height):
            tile = Tile(self.b, self.format, height, len(self.vectors) * self.lanes)
            self._fetch_ahead()
            columns = Place(start + feature * itemsize, itemsize)
            tile.accumulate(columns, weights, steps, group * self.row_bytes, a_step=keys.row_stride)
            yield from self.each(feature, tile)

    def each(self, row: Int, tile: Tile) -> Iterator[tuple[int, Int, Vec]]:
        """Yield a tile's vectors, each with its position in a row and its offset in a transposed array."""
        corner = row * self.row_bytes
        for index, totals in enumerate(tile.totals):
            for vector, total in enumerate(totals):
                yield vector, self.at(corner, index, vector), total

    def scores(self, queries: Int, first: Int, count: Int) -> Iterator[tuple[int, Int, Vec]]:
        """Loop over a key block's masked scores, as `each` yields them."""
        head, problem = self.head, self.problem
        scale = head.scale() if self.paired else None
        for row, tile in self.key_products("k", first, count, queries):
            for index, totals in enumerate(tile.totals):
                for vector, total in enumerate(totals):
                    if scale is not None:
                        total.set(total * scale)
                    if head.mask:
                        total.set(head.masked(total, self._staged_mask(row + index, vector)))
            if problem.causal:
                self._hide_later_keys(tile, self.first + problem.diagonal - first - row)
            yield from self.each(row, tile)

    def _hide_later_keys(self, tile: Tile, seen: Int) -> None:
        """`seen` is the last row of the tile that the first query sees."""
        with self.b.if_(seen < len(tile.totals) - 1):
            for index, totals in enumerate(tile.totals):
                for vector, total in enumerate(totals):
                    ahead = [index - vector * self.lanes - lane for lane in range(self.lanes)]
                    total.set(self.head.hide(total, ahead, seen))

    def _stage_mask(self, first: Int, count: Int) -> None:
        b, load = self.b, self.head.load_mask
        if self.problem.mask_per_query:
            for square in self._squares(self._mask, count):
                key = first + square.column
                self._put(square, [load(square.query(lane), key, square.width) for lane in range(self.lanes)])
            return
        with b.loop(0, count, self.lanes) as key:
            b.store(self._mask + key * self.head.itemsize, load(0, first + key, count - key))

    def _staged_mask(self, key: Int, vector: int) -> Vec:
        if self.problem.mask_per_query:
            return self.b.load(self.at(self._mask, key, vector), self.dtype)
        return self.b.broadcast(self._mask + key * self.head.itemsize, self.dtype)

    def statistic(self, name: str, vector: int) -> tuple[Int, Int]:
        """Return the address and count of a vector of an array that has one number for each query."""
        return self.matrices[name].at(0, self.first + vector * self.lanes), self.count - vector * self.lanes
