"""Python numbers in a trace.

Those that change from one trace of a function to the next stay out of the generated code.
In `x.sum() / len(x)`, each length is traced on its own. As a literal, each would also have its own kernel.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from jitkern.graph.basic import Map
from jitkern.graph.tensor import Node, Tensor, current_graph

# For each function's code, the numbers of its last trace, with None for those that have ever changed.
_earlier: weakref.WeakKeyDictionary[object, list[object]] = weakref.WeakKeyDictionary()


def release_changing(function: Callable[..., Any], nodes: Sequence[Node]) -> None:
    """Make each literal of these nodes that differed in an earlier trace a value that kernels load."""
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
    node = next((node for node in reversed(current_graph().nodes) if x in node.outputs), None)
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
