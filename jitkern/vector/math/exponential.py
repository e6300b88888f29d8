"""Exponentials and hyperbolic functions. Each writes x = n ln 2 + r and takes a polynomial in the small r."""

from __future__ import annotations

from jitkern.vector import Vec, fma, fms, fnma, raw_max, where
from jitkern.vector.math import coefficients
from jitkern.vector.math.common import LN2, LOG2_E, clamp, layout, polynomial, power_of_two, with_sign_of

# A power of two that would be subnormal is built this many binades too high, and brought down by a product.
HEADROOM = 64


def split(x: Vec, headroom: int = 0) -> tuple[Vec, Vec, Vec]:
    """`(n, r, 2^(n + headroom))` with x = n ln 2 + r. The power is right only where it is a normal number."""
    rounder = layout(x).rounder + layout(x).bias + headroom
    biased = fma(x, LOG2_E, rounder)
    n = biased - rounder
    head, rest = layout(x).ln2
    return n, fnma(n, rest, fnma(n, head, x)), power_of_two(biased)


def exp_series(x: Vec, factor: float = 1.0, precise: bool = False) -> list[float]:
    """The coefficients of `factor * exp(r)`; if `precise`, with room for the errors of further steps."""
    series = coefficients.EXP[x.dtype]
    if precise and x.dtype == "float32":
        series = (1.0, *coefficients.EXPM1_OVER_X[x.dtype])
    return [factor * coefficient for coefficient in series]


def clamp_to_exp_range(x: Vec) -> Vec:
    """`x`, held just past where exp(x) underflows and exp(x) / 2 overflows."""
    return clamp(x, -layout(x).underflow * LN2, (layout(x).bias + 3) * LN2)


def exp(x: Vec) -> Vec:
    """e^x."""
    n, r, _ = split(clamp_to_exp_range(x))
    return polynomial(r, exp_series(x)).scalef(n, moderate=True)


def exp_nonpositive(x: Vec, precise: bool = False) -> Vec:
    """e^x for x <= 0, -inf and NaN, in fewer instructions than `exp`. It is exactly 1 at 0."""
    _, r, power = split(raw_max(-layout(x).underflow * LN2, x), HEADROOM)
    return polynomial(r, exp_series(x, 2.0**-HEADROOM, precise)) * power


def exp2(x: Vec) -> Vec:
    """2^x."""
    x = clamp(x, -layout(x).underflow, layout(x).bias + 2)
    n = x.round()
    return polynomial(x - n, coefficients.EXP2[x.dtype]).scalef(n, moderate=True)


def expm1(x: Vec) -> Vec:
    """e^x - 1."""
    form = layout(x)
    _, r, half_power = split(clamp(x, -(form.fraction_bits + 3) * LN2, (form.bias + 1.25) * LN2), -1)
    # The result is 2^(n-1) (2 expm1(r) - (2^(1-n) - 2)), in which no factor overflows before the product.
    inverse = (
        ((2 * form.bias + 8) << form.fraction_bits) - 2 ** (8 * x.itemsize) - half_power.as_int()
    ).as_float()
    doubled = [2 * coefficient for coefficient in coefficients.EXPM1_OVER_X[x.dtype]]
    return fms(r, polynomial(r, doubled), fms(inverse, 2.0**-8, 2.0)) * half_power


def tanh(x: Vec) -> Vec:
    """The hyperbolic tangent, by the addition formula for x = n ln 2 / 2 + r."""
    form = layout(x)
    limit = (form.fraction_bits + 5) * LN2 / 2
    x = clamp(x, -limit, limit)
    biased = fma(x, 2 * LOG2_E, form.rounder + form.bias)
    # One word of ln 2 is enough: the slope of tanh falls faster than n grows.
    r = fnma(biased - (form.rounder + form.bias), LN2 / 2, x)
    t = r * polynomial(r * r, coefficients.TANH_OVER_X[x.dtype])
    power = power_of_two(biased)
    plus, minus = 1.0 + power, 1.0 - power
    return fms(plus, t, minus) / fnma(minus, t, plus)


def _half_exponentials(x: Vec) -> tuple[Vec, Vec]:
    """e^|x| / 2 and e^-|x| / 2."""
    n, r, _ = split(clamp_to_exp_range(abs(x)))
    rising = polynomial(r, exp_series(x, 0.5, precise=True)).scalef(n, moderate=True)
    return rising, 0.25 / rising


def sinh(x: Vec) -> Vec:
    """The hyperbolic sine."""
    rising, falling = _half_exponentials(x)
    near_zero = x * polynomial(x * x, coefficients.SINH_OVER_X[x.dtype])
    return where(abs(x) < 1.0, near_zero, with_sign_of(rising - falling, x))


def cosh(x: Vec) -> Vec:
    """The hyperbolic cosine."""
    rising, falling = _half_exponentials(x)
    return rising + falling
