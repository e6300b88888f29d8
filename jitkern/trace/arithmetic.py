"""NumPy's functions that compute, on tensors and under NumPy's names and signatures.

A ufunc that jitkern has under the same name needs no entry.
"""

import builtins
import math
import string
from collections.abc import Callable
from typing import Any

import numpy as np

import jitkern as jk
from jitkern.graph.arguments import lift
from jitkern.graph.basic import computed_as, float_dtype, promote
from jitkern.graph.checks import dtype_argument, integer
from jitkern.graph.tensor import Tensor
from jitkern.primitives import reduction
from jitkern.runtime.views import FLOATS, numpy_dtype
from jitkern.trace import shapes
from jitkern.trace.errors import unsupported

__all__ = [
    *("absolute", "all", "amax", "amin", "any", "argmax", "argmin", "around", "average", "clip", "conj"),
    *("conjugate", "count_nonzero", "cumsum", "deg2rad", "degrees", "diff", "dot", "einsum", "fabs", "inner"),
    *("isclose", "max", "mean", "min", "nan_to_num", "nanmean", "nansum", "norm", "outer", "positive"),
    *("prod", "ptp", "rad2deg", "radians", "result_type", "round", "std", "sum", "tensordot", "var"),
    *("vecdot", "where"),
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
    stand_ins = (
        (numpy_dtype(x.dtype).type(0).item() if x.weak else numpy_dtype(x.dtype))
        if isinstance(x, Tensor)
        else x
        for x in operands
    )
    return np.result_type(*stand_ins)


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
    dtype = a.dtype if a.dtype in FLOATS else "uint64" if "uint" in a.dtype else "int64"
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


def tensordot(a: Tensor, b: Any, axes: Any = 2) -> Tensor:
    b = lift("b", b)
    summed = (range(a.ndim - axes, a.ndim), range(axes)) if isinstance(axes, int) else axes
    left, right = list(string.ascii_lowercase[: a.ndim]), list(string.ascii_uppercase[: b.ndim])
    for mine, theirs in zip(*map(np.atleast_1d, summed), strict=True):
        if a.shape[mine] != b.shape[theirs]:
            raise ValueError(f"shapes {a.shape} and {b.shape} do not match on axes {mine} and {theirs}")
        right[theirs] = left[mine]
    output = "".join(label for label in left + right if (left + right).count(label) == 1)
    return _contract(a, "".join(left), b, "".join(right), output)


def dot(a: Tensor, b: Any) -> Any:
    b = lift("b", b)
    if not a.ndim or not b.ndim:
        return a.astype(a.dtype) * b.astype(b.dtype)
    return a @ b if b.ndim <= 2 else tensordot(a, b, (-1, -2))


def inner(a: Tensor, b: Any) -> Any:
    return tensordot(a, b, (-1, -1)) if a.ndim and lift("b", b).ndim else dot(a, b)


def outer(a: Tensor, b: Any) -> Tensor:
    return a.reshape((a.size, 1)) * shapes.reshape(lift("b", b), -1)


def vecdot(a: Tensor, b: Any, *, axis: int = -1) -> Tensor:
    b = lift("b", b)
    if a.shape[axis] != b.shape[axis]:
        raise ValueError(f"shapes {a.shape} and {b.shape} do not match on axis {axis}")
    return sum(a.move_axis(axis, -1) * b.move_axis(axis, -1), -1, promote(a, b))


def einsum(subscripts: str, *operands: Any, optimize: Any = False) -> Tensor:
    tensors = [lift("operands", operand) for operand in operands]
    terms, output = _parse_subscripts(subscripts, tensors)
    result, labels = tensors[0].astype(promote(*tensors)), terms[0]
    for position in range(1, len(terms)):
        needed = output + "".join(terms[position + 1 :])
        kept = "".join(label for label in dict.fromkeys(labels + terms[position]) if label in needed)
        result, labels = _contract(result, labels, tensors[position], terms[position], kept), kept
    return _keep(result, labels, output)


def _parse_subscripts(subscripts: Any, tensors: list[Tensor]) -> tuple[list[str], str]:
    """Return the labels of each operand and of the result, with digits for the axes of an ellipsis."""
    if not isinstance(subscripts, str):
        raise unsupported("np.einsum with lists of axes")
    given, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != len(tensors):
        raise ValueError(f"{subscripts!r} names {len(terms)} operands, not {len(tensors)}")
    counts = [x.ndim + 3 - len(term) if "..." in term else 0 for term, x in zip(terms, tensors, strict=True)]
    dots = [string.digits[: builtins.max(count, 0)][::-1] for count in counts]
    terms = [term.replace("...", digits) for term, digits in zip(terms, dots, strict=True)]
    if not arrow:
        output = "..." + "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))
    output = output.replace("...", builtins.max(dots, key=len))
    if builtins.any(len(set(term)) < len(term) for term in terms):
        raise unsupported("np.einsum over a diagonal")
    is_valid = len(set(output)) == len(output) and set(output) <= set("".join(terms))
    if not is_valid or [len(term) for term in terms] != [x.ndim for x in tensors]:
        raise ValueError(f"{subscripts!r} does not match operands of shapes {[x.shape for x in tensors]}")
    return terms, output


def _keep(x: Tensor, labels: str, kept: str) -> Tensor:
    """Sum over the axes whose labels are not in `kept`, and order the others as that does."""
    summed = tuple(axis for axis, label in enumerate(labels) if label not in kept)
    rest = [label for label in labels if label in kept]
    x = sum(x, summed, x.dtype) if summed else x
    return x.transpose([rest.index(label) for label in kept])


def _contract(a: Tensor, left: str, b: Tensor, right: str, output: str) -> Tensor:
    """Multiply two labelled operands, and sum over the labels that `output` lacks."""
    batch, summed = (
        "".join(x for x in left if x in right and (x in output) == kept) for kept in (True, False)
    )
    rows = "".join(x for x in left if x not in right and x in output)
    columns = "".join(x for x in right if x not in left and x in output)
    a, b = _keep(a, left, batch + rows + summed), _keep(b, right, batch + summed + columns)
    row_shape, column_shape = a.shape[len(batch) : len(batch + rows)], b.shape[len(batch + summed) :]
    depths = a.shape[len(batch + rows) :], b.shape[len(batch) : len(batch + summed)]
    if depths[0] != depths[1]:
        raise ValueError(
            f"the axes {summed!r} have lengths {depths[0]} in one operand, {depths[1]} in another"
        )
    m, k, n = (math.prod(shape) for shape in (row_shape, depths[0], column_shape))
    a, b = a.reshape((*a.shape[: len(batch)], m, k)), b.reshape((*b.shape[: len(batch)], k, n))
    if k == 1:
        result = a * b
    elif m == n == 1:
        result = sum(a * b.move_axis(-1, -2), -1, promote(a, b), keepdims=True)
    else:
        result = a @ b
    result = result.reshape((*result.shape[:-2], *row_shape, *column_shape))
    return _keep(result, batch + rows + columns, output)
