"""The gradient of a table from which rows were picked."""

from dataclasses import dataclass
from typing import Any, ClassVar

from jitkern.generators.taps.moves import ScatterRows
from jitkern.graph.basic import computed_as
from jitkern.graph.primitive import Implementation, Primitive, implements
from jitkern.graph.tensor import Tensor, apply
from jitkern.primitives.shared.indices import length_tensor
from jitkern.reference import bags
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import ceil_div
from jitkern.runtime.views import Array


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
            arguments = [table, height, ceil_div(height, plan.threads), rows, rows.size, values]
            cost = table.size // 32 + values.size // 12
            code = ScatterRows(int(width), table.dtype, rows.dtype)
            scratch = code.scratch_bytes(height, rows.size)
            plan.launch(code, arguments, work=plan.threads, cost=cost, scratch=scratch)
