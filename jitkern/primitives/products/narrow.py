"""Products on the bfloat16 and int8 dot-product instructions."""

from dataclasses import dataclass

from jitkern.generators.brgemm import Format
from jitkern.generators.brgemm.narrow import ZERO_POINT, NarrowCode
from jitkern.graph.basic import reduce
from jitkern.graph.primitive import Implementation, Primitive, implements
from jitkern.graph.tensor import Tensor, empty, record
from jitkern.primitives.products.tiles import tiled_product
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import ceil_div, product
from jitkern.x86 import Isa

PAIRS = Format("bfloat16", "bfloat16", 2)
QUADS = Format("uint8", "int8", 4)
FEWEST_NARROW_OUTPUTS = 20  # with fewer, rounding the other operand costs more than it saves
LONGEST_QUANTIZED = 2**31 // (255 * 127)  # the most steps of k whose sum fits an int32


@dataclass(frozen=True)
class NarrowRows(Primitive):
    """Rows as `dtype`, padded. For uint8, floats are quantized, and int8 moves up by `ZERO_POINT`."""

    dtype: str

    def __str__(self) -> str:
        return f"narrow rows to {self.dtype}"


@implements(NarrowRows)
class Generated(Implementation[NarrowRows]):
    """One pass over each row, and another for its scale."""

    def lower(self, plan: Plan) -> None:
        (x,), (y, *quantization) = self.inputs, self.outputs
        arguments = [x, y, x.byte_strides[0], x.shape[1], y.shape[1], *(quantization or (None, None))]
        plan.launch(NarrowCode(x.dtype, y.dtype), arguments, work=x.shape[0], cost=x.size // 24)


def narrow_rows(x: Tensor, format: Format) -> list[Tensor]:
    """Return (..., k) as the A of a grouped format; if quantized, with (..., 1) scales and zero points."""
    *leading, k = x.shape
    if x.view.strides[-1] != 1:
        x = x.dense()
    if x.dtype == format.a and k % format.group == 0:
        return [x]
    padded = ceil_div(k, format.group) * format.group
    outputs = [empty((product(leading), padded), format.a)]
    if format == QUADS and x.dtype not in ("int8", "uint8"):
        outputs += [empty((product(leading), 1), dtype) for dtype in ("float32", "int32")]
    record(NarrowRows(format.a), [x.reshape((product(leading), k))], outputs)
    return [y.reshape((*leading, y.shape[-1])) for y in outputs]


def bfloat16_product(a: Tensor, b: Tensor, isa: Isa) -> Tensor:
    """Return the float32 product of `a`, rounded to bfloat16, and a bfloat16 `b`."""
    return tiled_product(narrow_rows(a, PAIRS)[0], b, PAIRS, isa)


def integer_product(a: Tensor, b: Tensor, isa: Isa) -> Tensor:
    """Return the int32 product of uint8 or int8 by int8."""
    total = tiled_product(narrow_rows(a, QUADS)[0], b, QUADS, isa)
    return total if a.dtype == "uint8" else total - _column_sums(b) * ZERO_POINT


def quantized_product(a: Tensor, b: Tensor, isa: Isa) -> Tensor:
    """Return the float32 product of `a`, quantized by rows, and an int8 `b`."""
    values, scales, zero_points = narrow_rows(a, QUADS)
    total = tiled_product(values, b, QUADS, isa) - _column_sums(b) * zero_points
    return total.astype("float32") * scales


def _column_sums(b: Tensor) -> Tensor:
    return reduce("sum", b, [-2], "int32")
