"""Functions of one value. Every contestant writes into a given array where it can."""

import numpy as np

import jitkern as jk
from benchmarks import peers
from benchmarks.case import Call, Case, Data, Draw, Work
from benchmarks.peers.graphs import onnx
from benchmarks.peers.native import paddle_vector

# name: PyTorch's function, ONNX nodes, Paddle's kernel
FUNCTIONS = {
    "relu": ("relu", "y = Relu(x)", "VRelu"),
    "square": ("square", "y = Mul(x, x)", "VSquare"),
    "exp": ("exp", "y = Exp(x)", "VExp"),
    "sigmoid": ("sigmoid", "y = Sigmoid(x)", "VSigmoid"),
    "tanh": ("tanh", "y = Tanh(x)", "VTanh"),
    "abs": ("abs", "y = Abs(x)", ""),
    "sqrt": ("sqrt", "y = Sqrt(x)", ""),
    "rsqrt": ("rsqrt", "s = Sqrt(x) y = Reciprocal(s)", ""),
    "log": ("log", "y = Log(x)", ""),
    "log1p": ("log1p", "", ""),
    "expm1": ("expm1", "", ""),
    "sin": ("sin", "y = Sin(x)", ""),
    "cos": ("cos", "y = Cos(x)", ""),
    "erf": ("erf", "y = Erf(x)", ""),
    "round": ("round", "y = Round(x)", ""),
    "gelu": ("_C._nn.gelu", "y = Gelu(x)", ""),
    "silu": ("_C._nn.silu", "s = Sigmoid(x) y = Mul(x, s)", ""),
    "mish": ("_C._nn.mish", "y = Mish(x)", ""),
    "elu": ("_C._nn.elu", "y = Elu(x)", ""),
    "softplus": ("_C._nn.softplus", "y = Softplus(x)", ""),
    "log_sigmoid": ("_C._nn.log_sigmoid", "", ""),
    "hardswish": ("_C._nn.hardswish", "y = HardSwish(x)", ""),
}
POSITIVE_ONLY = ("sqrt", "rsqrt", "log", "log1p")


def unary(data: Data, name: str, size: int) -> Work:
    """One function over a vector."""
    torch_name, nodes, paddle_kind = FUNCTIONS[name]
    x, out = data.normal(size), data.zeros(size)
    if name in POSITIVE_ONLY:
        x[:] = abs(x) + 0.01
    rivals = []
    if name == "relu":
        rivals += [peers.numpy(np.maximum, x, 0, out=out), peers.torch("clamp_min", x, 0, out=out)]
    else:
        rivals += [peers.numpy(getattr(np, name), x, out=out)] if hasattr(np, name) else []
        rivals += [peers.torch(torch_name, x, out=out)]
    rivals += onnx(nodes, {"x": x}) if nodes else []
    rivals += [paddle_vector(paddle_kind, x, out)] if paddle_kind else []
    return Work(lambda: Call(getattr(jk, name), x, out=out), rivals, read=x.nbytes, written=x.nbytes)


NAMED = [
    *(Case(unary, name, size) for name in list(FUNCTIONS)[:5] for size in (100, 2000)),
    *(Case(unary, name, 50_000) for name in FUNCTIONS),
    *(Case(unary, name, size) for name in ("relu", "exp") for size in (1_000_000, 12_000_000)),
]


def draw(draw: Draw) -> Case:
    """Any function, at any length."""
    return Case(unary, draw.pick(*FUNCTIONS), draw.size(1, 1 << 23))
