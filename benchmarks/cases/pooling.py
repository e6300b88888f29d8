"""Pooling, resampling and local response normalization, in both memory orders."""

import math

import jitkern as jk
from benchmarks import peers
from benchmarks.case import Call, Case, Data, Draw, Shape, Work
from benchmarks.peers.graphs import onnx


def pool(data: Data, kind: str, shape: Shape, size: int, stride: int, last: bool = False) -> Work:
    """Max or average pooling, padded by half the window."""
    x, padding = data.image(shape, last), (size - 1) // 2
    operator = "MaxPool<" if kind == "max" else "AveragePool<count_include_pad=1, "
    nodes = f"y = {operator}kernel_shape={[size] * 2}, strides={[stride] * 2}, pads={[padding] * 4}>(x)"
    return Work(
        lambda: Call(getattr(jk, f"{kind}_pool"), x, size=size, stride=stride, padding=padding),
        [peers.torch(f"nn.functional.{kind}_pool2d", x, size, stride, padding), *onnx(nodes, {"x": x})],
        read=x.nbytes,
        written=x.nbytes // stride**2,
    )


def resample(data: Data, mode: str, shape: Shape, size: Shape, last: bool = False) -> Work:
    """To a new height and width."""
    x = data.image(shape, last)
    torch_mode = {"nearest": "nearest-exact", "linear": "bilinear"}[mode]
    nodes = f'y = Resize<mode="{mode}", nearest_mode="round_prefer_ceil">(x, "", "", sizes)'
    rivals = [
        peers.torch("nn.functional.interpolate", x, size, mode=torch_mode),
        *onnx(nodes, {"x": x}, sizes=shape[:2] + size),
    ]
    written = math.prod(shape[:2] + size) * x.itemsize
    read = min(x.nbytes, written)
    return Work(lambda: Call(jk.resample, x, size=size, mode=mode), rivals, read=read, written=written)


def lrn(data: Data, shape: Shape, last: bool = False) -> Work:
    """Across five channels."""
    x = data.image(shape, last)
    rivals = [
        peers.torch("nn.functional.local_response_norm", x, 5, 0.5),
        *onnx("y = LRN<size=5, alpha=0.5>(x)", {"x": x}),
    ]
    return Work(lambda: Call(jk.lrn, x, size=5, alpha=0.5), rivals, read=x.nbytes, written=x.nbytes)


NAMED = [
    case
    for last in (False, True)
    for case in (
        Case(pool, "max", (1, 64, 112, 112), 3, 2, last=last, label="resnet"),
        Case(pool, "max", (32, 16, 8, 8), 2, 2, last=last),
        Case(pool, "max", (1, 3, 224, 224), 2, 2, last=last),
        Case(pool, "avg", (1, 35, 28, 28), 3, 1, last=last),
        Case(pool, "avg", (1, 128, 28, 28), 2, 2, last=last),
        Case(resample, "nearest", (1, 64, 20, 20), (40, 40), last=last),
        Case(resample, "linear", (1, 21, 32, 32), (64, 64), last=last),
        Case(resample, "linear", (1, 3, 375, 500), (224, 224), last=last),
        Case(lrn, (1, 96, 27, 27), last=last),
    )
]


def draw(draw: Draw) -> Case:
    """Any of the three."""
    shape, last = draw.image(), draw.flag()
    return draw.pick(
        Case(pool, "max", shape, draw.pick(2, 3), 2, last=last),
        Case(pool, draw.pick("max", "avg"), shape, draw.pick(3, 5), draw.pick(1, 2), last=last),
        Case(resample, "linear", shape, (draw.size(4, 2 * shape[2]), draw.size(4, 2 * shape[3])), last=last),
        Case(resample, "nearest", shape, (2 * shape[2], 2 * shape[3]), last=last),
        Case(lrn, shape, last=last),
    )
