"""Keeps numbers that change from one trace of a function to the next out of the generated code.

In `x.sum() / len(x)`, each length is traced on its own. As a literal, each would also have its own kernel.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from jitkern.graph.tensor import Node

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
