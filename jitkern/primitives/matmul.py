"""Matrix products: `matmul` and `gemm`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitkern.generators.brgemm import Format
from jitkern.graph.basic import computed_as, full, reduce
from jitkern.graph.checks import dtype_argument, has_ndim, integer
from jitkern.graph.constant import Stored, is_constant, result_dtype, stored
from jitkern.graph.function import public
from jitkern.graph.primitive import Composition, Primitive, implements
from jitkern.graph.tensor import Node, Tensor, apply, broadcast_shapes
from jitkern.primitives.binary import where
from jitkern.primitives.logic import equal
from jitkern.primitives.narrow_products import (
    LONGEST_QUANTIZED,
    bfloat16_product,
    integer_product,
    quantized_product,
)
from jitkern.primitives.products import adjacent, dot_product, tiled_product
from jitkern.reference import matmul as reference
from jitkern.runtime.sizes import Dim, Size, product
from jitkern.runtime.views import FLOATS, Array, numpy_dtype
from jitkern.x86 import Isa

LONG_SUM = 8192  # a small product with a k of several times this is a sum of products, each of so many steps


@dataclass(frozen=True)
class MatMul(Primitive):
    """Products of (..., m, k) by (..., k, n), for any m. None stands for any length."""

    n: int | None = None
    k: int | None = None
    dtype: str = "float32"

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", dtype_argument("dtype", self.dtype))
        for name, length in (("n", self.n), ("k", self.k)):
            if length is not None:
                integer(name, length, 0)

    def reference(self, *arrays: Array) -> Array:
        return reference.matmul(arrays[0], arrays[1], computed_as(self.dtype))

    def gradient(self, node: Node, grads: Sequence[Tensor | None], wanted: Sequence[bool]) -> Sequence[Any]:
        (a, b), (grad,) = node.inputs, grads
        assert grad is not None
        for_a = matmul(grad, transposed(b)) if wanted[0] else None
        if b.ndim == 2:  # one product over all rows, in place of a stack of them and its sum
            a, grad = (x.reshape((product(x.shape[:-1]), x.shape[-1])) for x in (a, grad))
        if not wanted[1]:
            return for_a, None
        if b.view.order[-1] != b.ndim - 1:  # in the memory order of b, which an optimizer walks beside it
            return for_a, transposed(matmul(transposed(grad), a))
        return for_a, matmul(transposed(a), grad)

    def call(self, *tensors: Any, **named: Any) -> Any:
        a, b = tensors
        if b.ndim < 2 or self.k not in (None, b.shape[-2]) or self.n not in (None, b.shape[-1]):
            raise ValueError(f"b must have shape (..., {self.k}, {self.n}), not {b.shape}")
        return matmul(a, b)

    def example(self) -> tuple[Array | float, ...]:
        k, n = (64 if length is None else length for length in (self.k, self.n))
        return np.zeros((64, k), numpy_dtype(self.dtype)), np.zeros((k, n), numpy_dtype(self.dtype))


@public()
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return the matrix product, as `numpy.matmul` does: leading axes broadcast, and either may be a vector."""
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError(f"a and b must each have an axis, not shapes {a.shape} and {b.shape}")
    left = a.reshape((1, *a.shape)) if a.ndim == 1 else a
    right = b.reshape((*b.shape, 1)) if b.ndim == 1 else b
    (m, k), (depth, n) = left.shape[-2:], right.shape[-2:]
    if k != depth:
        raise ValueError(f"a of shape {a.shape} and b of shape {b.shape} do not match: {k} is not {depth}")
    try:
        batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    except ValueError:
        raise ValueError(f"the leading axes of a {a.shape} and b {b.shape} do not broadcast") from None
    dtype = "int32" if _is_bytes(a, b) else result_dtype(a, b)
    result = apply(MatMul(fixed(n), fixed(k), dtype), [left, right], (*batch, m, n), dtype)
    if a.ndim > 1 and b.ndim > 1:
        return result
    return result.reshape((*batch, *[m] * (a.ndim > 1), *[n] * (b.ndim > 1)))


@public()
def gemm(a: Tensor, b: Tensor, c: Tensor | None = None, alpha: Any = 1.0, beta: Any = 1.0) -> Tensor:
    """Return `alpha * a @ b + beta * c`. As in BLAS, a `beta` of 0 ignores what `c` holds, even NaN."""
    has_ndim("alpha", alpha, 0)
    has_ndim("beta", beta, 0)
    result = matmul(a, b)
    if c is None:
        return result * alpha
    if c.ndim > result.ndim or any(
        x != 1 and x != y for x, y in zip(c.shape[::-1], result.shape[::-1], strict=False)
    ):
        raise ValueError(f"c of shape {c.shape} does not broadcast to the product's shape {result.shape}")
    return result * alpha + where(equal(beta, 0), 0, c * beta)


def fixed(length: Dim) -> int | None:
    """Return a length as an attribute: None if it is read at run time."""
    return None if isinstance(length, Size) else length


def transposed(x: Tensor) -> Tensor:
    """Return a view with the last two axes exchanged."""
    return x.move_axis(-1, -2)


