"""Calls on tiny arrays, where the call itself is the cost."""

import numpy as np

import jitkern as jk
from benchmarks import peers
from benchmarks.case import Call, Case, Data, Work
from benchmarks.peers.native import paddle_vector


def add(data: Data, size: int, out: bool = False) -> Work:
    """An addition, into a given array or a new one."""
    x, y, z = data.normal(size), data.normal(size), data.zeros(size)
    if not out:
        return Work(lambda: Call(jk.add, x, y), [peers.numpy(np.add, x, y), peers.torch("add", x, y)])
    rivals = [peers.numpy(np.add, x, y, z), peers.torch("add", x, y, out=z), paddle_vector("VAdd", x, y, z)]
    return Work(lambda: Call(jk.add, x, y, out=z), rivals)


def alternating(data: Data, count: int) -> Work:
    """One function called on several lengths in turn."""
    arrays = [data.normal(3 + 7 * index) for index in range(count)]
    return Work(
        lambda: Call(lambda: [jk.add(x, x) for x in arrays]),
        [peers.numpy(lambda: [np.add(x, x) for x in arrays])],
    )


NAMED = [
    *(Case(add, size, out=out) for out in (True, False) for size in (8, 100)),
    Case(alternating, 4),
    Case(alternating, 40),
]
