"""Pooling over sequences of rows."""

import numpy as np

import jitkern as jk
from benchmarks import peers
from benchmarks.case import Array, Call, Case, Data, Draw, Work
from benchmarks.gradients import with_gradient
from benchmarks.peers.graphs import onnx
from benchmarks.peers.native import paddle_seq_pool


def matrix(data: Data, rows: int, width: int, layout: str) -> Array:
    """In C order by default, in "F" order, or "cropped" from a wider one."""
    if layout == "F":
        return data.normal(width, rows).T
    return data.normal(rows, width + 5 * (layout == "cropped"))[:, :width]


def single(data: Data, mode: str, shape: tuple[int, int], layout: str = "") -> Work:
    """One sequence, into a given array."""
    x, out = matrix(data, *shape, layout), data.zeros(shape[1])
    if mode == "max":
        rivals = [peers.numpy(np.maximum.reduce, x, 0, out=out), peers.torch("amax", x, 0, out=out)]
    else:
        # A product with a constant vector is the quickest way to add rows in NumPy and in PyTorch.
        weights = np.full(len(x), len(x) ** {"sum": 0, "mean": -1, "sqrt": -0.5}[mode], x.dtype)
        rivals = [peers.numpy(np.dot, weights, x, out), peers.torch("mv", x.T, weights, out=out)]
    if mode != "sqrt" and layout != "cropped":
        rivals += onnx(f"y = Reduce{mode.title()}(x, axes)", {"x": x}, axes=[0])
    if not layout:
        rivals.append(paddle_seq_pool(x, out, mode))
    return Work(lambda: Call(jk.seq_pool, x, mode=mode, out=out), rivals, read=x.nbytes)


def _sum_loop(x: Array, offsets: Array, mean: bool) -> Array:
    out = np.zeros((len(offsets) - 1, x.shape[1]), x.dtype)
    for bag in range(len(out)):
        for row in range(offsets[bag], offsets[bag + 1]):
            for column in range(x.shape[1]):
                out[bag, column] += x[row, column]
        if mean:
            out[bag] *= 1 / (offsets[bag + 1] - offsets[bag])
    return out


def ragged(data: Data, mode: str, count: int, length: int, width: int, layout: str = "") -> Work:
    """A batch of sequences of different lengths."""
    offsets = data.offsets(count, length)
    x, starts = matrix(data, offsets[-1], width, layout), offsets[:-1]
    rivals = [
        peers.torch("embedding_bag", x, np.arange(len(x)), starts, False, ("sum", "mean", "max").index(mode))
    ]
    if mode != "mean":
        rivals.append(peers.numpy((np.add if mode == "sum" else np.maximum).reduceat, x, starts))
    if mode != "max":
        rivals.append(peers.numba(_sum_loop, x, offsets, mode == "mean"))
    written = count * width * x.itemsize
    return Work(lambda: Call(jk.seq_pool, x, offsets, mode=mode), rivals, read=x.nbytes, written=written)


NAMED = [
    *(Case(single, "sum", shape) for shape in ((10, 16), (50, 64), (1000, 7), (200, 300), (100_000, 128))),
    *(Case(single, mode, (128, 384)) for mode in ("mean", "sqrt", "max")),
    *(Case(ragged, "sum", 256, 20, width) for width in (3, 10, 64, 300)),
    Case(ragged, "mean", 32, 40, 384),
    Case(ragged, "max", 256, 20, 50),
    Case(ragged, "mean", 8000, 20, 128),
]


def draw(draw: Draw) -> Case:
    """One sequence or a batch, in any mode and layout."""
    (rows, width), layout = draw.rows(1 << 23), draw.pick("", "", "", "F", "cropped")
    mode, length = draw.pick("sum", "mean", "max"), draw.size(2, 100)
    batch = Case(ragged, mode, rows // length + 1, length, width, layout=layout)
    one = Case(single, draw.pick(mode, mode, "sqrt"), (rows, width), layout=layout)
    return draw.pick(one, one, batch, batch, with_gradient(batch))
