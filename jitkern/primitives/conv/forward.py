"""Convolution in one to three dimensions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jitkern.graph.function import public
from jitkern.graph.tensor import Tensor
from jitkern.primitives.conv.choices import implement
from jitkern.primitives.conv.layer import Layer, Phase, checked_attributes
from jitkern.primitives.shared.post import finish
from jitkern.primitives.shared.windows import output_lengths, parse_windows, window_attributes
from jitkern.reference import conv as reference
from jitkern.runtime.sizes import Shape
from jitkern.runtime.views import Array


@dataclass(frozen=True)
class Conv(Layer):
    """A convolution from `inputs` to `outputs` channels, for images of any size."""

    def reference(self, *arrays: Any) -> Array:
        x, weight, bias = arrays
        lengths = [int(window.output_length(n)) for window, n in zip(self.windows, x.shape[2:], strict=True)]
        return reference.with_bias(reference.conv(x, weight, self.windows, self.groups, lengths), bias)

    def phases(self, lengths: Shape) -> list[Phase]:
        return [Phase.whole(self.windows)]

    def phase_weight(self, weight: Tensor, phase: Phase) -> Tensor:
        return weight.reshape((1, self.groups, self.outputs // self.groups, *self.weight_shape[1:]))

    def call(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, **named: Any) -> Any:
        return conv(x, weight, bias, **self.options(weight), **named)


@public(static=["stride", "padding", "dilation", "groups", "post"])
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    residual: Tensor | None = None,
    post: Callable[[Any], Any] | None = None,
) -> Tensor:
    """Return `post(convolution + bias + residual)`, for x of (N, C, *spatial) with 1 to 3 spatial axes.

    The weight is (out, C / groups, *window); wrap it in `jk.constant` to have it packed once. `padding` is an
    integer, "same", "valid", or an integer or a (before, after) pair for each axis. `post` is any
    element-wise function of one value. The result has the memory order of `x`.
    """
    attributes = checked_attributes(Conv, x, weight, bias, groups)
    windows = parse_windows(x, weight.shape[2:], stride, padding, dilation)
    sums = Conv(**attributes, **window_attributes(windows)).record(
        x, weight, bias, output_lengths(x, windows)
    )
    return finish(sums, (x, weight, bias), residual, post)


implement(Conv)
