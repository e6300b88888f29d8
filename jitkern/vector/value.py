"""What every kind of value has in common."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from jitkern.vector.ir import Instruction, View

if TYPE_CHECKING:
    from jitkern.vector.builder import Builder

T = TypeVar("T")
V = TypeVar("V", bound="Value")
Relation = Callable[[Any, Any], Any]  # such as `operator.lt`


class Value:
    """Something that the kernel holds in a register."""

    __array_ufunc__ = None  # makes `numpy_scalar * value` call our reflected operator

    def __init__(self, b: Builder, view: View) -> None:
        self.b = b
        self.view = view

    def __bool__(self) -> NoReturn:
        raise TypeError("a kernel's value is not known while it is generated: use b.if_, select or where")

    def coerce(self: V, other: Any) -> V:
        """Return `other` as a value of this one's type."""
        raise NotImplementedError

    def set(self, value: Any) -> None:
        """Assign to a variable made by `b.var`."""
        if not self.view.virtual.mutable:
            raise TypeError("only a variable made by b.var can be set")
        self.view.virtual.scope.check()
        self.b.append(Instruction("", "copy", self.view, [self.coerce(value).view]))

    def at(self: V, view: View) -> V:
        """Return a value of this type that lives in another register."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), view=view)
        return twin

    def frozen(self) -> View:
        """Return a register with the present value, which no later `set` changes."""
        return self.b.copy(self.view) if self.view.virtual.mutable else self.view


class Ordered(Value, Generic[T]):
    """A value whose comparisons give a `T`."""

    def compare(self, relation: Relation, other: Any) -> T:
        """Return where, or whether, a relation holds."""
        raise NotImplementedError

    def __eq__(self, other: Any) -> T:  # type: ignore[override]
        return self.compare(operator.eq, other)

    def __ne__(self, other: Any) -> T:  # type: ignore[override]
        return self.compare(operator.ne, other)

    def __lt__(self, other: Any) -> T:
        return self.compare(operator.lt, other)

    def __le__(self, other: Any) -> T:
        return self.compare(operator.le, other)

    def __gt__(self, other: Any) -> T:
        return self.compare(operator.gt, other)

    def __ge__(self, other: Any) -> T:
        return self.compare(operator.ge, other)

    __hash__ = Value.__hash__


def reflected(method: Callable[[V, Any], V]) -> Callable[[V, Any], V]:
    """Return the form of an operator that has a number on its left."""
    return lambda self, number: method(self.coerce(number), self)
