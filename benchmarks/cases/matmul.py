"""Products of plain arrays, which no contestant may pack ahead of the call."""

import numpy as np

import jitkern as jk
from benchmarks import peers
from benchmarks.case import Call, Case, Data, Draw, Work
from benchmarks.peers.graphs import onnx
from benchmarks.peers.native import libxsmm_matmul, paddle_matmul


def product(data: Data, mnk: tuple[int, int, int], transposed: str = "") -> Work:
    """An (m, k) by (k, n) product into a given array; `transposed` names the operands stored that way."""
    m, n, k = mnk
    a = data.normal(k, m).T if "a" in transposed else data.normal(m, k)
    b = data.normal(n, k).T if "b" in transposed else data.normal(k, n)
    out = data.zeros(m, n)
    rivals = [
        peers.numpy(np.dot, a, b, out),
        peers.torch("mm", a, b, out=out),
        *onnx("y = MatMul(a, b)", {"a": a, "b": b}),
    ]
    if not transposed:
        rivals += [libxsmm_matmul(a, b, out), paddle_matmul(a, b, out)]
    return Work(
        lambda: Call(jk.matmul, a, b, out=out), rivals, 2 * m * n * k, a.nbytes + b.nbytes, out.nbytes
    )


def batched(data: Data, count: int, mnk: tuple[int, int, int]) -> Work:
    """Many small products in one call."""
    m, n, k = mnk
    a, b, out = data.normal(count, m, k), data.normal(count, k, n), data.zeros(count, m, n)
    rivals = [
        peers.numpy(np.matmul, a, b, out),
        peers.torch("bmm", a, b, out=out),
        *onnx("y = MatMul(a, b)", {"a": a, "b": b}),
    ]
    flops = 2 * count * m * n * k
    return Work(lambda: Call(jk.matmul, a, b, out=out), rivals, flops, a.nbytes + b.nbytes, out.nbytes)


NAMED = [
    *(Case(product, (size,) * 3, label="small") for size in (4, 16, 23, 32, 64, 100, 128, 256)),
    *(
        Case(product, mnk, label="thin")
        for mnk in ((5000, 3, 3), (2000, 10, 64), (8, 8, 5000), (500, 500, 8))
    ),
    *(Case(product, mnk, label="vector") for mnk in ((1, 128, 128), (1, 1000, 512), (300, 1, 300))),
    Case(product, (4096, 1, 4096), label="vector"),
    *(
        Case(product, mnk, label="large")
        for mnk in ((512,) * 3, (1024,) * 3, (777, 1001, 913), (128, 3072, 768))
    ),
    *(Case(product, (size,) * 3, transposed=which) for size in (48, 500) for which in ("a", "b")),
    *(Case(batched, count, (size,) * 3) for count, size in ((5000, 3), (5000, 4), (1000, 8), (300, 17))),
    Case(batched, 12, (128, 128, 64)),
]


def draw(draw: Draw) -> Case:
    """One product or a batch."""
    if draw.random() < 0.25:
        return Case(batched, draw.size(4, 4000), (draw.size(2, 40), draw.size(2, 40), draw.size(2, 40)))
    mnk = draw.size(1, 1500), draw.size(2, 1500), draw.size(2, 1500)
    return Case(product, mnk, transposed=draw.pick("", "", "a", "b", "ab"))
