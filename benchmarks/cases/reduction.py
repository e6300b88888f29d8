"""Reductions over any axes."""

from typing import Any

import numpy as np

import jitkern as jk
from benchmarks import peers
from benchmarks.case import Call, Case, Data, Draw, Shape, Work
from benchmarks.peers.graphs import onnx

# name: NumPy's function, PyTorch's, ONNX operator
FUNCTIONS: dict[str, tuple[Any, str, str]] = {
    "sum": (np.add.reduce, "sum", "ReduceSum"),
    "mean": (np.mean, "mean", "ReduceMean"),
    "max": (np.maximum.reduce, "amax", "ReduceMax"),
    "argmax": (np.ndarray.argmax, "argmax", ""),
    "logsumexp": (None, "logsumexp", "ReduceLogSumExp"),
    "norm": (np.linalg.norm, "linalg.vector_norm", "ReduceL2"),
}


def reduce(data: Data, name: str, shape: Shape, axis: int | Shape) -> Work:
    """One reduction. The values have a mean of one, so that sums do not cancel."""
    in_numpy, torch_name, operator = FUNCTIONS[name]
    x = data.normal(*shape)
    x += 1
    rivals = [
        peers.torch(torch_name, x, dim=axis),
        *([peers.numpy(in_numpy, x, axis=axis)] if in_numpy else []),
    ]
    if operator:
        rivals += onnx(f"y = {operator}(x, axes)", {"x": x}, axes=np.atleast_1d(axis))
    else:
        rivals += onnx(f"y = ArgMax<axis={axis}>(x)", {"x": x})
    return Work(lambda: Call(getattr(jk, name), x, axis=axis), rivals, read=x.nbytes)


NAMED = [
    *(Case(reduce, "sum", (size,), 0) for size in (100, 100_000, 24_000_000)),
    *(Case(reduce, "sum", shape, axis) for shape in ((10_000, 3), (5000, 10), (300, 500)) for axis in (0, 1)),
    Case(reduce, "sum", (24_000, 1000), 0),
    *(Case(reduce, name, shape, 1) for name in list(FUNCTIONS)[2:] for shape in ((5000, 10), (128, 1000))),
    *(Case(reduce, name, (300, 500), 0) for name in ("max", "argmax")),
    Case(reduce, "mean", (1, 2048, 7, 7), (2, 3)),
    Case(reduce, "mean", (8, 35, 14, 14), (0, 2, 3)),
]


def draw(draw: Draw) -> Case:
    """Any reduction of a matrix."""
    return Case(reduce, draw.pick(*FUNCTIONS), draw.rows(1 << 23), draw.pick(0, 1))
