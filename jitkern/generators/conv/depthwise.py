"""The kernels of a depthwise convolution, and of the gradient of its weight."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain, product

from jitkern.generators.brgemm import Output
from jitkern.generators.conv.problem import Problem
from jitkern.generators.conv.strips import AHEAD, BAND_AXES, Band, Strip, Strips
from jitkern.generators.kernel import Kernel, Passed
from jitkern.generators.walk import Run, walk
from jitkern.runtime.plan import Plan
from jitkern.runtime.views import ITEMSIZES, View
from jitkern.vector import Builder, Int, Vec, fma, reduce, where

# By their age, which is the steps since each was started, and their side among the strips abreast.
Sums = dict[tuple[int, int], Vec]
Weights = dict[tuple[int, int, int], Vec]  # by their plane and row of the window, and their column


@dataclass(frozen=True)
class Depthwise(Kernel):
    """Slides down each strip, and adds each input row to the sums of all the output rows that read it."""

    strips: Strips
    output: Output
    weights: Passed  # (taps, channels) or (channels, taps), with the lanes' axis last
    ahead: Passed  # bytes by which to prefetch the result

    @classmethod
    def add_to(cls, plan: Plan, problem: Problem, weights: View) -> None:
        """Add the kernel to a plan."""
        strips = Strips.of(plan, problem, weights.dtype, share=True)
        steps = strips.targets[0].steps
        ahead = steps[3] * AHEAD if strips.along_channels else steps[2] * strips.items.block[3]
        kernel = cls(strips, problem.output, weights, ahead)
        kernel.launch(plan, work=strips.items.size, cost=strips.cost)

    def emit(self, b: Builder) -> None:
        with self.strips.bands(b) as band:
            self.strips.for_strips(b, band, partial(self._slide, b, self._weights(b, band)))

    def _weights(self, b: Builder, band: Band) -> Weights:
        strips, dtype, itemsize = self.strips, self.strips.dtype, ITEMSIZES[self.strips.dtype]
        taps = enumerate(product(range(strips.deep.size), range(strips.down.size), strips.across.taps))
        if not strips.along_channels:
            start = self.weights + band.channel * (strips.taps * itemsize)
            return {tap: b.broadcast(start + index * itemsize, dtype) for index, tap in taps}
        start, step = self.weights + band.channel * itemsize, strips.channels * itemsize
        return {tap: b.load(start + step * index, dtype, count=band.lanes) for index, tap in taps}

    def _slide(self, b: Builder, weights: Weights, strip: Strip) -> None:
        band, strips, down, across = strip.band, self.strips, self.strips.down, self.strips.across
        # A step reads `stride` rows, and its last completes an output. So the first step may have some spare.
        spare = -down.span % down.stride
        row, source = b.var(band.top - spare), b.var(strip.source - strips.x.steps[2] * spare)
        schedule = [divmod(at + spare, down.stride) for at in down.taps]  # each tap's step, and row in it
        oldest = schedule[-1][0]

        def step(older: Sums, most_age: int) -> Sums:
            """Start a sum in each strip, and return them with the older ones."""
            sums = {(age + 1, side): total for (age, side), total in older.items()}
            for place in range(down.stride):
                ages = {tap: age for tap, (age, at) in enumerate(schedule) if at == place and age <= most_age}
                for plane in range(strips.deep.size if ages else 0):  # a dilation may leave a row unread
                    for column, x in strips.read(b, strip, plane, row + place, source):
                        for side, (tap, age) in product(range(strips.abreast), ages.items()):
                            weight = weights.get((plane, tap, column - side * across.stride))
                            if weight is not None:
                                total = sums.get((age, side))
                                sums[age, side] = x * weight if total is None else fma(x, weight, total)
                source.set(source + strips.x.steps[2])
            row.set(row + down.stride)
            return sums

        started: Sums = {}
        for age in range(oldest):
            started = step(started, age)
        carried = {key: b.var(total) for key, total in started.items()}
        with walk(b, [Run(band.rows, [y.steps[2] for y in band.targets])], strip.targets) as pointers:
            sums = step(carried, oldest)
            self._store(b, strip, [sums[oldest, side] for side in range(strips.abreast)], pointers)
            for key in sorted(carried, reverse=True):
                carried[key].set(sums[key])

    def _store(self, b: Builder, strip: Strip, sums: list[Vec], pointers: Sequence[Int]) -> None:
        """Finish one row of the strips that go abreast. At an edge, only the first is sure to exist."""
        for side, total in enumerate(sums):
            places = [at + y.steps[3] * side for at, y in zip(pointers, strip.band.targets, strict=True)]
            is_sure = side == 0 or strip.lanes is None
            with nullcontext() if is_sure else b.if_(strip.column + side < strip.band.columns[1]):
                self.output.store(b, [total], places, [strip.lanes])
            b.prefetch(places[0] + self.ahead)


@dataclass(frozen=True)
class DepthwiseWeightGradient(Kernel):
    """Keeps one sum for each tap over a band, and writes them as (bands, taps, channels)."""

    strips: Strips
    grad_dtype: str
    sums: Passed

    @classmethod
    def add_to(cls, plan: Plan, problem: Problem, sums: View) -> None:
        """Add the kernel to a plan. The problem's one output is the gradient of the result."""
        strips, (grad,) = Strips.of(plan, problem, sums.dtype), problem.outputs
        kernel = cls(strips, grad.dtype, sums)
        kernel.launch(plan, work=strips.items.size, cost=2 * strips.cost)

    def emit(self, b: Builder) -> None:
        strips, itemsize = self.strips, ITEMSIZES[self.strips.dtype]
        with strips.bands(b) as band:
            totals = [b.var(b.zeros(strips.dtype)) for _ in range(strips.taps)]
            strips.for_strips(b, band, partial(self._add, b, totals))
            run, step = b.int(0), strips.channels * itemsize
            for axis in BAND_AXES:
                run = run * strips.items.counts[axis] + band.origin[axis] // strips.items.block[axis]
            start = self.sums + run * step * strips.taps + band.channel * itemsize
            for tap, total in enumerate(totals):
                value = total if strips.along_channels else reduce(total, "sum").low(1)
                b.store(start + step * tap, value, count=band.lanes)

    def _add(self, b: Builder, totals: Sequence[Vec], strip: Strip) -> None:
        band, strips, down, row_bytes = strip.band, self.strips, self.strips.down, self.strips.x.steps[2]
        # Lanes past the last output may read real pixels, which must not count even if they are not finite.
        used = None if strip.lanes is None or strips.along_channels else b.first(strip.lanes, strips.dtype)
        run = Run(band.rows, [down.stride, row_bytes * down.stride, band.targets[0].steps[2]])
        with walk(b, [run], [band.top, strip.source, *strip.targets]) as (row, source, address):
            grad = b.load(address, self.grad_dtype, strips.dtype, count=strip.lanes)
            rows = product(range(strips.deep.size), down.taps)
            reads = (strips.read(b, strip, plane, row + at, source + row_bytes * at) for plane, at in rows)
            for total, (_, x) in zip(totals, chain.from_iterable(reads), strict=True):
                total.set(fma(x if used is None else where(used, x, 0), grad, total))
