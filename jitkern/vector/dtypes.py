"""The element types of registers and of memory, by name."""

from __future__ import annotations

import array
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

DType = str | np.dtype[Any] | type

# For each storage dtype: its size, and the register dtype that holds all its values.
STORAGE = {
    "float64": (8, "float64"),
    "float32": (4, "float32"),
    "float16": (2, "float32"),
    "bfloat16": (2, "float32"),
    "int64": (8, "int64"),
    "int32": (4, "int32"),
    "int16": (2, "int32"),
    "uint16": (2, "int32"),
    "int8": (1, "int32"),
    "uint8": (1, "int32"),
    "bool": (1, "int32"),
}
INTEGER = {4: "int32", 8: "int64"}
FLOAT = {4: "float32", 8: "float64"}


class Layout(NamedTuple):
    """The constants of one floating-point format."""

    fraction_bits: int
    bias: int
    ln2: tuple[float, float]  # A short head, which any exponent multiplies exactly, and the rest.

    @property
    def rounder(self) -> float:
        """Adding this rounds a small number to a whole one, and leaves it in the low bits of the sum."""
        return 1.5 * 2.0**self.fraction_bits

    @property
    def underflow(self) -> int:
        """Two to the minus this rounds to zero, with a binade to spare."""
        return self.bias + self.fraction_bits + 1


LAYOUTS = {
    "float32": Layout(23, 127, (0.693145751953125, 1.4286068203094173e-06)),
    "float64": Layout(52, 1023, (0.6931471803691238, 1.9082149292705877e-10)),
}


def dtype_name(dtype: DType) -> str:
    """Return the name of a dtype that is given in any of the usual ways."""
    return dtype if isinstance(dtype, str) else np.dtype(dtype).name


def storage_name(dtype: DType) -> str:
    """Return the name of a dtype that vectors can be loaded from and stored to."""
    name = dtype_name(dtype)
    if name not in STORAGE:
        raise TypeError(f"storage must be one of {', '.join(STORAGE)}, not {name}")
    return name


def register_name(dtype: DType) -> str:
    """Return the name of a dtype that a vector can have."""
    name = dtype_name(dtype)
    if name not in ("float32", "float64", "int32", "int64"):
        raise TypeError(f"dtype must be float32, float64, int32 or int64, not {name}")
    return name


def lane_size(dtype: DType) -> int:
    """Return the bytes of a lane. Narrow dtypes count as the 32 bits that they are computed in."""
    return max(STORAGE[storage_name(dtype)][0], 4)


def encode(numbers: Sequence[Any], dtype: str) -> bytes:
    """Return the bytes of lanes. Integers wrap, so that bit patterns can be written unsigned."""
    size = STORAGE[dtype][0]
    if dtype == FLOAT[size]:
        return array.array("f" if size == 4 else "d", numbers).tobytes()
    whole = [int(n) if isinstance(n, float) and n.is_integer() else operator.index(n) for n in numbers]
    return array.array("I" if size == 4 else "Q", [n % (1 << 8 * size) for n in whole]).tobytes()
