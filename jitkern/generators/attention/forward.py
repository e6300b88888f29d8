"""Attention's kernel: most queries go in blocks along the lanes, and the rest a few at a time."""

from dataclasses import dataclass
from math import inf

from jitkern.generators.attention.block import KEY_BLOCK, QueryBlock
from jitkern.generators.attention.few import FewQueries
from jitkern.generators.attention.problem import Head, Problem, RunningSoftmax, reciprocal
from jitkern.generators.kernel import Kernel, Passed
from jitkern.vector import Builder, Int, Vec, raw_max, select


@dataclass(frozen=True)
class Forward(Kernel):
    """A work item is a block of one head's first `blocked` queries, or `rows` of the others.

    It writes "out". For the gradient, "largest" and "reciprocal" get each query's largest score and the
    reciprocal of its sum of weights.
    """

    problem: Problem
    vectors: int  # in a block; 0 if there are none
    rows: int
    blocked: Passed
    blocks: Passed
    items: Passed  # of each head

    def emit(self, b: Builder) -> None:
        problem, width = self.problem, self.vectors * b.lanes(self.problem.dtype)
        with b.loop(b.begin, b.end) as item:
            position, index = item.divmod(self.items)
            if problem.causal:  # cheap and dear items alternate, so that threads get even shares
                index = select(index.has_bit(0), self.items - 1 - (index >> 1), index >> 1)
            head, careful = Head(b, problem, position), b.var(0)
            is_block = self.vectors > 0 and index < self.blocks
            first = select(is_block, index * width, self.blocked + (index - self.blocks) * self.rows)
            end = select(is_block, self.blocked.min(first + width), problem.queries.min(first + self.rows))
            query = b.var(first)

            def settle(watched: Vec, done: Int) -> None:
                # A NaN may be infinity times the zero weight of a hidden key, or of a very unlikely one.
                with b.if_(watched.is_nan().any() & (careful == 0)):
                    careful.set(1)
                with b.else_():
                    query.set(done)

            if self.vectors:
                with b.if_(is_block):
                    following = Head(b, problem, position + 1) if problem.prefetches else None
                    settle(_attend(QueryBlock(head, first, end, self.vectors, following)), end)
            with b.while_(lambda: query < end):
                few = FewQueries(head, query + 0, self.rows, careful != 0)
                settle(few.attend(), few.end)


def _attend(block: QueryBlock) -> Vec:
    """Write a block's results, and return a vector that has a NaN if they have."""
    b, depth, values = block.b, block.problem.value_depth, "pairs" if block.paired else "v"
    queries, watched = block.read_queries(), b.var(b.zeros(block.dtype))
    weights, sums = block.new_rows(KEY_BLOCK + 1), block.new_sums(depth)
    every = [RunningSoftmax(block.head) for _ in block.vectors]
    for first, count in block.key_blocks():
        for vectors in block.widths():
            softmaxes = every[:vectors]
            largest = [b.var(softmax.largest) for softmax in softmaxes]
            for vector, offset, score in block.scores(queries, first, count):
                b.store(weights + offset, score)
                largest[vector].set(raw_max(score, largest[vector]))
            shrinks = [softmax.raise_to(top) for softmax, top in zip(softmaxes, largest, strict=True)]
            totals = _weigh(block, weights, count, softmaxes)
            for softmax, shrink, total in zip(softmaxes, shrinks, totals, strict=True):
                softmax.add(shrink, total)
            for vector, offset, part in block.weighted_sum(values, first, count, weights):
                block.head.add_block(sums + offset, depth * block.row_bytes, part, shrinks[vector])
    for vectors in block.widths():
        watched.set(_normalize(block, sums, every[:vectors]))
    block.write(sums, depth, block.matrices["out"])
    return watched


def _weigh(block: QueryBlock, rows: Int, count: Int, softmaxes: list[RunningSoftmax]) -> list[Vec]:
    """Turn a key block's scores into weights, and return their sums."""
    b, dtype, group = block.b, block.dtype, block.format.group
    totals = [b.var(b.zeros(dtype)) for _ in softmaxes]
    if block.paired:  # an odd key's partner gets no weight
        for vector in block.vectors:
            b.store(block.at(rows, count, vector), b.full(-inf, dtype))
    with b.loop(rows, block.at(rows, count), group * block.row_bytes) as row:
        for vector, (softmax, total) in enumerate(zip(softmaxes, totals, strict=True)):
            weights = [softmax.weigh(b.load(block.at(row, key, vector), dtype)) for key in range(group)]
            b.store(block.at(row, 0, vector), _bfloat16_pairs(*weights) if block.paired else weights[0])
            total.set(sum(weights, total))
    return totals


def _bfloat16_pairs(even: Vec, odd: Vec) -> Vec:
    """Round two vectors of weights, and put them in the halves of each lane."""
    return (even.as_int() + 0x8000).shift_right_logical(16) | ((odd.as_int() + 0x8000) & 0xFFFF0000)


def _normalize(block: QueryBlock, sums: Int, softmaxes: list[RunningSoftmax]) -> Vec:
    b, depth = block.b, block.problem.value_depth
    factors, watched = [reciprocal(softmax.total) for softmax in softmaxes], b.var(b.zeros(block.dtype))
    with b.loop(sums, block.at(sums, depth), block.row_bytes) as row:
        addresses = [block.at(row, 0, vector) for vector in block.vectors]
        results = [b.load(at, block.dtype) * factor for at, factor in zip(addresses, factors, strict=True)]
        for address, result in zip(addresses, results, strict=True):
            b.store(address, result)
        watched.set(watched + sum(results[1:], results[0]))
    for vector in block.vectors if "largest" in block.matrices else ():
        for name, value in (("largest", softmaxes[vector].largest), ("reciprocal", factors[vector])):
            address, count = block.statistic(name, vector)
            b.store(address, value, count=count)
    return watched
