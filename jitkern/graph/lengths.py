"""Run-time sizes as users' functions see them, in `x.shape`."""

from __future__ import annotations

import operator as op
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any

import numpy as np

from jitkern.graph.checks import integer
from jitkern.graph.tensor import active_graph
from jitkern.runtime.sizes import Dim, Size, bounds

_LARGEST = 2**62  # the entry stub computes in 64 bits
_ON_SIZES = (op.add, op.sub, op.mul, op.floordiv, op.mod, op.lt, op.le, op.eq, op.neg, abs, bool)


def _operator(function: Callable[..., Any], swap: bool = False) -> Any:
    def method(self: Length, *others: Any) -> Any:
        if not all(isinstance(other, Number) for other in others):
            return NotImplemented  # so that Python asks the other operand, such as a traced array
        operands = (*others, self) if swap else (self, *others)
        if function in _ON_SIZES and all(isinstance(other, int) for other in others):
            result = function(*map(size_of, operands))
            if max(map(abs, bounds(result))) < _LARGEST:
                return length_of(result)
        return function(*_pinned(operands))

    return method


def _both_ways(function: Callable[..., Any]) -> tuple[Any, Any]:
    return _operator(function), _operator(function, swap=True)


class Length:
    """Acts as an int. Each call repeats its integer arithmetic and comparisons, and other uses pin it.

    It is no subclass of int, whose value C code would read unnoticed. Where C code refuses it, `jit` traces
    again with ints.
    """

    __class__ = int  # type: ignore[assignment]  # for `isinstance`

    def __init__(self, size: Size) -> None:
        self._size = size

    __add__, __radd__ = _both_ways(op.add)
    __sub__, __rsub__ = _both_ways(op.sub)
    __mul__, __rmul__ = _both_ways(op.mul)
    __floordiv__, __rfloordiv__ = _both_ways(op.floordiv)
    __mod__, __rmod__ = _both_ways(op.mod)
    __truediv__, __rtruediv__ = _both_ways(op.truediv)
    __pow__, __rpow__ = _both_ways(pow)
    __divmod__, __rdivmod__ = _both_ways(divmod)
    __lshift__, __rlshift__ = _both_ways(op.lshift)
    __rshift__, __rrshift__ = _both_ways(op.rshift)
    __and__, __rand__ = _both_ways(op.and_)
    __or__, __ror__ = _both_ways(op.or_)
    __xor__, __rxor__ = _both_ways(op.xor)
    __lt__, __gt__ = _both_ways(op.lt)
    __le__, __ge__ = _both_ways(op.le)
    __eq__, __neg__, __abs__ = _operator(op.eq), _operator(op.neg), _operator(abs)
    __pos__, __invert__, __round__ = _operator(op.pos), _operator(op.invert), _operator(round)
    __bool__, __hash__, __repr__ = _operator(bool), _operator(hash), _operator(repr)

    def __getattr__(self, name: str) -> Any:
        return getattr(int(self) if hasattr(int, name) else 0, name)  # a miss must not pin it

    def __index__(self) -> int:
        return int(self._size)

    def __format__(self, spec: str) -> str:
        return format(int(self), spec)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(int(self), dtype)

    # NumPy must see a Python int, which does not widen a float32 array as an int64 array would.

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return _call_pinned(getattr(ufunc, method), inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Sequence[Any], kwargs: Any) -> Any:
        return _call_pinned(function, args, kwargs)


def length_of(size: Dim | None) -> Any:
    """Return a size as a user's function gets it."""
    if not isinstance(size, Size):
        return size
    graph = active_graph.get()
    return int(size) if graph is None or graph.needs_ints else Length(size)


def size_of(value: Any) -> Any:
    """Return the size behind a length, and anything else as it is."""
    if type(value) is not Length:
        return value
    graph = active_graph.get()
    is_current = graph is not None and graph.sizes is value._size.sizes  # or it was kept from another trace
    return value._size if is_current else int(value)


def size_argument(name: str, value: Any, low: int | None = None) -> Dim:
    """Return an argument that must be an integer of at least `low`, and that may be a run-time size."""
    size = size_of(value)
    return size if isinstance(size, Size) and (low is None or size >= low) else integer(name, size, low)


def _pinned(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_pinned, value))
    return int(value) if type(value) is Length else value


def _call_pinned(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if any(hasattr(x, "tensor") and hasattr(x, "__array_ufunc__") for x in args):
        return NotImplemented  # a traced array takes lengths as they are
    return function(*_pinned(args), **{name: _pinned(value) for name, value in kwargs.items()})