@implements(MatMul)
class Generated(Composition[MatMul]):
    """Picks tiles or dot products by the shape and the memory order."""

    dtypes = FLOATS

    def expand(self, *tensors: Any) -> Tensor:
        a, b = tensors
        if self.outputs[0].size == 0 or a.shape[-1] == 0:
            return full(self.outputs[0].shape, 0, self.attrs.dtype)
        total = computed_as(self.attrs.dtype)
        narrow = stored(b) if total == "float32" else None
        if narrow:
            return _narrow_product(a, narrow, self.isa)
        if a.dtype == b.dtype == "bfloat16" and self.isa.bf16 and _suits_groups(a, b):
            return bfloat16_product(a, b, self.isa)
        return _wide_product(a, b, total, self.isa)


def _suits_groups(a: Tensor, b: Tensor) -> bool:
    """Tell whether packing B for the dot-product instructions pays."""
    return b.shape[-1] >= 8 and (is_constant(b) or a.shape[-2] > 4)


def _narrow_product(a: Tensor, weight: Stored, isa: Isa) -> Tensor:
    """Multiply by a narrow constant as it is stored, and round `a` too where that is faster."""
    b, scales = weight
    a = a if a.dtype in FLOATS else a.astype("float32")
    if scales is not None and scales.shape[-2] != 1:  # they vary along k
        a, scales = a * transposed(scales), None
    if b.dtype == "bfloat16" and isa.bf16 and _suits_groups(a, b):
        return bfloat16_product(a, b, isa)
    if b.dtype == "int8" and isa.vnni and _suits_groups(a, b) and b.shape[-2] <= LONGEST_QUANTIZED:
        result = quantized_product(a, b, isa)
    else:
        result = _wide_product(a, b, "float32", isa)
    return result if scales is None else result * scales


def _wide_product(a: Tensor, b: Tensor, total: str, isa: Isa) -> Tensor:
    long = a.shape[-1] >= 4 * LONG_SUM and a.shape[-2] * b.shape[-1] <= LONG_SUM
    return (_long_product if long else _float_product)(a, b, total, isa)


def _long_product(a: Tensor, b: Tensor, total: str, isa: Isa) -> Tensor:
    """Sum the products of parts of k, which threads can share and which keeps the error small."""
    k = a.shape[-1]
    parts = (k - 1) // LONG_SUM
    split = parts * LONG_SUM
    left = a.narrow(-1, 0, split).reshape((*a.shape[:-1], parts, LONG_SUM)).move_axis(-2, -3)
    right = b.narrow(-2, 0, split).reshape((*b.shape[:-2], parts, LONG_SUM, b.shape[-1]))
    rest = _float_product(a.narrow(-1, split, k - split), b.narrow(-2, split, k - split), total, isa)
    return reduce("sum", _float_product(left, right, total, isa), [-3]).reshape(rest.shape) + rest


def _float_product(a: Tensor, b: Tensor, total: str, isa: Isa) -> Tensor:
    """Return the product, summed and stored as `total`."""
    k, n = b.shape[-2:]
    m = product(a.shape[:-1]) if b.ndim == 2 else a.shape[-2]
    lanes = Format(total, total).lanes(isa)
    narrow = n <= lanes // 2 and a.shape[-2] > n
    if narrow and (n == 1 or not adjacent(a, -1) and a.view.strides[-2] == 1 and a.shape[-2] >= lanes):
        return _oriented_product(transposed(b), transposed(a), n, total, isa, swapped=True)
    if n <= lanes // 2 and k >= 2 * lanes and adjacent(a, -1) and m >= 16:
        b = transposed(transposed(b).dense())
    return _oriented_product(a, b, m, total, isa, swapped=False)


def _oriented_product(a: Tensor, b: Tensor, m: Dim, total: str, isa: Isa, swapped: bool) -> Tensor:
    widens = b.dtype in (total, "float32", "float16", "bfloat16", "int8")
    a, b = a.astype(total), b if widens else b.astype(total)
    k, n = b.shape[-2:]
    format = Format(total, b.dtype)
    lanes = format.lanes(isa)
    constant = is_constant(b) and not swapped
    few_columns = n == 1 or (n <= lanes // 2 and k >= 2 * lanes)
    few_rows = not constant and (m <= 2 or m <= min(k // lanes, 16))
    if adjacent(b, -2) and k != 1 and (few_columns or few_rows):
        return dot_product(a, b, format, swapped)
    if not constant and (m > 12 or not adjacent(b, -1)):  # packing widens it once
        format = Format(total, total)
    return tiled_product(a, b, format, isa, swapped)


@implements(MatMul)
class Bytes(Composition[MatMul]):
    """uint8 or int8 by int8."""

    def can_use(self) -> bool | str:
        return _is_bytes(*self.inputs) or "it needs uint8 or int8 by int8"

    def expand(self, *tensors: Any) -> Tensor:
        a, b = tensors
        if self.outputs[0].size == 0 or a.shape[-1] == 0:
            return full(self.outputs[0].shape, 0, "int32")
        return integer_product(a, b, self.isa)


def _is_bytes(a: Tensor, b: Tensor) -> bool:
    return a.dtype in ("uint8", "int8") and b.dtype == "int8"
