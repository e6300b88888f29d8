"""What a trace can tell about Python numbers, and about results of arithmetic on them."""

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitkern.generators.formula import COPY
from jitkern.graph.basic import Map
from jitkern.graph.lengths import length_of
from jitkern.graph.tensor import Node, Tensor, current_graph, producer
from jitkern.runtime.views import INTEGERS

# For each function's code, the numbers of its last trace, with None for those that have ever changed.
_earlier: weakref.WeakKeyDictionary[object, list[object]] = weakref.WeakKeyDictionary()

_ARITHMETIC: dict[object, Callable[..., Any]] = {
    COPY.reference: lambda length: length,
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.negative: operator.neg,
    np.abs: abs,
    np.minimum: min,
    np.maximum: max,
}


def release_changing(function: Callable[..., Any], nodes: Sequence[Node]) -> None:
    """Make each literal of these nodes that differed in an earlier trace a value that kernels load.

    In `x.sum() / len(x)`, each length is traced on its own. As a literal, each would have its own kernel too.
    """
    inputs = (x.view.buffer for node in nodes for x in node.inputs if x is not None)
    buffers = [buffer for buffer in dict.fromkeys(inputs) if buffer.data is not None]
    key = getattr(function, "__code__", type(function))
    earlier = _earlier.get(key, [])
    if len(earlier) == len(buffers):
        for buffer, number in zip(buffers, earlier, strict=True):
            if buffer.number != number:
                buffer.number = None
    _earlier[key] = [buffer.number for buffer in buffers]


def within(x: Tensor, low: float, high: float) -> bool | None:
    """Like `Tensor.within`, but it also sees through the negation of an integer, and sums with literals."""
    node = producer(x)
    if node is None or not isinstance(node.primitive, Map):
        return x.within(low, high)
    name, (first, *rest) = node.primitive.operation.name, node.inputs
    left, right = first.view.buffer.number, rest[0].view.buffer.number if rest else None
    if name == "negative":
        return within(first, -high, -low)
    if name in ("add", "subtract") and isinstance(right, int):
        shift = right if name == "add" else -right
        return within(first, low - shift, high - shift)
    if name == "add" and isinstance(left, int):
        return within(rest[0], low - left, high - left)
    return within(rest[0], left - high, left - low) if name == "subtract" and isinstance(left, int) else None


def as_length(x: Tensor) -> Any:
    """Return an integer that follows from a call's numbers and shapes as a length, or else None."""
    buffer, graph = x.view.buffer, current_graph()
    writers = graph.writers.get(buffer, [])
    if x.ndim or len(writers) > 1:
        return None
    if not writers:
        return length_of(x.as_size())
    if buffer not in graph.lengths:
        graph.lengths[buffer] = None if buffer.is_argument else _length_from(writers[0], x.dtype)
    return graph.lengths[buffer]


def _length_from(node: Node, dtype: str) -> Any:
    ufunc = node.primitive.operation.reference if isinstance(node.primitive, Map) else None
    if ufunc not in _ARITHMETIC or dtype not in INTEGERS:
        return None
    operands = list(map(as_length, node.inputs))
    if any(operand is None for operand in operands):
        return None
    length, limits = _ARITHMETIC[ufunc](*operands), np.iinfo(dtype)
    return length if limits.min <= length <= limits.max else None  # NumPy's would wrap around
