"""The kernels of a depthwise convolution, and of the gradient of its weight."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from jitkern.generators.brgemm import Output
from jitkern.generators.conv.move import Run, walk
from jitkern.generators.conv.parts import Kernel, Passed, Strided
from jitkern.generators.conv.problem import Problem
from jitkern.generators.conv.strips import AHEAD, Band, Strip, Strips, three_steps
from jitkern.runtime.plan import Plan
from jitkern.runtime.views import ITEMSIZES, View
from jitkern.vector import Builder, Vec, fma, reduce, where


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
        strips, targets = Strips.of(plan, problem, weights.dtype), tuple(map(three_steps, problem.outputs))
        steps = targets[0].steps
        ahead = steps[2] * AHEAD if strips.along_channels else steps[1] * strips.sizes[0]
        cls(strips, problem.output, targets, weights, ahead).launch(plan, work=strips.work, cost=strips.cost)

    def gen_code(self, b: Builder) -> None:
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
        strips, (offsets, stride), width = self.strips, self.strips.down, len(self.strips.across.offsets)
        # A step reads `stride` rows, and its last completes an output. So the first step may have some spare.
        spare = -(offsets[-1] + 1) % stride
        row = b.var(band.top * stride - strips.before[0] - spare)
        source = b.var(strips.x.at(band.channel, [band.image, row, strip.left]).address)

        def step(older: Sequence[Vec]) -> list[Vec]:
            """Start a sum, and return it with the older ones, the newest first."""
            sums = dict(enumerate(older, 1))
            for place in range(stride):
                b.prefetch(source + strips.ahead)
                ages = {
                    tap: (at + spare) // stride
                    for tap, at in enumerate(offsets)
                    if (at + spare) % stride == place
                }
                for column, x in enumerate(strips.read(b, strip, row + place, source)):
                    for tap, age in ages.items():
                        weight = weights[tap * width + column]
                        if age <= len(older):
                            sums[age] = fma(x, weight, sums[age]) if age in sums else x * weight
                source.set(source + strips.x.steps[1])
            row.set(row + stride)
            return [sums[age] for age in range(len(sums))]

        started: list[Vec] = []
        for _ in range((offsets[-1] + spare) // stride):
            started = step(started)
        carried = [b.var(total) for total in started]
        starts = [
            target.at(band.channel, [band.image, band.top, strip.column]).address for target in self.targets
        ]
        with walk(b, [Run(band.rows, [target.steps[1] for target in self.targets])], starts) as pointers:
            *unfinished, finished = step(carried)
            self.output.store(b, [finished], pointers, [strip.lanes])
            b.prefetch(pointers[0] + self.ahead)
            for variable, total in zip(carried[::-1], unfinished[::-1], strict=True):
                variable.set(total)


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
        cls(strips, three_steps(grad), grad.dtype, sums).launch(plan, work=strips.work, cost=2 * strips.cost)

    def gen_code(self, b: Builder) -> None:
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
        strips, (offsets, stride), row_bytes = self.strips, self.strips.down, self.strips.x.steps[1]
        top = band.top * stride - strips.before[0]
        starts = [top, strips.x.at(band.channel, [band.image, top, strip.left]).address]
        starts.append(self.grad.at(band.channel, [band.image, band.top, strip.column]).address)
        # Lanes past the last output may read real pixels, which must not count even if they are not finite.
        used = None if strip.lanes is None or strips.along_channels else b.first(strip.lanes, strips.dtype)
        run = Run(band.rows, [stride, row_bytes * stride, self.grad.steps[1]])
        with walk(b, [run], starts) as (row, source, address):
            grad = b.load(address, self.grad_dtype, strips.dtype, count=strip.lanes)
            inputs = (x for at in offsets for x in strips.read(b, strip, row + at, source + row_bytes * at))
            for total, x in zip(totals, inputs, strict=True):
                total.set(fma(x if used is None else where(used, x, 0), grad, total))
