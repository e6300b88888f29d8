"""NumPy's functions that compute, on tensors and under NumPy's names and signatures.

A ufunc that jitkern has under the same name needs no entry.
"""

import builtins
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jitkern.graph.arguments import lift
from jitkern.graph.basic import computed_as, float_dtype, stand_in, summed_as
from jitkern.graph.checks import dtype_argument, integer
from jitkern.graph.tensor import Tensor
from jitkern.primitives import reduction
from jitkern.runtime.views import FLOATS, numpy_dtype
from jitkern.trace import shapes
from jitkern.trace.errors import unsupported
from jitkern.trace.library import jk

__all__ = [
    *("absolute", "all", "amax", "amin", "any", "argmax", "argmin", "around", "average", "clip", "conj"),
    *("conjugate", "count_nonzero", "cumsum", "deg2rad", "degrees", "diff", "fabs", "isclose", "max"),
    *("mean", "min", "nan_to_num", "nanmean", "nansum", "norm", "positive", "prod", "ptp", "rad2deg"),
    *("radians", "result_type", "round", "std", "sum", "var", "where"),
    *("nanmax", "nanmin", "polyval", "trace", "vector_norm"),
]


def absolute(a: Tensor) -> Any:
    return jk.abs(a)


def fabs(a: Tensor) -> Any:
    return jk.copysign(a, 1)


def positive(a: Tensor) -> Tensor:
    return a if a.weak else shapes.copy(a)


def radians(a: Tensor) -> Tensor:
    return a * (math.pi / 180)


def degrees(a: Tensor) -> Tensor:
    return a * (180 / math.pi)


def where(a: Tensor, x: Any, y: Any) -> Any:
    return jk.where(a, x, y)


