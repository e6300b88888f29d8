"""Pooling over sequences and embeddings."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def check_indices(name: str, indices: Array, limit: int, signed: bool = False) -> None:
    """Raise an IndexError for the first index outside [0, limit), or outside [-limit, limit) if `signed`."""
    wrong = indices[(indices < (-limit if signed else 0)) | (indices >= limit)]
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


def embedding(table: Array, scales: Array | None, indices: Array) -> Array:
    """Return the rows that `indices` picks, each times its scale."""
    check_indices("indices", indices, len(table))
    return table[indices] if scales is None else table[indices] * scales[indices][..., None]


def embedding_bag(
    rows: Array, indices: Array, offsets: Array, mode: str, weights: Array | None, padding_idx: int | None
) -> Array:
    """Pool `rows`, which `indices` picked."""
    if weights is not None:
        rows = rows * weights.reshape(-1, 1)
    if padding_idx is not None:
        kept = indices != padding_idx
        rows, offsets = rows[kept], np.concatenate([[0], np.cumsum(kept)])[offsets]
    return seq_pool(rows, offsets, mode)


def bag_offsets(offsets: Array | None, rows: int, bags: int) -> Array:
    """Return `offsets`, or without them those of bags of equal length."""
    return np.arange(bags + 1) * (rows // max(bags, 1)) if offsets is None else offsets


def seq_pool_gradient(grad: Array, offsets: Array, mode: str, x: Array | None) -> Array:
    """Return the gradient of the rows. "max" needs them as `x`, and favours the first largest."""
    counts = np.diff(offsets)
    if x is None:
        power = {"sum": 0.0, "mean": 1.0, "sqrt": 0.5}[mode]
        return np.repeat(grad.astype(np.float64) / np.maximum(counts, 1)[:, None] ** power, counts, axis=0)
    result = np.zeros(x.shape, grad.dtype)
    for bag in np.flatnonzero(counts):
        winners = offsets[bag] + x[offsets[bag] : offsets[bag + 1]].argmax(axis=0)
        result[winners, np.arange(x.shape[1])] = grad[bag]
    return result


def add_rows(
    indices: Array, rows: Array, weights: Array | None, height: int, padding_idx: int | None
) -> Array:
    """Return a table of zeros with weighted `rows` added at `indices`."""
    table, kept = np.zeros((height, rows.shape[1])), indices != padding_idx
    np.add.at(table, indices[kept], (rows if weights is None else rows * weights[:, None])[kept])
    return table
