"""A convolution as the kernels see it: the batch is one more axis, and axes that can be one are merged."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jitkern.generators.brgemm import Output
from jitkern.generators.formula import Formula
from jitkern.generators.kernel import Part, Passed
from jitkern.runtime.sizes import Dim, Size, ceil_div, larger, now
from jitkern.runtime.views import FLOATS, View


@dataclass(frozen=True)
class Axis(Part):
    """The lengths of the image and of the result along one axis, and the window."""

    length: Passed
    outputs: Passed
    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: Passed = 0  # the padding; if negative, it skips the start of the image

    @property
    def span(self) -> int:
        """The positions from the first tap to the last."""
        return (self.size - 1) * self.dilation + 1

    @property
    def taps(self) -> range:
        """The position of each tap, from the first."""
        return range(0, self.span, self.dilation)

    @property
    def end(self) -> Passed:
        """The position in the image just past the last window."""
        return (self.outputs - 1) * self.stride + self.span - self.before

    @property
    def is_padded(self) -> bool:
        """Whether some window reaches outside the image."""
        return bool(self.before > 0 or self.end > self.length)

    @property
    def is_pointwise(self) -> bool:
        """Whether each output reads only the input at its own position."""
        return (self.size, self.stride, self.before) == (1, 1, 0) and self.length == self.outputs


class Problem(NamedTuple):
    """Views of shape (channels, *axes). `outputs` are the result and then the operands of the epilogue."""

    x: View
    outputs: tuple[View, ...]
    axes: tuple[Axis, ...]
    groups: int
    formula: Formula | None
    zero: View | None = None  # the int32 that pads bytes, if not 0: a single one, or one for each image

    @classmethod
    def of(
        cls,
        x: View,
        outputs: Sequence[View],
        windows: Sequence[Sequence[int]],
        groups: int,
        formula: Formula | None = None,
    ) -> Problem:
        """Describe images of (N, C, *spatial). Windows start with the size, stride, dilation and padding."""
        axes = [Axis(x.shape[0], x.shape[0])]
        for length, count, window in zip(x.shape[2:], outputs[0].shape[2:], windows, strict=True):
            if len(windows) > 1:  # only a sequence's length may stay open
                length, count = int(length), int(count)
            axes.append(Axis(length, count, *window[:4]))
        x, *views = (view.transpose((1, 0, *range(2, view.ndim))) for view in (x, *outputs))
        return cls(x, tuple(views), tuple(axes), groups, formula)

    def merged(self) -> Problem:
        """Return the same work over as few axes as possible."""
        views = (self.x, *self.outputs)
        kept = [i for i, axis in enumerate(self.axes) if not (axis.is_pointwise and axis.outputs == 1)]
        axes: list[Axis] = []
        strides: list[list[Dim]] = []
        for index in kept or [len(self.axes) - 1]:
            axis, steps = self.axes[index], [view.strides[index + 1] for view in views]
            plain = len(axes) > self.pads_by_image and axis.is_pointwise and axes[-1].is_pointwise
            if plain and strides[-1] == [step * axis.length for step in steps]:
                length = axes.pop().length * axis.length
                axis = Axis(length, length)
                strides.pop()
            axes.append(axis)
            strides.append(steps)
        shapes = [[axis.length for axis in axes], *[[axis.outputs for axis in axes]] * len(self.outputs)]
        x, *outputs = (
            view._replace(shape=(view.shape[0], *shape), strides=(view.strides[0], *steps))
            for view, shape, *steps in zip(views, shapes, *strides, strict=True)
        )
        return self._replace(x=x, outputs=tuple(outputs), axes=tuple(axes))

    def subgrids(self) -> list[Problem]:
        """Return the same work with no dilation on the axes that have no stride. No length may be open.

        Such an axis becomes two: pixels a dilation apart, and then as many sub-grids as are equally long.
        """
        index = next(
            (i for i, a in enumerate(self.axes) if a.size > 1 and a.dilation > 1 and a.stride == 1), None
        )
        if index is None:
            return [self]
        axis, problems = self.axes[index], []
        apart = axis.dilation
        changes = {0, *(int(n % apart) for n in (axis.outputs, axis.before, axis.length + axis.before))}
        cuts = sorted({min(cut, axis.outputs) for cut in (*changes, apart)})
        for first, end in itertools.pairwise(cuts):
            skipped, start = divmod(first - axis.before, apart)
            x = _split(self.x, index + 1, start, apart, end - first)
            outputs = tuple(_split(y, index + 1, first, apart, end - first) for y in self.outputs)
            own = Axis(x.shape[index + 1], outputs[0].shape[index + 1], axis.size, before=-skipped)
            axes = (*self.axes[:index], own, Axis(end - first, end - first), *self.axes[index + 1 :])
            problems += self._replace(x=x, outputs=outputs, axes=axes).subgrids()
        return problems

    def rounded(self, channels_last: bool = False) -> Problem:
        """Return a dense problem that stands for all whose batch and sequence length are about the same."""
        axes = list(self.axes)
        for index, axis in enumerate(axes if len(axes) == 2 else axes[:1]):
            outputs = rounded(axis.outputs)
            axes[index] = replace(axis, length=outputs * axis.stride, outputs=outputs)
        shapes = (self.x, [axis.length for axis in axes]), (self.outputs[0], [axis.outputs for axis in axes])
        last = (*range(1, len(axes) + 1), 0) if channels_last else None
        x, y = (View.new((int(v.shape[0]), *shape), v.dtype, last or v.order) for v, shape in shapes)
        return Problem(x, (y,), tuple(axes), self.groups, None)

    @property
    def lengths(self) -> tuple[Dim, ...]:
        """The length of the result on each axis."""
        return tuple(axis.outputs for axis in self.axes)

    @property
    def is_padded(self) -> bool:
        """Whether some window reaches outside the image."""
        return any(axis.is_padded for axis in self.axes)

    @property
    def first_taps(self) -> View:
        """The pixel that each output reads first, if there is no padding."""
        view = self.x
        for index, axis in enumerate(self.axes, 1):
            view = view.narrow(index, -axis.before, axis.outputs, axis.stride)
        return view

    @property
    def pads_by_image(self) -> bool:
        """Whether images differ in their padding. The first axis then stays the batch."""
        return self.zero is not None and self.zero.size != 1 and self.is_padded

    @property
    def group_inputs(self) -> int:
        """The input channels in a group."""
        return int(self.x.shape[0]) // self.groups

    @property
    def group_outputs(self) -> int:
        """The output channels in a group."""
        return int(self.outputs[0].shape[0]) // self.groups

    @property
    def is_depthwise(self) -> bool:
        """Whether each channel is a group."""
        return self.group_inputs == self.group_outputs == 1

    @property
    def taps(self) -> int:
        """The positions in a window."""
        return math.prod(axis.size for axis in self.axes)

    @property
    def depth(self) -> int:
        """The products in each sum."""
        return self.group_inputs * self.taps

    @property
    def stores_channels(self) -> bool:
        """Whether vectors of the result lie along its channels, and not along its last axis."""
        return has_adjacent_channels(self.outputs[0])

    @property
    def output(self) -> Output:
        """The epilogue and the store."""
        (y, *operands), axis = self.outputs, 0 if self.stores_channels else -1
        return Output.of(y, (self.formula, operands) if self.formula else None, axis)

    def can_finish(self, total: str) -> bool:
        """Tell whether sums of dtype `total` can go through the epilogue to the result."""
        (y, *operands), axis = self.outputs, 0 if self.stores_channels else -1
        if y.strides[axis] != 1:  # a vector is finished first, and then spread out
            if any(varies for _, varies in self.output.operands):
                return False
            y = y._replace(strides=(*y.strides[:-1], 1))
        return self.formula is None or Output.accepts(total, y, (self.formula, operands), axis)


def _split(view: View, axis: int, first: int, apart: int, count: int) -> View:
    """Take every `apart`-th element of an axis, and add an axis after it of `count` neighbours."""
    (length, *shape), (step, *strides) = view.shape[axis:], view.strides[axis:]
    return view._replace(
        shape=(*view.shape[:axis], ceil_div(length - first, apart), count, *shape),
        strides=(*view.strides[:axis], step * apart, step, *strides),
        offset=view.offset + first * step,
    )


def has_adjacent_channels(view: View) -> bool:
    """Tell whether a vector can be loaded along the channels, which are the first axis."""
    return view.shape[0] != 1 and view.strides[0] == 1


def is_known_finite(weights: View) -> bool:
    """Tell whether weights or their sum are constant and finite, so that no code need allow for the rest."""
    data, is_fixed = weights.buffer.data, weights.buffer.recipe is not None and weights.dtype in FLOATS
    return is_fixed and data is not None and bool(np.isfinite(data.view(weights.dtype)).all())


def is_open(length: Dim) -> bool:
    """Tell whether a length is only known at run time."""
    return isinstance(length, Size) and not length.pinned


def rounded(length: Dim) -> int:
    """Return a length's magnitude, for choices that change a result's bits but leave the length open."""
    bound = 1
    while length > bound and bound < 2**16:
        bound *= 4
    return bound


def typical(length: Dim) -> int:
    """Return a length to plan for, in choices of speed alone."""
    return rounded(larger(length, 2)) if is_open(length) else now(length)
