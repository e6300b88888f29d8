"""Attention for many queries, forward and backward, a block of queries at a time."""

import math
from dataclasses import dataclass

from jitkern.generators.attention.block import (
    KEY_BLOCK,
    MOST_VECTORS,
    QueryBlock,
    query_blocks,
    scratch_bytes,
)
from jitkern.generators.attention.problem import Call, Problem, RunningSoftmax, normalized, pieces, reciprocal
from jitkern.generators.brgemm import Place, Tile, tile_shape
from jitkern.generators.jitcode import JitCode
from jitkern.vector import Builder, Int, Vec, raw_max, select


@dataclass(frozen=True)
class ManyQueriesCode(JitCode):
    """A work item is one block of one head's queries.

    The arrays are "q", "k", "v", "out", and perhaps "mask". For the gradient, "largest" and
    "reciprocal" get each query's largest score and the reciprocal of its sum of weights.
    """

    problem: Problem

    @property
    def scratch(self) -> int:
        """The bytes that a thread needs."""
        return scratch_bytes(self.problem.depth, 2 * self.problem.value_depth, KEY_BLOCK)

    def gen_code(self, b: Builder) -> None:
        call, width = Call(b, self.problem), MOST_VECTORS * b.lanes(self.problem.dtype)
        blocks = (call.queries + (width - 1)) // width
        # The weights of unlikely keys would otherwise be slow subnormal numbers.
        with b.flush_to_zero(), b.loop(b.begin, b.end) as item:
            head, index = item.divmod(blocks)
            if self.problem.causal:  # cheap and dear blocks alternate, so that threads get even shares
                index = select(index.has_bit(0), blocks - 1 - (index >> 1), index >> 1)
            for block in query_blocks(call, call.matrices(head), index * width):
                self._attend(b, call, block)

    def _attend(self, b: Builder, call: Call, block: QueryBlock) -> None:
        value_depth = self.problem.value_depth
        queries = block.read_queries()
        weights, sums = block.new_rows(KEY_BLOCK + 1), block.new_sums(value_depth)
        softmaxes = [RunningSoftmax(call) for _ in block.vectors]
        for first, count in call.key_blocks(block.first + block.count, KEY_BLOCK):
            largest = [b.var(softmax.largest) for softmax in softmaxes]
            for row, scores in block.scores(queries, first, count):
                for vector, address, score in block.each(weights, row, scores):
                    b.store(address, score)
                    largest[vector].set(raw_max(score, largest[vector]))
            shrinks = [softmax.raise_to(top) for softmax, top in zip(softmaxes, largest, strict=True)]
            self._weigh(block, weights, count, softmaxes, shrinks)
            for feature, tile in block.feature_products("v", first, count, weights):
                for vector, address, total in block.each(sums, feature, tile.totals):
                    call.add_block(address, value_depth * block.row_bytes, total, shrinks[vector])
        self._finish(block, sums, softmaxes)

    def _weigh(
        self, block: QueryBlock, rows: Int, count: Int, softmaxes: list[RunningSoftmax], shrinks: list[Vec]
    ) -> None:
        """Turn a key block's scores into weights."""
        b, dtype = block.b, block.dtype
        totals = [b.var(b.zeros(dtype)) for _ in softmaxes]
        group = block.format.group
        if group == 2:  # an odd key's partner gets no weight
            for vector in block.vectors:
                b.store(block.at(rows, count, vector), b.full(-math.inf, dtype))
        with b.loop(rows, block.at(rows, count), group * block.row_bytes) as row:
            for vector, (softmax, total) in enumerate(zip(softmaxes, totals, strict=True)):
                weights = [softmax.weigh(b.load(block.at(row, key, vector), dtype)) for key in range(group)]
                b.store(block.at(row, 0, vector), _bfloat16_pairs(*weights) if group == 2 else weights[0])
                total.set(sum(weights, total))
        for softmax, shrink, total in zip(softmaxes, shrinks, totals, strict=True):
            softmax.add(shrink, total)

    def _finish(self, block: QueryBlock, sums: Int, softmaxes: list[RunningSoftmax]) -> None:
        b, depth = block.b, self.problem.value_depth
        factors = [reciprocal(softmax.total) for softmax in softmaxes]
        with b.loop(sums, block.at(sums, depth), block.row_bytes) as row:
            for vector, factor in enumerate(factors):
                address = block.at(row, 0, vector)
                b.store(address, normalized(b.load(address, block.dtype), factor))
        block.write(sums, depth, block.matrices["out"])
        if "largest" not in block.matrices:
            return
        for vector in block.vectors:
            for name, value in (("largest", softmaxes[vector].largest), ("reciprocal", factors[vector])):
                address, count = block.statistic(name, vector)
                b.store(address, value, count=count)


def _bfloat16_pairs(even: Vec, odd: Vec) -> Vec:
    """Round two vectors of weights, and put them in the halves of each lane."""
    return (even.as_int() + 0x8000).shift_right_logical(16) | ((odd.as_int() + 0x8000) & 0xFFFF0000)


