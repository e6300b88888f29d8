"""Scaled dot-product attention: checks, attributes and gradient."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import numpy as np

from jitkern.generators.formula import Operation
from jitkern.graph.basic import computed_as, copy, float_dtype, full, map_elements, reduce
from jitkern.graph.checks import Check, Count, broadcasts_to, choice, flag, has_ndim
from jitkern.graph.function import public
from jitkern.graph.primitive import Composition, Implementation, Primitive, implements
from jitkern.graph.tensor import Node, Tensor, apply, broadcast_shapes, empty, record, runtime_number
from jitkern.primitives.attention_launch import LONG, Heads, head_count
from jitkern.primitives.products.narrow import PAIRS
from jitkern.primitives.products.panels import pack_panels
from jitkern.primitives.shared.training import keep_for_gradient
from jitkern.reference import attention as reference
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import Shape, larger, product, round_up, smaller
from jitkern.runtime.views import FLOATS, HALF_FLOATS, Array
from jitkern.vector import where
from jitkern.vector.math.common import clamp

_HUGE = 2.0**56  # stands for infinity: it outweighs any score, and its square is finite
_FINITE = Operation(
    "nan_to_num",
    lambda x: np.nan_to_num(x, posinf=_HUGE, neginf=-_HUGE),
    lambda x: where(abs(x) < np.inf, x, where(x.is_nan(), 0.0, clamp(x, -_HUGE, _HUGE))),
    cost=6,
)


def _causal(name: str, value: Any) -> bool | str:
    """Return False, True (for "top_left" too) or "bottom_right"."""
    if isinstance(value, str):
        return True if choice(name, value, ("top_left", "bottom_right")) == "top_left" else value
    return flag(name, value)


@dataclass(frozen=True)
class Attention(Primitive):
    """Heads whose queries and keys are `depth` long. In `training` it also gives the softmax's statistics."""

    depth: Count
    dtype: str = "float32"
    causal: Annotated[bool | str, Check(_causal)] = False
    training: bool = False

    def reference(self, *arrays: Any) -> Any:
        q, k, v, mask, scale = _widened(arrays[:5], self.dtype)
        results = reference.attention(q, k, v, mask, scale, self.causal)
        return results if self.training else results[0]

    def gradient(self, node: Node, grads: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        wide, out, (*_, mask, scale) = computed_as(self.dtype), node.outputs[0], node.inputs
        *batch, queries, _ = out.shape
        row = (*batch, 1, queries)
        largest, reciprocal = keep_for_gradient(node, replace(self, training=True), [(row, wide)] * 2)
        q, k, v, grad = (x.astype(wide) for x in (*node.inputs[:3], grads[0]))
        delta = reduce("sum", grad * out, [-1]).dense().reshape(row)
        if self.causal or mask is not None:
            # The zero weights of hidden keys must meet only finite numbers. A query that had others has
            # NaN among its statistics instead, which reaches just the keys that it sees.
            reciprocal = (reciprocal + reduce("sum", grad - grad, [-1]).reshape(row)).dense()
            q, k, grad = (map_elements(_FINITE, x) for x in (q, k, grad))
        inputs = [*map(_readable, (q, k, v)), mask, scale, _readable(grad), delta, largest, reciprocal]
        d_q, d_k, d_v, d_mask = _record_backward(AttentionBackward(self.causal, wide), inputs, wanted[3])
        d_scale = reduce("sum", d_q * q, range(d_q.ndim)).reshape(()) if wanted[4] else None
        return d_q * scale.astype(wide), d_k * scale.astype(wide), d_v, d_mask, d_scale

    def call(self, *tensors: Any, **named: Any) -> Tensor:
        return attention(*tensors, **named, causal=self.causal)

    def example(self) -> tuple[Array, ...]:
        return tuple(self.example_array(2, 32, self.depth) for _ in range(3))


@dataclass(frozen=True)
class AttentionBackward(Primitive):
    """Gives the gradients of q and k without the scale, of v, and perhaps of the scores.

    Those of k and v come in parts, each with a row for every key, which add up to them.
    """

    propagation: ClassVar[str] = "backward_data"
    causal: bool | str
    dtype: str

    def reference(self, *arrays: Any) -> tuple[Array, ...]:
        (q, k, v, mask, scale, grad, *rows), targets = _widened(arrays[:9], self.dtype), arrays[9:]
        d_q, *others = reference.attention_backward(q, k, v, mask, scale, self.causal, grad, *rows)
        for index, target in enumerate(targets[:2]):
            group = head_count(grad.shape) // max(head_count(target.shape), 1)
            heads = others[index].reshape((*target.shape[:-2], group, *others[index].shape[-2:]))
            others[index] = np.zeros_like(target)
            others[index][..., : k.shape[-2], :] = heads.sum(-3)
        return d_q, *others[: len(targets)]


def _record_backward(attrs: AttentionBackward, inputs: list[Any], of_mask: bool) -> list[Any]:
    """Return the gradients of q, k, v and perhaps the mask."""
    q, k, v, _, _, grad, *_ = inputs
    (*batch, queries, _), keys = grad.shape, k.shape[-2]
    key_batch = [*batch[:-1], *broadcast_shapes((1,), k.shape[:-2], v.shape[:-2])[-1:]][: len(batch)]
    # Parts of the queries sum their own gradients of k and v: for threads, or for accuracy.
    for_threads = smaller(8 // larger(product(key_batch), 1), queries // 512)
    parts = larger(larger(for_threads, smaller(queries // LONG, 4 * queries // larger(keys, 1))), 1)
    d_q = empty((*batch, queries, q.shape[-1]), attrs.dtype)
    sums = [full((*key_batch, parts * keys, x.shape[-1]), 0, attrs.dtype) for x in (k, v)]
    d_mask = full((*batch, queries, keys), 0, attrs.dtype) if of_mask else None
    added = sums if d_mask is None else [*sums, d_mask]
    record(attrs, [*inputs, *added], [d_q, *added])
    if parts != 1:
        sums = [reduce("sum", x.reshape((*key_batch, parts, keys, x.shape[-1])), [-3]) for x in sums]
    return [d_q, *(x.reshape((*key_batch, keys, x.shape[-1])) for x in sums), d_mask]


def _widened(arrays: Sequence[Any], dtype: str) -> list[Any]:
    return [x if x is None or x.dtype == bool else x.astype(computed_as(dtype), copy=False) for x in arrays]


@public(static=["causal"])
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool | str = False,
    scale: Tensor | None = None,
) -> Tensor:
    """Return softmax(scale * q @ k.T + mask) @ v for arrays of shape (..., heads, tokens, d).

    Leading axes broadcast, and each key head may serve several adjacent query heads. `mask` broadcasts to
    (..., heads, queries, keys); it is added, or, if it is bool, True attends. With `causal`, query i sees the
    keys up to i; with "bottom_right", the last query sees them all. A query that sees no key gives zeros,
    and a hidden key has no effect, even if it is not finite. `scale` is 1 / sqrt(d) by default.
    The result has the memory order of `q`.
    """
    batch = _check(q, k, v, mask)
    depth = int(q.shape[-1])
    scale = runtime_number(max(depth, 1) ** -0.5) if scale is None else scale
    has_ndim("scale", scale, 0)
    dtype = float_dtype(q, k, v, None if mask is None or mask.dtype == "bool" else mask)
    q, k, v = (_readable(x.astype(dtype)) for x in (q, k, v))
    if mask is not None:
        mask = mask if mask.dtype == "bool" else mask.astype(dtype)
        mask = mask if not mask.ndim or mask.shape[-1] == 1 or mask.view.strides[-1] in (0, 1) else copy(mask)
    shape = (*batch, q.shape[-2], v.shape[-1])
    last = q.ndim - 1  # the result's rows are dense, whatever the order of the other axes
    order = [*(axis for axis in q.view.order if axis != last), last] if q.ndim == len(shape) else None
    inputs = [q, k, v, mask, scale if scale.dtype in FLOATS else scale.astype("float64")]
    return apply(Attention(depth, dtype, causal), inputs, shape, dtype, order)


def _readable(x: Tensor) -> Tensor:
    """Return `x`, or a copy if the elements of its rows are apart."""
    return x if int(x.shape[-1]) == 1 or x.view.strides[-1] == 1 else copy(x)


def _check(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Shape:
    """Return the result's leading axes."""
    shapes = f"q has shape {q.shape}, k {k.shape} and v {v.shape}"
    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise ValueError(f"q, k and v must be (..., tokens, d): {shapes}")
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(f"k must have the last axis of q, and as many tokens as v: {shapes}")
    try:
        keys, heads = broadcast_shapes(k.shape[:-2], v.shape[:-2]), head_count(q.shape)
        grouped = keys and 1 < keys[-1] < heads and heads % keys[-1] == 0
        batch = broadcast_shapes(q.shape[:-2], (*keys[:-1], 1) if grouped else keys)
    except ValueError:
        raise ValueError(f"leading axes must broadcast, or key heads divide query heads: {shapes}") from None
    if mask is not None:
        scores = (*batch, q.shape[-2], k.shape[-2])
        if mask.dtype not in (*FLOATS, "bool"):
            raise TypeError(f"mask must be bool or float, not {mask.dtype}")
        if not broadcasts_to(mask.shape, scores):
            raise ValueError(f"mask must broadcast to {scores}, and has shape {mask.shape}")
    return batch


def _heads(task: Implementation[Attention]) -> Heads:
    views = dict(zip(("out", "largest", "reciprocal"), task.outputs, strict=False))
    views |= zip(("q", "k", "v", "mask", "scale", "pairs"), task.inputs, strict=False)
    return Heads(views, task.attrs.causal, task.isa)


@implements(Attention)
class Generated(Implementation[Attention]):
    """Every block of queries reads all the keys and values, so narrow ones are paired or widened first."""

    def can_use(self) -> bool | str:
        is_ready = self.inputs[1].itemsize >= 4 or len(self.inputs) > 5
        return is_ready or _heads(self).are_few or "the keys are narrow"

    def lower(self, plan: Plan) -> None:
        _heads(self).launch_forward(plan)


@implements(Attention)
class Narrow(Composition[Attention]):
    """Adds an input whose rows interleave the bfloat16 values of two keys, or else widens k and v."""

    dtypes = HALF_FLOATS

    def expand(self, *tensors: Any) -> None:
        q, k, v, *rest = tensors
        attrs, outputs = self.attrs, list(map(Tensor, self.outputs))
        pairs_up = attrs.dtype == "bfloat16" and self.isa.bf16 and attrs.depth % 2 == 0
        if pairs_up and v.size and not attrs.training:
            pairs = pack_panels(v, PAIRS, round_up(int(v.shape[-1]), 16))
            record(attrs, [*tensors, pairs.reshape((*v.shape[:-2], *pairs.shape[-2:]))], outputs)
        else:
            wide = [_readable(x.astype("float32")) for x in (k, v)]
            record(replace(attrs, dtype="float32"), [q, *wide, *rest], outputs)


@implements(AttentionBackward)
class GeneratedBackward(Implementation[AttentionBackward]):
    """Recomputes the weights a block at a time."""

    def lower(self, plan: Plan) -> None:
        names = ("q", "k", "v", "mask", "scale", "d_out", "delta", "largest", "reciprocal")
        views = dict(zip(names, self.inputs, strict=False))
        views |= zip(("d_q", "d_k", "d_v", "d_mask"), self.outputs, strict=False)
        Heads(views, self.attrs.causal, self.isa).launch_backward(plan)
