"""Takes a call's arguments apart: the pattern that a plan is made for, and the operands that it runs on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jitkern.graph.arrays import as_array, is_readable
from jitkern.graph.closures import Snapshot, snapshot
from jitkern.graph.constant import Constant
from jitkern.graph.tensor import Tensor, number
from jitkern.graph.users import captured_array, current_scope, on_tensors
from jitkern.runtime.patterns import ArrayOperand, Container, Fixed, NumberOperand, Pattern, Same
from jitkern.runtime.sizes import Size
from jitkern.runtime.views import Array, View, dtype_name

# How a parameter is read.
OPERAND = "operand"  # an array or a number
OPTIONAL = "optional"  # the same, or None
SEQUENCE = "sequence"  # a list or tuple of operands
TREE = "tree"  # nested tuples, lists and dicts of operands, strings and None
STATIC = "static"  # anything hashable, which selects a plan

NUMBERS = {float: "float64", int: "int64", bool: "bool"}


class Operand(NamedTuple):
    """An array, or a number as an array without axes."""

    name: str
    array: Array
    original: Array | None = None  # what `array` is a readable copy of

    @property
    def passed(self) -> Array:
        """The caller's own memory."""
        return self.array if self.original is None else self.original


class Reader:
    """Reads the arguments of one call."""

    def __init__(self) -> None:
        self.operands: list[Operand] = []
        self.snapshots: list[object] = []  # of functions, which patterns hold only weakly
        self.converted = False  # whether anything was not in a form that the entry stub reads

    def read(self, name: str, value: Any, role: str) -> Pattern:
        """Return the pattern of one argument, and collect its operands."""
        if role == STATIC:
            return self._read_static(name, value)
        if isinstance(value, Constant):
            return Same(value)
        if role == TREE and isinstance(value, tuple | list | dict):
            return container(value, lambda key, item: self.read(f"{name}[{key!r}]", item, TREE))
        if role == SEQUENCE and isinstance(value, tuple | list):
            return container(value, lambda key, item: self.read(f"{name}[{key}]", item, OPERAND))
        if (value is None and role in (OPTIONAL, TREE)) or (role == TREE and isinstance(value, str)):
            return Fixed(type(value), value)
        if role == TREE and callable(value):
            return self._read_static(name, value)
        return self._read_operand(name, value)

    def _read_operand(self, name: str, value: Any) -> Pattern:
        if isinstance(value, int | float) and not isinstance(value, np.generic):
            kind = next(kind for kind in (bool, int, float) if isinstance(value, kind))
            kind = float if kind is int and not -(2**63) <= value < 2**63 else kind
            self.converted |= type(value) is not kind
            self.operands.append(Operand(name, np.array(kind(value), NUMBERS[kind])))
            return NumberOperand(kind, NUMBERS[kind], weak=True)
        array = as_array(name, value)
        if type(value) in (np.float32, np.float64, np.int32, np.int64):
            self.operands.append(Operand(name, array))
            return NumberOperand(type(value), dtype_name(array.dtype), weak=False)
        self.converted |= array is not value
        if is_readable(array):
            self.operands.append(Operand(name, array))
        else:
            self.operands.append(Operand(name, array.astype(array.dtype.newbyteorder("=")), array))
        return ArrayOperand(type(self.operands[-1].array), dtype_name(array.dtype), array.ndim)

    def _read_static(self, name: str, value: Any) -> Pattern:
        if isinstance(value, np.ndarray):
            self.converted, value = True, value.tolist()
        if isinstance(value, tuple | list | dict):
            return container(value, lambda _, item: self._read_static(name, item))
        if callable(value) and not isinstance(value, type):
            frozen = snapshot(value)
            self.converted |= frozen is not value
            self.snapshots.append(frozen)
            return Same(frozen)
        try:
            hash(value)
        except TypeError:
            raise TypeError(f"{name} selects a specialization, so it must be hashable: {value!r}") from None
        return Fixed(type(value), value, repr(value) if isinstance(value, float) else "")


def container(value: Any, read: Callable[[Any, Any], Pattern]) -> Container:
    """Return the pattern of a tuple, list or dict, given how to read each key's item."""
    if isinstance(value, dict):
        keys = tuple(Fixed(type(key), key) for key in value)
        return Container(type(value), tuple(read(key, item) for key, item in value.items()), keys)
    return Container(type(value), tuple(read(key, item) for key, item in enumerate(value)))


def rebuild(pattern: Pattern, operands: Iterator[Any], constant: Callable[[Any], Any] = lambda c: c) -> Any:
    """Return a value of this pattern that holds the next `operands`."""
    if isinstance(pattern, Container):
        items = [rebuild(item, operands, constant) for item in pattern.items]
        return _like(pattern.kind, [key.value for key in pattern.keys], items)
    if isinstance(pattern, Same):
        return constant(pattern.value) if isinstance(pattern.value, Constant) else pattern.value
    return pattern.value if isinstance(pattern, Fixed) else next(operands)


def map_tree(function: Callable[[Any], Any], value: Any) -> Any:
    """Return nested tuples, lists and dicts with `function` applied to what they hold."""
    if isinstance(value, dict):
        return _like(type(value), list(value), [map_tree(function, item) for item in value.values()])
    if isinstance(value, tuple | list):
        return _like(type(value), [], [map_tree(function, item) for item in value])
    return function(value)


def _like(kind: Any, keys: list[Any], items: list[Any]) -> Any:
    if issubclass(kind, dict):
        return dict(zip(keys, items, strict=True))
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def lift(name: str, value: Any, role: str = OPERAND) -> Any:
    """Return an argument of a call inside a trace, with its operands as tensors."""
    if role == STATIC:
        return on_tensors(value.function if isinstance(value, Snapshot) else value)
    if isinstance(value, Tensor):
        return value
    if role == TREE:
        return map_tree(
            lambda x: x if x is None or isinstance(x, str) or callable(x) else lift(name, x), value
        )
    if role == SEQUENCE and isinstance(value, tuple | list):
        return [lift(name, item) for item in value]
    if value is None and role == OPTIONAL:
        return None
    if hasattr(value, "tensor"):  # a constant, or a traced array
        return value.tensor()
    if isinstance(value, int | float | Size) and not isinstance(value, np.generic):
        return number(value)
    array = as_array(name, value)
    if isinstance(value, np.generic):
        literal = Tensor(View.of(array))
        literal.view.buffer.number = array.item()
        return literal
    if isinstance(value, tuple | list):
        return Constant(array).tensor()
    scope = current_scope()
    if scope is None or not isinstance(value, np.ndarray):
        raise captured_array(name)
    return scope.adopt(name, array)
