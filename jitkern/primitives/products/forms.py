"""Picks the quickest form for a product: tiles or dot products, as it stands or transposed."""

from collections.abc import Iterator
from typing import NamedTuple

from jitkern.generators.brgemm import Format
from jitkern.generators.brgemm.mirror import may_be_symmetric
from jitkern.generators.brgemm.pack import is_interleaved
from jitkern.graph.basic import reduce
from jitkern.graph.tensor import Tensor, broadcast_shapes, is_constant
from jitkern.primitives.products.steps import (
    adjacent,
    record_product,
    record_short_rows,
    shared_rows,
    transposed,
)
from jitkern.runtime import host
from jitkern.runtime.sizes import Dim, ceil_div, larger, product, smaller
from jitkern.runtime.views import HALF_FLOATS, ITEMSIZES
from jitkern.x86 import Isa

LARGEST_TEMPORARY = 1 << 18  # the elements of a copy that only buys speed
MOST_DOTTED = 40  # with more rows and columns than this, tiles always win
LONG_SUM = 2048  # a small product with a k of several times this is a sum of products, each of so many steps


def wide_product(a: Tensor, b: Tensor, total: str, isa: Isa) -> Tensor:
    """Return the product of (..., m, k) and (..., k, n), neither empty, summed and stored as `total`."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    if k == 1 and smaller(m, n) == 1:  # a sum starts from 0, so it is never -0
        return a.astype(total) * b.astype(total) + 0
    if m == n == 1:
        return reduce("sum", a.astype(total) * transposed(b).astype(total), [-1])
    if k < 4 * LONG_SUM or (larger(m, n) > 128 and (smaller(m, n) > 32 or k < 32 * LONG_SUM)):
        return _product(a, b, total, isa)
    # Threads can share the parts of a long sum, and they keep the error small.
    parts = (k - 1) // LONG_SUM
    split = parts * LONG_SUM
    left = a.narrow(-1, 0, split).reshape((*a.shape[:-1], parts, LONG_SUM)).move_axis(-2, -3)
    right = b.narrow(-2, 0, split).reshape((*b.shape[:-2], parts, LONG_SUM, n))
    rest = _product(a.narrow(-1, split, k - split), b.narrow(-2, split, k - split), total, isa)
    return reduce("sum", _product(left, right, total, isa), [-3]).reshape(rest.shape) + rest


def _product(a: Tensor, b: Tensor, total: str, isa: Isa) -> Tensor:
    k, n = b.shape[-2:]
    m = shared_rows(a, b)
    lanes = Format(total, total).lanes(isa)
    if b.ndim == 2 and not a.view.is_dense() and adjacent(a, -1) and m != a.shape[-2] <= 32 <= n:
        if a.ndim == 3 and a.shape[0] > 32:  # the rows of one matrix may lie far apart
            return _product(a.transpose((1, 0, 2)), b, total, isa).transpose((1, 0, 2))
        a = a.reshape((m, k)).reshape(a.shape)  # gathering scattered rows beats a pass over B for every few
    if _has_short_rows(a, b, total, lanes):
        return record_short_rows(a, b.astype(total))
    if m == 1 < k and adjacent(b, -2) and _has_short_rows(transposed(b), transposed(a), total, lanes):
        return transposed(record_short_rows(transposed(b), transposed(a).astype(total)))
    return min(_forms(a, b, lanes), key=lambda form: form.cost(total, isa)).record(total, isa)


def _has_short_rows(a: Tensor, b: Tensor, total: str, lanes: int) -> bool:
    """Tell whether it pays to sort the elements of many rows into lanes. An odd k takes more shuffles."""
    (m, k), n, rows = a.shape[-2:], b.shape[-1], product(a.shape[:-1])
    if a.dtype != total or n > lanes // 2 or k > 20 or rows < 64:
        return False
    is_transposed = a.view.strides[-2] == 1 != k
    if (b.ndim > 2 or is_transposed) and m < larger(n * k, 2 * lanes):
        return False
    if is_transposed:
        return n > 1 and k <= max(lanes * 3 // 4, 8)
    is_short = k <= smaller(n * min(lanes - 1, 7), 12) or (lanes == 16 and n > 2 and k % 2 == 0)
    return is_short and a.view.is_dense()


def _forms(a: Tensor, b: Tensor, lanes: int) -> Iterator["Form"]:
    """Yield the forms that stand a chance. Each costs a plan with run-time sizes some arithmetic."""
    (m, k), n, is_plain = a.shape[-2:], b.shape[-1], not is_constant(b)
    yield Form(a, b, dotted=0)
    if k < 2 * lanes and 2 * n > lanes and adjacent(a, -1) and (adjacent(b, -1) or not is_plain):
        return
    if n == 1 < m and adjacent(a, -1):  # so that many results share a vector
        yield Form(transposed(b), transposed(a), dotted=m, swapped=True)
    elif n <= MOST_DOTTED or (is_plain and m <= MOST_DOTTED):
        yield Form(a, b, dotted=n)
    # Summing every element alike keeps a symmetric product exactly so.
    if lanes < n < 32 * lanes and n % lanes != 0 and m >= 16 and not may_be_symmetric(a.view, b.view):
        yield Form(a, b, dotted=n % lanes)
    # Swapping fills the vectors of a narrow C, or transposes a small A and C in place of a large B.
    if (adjacent(a, -2) and n < 8 * lanes) or (is_plain and not adjacent(b, -1) and m < n):
        yield Form(transposed(b), transposed(a), dotted=0, swapped=True)


class Form(NamedTuple):
    """One way to take a product. If `swapped`, `a` and `b` are the transposes of the caller's `b` and `a`."""

    a: Tensor
    b: Tensor
    dotted: Dim  # the last columns, which go by dot products and not by tiles
    swapped: bool = False

    @property
    def is_packed_once(self) -> bool:
        """Whether work on `b` is done before the first call, and not in each."""
        return is_constant(self.b) and not self.swapped

    def cost(self, total: str, isa: Isa) -> Dim:
        """Estimate the time, in multiply-adds of vectors. The factors are fitted to measurements."""
        a, b, dotted, lanes = self.a, self.b, self.dotted, Format(total, total).lanes(isa)
        (m, k), n, count = a.shape[-2:], b.shape[-1], product(broadcast_shapes(a.shape[:-2], b.shape[:-2]))
        rows, depth = count * m, ceil_div(k, lanes)
        passes = 1 if b.ndim == 2 and a.view.reshape((rows, k)) else count  # over a B; each costs as a row
        cost: Dim = 0
        copies = [] if a.dtype in (total, *HALF_FLOATS) else [a.size]
        if self.swapped and m != 1 and n != 1:
            copies.append(rows * n)
        if dotted != n:
            vectors = ceil_div(n - dotted, lanes)
            cost += vectors * (rows + passes) * (k + 4)
            # A panel of one vector waits on its loads and its own sums. AVX2 panels have one or two.
            if vectors == 1 or (isa.registers <= 16 and vectors % 2 == 1):
                cost += (rows // (6 if vectors == 1 and adjacent(a, -1) else 3) + 2 * passes) * (k + 4)
            if not self.is_packed_once and not adjacent(b, -1):
                shuffles = larger(3 if k <= lanes else 5, k % 2 * k)  # an odd k is slow to take apart
                packing = shuffles * k if is_interleaved(b.view) else depth * 7 * lanes
                cost += passes * vectors * packing
        if dotted != 0:
            beyond_l1 = isa.vector_bytes == 64 and k * ITEMSIZES[total] > 4096 and smaller(rows, dotted) > 8
            each = depth * (10 if beyond_l1 else 8) + 14  # in sevenths, with the sum across lanes
            cost += (rows + passes) * (dotted * each // 7 + depth // 3 + 6)
            copies += [] if adjacent(a, -1) else [a.size]
            copies += [] if adjacent(b, -2) or self.is_packed_once else [product(b.shape[:-1]) * dotted]
        if 0 < dotted < n:  # another kernel, and another pass over A
            cost += 100 + rows * depth // 2
        if dotted != 0 and n > lanes and a.size * ITEMSIZES[a.dtype] > host.cache_sizes().l3 // 2:
            cost += rows * isa.vector_bytes // 3  # only tiles of all columns hide the wait for short rows
        return cost + sum(120 + size * (11 if size <= LARGEST_TEMPORARY else 48) // lanes for size in copies)

    def record(self, total: str, isa: Isa) -> Tensor:
        """Add the product to the graph."""
        a, b = self.a, self.b
        # Each panel of B widens A again, which shows where a panel is only two vectors wide.
        largest = LARGEST_TEMPORARY * (64 if isa.registers <= 16 and b.shape[-1] >= 256 else 1)
        if total != "float32" or a.dtype not in HALF_FLOATS or a.size <= largest:
            a = a.astype(total)
        if b.dtype not in (total, "float32", "int8", *HALF_FLOATS):
            b = b.astype(total)
        rows = shared_rows(a, b)
        widened = not self.is_packed_once and (rows > 12 or not adjacent(b, -1))  # by packing it on the way
        format = Format(a.dtype, total if widened else b.dtype)
        return record_product(a, b, format, isa, self.dotted, self.swapped)
