"""The gradients of `conv` and `conv_transpose`. That of the image is, for each, a layer of the other kind."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from jitkern.generators.conv.problem import Problem
from jitkern.generators.conv.weight_gradient import WeightGradientPlanner
from jitkern.graph.basic import full, reduce
from jitkern.graph.primitive import Composition, Implementation, Primitive, implements
from jitkern.graph.tensor import Node, Tensor, apply
from jitkern.primitives.conv import Conv
from jitkern.primitives.conv_choices import ENTRIES, as_image
from jitkern.primitives.conv_layer import Layer, window_attributes
from jitkern.primitives.conv_transpose import ConvTranspose
from jitkern.primitives.pad import pad
from jitkern.primitives.windows import Window, image_order, is_channels_last
from jitkern.reference import conv as reference
from jitkern.runtime.plan import Plan
from jitkern.runtime.views import Array, View
from jitkern.x86 import Isa

FEW_OUTPUTS = 3  # in a group: too few for a vector


@dataclass(frozen=True)
class ConvBackwardData(ConvTranspose):
    """The gradient of a convolution's image."""

    propagation: ClassVar[str] = "backward_data"


@dataclass(frozen=True)
class ConvTransposeBackwardData(Conv):
    """The gradient of a transposed convolution's image."""

    propagation: ClassVar[str] = "backward_data"


for entry in ENTRIES:
    implements(ConvBackwardData, ConvTransposeBackwardData)(entry)


@dataclass(frozen=True)
class ConvBackwardWeights(Primitive):
    """The gradient of a convolution's weight, from its image and the gradient of its result."""

    propagation: ClassVar[str] = "backward_weights"
    windows: tuple[Window, ...]
    groups: int
    dtype: str

    def reference(self, *arrays: Array) -> Array:
        return reference.conv_backward_weights(arrays[0], arrays[1], self.windows, self.groups)

    def __str__(self) -> str:
        return "gradient of a convolution's weight"


def gradients(layer: Layer, node: Node, grad: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
    """Return the gradients of a layer's image, weight and bias."""
    x, weight, _ = node.inputs
    channels, windows = (layer.outputs, layer.inputs), layer.windows
    common: dict[str, Any] = {"groups": layer.groups, "dtype": layer.dtype}
    backward: Layer
    if isinstance(layer, ConvTranspose):
        extras = zip(windows, layer.output_padding, strict=True)
        windows = tuple(window._replace(after=window.after - extra) for window, extra in extras)
        backward = ConvTransposeBackwardData(*channels, **window_attributes(windows), **common)
    else:
        axes = zip(x.shape[2:], windows, strict=True)
        unread = [
            int((length + w.before + w.after - w.span) % w.stride) if w.stride > 1 else 0
            for length, w in axes
        ]
        backward = ConvBackwardData(*channels, **window_attributes(windows), **common, output_padding=unread)
    results: list[Tensor | None] = [None, None, None]
    if wanted[0]:
        order = image_order(x.ndim, is_channels_last(x.view))
        results[0] = apply(backward, [grad, weight, None], x.shape, layer.dtype, order)
    if wanted[1]:
        images = [grad, x] if isinstance(layer, ConvTranspose) else [x, grad]
        results[1] = apply(
            ConvBackwardWeights(windows, **common), images, weight.shape, layer.dtype, weight.view.order
        )
    if wanted[2]:
        results[2] = reduce("sum", grad, [0, *range(2, grad.ndim)]).reshape((layer.outputs,))
    return results


@implements(ConvBackwardWeights)
class Generated(Composition[ConvBackwardWeights]):
    """Register tiles; or, where a group has only a few output channels, a fused sum of products."""

    dtypes = ("float32", "float64")

    def expand(self, *tensors: Any) -> Tensor:
        attrs, shape = self.attrs, self.outputs[0].shape
        if any(tensor.size == 0 for tensor in tensors):
            return full(shape, 0, attrs.dtype)
        x, grad = (as_image(tensor, attrs.dtype) for tensor in tensors)
        outputs = shape[0] // attrs.groups
        if outputs <= FEW_OUTPUTS:
            return self._sum_of_products(x, grad).reshape(shape)
        step = WeightSums(attrs.windows, attrs.groups, attrs.dtype)
        runs = apply(step, [x, grad], step.planner(x.view, grad.view, self.isa).shape, attrs.dtype)
        runs = runs.narrow(3, 0, outputs)
        sums = runs if runs.shape[0] == 1 else reduce("sum", runs, [0])
        return sums.move_axis(2, 3).reshape(shape)

    def _sum_of_products(self, x: Tensor, grad: Tensor) -> Tensor:
        """Multiply views of shape (N, groups, outputs, inputs, *taps, *pixels), and sum over images and pixels."""
        windows, groups, dtype = self.attrs.windows, self.attrs.groups, self.attrs.dtype
        padded = pad(x, ((0, 0), (0, 0), *((w.before, max(w.after, 0)) for w in windows))).astype(dtype).view
        (images, channels, *steps), inputs, pixels = padded.strides, x.shape[1] // groups, grad.shape[2:]
        pairs = list(zip(steps, windows, strict=True))
        seen = padded._replace(
            shape=(x.shape[0], groups, 1, inputs, *(w.size for w in windows), *pixels),
            strides=(
                images,
                channels * inputs,
                0,
                channels,
                *(s * w.dilation for s, w in pairs),
                *(s * w.stride for s, w in pairs),
            ),
        )
        products = grad.reshape((x.shape[0], groups, -1, 1, *[1] * len(windows), *pixels)).astype(
            dtype
        ) * Tensor(seen)
        return reduce("sum", products, [0, *range(-len(windows), 0)])


@dataclass(frozen=True)
class WeightSums(ConvBackwardWeights):
    """The sums of runs of pixels, as the kernel lays them out."""

    def planner(self, x: View, grad: View, isa: Isa) -> WeightGradientPlanner:
        """Plan the kernel."""
        return WeightGradientPlanner(
            Problem.of(x, [grad], self.windows, self.groups).merged(), isa, self.dtype
        )


@implements(WeightSums)
class WeightSumsKernel(Implementation[WeightSums]):
    """Register tiles over staged blocks."""

    def lower(self, plan: Plan) -> None:
        self.attrs.planner(self.inputs[0], self.inputs[1], self.isa).launch(plan, self.outputs[0])
