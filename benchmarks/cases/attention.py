"""Scaled dot-product attention."""

import numpy as np

import jitkern as jk
from benchmarks import peers
from benchmarks.case import Call, Case, Data, Draw, Shape, Work
from benchmarks.peers.graphs import onnx


def attend(data: Data, shape: Shape, keys: int = 0, key_heads: int = 0, causal: bool = False) -> Work:
    """Queries of shape (batch, heads, tokens, d); by default there are as many keys and key heads."""
    batch, heads, tokens, depth = shape
    keys = keys or tokens
    q = data.normal(*shape)
    k, v = (data.normal(batch, key_heads or heads, keys, depth) for _ in range(2))
    name = "nn.functional.scaled_dot_product_attention"
    rivals = [peers.torch(name, q, k, v, is_causal=causal, enable_gqa=bool(key_heads))]
    if not key_heads:
        masking = "Add(scaled, mask)" if causal else "Identity(scaled)"
        nodes = f"""kt = Transpose<perm=[0, 1, 3, 2]>(k) scores = MatMul(q, kt) scaled = Mul(scores, scale)
            masked = {masking} p = Softmax<axis=-1>(masked) y = MatMul(p, v)"""
        mask = {"mask": np.triu(np.full((tokens, keys), -1e30, q.dtype), 1)} if causal else {}
        rivals += onnx(nodes, {"q": q, "k": k, "v": v}, scale=data.dtype.type(depth**-0.5), **mask)
    return Work(
        lambda: Call(jk.attention, q, k, v, causal=causal),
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
    """Self-attention or a decoding step."""
    batch, heads, tokens, depth = (
        draw.pick(1, 1, 3),
        draw.size(1, 12),
        draw.size(4, 700),
        draw.pick(16, 24, 64, 80),
    )
    if draw.random() < 0.25:
        return Case(attend, (batch, heads, 1, depth), keys=3 * tokens)
    return Case(attend, (batch, heads, tokens, depth), causal=draw.flag())
