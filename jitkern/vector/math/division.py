"""Floored division and its remainder, as Python and NumPy define them."""

from collections.abc import Callable
from math import inf, nan

from jitkern.vector import Mask, Vec, fma, fnma, select, where
from jitkern.vector.dtypes import FLOAT, LAYOUTS
from jitkern.vector.math.common import bits_of, layout, unless, with_sign_of
from jitkern.vector.value import T


def _modulo(x: Vec, divisor: Vec) -> Vec:
    """The exact remainder of magnitudes whose quotient is a whole number that a float holds."""
    rest = fnma((x / divisor).floor(), divisor, x)
    return where(x < divisor, x, where(rest < 0.0, rest + divisor, rest))


def _truncated_remainder(x: Vec, y: Vec) -> tuple[Vec, Mask]:
    """C's exact `fmod`, and the lanes where the floored remainder is `y` more."""
    b, digits = x.b, layout(x).fraction_bits - 2
    divisor = where(y == 0.0, nan, abs(y))
    rest, limit = where(abs(x) == inf, nan, abs(x)), divisor * 2.0**digits

    def long_division() -> Vec:
        """Each round takes off the leading digits of a huge quotient."""
        left = b.var(rest)
        with b.while_(lambda: (left > limit).any()):
            shift = (left.exponent() - divisor.exponent() - digits).max(0.0)
            left.set(where(left > limit, _modulo(left, divisor.scalef(shift)), left))
        return left

    truncated = with_sign_of(_modulo(unless(rest > limit, rest, long_division), divisor), x)
    return truncated, (truncated != 0.0) & ((x ^ y).as_int() < 0)


def _divide_integers(x: Vec, y: Vec) -> tuple[Vec, Vec]:
    """The floored quotient and the remainder, both 0 where y is. Floats estimate it, and then its error."""
    floats, rounder = FLOAT[x.itemsize], LAYOUTS["float64"].rounder
    inverse = 1.0 / y.astype(floats)
    if x.b.avx512 or x.dtype == "int32":
        estimate = (x.astype(floats) * inverse).astype(x.dtype)
        correction = ((x - estimate * y).astype(floats) * inverse).round_to(x.dtype)
    else:
        # Both are small enough to be read off a sum with `rounder`. The first errs low, lest it overflow.
        estimate = fma(x.astype(floats), inverse * (2.0**-13 - 2.0**-53), rounder).as_int() << 13
        error = fma((x - estimate * y).astype(floats), inverse, rounder)
        correction = error.as_int() - bits_of(rounder, floats)
    quotient = estimate + correction
    rest = x - quotient * y
    wraps, defined = (rest != 0) & ((rest ^ y) < 0), y != 0
    quotient, rest = where(wraps, quotient - 1, quotient), where(wraps, rest + y, rest)
    return where(defined, quotient, 0), where(defined, rest, 0)


def _integer_result(x: Vec, y: Vec, which: int, divide: Callable[[Vec, Vec], tuple[Vec, Vec]]) -> Vec:
    """One result of `divide`. AVX2 must emulate its int64 steps, which small values can avoid."""
    b, rounder = x.b, LAYOUTS["float64"].rounder
    if b.avx512 or x.dtype == "int32":
        return divide(x, y)[which]
    result, bits = b.var(x), bits_of(rounder, "float64")
    with b.if_((((x + 2**50) | (y + 2**50)).shift_right_logical(51) > 0).any(), rare=True):
        result.set(divide(x, y)[which])
    with b.else_():
        dividend, divisor = ((each + bits).as_float() - rounder for each in (x, y))
        quotient = (dividend / divisor).floor()
        small = (quotient, fnma(quotient, divisor, dividend))[which]
        result.set(where(y == 0, 0, (small + rounder).as_int() - bits))
    return result


def _hoisted(y: Vec, make: Callable[[], T]) -> T:
    """`make()`, a function of `y` alone, computed outside the loops in which `y` stands still."""
    return y.b.derived(y, (make.__code__, y.dtype, y.lanes), make)