def clip(a: Tensor, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    result = jk.clip(a, a_min if min is None else min, a_max if max is None else max)
    return shapes.copy(a) if result is a else result


def round(a: Tensor, decimals: int = 0) -> Any:
    scale = 10.0 ** abs(integer("decimals", decimals))
    if decimals == 0 or (decimals > 0 and a.dtype not in FLOATS):
        return jk.round(a)
    return (jk.round(a * scale) / scale if decimals > 0 else jk.round(a / scale) * scale).astype(a.dtype)


def nan_to_num(a: Tensor, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if a.dtype not in FLOATS:
        return shapes.copy(a)
    largest = float(np.nextafter(*np.array([np.inf, 0], numpy_dtype(a.dtype))))
    result = jk.where(jk.equal(a, math.inf), largest if posinf is None else posinf, a)
    result = jk.where(jk.equal(a, -math.inf), -largest if neginf is None else neginf, result)
    return jk.where(jk.isnan(a), nan, result).astype(a.dtype)


def isclose(a: Tensor, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> Any:
    a = a.astype(float_dtype(a, lift("b", b)))
    is_near = jk.logical_and(abs(a - b) <= atol + rtol * jk.abs(b), jk.isfinite(b))
    return jk.logical_or(is_near, jk.equal(a, b))


def diff(a: Tensor, n: int = 1, axis: int = -1) -> Tensor:
    subtract = jk.not_equal if a.dtype == "bool" else jk.subtract
    for _ in range(integer("n", n, 0)):
        a = subtract(shapes.along(a, axis, slice(1, None)), shapes.along(a, axis, slice(-1)))
    return a


def result_type(*operands: Any) -> np.dtype[Any]:
    return np.result_type(*(stand_in(x.dtype, x.weak) if isinstance(x, Tensor) else x for x in operands))


def _in_dtype(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def function(a: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
        if dtype is None:
            return reduce(a, axis, keepdims)
        name = dtype_argument("dtype", dtype)
        return reduce(a.astype(name), axis, keepdims).astype(name)

    return function


def _plain(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def function(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
        return reduce(a, axis, keepdims)

    return function


def _spread(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def function(
        a: Tensor, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False
    ) -> Tensor:
        return reduce(a if dtype is None else shapes.astype(a, dtype), axis, keepdims, ddof=ddof)

    return function


sum, prod, mean = map(_in_dtype, (reduction.sum, reduction.prod, reduction.mean))
max, min, argmax, argmin = map(_plain, (reduction.max, reduction.min, reduction.argmax, reduction.argmin))
var, std = map(_spread, (reduction.var, reduction.std))
amax, amin, around, conj, conjugate, deg2rad, rad2deg = max, min, round, positive, positive, radians, degrees


def cumsum(a: Tensor, axis: int | None = None) -> Tensor:
    """Add the array to itself shifted by 1, 2, 4... places, so the error is that of a pairwise sum."""
    a, axis = (shapes.ravel(a), 0) if axis is None else (a, axis)
    dtype = summed_as(a.dtype)
    total = shapes.astype(a, computed_as(dtype))
    for shift in (1 << power for power in range(builtins.max(int(a.shape[axis]) - 1, 0).bit_length())):
        done, rest = shapes.array_split(total, [shift], axis)
        total = jk.concat([done, rest + shapes.along(total, axis, slice(-shift))], axis)
    return total.astype(dtype)


def count_nonzero(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return sum(a.astype("bool"), axis, keepdims=keepdims)


def any(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return count_nonzero(a, axis, keepdims=keepdims) > 0


def all(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return count_nonzero(jk.logical_not(a), axis, keepdims=keepdims) < 1


def ptp(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return max(a, axis, keepdims=keepdims) - min(a, axis, keepdims=keepdims)


def nansum(a: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return sum(jk.where(jk.isnan(a), 0, a) if a.dtype in FLOATS else a, axis, dtype, keepdims=keepdims)


def nanmean(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    count = count_nonzero(jk.equal(a, a), axis, keepdims=keepdims)
    return (nansum(reduction.widened(a), axis, keepdims=keepdims) / count).astype(float_dtype(a))


def _ignoring_nan(reduce: Callable[..., Tensor], neutral: float) -> Callable[..., Tensor]:
    def function(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Any:
        if a.dtype not in FLOATS:
            return reduce(a, axis, keepdims)
        extreme = reduce(jk.where(jk.isnan(a), neutral, a), axis, keepdims)
        return jk.where(all(jk.isnan(a), axis, keepdims=keepdims), math.nan, extreme)

    return function


nanmax, nanmin = _ignoring_nan(reduction.max, -math.inf), _ignoring_nan(reduction.min, math.inf)


def trace(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return sum(shapes.diagonal(a, offset, axis1, axis2), -1)


def polyval(p: Any, a: Tensor) -> Tensor:
    coefficients = shapes.stack(p) if isinstance(p, list | tuple) else lift("p", p)
    result = shapes.zeros_like(a)
    for coefficient in shapes.unstack(coefficients):
        result = result * a + coefficient
    return result


def average(a: Tensor, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Tensor:
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
    weights = lift("weights", weights)
    if weights.shape != a.shape:
        if not isinstance(axis, int) or weights.shape != (a.shape[axis],):
            raise ValueError(f"weights of shape {weights.shape} do not match axis {axis} of shape {a.shape}")
        weights = weights.reshape((-1, *[1] * (a.ndim - 1 - axis % a.ndim))).broadcast_to(a.shape)
    weights = weights.astype(float_dtype(a, weights))
    return sum(a * weights, axis, keepdims=keepdims) / sum(weights, axis, keepdims=keepdims)


def norm(a: Tensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    if ord not in (None, "fro") and len(reduction.axes_of(a, axis)) != 1:
        raise unsupported(f"np.linalg.norm of matrices with ord={ord!r}")
    return reduction.norm(a, 2 if ord in (None, "fro") else ord, axis, keepdims)


def vector_norm(a: Tensor, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Tensor:
    return reduction.norm(a, ord, axis, keepdims)
