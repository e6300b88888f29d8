"""Matrix products: `matmul` and `gemm`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jitkern.graph.basic import are_bytes, computed_as, full, promote, reduce
from jitkern.graph.checks import broadcasts_to, has_ndim, has_shape, integer
from jitkern.graph.compile import store
from jitkern.graph.constant import result_dtype, stored
from jitkern.graph.function import public
from jitkern.graph.primitive import Composition, Primitive, implements
from jitkern.graph.tensor import Node, Tensor, apply, broadcast_shapes, is_constant
from jitkern.primitives.binary import where
from jitkern.primitives.concat import concat
from jitkern.primitives.logic import equal
from jitkern.primitives.products.forms import wide_product
from jitkern.primitives.products.narrow import grouped_product, stored_product, suits_groups
from jitkern.primitives.products.steps import transposed
from jitkern.primitives.shared.post import finish
from jitkern.reference import matmul as reference
from jitkern.runtime.sizes import Dim, Shape, Size, product
from jitkern.runtime.views import FLOATS, ITEMSIZES, Array

MOST_JOINED_ROWS = 16  # of bytes; with more, a pass over B is a small part of the work


@dataclass(frozen=True)
class MatMul(Primitive):
    """Products of (..., m, k) by (..., k, n), for any m. None stands for any length."""

    n: int | None = None
    k: int | None = None
    dtype: str = "float32"

    def __post_init__(self) -> None:
        super().__post_init__()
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

    def call(self, a: Tensor, b: Tensor) -> Any:
        if b.ndim < 2 or self.k not in (None, b.shape[-2]) or self.n not in (None, b.shape[-1]):
            raise ValueError(f"b must have shape (..., {self.k}, {self.n}), not {b.shape}")
        return matmul(a, b)

    def example(self) -> tuple[Array | float, ...]:
        k, n = (64 if length is None else length for length in (self.k, self.n))
        return self.example_array(64, k), self.example_array(k, n)


@public(out=False)
def matmul(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Return the matrix product, as NumPy does: leading axes broadcast, and either may be a vector."""
    dtype = product_dtype(a, b)
    result = record_matmul(a, b, dtype)
    if out is None:
        return result
    is_plain = min(a.ndim, b.ndim, out.ndim) >= 2 and dtype in FLOATS and not any(map(is_constant, (a, b)))
    if is_plain and out.view.strides[-2] == 1 != out.view.strides[-1] and min(result.shape[-2:]) > 1:
        result = transposed(record_matmul(transposed(b), transposed(a), dtype))  # which lies as `out` does
    return store(result, out)


def product_dtype(a: Tensor, b: Tensor) -> str:
    """Return the dtype of a product."""
    return "int32" if are_bytes(a, b) else result_dtype(a, b)


def record_matmul(a: Tensor, b: Tensor, dtype: str) -> Tensor:
    """Check and record a product whose result has `dtype`."""
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError(f"a and b must each have an axis, not shapes {a.shape} and {b.shape}")
    left = a.reshape((1, *a.shape)) if a.ndim == 1 else a
    right = b.reshape((*b.shape, 1)) if b.ndim == 1 else b
    (m, k), (depth, n) = left.shape[-2:], right.shape[-2:]
    if k != depth:
        raise ValueError(f"a of shape {a.shape} and b of shape {b.shape} do not match: {k} is not {depth}")
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    result = apply(MatMul(_attribute(n), _attribute(k), dtype), [left, right], (*batch, m, n), dtype)
    if a.ndim > 1 and b.ndim > 1:
        return result
    return result.reshape((*batch, *[m] * (a.ndim > 1), *[n] * (b.ndim > 1)))


@public()
def gemm(a: Tensor, b: Tensor, c: Tensor | None = None, alpha: Any = 1.0, beta: Any = 1.0) -> Tensor:
    """Return `alpha * a @ b + beta * c`. As in BLAS, a `beta` of 0 ignores what `c` holds, even NaN."""
    has_ndim("alpha", alpha, 0)
    has_ndim("beta", beta, 0)
    dtype = product_dtype(a, b)
    result = record_matmul(a, b, computed_as(dtype)) * alpha
    if c is not None:
        if not broadcasts_to(c.shape, result.shape):
            raise ValueError(f"c of shape {c.shape} does not broadcast to the product's shape {result.shape}")
        result = result + where(equal(beta, 0), 0, c.astype(computed_as(promote(result, c))) * beta)
    return finish(result, (a, b, c), None, None)


