"""NumPy's element-wise functions. A ufunc that jitkern has under the same name needs no entry."""

import math
from typing import Any

import numpy as np

from jitkern.graph.arguments import lift
from jitkern.graph.basic import float_dtype, promote, promotes_as
from jitkern.graph.checks import integer
from jitkern.graph.tensor import Tensor
from jitkern.runtime.views import FLOATS, ITEMSIZES, numpy_dtype
from jitkern.trace.errors import unsupported
from jitkern.trace.numpy_api import copies, jk, reductions, views
from jitkern.trace.numpy_api.indexing import along


def absolute(a: Tensor) -> Tensor:
    return abs(a)


def fabs(a: Tensor) -> Any:
    return jk.copysign(a, 1)


def positive(a: Tensor) -> Tensor:
    return a if a.weak else copies.copy(a)


def radians(a: Tensor) -> Tensor:
    return a * (math.pi / 180)


def degrees(a: Tensor) -> Tensor:
    return a * (180 / math.pi)


def real(a: Tensor) -> Tensor:
    return a


def fix(a: Tensor) -> Any:
    return jk.trunc(a)


def divmod(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return jk.floor_divide(a, b), jk.remainder(a, b)


def fmod(a: Tensor, b: Tensor) -> Any:
    if promote(a, b) in FLOATS:
        a, b = a.astype(promote(a, b)), b.astype(promote(a, b))
        return jk.copysign(jk.remainder(abs(a), abs(b)), a)
    rest = jk.remainder(a, b)
    return jk.where(jk.logical_and(rest, jk.not_equal(a < 0, b < 0)), rest - b, rest)


def _as_floats(a: Tensor, other: Tensor) -> Tensor:
    """Return `a` in the dtype that a ufunc of floats takes for these two operands."""
    return a.astype(jk.copysign(a, other).dtype)


def modf(a: Tensor) -> tuple[Tensor, Tensor]:
    a = _as_floats(a, a)
    return jk.copysign(jk.where(jk.isinf(a), 0, a - jk.trunc(a)), a), jk.trunc(a)


def float_power(a: Tensor, b: Tensor) -> Tensor:
    return a.astype("float64") ** b


def heaviside(a: Tensor, at_zero: Tensor) -> Any:
    return jk.where(jk.equal(a, 0), at_zero, jk.maximum(jk.sign(_as_floats(a, at_zero)), 0))


def sinc(a: Tensor) -> Any:
    angle = math.pi * jk.where(jk.equal(a, 0), 1, a)
    return jk.where(jk.equal(a, 0), 1, jk.sin(angle) / angle)


def bitwise_count(a: Tensor) -> Tensor:
    """Add up neighbouring fields of bits, whose width doubles each time."""
    if a.dtype in FLOATS:
        raise TypeError(f"bitwise_count does not take operands of dtype {a.dtype}")
    bits = 8 * ITEMSIZES[a.dtype]
    a = (abs(a) if a.dtype.startswith("int") else a).astype(f"uint{bits}")
    for width in (width for width in (1, 2, 4, 8, 16, 32) if width < bits):
        even_fields = (2**bits - 1) // (2**width + 1)
        a = jk.bitwise_and(a, even_fields) + jk.bitwise_and(jk.right_shift(a, width), even_fields)
    return a.astype("uint8")


def where(a: Tensor, x: Any = None, y: Any = None) -> Any:
    if x is None and y is None:
        raise unsupported("np.where of a condition alone", "the result's shape would depend on the data")
    return jk.where(a, x, y)


def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    for condition, chosen in zip(condlist[::-1], choicelist[::-1], strict=True):
        default = jk.where(condition, chosen, default)
    return default


def clip(a: Tensor, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    result = jk.clip(a, a_min if min is None else min, a_max if max is None else max)
    return copies.copy(a) if result is a else result


def round(a: Tensor, decimals: int = 0) -> Any:
    scale = 10.0 ** abs(integer("decimals", decimals))
    if decimals == 0 or (decimals > 0 and a.dtype not in FLOATS):
        return jk.round(a)
    return (jk.round(a * scale) / scale if decimals > 0 else jk.round(a / scale) * scale).astype(a.dtype)


around, conj, conjugate, deg2rad, rad2deg = round, positive, positive, radians, degrees


def nan_to_num(a: Tensor, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if a.dtype not in FLOATS:
        return copies.copy(a)
    largest = float(np.nextafter(*np.array([np.inf, 0], numpy_dtype(a.dtype))))
    result = jk.where(jk.equal(a, math.inf), largest if posinf is None else posinf, a)
    result = jk.where(jk.equal(a, -math.inf), -largest if neginf is None else neginf, result)
    return jk.where(jk.isnan(a), nan, result).astype(a.dtype)


def isclose(a: Tensor, b: Tensor, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a = a.astype(float_dtype(a, b))
    is_near = jk.logical_and(abs(a - b) <= atol + rtol * abs(b), jk.isfinite(b))
    if equal_nan:
        is_near = jk.logical_or(is_near, jk.logical_and(jk.isnan(a), jk.isnan(b)))
    return jk.logical_or(is_near, jk.equal(a, b))


def allclose(a: Tensor, b: Tensor, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Tensor:
    return reductions.all(isclose(a, b, rtol, atol, equal_nan))


def diff(a: Tensor, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    if n and (prepend is not None or append is not None):
        edge = [1 if each == axis % a.ndim else size for each, size in enumerate(a.shape)]
        parts = [lift("an operand of np.diff", x) for x in (prepend, a, append) if x is not None]
        a = copies.concatenate([x if x.ndim else x.broadcast_to(edge) for x in parts], axis)
    subtract = jk.not_equal if a.dtype == "bool" else jk.subtract
    for _ in range(integer("n", n, 0)):
        a = subtract(along(a, axis, slice(1, None)), along(a, axis, slice(-1)))
    return a


def gradient(a: Tensor, spacing: Tensor = 1.0, *, axis: Any = None) -> Any:  # type: ignore[assignment]
    if spacing.ndim:
        raise unsupported("np.gradient with coordinates")
    a, results = a.astype(float_dtype(a)), []
    for each in range(a.ndim) if axis is None else views.integers("axis", axis):
        steps = diff(along(a, each, slice(2)), 1, each), diff(along(a, each, slice(-2, None)), 1, each)
        if not steps[0].shape[each]:
            raise ValueError(f"np.gradient needs two elements on axis {each}, not shape {a.shape}")
        inside = (along(a, each, slice(2, None)) - along(a, each, slice(-2))) / 2
        results.append(jk.concat([(x / spacing).astype(a.dtype) for x in (steps[0], inside, steps[1])], each))
    return results[0] if len(results) == 1 else tuple(results)


def trapezoid(a: Tensor, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    if x is not None:
        x = lift("x", x)
        dx = diff(x) if x.ndim == 1 else diff(x, 1, axis).move_axis(axis, -1)
    a = views.moveaxis(a, axis, -1)
    return reductions.sum((along(a, -1, slice(1, None)) + along(a, -1, slice(-1))) * dx / 2.0, -1)


def polyval(p: Any, a: Tensor) -> Tensor:
    result = copies.zeros_like(a)
    for coefficient in views.unstack(copies.stack(p) if isinstance(p, list | tuple) else lift("p", p)):
        result = result * a + coefficient
    return result


def result_type(*operands: Any) -> np.dtype[Any]:
    return np.result_type(*(promotes_as(x.dtype, x.weak) if isinstance(x, Tensor) else x for x in operands))
