"""The error function and the smooth activations. At an infinity each returns its limit."""

from __future__ import annotations

from math import pi, sqrt

from jitkern.vector import Vec, fma, fms, fnma, raw_max, raw_min, where
from jitkern.vector.math import coefficients
from jitkern.vector.math.common import LN2, clamp, layout, piecewise, polynomial, with_sign_of
from jitkern.vector.math.exponential import split, subnormal_headroom, vanishing_point
from jitkern.vector.math.logarithm import log1p_exp_nonpositive


def _saturation(x: Vec) -> float:
    """Where the sigmoid has become exactly 1."""
    return (layout(x).fraction_bits + 4) * LN2


def _sigmoid_fraction(x: Vec, precise: bool = False) -> tuple[Vec, Vec]:
    """The sigmoid of a clamped `x` as 2^n / (2^n + e^-r), with both sides scaled to stay normal."""
    headroom = subnormal_headroom(x)
    power, r, series = split(x, headroom, precise)
    mirrored = [coefficient * (-1) ** i for i, coefficient in enumerate(series)]
    return power, fma(r, polynomial(r, mirrored[1:], 2.0**headroom), power) + 2.0**headroom


def sigmoid(x: Vec) -> Vec:
    """1 / (1 + e^-x)."""
    numerator, denominator = _sigmoid_fraction(clamp(x, vanishing_point(x), _saturation(x)))
    return numerator / denominator


def silu(x: Vec) -> Vec:
    """x * sigmoid(x). The product comes first, since the sigmoid alone is subnormal sooner."""
    held = raw_max(vanishing_point(x), x)
    numerator, denominator = _sigmoid_fraction(held, precise=x.dtype == "float64")
    return where(x > _saturation(x), x, held * numerator / denominator)


def mish(x: Vec) -> Vec:
    """x * tanh(softplus(x)), which is x n / (n + 2) with n = e^x (e^x + 2)."""
    held = raw_max(vanishing_point(x), x)
    power, r, series = split(raw_min(_saturation(x), held), subnormal_headroom(x))
    e = polynomial(r, series, 2.0 ** -subnormal_headroom(x)) * power
    n = e * (e + 2.0)
    return held * (n / (n + 2.0))


def softplus(x: Vec) -> Vec:
    """log(1 + e^x)."""
    return raw_max(x, 0.0) + log1p_exp_nonpositive(x | -0.0)


def log_sigmoid(x: Vec) -> Vec:
    """log(sigmoid(x))."""
    return raw_min(x, -0.0) - log1p_exp_nonpositive(x | -0.0)


def elu(x: Vec, alpha: Vec | float = 1.0) -> Vec:
    """x where it is positive, and alpha (e^x - 1) elsewhere."""
    power, r, _ = split(raw_max(-_saturation(x), x), precise=True)
    negative = fms(r * power, polynomial(r, coefficients.EXPM1_OVER_X[x.dtype]), 1.0 - power)
    return where(x > 0.0, x, negative * alpha)


def erf(x: Vec) -> Vec:
    """The error function."""
    value, _ = piecewise(abs(x), coefficients.ERF)
    return with_sign_of(value, x)


def gelu(x: Vec) -> Vec:
    """x times the normal distribution function, as relu(x) - |x| tail(|x|), which does not cancel."""
    if x.dtype == "float32":
        tail, a = piecewise(abs(x), coefficients.NORMAL_TAIL)
        return fnma(a, tail, raw_max(-0.0, x))
    a = raw_min(38.75, abs(x))
    minus_half = -0.5 * a
    exponent = minus_half * a
    power, r, series = split(exponent, subnormal_headroom(x))
    gaussian = polynomial(r + fms(minus_half, a, exponent), series, 2.0 ** -subnormal_headroom(x))
    inverse = 1.0 / (a + 5.0)
    scaled_tail = polynomial(fnma(inverse, 10.0, 1.0), coefficients.SCALED_NORMAL_TAIL)
    return fnma(a * (inverse * power), scaled_tail * gaussian, raw_max(-0.0, x))


def gelu_tanh(x: Vec) -> Vec:
    """The tanh form of gelu, as x * sigmoid(2 u), which does not cancel."""
    slope = 2 * sqrt(2 / pi)
    held = raw_max(-11.0915 if x.dtype == "float32" else -21.6262, x)  # The argument is at vanishing_point.
    argument = held * fma(held * held, 0.044715 * slope, slope)
    numerator, denominator = _sigmoid_fraction(raw_min(_saturation(x), argument))
    return held * (numerator / denominator)
