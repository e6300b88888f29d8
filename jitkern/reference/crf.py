"""Viterbi decoding of a linear-chain conditional random field."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def best_path(emissions: Array, transitions: Array, start: Array, end: Array) -> Array:
    """The highest-scoring tags of one sequence. As in `np.argmax`, the first maximum or NaN wins."""
    path = np.zeros(len(emissions), np.int64)
    if not len(emissions):
        return path
    scores = start + emissions[0]
    previous_tags = []
    for row in emissions[1:]:
        candidates = scores[:, None] + transitions
        previous_tags.append(candidates.argmax(axis=0))
        scores = candidates.max(axis=0) + row
    path[-1] = (scores + end).argmax()
    for step in reversed(range(len(previous_tags))):
        path[step] = previous_tags[step][path[step + 1]]
    return path


def crf_decode(emissions: Array, transitions: Array, start: Array, end: Array, offsets: Array) -> Array:
    """The best paths of the sequences that the offsets delimit, end to end."""
    path = np.zeros(len(emissions), np.int64)
    for first, last in pairwise(offsets):
        path[first:last] = best_path(emissions[first:last], transitions, start, end)
    return path
