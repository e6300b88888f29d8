"""Tells whether the plain arrays that a function computes could differ the next time that it runs."""

import random
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from jitkern.graph.constant import Constant
from jitkern.graph.tensor import Tensor

_PLAIN = (str, bytes, int, float, np.generic, Constant, Tensor)


def changeable_source(*roots: Any, generators: bool = True) -> str | None:
    """Describe an array or a random generator that these functions and values can reach by name, if any."""
    names: set[str] = set()  # every global and attribute that the code so far mentions
    seen: dict[int, Any] = {}
    holders: list[tuple[str, Any]] = []
    pending = [("an argument", root) for root in roots]
    while pending:
        name, value = pending.pop()
        if id(value) not in seen and not isinstance(value, _PLAIN):
            seen[id(value)] = value
            if generators and isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
                return f"the random generator {name!r}"
            if generators and (value is np.random or value is random):
                return "a random generator"
            if hasattr(type(value), "__array__") and not hasattr(type(value), "tensor"):
                return f"the captured array {name!r}"
            pending += _contents(name, value, names)
            if not isinstance(value, FunctionType | tuple | list | dict):
                holders.append((name, value))
        if not pending:  # newly seen code may name more attributes of the objects so far
            pending = [x for _, holder in holders for x in _attributes(holder, names) if id(x[1]) not in seen]
    return None


def takes_out_numbers(function: Any) -> bool:
    """Tell whether a function may turn an array's elements into Python numbers, which show no origin."""
    code = getattr(function, "__code__", None)
    return code is not None and not {"float", "item", "tolist"}.isdisjoint(_names(code))


def _contents(name: str, value: Any, names: set[str]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | tuple | list):
        yield from ((name, item) for item in (value.values() if isinstance(value, dict) else value))
    elif isinstance(value, partial):
        yield name, (value.func, value.args, value.keywords)
    elif isinstance(value, MethodType):
        yield name, (value.__func__, value.__self__)
    elif isinstance(value, FunctionType) and not _is_library(value.__module__):
        mentioned = set(_names(value.__code__))
        names |= mentioned | {"__call__", "__wrapped__"}
        yield from ((key, value.__globals__[key]) for key in mentioned & value.__globals__.keys())
        yield name, (value.__defaults__, value.__kwdefaults__)
        for key, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # an empty cell
                yield key, cell.cell_contents
    elif isinstance(value, property):
        yield name, value.fget
    elif hasattr(value, "__wrapped__"):
        yield name, value.__wrapped__


def _attributes(holder: Any, names: set[str]) -> Iterator[tuple[str, Any]]:
    """Yield the attributes among `names`, without running any of the holder's code."""
    spaces = [holder] if isinstance(holder, ModuleType) else [holder, *type(holder).__mro__]
    for space in spaces:
        members = getattr(space, "__dict__", {})
        found = ((name, members[name]) for name in (names | {"__call__"}) & members.keys())
        yield from ((name, value) for name, value in found if not isinstance(value, _PLAIN))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in ("numpy", "jitkern")
