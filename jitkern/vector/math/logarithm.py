"""Logarithms. Each writes x = 2^e m with m near 1, and uses log m = 2 atanh((m - 1) / (m + 1))."""

from __future__ import annotations

from math import inf, nan

from jitkern.vector import Mask, Vec, fma, fms, fnma, where
from jitkern.vector.math import coefficients
from jitkern.vector.math.common import LN2, LOG2_E, Series, bits_of, layout, polynomial, unless, with_sign_of
from jitkern.vector.math.exponential import exp_nonpositive

_LOWEST = 0.75  # m is from this to twice as much


def is_unusual(x: Vec, margin: int = 1) -> Mask:
    """Where `x` is negative or within `margin` of an end of the exponent field: by default, not normal."""
    edge = margin << layout(x).fraction_bits
    return x.as_int() + edge < 2 * edge  # The sum wraps the top of the range below zero.


def _split_normal(x: Vec) -> tuple[Vec, Vec]:
    """`split` for a positive normal `x`. For any other, the results are finite."""
    form = layout(x)
    lowest = bits_of(_LOWEST, x.dtype)
    moved = x.as_int() + (bits_of(1.0, x.dtype) - lowest)
    field = moved.shift_right_logical(form.fraction_bits).as_float() | form.rounder
    fraction = moved & ((1 << form.fraction_bits) - 1)
    return field - (form.rounder + form.bias), (fraction + lowest).as_float()


def split(x: Vec) -> tuple[Vec, Vec]:
    """`(e, m)` with x = 2^e m and m in [0.75, 1.5). Where the logarithm is infinite or NaN, so is `e`."""
    b = x.b
    if b.avx512:
        m = x.apply("vgetmant" + x.suffix, 0b1111)  # that interval, and NaN for a negative x
        return x.exponent() - m.exponent(), m
    e, m = (b.var(part) for part in _split_normal(x))
    unusual = is_unusual(x)
    with b.if_(unusual.any(), rare=True):
        shift = layout(x).fraction_bits
        scaled_e, scaled_m = _split_normal(x * 2.0**shift)
        special = where(x == 0.0, -inf, where(x < 0.0, nan, x))
        e.set(where(unusual, where((x > 0.0) & (x < inf), scaled_e - shift, special), e))
        m.set(where(unusual, scaled_m, m))
    return e, m


def log(x: Vec) -> Vec:
    """The natural logarithm."""
    e, m = split(x)
    s = (m - 1.0) / (m + 1.0)
    return fma(s, polynomial(s * s, coefficients.ATANH_OVER_X[x.dtype], 2.0), e * LN2)


def log2(x: Vec) -> Vec:
    """The logarithm to base 2, exact at powers of two."""
    e, m = split(x)
    return fma(_log1p_near_zero(m - 1.0), LOG2_E, e)


def log10(x: Vec) -> Vec:
    """The logarithm to base 10."""
    e, m = split(x)
    head = 0.301025390625  # Of log10(2); any exponent multiplies it exactly.
    return fma(e, head, fma(_log1p_near_zero(m - 1.0), 0.4342944819032518, e * 4.605038981195214e-06))


def _log1p_near_zero(f: Vec, series: Series = coefficients.ATANH_OVER_X) -> Vec:
    """log(1 + f) as f less a correction, so that the division's error hardly counts."""
    s = f / (f + 2.0)
    square = s * s
    tail = polynomial(square, series[f.dtype][1:], 2.0)
    return fnma(s, fnma(square, tail, f), f)


def log1p(x: Vec) -> Vec:
    """log(1 + x)."""
    form = layout(x)
    rounded = x + 1.0
    # The scale is 2^-e, for the e that `split` would find.
    fraction = (1 << form.fraction_bits) - 1
    mirror = bits_of(1.0, x.dtype) + bits_of(_LOWEST, x.dtype) + fraction
    scale = (mirror - rounded.as_int()).as_float() & ~fraction
    minus_e = scale.shift_right_logical(form.fraction_bits) | form.rounder
    f = fms(x, scale, 1.0 - scale)  # This is m - 1, with the low bits of x that rounding 1 + x has lost.
    s = f / fma(f, 0.5, 1.0)  # Twice the usual s, which would drop the last bit of a subnormal.
    series = [c / 4**i for i, c in enumerate(coefficients.ATANH_OVER_X[x.dtype])]
    quick = fnma(minus_e - (form.rounder + form.bias), LN2, s * polynomial(s * s, series))
    return unless(is_unusual(rounded, margin=8), quick, lambda: log(rounded))


def log1p_exp_nonpositive(x: Vec) -> Vec:
    """log(1 + e^x) for x <= 0."""
    return _log1p_near_zero(exp_nonpositive(x, precise=True), coefficients.WIDE_ATANH_OVER_X)


def logaddexp(x: Vec, y: Vec) -> Vec:
    """log(e^x + e^y)."""
    gap = where(x == y, 0.0, -abs(x - y))  # Equal infinities have no difference.
    return x.max(y) + log1p_exp_nonpositive(gap)


def _log1p_or_log_of_double(argument: Vec, x: Vec) -> Vec:
    """log1p(argument), which tends to log(2 x); that form serves where the argument would overflow."""
    huge = x > 2.0**32
    return log1p(where(huge, x - 1.0, argument)) + where(huge, LN2, 0.0)


def arcsinh(x: Vec) -> Vec:
    """The inverse hyperbolic sine."""
    a = abs(x)
    return with_sign_of(_log1p_or_log_of_double(fma(a, a / (1.0 + fma(a, a, 1.0).sqrt()), a), a), x)


def arccosh(x: Vec) -> Vec:
    """The inverse hyperbolic cosine."""
    t = where(x < 1.0, nan, x - 1.0)
    return _log1p_or_log_of_double(t + fma(t, t, t + t).sqrt(), x)


def arctanh(x: Vec) -> Vec:
    """The inverse hyperbolic tangent."""
    a = abs(x)
    return with_sign_of(0.5 * log1p((a + a) / (1.0 - a)), x)
