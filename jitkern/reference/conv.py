"""Convolution and its transpose, one tap at a time. A window is (size, stride, dilation, before, after)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Windows = Sequence[Sequence[int]]


def conv(x: Array, weight: Array, windows: Windows, groups: int, lengths: Sequence[int]) -> Array:
    """Return the correlation of (N, C, *spatial) with (K, C / groups, *window), with these output lengths."""
    x, weight = _widened(x), _widened(weight)
    y = np.zeros((len(x), groups, len(weight) // groups, *lengths), np.result_type(x, weight))
    for tap in np.ndindex(weight.shape[2:]):
        inputs = _split(_seen_by(tap, x, windows, lengths), 1, groups)
        y += np.einsum("ngc...,gkc->ngk...", inputs, _split(weight[(..., *tap)], 0, groups))
    return y.reshape(len(x), len(weight), *lengths)


def conv_transpose(x: Array, weight: Array, windows: Windows, groups: int, lengths: Sequence[int]) -> Array:
    """Return the sum of a window of (C, K / groups, *window) around each pixel, with these output lengths."""
    x, weight = _split(_widened(x), 1, groups), _split(_widened(weight), 0, groups)
    # What falls outside the result is added to a spare pixel past its end.
    y = np.zeros((len(x), groups, weight.shape[2], *(n + 1 for n in lengths)), np.result_type(x, weight))
    for tap in np.ndindex(weight.shape[3:]):
        targets: Any = (..., *np.ix_(*_positions(tap, windows, x.shape[3:], lengths)))
        y[targets] += np.einsum("ngc...,gck->ngk...", x, weight[(..., *tap)])
    inside: Any = (..., *map(slice, lengths))
    result: Array = y[inside]
    return result.reshape(len(x), groups * weight.shape[2], *lengths)


def conv_backward_weights(x: Array, grad: Array, windows: Windows, groups: int) -> Array:
    """Return the gradient of a convolution's weight, given that of its result."""
    x, grad = _widened(x), _widened(grad)
    shape = (grad.shape[1], x.shape[1] // groups)
    result = np.zeros((*shape, *(window[0] for window in windows)), np.result_type(x, grad))
    pixels = "dhw"[: len(windows)]
    for tap in np.ndindex(result.shape[2:]):
        inputs = _split(_seen_by(tap, x, windows, grad.shape[2:]), 1, groups)
        products = np.einsum(f"ngc{pixels},ngk{pixels}->gkc", inputs, _split(grad, 1, groups))
        result[(..., *tap)] = products.reshape(shape)
    return result


def with_bias(y: Array, bias: Array | None) -> Array:
    """Add a value to each channel."""
    return y if bias is None else y + _widened(bias).reshape(len(bias), *[1] * (y.ndim - 2))


def _widened(x: Array) -> Array:
    return x.astype(np.int64 if x.dtype.kind in "biu" else np.float64)


def _split(x: Array, axis: int, groups: int) -> Array:
    return x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])


def _positions(
    tap: Sequence[int], windows: Windows, counts: Sequence[int], ends: Sequence[int]
) -> list[Array]:
    """Return where one tap of so many windows falls along each axis, or `ends` where it falls outside."""
    found = []
    for index, (_, stride, dilation, before, _), count, end in zip(tap, windows, counts, ends, strict=True):
        places = np.arange(count) * stride + index * dilation - before
        found.append(np.where((places >= 0) & (places < end), places, end))
    return found


def _seen_by(tap: Sequence[int], x: Array, windows: Windows, lengths: Sequence[int]) -> Array:
    """Return the pixel that one tap reads for each output, with zeros for those outside."""
    seen = np.pad(x, [(0, 0), (0, 0), *[(0, 1)] * len(windows)])
    for axis, places in enumerate(_positions(tap, windows, lengths, x.shape[2:]), 2):
        seen = seen.take(places, axis)
    return seen
