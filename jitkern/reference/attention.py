"""Scaled dot-product attention in plain NumPy, and its gradient. A hidden key takes no part in either."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def _for_each_head(x: Array, q: Array) -> Array:
    """Repeat grouped key heads."""
    grouped = min(x.ndim, q.ndim) > 2 and 1 < x.shape[-3] < q.shape[-3]
    return np.repeat(x, q.shape[-3] // x.shape[-3], axis=-3) if grouped else x


def _scores(q: Array, k: Array, mask: Array | None, scale: Any, causal: bool | str) -> tuple[Array, Array]:
    """Return the scores, and which keys each query sees."""
    scores = (q * scale) @ _for_each_head(k, q).swapaxes(-1, -2)
    queries, keys = scores.shape[-2:]
    seen = np.tri(queries, keys, {False: keys, True: 0, "bottom_right": keys - queries}[causal], dtype=bool)
    if mask is not None and mask.dtype == bool:
        seen = seen & mask
    elif mask is not None:
        seen, scores = seen & (mask != -np.inf), scores + mask
    return np.where(seen, scores, -np.inf), seen


def attention(
    q: Array, k: Array, v: Array, mask: Array | None, scale: Any, causal: bool | str
) -> tuple[Array, Array, Array]:
    """Return softmax(scale q k' + mask) v, each query's largest score, and 1 / its sum of weights, or 0."""
    (scores, seen), v = _scores(q, k, mask, scale, causal), _for_each_head(v, q)
    largest = scores.max(-1, keepdims=True, initial=np.finfo(scores.dtype).min)
    weights = np.exp(scores - largest)
    total = weights.sum(-1, keepdims=True)
    reciprocal = np.where(total == 0, 0, 1 / np.where(total == 0, 1, total))
    shares, is_finite = weights * reciprocal, np.isfinite(v)
    result = shares @ np.where(is_finite, v, 0)
    for key in np.unique(np.nonzero(~is_finite)[-2]):
        reaches = seen[..., [key]] & ~is_finite[..., [key], :]
        result += np.where(reaches, shares[..., [key]] * v[..., [key], :], 0)
    return result, largest.swapaxes(-1, -2), reciprocal.swapaxes(-1, -2)


def attention_backward(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    scale: Any,
    causal: bool | str,
    grad: Array,
    *rows: Array,
) -> tuple[Array, Array, Array, Array]:
    """Return the gradients of q and k, both without the factor `scale`, of v and of the scores.

    Those of k and v have a head for each of q's. `rows` are each query's sum of grad * result, and the two
    statistics that `attention` returns.
    """
    scores, _ = _scores(q, k, mask, scale, causal)
    delta, largest, reciprocal = (x.swapaxes(-1, -2) for x in rows)
    shares = np.where(scores == -np.inf, 0, np.exp(np.minimum(scores - largest, 0)) * reciprocal)
    d_scores = np.where(shares == 0, 0, shares * (grad @ _for_each_head(v, q).swapaxes(-1, -2) - delta))
    d_q, d_k = d_scores @ _for_each_head(k, q), d_scores.swapaxes(-1, -2) @ q
    return d_q, d_k, shares.swapaxes(-1, -2) @ grad, d_scores
