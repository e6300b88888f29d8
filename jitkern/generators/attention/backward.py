"""Attention's gradients, which recompute the weights a block at a time."""

from dataclasses import dataclass
from math import inf

from jitkern.generators.attention.block import KEY_BLOCK, MOST_VECTORS, QueryBlock
from jitkern.generators.attention.problem import Head, Matrix, Problem
from jitkern.generators.brgemm import Output, Place, Tile, tile_shape
from jitkern.generators.kernel import Kernel, Passed
from jitkern.generators.pieces import pieces
from jitkern.vector import Builder, Int, Vec, raw_min, where


@dataclass(frozen=True)
class Backward(Kernel):
    """A work item is a part of the queries of a key head, which serves a `group` of adjacent heads.

    It reads the forward statistics, "d_out", and "delta": each query's sum of d_out * out. It writes "d_q",
    and perhaps the scores' gradient "d_mask". It adds to "d_k" and "d_v", in which each part has its own
    rows for the keys. d_q and d_k lack the scale.
    """

    problem: Problem
    group: Passed
    parts: Passed

    def emit(self, b: Builder) -> None:
        problem, width = self.problem, MOST_VECTORS * b.lanes(self.problem.dtype)
        with b.loop(b.begin, b.end) as item:
            key_head, part = item.divmod(self.parts)
            with b.loop(key_head * self.group, (key_head + 1) * self.group) as position:
                head = Head(b, problem, position)
                # Parts take turns, so that they get even shares of causal work.
                with b.loop(part * width, problem.queries, self.parts * width) as first:
                    _pull_back(QueryBlock(head, first, problem.queries, MOST_VECTORS), part * problem.keys)


def _pull_back(block: QueryBlock, first_row: Int) -> None:
    b, dtype, matrices = block.b, block.dtype, block.matrices
    depth, value_depth = block.problem.depth, block.problem.value_depth
    queries, d_out = block.read_queries(), block.read(matrices["d_out"], value_depth, dtype)
    weights, d_scores, d_q = block.new_rows(KEY_BLOCK), block.new_rows(KEY_BLOCK), block.new_sums(depth)
    largest, factors, delta = (_statistics(block, name) for name in ("largest", "reciprocal", "delta"))
    for first, count in block.key_blocks():
        for _ in block.widths():
            for _, offset, score in block.scores(queries, first, count):
                b.store(weights + offset, score)
            with b.loop(weights, block.at(weights, count), block.row_bytes) as row:
                for vector in block.vectors:
                    score = b.load(block.at(row, 0, vector), dtype)
                    weight = block.head.exp(raw_min(0.0, score - largest[vector])) * factors[vector]
                    b.store(block.at(row, 0, vector), where(score != -inf, weight, 0.0))
            for row, tile in block.key_products("v", first, count, d_out):
                for vector, offset, total in block.each(row, tile):
                    weight = b.load(weights + offset, dtype)
                    b.store(d_scores + offset, where(weight != 0.0, (total - delta[vector]) * weight, 0.0))
            for _, offset, part in block.weighted_sum("k", first, count, d_scores):
                block.head.add_block(d_q + offset, depth * block.row_bytes, part)
        _add_to_keys(block, weights, matrices["d_out"], matrices["d_v"], first_row + first, count)
        _add_to_keys(block, d_scores, matrices["q"], matrices["d_k"], first_row + first, count)
        if "d_mask" in matrices:
            block.write(d_scores, count, matrices["d_mask"], first)
    block.write(d_q, depth, matrices["d_q"])


def _statistics(block: QueryBlock, name: str) -> list[Vec]:
    """Return a number for each query."""
    places = (block.statistic(name, vector) for vector in block.vectors)
    return [block.b.load(address, block.dtype, count=count) for address, count in places]


def _add_to_keys(block: QueryBlock, x: Int, source: Matrix, target: Matrix, first: Int, count: Int) -> None:
    """Add `x`, which is (keys, queries), times the queries' rows of a source, to a target's rows."""
    b, depth = block.b, block.problem.depth_of(target.name)
    shape = tile_shape(b.isa, block.format, depth)
    for column, columns in pieces(b, depth, shape.width):
        for row, height in block.key_tiles(count, shape.rows):
            tile, keys = Tile(b, block.format, height, columns), Place(block.at(x, row), block.row_bytes)
            tile.accumulate(
                keys, source.at(block.first, column), block.count, source.row_stride, padded=False
            )
            place = Place(target.at(first + row, column), target.row_stride)
            tile.add(place)
            tile.store(Output(block.dtype), [place])
