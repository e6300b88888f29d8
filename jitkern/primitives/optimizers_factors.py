"""The numbers that steer an optimizer: their bounds, and the factors that Adam derives from them."""

from dataclasses import dataclass
from math import inf, nextafter
from typing import Any, ClassVar

from jitkern.generators.jitcode import JitCode
from jitkern.graph.primitive import Implementation, Primitive, implements
from jitkern.reference import optimizers as reference
from jitkern.runtime.callback import Callback
from jitkern.runtime.plan import Plan
from jitkern.runtime.views import Array
from jitkern.vector import Builder, interleave, math, permute

_BELOW_ONE = nextafter(1.0, 0.0)
BOUNDS = {
    "step": (1.0, inf),
    "lr": (0.0, inf),
    "beta1": (0.0, _BELOW_ONE),
    "beta2": (0.0, _BELOW_ONE),
    "eps": (0.0, inf),
    "weight_decay": (0.0, inf),
}


@dataclass(frozen=True)
class AdamFactors(Primitive):
    """The scalar arithmetic of an Adam step, in float64. It also checks numbers that arrive in arrays."""

    checks_data: ClassVar[bool] = True

    def reference(self, *arrays: Array) -> Any:
        for (name, (low, high)), value in zip(BOUNDS.items(), arrays, strict=True):
            if not low <= float(value) <= high:
                raise ValueError(f"{name} must be between {low:g} and {high:g}, not {value}")
        return reference.adam_factors(*map(float, arrays))


@dataclass(frozen=True)
class _AdamFactorsCode(JitCode):
    storages: tuple[str, ...]

    def gen_code(self, b: Builder) -> None:
        *addresses, output = b.args(len(self.storages) + 1)
        numbers = [
            b.broadcast(*source, "float64", lanes=2) for source in zip(addresses, self.storages, strict=True)
        ]
        for number, (low, high) in zip(numbers, BOUNDS.values(), strict=True):
            b.fail_if(~((number >= low) & (number <= high)).all())
        step, lr, beta1, beta2, eps, weight_decay = numbers
        corrections = 1.0 - math.power(interleave(beta1, beta2)[0], step)
        root = permute(corrections, [1, 1]).sqrt()
        factors = (
            beta1,
            1.0 - beta1,
            beta2,
            1.0 - beta2,
            lr * root / corrections,
            eps * root,
            1.0 - lr * weight_decay,
        )
        for position, factor in enumerate(factors):
            b.store(output + position * 8, factor.low(1))


@implements(AdamFactors)
class _GeneratedFactors(Implementation[AdamFactors]):
    def lower(self, plan: Plan) -> None:
        code = _AdamFactorsCode(tuple(view.dtype for view in self.inputs))
        plan.launch(code, [*self.inputs, *self.outputs], on_error=Callback(self.attrs.reference, self.inputs))
