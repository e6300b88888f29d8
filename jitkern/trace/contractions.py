"""NumPy's products that sum over axes, on tensors: `dot`, `tensordot`, `einsum` and their like."""

import math
import string
from typing import Any

import numpy as np

from jitkern.graph.arguments import lift
from jitkern.graph.basic import promote
from jitkern.graph.tensor import Tensor
from jitkern.trace import arithmetic, shapes
from jitkern.trace.errors import unsupported

__all__ = ["dot", "einsum", "inner", "outer", "tensordot", "vecdot"]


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
    return arithmetic.sum(a.move_axis(axis, -1) * b.move_axis(axis, -1), -1, promote(a, b))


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
    dots = [string.digits[: max(count, 0)][::-1] for count in counts]
    terms = [term.replace("...", digits) for term, digits in zip(terms, dots, strict=True)]
    if not arrow:
        output = "..." + "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))
    output = output.replace("...", max(dots, key=len))
    if any(len(set(term)) < len(term) for term in terms):
        raise unsupported("np.einsum over a diagonal")
    is_valid = len(set(output)) == len(output) and set(output) <= set("".join(terms))
    if not is_valid or [len(term) for term in terms] != [x.ndim for x in tensors]:
        raise ValueError(f"{subscripts!r} does not match operands of shapes {[x.shape for x in tensors]}")
    return terms, output


def _keep(x: Tensor, labels: str, kept: str) -> Tensor:
    """Sum over the axes whose labels are not in `kept`, and order the others as that does."""
    summed = tuple(axis for axis, label in enumerate(labels) if label not in kept)
    rest = [label for label in labels if label in kept]
    x = arithmetic.sum(x, summed, x.dtype) if summed else x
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
        result = arithmetic.sum(a * b.move_axis(-1, -2), -1, promote(a, b), keepdims=True)
    else:
        result = a @ b
    result = result.reshape((*result.shape[:-2], *row_shape, *column_shape))
    return _keep(result, batch + rows + columns, output)
