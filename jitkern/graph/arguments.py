"""Takes a call's arguments apart: the pattern that a plan is made for, and the operands that it runs on."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitkern import lazy
from jitkern.graph.arrays import as_array, convert, is_readable, readable_copy
from jitkern.graph.closures import StandIn, stand_in_for
from jitkern.graph.constant import Constant
from jitkern.graph.lengths import size_of
from jitkern.graph.tensor import Tensor, current_graph, is_past_64_bits, number
from jitkern.graph.users import captured_array, current_scope, on_tensors
from jitkern.runtime.patterns import ArrayOperand, Container, Fixed, NumberOperand, Pattern, Same
from jitkern.runtime.sizes import Size
from jitkern.runtime.views import Array, View, dtype_name

# How a parameter is read.
OPERAND = "operand"  # an array or a number
OPTIONAL = "optional"  # the same, or None
SEQUENCE = "sequence"  # a list or tuple of operands
TREE = "tree"  # nested tuples, lists and dicts of operands, strings and None
IDENTITY = "identity"  # one particular object, which selects a plan
STATIC = "static"  # anything hashable, which selects a plan

_NUMBERS: dict[type, str] = {float: "float64", int: "int64", bool: "bool"} | {
    kind: kind.__name__ for kind in (np.float32, np.float64, np.int32, np.int64)
}
_PLAIN_TYPES = {np.ndarray, np.memmap, type(None), str, Constant, *_NUMBERS} - {int}


class Operand(NamedTuple):
    """An array, or a number as an array without axes."""

    name: str
    array: Array
    original: Array | None = None  # what `array` is a readable copy of

    @property
    def passed(self) -> Array:
        """The caller's own memory."""
        return self.array if self.original is None else self.original


def plain(name: str, value: Any, role: str) -> Any:
    """Return an argument in a form that the entry stub can read: the very same object, if it has one."""
    if role == STATIC and isinstance(value, np.ndarray):
        return value.tolist()
    if type(value) in _PLAIN_TYPES or role == IDENTITY:
        return value
    if role not in (OPERAND, OPTIONAL):
        if _holds_items(value, role):
            return _plain_items(name, value, OPERAND if role == SEQUENCE else role)
        if role != SEQUENCE and callable(value) and not isinstance(value, type):
            return stand_in_for(value)
        if role == STATIC or (role == TREE and isinstance(value, type | np.dtype)):
            return value
    if not isinstance(value, (Constant, str, int, float)):
        return convert(name, value)
    if isinstance(value, int):
        return int(value)
    return value if isinstance(value, Constant | str) else float(value)


def _plain_items(name: str, value: Any, role: str) -> Any:
    keys, items = (list(value), value.values()) if isinstance(value, dict) else (range(len(value)), value)
    new = [plain(f"{name}[{key!r}]", item, role) for key, item in zip(keys, items, strict=True)]
    is_other_dict = isinstance(value, dict) and type(value) is not dict
    if is_other_dict or not all(map(operator.is_, new, items)):
        return _like(type(value), keys, new)
    return value


def read(name: str, value: Any, role: str, operands: list[Operand]) -> Pattern:
    """Return the pattern of a plain argument, and add its operands to the list."""
    if _holds_items(value, role):
        inner = OPERAND if role == SEQUENCE else role
        return container(value, lambda key, item: read(f"{name}[{key!r}]", item, inner, operands))
    if role == IDENTITY or isinstance(value, Constant) or (role in (STATIC, TREE) and callable(value)):
        return Same(value)
    if role == STATIC or (value is None and role == OPTIONAL) or (role == TREE and _is_label(value)):
        if not isinstance(value, Hashable):
            raise TypeError(f"{name} selects a specialization, so it must be hashable: {value!r}")
        return Fixed(type(value), value, repr(value) if isinstance(value, float) else "")
    if is_past_64_bits(value):  # no operand could hold it
        return Fixed(int, value)
    if type(value) in _NUMBERS:
        dtype = "uint64" if type(value) is int and value >= 2**63 else _NUMBERS[type(value)]
        operands.append(Operand(name, np.array(value, dtype)))
        return NumberOperand(type(value), dtype, weak=not isinstance(value, np.generic))
    array = as_array(name, value)
    if is_readable(array):
        operands.append(Operand(name, array))
    else:
        operands.append(Operand(name, readable_copy(array), array))
    return ArrayOperand(type(operands[-1].array), dtype_name(array.dtype), array.ndim)


