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
        try:
            self._get: Any = weakref.ref(value)
        except TypeError:  # a ufunc has no weak references
            self._get = lambda: value

    @property
    def value(self) -> Any:
        """The object."""
        return self._get()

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
