"""The entries that use the CPU's dot products of bfloat16 or bytes."""

import math
from dataclasses import replace
from typing import ClassVar

import numpy as np

from jitkern import lazy
from jitkern.generators.brgemm.narrow import ZERO_POINT
from jitkern.graph.basic import reduce
from jitkern.graph.constant import Stored, stored
from jitkern.graph.tensor import Tensor, apply, current_graph, is_constant
from jitkern.primitives.conv.base import FEWEST_LANES, Choice
from jitkern.primitives.conv.layer import as_image, per_channel
from jitkern.primitives.conv.winograd import Winograd
from jitkern.primitives.products.narrow import (
    FEWEST_NARROW_OUTPUTS,
    LONGEST_QUANTIZED,
    PAIRS,
    QUADS,
    narrow_rows,
)
from jitkern.primitives.shared.windows import image_order, is_channels_last
from jitkern.runtime.sizes import product
from jitkern.runtime.views import FLOATS, View

FEWEST_INPUTS = 3  # in a group, for dot products to be worth it
FEWEST_PRODUCTS = 10  # in a sum, likewise; and three times as many where dot products take several steps
EXACT_DEPTH = 2**24 // (255 * 128)  # the most products of bytes that float32 adds exactly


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
        is_thin |= depth < FEWEST_PRODUCTS * (1 if self.isa.vnni else 3)
        is_idle = min(attrs.inputs // attrs.groups, QUADS.group) * attrs.outputs < FEWEST_LANES * attrs.groups
        if (is_thin and depth <= EXACT_DEPTH) or (is_idle and depth <= LONGEST_QUANTIZED):
            dtype = "float32" if depth <= EXACT_DEPTH else "float64"
            image = x.astype(dtype) - (0 if zero_point is None else zero_point.astype(dtype))
            floats = [image, weight.astype(dtype), None]
            return apply(replace(attrs, dtype=dtype), floats, y.shape, dtype, y.order).astype(y.dtype)
        if x.dtype == "uint8" and zero_point is None:
            return self.direct(x, weight, self.planner(QUADS, True))
        return self.centred_bytes(x, weight, zero_point)[0]
