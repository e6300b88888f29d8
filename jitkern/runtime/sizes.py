"""Sizes that are read at run time, so that one plan serves every row count.

A `Size` stands in for an int while a call is planned. It knows its value in this call, remembers how it was
computed, and notes each question asked of it. The entry stub reuses the plan for any call that would have
given the same answers. Anything that needs a real int, such as `range` or a code key, pins the value.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, cast, overload

ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.floordiv,
    "min": min,
    "max": max,
}


class Sizes:
    """The run-time sizes of one plan, and the facts about them that the plan relies on."""

    def __init__(self) -> None:
        self.facts: dict[tuple[object, ...], tuple[str, Dim, Dim]] = {}
        self._known: dict[tuple[object, ...], Dim] = {}

    def symbol(self, value: int, low: int = 0, high: int = 2**62) -> Size:
        """Return a size between bounds that something else supplies: an array's header, or a loop."""
        return Size(self, value, (low, high))

    def like(self, value: int) -> Size:
        """Return a symbol for values of this magnitude. Choices of speed follow today's, so it has bounds."""
        magnitude = 8 ** ((value.bit_length() - 1) // 3)
        return self.symbol(value, max(magnitude, 2), 8 * magnitude - 1)

    def compute(self, operation: str, left: Dim, right: Dim) -> Dim:
        """Return the result of an operation. The same computation gives the same object."""
        key = (operation, _identity(left), _identity(right))
        if key not in self._known:
            function = ARITHMETIC[operation]
            # Each operation is monotonic in each operand, so its extremes are at their bounds. A divisor is
            # known to be positive.
            seconds = [max(x, 1) for x in bounds(right)] if operation == "divide" else bounds(right)
            corners = [function(first, second) for first in bounds(left) for second in seconds]
            value, span = function(now(left), now(right)), (min(corners), max(corners))
            self._known[key] = (
                value if span[0] == span[1] else Size(self, value, span, operation, (left, right))
            )
        return self._known[key]

    def rely_on(self, relation: str, left: Dim, right: Dim) -> None:
        """Note that "equal", "unequal", "at_most" or "less" must hold whenever the plan is reused."""
        self.facts[relation, _identity(left), _identity(right)] = (relation, left, right)


class Size:
    """An integer that may differ the next time the plan runs."""

    __slots__ = ("bounds", "operands", "operation", "pinned", "sizes", "value")
    __array_ufunc__ = None  # a NumPy integer on the left defers to us

    def __init__(
        self,
        sizes: Sizes,
        value: int,
        bounds: tuple[int, int],
        operation: str = "",
        operands: tuple[Dim, ...] = (),
    ) -> None:
        self.sizes = sizes
        self.value = value
        self.bounds = bounds  # questions that these answer need no fact
        self.operation = operation
        self.operands = operands
        self.pinned = False

    def __index__(self) -> int:
        self.pinned = True
        self.sizes.rely_on("equal", self, self.value)
        return self.value

    def __add__(self, other: Dim) -> Dim:
        return _combine("add", self, other)

    def __sub__(self, other: Dim) -> Dim:
        return _combine("subtract", self, other)

    def __rsub__(self, other: Dim) -> Dim:
        return _combine("subtract", other, self)

    def __mul__(self, other: Dim) -> Dim:
        return _combine("multiply", self, other)

    def __floordiv__(self, other: Dim) -> Dim:
        return _combine("divide", self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _combine("divide", other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __truediv__(self, other: float | Size) -> float:
        return int(self) / float(other)

    def __rtruediv__(self, other: float) -> float:
        return other / int(self)

    def __neg__(self) -> Dim:
        return 0 - self

    def __abs__(self) -> Dim:
        return larger(self, -self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Size | int):
            return isinstance(other, float) and int(self) == other
        left, right = _settled(self), _settled(other)
        equal = now(left) == now(right)
        is_open = isinstance(left, Size) or isinstance(right, Size)
        if is_open and left is not right and _may_reach(left, right) and _may_reach(right, left):
            self.sizes.rely_on("equal" if equal else "unequal", left, right)
        return equal

    def __le__(self, other: Dim) -> bool:
        return _at_most(self, other)

    def __ge__(self, other: Dim) -> bool:
        return _at_most(other, self)

    def __lt__(self, other: Dim) -> bool:
        return not _at_most(other, self)

    def __gt__(self, other: Dim) -> bool:
        return not _at_most(self, other)

    def __bool__(self) -> bool:
        return self != 0

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return repr(self.value)

    __radd__ = __add__
    __rmul__ = __mul__


Dim: TypeAlias = int | Size
Shape: TypeAlias = tuple[Dim, ...]


def now(size: Dim) -> int:
    """Return the value in this call without relying on it: for messages, and choices of speed alone."""
    return size.value if isinstance(size, Size) else size


def bounds(size: Dim) -> tuple[int, int]:
    """Return the least and the greatest value that a size can have."""
    return size.bounds if isinstance(size, Size) else (size, size)


def smaller(left: Dim, right: Dim) -> Dim:
    """Return the minimum. Unlike `min`, this does not rely on which one it is."""
    return _combine("min", left, right)


def larger(left: Dim, right: Dim) -> Dim:
    """Return the maximum. Unlike `max`, this does not rely on which one it is."""
    return _combine("max", left, right)


@overload
def ceil_div(size: int, divisor: int) -> int: ...
@overload
def ceil_div(size: Dim, divisor: Dim) -> Dim: ...
def ceil_div(size: Dim, divisor: Dim) -> Dim:
    """Return how many groups of `divisor` hold `size`."""
    return (size + (divisor - 1)) // divisor


@overload
def round_up(size: int, multiple: int) -> int: ...
@overload
def round_up(size: Dim, multiple: Dim) -> Dim: ...
def round_up(size: Dim, multiple: Dim) -> Dim:
    """Return the least multiple that is at least `size`."""
    return ceil_div(size, multiple) * multiple


def next_power_of_two(count: int) -> int:
    """Return the least power of two that is at least a positive `count`."""
    return 1 << (count - 1).bit_length()


def product(sizes: Iterable[Dim]) -> Dim:
    """Return the number of elements of a shape."""
    result: Dim = math.prod(sizes)
    return result


def _identity(size: Dim) -> object:
    return (id(size),) if isinstance(size, Size) else size


def _may_reach(size: Dim, other: Dim) -> bool:
    return bounds(size)[1] >= bounds(other)[0]


def _settled(size: Any) -> Dim:
    if isinstance(size, Size):
        return size.value if size.pinned else size
    return operator.index(size)


def _combine(operation: str, left: Any, right: Any) -> Dim:
    """Apply an operation of `ARITHMETIC`. A result that cannot vary is a plain number."""
    if isinstance(left, float) or isinstance(right, float):
        return ARITHMETIC[operation](*(int(x) if isinstance(x, Size) else x for x in (left, right)))
    if not (hasattr(left, "__index__") and hasattr(right, "__index__")):
        return cast(Dim, NotImplemented)  # so that Python asks the other operand, such as a tensor
    return _combine_integers(operation, _settled(left), _settled(right))


def _combine_integers(operation: str, left: Dim, right: Dim) -> Dim:
    if operation in ("add", "multiply") and not isinstance(left, Size):
        left, right = right, left
    symbolic = left if isinstance(left, Size) else right
    if not isinstance(symbolic, Size):
        return ARITHMETIC[operation](now(left), now(right))
    if isinstance(right, int):
        if (operation, right) in (("add", 0), ("subtract", 0), ("multiply", 1), ("divide", 1)):
            return left
        if (operation, right) == ("multiply", 0):
            return 0
        # Constant factors combine, so that a length which is reshaped there and back is the same size again.
        inner, factor = symbolic.operands if symbolic.operation == "multiply" else (symbolic, None)
        if isinstance(factor, int) and operation == "multiply":
            return inner * (factor * right)
        if isinstance(factor, int) and operation == "divide" and right > 0 and factor % right == 0:
            return inner * (factor // right)
    if operation == "divide" and right <= 0:  # the stub divides by positive numbers only
        return int(left) // int(right)
    if operation in ("min", "max"):
        for low, high in ((left, right), (right, left)):
            if bounds(low)[1] <= bounds(high)[0]:
                return low if operation == "min" else high
    return symbolic.sizes.compute(operation, left, right)


def _at_most(left: Any, right: Any) -> bool:
    if isinstance(left, float) or isinstance(right, float):
        return float(left) <= float(right)
    left, right = _settled(left), _settled(right)
    holds = now(left) <= now(right)
    symbolic = left if isinstance(left, Size) else right
    could_differ = bounds(left)[1] > bounds(right)[0] if holds else _may_reach(right, left)
    if isinstance(symbolic, Size) and left is not right and could_differ:
        symbolic.sizes.rely_on(*(("at_most", left, right) if holds else ("less", right, left)))
    return holds
