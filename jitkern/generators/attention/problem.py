"""What the attention kernels share: their attributes, their arguments and the running softmax."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jitkern.runtime.sizes import round_up
from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Builder, Int, IntLike, Vec, fma, where
from jitkern.vector.dtypes import INTEGER
from jitkern.vector.math import coefficients, exp_nonpositive
from jitkern.vector.math.common import LOG2_E, add_carrying, polynomial

_TO_NEAREST = 8


@dataclass(frozen=True)
class Problem:
    """What shapes an attention kernel. The counts of heads, queries and keys do not."""

    dtype: str  # of the arithmetic
    depth: int
    value_depth: int
    key_stride: int  # in bytes, as is the next
    value_stride: int
    axes: int  # before those of the tokens
    arrays: tuple[tuple[str, str], ...]  # names and dtypes, in the order of the arguments
    scale: str  # its dtype
    causal: bool
    mask_per_query: bool
    mask_per_key: bool
    is_long: bool  # whether sums over the blocks of keys carry their rounding errors along

    @property
    def itemsize(self) -> int:
        """The bytes in a score."""
        return ITEMSIZES[self.dtype]

    @property
    def paired(self) -> bool:
        """Whether many queries multiply bfloat16 pairs. A row of "v" then interleaves two keys' values."""
        return dict(self.arrays)["k"] == "bfloat16"

    def rows_of(self, name: str) -> tuple[int, int]:
        """Return the length and the stride of the rows of "k" or "v"."""
        return (self.depth, self.key_stride) if name == "k" else (self.value_depth, self.value_stride)


class Matrix(NamedTuple):
    """Rows of adjacent elements."""

    start: Int
    row_stride: Int
    storage: str

    def at(self, row: IntLike, column: IntLike = 0) -> Int:
        """Return the address of an element."""
        return self.start + self.row_stride * row + self.start.coerce(column) * ITEMSIZES[self.storage]


class Call:
    """Reads a kernel's arguments.

    They are the counts of queries and keys, the last key that a causal query 0 sees, the address of the
    scale and the lengths of the leading axes. Then each array has its address, its strides on those axes,
    and that of its rows.
    """

    def __init__(self, b: Builder, problem: Problem) -> None:
        self.b, self.problem = b, problem
        self.queries, self.keys, self.diagonal, self._scale, *self.lengths = b.args(4 + problem.axes)
        self.argument_count = 4 + problem.axes + len(problem.arrays) * (problem.axes + 2)
        self.storage = dict(problem.arrays)
        self.positions = INTEGER[problem.itemsize]  # the integers with as many lanes as the scores
        self._short_exp = b.avx512 and problem.dtype == "float32"
        # Scores count powers of two, unless a mask is added: scaling one could take it out of range.
        self._base_two = self._short_exp and self.storage.get("mask", "bool") == "bool"

    def scale(self) -> Vec:
        """Return the factor from a product of q and k to a score, in every lane."""
        scale = self.b.load(self._scale, self.problem.scale, lanes=1).astype("float64")
        return self.b.spread((scale * LOG2_E if self._base_two else scale).astype(self.problem.dtype))

    def exp(self, x: Vec) -> Vec:
        """Return the weight of a score that lies `x` from the largest. Only its absolute error matters."""
        if not self._short_exp:
            return exp_nonpositive(x)
        x = x if self._base_two else x * LOG2_E
        fraction = self.b.raw("vreduceps", x, _TO_NEAREST, like=x)  # 0 for minus infinity
        return polynomial(fraction, coefficients.EXP2[x.dtype]).scalef(x - fraction)

    def matrices(self, head: Int) -> dict[str, Matrix]:
        """Return each array's matrix for a head, which counts through all the leading axes."""
        b, axes, indices = self.b, self.problem.axes, []
        for length in reversed(self.lengths[1:]):
            head, index = head.divmod(length)
            indices.append(index)
        indices = [head, *reversed(indices)][:axes]
        result = {}
        for position, (name, storage) in enumerate(self.problem.arrays):
            first = 4 + axes + position * (axes + 2)
            start, *strides = map(b.arg, range(first, first + axes + 2))
            for index, stride in zip(indices, strides, strict=False):
                start = start + index * stride
            result[name] = Matrix(start, strides[-1], storage)
        return result

    def key_blocks(self, query_end: Int, size: int) -> Iterator[tuple[Int, Int]]:
        """Loop over the blocks of keys that the queries before `query_end` see, as first key and count."""
        end = self.keys.min(query_end + self.diagonal) if self.problem.causal else self.keys
        with self.b.loop(0, end, size) as first:
            yield first, (end - first).min(size)

    def add_block(self, address: Int, carries: int, part: Vec, shrink: Vec | None = None) -> None:
        """Shrink a stored sum over keys, and add a block's part. Its carry lies `carries` bytes further."""
        b, old = self.b, self.b.load(address, self.problem.dtype)
        if not self.problem.is_long:
            b.store(address, old + part if shrink is None else fma(old, shrink, part))
            return
        total, carry = (
            x if shrink is None else x * shrink for x in (old, b.load(address + carries, old.dtype))
        )
        total, carry = add_carrying(total, carry, part)
        b.store(address, total)
        b.store(address + carries, carry)

    def load_mask(self, row: Int, key: Int, count: Int | None) -> Vec:
        """Return what the mask adds to one query's scores, for a vector of keys of which `count` exist."""
        b, storage, dtype = self.b, self.storage["mask"], self.problem.dtype
        if self.problem.mask_per_key:
            values = b.load(row + key * ITEMSIZES[storage], storage, dtype, count=count)
        else:
            values = b.broadcast(row, storage, dtype)
        return where(values == 0.0, b.full(-np.inf, dtype), 0.0) if storage == "bool" else values

    def hide(self, scores: Vec, positions: list[int], limit: Vec) -> Vec:
        """Return the scores, with minus infinity in the lanes whose position is above `limit`."""
        return where(self.b.vector(positions, self.positions) > limit, -np.inf, scores)


