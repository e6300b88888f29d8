"""Max and average pooling over images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import numpy as np

from jitkern.generators.taps.axes import Taps, row_tables, window_taps
from jitkern.generators.taps.columns import Flat
from jitkern.generators.taps.winners import RouteToWinners
from jitkern.graph.basic import computed_as, float_dtype, reduce
from jitkern.graph.checks import Check, Flag, choice
from jitkern.graph.function import public
from jitkern.graph.primitive import Composition, Implementation, Primitive, implements
from jitkern.graph.tensor import Node, Tensor, apply, runtime_number
from jitkern.primitives.shared.separable import GeneratedSeparable, Separable, apply_separable, as_planes
from jitkern.primitives.shared.windows import (
    Window,
    image_order,
    is_channels_last,
    output_lengths,
    parse_windows,
    window_attributes,
    windows_of,
)
from jitkern.reference.taps import max_pool_gradient
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import product
from jitkern.runtime.views import FLOATS, Array

LONG_WINDOW = 16  # from this length on, a window of one row is better read with whole vectors


@public(static=["size", "stride", "padding", "dilation", "ceil_mode"])
def max_pool(
    x: Tensor, size: Any, *, stride: Any = None, padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> Tensor:
    """Return the maximum of each window of an (N, C, *spatial) image, or NaN if the window holds one.

    `size`, `stride` (by default `size`) and `dilation` are an integer or one for each axis. `padding` is as
    for `conv`, up to half a window. With `ceil_mode`, a last window that overhangs the image counts too.
    """
    return _pool(Pool("max", size, stride, padding, dilation, ceil_mode), x)


@public(static=["size", "stride", "padding", "ceil_mode", "count_include_pad"])
def avg_pool(
    x: Tensor,
    size: Any,
    *,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """Return the mean of each window of an (N, C, *spatial) image. The arguments are those of `max_pool`.

    Padding counts as zeros if `count_include_pad`. What overhangs the padding under `ceil_mode` never counts.
    """
    return _pool(Pool("avg", size, stride, padding, 1, ceil_mode, count_include_pad), x)


def _pool(given: "Pool", x: Tensor) -> Tensor:
    stride = given.size if given.stride is None else given.stride
    windows = parse_windows(x, given.size, stride, given.padding, given.dilation)
    if 0 in x.shape[2:]:
        raise ValueError(f"x must have at least one pixel, not shape {x.shape}")
    if any(max(window.before, window.after) > window.span // 2 for window in windows):
        spans = tuple(window.span for window in windows)
        raise ValueError(f"padding must be at most half of the window, {spans}, not {given.padding}")
    if given.mode == "avg":
        x = x.astype(float_dtype(x))
    attrs = replace(given, **window_attributes(windows), dtype=x.dtype)
    return apply_separable(attrs, x, output_lengths(x, windows, attrs.ceil_mode))


@dataclass(frozen=True)
class Pool(Separable):
    """The attributes of `max_pool` and `avg_pool`, with `mode` "max" or "avg" and a `size` for each axis."""

    takes_any_order: ClassVar[bool] = True
    mode: Annotated[str, Check(choice, choices=("max", "avg"))]
    size: Any
    stride: Any = None
    padding: Any = 0
    dilation: Any = 1
    ceil_mode: Flag = False
    count_include_pad: Flag = True
    dtype: str = "float32"

    @property
    def operation(self) -> str:
        return "max" if self.mode == "max" else "sum"

    @property
    def windows(self) -> tuple[Window, ...]:
        """The window of each axis, once a call has spelled the attributes out."""
        return windows_of(self)

    def taps(self, lengths: tuple[int, ...]) -> list[Taps]:
        return [self._taps(window, length) for window, length in zip(self.windows, lengths, strict=True)]

    def _taps(self, window: Window, length: int) -> Taps:
        count = int(window.output_length(length, self.ceil_mode))
        taps = window_taps(count, length, window.size, window.stride, window.dilation, window.before)
        if self.mode == "max":
            return taps
        low, high = (-window.before, length + window.after) if self.count_include_pad else (0, length)
        starts = np.arange(count)[:, None] * window.stride - window.before
        return taps._replace(weights=1 / (np.minimum(starts + window.size, high) - np.maximum(starts, low)))

    def gradient(self, node: Node, grads: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        if self.mode == "avg":
            return super().gradient(node, grads, wanted)
        (x,), (y,) = node.inputs, node.outputs
        inputs, last, channels = [x, y, *grads], is_channels_last(x.view), x.shape[1]
        if not last and channels >= 8 and self.windows[-1].size > 2:
            # Channels in the lanes repay the transposes, and threads can share groups of them.
            group, last = 16 if channels % 16 == 0 else channels, True
            groups = x.shape[0] * (channels // group)
            inputs = [each.reshape((groups, group, *each.shape[2:])) for each in inputs]
        order = image_order(x.ndim, last)
        inputs = [each.astype(x.dtype).dense(order) for each in inputs]
        routed = apply(MaxPoolGradient(self, x.dtype), inputs, inputs[0].shape, computed_as(x.dtype), order)
        return (routed.reshape(x.shape),)

    def call(self, x: Tensor) -> Tensor:
        return _pool(self, x)

    def example(self) -> tuple[Array]:
        sizes = np.full(2, self.size) if np.ndim(self.size) == 0 else np.array(self.size)
        return (self.example_array(1, 1, *(2 * sizes * self.dilation)),)


@implements(Pool)
class PoolAsReduction(Composition[Pool]):
    """Long windows that lie side by side, as in global pooling, are a reduction of a reshaped image."""

    dtypes = FLOATS

    def can_use(self) -> bool | str:
        (x,), (y,), windows = self.inputs, self.outputs, self.attrs.windows
        for window, length, count in zip(windows, x.shape[2:], y.shape[2:], strict=True):
            adjoining = window.stride == window.size or count == 1
            if window[2:] != (1, 0, 0) or not adjoining or count * window.size > length:
                return "its windows must be whole, and lie side by side"
        is_global = all(window.size == length for window, length in zip(windows, x.shape[2:], strict=True))
        return is_global or windows[-1].size >= LONG_WINDOW or "its windows are short"

    def expand(self, *tensors: Any) -> Tensor:
        (x,), (y,), sizes = tensors, self.outputs, self.attrs.size
        split = list(y.shape[:2])
        for axis, size in enumerate(sizes, 2):
            x = x.narrow(axis, 0, y.shape[axis] * size)
            split += [y.shape[axis], size]
        total = reduce(self.attrs.operation, x.reshape(split), range(3, len(split), 2), computed_as(x.dtype))
        result: Tensor = total if self.attrs.mode == "max" else total / runtime_number(product(sizes))
        return result.reshape(y.shape)


implements(Pool)(GeneratedSeparable)


@dataclass(frozen=True)
class MaxPoolGradient(Primitive):
    """From x, y and y's gradient, that of x: each window's goes to its first largest tap."""

    propagation: ClassVar[str] = "backward_data"
    forward: Pool
    dtype: str

    def reference(self, *arrays: Array) -> Array:
        x, y, grad = arrays
        return max_pool_gradient(x, y, grad, [taps.positions for taps in self.forward.taps(x.shape[2:])])


@implements(MaxPoolGradient)
class GeneratedMaxPoolGradient(Implementation[MaxPoolGradient]):
    """Window by window."""

    def lower(self, plan: Plan) -> None:
        (x, y, grad), (out,) = self.inputs, self.outputs
        planes = as_planes(x)
        if planes is None or x.size == 0:
            return
        *lengths, length, channels = shape = tuple(map(int, planes.shape[1:]))
        forward, window = self.attrs.forward, self.attrs.forward.windows[-1]
        *outer, last = forward.taps(shape[:-1])
        offsets, _ = row_tables(outer, lengths, [int(step) for step in planes.strides[1:-2]])
        arrays = Flat.of(x), Flat.of(y), Flat.of(grad), Flat.of(out), Flat.table(plan, offsets, "int64")
        geometry = product(shape), len(offsets), offsets.shape[1], length, len(last.first), channels
        most_lanes = 8 if length + window.before <= 8 else 16
        kernel = RouteToWinners(*arrays, *geometry, window.before, *window[:3], most_lanes)
        kernel.launch(plan, work=planes.shape[0], cost=y.size * offsets.shape[1] * window.size // 8)
