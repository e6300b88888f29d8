"""The kernels of a depthwise convolution, and of the gradient of its weight."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial
from itertools import product

from jitkern.generators.brgemm import Output, Place
from jitkern.generators.brgemm.output import each_row
from jitkern.generators.conv.blocks import Block
from jitkern.generators.conv.problem import Problem, is_known_finite
from jitkern.generators.conv.strips import CHANNELS, Strip, Strips
from jitkern.generators.conv.strips_plan import StripsPlanner
from jitkern.generators.kernel import Kernel, Passed
from jitkern.runtime.plan import Plan
from jitkern.runtime.views import ITEMSIZES, View
from jitkern.vector import Builder, Int, Vec, permute, reduce


@dataclass(frozen=True)
class Depthwise(Kernel):
    """Keeps the sums of a strip in registers."""

    strips: Strips
    output: Output
    weights: Passed  # (channels, taps), or in panels of one vector
    weight_sum: Passed  # nothing; or the address of a sum that is finite if the padding may be skipped

    @classmethod
    def add_to(cls, plan: Plan, problem: Problem, weights: View, weight_sum: View | None) -> None:
        """Add the kernel to a plan."""
        strips = StripsPlanner(problem, plan.isa, weights.dtype).strips()
        checked = (weight_sum,) if weight_sum and not is_known_finite(weight_sum) else ()
        kernel = cls(strips, problem.output, weights, checked)
        kernel.launch(plan, work=strips.items.size, cost=strips.cost)

    def emit(self, b: Builder) -> None:
        fast, exact = self.strips, self.strips.one_by_one()
        with fast.items.blocks(b, b.begin, b.end) as band:
            for address in self.weight_sum:
                with b.if_((b.load(address, fast.dtype, lanes=1) * 0).is_nan().any(), rare=True):
                    exact.for_strips(b, band, partial(self._sum, b, exact))
            with b.else_() if self.weight_sum else nullcontext():
                fast.for_strips(b, band, partial(self._sum, b, fast))

    def _sum(self, b: Builder, strips: Strips, strip: Strip) -> None:
        dtype, itemsize = strips.dtype, ITEMSIZES[strips.dtype]
        weights = self.weights + strip.channel * (strips.taps * itemsize)
        total, sides = cache(lambda row, side: b.var(b.zeros(dtype))), range(len(strip.lanes))
        finish = self._finisher(b, strips, strip)
        if not strips.is_one_slice:  # or else each sum needs a register only while its rows are read
            for row, side in product(range(strips.rows.outputs), sides):
                total(row, side)
        with strips.slices(b, strip) as part:
            weight = cache(partial(self._weight, b, weights + part.tap * self._tap_bytes(b)))
            for row in strips.multiply(b, part, lambda row, side, tap: (total(row, side), weight(tap))):
                if strips.is_one_slice:
                    finish(row, [total(row, side) for side in sides])
        for row in range(0 if strips.is_one_slice else strips.rows.outputs):
            finish(row, [total(row, side) for side in sides])

    def _tap_bytes(self, b: Builder) -> int:
        return b.isa.vector_bytes if self.strips.along_channels else ITEMSIZES[self.strips.dtype]

    def _weight(self, b: Builder, first: Int, tap: int) -> Vec:
        address, dtype = first + tap * self._tap_bytes(b), self.strips.dtype
        return b.load(address, dtype) if self.strips.along_channels else b.broadcast(address, dtype)

    def _finisher(self, b: Builder, strips: Strips, strip: Strip) -> Callable[[int, list[Vec]], None]:
        """Return what stores each row of a strip in turn. A long epilogue waits for the last, and loops."""
        output, (height, _, apart), size = self.output, strips.rows, b.isa.vector_bytes
        pointers, steps = list(strip.targets), [y.steps[2] * apart for y in strips.targets]
        aheads, pitch = [y.steps[2] * strips.rows.advance for y in strips.targets], len(strip.lanes) * size
        staged = None if output.is_short else Place(b.buffer(height * pitch), pitch)
        in_order = list(map(strips.lane_order(b).index, range(b.lanes(strips.dtype))))

        def store(totals: Sequence[Vec], starts: Sequence[Int]) -> None:
            for total, count, column in zip(totals, strip.lanes, strips.columns.places, strict=True):
                places = [at + y.steps[3] * column for at, y in zip(starts, strips.targets, strict=True)]
                with b.if_(strip.has_column(column)):
                    output.store(b, [permute(total, in_order)], places, [count])
                for at, step, varies in zip(places, aheads, output.column_bytes, strict=True):
                    if strips.streams and varies:
                        b.prefetch(at + step)

        def finish(row: int, totals: list[Vec]) -> None:
            if staged is None:
                with b.if_(row == 0 or strip.rows > row * apart):
                    store(totals, pointers)
                pointers[:] = map(operator.add, pointers, steps)
                return
            for side, total in enumerate(totals):
                b.store(staged.row(row) + side * size, total)
            if row == height - 1:
                used = ((strip.rows - 1) // apart + 1).min(height)
                with each_row(b, [staged, *map(Place, pointers, steps)], used) as (source, *starts):
                    store([b.load(source + side * size, strips.dtype) for side in range(len(totals))], starts)

        return finish


@dataclass(frozen=True)
class DepthwiseWeightGradient(Kernel):
    """Keeps the gradient of a strip in registers, and a band's sums in scratch memory, a vector for each tap.

    It writes them as (bands, taps, channels).
    """

    strips: Strips
    grad_dtype: str
    sums: Passed

    @classmethod
    def add_to(cls, plan: Plan, problem: Problem, sums: View) -> None:
        """Add the kernel to a plan. The problem's one output is the gradient of the result."""
        strips = StripsPlanner(problem, plan.isa, sums.dtype, is_gradient=True).strips()
        size = sums.itemsize if strips.along_channels else plan.isa.vector_bytes  # of one channel's sum
        scratch = strips.items.block[CHANNELS] * strips.taps * size
        kernel = cls(strips, problem.outputs[0].dtype, sums)
        kernel.launch(plan, work=strips.items.size, cost=strips.cost, scratch=scratch)

    def emit(self, b: Builder) -> None:
        with self.strips.items.blocks(b, b.begin, b.end) as band:
            # Strips skip the padding, and multiply zeros past the last output. Only finite sums hide that.
            with b.if_((self._band(b, self.strips, band) * 0).is_nan().any(), rare=True):
                self._band(b, self.strips.one_by_one(), band)
            self._store(b, band)

    def _band(self, b: Builder, strips: Strips, band: Block) -> Vec:
        """Sum a band. Return a vector that is finite only if its gradient and its sums are."""
        dtype, size, check = strips.dtype, b.isa.vector_bytes, b.var(b.zeros(strips.dtype))
        sharing = b.lanes(dtype) if strips.along_channels else 1  # channels in a vector

        def add(strip: Strip) -> None:
            grads = self._grads(b, strips, strip)
            check.set(check + sum(list(grads.values())[1:], grads[0, 0]))
            own = b.scratch + (strip.channel - band.origin[CHANNELS]) * (strips.taps * size // sharing)
            with strips.slices(b, strip) as part:
                first = own + part.tap * size
                total = cache(lambda tap: b.var(b.load(first + tap * size, dtype)))
                for _ in strips.multiply(b, part, lambda row, side, tap: (total(tap), grads[row, side])):
                    pass  # no row has anything to finish
                for column, row in product(range(strips.columns.taps), range(strips.rows.taps)):
                    tap = row * strips.across.size + column
                    b.store(first + tap * size, total(tap))

        end = b.scratch + (band.counts[CHANNELS] + (sharing - 1)) // sharing * (strips.taps * size)
        with b.loop(b.scratch, end, size) as address:
            b.store(address, b.zeros(dtype))
        strips.for_strips(b, band, add)
        with b.loop(b.scratch, end, size) as address:
            check.set(check + b.load(address, dtype))
        return check

    def _grads(self, b: Builder, strips: Strips, strip: Strip) -> dict[tuple[int, int], Vec]:
        """Load the gradient of a strip, by row and side. It is 0 past the edge."""
        (_, _, down, across), grads = strips.targets[0].steps, {}
        for side, (column, count) in enumerate(zip(strips.columns.places, strip.lanes, strict=True)):
            address, step = strip.targets[0] + across * column, down * strips.rows.apart
            mask = None if count is None else b.first(count, strips.dtype)
            for row, place in enumerate(strips.rows.places):
                grads[row, side] = b.var(b.zeros(strips.dtype))
                with b.if_((strip.rows > place) & strip.has_column(column)):
                    grad = b.load(address, self.grad_dtype, strips.dtype, mask=mask)
                    grads[row, side].set(permute(grad, strips.lane_order(b)))
                address = address + step
        return grads

    def _store(self, b: Builder, band: Block) -> None:
        strips, items, itemsize = self.strips, self.strips.items, ITEMSIZES[self.strips.dtype]
        run, step, channels = b.int(0), items.lengths[CHANNELS] * itemsize, band.counts[CHANNELS]
        for axis, at in enumerate(band.origin):
            run = run if axis == CHANNELS else run * items.counts[axis] + at // items.block[axis]
        sums = self.sums + run * step * strips.taps + band.origin[CHANNELS] * itemsize
        source, sharing = b.var(b.scratch), b.lanes(strips.dtype) if strips.along_channels else 1
        with b.loop(0, channels, sharing) as channel, b.loop(strips.taps) as tap:
            total, target = b.load(source, strips.dtype), sums + step * tap + channel * itemsize
            if strips.along_channels:
                b.store(target, total, count=channels - channel)
            else:
                b.store(target, reduce(total, "sum").low(1))
            source.set(source + b.isa.vector_bytes)
