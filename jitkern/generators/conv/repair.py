"""The repair of a transposed convolution whose weight is not finite.

Its kernels multiply zeros past the edge of the image, where the sum has no term at all. That only shows if
a weight is infinite or NaN. This kernel then computes that weight's channel again, one product at a time.
"""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass

from jitkern.generators.brgemm import Output
from jitkern.generators.conv.move import Strided, positions, runs_of, walk
from jitkern.generators.conv.problem import Axis, Problem
from jitkern.generators.kernel import Kernel, Passed
from jitkern.runtime.plan import Plan
from jitkern.runtime.views import View
from jitkern.vector import Builder, Int, Vec, fma


@dataclass(frozen=True)
class Repair(Kernel):
    """A work item is an output channel."""

    dtypes: tuple[str, str, str]  # of the image, the weight and the sums
    output: Output
    axes: tuple[Axis, ...]
    x: Strided
    targets: tuple[Strided, ...]
    weight: Strided  # by input channel; then by output channel of a group, and along each axis
    weight_sum: Passed
    group_inputs: Passed
    group_outputs: Passed

    @classmethod
    def add_to(cls, plan: Plan, layer: Problem, weight: View, weight_sum: View) -> None:
        """Add the kernel, for a `layer` with the transposed windows. A finite `weight_sum` skips it."""
        images = Strided.of(layer.x), tuple(map(Strided.of, layer.outputs)), Strided.of(weight)
        dtypes, channels = (
            (layer.x.dtype, weight.dtype, weight_sum.dtype),
            (layer.group_inputs, layer.group_outputs),
        )
        kernel = cls(dtypes, layer.output, layer.axes, *images, weight_sum, *channels)
        kernel.launch(plan, work=layer.outputs[0].shape[0], cost=0)

    def emit(self, b: Builder) -> None:
        _, storage, dtype = self.dtypes
        b.return_if((b.load(self.weight_sum, dtype, lanes=1) * 0 == 0).all())
        with b.loop(b.begin, b.end) as channel:
            group, own = channel.divmod(self.group_outputs)
            first = group * self.group_inputs
            weight, check = self.weight.at(first, [own]), b.var(b.zeros(dtype, 1))
            runs = runs_of(
                [self.group_inputs, *(axis.size for axis in self.axes[1:])],
                [weight.channel, *weight.steps[1:]],
            )
            with walk(b, runs, [weight.address]) as (address,):
                check.set(fma(b.load(address, storage, dtype, lanes=1), 0, check))
            with b.if_(check.is_nan().any()), positions(b, [axis.outputs for axis in self.axes]) as position:
                total = self._sum(b, self.x.at(first), weight, position)
                self.output.store(b, [total], [y.at(channel, position).address for y in self.targets], [None])

    def _sum(self, b: Builder, x: Strided, weight: Strided, position: list[Int]) -> Vec:
        """Return one output. The first axis is the batch, whose one tap stands for the weight's output."""
        total, taps, pixel = b.var(b.zeros(self.dtypes[2], 1)), [], []
        with ExitStack() as nest:
            for axis, place in zip(self.axes, position, strict=True):
                taps.append(nest.enter_context(b.loop(axis.size)))
                reach = place + axis.before - taps[-1] * axis.dilation
                pixel.append(reach // axis.stride)
                nest.enter_context(b.if_((reach % axis.stride == 0) & pixel[-1].below(axis.length)))
            starts = x.at(0, pixel).address, weight.at(0, taps).address
            with walk(b, runs_of([self.group_inputs], [x.channel], [weight.channel]), starts) as addresses:
                b.break_if(total.is_nan().any())  # nothing can change it
                left, right = (
                    b.load(at, storage, total.dtype, lanes=1)
                    for at, storage in zip(addresses, self.dtypes, strict=False)
                )
                total.set(fma(left, right, total))
        return total
