"""Functions of one value. Every contestant writes into a given array where it can."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import ml_dtypes
import numpy as np

import jitkern as jk
from benchmarks import peers
from benchmarks.case import Array, Call, Case, Data, Draw, Entry, Shape, Work
from benchmarks.peers.graphs import onnx
from benchmarks.peers.native import paddle_vector

# name: ONNX nodes, Paddle's kernel
COMMON = {
    "relu": ("y = Relu(x)", "VRelu"),
    "square": ("y = Mul(x, x)", "VSquare"),
    "exp": ("y = Exp(x)", "VExp"),
    "sigmoid": ("y = Sigmoid(x)", "VSigmoid"),
    "tanh": ("y = Tanh(x)", "VTanh"),
    "rsqrt": ("s = Sqrt(x) y = Reciprocal(s)", ""),
    "silu": ("s = Sigmoid(x) y = Mul(x, s)", ""),
    "hardswish": ("y = HardSwish(x)", ""),
}
COMMON |= dict.fromkeys(("log1p", "expm1", "log_sigmoid"), ("", ""))
COMMON |= {
    name: (f"y = {name.title()}(x)", "")
    for name in ("abs", "sqrt", "log", "sin", "cos", "erf", "round", "gelu", "mish", "elu", "softplus")
}
CIRCULAR = ("tan", "sinh", "cosh", "arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh")
NOT_IN_ONNX = ("negative", "cbrt", "rint", "trunc", "exp2", "log2", "log10", "hardsigmoid")
FUNCTIONS = COMMON | dict.fromkeys(NOT_IN_ONNX, ("", ""))
FUNCTIONS |= {
    name: (f"y = {name.replace('arc', 'a').title()}(x)", "")
    for name in (*CIRCULAR, "sign", "reciprocal", "floor", "ceil")
}
TESTS = ("isnan", "isinf", "isfinite", "signbit", "logical_not")
ON_INTEGERS = ("abs", "negative", "sign", "square", "relu", "invert", "logical_not", "sqrt")
ACTIVATIONS = ("gelu", "silu", "mish", "elu", "softplus", "log_sigmoid", "hardswish", "hardsigmoid")
TORCH_NAMES = {name: f"_C._nn.{name}" for name in ACTIVATIONS} | {"invert": "bitwise_not", "rint": "round"}
OPTIONS: dict[str, tuple[dict[str, Any], str]] = {  # name: keywords, and PyTorch's function for them
    "relu": ({"slope": 0.01}, "_C._nn.leaky_relu"),
    "gelu": ({"approximate": "tanh"}, "_C._nn.gelu"),
}
DOMAINS: dict[str, Callable[[Array], Array]] = {
    **dict.fromkeys(("sqrt", "rsqrt", "log", "log1p", "log2", "log10"), lambda x: abs(x) + 0.01),
    **dict.fromkeys(("arcsin", "arccos", "arctanh"), lambda x: 0.99 * np.tanh(x)),
    "arccosh": lambda x: abs(x) + 1,
}
NARROW_TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2}
LAYOUTS = ("", "", "", "F", "rows", "stepped", "reversed")


def laid_out(data: Data, values: Array, layout: str = "", dtype: str = "") -> Array:
    """The values in F order, in rows with gaps, in every other element or backwards, and as `dtype`."""
    kind = np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype or values.dtype)
    *leading, width = values.shape
    if layout == "F":
        array = data.zeros(*values.shape[::-1], dtype=kind).T
    else:
        stored = {"rows": width + 5, "stepped": 2 * width}.get(layout, width)
        step = {"stepped": 2, "reversed": -1}.get(layout, 1)
        array = data.zeros(*leading, stored, dtype=kind)[..., ::step][..., :width]
    array[...] = np.minimum(abs(values) * 20, 100) + 1 if kind.kind in "iu" else values
    return array


def torch(name: str, *args: Any, **kwargs: Any) -> list[Entry]:
    """PyTorch's entry, unless an array runs backwards. NumPy's bfloat16 is passed as its bits."""

    def tensor(value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype == ml_dtypes.bfloat16:
            return peers.tensors(value.view(np.int16)).view(peers.load_torch().bfloat16)
        return peers.tensors(value)

    def prepare() -> Call:
        function = attrgetter(name)(peers.load_torch())
        return Call(function, *map(tensor, args), **{key: tensor(kwargs[key]) for key in kwargs})

    backwards = any(min(getattr(arg, "strides", ()), default=0) < 0 for arg in args)
    return [] if backwards else [Entry("torch", prepare)]


def unary(
    data: Data, name: str, shape: int | Shape, layout: str = "", dtype: str = "", scale: float = 0
) -> Work:
    """One function over an array, whose values are about `scale` if that is given."""
    values = data.normal(*np.atleast_1d(shape).tolist(), scale=scale or 1)
    x = laid_out(data, DOMAINS.get(name, np.asarray)(values), layout, dtype)
    result = "bool" if name in TESTS else np.sqrt(x[:0]).dtype.name if name == "sqrt" else dtype
    out = laid_out(data, values, "F" if layout == "F" else "", result)
    rivals = [peers.numpy(getattr(np, name), x, out=out)] if hasattr(np, name) else []
    if name == "relu":
        rivals += [peers.numpy(np.maximum, x, 0, out=out), *torch("clamp_min", x, 0, out=out)]
    elif name in ("isnan", "isinf", "isfinite"):
        rivals += torch(name, x)
    elif name != "cbrt":
        rivals += torch(TORCH_NAMES.get(name, name), x, out=out)
    if name in FUNCTIONS and not layout and not dtype and not scale:
        nodes, paddle_kind = FUNCTIONS[name]
        rivals += onnx(nodes, {"x": x}) if nodes else []
        rivals += [paddle_vector(paddle_kind, x, out)] if paddle_kind else []
    ours = partial(Call, getattr(jk, name), x, out=out)
    return Work(ours, rivals, read=x.nbytes, written=out.nbytes, tolerance=NARROW_TOLERANCES.get(result))


def variant(data: Data, name: str, shape: Shape) -> Work:
    """An activation with its option, into a new array."""
    x, (options, torch_name) = data.normal(*shape), OPTIONS[name]
    rivals = torch(torch_name, x, **options) if name == "gelu" else torch(torch_name, x, *options.values())
    return Work(partial(Call, getattr(jk, name), x, **options), rivals, read=x.nbytes, written=x.nbytes)


def gradient(data: Data, name: str, shape: Shape) -> Work:
    """The gradient of a function's input, from that of its result."""
    x, g = DOMAINS.get(name, np.asarray)(data.normal(*shape)), data.normal(*shape)
    function = getattr(jk, name)

    def theirs(module: Any) -> Callable[..., Any]:
        forward = attrgetter(TORCH_NAMES.get(name, name))(module)
        return module.enable_grad()(lambda x, g: module.autograd.grad(forward(x.requires_grad_()), x, g))

    ours = partial(Call, jk.jit(lambda x, g: jk.vjp(function, x)[1](g)), x, g)
    return Work(ours, [peers.torch(theirs, x, g)], read=2 * x.nbytes, written=x.nbytes)


NAMED = [
    *(Case(unary, name, size) for name in list(COMMON)[:5] for size in (100, 2000)),
    *(Case(unary, name, 50_000) for name in COMMON),
    *(Case(unary, name, size) for name in ("relu", "exp") for size in (1_000_000, 12_000_000)),
]


def draw(draw: Draw) -> Case:
    """Any function, on any layout and dtype."""
    shape, layout, kind = draw.rows(1 << 22), draw.pick(*LAYOUTS), draw.random()
    if kind < 0.1:
        dtype = draw.pick("int8", "uint8", "int16", "int32", "int64")
        return Case(unary, draw.pick(*ON_INTEGERS), shape, layout=layout, dtype=dtype)
    if kind < 0.15:
        return Case(unary, draw.pick("sin", "cos", "tan"), shape, scale=draw.pick(100, 10**4, 10**7))
    if kind < 0.2:
        return Case(variant, draw.pick(*OPTIONS), shape)
    if kind < 0.3:
        return Case(gradient, draw.pick(*COMMON), shape)
    dtype = draw.pick("", "", "", "", "", *NARROW_TOLERANCES)
    return Case(unary, draw.pick(*FUNCTIONS, *TESTS), shape, layout=layout, dtype=dtype)
