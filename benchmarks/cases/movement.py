"""Copies that rearrange or convert."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

import jitkern as jk
from benchmarks import peers
from benchmarks.case import Array, Call, Case, Data, Draw, Entry, Shape, Work
from benchmarks.gradients import with_gradient
from benchmarks.peers import native
from benchmarks.peers.graphs import onnx


def copying(size: int, ours: Callable[[], Call], rivals: list[Entry]) -> Work:
    """Work that moves `size` bytes."""
    return Work(ours, rivals, read=size, written=size)


def values(data: Data, shape: Shape, dtype: str) -> Array:
    """An array of the case's dtype, or of a narrow one."""
    return data.copy(abs(data.normal(*shape, scale=40)).astype(dtype)) if dtype else data.normal(*shape)


def permute(data: Data, shape: Shape, axes: Shape, dtype: str = "") -> Work:
    """A dense copy of a permuted array, into a given one."""
    stored = values(data, shape, dtype)
    x = stored.transpose(axes)
    out = data.zeros(*x.shape, dtype=x.dtype)
    rivals = [
        Entry("numpy", lambda: Call(np.copyto, out, x).giving(lambda _: out)),
        peers.torch("Tensor.copy_", out, x),
        *onnx(f"y = Transpose<perm={list(axes)}>(x)", {"x": stored}),
    ]
    if x.ndim == 1 and not dtype:
        rivals.append(native.paddle_vector("VIdentity", x, out))
    return copying(x.nbytes, lambda: Call(jk.reorder, x, out=out), rivals)


def convert(data: Data, size: int, dtype: str) -> Work:
    """A copy in another dtype."""
    x = data.normal(size)
    rivals = [
        peers.numpy(x.astype, dtype),
        peers.torch(lambda t: partial(t.Tensor.to, dtype=getattr(t, dtype), copy=True), x),
    ]
    written = size * np.dtype(dtype).itemsize
    return Work(
        lambda: Call(jk.reorder, x, dtype=dtype), rivals, read=x.nbytes, written=written, tolerance=1e-3
    )


def copy(data: Data, shape: Shape, step: int) -> Work:
    """A new array from a matrix without its first column, or from every `step`th of the others."""
    x = data.normal(shape[0], shape[1] * step + 1)[:, 1::step]
    rivals = [peers.torch("clone", x), peers.numpy(x.copy)]
    return copying(x.nbytes, lambda: Call(jk.copy, x), rivals)


def quantize(data: Data, size: int) -> Work:
    """To bytes, with a scale and a zero point."""
    x, scale = data.normal(size), 1 / 32
    rivals = [
        peers.numpy(lambda: (np.rint(x / scale) + 128).clip(0, 255).astype("uint8")),
        *onnx("y = QuantizeLinear(x, s, z)", {"x": x}, s=np.float32(scale), z=np.uint8(128)),
    ]
    call = Call(jk.reorder, x, dtype="uint8", scale=scale, zero_point=128)
    return Work(lambda: call, rivals[: 1 if x.itemsize == 8 else None], read=x.nbytes, written=size)


def dequantize(data: Data, shape: Shape, last: bool = False) -> Work:
    """An image of bytes to planes of floats."""
    x = abs(data.image(shape, last) * 40).astype("uint8")
    rivals = [peers.numpy(np.multiply, x, np.float32(1 / 255), order="C")]
    if not last:
        rivals += onnx("y = DequantizeLinear(x, s)", {"x": x}, s=np.float32(1 / 255))
    call = Call(jk.reorder, x, scale=1 / 255)
    return Work(lambda: call, rivals, read=x.size, written=4 * x.size, tolerance=1e-6)


def broadcast(data: Data, shape: Shape, column: bool = False) -> Work:
    """One row or `column`, repeated."""
    x, out = data.normal(shape[0], 1) if column else data.normal(shape[1]), data.zeros(*shape)
    rivals = [
        Entry("numpy", lambda: Call(np.copyto, out, x).giving(lambda _: out)),
        peers.torch("Tensor.copy_", out, x),
    ]
    return Work(lambda: Call(jk.broadcast_to, x, shape=shape, out=out), rivals)


def concat(data: Data, shape: Shape, axis: int, pieces: int = 0, dtype: str = "", f: bool = False) -> Work:
    """Three arrays of one shape, or more `pieces`; in Fortran's order if `f`."""
    arrays = [
        values(data, shape[::-1], dtype).T if f else values(data, shape, dtype) for _ in range(pieces or 3)
    ]
    named = {f"x{index}": x for index, x in enumerate(arrays)}
    rivals = [peers.numpy(np.concatenate, arrays, axis), peers.torch("cat", arrays, axis)]
    if not f:
        rivals += onnx(f"y = Concat<axis={axis}>({', '.join(named)})", named)
    return copying(len(arrays) * arrays[0].nbytes, lambda: Call(jk.concat, arrays, axis=axis), rivals)


