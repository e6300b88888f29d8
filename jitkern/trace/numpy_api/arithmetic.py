"""NumPy's element-wise functions. A ufunc that jitkern has under the same name needs no entry."""

import math
from typing import Any

import numpy as np

from jitkern.graph.arguments import lift
from jitkern.graph.basic import float_dtype, promotes_as
from jitkern.graph.checks import integer
from jitkern.graph.tensor import Tensor
from jitkern.runtime.views import FLOATS, numpy_dtype
from jitkern.trace.errors import unsupported
from jitkern.trace.numpy_api import copies, jk, views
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


def where(a: Tensor, x: Any, y: Any) -> Any:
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


def isclose(a: Tensor, b: Tensor, rtol: Any = 1e-5, atol: Any = 1e-8) -> Any:
    a = a.astype(float_dtype(a, b))
    is_near = jk.logical_and(abs(a - b) <= atol + rtol * abs(b), jk.isfinite(b))
    return jk.logical_or(is_near, jk.equal(a, b))


def diff(a: Tensor, n: int = 1, axis: int = -1) -> Tensor:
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


def polyval(p: Any, a: Tensor) -> Tensor:
    result = copies.zeros_like(a)
    for coefficient in views.unstack(copies.stack(p) if isinstance(p, list | tuple) else lift("p", p)):
        result = result * a + coefficient
    return result


def result_type(*operands: Any) -> np.dtype[Any]:
    return np.result_type(*(promotes_as(x.dtype, x.weak) if isinstance(x, Tensor) else x for x in operands))
