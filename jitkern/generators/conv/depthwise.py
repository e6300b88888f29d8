"""The kernels of a depthwise convolution, and of the gradient of its weight."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import product

from jitkern.generators.brgemm import Output
from jitkern.generators.conv.move import Run, walk
from jitkern.generators.conv.parts import Strided
from jitkern.generators.conv.problem import Problem
from jitkern.generators.conv.strips import AHEAD, Band, Strip, Strips, four_steps
from jitkern.generators.kernel import Kernel, Passed
from jitkern.runtime.plan import Plan
from jitkern.runtime.views import ITEMSIZES, View
from jitkern.vector import Builder, Int, Vec, fma, reduce, where

Sums = dict[
    tuple[int, int], Vec
]  # by the steps since each was started, and its place among the strips abreast


@dataclass(frozen=True)
class Depthwise(Kernel):
    """Slides down each strip, and adds each input row to the sums of all the output rows that read it."""

    strips: Strips
    output: Output
    targets: tuple[Strided, ...]
    weights: Passed  # (taps, channels) or (channels, taps), with the lanes' axis last
    ahead: Passed  # bytes by which to prefetch the result

    @classmethod
    def add_to(cls, plan: Plan, problem: Problem, weights: View) -> None:
        """Add the kernel to a plan."""
        strips = Strips.of(plan, problem, weights.dtype, share=True)
        targets = tuple(map(four_steps, problem.outputs))
        steps = targets[0].steps
        ahead = steps[3] * AHEAD if strips.along_channels else steps[2] * strips.sizes[0]
        cls(strips, problem.output, targets, weights, ahead).launch(plan, work=strips.work, cost=strips.cost)

    def emit(self, b: Builder) -> None:
        with self.strips.bands(b) as band:
            self.strips.for_strips(b, band, partial(self._slide, b, band, self._weights(b, band)))

    def _weights(self, b: Builder, band: Band) -> list[Vec]:
        dtype, taps, itemsize = self.strips.dtype, self.strips.taps, ITEMSIZES[self.strips.dtype]
        if not self.strips.along_channels:
            start = self.weights + band.channel * (taps * itemsize)
            return [b.broadcast(start + tap * itemsize, dtype) for tap in range(taps)]
        start, step = self.weights + band.channel * itemsize, self.strips.channels * itemsize
        return [b.load(start + step * tap, dtype, count=band.lanes) for tap in range(taps)]

    def _slide(self, b: Builder, band: Band, weights: Sequence[Vec], strip: Strip) -> None:
        strips, (offsets, stride) = self.strips, self.strips.down
        # A step reads `stride` rows, and its last completes an output. So the first step may have some spare.
        spare = -(offsets[-1] + 1) % stride
        row = b.var(band.top * stride - strips.before[1] - spare)
        source = b.var(strips.source(band, strip, row))
        oldest = (offsets[-1] + spare) // stride

        def step(older: Sums, most_age: int) -> Sums:
            """Start a sum in each strip, and return them with the older ones."""
            sums = {(age + 1, side): total for (age, side), total in older.items()}
            for place in range(stride):
                ages = {
                    tap: (at + spare) // stride
                    for tap, at in enumerate(offsets)
                    if (at + spare) % stride == place and (at + spare) // stride <= most_age
                }
                for plane in range(len(strips.deep.offsets)):
                    for at, x in strips.read(b, strip, plane, row + place, source):
                        for (side, column), (tap, age) in product(strips.readers(at), ages.items()):
                            weight = weights[
                                (plane * len(offsets) + tap) * len(strips.across.offsets) + column
                            ]
                            total = sums.get((age, side))
                            sums[age, side] = x * weight if total is None else fma(x, weight, total)
                source.set(source + strips.x.steps[2])
            row.set(row + stride)
            return sums

        started: Sums = {}
        for age in range(oldest):
            started = step(started, age)
        carried = {key: b.var(total) for key, total in started.items()}
        starts = [target.at(band.channel, band.corner(strip)).address for target in self.targets]
        with walk(b, [Run(band.rows, [target.steps[2] for target in self.targets])], starts) as pointers:
            sums = step(carried, oldest)
            self._store(b, band, strip, [sums[oldest, side] for side in range(strips.abreast)], pointers)
            for key in sorted(carried, reverse=True):
                carried[key].set(sums[key])

    def _store(
        self, b: Builder, band: Band, strip: Strip, totals: list[Vec], pointers: Sequence[Int]
    ) -> None:
        """Finish one row of the strips that go abreast. At an edge, only the first is sure to exist."""
        for side, total in enumerate(totals):
            places = [at + target.steps[3] * side for at, target in zip(pointers, self.targets, strict=True)]
            is_sure = side == 0 or strip.lanes is None
            with nullcontext() if is_sure else b.if_(strip.column + side < band.columns[1]):
                self.output.store(b, [total], places, [strip.lanes])
            b.prefetch(places[0] + self.ahead)


@dataclass(frozen=True)
class DepthwiseWeightGradient(Kernel):
    """Keeps one sum for each tap over a band, and writes them as (bands, taps, channels)."""

    strips: Strips
    grad: Strided
    grad_dtype: str
    sums: Passed

    @classmethod
    def add_to(cls, plan: Plan, problem: Problem, sums: View) -> None:
        """Add the kernel to a plan. The problem's one output is the gradient of the result."""
        strips, (grad,) = Strips.of(plan, problem, sums.dtype), problem.outputs
        cls(strips, four_steps(grad), grad.dtype, sums).launch(plan, work=strips.work, cost=2 * strips.cost)

    def emit(self, b: Builder) -> None:
        strips, itemsize = self.strips, ITEMSIZES[self.strips.dtype]
        with strips.bands(b) as band:
            totals = [b.var(b.zeros(strips.dtype)) for _ in range(strips.taps)]
            strips.for_strips(b, band, partial(self._add, b, band, totals))
            step = strips.channels * itemsize
            start = self.sums + band.run * step * strips.taps + band.channel * itemsize
            for tap, total in enumerate(totals):
                value = total if strips.along_channels else reduce(total, "sum").low(1)
                b.store(start + step * tap, value, count=band.lanes)

    def _add(self, b: Builder, band: Band, totals: Sequence[Vec], strip: Strip) -> None:
        strips, (offsets, stride), row_bytes = self.strips, self.strips.down, self.strips.x.steps[2]
        top = band.top * stride - strips.before[1]
        starts = [top, strips.source(band, strip, top)]
        starts.append(self.grad.at(band.channel, band.corner(strip)).address)
        # Lanes past the last output may read real pixels, which must not count even if they are not finite.
        used = None if strip.lanes is None or strips.along_channels else b.first(strip.lanes, strips.dtype)
        run = Run(band.rows, [stride, row_bytes * stride, self.grad.steps[2]])
        with walk(b, [run], starts) as (row, source, address):
            grad = b.load(address, self.grad_dtype, strips.dtype, count=strip.lanes)
            rows = ((plane, at) for plane in range(len(strips.deep.offsets)) for at in offsets)
            inputs = (
                x
                for plane, at in rows
                for _, x in strips.read(b, strip, plane, row + at, source + row_bytes * at)
            )
            for total, x in zip(totals, inputs, strict=True):
                total.set(fma(x if used is None else where(used, x, 0), grad, total))
