"""The gradients of `conv` and `conv_transpose`. That of the image is, for each, a layer of the other kind."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from jitkern import lazy
from jitkern.generators.conv import strips_plan
from jitkern.generators.conv.depthwise import DepthwiseWeightGradient
from jitkern.generators.conv.problem import Problem
from jitkern.generators.conv.strips import CHANNELS
from jitkern.generators.conv.weight_gradient_plan import WeightGradientPlanner
from jitkern.graph.basic import full, reduce
from jitkern.graph.primitive import Composition, Implementation, Primitive, implements
from jitkern.graph.tensor import Node, Tensor, apply
from jitkern.primitives.concat import concat
from jitkern.primitives.conv.base import FEWEST_LANES
from jitkern.primitives.conv.choices import implement
from jitkern.primitives.conv.forward import Conv
from jitkern.primitives.conv.layer import Layer, as_image
from jitkern.primitives.conv.transposed import ConvTranspose
from jitkern.primitives.matmul import matmul
from jitkern.primitives.shared.windows import Window, image_order, is_channels_last, window_attributes
from jitkern.reference import conv as reference
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import product
from jitkern.runtime.views import ITEMSIZES, Array

MOST_PAIRED_INPUTS = 4  # in a group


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


class Choice(Composition[ConvBackwardWeights]):
    """One way to the gradient of a weight."""

    dtypes = ("float32", "float64")

    @lazy.cached_property
    def problem(self) -> Problem:
        """The convolution, whose output is the gradient of its result."""
        return Problem.of(self.inputs[0], self.inputs[1:], self.attrs.windows, self.attrs.groups)


@implements(ConvBackwardWeights)
class Pointwise(Choice):
    """That of a 1x1 layer is a matrix product: one in all, or one for each image and group."""

    family = "pointwise"

    def can_use(self) -> bool | str:
        problem, x = self.problem, self.inputs[0]
        if problem.taps > 1 or problem.is_padded or x.size == 0:
            return "each output pixel must read one input pixel"
        inputs, outputs, pixels = problem.group_inputs, problem.group_outputs, product(problem.lengths[1:])
        are_few = x.shape[0] == 1 or 16 * inputs * outputs <= pixels * (inputs + outputs)  # beside the images
        is_scaling = inputs * outputs == 1 and is_channels_last(x)  # which strips read where it is
        return self._is_one_product or (are_few and not is_scaling) or "the planes or groups are small"

    @property
    def _is_one_product(self) -> bool:
        return self.attrs.groups == 1 and is_channels_last(self.inputs[0])

    def expand(self, *tensors: Any) -> Tensor:
        problem, dtype = self.problem, self.attrs.dtype
        x, grad = Tensor(problem.first_taps).move_axis(0, 1).astype(dtype), tensors[1].astype(dtype)
        if self._is_one_product:
            x, grad = (y.move_axis(1, -1).reshape((product(problem.lengths), y.shape[1])) for y in (x, grad))
            return matmul(grad.transpose(), x).reshape(self.outputs[0].shape)
        groups, pixels = problem.groups, product(problem.lengths[1:])
        x, grad = (y.reshape((y.shape[0], groups, y.shape[1] // groups, pixels)) for y in (x, grad))
        return _added(matmul(grad, x.move_axis(2, 3))).reshape(self.outputs[0].shape)


@implements(ConvBackwardWeights)
class Paired(Choice):
    """Small groups would leave a tile idle. So each pair of their channels is taken as a depthwise layer."""

    family = "depthwise"

    def can_use(self) -> bool | str:
        problem, lanes = self.problem, self.isa.vector_bytes // ITEMSIZES[self.attrs.dtype]
        inputs, outputs = problem.group_inputs, problem.group_outputs
        used = lanes if self._is_last else min(lanes, problem.lengths[-1])
        is_faster = 5 * outputs <= 2 * used  # a strip does 2/5 of the products that a tile does in its time
        is_small = inputs * outputs > 1 and (problem.groups == 1 or inputs <= MOST_PAIRED_INPUTS)
        return (
            is_faster and is_small and (self._is_last or strips_plan.takes_columns(problem))
        ) or "a tile suits it better"

    @property
    def _is_last(self) -> bool:
        return self.attrs.groups >= FEWEST_LANES and is_channels_last(self.inputs[0])

    def expand(self, *tensors: Any) -> Tensor:
        (y,), groups, last = self.outputs, self.attrs.groups, self._is_last

        def members(image: Tensor) -> list[Tensor]:
            """Return the first channel of each group, then the second, and so on."""
            count, image = int(image.shape[1]) // groups, image if last else image.dense()
            channels = (image.narrow(1, first, groups, count) for first in range(count))
            return [each.dense(image_order(y.ndim, True)) if last else each for each in channels]

        inputs, outputs = members(tensors[0]) if groups > 1 else [tensors[0].dense()], members(tensors[1])
        if groups == 1:  # then all inputs meet one output at once
            groups = int(y.shape[1])
            outputs = [each.broadcast_to((each.shape[0], groups, *each.shape[2:])) for each in outputs]
        step, shape = replace(self.attrs, groups=groups), (groups, 1, *y.shape[2:])
        parts = [apply(step, [x, grad], shape, y.dtype) for grad in outputs for x in inputs]
        return concat(parts, 0 if self.attrs.groups == 1 else 1).reshape(y.shape)


@implements(ConvBackwardWeights)
class Generated(Choice):
    """A kernel sums runs of pixels, and a reduction adds the runs."""

    def expand(self, *tensors: Any) -> Tensor:
        attrs, shape = self.attrs, self.outputs[0].shape
        if any(tensor.size == 0 for tensor in tensors):
            return full(shape, 0, attrs.dtype)
        x, grad = (as_image(tensor, attrs.dtype) for tensor in tensors)
        if strips_plan.gains_by_reordering(self.problem, self.isa, attrs.dtype, is_gradient=True):
            x, grad = (y.dense(image_order(x.ndim, not self.problem.stores_channels)) for y in (x, grad))
        problem = Problem.of(x.view, [grad.view], attrs.windows, attrs.groups)
        is_depthwise = strips_plan.reason_to_decline(problem) is None
        step = WeightSums(attrs.windows, attrs.groups, attrs.dtype, is_depthwise)
        if is_depthwise:
            items = strips_plan.StripsPlanner(problem, self.isa, attrs.dtype, is_gradient=True).strips().items
            bands = product(count for axis, count in enumerate(items.counts) if axis != CHANNELS)
            runs = apply(step, [x, grad], (bands, problem.taps, attrs.groups), attrs.dtype).move_axis(-1, 1)
        else:
            count = WeightGradientPlanner(problem, self.isa, attrs.dtype).items.lengths[0]
            runs = apply(step, [x, grad], (count, shape[0], problem.depth), attrs.dtype)
        return _added(runs).reshape(shape)


def _added(parts: Tensor) -> Tensor:
    return parts if parts.shape[0] == 1 else reduce("sum", parts, [0])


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
            WeightGradientPlanner(problem, self.isa, sums.dtype).launch(plan, sums)
