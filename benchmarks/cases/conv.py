"""Convolutions with a bias, padded by half the window; their gradients; and convolutions of bytes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

import jitkern as jk
from benchmarks import peers
from benchmarks.case import Array, Call, Case, Data, Draw, Shape, Work
from benchmarks.peers.graphs import onnx


@dataclass
class Layer:
    """A layer with `out` channels. Its window has a `size` for each axis, or one for all."""

    shape: Shape
    out: int
    size: int | Shape
    stride: int = 1
    dilation: int = 0  # 0 for none, so that a case's name leaves it out
    groups: int = 1
    last: bool = False
    transposed: bool = False
    valid: bool = False  # whether it has no padding

    def __post_init__(self) -> None:
        self.axes, self.dilation = len(self.shape) - 2, self.dilation or 1
        self.window = self.size if isinstance(self.size, tuple) else (self.size,) * self.axes
        spans = [(size - 1) * self.dilation for size in self.window]
        self.padding = tuple(0 if self.valid else span // 2 for span in spans)
        cuts = [span - 2 * padding for span, padding in zip(spans, self.padding, strict=True)]
        lengths = [
            (side - 1) * self.stride + cut + 1 if self.transposed else (side - cut - 1) // self.stride + 1
            for side, cut in zip(self.shape[2:], cuts, strict=True)
        ]
        self.result = (self.shape[0], self.out, *lengths)
        many, few = (self.shape[1], self.out) if self.transposed else (self.out, self.shape[1])
        self.weight = (many, few // self.groups, *self.window)
        pixels = math.prod(self.shape[2:] if self.transposed else lengths)
        self.flops = 2 * self.shape[0] * math.prod(self.weight) * pixels
        self.name = "conv_transpose" if self.transposed else "conv"
        self.options = {name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups")}
        self.onnx = (
            f"<strides={[self.stride] * self.axes}, dilations={[self.dilation] * self.axes}, "
            f"pads={list(self.padding * 2)}, group={self.groups}>"
        )

    def torch_weight(self, w: Array) -> Array:
        """The weight in the image's memory order, as PyTorch likes it."""
        return np.moveaxis(np.moveaxis(w, 1, -1).copy(), -1, 1) if self.last else w


def conv(data: Data, *args: Any, plain: bool = False, fused: bool = False, **options: Any) -> Work:
    """A layer whose weight is a constant unless `plain`. A residual and a ReLU follow if `fused`."""
    layer = Layer(*args, **options)
    x, b, w = data.image(layer.shape, layer.last), data.normal(layer.out), data.weight(*layer.weight)
    images = {"x": x} | ({"residual": data.image(layer.result, layer.last)} if fused else {})
    extras = {"residual": images["residual"], "post": jk.relu} if fused else {}

    def in_torch(torch: Any) -> Any:
        function = getattr(torch, f"{layer.name}{layer.axes}d")
        if not fused:
            return function
        return lambda *arrays, **named: function(*arrays[:3], **named).add_(arrays[3]).relu_()

    rivals = [peers.torch(in_torch, x, layer.torch_weight(w), b, *list(images.values())[1:], **layer.options)]
    nodes = f"{'ConvTranspose' if layer.transposed else 'Conv'}{layer.onnx}(x, w, b)"
    nodes = f"sums = {nodes} both = Add(sums, residual) y = Relu(both)" if fused else f"y = {nodes}"
    if not plain:  # the runtimes pack their weights beforehand
        rivals += onnx(nodes, images, w=w, b=b) if not (fused and layer.last) else []
    skipped = layer.stride**layer.axes if layer.size == 1 and not layer.transposed else 1
    return Work(
        lambda: Call(
            getattr(jk, layer.name),
            x,
            *map(np.asarray if plain else jk.constant, (w, b)),
            **layer.options,
            **extras,
        ),
        rivals,
        flops=layer.flops,
        read=x.nbytes // skipped + w.nbytes,
        written=math.prod(layer.result) * x.itemsize,
    )


