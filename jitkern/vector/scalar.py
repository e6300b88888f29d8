"""64-bit integers and pointers, and the conditions that branches test."""

from __future__ import annotations

import operator
from collections.abc import Callable
from operator import eq, ge, gt, le, lt, ne
from typing import TYPE_CHECKING, NoReturn, Union

from jitkern.vector.ir import Instruction, Operand, Target, View, fits_32_bits
from jitkern.vector.value import Ordered, Relation, reflected

if TYPE_CHECKING:
    from jitkern.vector.builder import Builder

IntLike = Union["Int", int]  # or anything with `__index__`

# x86 condition codes; "b" and "ae" are unsigned.
_CODES: dict[Relation, str] = {eq: "e", ne: "ne", lt: "l", le: "le", gt: "g", ge: "ge"}
_OPPOSITES = {"e": "ne", "l": "ge", "le": "g", "b": "ae"}
_OPPOSITES |= {opposite: code for code, opposite in _OPPOSITES.items()}


def known(value: IntLike) -> int | None:
    """Return the number that `value` is, if that is known while generating."""
    if not isinstance(value, Int):
        return operator.index(value)
    origin = value.view.virtual.origin
    return origin if isinstance(origin, int) else None


def _power_of_two(value: IntLike) -> int | None:
    """Return log2 of a value that is known to be a power of two."""
    number = known(value)
    return number.bit_length() - 1 if number and number > 0 and number.bit_count() == 1 else None


