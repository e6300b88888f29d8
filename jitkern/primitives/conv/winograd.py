"""The entry that saves products through Winograd's transforms."""

from jitkern import lazy
from jitkern.generators.brgemm import Format
from jitkern.generators.conv.direct_plan import DirectPlanner
from jitkern.generators.conv.problem import Problem
from jitkern.generators.conv.winograd_plan import WinogradPlanner, best_patch
from jitkern.graph.tensor import Tensor, is_constant
from jitkern.primitives.conv.base import Choice
from jitkern.primitives.conv.layer import as_image
from jitkern.primitives.matmul import matmul
from jitkern.runtime.plan import Plan
from jitkern.runtime.views import View

FEWEST_CHANNELS = 8  # in a group
REORDER_CYCLES = 0.4  # for an element of an image or of a result


def _has_empty_subgrids(problem: Problem) -> bool:
    return any(axis.size > 1 and axis.dilation > min(axis.length, axis.outputs) for axis in problem.axes[1:])


class Winograd(Choice):
    """Fewer products than the direct form, from transformed weights."""

    family = "winograd"

    @property
    def is_dilated(self) -> bool:
        """Whether it works on sub-grids. Their pixels are apart, so it needs the channels last."""
        return any(axis.size > 1 and axis.dilation > 1 for axis in self.problems[0].axes)

    @property
    def is_copied(self) -> bool:
        """Whether the image and the result take a copy for that."""
        return self.is_dilated and not self.problems[0].stores_channels

    @lazy.cached_property
    def model(self) -> Problem:
        """The problem to choose by, so that a length that is left open changes no bit."""
        return self.problems[0].rounded(channels_last=self.is_dilated)

    @lazy.cached_property
    def best(self) -> tuple[float, tuple[int, ...]]:
        """The estimated cycles of one phase, and the patch for all."""
        parts = self.model.merged().subgrids()
        cycles, patch = best_patch(parts, self.isa, self.attrs.dtype, is_constant(Tensor(self.inputs[1])))
        x, (y,) = self.model.x, self.model.outputs
        return cycles + REORDER_CYCLES * int(x.size + y.size) * self.is_copied, patch

    @property
    def applies(self) -> bool:
        """Whether the layer has the channels and the phases for it."""
        attrs, sizes = self.attrs, {tuple(w.size for w in phase.windows) for phase in self.phases}
        is_dense = min(attrs.inputs, attrs.outputs) >= FEWEST_CHANNELS * attrs.groups
        if self.is_dilated and (len(attrs.size) == 1 or any(map(_has_empty_subgrids, self.problems))):
            return False
        return is_dense and len(sizes) == 1 and not self.has_empty_sums

    def beats(self, format: Format) -> bool:
        """Tell whether it applies, and is faster than the direct kernel with this format."""
        if not self.applies:
            return False
        skips = self.is_dilated and self.skips_padding(Tensor(self.inputs[1]))
        planners = [DirectPlanner(self.model.merged(), self.isa, format, True, skips)]
        if format.group == 1 and self.attrs.groups > 1:
            planners.append(DirectPlanner(self.model.merged(), self.isa, format, False))
        return self.best[0] < (0.85 if skips else 0.97) * min(each.choose().cycles for each in planners)

    def can_use(self) -> bool | str:
        if self.attrs.propagation == "forward" and not is_constant(Tensor(self.inputs[1])):
            return "the weight is not a constant"
        return self.beats(self.format) or "the direct form is faster"

    def sums(self, x: Tensor, weight: Tensor) -> Tensor:
        if self.is_copied:
            return self.in_other_order(x, weight, None)
        dtype, inputs, (_, patch) = self.attrs.dtype, self.model.group_inputs, self.best
        planner = WinogradPlanner(self.model.merged(), self.isa, dtype, patch)
        weight, prepared = self.by_tap(weight.astype(dtype)), []
        for phase in self.phases:
            panels = self.panels(weight, phase, True, self.format, planner.width)
            plain = panels.reshape((phase.repeats, planner.panels, -1, inputs * planner.width))
            prepared += [matmul(Tensor(View.of(planner.weight_matrix())), plain).dense(), plain]

        def launch(plan: Plan, problem: Problem, transformed: View, plain: View) -> None:
            parts = [WinogradPlanner(part, plan.isa, dtype, patch) for part in problem.merged().subgrids()]
            largest = max(parts, key=WinogradPlanner.least_cycles).choose(plan.threads)
            for part in parts:
                part.launch(plan, transformed, plain, like=largest)

        x = as_image(x, dtype, channels_last=self.is_dilated)
        title = f"Winograd convolution in patches of {'x'.join(map(str, patch))}"
        return self.record(title, launch, x, weight, None, *prepared)
