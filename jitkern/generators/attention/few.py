"""Attention for a few queries, as in decoding: features lie along the lanes, and each key is read once."""

from dataclasses import dataclass

from jitkern.generators.attention.problem import (
    Call,
    Matrix,
    Problem,
    RunningSoftmax,
    Scratch,
    normalized,
    pieces,
    reciprocal,
)
from jitkern.generators.brgemm import Format, Place, Tile
from jitkern.generators.brgemm.tile import vector_counts
from jitkern.generators.jitcode import JitCode
from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Builder, Int, Vec, fma, interleave, permute, raw_max, reduce_each

MOST_DEPTH = 512  # the code grows with it
KEY_BLOCK = 64  # short, so that the prefetcher keeps following both the keys and the values


@dataclass(frozen=True)
class FewQueriesCode(JitCode):
    """A work item is `rows` queries of one head. The arrays are "q", "k", "v", "out", and perhaps "mask"."""

    problem: Problem
    rows: int  # a power of two

    @property
    def scratch(self) -> int:
        """The bytes that a thread needs."""
        problem = self.problem
        return self.rows * (problem.depth + 2 * problem.value_depth + 2 * KEY_BLOCK + 96) * problem.itemsize

    def gen_code(self, b: Builder) -> None:
        call = Call(b, self.problem)
        groups = (call.queries + (self.rows - 1)) // self.rows
        with b.flush_to_zero(), b.loop(b.begin, b.end) as item:
            head, group = item.divmod(groups)
            _Group(call, call.matrices(head), group * self.rows, self.rows).attend()


