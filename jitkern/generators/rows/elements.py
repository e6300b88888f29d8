"""Arithmetic on bools and small integers, with several elements in each 32-bit lane."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from jitkern.vector import Builder, Vec


class Elements(NamedTuple):
    """Arithmetic on vectors whose lanes are full of one dtype."""

    b: Builder
    dtype: str
    size: int  # in bytes; beside 16-bit integers, bools are as wide

    @property
    def storage(self) -> str:
        """The dtype as which the elements widen."""
        return f"uint{8 * self.size}" if self.dtype == "bool" else self.dtype

    def full(self, value: int | Vec) -> Vec:
        """Return the low bits of a number, or of each lane, in every element."""
        low, ones = (0xFF, 0x01010101) if self.size == 1 else (0xFFFF, 0x00010001)
        if isinstance(value, int):
            return self.b.full((value & low) * ones, "int32")
        return self.b.derived(value, low, lambda: (value & low) * ones)

    def do(self, name: str, *operands: Vec) -> Vec:
        """Emit the instruction for "add", "sub", "min", "max" or the signed, saturating "subs"."""
        sign = "" if name in ("add", "sub", "subs") else "s" if self.dtype[0] == "i" else "u"
        return self.b.raw(f"vp{name}{sign}{'bw'[self.size - 1]}", *operands, like=operands[0])

    def truth(self, x: Vec) -> Vec:
        """Return 1 for each element that is not 0."""
        return self._replace(dtype="bool").do("min", x, self.full(1))

    def multiply(self, x: Vec, y: Vec) -> Vec:
        """Return the low bits of each product. Bytes have no instruction, so even and odd ones take turns."""
        even = self.b.raw("vpmullw", x, y, like=x)
        if self.size == 2:
            return even
        odd = self.b.raw("vpmullw", x.shift_right_logical(8) & 0x00FF00FF, y & 0xFF00FF00, like=x)
        return (even & 0x00FF00FF) | odd

    def _single(self, y: Vec) -> Vec:
        """Return in each lane, as unsigned, the number that all elements hold."""
        return self.b.derived(y, ("single", self.size), lambda: y.shift_right_logical(32 - 8 * self.size))

    def shift(self, x: Vec, y: Vec, move: Callable[[Vec, Vec], Vec]) -> Vec:
        """Shift whole lanes by the count that all elements hold, and clear the bits from neighbours."""
        count, ones = self._single(y), x.coerce(2 ** (8 * self.size) - 1)
        return move(x, count) & self.full(self.b.derived(count, move, lambda: move(ones, count)))

    def shift_signed(self, x: Vec, y: Vec) -> Vec:
        """Return x >> y, as the complement of the shifted complement where `x` is negative."""
        negative = self.do("max", self.do("min", x, self.full(0)), self.full(-1))
        return self.shift(x ^ negative, y, Vec.shift_right_logical) ^ negative

    def floor_divide(self, x: Vec, y: Vec) -> Vec:
        """Return x // y, for one divisor in all elements. Signs are handled as in `math.quick_division`."""
        b, spare = self.b, 32 - 8 * self.size
        if self.dtype[0] == "u":
            return self._quotient(x, self._single(y))
        sign, least = b.derived(y, "sign", lambda: (y >> 31, (y != 0).as_vec(4)))
        flipped = x ^ sign
        negative = self.do("max", self.do("min", self.do("subs", flipped, sign), self.full(0)), least)
        magnitude = b.derived(y, ("abs", spare), lambda: abs(y >> spare))
        return self._quotient(self.do("sub", flipped, sign) ^ negative, magnitude) ^ negative

    def _quotient(self, x: Vec, divisor: Vec) -> Vec:
        """Divide unsigned elements by the number that each lane holds, through its inverse."""
        b, words = self.b, Elements(self.b, "uint16", 2)
        floored = b.derived(divisor, "inverse", lambda: (65535 / divisor.astype("float32")).astype("int32"))
        inverse = words.full(floored)
        if self.size == 1:  # for bytes, one more makes up for what the inverse lacks
            halves = x & 0x00FF00FF, x.shift_right_logical(8) & 0x00FF00FF
            even, odd = (b.raw("vpmulhuw", half + 0x00010001, inverse, like=x) for half in halves)
            return even | odd << 8
        estimate = b.raw("vpmulhuw", x, inverse, like=x)  # too low by at most 1
        rest = words.do("sub", x, words.multiply(estimate, words.full(divisor)))
        limit = words.full(b.derived(divisor, "limit", lambda: divisor - 1))
        return words.do("add", estimate, words.truth(b.raw("vpsubusw", rest, limit, like=x)))


# By the names of the operations, each as a function of its last operand's `Elements` and the operands.
_BY_NAMES: dict[str, Callable[..., Vec]] = {
    "add": lambda t, x, y: t.do("add", x, y),
    "subtract": lambda t, x, y: t.do("sub", x, y),
    "multiply": Elements.multiply,
    "square": lambda t, x: t.multiply(x, x),
    "relu": lambda t, x: t.do("max", x, t.full(0)),
    "sign": lambda t, x: t.do("min", t.do("max", x, t.full(-1)), t.full(1)),
    "negative": lambda t, x: t.do("sub", t.full(0), x),
    "abs": lambda t, x: t.do("max", x, t.do("sub", t.full(0), x)),
    "minimum,fmin,clip above": lambda t, x, y: t.do("min", x, y),
    "maximum,fmax,clip below": lambda t, x, y: t.do("max", x, y),
    "bitwise_and,logical_and": lambda t, x, y: x & y,
    "bitwise_or,logical_or": lambda t, x, y: x | y,
    "bitwise_xor,logical_xor": lambda t, x, y: x ^ y,
    "invert,logical_not": lambda t, x: x ^ t.full(1 if t.dtype == "bool" else -1),
    "not_equal": lambda t, x, y: t.truth(x ^ y),
    "equal": lambda t, x, y: t.truth(x ^ y) ^ t.full(1),
    "less": lambda t, x, y: t.truth(t.do("max", x, y) ^ x),
    "greater": lambda t, x, y: t.truth(t.do("max", x, y) ^ y),
    "less_equal": lambda t, x, y: t.truth(t.do("max", x, y) ^ y) ^ t.full(1),
    "greater_equal": lambda t, x, y: t.truth(t.do("max", x, y) ^ x) ^ t.full(1),
    "where": lambda t, chosen, x, y: y ^ ((x ^ y) & t.do("sub", t.full(0), chosen)),
    "copy": lambda t, x: x,
}
# These need a second operand that is the same in all elements.
BY_A_NUMBER: dict[str, Callable[..., Vec]] = {
    "short floor_divide": Elements.floor_divide,
    "left_shift": partial(Elements.shift, move=Vec.__lshift__),
    "unsigned right_shift": partial(Elements.shift, move=Vec.shift_right_logical),
    "right_shift": Elements.shift_signed,
}
OPERATIONS = {name: function for names, function in _BY_NAMES.items() for name in names.split(",")}
