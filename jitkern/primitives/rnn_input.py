"""The input product of a recurrent layer whose sequences are padded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jitkern.graph.basic import reduce
from jitkern.graph.primitive import Composition, Primitive, implements
from jitkern.graph.tensor import Node, Tensor, apply, number
from jitkern.primitives.binary import where
from jitkern.primitives.linear import linear
from jitkern.runtime.views import Array


def padded_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return what `linear` does, with gradients that ignore the padding of `x`, even if it is not finite."""
    return apply(PaddedLinear(x.dtype), [x, weight, bias], (*x.shape[:-1], weight.shape[0]), x.dtype)


@dataclass(frozen=True)
class PaddedLinear(Primitive):
    """`x @ weight.T + bias`. The padding is the rows whose gradient is zero."""

    dtype: str

    def reference(self, *arrays: Any) -> Array:
        x, weight, bias = arrays
        product: Array = x @ weight.astype(self.dtype).T
        return product if bias is None else product + bias

    def gradient(self, node: Node, grads: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        (x, weight, _), (grad,) = node.inputs, grads
        count = x.shape[0] * x.shape[1]
        rows, d_rows = x.reshape((count, x.shape[2])), grad.reshape((count, grad.shape[2]))
        used = where(reduce("sum", abs(d_rows), [1]) <= 0, number(0.0), rows)
        return [(d_rows @ weight).reshape(x.shape), d_rows.transpose() @ used, reduce("sum", d_rows, [0])]

    def __str__(self) -> str:
        return "input product"


@implements(PaddedLinear)
class AsLinear(Composition[PaddedLinear]):
    """Going forward, the padding needs no care: no step reads its gates."""

    def expand(self, *tensors: Any) -> Tensor:
        return linear(*tensors)
