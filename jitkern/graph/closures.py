"""Lets a function that is made anew for each call, such as `post=lambda y: y * scale`, find its plan.

A plan is for one function object, and watches what that captures (`trace/captures.py`). A function that is
new each time is therefore replaced by a stand-in, which is the same for equal code and captured values.
"""

import functools
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from jitkern.runtime.bindings import Binding, look_up
from jitkern.runtime.patterns import Pattern, Same, leaves

MAX_STAND_INS = 256
_MAX_DEPTH = 12  # a function may capture itself
_VALUES = (bool, int, float, str, bytes, type(None), np.generic, np.dtype)
_MADE_ANEW = (FunctionType, MethodType, functools.partial)


class StandIn:
    """Stands for any function of one description, until an object that it captures is gone."""

    def __init__(self, key: object, objects: list[Same]) -> None:
        self.latest = threading.local()
        mortal = (x.value for x in objects if x.reference)
        self._watchers = [weakref.ref(x, lambda _: stand_ins.pop(key, None)) for x in mortal]

    @property
    def function(self) -> Any:
        """What this thread passed last. It is held weakly, since it may capture a whole model."""
        return self.latest.function() if hasattr(self.latest, "function") else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


stand_ins: dict[object, StandIn] = {}


def stand_in_for(function: Callable[..., Any]) -> Any:
    """Return the object that selects a function's plans: itself, once it has been passed twice."""
    if not isinstance(function, _MADE_ANEW):
        return function
    objects: list[Same] = []
    try:
        key = _describe(function, objects, 0)
    except RecursionError:
        return function
    if len(stand_ins) >= MAX_STAND_INS:
        stand_ins.clear()
    # Equal functions that live at once may be in one call, where each changes a state of its own.
    for numbered in zip(itertools.repeat(key), itertools.count()):
        stand_in = stand_ins.get(numbered) or stand_ins.setdefault(numbered, StandIn(numbered, objects))
        if stand_in.function is function:
            return function
        if stand_in.function is None:
            break
    stand_in.latest.function = weakref.ref(function)
    return stand_in


def undescribed(bindings: list[Binding], pattern: Pattern) -> list[Binding]:
    """Drop the bindings of what a call's stand-ins describe: they would keep the contents alive."""
    passed = [x.value for x in leaves(pattern) if isinstance(x, Same) and isinstance(x.value, StandIn)]
    described = {id(holder) for x in passed for holder in _holders(x.function)}
    rest = [binding for binding in bindings if binding.owner.identity not in described]
    # What is also reached in another way, such as through a global, may change apart from the description.
    is_shared = any(isinstance(held, Same) and held.identity in described for _, _, held in rest)
    return bindings if is_shared else rest


def _holders(value: Any) -> Iterator[object]:
    """Yield the variables and containers whose contents are in a value's description."""
    if type(value) in (CellType, dict, list, set, deque, SimpleNamespace):
        yield value
    for part in _parts(value) or ():
        yield from _holders(part)


def _describe(value: Any, objects: list[Same], depth: int) -> object:
    """Return a key for a value, and list the objects that are in it by identity."""
    if isinstance(value, _VALUES):
        return type(value), repr(value)
    if depth > _MAX_DEPTH:
        raise RecursionError
    if (parts := _parts(value)) is None:
        objects.append(Same(value))
        return objects[-1]
    kind = (value.__code__, Same(value.__globals__)) if isinstance(value, FunctionType) else type(value)
    return kind, *[_describe(part, objects, depth + 1) for part in parts]


def _parts(value: Any) -> Any:
    if isinstance(value, FunctionType):
        return value.__defaults__, value.__kwdefaults__, vars(value), *(value.__closure__ or ())
    if isinstance(value, CellType):
        return [look_up(value, "cell_contents")]
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if type(value) in (dict, SimpleNamespace):  # these cannot be held weakly
        return (value if type(value) is dict else vars(value)).items()
    return value if isinstance(value, tuple) or type(value) in (list, set, deque) else None
