"""What `conv` and `conv_transpose` share: their attributes, their checks, and their form as plain windows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from jitkern import lazy
from jitkern.graph.basic import are_bytes, computed_as
from jitkern.graph.checks import Count, Positive, has_shape, integer
from jitkern.graph.constant import result_dtype
from jitkern.graph.primitive import Primitive
from jitkern.graph.tensor import Node, Tensor, apply
from jitkern.primitives.shared.windows import (
    Window,
    image_order,
    is_channels_last,
    per_axis,
    spatial_axes,
    windows_of,
)
from jitkern.runtime.sizes import Dim, Shape
from jitkern.runtime.views import FLOATS, Array, View


class Phase(NamedTuple):
    """An ordinary convolution that gives every `steps`-th pixel of the result, from `starts`.

    It stands for several, with weights of their own, if it `counts` several neighbouring starts on an axis.
    """

    windows: tuple[Window, ...]
    starts: tuple[int, ...]
    steps: tuple[int, ...]
    counts: tuple[int, ...]
    is_empty: bool = False  # whether its sums have no terms

    @classmethod
    def whole(cls, windows: tuple[Window, ...], is_empty: bool = False) -> "Phase":
        """Return a convolution that gives every pixel."""
        ones = (1,) * len(windows)
        return cls(windows, (0,) * len(windows), ones, ones, is_empty)

    @property
    def repeats(self) -> int:
        """The number of convolutions."""
        return math.prod(self.counts)

    def of(self, image: View, repeat: Dim = 0) -> View:
        """Return one convolution's pixels of the result, or of an image of that shape."""
        for count, stride in zip(self.counts[::-1], image.strides[::-1], strict=False):
            if count > 1:
                image, repeat = image._replace(offset=image.offset + repeat % count * stride), repeat // count
        for axis, (start, step) in enumerate(zip(self.starts, self.steps, strict=True), 2):
            image = image.narrow(axis, start, (image.shape[axis] - start + step - 1) // step, step)
        return image


@dataclass(frozen=True)
class Layer(Primitive):
    """A layer from `inputs` to `outputs` channels, for images of any size. A lone `size` means two axes.

    Its node takes the image, the weight and the bias or None. The memory order of its output is free.
    """

    is_transposed: ClassVar[bool] = False
    inputs: Count
    outputs: Count
    size: Any
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: Positive = 1
    dtype: str = "float32"

    def __post_init__(self) -> None:
        super().__post_init__()
        axes = len(self.size) if isinstance(self.size, tuple) else 2
        for name in ("size", "stride", "dilation"):
            object.__setattr__(self, name, per_axis(name, getattr(self, name), axes))

    @property
    def windows(self) -> tuple[Window, ...]:
        """The window of each axis. Only for a node, whose padding is in pairs."""
        return windows_of(self)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        """The shape of the weight."""
        whole, part = (self.inputs, self.outputs) if self.is_transposed else (self.outputs, self.inputs)
        return (whole, part // self.groups, *self.size)

    def options(self, weight: Tensor) -> dict[str, Any]:
        """Check the weight that a kernel object is given, and return the keywords of the public function."""
        has_shape("weight", weight, self.weight_shape)
        return {name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups")}

    def phases(self, lengths: Shape) -> list[Phase]:
        """Return the convolutions that make up a result of these spatial lengths."""
        raise NotImplementedError

    def phase_weight(self, weight: Tensor, phase: Phase) -> Tensor:
        """Return a phase's weights as (repeats, groups, outputs, inputs, *taps)."""
        raise NotImplementedError

    def record(self, x: Tensor, weight: Tensor, bias: Tensor | None, lengths: Sequence[Dim]) -> Tensor:
        """Record the layer's node, with its result in the memory order of the image."""
        order = image_order(x.ndim, is_channels_last(x.view))
        return apply(self, [x, weight, bias], (x.shape[0], self.outputs, *lengths), self.dtype, order)

    def gradient(self, node: Node, grads: Sequence[Tensor | None], wanted: Sequence[bool]) -> Sequence[Any]:
        assert grads[0] is not None
        backward = lazy.load("jitkern.primitives.conv.gradient")  # which imports both kinds of layer
        gradients: Sequence[Any] = backward.gradients(self, node, grads[0], wanted)
        return gradients

    def example(self) -> tuple[Array | float, ...]:
        lengths = [(size - 1) * apart + 16 for size, apart in zip(self.size, self.dilation, strict=True)]
        shapes = (1, self.inputs, *lengths), self.weight_shape, (self.outputs,)
        return tuple(self.example_array(*shape) for shape in shapes)

    def __str__(self) -> str:
        window = "x".join(map(str, self.size))
        return f"{type(self).__name__} {window} from {self.inputs} to {self.outputs} channels"


def checked_attributes(
    kind: type[Layer], x: Tensor, weight: Tensor, bias: Tensor | None, groups: Any
) -> dict[str, Any]:
    """Check that the arguments of a layer suit each other, and return the attributes that they imply."""
    spatial_axes("x", x)
    groups = int(integer("groups", groups, 1))
    whole, part = map(int, (*weight.shape, 0, 0)[:2])
    inputs, outputs = (whole, part * groups) if kind.is_transposed else (part * groups, whole)
    if weight.ndim != x.ndim or 0 in weight.shape[2:] or x.shape[1] != inputs:
        layout = "(in, out / groups, *window)" if kind.is_transposed else "(out, in / groups, *window)"
        raise ValueError(
            f"x of shape {x.shape} does not match weight of shape {weight.shape}, "
            f"which is {layout} with groups={groups}"
        )
    if whole % groups != 0:
        raise ValueError(
            f"groups of {groups} does not divide the first axis of weight of shape {weight.shape}"
        )
    has_shape("bias", bias, (outputs,))
    is_exact = are_bytes(x, weight) and (bias is None or bias.dtype == "int32")  # as in `matmul`
    dtype = "int32" if is_exact else computed_as(result_dtype(x, weight, bias))
    return {"inputs": inputs, "outputs": outputs, "groups": groups, "dtype": dtype}


def as_image(x: Tensor, dtype: str, channels_last: bool = False) -> Tensor:
    """Return an image as floats whose channels are adjacent, or else its pixels unless `channels_last`."""
    x = x if x.dtype in FLOATS else x.astype(dtype)
    adjacent = x.view.strides[1] == 1 or (x.view.strides[-1] == 1 and not channels_last)
    return x if adjacent else x.dense(image_order(x.ndim, channels_last or is_channels_last(x.view)))


def per_channel(values: Tensor, ndim: int) -> Tensor:
    """Return a view of one value for each channel that broadcasts to an image."""
    return values.reshape((values.shape[0], *[1] * (ndim - 2)))
