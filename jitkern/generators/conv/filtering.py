"""Winograd's minimal filtering along one axis: a few outputs from fewer products than taps times outputs."""

from functools import cache
from typing import NamedTuple

import numpy as np

from jitkern.runtime.views import Array

Matrix = tuple[tuple[float, ...], ...]

# Where the polynomials are evaluated, besides infinity, by the number of products. These keep rounding small.
POINTS = {
    1: (),
    2: (0,),
    3: (0, 1),
    4: (0, 1, -1),
    5: (0.375, -0.375, 1.25, -1.25),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    7: (0.375, -0.375, 0.75, -0.75, 2, -2),
    8: (0, 1, -1, 0.5, -0.5, 2, -2),
}


class Filtering(NamedTuple):
    """The outputs are `outputs @ ((weights @ taps) * (inputs @ pixels))`."""

    inputs: Matrix
    weights: Matrix
    outputs: Matrix
    growth: float  # of rounding errors, over those of the plain sums


def products(outputs: int, size: int, stride: int) -> int:
    """Return how many products give so many neighbouring outputs."""
    return size + (outputs - 1) * stride


@cache
def filtering(outputs: int, size: int, stride: int) -> Filtering:
    """Return the algorithm for a window that is at least as long as its stride.

    The taps with one remainder of the stride form a filter of their own, and these filters are added.
    """
    count = products(outputs, size, stride)
    inputs, weights, results = np.zeros((count, count)), np.zeros((count, size)), np.zeros((outputs, count))
    for first in range(stride):
        own = slice(first, None, stride)
        inputs[own, own], weights[own, own], results[:, own] = _cook_toom(outputs, len(range(size)[own]))
    spread = (inputs**2).sum(axis=1) * (weights**2).sum(axis=1)
    growth = float(np.sqrt((results**2 @ spread).max() / size))
    return Filtering(_frozen(inputs), _frozen(weights), _frozen(results), growth)


def _cook_toom(outputs: int, size: int) -> tuple[Array, Array, Array]:
    if outputs == 1:
        return np.eye(size), np.eye(size), np.ones((1, size))
    if size == 1:
        return np.eye(outputs), np.ones((outputs, 1)), np.eye(outputs)
    points = np.array(POINTS[outputs + size - 1], np.float64)
    others = [np.delete(points, index) for index in range(len(points))]
    inputs = np.array([*([*np.poly(roots)[::-1], 0] for roots in others), np.poly(points)[::-1]])
    scales = [*(np.prod(point - roots) for point, roots in zip(points, others, strict=True)), 1]
    return inputs, _powers(points, size) / np.array(scales)[:, None], _powers(points, outputs).T


def _powers(points: Array, count: int) -> Array:
    """Return the matrix that evaluates a polynomial at the points, and gives its leading coefficient."""
    return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])


def _frozen(matrix: Array) -> Matrix:
    return tuple(map(tuple, matrix.tolist()))
