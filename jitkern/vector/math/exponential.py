"""Exponentials and hyperbolic functions. Each writes x = n ln 2 + r and takes a polynomial in the small r."""

from __future__ import annotations

from jitkern.vector import Vec, fma, fms, fnma, lookup, raw_max, where
from jitkern.vector.math import coefficients
from jitkern.vector.math.common import (
    LN2,
    LOG2_E,
    bits_of,
    clamp,
    layout,
    polynomial,
    power_of_two,
    with_sign_of,
)

# 2^(j / 16). AVX-512 reads this with one shuffle, which replaces two terms in float32 and five in float64.
_SIXTEENTHS = [2 ** (j / 16) for j in range(16)]


def subnormal_headroom(x: Vec) -> int:
    """How many binades too high to build a power of two that may be subnormal. A product brings it down."""
    return layout(x).fraction_bits + 16


def vanishing_point(x: Vec) -> float:
    """Where a power with that headroom is exactly 0. Stopping here spares a slow underflow."""
    return -(layout(x).bias + subnormal_headroom(x)) * LN2


def _reduce(x: Vec, headroom: int = 0, steps: int = 1) -> tuple[Vec, Vec, Vec]:
    """`(n, r, biased)` with x = n ln 2 + r, where n is a multiple of 1 / steps.

    The low bits of `biased` hold n + headroom as a biased exponent, in fixed point.
    """
    form = layout(x)
    rounder = form.rounder / steps + form.bias + headroom
    biased = fma(x, LOG2_E, rounder)
    n = biased - rounder
    return n, fnma(n, form.ln2[1], fnma(n, form.ln2[0], x)), biased


def exp_series(x: Vec, precise: bool = False) -> tuple[float, ...]:
    """The coefficients of e^r for |r| <= ln 2 / 2; `precise` leaves room for further steps' errors."""
    if precise and x.dtype == "float32":
        return (1.0, *coefficients.EXPM1_OVER_X[x.dtype])
    return coefficients.EXP[x.dtype]


def split(x: Vec, headroom: int = 0, precise: bool = False) -> tuple[Vec, Vec, tuple[float, ...]]:
    """`(power, r, series)` with e^x 2^headroom = power e^r, which must be normal, and the series of e^r.

    If `precise`, `power` is a power of two.
    """
    if precise or x.dtype == "float32" or not x.b.avx512:
        _, r, biased = _reduce(x, headroom)
        return power_of_two(biased), r, exp_series(x, precise)
    _, r, biased = _reduce(x, headroom, steps=16)
    return _power_in_sixteenths(biased), r, coefficients.NARROW_EXP[x.dtype]


def _power_in_sixteenths(biased: Vec) -> Vec:
    """2^n. Shifted into place, `biased` is 2^floor(n) (1 + j / 16), whose fraction a table corrects."""
    bits = biased.as_int()
    corrections = [bits_of(root, biased) - bits_of(1 + j / 16, biased) for j, root in enumerate(_SIXTEENTHS)]
    return ((bits << (layout(biased).fraction_bits - 4)) + lookup(corrections, bits, bits.dtype)).as_float()


def _clamp_to_exp_range(x: Vec) -> Vec:
    """`x`, held just past where exp(x) underflows and exp(x) / 2 overflows."""
    return clamp(x, -layout(x).underflow * LN2, (layout(x).bias + 3) * LN2)


def steps_per_octave(x: Vec) -> int:
    """How finely `combine` wants its n rounded."""
    return len(_SIXTEENTHS) if x.b.avx512 else 1


def combine(n: Vec, r: Vec, biased: Vec) -> Vec:
    """2^n e^r, where `biased` has n in its low bits, in `steps_per_octave`."""
    if steps_per_octave(r) == 1:
        return polynomial(r, exp_series(r)).scalef(n, moderate=True)
    root = lookup(_SIXTEENTHS, biased.as_int(), r.dtype)
    near_one = fma(root * r, polynomial(r, coefficients.NARROW_EXP[r.dtype][1:]), root)
    return near_one.scalef(n)  # The AVX-512 instruction rounds n down.


def exp(x: Vec) -> Vec:
    """e^x."""
    return combine(*_reduce(_clamp_to_exp_range(x), steps=steps_per_octave(x)))


def exp_nonpositive(x: Vec, precise: bool = False) -> Vec:
    """e^x for x <= 0, -inf and NaN, in fewer instructions than `exp`. It is exactly 1 at 0."""
    power, r, series = split(raw_max(vanishing_point(x), x), subnormal_headroom(x), precise)
    return polynomial(r, series, 2.0 ** -subnormal_headroom(x)) * power


def exp_below_maximum(x: Vec) -> Vec:
    """`exp_nonpositive` of a difference, whose own rounding outweighs that of one word of ln 2."""
    x, headroom, steps = raw_max(vanishing_point(x), x), subnormal_headroom(x), steps_per_octave(x)
    n, _, biased = _reduce(x, headroom, steps)
    r, scale = fnma(n, LN2, x), 2.0**-headroom
    if steps == 1:
        return polynomial(r, exp_series(x), scale) * power_of_two(biased)
    return polynomial(r, coefficients.NARROW_EXP[x.dtype], scale) * _power_in_sixteenths(biased)


def exp2(x: Vec) -> Vec:
    """2^x."""
    x = clamp(x, -layout(x).underflow, layout(x).bias + 2)
    n = x.round()
    return polynomial(x - n, coefficients.EXP2[x.dtype]).scalef(n, moderate=True)


def expm1(x: Vec) -> Vec:
    """e^x - 1."""
    form = layout(x)
    x = clamp(x, -(form.fraction_bits + 3) * LN2, (form.bias + 1.25) * LN2)
    half_power, r, _ = split(x, headroom=-1, precise=True)
    # The result is 2^(n-1) (2 expm1(r) - (2^(1-n) - 2)), in which no factor overflows before the product.
    inverse = ((bits_of(2.0**8, x) - half_power.as_int()) + bits_of(1.0, x)).as_float()  # 2^(9-n)
    doubled = polynomial(r, coefficients.EXPM1_OVER_X[x.dtype], 2.0)
    return fms(r, doubled, fms(inverse, 2.0**-8, 2.0)) * half_power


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
    n, r, _ = _reduce(_clamp_to_exp_range(abs(x)))
    rising = polynomial(r, exp_series(x, precise=True), 0.5).scalef(n, moderate=True)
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