@dataclass(frozen=True)
class BackwardCode(JitCode):
    """A work item is a part of the queries of a key head, whose query heads lie on the last leading axis.

    Beyond the forward arrays it reads "d_out", and "delta": each query's sum of d_out * out. It writes
    "d_q", and perhaps the scores' gradient "d_mask", and adds to "d_k" and "d_v". d_q and d_k lack the scale.
    Each part has its own d_k and d_v. The last arguments are the count of parts, and those two strides.
    """

    problem: Problem

    @property
    def scratch(self) -> int:
        """The bytes that a thread needs."""
        depth = self.problem.depth
        return scratch_bytes(depth, 2 * depth, self.problem.value_depth, KEY_BLOCK, KEY_BLOCK)

    def gen_code(self, b: Builder) -> None:
        call, width = Call(b, self.problem), MOST_VECTORS * b.lanes(self.problem.dtype)
        group = call.lengths[-1]
        parts, *strides = b.args(call.argument_count + 3)[-3:]
        with b.flush_to_zero(), b.loop(b.begin, b.end) as item:
            key_head, part = item.divmod(parts)
            with b.loop(key_head * group, (key_head + 1) * group) as head:
                matrices = call.matrices(head)
                for name, stride in zip(("d_k", "d_v"), strides, strict=True):
                    matrices[name] = matrices[name]._replace(start=matrices[name].start + part * stride)
                with b.loop(part * width, call.queries, parts * width) as first:  # even shares, if causal too
                    for block in query_blocks(call, matrices, first):
                        self._pull_back(b, call, block)

    def _pull_back(self, b: Builder, call: Call, block: QueryBlock) -> None:
        problem, dtype, matrices = self.problem, self.problem.dtype, block.matrices
        queries, d_out = block.read_queries(), block.read_gradient()
        weights, d_scores = block.new_rows(KEY_BLOCK), block.new_rows(KEY_BLOCK)
        d_q = block.new_sums(problem.depth)
        largest, factors, delta = (
            self._statistics(block, name) for name in ("largest", "reciprocal", "delta")
        )
        for first, count in call.key_blocks(block.first + block.count, KEY_BLOCK):
            for row, scores in block.scores(queries, first, count):
                for vector, address, score in block.each(weights, row, scores):
                    b.store(address, score - largest[vector])
            with b.loop(weights, block.at(weights, count), block.row_bytes) as row:
                for vector, factor in enumerate(factors):
                    address = block.at(row, 0, vector)
                    b.store(address, call.exp(b.load(address, dtype)) * factor)
            for row, tile in block.key_products("v", first, count, d_out):
                pairs = zip(
                    block.each(weights, row, tile.totals), block.each(d_scores, row, tile.totals), strict=True
                )
                for (vector, weight, total), (_, address, _) in pairs:
                    b.store(address, (total - delta[vector]) * b.load(weight, dtype))
            for feature, tile in block.feature_products("k", first, count, d_scores):
                for _, address, total in block.each(d_q, feature, tile.totals):
                    call.add_block(address, problem.depth * block.row_bytes, total)
            self._add_to_keys(block, weights, "d_out", "d_v", problem.value_depth, first, count)
            self._add_to_keys(block, d_scores, "q", "d_k", problem.depth, first, count)
            if "d_mask" in matrices:
                block.write(
                    d_scores, count, matrices["d_mask"]._replace(start=matrices["d_mask"].at(0, first))
                )
        block.write(d_q, problem.depth, matrices["d_q"])

    def _statistics(self, block: QueryBlock, name: str) -> list[Vec]:
        """Return a number for each query."""
        places = (block.statistic(name, vector) for vector in block.vectors)
        return [block.b.load(address, block.dtype, count=count) for address, count in places]

    def _add_to_keys(
        self,
        block: QueryBlock,
        rows: Int,
        source_name: str,
        target_name: str,
        depth: int,
        first: Int,
        count: Int,
    ) -> None:
        """Add `rows`, which are (keys, queries), times the queries' rows of a source, to a target."""
        b, itemsize = block.b, self.problem.itemsize
        source, target = block.matrices[source_name], block.matrices[target_name]
        shape = tile_shape(b.isa, block.format, depth)
        for column, columns in pieces(b, depth, shape.width):
            for row, height in block.key_tiles(count, shape.rows):
                tile = Tile(b, block.format, height, columns)
                keys = Place(block.at(rows, row), block.row_bytes)
                tile.accumulate(
                    keys, source.at(block.first, column), block.count, source.row_stride, padded=False
                )
                corner = target.start + ((first + row) * depth + column) * itemsize
                for index, totals in enumerate(tile.totals):
                    for vector, (total, lanes) in enumerate(zip(totals, tile.counts, strict=True)):
                        address = corner + (index * depth * itemsize + vector * b.isa.vector_bytes)
                        b.store(address, total + b.load(address, block.dtype, count=lanes), count=lanes)
