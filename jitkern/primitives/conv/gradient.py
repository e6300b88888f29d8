"""The gradients of `conv` and `conv_transpose`. That of the image is, for each, a layer of the other kind."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from jitkern.generators.conv import strips
from jitkern.generators.conv.depthwise import DepthwiseWeightGradient
from jitkern.generators.conv.problem import Problem
from jitkern.generators.conv.weight_gradient import WeightGradientPlanner
from jitkern.graph.basic import full, reduce
from jitkern.graph.primitive import Composition, Implementation, Primitive, implements
from jitkern.graph.tensor import Node, Tensor, apply
from jitkern.primitives.conv.choices import implement
from jitkern.primitives.conv.forward import Conv
from jitkern.primitives.conv.layer import Layer, as_image
from jitkern.primitives.conv.transposed import ConvTranspose
from jitkern.primitives.shared.windows import Window, image_order, is_channels_last, window_attributes
from jitkern.reference import conv as reference
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import product
from jitkern.runtime.views import ITEMSIZES, Array


@dataclass(frozen=True)
class ConvBackwardData(ConvTranspose):
    """The gradient of a convolution's image."""

    propagation: ClassVar[str] = "backward_data"


@dataclass(frozen=True)
class ConvTransposeBackwardData(Conv):
    """The gradient of a transposed convolution's image."""

    propagation: ClassVar[str] = "backward_data"


implement(ConvBackwardData, ConvTransposeBackwardData)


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
    (x, weight, _), windows = node.inputs, layer.windows
    options: dict[str, Any] = {"groups": layer.groups, "dtype": layer.dtype}
    if isinstance(layer, ConvTranspose):
        windows = tuple(
            w._replace(after=w.after - n) for w, n in zip(windows, layer.output_padding, strict=True)
        )
    else:
        rooms = [
            (n + w.before + w.after - w.span, w.stride) for n, w in zip(x.shape[2:], windows, strict=True)
        ]
        options["output_padding"] = [int(room % stride) if stride > 1 else 0 for room, stride in rooms]
    results: list[Tensor | None] = [None, None, None]
    if wanted[0]:
        kind = ConvTransposeBackwardData if layer.is_transposed else ConvBackwardData
        backward = kind(layer.outputs, layer.inputs, **window_attributes(windows), **options)
        order = image_order(x.ndim, is_channels_last(x.view))
        results[0] = apply(backward, [grad, weight, None], x.shape, layer.dtype, order)
    if wanted[1]:
        images = [grad, x] if layer.is_transposed else [x, grad]
        step = ConvBackwardWeights(windows, layer.groups, layer.dtype)
        results[1] = apply(step, images, weight.shape, layer.dtype, weight.view.order)
    if wanted[2]:
        results[2] = reduce("sum", grad, [0, *range(2, grad.ndim)]).reshape((layer.outputs,))
    return results


@implements(ConvBackwardWeights)
class Generated(Composition[ConvBackwardWeights]):
    """A kernel sums runs of pixels, and a reduction adds the runs."""

    dtypes = ("float32", "float64")

    def expand(self, *tensors: Any) -> Tensor:
        attrs, shape = self.attrs, self.outputs[0].shape
        if any(tensor.size == 0 for tensor in tensors):
            return full(shape, 0, attrs.dtype)
        x, grad = (as_image(tensor, attrs.dtype) for tensor in tensors)
        problem = Problem.of(x.view, [grad.view], attrs.windows, attrs.groups)
        step = WeightSums(attrs.windows, attrs.groups, attrs.dtype, strips.reason_to_decline(problem) is None)
        if step.is_depthwise:
            items = strips.work_items(problem, self.isa.vector_bytes // ITEMSIZES[attrs.dtype])
            bands = product(items.counts[axis] for axis in strips.BAND_AXES)
            runs = apply(step, [x, grad], (bands, problem.depth, attrs.groups), attrs.dtype).move_axis(1, 2)
        else:
            count = WeightGradientPlanner(problem.merged(), self.isa, attrs.dtype).runs
            runs = apply(step, [x, grad], (count, shape[0], problem.depth), attrs.dtype)
        sums = runs if runs.shape[0] == 1 else reduce("sum", runs, [0])
        return sums.reshape(shape)


@dataclass(frozen=True)
class WeightSums(ConvBackwardWeights):
    """The sums of runs of pixels, as a kernel lays them out."""

    is_depthwise: bool

    def __str__(self) -> str:
        return "sums for the gradient of a convolution's weight"


@implements(WeightSums)
class WeightSumsKernel(Implementation[WeightSums]):
    """Strips, or register tiles over staged blocks."""

    def lower(self, plan: Plan) -> None:
        (x, grad), (sums,) = self.inputs, self.outputs
        problem = Problem.of(x, [grad], self.attrs.windows, self.attrs.groups)
        if self.attrs.is_depthwise:
            DepthwiseWeightGradient.add_to(plan, problem, sums)
        else:
            WeightGradientPlanner(problem.merged(), self.isa, sums.dtype).launch(plan, sums)
