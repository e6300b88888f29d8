"""Attention for a few queries, as in decoding: features lie along the lanes, and each key is read once."""

from collections.abc import Iterator
from itertools import cycle, product
from math import inf

from jitkern.generators.attention.problem import Head, RunningSoftmax, Scratch, reciprocal
from jitkern.generators.brgemm import Format, Place, Prefetch, Tile
from jitkern.generators.pieces import pieces, vectors
from jitkern.runtime.sizes import ceil_div, round_up
from jitkern.runtime.views import CACHE_LINE, ITEMSIZES
from jitkern.vector import Condition, Int, Vec, fma, interleave, permute, raw_max, reduce_each, select

UNROLLED = 8  # vectors of a row


class FewQueries:
    """`rows` queries, a power of two, from `first` on. A vector holds a few keys' scores for each of them.

    If `careful`, it takes one query, never touches the values of hidden keys, and keeps subnormal weights.
    Otherwise the values of both are multiplied by zero.
    """

    def __init__(self, head: Head, first: Int, rows: int, careful: Condition) -> None:
        self.head, self.first, self.rows, self.careful = head, first, rows, careful
        self.b, self.problem, self.dtype, self.lanes = head.b, head.problem, head.dtype, head.lanes
        self.end = (first + select(careful, 1, rows)).min(self.problem.queries)
        self.key_bytes = rows * head.itemsize  # of one key's scores, or of one feature
        self.sum_bytes = round_up(self.problem.value_depth, self.lanes) * self.key_bytes
        # A block's values are prefetched while its keys are read, and the next keys while its values are.
        self.key_block = 32 if ITEMSIZES[head.matrices["k"].storage] >= 4 else 64
        self.heads = rows if self.problem.head_strides else 1  # that have keys and values of their own
        if self.heads > 1:
            self.key_block //= 2
        scratch = Scratch(self.b)
        self.queries = scratch.take(round_up(self.problem.depth, self.lanes) * self.key_bytes)
        self.sums = scratch.take(2 * self.sum_bytes)  # and their carries
        self.weights, self.mask = (scratch.take(self.key_block * self.key_bytes) for _ in range(2))

    def _query(self, row: int) -> Int:
        """Return the position of a query. Rows past the last repeat it."""
        return (self.first + row).min(self.end - 1)

    def _head_offsets(self, name: str) -> list[Int]:
        """Return where each head starts within "k" or "v"."""
        stride = self.problem.head_strides["kv".index(name)] if self.heads > 1 else 0
        return [self._query(row) * stride for row in range(self.heads)]

    def _at(self, start: Int, row: int, column: Int) -> Int:
        return start + column * self.key_bytes + row * self.b.isa.vector_bytes

    def attend(self) -> Vec:
        """Write the queries' results, and return a vector that has a NaN if they have."""
        b, head = self.b, self.head
        self._start()
        softmax = RunningSoftmax(head)
        for first, count in head.key_blocks(self.first, self.end, self.key_block, flush=~self.careful):
            if head.mask:
                self._stage_mask(first, count)
            largest = self._score(first, count, softmax.largest)
            shrink = softmax.raise_to(self._across_keys(largest, add=False))
            total = b.var(b.zeros(self.dtype))
            with b.loop(self.weights, self.weights + count * self.key_bytes, b.isa.vector_bytes) as address:
                weight = softmax.weigh(b.load(address, self.dtype))
                b.store(address, weight)
                total.set(total + weight)
            softmax.add(shrink, total)
            self._add_values(first, count, shrink)
        return self._finish(reciprocal(self._across_keys(softmax.total, add=True)))

    def _start(self) -> None:
        b, scale, q = self.b, self.head.scale(), self.head.matrices["q"]
        for row in range(self.rows):
            query = self._query(row)
            for column, count in vectors(b, self.problem.depth, self.lanes, UNROLLED):
                features = b.load(q.at(query, column), q.storage, self.dtype, count=count)
                b.store(self._at(self.queries, row, column), features * scale)
        with b.loop(0, self.sum_bytes * (1 + self.problem.is_long), b.isa.vector_bytes) as offset:
            b.store(self.sums + offset, b.zeros(self.dtype))

    def _across_keys(self, x: Vec, add: bool) -> Vec:
        """Return the sum, or the maximum, of the lanes that belong to the same query."""
        distance = self.rows
        while distance < self.lanes:
            other = permute(x, [lane ^ distance for lane in range(self.lanes)])
            x = x + other if add else raw_max(x, other)
            distance *= 2
        return x

    def _stage_mask(self, first: Int, count: Int) -> None:
        queries = [self._query(row) for row in range(self.rows)]
        with self.b.loop(0, count, self.lanes) as key:
            masks = [self.head.load_mask(query, first + key, count - key) for query in queries]
            for index, vector in enumerate(interleave(*masks) if self.rows > 1 else masks):
                self.b.store(self._at(self.mask, index, key), vector)

    def _score(self, first: Int, count: Int, largest_before: Vec) -> Vec:
        """Store a key block's scores, and return each lane's largest."""
        b, head, keys = self.b, self.head, self.lanes // self.rows
        k, v = head.matrices["k"], head.matrices["v"]
        value_bytes = min(self.problem.value_depth, UNROLLED * self.lanes) * ITEMSIZES[v.storage]
        value_lines = range(0, value_bytes if self.problem.prefetches else 0, CACHE_LINE)
        largest, lanes, heads = b.var(largest_before), range(self.lanes), self._head_offsets("k")
        with b.loop(0, count, keys) as key:
            start, last, sums = k.at(first + key), count - key - 1, []
            for base in range(0, keys, self.rows):
                some = range(base, min(base + self.rows, keys))
                sums += self._dot([start + last.min(index) * k.row_stride for index in some], heads)
                for index, line in product(some, value_lines):
                    b.prefetch(v.at(first + key) + v.row_stride * index + line)
            scores = reduce_each(sums, "sum")
            if head.mask:
                scores = head.masked(scores, b.load(self._at(self.mask, 0, key), self.dtype))
            scores = head.hide(scores, [lane // self.rows for lane in lanes], last)
            if self.problem.causal:
                seen = (self.first + self.problem.diagonal - first - key).min(self.lanes)
                scores = head.hide(scores, [lane // self.rows - lane % self.rows for lane in lanes], seen)
            b.store(self._at(self.weights, 0, key), scores)
            largest.set(raw_max(scores, largest))
        return largest

    def _dot(self, keys: list[Int], heads: list[Int]) -> list[Vec]:
        """Return, for each key and then each query, a vector whose lanes add up to their product."""
        b, storage = self.b, self.head.matrices["k"].storage
        sums = [b.var(b.zeros(self.dtype)) for _ in range(len(keys) * self.rows)]
        for column, count in vectors(b, self.problem.depth, self.lanes, UNROLLED):
            queries = [b.load(self._at(self.queries, row, column), self.dtype) for row in range(self.rows)]
            offset = column * ITEMSIZES[storage]
            addresses = (key + head + offset for key, head in product(keys, heads))
            parts = [b.load(address, storage, self.dtype, count=count) for address in addresses]
            pairs = product(parts, queries) if self.heads == 1 else zip(parts, cycle(queries))
            for total, (part, query) in zip(sums, pairs, strict=True):
                total.set(fma(part, query, total))
        return sums

    def _add_values(self, first: Int, count: Int, shrink: Vec) -> None:
        b, k, v, height = self.b, self.head.matrices["k"], self.head.matrices["v"], self.rows // self.heads
        width, size = min(b.isa.registers // 2 // height, UNROLLED) * self.lanes, self.head.itemsize
        for top, offset in enumerate(self._head_offsets("v")):
            shrinks = {row: permute(shrink, [row] * self.lanes) for row in range(top, top + height)}
            for column, columns in pieces(b, self.problem.value_depth, width):
                tile = Tile(b, Format(self.dtype, v.storage), height, columns)
                lines = ceil_div(columns * ITEMSIZES[k.storage], CACHE_LINE) if self.problem.prefetches else 0
                ahead = Prefetch(b.var(k.at(first + self.key_block, column)), k.row_stride, lines, level=1)
                for key, run in self._runs(count):
                    weights = Place(self._at(self.weights + top * size, 0, key), size)
                    operands = weights, v.at(first + key, column) + offset, run, v.row_stride
                    tile.accumulate(*operands, a_step=self.key_bytes, padded=False, prefetches=[ahead])
                for row, totals in enumerate(tile.totals, top):
                    for vector, total in enumerate(totals):
                        address = self._at(self.sums, row, column + vector * self.lanes)
                        self.head.add_block(address, self.sum_bytes, total, shrinks[row])

    def _runs(self, count: Int) -> Iterator[tuple[Int, Int]]:
        """Loop over the keys of a block whose values are multiplied, as first and count."""
        b = self.b
        if not self.head.mask:
            yield b.int(0), count
            return
        run = select(self.careful, 1, count)
        with b.loop(0, count, run) as key:
            mask = b.broadcast(self._at(self.mask, 0, key), self.dtype)
            with b.if_(~self.careful | (mask != -inf).any()):
                yield key, run

    def _finish(self, factors: Vec) -> Vec:
        b, out = self.b, self.head.matrices["out"]
        watched = b.var(b.zeros(self.dtype))
        for row in reversed(range(self.rows)):  # so that the last query overwrites its repeats
            query, factor = self._query(row), permute(factors, [row] * self.lanes)
            for column, count in vectors(b, self.problem.value_depth, self.lanes, UNROLLED):
                result = b.load(self._at(self.sums, row, column), self.dtype) * factor
                b.store(out.at(query, column), result, out.storage, count=count)
                watched.set(watched + result)
        return watched
