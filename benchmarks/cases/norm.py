"""Softmax and the normalizations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import jitkern as jk
from benchmarks import peers
from benchmarks.case import Array, Call, Case, Data, Draw, Entry, Shape, Work
from benchmarks.cases.reduction import LAYOUTS, any_shape, backward, laid_out
from benchmarks.peers import native
from benchmarks.peers.graphs import onnx
from jitkern.runtime.views import numpy_dtype


def one_pass(x: Array, ours: Callable[[], Call], rivals: list[Entry]) -> Work:
    """Work that reads an array and writes one like it."""
    return Work(ours, rivals, read=x.nbytes, written=x.nbytes)


def softmax(data: Data, shape: Shape, axis: int = -1, log: bool = False) -> Work:
    """Softmax or its logarithm."""
    x = data.normal(*shape, scale=3)
    name, operator = ("log_softmax", "LogSoftmax") if log else ("softmax", "Softmax")
    rivals = [peers.torch(name, x, axis), *onnx(f"y = {operator}<axis={axis}>(x)", {"x": x})]
    return one_pass(x, lambda: Call(getattr(jk, name), x, axis=axis), rivals)


def layer_norm(data: Data, shape: Shape) -> Work:
    """With a weight and a bias."""
    x, w, b = data.normal(*shape), data.normal(shape[1]), data.normal(shape[1])
    rivals = [
        peers.torch("layer_norm", x, shape[1:], w, b),
        *onnx("y = LayerNormalization(x, w, b)", {"x": x}, w=w, b=b),
        native.paddle_layer_norm(x, w, b),
    ]
    work = one_pass(x, lambda: Call(jk.layer_norm, x, w, b), rivals)
    work.tolerance = 1e-4 if data.dtype == np.float32 else 1e-7  # Some peers hold epsilon in float32.
    return work


def rms_norm(data: Data, shape: Shape) -> Work:
    """With a weight."""
    x, w = data.normal(*shape), data.normal(shape[1])
    nodes = """squares = Pow(x, two) mean = ReduceMean(squares, axes) padded = Add(mean, eps)
        root = Sqrt(padded) unit = Div(x, root) y = Mul(unit, w)"""
    real = data.dtype.type
    rivals = [
        peers.torch("rms_norm", x, shape[1:], w, 1e-6),
        *onnx(nodes, {"x": x}, w=w, two=real(2), eps=real(1e-6), axes=[-1]),
    ]
    return one_pass(x, lambda: Call(jk.rms_norm, x, w), rivals)


def batch_norm(data: Data, shape: Shape, last: bool = False, statistics: bool = False) -> Work:
    """With given statistics, or with the batch's own."""
    x = data.image(shape, last)
    w, b, mean, var = (abs(data.normal(shape[1])) + 0.5 for _ in range(4))
    given = (None, None) if statistics else (mean, var)
    rivals = [peers.torch("batch_norm", x, w, b, *given, statistics, 0.0, 1e-5, False)]
    if not statistics:
        rivals += onnx("y = BatchNormalization(x, w, b, mean, var)", {"x": x}, w=w, b=b, mean=mean, var=var)
    return one_pass(x, lambda: Call(jk.batch_norm, x, *given, w, b), rivals)


def group_norm(data: Data, shape: Shape, groups: int, last: bool = False) -> Work:
    """With a weight and a bias."""
    x, w, b = data.image(shape, last), data.normal(shape[1]), data.normal(shape[1])
    nodes = """grouped = Reshape(x, split) unit = InstanceNormalization(grouped, ones, zeros)
        whole = Reshape(unit, shape) scaled = Mul(whole, w) y = Add(scaled, b)"""
    constants = {
        "w": w[:, None, None],
        "b": b[:, None, None],
        "split": [shape[0], groups, -1],
        "shape": shape,
    }
    rivals = [
        peers.torch("group_norm", x, groups, w, b),
        *onnx(nodes, {"x": x}, ones=data.zeros(groups) + 1, zeros=data.zeros(groups), **constants),
    ]
    return one_pass(x, lambda: Call(jk.group_norm, x, groups=groups, weight=w, bias=b), rivals)


