"""Floored division and its remainder, as Python and NumPy define them."""

from math import inf, nan

from jitkern.vector import Mask, Vec, fnma, where
from jitkern.vector.dtypes import FLOAT
from jitkern.vector.math.common import layout, unless, with_sign_of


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


def remainder(x: Vec, y: Vec) -> Vec:
    """x % y, which has the sign of y."""
    if not x.is_float:
        return _divide_integers(x, y)[1]
    truncated, wraps = _truncated_remainder(x, y)
    return with_sign_of(abs(where(wraps, truncated + y, truncated)), y)


def floor_divide(x: Vec, y: Vec) -> Vec:
    """x // y, consistent with `remainder`."""
    if not x.is_float:
        return _divide_integers(x, y)[0]
    truncated, wraps = _truncated_remainder(x, y)
    quotient = (x - truncated) / y
    quotient = where(wraps, quotient - 1.0, quotient)
    whole = quotient.floor()
    whole = where(quotient - whole > 0.5, whole + 1.0, whole)
    return where(y == 0.0, x / y, with_sign_of(abs(whole), x ^ y))
