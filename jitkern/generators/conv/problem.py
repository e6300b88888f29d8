"""A convolution as the kernels see it: the batch is one more axis, and axes that can be one are merged."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from jitkern.generators.brgemm import Output
from jitkern.generators.formula import Formula
from jitkern.runtime.sizes import Dim, Size, now
from jitkern.runtime.views import View


class Sliding(Protocol):
    """How a window moves along one axis. A negative `before` skips the start of the image."""

    @property
    def size(self) -> int: ...
    @property
    def stride(self) -> int: ...
    @property
    def dilation(self) -> int: ...
    @property
    def before(self) -> int: ...


class Axis(NamedTuple):
    """One axis: the lengths of the image and of the result, and the window."""

    length: Dim
    outputs: Dim
    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0

    @property
    def span(self) -> int:
        """The positions from the first tap to the last."""
        return (self.size - 1) * self.dilation + 1

    @property
    def is_padded(self) -> bool:
        """Whether some window reaches outside the image."""
        return self.before > 0 or (self.outputs - 1) * self.stride + self.span - self.before > self.length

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
        windows: Sequence[Sliding],
        groups: int,
        formula: Formula | None = None,
    ) -> Problem:
        """Describe a convolution of images of shape (N, C, *spatial)."""
        axes = [Axis(x.shape[0], x.shape[0])]
        for length, count, w in zip(x.shape[2:], outputs[0].shape[2:], windows, strict=True):
            if len(windows) > 1:  # only a sequence's length may stay open
                length, count = int(length), int(count)
            axes.append(Axis(length, count, w.size, w.stride, w.dilation, w.before))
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

    @property
    def pads_by_image(self) -> bool:
        """Whether images differ in their padding. The first axis then stays the batch."""
        return self.zero is not None and self.zero.size != 1 and any(axis.is_padded for axis in self.axes)

    @property
    def group_inputs(self) -> int:
        """The input channels in a group."""
        return int(self.x.shape[0]) // self.groups

    @property
    def group_outputs(self) -> int:
        """The output channels in a group."""
        return int(self.outputs[0].shape[0]) // self.groups

    @property
    def taps(self) -> int:
        """The positions in a window."""
        return math.prod(axis.size for axis in self.axes)

    @property
    def depth(self) -> int:
        """The products in each sum."""
        return self.group_inputs * self.taps

    @property
    def lane_axis(self) -> int:
        """The axis of the result along which vectors are stored: 0 for the channels, or -1."""
        return 0 if has_adjacent_channels(self.outputs[0]) else -1

    @property
    def output(self) -> Output:
        """The epilogue and the store."""
        y, *operands = self.outputs
        return Output.of(y, (self.formula, operands) if self.formula else None, self.lane_axis)

    def can_finish(self, total: str) -> bool:
        """Tell whether sums of dtype `total` can go through the epilogue to the result."""
        y, *operands = self.outputs
        if self.lane_axis == -1 and y.strides[-1] != 1:  # a vector is finished first, and then spread out
            if any(varies for _, varies in self.output.operands):
                return False
            y = y._replace(strides=(*y.strides[:-1], 1))
        return self.formula is None or Output.accepts(total, y, (self.formula, operands), self.lane_axis)


def has_adjacent_channels(view: View) -> bool:
    """Tell whether a vector can be loaded along the channels, which are the first axis."""
    return view.shape[0] != 1 and view.strides[0] == 1


def is_open(length: Dim) -> bool:
    """Tell whether a length is only known at run time."""
    return isinstance(length, Size) and not length.pinned


def typical(length: Dim) -> int:
    """Return a length to plan for. For an open one, the plan then serves only lengths of its magnitude."""
    if not is_open(length):
        return now(length)
    bound = 4
    while length > bound and bound < 2**16:
        bound *= 4
    return bound
