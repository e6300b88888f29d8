"""The two steps of the gradients of `seq_pool` and the embeddings: from bags to rows, and on to a table."""

from dataclasses import dataclass
from typing import Any, ClassVar

from jitkern.generators.taps.bags import Bags
from jitkern.generators.taps.columns import Flat
from jitkern.generators.taps.moves import ScatterRows, SpreadBags
from jitkern.graph.basic import computed_as
from jitkern.graph.primitive import Implementation, Primitive, implements
from jitkern.graph.tensor import Tensor, apply
from jitkern.primitives.shared.indices import length_tensor
from jitkern.reference import bags
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import ceil_div, larger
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
        (count, width), bag_count = out.shape, grad.shape[0]
        groups = Bags.of(self.attrs.mode, count, count // larger(bag_count, 1), offsets)
        compared = (Flat.of(rows), Flat.of(pooled)) if rows else ()
        if width != 0:
            kernel = SpreadBags(groups, int(width), Flat.of(grad), Flat.of(out), compared)
            kernel.launch(plan, work=bag_count, cost=out.size // 16)


def table_gradient(table: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    """Return the gradient of `table`, given that of each row that the checked `indices` picked."""
    dtype, (height, width) = computed_as(table.dtype), table.shape
    rows, values = indices.reshape((indices.size,)), values.reshape((indices.size, width))
    inputs = [rows, values.astype(dtype).dense(), length_tensor(height)]
    return apply(AddRows(dtype), inputs, table.shape, dtype)


@dataclass(frozen=True)
class AddRows(Primitive):
    """A table of zeros with values added at rows. Its first two inputs are its sparse form: rows, values."""

    propagation: ClassVar[str] = "backward_weights"
    dtype: str

    def reference(self, *arrays: Any) -> Array:
        rows, values, height = arrays
        return bags.add_rows(rows, values, len(height))


@implements(AddRows)
class GeneratedAddRows(Implementation[AddRows]):
    """Each thread owns a band of the table and reads all the indices, so sums keep their order."""

    def lower(self, plan: Plan) -> None:
        (rows, values, _), (table,) = self.inputs, self.outputs
        height, width = table.shape
        if width != 0:
            band, cost = ceil_div(height, plan.threads), table.size // 32 + values.size // 12
            kernel = ScatterRows(Flat.of(table), height, int(width), band, values, Flat.of(rows), rows.size)
            kernel.launch(plan, work=plan.threads, cost=cost, scratch=kernel.scratch_bytes)
