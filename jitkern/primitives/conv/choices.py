"""The list of `conv` and `conv_transpose`. Each entry prepares the weights, and records a step that sums."""

import math
from dataclasses import replace
from itertools import chain
from typing import ClassVar

import numpy as np

from jitkern import lazy
from jitkern.generators.brgemm import Format
from jitkern.generators.brgemm.narrow import ZERO_POINT
from jitkern.generators.conv import depthwise, strips
from jitkern.generators.conv.direct_plan import DirectPlanner, OverlapPlanner
from jitkern.generators.conv.problem import Problem, rounded
from jitkern.generators.conv.winograd_plan import WinogradPlanner, best_patch
from jitkern.graph.basic import reduce
from jitkern.graph.constant import Stored, stored
from jitkern.graph.primitive import implements
from jitkern.graph.tensor import Tensor, apply, current_graph, is_constant
from jitkern.primitives.binary import where
from jitkern.primitives.concat import concat
from jitkern.primitives.conv.base import Choice
from jitkern.primitives.conv.layer import Layer, as_image, per_channel
from jitkern.primitives.conv.sums import Sums
from jitkern.primitives.logic import isnan
from jitkern.primitives.matmul import matmul
from jitkern.primitives.pad import pad
from jitkern.primitives.products.narrow import (
    FEWEST_NARROW_OUTPUTS,
    LONGEST_QUANTIZED,
    PAIRS,
    QUADS,
    narrow_rows,
)
from jitkern.primitives.products.panels import pack_panels
from jitkern.primitives.shared.windows import image_order, is_channels_last
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import ceil_div, product
from jitkern.runtime.views import FLOATS, View

MANY_PIXELS = 48  # in a plane, to fill the vectors of a matrix product
FEWEST_VOLUME_COLUMNS = 12  # for strips of columns to be worth it in three dimensions
FEWEST_LANES = 6  # in use, for vectors along the channels to be worth it
FEWEST_INPUTS = 3  # in a group, for dot products to be worth it
EXACT_DEPTH = 2**24 // (255 * 128)  # the most products of bytes that float32 adds exactly
MOST_PLANES = 4  # for each input channel, which bounds the memory that they take
SUBGRID_CYCLES = 1.2  # to regroup an element of an image or of a result
PACKING_CYCLES = 0.4  # for each weight


class Depthwise(Choice):
    """One filter for each channel."""

    family = "depthwise"

    def can_use(self) -> bool | str:
        if self.has_empty_sums:
            return "some outputs have nothing to sum"
        x, stores_channels = self.inputs[0], self.problems[0].stores_channels
        is_thin = x.ndim == 3 or (x.ndim == 5 and x.shape[-1] < FEWEST_VOLUME_COLUMNS)
        if self.attrs.groups < FEWEST_LANES if stores_channels else is_thin:
            return "the direct kernel fills its vectors better"
        return next(filter(None, map(strips.reason_to_decline, self.problems)), True)

    def sums(self, x: Tensor, weight: Tensor) -> Tensor:
        order = (0, 2, 3, 1) if self.problems[0].stores_channels else None
        weight = weight.astype(self.attrs.dtype)
        filters = [self.matrices(weight, phase, taps_first=False).dense(order) for phase in self.phases]
        return self.record("depthwise convolution", depthwise.Depthwise.add_to, x, weight, None, *filters)


class Winograd(Choice):
    """Fewer products than the direct form, from transformed weights."""

    family = "winograd"

    @lazy.cached_property
    def model(self) -> Problem:
        """The problem to choose by, so that a length that is left open changes no bit."""
        return self.problems[0].rounded().merged()

    @lazy.cached_property
    def best(self) -> tuple[float, tuple[int, ...]]:
        """The estimated cycles of one phase, and the patch for all."""
        return best_patch(self.model, self.isa, self.attrs.dtype, is_constant(Tensor(self.inputs[1])))

    @property
    def applies(self) -> bool:
        """Whether the layer has the channels and the phases for it."""
        attrs, sizes = self.attrs, {tuple(w.size for w in phase.windows) for phase in self.phases}
        is_dense = attrs.groups == 1 and min(attrs.inputs, attrs.outputs) >= 8
        return is_dense and len(sizes) == 1 and not self.has_empty_sums

    def beats(self, format: Format) -> bool:
        """Tell whether it applies, and is faster than the direct kernel with this format."""
        return (
            self.applies
            and self.best[0] < 0.97 * DirectPlanner(self.model, self.isa, format, True).choose().cycles
        )

    def can_use(self) -> bool | str:
        if self.attrs.propagation == "forward" and not is_constant(Tensor(self.inputs[1])):
            return "the weight is not a constant"
        return self.beats(self.format) or "the direct form is faster"

    def sums(self, x: Tensor, weight: Tensor) -> Tensor:
        dtype, inputs, (_, patch) = self.attrs.dtype, self.attrs.inputs, self.best
        planner = WinogradPlanner(self.model, self.isa, dtype, patch)
        weight, prepared = self.by_tap(weight.astype(dtype)), []
        for phase in self.phases:
            matrices = self.matrices(weight, phase, taps_first=True)
            panels = pack_panels(matrices.move_axis(2, 3), self.format, planner.width)
            plain = panels.reshape((phase.repeats, planner.panels, -1, inputs * planner.width))
            prepared += [matmul(Tensor(View.of(planner.weight_matrix())), plain).dense(), plain]

        def launch(plan: Plan, problem: Problem, *weights: View) -> None:
            WinogradPlanner(problem.merged(), plan.isa, dtype, patch).launch(plan, *weights)

        title = f"Winograd convolution in patches of {'x'.join(map(str, patch))}"
        return self.record(title, launch, as_image(x, dtype), weight, None, *prepared)


