"""Exponentials and hyperbolic functions. Each writes x = n ln 2 + r and takes a polynomial in the small r."""

from __future__ import annotations

from functools import cache
from math import log2

from jitkern.vector import Vec, fma, fms, fnma, lookup, raw_max, where
from jitkern.vector.math import coefficients
from jitkern.vector.math.common import LN2, LOG2_E, bits_of, clamp, layout, polynomial, with_sign_of


def steps_per_octave(x: Vec) -> int:
    """How finely n is rounded. On AVX-512, one shuffle of two registers looks up the fraction of 2^n."""
    return 2 * x.b.lanes(x.dtype) if x.b.avx512 else 1


@cache
def _roots_of_two(steps: int) -> list[float]:
    return [2 ** (j / steps) for j in range(steps)]


@cache
def _corrections(steps: int, dtype: str) -> list[int]:
    """What to add to the bits of 1 + j / steps to make them those of 2^(j / steps)."""
    return [
        bits_of(root, dtype) - bits_of(1 + j / steps, dtype) for j, root in enumerate(_roots_of_two(steps))
    ]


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


def _series(x: Vec, steps: int, precise: bool = False) -> tuple[float, ...]:
    """The coefficients of e^r, for n in `steps`. `precise` adds a term in float32, whose fits are tight."""
    usual = (coefficients.EXP if steps == 1 else coefficients.NARROW_EXP)[x.dtype]
    if precise and x.dtype == "float32":
        return (1.0, *coefficients.EXPM1_OVER_X[x.dtype][: len(usual)])
    return usual


def split(
    x: Vec, headroom: int = 0, precise: bool = False, rough_r: bool = False
) -> tuple[Vec, Vec, tuple[float, ...]]:
    """`(power, r, series)` with e^x 2^headroom = power e^r, which must be normal, and the series of e^r.

    If `precise`, `power` is a power of two. With `rough_r`, r errs by less than a rounding of x would.
    """
    steps = 1 if precise else steps_per_octave(x)
    n, r, biased = _reduce(x, headroom, steps)
    power = biased << (layout(x).fraction_bits - int(log2(steps)))
    if steps > 1:  # That is 2^floor(n) (1 + j / steps), whose fraction a table corrects.
        bits = biased.as_int()
        power = (power.as_int() + lookup(_corrections(steps, x.dtype), bits, bits.dtype)).as_float()
    return power, fnma(n, LN2, x) if rough_r else r, _series(x, steps, precise)


def _clamp_to_exp_range(x: Vec) -> Vec:
    """`x`, held just past where exp(x) underflows and exp(x) / 2 overflows."""
    return clamp(x, -layout(x).underflow * LN2, (layout(x).bias + 3) * LN2)


def combine(n: Vec, r: Vec, biased: Vec, precise: bool = False) -> Vec:
    """2^n e^r, where `biased` has n in its low bits, in `steps_per_octave`."""
    steps = steps_per_octave(r)
    series = _series(r, steps, precise)
    if steps == 1:
        return polynomial(r, series).scalef(n, moderate=True)
    root = lookup(_roots_of_two(steps), biased.as_int(), r.dtype)
    near_one = fma(root * r, polynomial(r, series[1:]), root)
    # Far out of range, r is anything. The usual series has an even degree and stays positive, so once it is
    # kept finite, n alone decides the result. The AVX-512 instruction takes any n, and rounds it down.
    return near_one.min(4.0).scalef(n)


def exp(x: Vec) -> Vec:
    """e^x."""
    return combine(*_reduce(x if x.b.avx512 else _clamp_to_exp_range(x), steps=steps_per_octave(x)))


def exp_nonpositive(x: Vec, precise: bool = False, rough_r: bool = False) -> Vec:
    """e^x for x <= 0, -inf and NaN, with the options of `split`. It is exactly 1 at 0."""
    power, r, series = split(raw_max(vanishing_point(x), x), subnormal_headroom(x), precise, rough_r)
    return polynomial(r, series, 2.0 ** -subnormal_headroom(x)) * power


def exp_below_maximum(x: Vec) -> Vec:
    """`exp_nonpositive` of a difference, whose own rounding outweighs that of one word of ln 2."""
    return exp_nonpositive(x, rough_r=True)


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
    inverse = ((bits_of(2.0**8, x.dtype) - half_power.as_int()) + bits_of(1.0, x.dtype)).as_float()  # 2^(9-n)
    doubled = polynomial(r, coefficients.EXPM1_OVER_X[x.dtype], 2.0)
    return fms(r, doubled, fms(inverse, 2.0**-8, 2.0)) * half_power


def tanh(x: Vec) -> Vec:
    """The hyperbolic tangent of x = n ln 2 / 2 + r.

    With s = r + r / tanh(r), the addition formula gives ((2^n - 1) s / 2 + r) / ((2^n + 1) s / 2 - r).
    """
    form = layout(x)
    limit = (form.fraction_bits + 5) * LN2 / 2
    x = clamp(x, -limit, limit)
    rounder = form.rounder + form.bias - 1
    biased = fma(x, 2 * LOG2_E, rounder)
    # One word of ln 2 is enough: the slope of tanh falls faster than n grows.
    r = fnma(biased - rounder, LN2 / 2, x)
    square = r * r
    s = fma(square, polynomial(square, coefficients.X_OVER_TANH[x.dtype][1:]), r) + 1.0
    half_power = biased << form.fraction_bits
    return fnma(0.5 - half_power, s, r) / fms(half_power + 0.5, s, r)  # This order keeps the sign of -0.


def _half_exponentials(x: Vec) -> tuple[Vec, Vec]:
    """e^|x| / 2 and e^-|x| / 2."""
    n, r, _ = _reduce(_clamp_to_exp_range(abs(x)))
    rising = polynomial(r, _series(x, 1, precise=True), 0.5).scalef(n, moderate=True)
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
