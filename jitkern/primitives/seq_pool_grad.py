"""The gradient of pooling rows, which `seq_pool` and `embedding_bag` share."""

from dataclasses import dataclass
from typing import Any, ClassVar

from jitkern.generators.taps.bags import Bags
from jitkern.generators.taps.moves import SpreadBags
from jitkern.graph.primitive import Implementation, Primitive, implements
from jitkern.graph.tensor import Tensor, apply
from jitkern.primitives.shared.indices import length_tensor
from jitkern.reference import bags
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import larger
from jitkern.runtime.views import Array


def rows_gradient(grad: Tensor, rows: Tensor, offsets: Tensor | None, pooled: Tensor, mode: str) -> Tensor:
    """Return the gradient of `rows`, given that of `pooled`. Without offsets, bags have equal lengths.

    Only "max" reads `rows` and `pooled`.
    """
    dtype = pooled.dtype
    compared = [rows.astype(dtype).dense(), pooled.dense()] if mode == "max" else [None, None]
    inputs = [grad.astype(dtype).dense(), offsets, *compared]
    return apply(SeqPoolGradient(mode, dtype), [*inputs, length_tensor(rows.shape[0])], rows.shape, dtype)


@dataclass(frozen=True)
class SeqPoolGradient(Primitive):
    """Hands the gradient of each bag to its rows."""

    propagation: ClassVar[str] = "backward_data"
    mode: str
    dtype: str

    def reference(self, *arrays: Any) -> Array:
        grad, offsets, rows, _, length = arrays
        return bags.seq_pool_gradient(
            grad, bags.bag_offsets(offsets, len(length), len(grad)), self.mode, rows
        )


@implements(SeqPoolGradient)
class GeneratedSeqPoolGradient(Implementation[SeqPoolGradient]):
    """A bag at a time."""

    def lower(self, plan: Plan) -> None:
        (grad, offsets, rows, pooled, _), (out,) = self.inputs, self.outputs
        count, width = out.shape
        groups = Bags(offsets, count // larger(grad.shape[0], 1))
        if width != 0:
            code = SpreadBags(int(width), self.attrs.mode, out.dtype, groups.offset_dtype)
            arguments = [*groups, count, grad, out, rows, pooled]
            plan.launch(code, arguments, work=grad.shape[0], cost=out.size // 16)
