"""Layer, RMS, group and batch normalization: one operation, over different axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from jitkern.graph.basic import computed_as, full, map_elements, reduce
from jitkern.graph.checks import Flag, Positive, flag, has_channels, has_shape, in_range, integer
from jitkern.graph.constant import result_dtype
from jitkern.graph.function import public
from jitkern.graph.primitive import Composition, Primitive, implements
from jitkern.graph.tensor import Node, Tensor, broadcast_shapes, empty, number, record, runtime_number
from jitkern.primitives import binary, eltwise
from jitkern.primitives.reduction import FINITE_SHIFT, average, count_of
from jitkern.reference import normalization as reference
from jitkern.runtime.sizes import Dim, ceil_div
from jitkern.runtime.views import FLOATS, Array

Parts = tuple[Tensor, Tensor, Tensor]  # the result, the mean and the variance
Result = Tensor | Parts


@dataclass(frozen=True)
class Normalize(Primitive):
    """From x, weight, bias and eps, which broadcast, to the result, the mean and the variance."""

    takes_any_order: ClassVar[bool] = True
    axes: tuple[int, ...]
    centered: bool
    dtype: str

    def reference(self, *arrays: Any) -> Any:
        x, weight, bias, eps = arrays
        return reference.normalize(x, weight, bias, eps, self.axes, self.centered)

    def gradient(self, node: Node, grads: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        (x, weight, bias, eps), (_, mean, variance) = node.inputs, node.outputs
        dtype, count = mean.dtype, runtime_number(count_of(x, self.axes))
        grad = full(x.shape, 0, dtype, x.view.order) if grads[0] is None else grads[0].astype(dtype)
        x, scale = x.astype(dtype), _inverse_deviation(variance, eps)
        deviation = x - mean if self.centered else x

        def times_opposite() -> Any:
            """For sums in a loop of their own. To share `deviation` with them would store it."""
            return grad * (mean - x if self.centered else -x)

        # Sums over the axes along which the parameters stand still serve all three gradients.
        parameters = [each.shape for each in (weight, bias) if each is not None]
        shape = broadcast_shapes((1,) * x.ndim, *parameters)
        first = [axis for axis in self.axes if shape[axis] == 1]
        rest = [axis for axis in self.axes if axis not in first]
        sums = _sum(grad, first)
        moments = -_sum(times_opposite(), first) if first else grad * deviation
        along = _sum(_scaled(moments, weight, None), rest) * scale / count
        offset = _sum(_scaled(sums, weight, None), rest) / -count if self.centered else None
        x_grad = _scaled(grad, weight, _scaled(deviation, -along * scale, offset)) * scale
        if grads[1] is not None and self.centered:
            x_grad = x_grad + grads[1] / count
        if grads[2] is not None:
            x_grad = x_grad + (x - mean) * (2 * grads[2] / count)
        weight_grad = moments * scale if first else times_opposite() * -scale
        eps_grad = along * count / (-2 * (variance + eps.astype(dtype)))
        gradients = x_grad, weight_grad, sums, eps_grad
        return [each if is_wanted else None for each, is_wanted in zip(gradients, wanted, strict=True)]


def _sum(x: Tensor, axes: Sequence[int]) -> Tensor:
    return reduce("sum", x, axes) if axes else x


def _sample(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Return an eighth of a long row. Its mean is within three deviations of the whole's, which is enough."""
    axis = next((axis for axis in x.view.order if axis in axes and x.shape[axis] >= 8), None)
    if axis is None or count_of(x, axes) < 2048:
        return x
    return x.narrow(axis, 0, ceil_div(x.shape[axis], 8))


