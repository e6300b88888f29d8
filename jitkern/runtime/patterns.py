"""The form of a call's arguments or results: everything but the operands' shapes and contents."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple, TypeAlias


class ArrayOperand(NamedTuple):
    """An array."""

    kind: type
    dtype: str
    ndim: int


class NumberOperand(NamedTuple):
    """A Python number, which is weak, or a NumPy scalar."""

    kind: type
    dtype: str
    weak: bool


class Fixed(NamedTuple):
    """A value that a plan is specialized for."""

    kind: type
    value: Any
    spelling: str = ""  # tells 0.0 from -0.0


class Same:
    """One particular object, such as a constant. It is held weakly, so a plan does not keep it alive."""

    def __init__(self, value: Any) -> None:
        self.identity = id(value)
        self.reference: weakref.ref[Any] | None = None
        try:
            self.reference = weakref.ref(value)
        except TypeError:  # a ufunc has no weak references
            self._value = value

    @property
    def value(self) -> Any:
        """The object."""
        return self._value if self.reference is None else self.reference()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and self.identity == other.identity and self.value is other.value

    def __hash__(self) -> int:
        return self.identity


class Container(NamedTuple):
    """A tuple, a list, or a dict with these keys."""

    kind: type
    items: tuple[Pattern, ...]
    keys: tuple[Fixed, ...] = ()


Pattern: TypeAlias = ArrayOperand | NumberOperand | Fixed | Same | Container


def leaves(pattern: Pattern) -> list[Pattern]:
    """Return what a pattern holds at the ends of its containers, in order."""
    if isinstance(pattern, Container):
        return [leaf for item in pattern.items for leaf in leaves(item)]
    return [pattern]


def operand_patterns(pattern: Pattern) -> list[ArrayOperand | NumberOperand]:
    """Return the operands in a pattern, in order."""
    return [leaf for leaf in leaves(pattern) if isinstance(leaf, ArrayOperand | NumberOperand)]
