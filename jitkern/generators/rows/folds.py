"""Running reductions in registers."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from jitkern.generators.rows.phases import Port
from jitkern.vector import Builder, Int, IntLike, Mask, Vec, maximum, minimum, reduce, reduce_each, where

LAST_POSITION = 2**31 - 1024  # of an argmax, leaving room for the lanes of a step
_SIGN = -(2**31)

COMBINE: dict[str, Callable[[Vec, Vec], Vec]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": maximum,
    "min": minimum,
    "fmax": lambda total, x: x.max(total),  # ignores NaN, in one instruction, as long as `total` is none
    "fmin": lambda total, x: x.min(total),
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


def _may_be_nan(vectors: Sequence[Vec]) -> Mask:
    """Return at least the lanes in which any is NaN. Additions run on other units than maxima do."""
    return tree("sum", vectors).is_nan()


class Accumulator:
    """Several independent running vectors. A `blocked` sum is added to its total now and then, by `flush`."""

    def __init__(self, b: Builder, operation: str, dtype: str, lanes: int, count: int, blocked: bool) -> None:
        self.b, self.operation = b, operation
        self.start = b.full(_identity(operation, dtype), dtype, lanes)
        self.running = [b.var(self.start) for _ in range(count)]
        self.blocked = blocked and operation == "sum"
        self.totals = [b.var(self.start) for _ in range(count)] if self.blocked else self.running

    def add(self, vectors: Sequence[Vec], position: IntLike, tail: IntLike | None = None) -> None:
        """Take in one step's vectors, from `position` of the reduced axis; of the last, `tail` lanes."""
        if tail is not None:
            mask = self.b.first(tail, self.start.dtype, self.start.lanes)
            vectors = [*vectors[:-1], where(mask, vectors[-1], self.start)]
        self._take(vectors, position)

    def _take(self, vectors: Sequence[Vec], position: IntLike) -> None:
        chains = len(self.running)
        shares = [(self.running[i], vectors[i::chains]) for i in range(min(chains, len(vectors)))]
        # One test for NaN serves many vectors, whose extremes then take one instruction each.
        tests = self.operation in ("max", "min") and self.start.is_float and len(vectors) >= 4
        operation = f"f{self.operation}" if tests else self.operation
        for running, share in shares:
            for x in share if self.operation == "fmax" else [tree(operation, share)]:
                running.set(COMBINE[operation](running, x))
        if tests:
            with self.b.if_(_may_be_nan(vectors).any(), rare=True):
                for running, share in shares:
                    running.set(tree(self.operation, [running, *share]))

    def flush(self) -> None:
        """End a block."""
        if not self.blocked:
            return
        for running, total in zip(self.running, self.totals, strict=True):
            total.set(total + running)
            running.set(self.start)

    def results(self) -> list[Vec]:
        """Return the result of each lane, where lanes hold different rows."""
        return self.totals

    def merged(self) -> Vec:
        """Return a vector whose lanes remain to be combined, where all hold consecutive parts of one row."""
        return tree(self.operation, self.totals)


class Argmax(Accumulator):
    """Notes where each lane saw its first maximum. Along a row, a step may bring more vectors than it runs.

    A NaN counts as infinity, at a position with the sign bit set, so the least candidate is the answer.
    """

    def __init__(self, b: Builder, operation: str, dtype: str, lanes: int, count: int, blocked: bool) -> None:
        super().__init__(b, operation, dtype, lanes, count, blocked)
        self.integers = self.start.as_int().dtype  # as wide as the values, so that one mask serves both
        self.positions = [b.var(b.zeros(self.integers, lanes)) for _ in range(count)]
        self.blocked, self.record = blocked, b.var(self.start)
        self.waiting, self.doubtful = b.var(-1), b.var(0)  # the step with the record; its lanes with NaN
        self.revisit: Callable[[Int], Sequence[Vec]] | None = None  # emits that step's vectors again

    def watch(self, scores: Sequence[Vec], position: IntLike) -> None:
        """Only note a step that beats all before it. Of those in a block, `flush` takes in the last."""
        b, peak = self.b, tree("fmax", scores)
        doubts = _may_be_nan(scores) if peak.is_float else peak != peak
        with b.if_(((peak > self.record) | doubts).any(), rare=True):
            with b.if_((doubts.bits() | self.doubtful) != 0):  # neither step is known to outdo the other
                self.flush()
            self.record.set(reduce(peak, COMBINE["fmax"]).max(self.record))
            self.waiting.set(position)
            self.doubtful.set(doubts.bits())

    def flush(self) -> None:
        if self.revisit:
            with self.b.if_(self.waiting >= 0, rare=True):
                self.add(self.revisit(self.waiting), self.waiting)
                self.waiting.set(-1)

    def _take(self, vectors: Sequence[Vec], position: IntLike) -> None:
        lanes, count = self.start.lanes, len(self.running)
        spread = self.b.full(self.b.int(position), self.integers, lanes)
        places = [spread + first * lanes if first else spread for first in range(0, len(vectors), count)]
        steps = [
            (x, places[which // count], self.running[which % count], self.positions[which % count])
            for which, x in enumerate(vectors)
        ]
        for x, place, best, found in steps:
            found.set(where(x > best, place, found))
            best.set(x.max(best))
        if self.start.dtype[0] != "f":
            return
        with self.b.if_(_may_be_nan(vectors).any(), rare=True):
            for x, place, best, found in steps:
                found.set(where(x.is_nan() & (found >= 0), place | _SIGN, found))
                best.set(where(x.is_nan(), math.inf, best))

    def results(self) -> list[Vec]:
        return [found.astype("int32") & ~_SIGN for found in self.positions]

    def merged(self) -> Vec:
        lanes = self.start.lanes
        peak = reduce(tree("fmax", self.running), COMBINE["fmax"])
        candidates = []
        for which, (best, found) in enumerate(zip(self.running, self.positions, strict=True)):
            offsets = self.b.vector(range(which * lanes, (which + 1) * lanes), "int32")
            candidates.append(where(best == peak, found, LAST_POSITION).astype("int32") + offsets)
        return tree("argmax", candidates)


def across_lanes(operation: str, merged: Sequence[Vec]) -> Vec:
    """Return the vector whose lane i is the result of the row that gave `merged[i]`."""
    results = reduce_each(merged, COMBINE[operation])
    return results & ~_SIGN if operation == "argmax" else results


Totals = dict[Port, Accumulator]


def accumulators(b: Builder, folds: Sequence[Port], lanes: int, count: int, blocked: bool = False) -> Totals:
    """Start `count` running vectors for each fold."""
    kinds = {port: Argmax if port.fold == "argmax" else Accumulator for port in folds}
    return {port: kind(b, port.fold, port.dtype, lanes, count, blocked) for port, kind in kinds.items()}