def shuffle(data: Data, shape: Shape, groups: int, last: bool = False) -> Work:
    """ShuffleNet's exchange of channels between groups."""
    x = data.image(shape, last)
    nodes = "g = Reshape(x, split) t = Transpose<perm=[0, 2, 1, 3, 4]>(g) y = Reshape(t, shape)"
    rivals = [
        peers.torch("channel_shuffle", x, groups),
        *onnx(nodes, {"x": x}, split=[shape[0], groups, -1, *shape[2:]], shape=shape),
    ]
    return copying(x.nbytes, lambda: Call(jk.channel_shuffle, x, groups=groups), rivals)


def pad(data: Data, shape: Shape, last: bool = False, by: Shape = ()) -> Work:
    """A border of one zero around each image, or `by` so many at both ends of each axis."""
    x, widths = data.image(shape, last), by or (0, 0, 1, 1)
    rivals = [
        peers.torch("constant_pad_nd", x, np.repeat(widths[::-1], 2).tolist()),
        *onnx("y = Pad(x, pads)", {"x": x}, pads=list(widths) * 2),
    ]
    call = Call(jk.pad, x, widths=tuple((width, width) for width in widths))
    written = x.itemsize * math.prod(size + 2 * width for size, width in zip(shape, widths, strict=True))
    return Work(lambda: call, rivals, read=x.nbytes, written=written)


def to_blocked(data: Data, shape: Shape, last: bool = False) -> Work:
    """Channels in blocks of 16."""
    x = data.image(shape, last)
    view = np.moveaxis(x.reshape(shape[0], -1, 16, *shape[2:]), 2, -1)
    rivals = [peers.numpy(view.copy), peers.torch("Tensor.contiguous", view)]
    return copying(x.nbytes, lambda: Call(jk.to_blocked, x, block=16), rivals)


def from_blocked(data: Data, shape: Shape) -> Work:
    """Planes from blocks of 16 channels."""
    x = data.normal(shape[0], shape[1] // 16, *shape[2:], 16)
    view = np.moveaxis(x, -1, 2)
    rivals = [peers.numpy(view.copy), peers.torch("Tensor.contiguous", view)]
    return copying(x.nbytes, lambda: Call(jk.from_blocked, x, channels=shape[1]), rivals)


NAMED = [
    *(Case(permute, (size,), (0,), label="copy") for size in (1000, 12_000_000)),
    *(
        Case(permute, shape, (1, 0))
        for shape in ((64, 64), (301, 203), (10_000, 3), (1024, 1024), (3000, 3000))
    ),
    Case(permute, (1, 64, 28, 28), (0, 2, 3, 1)),
    Case(permute, (1, 224, 224, 3), (0, 3, 1, 2)),
    Case(permute, (1, 128, 12, 32), (0, 2, 1, 3)),
    *(Case(convert, 50_000, dtype) for dtype in ("float16", "float64")),
    *(Case(broadcast, shape) for shape in ((100, 64), (5000, 10))),
    *(Case(concat, shape, 1) for shape in ((4, 16), (5000, 3), (1, 32, 28, 28))),
    *(Case(shuffle, (1, 116, 28, 28), 2, last=last) for last in (False, True)),
    *(Case(pad, (1, 35, 28, 28), last=last) for last in (False, True)),
    Case(to_blocked, (1, 64, 28, 28)),
]


def draw(draw: Draw) -> Case:
    """Any of the functions. A third of the permutations and concatenations move 1 or 2 bytes an element."""
    image, last, dtype = draw.image(), draw.flag(), draw.pick("", "", "", "", "uint8", "float16")
    groups, pieces = draw.pick(2, 3, 4, 8), draw.size(2, 40)
    grouped, blocked = ((image[0], (image[1] // n + 2) * n, *image[2:]) for n in (groups, 16))
    padded = Case(pad, image, last=last, by=(draw.pick(0, 0, 0, 1), *draw.sample((0, 0, 1, 2, 3), 3)))
    shuffled = Case(shuffle, grouped, groups, last=last)
    return draw.pick(
        Case(permute, draw.rows(1 << 23), draw.pick((1, 0), (1, 0), (0, 1)), dtype=dtype),
        *[Case(permute, image, tuple(draw.sample(range(4), 4)), dtype=dtype)] * 2,
        Case(copy, draw.rows(1 << 22), draw.pick(1, 1, 2)),
        Case(convert, draw.size(10, 1 << 23), draw.pick("float16", "float32", "float64")),
        draw.pick(Case(quantize, draw.size(10, 1 << 23)), Case(dequantize, image, last=last)),
        Case(broadcast, draw.rows(1 << 23), column=last),
        Case(concat, draw.rows(1 << 21), draw.pick(0, 1), dtype=dtype, f=draw.random() < 0.2),
        Case(concat, draw.rows((1 << 22) // pieces), draw.pick(0, 1), pieces=pieces),
        Case(concat, (draw.size(10, 50_000), draw.pick(1, 1, 2)), 1, pieces=pieces, dtype=dtype),
        draw.pick(Case(to_blocked, blocked, last=last), Case(from_blocked, blocked)),
        padded,
        shuffled,
        with_gradient(draw.pick(padded, shuffled)),
    )
