"""Finds what a function captures: the variables to watch, and the arrays whose changes could not be seen."""

import array
import gc
import random
import sys
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from types import (
    BuiltinMethodType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import xxhash

from jitkern.graph.constant import Constant
from jitkern.graph.tensor import Tensor
from jitkern.runtime.bindings import LENGTH, MEMBERS, MISSING, Binding, Shaped, look_up
from jitkern.runtime.entry import Entry
from jitkern.runtime.patterns import Fixed, Same
from jitkern.runtime.views import Array
from jitkern.trace.array import TracedArray
from jitkern.trace.mentions import ATTRIBUTE, GLANCE, ITEM, Step, mentions

_MAX_COMPARED = 2**25  # bytes
_PLAIN = (str, bytes, int, float, type(None), np.generic, np.dtype, Constant, Tensor, TracedArray)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_LIBRARIES = {"numpy", "jitkern", *sys.stdlib_module_names} - {"__main__"}
_HARMLESS = {GLANCE, *((ATTRIBUTE, name) for name in ("shape", "ndim", "size", "dtype"))}
_ANY_ATTRIBUTE = {"getattr", "vars", "attrgetter", "asdict", "astuple", "__dict__"}
_NOT_OF_USE = ("__init__", "__post_init__", "__new__", "__repr__", "__eq__", "__hash__", "__getstate__")
_FIELDS = (MemberDescriptorType, type(vars(Binding)["key"]))  # of __slots__, and of named tuples
_WRAPPED = {
    partial: ("func", "args", "keywords"),
    MethodType: ("__func__", "__self__"),
    BuiltinMethodType: ("__self__",),
    FunctionType: ("__defaults__", "__kwdefaults__"),
    property: ("fget",),
    cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class Contents(Binding):
    """The elements of a captured array, as a digest."""

    def holds(self) -> bool:
        array = self.owner.value
        return isinstance(array, np.ndarray) and _digest(array) == self.held


class Identity(Binding):
    """A variable that holds one particular array, where a plain binding takes any of that shape."""

    def holds(self) -> bool:
        return Same(look_up(self.owner.value, self.key)) == self.held


_NEVER = Contents(Same(None), None, Same(None))


class Captures:
    """Follows every name in the code that some values can reach, without running any of it.

    A value that is passed on, or put in a local variable, is *loose*: any item of it may be read, and any
    attribute that the code takes from a local variable.
    """

    def __init__(self, *roots: Any) -> None:
        self._homes = {str(getattr(x, "__module__", "")).partition(".")[0] for x in roots if callable(x)}
        self._bindings: dict[tuple[int, object], Binding] = {}
        self.changeable: list[tuple[str, Any]] = []  # the arrays and random generators that may be read
        self._contents: list[Binding] = [_NEVER]
        self._loose: dict[int, Any] = {}
        self._holders: list[tuple[Any, set[str]]] = []  # loose objects, with the names of their attributes
        self._paths: set[tuple[Step, ...]] = set()  # that start at a local variable
        self._reads_any_attribute = False
        self.calls_type = False  # the builtin
        self._pending: list[tuple[str, Any, tuple[Step, ...]]] = [("an argument", roots, ())]
        tried: set[object] = set()
        while self._pending:
            while self._pending:
                self._follow(*self._pending.pop())
            for holder, names in self._holders:
                paths = [path for path in self._paths if path[0][1] in names]
                if self._reads_any_attribute:
                    paths += [((ATTRIBUTE, name),) for name in names if not name.startswith("__")]
                self._pending += [("", holder, path) for path in paths if (id(holder), path) not in tried]
                tried.update((id(holder), path) for path in paths)

    def unchanged(self) -> list[Binding]:
        """Return the bindings, but for those that the trace itself changed, such as a count of its calls."""
        changed = {place for place, binding in self._bindings.items() if not binding.holds()}
        return [x for place, x in self._bindings.items() if changed.isdisjoint([place, (place[0], LENGTH)])]

    def note_contents(self) -> None:
        """Look at the captured arrays before the function runs, unless a new trace takes less time."""
        arrays = {id(x): x for _, x in self.changeable}.values()
        are_plain = all(type(x) is np.ndarray and not x.dtype.hasobject for x in arrays)
        if are_plain and sum(x.nbytes for x in arrays) <= _MAX_COMPARED:
            self._contents = [Contents(Same(x), None, _digest(x)) for x in arrays]
            for owner, key, held in self._bindings.values():
                if isinstance(held, Shaped):
                    self._contents.append(Identity(owner, key, Same(look_up(owner.value, key))))

    def contents(self, used: list[Array]) -> list[Binding]:
        """Return bindings that hold while a new trace would read the same, such as the `used` arrays."""
        is_repeatable = (
            set(map(id, used)) <= {id(owner_of(x)) for _, x in self.changeable if type(x) is np.ndarray}
            and len(self.unchanged()) == len(self._bindings)
            and not any(isinstance(x, Iterator | deque | set) for x in self._loose.values())
        )
        return self._contents if is_repeatable else [_NEVER]

    def _follow(self, name: str, value: Any, steps: tuple[Step, ...]) -> None:
        if isinstance(value, _PLAIN) or value is MISSING:
            return
        if isinstance(value, _GENERATORS) or value is np.random or value is random:
            self.changeable.append((f"the random generator {name!r}", value))
        elif hasattr(type(value), "__array__") or isinstance(value, array.array | bytearray | memoryview):
            if not steps or steps[0] not in _HARMLESS:
                self.changeable.append((f"the captured array {name!r}", value))
            if steps[:1] == ((ATTRIBUTE, "base"),):
                self._pending.append((name, getattr(value, "base", None), ()))
        elif isinstance(value, MappingProxyType):
            self._pending.append((name, gc.get_referents(value)[0], steps))  # the mapping that it shows
        elif not (steps and self._take_step(name, value, steps)):
            self._let_loose(name, value)
            self._add_paths(steps)

    def _add_paths(self, steps: tuple[Step, ...]) -> None:
        """Note steps through unknown values, any of which may be a loose one."""
        self._paths.update(steps[i:] for i, (kind, _) in enumerate(steps) if kind == ATTRIBUTE)

    def _take_step(self, name: str, value: Any, steps: tuple[Step, ...]) -> bool:
        """Go on to a stored item or attribute. Return False if it would take code to find it."""
        (kind, key), rest = steps[0], steps[1:]
        if kind == ITEM and type(value) is dict and key in value:
            self._read(name, value, key, rest)
            return True
        if kind == ITEM and getattr(type(value), "__getitem__", None) is UserDict.__getitem__:
            self._read(name, value, "data", steps)
            return True
        if steps[0] == GLANCE and type(value) in (dict, list, tuple):
            if not isinstance(value, tuple):
                self._read(name, value, LENGTH)
            return True
        if kind != ATTRIBUTE:
            return False
        classes = value.__mro__ if isinstance(value, type) else type(value).__mro__
        members = [vars(owner)[key] for owner in classes if key in vars(owner)]
        code = [x for x in members if hasattr(type(x), "__get__") and not isinstance(x, _FIELDS)]
        self._pending += [(key, x, ()) for x in code]  # all of them, because of `super()`
        if isinstance(value, dict | list):  # `look_up` would give an item, so a subclass's go unwatched
            self._pending.append((key, _attributes(value).get(key), rest))
        if isinstance(value, type):
            value = next((owner for owner in classes if key in vars(owner)), value)
        if code or isinstance(value, dict | list) or look_up(value, key) is MISSING:
            return False
        self._read(key, value, key, rest)
        return True

    def _read(self, name: str, owner: Any, key: Any, steps: tuple[Step, ...] = ()) -> None:
        value = look_up(owner, key)
        if isinstance(owner, ModuleType) and _package(vars(owner)) in _LIBRARIES and value is not np.random:
            return
        if value is not MISSING and not isinstance(value, ModuleType):
            self._bindings[id(owner), key] = Binding.of(owner, key)
        self._pending.append((name, value, steps))

    def _let_loose(self, name: str, value: Any) -> None:
        if id(value) in self._loose:
            return
        self._loose[id(value)] = value
        if self._is_library(value):
            self._pending.append((name, look_up(value, "__wrapped__"), ()))
            return
        if isinstance(value, dict | list):
            for key in (LENGTH, *(value if isinstance(value, dict) else range(len(value)))):
                self._read(name, value, key)
        if isinstance(value, set | deque):
            self._bindings[id(value), MEMBERS] = Binding.of(value, MEMBERS)
        if isinstance(value, UserDict | UserList | ChainMap):
            self._read(name, value, "maps" if isinstance(value, ChainMap) else "data")
        self._pending += [(name, item, ()) for item in _parts(value)]
        if isinstance(value, FunctionType):
            self._read_code(value)
        elif type(value) not in (dict, list, tuple):
            classes = value.__mro__ if isinstance(value, type) else type(value).__mro__
            spaces = [_attributes(value), *(vars(x) for x in classes if not self._is_library(x))]
            self._holders.append((value, {key for space in spaces for key in space}))
            skipped = () if isinstance(value, type) else _NOT_OF_USE
            for key, member in (item for space in spaces for item in space.items()):
                if key.startswith("__") and key not in skipped and callable(member):  # Python calls these
                    self._pending.append((name, member, ()))

    def _read_code(self, function: FunctionType) -> None:
        is_decorated = isinstance(function.__globals__.get(function.__name__), Entry)
        if "<" not in function.__qualname__ and not is_decorated:  # IPython's autoreload gives it new code
            for key in ("__code__", "__defaults__") if function.__defaults__ else ("__code__",):
                self._bindings[id(function), key] = Binding.of(function, key)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for scope, name, steps in mentions(function.__code__):
            if _ANY_ATTRIBUTE.intersection([name, *(key for _, key in steps)]):
                self._reads_any_attribute = True
            if scope == "global":
                self.calls_type |= name == "type"
                self._read(name, function.__globals__, name, steps)
            elif scope == "cell" and name in cells:
                self._read(name, cells[name], "cell_contents", steps)
            elif scope == "module":
                self._pending.append((name, sys.modules.get(name), ()))
            if scope in (None, "module") or (scope == "cell" and name not in cells):
                self._add_paths(steps)

    def _is_library(self, value: Any) -> bool:
        """Tell whether a module, class or function is of a package that has no part in the user's model."""
        if not isinstance(value, ModuleType | type | FunctionType):
            return False
        module = sys.modules.get(value.__module__) if isinstance(value, type) else value
        namespace = value.__globals__ if isinstance(value, FunctionType) else _attributes(module)
        if "-packages" in str(namespace.get("__file__")) and _package(namespace) not in _LIBRARIES:
            uses_us = any(x is sys.modules["jitkern"] for x in namespace.values())
            return not uses_us and _package(namespace) not in self._homes
        return _package(namespace) in _LIBRARIES


def owner_of(array: Array) -> Array:
    """Return the array that this one is a view of, or itself."""
    return owner_of(array.base) if isinstance(array.base, np.ndarray) else array


def _digest(array: Array) -> Fixed:
    return Fixed(tuple, (array.strides, xxhash.xxh3_128_digest(array.ravel("K").view(np.uint8).data)))


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, tuple | set | frozenset | deque):
        return value
    return [getattr(value, name) for name in _WRAPPED.get(type(value), ())]


def _attributes(value: Any) -> Any:
    has_dict = type(value).__dictoffset__ and not isinstance(value, type)
    return object.__getattribute__(value, "__dict__") if has_dict else {}


def _package(namespace: dict[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]
