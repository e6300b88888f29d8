"""Transposed convolution, oneDNN's deconvolution.

The pixels of the result with one remainder of the stride are an ordinary convolution with some of the taps,
so no zeros are inserted into the image.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from jitkern.graph.function import public
from jitkern.graph.tensor import Tensor
from jitkern.primitives.conv.choices import implement
from jitkern.primitives.conv.layer import Layer, Phase, checked_attributes
from jitkern.primitives.shared.post import finish
from jitkern.primitives.shared.windows import Window, parse_windows, per_axis, window_attributes
from jitkern.reference import conv as reference
from jitkern.runtime.sizes import Dim, Shape
from jitkern.runtime.views import Array

MOST_PHASES = 8  # that are planned one by one; more are merged into loops


@dataclass(frozen=True)
class ConvTranspose(Layer):
    """A transposed convolution from `inputs` to `outputs` channels, for images of any size."""

    is_transposed: ClassVar[bool] = True
    output_padding: Any = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        extra = per_axis("output_padding", self.output_padding, len(self.size), 0)
        object.__setattr__(self, "output_padding", extra)

    def lengths(self, inputs: Shape) -> list[Dim]:
        """Return the spatial lengths of the result."""
        axes = zip(inputs, self.windows, self.output_padding, strict=True)
        return [(length - 1) * w.stride + (w.span - w.before - w.after + extra) for length, w, extra in axes]

    def reference(self, *arrays: Any) -> Array:
        x, weight, bias = arrays
        lengths = [int(length) for length in self.lengths(x.shape[2:])]
        sums = reference.conv_transpose(x, weight, self.windows, self.groups, lengths)
        return reference.with_bias(sums, bias)

    def phases(self, lengths: Shape) -> list[Phase]:
        windows, merge, phases = self.windows, math.prod(self.stride) > MOST_PHASES, []
        runs = [_runs(window, length, merge) for window, length in zip(windows, lengths, strict=True)]
        if tuple(sum(count for _, count in each) for each in runs) != self.stride:
            # Some pixels get no tap. So all first get a sum of nothing, which the other phases then replace.
            phases.append(Phase.whole((Window(1),) * len(windows), is_empty=True))
        for combination in itertools.product(*runs):
            starts, counts = zip(*combination, strict=True)
            phases.append(Phase(tuple(map(_phase_window, windows, starts)), starts, self.stride, counts))
        return phases

    def phase_weight(self, weight: Tensor, phase: Phase) -> Tensor:
        grouped = weight.reshape((self.groups, self.inputs // self.groups, *self.weight_shape[1:]))
        view = grouped.view.transpose((0, 2, 1, *range(3, grouped.ndim)))
        next_start = view.strides[3:]  # it uses the next taps
        for axis, taps in enumerate(map(_taps, self.windows, phase.starts), 3):
            view = view.narrow(axis, taps.start, len(taps), taps.step)
        stacked = view._replace(shape=(*phase.counts, *view.shape), strides=(*next_start, *view.strides))
        return Tensor(stacked).reshape((phase.repeats, *view.shape))

    def call(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, **named: Any) -> Any:
        return conv_transpose(
            x, weight, bias, output_padding=self.output_padding, **self.options(weight), **named
        )


def _runs(window: Window, length: Dim, merge: bool) -> list[tuple[int, int]]:
    """Return the starts that a tap reaches, as (first, number) of runs that differ only in their weights."""
    reached = {(tap * window.dilation - window.before) % window.stride for tap in range(window.size)}
    starts = sorted(start for start in reached if start < length)
    longer = int(length % window.stride)  # the starts before this have one more output

    def kind(place: int) -> object:
        start = starts[place]
        alike = start - place, start < longer, _phase_window(window, start), _taps(window, start)[0] - start
        return alike if merge else place

    runs = (list(run) for _, run in itertools.groupby(range(len(starts)), kind))
    return [(starts[run[0]], len(run)) for run in runs]


def _taps(window: Window, start: int) -> range:
    """Return the taps that reach the outputs `start`, `start + stride` and so on, the last tap first."""
    common = math.gcd(window.stride, window.dilation)
    step = window.stride // common
    # Solve `tap * dilation - before == start`, modulo the stride.
    first = (start + window.before) // common * pow(window.dilation // common, -1, step) % step
    return range(first, window.size, step)[::-1]


def _phase_window(window: Window, start: int) -> Window:
    taps = _taps(window, start)
    before = (taps[0] * window.dilation - start - window.before) // window.stride
    return Window(len(taps), 1, -taps.step * window.dilation // window.stride, before)


@public(static=["stride", "padding", "output_padding", "dilation", "groups", "post"])
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    residual: Tensor | None = None,
    post: Callable[[Any], Any] | None = None,
) -> Tensor:
    """Return `post(transposed convolution + bias + residual)`, for a weight of (C, out / groups, *window).

    `padding` is cut from the ends of the result, and `output_padding` is added to its far end. With "same",
    each length is multiplied by the stride. Otherwise as `conv`.
    """
    attributes = checked_attributes(ConvTranspose, x, weight, bias, groups)
    same = isinstance(padding, str) and padding == "same"
    windows = parse_windows(x, weight.shape[2:], stride, 0 if same else padding, dilation)
    extra = per_axis("output_padding", output_padding, len(windows), 0)
    if any(count >= max(w.stride, w.dilation) for count, w in zip(extra, windows, strict=True)):
        raise ValueError(f"output_padding must be less than the stride or the dilation, not {output_padding}")
    if same:
        extra = tuple(count + max(w.stride - w.span, 0) for count, w in zip(extra, windows, strict=True))
        windows = tuple(window.padded(max(window.span - window.stride, 0)) for window in windows)
    layer = ConvTranspose(**attributes, **window_attributes(windows), output_padding=extra)
    lengths = layer.lengths(x.shape[2:])
    if any(length < 1 for length in lengths):
        raise ValueError(
            f"padding {padding} leaves nothing of x of shape {x.shape} and weight of shape {weight.shape}"
        )
    return finish(layer.record(x, weight, bias, lengths), (x, weight, bias), residual, post)


implement(ConvTranspose)
