"""Element-wise computations as data: what a fused loop, or a tile's epilogue, evaluates in registers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jitkern.vector import Builder, Mask, Vec, where
from jitkern.vector.dtypes import STORAGE


@dataclass(frozen=True)
class Operation:
    """One element-wise function, in each of the forms that the layers need.

    `vector` takes and returns `Vec`s, or `Mask`s for bools; None leaves the operation to the reference.
    `derivative(grad, result, *operands)` takes tensors, and returns a gradient (or None) for each operand.
    """

    name: str
    reference: Callable[..., Any] = field(compare=False, repr=False)
    vector: Callable[..., Any] | None = field(repr=False)
    derivative: Callable[..., Any] | None = field(default=None, compare=False, repr=False)
    cost: int = field(default=1, compare=False, repr=False)  # roughly, in instructions
    integers: bool = field(default=False, compare=False, repr=False)  # whether `vector` is right on them too


COPY = Operation("copy", lambda x: x, lambda x: x, lambda grad, result, x: (grad,), cost=0, integers=True)


class Input(NamedTuple):
    """The formula's input at `position`."""

    position: int


class Literal(NamedTuple):
    """A number in the code."""

    value: float


class Term(NamedTuple):
    """An operation on earlier terms, which are first converted to `dtypes`."""

    operation: Operation
    operands: tuple[int, ...]
    dtypes: tuple[str, ...]


@dataclass(frozen=True)
class Formula:
    """Terms in the order of evaluation, and the positions of those that are results."""

    terms: tuple[Input | Literal | Term, ...]
    results: tuple[int, ...]

    @property
    def cost(self) -> int:
        """Roughly the instructions for one vector."""
        return sum(term.operation.cost for term in self.terms if isinstance(term, Term))

    def evaluate(self, b: Builder, inputs: Sequence[Vec | Mask], lanes: int) -> list[Any]:
        """Emit the computation on vectors of `lanes`, and return its results."""
        return self.evaluate_each(b, [inputs], lanes)[0]

    def evaluate_each(
        self, b: Builder, inputs: Sequence[Sequence[Vec | Mask]], lanes: int
    ) -> list[list[Any]]:
        """Emit the computation for several sets of inputs, side by side, and return the results of each."""
        copies: list[list[Any]] = [[] for _ in inputs]
        for term in self.terms:
            starts = []
            for given, values in zip(inputs, copies, strict=True):
                starts.append(len(b.code))
                if isinstance(term, Term):
                    assert term.operation.vector is not None
                    operands = zip(term.operands, term.dtypes, strict=True)
                    converted = [convert(b, values[index], dtype, lanes) for index, dtype in operands]
                    values.append(term.operation.vector(*converted))
                else:
                    values.append(given[term.position] if isinstance(term, Input) else term.value)
            b.alternate(starts)
        return [[values[index] for index in self.results] for values in copies]


def convert(b: Builder, value: Vec | Mask | float, dtype: str, lanes: int) -> Vec | Mask:
    """Return `value` as registers hold `dtype`."""
    register = STORAGE[dtype][1]
    if dtype == "bool":
        if isinstance(value, Mask):
            return value
        return (value if isinstance(value, Vec) else b.full(int(bool(value)), register, lanes)) != 0
    if isinstance(value, Mask):
        return where(value, b.full(1, register, lanes), 0)
    return value.astype(register) if isinstance(value, Vec) else b.full(value, register, lanes)
