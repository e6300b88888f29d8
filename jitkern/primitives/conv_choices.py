"""The lists of `conv` and `conv_transpose`. Each entry prepares the weights, and records a step that multiplies."""

from collections.abc import Sequence
from typing import Any

from jitkern.generators.brgemm import Format
from jitkern.generators.conv.direct_plan import Planner
from jitkern.generators.conv.problem import Problem
from jitkern.graph.basic import full
from jitkern.graph.primitive import Composition
from jitkern.graph.tensor import Tensor, apply, is_constant
from jitkern.primitives.conv_layer import Layer, Phase, per_channel
from jitkern.primitives.conv_steps import DirectSums, Sums
from jitkern.primitives.panels import pack_panels
from jitkern.runtime.views import FLOATS

PACKING_CYCLES = 0.4  # for each weight


class Choice(Composition[Layer]):
    """Computes the sums, and adds the bias in what becomes their epilogue."""

    dtypes = ("float32", "float64")

    @property
    def phases(self) -> list[Phase]:
        """The convolutions that make up the result."""
        return self.attrs.phases(self.outputs[0].shape[2:])

    def problem(self, phase: Phase) -> Problem:
        """Return one of them as the kernels see it."""
        return Problem.of(self.inputs[0], [phase.of(self.outputs[0])], phase.windows, self.attrs.groups)

    def expand(self, *tensors: Any) -> Tensor:
        (x, weight, bias), (y,), dtype = tensors, self.outputs, self.attrs.dtype
        if y.size == 0 or x.size == 0:
            sums = full(y.shape, 0, dtype, y.order)
        else:
            x = x if x.dtype in FLOATS else x.astype(dtype)
            spaced = x.view.strides[1] != 1 and x.view.strides[-1] != 1
            sums = self.sums(x.dense(y.order) if spaced else x, weight)
        return sums if bias is None else sums + per_channel(bias.astype(dtype), y.ndim)

    def sums(self, x: Tensor, weight: Tensor) -> Tensor:
        """Return the result without its bias."""
        raise NotImplementedError

    def record(self, step: Sums, inputs: Sequence[Tensor | None]) -> Tensor:
        """Record the step that multiplies."""
        return apply(step, inputs, self.outputs[0].shape, self.attrs.dtype, self.outputs[0].order)


class Direct(Choice):
    """Any layer. Vectors lie along the output channels or along the pixels, whichever wastes less."""

    def sums(self, x: Tensor, weight: Tensor) -> Tensor:
        phases, format = self.phases, Format(self.attrs.dtype, self.attrs.dtype)
        problem = max(map(self.problem, phases), key=lambda each: each.depth).merged()
        channels, pixels = (Planner(problem, self.isa, format, along) for along in (True, False))
        packing = 0 if is_constant(weight) else PACKING_CYCLES * problem.depth * self.attrs.outputs
        along_channels = channels.choose().cycles + packing < pixels.choose().cycles
        taps_first = weight.view.order[-1] == 1
        weights: list[Tensor | None] = []
        for phase in phases:
            w = self.attrs.phase_weight(weight, phase)
            if w is not None:
                w = (w.move_axis(2, -1) if taps_first else w).reshape((*w.shape[:2], -1))
                w = w if w.dtype in FLOATS and along_channels else w.astype(format.a)
                w = pack_panels(w.move_axis(1, 2), format, channels.width) if along_channels else w.dense()
            weights.append(w)
        step = DirectSums(tuple(phases), self.attrs.groups, format, along_channels, taps_first)
        return self.record(step, [x, *weights])


ENTRIES = (Direct,)
