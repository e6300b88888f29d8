"""Copies that rearrange, convert or pad."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]


def saturate(x: Array, dtype: DTypeLike) -> Array:
    """Return the nearest values of an integer dtype, ties to even; 0 for NaN."""
    limits = np.iinfo(np.dtype(dtype).name)
    if x.dtype.kind not in "iub":
        x = np.nan_to_num(np.rint(x.astype(np.float64)))
    elif x.dtype.kind == "b":
        x = x.astype(np.uint8)
    with np.errstate(invalid="ignore"):
        inside = x.astype(dtype)
    low, high = limits.dtype.type(limits.min), limits.dtype.type(limits.max)
    return np.where(x >= limits.max, high, np.where(x <= limits.min, low, inside))


def round_to_odd(x: Array) -> Array:
    """Return float32 values that round to the same 16-bit floats as `x` does, with no double rounding."""
    with np.errstate(over="ignore", invalid="ignore"):
        nearest = x.astype(np.float32)
        error = x.astype(np.longdouble) - nearest
        other = np.nextafter(nearest, np.copysign(np.inf, error).astype(np.float32))
    return np.where((abs(error) > 0) & (nearest.view(np.int32) % 2 == 0), other, nearest)


def convert(x: Array, dtype: DTypeLike) -> Array:
    """Return `x` as `dtype`, rounded once to nearest even, and saturated if that is an integer."""
    target = np.dtype(dtype)
    if target.kind in "iu":
        return saturate(x, target)
    with np.errstate(over="ignore", invalid="ignore"):
        return (round_to_odd(x) if target.itemsize == 2 and x.dtype != target else x).astype(target)


def quantize(x: Array, scale: Array, zero_point: Array) -> Array:
    """Return the whole numbers, still as floats, that stand for `x`."""
    return np.asarray(np.rint(x / scale) + zero_point)


def dequantize(x: Array, scale: Array, zero_point: Array) -> Array:
    """Return the values that whole numbers stand for."""
    return np.asarray((x - zero_point) * scale)


def channel_shuffle(x: Array, groups: int) -> Array:
    """Deal the channels of `groups` groups out in turn."""
    grouped = x.reshape(len(x), groups, x.shape[1] // groups, *x.shape[2:])
    return grouped.swapaxes(1, 2).reshape(x.shape)


def pad(x: Array, widths: tuple[tuple[int, int], ...], value: Array) -> Array:
    """Surround `x` with `value`, by (before, after) on each axis."""
    spans = [(before, before + size, after) for (before, after), size in zip(widths, x.shape, strict=True)]
    result = np.full([stop + after for _, stop, after in spans], value.astype(x.dtype))
    result[tuple(slice(start, stop) for start, stop, _ in spans)] = x
    return result


def to_blocked(x: Array, block: int) -> Array:
    """Return (N, C, *spatial) as (N, C / block, *spatial, block), with zeros past the last channel."""
    blocks = -(-x.shape[1] // block)
    padded = np.zeros((len(x), blocks * block, *x.shape[2:]), x.dtype)
    padded[:, : x.shape[1]] = x
    return np.moveaxis(padded.reshape(len(x), blocks, block, *x.shape[2:]), 2, -1)


def from_blocked(x: Array, channels: int) -> Array:
    """Undo `to_blocked`."""
    padded = np.moveaxis(x, -1, 2).reshape(len(x), x.shape[1] * x.shape[-1], *x.shape[2:-1])
    return padded[:, :channels]
