"""Picks the steps of a floating-point product, by its dtypes, its shape and its memory order."""

from jitkern.generators.brgemm import Format
from jitkern.graph.basic import reduce
from jitkern.graph.constant import Stored, stored
from jitkern.graph.tensor import Tensor, is_constant
from jitkern.primitives.products.narrow import (
    FEWEST_NARROW_OUTPUTS,
    LONGEST_QUANTIZED,
    bfloat16_product,
    quantized_product,
)
from jitkern.primitives.products.steps import adjacent, dot_product, flat_product, may_be_symmetric
from jitkern.primitives.products.tiles import tiled_product
from jitkern.runtime.sizes import Dim, ceil_div, larger, product, smaller
from jitkern.runtime.views import FLOATS
from jitkern.x86 import Isa

LARGEST_TEMPORARY = 1 << 18  # the elements of a copy that only buys speed
LONG_SUM = 2048  # a small product with a k of several times this is a sum of products, each of so many steps


def float_product(a: Tensor, b: Tensor, total: str, isa: Isa) -> Tensor:
    """Return the product of (..., m, k) and (..., k, n), neither empty, summed and stored as `total`."""
    if total == "float32" and (weight := stored(b)):
        return _narrow_product(a, weight, isa)
    if total == "float32" and (weight := stored(transposed(a))):
        return transposed(_narrow_product(transposed(b), weight, isa))
    if a.dtype == b.dtype == "bfloat16" and isa.bf16 and _suits_groups(a, b):
        return bfloat16_product(a, b, isa)
    return _wide_product(a, b, total, isa)


def transposed(x: Tensor) -> Tensor:
    """Return a view with the last two axes exchanged."""
    return x.move_axis(-1, -2)


def _suits_groups(a: Tensor, b: Tensor) -> bool:
    """Tell whether the dot-product instructions pay for narrowing A and packing B."""
    return b.shape[-1] >= FEWEST_NARROW_OUTPUTS and (is_constant(b) or a.shape[-2] > 4)


def _narrow_product(a: Tensor, weight: Stored, isa: Isa) -> Tensor:
    """Multiply by a narrow constant as it is stored, and round `a` too where that is faster."""
    b, scales = weight
    a = a if a.dtype in FLOATS else a.astype("float32")
    if scales is not None and scales.shape[-2] != 1:  # they vary along k
        a, scales = a * transposed(scales), None
    if b.dtype == "bfloat16" and isa.bf16 and _suits_groups(a, b):
        return bfloat16_product(a, b, isa)
    if b.dtype == "int8" and _suits_groups(a, b) and b.shape[-2] <= LONGEST_QUANTIZED:
        result = quantized_product(a, b, isa)
    else:
        result = _wide_product(a, b, "float32", isa)
    return result if scales is None else result * scales


def _wide_product(a: Tensor, b: Tensor, total: str, isa: Isa) -> Tensor:
    (m, k), n = a.shape[-2:], b.shape[-1]
    long = k >= 4 * LONG_SUM and (larger(m, n) <= 128 or (smaller(m, n) <= 32 and k >= 32 * LONG_SUM))
    return (_long_product if long else _plain_product)(a, b, total, isa)


def _long_product(a: Tensor, b: Tensor, total: str, isa: Isa) -> Tensor:
    """Sum the products of parts of k, which threads can share and which keeps the error small."""
    k = a.shape[-1]
    parts = (k - 1) // LONG_SUM
    split = parts * LONG_SUM
    left = a.narrow(-1, 0, split).reshape((*a.shape[:-1], parts, LONG_SUM)).move_axis(-2, -3)
    right = b.narrow(-2, 0, split).reshape((*b.shape[:-2], parts, LONG_SUM, b.shape[-1]))
    rest = _plain_product(a.narrow(-1, split, k - split), b.narrow(-2, split, k - split), total, isa)
    return reduce("sum", _plain_product(left, right, total, isa), [-3]).reshape(rest.shape) + rest


