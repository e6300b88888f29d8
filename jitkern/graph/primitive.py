"""Kinds of operation, their implementations, and the ordered lists from which one is chosen."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from jitkern.generators.formula import Formula
from jitkern.graph.checks import Check, dtype_argument, integer
from jitkern.runtime import host
from jitkern.runtime.callback import Callback
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import Size
from jitkern.runtime.views import Array, View, numpy_dtype
from jitkern.x86 import REFERENCE, Isa

if TYPE_CHECKING:
    from jitkern.graph.tensor import Node, Tensor


@dataclass(frozen=True)
class Primitive:
    """The attributes of one kind of operation. Subclasses are frozen dataclasses with a `dtype`."""

    propagation: ClassVar[str] = "forward"  # or "backward_data", "backward_weights"
    takes_any_order: ClassVar[bool] = False  # whether `jit` may change the memory order of its images
    checks_data: ClassVar[bool] = False  # whether it can refuse data, and so runs before updates in place

    def __post_init__(self) -> None:
        """Accept any spelling of a dtype and lists for tuples, and check integers and annotated fields."""
        kind: type = type(self)
        for name, annotation in _field_types(kind):
            value = getattr(self, name)
            if name == "dtype" and value is not None:
                object.__setattr__(self, name, dtype_argument(name, value))
            elif isinstance(check := getattr(annotation, "__metadata__", [None])[0], Check):
                object.__setattr__(self, name, check(name, value))
            elif annotation in (int, "int") and not isinstance(value, Size):
                object.__setattr__(self, name, integer(name, value))
            elif isinstance(value, list):
                object.__setattr__(self, name, _as_tuples(value))

    @property
    def only_guards_updates(self) -> bool:
        """Whether this is a check that a later kernel repeats, and so needless if no argument can change."""
        return False

    def reference(self, *arrays: Any) -> Any:
        """Compute the outputs with NumPy: an array or a tuple. An in-place kind updates, and returns None."""
        raise NotImplementedError(f"{type(self).__name__} has no reference")

    def reference_step(self) -> Callable[..., Any]:
        """Return what a plan calls for the reference, with arrays that are only valid during that call."""
        return self.reference

    def gradient(self, node: Node, grads: Sequence[Tensor | None], wanted: Sequence[bool]) -> Sequence[Any]:
        """Return a gradient, or None, for each input, given those of the outputs."""
        raise TypeError(f"{self} has no gradient")

    def call(self, *tensors: Any, **named: Any) -> Any:
        """Apply these attributes to tensors, as their kernel object does. Usually the public function."""
        raise TypeError(f"{type(self).__name__} is only a step of other operations")

    def example(self) -> tuple[Any, ...]:
        """Return small arguments for `call`. A kernel object shows the code that runs on them."""
        raise TypeError(f"{type(self).__name__} is only a step of other operations")

    def example_array(self, *shape: int) -> Array:
        """Return an array of the attributes' dtype, for `example`."""
        return np.ones(shape, numpy_dtype(vars(self)["dtype"]))


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list | tuple) else value


@cache
def _field_types(kind: type[Primitive]) -> list[tuple[str, object]]:
    return [(field.name, field.type) for field in fields(kind)]


class Epilogue(NamedTuple):
    """Element-wise work on a result that is still in registers, which is the formula's input 0."""

    formula: Formula
    operands: tuple[View, ...]  # the further inputs, broadcast to the shape of the output


P = TypeVar("P", bound=Primitive)


class Implementation(Generic[P]):
    """One way to run a primitive, bound to the memory of one use of it."""

    family: ClassVar[str] = "jit"
    dtypes: ClassVar[tuple[str, ...] | None] = None  # those of the attributes that it serves; None for any

    def __init__(self, attrs: P, inputs: Sequence[View | None], outputs: Sequence[View], isa: Isa) -> None:
        self.attrs = attrs
        self.inputs: tuple[Any, ...] = tuple(inputs)  # views, and None for what was left out
        self.outputs = tuple(outputs)
        self.isa = isa
        self.epilogue: Epilogue | None = None
        self.declined: list[tuple[str, str]] = []  # the entries before this one, and their reasons

    @property
    def name(self) -> str:
        """Such as "jit:avx512"."""
        return f"{self.family}:{self.isa.name}"

    @property
    def reads(self) -> list[View]:
        """Every view that is read."""
        return [*filter(None, self.inputs), *(self.epilogue.operands if self.epilogue else ())]

    def can_use(self) -> bool | str:
        """Return True, or the reason for declining."""
        return True

    def check(self) -> bool | str:
        """Return True, or the reason for declining: the dtype, or what `can_use` says."""
        dtype = getattr(self.attrs, "dtype", None)
        return self.can_use() if self.dtypes is None or dtype in self.dtypes else f"it does not take {dtype}"

    def accepts(self, epilogue: Epilogue, output: View) -> bool:
        """Tell whether `lower` could apply this epilogue to the one output, and store in `output` instead."""
        return False

    def lower(self, plan: Plan) -> None:
        """Add the steps that compute `outputs` from `inputs`."""
        raise NotImplementedError


class Composition(Implementation[P]):
    """An implementation in terms of other operations, which then fuse with their neighbours."""

    def expand(self, *tensors: Any) -> Tensor | Sequence[Tensor] | None:
        """Return the outputs, computed from the input tensors. None means that it updated in place."""
        raise NotImplementedError


class Reference(Implementation[Primitive]):
    """The end of every list."""

    @property
    def name(self) -> str:
        return "reference"

    def lower(self, plan: Plan) -> None:
        hash(self.attrs)  # pins any run-time size among them, of which the reference sees today's value
        plan.steps.append(Callback(self.attrs.reference_step(), self.inputs, self.outputs))


ImplementationType = TypeVar("ImplementationType", bound=type[Implementation[Any]])

_lists: defaultdict[type[Primitive], list[type[Implementation[Any]]]] = defaultdict(list)


def implements(
    *kinds: type[Primitive], first: bool = False
) -> Callable[[ImplementationType], ImplementationType]:
    """Add the decorated class to the end of these kinds' lists, or to the front."""

    def add(implementation: ImplementationType) -> ImplementationType:
        for kind in kinds:
            _lists[kind].insert(0 if first else len(_lists[kind]), implementation)
        return implementation

    return add


def withdraw(implementation: type[Implementation[Any]]) -> None:
    """Take a class out of every list."""
    for entries in _lists.values():
        entries[:] = [entry for entry in entries if entry is not implementation]


def usable(
    attrs: Primitive,
    inputs: Sequence[View | None],
    outputs: Sequence[View],
    isas: Sequence[Isa] | None = None,
) -> Iterator[Implementation[Any]]:
    """Yield the implementations that accept this use, best first. The reference comes last."""
    declined: list[tuple[str, str]] = []
    for isa in host.usable_isas() if isas is None else isas:
        for entry in _lists[type(attrs)]:
            candidate = entry(attrs, inputs, outputs, isa)
            verdict = candidate.check()
            if verdict and not isinstance(verdict, str):
                candidate.declined = list(declined)
                yield candidate
            else:
                declined.append((candidate.name, verdict or "can_use is false"))
    reference = Reference(attrs, inputs, outputs, REFERENCE)
    reference.declined = declined
    yield reference