def _scaled(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    """Return x * scale + shift in the dtype of `x`."""
    if scale is None and shift is None:
        return x
    terms = number(1) if scale is None else scale, number(-0.0) if shift is None else shift
    return map_elements(binary.MULTIPLY_ADD, x, *terms, dtypes=[x.dtype] * 3)


def _scales_channels(x: Tensor, scale: Tensor, weight: Tensor) -> bool:
    """Tell whether to multiply the two beforehand: in batch norm, or if groups of channels lie last."""
    shape, fastest = broadcast_shapes(weight.shape, scale.shape), x.view.order[-1]
    return shape == scale.shape or (shape != x.shape and shape[fastest] != scale.shape[fastest])


@implements(Normalize)
class FromMoments(Composition[Normalize]):
    """The mean, the deviations from it and the result, which fuse into one kernel."""

    def expand(self, *tensors: Any) -> Sequence[Tensor]:
        axes, dtype = self.attrs.axes, computed_as(self.attrs.dtype)
        x, (weight, bias, eps) = tensors[0].astype(dtype), tensors[1:]
        if not self.attrs.centered:
            variance = average(x * x, axes)
            y = x * _inverse_deviation(variance, eps)
            return _scaled(y, weight, bias), full(variance.shape, 0, dtype), variance
        rough = map_elements(FINITE_SHIFT, average(_sample(tensors[0], axes).astype(dtype), axes))
        deviation = x - rough
        # This corrects for the sample, and for the rounding of a mean that dwarfs the deviations.
        residue = average(deviation, axes)
        variance = binary.maximum(average(deviation * deviation, axes) - residue * residue, 0)
        scale = _inverse_deviation(variance, eps)
        if weight is not None and _scales_channels(x, scale, weight):
            # The residue stays out of the shift, where an infinite weight would swamp each deviation's sign.
            factor = _scaled(scale, weight, None)  # first, so that the rest joins the loop that uses it
            y = _scaled(x - rough - residue, factor, bias)
        else:
            y = _scaled(_scaled(deviation, scale, -residue * scale), weight, bias)
        return y, rough + residue, variance


def _normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: Tensor, axes: Sequence[int], centered: bool
) -> Parts:
    in_range("eps", eps, 0)
    dtype, order = _result_dtype(x, weight, bias), x.view.order
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    y, mean, variance = empty(x.shape, dtype, order), *(empty(shape, computed_as(dtype)) for _ in range(2))
    record(Normalize(tuple(axes), centered, dtype), [x, weight, bias, eps], [y, mean, variance])
    return y, mean, variance


def _result_dtype(*tensors: Tensor | None) -> str:
    common = result_dtype(*tensors)
    return common if common in FLOATS else "float64"


def _inverse_deviation(variance: Tensor, eps: Tensor) -> Tensor:
    return eltwise.rsqrt(variance + (eps if eps.weak else eps.astype(variance.dtype)))


def _result(y: Tensor, mean: Tensor, variance: Tensor, shape: Sequence[Dim], return_stats: bool) -> Result:
    return (y, mean.reshape(shape), variance.reshape(shape)) if flag("return_stats", return_stats) else y


def _per_channel(x: Tensor, channels: Sequence[Dim], **parameters: Tensor | None) -> list[Any]:
    """Check parameters with one value a channel, and shape them to broadcast against the images."""
    for name, parameter in parameters.items():
        has_shape(name, parameter, x.shape[1:2])
    shape = [*channels, *[1] * (x.ndim - 2)]
    return [None if parameter is None else parameter.reshape(shape) for parameter in parameters.values()]


def _over_last_axis(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: Tensor, centered: bool
) -> Parts:
    if not x.ndim:
        raise ValueError("x must have at least 1 axis, not shape ()")
    has_shape("weight", weight, x.shape[-1:])
    has_shape("bias", bias, x.shape[-1:])
    return _normalize(x, weight, bias, eps, [x.ndim - 1], centered)


@public(static=["return_stats"])
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: Any = 1e-5,
    return_stats: bool = False,
) -> Result:
    """Return `x` at mean 0 and variance 1 along its last axis, times `weight`, plus `bias`.

    `return_stats` adds each row's mean and variance.
    """
    return _result(*_over_last_axis(x, weight, bias, eps, centered=True), x.shape[:-1], return_stats)


@public(static=["return_stats"])
def rms_norm(x: Tensor, weight: Tensor | None = None, eps: Any = 1e-6, return_stats: bool = False) -> Result:
    """Return `x` divided by its root mean square along the last axis, times `weight`.

    `return_stats` adds, for each row, the mean that was assumed, 0, and the mean square.
    """
    return _result(*_over_last_axis(x, weight, None, eps, centered=False), x.shape[:-1], return_stats)


