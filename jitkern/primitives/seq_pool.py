"""Pooling over sequences of rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from jitkern.generators.taps.bags import MODES, Bags, pool_bags
from jitkern.generators.taps.table import Table
from jitkern.graph.basic import computed_as, reduce, summed_as
from jitkern.graph.checks import Check, Count, choice, has_ndim
from jitkern.graph.function import public
from jitkern.graph.primitive import Composition, Implementation, Primitive, implements
from jitkern.graph.tensor import Node, Tensor, apply, runtime_number
from jitkern.primitives.bag_gradients import rows_gradient
from jitkern.primitives.eltwise import sqrt
from jitkern.primitives.shared.indices import check_offsets
from jitkern.reference import bags
from jitkern.runtime.plan import Plan
from jitkern.runtime.views import FLOATS, Array
from jitkern.vector.dtypes import STORAGE

Mode = Annotated[str, Check(choice, choices=MODES)]


@public(static=["mode"])
def seq_pool(x: Tensor, offsets: Tensor | None = None, mode: str = "sum") -> Tensor:
    """Pool the rows of `x`, which is (rows, width), over each sequence.

    Sequence i is `x[offsets[i]:offsets[i + 1]]`, and an empty one gives zeros. Without `offsets`, all rows
    are one sequence and the result is (width,). `mode` is "sum", "mean", "sqrt" (sum / sqrt(count)) or "max".
    """
    has_ndim("x", x, 2)
    rows, width = x.shape[0], int(x.shape[1])
    attrs = SeqPool(width, mode, x.dtype)
    dtype = pooled_dtype(x.dtype, mode)
    if offsets is None:
        return apply(attrs, [x, None], (1, width), dtype).reshape((width,))
    offsets = check_offsets("offsets", offsets, rows)
    return apply(attrs, [x, offsets], (offsets.shape[0] - 1, width), dtype)


def pooled_dtype(dtype: str, mode: str) -> str:
    """Return the dtype of pooled rows. Integers give what NumPy's `sum`, `mean` and `max` give."""
    if dtype in FLOATS or mode == "max":
        return dtype
    return summed_as(dtype) if mode == "sum" else "float64"


@dataclass(frozen=True)
class SeqPool(Primitive):
    """The attributes of `seq_pool`. The height is not among them: one kernel serves every length."""

    width: Count
    mode: Mode = "sum"
    dtype: str = "float32"

    def reference(self, *arrays: Any) -> Array:
        x, offsets = arrays
        return bags.seq_pool(x, np.array([0, len(x)]) if offsets is None else offsets, self.mode)

    def gradient(self, node: Node, grads: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        x, offsets = node.inputs
        return rows_gradient(grads[0], x, offsets, node.outputs[0], self.mode), None

    def call(self, x: Tensor, offsets: Tensor | None = None) -> Tensor:
        return seq_pool(x, offsets, self.mode)

    def example(self) -> tuple[Array]:
        return (self.example_array(4, self.width),)


@implements(SeqPool)
class SeqPoolAsReduction(Composition[SeqPool]):
    """One sequence in Fortran's order is read best a column at a time, as a reduction reads it."""

    dtypes = FLOATS

    def can_use(self) -> bool | str:
        x, offsets = self.inputs
        is_fortran = x.strides[0] == 1 and x.shape[0] > 1 and x.shape[1] > 1
        return (is_fortran and not offsets) or "it takes one sequence in Fortran's order"

    def expand(self, *tensors: Any) -> Tensor:
        x, mode = tensors[0], self.attrs.mode
        total = reduce("max" if mode == "max" else "sum", x, [0], computed_as(x.dtype))
        count = runtime_number(x.shape[0]).astype(total.dtype)
        return total / (count if mode == "mean" else sqrt(count)) if mode in ("mean", "sqrt") else total


@implements(SeqPool)
class GeneratedSeqPool(Implementation[SeqPool]):
    """Each sequence is a bag of rows that follow one another."""

    dtypes = tuple(STORAGE)

    def lower(self, plan: Plan) -> None:
        (x, offsets), (y,) = self.inputs, self.outputs
        sequences = Bags.of(self.attrs.mode, y.shape[0], x.shape[0], offsets)
        pool_bags(plan, Table.of(x), sequences, y)
