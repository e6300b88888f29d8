"""The repair of a transposed convolution whose weight is not finite.

Its kernels multiply zeros past the edge of the image, where the sum has no term at all. That only shows if
a weight is infinite or NaN. This kernel then computes that weight's channel again, one product at a time.
"""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass

from jitkern.generators.brgemm import Output
from jitkern.generators.conv.move import Strided
from jitkern.generators.conv.problem import Axis, Problem
from jitkern.generators.kernel import Kernel, Passed
from jitkern.generators.walk import positions
from jitkern.runtime.plan import Plan
from jitkern.runtime.views import View
from jitkern.vector import Builder, Int, Vec, fma


@dataclass(frozen=True)
class Repair(Kernel):
    """A work item is an output channel."""

    x_dtype: str
    weight_dtype: str
    dtype: str
    output: Output
    axes: tuple[Axis, ...]
    x: Strided
    targets: tuple[Strided, ...]
    weight: Strided  # by input channel. Its output channels take the place of the batch, which has one tap
    weight_sum: Passed
    group_inputs: Passed
    group_outputs: Passed

    @classmethod
    def add_to(cls, plan: Plan, layer: Problem, weight: View, weight_sum: View) -> None:
        """Add the kernel, for a `layer` with the transposed windows. A finite `weight_sum` skips it."""
        images = Strided.of(layer.x), tuple(map(Strided.of, layer.outputs)), Strided.of(weight)
        dtypes = layer.x.dtype, weight.dtype, weight_sum.dtype
        channels = layer.group_inputs, layer.group_outputs
        kernel = cls(*dtypes, layer.output, layer.axes, *images, weight_sum, *channels)
        kernel.launch(plan, work=layer.outputs[0].shape[0], cost=0)

    def emit(self, b: Builder) -> None:
        b.return_if((b.load(self.weight_sum, self.dtype, lanes=1) * 0 == 0).all())
        with b.loop(b.begin, b.end) as channel:
            group, own = channel.divmod(self.group_outputs)
            x, weight = self.x.at(group * self.group_inputs), self.weight.at(group * self.group_inputs, [own])
            check = b.var(b.zeros(self.dtype, 1))
            with b.loop(self.group_inputs) as index, positions(b, [axis.size for axis in self.axes]) as tap:
                check.set(fma(self._load(b, weight.at(index, tap), self.weight_dtype), 0, check))
            with b.if_(check.is_nan().any()), positions(b, [axis.outputs for axis in self.axes]) as position:
                total = self._sum(b, x, weight, position)
                self.output.store(b, [total], [y.at(channel, position).address for y in self.targets], [None])

    def _sum(self, b: Builder, x: Strided, weight: Strided, position: list[Int]) -> Vec:
        """Return one output."""
        total, tap, pixel = b.var(b.zeros(self.dtype, 1)), [], []
        with ExitStack() as nest:
            for axis, place in zip(self.axes, position, strict=True):
                tap.append(nest.enter_context(b.loop(axis.size)))
                reach = place + axis.before - tap[-1] * axis.dilation
                pixel.append(reach // axis.stride)
                nest.enter_context(b.if_((reach % axis.stride == 0) & pixel[-1].below(axis.length)))
            with b.loop(self.group_inputs) as index:
                b.break_if(total.is_nan().any())  # nothing can change it
                factor = self._load(b, weight.at(index, tap), self.weight_dtype)
                total.set(fma(self._load(b, x.at(index, pixel), self.x_dtype), factor, total))
        return total

    def _load(self, b: Builder, element: Strided, storage: str) -> Vec:
        return b.load(element.address, storage, self.dtype, lanes=1)
