"""Lookups and pooled lookups in a table."""

import numpy as np

import jitkern as jk
from benchmarks import peers
from benchmarks.case import Call, Case, Data, Draw, Shape, Work
from benchmarks.gradients import with_gradient
from benchmarks.peers.graphs import onnx

MODES = ("sum", "mean", "max")  # In the order of PyTorch's numbers for them.


def bags(
    data: Data,
    mode: str,
    table_shape: Shape,
    count: int,
    length: int,
    weighted: bool = False,
    padded: bool = False,
    equal: bool = False,
    int32: bool = False,
    stored: str = "",
) -> Work:
    """Bags of about `length` random rows each, or of `equal` length as 2-D indices.

    If `padded`, a fifth of the indices are the padding row. A table that is `stored` narrow is a constant.
    """
    ours = data.normal(*table_shape)
    offsets = np.arange(count + 1) * length if equal else data.offsets(count, length)
    if stored:
        ours = jk.constant(ours, dtype=stored)
    table, indices = np.asarray(ours), data.rng.integers(table_shape[0], size=offsets[-1])
    if padded:
        indices[data.rng.random(len(indices)) < 0.2] = 0
    if int32:
        indices, offsets = indices.astype("int32"), offsets.astype("int32")
    weights = data.normal(len(indices)).astype(table.dtype) if weighted else None
    options = False, MODES.index(mode), False, weights, True, *[0] * padded
    rivals = [peers.torch("embedding_bag", table, indices, offsets, *options)]
    if mode == "sum" and not weighted and not padded:
        rivals.append(peers.numpy(lambda: np.add.reduceat(table.take(indices, 0), offsets[:-1])))
    grouped = (indices.reshape(count, length),) if equal else (indices, offsets)
    named = {"mode": mode, "weights": weights.reshape(grouped[0].shape) if weighted else None}
    row_bytes = table_shape[1] * {"": table.itemsize, "int8": 1}.get(stored, 2)
    return Work(
        lambda: Call(jk.embedding_bag, ours, *grouped, **named, padding_idx=0 if padded else None),
        rivals,
        read=len(np.unique(indices)) * row_bytes,
        written=count * table[0].nbytes,
        tolerance=1e-4 if stored else None,
    )


def lookup(
    data: Data, table_shape: Shape, count: int, int32: bool = False, dtype: str = "", f: bool = False
) -> Work:
    """Rows copied out of a table, which may be of a narrow `dtype`, or in Fortran's order if `f`."""
    table = data.normal(*table_shape[::-1]).T if f else data.normal(*table_shape)
    table = data.copy(abs(table * 40).astype(dtype)) if dtype else table
    indices = data.rng.integers(len(table), size=count).astype("int32" if int32 else "int64")
    rivals = [
        peers.numpy(table.take, indices, 0),
        peers.torch("embedding", table, indices),
    ]
    if not f:
        rivals += onnx("y = Gather(table, indices)", {"table": table, "indices": indices})
    size = count * table[0].nbytes
    return Work(lambda: Call(jk.embedding, table, indices), rivals, read=size, written=size)


NAMED = [
    Case(bags, "sum", (1000, 64), 1, 20),
    *(Case(bags, "sum", (2000, width), 256, 20) for width in (4, 10, 16, 50, 128)),
    Case(bags, "mean", (30522, 384), 32, 40),
    Case(bags, "max", (2000, 64), 256, 20),
    Case(bags, "sum", (2000, 64), 256, 20, weighted=True),
    Case(bags, "sum", (1_000_000, 64), 8192, 40, label="memory"),
    Case(lookup, (30522, 384), 128),
    Case(lookup, (2000, 10), 5000),
]


def draw(draw: Draw) -> Case:
    """Any table, pooled or not, with any of the options."""
    table_shape = draw.size(100, 100_000), draw.pick(draw.size(2, 400), 2 ** draw.randint(3, 8))
    mode, counts = draw.pick("sum", *MODES), (draw.size(1, 2000), draw.size(2, 60))
    options = {name: draw.random() < 0.3 for name in ("weighted", "padded", "equal", "int32")}
    options["weighted"] &= mode == "sum"
    pooled = Case(bags, mode, table_shape, *counts, **options)
    narrow = Case(bags, mode, table_shape, *counts, stored=draw.pick("bfloat16", "float16", "int8"))
    picked = Case(lookup, table_shape, draw.size(1, 20_000), int32=options["int32"], f=draw.random() < 0.15)
    small = Case(lookup, table_shape, draw.size(1, 20_000), dtype=draw.pick("uint8", "float16"))
    return draw.pick(*[pooled] * 3, narrow, picked, picked, small, with_gradient(draw.pick(pooled, picked)))
