"""Rows of a table picked by index, as they are or pooled in bags."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jitkern.generators.taps.bags import Bags, pool_bags
from jitkern.generators.taps.columns import Flat
from jitkern.generators.taps.indexed import move_indexed
from jitkern.generators.taps.moves import GatherRows
from jitkern.generators.taps.table import Table
from jitkern.graph.basic import computed_as, reduce
from jitkern.graph.checks import Count, has_ndim, has_shape, integer
from jitkern.graph.constant import result_dtype, stored
from jitkern.graph.function import public
from jitkern.graph.primitive import Implementation, Primitive, implements
from jitkern.graph.tensor import Node, Tensor, apply, is_constant, number
from jitkern.primitives.bag_gradients import rows_gradient, table_gradient
from jitkern.primitives.binary import maximum, where
from jitkern.primitives.eltwise import sqrt
from jitkern.primitives.logic import not_equal
from jitkern.primitives.seq_pool import Mode, pooled_dtype
from jitkern.primitives.shared.indices import check_indices, check_offsets
from jitkern.reference import bags
from jitkern.runtime import host
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import now, product
from jitkern.runtime.views import FLOATS, Array
from jitkern.vector.dtypes import STORAGE

_LARGEST_COPY = 1 << 22  # elements; a larger table may be a memory map, and is always read in place
_IN_LANES = ("float32", "float64", "int32", "int64")  # rows of other dtypes are copied as bytes


@public()
def embedding(table: Tensor, indices: Tensor) -> Tensor:
    """Return `table[indices]` for a (rows, width) table. A negative index is an IndexError."""
    has_ndim("table", table, 2)
    indices = check_indices("indices", indices, table.shape[0])
    return _pick(*_as_read(table, indices), indices, table.dtype)


@public(static=["mode", "padding_idx"])
def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor | None = None,
    mode: str = "sum",
    weights: Tensor | None = None,
    padding_idx: int | None = None,
) -> Tensor:
    """Pool rows of a (rows, width) table over bags of indices: `seq_pool(table[indices], offsets, mode)`.

    Each row of 2-D `indices` is a bag. 1-D ones are cut by `offsets`, or are one bag with a (width,) result.
    `weights` scale the rows, one for each index. Entries equal to `padding_idx` are not pooled or counted.
    """
    has_ndim("table", table, 2)
    has_ndim("indices", indices, *((1, 2) if offsets is None else (1,)))
    has_shape("weights", weights, indices.shape)
    if weights is not None and mode == "max":
        raise ValueError("weights cannot be used with mode 'max'")
    width = int(table.shape[1])
    attrs = EmbeddingBag(width, mode, result_dtype(table, weights), _padding_row(padding_idx, table))
    dtype = pooled_dtype(attrs.dtype, mode)
    indices = check_indices("indices", indices, table.shape[0])
    if weights is not None:
        weights = weights.astype(computed_as(dtype)).dense()
    if offsets is None:
        shape = (*indices.shape[:-1], width)
    else:
        offsets = check_offsets("offsets", offsets, indices.size)
        shape = (offsets.shape[0] - 1, width)
    inputs = [*_as_read(table, indices), indices, offsets, weights]
    return apply(attrs, inputs, (product(shape[:-1]), width), dtype).reshape(shape)


def _as_read(table: Tensor, indices: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return what `_as_stored` does, with the rows made contiguous if enough are read to repay that."""
    values, scales = _as_stored(table)
    is_spread = values.shape[1] >= 4 and values.view.strides[1] != 1 and values.size <= _LARGEST_COPY
    repays = is_spread and (is_constant(values) or 8 * indices.size >= table.shape[0])
    return values.dense() if repays else values, scales


