"""Copies that rearrange or convert."""

from collections.abc import Callable
from functools import partial

import numpy as np

import jitkern as jk
from benchmarks import peers
from benchmarks.case import Call, Case, Data, Draw, Entry, Shape, Work
from benchmarks.peers import native
from benchmarks.peers.graphs import onnx


def copying(size: int, ours: Callable[[], Call], rivals: list[Entry]) -> Work:
    """Work that moves `size` bytes."""
    return Work(ours, rivals, read=size, written=size)


def permute(data: Data, shape: Shape, axes: Shape) -> Work:
    """A dense copy of a permuted array, into a given one."""
    stored = data.normal(*shape)
    x = stored.transpose(axes)
    out = data.zeros(*x.shape)
    rivals = [
        Entry("numpy", lambda: Call(np.copyto, out, x).giving(lambda _: out)),
        peers.torch("Tensor.copy_", out, x),
        *onnx(f"y = Transpose<perm={list(axes)}>(x)", {"x": stored}),
    ]
    if x.ndim == 1:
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


def broadcast(data: Data, shape: Shape) -> Work:
    """One row, repeated."""
    x, out = data.normal(shape[1]), data.zeros(*shape)
    rivals = [
        Entry("numpy", lambda: Call(np.copyto, out, x).giving(lambda _: out)),
        peers.torch("Tensor.copy_", out, x),
    ]
    return Work(lambda: Call(jk.broadcast_to, x, shape=shape, out=out), rivals)


def concat(data: Data, shape: Shape, axis: int) -> Work:
    """Three arrays of one shape."""
    a, b, c = arrays = [data.normal(*shape) for _ in range(3)]
    rivals = [
        peers.numpy(np.concatenate, arrays, axis),
        peers.torch("cat", arrays, axis),
        *onnx(f"y = Concat<axis={axis}>(a, b, c)", {"a": a, "b": b, "c": c}),
    ]
    return copying(3 * a.nbytes, lambda: Call(jk.concat, arrays, axis=axis), rivals)


def shuffle(data: Data, shape: Shape, groups: int, last: bool = False) -> Work:
    """ShuffleNet's exchange of channels between groups."""
    x = data.image(shape, last)
    nodes = "g = Reshape(x, split) t = Transpose<perm=[0, 2, 1, 3, 4]>(g) y = Reshape(t, shape)"
    rivals = [
        peers.torch("channel_shuffle", x, groups),
        *onnx(nodes, {"x": x}, split=[shape[0], groups, -1, *shape[2:]], shape=shape),
    ]
    return copying(x.nbytes, lambda: Call(jk.channel_shuffle, x, groups=groups), rivals)


def pad(data: Data, shape: Shape, last: bool = False) -> Work:
    """A border of one zero around each image."""
    x = data.image(shape, last)
    rivals = [
        peers.torch("constant_pad_nd", x, (1, 1, 1, 1)),
        *onnx("y = Pad(x, pads)", {"x": x}, pads=[0, 0, 1, 1] * 2),
    ]
    return copying(x.nbytes, lambda: Call(jk.pad, x, widths=((0, 0), (0, 0), (1, 1), (1, 1))), rivals)


def to_blocked(data: Data, shape: Shape) -> Work:
    """Channels in blocks of 16."""
    x = data.normal(*shape)
    view = np.moveaxis(x.reshape(shape[0], -1, 16, *shape[2:]), 2, -1)
    rivals = [peers.numpy(view.copy), peers.torch("Tensor.contiguous", view)]
    return copying(x.nbytes, lambda: Call(jk.to_blocked, x, block=16), rivals)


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
    """A permutation, a concatenation or padding."""
    return draw.pick(
        Case(permute, draw.rows(1 << 23), (1, 0)),
        Case(permute, draw.image(), tuple(draw.sample(range(4), 4))),
        Case(concat, draw.rows(1 << 21), draw.pick(0, 1)),
        Case(pad, draw.image(), last=draw.flag()),
    )
