"""NumPy's products: `dot`, `einsum`, `convolve` and their like."""

import math
import string
from collections.abc import Sequence
from itertools import combinations, zip_longest
from typing import Any

import numpy as np

from jitkern.graph.arguments import lift
from jitkern.graph.basic import promote
from jitkern.graph.checks import choice, has_ndim
from jitkern.graph.tensor import Tensor
from jitkern.runtime.sizes import Dim, product
from jitkern.trace.errors import unsupported
from jitkern.trace.numpy_api import copies, jk, reductions, views


def tensordot(a: Tensor, b: Tensor, axes: Any = 2) -> Tensor:
    summed = (range(a.ndim - axes, a.ndim), range(axes)) if isinstance(axes, int) else axes
    left, right = list(string.ascii_lowercase[: a.ndim]), list(string.ascii_uppercase[: b.ndim])
    for mine, theirs in zip(*map(np.atleast_1d, summed), strict=True):
        if a.shape[mine] != b.shape[theirs]:
            raise ValueError(f"shapes {a.shape} and {b.shape} do not match on axes {mine} and {theirs}")
        right[theirs] = left[mine]
    output = "".join(label for label in left + right if (left + right).count(label) == 1)
    return _contract(a, "".join(left), b, "".join(right), output)


def dot(a: Tensor, b: Tensor) -> Any:
    if not a.ndim or not b.ndim:
        return a.astype(a.dtype) * b.astype(b.dtype)
    return a @ b if b.ndim <= 2 else tensordot(a, b, (-1, -2))


def inner(a: Tensor, b: Tensor) -> Any:
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else dot(a, b)


def outer(a: Tensor, b: Tensor) -> Tensor:
    return a.reshape((a.size, 1)) * b.reshape((b.size,))


def vecdot(a: Tensor, b: Tensor, *, axis: int = -1) -> Tensor:
    if a.shape[axis] != b.shape[axis]:
        raise ValueError(f"shapes {a.shape} and {b.shape} do not match on axis {axis}")
    return reductions.sum(a.move_axis(axis, -1) * b.move_axis(axis, -1), -1, promote(a, b))


def vdot(a: Tensor, b: Tensor) -> Tensor:
    return vecdot(a.reshape((a.size,)), b.reshape((b.size,)))


def matvec(a: Tensor, b: Tensor) -> Tensor:
    return einsum("...ij,...j->...i", a, b)


def vecmat(a: Tensor, b: Tensor) -> Tensor:
    return einsum("...i,...ij->...j", a, b)


def kron(a: Tensor, b: Tensor) -> Tensor:
    pairs = list(zip_longest(a.shape[::-1], b.shape[::-1], fillvalue=1))[::-1]
    blocks = a.reshape([size for outer, _ in pairs for size in (outer, 1)])
    within = b.reshape([size for _, inner in pairs for size in (1, inner)])
    return (blocks * within).reshape([outer * inner for outer, inner in pairs])


def cross(a: Tensor, b: Tensor) -> Any:
    if a.shape[-1:] != (3,) or b.shape[-1:] != (3,):
        raise ValueError(f"np.cross needs a last axis of length 3, not shapes {a.shape} and {b.shape}")
    u, v = views.unstack(a, -1), views.unstack(b, -1)
    return copies.stack([u[i] * v[j] - u[j] * v[i] for i, j in ((1, 2), (2, 0), (0, 1))], -1)


