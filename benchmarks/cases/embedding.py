"""Lookups and pooled lookups in a table."""

import numpy as np

import jitkern as jk
from benchmarks import peers
from benchmarks.case import Call, Case, Data, Draw, Shape, Work
from benchmarks.peers.graphs import onnx

MODES = ("sum", "mean", "max")  # In the order of PyTorch's numbers for them.


def bags(data: Data, mode: str, table_shape: Shape, count: int, length: int, weighted: bool = False) -> Work:
    """Bags of about `length` random rows each."""
    table, offsets = data.normal(*table_shape), data.offsets(count, length)
    indices = data.rng.integers(len(table), size=offsets[-1])
    weights = data.normal(len(indices)) if weighted else None
    rivals = [
        peers.torch("embedding_bag", table, indices, offsets, False, MODES.index(mode), False, weights, True)
    ]
    if mode == "sum" and not weighted:
        rivals.append(peers.numpy(lambda: np.add.reduceat(table.take(indices, 0), offsets[:-1])))
    return Work(
        lambda: Call(jk.embedding_bag, table, indices, offsets, mode=mode, weights=weights),
        rivals,
        read=len(np.unique(indices)) * table[0].nbytes,
        written=count * table[0].nbytes,
    )


def lookup(data: Data, table_shape: Shape, count: int) -> Work:
    """Rows copied out of a table."""
    table = data.normal(*table_shape)
    indices = data.rng.integers(len(table), size=count)
    rivals = [
        peers.numpy(table.take, indices, 0),
        peers.torch("embedding", table, indices),
        *onnx("y = Gather(table, indices)", {"table": table, "indices": indices}),
    ]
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
    """Any table, pooled or not."""
    table_shape = draw.size(100, 100_000), draw.size(2, 400)
    if draw.random() < 0.25:
        return Case(lookup, table_shape, draw.size(1, 20_000))
    return Case(bags, draw.pick(*MODES), table_shape, draw.size(1, 2000), draw.size(2, 60))
