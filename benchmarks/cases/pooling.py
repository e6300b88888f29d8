"""Pooling, resampling and local response normalization, in both memory orders."""

import math
from typing import Any

import jitkern as jk
from benchmarks import peers
from benchmarks.case import Array, Call, Case, Data, Draw, Shape, Work
from benchmarks.gradients import with_gradient
from benchmarks.peers.graphs import onnx


def image(data: Data, shape: Shape, last: bool, cropped: bool) -> Array:
    """An image, which may be cut out of one with longer rows."""
    return data.image((*shape[:-1], shape[-1] + 3 * cropped), last)[..., : shape[-1]]


def pool(
    data: Data,
    kind: str,
    shape: Shape,
    size: int,
    stride: int,
    last: bool = False,
    cropped: bool = False,
    dilated: bool = False,
    ceil: bool = False,
    inside: bool = False,
) -> Work:
    """Max or average pooling, padded by half the window. A mean may count only what is `inside` the image."""
    x, padding, axes = image(data, shape, last, cropped), (size - 1) // 2, len(shape) - 2
    options = {"stride": stride, "padding": padding, "ceil_mode": ceil}
    options |= {"dilation": 1 + dilated} if kind == "max" else {"count_include_pad": not inside}
    operator = f"AveragePool<count_include_pad={int(not inside)}"
    if kind == "max":
        operator = f"MaxPool<dilations={[1 + dilated] * axes}"
    window = f"kernel_shape={[size] * axes}, strides={[stride] * axes}, pads={[padding] * 2 * axes}"
    rivals = [peers.torch(f"nn.functional.{kind}_pool{axes}d", x, size, **options)]
    if not cropped:
        rivals += onnx(f"y = {operator}, {window}, ceil_mode={int(ceil)}>(x)", {"x": x})
    return Work(
        lambda: Call(getattr(jk, f"{kind}_pool"), x, size=size, **options),
        rivals,
        read=x.nbytes,
        written=x.nbytes // stride**axes,
    )


def global_pool(data: Data, kind: str, shape: Shape, last: bool = False) -> Work:
    """One window over each whole plane."""
    x, axes = data.image(shape, last), tuple(range(2, len(shape)))
    rivals = [
        peers.torch("amax" if kind == "max" else "mean", x, axes, True),
        *onnx(f"y = Global{'Max' if kind == 'max' else 'Average'}Pool(x)", {"x": x}),
    ]
    return Work(lambda: Call(getattr(jk, f"{kind}_pool"), x, size=shape[2:]), rivals, read=x.nbytes)


def resample(
    data: Data, mode: str, shape: Shape, size: Shape, last: bool = False, corners: bool = False
) -> Work:
    """To new spatial lengths."""
    x = data.image(shape, last)
    torch_mode = "nearest-exact" if mode == "nearest" else ("linear", "bilinear", "trilinear")[len(size) - 1]
    centres = f'coordinate_transformation_mode="{"align_corners" if corners else "half_pixel"}"'
    nodes = f'y = Resize<mode="{mode}", nearest_mode="round_prefer_ceil", {centres}>(x, "", "", sizes)'
    rivals = [
        peers.torch("nn.functional.interpolate", x, size, mode=torch_mode, align_corners=corners or None),
        *onnx(nodes, {"x": x}, sizes=shape[:2] + size),
    ]
    written = math.prod(shape[:2] + size) * x.itemsize
    longest = max(shape[2:])  # The peers round coordinates to float32, so their error grows with this.
    return Work(
        lambda: Call(jk.resample, x, size=size, mode=mode, align_corners=corners),
        rivals,
        read=min(x.nbytes, written),
        written=written,
        tolerance=3e-7 * longest if longest > 300 else None,
    )


def _lrn_within(torch: Any) -> Any:
    return lambda x: x / (1 + 0.5 * torch.nn.functional.avg_pool2d(x * x, 5, 1, 2)) ** 0.75


def lrn(data: Data, shape: Shape, last: bool = False, cropped: bool = False, within: bool = False) -> Work:
    """Across five channels, or five by five pixels `within` each."""
    x = image(data, shape, last, cropped)
    rivals = [peers.torch("nn.functional.local_response_norm", x, 5, 0.5)]
    if within:
        rivals = [peers.torch(_lrn_within, x)]
    elif not cropped:
        rivals += onnx("y = LRN<size=5, alpha=0.5>(x)", {"x": x})
    call = Call(jk.lrn, x, size=5, alpha=0.5, within_channel=within)
    return Work(lambda: call, rivals, read=x.nbytes, written=x.nbytes)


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
    """Any of the four, on one to three spatial axes, and a quarter of them with the gradient."""
    batch, channels, height, width = plane = draw.image()
    signal, volume = (height * width,), (height // 5 + 4, height // 4 + 4, width // 2 + 4)
    shape = draw.pick(plane, plane, plane, (batch, channels, *signal), (batch, channels, *volume))
    kind, last, corners = draw.pick("max", "avg"), draw.flag(), draw.random() < 0.3
    names = "cropped", "ceil", "dilated" if kind == "max" else "inside"
    options = {name: draw.random() < 0.2 for name in names}
    window = draw.pick((2, 2), (3, 2), (3, 1), (5, 1), (5, 2), (4, 4), (7, 3))
    pooled = Case(pool, kind, shape if min(shape[2:]) >= window[0] else plane, *window, last=last, **options)
    any_size = tuple(draw.size(length // 8 + 2, 2 * length) for length in shape[2:])
    scale = draw.pick(2, 2, 3, 1 / 3)  # No centre then lies between two pixels, where the peers differ.
    multiple = (batch, channels, *(length // 3 * 3 for length in shape[2:]))
    case = draw.pick(
        *[pooled] * 4,
        Case(global_pool, kind, shape, last=last),
        Case(resample, "linear", shape, any_size, last=last, corners=corners),
        Case(resample, "nearest", multiple, tuple(round(n * scale) for n in multiple[2:]), last=last),
        Case(lrn, plane, last=last, cropped=options["cropped"], within=corners),
    )
    return with_gradient(case) if draw.random() < 0.25 else case
