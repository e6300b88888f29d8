"""The packing of a product's right operand. For a `jk.constant` it runs once."""

from dataclasses import dataclass

from jitkern.generators.brgemm import Format
from jitkern.generators.brgemm.pack import PackCode, Packing
from jitkern.graph.primitive import Implementation, Primitive, implements
from jitkern.graph.tensor import Tensor, apply
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import ceil_div, product


@dataclass(frozen=True)
class PackPanels(Primitive):
    """Cuts a stack of (k, n) matrices into panels of `width` columns."""

    format: Format
    width: int

    def __str__(self) -> str:
        return f"pack into panels of {self.width}"


def pack_panels(w: Tensor, format: Format, width: int) -> Tensor:
    """Return matrices (..., k, n) as dense (..., panels, k / group, width * group), padded with zeros."""
    *batch, depth, columns = w.shape
    w = (w.astype(format.b) if format.group > 1 else w).reshape((product(batch), depth, columns))
    if w.view.strides[1] != 1 and w.view.strides[2] != 1 and columns != 1:
        w = w.dense()
    shape = (ceil_div(columns, width), ceil_div(depth, format.group), width * format.group)
    return apply(PackPanels(format, width), [w], (w.shape[0], *shape), format.b).reshape((*batch, *shape))


@implements(PackPanels)
class Generated(Implementation[PackPanels]):
    """Copies rows, or transposes blocks in registers."""

    def lower(self, plan: Plan) -> None:
        (w,), (packed,) = self.inputs, self.outputs
        (count, depth, columns), format = w.shape, self.attrs.format
        transposed = w.strides[2] != 1 and columns != 1
        code = PackCode(Packing(w.dtype, format, self.attrs.width, transposed, depth % format.group == 0))
        strides = w.byte_strides[0], w.byte_strides[2 if transposed else 1]
        panels = packed.shape[1]
        arguments = [w, packed, *strides, depth, columns, panels, packed.byte_strides[1]]
        plan.launch(code, arguments, work=count * panels, cost=packed.size // 8)
