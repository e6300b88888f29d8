"""Fit the polynomials of `jitkern.vector.math` and rewrite its `coefficients.py`. Needs mpmath.

Run `python tools/fit_coefficients.py`. It prints each fit's error in units of the precision's epsilon.
"""

import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import mpmath as mp
import numpy as np

mp.mp.dps = 60
Function = Callable[[Any], Any]
DTYPES = ("float32", "float64")
HALF_LN2 = 0.3467
TARGET = Path(__file__).parent.parent / "jitkern/vector/math/coefficients.py"

# name: (f, low, high, float32 degree, float64 degree). The constant term of each is exactly 1.
SERIES: dict[str, tuple[Function, float, float, int, int]] = {
    "EXP": (mp.exp, -HALF_LN2, HALF_LN2, 5, 11),
    "NARROW_EXP": (mp.exp, -HALF_LN2 / 16, HALF_LN2 / 16, 2, 6),
    "EXP2": (lambda r: 2**r, -0.5, 0.5, 5, 11),
    "EXPM1_OVER_X": (lambda r: mp.expm1(r) / r, -HALF_LN2, HALF_LN2, 5, 10),
    "X_OVER_TANH": (lambda z: z**0.5 / mp.tanh(z**0.5), 0, HALF_LN2**2 / 4, 2, 5),
    "SINH_OVER_X": (lambda z: mp.sinh(z**0.5) / z**0.5, 0, 1, 3, 7),
    "ATANH_OVER_X": (lambda z: mp.atanh(z**0.5) / z**0.5, 0, 1 / 25, 3, 7),
    "WIDE_ATANH_OVER_X": (lambda z: mp.atanh(z**0.5) / z**0.5, 0, 1 / 9, 4, 9),
    "ROUGH_CBRT_1P": (lambda t: mp.cbrt(1 + t), 0, 1, 3, 8),
    # These two reach past pi / 2 and pi / 4, as r does where a large x / pi is rounded.
    "SIN_OVER_X": (lambda z: mp.sin(z**0.5) / z**0.5, 0, 1.67**2, 4, 8),
    "TAN_OVER_X": (lambda z: mp.tan(z**0.5) / z**0.5, 0, 0.83**2, 6, 14),
    "ASIN_OVER_X": (lambda z: mp.asin(z**0.5) / z**0.5, 0, 1 / 4, 5, 12),
    "ATAN_OVER_X": (lambda z: mp.atan(z**0.5) / z**0.5, 0, 1, 8, 20),
}