class Int(Ordered["Condition"]):
    """A signed 64-bit integer or a pointer. Operators mean what Python's do, and wrap on overflow."""

    def coerce(self, other: IntLike) -> Int:
        """Return `other` as an Int."""
        return self.b.int(other)

    def _operand(self, other: IntLike) -> Operand:
        number = known(other)
        return number if number is not None and fits_32_bits(number) else self.coerce(other).view

    def _tied(self, mnemonic: str, other: IntLike, fold: Callable[[int, int], int]) -> Int:
        mine, theirs = known(self), known(other)
        if mine is not None and theirs is not None:
            return self.b.int(fold(mine, theirs))
        source = self._operand(other)
        in_register = isinstance(source, View)
        commutes = in_register and mnemonic != "sub"
        result = self.b.emit(
            mnemonic, "r64", self, source, form="tied", memory=in_register, commutes=commutes
        )
        return Int(self.b, result)

    def _shift(self, mnemonic: str, count: IntLike, fold: Callable[[int, int], int]) -> Int:
        number = known(count)
        if number is None:
            return Int(self.b, self.b.emit(mnemonic + "x", "r64", self, self.coerce(count)))
        return self._tied(mnemonic, number, fold) if number else self + 0

    def __add__(self, other: IntLike) -> Int:
        mine, theirs = known(self), known(other)
        if mine is not None:
            return self.coerce(other) + mine if theirs is None else self.b.int(mine + theirs)
        if theirs == 0 and not self.view.virtual.mutable:
            return self
        if theirs is not None and fits_32_bits(theirs):
            return Int(self.b, self.b.address_of(self.view, theirs))
        return Int(self.b, self.b.address_of(self.view, 0, self.coerce(other).view))

    def __sub__(self, other: IntLike) -> Int:
        number = known(other)
        return self._tied("sub", other, operator.sub) if number is None else self + -number

    def __mul__(self, other: IntLike) -> Int:
        mine, theirs, shift = known(self), known(other), _power_of_two(other)
        if mine is not None and theirs is None:
            return self.coerce(other) * mine
        if theirs == 0:
            return self.b.int(0)
        if shift is not None:
            return self << shift
        if mine is None and theirs is not None and fits_32_bits(theirs):
            return Int(self.b, self.b.emit("imul", "r64", self, theirs, memory=True))
        return self._tied("imul", other, operator.mul)

    def __floordiv__(self, other: IntLike) -> Int:
        return self.divmod(other)[0]

    def __mod__(self, other: IntLike) -> Int:
        return self.divmod(other)[1]

    def divmod(self, other: IntLike) -> tuple[Int, Int]:
        """Return `self // other` and `self % other` from one division. `other` must not be 0."""
        number, divisor = known(other), self.coerce(other)
        if number == 0:
            raise ZeroDivisionError("division of an Int by zero")
        if number is not None and (mine := known(self)) is not None:
            return self.b.int(mine // number), self.b.int(mine % number)
        if (shift := _power_of_two(other)) is not None:
            return self >> shift, self & (2**shift - 1)
        quotient = Int(self.b, self.b.emit("idiv", "r64", self, divisor, form="divide"))
        rest = self - quotient * divisor
        # The processor truncates, where Python floors: -1 if they differ, else 0.
        positive = number is not None and number > 0
        step = rest >> 63 if positive else select(rest == 0, 0, (rest ^ divisor) >> 63)
        return quotient + step, rest + (step & divisor)

    def __and__(self, other: IntLike) -> Int:
        return self._tied("and", other, operator.and_)

    def __or__(self, other: IntLike) -> Int:
        return self._tied("or", other, operator.or_)

    def __xor__(self, other: IntLike) -> Int:
        return self._tied("xor", other, operator.xor)

    def __lshift__(self, count: IntLike) -> Int:
        return self._shift("shl", count, operator.lshift)

    def __rshift__(self, count: IntLike) -> Int:
        return self._shift("sar", count, operator.rshift)

    def shift_right_logical(self, count: IntLike) -> Int:
        """Shift right, bringing in zeros."""
        return self._shift("shr", count, lambda number, by: number % 2**64 >> by)

    def __neg__(self) -> Int:
        return 0 - self

    def __invert__(self) -> Int:
        return self ^ -1

    __radd__, __rmul__, __rand__, __ror__, __rxor__ = __add__, __mul__, __and__, __or__, __xor__
    __rsub__, __rfloordiv__, __rmod__ = reflected(__sub__), reflected(__floordiv__), reflected(__mod__)
    __rlshift__, __rrshift__ = reflected(__lshift__), reflected(__rshift__)

    def min(self, other: IntLike) -> Int:
        """Return the smaller of the two."""
        return select(self > other, other, self)

    def max(self, other: IntLike) -> Int:
        """Return the larger of the two."""
        return select(self < other, other, self)

    def compare(self, relation: Relation, other: IntLike) -> Condition:
        mine, theirs = known(self), known(other)
        if mine is not None and theirs is not None:
            return Settled(self.b, relation(mine, theirs))
        return Test(self.b, "cmp", self.view, self._operand(other), _CODES[relation])

    def below(self, limit: IntLike) -> Condition:
        """Test `0 <= self < limit` with one unsigned comparison."""
        return Test(self.b, "cmp", self.view, self._operand(limit), "b")

    def not_below(self, limit: IntLike) -> Condition:
        """Test that `self` is negative or at least `limit`."""
        return ~self.below(limit)

    def has_bit(self, bit: int) -> Condition:
        """Test one of the low 31 bits."""
        return Test(self.b, "test", self.view, 1 << bit, "ne")


class Condition:
    """A truth that the kernel finds at run time. Combine with `&`, `|` and `~`."""

    b: Builder

    def jump(self, target: Target) -> None:
        """Go to `target` if the condition holds."""
        raise NotImplementedError

    def choose(self, if_true: Int, if_false: Int) -> Int:
        """Return one of two values, without a branch."""
        raise NotImplementedError

    def __invert__(self) -> Condition:
        raise NotImplementedError

    def __and__(self, other: Condition | bool) -> Condition:
        return Pair(self, self.b.condition(other), both=True)

    def __or__(self, other: Condition | bool) -> Condition:
        return Pair(self, self.b.condition(other), both=False)

    __rand__, __ror__ = __and__, __or__

    def __bool__(self) -> NoReturn:
        raise TypeError("a condition is not known while generating: use b.if_ or select, and & | ~")


class Test(Condition):
    """An instruction that sets the flags, emitted where they are needed, and an x86 condition code."""

    def __init__(self, b: Builder, mnemonic: str, left: View, right: Operand, code: str) -> None:
        self.b, self.mnemonic, self.left, self.right, self.code = b, mnemonic, left, right, code
        self.assignments = self._count_assignments()

    def _count_assignments(self) -> int:
        return sum(len(side.virtual.writers) for side in (self.left, self.right) if isinstance(side, View))

    def _set_flags(self) -> None:
        if self._count_assignments() != self.assignments:
            raise ValueError("a variable was set between a comparison and its use: compare again")
        self.b.effect(self.mnemonic, self.left, self.right, memory=1 if self.mnemonic == "cmp" else -1)

    def jump(self, target: Target) -> None:
        self._set_flags()
        self.b.append(Instruction("j" + self.code, "jump", target=target))

    def choose(self, if_true: Int, if_false: Int) -> Int:
        self._set_flags()
        chosen = self.b.emit("cmov" + self.code, "r64", if_false, if_true, form="tied", memory=True)
        return Int(self.b, chosen)

    def __invert__(self) -> Condition:
        opposite = Test(self.b, self.mnemonic, self.left, self.right, _OPPOSITES[self.code])
        opposite.assignments = self.assignments
        return opposite


class Pair(Condition):
    """Both of two conditions, or either."""

    def __init__(self, first: Condition, second: Condition, both: bool) -> None:
        self.b, self.first, self.second, self.both = first.b, first, second, both

    def jump(self, target: Target) -> None:
        if self.both:
            with self.b.if_(self.first):
                self.second.jump(target)
        else:
            self.first.jump(target)
            self.second.jump(target)

    def choose(self, if_true: Int, if_false: Int) -> Int:
        by_second = self.second.choose(if_true, if_false)
        return self.first.choose(by_second, if_false) if self.both else self.first.choose(if_true, by_second)

    def __invert__(self) -> Condition:
        return Pair(~self.first, ~self.second, not self.both)


class Settled(Condition):
    """A Python bool that stands for a condition."""

    def __init__(self, b: Builder, holds: bool) -> None:
        self.b, self.holds = b, holds

    def jump(self, target: Target) -> None:
        if self.holds:
            self.b.append(Instruction("jmp", "jump", target=target))

    def choose(self, if_true: Int, if_false: Int) -> Int:
        return (if_true if self.holds else if_false) + 0

    def __invert__(self) -> Condition:
        return Settled(self.b, not self.holds)


def select(condition: Condition | bool, if_true: IntLike, if_false: IntLike) -> Int:
    """Return one of two integers, without a branch."""
    owners = [each.b for each in (condition, if_true, if_false) if isinstance(each, Condition | Int)]
    if not owners:
        raise TypeError("select needs a Condition or an Int among its operands")
    b = owners[0]
    return b.condition(condition).choose(b.int(if_true), b.int(if_false))