def varied(data: Data, name: str, shape: Shape, number: int, layout: str = "", how: str = "") -> Work:
    """Any of them against PyTorch, `how` being "gradient" or a narrow dtype. `number`: an axis, or groups."""
    dtype = numpy_dtype(how) if "16" in how else data.dtype
    x = laid_out(data, data.normal(*shape).astype(dtype), layout)
    width = shape[1 if name in ("group_norm", "batch_norm") else -1]
    names = () if "softmax" in name else ("weight",) if name == "rms_norm" else ("weight", "bias")
    arrays = {key: data.copy(data.normal(width).astype(dtype)) for key in names}
    options, in_torch = {
        "layer_norm": ({}, {"normalized_shape": shape[-1:]}),
        "rms_norm": ({}, {"normalized_shape": shape[-1:], "eps": 1e-6}),
        "group_norm": ({"groups": number}, {"num_groups": number}),
        "batch_norm": ({}, {"running_mean": None, "running_var": None, "training": True}),
    }.get(name, ({"axis": number}, {"dim": number}))

    def calling(library: Any, options: Any, x: Any, *values: Any) -> Any:
        return getattr(library, name)(x, **dict(zip(names, values, strict=True)), **options)

    if how == "gradient":
        return backward(
            data,
            partial(calling, jk, options),
            lambda torch, *args: calling(torch.nn.functional, in_torch, *args),
            x,
            *arrays.values(),
        )
    rivals = [peers.torch(f"nn.functional.{name}", x, **arrays, **in_torch)]
    work = one_pass(x, lambda: Call(getattr(jk, name), x, **arrays, **options), rivals)
    work.tolerance = 2e-2 if how else None
    return work


ROWS = ((1, 768), (5000, 10), (500, 100), (128, 768), (16384, 768))
NAMED = [
    *(Case(softmax, shape) for shape in (*ROWS, (5000, 3), (4, 30522))),
    *(Case(softmax, shape, log=True) for shape in ((5000, 10), (64, 1000))),
    Case(softmax, (2, 21, 1024), axis=1),
    *(Case(layer_norm, shape) for shape in ROWS),
    *(Case(rms_norm, shape) for shape in ((1, 4096), (5000, 10), (128, 768))),
    *(
        Case(batch_norm, (4, 35, 28, 28), last=last, statistics=own)
        for own in (False, True)
        for last in (False, True)
    ),
    Case(batch_norm, (2, 512, 7, 7)),
    *(Case(group_norm, (1, 96, 32, 32), 32, last=last) for last in (False, True)),
]


def draw(draw: Draw) -> Case:
    """Any of them, over rows or images."""
    batch, channels, *sides = image = draw.image()
    groups, shape = draw.pick(1, 2, 8), any_shape(draw)
    grouped = (batch, channels + -channels % groups, *sides)
    how: dict[str, Any] = {
        "layout": draw.pick(*LAYOUTS),
        "how": draw.pick("", "gradient", "gradient", "float16", "bfloat16"),
    }
    return draw.pick(
        Case(varied, draw.pick("softmax", "log_softmax"), shape, draw.randrange(len(shape)), **how),
        Case(varied, draw.pick("layer_norm", "rms_norm"), shape, -1, **how),
        Case(varied, "batch_norm", draw.pick(image, (draw.size(8, 2000), channels)), 1, **how),
        Case(varied, "group_norm", grouped, groups, **how),
        Case(softmax, draw.rows(1 << 23), axis=draw.pick(-1, -1, -2), log=draw.flag()),
        Case(draw.pick(layer_norm, rms_norm), draw.rows(1 << 23)),
        Case(batch_norm, image, last=draw.flag(), statistics=draw.flag()),
        Case(group_norm, grouped, groups, last=draw.flag()),
    )
