"""Functions that are passed as arguments, as with `post=`, and traced as part of a plan.

A plan holds what the function captured when it was traced. So it is keyed on that, and not on the function
object: a new lambda of the same code finds its plan, and one whose captured number has changed does not.
"""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jitkern.graph.constant import Constant
from jitkern.runtime.bindings import Binding
from jitkern.runtime.entry import Entry
from jitkern.runtime.patterns import Pattern, Same, leaves

MAX_SNAPSHOTS = 256
_MAX_DEPTH = 8
_VALUES = (bool, int, float, str, bytes, type(None), np.generic, np.dtype)
_UNCHANGING = (Entry, Constant, np.ufunc, types.BuiltinFunctionType, type(np.where))


class Snapshot:
    """Stands for any function with this code and these captured values."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class _Opaque(Exception):
    """A function captures something that could change unseen."""


snapshots: dict[object, Snapshot] = {}


def snapshot(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the object that stands for a function and for what it captures now."""
    if isinstance(function, (Snapshot, *_UNCHANGING)):
        return function
    constants: list[Constant] = []
    try:
        key = _describe(function, 0, constants)
    except _Opaque:
        return Snapshot(function)  # it is traced again in every call
    # A snapshot keeps its function alive, so one that captures weights is stored with the newest of them.
    table = max(constants, key=lambda constant: constant.serial).snapshots if constants else snapshots
    if len(table) >= MAX_SNAPSHOTS:
        table.clear()
    frozen: Snapshot = table.setdefault(key, Snapshot(function))
    frozen.function = function  # the earlier one may have changed since
    return frozen


def undescribed(bindings: list[Binding], pattern: Pattern) -> list[Binding]:
    """Drop the bindings of cells that a call's snapshots describe: they would keep the contents alive."""
    passed = [x.value for x in leaves(pattern) if isinstance(x, Same) and isinstance(x.value, Snapshot)]
    cells = {id(cell) for x in passed for cell in getattr(x.function, "__closure__", None) or ()}
    return [binding for binding in bindings if binding.owner.identity not in cells]


def _describe(value: Any, depth: int, constants: list[Constant]) -> object:
    if isinstance(value, Constant):
        constants.append(value)
    if isinstance(value, _VALUES):
        return type(value), repr(value)
    if isinstance(value, _UNCHANGING) or _is_library(value):
        return Same(value)
    if depth > _MAX_DEPTH:
        raise _Opaque
    if isinstance(value, tuple | list):
        return tuple(_describe(item, depth + 1, constants) for item in value)
    if isinstance(value, dict):
        return _describe(list(value.items()), depth, constants)
    if isinstance(value, functools.partial):
        return _describe((value.func, value.args, value.keywords), depth, constants)
    if isinstance(value, types.FunctionType):
        return value.__code__, _describe(list(_captured(value)), depth, constants)
    raise _Opaque


def _is_library(value: Any) -> bool:
    """Tell whether this is a module, class or function whose attributes nobody assigns to."""
    name = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    is_definition = isinstance(value, types.ModuleType | type | types.FunctionType)
    return is_definition and str(name).partition(".")[0] in ("jitkern", "numpy", "math", "builtins")


def _captured(function: types.FunctionType) -> Iterator[object]:
    yield function.__defaults__
    yield function.__kwdefaults__
    try:
        yield from [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # a variable that is not assigned yet
        raise _Opaque from None
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
        yield from (function.__globals__.get(name) for name in code.co_names)
