"""NumPy's reductions and running totals."""

from collections.abc import Callable
from typing import Any

from jitkern import lazy
from jitkern.graph.arguments import lift
from jitkern.graph.basic import float_dtype, full
from jitkern.graph.checks import has_ndim, integer
from jitkern.graph.tensor import Tensor
from jitkern.primitives import reduction
from jitkern.primitives.shared.indices import check_indices
from jitkern.trace.errors import unsupported
from jitkern.trace.numpy_api import copies, indexing, jk, views


def _with_options(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def function(
        a: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, ddof: Any = None
    ) -> Tensor:
        a = a if dtype is None else copies.astype(a, dtype, copy=False)
        result = reduce(a, axis, keepdims, **({} if ddof is None else {"ddof": ddof}))
        return result if dtype is None else result.astype(a.dtype)

    return function


sum, prod, mean, var, std = map(_with_options, (jk.sum, jk.prod, jk.mean, jk.var, jk.std))
max, min, argmax, argmin = map(_with_options, (jk.max, jk.min, jk.argmax, jk.argmin))
logsumexp, amax, amin = _with_options(jk.logsumexp), max, min


def count_nonzero(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return sum(a.astype("bool"), axis, keepdims=keepdims)


def any(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    if a.size == 0:
        return count_nonzero(a, axis, keepdims=keepdims) > 0
    return max(a.astype("bool"), axis, keepdims=keepdims)


def all(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    if a.size == 0:
        return count_nonzero(a, axis, keepdims=keepdims) < 1
    return min(a.astype("bool"), axis, keepdims=keepdims)


def ptp(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return max(a, axis, keepdims=keepdims) - min(a, axis, keepdims=keepdims)


def trace(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return sum(views.diagonal(a, offset, axis1, axis2), -1)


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


def bincount(a: Tensor, weights: Any = None, minlength: int = 0) -> Tensor:
    if not minlength:
        raise unsupported("np.bincount without minlength", "the result's shape would depend on the data")
    has_ndim("the operand of np.bincount", a, 1)
    counts = full([integer("minlength", minlength, 1)], 0, "int64" if weights is None else "float64")
    bins = a if a.dtype in ("uint8", "uint16") else check_indices("the operand of np.bincount", a, minlength)
    indexing.add_at(counts, bins, 1 if weights is None else weights)
    return counts


def accumulate(name: str, a: Tensor, axis: int | None = None, dtype: Any = None) -> Tensor:
    """Return the running totals of an associative ufunc."""
    a, axis = indexing.with_axis(a if dtype is None else copies.astype(a, dtype, copy=False), axis)
    totals: Tensor = lazy.load("jitkern.primitives.accumulate").accumulate(name, a, axis)
    return totals if dtype is None else totals.astype(a.dtype)


def cumsum(a: Tensor, axis: int | None = None, dtype: Any = None) -> Tensor:
    return accumulate("add", a, axis, dtype)


def cumprod(a: Tensor, axis: int | None = None, dtype: Any = None) -> Tensor:
    return accumulate("multiply", a, axis, dtype)
