"""Running sums, products, maxima and minima along an axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitkern.generators.scan import scan
from jitkern.graph.basic import assign, copy, full, summed_as
from jitkern.graph.primitive import Implementation, Primitive, implements
from jitkern.graph.tensor import Node, Tensor, apply, current_graph
from jitkern.primitives.binary import where
from jitkern.primitives.concat import concat
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import product
from jitkern.runtime.views import FLOATS, Array


def accumulate(operation: str, x: Tensor, axis: int) -> Tensor:
    """Return NumPy's `accumulate` of "add", "multiply", "maximum" or "minimum", in the order of `x`."""
    is_extreme = operation in ("maximum", "minimum")
    dtype, order = x.dtype if is_extreme else summed_as(x.dtype), x.view.order
    if x.dtype in ("uint32", "uint64"):  # vectors hold only signed integers, which this shift orders alike
        shift = -(2**63) if is_extreme else 0
        return (accumulate(operation, x.astype("int64") + shift, axis) + shift).astype(dtype)
    is_saved = current_graph().has_gradients and operation != "add"  # the function may then update both
    x = copy(x, None, order) if is_saved else x.dense(order)
    totals = apply(Accumulate(operation, axis, dtype), [x], x.shape, dtype, order)
    return copy(totals, None, order) if is_saved else totals


@dataclass(frozen=True)
class Accumulate(Primitive):
    """The attributes of `accumulate`. Its input and its output are dense, in one order."""

    operation: str
    axis: int
    dtype: str

    def reference(self, *arrays: Array) -> Any:
        wide = "float64" if self.dtype in FLOATS else self.dtype
        return getattr(np, self.operation).accumulate(arrays[0].astype(wide), self.axis)

    def gradient(self, node: Node, grads: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        grad = grads[0].move_axis(self.axis, 0)
        if self.operation == "add" or grad.shape[0] < 2:
            return [_reversed(accumulate("add", _reversed(grad), 0)).move_axis(0, self.axis)]
        x, y = (each.move_axis(self.axis, 0) for each in (*node.inputs, *node.outputs))
        # Each total but the first has a slope to the total before it, and one to its own element.
        element, previous = x.narrow(0, 1, x.shape[0] - 1), y.narrow(0, 0, x.shape[0] - 1)
        if self.operation == "multiply":
            to_previous, to_element = element, previous
        else:
            is_record = element > previous if self.operation == "maximum" else element < previous
            to_previous, to_element = where(is_record, 0, 1).astype(grad.dtype), is_record
        one = full((1, *x.shape[1:]), 1, grad.dtype)
        totals = _reversed(_recurrence(concat([one, _reversed(to_previous)]), _reversed(grad)))
        return [(totals * concat([one, to_element])).move_axis(0, self.axis)]


def _reversed(x: Tensor) -> Tensor:
    return x.narrow(0, x.shape[0] - 1, x.shape[0], -1) if x.shape[0] > 1 else x


def _recurrence(factors: Tensor, terms: Tensor) -> Tensor:
    """Return t[i] = terms[i] + factors[i] * t[i - 1]. It is solved for pairs, and then filled in."""
    length = int(terms.shape[0])
    if length < 2:
        return terms
    pairs, later = length // 2, (length - 1) // 2
    (f0, f1), (t0, t1) = ([x.narrow(0, start, pairs, 2) for start in (0, 1)] for x in (factors, terms))
    odd, totals = _recurrence(f1 * f0, t1 + f1 * t0), copy(terms, None, terms.view.order)
    assign(totals.narrow(0, 1, pairs, 2), odd)
    even = terms.narrow(0, 2, later, 2) + factors.narrow(0, 2, later, 2) * odd.narrow(0, 0, later)
    assign(totals.narrow(0, 2, later, 2), even)
    return totals


@implements(Accumulate)
class GeneratedAccumulate(Implementation[Accumulate]):
    """One pass over the array."""

    def lower(self, plan: Plan) -> None:
        (x,), (y,), axis = self.inputs, self.outputs, self.attrs.axis
        if y.size != 0:
            inner = product(y.shape[each] for each in y.order[y.order.index(axis) + 1 :])
            outer = product(y.shape[each] for each in y.order[: y.order.index(axis)])
            signed = y._replace(dtype="int64") if y.dtype == "uint64" else y
            scan(plan, self.attrs.operation, x, signed, outer, y.shape[axis], inner)