def gradient(data: Data, *args: Any, of: str, **options: Any) -> Work:
    """The gradient `of` a layer's "image" or "weight"."""
    layer, index = Layer(*args, **options), ("image", "weight").index(of)
    x, w = data.image(layer.shape, layer.last), layer.torch_weight(data.weight(*layer.weight))
    grad, function = data.image(layer.result, layer.last), getattr(jk, layer.name)

    def ours(grad: Any, x: Any, w: Any) -> Any:
        return jk.vjp(lambda x, w: function(x, w, **layer.options), x, w)[1](grad)[index]

    def in_torch(torch: Any) -> Any:
        geometry = [layer.stride], layer.padding, [layer.dilation], layer.transposed, [0], layer.groups
        wanted = [index == 0, index == 1, False]
        return lambda *arrays: torch.ops.aten.convolution_backward(*arrays, None, *geometry, wanted)[index]

    return Work(lambda: Call(jk.jit(ours), grad, x, w), [peers.torch(in_torch, grad, x, w)], layer.flops)


def quantized(data: Data, *args: Any, **options: Any) -> Work:
    """uint8 with a zero point by constant int8, to float32."""
    layer = Layer(*args, **options)
    pixels = data.rng.integers(256, size=(layer.shape[0], *layer.shape[2:], layer.shape[1]), dtype=np.uint8)
    x = np.moveaxis(pixels, -1, 1) if layer.last else np.moveaxis(pixels, -1, 1).copy()
    w, scales = (data.normal(*layer.weight) * 10).astype(np.int8), np.full(layer.out, 0.01, np.float32)
    nodes = f"""xd = DequantizeLinear(x, step, zero) wd = DequantizeLinear<axis=0>(w, scales)
        y = Conv{layer.onnx}(xd, wd)"""
    return Work(
        lambda: Call(jk.quantized_conv, x, jk.constant(w), 0.5, jk.constant(scales), 128, **layer.options),
        onnx(nodes, {"x": x}, w=w, scales=scales, step=np.float32(0.5), zero=np.uint8(128)),
        flops=layer.flops,
        tolerance=1e-4,
        arithmetic="int8",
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
NAMED += [
    Case(gradient, shape, out, size, **options, of=of, last=True, label=label)
    for label, shape, out, size, options in (LAYERS[index] for index in (0, 1, 2, 3, 5, 11))
    for of in ("image", "weight")
]

# More layers of published networks, for one image. They are drawn with any batch.
NETWORKS: list[tuple[str, Shape, int, int | Shape, dict[str, Any]]] = [
    ("unet first", (1, 256, 256), 32, 3, {}),
    ("unet", (64, 128, 128), 32, 3, {}),
    ("unet up", (256, 32, 32), 128, 2, {"stride": 2, "transposed": True}),
    ("unet last", (32, 256, 256), 2, 1, {}),
    ("unet 3d", (1, 32, 48, 48), 16, 3, {}),
    ("deeplab", (256, 33, 33), 128, 3, {"dilation": 2}),
    ("deeplab", (320, 33, 33), 128, 3, {"dilation": 12}),
    ("deeplab", (64, 65, 65), 64, 3, {"dilation": 6}),
    ("deeplab depthwise", (320, 33, 33), 320, 3, {"dilation": 12, "groups": 320}),
    ("deeplab depthwise", (256, 65, 65), 256, 3, {"dilation": 2, "groups": 256}),
    ("wavenet", (64, 8000), 128, 2, {"dilation": 512, "valid": True}),
    ("tcn", (32, 4000), 32, 3, {"dilation": 64}),
    ("tasnet depthwise", (256, 2000), 256, 3, {"dilation": 32, "groups": 256}),
    ("conformer depthwise", (256, 400), 256, 31, {"groups": 256}),
    ("mamba depthwise", (768, 512), 768, 4, {"groups": 768}),
    ("wav2vec first", (1, 16000), 512, 10, {"stride": 5, "valid": True}),
    ("wav2vec positions", (384, 100), 384, 128, {"groups": 8}),
    ("sincnet", (1, 16000), 80, 251, {"valid": True}),
    ("stft", (1, 64000), 514, 512, {"stride": 160, "valid": True}),
    ("fir", (1, 48000), 1, 255, {}),
    ("hifigan", (32, 8192), 32, 11, {"dilation": 5}),
    ("hifigan up", (256, 200), 128, 16, {"stride": 8, "transposed": True}),
    ("convnext", (96, 56, 56), 96, 7, {"groups": 96}),
    ("convnext", (384, 14, 14), 384, 7, {"groups": 384}),
    ("convnext", (768, 7, 7), 768, 7, {"groups": 768}),
    ("convnext patches", (3, 224, 224), 96, 4, {"stride": 4, "valid": True}),
    ("convnext down", (96, 56, 56), 192, 2, {"stride": 2, "valid": True}),
    ("replknet", (64, 28, 28), 64, 31, {"groups": 64}),
    ("efficientnet", (240, 28, 28), 240, 5, {"groups": 240}),
    ("vit patches", (3, 224, 224), 384, 16, {"stride": 16, "valid": True}),
    ("resnext", (256, 28, 28), 256, 3, {"groups": 32}),
    ("resnext", (512, 28, 28), 512, 3, {"groups": 32, "stride": 2}),
    ("resnext", (1024, 7, 7), 1024, 3, {"groups": 32}),
    ("shufflenet", (240, 28, 28), 60, 1, {"groups": 3}),
    ("inception", (128, 17, 17), 128, (1, 7), {}),
    ("dcgan first", (100, 1, 1), 512, 4, {"transposed": True, "valid": True}),
    ("dcgan", (512, 4, 4), 256, 4, {"stride": 2, "transposed": True}),
    ("dcgan critic", (64, 32, 32), 128, 4, {"stride": 2}),
    ("lenet", (6, 14, 14), 16, 5, {"valid": True}),
    ("cifar", (16, 32, 32), 16, 3, {}),
    ("x3d depthwise", (54, 8, 28, 28), 54, 3, {"groups": 54}),
    ("volume blur", (4, 24, 48, 48), 4, 3, {"groups": 4}),
    ("image blur", (3, 256, 256), 3, 11, {"groups": 3}),
]
MOST_FLOPS = 2e9  # of a drawn batch


def draw(draw: Draw) -> Case:
    """A layer of a network or a random one, in any of its forms."""
    label, args, options = _of_network(draw) if draw.random() < 0.4 else _at_random(draw)
    options |= {"last": draw.flag(), "label": label}
    kind = draw.random()
    if kind < 0.1 and not options.get("transposed"):
        return Case(quantized, *args, **options)
    if kind < 0.4:
        return Case(gradient, *args, **options, of=draw.pick("image", "weight"))
    return Case(conv, *args, **options, plain=draw.random() < 0.3, fused=draw.random() < 0.3)


def _of_network(draw: Draw) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
    label, shape, out, size, options = draw.choice(NETWORKS)
    most = min(MOST_FLOPS / Layer((1, *shape), out, size, **options).flops, 4e6 / math.prod(shape), 64)
    return label, ((draw.size(1, max(int(most), 1)), *shape), out, size), dict(options)


def _at_random(draw: Draw) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
    """A dense, grouped or depthwise layer in 1 to 3 dimensions."""
    axes = draw.pick(1, 2, 2, 2, 3)
    side = draw.size(*[(8, 8000), (3, 160), (3, 24)][axes - 1])
    sides, batch = [side + draw.randint(0, 3) for _ in range(axes)], draw.pick(1, 1, 2, 5, 16)
    most = max(min(512, 1_000_000 // (batch * side**axes)), 4)
    inputs, out, groups = draw.size(1, most), draw.size(1, min(most * 4, 256)), draw.pick(2, 4, 8, 32)
    dense, depthwise = (1, inputs, out), (inputs, inputs, inputs * draw.pick(1, 1, 1, 2))
    grouped = groups, groups * (inputs // groups + 1), groups * (out // groups + 1)
    groups, inputs, out = draw.pick(dense, dense, dense, depthwise, depthwise, grouped)
    uneven = tuple(draw.randint(1, min(side, 7 if axes < 3 else 3)) for _ in sides)
    args = (batch, inputs, *sides), out, draw.pick(1, 3, 3, 5 if axes < 3 else 3, uneven)
    options = {"stride": draw.pick(1, 1, 2), "dilation": draw.pick(0, 0, 0, 0, 0, 0, 2, 12), "groups": groups}
    return "", args, options | {"transposed": draw.random() < 0.2}