class RunningSoftmax:
    """Each lane's largest score so far, and its sum of exp(score - largest)."""

    def __init__(self, call: Call) -> None:
        b, dtype, self._exp = call.b, call.problem.dtype, call.exp
        # A finite start keeps a lane whose scores are all minus infinity free of NaN.
        self.largest = b.var(b.full(float(np.finfo(dtype).min), dtype))
        self.total = b.var(b.zeros(dtype))
        self._carry = b.var(b.zeros(dtype)) if call.problem.is_long else None

    def raise_to(self, largest: Vec) -> Vec:
        """Take a new largest score, and return the factor by which earlier sums shrink."""
        shrink = self._exp(self.largest - largest)
        self.largest.set(largest)
        return shrink

    def weigh(self, scores: Vec) -> Vec:
        """Return exp(scores - largest)."""
        return self._exp(scores - self.largest)

    def add(self, shrink: Vec, block_total: Vec) -> None:
        """Count a block's weights."""
        if self._carry is None:
            self.total.set(fma(self.total, shrink, block_total))
            return
        total, carry = add_carrying(self.total * shrink, self._carry * shrink, block_total)
        self.total.set(total)
        self._carry.set(carry)


def reciprocal(total: Vec) -> Vec:
    """Return 1 / total, or 0 for a query that saw no key."""
    return where(total == 0.0, 0.0, 1.0 / total)


def normalized(values: Vec, factor: Vec) -> Vec:
    """Return values times such a reciprocal. Its zeros stay zeros, whatever the hidden values were."""
    return where(factor == 0.0, 0.0, values * factor)


def pieces(b: Builder, count: int, size: int) -> Iterator[tuple[Int, int]]:
    """Loop over `count` things, `size` at a time and then the rest, as first and count."""
    whole = count - count % size
    if whole == size:
        yield b.int(0), size
    elif whole:
        with b.loop(0, whole, size) as first:
            yield first, size
    if count % size:
        yield b.int(whole), count % size


class Scratch:
    """Hands out a thread's scratch memory in whole cache lines."""

    def __init__(self, b: Builder) -> None:
        self.b, self.used = b, 0

    def take(self, size: int) -> Int:
        """Return the address of `size` bytes."""
        start, self.used = self.used, self.used + round_up(size, 64)
        return self.b.scratch + start
