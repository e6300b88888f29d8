"""Circular functions and their inverses."""

from __future__ import annotations

from math import pi

from jitkern.vector import Mask, Vec, fma, fms, fnma, lookup, where
from jitkern.vector.math import coefficients
from jitkern.vector.math.common import layout, odd_polynomial, two_sum, with_sign_of

# Pi as a sum of three floats, and the largest argument for which those are enough.
_PI_WORDS = {
    "float32": (3.1415927410125732, -8.742277657347586e-08, -3.4302490200117637e-15),
    "float64": (pi, 1.2246467991473532e-16, -2.9947698097183397e-33),
}
_MODERATE = {"float32": 2.0**20, "float64": 2.0**36}
# The first 1,280 bits of 1 / pi after the point.
_INVERSE_PI_BITS = 1280
_INVERSE_PI = int(
    "517cc1b727220a94fe13abe8fa9a6ee06db14acc9e21c820ff28b1d5ef5de2b0db92371d2126e970"
    "0324977504e8c90e7f0ef58e5894d39f74411afa975da24274ce38135a2fbf209cc8eb1cc1a99cfa"
    "4e422fc5defc941d8ffc4bffef02cc07f79788c5ad05368fb69b3f6793e584dba7a31fb34f2ff516"
    "ba93dd63f5f2f8bd9e839cfbc529497535fdafd88fc6ae842b0198237e3db5d5f867de104d7a1b0e",
    16,
)


def _inverse_pi_digits(width: int, count: int) -> list[float]:
    """1 / pi in base 2^width."""
    return [float(_INVERSE_PI >> (_INVERSE_PI_BITS - width * (i + 1)) & (2**width - 1)) for i in range(count)]


def _reduce_huge(x: Vec, parts: int, phase: float) -> tuple[Vec, Vec]:
    """`_reduce` for any large x, after Payne and Hanek. Of the count, only the parity is kept."""
    b, form = x.b, layout(x)
    width = form.fraction_bits + 1
    digits = _inverse_pi_digits(width, form.bias // width + 5)
    # Leading digits of 1 / pi give x even products, which change nothing. The next five decide the result.
    skipped = ((x.exponent() - (width - 0.5)) * (1 / width)).floor().max(0.0)
    index = b.var((skipped + form.rounder).as_int())
    scaled = b.var(x.scalef(skipped * -width, moderate=True) * parts)
    count, fraction, error = b.var(x.coerce(0.0)), b.var(x.coerce(phase)), b.var(x.coerce(0.0))
    with b.loop(5):
        scaled.set(scaled * 2.0**-width)
        digit = lookup(digits, index, x.dtype)
        index.set(index + 1)
        product = scaled * digit
        for term in (product, fms(scaled, digit, product)):
            term = fnma((term * 0.5).round(), 2.0, term)
            total, lost = two_sum(fraction, term)
            whole = total.round()
            count.set(count + whole)
            fraction.set(total - whole)
            error.set(error + lost)
    head, rest, _ = (word / parts for word in _PI_WORDS[x.dtype])
    return count + form.rounder, fma(fraction, head, fma(fraction, rest, error * head))


def _reduce(x: Vec, parts: int = 1, phase: float = 0.0) -> tuple[Vec, Vec]:
    """`(n + rounder, r)` with x = (n - phase) pi / parts + r, for the whole n that makes r least."""
    b, rounder = x.b, layout(x).rounder
    biased = fma(x, parts / pi, phase) + rounder if phase else fma(x, parts / pi, rounder)
    multiple = biased - rounder - phase if phase else biased - rounder
    r = x
    for word in _PI_WORDS[x.dtype]:
        r = fnma(multiple, word / parts, r)
    count, remainder = b.var(biased), b.var(r)
    huge = abs(x) > _MODERATE[x.dtype]
    with b.if_(huge.any(), rare=True):
        huge_count, huge_remainder = _reduce_huge(x, parts, phase)
        count.set(where(huge, huge_count, count))
        remainder.set(where(huge, huge_remainder, remainder))
    return count, remainder


def _parity(count: Vec) -> Vec:
    """The lowest bit of `count`, moved to the sign."""
    return count << (8 * count.itemsize - 1)


def _sine(r: Vec) -> Vec:
    return odd_polynomial(r, r * r, coefficients.SIN_OVER_X)


def sin(x: Vec) -> Vec:
    """The sine."""
    count, r = _reduce(abs(x))
    return with_sign_of(_sine(r) ^ _parity(count), x)


def cos(x: Vec) -> Vec:
    """The cosine, as sin(|x| + pi / 2)."""
    count, r = _reduce(abs(x), phase=0.5)
    return _sine(r) ^ _parity(count)


def tan(x: Vec) -> Vec:
    """The tangent."""
    count, r = _reduce(abs(x), parts=2)
    t = odd_polynomial(r, r * r, coefficients.TAN_OVER_X)
    return with_sign_of(where(_parity(count).as_int() < 0, -1.0 / t, t), x)


def _first_quadrant_angle(rise: Vec, run: Vec) -> Vec:
    """arctan(rise / run) for sides that are not negative, not both zero and not both infinite."""
    t = rise.min(run) / run.max(rise)  # In these orders, either NaN gets through.
    angle = odd_polynomial(t, t * t, coefficients.ATAN_OVER_X)
    return where(rise > run, pi / 2 - angle, angle)


def arctan(x: Vec) -> Vec:
    """The inverse tangent."""
    return with_sign_of(_first_quadrant_angle(abs(x), x.coerce(1.0)), x)


def arctan2(y: Vec, x: Vec) -> Vec:
    """The angle of the point (x, y)."""
    rise, run = abs(y), abs(x)
    diagonal = where(rise == 0.0, 0.0, pi / 4)
    angle = where(rise == run, diagonal, _first_quadrant_angle(rise, run))
    return with_sign_of(where(x.as_int() < 0, pi - angle, angle), y)


def _small_arcsin(x: Vec) -> tuple[Vec, Mask]:
    """arcsin |x|, except in the returned lanes, where |x| is over 1/2: there, half of arccos |x|."""
    a = abs(x)
    steep, square = a > 0.5, fnma(a, 0.5, 0.5).min(x * x)
    return odd_polynomial(where(steep, square.sqrt(), a), square, coefficients.ASIN_OVER_X), steep


def arcsin(x: Vec) -> Vec:
    """The inverse sine."""
    angle, steep = _small_arcsin(x)
    return with_sign_of(where(steep, fnma(angle, 2.0, pi / 2), angle), x)


def arccos(x: Vec) -> Vec:
    """The inverse cosine."""
    angle, steep = _small_arcsin(x)
    signed = with_sign_of(angle, x)
    return where(steep, fma(signed, 2.0, where(x < 0.0, pi, 0.0)), pi / 2 - signed)
