"""Scaled dot-product attention."""

import numpy as np

import jitkern as jk
from benchmarks import peers
from benchmarks.case import Array, Call, Case, Data, Draw, Shape, Work
from benchmarks.gradients import with_gradient
from benchmarks.peers.graphs import onnx


def make_mask(data: Data, kind: str, batch: int, queries: int, keys: int) -> Array | None:
    """A mask that hides each sequence's "padding", or "random" keys, or that adds a "bias"."""
    if kind == "padding":
        return np.arange(keys) < data.rng.integers(keys - keys // 4, keys + 1, (batch, 1, 1, 1))
    if kind == "random":
        return (data.rng.random((queries, keys)) < 0.7) | (np.arange(keys) == 0)
    return data.normal(queries, keys) if kind else None


def attend(
    data: Data,
    shape: Shape,
    keys: int = 0,
    key_heads: int = 0,
    causal: bool = False,
    mask: str = "",
    tokens_first: bool = False,
) -> Work:
    """Queries of shape (batch, heads, tokens, d); by default there are as many keys and key heads."""
    batch, heads, tokens, depth = shape
    keys = keys or tokens
    q, k, v = (
        data.normal(batch, n, h, depth).swapaxes(1, 2) if tokens_first else data.normal(batch, h, n, depth)
        for h, n in [(heads, tokens), *[(key_heads or heads, keys)] * 2]
    )
    given = make_mask(data, mask, batch, tokens, keys)
    name = "nn.functional.scaled_dot_product_attention"
    rivals = [peers.torch(name, q, k, v, given, is_causal=causal, enable_gqa=bool(key_heads))]
    if not key_heads:
        added = np.tri(tokens, keys, dtype=bool) if causal else given
        if added is not None and added.dtype == bool:
            added = np.where(added, 0, -1e30).astype(q.dtype)
        masking = "Identity(scaled)" if added is None else "Add(scaled, mask)"
        nodes = f"""kt = Transpose<perm=[0, 1, 3, 2]>(k) scores = MatMul(q, kt) scaled = Mul(scores, scale)
            masked = {masking} p = Softmax<axis=-1>(masked) y = MatMul(p, v)"""
        constants = {"scale": data.dtype.type(depth**-0.5)} | ({} if added is None else {"mask": added})
        rivals += onnx(nodes, {"q": q, "k": k, "v": v}, **constants)
    return Work(
        lambda: Call(jk.attention, q, k, v, given, causal=causal),
        rivals,
        flops=(2 if causal else 4) * q.size * keys,
        read=q.nbytes + 2 * k.nbytes,
        written=q.nbytes,
        tolerance=1e-4 if data.dtype == np.float32 else 1e-6,  # ONNX Runtime folds the scale in float32.
    )


NAMED = [
    *(Case(attend, (1, 12, tokens, 32), label="minilm") for tokens in (16, 128)),
    *(Case(attend, (1, 12, tokens, 64), label="bert") for tokens in (128, 512)),
    *(Case(attend, shape, label="short") for shape in ((32, 4, 10, 16), (4, 3, 49, 32), (1, 6, 197, 40))),
    *(Case(attend, (1, 2, 2048, 64), causal=causal, label="long") for causal in (False, True)),
    Case(attend, (1, 8, 77, 64), causal=True),
    Case(attend, (1, 12, 1, 64), keys=500, label="decode"),
    Case(attend, (1, 32, 1, 128), keys=2048, key_heads=8, label="decode"),
]


def draw(draw: Draw) -> Case:
    """Self-attention, its gradient or a decoding step."""
    batch, key_heads, group = draw.pick(1, 1, 3), draw.pick(draw.size(1, 8), 12), draw.pick(1, 1, 1, 3, 4)
    tokens, depth = draw.size(4, 600), draw.pick(8, 16, 24, 64, 80, 128)
    kind, hiding = draw.pick("self", "self", "decode", "gradient"), draw.pick("", "", "causal", "mask")
    if kind != "gradient" and draw.random() < 0.2:  # beyond the caches
        batch = min(1 + 10**6 // (key_heads * group * tokens * depth), 500)
    case = Case(
        attend,
        (batch, key_heads * group, draw.pick(1, 1, draw.size(2, 12)) if kind == "decode" else tokens, depth),
        keys=4 * tokens if kind == "decode" else 0,
        key_heads=key_heads if group > 1 else 0,
        causal=hiding == "causal" and kind != "decode",
        mask=draw.pick("padding", "random", "bias") if hiding == "mask" else "",
        tokens_first=draw.flag(),
    )
    return with_gradient(case) if kind == "gradient" else case
