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
    """Return the sum of a window of (C, K / groups, *window) around each pixel, with these output lengths.

    The image counts as surrounded by zeros, as that of a convolution does.
    """
    x, weight = _widened(x), _widened(weight)
    y = np.zeros((len(x), groups, weight.shape[1], *lengths), np.result_type(x, weight))
    for tap in np.ndindex(weight.shape[2:]):
        targets: Any = (...,)
        sources = []
        for index, (_, stride, dilation, before, _), length in zip(tap, windows, lengths, strict=True):
            first = (index * dilation - before) % stride
            targets += (slice(first, None, stride),)
            sources.append((np.arange(first, length, stride) + before - index * dilation) // stride)
        inputs = _split(_take(x, sources), 1, groups)
        y[targets] += np.einsum("ngc...,gck->ngk...", inputs, _split(weight[(..., *tap)], 0, groups))
    return y.reshape(len(x), groups * weight.shape[1], *lengths)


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


def _seen_by(tap: Sequence[int], x: Array, windows: Windows, lengths: Sequence[int]) -> Array:
    """Return the pixel that one tap reads for each output."""
    axes = zip(tap, windows, lengths, strict=True)
    return _take(
        x, [np.arange(n) * stride + i * dilation - before for i, (_, stride, dilation, before, _), n in axes]
    )


def _take(x: Array, positions: Sequence[Array]) -> Array:
    """Return the pixels at these positions of each spatial axis, with zeros for those outside."""
    padded = np.pad(x, [(0, 0), (0, 0), *[(0, 1)] * len(positions)])
    inside = [np.where((p >= 0) & (p < n), p, n) for p, n in zip(positions, x.shape[2:], strict=True)]
    for axis, chosen in enumerate(inside, 2):
        padded = padded.take(chosen, axis)
    return padded
