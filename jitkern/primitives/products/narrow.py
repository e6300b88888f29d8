"""Products of narrow types, on the dot-product instructions where those pay."""

from dataclasses import dataclass

from jitkern.generators.brgemm import Format
from jitkern.generators.brgemm.narrow import ZERO_POINT, NarrowCode
from jitkern.graph.basic import are_bytes, reduce
from jitkern.graph.constant import Stored
from jitkern.graph.primitive import Implementation, Primitive, implements
from jitkern.graph.tensor import Tensor, empty, is_constant, record
from jitkern.primitives.products.forms import wide_product
from jitkern.primitives.products.steps import adjacent, record_product, shared_rows, transposed
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import product, round_up, smaller
from jitkern.runtime.views import FLOATS
from jitkern.x86 import Isa

PAIRS = Format("bfloat16", "bfloat16", 2)
QUADS = Format("uint8", "int8", 4)
WORDS = Format("int16", "int8", 2)  # for bytes without VNNI: A is widened once, and not in every tile
SINGLES = Format("int32", "int8")  # reads B where it is
MOST_SINGLE_ROWS = 3  # with more, packing B for the dot-product instructions pays
MOST_DOTTED_ROWS = 16  # the same for a transposed B
DISTANT_BYTES = 1 << 23  # so large a B is slow to pack, which doubles those rows
FEWEST_NARROW_OUTPUTS = 20  # with fewer, rounding the other operand costs more than it saves
LONGEST_QUANTIZED = 2**31 // (255 * 127)  # the most steps of k whose sum fits an int32


def suits_groups(a: Tensor, b: Tensor, isa: Isa) -> bool:
    """Tell whether there is a dot-product instruction for `b`, which pays for narrowing A and packing B."""
    fits = b.shape[-2] <= LONGEST_QUANTIZED if b.dtype == "int8" else b.dtype == "bfloat16" and isa.bf16
    fewest = 12 if a.dtype == b.dtype == "bfloat16" else FEWEST_NARROW_OUTPUTS  # if `a` needs no rounding
    return fits and b.shape[-1] >= fewest and (is_constant(b) or a.shape[-2] > 4)


def stored_product(a: Tensor, weight: Stored, isa: Isa) -> Tensor:
    """Multiply by a narrow constant as it is stored, and round `a` too where that is faster."""
    b, scales = weight
    a = a if a.dtype in FLOATS else a.astype("float32")
    if scales is not None and scales.shape[-2] != 1:  # they vary along k
        a, scales = a * transposed(scales), None
    result = grouped_product(a, b, isa) if suits_groups(a, b, isa) else wide_product(a, b, "float32", isa)
    return result if scales is None else result * scales


def grouped_product(a: Tensor, b: Tensor, isa: Isa) -> Tensor:
    """Multiply by a bfloat16 or int8 `b`. Bytes give an exact int32, and floats are rounded to suit it."""
    if are_bytes(a, b) and _is_better_in_place(a, b):
        return record_product(a.astype("int32"), b, SINGLES, isa)
    k = b.shape[-2]
    if a.dtype == b.dtype == "bfloat16" and k % 2 == 1 and k > 1:  # padding A to pairs would copy it
        last = a.narrow(-1, k - 1, 1).astype("float32") * b.narrow(-2, k - 1, 1).astype("float32")
        return grouped_product(a.narrow(-1, 0, k - 1), b.narrow(-2, 0, k - 1), isa) + last
    by_dots = b.dtype == "int8" and _suits_dots(a, b, isa)
    format = PAIRS if b.dtype == "bfloat16" else QUADS if isa.vnni or by_dots else WORDS
    values, *quantization = narrow_rows(a, format)
    total = record_product(values, b, format, isa, dotted=b.shape[-1] if by_dots else 0)
    if quantization:
        scales, zero_points = quantization
        return (total - reduce("sum", b, [-2], "int32") * zero_points).astype("float32") * scales
    shifted = (a.dtype, format.a) == ("int8", "uint8")
    return total - reduce("sum", b, [-2], "int32") * ZERO_POINT if shifted else total


def _is_better_in_place(a: Tensor, b: Tensor) -> bool:
    """Tell whether `a` has too few rows to repay packing the bytes of `b` in every call."""
    if is_constant(b) or not adjacent(b, -1):
        return False
    rows = shared_rows(a, b)
    return rows <= MOST_SINGLE_ROWS * (2 if product(b.shape[-2:]) >= DISTANT_BYTES else 1)


def _suits_dots(a: Tensor, b: Tensor, isa: Isa) -> bool:
    """Tell whether dot products beat tiles of bytes: for few columns, or to spare few rows the packing."""
    (k, n), rows = b.shape[-2:], shared_rows(a, b)
    if k < isa.vector_bytes or k % QUADS.group != 0:
        return False
    has_few_rows = rows <= smaller(k // (2 * QUADS.lanes(isa)), MOST_DOTTED_ROWS)
    return n <= QUADS.lanes(isa) // 2 or (has_few_rows and adjacent(b, -2) and not is_constant(b))


def narrow_rows(x: Tensor, format: Format) -> list[Tensor]:
    """Return (..., k) as the A of a grouped format; if quantized, with (..., 1) scales and zero points."""
    *leading, k = x.shape
    if x.view.strides[-1] != 1:
        x = x.dense()
    if x.dtype == format.a and k % format.group == 0:
        return [x]
    rows = product(leading)
    outputs = [empty((rows, round_up(k, format.group)), format.a)]
    if NarrowCode(x.dtype, format.a).quantizes:
        outputs += [empty((rows, 1), "float32"), empty((rows, 1), "int32")]
    record(NarrowRows(format.a), [x.reshape((rows, k))], outputs)
    return [y.reshape((*leading, y.shape[-1])) for y in outputs]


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
