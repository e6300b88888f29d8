"""Fully connected layers, whose weights are constants unless they are called plain."""

from typing import Any

import numpy as np

import jitkern as jk
from benchmarks import peers
from benchmarks.case import Call, Case, Data, Draw, Work
from benchmarks.peers.graphs import onnx


def layer(data: Data, mnk: tuple[int, int, int], post: str = "", plain: bool = False) -> Work:
    """m rows of k inputs to n outputs, with a bias and maybe an activation."""
    m, n, k = mnk
    x, w, b = data.normal(m, k), data.weight(n, k), data.normal(n)

    def in_torch(torch: Any) -> Any:
        functional = torch.nn.functional
        return (
            (lambda *args: getattr(functional, post)(functional.linear(*args))) if post else functional.linear
        )

    nodes = "z = Gemm<transB=1>(x, w, b) " + f"y = {post.title() or 'Identity'}(z)"
    runtimes = onnx(nodes, {"x": x, "w": w, "b": b}) if plain else onnx(nodes, {"x": x}, w=w, b=b)
    rivals = [peers.torch(in_torch, x, w, b), *runtimes]
    if not post:
        columns = w.T if plain else w.T.copy()
        rivals.append(peers.numpy(lambda: np.dot(x, columns) + b))
    keep: Any = np.asarray if plain else jk.constant
    return Work(
        lambda: Call(jk.linear, x, keep(w), keep(b), post=getattr(jk, post) if post else None),
        rivals,
        flops=2 * m * n * k,
        read=x.nbytes + w.nbytes,
        written=m * n * x.itemsize,
    )


NAMED = [
    Case(layer, (128, 768, 768), label="bert"),
    Case(layer, (128, 3072, 768), post="gelu", label="bert"),
    Case(layer, (128, 768, 3072), label="bert"),
    Case(layer, (16, 1536, 384), post="gelu", label="minilm"),
    Case(layer, (16, 384, 1536), label="minilm"),
    Case(layer, (1, 1000, 2048), label="resnet"),
    *(Case(layer, mnk, post="relu") for mnk in ((1, 64, 64), (1, 256, 256), (32, 100, 50), (7, 333, 517))),
    Case(layer, (1000, 10, 128)),
    Case(layer, (1, 4096, 4096)),
]


def draw(draw: Draw) -> Case:
    """Any layer."""
    mnk = draw.size(1, 500), draw.size(2, 3000), draw.size(4, 3000)
    return Case(layer, mnk, post=draw.pick("", "relu", "gelu"), plain=draw.flag())
