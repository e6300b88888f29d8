"""Softmax and normalization, in float64."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def softmax(x: Array, axis: int = -1, log: bool = False) -> Array:
    """Return exp(x) scaled to add up to 1 along an axis, or the logarithm of that."""
    wide = x.astype(np.float64)
    shifted = wide - wide.max(axis, keepdims=True, initial=-np.inf)
    total = np.exp(shifted).sum(axis, keepdims=True)
    return np.asarray(shifted - np.log(total) if log else np.exp(shifted) / total)


def normalize(
    x: Array, weight: Array | None, bias: Array | None, eps: Any, axes: tuple[int, ...], centered: bool = True
) -> tuple[Array, Array, Array]:
    """Return `x` at unit variance over some axes, scaled and shifted; then the mean and the variance.

    Unless `centered`, the mean is taken to be 0.
    """
    wide, count = x.astype(np.float64), np.prod([x.shape[axis] for axis in axes])
    total = wide.sum(axes, keepdims=True)
    mean = total / count if centered else np.zeros_like(total)
    variance = np.square(wide - mean).sum(axes, keepdims=True) / count
    y = (wide - mean) / np.sqrt(variance + eps)
    y = y if weight is None else y * weight.astype(np.float64)
    return y if bias is None else y + bias.astype(np.float64), mean, variance
