"""Convolutions with constant weights and a bias, padded by half the window."""

import math
from typing import Any

import numpy as np

import jitkern as jk
from benchmarks import peers
from benchmarks.case import Call, Case, Data, Draw, Shape, Work
from benchmarks.peers.graphs import onnx


def conv(
    data: Data,
    shape: Shape,
    out: int,
    size: int,
    stride: int = 1,
    groups: int = 1,
    last: bool = False,
    transposed: bool = False,
) -> Work:
    """A layer with `out` channels and a window `size` wide on each axis."""
    axes, padding = len(shape) - 2, (size - 1) // 2
    x, b = data.image(shape, last), data.normal(out)
    channels = (shape[1], out // groups) if transposed else (out, shape[1] // groups)
    w = data.weight(*channels, *[size] * axes)
    name, operator = ("conv_transpose", "ConvTranspose") if transposed else ("conv", "Conv")
    options = {"stride": stride, "padding": padding, "groups": groups}
    torch_weight = np.moveaxis(np.moveaxis(w, 1, -1).copy(), -1, 1) if last else w
    nodes = f"y = {operator}<strides={[stride] * axes}, pads={[padding] * 2 * axes}, group={groups}>(x, w, b)"
    rivals = [peers.torch(f"{name}{axes}d", x, torch_weight, b, **options), *onnx(nodes, {"x": x}, w=w, b=b)]

    if transposed:
        pixels = math.prod((side - 1) * stride - 2 * padding + size for side in shape[2:])
    else:
        pixels = math.prod((side + 2 * padding - size) // stride + 1 for side in shape[2:])
    return Work(
        lambda: Call(getattr(jk, name), x, jk.constant(w), jk.constant(b), **options),
        rivals,
        flops=2 * shape[0] * w.size * (math.prod(shape[2:]) if transposed else pixels),
        read=x.nbytes // (stride**axes if size == 1 and not transposed else 1) + w.nbytes,
        written=shape[0] * out * pixels * x.itemsize,
    )


# label, input, output channels, window, other options
LAYERS: list[tuple[str, Shape, int, int, dict[str, Any]]] = [
    ("resnet first", (1, 3, 224, 224), 64, 7, {"stride": 2}),
    ("resnet 3x3", (1, 64, 56, 56), 64, 3, {}),
    ("resnet 3x3", (1, 128, 56, 56), 128, 3, {"stride": 2}),
    ("resnet 3x3", (1, 256, 14, 14), 256, 3, {}),
    ("resnet 3x3", (1, 512, 7, 7), 512, 3, {}),
    ("resnet 1x1", (1, 64, 56, 56), 256, 1, {}),
    ("resnet 1x1", (1, 1024, 14, 14), 256, 1, {}),
    ("resnet 1x1", (1, 512, 28, 28), 1024, 1, {"stride": 2}),
    ("mobilenet first", (1, 3, 224, 224), 32, 3, {"stride": 2}),
    ("mobilenet 1x1", (1, 144, 56, 56), 24, 1, {}),
    ("mobilenet depthwise", (1, 32, 112, 112), 32, 3, {"groups": 32}),
    ("mobilenet depthwise", (1, 144, 56, 56), 144, 3, {"groups": 144, "stride": 2}),
    ("mobilenet depthwise", (1, 576, 14, 14), 576, 3, {"groups": 576}),
    ("odd depthwise", (2, 37, 19, 23), 37, 5, {"groups": 37}),
    ("odd", (3, 19, 17, 23), 35, 3, {}),
    ("digits", (32, 1, 8, 8), 16, 3, {}),
    ("grouped", (1, 128, 28, 28), 128, 3, {"groups": 32}),
    ("1d", (1, 80, 500), 128, 5, {}),
    ("3d", (1, 16, 12, 24, 24), 32, 3, {}),
    ("up", (1, 128, 16, 16), 64, 4, {"stride": 2, "transposed": True}),
    ("up", (1, 32, 64, 64), 3, 4, {"stride": 2, "transposed": True}),
]
NAMED = [
    Case(conv, shape, out, size, **options, last=last, label=label)
    for label, shape, out, size, options in LAYERS
    for last in (False, True)
]


def draw(draw: Draw) -> Case:
    """A dense, depthwise or transposed layer."""
    shape, size = draw.image(), draw.pick(1, 3, 3, 5)
    options: dict[str, Any] = {"stride": draw.pick(1, 1, 2), "last": draw.flag()}
    if draw.random() < 0.3:
        return Case(conv, shape, shape[1], max(size, 3), groups=shape[1], **options)
    return Case(conv, shape, draw.size(3, 200), size, transposed=draw.random() < 0.15, **options)
