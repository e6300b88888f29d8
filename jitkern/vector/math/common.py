"""What the functions share: the layout of a float, polynomials, and sums without rounding error."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from jitkern.vector import Mask, Vec, fma, fnma, lookup, raw_max, raw_min, where
from jitkern.vector.dtypes import LAYOUTS, Layout, encode

LN2 = 0.6931471805599453
LOG2_E = 1.4426950408889634
Series = Mapping[str, Sequence[float]]  # coefficients by dtype
Pieces = Mapping[tuple[str, int], tuple[float, Sequence[Sequence[float]]]]


def layout(x: Vec) -> Layout:
    """The format of `x`'s elements."""
    return LAYOUTS[x.dtype]


def bits_of(value: float, dtype: str) -> int:
    """The bit pattern of a float that is not negative."""
    return int.from_bytes(encode([value], dtype), "little")


def clamp(x: Vec, low: float, high: float) -> Vec:
    """`x` brought into [low, high]. NaN stays NaN."""
    return raw_min(high, raw_max(low, x))


def with_sign_of(magnitude: Vec, x: Vec) -> Vec:
    """`magnitude`, negated where the sign bit of `x` is set."""
    if x.b.avx512:  # the same in one instruction, whose immediate is the truth table
        mnemonic = "vpternlog" + x.as_int().suffix
        return x.b.raw(mnemonic, magnitude, x, x.coerce(-0.0), 0x78, like=magnitude, tied=True)
    return magnitude ^ (x & -0.0)


def unless(unusual: Mask, quick: Vec, careful: Callable[[], Vec]) -> Vec:
    """`quick`, except in the `unusual` lanes. `careful()` runs only if there are any."""
    result = quick.b.var(quick)
    with quick.b.if_(unusual.any(), rare=True):
        result.set(where(unusual, careful(), result))
    return result


def polynomial(x: Vec, coefficients: Sequence[float], factor: float = 1.0) -> Vec:
    """`factor` times the polynomial in `x` of two or more coefficients, lowest power first."""
    coefficients = [factor * coefficient for coefficient in coefficients]
    if len(coefficients) > 9:
        # Taking the terms in pairs costs one more product, and halves a chain that would stall the processor.
        square, odd_one_out = x * x, len(coefficients) % 2
        total = x.coerce(coefficients[-1]) if odd_one_out else fma(x, coefficients[-1], coefficients[-2])
        for i in reversed(range(2, len(coefficients) - 2 + odd_one_out, 2)):
            total = fma(total, square, fma(x, coefficients[i + 1], coefficients[i]))
        return fma(fma(total, x, coefficients[1]), x, coefficients[0])
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(total, x, coefficient)
    return total


def odd_polynomial(x: Vec, square: Vec, series: Series) -> Vec:
    """x times a polynomial in its `square` that starts with 1. The large term is added last."""
    return fma(x * square, polynomial(square, series[x.dtype][1:]), x)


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
