"""Whole functions under `jk.jit`: formulas and small networks, written as for NumPy."""

from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np

import jitkern as jk
from benchmarks import peers
from benchmarks.case import Call, Case, Data, Draw, Shape, Work
from benchmarks.cases.reduction import LAYOUTS, laid_out
from benchmarks.peers import native
from benchmarks.peers.graphs import onnx

# Each is Python over the arrays x and z and the number a, then the same as ONNX nodes.
FORMULAS = {
    "axpy": ("a * x + z", "p = Mul(a, x) y = Add(p, z)"),
    "floor": ("maximum(x + z, a)", "s = Add(x, z) y = Max(s, a)"),
    "cubic": (
        "((x * a + z) * x + a) * x",
        "p = Mul(x, a) q = Add(p, z) r = Mul(q, x) s = Add(r, a) y = Mul(s, x)",
    ),
    "hypot": ("sqrt(x * x + z * z)", "p = Mul(x, x) q = Mul(z, z) s = Add(p, q) y = Sqrt(s)"),
    "gaussian": (
        "exp(-a * (x - z) * (x - z))",
        "d = Sub(x, z) n = Neg(a) p = Mul(n, d) q = Mul(p, d) y = Exp(q)",
    ),
    "gate": (
        "where(x > z, tanh(x), a * z)",
        "c = Greater(x, z) t = Tanh(x) p = Mul(a, z) y = Where(c, t, p)",
    ),
}
ROW_FORMULAS = {
    "entropy": ("-(x * log(x)).sum(1)", "l = Log(x) p = Mul(x, l) s = ReduceSum(p, axes) y = Neg(s)"),
    "distance": ("sqrt(((x - z) ** 2).sum(1))", "d = Sub(x, z) y = ReduceL2(d, axes)"),
    "normalize": ("x / x.sum(1)[:, None]", "s = ReduceSum(x, axes) y = Div(x, s)"),
}


@cache
def function_of(text: str, library: Any) -> Any:
    """The formula as a function that calls NumPy or PyTorch."""
    names = {name: getattr(library, name) for name in ("sqrt", "exp", "log", "tanh", "where")}
    return eval(f"lambda x, z, a: {text}", names | {"maximum": getattr(library, "clamp_min", np.maximum)})


def formula(data: Data, name: str, shape: Shape, layout: str = "") -> Work:
    """One formula over positive values."""
    text, nodes = (FORMULAS | ROW_FORMULAS)[name]
    x, z = (laid_out(data, each, layout) for each in (abs(data.normal(*shape)) + 0.01, data.normal(*shape)))
    a = data.dtype.type(0.75)
    in_numpy, in_torch = function_of(text, np), partial(function_of, text)
    arrays = {"x": x, "z": z} if "z" in text else {"x": x}
    rivals = [
        peers.numpy(in_numpy, x, z, a),
        peers.torch(in_torch, x, z, float(a)),
        peers.torch_compile(in_torch, x, z, float(a)),
        peers.numba(in_numpy, x, z, a),
        *([] if layout else onnx(nodes, arrays, a=a, axes=[1])),
    ]
    if name in FORMULAS:
        rivals.append(peers.numexpr(text, arrays | ({"a": np.array(a)} if name != "hypot" else {})))
    written = 0 if name in ("entropy", "distance") else x.nbytes
    return Work(
        lambda: Call(jk.jit(in_numpy), x, z, float(a)), rivals, read=len(arrays) * x.nbytes, written=written
    )


def add_relu(data: Data, size: int) -> Work:
    """Paddle's one fused vector kernel."""
    x, z = data.normal(size), data.normal(size)
    rivals = [
        peers.numpy(lambda: np.maximum(x + z, 0)),
        native.paddle_vector("VAddRelu", x, z, data.zeros(size)),
    ]
    return Work(
        lambda: Call(jk.jit(lambda x, z: jk.relu(x + z)), x, z), rivals, read=2 * x.nbytes, written=x.nbytes
    )


def network(layers: list[Any], relu: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A perceptron with the given (weight, bias) layers."""

    def forward(x: Any) -> Any:
        for w, b in layers[:-1]:
            x = relu(x @ w + b)
        w, b = layers[-1]
        return x @ w + b

    return forward


def mlp(data: Data, batch: int, widths: Shape) -> Work:
    """Inference with constant weights."""
    x = data.normal(batch, widths[0])
    layers = [[data.normal(k, n, scale=k**-0.5), data.normal(n)] for k, n in pairwise(widths)]
    nodes = " ".join(f"z{i} = Gemm(x{i}, w{i}, b{i}) x{i + 1} = Relu(z{i})" for i in range(len(layers) - 1))
    nodes += " y = Gemm(x{0}, w{0}, b{0})".format(len(layers) - 1)
    weights = {
        f"{name}{i}": array for i, layer in enumerate(layers) for name, array in zip("wb", layer, strict=True)
    }

    def relu(x: Any) -> Any:
        return np.maximum(x, 0)

    def in_torch(torch: Any) -> Any:
        return network(peers.tensors(layers), torch.relu)

    rivals = [
        peers.numpy(network(layers, relu), x),
        peers.torch(in_torch, x),
        peers.torch_compile(in_torch, x),
        *onnx(nodes, {"x0": x}, **weights),
    ]
    return Work(
        lambda: Call(jk.jit(network([(jk.constant(w), jk.constant(b)) for w, b in layers], relu)), x),
        rivals,
        flops=2 * batch * sum(w.size for w, _ in layers),
        read=sum(w.nbytes for w, _ in layers),
    )


NAMED = [
    Case(add_relu, 1000),
    *(Case(formula, name, (size,)) for name in FORMULAS for size in (100, 50_000)),
    *(Case(formula, name, (6_000_000,)) for name in ("axpy", "gaussian")),
    *(Case(formula, name, shape) for name in ROW_FORMULAS for shape in ((5000, 10), (200, 500))),
    *(Case(mlp, 1, widths) for widths in ((8, 32, 32, 2), (64, 128, 64, 10), (784, 256, 128, 10))),
    Case(mlp, 64, (64, 128, 64, 10)),
]


def draw(draw: Draw) -> Case:
    """A formula or a network."""
    if draw.random() < 0.3:
        return Case(
            mlp, draw.pick(1, draw.size(2, 100)), tuple(draw.size(4, 300) for _ in range(draw.pick(3, 4, 5)))
        )
    return Case(formula, draw.pick(*FORMULAS, *ROW_FORMULAS), draw.rows(1 << 22), layout=draw.pick(*LAYOUTS))