@public()
def quantized_matmul(
    a: Tensor,
    b: Tensor,
    a_scale: Any = 1.0,
    b_scale: Any = 1.0,
    a_zero_point: Tensor | None = None,
    b_zero_point: Tensor | None = None,
) -> Tensor:
    """Return `(a_scale * (a - a_zero_point)) @ (b_scale * (b - b_zero_point))` as float32.

    `a` is uint8 or int8, and `b` int8. Scales and zero points are numbers, or one for each row of `a`, with
    shape (m, 1), or for each column of `b`, with shape (n,). The integer part is exact.
    """
    if not are_bytes(a, b):
        raise TypeError(f"a must be uint8 or int8 and b int8, not {a.dtype} and {b.dtype}")
    if a.ndim < 2 or b.ndim < 2:
        raise ValueError(f"a and b must be matrices, not shapes {a.shape} and {b.shape}")
    rows, columns = (a.shape[-2], 1), (b.shape[-1],)
    if a_zero_point is None:
        total = matmul(a, b)
    else:
        a_zero_point = _parameter("a_zero_point", a_zero_point, rows, "int32")
        total, column_sums = _with_column_sums(a, b)
        total = total - a_zero_point * column_sums
    if b_zero_point is not None:
        sums = reduce("sum", a, [-1], "int32")
        sums = sums if a_zero_point is None else sums - a_zero_point * a.shape[-1]
        total = total - _parameter("b_zero_point", b_zero_point, columns, "int32") * sums
    scaled = total.astype("float32") * _parameter("a_scale", a_scale, rows, "float32")
    return scaled * _parameter("b_scale", b_scale, columns, "float32")


def _with_column_sums(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return `a @ b`, and the sums of the columns of `b`."""
    if a.ndim > 2 or is_constant(b) or a.shape[0] > MOST_JOINED_ROWS or a.shape[1] != b.shape[-2]:
        return matmul(a, b), reduce("sum", b, [-2], "int32")
    m, k = a.shape
    both = matmul(concat([a, full((1, k), 1, a.dtype)], 0), b)  # a row of ones saves a pass over `b`
    return both.narrow(-2, 0, m), both.narrow(-2, m, 1)


def _parameter(name: str, value: Tensor, shape: Shape, dtype: str) -> Tensor:
    if value.size != 1 or value.ndim > 2:
        has_shape(name, value, shape)
    if dtype == "int32" and value.dtype in FLOATS:
        raise TypeError(f"{name} must be an integer, not {value.dtype}")
    return value.astype(dtype)


def _attribute(length: Dim) -> int | None:
    """Return a length as an attribute: None if it is read at run time."""
    return None if isinstance(length, Size) else length


@implements(MatMul)
class Generated(Composition[MatMul]):
    """Picks the steps by the dtypes, the shape and the memory order."""

    def expand(self, *tensors: Any) -> Tensor:
        (a, b), total, isa = tensors, computed_as(self.outputs[0].dtype), self.isa
        if self.outputs[0].size == 0 or a.shape[-1] == 0:
            return full(self.outputs[0].shape, 0, self.outputs[0].dtype)
        if total == "float32" and (weight := stored(b)):
            return stored_product(a, weight, isa)
        if total == "float32" and (weight := stored(transposed(a))):
            return transposed(stored_product(transposed(b), weight, isa))
        if are_bytes(a, b) or (a.dtype == b.dtype == "bfloat16" and suits_groups(a, b, isa)):
            return grouped_product(a, b, isa)
        if total not in FLOATS:  # sums wrap, so wider ones of either sign end in the same bits
            wide = "int64" if ITEMSIZES[total] == 8 else "int32"
            return wide_product(a.astype(wide), b.astype(wide), wide, isa).astype(total)
        return wide_product(a, b, total, isa)
