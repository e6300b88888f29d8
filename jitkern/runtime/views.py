"""Memory as a plan sees it: buffers, which get their addresses when it runs, and strided views of them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jitkern import lazy
from jitkern.runtime import blocks
from jitkern.runtime.sizes import Dim, Shape, larger, now, product, smaller

Array = NDArray[Any]

CACHE_LINE = ALIGNMENT = 64  # bytes
HALF_FLOATS = ("float16", "bfloat16")
FLOATS = ("float32", "float64", *HALF_FLOATS)
INTEGERS = tuple(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))
ITEMSIZES = {"bool": 1, "bfloat16": 2, "float16": 2, "float32": 4, "float64": 8} | {
    f"{kind}{8 * size}": size for kind in ("int", "uint") for size in (1, 2, 4, 8)
}


class Buffer:
    """A block of memory: an argument's, a result's, a constant's (`data`) or a temporary's (`size` bytes)."""

    __slots__ = ("__weakref__", "data", "number", "recipe", "size")

    def __init__(self, size: Dim = 0, data: Array | None = None) -> None:
        self.size = size
        self.data = data
        self.number: float | Dim | None = None  # the one element, where it is a literal or a size
        self.recipe: object = None  # identifies the contents, if they depend on `jk.constant`s alone

    @property
    def is_argument(self) -> bool:
        """Whether it is the caller's memory, which has no size here. One of no bytes counts too."""
        return not self.size


class View(NamedTuple):
    """Elements of a buffer. Strides and the offset count elements."""

    buffer: Buffer
    dtype: str
    shape: Shape
    strides: Shape
    offset: Dim = 0

    @classmethod
    def new(cls, shape: Sequence[Dim], dtype: str, order: Sequence[int] | None = None) -> View:
        """Return a dense view of a new buffer. `order` lists the axes from slowest to fastest."""
        strides, count = _dense_strides(shape, order)
        return cls(Buffer(count * ITEMSIZES[dtype]), dtype, tuple(shape), tuple(strides))

    @classmethod
    def of(cls, array: Array, buffer: Buffer | None = None) -> View:
        """Return the view of an array's elements. By default the plan keeps the array, as constant data."""
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return cls(buffer or Buffer(array.nbytes, array), dtype_name(array.dtype), array.shape, strides)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> Dim:
        """The number of elements."""
        return product(self.shape)

    @property
    def itemsize(self) -> int:
        """The bytes in one element."""
        return ITEMSIZES[self.dtype]

    @property
    def byte_strides(self) -> Shape:
        """The strides in bytes, as kernels take them."""
        return tuple(stride * self.itemsize for stride in self.strides)

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from slowest to fastest. Axes of one element, and broadcast ones, keep their place."""
        moving = [axis for axis in range(self.ndim) if self.shape[axis] != 1 and self.strides[axis] != 0]
        ranked = iter(sorted(moving, key=lambda axis: -abs(self.strides[axis])))
        return tuple(next(ranked) if axis in moving else axis for axis in range(self.ndim))

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        """Tell whether the elements lie without gaps in `order`, which is C order by default."""
        count: Dim = 1
        for axis in reversed(range(self.ndim) if order is None else order):
            if self.shape[axis] != 1 and self.strides[axis] != count:
                return self.size == 0
            count = count * self.shape[axis]
        return True

    def same_layout(self, other: View) -> bool:
        """Tell whether two views have one shape and step alike, wherever they start."""
        steps = zip(self.shape, self.strides, other.strides, strict=True)
        return self.shape == other.shape and (
            self.strides == other.strides or all(size == 1 or mine == theirs for size, mine, theirs in steps)
        )

    def same_elements(self, other: View) -> bool:
        """Tell whether two views put the same memory at every index."""
        return (
            self.buffer is other.buffer
            and self.dtype == other.dtype
            and self.offset == other.offset
            and self.same_layout(other)
        )

    def extent(self) -> tuple[Dim, Dim]:
        """Return the first byte and one past the last, from the first element of a view that is not empty."""
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.byte_strides, strict=True)]
        return sum(smaller(r, 0) for r in reaches), sum(larger(r, 0) for r in reaches) + self.itemsize

    def transpose(self, axes: Sequence[int]) -> View:
        """Return the view with its axes in another order."""
        return self._laid_out([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def broadcast_to(self, shape: Sequence[Dim]) -> View:
        """Return the view repeated along new leading axes and axes of one element."""
        kept = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self._laid_out(shape, [0] * (len(shape) - len(kept)) + kept)

    def narrow(self, axis: int, start: Dim, count: Dim, step: int = 1) -> View:
        """Return `count` positions of one axis."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        offset = self.offset + start * self.strides[axis]
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), offset)

    def reshape(self, shape: Sequence[Dim]) -> View | None:
        """Return the same elements, in C order, under another shape; or None if that takes a copy."""
        if self.is_dense():
            return self._laid_out(shape, _dense_strides(shape)[0])
        old = [(size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size != 1]
        strides: list[Dim] = []
        run: Dim = 1  # evenly spaced elements taken from the old axes
        used: Dim = 1  # of those, how many the new axes cover so far
        step: Dim = 1
        for size in reversed(shape):
            while size != 1 and run < used * size:
                old_size, old_stride = old.pop()
                if run == used:
                    run, used, step = old_size, 1, old_stride
                elif old_stride == run * step:
                    run = run * old_size
                else:
                    return None
            strides.append(step * used)
            used = used * size
        return self._laid_out(shape, strides[::-1])

    def _laid_out(self, shape: Sequence[Dim], strides: Sequence[Dim]) -> View:
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset)

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(str(now(size)) for size in self.shape)}]"


def _dense_strides(shape: Sequence[Dim], order: Sequence[int] | None = None) -> tuple[list[Dim], Dim]:
    """Return the strides that leave no gaps, and the number of elements."""
    strides: list[Dim] = [1] * len(shape)
    count: Dim = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = count
        count = count * shape[axis]
    return strides, count


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """Return NumPy's dtype. bfloat16 needs the ml_dtypes package."""
    return np.dtype(lazy.load("ml_dtypes").bfloat16 if name == "bfloat16" else name)


@cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    """Return the name, which NumPy is slow to give."""
    return dtype.name


def address(array: Array) -> int:
    """Return where an array's first element is."""
    return array.ctypes.data


def aligned_bytes(count: int) -> Array:
    """Return uninitialized bytes that start on a cache line."""
    memory = blocks.take(count + ALIGNMENT)
    start = -address(memory) % ALIGNMENT
    return memory[start : start + count]
