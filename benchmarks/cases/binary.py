"""Functions of several arrays, with broadcasting."""

from functools import partial

import numpy as np

import jitkern as jk
from benchmarks import peers
from benchmarks.case import Call, Case, Data, Draw, Shape, Work
from benchmarks.cases.eltwise import LAYOUTS, NARROW_TOLERANCES, laid_out, torch
from benchmarks.contest import TOLERANCES
from benchmarks.peers.graphs import onnx
from benchmarks.peers.native import paddle_vector

# name: ONNX operator, Paddle's kernels for an array and for a scalar
NATIVE = {
    "add": ("Add", "VAdd", "VAddBias"),
    "subtract": ("Sub", "VSub", ""),
    "multiply": ("Mul", "VMul", "VScal"),
    "divide": ("Div", "", ""),
    "maximum": ("Max", "", ""),
    "minimum": ("Min", "", ""),
    "power": ("Pow", "", ""),
    "less": ("Less", "", ""),
}
TORCH_NAMES = {"subtract": "sub", "multiply": "mul", "divide": "div", "power": "pow", "equal": "eq"}
TORCH_NAMES |= {name: f"bitwise_{name}" for name in ("left_shift", "right_shift")}
TESTS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
TESTS += ["logical_and", "logical_or", "logical_xor"]
ON_ANY = [*NATIVE, *TESTS, "fmax", "fmin", "remainder", "floor_divide"]
ON_FLOATS = [*ON_ANY, "copysign", "hypot", "arctan2", "logaddexp"]
ON_BITS = ["bitwise_and", "bitwise_or", "bitwise_xor"]


def pair(
    data: Data, name: str, shape: Shape, other: Shape, layout: str = "", dtypes: tuple[str, ...] = ()
) -> Work:
    """A function of two operands, the second broadcast to the first, into a given array."""
    first, second = dtypes or ("", "")
    values = data.normal(*shape)
    x = laid_out(data, abs(values) + 0.5 if name == "power" else values, layout, first)
    z = laid_out(data, data.normal(*other or (1,)), layout if other == shape else "", second).reshape(other)
    if (name == "power" or "shift" in name) and z.dtype.kind in "iu":
        z %= 4
    operand = z if other else z.item()
    result = getattr(np, name)(x[:1], np.broadcast_to(z, shape)[:1] if other else operand).dtype.name
    out = laid_out(data, values, "F" if layout == "F" else "", result)
    rivals = [peers.numpy(getattr(np, name), x, operand, out=out)]
    if first == second and first not in ("uint16", "uint32"):  # PyTorch lacks these, and promotes otherwise
        rivals += torch(TORCH_NAMES.get(name, name), x, z, out=out)
    if name in NATIVE and not layout and not dtypes:
        operator, array_kind, scalar_kind = NATIVE[name]
        rivals += onnx(f"y = {operator}(x, z)", {"x": x, "z": z if other else z.reshape(1)})
        rivals += [paddle_vector(array_kind, x, z, out)] if array_kind and other == shape else []
        rivals += [paddle_vector(scalar_kind, z, x, out)] if scalar_kind and not other else []
    ours, read = partial(Call, getattr(jk, name), x, operand, out=out), x.nbytes + z.nbytes
    tolerance = (TOLERANCES | NARROW_TOLERANCES).get(result)  # The result may be narrower than the case.
    return Work(ours, rivals, read=read, written=out.nbytes, tolerance=tolerance)


def power(data: Data, size: int, exponent: float, signed: bool = False) -> Work:
    """A number as the exponent. Signed bases, and results out of range, take the longer way."""
    x, out = data.normal(size), data.zeros(size)
    x[:] = np.clip(x, -1.5, 1.5) if signed else np.minimum(abs(x) + 0.01, 1.5)
    rivals = [peers.numpy(np.power, x, exponent, out=out), *torch("pow", x, exponent, out=out)]
    return Work(partial(Call, jk.power, x, exponent, out=out), rivals, read=x.nbytes, written=x.nbytes)


def clip(data: Data, shape: Shape, layout: str = "", dtype: str = "") -> Work:
    """Two numbers as the bounds."""
    x = laid_out(data, data.normal(*shape), layout, dtype)
    rivals = [peers.numpy(np.clip, x, 0, 6), *torch("clamp", x, 0, 6)]
    return Work(partial(Call, jk.clip, x, 0, 6), rivals, read=x.nbytes, written=x.nbytes)


def where(data: Data, size: int, number: bool = False) -> Work:
    """A choice between two arrays, or between an array and a number."""
    mask, x, z = data.normal(size) > 0, data.normal(size), data.normal(1 if number else size)
    other = z.item() if number else z
    rivals = [
        peers.numpy(np.where, mask, x, other),
        peers.torch("where", mask, x, z),
        *onnx("y = Where(mask, x, z)", {"x": x, "z": z, "mask": mask}),
    ]
    read = x.nbytes + z.nbytes + size
    return Work(partial(Call, jk.where, mask, x, other), rivals, read=read, written=x.nbytes)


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
    """Any function, with any kind of broadcasting, layout and dtypes."""
    rows, width = shape = draw.rows(1 << 22)
    layout, kind = draw.pick(*LAYOUTS), draw.random()
    if kind < 0.25:
        return draw.pick(
            Case(power, rows * width, draw.pick(2, 3, 5, -2, 200), signed=True),
            Case(power, rows * width, draw.pick(0.5, -0.5, -1, 1.5, 2.2, 80.5)),
            Case(clip, shape, layout=layout, dtype=draw.pick("", "", "uint8", "int32")),
            Case(where, rows * width, number=draw.flag()),
            Case(prelu, draw.image(), last=draw.flag()),
            Case(weighted_sum, rows * width),
        )
    other: Shape = draw.choice([shape, shape, (width,), (rows, 1), ()])
    if kind < 0.45:
        dtype = draw.pick("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "int64")
        name = draw.choice(
            TESTS + ON_BITS if dtype == "bool" else ON_ANY + ON_BITS + ["left_shift", "right_shift"]
        )
        return Case(pair, name, shape, other, layout=layout, dtypes=(dtype, dtype))
    mixed = [("float16",) * 2, ("bfloat16",) * 2, ("float32", "float64"), ("", "int32"), ("uint8", "")]
    dtypes = draw.choice(mixed) if kind < 0.6 else ()
    return Case(pair, draw.choice(ON_FLOATS), shape, other, layout=layout, dtypes=dtypes)
