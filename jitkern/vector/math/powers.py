"""Powers and roots."""

from __future__ import annotations

from math import inf, nan

from jitkern.vector import Mask, Vec, fma, fms, fnma, lookup, where
from jitkern.vector.math import coefficients, exponential, logarithm
from jitkern.vector.math.common import LN2, LOG2_E, bits_of, layout, polynomial, unless, with_sign_of

# 2 / ln 2, as a float32 and the rest
_SLOPE, _SLOPE_REST = 2.885390043258667, 3.851925982253235e-08


def _long_log2(x: Vec) -> tuple[Vec, Vec, Vec]:
    """log2(x) as a sum of three ever smaller floats, since `power` multiplies its error many times over."""
    rounder = layout(x).rounder / 8
    e, m = logarithm.split(x)
    # With c the nearest multiple of 1/8, log m = log c + 2 atanh(s), where s = (m - c) / (m + c).
    biased = m + rounder
    c = biased - rounder
    gap, total = m - c, m + c
    s = gap / total
    head, rest = (lookup(table, biased.as_int(), x.dtype) for table in coefficients.LOG2_OF_EIGHTHS)
    head = head + e
    first = fma(s, _SLOPE, head)
    residual = fnma(s, gap, fnma(s, c + c, gap))
    rounding_errors = fma(residual, _SLOPE / total, fma(s, _SLOPE, head - first))
    series = [_SLOPE_REST, *(2 * LOG2_E / k for k in range(3, 7 if x.dtype == "float32" else 15, 2))]
    return first, fma(s, polynomial(s * s, series), rest), rounding_errors


def power(x: Vec, y: Vec) -> Vec:
    """x^y, with the special cases of C's `pow`."""
    form = layout(x)
    first, second, third = _long_log2(abs(x))
    rounder = form.rounder / exponential.steps_per_octave(x)
    biased = fma(y, first + second, rounder)
    n = biased - rounder
    r = fma(y, second + third, fms(y, first, n)) * LN2
    quick = exponential.combine(n, r, biased, precise=True)

    def careful() -> Vec:
        magnitude = where(abs(n) <= form.underflow, quick, _saturated_power(abs(x), y))
        is_whole = y.floor() == y
        is_odd = is_whole & ((y * 0.5).floor() != y * 0.5)
        signed = where(is_odd, with_sign_of(magnitude, x), magnitude)
        return where((x < 0.0) & (x > -inf) & ~is_whole, nan, signed)

    out_of_range = abs(n).as_int() > bits_of(form.underflow, x.dtype)  # As an integer, NaN is large too.
    return unless(out_of_range | (x < 0.0), quick, careful)


def _saturated_power(x: Vec, y: Vec) -> Vec:
    """x^y for x >= 0, where y log x is huge or NaN."""
    limit = where((x > 1.0) ^ (y > 0.0), 0.0, inf)
    return where((x == 1.0) | (y == 0.0), 1.0, where(x.is_nan() | y.is_nan(), nan, limit))


def integer_power(x: Vec, y: Vec) -> Vec:
    """x^y for integers with y >= 0, by repeated squaring. It wraps around."""
    result, square, bits = (x.b.var(each) for each in (x.coerce(1), x, y))
    with x.b.while_(lambda: (bits != 0).any()):
        result.set(where(bits & 1 != 0, result * square, result))
        square.set(square * square)
        bits.set(bits.shift_right_logical(1))
    return result


def rsqrt(x: Vec) -> Vec:
    """1 / sqrt(x): the processor's estimate y, times the series of (1 - e)^(-1/2) in e = 1 - x y^2."""
    # AVX2 has an estimate for float32 alone, so it serves only within that dtype's range.
    seed = x if x.b.avx512 else x.astype("float32")
    y = seed.rsqrt_estimate().astype(x.dtype)
    terms = (layout(x).fraction_bits - 1) // x.b.estimate_bits(seed.dtype)
    e = fnma(x * y, y, 1.0)
    series = (1 / 2, 3 / 8, 5 / 16, 35 / 128)[:terms]
    quick = fma(y * e, polynomial(e, series) if terms > 1 else series[0], y)
    unusual = logarithm.is_unusual(x, margin=2 + layout(x).bias - layout(seed).bias)
    return unless(unusual, quick, lambda: 1.0 / x.sqrt())


def cbrt(x: Vec) -> Vec:
    """The cube root of x = 2^(3 n + k) m: an estimate to half the digits, and one step of Newton's method."""
    e = x.exponent()
    n = (e * (1 / 3)).round()
    up, down = 2 ** (1 / 3), 2 ** (-1 / 3)
    for_k = polynomial(fnma(n, 3.0, e), [1.0, (up - down) / 2, (up + down) / 2 - 1])  # k is -1, 0 or 1
    for_m = polynomial(x.mantissa() - 1.0, coefficients.ROUGH_CBRT_1P[x.dtype])
    root = with_sign_of((for_k * for_m).scalef(n, moderate=True), x)
    root = fma(x / (root * root) - root, 1 / 3, root)
    return where(x + x == x, x, root)  # zeros and infinities


def hypot(x: Vec, y: Vec) -> Vec:
    """sqrt(x^2 + y^2)."""
    squares = fma(x, x, y * y)
    unusual = logarithm.is_unusual(squares, margin=layout(x).fraction_bits + 2)
    return unless(unusual, squares.sqrt(), lambda: _scaled_hypot(abs(x), abs(y), squares > 1.0))


def _scaled_hypot(x: Vec, y: Vec, is_large: Mask) -> Vec:
    """`hypot` of magnitudes whose squares would overflow or underflow."""
    shift = 2.0 ** (layout(x).bias * 3 // 4)
    scale = where(is_large, 1 / shift, shift)
    scaled_x, scaled_y = x * scale, y * scale
    length = fma(scaled_x, scaled_x, scaled_y * scaled_y).sqrt() * where(is_large, shift, 1 / shift)
    return where((x == inf) | (y == inf), inf, length)
