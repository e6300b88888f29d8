"""Pooling over sequences and embeddings."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def check_indices(name: str, indices: Array, limit: int) -> None:
    """Raise an IndexError for the first index outside [0, limit)."""
    wrong = indices[(indices < 0) | (indices >= limit)]
    if wrong.size:
        raise IndexError(f"{name} holds {wrong[0]}, which is out of range for {limit} rows")


def check_offsets(name: str, offsets: Array, total: int) -> None:
    """Raise a ValueError unless the offsets rise from 0 to `total`."""
    if offsets[0] != 0:
        raise ValueError(f"{name} must start at 0, not {offsets[0]}")
    for i in np.flatnonzero(offsets[1:] < offsets[:-1])[:1]:
        raise ValueError(
            f"{name} must never fall, but {name}[{i + 1}] is {offsets[i + 1]} after {offsets[i]}"
        )
    if offsets[-1] != total:
        raise ValueError(f"{name} must end at {total}, the number of entries, not {offsets[-1]}")


def seq_pool(x: Array, offsets: Array, mode: str) -> Array:
    """Pool the rows between each pair of offsets. Floats are computed in float64."""
    if x.dtype.kind not in "iub":
        x = x.astype(np.float64)
    counts = np.diff(offsets)
    pooled = (np.maximum if mode == "max" else np.add).reduceat(x, offsets[:-1][counts > 0])
    result = np.zeros((len(counts), x.shape[1]), pooled.dtype)
    result[counts > 0] = pooled
    if mode in ("mean", "sqrt"):
        return result / np.maximum(counts, 1)[:, None] ** (1.0 if mode == "mean" else 0.5)
    return result


def embedding(table: Array, indices: Array, scales: Array | None = None) -> Array:
    """Return the rows that `indices` picks, each times its scale."""
    return table[indices] if scales is None else table[indices] * scales[indices][..., None]


def embedding_bag(
    rows: Array, indices: Array, offsets: Array, mode: str, weights: Array | None, padding_idx: int | None
) -> Array:
    """Pool `rows`, which `indices` picked."""
    if weights is not None:
        rows = rows * weights[:, None]
    if padding_idx is not None:
        kept = indices != padding_idx
        rows, offsets = rows[kept], np.concatenate([[0], np.cumsum(kept)])[offsets]
    return seq_pool(rows, offsets, mode)