def _as_stored(table: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return the values to read, which a constant may store narrow, and each row's scale if it has one."""
    narrow = stored(table) if host.usable_isas() else None  # NumPy alone cannot read bfloat16
    if narrow is None or narrow.scales is None:
        return table if narrow is None else narrow.values, None
    if narrow.scales.shape != (table.shape[0], 1):
        return table, None
    return narrow.values, narrow.scales.reshape(table.shape[:1]).dense()


def _pick(table: Tensor, scales: Tensor | None, indices: Tensor, dtype: str) -> Tensor:
    width = int(table.shape[1])
    return apply(Embedding(width, dtype), [table, scales, indices], (*indices.shape, width), dtype)


def _padding_row(padding_idx: int | None, table: Tensor) -> int | None:
    if padding_idx is None:
        return None
    row, height = integer("padding_idx", padding_idx), table.shape[0]
    if not -height <= row < height:
        raise IndexError(f"padding_idx is {row}, which is out of range for {height} rows")
    return row if row >= 0 else row + int(height)


@dataclass(frozen=True)
class Embedding(Primitive):
    """The attributes of `embedding`."""

    width: int
    dtype: str = "float32"

    def reference(self, *arrays: Any) -> Array:
        return bags.embedding(*arrays)

    def gradient(self, node: Node, grads: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        table, _, indices = node.inputs
        return table_gradient(table, indices, grads[0].reshape((indices.size, self.width))), None, None

    def call(self, table: Tensor, indices: Tensor) -> Tensor:
        return embedding(table, indices)

    def example(self) -> tuple[Array, Array]:
        return self.example_array(4, self.width), np.arange(3)


@dataclass(frozen=True)
class EmbeddingBag(Primitive):
    """The attributes of `embedding_bag`."""

    width: Count
    mode: Mode = "sum"
    dtype: str = "float32"
    padding_idx: int | None = None

    def reference(self, *arrays: Any) -> Array:
        table, scales, indices, offsets, weights = arrays
        offsets = bags.bag_offsets(offsets, indices.size, len(np.atleast_2d(indices)))
        rows = bags.embedding(table, scales, indices.ravel())
        return bags.embedding_bag(rows, indices.ravel(), offsets, self.mode, weights, self.padding_idx)

    def gradient(self, node: Node, grads: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        (table, scales, indices, offsets, weights), (pooled,), (grad,) = node.inputs, node.outputs, grads
        flat, padding = indices.reshape((indices.size,)), self.padding_idx
        kept = not_equal(flat.reshape((flat.size, 1)), -1 if padding is None else padding)
        rows = _pick(table, scales, flat, pooled.dtype)  # dropped as dead code unless its values are needed
        if self.mode == "max":
            rows = rows if padding is None else where(kept, rows, -np.inf)
            values = rows_gradient(grad, rows, offsets, pooled, "max")
            return table_gradient(table, flat, values, padding_idx=padding), None, None, None, None
        if self.mode != "sum":
            ones = number(1).astype(computed_as(pooled.dtype)).broadcast_to((table.shape[0], 1))
            counts = maximum(embedding_bag(ones, indices, offsets, padding_idx=padding), 1)
            grad = grad / (counts if self.mode == "mean" else sqrt(counts))
        of_weights = None
        if weights is not None:
            products = reduce("sum", rows_gradient(grad, rows, offsets, pooled, "sum") * rows, [1])
            of_weights = where(kept, products, 0).reshape(weights.shape)
        return table_gradient(table, flat, grad, offsets, weights, padding), None, None, None, of_weights

    def call(
        self, table: Tensor, indices: Tensor, offsets: Tensor | None = None, weights: Tensor | None = None
    ) -> Tensor:
        return embedding_bag(table, indices, offsets, self.mode, weights, self.padding_idx)

    def example(self) -> tuple[Array, Array, Array]:
        table = self.example_array(3 + abs(self.padding_idx or 0), self.width)
        return table, np.arange(3), np.array([0, 1, 3])


@implements(Embedding)
class GeneratedEmbedding(Implementation[Embedding]):
    """A row at a time."""

    def can_use(self) -> bool | str:
        dtype = self.inputs[0].dtype
        return dtype in (*STORAGE, self.attrs.dtype) or f"vectors do not convert {dtype}"

    def lower(self, plan: Plan) -> None:
        (data, scales, indices), (y,) = self.inputs, self.outputs
        if y.size == 0:
            return
        table, row_bytes = Table.of(data, indices, scales), self.attrs.width * data.itemsize
        is_foreseen = row_bytes > 2048 and now(y.size) < 1 << 20  # a few long rows need no prefetching
        if data.dtype == y.dtype and (y.dtype not in _IN_LANES or (is_foreseen and row_bytes >= 4096)):
            still = data._replace(shape=y.shape, strides=(*[0] * indices.ndim, data.strides[1]))
            picks = indices._replace(shape=y.shape, strides=(*indices.strides, 0))
            move_indexed(plan, "take", y, still, [(picks, data.shape[0], data.byte_strides[0])])
        else:
            kernel = GatherRows(replace(table, bytes_ahead=0) if is_foreseen else table, Flat.of(y))
            kernel.launch(plan, work=table.length, cost=2 * table.cost)


@implements(EmbeddingBag)
class GeneratedEmbeddingBag(Implementation[EmbeddingBag]):
    """Rows go from the table straight into each bag's totals."""

    def can_use(self) -> bool | str:
        table, *_, weights = self.inputs
        if weights and weights.dtype not in FLOATS:
            return "the weights must be floats"
        return table.dtype in STORAGE or f"vectors do not hold {table.dtype}"

    def lower(self, plan: Plan) -> None:
        (data, scales, indices, offsets, weights), (y,), attrs = self.inputs, self.outputs, self.attrs
        groups = Bags.of(attrs.mode, y.shape[0], indices.size, offsets)
        pool_bags(plan, Table.of(data, indices, scales), groups, y, weights, attrs.padding_idx)