class Subgrids(Choice):
    """A dilated layer is a batch of undilated ones, on the sub-grids of the image. Those suit Winograd."""

    family = "winograd"

    def _winograd(self, apart: tuple[int, ...]) -> Winograd:
        """Return the entry for the layer on channels-last sub-grids, whose pixels are so far `apart`."""
        (x, weight, _), (y,), axes = (
            self.inputs,
            self.outputs,
            list(zip(self.attrs.windows, apart, strict=True)),
        )
        x, y = (
            View.new(
                (n * math.prod(apart), c, *map(ceil_div, rest, apart)), y.dtype, image_order(y.ndim, True)
            )
            for n, c, *rest in (x.shape, y.shape)
        )
        dilation = tuple(w.dilation // step for w, step in axes)
        padding = tuple((w.before // step, w.after // step) for w, step in axes)
        return Winograd(
            replace(self.attrs, dilation=dilation, padding=padding), (x, weight, None), (y,), self.isa
        )

    @lazy.cached_property
    def undilated(self) -> Winograd:
        """The entry that computes the sub-grids."""
        return self._winograd(self.attrs.dilation)

    def can_use(self) -> bool | str:
        attrs, weight = self.attrs, Tensor(self.inputs[1])
        divides = all(
            w.stride == 1 and w.before % w.dilation == w.after % w.dilation == 0 for w in attrs.windows
        )
        if weight.ndim == 3 or max(attrs.dilation) == 1 or not divides or attrs.is_transposed:
            return "it needs an image, no stride, and a dilation that divides the padding"
        if not is_constant(weight) or not self.undilated.applies:
            return "it needs a constant weight, one group and enough channels"
        whole, grids = self._winograd((1,) * len(attrs.size)).model, self.undilated.model
        direct = DirectPlanner(whole, self.isa, self.format, True, self.skips_padding(weight)).choose().cycles
        cycles = self.undilated.best[0] + SUBGRID_CYCLES * int(grids.x.size + grids.outputs[0].size)
        # The two models have their batches rounded.
        batch, count = self.inputs[0].shape[0], math.prod(attrs.dilation)
        cycles *= rounded(batch) * count / rounded(batch * count)
        return cycles < 0.85 * direct or "the direct form is faster"

    def sums(self, x: Tensor, weight: Tensor) -> Tensor:
        (y,), apart, grids = self.outputs, self.attrs.dilation, self.undilated.inputs[0]
        extra = [(0, -int(length) % step) for length, step in zip(x.shape[2:], apart, strict=True)]
        x = pad(x, ((0, 0), (0, 0), *extra)) if any(map(any, extra)) else x
        x = x.reshape((*x.shape[:2], *chain(*zip(grids.shape[2:], apart, strict=True))))
        order = (0, *range(3, x.ndim, 2), *range(2, x.ndim, 2), 1)  # the images, sub-grids, pixels, channels
        x = x.transpose(order).reshape((grids.shape[0], *grids.shape[2:], grids.shape[1]))
        sums = self.undilated.sums(x.move_axis(-1, 1), weight).move_axis(1, -1)
        lengths = [length * step for length, step in zip(sums.shape[1:-1], apart, strict=True)]
        sums = sums.reshape((y.shape[0], *apart, *sums.shape[1:])).transpose(np.argsort(order).tolist())
        sums = sums.dense(image_order(sums.ndim, True)).reshape((*y.shape[:2], *lengths))
        for axis, length in enumerate(y.shape[2:], 2):
            sums = sums.narrow(axis, 0, length)
        return sums.dense(y.order)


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


class Direct(Choice):
    """Any layer of floats. Vectors lie along the output channels or the pixels, whichever wastes less."""

    def sums(self, x: Tensor, weight: Tensor) -> Tensor:
        weight = self.by_tap(weight if weight.dtype in FLOATS else weight.astype(self.attrs.dtype))
        if self.skips_padding(weight):  # channels-last is read in place, with no copy of its padding
            x = x.astype(self.attrs.dtype)
            x = x if x.view.strides[1] == 1 else x.dense(image_order(x.ndim, True))
            return self.direct(x, weight, self.planner(self.format, True))
        channels, pixels = self.planner(self.format, True), self.planner(self.format, False)
        as_it_is = not is_constant(weight) and not self.attrs.is_transposed  # along the pixels
        packing = PACKING_CYCLES * channels.depth * self.attrs.outputs if as_it_is else 0
        is_faster = channels.choose().cycles + packing < pixels.choose().cycles
        return self.direct(as_image(x, self.attrs.dtype), weight, channels if is_faster else pixels)


class DotProducts(Choice):
    """What the entries that use the CPU's dot products share."""

    def centred_bytes(
        self, x: Tensor, weight: Tensor, zero_point: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the int32 sums of an image less its zero point; and its scales, if floats were quantized."""
        order = image_order(x.ndim, is_channels_last(x.view))
        pixels = x.transpose(order)
        rows = pixels.reshape((x.shape[0], product(x.shape[1:])))
        values, *by_image = narrow_rows(rows, QUADS) if x.dtype != "uint8" else [rows]
        image = values.narrow(1, 0, rows.shape[1]).reshape(pixels.shape).transpose(np.argsort(order).tolist())
        if by_image:
            scales, zero = (each.reshape((x.shape[0], *[1] * (x.ndim - 1))) for each in by_image)
        else:
            scales, zero = None, Tensor(View.of(np.array(0 if x.dtype == "uint8" else ZERO_POINT, np.int32)))
            zero = zero if zero_point is None else zero + zero_point
        shift = per_channel(reduce("sum", weight, range(1, x.ndim), "int32"), x.ndim)
        return self.direct(image, weight, self.planner(QUADS, True), zero) - shift * zero, scales


class Narrow(DotProducts):
    """Floats by a bfloat16 or int8 weight, on the CPU's dot products. The image is rounded to match."""

    family = "narrow"
    dtypes = ("float32",)

    @lazy.cached_property
    def weight(self) -> Stored | None:
        """The weight as it is stored, if the dot products can use it."""
        (x, weight, _), attrs = self.inputs, self.attrs
        made = (y for node in current_graph().nodes for y in node.outputs if y.view.buffer is weight.buffer)
        tensor = Tensor(weight, base=next(made, None))
        found = Stored(tensor, None) if x.dtype == weight.dtype == "bfloat16" else stored(tensor)
        inputs = attrs.inputs // attrs.groups
        if found is None or found.scales is None:
            even = attrs.groups == 1 or inputs % 2 == 0  # or a pair would reach into the next group
            return found if found and found.values.dtype == "bfloat16" and self.isa.bf16 and even else None
        by_output = not attrs.is_transposed and found.scales.size == found.scales.shape[0]
        return found if self.isa.vnni and by_output and self.problems[0].depth <= LONGEST_QUANTIZED else None

    def can_use(self) -> bool | str:
        attrs = self.attrs
        if self.is_empty or self.inputs[0].dtype not in FLOATS or self.weight is None:
            return "the weight is not narrow, or the CPU lacks its dot product"
        if (
            attrs.outputs < FEWEST_NARROW_OUTPUTS * attrs.groups
            or attrs.inputs < FEWEST_INPUTS * attrs.groups
        ):
            return "there are too few channels"
        winograd = Winograd(attrs, self.inputs, self.outputs, self.isa)
        format = PAIRS if self.weight.scales is None else QUADS
        return not (is_constant(self.weight.values) and winograd.beats(format)) or "Winograd is faster"

    def sums(self, x: Tensor, weight: Tensor) -> Tensor:
        assert self.weight is not None
        values, scales = self.weight
        if scales is None:
            return self.direct(as_image(x, "float32"), values, self.planner(PAIRS, True))
        total, image_scales = self.centred_bytes(x, values)
        return total.astype("float32") * image_scales * per_channel(scales, x.ndim)


class Bytes(DotProducts):
    """uint8 or int8 by int8, exactly. Groups that would leave most of a dot product idle go as floats."""

    dtypes: ClassVar[tuple[str, ...]] = ("int32",)

    def can_use(self) -> bool | str:
        x, weight, _ = self.inputs
        signed = x.dtype == "int8" and not self.attrs.is_transposed
        return (weight.dtype == "int8" and (x.dtype == "uint8" or signed)) or "it needs bytes by int8"

    def sums(self, x: Tensor, weight: Tensor, zero_point: Tensor | None = None) -> Tensor:
        attrs, (y,) = self.attrs, self.outputs
        depth = attrs.inputs // attrs.groups * math.prod(attrs.size)
        is_thin = attrs.outputs < FEWEST_LANES * attrs.groups or attrs.inputs < FEWEST_INPUTS * attrs.groups
        if is_thin and depth <= EXACT_DEPTH:
            image = x.astype("float32") - (0 if zero_point is None else zero_point.astype("float32"))
            floats = [image, weight.astype("float32"), None]
            return apply(replace(attrs, dtype="float32"), floats, y.shape, "float32", y.order).astype(y.dtype)
        if x.dtype == "uint8" and zero_point is None:
            return self.direct(x, weight, self.planner(QUADS, True))
        return self.centred_bytes(x, weight, zero_point)[0]


def implement(*kinds: type[Layer]) -> None:
    """Give some kinds of layer this list."""
    for entry in (Narrow, Pointwise, Depthwise, Winograd, Subgrids, Overlap, Direct, Bytes):
        implements(*kinds)(entry)
