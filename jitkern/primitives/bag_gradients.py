"""The two steps of the gradients of `seq_pool` and the embeddings: from bags to rows, and on to a table."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from jitkern.generators.taps.bags import Bags
from jitkern.generators.taps.columns import Flat
from jitkern.generators.taps.moves import ScatterRows, SpreadBags
from jitkern.graph.basic import computed_as
from jitkern.graph.primitive import Implementation, Primitive, implements
from jitkern.graph.tensor import Node, Tensor, apply
from jitkern.primitives.binary import where
from jitkern.primitives.logic import not_equal
from jitkern.primitives.shared.indices import length_tensor
from jitkern.reference import bags
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import ceil_div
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
        groups = Bags.of(self.attrs.mode, bag_count, count, offsets)
        compared = (Flat.of(rows), Flat.of(pooled)) if rows else ()
        if width != 0:
            kernel = SpreadBags(groups, int(width), Flat.of(grad), Flat.of(out), compared)
            kernel.launch(plan, work=bag_count, cost=out.size // 16)


def table_gradient(
    table: Tensor,
    indices: Tensor,
    values: Tensor,
    offsets: Tensor | None = None,
    weights: Tensor | None = None,
    padding_idx: int | None = None,
) -> Tensor:
    """Return the gradient of `table`. Each bag of the checked `indices` has a row of `values`."""
    dtype = computed_as(table.dtype)
    factors = None if weights is None else weights.astype(dtype).reshape((indices.size,))
    inputs = [indices.reshape((indices.size,)), values.astype(dtype).dense(), offsets, factors]
    return apply(AddRows(dtype, padding_idx), [*inputs, length_tensor(table.shape[0])], table.shape, dtype)


@dataclass(frozen=True)
class AddRows(Primitive):
    """A table of zeros, with each bag's values added at the rows that its indices pick."""

    propagation: ClassVar[str] = "backward_weights"
    dtype: str
    padding_idx: int | None

    def reference(self, *arrays: Any) -> Array:
        indices, values, offsets, weights, height = arrays
        counts = np.diff(bags.bag_offsets(offsets, len(indices), len(values)))
        return bags.add_rows(indices, values.repeat(counts, axis=0), weights, len(height), self.padding_idx)

    def sparse_form(self, node: Node) -> tuple[Tensor, Tensor]:
        """Return the indices, and the row that is added for each."""
        indices, values, offsets, weights, _ = node.inputs
        count, width = indices.size, values.shape[1]
        if offsets is not None or values.shape[0] != count:
            inputs = [values, offsets, None, None, length_tensor(count)]
            values = apply(SeqPoolGradient("sum", self.dtype), inputs, (count, width), self.dtype)
        if weights is not None:
            values = values * weights.reshape((count, 1))
        if self.padding_idx is not None:
            values = where(not_equal(indices.reshape((count, 1)), self.padding_idx), values, 0)
        return indices, values


@implements(AddRows)
class GeneratedAddRows(Implementation[AddRows]):
    """Each thread owns a band of the table and reads all the indices, so sums keep their order."""

    def lower(self, plan: Plan) -> None:
        (indices, values, offsets, weights, _), (table,) = self.inputs, self.outputs
        (height, width), count, padding = table.shape, values.shape[0], self.attrs.padding_idx
        if width == 0:
            return
        kernel = ScatterRows(
            Flat.of(table),
            height,
            int(width),
            band=ceil_div(height, plan.threads),
            values=values,
            bags=Bags.of("sum", count, indices.size, offsets),
            indices=Flat.of(indices),
            weights=Flat.of(weights),
            padding=-1 if padding is None else padding,
        )
        cost = table.size // 32 + indices.size * width // 12
        kernel.launch(plan, work=plan.threads, cost=cost, scratch=kernel.scratch_bytes)