def _high_product(x: Vec, y: Vec) -> Vec:
    """The upper half of each unsigned product, from those of 32-bit words."""
    x_low, y_low = x.bitcast("int64"), y.bitcast("int64")
    x_high, y_high = x_low.shift_right_logical(32), _hoisted(y, lambda: y_low.shift_right_logical(32))
    low, high = x_low.apply("vpmuludq", y_low).shift_right_logical(32), x_high.apply("vpmuludq", y_high)
    if x.dtype == "int32":
        return (low | high & -(2**32)).bitcast("int32")
    middle = x_high.apply("vpmuludq", y_low) + low
    carry = (x_low.apply("vpmuludq", y_high) + (middle & (2**32 - 1))).shift_right_logical(32)
    return high + middle.shift_right_logical(32) + carry


def _multiplier(y: Vec) -> list[Vec]:
    """Granlund and Montgomery's multiplier and two shifts, for the unsigned divisor in lane 0."""
    b, bits = y.b, 8 * y.itemsize
    divisor = y.to_int() & (2**bits - 1)
    length = 64 - b.raw("lzcnt", divisor - 1, like=divisor)  # the logarithm, rounded up
    rest, digits = b.var(select(length < 64, b.int(1) << length, 0) - divisor), b.var(0)
    with b.loop(bits):  # a long division of rest * 2^bits
        is_zero = rest.below(divisor - rest)
        digits.set(digits * 2 + select(is_zero, 0, 1))
        rest.set(rest * 2 - select(is_zero, 0, divisor))
    first = length.min(1)
    return [y.coerce(each) for each in (digits + 1, first, select(divisor == 0, bits, length - first))]


def _unsigned_quotient(x: Vec, y: Vec) -> Vec:
    """x // y for unsigned bits, or 0 if y is. All lanes have one `y`, best the same throughout a loop."""
    multiplier, first, second = _hoisted(y, lambda: _multiplier(y))
    high = _high_product(x, multiplier)
    return (high + (x - high).shift_right_logical(first)).shift_right_logical(second)


def _signed_quotient(x: Vec, y: Vec) -> Vec:
    """The same for signed integers. A negative quotient is the complement of that of the complement."""
    top = 8 * x.itemsize - 1
    sign, magnitude = _hoisted(y, lambda: (y >> top, abs(y)))
    flipped = x ^ sign
    is_negative = (flipped < _hoisted(y, lambda: where(y == 0, 1 << top, sign))).as_vec(x.itemsize)
    return _unsigned_quotient((flipped - sign) ^ is_negative, magnitude) ^ is_negative


def _short_quotient(x: Vec, y: Vec) -> Vec:
    """x // y for integers of up to 16 bits, whose quotient float32 never rounds to the next whole number."""
    return where(y == 0, 0, (x.astype("float32") / y.astype("float32")).floor().astype("int32"))


_QUOTIENTS = {"short": _short_quotient, "signed": _signed_quotient, "unsigned": _unsigned_quotient}


def quick_division(kind: str, which: int, x: Vec, y: Vec) -> Vec:
    """Result `which` of divmod(x, y), for "short" integers, or "signed" or "unsigned" ones and one `y`."""

    def divide(x: Vec, y: Vec) -> tuple[Vec, Vec]:
        quotient = _QUOTIENTS[kind](x, y)
        return quotient, where(y == 0, 0, x - quotient * y)

    return _integer_result(x, y, which, divide) if kind == "signed" else divide(x, y)[which]


def remainder(x: Vec, y: Vec) -> Vec:
    """x % y, which has the sign of y."""
    if not x.is_float:
        return _integer_result(x, y, 1, _divide_integers)
    truncated, wraps = _truncated_remainder(x, y)
    return with_sign_of(abs(where(wraps, truncated + y, truncated)), y)


def floor_divide(x: Vec, y: Vec) -> Vec:
    """x // y, consistent with `remainder`."""
    if not x.is_float:
        return _integer_result(x, y, 0, _divide_integers)
    truncated, wraps = _truncated_remainder(x, y)
    quotient = (x - truncated) / y
    quotient = where(wraps, quotient - 1.0, quotient)
    whole = quotient.floor()
    whole = where(quotient - whole > 0.5, whole + 1.0, whole)
    return where(y == 0.0, x / y, with_sign_of(abs(whole), x ^ y))
