"""The step of a convolution that sums: a kernel for each phase, with the maps that follow as its epilogue."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field

from jitkern.generators.conv.problem import Problem, is_known_finite
from jitkern.generators.conv.repair import Repair
from jitkern.graph.primitive import Epilogue, Implementation, Primitive, implements
from jitkern.primitives.conv.layer import Layer, Phase
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import Dim
from jitkern.runtime.views import View


@dataclass(frozen=True)
class Sums(Primitive):
    """The sums of a layer, without its bias.

    It takes the image; the weight and its sum, if it may need a `Repair`; `Problem.zero`; and then equally
    many prepared weights for each phase, whose first axis counts its repeats.
    """

    layer: Layer
    phases: tuple[Phase, ...]
    total: str
    title: str  # of the algorithm
    launch: Callable[..., None] = field(compare=False)  # takes the plan, one problem and its weights

    def __str__(self) -> str:
        return self.title


@implements(Sums)
class Generated(Implementation[Sums]):
    """Launches the kernels."""

    def _problem(self, phase: Phase, output: View, epilogue: Epilogue | None, repeat: Dim = 0) -> Problem:
        formula, operands = epilogue or (None, ())
        outputs = [phase.of(view, repeat) for view in (output, *operands)]
        return Problem.of(self.inputs[0], outputs, phase.windows, self.attrs.layer.groups, formula)

    def accepts(self, epilogue: Epilogue, output: View) -> bool:
        problems = (self._problem(phase, output, epilogue) for phase in self.attrs.phases)
        forms = (form for problem in problems for form in (problem, problem.merged()))
        return output.same_layout(self.outputs[0]) and all(x.can_finish(self.attrs.total) for x in forms)

    def lower(self, plan: Plan) -> None:
        (_, weight, weight_sum, zero, *prepared), (y,), phases = self.inputs, self.outputs, self.attrs.phases
        each = len(prepared) // len(phases)
        for index, phase in enumerate(phases):
            with plan.repeat(phase.repeats) if phase.repeats > 1 else nullcontext(0) as repeat:
                problem = self._problem(phase, y, self.epilogue, repeat)._replace(zero=zero)
                weights = [w and w.narrow(0, repeat, 1) for w in prepared[index * each : (index + 1) * each]]
                self.attrs.launch(plan, problem, *weights)
        if weight and not is_known_finite(weight_sum):
            whole = self._problem(Phase.whole(self.attrs.layer.windows), y, self.epilogue)
            Repair.add_to(plan, whole, weight, weight_sum)
