"""Variables that a traced function read. Its plan serves a call only while they hold the same values."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from jitkern.runtime.patterns import Fixed, Same

MISSING = object()
LENGTH = object()  # as a key, the length of a list or a dict
MEMBERS = object()  # as a key, all that a set or a deque holds


class Shaped(NamedTuple):
    """An array of which no element was read."""

    kind: type
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class Binding(NamedTuple):
    """An item of a dict or a list, or an attribute of anything else, and what it held."""

    owner: Same
    key: Any
    held: Fixed | Same | Shaped

    @classmethod
    def of(cls, owner: Any, key: Any) -> Binding:
        """Return the binding as it is now."""
        return cls(Same(owner), key, _describe(look_up(owner, key)))

    def holds(self) -> bool:
        """Tell whether the variable is unchanged."""
        return _describe(look_up(self.owner.value, self.key)) == self.held


def look_up(owner: Any, key: Any) -> Any:
    """Return a variable's value or `MISSING`, without calling a `__getattr__` or a `__getitem__`."""
    if key is LENGTH:
        return len(owner)
    if key is MEMBERS:
        return Fixed(tuple, tuple(map(_describe, owner)))
    if isinstance(owner, dict):
        return dict.get(owner, key, MISSING)
    try:
        if isinstance(owner, list):
            return list.__getitem__(owner, key)
        return object.__getattribute__(owner, key)
    except (AttributeError, IndexError, TypeError, ValueError):  # the last is an empty cell's
        return MISSING


def _describe(value: Any) -> Fixed | Same | Shaped:
    if type(value) is Fixed:
        return value
    if type(value) in (float, int, str):
        return Fixed(type(value), value, repr(value) if type(value) is float else "")
    return Shaped(type(value), value.dtype, value.shape) if isinstance(value, np.ndarray) else Same(value)