def remez(points: list[Any], values: list[Any], weights: list[Any], powers: range) -> list[Any]:
    """The coefficients of `powers` with the least greatest weighted error."""
    size = len(powers) + 1
    nodes = [(2 * i + 1) * len(points) // (2 * size) for i in range(size)]
    for _ in range(6):
        rows = [[points[n] ** p for p in powers] + [(-1) ** i / weights[n]] for i, n in enumerate(nodes)]
        found = list(mp.lu_solve(rows, [values[n] for n in nodes]))[:-1]
        errors = [
            (mp.polyval(found[::-1], x) * x ** powers[0] - value) * weight
            for x, value, weight in zip(points, values, weights, strict=True)
        ]
        runs = np.split(np.arange(len(points)), np.flatnonzero(np.diff([e > 0 for e in errors])) + 1)
        nodes = [max(run, key=lambda n: abs(errors[n])) for run in runs]
        while len(nodes) > size:  # Drop the lowest peaks, in a way that keeps the signs alternating.
            peaks = [abs(errors[n]) for n in nodes]
            i = peaks.index(min(peaks))
            if 0 < i < len(nodes) - 1 and len(nodes) > size + 1:
                del nodes[i], nodes[i - 1 if peaks[i - 1] < peaks[i + 1] else i]
            else:
                del nodes[0 if peaks[0] < peaks[-1] else -1]
        if len(nodes) < size:
            break
    return found


def fit(
    f: Function, low: float, high: float, fixed: Sequence[float], degree: int, dtype: str, scale: Function
) -> tuple[list[float], float]:
    """Coefficients, lowest first, that `dtype` holds exactly, and the error relative to `scale`."""
    points = [low + (high - low) * (1 - mp.cospi((i + 0.5) / 240)) / 2 for i in range(240)]
    values, scales = [f(x) for x in points], [scale(x) for x in points]
    known = list(fixed)
    while len(known) <= degree:
        rest = [value - mp.polyval(known[::-1], x) for x, value in zip(points, values, strict=True)]
        # The sign keeps the error alternating where every free power vanishes at zero.
        weights = [mp.sign(x) ** len(known) / s for x, s in zip(points, scales, strict=True)]
        found = remez(points, rest, weights, range(len(known), degree + 1))
        # The largest terms are rounded one at a time, so that the others make up for it.
        known += [float(np.dtype(dtype).type(c)) for c in (found[:1] if len(known) < 2 else found)]
    errors = [(mp.polyval(known[::-1], x) - v) / s for x, v, s in zip(points, values, scales, strict=True)]
    return known, float(max(map(abs, errors)) / float(np.finfo(dtype).eps))


def fit_pieces(
    f: Function, count: int, width: float, degree: int, dtype: str, scale: Function
) -> tuple[list[list[float]], float]:
    """One polynomial in `x - k * width` around each of the first `count` multiples of `width`."""
    fits = [
        fit(
            lambda r, k=k: f(k * width + r),  # type: ignore[misc]
            -width / 2 if k else 0,
            width / 2,
            [] if k else [float(f(0))],
            degree,
            dtype,
            lambda r, k=k: scale(k * width + r),  # type: ignore[misc]
        )
        for k in range(count)
    ]
    return [coefficients for coefficients, _ in fits], max(error for _, error in fits)


def gelu_tolerance(a: Any) -> Any:
    """The error in the normal tail that moves gelu by relative 1e-6 or absolute 1e-7, over 1e-6."""
    return min(max(mp.ncdf(-a), 0.1 / a), 1e5 * mp.ncdf(-a))


def scaled_tail(t: Any) -> Any:
    """The normal tail at `a`, times `(a + 5) exp(a^2 / 2)`, where `t = (a - 5) / (a + 5)`."""
    a = 5 * (1 + t) / (1 - t)
    return mp.ncdf(-a) * (a + 5) * mp.exp(a * a / 2)


def listed(values: Sequence[float], dtype: str, start: str) -> str:
    """The shortest text that reads back as `values`, after `start`."""
    text = "(" + ", ".join(str(np.dtype(dtype).type(value)) for value in values) + "),"
    return textwrap.fill(text, 110, initial_indent=start, subsequent_indent=" " * (len(start) + 1))


def main() -> None:
    lines = ['"""Minimax coefficients, lowest power first. Written by tools/fit_coefficients.py."""', ""]
    lines += ["# fmt: off", "# F_OVER_X is f(x) / x, and X_OVER_F its inverse; for an odd f, in x^2."]
    for name, (f, low, high, *degrees) in SERIES.items():
        lines.append(f"{name} = {{")
        for dtype, degree in zip(DTYPES, degrees, strict=True):
            share = 0.5 if (name, dtype) == ("NARROW_EXP", "float32") else 1  # its table is twice as fine
            coefficients, error = fit(f, low * share, high * share, [1], degree, dtype, f)
            lines.append(listed(coefficients, dtype, f'    "{dtype}": '))
            print(f"{name} {dtype}: {error:.2f}")
        lines.append("}")

    coefficients, error = fit(scaled_tail, -1, 0.78, [], 21, "float64", scaled_tail)
    lines += ["# The normal tail at a, times (a + 5) exp(a^2 / 2), in t = (a - 5) / (a + 5), for float64."]
    lines += ["SCALED_NORMAL_TAIL = \\", listed(coefficients, "float64", "    ").removesuffix(",")]
    print(f"SCALED_NORMAL_TAIL: {error:.2f}")

    logs = [mp.log(mp.mpf(k) / 8, 2) for k in (8, 9, 10, 11, 12, 13, 6, 7)]
    heads = [mp.nint(value * 2**15) / 2**15 for value in logs]
    rests = [value - head for value, head in zip(logs, heads, strict=True)]
    lines += ["# log2(k / 8) for k from 6 to 13, at k mod 8: a multiple of 2^-15, and the rest."]
    lines += ["LOG2_OF_EIGHTHS = (", *(listed(each, "float64", "    ") for each in (heads, rests)), ")"]

    # name: (f, the error's scale, pieces left to be zero, [(dtype, lanes, width, degree)])
    erf_plans = [("float32", 16, 17 / 64, 5), ("float32", 8, 17 / 32, 6)]
    erf_plans += [("float64", 8, 13 / 16, 16), ("float64", 4, 7 / 4, 22)]
    tail_plans = [("float32", 16, 25 / 64, 5), ("float32", 8, 7 / 8, 7)]
    piecewise = {
        "ERF": (mp.erf, mp.erf, 0, erf_plans),
        "NORMAL_TAIL": (lambda a: mp.ncdf(-a), gelu_tolerance, 1, tail_plans),
    }
    lines += ["", "# (dtype, lanes): (width, a polynomial in x - k * width for each k below lanes)"]
    for name, (f, scale, zeros, plans) in piecewise.items():
        lines.append(f"{name}: dict[tuple[str, int], tuple[float, list[tuple[float, ...]]]] = {{")
        for dtype, lanes, width, degree in plans:
            pieces, error = fit_pieces(f, lanes - zeros, width, degree, dtype, scale)
            lines.append(f'    ("{dtype}", {lanes}): ({width}, [')
            lines += [listed(piece, dtype, " " * 8) for piece in pieces + [[0.0] * (degree + 1)] * zeros]
            lines.append("    ]),")
            print(f"{name} {dtype} x {lanes}: {error:.2f}")
        lines.append("}")
    TARGET.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