def _holds_items(value: Any, role: str) -> bool:
    if isinstance(value, dict):
        return role in (STATIC, TREE)
    return isinstance(value, tuple | list) and role in (STATIC, TREE, SEQUENCE)


def _is_label(value: Any) -> bool:
    return value is None or isinstance(value, str | np.dtype)


def container(value: Any, read: Callable[[Any, Any], Pattern]) -> Container:
    """Return the pattern of a tuple, list or dict, given how to read each key's item."""
    if isinstance(value, dict):
        keys = tuple(Fixed(type(key), key) for key in value)
        return Container(type(value), tuple(read(key, item) for key, item in value.items()), keys)
    return Container(type(value), tuple(read(key, item) for key, item in enumerate(value)))


def arranger(pattern: Pattern, positions: Iterator[int] | None = None) -> Callable[[Sequence[Any]], Any]:
    """Return a function from operands to the value of this pattern that holds them. Warm calls use it."""
    positions = positions or itertools.count()
    if isinstance(pattern, Fixed | Same):
        return lambda _: pattern.value.tensor() if isinstance(pattern.value, Constant) else pattern.value
    if not isinstance(pattern, Container):
        return operator.itemgetter(next(positions))
    parts, kind = [arranger(item, positions) for item in pattern.items], pattern.kind
    if issubclass(kind, dict):
        entries = [(key.value, part) for key, part in zip(pattern.keys, parts, strict=True)]
        return lambda operands: {key: part(operands) for key, part in entries}
    make: Callable[[list[Any]], Any] = getattr(kind, "_make", kind)
    return lambda operands: make([part(operands) for part in parts])


def map_tree(function: Callable[[Any], Any], value: Any) -> Any:
    """Return nested tuples, lists and dicts with `function` applied to what they hold."""
    if isinstance(value, dict):
        return _like(type(value), list(value), [map_tree(function, item) for item in value.values()])
    if isinstance(value, tuple | list):
        return _like(type(value), [], [map_tree(function, item) for item in value])
    return function(value)


def _like(kind: Any, keys: Sequence[Any], items: list[Any]) -> Any:
    if issubclass(kind, dict):
        return dict(zip(keys, items, strict=True))
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def lift(name: str, value: Any, role: str = OPERAND) -> Any:
    """Return an argument of a call inside a trace, with its operands as tensors."""
    if role == STATIC:
        return on_tensors(value.function if isinstance(value, StandIn) else value)
    if isinstance(value, Tensor):
        return value
    if role == TREE:
        return map_tree(lambda x: x if _is_label(x) or callable(x) else lift(name, x), value)
    if role == SEQUENCE and isinstance(value, tuple | list):
        return [lift(name, item) for item in value]
    if value is None and role == OPTIONAL:
        return None
    if hasattr(value, "tensor"):  # a constant, or a traced array
        return value.tensor()
    if isinstance(value, int | float | Size) and not isinstance(value, np.generic):
        return number(size_of(value))
    if isinstance(value, tuple | list) and _holds_traced_numbers(value):
        return lazy.load("jitkern.trace.numpy_api.copies").stack(value)
    array = as_array(name, value)
    scope = current_scope()
    if isinstance(value, np.generic):
        if scope is not None:
            scope.adopt(name, np.array(value))  # it may be an element, or a statistic, of a captured array
        literal = Tensor(View.of(array))
        literal.view.buffer.number = array.item()
        return literal
    if isinstance(value, tuple | list):
        return Constant(array).tensor()
    if scope is None or not isinstance(value, np.ndarray):
        raise captured_array(name)
    scope.adopt(name, array)
    return Constant(array).tensor()


def _holds_traced_numbers(value: Any) -> bool:
    """Tell whether a list has traced numbers. Traced arrays stay out, as an update of them would be lost."""
    items: list[Any] = []
    map_tree(items.append, value)
    views = [lift("an item", x).view for x in items if isinstance(x, Tensor) or hasattr(x, "tensor")]
    are_numbers = (x.buffer in current_graph().numbers or not (x.ndim or x.buffer.is_argument) for x in views)
    return bool(views) and all(are_numbers)
