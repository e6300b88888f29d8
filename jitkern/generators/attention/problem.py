"""What the attention kernels share: their description, a head's masks, and the running softmax."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import inf

import numpy as np

from jitkern.generators.kernel import Part, Passed
from jitkern.runtime.sizes import round_up
from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Builder, Condition, Int, IntLike, Vec, fma, raw_min, where
from jitkern.vector.dtypes import INTEGER
from jitkern.vector.math import coefficients, exp_nonpositive
from jitkern.vector.math.common import LOG2_E, add_carrying, polynomial

_TO_NEAREST = 8


@dataclass(frozen=True)
class Matrix(Part):
    """Rows of adjacent elements, for each position on the leading axes."""

    name: str
    storage: str
    start: Passed
    steps: Passed  # in bytes, as is the next
    row_stride: Passed

    def at(self, row: IntLike, column: IntLike = 0) -> Int:
        """Return the address of an element."""
        address: Int = self.start + self.row_stride * row + column * ITEMSIZES[self.storage]
        return address


@dataclass(frozen=True)
class Problem(Part):
    """The matrices are "q", "k", "v", perhaps "mask", and those of each kernel."""

    dtype: str  # of the arithmetic
    depth: int
    value_depth: int
    causal: bool
    mask_per_query: bool
    mask_per_key: bool
    is_long: bool  # whether sums over the blocks of keys carry their rounding errors along
    prefetches: bool  # whether a few queries fetch their keys and values ahead, and blocks the next head
    matrices: tuple[Matrix, ...]
    lengths: Passed  # of the leading axes
    head_strides: Passed  # empty, or those of "k" and "v" if each query is a head with keys of its own
    queries: Passed
    keys: Passed
    diagonal: Passed  # the last key that a causal query 0 sees
    scale: Passed
    scale_storage: str

    def depth_of(self, name: str) -> int:
        """Return the length of a matrix's rows."""
        return self.depth if name in ("q", "k", "d_k") else self.value_depth


