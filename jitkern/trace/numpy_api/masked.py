"""NumPy's reductions over some of the elements: with `where=` or `initial=`, and those that ignore NaN."""

import math
from collections.abc import Callable
from typing import Any

from jitkern.graph.arguments import lift
from jitkern.graph.basic import float_dtype
from jitkern.graph.tensor import Tensor
from jitkern.primitives.reduction import widened
from jitkern.runtime.views import FLOATS
from jitkern.trace.numpy_api import copies, jk, reductions

Reduce = Callable[..., Any]


def _folding(reduce: Reduce, combine: Reduce, neutral: bool | None = None) -> Reduce:
    """Return a reduction that puts a neutral value, or else `initial`, in place of the unselected."""

    def function(
        a: Tensor,
        axis: Any = None,
        dtype: Any = None,
        *,
        keepdims: bool = False,
        where: Any = True,
        initial: Any = neutral,
    ) -> Any:
        if initial is None:
            raise ValueError("a maximum or minimum has no identity, so `where` needs `initial`")
        initial = lift("initial", initial)
        a = jk.where(selection(where, a), a, initial.astype(a.dtype) if neutral is None else neutral)
        if neutral is None and not a.size:
            return copies.full_like(reductions.sum(a, axis, keepdims=keepdims), initial, a.dtype)
        result = reduce(a, axis, keepdims=keepdims, **({} if dtype is None else {"dtype": dtype}))
        return combine(result, initial.astype(result.dtype))

    return function


def selection(where: Any, a: Tensor) -> Tensor:
    """Return a `where` argument as bools in the shape of `a`."""
    mask: Tensor = lift("where", where)
    if mask.dtype != "bool":
        raise TypeError(f"where must hold bools, not {mask.dtype}")
    return mask.broadcast_to(a.shape)


def _mean(a: Tensor, axis: Any = None, *, keepdims: bool = False, where: Tensor, ddof: Any = 0) -> Any:
    where, wide = selection(where, a), widened(a)
    count = jk.maximum(jk.sum(where, axis, keepdims) - ddof, 0)
    total = jk.sum(jk.where(where, wide, 0), axis, keepdims)
    return (total / count.astype(wide.dtype)).astype(float_dtype(a))


def _var(a: Tensor, axis: Any = None, *, keepdims: bool = False, where: Tensor, ddof: Any = 0) -> Any:
    # Masking before the square keeps an unselected NaN out of the gradient.
    deviations = jk.where(where, widened(a) - _mean(widened(a), axis, keepdims=True, where=where), 0)
    return _mean(deviations**2, axis, keepdims=keepdims, where=where, ddof=ddof).astype(float_dtype(a))


def _std(a: Tensor, axis: Any = None, *, keepdims: bool = False, where: Tensor, ddof: Any = 0) -> Any:
    return jk.sqrt(_var(widened(a), axis, keepdims=keepdims, where=where, ddof=ddof)).astype(float_dtype(a))


# What stands for each reduction when it is given `where` or `initial`.
SELECTIVE = {
    "sum": _folding(reductions.sum, jk.add, False),
    "prod": _folding(reductions.prod, jk.multiply, True),
    "any": _folding(reductions.any, jk.logical_or, False),
    "all": _folding(reductions.all, jk.logical_and, True),
    **dict.fromkeys(("max", "amax"), _folding(reductions.max, jk.maximum)),
    **dict.fromkeys(("min", "amin"), _folding(reductions.min, jk.minimum)),
    "mean": _mean,
    "var": _var,
    "std": _std,
}


def _without_nan(a: Tensor, value: float) -> Any:
    return jk.where(jk.isnan(a), value, a) if a.dtype in FLOATS else a


def nansum(a: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return reductions.sum(_without_nan(a, 0), axis, dtype, keepdims=keepdims)


def nanprod(a: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return reductions.prod(_without_nan(a, 1), axis, dtype, keepdims=keepdims)


def nancumsum(a: Tensor, axis: int | None = None) -> Tensor:
    return reductions.cumsum(_without_nan(a, 0), axis)


def nanmean(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _mean(a, axis, keepdims=keepdims, where=jk.equal(a, a))


def _spread_ignoring_nan(reduce: Reduce) -> Reduce:
    def function(a: Tensor, axis: Any = None, *, keepdims: bool = False, ddof: Any = 0) -> Any:
        is_number = jk.equal(a, a)
        spread = reduce(a, axis, keepdims=keepdims, where=is_number, ddof=ddof)
        has_freedom = jk.sum(is_number, axis, keepdims) > ddof
        return jk.where(has_freedom, spread, math.nan) if a.dtype in FLOATS else spread

    return function


def _extreme_ignoring_nan(reduce: Reduce, neutral: float) -> Reduce:
    def function(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Any:
        extreme = reduce(_without_nan(a, neutral), axis, keepdims)
        if a.dtype not in FLOATS:
            return extreme
        return jk.where(reductions.all(jk.isnan(a), axis, keepdims=keepdims), math.nan, extreme)

    return function


nanvar, nanstd = _spread_ignoring_nan(_var), _spread_ignoring_nan(_std)
nanmax, nanmin = _extreme_ignoring_nan(jk.max, -math.inf), _extreme_ignoring_nan(jk.min, math.inf)
