"""What follows the sums of a layer."""

from collections.abc import Callable, Sequence
from typing import Any

from jitkern.graph.basic import computed_as
from jitkern.graph.checks import has_shape
from jitkern.graph.constant import result_dtype
from jitkern.graph.tensor import Tensor
from jitkern.runtime.views import FLOATS


def finish(
    sums: Tensor,
    operands: Sequence[Tensor | None],
    residual: Tensor | None,
    post: Callable[[Any], Any] | None,
) -> Tensor:
    """Apply `residual` and `post` to a layer's sums. Narrow floats are rounded once, at the end."""
    if post is not None and not callable(post):
        raise TypeError(f"post must be a function of one value, not {post!r}")
    has_shape("residual", residual, sums.shape)
    result = sums if residual is None else sums + residual
    if post is not None:
        result = post(result)
        if not isinstance(result, Tensor) or result.shape != sums.shape:
            raise TypeError(f"post must be an element-wise function of its argument, but returned {result!r}")
    stored = result_dtype(*operands, residual)
    return result.astype(stored) if stored in FLOATS and result.dtype == computed_as(stored) else result
