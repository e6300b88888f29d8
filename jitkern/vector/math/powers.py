"""Powers and roots."""

from __future__ import annotations

from math import inf, nan

from jitkern.vector import Vec, fma, fms, fnma, lookup, where
from jitkern.vector.math import coefficients, exponential, logarithm
from jitkern.vector.math.common import LOG2_E, full, layout, polynomial, with_sign_of


def _long_log(x: Vec) -> tuple[Vec, Vec, Vec]:
    """log(x) as a sum of three ever smaller floats, since `power` multiplies its error many times over."""
    form = layout(x)
    e, m = logarithm.split(x, lowest=0.71875)
    # With c the nearest multiple of 1/8, log m = log c + 2 atanh(s), where s = (m - c) / (m + c).
    biased = m + form.rounder / 8
    c = biased - form.rounder / 8
    gap, total = m - c, m + c
    s = gap / total
    head, rest = (
        fma(e, ln2_word, lookup(table, biased.as_int(), x.dtype))
        for ln2_word, table in zip(form.ln2, coefficients.LOG_OF_EIGHTHS, strict=True)
    )
    square = s * s
    series = [2 / k for k in range(3, 7 if x.dtype == "float32" else 15, 2)]
    first = fma(s, 2.0, head)
    residual = fnma(s, gap, fnma(s, c + c, gap))
    rounding_errors = fma(residual, 2.0 / total, fma(s, 2.0, head - first))
    return first, fma(s * square, polynomial(square, series), rest), rounding_errors


def power(x: Vec, y: Vec) -> Vec:
    """x^y, with the special cases of C's `pow`."""
    b, form = x.b, layout(x)
    first, second, third = _long_log(abs(x))
    rounder = form.rounder / exponential.steps_per_octave(x)
    biased = fma(y * LOG2_E, first + second, rounder)
    n, product = biased - rounder, y * first
    rest = fma(y, second + third, fms(y, first, product))
    r = fnma(n, form.ln2[0], product) + fnma(n, form.ln2[1], rest)
    result = b.var(exponential.combine(n, r, biased))
    in_range = abs(n) <= form.underflow
    with b.if_(~(in_range & (x >= 0.0)).all(), rare=True):
        magnitude = where(in_range, result, _saturated_power(abs(x), y))
        is_whole = y.floor() == y
        is_odd = is_whole & ((y * 0.5).floor() != y * 0.5)
        signed = where(is_odd, with_sign_of(magnitude, x), magnitude)
        result.set(where((x < 0.0) & (x > -inf) & ~is_whole, nan, signed))
    return result


def _saturated_power(x: Vec, y: Vec) -> Vec:
    """x^y for x >= 0, where y log x is huge or NaN."""
    limit = where((x > 1.0) ^ (y > 0.0), 0.0, full(inf, x))
    return where((x == 1.0) | (y == 0.0), 1.0, where(x.is_nan() | y.is_nan(), nan, limit))


def rsqrt(x: Vec) -> Vec:
    """1 / sqrt(x): the processor's estimate y, times the series of (1 - e)^(-1/2) in e = 1 - x y^2."""
    b = x.b
    y = x.rsqrt_estimate()
    terms = (layout(x).fraction_bits - 1) // b.estimate_bits(x.dtype)
    if not terms:
        return y
    e = fnma(x * y, y, 1.0)
    series = (1 / 2, 3 / 8, 5 / 16)[:terms]
    result = b.var(fma(y * e, polynomial(e, series) if terms > 1 else series[0], y))
    unusual = logarithm.is_unusual(x)
    with b.if_(unusual.any(), rare=True):
        result.set(where(unusual, 1.0 / x.sqrt(), result))
    return result


def cbrt(x: Vec) -> Vec:
    """The cube root: an estimate through the logarithm, and one step of Newton's method."""
    a = abs(x)
    root = exponential.exp2(logarithm.log2(a) * (1 / 3))
    root = fma(a / (root * root) - root, 1 / 3, root)
    return where((a > 0.0) & (a < inf), with_sign_of(root, x), x)


def hypot(x: Vec, y: Vec) -> Vec:
    """sqrt(x^2 + y^2), scaled so that the squares neither overflow nor underflow."""
    x, y = abs(x), abs(y)
    larger = x.max(y)
    edge, shift = 2.0 ** (layout(x).bias // 3), 2.0 ** (layout(x).bias * 3 // 4)
    scale = where(larger > edge, 1 / shift, where(larger < 1 / edge, shift, full(1.0, x)))
    scaled_x, scaled_y = x * scale, y * scale
    length = fma(scaled_x, scaled_x, scaled_y * scaled_y).sqrt() / scale
    return where((x == inf) | (y == inf), inf, length)
