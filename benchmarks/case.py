"""What a benchmark is made of: a case builds its work, and the work has a call for each contestant."""

import math
import random
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]
T = TypeVar("T")


class Call:
    """A function and its arguments, ready to be timed."""

    def __init__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.read: Callable[[Any], Any] = lambda returned: returned

    def giving(self, read: Callable[[Any], Any]) -> "Call":
        """Say how to get the result that is checked from what the function returned. This is not timed."""
        self.read = read
        return self

    def result(self) -> Array:
        """Call once, and return a float64 copy of the result, or of the first of several."""
        value = self.read(self.function(*self.args, **self.kwargs))
        if isinstance(value, tuple | list):
            value = value[0]
        if hasattr(value, "detach"):
            value = value.detach().double().numpy()
        return np.array(value, np.float64)


class Entry(NamedTuple):
    """One way in which a peer does the work. Nothing is imported or built before `prepare`."""

    peer: str
    prepare: Callable[[], Call]


@dataclass
class Work:
    """The contestants of a case, and the least work that any of them must do."""

    ours: Callable[[], Call]
    peers: Sequence[Entry]  # The first that runs gives the expected result; a peer's best entry counts.
    flops: float = 0
    read: int = 0  # bytes
    written: int = 0
    updated: int = 0  # Of the bytes read, those that are written back.
    tolerance: float | None = None  # Of the largest expected value; by default it follows the dtype.
    arithmetic: str | None = None  # The type whose peak bounds `flops`, if not the case's dtype.


class Case:
    """A function `build(data, *args, **options) -> Work` and its arguments, from which it takes its name."""

    def __init__(self, build: Callable[..., Work], *args: Any, label: str = "", **options: Any) -> None:
        self.build: Callable[[Data], Work] = lambda data: build(data, *args, **options)
        words = [label, build.__name__, *map(_spell, args)]
        words += [
            key if value is True else f"{key}={_spell(value)}" for key, value in options.items() if value
        ]
        self.name = " ".join(filter(None, words))


def _spell(value: Any) -> str:
    return "x".join(map(str, value)) or "scalar" if isinstance(value, tuple) else str(value)


@cache
def _noise() -> Array:
    # Repeating one block is much quicker than drawing every element. A prime length keeps rows distinct.
    return np.random.default_rng(0).standard_normal(131_071)


class Data:
    """Makes a case's arrays, the same in every run. Each starts 16 bytes into a cache line."""

    def __init__(self, name: str, dtype: str) -> None:
        self.dtype = np.dtype(dtype)
        self.rng = np.random.default_rng(zlib.crc32(name.encode()))

    def zeros(self, *shape: int, dtype: DTypeLike | None = None) -> Array:
        """A zeroed array."""
        dtype = self.dtype if dtype is None else np.dtype(dtype)
        size = math.prod(shape) * dtype.itemsize
        memory = np.zeros(size + 64, np.uint8)
        start = (16 - memory.ctypes.data) % 64
        return memory[start : start + size].view(dtype).reshape(shape)

    def copy(self, array: Array) -> Array:
        """A dense copy, for a contestant that writes to its input."""
        result = self.zeros(*array.shape, dtype=array.dtype)
        result[...] = array
        return result

    def normal(self, *shape: int, scale: float = 1.0) -> Array:
        """Normally distributed values."""
        result = self.zeros(*shape)
        flat = result.reshape(-1)
        block = (np.roll(_noise(), self.rng.integers(1 << 16))[: flat.size] * scale).astype(self.dtype)
        for start in range(0, flat.size, block.size):
            flat[start : start + block.size] = block[: flat.size - start]
        return result

    def weight(self, *shape: int) -> Array:
        """An `(out, ...)` weight that keeps its layer's output near unit size."""
        return self.normal(*shape, scale=math.prod(shape[1:]) ** -0.5)

    def image(self, shape: Shape, last: bool) -> Array:
        """An `(N, C, *spatial)` array, with the channels last in memory if asked."""
        return (
            np.moveaxis(self.normal(shape[0], *shape[2:], shape[1]), -1, 1) if last else self.normal(*shape)
        )

    def offsets(self, count: int, length: int) -> Array:
        """The boundaries of `count` sequences of about `length` rows."""
        lengths = self.rng.integers((length + 1) // 2, length + length // 2 + 1, count)
        return np.concatenate([[0], np.cumsum(lengths)])


class Draw(random.Random):
    """Random choices for new cases."""

    def size(self, low: int, high: int) -> int:
        """A size from a range, each order of magnitude being equally likely."""
        return round(math.exp(self.uniform(math.log(low), math.log(high))))

    def pick(self, *choices: T) -> T:
        """One of the arguments."""
        return self.choice(choices)

    def flag(self) -> bool:
        """True half of the time."""
        return self.random() < 0.5

    def rows(self, elements: int = 1 << 24) -> tuple[int, int]:
        """A matrix shape, from tiny to beyond the caches; a third of them are narrow."""
        width = self.randint(3, 20) if self.random() < 1 / 3 else self.size(21, 4096)
        return self.size(1, elements // width), width

    def image(self) -> Shape:
        """The shape of a batch of images."""
        side = self.size(7, 160)
        return (
            self.pick(1, 1, 2, 5),
            self.size(3, min(512, 1_000_000 // side**2)),
            side,
            side + self.randint(0, 3),
        )
