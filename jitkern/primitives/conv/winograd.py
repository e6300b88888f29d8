"""The entries that save products through Winograd's transforms."""

import math
from dataclasses import replace
from itertools import chain

import numpy as np

from jitkern import lazy
from jitkern.generators.brgemm import Format
from jitkern.generators.conv.direct_plan import DirectPlanner
from jitkern.generators.conv.problem import Problem, rounded
from jitkern.generators.conv.winograd_plan import WinogradPlanner, best_patch
from jitkern.graph.tensor import Tensor, is_constant
from jitkern.primitives.conv.base import Choice
from jitkern.primitives.conv.layer import as_image
from jitkern.primitives.matmul import matmul
from jitkern.primitives.pad import pad
from jitkern.primitives.products.panels import pack_panels
from jitkern.primitives.shared.windows import image_order
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import ceil_div
from jitkern.runtime.views import View

FEWEST_CHANNELS = 8  # in a group
SUBGRID_CYCLES = 1.2  # to regroup an element of an image or of a result


class Winograd(Choice):
    """Fewer products than the direct form, from transformed weights."""

    family = "winograd"

    @lazy.cached_property
    def model(self) -> Problem:
        """The problem to choose by, so that a length that is left open changes no bit."""
        return self.problems[0].rounded().merged()

    @lazy.cached_property
    def best(self) -> tuple[float, tuple[int, ...]]:
        """The estimated cycles of one phase, and the patch for all."""
        return best_patch(self.model, self.isa, self.attrs.dtype, is_constant(Tensor(self.inputs[1])))

    @property
    def applies(self) -> bool:
        """Whether the layer has the channels and the phases for it."""
        attrs, sizes = self.attrs, {tuple(w.size for w in phase.windows) for phase in self.phases}
        is_dense = min(attrs.inputs, attrs.outputs) >= FEWEST_CHANNELS * attrs.groups
        return is_dense and len(sizes) == 1 and not self.has_empty_sums

    def beats(self, format: Format) -> bool:
        """Tell whether it applies, and is faster than the direct kernel with this format."""
        ways = (True, False) if format.group == 1 and self.attrs.groups > 1 else (True,)
        direct = (DirectPlanner(self.model, self.isa, format, way).choose().cycles for way in ways)
        return self.applies and self.best[0] < 0.97 * min(direct)

    def can_use(self) -> bool | str:
        if self.attrs.propagation == "forward" and not is_constant(Tensor(self.inputs[1])):
            return "the weight is not a constant"
        return self.beats(self.format) or "the direct form is faster"

    def sums(self, x: Tensor, weight: Tensor) -> Tensor:
        dtype, inputs, (_, patch) = self.attrs.dtype, self.model.group_inputs, self.best
        planner = WinogradPlanner(self.model, self.isa, dtype, patch)
        weight, prepared = self.by_tap(weight.astype(dtype)), []
        for phase in self.phases:
            matrices = self.matrices(weight, phase, taps_first=True)
            panels = pack_panels(matrices.move_axis(2, 3), self.format, planner.width)
            plain = panels.reshape((phase.repeats, planner.panels, -1, inputs * planner.width))
            prepared += [matmul(Tensor(View.of(planner.weight_matrix())), plain).dense(), plain]

        def launch(plan: Plan, problem: Problem, *weights: View) -> None:
            WinogradPlanner(problem.merged(), plan.isa, dtype, patch).launch(plan, *weights)

        title = f"Winograd convolution in patches of {'x'.join(map(str, patch))}"
        return self.record(title, launch, as_image(x, dtype), weight, None, *prepared)


class Subgrids(Choice):
    """A dilated layer is a batch of undilated ones, on the sub-grids of the image. Those suit Winograd."""

    family = "winograd"

    def _winograd(self, apart: tuple[int, ...]) -> Winograd:
        """Return the entry for the layer on channels-last sub-grids, whose pixels are so far `apart`."""
        (x, weight, _), (y,), axes = (
            self.inputs,
            self.outputs,
            list(zip(self.attrs.windows, apart, strict=True)),
        )
        x, y = (
            View.new(
                (n * math.prod(apart), c, *map(ceil_div, rest, apart)), y.dtype, image_order(y.ndim, True)
            )
            for n, c, *rest in (x.shape, y.shape)
        )
        dilation = tuple(w.dilation // step for w, step in axes)
        padding = tuple((w.before // step, w.after // step) for w, step in axes)
        return Winograd(
            replace(self.attrs, dilation=dilation, padding=padding), (x, weight, None), (y,), self.isa
        )

    @lazy.cached_property
    def undilated(self) -> Winograd:
        """The entry that computes the sub-grids."""
        return self._winograd(self.attrs.dilation)

    def can_use(self) -> bool | str:
        attrs, weight = self.attrs, Tensor(self.inputs[1])
        divides = all(
            w.stride == 1 and w.before % w.dilation == w.after % w.dilation == 0 for w in attrs.windows
        )
        if weight.ndim == 3 or max(attrs.dilation) == 1 or not divides or attrs.is_transposed:
            return "it needs an image, no stride, and a dilation that divides the padding"
        if not is_constant(weight) or not self.undilated.applies:
            return "it needs a constant weight and enough channels"
        whole, grids = self._winograd((1,) * len(attrs.size)).model, self.undilated.model
        direct = DirectPlanner(whole, self.isa, self.format, True, self.skips_padding(weight)).choose().cycles
        cycles = self.undilated.best[0] + SUBGRID_CYCLES * int(grids.x.size + grids.outputs[0].size)
        # The two models have their batches rounded.
        batch, count = self.inputs[0].shape[0], math.prod(attrs.dilation)
        cycles *= rounded(batch) * count / rounded(batch * count)
        return cycles < 0.85 * direct or "the direct form is faster"

    def sums(self, x: Tensor, weight: Tensor) -> Tensor:
        (y,), apart, grids = self.outputs, self.attrs.dilation, self.undilated.inputs[0]
        extra = [(0, -int(length) % step) for length, step in zip(x.shape[2:], apart, strict=True)]
        x = pad(x, ((0, 0), (0, 0), *extra)) if any(map(any, extra)) else x
        x = x.reshape((*x.shape[:2], *chain(*zip(grids.shape[2:], apart, strict=True))))
        order = (0, *range(3, x.ndim, 2), *range(2, x.ndim, 2), 1)  # the images, sub-grids, pixels, channels
        x = x.transpose(order).reshape((grids.shape[0], *grids.shape[2:], grids.shape[1]))
        sums = self.undilated.sums(x.move_axis(-1, 1), weight).move_axis(1, -1)
        lengths = [length * step for length, step in zip(sums.shape[1:-1], apart, strict=True)]
        sums = sums.reshape((y.shape[0], *apart, *sums.shape[1:])).transpose(np.argsort(order).tolist())
        sums = sums.dense(image_order(sums.ndim, True)).reshape((*y.shape[:2], *lengths))
        for axis, length in enumerate(y.shape[2:], 2):
            sums = sums.narrow(axis, 0, length)
        return sums.dense(y.order)
