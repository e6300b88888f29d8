"""Functions of several arrays, with broadcasting."""

import numpy as np

import jitkern as jk
from benchmarks import peers
from benchmarks.case import Call, Case, Data, Draw, Shape, Work
from benchmarks.peers.graphs import onnx
from benchmarks.peers.native import paddle_vector

# name: PyTorch's function, ONNX operator, Paddle's kernels for an array and for a scalar
FUNCTIONS = {
    "add": ("add", "Add", "VAdd", "VAddBias"),
    "subtract": ("sub", "Sub", "VSub", ""),
    "multiply": ("mul", "Mul", "VMul", "VScal"),
    "divide": ("div", "Div", "", ""),
    "maximum": ("maximum", "Max", "", ""),
    "power": ("pow", "Pow", "", ""),
    "less": ("lt", "Less", "", ""),
}


def pair(data: Data, name: str, shape: Shape, other: Shape) -> Work:
    """A function of two operands, the second broadcast to the first, into a given array."""
    torch_name, operator, array_kind, scalar_kind = FUNCTIONS[name]
    x, z = data.normal(*shape), data.normal(*other)
    if name == "power":
        x[...] = abs(x) + 0.5
    out = data.zeros(*shape, dtype=bool if name == "less" else None)
    operand = z if other else float(z)
    rivals = [
        peers.numpy(getattr(np, name), x, operand, out=out),
        peers.torch(torch_name, x, z, out=out),
        *onnx(f"y = {operator}(x, z)", {"x": x, "z": z if other else z.reshape(1)}),
    ]
    if array_kind and other == shape:
        rivals.append(paddle_vector(array_kind, x, z, out))
    if scalar_kind and not other:
        rivals.append(paddle_vector(scalar_kind, z, x, out))
    return Work(
        lambda: Call(getattr(jk, name), x, operand, out=out),
        rivals,
        read=x.nbytes + z.nbytes,
        written=out.nbytes,
    )


def where(data: Data, size: int) -> Work:
    """A choice between two arrays."""
    mask, x, z = data.normal(size) > 0, data.normal(size), data.normal(size)
    rivals = [
        peers.numpy(np.where, mask, x, z),
        peers.torch("where", mask, x, z),
        *onnx("y = Where(mask, x, z)", {"x": x, "z": z, "mask": mask}),
    ]
    return Work(lambda: Call(jk.where, mask, x, z), rivals, read=2 * x.nbytes + size, written=x.nbytes)


def prelu(data: Data, shape: Shape, last: bool = False) -> Work:
    """One slope a channel."""
    x, slopes = data.image(shape, last), data.normal(shape[1])
    rivals = [peers.torch("prelu", x, slopes), *onnx("y = PRelu(x, s)", {"x": x}, s=slopes.reshape(-1, 1, 1))]
    return Work(lambda: Call(jk.prelu, x, slopes), rivals, read=x.nbytes, written=x.nbytes)


def weighted_sum(data: Data, size: int) -> Work:
    """Three scaled arrays."""
    a, b, c = (data.normal(size) for _ in range(3))
    nodes = "p = Mul(a, s) q = Mul(b, s) r = Mul(c, s) y = Sum(p, q, r)"
    rivals = [
        peers.numpy(lambda: 0.3 * a + 0.3 * b + 0.3 * c),
        peers.torch(lambda _: lambda a, b, c: (a * 0.3).add_(b, alpha=0.3).add_(c, alpha=0.3), a, b, c),
        *onnx(nodes, {"a": a, "b": b, "c": c}, s=data.dtype.type(0.3)),
    ]
    return Work(
        lambda: Call(jk.weighted_sum, [a, b, c], [0.3] * 3), rivals, read=3 * a.nbytes, written=a.nbytes
    )


NAMED = [
    *(Case(pair, "add", (size,), (size,)) for size in (1000, 50_000, 1_000_000, 12_000_000)),
    *(Case(pair, name, (1000,), ()) for name in ("add", "multiply")),
    *(Case(pair, name, (1000,), (1000,)) for name in ("subtract", "multiply")),
    *(Case(pair, name, (50_000,), (50_000,)) for name in ("divide", "maximum", "power", "less")),
    *(Case(pair, "add", (5000, width), other) for width in (3, 10) for other in ((width,), (5000, 1))),
    Case(pair, "add", (128, 768), (768,)),
    Case(pair, "multiply", (2, 60, 14, 14), (60, 1, 1)),
    Case(where, 50_000),
    Case(weighted_sum, 50_000),
    *(Case(prelu, (1, 35, 28, 28), last=last) for last in (False, True)),
]


def draw(draw: Draw) -> Case:
    """Any function, with any kind of broadcasting."""
    rows, width = draw.rows(1 << 23)
    other: Shape = draw.choice([(rows, width), (width,), (rows, 1), ()])
    return Case(pair, draw.pick(*FUNCTIONS), (rows, width), other)