def cov(a: Tensor, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Tensor:
    parts = [a] if y is None else [a, lift("y", y)]
    for part in parts:
        has_ndim("an operand of np.cov", part, 1, 2)
    parts = [views.atleast_2d(x if rowvar else x.transpose()).astype("float64") for x in parts]
    rows = parts[0] if y is None else jk.concat(parts)
    ddof = int(not bias) if ddof is None else ddof
    rows = rows - jk.mean(rows, 1, True)
    return views.squeeze(rows @ rows.transpose() / jk.maximum(jk.subtract(rows.shape[1], ddof), 0))


def corrcoef(a: Tensor, y: Any = None, rowvar: bool = True) -> Any:
    covariance = cov(a, y, rowvar)
    if not covariance.ndim:
        return covariance / covariance
    deviations = jk.sqrt(views.diagonal(covariance))
    return jk.clip(covariance / views.expand_dims(deviations, 1) / deviations, -1, 1)


def correlate(a: Tensor, v: Tensor, mode: str = "valid") -> Any:
    has_ndim("a", a, 1)
    has_ndim("v", v, 1)
    if v.size > a.size:
        return views.flip(correlate(v, a, mode))
    reach = int(v.size) - 1
    padding = {"valid": (0, 0), "same": (reach - reach // 2, reach // 2), "full": (reach, reach)}
    signal, taps = (x.reshape((1, 1, x.size)) for x in (a, v))
    result = jk.conv(signal, taps, padding=[padding[choice("mode", mode, list(padding))]])
    return result.reshape((-1,)).astype(promote(a, v))


def convolve(a: Tensor, v: Tensor, mode: str = "full") -> Any:
    return correlate(v, views.flip(a), mode) if v.size > a.size else correlate(a, views.flip(v), mode)


def einsum(subscripts: str, *tensors: Tensor, optimize: Any = False) -> Tensor:
    terms, output = _parse_subscripts(subscripts, tensors)
    dtype = promote(*tensors)
    operands = list(map(_without_repeats, tensors, terms))
    while len(operands) > 1:
        first, second = _next_pair(operands)
        (b, right), (a, left) = operands.pop(second), operands.pop(first)
        needed = output + "".join(labels for _, labels in operands)
        kept = "".join(label for label in dict.fromkeys(left + right) if label in needed)
        operands.insert(first, (_contract(a.astype(dtype), left, b, right, kept), kept))
    result, labels = operands[0]
    return _keep(result.astype(dtype), labels, output)


def _next_pair(operands: Sequence[tuple[Tensor, str]]) -> tuple[int, int]:
    """Return the positions of the two operands to multiply: the least work, but outer products last."""

    def cost(pair: tuple[int, int]) -> tuple[bool, Dim]:
        (a, left), (b, right) = (operands[position] for position in pair)
        lengths = dict(zip(left + right, a.shape + b.shape, strict=True))
        return set(left).isdisjoint(right), product(lengths.values())

    return min(combinations(range(len(operands)), 2), key=cost) if len(operands) > 2 else (0, 1)


def _parse_subscripts(subscripts: Any, tensors: Sequence[Tensor]) -> tuple[Sequence[str], str]:
    """Return the labels of each operand and of the result, with digits for the axes of an ellipsis."""
    if not isinstance(subscripts, str):
        raise unsupported("np.einsum with lists of axes")
    given, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != len(tensors):
        raise ValueError(f"{subscripts!r} names {len(terms)} operands, not {len(tensors)}")
    counts = [x.ndim + 3 - len(term) if "..." in term else 0 for term, x in zip(terms, tensors, strict=True)]
    dots = [string.digits[: max(count, 0)][::-1] for count in counts]
    terms = [term.replace("...", digits) for term, digits in zip(terms, dots, strict=True)]
    if not arrow:
        output = "..." + "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))
    output = output.replace("...", max(dots, key=len))
    is_valid = len(set(output)) == len(output) and set(output) <= set("".join(terms))
    if not is_valid or [len(term) for term in terms] != [x.ndim for x in tensors]:
        raise ValueError(f"{subscripts!r} does not match operands of shapes {[x.shape for x in tensors]}")
    return terms, output


def _without_repeats(x: Tensor, labels: str) -> tuple[Tensor, str]:
    """Take the diagonal of the axes that share a label."""
    while label := next((label for label in labels if labels.count(label) > 1), None):
        first, second = [axis for axis, other in enumerate(labels) if other == label][:2]
        if x.shape[first] != x.shape[second]:
            raise ValueError(f"the axes {label!r} of shape {x.shape} differ in length")
        x, labels = views.diagonal(x, 0, first, second), labels.replace(label, "", 2) + label
    return x, labels


def _keep(x: Tensor, labels: str, kept: str) -> Tensor:
    """Sum over the axes whose labels are not in `kept`, and order the others as that does."""
    summed = tuple(axis for axis, label in enumerate(labels) if label not in kept)
    rest = [label for label in labels if label in kept]
    x = reductions.sum(x, summed, x.dtype) if summed else x
    return x.transpose([rest.index(label) for label in kept])


def _contract(a: Tensor, left: str, b: Tensor, right: str, output: str) -> Tensor:
    """Multiply two labelled operands, and sum over the labels that `output` lacks."""
    batch = "".join(x for x in left if x in right and x in output)
    summed = "".join(x for x in left if x in right and x not in output)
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
        result = reductions.sum(a * b.move_axis(-1, -2), -1, promote(a, b), keepdims=True)
    else:
        result = a @ b
    result = result.reshape((*result.shape[:-2], *row_shape, *column_shape))
    return _keep(result, batch + rows + columns, output)
