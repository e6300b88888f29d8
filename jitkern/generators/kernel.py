"""Kernels that are described by one tree of dataclasses, whose `Passed` fields become the arguments."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, TypeAlias, TypeVar

from jitkern.generators.jitcode import JitCode
from jitkern.runtime.callback import Callback
from jitkern.runtime.plan import Argument, Plan
from jitkern.runtime.sizes import Dim
from jitkern.runtime.views import View
from jitkern.vector import Builder

# A view or a size, or nested tuples of these, while a call is planned; and `Int`s while its code is written.
Passed: TypeAlias = Any


@dataclass(frozen=True)
class Fixed:
    """Stands among passed values for a number that goes into the code. It still arrives as an `Int`."""

    value: int


@dataclass(frozen=True)
class Part:
    """Fields that are annotated `Passed` are read at run time. The others shape the code."""


@dataclass(frozen=True)
class Kernel(Part, JitCode):
    """The root of a tree."""

    def emit(self, b: Builder) -> None:
        """Write the kernel, whose passed values are now `Int`s."""
        raise NotImplementedError

    def launch(
        self, plan: Plan, *, work: Dim, cost: Dim, scratch: Dim = 0, on_error: Callback | None = None
    ) -> None:
        """Add the kernel to a plan."""
        arguments: list[Argument] = []

        def take_out(value: Argument | Fixed) -> Fixed | None:
            if isinstance(value, Fixed):
                return value
            arguments.append(value)
            return None

        plan.launch(
            _with_passed(self, take_out), arguments, work=work, cost=cost, scratch=scratch, on_error=on_error
        )

    def gen_code(self, b: Builder) -> None:
        positions = itertools.count()
        _with_passed(self, lambda fixed: b.int(fixed.value) if fixed else b.arg(next(positions))).emit(b)


P = TypeVar("P", bound=Part)


def _with_passed(part: P, change: Callable[[Any], Any]) -> P:
    """Return a copy in which each passed value has gone through `change`, always in the same order."""

    def visit(value: Any, passed: bool) -> Any:
        if isinstance(value, Part):
            return _with_passed(value, change)
        if isinstance(value, tuple) and not isinstance(value, View):
            items = [visit(item, passed) for item in value]
            return tuple(items) if type(value) is tuple else type(value)(*items)
        return change(value) if passed else value

    values = (visit(getattr(part, field.name), field.type in ("Passed", Passed)) for field in fields(part))
    return type(part)(*values)
