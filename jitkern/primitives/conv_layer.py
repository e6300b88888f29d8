"""What `conv` and `conv_transpose` share: their attributes, their checks, and their form as plain windows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from jitkern import lazy
from jitkern.graph.basic import are_bytes, computed_as
from jitkern.graph.checks import integer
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
from jitkern.runtime.views import Array, View


class Phase(NamedTuple):
    """An ordinary convolution that gives every `steps`-th pixel of the result, from `starts`.

    It stands for several, with weights of their own, if it `counts` several neighbouring starts on an axis.
    """

    windows: tuple[Window, ...]
    starts: tuple[int, ...]
    steps: tuple[int, ...]
    counts: tuple[int, ...]
    is_empty: bool = False  # whether its sums have no terms

    @property
    def repeats(self) -> int:
        """The number of convolutions."""
        return math.prod(self.counts)

    def shift(self, repeat: Dim, strides: Shape) -> Dim:
        """Return the elements from the pixels of the first convolution to those of another."""
        total: Dim = 0
        for count, stride in zip(self.counts[::-1], strides[::-1], strict=False):
            total, repeat = total + (repeat % count * stride if count > 1 else 0), repeat // count
        return total

    def of(self, image: View, repeat: Dim = 0) -> View:
        """Return its pixels of the result, or of an image of that shape."""
        image = image._replace(offset=image.offset + self.shift(repeat, image.strides))
        for axis, (start, step) in enumerate(zip(self.starts, self.steps, strict=True), 2):
            image = image.narrow(axis, start, (image.shape[axis] - start + step - 1) // step, step)
        return image


@dataclass(frozen=True)
class Layer(Primitive):
    """A layer from `inputs` to `outputs` channels, for images of any size. A lone `size` means two axes.

    Its node takes the image, the weight and the bias or None. The memory order of its output is free.
    """

    is_transposed: ClassVar[bool] = False
    inputs: int
    outputs: int
    size: Any
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: int = 1
    dtype: str = "float32"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, low in (("inputs", 0), ("outputs", 0), ("groups", 1)):
            integer(name, getattr(self, name), low)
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
        raise NotImplementedError

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of the public function."""
        return {name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups")}

    def phases(self, lengths: Shape) -> list[Phase]:
        """Return the convolutions that make up a result of these spatial lengths."""
        raise NotImplementedError

    def phase_weight(self, weight: Tensor, phase: Phase) -> Tensor:
        """Return a phase's weights as (repeats x groups, outputs, inputs, *taps)."""
        raise NotImplementedError

    def gradient(self, node: Node, grads: Sequence[Tensor | None], wanted: Sequence[bool]) -> Sequence[Any]:
        assert grads[0] is not None
        backward = lazy.load("jitkern.primitives.conv_gradient")  # which imports both kinds of layer
        gradients: Sequence[Any] = backward.gradients(self, node, grads[0], wanted)
        return gradients

    def example(self) -> tuple[Array | float, ...]:
        lengths = [
            (size - 1) * dilation + 16 for size, dilation in zip(self.size, self.dilation, strict=True)
        ]
        shapes = (1, self.inputs, *lengths), self.weight_shape, (self.outputs,)
        return tuple(self.example_array(*shape) for shape in shapes)

    def __str__(self) -> str:
        window = "x".join(map(str, self.size))
        return f"{type(self).__name__} {window} from {self.inputs} to {self.outputs} channels"


def check_weight(x: Tensor, weight: Tensor, groups: Any, layout: str) -> int:
    """Check the axes of an image and of its weight, and return `groups`."""
    spatial_axes("x", x)
    groups = integer("groups", groups, 1)
    if weight.ndim != x.ndim or any(size == 0 for size in weight.shape[2:]):
        raise mismatch(x, weight, groups, layout)
    if weight.shape[0] % groups != 0:
        raise ValueError(
            f"groups of {groups} does not divide the first axis of weight of shape {weight.shape}"
        )
    return int(groups)


def mismatch(x: Tensor, weight: Tensor, groups: int, layout: str) -> ValueError:
    """Return the error for a weight that does not suit an image."""
    return ValueError(
        f"x of shape {x.shape} does not match weight of shape {weight.shape}, "
        f"which is {layout} with groups={groups}"
    )


def sum_dtype(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> str:
    """Return the dtype of a layer's sums. As in `matmul`, bytes by int8 give int32."""
    if are_bytes(x, weight) and (bias is None or bias.dtype == "int32"):
        return "int32"
    return computed_as(result_dtype(x, weight, bias))


def record_layer(
    layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None, lengths: Sequence[Dim]
) -> Tensor:
    """Record a layer's node, with its result in the memory order of the image."""
    order = image_order(x.ndim, is_channels_last(x.view))
    return apply(layer, [x, weight, bias], (x.shape[0], layer.outputs, *lengths), layer.dtype, order)


def per_channel(values: Tensor, ndim: int) -> Tensor:
    """Return a view of one value for each channel that broadcasts to an image."""
    return values.reshape((values.shape[0], *[1] * (ndim - 2)))