class _Group:
    """Some queries. Their scores are interleaved: a vector holds a few keys' for each of them."""

    def __init__(self, call: Call, matrices: dict[str, Matrix], first: Int, rows: int) -> None:
        self.call, self.matrices, self.first, self.rows = call, matrices, first, rows
        self.b, self.problem, self.dtype = call.b, call.problem, call.problem.dtype
        self.lanes, self.vector_bytes = self.b.lanes(self.dtype), self.b.isa.vector_bytes
        self.key_bytes = rows * self.problem.itemsize  # one key's scores
        self.counts = {name: vector_counts(self.problem.rows_of(name)[0], self.lanes) for name in "kv"}
        scratch = Scratch(self.b)
        self.queries, self.sums = (scratch.take(rows * len(self.counts[x]) * self.vector_bytes) for x in "kv")
        self.sum_bytes = rows * len(self.counts["v"]) * self.vector_bytes
        scratch.take(self.sum_bytes)  # for their carries
        self.weights, self.mask = (scratch.take(KEY_BLOCK * self.key_bytes) for _ in range(2))

    def _row(self, name: str, row: int) -> Int:
        """Return where a query's row of an array starts. Those past the last query repeat it."""
        return self.matrices[name].at((self.first + row).min(self.call.queries - 1))

    def _at(self, start: Int, row: int, vector: int) -> Int:
        return start + (vector * self.rows + row) * self.vector_bytes

    def attend(self) -> None:
        """Write the queries' results."""
        b = self.b
        self._start()
        softmax = RunningSoftmax(self.call)
        for first, count in self.call.key_blocks(self.first + self.rows, KEY_BLOCK):
            if "mask" in self.matrices:
                self._stage_mask(first, count)
            shrink = softmax.raise_to(
                self._across_keys(self._score(first, count, softmax.largest), add=False)
            )
            total = b.var(b.zeros(self.dtype))
            with b.loop(self.weights, self.weights + count * self.key_bytes, self.vector_bytes) as address:
                weight = softmax.weigh(b.load(address, self.dtype))
                b.store(address, weight)
                total.set(total + weight)
            softmax.add(shrink, total)
            self._add_values(first, count, shrink)
        self._finish(reciprocal(self._across_keys(softmax.total, add=True)))

    def _start(self) -> None:
        b, scale, storage = self.b, self.call.scale(), self.matrices["q"].storage
        for row in range(self.rows):
            start = self._row("q", row)
            for vector, count in enumerate(self.counts["k"]):
                query = b.load(
                    start + vector * self.lanes * ITEMSIZES[storage], storage, self.dtype, count=count
                )
                b.store(self._at(self.queries, row, vector), query * scale)
            for vector in range(len(self.counts["v"]) * (1 + self.problem.is_long)):
                b.store(self._at(self.sums, row, vector), b.zeros(self.dtype))

    def _across_keys(self, x: Vec, add: bool) -> Vec:
        """Return the sum, or the maximum, of the lanes that belong to the same query."""
        distance = self.rows
        while distance < self.lanes:
            other = permute(x, [lane ^ distance for lane in range(self.lanes)])
            x = x + other if add else raw_max(x, other)
            distance *= 2
        return x

    def _stage_mask(self, first: Int, count: Int) -> None:
        starts = [self._row("mask", row) for row in range(self.rows)]
        with self.b.loop(0, count, self.lanes) as key:
            vectors = [self.call.load_mask(start, first + key, count - key) for start in starts]
            for index, vector in enumerate(interleave(*vectors) if self.rows > 1 else vectors):
                self.b.store(self.mask + key * self.key_bytes + index * self.vector_bytes, vector)

    def _score(self, first: Int, count: Int, largest_before: Vec) -> Vec:
        """Store a key block's scores, and return each lane's largest."""
        b, call, keys = self.b, self.call, self.lanes // self.rows
        largest, lanes = b.var(largest_before), range(self.lanes)
        with b.loop(0, count, keys) as key:
            start, last = self.matrices["k"].start + (first + key) * self.problem.key_stride, count - key - 1
            sums = []
            for base in range(0, keys, self.rows):
                some = range(base, min(base + self.rows, keys))
                sums += self._dot([start + last.min(index) * self.problem.key_stride for index in some])
            scores = reduce_each(sums, "sum")
            if "mask" in self.matrices:
                scores = scores + b.load(self.mask + key * self.key_bytes, self.dtype)
            scores = call.hide(scores, [lane // self.rows for lane in lanes], b.full(last, call.positions))
            if self.problem.causal:
                seen = (self.first + call.diagonal - first - key).min(self.lanes)
                ahead = [lane // self.rows - lane % self.rows for lane in lanes]
                scores = call.hide(scores, ahead, b.full(seen, call.positions))
            b.store(self.weights + key * self.key_bytes, scores)
            largest.set(raw_max(scores, largest))
        return largest

    def _dot(self, keys: list[Int]) -> list[Vec]:
        """Return, for each key and then each query, a vector whose lanes add up to their product."""
        b, storage = self.b, self.matrices["k"].storage
        sums: list[Vec] = []
        for vector, count in enumerate(self.counts["k"]):
            queries = [b.load(self._at(self.queries, row, vector), self.dtype) for row in range(self.rows)]
            offset = vector * self.lanes * ITEMSIZES[storage]
            parts = [b.load(key + offset, storage, self.dtype, count=count) for key in keys]
            pairs = [(part, query) for part in parts for query in queries]
            sums = [fma(x, y, sums[index]) if sums else x * y for index, (x, y) in enumerate(pairs)]
        return sums or [b.zeros(self.dtype)] * (len(keys) * self.rows)

    def _add_values(self, first: Int, count: Int, shrink: Vec) -> None:
        b, values, itemsize = self.b, self.matrices["v"], self.problem.itemsize
        shrinks = [permute(shrink, [row] * self.lanes) for row in range(self.rows)]
        width = min(b.isa.registers // 2 // self.rows, 8) * self.lanes
        for column, columns in pieces(b, self.problem.value_depth, width):
            tile = Tile(b, Format(self.dtype, values.storage), self.rows, columns)
            panel, stride = values.at(first, column), self.problem.value_stride
            tile.accumulate(
                Place(self.weights, itemsize), panel, count, stride, a_step=self.key_bytes, padded=False
            )
            corner = self.sums + column * self.key_bytes
            for row, totals in enumerate(tile.totals):
                for vector, total in enumerate(totals):
                    self.call.add_block(self._at(corner, row, vector), self.sum_bytes, total, shrinks[row])

    def _finish(self, factors: Vec) -> None:
        b, storage = self.b, self.matrices["out"].storage
        for row in reversed(range(self.rows)):  # so that the last query overwrites its repeats
            start, factor = self._row("out", row), permute(factors, [row] * self.lanes)
            for vector, count in enumerate(self.counts["v"]):
                result = normalized(b.load(self._at(self.sums, row, vector), self.dtype), factor)
                b.store(start + vector * self.lanes * ITEMSIZES[storage], result, storage, count=count)
