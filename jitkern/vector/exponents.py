"""Taking floats apart and scaling them by powers of two."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jitkern.vector.dtypes import LAYOUTS

if TYPE_CHECKING:
    from jitkern.vector.mask import Mask
    from jitkern.vector.vec import Vec, VecLike


def scalef(x: Vec, n: VecLike, moderate: bool = False) -> Vec:
    """Return `x * 2**n` for whole `n`, rounded once, also into overflow and subnormals.

    `moderate` halves the cost on AVX2. It promises that `x * 2**(n / 2)` is normal (or `x` is 0 or
    not finite) and that `|n|` is at most 252 for float32 and 2044 for float64.
    """
    suffix, n = x.float_suffix("scalef"), x.coerce(n)
    if x.b.avx512:
        return x.apply("vscalef" + suffix, n)
    bits, bias, _ = form = LAYOUTS[x.dtype]
    if moderate:
        both = n + (form.rounder + 2 * bias)  # the low bits are the sum of two biased exponents
        half = both.shift_right_logical(1)
        return x * (half << bits) * ((both.as_int() - half.as_int()) << bits).as_float()
    steps = []
    for _ in range(3):
        steps.append(n.max(1 - bias).min(bias))
        n = n - steps[-1]
    for step in reversed(steps):  # the largest last, so that only the last product rounds
        x = x * ((step + (form.rounder + bias)) << bits)
    return x


def _normalised(x: Vec) -> tuple[Vec, Mask]:
    """Return |x| with its subnormals scaled by 2**64, and the lanes that were."""
    magnitude = abs(x)
    subnormal = magnitude < 2.0 ** (1 - LAYOUTS[x.dtype].bias)
    return subnormal.choose(magnitude * 2.0**64, magnitude), subnormal


def exponent(x: Vec) -> Vec:
    """Return floor(log2 |x|) as a float, for finite non-zero `x`."""
    suffix = x.float_suffix("exponent")
    if x.b.avx512:
        return x.apply("vgetexp" + suffix)
    bits, bias, _ = LAYOUTS[x.dtype]
    normal, scaled = _normalised(x)
    shifted = normal.shift_right_logical(bits) | 2.0**bits  # 2**bits + the biased exponent
    return shifted - scaled.choose(x.coerce(2.0**bits + bias + 64), x.coerce(2.0**bits + bias))


def mantissa(x: Vec) -> Vec:
    """Return |x| / 2**exponent, in [1, 2), for finite non-zero `x`."""
    suffix = x.float_suffix("mantissa")
    if x.b.avx512:
        return x.apply("vgetmant" + suffix, 4)  # 4: clear the sign
    return _normalised(x)[0] & ((1 << LAYOUTS[x.dtype].fraction_bits) - 1) | 1.0
