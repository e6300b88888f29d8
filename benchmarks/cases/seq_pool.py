"""Pooling over sequences of rows."""

import numpy as np

import jitkern as jk
from benchmarks import peers
from benchmarks.case import Array, Call, Case, Data, Draw, Work
from benchmarks.peers.graphs import onnx
from benchmarks.peers.native import paddle_seq_pool


def single(data: Data, mode: str, shape: tuple[int, int]) -> Work:
    """One sequence, into a given array."""
    x, out = data.normal(*shape), data.zeros(shape[1])
    if mode == "max":
        rivals = [peers.numpy(np.maximum.reduce, x, 0, out=out), peers.torch("amax", x, 0, out=out)]
    else:
        # A product with a constant vector is the quickest way to add rows in NumPy and in PyTorch.
        weights = np.full(len(x), len(x) ** {"sum": 0, "mean": -1, "sqrt": -0.5}[mode], x.dtype)
        rivals = [peers.numpy(np.dot, weights, x, out), peers.torch("mv", x.T, weights, out=out)]
    if mode != "sqrt":
        rivals += onnx(f"y = Reduce{mode.title()}(x, axes)", {"x": x}, axes=[0])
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


def ragged(data: Data, mode: str, count: int, length: int, width: int) -> Work:
    """A batch of sequences of different lengths."""
    offsets = data.offsets(count, length)
    x, starts = data.normal(offsets[-1], width), offsets[:-1]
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
    """One sequence or a batch, in any mode."""
    rows, width = draw.rows()
    mode, length = draw.pick("sum", "mean", "max"), draw.size(2, 100)
    if draw.flag():
        return Case(single, mode, (rows, width))
    return Case(ragged, mode, rows // length + 1, length, width)
