"""Resizing of images, by the nearest pixel or by linear interpolation."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from jitkern.generators.taps.axes import Taps
from jitkern.graph.basic import float_dtype
from jitkern.graph.checks import choice, flag
from jitkern.graph.constant import Constant
from jitkern.graph.function import public
from jitkern.graph.primitive import Composition, implements
from jitkern.graph.tensor import Tensor
from jitkern.primitives.indexed import take
from jitkern.primitives.shared.separable import GeneratedSeparable, Separable, apply_separable
from jitkern.primitives.shared.windows import is_channels_last, per_axis, spatial_axes
from jitkern.runtime.views import Array


@public(static=["size", "mode", "align_corners"])
def resample(x: Tensor, size: Any, mode: str = "nearest", align_corners: bool = False) -> Tensor:
    """Resize an (N, C, *spatial) image to `size`, an integer or one for each spatial axis.

    `mode` is "nearest" or "linear". Pixel centres lie at half-integers, as for PyTorch's "nearest-exact";
    with `align_corners`, those of the first and last pixels coincide instead. There is no antialiasing.
    """
    size = per_axis("size", size, spatial_axes("x", x))
    if 0 in x.shape[2:]:
        raise ValueError(f"x must have at least one pixel, not shape {x.shape}")
    align_corners = flag("align_corners", align_corners)
    if choice("mode", mode, ("nearest", "linear")) == "linear":
        x = x.astype(float_dtype(x))
    elif align_corners:
        raise ValueError("align_corners=True needs mode 'linear', not 'nearest'")
    return apply_separable(Resample(size, mode, align_corners, x.dtype), x, size)


@dataclass(frozen=True)
class Resample(Separable):
    """The attributes of `resample`."""

    takes_any_order: ClassVar[bool] = True
    size: tuple[int, ...]
    mode: str = "nearest"
    align_corners: bool = False
    dtype: str = "float32"

    def taps(self, lengths: tuple[int, ...]) -> list[Taps]:
        return [self._taps(length, count) for length, count in zip(lengths, self.size, strict=True)]

    def _taps(self, length: int, count: int) -> Taps:
        # Coordinates are exact fractions, so that no rounding picks the wrong neighbour.
        outputs = np.arange(count)
        if self.mode == "nearest" or length in (1, count):
            return Taps((2 * outputs + 1) * length // (2 * count))
        if self.align_corners:
            numerators, denominator = outputs * (length - 1), max(count - 1, 1)
        else:
            numerators, denominator = (2 * outputs + 1) * length - count, 2 * count
        first, rest = np.divmod(numerators.clip(0, (length - 1) * denominator), denominator)
        return Taps(first, 2, 1, np.stack([denominator - rest, rest], axis=1) / denominator)

    def call(self, x: Tensor) -> Tensor:
        return resample(x, self.size, self.mode, self.align_corners)

    def example(self) -> tuple[Array]:
        axes = len(self.size) if np.ndim(self.size) else 2
        return (self.example_array(1, 1, *[4] * axes),)


@implements(Resample)
class PickedPixels(Composition[Resample]):
    """Nearest pixels that lie far apart in their rows are read one by one."""

    def can_use(self) -> bool | str:
        (x,), (y,) = self.inputs, self.outputs
        if self.attrs.mode != "nearest" or is_channels_last(x):
            return "it takes the nearest pixels of planes"
        return (
            x.shape[-1] >= (3 if x.itemsize == 8 else 8) * y.shape[-1]
            or "the pixels are close enough for vectors"
        )

    def expand(self, *tensors: Tensor) -> Tensor:
        (x,), shape = tensors, self.outputs[0].shape
        axes = self.attrs.taps(tuple(map(int, x.shape[2:])))
        places = np.ix_(*(taps.first for taps in axes))
        return take(x, [0, 1, *(Constant(each[None, None]).tensor() for each in places)], shape)


implements(Resample)(GeneratedSeparable)
