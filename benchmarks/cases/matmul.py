"""Products of plain arrays, which no contestant may pack ahead of the call."""

import numpy as np

import jitkern as jk
from benchmarks import peers
from benchmarks.case import Array, Call, Case, Data, Draw, Shape, Work
from benchmarks.peers.graphs import onnx
from benchmarks.peers.native import libxsmm_matmul, paddle_matmul


def matrix(data: Data, shape: Shape, transposed: bool, strided: bool) -> Array:
    """A matrix, which may be stored as its transpose, and with gaps between the stored rows."""
    rows, columns = shape[::-1] if transposed else shape
    stored = data.normal(rows, columns + 5 * strided)[:, :columns]
    return stored.T if transposed else stored


def product(data: Data, mnk: Shape, transposed: str = "", strided: str = "", new: bool = False) -> Work:
    """c = a b for an (m, k) a and a (k, n) b, into a given c or a `new` one. The options name matrices."""
    m, n, k = mnk
    shapes = {"a": (m, k), "b": (k, n), "c": (m, n)}
    a, b, c = (matrix(data, shape, name in transposed, name in strided) for name, shape in shapes.items())
    out = {} if new else {"out": c}
    rivals = [peers.numpy(np.matmul, a, b, **out), peers.torch("mm", a, b, **out)]
    if not strided and "c" not in transposed:
        rivals += [peers.numpy(np.dot, a, b, *out.values()), *onnx("y = MatMul(a, b)", {"a": a, "b": b})]
    if not (strided or transposed or new):
        rivals += [libxsmm_matmul(a, b, c), paddle_matmul(a, b, c)]
    return Work(lambda: Call(jk.matmul, a, b, **out), rivals, 2 * m * n * k, a.nbytes + b.nbytes, c.nbytes)


def gemm(data: Data, mnk: Shape, transposed: str = "") -> Work:
    """2 a b + c / 2."""
    m, n, k = mnk
    shapes = {"a": (m, k), "b": (k, n), "c": (m, n)}
    a, b, c = (matrix(data, shape, name in transposed, False) for name, shape in shapes.items())
    rivals = [
        peers.numpy(lambda: 2 * (a @ b) + 0.5 * c),
        peers.torch("addmm", c, a, b, alpha=2, beta=0.5),
        *onnx("y = Gemm<alpha=2.0, beta=0.5>(a, b, c)", {"a": a, "b": b, "c": c}),
    ]
    read = a.nbytes + b.nbytes + c.nbytes
    return Work(lambda: Call(jk.gemm, a, b, c, 2.0, 0.5), rivals, 2 * m * n * k, read, c.nbytes)


def stacked(data: Data, left: Shape, right: Shape, transposed: str = "") -> Work:
    """Vectors, or stacks of matrices whose leading axes broadcast."""
    a, b = (
        data.normal(*shape[:-2], shape[-1], shape[-2]).mT if name in transposed else data.normal(*shape)
        for name, shape in (("a", left), ("b", right))
    )
    out = data.zeros(*np.shape(a @ b))
    rivals = [
        peers.numpy(np.matmul, a, b, out),
        peers.torch("matmul", a, b, out=out if a.ndim > 1 else None),
    ]
    rivals += onnx("y = MatMul(a, b)", {"a": a, "b": b})
    flops = 2 * out.size * left[-1]
    return Work(lambda: Call(jk.matmul, a, b, out=out), rivals, flops, a.nbytes + b.nbytes, out.nbytes)


def integers(data: Data, mnk: Shape) -> Work:
    """A product of integers as wide as the case's floats."""
    m, n, k = mnk
    a, b = (data.rng.integers(-99, 99, x, f"i{data.dtype.itemsize}") for x in ((m, k), (k, n)))
    return Work(lambda: Call(jk.matmul, a, b), [peers.numpy(np.matmul, a, b), peers.torch("mm", a, b)])


def batched(data: Data, count: int, mnk: Shape, transposed: str = "") -> Work:
    """Many small products in one call."""
    m, n, k = mnk
    return stacked(data, (count, m, k), (count, k, n), transposed)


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
    """One product, general or with one very long side, a batch, or a product with a vector."""
    m, n, k = mnk = draw.size(1, 1500), draw.size(2, 1500), draw.size(2, 1500)
    small = rows, columns, depth = draw.size(2, 80), draw.size(2, 80), draw.size(2, 80)
    long = tuple(draw.sample([draw.size(2000, 400_000), draw.size(1, 40), draw.size(1, 40)], 3))
    count, transposed = draw.size(4, 2000), draw.pick("", "", "a", "b", "ab")
    layout = {"transposed": transposed + draw.pick("", "", "", "c"), "strided": draw.pick("", "", "", "abc")}
    return draw.pick(
        *[Case(product, mnk, **layout, new=draw.flag())] * 4,
        *[Case(product, long, **layout)] * 2,
        Case(gemm, mnk, transposed=transposed),
        Case(batched, count, small, transposed=transposed),
        Case(batched, 10**7 // ((rows + columns) * depth + rows * columns), small, transposed=transposed),
        Case(integers, small),
        Case(stacked, *draw.pick(((k,), (k, n)), ((m, k), (k,)), ((m * k,), (m * k,)))),
        Case(stacked, *draw.pick(*broadcasts(count, rows, columns, depth)), transposed=transposed),
    )


def broadcasts(count: int, m: int, n: int, k: int) -> list[tuple[Shape, Shape]]:
    """Shapes of operands of which one, or each, is repeated."""
    return [((count, m, k), (k, n)), ((m, k), (count, k, n)), ((count // 4, 1, m, k), (4, k, n))]
