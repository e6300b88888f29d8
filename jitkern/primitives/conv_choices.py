"""The lists of `conv` and `conv_transpose`. Each entry prepares the weights, and records a step that multiplies."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from jitkern.generators.brgemm import Format
from jitkern.generators.conv import strips
from jitkern.generators.conv.direct_plan import Planner
from jitkern.generators.conv.problem import Problem
from jitkern.generators.conv.winograd_plan import WinogradPlanner, best_patch
from jitkern.graph.basic import full
from jitkern.graph.primitive import Composition
from jitkern.graph.tensor import Tensor, apply, is_constant
from jitkern.primitives.conv_layer import Layer, Phase, per_channel
from jitkern.primitives.conv_steps import DepthwiseSums, DirectSums, Sums, WinogradSums
from jitkern.primitives.matmul import matmul
from jitkern.primitives.panels import pack_panels
from jitkern.primitives.windows import image_order, is_channels_last
from jitkern.runtime.views import FLOATS, View

PACKING_CYCLES = 0.4  # for each weight


class Choice(Composition[Layer]):
    """Computes the sums, and adds the bias in what becomes their epilogue."""

    dtypes = ("float32", "float64")

    @cached_property
    def phases(self) -> tuple[Phase, ...]:
        """The convolutions that make up the result."""
        return tuple(self.attrs.phases(self.outputs[0].shape[2:]))

    @property
    def format(self) -> Format:
        """How the factors are stored."""
        return Format(self.attrs.dtype, self.attrs.dtype)

    @property
    def taps_first(self) -> bool:
        """Whether sums run over taps and then channels, as the weight lies in memory."""
        return bool(self.inputs[1].order[-1] == 1)

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to multiply."""
        return bool(self.outputs[0].size == 0 or self.inputs[0].size == 0)

    def problem(self, phase: Phase) -> Problem:
        """Return one of them as the kernels see it."""
        return Problem.of(self.inputs[0], [phase.of(self.outputs[0])], phase.windows, self.attrs.groups)

    def expand(self, *tensors: Any) -> Tensor:
        (x, weight, bias), (y,), dtype = tensors, self.outputs, self.attrs.dtype
        if self.is_empty:
            sums = full(y.shape, 0, dtype, y.order)
        else:
            sums = self.sums(as_image(x, dtype), weight)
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
        problem = max(map(self.problem, self.phases), key=lambda each: each.depth).merged()
        channels, pixels = (Planner(problem, self.isa, self.format, along) for along in (True, False))
        packing = 0 if is_constant(weight) else PACKING_CYCLES * problem.depth * self.attrs.outputs
        along_channels = channels.choose().cycles + packing < pixels.choose().cycles

        def prepared(phase: Phase) -> Tensor:
            w = _matrices(self.attrs.phase_weight(weight, phase), self.taps_first)
            if along_channels:
                w = w if w.dtype in FLOATS else w.astype(self.attrs.dtype)
                return pack_panels(w.move_axis(1, 2), self.format, channels.width)
            return w.astype(self.attrs.dtype).dense()

        weights = [None if phase.is_empty else prepared(phase) for phase in self.phases]
        step = DirectSums(self.phases, self.attrs.groups, self.format, along_channels, self.taps_first)
        return self.record(step, [x, *weights])


class Winograd(Choice):
    """Fewer products than the direct form, from weights that are transformed once."""

    family = "winograd"

    @cached_property
    def best(self) -> list[tuple[float, tuple[int, ...]]]:
        """The estimated cycles and the patch of each phase."""
        return [best_patch(self.problem(phase).merged(), self.isa, self.attrs.dtype) for phase in self.phases]

    def can_use(self) -> bool | str:
        if not is_constant(Tensor(self.inputs[1])):
            return "the weight is not a constant"
        if self.attrs.groups > 1 or min(self.attrs.inputs, self.attrs.outputs) < 8 or self.is_empty:
            return "it needs one group of at least 8 channels"
        planners = [
            Planner(self.problem(phase).merged(), self.isa, self.format, True) for phase in self.phases
        ]
        direct = sum(planner.choose().cycles for planner in planners)
        return sum(cycles for cycles, _ in self.best) < 0.97 * direct or "the direct form is faster"

    def sums(self, x: Tensor, weight: Tensor) -> Tensor:
        dtype, patches = self.attrs.dtype, tuple(patch for _, patch in self.best)
        transformed, plain = [], []
        for phase, patch in zip(self.phases, patches, strict=True):
            w = self.attrs.phase_weight(weight.astype(dtype), phase)
            planner = WinogradPlanner(self.problem(phase).merged(), self.isa, dtype, patch)
            panels = pack_panels(_matrices(w, self.taps_first).move_axis(1, 2), self.format, planner.width)
            inputs, width = self.attrs.inputs, planner.width
            if not self.taps_first:
                panels = panels.reshape((planner.panels, inputs, -1, width)).move_axis(1, 2)
            by_tap = panels.reshape((planner.panels, -1, inputs * width))
            transformed.append(matmul(Tensor(View.of(planner.weight_matrix())), by_tap).dense())
            plain.append(_matrices(w, self.taps_first).dense())
        step = WinogradSums(self.phases, 1, self.format, patches, self.taps_first)
        return self.record(step, [x, *transformed, *plain])


class Depthwise(Choice):
    """One filter for each channel, over one or two axes."""

    family = "depthwise"

    def can_use(self) -> bool | str:
        if self.is_empty or any(phase.is_empty for phase in self.phases):
            return "some outputs have nothing to sum"
        reasons = map(strips.reason_to_decline, map(self.problem, self.phases))
        return next(filter(None, reasons), True)

    def sums(self, x: Tensor, weight: Tensor) -> Tensor:
        order = (1, 0) if self.problem(self.phases[0]).lane_axis == 0 else (0, 1)
        weights = [self.attrs.phase_weight(weight, phase) for phase in self.phases]
        filters = [w.reshape((self.attrs.groups, -1)).astype(self.attrs.dtype).dense(order) for w in weights]
        return self.record(DepthwiseSums(self.phases, self.attrs.groups, self.format), [x, *filters])


def as_image(x: Tensor, dtype: str) -> Tensor:
    """Return an image as floats whose channels or pixels are adjacent. Only rare ones are copied."""
    x = x if x.dtype in FLOATS else x.astype(dtype)
    return (
        x
        if x.view.strides[1] == 1 or x.view.strides[-1] == 1
        else x.dense(image_order(x.ndim, is_channels_last(x.view)))
    )


def _matrices(w: Tensor, taps_first: bool) -> Tensor:
    """Return a phase's weights as (groups, outputs, products in a sum)."""
    return (w.move_axis(2, -1) if taps_first else w).reshape((*w.shape[:2], -1))


ENTRIES = (Depthwise, Winograd, Direct)
