"""Floored division and its remainder, as Python and NumPy define them."""

from math import inf, nan

from jitkern.vector import Mask, Vec, fnma, where
from jitkern.vector.dtypes import FLOAT, LAYOUTS
from jitkern.vector.math.common import bits_of, layout, unless, with_sign_of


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
    floats = FLOAT[x.itemsize]
    inverse = 1.0 / y.astype(floats)
    estimate = (x.astype(floats) * inverse).astype(x.dtype)
    rest = x - estimate * y
    correction = (rest.astype(floats) * inverse).round_to(x.dtype)
    quotient, rest = estimate + correction, rest - correction * y
    wraps, defined = (rest != 0) & ((rest ^ y) < 0), y != 0
    quotient, rest = where(wraps, quotient - 1, quotient), where(wraps, rest + y, rest)
    return where(defined, quotient, 0), where(defined, rest, 0)


def _integer_result(x: Vec, y: Vec, which: int) -> Vec:
    """One result of `_divide_integers`. AVX2 must emulate its int64 steps, which small values can avoid."""
    if x.b.avx512 or x.dtype == "int32":
        return _divide_integers(x, y)[which]
    rounder = LAYOUTS["float64"].rounder
    bits = bits_of(rounder, "float64")
    dividend, divisor = ((each + bits).as_float() - rounder for each in (x, y))
    quotient = (dividend / divisor).floor()
    result = (quotient, fnma(quotient, divisor, dividend))[which]
    is_large = ((x + 2**50) | (y + 2**50)).shift_right_logical(51) > 0
    quick = where(y == 0, 0, (result + rounder).as_int() - bits)
    return unless(is_large, quick, lambda: _divide_integers(x, y)[which])


def remainder(x: Vec, y: Vec) -> Vec:
    """x % y, which has the sign of y."""
    if not x.is_float:
        return _integer_result(x, y, 1)
    truncated, wraps = _truncated_remainder(x, y)
    return with_sign_of(abs(where(wraps, truncated + y, truncated)), y)


def floor_divide(x: Vec, y: Vec) -> Vec:
    """x // y, consistent with `remainder`."""
    if not x.is_float:
        return _integer_result(x, y, 0)
    truncated, wraps = _truncated_remainder(x, y)
    quotient = (x - truncated) / y
    quotient = where(wraps, quotient - 1.0, quotient)
    whole = quotient.floor()
    whole = where(quotient - whole > 0.5, whole + 1.0, whole)
    return where(y == 0.0, x / y, with_sign_of(abs(whole), x ^ y))
