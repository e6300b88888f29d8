"""What the functions share: the layout of a float, polynomials, and sums without rounding error."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jitkern.vector import Vec, fma, fnma, lookup, raw_max, raw_min, where

LN2 = 0.6931471805599453
LOG2_E = 1.4426950408889634
Pieces = Mapping[tuple[str, int], tuple[float, Sequence[Sequence[float]]]]


class Layout(NamedTuple):
    """The constants of one floating-point format."""

    fraction_bits: int
    bias: int
    ln2: tuple[float, float]  # A short head, which any exponent multiplies exactly, and the rest.

    @property
    def rounder(self) -> float:
        """Adding this rounds a small number to a whole one, and leaves it in the low bits of the sum."""
        return 1.5 * 2.0**self.fraction_bits

    @property
    def underflow(self) -> int:
        """Two to the minus this rounds to zero, with a binade to spare."""
        return self.bias + self.fraction_bits + 1


_LAYOUTS = {
    "float32": Layout(23, 127, (0.693145751953125, 1.4286068203094173e-06)),
    "float64": Layout(52, 1023, (0.6931471803691238, 1.9082149292705877e-10)),
}


def layout(x: Vec) -> Layout:
    """The format of `x`'s elements."""
    return _LAYOUTS[x.dtype]


def full(value: float, like: Vec) -> Vec:
    """A constant with the dtype and lanes of `like`."""
    return like.b.full(value, like.dtype, like.lanes)


def bits_of(value: float, like: Vec) -> int:
    """The bit pattern of `value` in the dtype of `like`."""
    return int(np.array(value, like.dtype).view(f"i{like.itemsize}"))


def clamp(x: Vec, low: float, high: float) -> Vec:
    """`x` brought into [low, high]. NaN stays NaN."""
    return raw_min(high, raw_max(low, x))


def with_sign_of(magnitude: Vec, x: Vec) -> Vec:
    """`magnitude`, negated where the sign bit of `x` is set."""
    return magnitude ^ (x & -0.0)


def power_of_two(biased_exponent: Vec) -> Vec:
    """The float whose exponent field is the low bits of `biased_exponent`, a sum with `Layout.rounder`."""
    return (biased_exponent.as_int() << layout(biased_exponent).fraction_bits).as_float()


def polynomial(x: Vec, coefficients: Sequence[float], factor: float = 1.0) -> Vec:
    """`factor` times the polynomial in `x` of two or more coefficients, lowest power first."""
    coefficients = [factor * coefficient for coefficient in coefficients]
    if len(coefficients) > 9:
        # Taking the terms in pairs costs one more product, and halves a chain that would stall the processor.
        square, odd_one_out = x * x, len(coefficients) % 2
        total = full(coefficients[-1], x) if odd_one_out else fma(x, coefficients[-1], coefficients[-2])
        for i in reversed(range(2, len(coefficients) - 2 + odd_one_out, 2)):
            total = fma(total, square, fma(x, coefficients[i + 1], coefficients[i]))
        return fma(fma(total, x, coefficients[1]), x, coefficients[0])
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(total, x, coefficient)
    return total


def piecewise(x: Vec, tables: Pieces) -> tuple[Vec, Vec]:
    """A function of `x >= 0`, constant past its last piece, and `x` held within the pieces.

    There is one piece for each lane of a register, so that one shuffle fetches a coefficient.
    """
    width, pieces = tables[x.dtype, x.b.lanes(x.dtype)]
    x = raw_min((len(pieces) - 0.51) * width, x)
    index = fma(x, 1 / width, layout(x).rounder)
    offset = fnma(index - layout(x).rounder, width, x)
    *lower, highest = zip(*pieces, strict=True)
    total = lookup(highest, index.as_int(), x.dtype)
    for column in reversed(lower):
        total = fma(total, offset, lookup(column, index.as_int(), x.dtype))
    return total, x


def two_sum(x: Vec, y: Vec) -> tuple[Vec, Vec]:
    """The rounded sum and its rounding error."""
    total = x + y
    y_part = total - x
    return total, (x - (total - y_part)) + (y - y_part)


def add_carrying(total: Vec, carry: Vec, x: Vec) -> tuple[Vec, Vec]:
    """Add to a long sum. Return its new total, and the part that rounding has left out of that so far."""
    rounded, lost = two_sum(total, x)
    carry = carry + lost
    carry = where(carry.is_nan(), 0.0, carry)  # as it is once the sum is infinite
    total = rounded + carry
    return total, carry - (total - rounded)
