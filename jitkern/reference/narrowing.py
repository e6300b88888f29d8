"""The narrow forms of weights. bfloat16 is kept as bit patterns, since NumPy has no such dtype."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def narrow(storage: str, x: Array) -> tuple[Array, Array | None]:
    """Return `x` rounded to nearest even, and for int8 the scales."""
    if storage == "int8":
        return _quantize(x)
    return (x.astype(np.float16) if storage == "float16" else _bfloat16_bits(x)), None


def widen(storage: str, values: Array, scales: Array | None) -> Array:
    """Return the float32 numbers that the results of `narrow` stand for."""
    if storage == "bfloat16":
        return np.asarray(values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32) if scales is None else np.asarray(values * scales)


def _bfloat16_bits(x: Array) -> Array:
    single = x.astype(np.float32).ravel()
    bits = single.view(np.uint32)
    round_up = (bits >> 16) & 1
    if not np.can_cast(x.dtype, np.float32):  # a tie that the first rounding made is none
        round_up = np.where(single == x.ravel(), round_up, abs(single) < abs(x.ravel().astype(np.float64)))
    rounded = np.where(np.isnan(single), bits | 0x400000, bits + 0x7FFF + round_up)
    return (rounded >> 16).astype(np.uint16).reshape(x.shape)


def _quantize(x: Array) -> tuple[Array, Array]:
    """Give each row the scale that takes its largest magnitude to 127; a vector is one row."""
    x = x.astype(np.float32, copy=False)
    largest = abs(x).max(tuple(range(x.ndim > 1, x.ndim)), keepdims=True, initial=0)
    scales = np.where(np.isfinite(largest), largest / np.float32(127), np.float32("nan"))
    values = np.clip(np.rint(x / scales), -127, 127)
    return np.where(scales > 0, values, 0).astype(np.int8), scales
