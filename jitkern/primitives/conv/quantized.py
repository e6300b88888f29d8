"""Convolution of bytes, with scales and zero points."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitkern.graph.basic import are_bytes, full
from jitkern.graph.checks import has_ndim, has_shape, in_range
from jitkern.graph.function import public
from jitkern.graph.primitive import implements
from jitkern.graph.tensor import Tensor
from jitkern.primitives.conv.choices import implement
from jitkern.primitives.conv.forward import Conv
from jitkern.primitives.conv.layer import checked_attributes, per_channel
from jitkern.primitives.conv.narrow import Bytes
from jitkern.primitives.shared.post import finish
from jitkern.primitives.shared.windows import output_lengths, parse_windows, window_attributes
from jitkern.runtime.views import FLOATS, Array


@dataclass(frozen=True)
class CentredConv(Conv):
    """The convolution of an image less its zero point, which takes the place of the bias."""

    def reference(self, *arrays: Any) -> Array:
        x, weight, zero_point = arrays
        return super().reference(x.astype(np.int32) - (0 if zero_point is None else zero_point), weight, None)


@implements(CentredConv, first=True)
class Centred(Bytes):
    """Pads with the zero point, and takes its share out of the sums."""

    dtypes = ("int32", "float32")

    def expand(self, *tensors: Any) -> Tensor:
        x, weight, zero_point = tensors
        return super().expand(x, weight, None) if self.is_empty else self.sums(x, weight, zero_point)


implement(CentredConv)


@public(static=["stride", "padding", "dilation", "groups", "post"])
def quantized_conv(
    x: Tensor,
    weight: Tensor,
    x_scale: Any = 1.0,
    weight_scale: Any = 1.0,
    x_zero_point: Tensor | None = None,
    weight_zero_point: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    residual: Tensor | None = None,
    post: Callable[[Any], Any] | None = None,
) -> Tensor:
    """Return the float32 `conv` of an image and a weight that each stand for `scale * (bytes - zero_point)`.

    `x` is uint8 or int8, and `weight` int8. Scales and zero points are numbers; the weight's may also be
    one for each output channel. The integer part is exact.
    """
    if not are_bytes(x, weight):
        raise TypeError(f"x must be uint8 or int8 and weight int8, not {x.dtype} and {weight.dtype}")
    attributes = checked_attributes(Conv, x, weight, None, groups)
    if weight_zero_point is None:  # the sums are rounded next, so those taken as floats can stay so
        attributes["dtype"] = "float32"
    windows = parse_windows(x, weight.shape[2:], stride, padding, dilation)
    layer, lengths = CentredConv(**attributes, **window_attributes(windows)), output_lengths(x, windows)
    has_shape("bias", bias, (layer.outputs,))
    zero_point = None if x_zero_point is None else _zero_point(x_zero_point, x.dtype)
    total = layer.record(x, weight, zero_point, lengths)
    if weight_zero_point is not None:
        if weight_zero_point.dtype in FLOATS:
            raise TypeError(f"weight_zero_point must be an integer, not {weight_zero_point.dtype}")
        window_sums = layer.record(x, full(weight.shape, 1, "int8"), zero_point, lengths)
        total = (
            total - _by_output("weight_zero_point", weight_zero_point, weight).astype("int32") * window_sums
        )
    has_ndim("x_scale", x_scale, 0)
    scales = x_scale.astype("float32") * _by_output("weight_scale", weight_scale, weight).astype("float32")
    result = total.astype("float32") * scales
    return finish(result if bias is None else result + per_channel(bias, x.ndim), (result,), residual, post)


def _zero_point(value: Tensor, dtype: str) -> Tensor:
    """Return the image's zero point, which must be one of its values."""
    limits = np.iinfo(dtype)
    in_range("x_zero_point", value, limits.min, limits.max)
    if value.dtype in FLOATS or (value.dtype != dtype and value.within(limits.min, limits.max) is None):
        raise TypeError(f"x_zero_point must be a Python integer or a {dtype}, not {value.dtype}")
    return value.astype("int32")


def _by_output(name: str, value: Tensor, weight: Tensor) -> Tensor:
    if value.ndim == 0:
        return value
    has_shape(name, value, weight.shape[:1])
    return per_channel(value, weight.ndim)
