"""The list of `conv` and `conv_transpose`. Each entry prepares the weights, and records a step that sums."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from jitkern.generators.conv import depthwise, strips_plan
from jitkern.generators.conv.direct_plan import OverlapPlanner, is_filter
from jitkern.generators.conv.problem import is_known_finite
from jitkern.graph.basic import reduce
from jitkern.graph.primitive import implements
from jitkern.graph.tensor import Tensor, apply, is_constant
from jitkern.primitives.binary import where
from jitkern.primitives.concat import concat
from jitkern.primitives.conv.base import Choice
from jitkern.primitives.conv.layer import Layer, as_image, per_channel
from jitkern.primitives.conv.narrow import Bytes, Narrow
from jitkern.primitives.conv.sums import Sums
from jitkern.primitives.conv.winograd import Winograd
from jitkern.primitives.logic import isnan
from jitkern.primitives.matmul import matmul
from jitkern.primitives.products.panels import pack_panels
from jitkern.primitives.shared.windows import is_channels_last
from jitkern.runtime.sizes import product
from jitkern.runtime.views import FLOATS, View

MANY_PIXELS = 48  # in a plane, to fill the vectors of a matrix product
MOST_PLANES = 4  # for each input channel, which bounds the memory that they take
MOST_PASSES = 3  # over the image, one for each output
PACKING_CYCLES = 0.4  # for each weight


class Depthwise(Choice):
    """One filter for each channel."""

    family = "depthwise"

    def can_use(self) -> bool | str:
        if self.has_empty_sums:
            return "some outputs have nothing to sum"
        if self.inputs[0].ndim == 3 and not self.problems[0].stores_channels:
            return "the direct kernel serves a single row better"
        return next(filter(None, map(strips_plan.reason_to_decline, self.problems)), True)

    def sums(self, x: Tensor, weight: Tensor) -> Tensor:
        weight, prepared = weight.astype(self.attrs.dtype), []
        takes_padding = self.problems[0].is_padded and not self.attrs.is_transposed
        for phase in self.phases:
            w = self.attrs.phase_weight(weight, phase).reshape((phase.repeats, self.attrs.groups, -1))
            total = reduce("sum", w, [1, 2]) if takes_padding and not is_known_finite(weight.view) else None
            if self.problems[0].stores_channels:
                w = pack_panels(w.move_axis(1, 2), self.format, self.format.lanes(self.isa))
            prepared += [w.dense(), total]
        return self.record("depthwise convolution", depthwise.Depthwise.add_to, x, weight, None, *prepared)


class Reordered(Choice):
    """A depthwise layer with few channels or short rows, on a copy in the other memory order."""

    family = "depthwise"

    def can_use(self) -> bool | str:
        dtype = self.attrs.dtype
        gains = not self.has_empty_sums and strips_plan.gains_by_reordering(self.longest, self.isa, dtype)
        return gains or "the other memory order is no faster"

    def expand(self, *tensors: Any) -> Tensor:
        return self.in_other_order(*tensors)


class Pointwise(Choice):
    """A 1x1 layer is a matrix product, or only scales each channel."""

    family = "pointwise"

    def can_use(self) -> bool | str:
        attrs, x = self.attrs, self.inputs[0]
        if self.has_empty_sums or set(attrs.size) != {1} or self.problems[0].is_padded:
            return "each output pixel must read one input pixel"
        if x.dtype != attrs.dtype:
            return "the image is narrow"
        if attrs.groups > 1:
            return attrs.groups == attrs.inputs == attrs.outputs or "it has groups"
        problem, pixels = self.problems[0].merged(), product(self.outputs[0].shape[2:])
        if is_channels_last(x):
            return (len(problem.axes) == 1 and x.strides[1] == 1) or "the pixels are not evenly spaced"
        is_flat = problem.x.strides[-1] == 1 and problem.axes[-1].length == pixels
        is_cheap = is_flat or set(attrs.stride) != {1}  # then the few pixels that are read get copied
        return pixels == 1 or (is_cheap and pixels >= MANY_PIXELS) or "the planes are small or cut"

    def sums(self, x: Tensor, weight: Tensor) -> Tensor:
        attrs, (batch, _, *lengths), last = self.attrs, self.outputs[0].shape, is_channels_last(x.view)
        x, weight = Tensor(self.problems[0].first_taps).move_axis(0, 1), weight.astype(attrs.dtype)
        if attrs.groups > 1:
            return x * per_channel(weight, x.ndim)
        matrix = self.matrices(weight, self.phases[0], taps_first=False).reshape((attrs.outputs, -1))
        if not last and product(lengths) != 1:
            planes = x.reshape((batch, attrs.inputs, product(lengths)))
            return matmul(matrix, planes).reshape(self.outputs[0].shape)
        pixels = x.move_axis(1, -1).reshape((batch * product(lengths), attrs.inputs))
        return matmul(pixels, matrix.transpose()).reshape((batch, *lengths, attrs.outputs)).move_axis(-1, 1)


class OnePixel(Choice):
    """A transposed layer spreads a lone pixel over its window: a matrix product, with a column a tap."""

    family = "pointwise"

    def can_use(self) -> bool | str:
        attrs, x, (y,) = self.attrs, self.inputs[0], self.outputs
        is_whole = set(attrs.dilation) == {1} and not any(w.before for w in attrs.windows)
        is_spread = attrs.is_transposed and product(x.shape[2:]) == 1 and y.shape[2:] == attrs.size
        return (is_spread and is_whole and attrs.groups == 1) or "it needs one pixel to fill a whole window"

    def sums(self, x: Tensor, weight: Tensor) -> Tensor:
        (y,), attrs = self.outputs, self.attrs
        matrix = weight.astype(attrs.dtype).reshape((attrs.inputs, -1))
        return matmul(x.astype(attrs.dtype).reshape(x.shape[:2]), matrix).reshape(y.shape).dense(y.order)


class Overlap(Choice):
    """Few outputs would leave a tile idle. So a matrix product gives a plane for each tap, to be added up."""

    family = "overlap"

    def can_use(self) -> bool | str:
        attrs, taps = self.attrs, math.prod(self.attrs.size)
        if attrs.groups > 1 or taps == 1 or self.has_empty_sums:
            return "it needs one group, and a window that reaches every output"
        # With phases, the direct kernel passes over the image once for each.
        most_outputs, inputs_each = (7, 8) if attrs.is_transposed and max(attrs.stride) > 1 else (5, 16)
        if attrs.outputs > min(most_outputs, attrs.inputs // inputs_each):
            return "the direct form is faster"
        is_read = 2 * product(self.inputs[0].shape[2:]) <= 3 * product(self.problems[0].lengths[1:])
        is_small = attrs.outputs * taps <= MOST_PLANES * attrs.inputs
        return (is_read and is_small) or "the planes would be too many, or little of each be read"

    def sums(self, x: Tensor, weight: Tensor) -> Tensor:
        attrs, (y,), (batch, _, *lengths) = self.attrs, self.outputs, x.shape
        x, weight = x.astype(attrs.dtype), weight.astype(attrs.dtype)
        weights = [attrs.phase_weight(weight, phase).move_axis(3, -1) for phase in self.phases]
        matrix = concat([w.reshape((-1, attrs.inputs)) for w in weights], 0)
        pixels = x.reshape((batch, attrs.inputs, product(lengths)))
        planes = matmul(matrix, pixels).reshape((batch, matrix.shape[0], *lengths))
        first, prepared = 0, []
        for phase, w in zip(self.phases, weights, strict=True):
            count, repeats = int(w.size) // attrs.inputs, phase.repeats
            own = planes.narrow(1, first, count).reshape((batch, repeats, count // repeats, *lengths))
            prepared += [own.move_axis(0, 2), self._factors(w).reshape((repeats, attrs.outputs, 1, -1))]
            first += count
        step = Sums(attrs, self.phases, attrs.dtype, "sum of shifted planes", OverlapPlanner.add_to)
        return apply(step, [planes, None, None, None, *prepared], y.shape, attrs.dtype, y.order)

    def _factors(self, weights: Tensor) -> Tensor:
        """Return 1 for each plane, or infinity if its weights are not finite and would meet the padding.

        That leaves the plane as it is, since none of it is finite, and turns its padding into NaN.
        """
        if self.attrs.is_transposed or not self.problems[0].is_padded:
            return Tensor(View.of(np.ones(tuple(map(int, weights.shape[:-1])), weights.dtype)))
        check = reduce("sum", weights * 0, [weights.ndim - 1])
        factors: Tensor = where(isnan(check), math.inf, check + 1)
        return factors.dense()


class ByOutput(Choice):
    """Few outputs fill no vector, but their inputs do: each output sums a depthwise convolution."""

    family = "by_output"

    def can_use(self) -> bool | str:
        attrs, x, lanes = self.attrs, self.inputs[0], self.format.lanes(self.isa)
        if attrs.groups > 1 or attrs.is_transposed or self.has_empty_sums or x.ndim == 3:
            return "it needs one group, and an image or a volume that is not transposed"
        if x.strides[1] != 1 or x.dtype not in FLOATS:
            return "it needs floats with the channels last"
        is_few = attrs.outputs == 1 or (x.ndim == 5 and attrs.outputs * self.outputs[0].shape[-1] <= lanes)
        is_deep = attrs.inputs >= 2 * lanes
        return (is_few and is_deep and attrs.outputs <= MOST_PASSES) or "the direct form is faster"

    def sums(self, x: Tensor, weight: Tensor) -> Tensor:
        attrs, (batch, _, *lengths) = self.attrs, self.outputs[0].shape
        layer = replace(attrs, outputs=attrs.inputs, groups=attrs.inputs)
        filters = (weight.narrow(0, output, 1).move_axis(0, 1) for output in range(attrs.outputs))
        terms = (layer.record(x, each, None, lengths).move_axis(1, -1) for each in filters)
        planes = [reduce("sum", each, [-1]).reshape((batch, *lengths, 1)) for each in terms]
        return concat(planes, -1).move_axis(-1, 1)


class Direct(Choice):
    """Any layer of floats. Vectors lie along the output channels or the pixels, whichever wastes less."""

    def sums(self, x: Tensor, weight: Tensor) -> Tensor:
        weight = self.by_tap(weight if weight.dtype in FLOATS else weight.astype(self.attrs.dtype))
        if self.skips_padding(weight):  # channels-last is read in place, with no copy of its padding
            x = as_image(x.astype(self.attrs.dtype), self.attrs.dtype, channels_last=True)
            return self.direct(x, weight, self.planner(self.format, True))
        channels, pixels = self.planner(self.format, True), self.planner(self.format, False)
        if any(is_filter(each.merged(), pixels.lanes) for each in self.problems):  # no estimate may decide
            return self.direct(as_image(x, self.attrs.dtype), weight, pixels)
        as_it_is = not is_constant(weight) and not self.attrs.is_transposed  # along the pixels
        packing = PACKING_CYCLES * channels.depth * self.attrs.outputs if as_it_is else 0
        is_faster = channels.choose().cycles + packing < pixels.choose().cycles
        return self.direct(as_image(x, self.attrs.dtype), weight, channels if is_faster else pixels)


def implement(*kinds: type[Layer]) -> None:
    """Give some kinds of layer this list."""
    special = Narrow, Pointwise, OnePixel, Reordered, Depthwise, Winograd, Overlap, ByOutput
    for entry in (*special, Direct, Bytes):
        implements(*kinds)(entry)
