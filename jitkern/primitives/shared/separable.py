"""What pooling, resampling and LRN share: they combine taps along one spatial axis after another."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from jitkern.generators.brgemm import Output
from jitkern.generators.taps.axes import Taps
from jitkern.generators.taps.separable import combine_taps
from jitkern.graph.basic import computed_as, copy
from jitkern.graph.primitive import Epilogue, Implementation, Primitive, implements
from jitkern.graph.tensor import Node, Tensor, apply
from jitkern.primitives.shared.windows import image_order, is_channels_last
from jitkern.reference import taps as reference
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import Dim
from jitkern.runtime.views import FLOATS, Array, View
from jitkern.vector.dtypes import STORAGE

LONGEST_ROW = 1 << 16  # elements
LONGEST_CACHED_ROW = 24 << 10  # bytes, that stay in the first cache beside their sources


@dataclass(frozen=True)
class Separable(Primitive):
    """A kind that is described by the taps of each spatial axis."""

    @property
    def operation(self) -> str:
        """How taps combine: as their weighted "sum", their "max", or the sum of their "squares"."""
        return "sum"

    def taps(self, lengths: tuple[int, ...]) -> list[Taps]:
        """Return the taps of each spatial axis of an input with these lengths."""
        raise NotImplementedError

    def reference(self, *arrays: Array) -> Array:
        (x,) = arrays
        if self.operation == "squares":
            x = x.astype("float64") ** 2
        for axis, taps in enumerate(self.taps(x.shape[2:]), 2):
            weights = None if taps.weights is None else taps.tap_weights
            x = reference.combine_taps(x, axis, self.operation, taps.positions, weights)
        return x

    def gradient(self, node: Node, grads: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        (x,), (grad,) = node.inputs, grads
        lengths, order = tuple(map(int, x.shape[2:])), image_order(x.ndim, is_channels_last(x.view))
        of_taps = apply_separable(Transposed(self, lengths, grad.dtype), grad.dense(order), lengths)
        return (of_taps * x * 2 if self.operation == "squares" else of_taps,)


@dataclass(frozen=True)
class Transposed(Separable):
    """The gradient of a weighted sum is a weighted sum too, with the taps turned around."""

    propagation: ClassVar[str] = "backward_data"
    forward: Separable
    lengths: tuple[int, ...]
    dtype: str

    def taps(self, lengths: tuple[int, ...]) -> list[Taps]:
        pairs = zip(self.forward.taps(self.lengths), self.lengths, strict=True)
        return [taps.transposed(length) for taps, length in pairs]


def apply_separable(attrs: Separable, x: Tensor, lengths: Sequence[Dim], dtype: str | None = None) -> Tensor:
    """Record a kind on an image. The result has the image's memory order, and these spatial lengths."""
    order = image_order(x.ndim, is_channels_last(x.view))
    if as_planes(x.view) is None:
        x = copy(x, None, order)
    return apply(attrs, [x], (*x.shape[:2], *lengths), dtype or x.dtype, order)


def as_planes(image: View) -> View | None:
    """Return an image as (planes, *spatial, channels of a pixel), if its rows have no gaps.

    Where the planes of a channels-first batch are not evenly spaced, its channels are one more spatial axis.
    """
    batch, channels, *spatial = image.shape
    if is_channels_last(image):
        planes: View | None = image.transpose(image_order(image.ndim, True))
    else:
        planes = image.reshape((batch * channels, *spatial, 1)) or image.reshape((*image.shape, 1))
    if planes is None or not planes._replace(shape=planes.shape[-2:], strides=planes.strides[-2:]).is_dense():
        return None
    return planes


def _pixels_as_rows(planes: View, taps: Taps) -> bool:
    """Tell whether to stage single pixels, which costs as much as 64 more channels for each tap."""
    *_, length, channels = planes.shape
    is_long = planes.ndim == 3 and length * channels > LONGEST_ROW
    leaves_cache = length * channels * max(planes.itemsize, 4) > LONGEST_CACHED_ROW
    staging = (5 if leaves_cache else 3) * length * channels // 2  # a whole row, in the same units
    is_cheaper = len(taps.first) * taps.size * (channels + 64) < staging
    return channels >= 16 and (is_long or is_cheaper)


class GeneratedSeparable(Implementation[Separable]):
    """Rows are combined and staged, and then columns."""

    def can_use(self) -> bool | str:
        dtype = self.inputs[0].dtype
        return dtype in STORAGE or self.attrs.operation != "max" or f"vectors do not compare {dtype}"

    def _flat(self, view: View) -> View | None:
        """Return a view with one axis, in the memory order of the image."""
        return view.transpose(image_order(view.ndim, is_channels_last(self.inputs[0]))).reshape((view.size,))

    def accepts(self, epilogue: Epilogue, output: View) -> bool:
        flat = [self._flat(view) for view in (output, *epilogue.operands)]
        if None in flat or self.inputs[0].dtype not in FLOATS:
            return False
        target, *operands = filter(None, flat)
        return Output.accepts(computed_as(self.inputs[0].dtype), target, (epilogue.formula, operands))

    def lower(self, plan: Plan) -> None:
        (x,), (y,) = self.inputs, self.outputs
        planes, (out, *operands) = as_planes(x), filter(None, map(self._flat, (y, *self.reads[1:])))
        assert planes is not None
        if y.size != 0:
            axes = self.attrs.taps(tuple(map(int, x.shape[2:])))
            if planes.ndim > x.ndim:
                axes.insert(0, Taps(np.arange(int(x.shape[1]))))
            elif _pixels_as_rows(planes, axes[-1]):
                *outer, channels = planes.shape
                planes = planes._replace(shape=(*outer, 1, channels), strides=(*planes.strides[:-1], 0, 1))
                axes.append(Taps(np.arange(1)))
            epilogue = (self.epilogue.formula, operands) if self.epilogue else None
            if x.dtype not in STORAGE:  # uint32 and uint64 are only copied
                planes, out = (view._replace(dtype=x.dtype[1:]) for view in (planes, out))
            combine_taps(plan, self.attrs.operation, planes, axes, out, epilogue)


implements(Transposed)(GeneratedSeparable)
