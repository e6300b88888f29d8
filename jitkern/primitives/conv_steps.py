"""The steps of a convolution that sum. They take the image, and then the prepared weights of each phase."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import TypeVar

from jitkern.generators.brgemm import Format
from jitkern.generators.conv.depthwise import Depthwise
from jitkern.generators.conv.direct_plan import Planner
from jitkern.generators.conv.problem import Problem
from jitkern.generators.conv.winograd_plan import WinogradPlanner
from jitkern.graph.primitive import Epilogue, Implementation, Primitive, implements
from jitkern.primitives.conv_layer import Phase
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import Dim
from jitkern.runtime.views import View


@dataclass(frozen=True)
class Sums(Primitive):
    """The sums of a layer, without its bias."""

    phases: tuple[Phase, ...]
    groups: int
    format: Format


S = TypeVar("S", bound=Sums)


class Summing(Implementation[S]):
    """Runs a kernel for each phase, with the maps that follow as its epilogue."""

    def problem(self, phase: Phase, repeat: Dim = 0) -> Problem:
        """Return a phase as the kernels see it."""
        return self._problem(phase, repeat, self.epilogue, self.outputs[0])

    def _problem(self, phase: Phase, repeat: Dim, epilogue: Epilogue | None, output: View) -> Problem:
        formula, operands = epilogue or (None, ())
        outputs = [phase.of(view, repeat) for view in (output, *operands)]
        return Problem.of(self.inputs[0], outputs, phase.windows, self.attrs.groups, formula)

    def accepts(self, epilogue: Epilogue, output: View) -> bool:
        problems = (self._problem(phase, 0, epilogue, output) for phase in self.attrs.phases)
        forms = (form for problem in problems for form in (problem, problem.merged()))
        return output.same_layout(self.outputs[0]) and all(
            form.can_finish(self.attrs.format.total) for form in forms
        )


@dataclass(frozen=True)
class DirectSums(Sums):
    """By the direct kernel. Before the weights comes `Problem.zero`."""

    along_channels: bool
    taps_first: bool

    def __str__(self) -> str:
        axis = "channels" if self.along_channels else "pixels"
        return f"direct convolution of {self.format.a}, with vectors along the {axis}"


@implements(DirectSums)
class DirectKernel(Summing[DirectSums]):
    """Register tiles over staged blocks."""

    def lower(self, plan: Plan) -> None:
        attrs, (_, zero, *all_weights) = self.attrs, self.inputs
        for phase, weights in zip(attrs.phases, all_weights, strict=True):
            with plan.repeat(phase.repeats) if phase.repeats > 1 else nullcontext(0) as repeat:
                problem = self.problem(phase, repeat)._replace(zero=zero).merged()
                planner = Planner(problem, self.isa, attrs.format, attrs.along_channels)
                groups = planner.problem.groups
                planner.launch(plan, weights and weights.narrow(0, repeat * groups, groups), attrs.taps_first)


@dataclass(frozen=True)
class WinogradSums(Sums):
    """By the Winograd kernel. The plain weights of each phase follow the transformed ones."""

    patch: tuple[int, ...]
    taps_first: bool

    def __str__(self) -> str:
        return f"Winograd convolution in patches of {'x'.join(map(str, self.patch))}"


@implements(WinogradSums)
class WinogradKernel(Summing[WinogradSums]):
    """Followed by the direct kernel, which does nothing unless a value was not finite."""

    def lower(self, plan: Plan) -> None:
        attrs = self.attrs
        for index, phase in enumerate(attrs.phases):
            problem, (transformed, plain) = (
                self.problem(phase).merged(),
                self.inputs[1 + index :: len(attrs.phases)],
            )
            flags = WinogradPlanner(problem, self.isa, attrs.format.total, attrs.patch).launch(
                plan, transformed
            )
            direct = Planner(problem, self.isa, attrs.format, along_channels=False)
            direct.launch(plan, plain, attrs.taps_first, gate=flags)


@dataclass(frozen=True)
class DepthwiseSums(Sums):
    """By the depthwise kernel."""

    def __str__(self) -> str:
        return "depthwise convolution"


@implements(DepthwiseSums)
class DepthwiseKernel(Summing[DepthwiseSums]):
    """Slides down strips of the image."""

    def lower(self, plan: Plan) -> None:
        for phase, weights in zip(self.attrs.phases, self.inputs[1:], strict=True):
            Depthwise.add_to(plan, self.problem(phase), weights)
