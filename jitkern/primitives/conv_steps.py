"""The steps of a convolution that multiply. They take the image, and then the prepared weights of each phase."""

from collections.abc import Iterator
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

    def problems(self, epilogue: Epilogue | None, output: View) -> Iterator[Problem]:
        """Yield each phase as the kernels see it."""
        formula, operands = epilogue or (None, ())
        for phase in self.attrs.phases:
            outputs = [phase.of(view) for view in (output, *operands)]
            yield Problem.of(self.inputs[0], outputs, phase.windows, self.attrs.groups, formula)

    def accepts(self, epilogue: Epilogue, output: View) -> bool:
        if not output.same_layout(self.outputs[0]):
            return False
        return all(
            each.merged().can_finish(self.attrs.format.total) for each in self.problems(epilogue, output)
        )


@dataclass(frozen=True)
class DirectSums(Sums):
    """By the direct kernel. Before the weights comes `Problem.zero`."""

    along_channels: bool
    taps_first: bool

    def __str__(self) -> str:
        return f"direct convolution of {self.format.a}, with vectors along the {'channels' if self.along_channels else 'pixels'}"


@implements(DirectSums)
class DirectKernel(Summing[DirectSums]):
    """Register tiles over staged blocks."""

    def lower(self, plan: Plan) -> None:
        attrs = self.attrs
        for problem, weights in zip(
            self.problems(self.epilogue, self.outputs[0]), self.inputs[2:], strict=True
        ):
            padded = problem._replace(zero=self.inputs[1]).merged()
            Planner(padded, self.isa, attrs.format, attrs.along_channels).launch(
                plan, weights, attrs.taps_first
            )


@dataclass(frozen=True)
class WinogradSums(Sums):
    """By the Winograd kernel. The plain weights of each phase follow the transformed ones."""

    patches: tuple[tuple[int, ...], ...]
    taps_first: bool

    def __str__(self) -> str:
        return f"Winograd convolution in patches of {'x'.join(map(str, self.patches[0]))}"


@implements(WinogradSums)
class WinogradKernel(Summing[WinogradSums]):
    """Followed by the direct kernel, which does nothing unless a value was not finite."""

    def lower(self, plan: Plan) -> None:
        attrs, count = self.attrs, len(self.attrs.phases)
        for index, problem in enumerate(
            each.merged() for each in self.problems(self.epilogue, self.outputs[0])
        ):
            transformed, plain = self.inputs[1 + index :: count]
            flags = WinogradPlanner(problem, self.isa, attrs.format.total, attrs.patches[index]).launch(
                plan, transformed
            )
            Planner(problem, self.isa, attrs.format, along_channels=False).launch(
                plan, plain, attrs.taps_first, flags
            )


@dataclass(frozen=True)
class DepthwiseSums(Sums):
    """By the depthwise kernel."""

    def __str__(self) -> str:
        return "depthwise convolution"


@implements(DepthwiseSums)
class DepthwiseKernel(Summing[DepthwiseSums]):
    """Slides down strips of the image."""

    def accepts(self, epilogue: Epilogue, output: View) -> bool:
        problems = self.problems(epilogue, output)
        return super().accepts(epilogue, output) and all(
            each.can_finish(self.attrs.format.total) for each in problems
        )

    def lower(self, plan: Plan) -> None:
        for problem, weights in zip(
            self.problems(self.epilogue, self.outputs[0]), self.inputs[1:], strict=True
        ):
            Depthwise.add_to(plan, problem, weights)
