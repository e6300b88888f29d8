"""Scaled dot-product attention in plain NumPy, and its gradient."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def _for_each_head(x: Array, q: Array) -> Array:
    """Repeat grouped key heads."""
    grouped = min(x.ndim, q.ndim) > 2 and 1 < x.shape[-3] < q.shape[-3]
    return np.repeat(x, q.shape[-3] // x.shape[-3], axis=-3) if grouped else x


def weights(q: Array, k: Array, mask: Array | None, scale: Any, causal: bool | str) -> Array:
    """Return the share of each key in each query's result. A query that sees no key has zeros."""
    scores = (q * scale) @ _for_each_head(k, q).swapaxes(-1, -2)
    if mask is not None:
        scores = scores + (np.where(mask, 0, -np.inf).astype(q.dtype) if mask.dtype == bool else mask)
    if causal:
        queries, keys = scores.shape[-2:]
        visible = np.tri(queries, keys, keys - queries if causal == "bottom_right" else 0, dtype=bool)
        scores = np.where(visible, scores, -np.inf)
    powers = np.exp(scores - scores.max(-1, keepdims=True, initial=np.finfo(scores.dtype).min))
    total = powers.sum(-1, keepdims=True)
    result: Array = powers / np.where(total == 0, 1, total)
    return result


def attention(q: Array, k: Array, v: Array, mask: Array | None, scale: Any, causal: bool | str) -> Array:
    """Return softmax(scale q k' + mask) v."""
    shares = weights(q, k, mask, scale, causal)
    result: Array = np.where(shares.any(-1, keepdims=True), shares @ _for_each_head(v, q), 0)
    return result


def attention_backward(
    q: Array, k: Array, v: Array, mask: Array | None, scale: Any, causal: bool | str, grad: Array
) -> tuple[Array, Array, Array, Array]:
    """Return the gradients of q and k, both without the factor `scale`, of v and of the scores.

    Those of k and v have a head for each of q's.
    """
    shares = weights(q, k, mask, scale, causal)
    d_shares = grad @ _for_each_head(v, q).swapaxes(-1, -2)
    d_scores = shares * (d_shares - (shares * d_shares).sum(-1, keepdims=True))
    d_q, d_k = d_scores @ _for_each_head(k, q), d_scores.swapaxes(-1, -2) @ q
    return d_q, d_k, shares.swapaxes(-1, -2) @ grad, d_scores
