"""NumPy's indexing, running totals and rearrangements under `jk.jit`."""

from functools import cache, partial
from typing import Any

import numpy as np

import jitkern as jk
from benchmarks import peers
from benchmarks.case import Call, Case, Data, Draw, Shape, Work

# Over a matrix x, an index for each of its rows or columns, and one for each element. PyTorch's form follows.
EXPRESSIONS = {
    "cumsum": ("x.cumsum(1)", "x.cumsum(1)"),
    "cumsum-down": ("x.cumsum(0)", "x.cumsum(0)"),
    "cummax": ("np.maximum.accumulate(x, 1)", "x.cummax(1)[0]"),
    "rows": ("x[rows]", "x.index_select(0, rows)"),
    "columns": ("x[:, columns]", "x.index_select(1, columns)"),
    "grid": ("x[rows[:, None], columns]", "x[rows[:, None], columns]"),
    "labels": ("x[np.arange(len(x)), each[:, 0]]", "x.gather(1, each[:, :1])[:, 0]"),
    "take_along_axis": ("np.take_along_axis(x, each, 1)", "x.gather(1, each)"),
    "add.at": ("np.add.at(y := 0 * x, rows, x) or y", "(0 * x).index_add_(0, rows, x)"),
    "bincount": (
        "np.bincount(each.ravel(), minlength=x.shape[1])",
        "each.ravel().bincount(None, x.shape[1])",
    ),
    "stack": ("np.stack([x, x, x], -1)", "np.stack([x, x, x], -1)"),
    "roll": ("np.roll(x, (1, 2), (0, 1))", "x.roll((1, 2), (0, 1))"),
    "rot90": ("np.rot90(x).copy()", "x.rot90().contiguous()"),
    "repeat": ("x.repeat(3, 1)", "x.repeat_interleave(3, 1)"),
    "tile": ("np.tile(x, (1, 2))", "x.tile((1, 2))"),
    "pad-edge": ("np.pad(x, 2, 'edge')", "np.nn.functional.pad(x[None], (2,) * 4, 'replicate')[0]"),
}


@cache
def function_of(text: str, library: Any) -> Any:
    """An expression as a function, in which `np` stands for NumPy or PyTorch."""
    return eval(f"lambda x, rows, columns, each: {text}", {"np": library})


def expression(data: Data, name: str, shape: Shape, f: bool = False) -> Work:
    """One expression, over a matrix that is in Fortran's order if `f`."""
    x = data.normal(*shape[::-1]).T if f else data.normal(*shape)
    (height, width), (text, for_torch) = shape, EXPRESSIONS[name]
    indices = data.rng.integers(height, size=height), data.rng.integers(width, size=width)
    args = x, *indices, data.rng.integers(width, size=shape if "each" in text else 1)
    in_numpy = function_of(text, np)
    rivals = [peers.numpy(in_numpy, *args), peers.torch(partial(function_of, for_torch), *args)]
    written = in_numpy(*args).nbytes
    read = 0 if name == "labels" else x.nbytes // 2  # random indices skip a part
    return Work(lambda: Call(jk.jit(in_numpy), *args), rivals, read=read, written=written)


NAMED = [Case(expression, name, (300, 200)) for name in EXPRESSIONS]


def draw(draw: Draw) -> Case:
    """Any expression."""
    return Case(expression, draw.pick(*EXPRESSIONS), draw.rows(1 << 22), f=draw.random() < 0.2)
