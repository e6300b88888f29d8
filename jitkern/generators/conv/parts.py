"""Kernels that are described by one tree of dataclasses, whose `Passed` fields become the arguments."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeAlias, TypeVar

from jitkern.generators.jitcode import JitCode
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import Dim
from jitkern.runtime.views import View
from jitkern.vector import Builder, IntLike

# A view or a size, or a tuple of sizes, while a call is planned; and `Int`s while its code is written.
Passed: TypeAlias = Any


@dataclass(frozen=True)
class Part:
    """Fields that are annotated `Passed` are read at run time. The others shape the code."""


@dataclass(frozen=True)
class Kernel(Part):
    """The root of a tree."""

    def gen_code(self, b: Builder) -> None:
        """Write the kernel."""
        raise NotImplementedError

    def launch(self, plan: Plan, *, work: Dim, cost: Dim, scratch: int = 0) -> None:
        """Add the kernel to a plan."""
        arguments: list[Any] = []
        code = ConvCode(_with_passed(self, arguments.append))
        plan.launch(code, arguments, work=work, cost=cost, scratch=scratch)


@dataclass(frozen=True)
class ConvCode(JitCode):
    """The code of a kernel whose passed values have been left out."""

    kernel: Kernel

    def gen_code(self, b: Builder) -> None:
        positions = itertools.count()
        _with_passed(self.kernel, lambda _: b.arg(next(positions))).gen_code(b)


@dataclass(frozen=True)
class Strided(Part):
    """An image in memory: its address, and the bytes to the next channel and along each other axis."""

    address: Passed
    channel: Passed
    steps: Passed

    @classmethod
    def of(cls, view: View) -> Strided:
        """Describe a view whose first axis is the channels."""
        return cls(view, view.byte_strides[0], view.byte_strides[1:])

    def at(self, channel: IntLike, position: Sequence[IntLike] = ()) -> Strided:
        """Return the image from a channel and position onwards."""
        address = self.address + self.channel * channel
        for step, index in zip(self.steps, position, strict=False):
            address = address + step * index
        return Strided(address, self.channel, self.steps)

    def within(self, memory: IntLike) -> Strided:
        """Return an image whose address is an offset into some memory."""
        return Strided(memory + self.address, self.channel, self.steps)


P = TypeVar("P", bound=Part)


def _with_passed(part: P, change: Callable[[Any], Any]) -> P:
    """Return a copy in which each passed value has gone through `change`, always in the same order."""

    def visit(value: Any, passed: bool) -> Any:
        if type(value) is tuple:
            return tuple(visit(item, passed) for item in value)
        if isinstance(value, Part):
            return _with_passed(value, change)
        return change(value) if passed else value

    return type(part)(*(visit(getattr(part, field.name), field.type == "Passed") for field in fields(part)))