def _plain_product(a: Tensor, b: Tensor, total: str, isa: Isa) -> Tensor:
    """Return the product, summed and stored as `total`."""
    k, n = b.shape[-2:]
    m = product(a.shape[:-1]) if b.ndim == 2 else a.shape[-2]
    lanes = Format(total, total).lanes(isa)
    if b.ndim == 2 and not a.view.is_dense() and adjacent(a, -1) and m != a.shape[-2] <= 32 <= n:
        if a.ndim == 3 and a.shape[0] > 32:  # the rows of one matrix may lie far apart
            return _plain_product(a.transpose((1, 0, 2)), b, total, isa).transpose((1, 0, 2))
        a = a.reshape((m, k)).reshape(a.shape)  # gathering scattered rows beats a pass over B for every few
    is_tiny = b.ndim == 2 and max(n, k) <= lanes // 2 and k <= 5 * n
    if is_tiny and m >= 64 and a.dtype == total and a.view.is_dense():
        return flat_product(a, b.astype(total).dense(b.view.order))
    down_columns = a.view.strides[-2] == 1 and not adjacent(a, -1) and a.shape[-2] >= lanes
    if n < a.shape[-2] and (n == 1 or (down_columns and _suits_few_rows(a.shape[-2], n, k, lanes))):
        return _oriented_product(transposed(b), transposed(a), n, total, isa, swapped=True)
    if not adjacent(b, -1) and not is_constant(b) and _suits_swapping(a.shape[-2], n, k, lanes):
        return _oriented_product(transposed(b), transposed(a), n, total, isa, swapped=True)
    if _has_few_columns(n, k, lanes) and adjacent(a, -1) and (m >= max(8, n * n // 8) or is_constant(b)):
        b = transposed(transposed(b).dense())
    return _oriented_product(a, b, m, total, isa, swapped=False)


def _suits_few_rows(m: Dim, n: Dim, k: Dim, lanes: int) -> bool:
    """Tell whether the transposed product fills its vectors so much better as to repay transposing C."""
    if n <= lanes // 2 or m * n > LARGEST_TEMPORARY:
        return n <= lanes // 2
    if n <= lanes:  # a tile of one vector waits on its loads
        return k >= lanes
    return n < 8 * lanes and ceil_div(m, lanes) * n * (k + 8) < ceil_div(n, lanes) * m * k


def _suits_swapping(m: Dim, n: Dim, k: Dim, lanes: int) -> bool:
    """Tell whether to leave a transposed B where it is, and transpose the smaller A and C instead."""
    return lanes <= m <= 128 and n >= 4 * m and k >= 8 * m and -m % lanes <= min(m // 4, 6)


def _has_few_columns(n: Dim, k: Dim, lanes: int) -> bool:
    """Tell whether dot products, which each end in a sum across lanes, beat tiles with idle lanes."""
    return n == 1 or (4 * n <= 3 * lanes and n * (ceil_div(k, lanes) + 1) <= k)


def _dotted_columns(m: Dim, n: Dim, k: Dim, lanes: int, constant: bool) -> int:
    """Return how many last columns are quicker as dot products than in a vector of their own."""
    rest = n % lanes
    if not lanes < n < 32 * lanes or k < 2 * lanes or m < 16 or not 0 < 4 * rest < 3 * lanes:
        return 0
    saved = m * (k - ceil_div(k, lanes) * (rest + 1) - 2 * rest - 4)  # in multiply-adds of vectors
    return int(rest) if saved > 400 + (0 if constant else 8 * k) else 0


def _oriented_product(a: Tensor, b: Tensor, m: Dim, total: str, isa: Isa, swapped: bool) -> Tensor:
    widens = b.dtype in (total, "float32", "float16", "bfloat16", "int8")
    stays_narrow = total == "float32" and a.dtype in ("float16", "bfloat16") and a.size > LARGEST_TEMPORARY
    a, b = a if stays_narrow else a.astype(total), b if widens else b.astype(total)
    k, n = b.shape[-2:]
    format = Format(a.dtype, b.dtype)
    lanes = format.lanes(isa)
    constant = is_constant(b) and not swapped
    few_rows = not constant and (m <= 2 or m <= min(k // lanes, 32))
    few_rows = few_rows and (adjacent(a, -1) or 4 * m <= n or a.size <= LARGEST_TEMPORARY)  # they get copied
    if adjacent(b, -2) and k != 1 and (few_rows or (_has_few_columns(n, k, lanes) and adjacent(a, -1))):
        return dot_product(a, b, format, swapped)
    if not constant and (m > 12 or not adjacent(b, -1)):  # packing widens it once
        format = Format(a.dtype, total)
    # Summing every element alike keeps a symmetric product exactly so.
    may_dot = adjacent(a, -1) and not swapped and not may_be_symmetric(a.view, b.view)
    dotted = _dotted_columns(m, n, k, lanes, constant) if may_dot else 0
    return tiled_product(a, b, format, isa, swapped, dotted)
