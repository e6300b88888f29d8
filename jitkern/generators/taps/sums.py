"""Running maxima and sums in registers. A long sum's error stays near that of pairwise summation."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from jitkern.runtime.views import FLOATS
from jitkern.vector import Builder, Int, Vec, maximum

LEVELS = 18  # blocks grow so that a sum has at most about 2 ** LEVELS of them


def identity(operation: str, dtype: str) -> float:
    """Return the total of no terms. Every operation but "max" is a kind of sum."""
    if operation != "max" or dtype == "bool":
        return 0
    return -math.inf if dtype in FLOATS else int(np.iinfo(dtype).min)


def combine(operation: str, total: Vec, x: Vec) -> Vec:
    """Return a total with one more term."""
    return maximum(total, x) if operation == "max" else total + x


def stack_for(b: Builder, vectors: int) -> Int:
    """Return the memory that `in_blocks` needs for so many totals."""
    return b.buffer((LEVELS + 2) * vectors * b.isa.vector_bytes)


def in_blocks(
    totals: Sequence[Vec], start: Int, stop: Int, block: int, stack: Int
) -> Iterator[tuple[Int, Int]]:
    """Generate the body of a Python `for` that adds the terms of a range to the variables `totals`.

    A finished block waits on the stack, and merges with one of its own size as a binary counter carries.
    """
    b, size = start.b, start.b.isa.vector_bytes
    length = ((stop - start) >> LEVELS).max(block)
    position, blocks, top = b.var(start), b.var(0), b.var(stack)

    def pop() -> None:
        top.set(top - len(totals) * size)
        for slot, total in enumerate(totals):
            total.set(total + b.load(top + slot * size, total.dtype, lanes=total.lanes))

    with b.forever():
        end = (position + length).min(stop)
        yield position, end
        b.break_if(end == stop)
        position.set(end)
        carry = b.var(blocks)
        with b.while_(lambda: carry.has_bit(0)):
            pop()
            carry.set(carry >> 1)
        for slot, total in enumerate(totals):
            b.store(top + slot * size, total)
            total.set(b.zeros(total.dtype, total.lanes))
        top.set(top + len(totals) * size)
        blocks.set(blocks + 1)
    with b.while_(lambda: blocks != 0):
        pop()
        blocks.set(blocks & (blocks - 1))
