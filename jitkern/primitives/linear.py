"""The fully connected layer, oneDNN's inner product."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jitkern.graph.basic import computed_as
from jitkern.graph.checks import Count, has_ndim, has_shape
from jitkern.graph.function import public
from jitkern.graph.primitive import Primitive
from jitkern.graph.tensor import Tensor
from jitkern.primitives.matmul import product_dtype, record_matmul
from jitkern.primitives.products.steps import transposed
from jitkern.primitives.shared.post import finish
from jitkern.runtime.views import Array


@dataclass(frozen=True)
class Linear(Primitive):
    """A layer from `inputs` to `outputs` features, for any number of rows."""

    inputs: Count
    outputs: Count
    dtype: str = "float32"

    def call(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, **named: Any) -> Any:
        has_shape("weight", weight, (self.outputs, self.inputs))
        return linear(x, weight, bias, **named)

    def example(self) -> tuple[Array | float, ...]:
        shapes = (64, self.inputs), (self.outputs, self.inputs), (self.outputs,)
        return tuple(self.example_array(*shape) for shape in shapes)


@public(static=["post"])
def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    post: Callable[[Any], Any] | None = None,
) -> Tensor:
    """Return `post(x @ weight.T + bias + residual)`, for x of (..., in) and a weight of (out, in).

    `post` is any element-wise function of one value. Wrap the weight in `jk.constant` to have it packed once.
    """
    has_ndim("weight", weight, 2)
    if x.ndim == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"x of shape {x.shape} does not match weight of shape {weight.shape}, which is (out, in)"
        )
    has_shape("bias", bias, weight.shape[:1])
    sums = record_matmul(x, transposed(weight), computed_as(product_dtype(x, weight)))
    return finish(sums if bias is None else sums + bias, (x, weight, bias), residual, post)
