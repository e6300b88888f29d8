"""Running reductions in registers."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce as fold_left

from jitkern.vector import Builder, IntLike, Mask, Vec, maximum, minimum, reduce, where

COMBINE: dict[str, Callable[[Vec, Vec], Vec]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": maximum,
    "min": minimum,
    "fmax": lambda total, x: x.max(total),  # ignores NaN, in one instruction
    "argmax": minimum,  # of the candidate positions that `Argmax.merged` gives
}


def _identity(operation: str, dtype: str) -> float:
    if operation in ("sum", "prod"):
        return int(operation == "prod")
    if dtype[0] == "f":
        return math.inf if operation == "min" else -math.inf
    limit: int = 2 ** (31 if dtype == "int32" else 63)
    return limit - 1 if operation == "min" else -limit


def tree(operation: str, vectors: Sequence[Vec]) -> Vec:
    """Combine vectors lane by lane, in pairs."""
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    return COMBINE[operation](tree(operation, vectors[:half]), tree(operation, vectors[half:]))


class Accumulator:
    """Several independent running vectors. A `blocked` sum is added to its total now and then, by `flush`."""

    def __init__(self, b: Builder, operation: str, dtype: str, lanes: int, count: int, blocked: bool) -> None:
        self.b, self.operation = b, operation
        self.start = b.full(_identity(operation, dtype), dtype, lanes)
        self.running = [b.var(self.start) for _ in range(count)]
        self.blocked = blocked and operation == "sum"
        self.totals = [b.var(self.start) for _ in range(count)] if self.blocked else self.running

    def add(self, which: int, x: Vec, position: IntLike, mask: Mask | None = None) -> None:
        """Take in the lanes of `mask`, found at `position` of the reduced axis."""
        running = self.running[which]
        combined = COMBINE[self.operation](running, x)
        running.set(combined if mask is None else where(mask, combined, running))

    def flush(self) -> None:
        """End a block."""
        for running, total in zip(self.running, self.totals, strict=True) if self.blocked else ():
            total.set(total + running)
            running.set(self.start)

    def results(self) -> list[Vec]:
        """Return the result of each lane, where lanes hold different rows."""
        return self.totals

    def merged(self) -> Vec:
        """Return a vector whose lanes remain to be combined, where all hold consecutive parts of one row."""
        return tree(self.operation, self.totals)


class Argmax(Accumulator):
    """Also notes where each lane saw its first maximum, or its first NaN."""

    def __init__(self, b: Builder, operation: str, dtype: str, lanes: int, count: int, blocked: bool) -> None:
        super().__init__(b, operation, dtype, lanes, count, blocked)
        self.positions = [b.var(b.zeros("int32", lanes)) for _ in range(count)]
        self._spread: Vec

    def add(self, which: int, x: Vec, position: IntLike, mask: Mask | None = None) -> None:
        best, found = self.running[which], self.positions[which]
        if which == 0:  # the others follow, with the same position
            self._spread = self.b.full(position, "int32", x.lanes)
        if mask is not None:
            x = where(mask, x, best)
        stays = (x <= best) | best.is_nan()
        found.set(where(stays, found, self._spread))
        best.set(where(stays, best, x))

    def results(self) -> list[Vec]:
        return self.positions

    def merged(self) -> Vec:
        lanes = self.start.lanes
        peak = reduce(tree("max", self.running), "max")
        candidates = []
        for which, (best, found) in enumerate(zip(self.running, self.positions, strict=True)):
            offsets = self.b.vector(range(which * lanes, (which + 1) * lanes), "int32")
            candidates.append(where((best == peak) | best.is_nan(), found + offsets, 2**31 - 1))
        return fold_left(minimum, candidates)


def accumulator(b: Builder, operation: str, dtype: str, lanes: int, count: int, blocked: bool) -> Accumulator:
    """Return `count` running vectors for a fold."""
    return (Argmax if operation == "argmax" else Accumulator)(b, operation, dtype, lanes, count, blocked)
