"""Matrix products: `matmul` and `gemm`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitkern.generators.brgemm import Format, tile_shape
from jitkern.graph.basic import computed_as, full, promote, reduce
from jitkern.graph.checks import dtype_argument, has_ndim, integer
from jitkern.graph.function import public
from jitkern.graph.primitive import Composition, Primitive, implements
from jitkern.graph.tensor import Node, Tensor, apply, broadcast_shapes
from jitkern.primitives.binary import where
from jitkern.primitives.logic import equal
from jitkern.primitives.panels import pack_panels
from jitkern.primitives.products import Dots, Product, Tiles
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
    dtype = promote(a, b)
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
        if a.shape[-1] >= 4 * LONG_SUM and a.shape[-2] * b.shape[-1] <= LONG_SUM:
            return _long_product(a, b, total, self.isa)
        return _float_product(a, b, total, self.isa)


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
    if narrow and (n == 1 or not _adjacent(a, -1) and a.view.strides[-2] == 1 and a.shape[-2] >= lanes):
        return _oriented_product(transposed(b), transposed(a), n, total, isa, swapped=True)
    if n <= lanes // 2 and k >= 2 * lanes and _adjacent(a, -1) and m >= 16:
        b = transposed(transposed(b).dense())
    return _oriented_product(a, b, m, total, isa, swapped=False)


def _oriented_product(a: Tensor, b: Tensor, m: Dim, total: str, isa: Isa, swapped: bool) -> Tensor:
    a, b = a.astype(total), b if b.dtype in FLOATS else b.astype(total)
    k, n = b.shape[-2:]
    format = Format(total, b.dtype)
    lanes = format.lanes(isa)
    if not _adjacent(b, -2) and not _adjacent(b, -1):
        b = b.dense()
    constant = b.view.buffer.recipe is not None and not swapped
    few_columns = n == 1 or (n <= lanes // 2 and k >= 2 * lanes)
    few_rows = not constant and (m <= 2 or m <= min(k // lanes, 16))
    if _adjacent(b, -2) and k != 1 and (few_columns or few_rows):
        return record_product(Dots(format, swapped), a if _adjacent(a, -1) else a.dense(), b)
    if constant:
        width = tile_shape(isa, format, int(n)).width
        return record_product(Tiles(format, swapped, width), a, b, pack_panels(b, format, width))
    return record_product(Tiles(format if m <= 12 else Format(total, total), swapped), a, b)


def record_product(step: Product, a: Tensor, b: Tensor, panels: Tensor | None = None) -> Tensor:
    """Record a step that multiplies `a` by `b`, or by the `panels` that were packed from it."""
    batch, m, n = broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]
    shape = (*batch, n, m) if step.swapped else (*batch, m, n)
    order = [*range(len(batch)), len(batch) + 1, len(batch)] if step.swapped else None
    return apply(step, [a, b if panels is None else panels], shape, step.format.total, order)


def _adjacent(x: Tensor, axis: int) -> bool:
    return x.shape[axis] == 1 or x.view.strides[axis] == 1
