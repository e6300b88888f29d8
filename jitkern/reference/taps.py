"""Pooling and resampling, as combinations of taps along one axis after another."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def combine_taps(x: Array, axis: int, operation: str, positions: Array, weights: Array | None) -> Array:
    """Return the "max" or weighted "sum" of `x[positions[i]]` along an axis, for each i.

    Positions outside `x`, and those whose weight is 0, are left out.
    """
    x = np.moveaxis(x, axis, -1)
    used = (positions >= 0) & (positions < x.shape[-1]) & (weights is None or weights != 0)
    if x.dtype.kind not in "iub":
        x, lowest = x.astype(np.float64), -np.inf
    else:
        lowest = False if x.dtype == bool else np.iinfo(x.dtype).min
    result = np.full((*x.shape[:-1], len(positions)), lowest if operation == "max" else 0, x.dtype)
    for tap, outputs in enumerate(used.T):
        values = x[..., positions[outputs, tap]]
        if operation == "max":
            result[..., outputs] = np.maximum(result[..., outputs], values)
        else:
            result[..., outputs] += values if weights is None else values * weights[outputs, tap]
    return np.moveaxis(result, -1, axis)


def max_pool_gradient(x: Array, y: Array, grad: Array, positions: Sequence[Array]) -> Array:
    """Add each window's gradient to its first largest tap. `positions` has each spatial axis's taps."""
    result, remaining = np.zeros(x.shape), grad.astype(np.float64)
    for taps in itertools.product(*(each.T for each in positions)):
        inside = [(tap >= 0) & (tap < length) for tap, length in zip(taps, x.shape[2:], strict=True)]
        windows = (..., *np.ix_(*inside))
        sources: Any = (..., *np.ix_(*(tap[used] for tap, used in zip(taps, inside, strict=True))))
        wins = (x[sources] == y[windows]) | np.isnan(x[sources])
        np.add.at(result, sources, np.where(wins, remaining[windows], 0))
        remaining[windows] = np.where(wins, 0, remaining[windows])
    return result