class Head:
    """The matrices at one position, which counts through all the leading axes."""

    def __init__(self, b: Builder, problem: Problem, position: Int) -> None:
        self.b, self.problem, self.dtype = b, problem, problem.dtype
        self.lanes, self.itemsize = b.lanes(self.dtype), ITEMSIZES[self.dtype]
        indices = []
        for length in reversed(problem.lengths[1:]):
            position, index = position.divmod(length)
            indices.append(index)
        self.matrices: dict[str, Matrix] = {}
        for matrix in problem.matrices:
            offsets = map(Int.__mul__, [position, *reversed(indices)], matrix.steps)
            self.matrices[matrix.name] = replace(matrix, start=sum(offsets, matrix.start))
        self.mask = self.matrices.get("mask")
        self._short_exp = b.avx512 and self.dtype == "float32"
        # Scores count powers of two, unless a mask is added: scaling one could take it out of range.
        self._base_two = self._short_exp and (self.mask is None or self.mask.storage == "bool")

    def scale(self) -> Vec:
        """Return the factor from a product of q and k to a score, in every lane."""
        scale = self.b.load(self.problem.scale, self.problem.scale_storage, lanes=1).astype("float64")
        return self.b.spread((scale * LOG2_E if self._base_two else scale).astype(self.dtype))

    def exp(self, x: Vec) -> Vec:
        """Return the weight of a score that lies `x` from the largest. Only its absolute error matters."""
        if not self._short_exp:
            return exp_nonpositive(x)
        x = x if self._base_two else x * LOG2_E
        fraction = self.b.raw("vreduceps", x, _TO_NEAREST, like=x)  # 0 for minus infinity
        return polynomial(fraction, coefficients.EXP2[x.dtype]).scalef(x - fraction)

    def key_blocks(
        self, low: Int, high: Int, size: int, flush: Condition | bool = True
    ) -> Iterator[tuple[Int, Int]]:
        """Loop over the blocks of keys that the queries from `low` to `high` see, as first key and count."""
        b, problem = self.b, self.problem
        end = problem.keys.min(high + problem.diagonal) if problem.causal else problem.keys
        # The weights of unlikely keys would otherwise be slow subnormal numbers.
        with b.flush_to_zero(inputs=False, when=flush), b.loop(0, end, size) as first:
            stop = end.min(first + size)
            if problem.mask_per_key:
                stop = self._last_seen(low if problem.mask_per_query else high - 1, high, first, stop)
            with b.if_(not problem.mask_per_key or stop > first):
                yield first, stop - first

    def _last_seen(self, low: Int, high: Int, first: Int, stop: Int) -> Int:
        """Return where a block of keys stops, without those at its end that the mask hides from all."""
        b, seen = self.b, self.b.var(first)
        with b.loop(high - 1, low - 1, -1) as query:
            end = b.var(stop)
            for step in (self.lanes, 1):
                with b.while_(lambda: end - step >= seen):  # noqa: B023  # it is called at once
                    b.break_if((self.load_mask(query, end - step, single=step == 1) != -inf).any())
                    end.set(end - step)
            seen.set(end)
            b.break_if(seen == stop)
        return seen

    def load_mask(self, query: IntLike, key: Int, count: Int | None = None, single: bool = False) -> Vec:
        """Return a query's mask for `count` keys, or a `single` one. Minus infinity hides a key."""
        assert self.mask
        b, storage = self.b, self.mask.storage
        address = self.mask.at(query, key if self.problem.mask_per_key else 0)
        if self.problem.mask_per_key and not single:
            values = b.load(address, storage, self.dtype, count=count)
        else:
            values = b.broadcast(address, storage, self.dtype)
        return where(values == 0.0, b.full(-inf, self.dtype), inf) if storage == "bool" else values

    def masked(self, scores: Vec, mask: Vec) -> Vec:
        """Apply what `load_mask` gave. A hidden score becomes minus infinity, whatever it was."""
        if self.matrices["mask"].storage == "bool":
            return raw_min(scores, mask)  # a NaN that is seen becomes infinity, which still gives NaN
        return where(mask == -inf, mask, scores + mask)

    def hide(self, scores: Vec, positions: list[int], limit: Int) -> Vec:
        """Return the scores, with minus infinity in the lanes whose position is above `limit`."""
        integers = INTEGER[self.itemsize]
        return where(self.b.vector(positions, integers) > self.b.full(limit, integers), -inf, scores)

    def add_block(self, address: Int, carries: int, part: Vec, shrink: Vec | None = None) -> None:
        """Shrink a stored sum over keys, and add a block's part. Its carry lies `carries` bytes further."""
        b, old = self.b, self.b.load(address, self.dtype)
        if not self.problem.is_long:
            b.store(address, old + part if shrink is None else fma(old, shrink, part))
            return
        carry = b.load(address + carries, self.dtype)
        total, carry = (old, carry) if shrink is None else (old * shrink, carry * shrink)
        for offset, x in zip((0, carries), add_carrying(total, carry, part), strict=True):
            b.store(address + offset, x)


class RunningSoftmax:
    """Each lane's largest score so far, and its sum of exp(score - largest)."""

    def __init__(self, head: Head) -> None:
        b, dtype, self._exp = head.b, head.dtype, head.exp
        # A finite start keeps a lane whose scores are all minus infinity free of NaN.
        self.largest = b.var(b.full(float(np.finfo(dtype).min), dtype))
        self.total = b.var(b.zeros(dtype))
        self._carry = b.var(b.zeros(dtype)) if head.problem.is_long else None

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


class Scratch:
    """Hands out a thread's scratch memory in whole cache lines."""

    def __init__(self, b: Builder) -> None:
        self.b, self.used = b, 0

    def take(self, size: int) -> Int:
        """Return the address of `size` bytes."""
        start, self.used = self.used, self.used + round_up(size, 64)
        return self.b.scratch + start