@public(static=["groups", "return_stats"])
def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: Any = 1e-5,
    return_stats: bool = False,
) -> Result:
    """Normalize each image's `groups` of channels, then scale and shift each channel.

    `return_stats` adds the means and variances, of shape (batch, groups).
    """
    has_channels("x", x)
    channels, groups = x.shape[1], integer("groups", groups, 1)
    if channels % groups != 0:
        raise ValueError(f"groups must divide the {channels} channels of x, which {groups} does not")
    grouping = [groups, channels // groups]
    weight, bias = _per_channel(x, grouping, weight=weight, bias=bias)
    grouped = x.reshape([x.shape[0], *grouping, *x.shape[2:]])
    y, mean, variance = _normalize(grouped, weight, bias, eps, range(2, grouped.ndim), True)
    return _result(y.reshape(x.shape), mean, variance, [x.shape[0], groups], return_stats)


@public(static=["return_stats"])
def batch_norm(
    x: Tensor,
    mean: Tensor | None = None,
    var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: Any = 1e-5,
    return_stats: bool = False,
) -> Result:
    """Normalize each channel by `mean` and `var`, or without them by the batch's own; then scale and shift.

    `return_stats` adds the means and the (biased) variances that were used.
    """
    has_channels("x", x)
    channels = [x.shape[1]]
    if (mean is None) != (var is None):
        missing = "var" if var is None else "mean"
        raise ValueError(f"mean and var must be given together, but {missing} is None")
    center, variance, weight, bias = _per_channel(x, channels, mean=mean, var=var, weight=weight, bias=bias)
    if center is None:
        y, center, variance = _normalize(x, weight, bias, eps, [0, *range(2, x.ndim)], True)
    else:
        in_range("eps", eps, 0)
        result = _result_dtype(x, mean, var, weight, bias)
        dtype = computed_as(result)
        scale = _scaled(_inverse_deviation(variance.astype(dtype), eps), weight, None)
        y = _scaled(x.astype(dtype) - center.astype(dtype), scale, bias).astype(result)
    return _result(y, center, variance, channels, return_stats)


@dataclass(frozen=True)
class LayerNorm(Primitive):
    """The attributes of `layer_norm`, or with `rms` of `rms_norm`. Its kernel takes their arguments."""

    width: Positive
    rms: Flag = False
    dtype: str = "float32"

    def call(self, x: Tensor, *tensors: Any, **named: Any) -> Any:
        has_shape("x", x, (*x.shape[:-1], self.width))
        return (rms_norm if self.rms else layer_norm)(x, *tensors, **named)

    def example(self) -> tuple[Array, ...]:
        x = self.example_array(8, self.width)
        return (x, x[0]) if self.rms else (x, x[0], x[1])


@dataclass(frozen=True)
class GroupNorm(Primitive):
    """The attributes of `group_norm`. Its kernel is called as `kernel(x, weight, bias)`."""

    channels: Positive
    groups: Positive = 1
    dtype: str = "float32"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.channels % self.groups:
            raise ValueError(f"groups must divide the {self.channels} channels, which {self.groups} does not")

    def call(self, x: Tensor, *tensors: Any, **named: Any) -> Any:
        has_shape("x", x, (*x.shape[:1], self.channels, *x.shape[2:]))
        return group_norm(x, self.groups, *tensors, **named)

    def example(self) -> tuple[Array, ...]:
        return self.example_array(2, self.channels, 14, 14), *self.example_array(2, self.channels)


@dataclass(frozen=True)
class BatchNorm(Primitive):
    """The attributes of `batch_norm`. Its kernel takes that function's arguments."""

    channels: Positive
    dtype: str = "float32"

    def call(self, x: Tensor, *tensors: Any, **named: Any) -> Any:
        has_shape("x", x, (*x.shape[:1], self.channels, *x.shape[2:]))
        return batch_norm(x, *tensors, **named)

    def example(self) -> tuple[Array, ...]:
        return self.example_array(2, self.channels, 14, 14), *self.example_array(4, self.channels)
