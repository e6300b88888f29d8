"""Orders the axes of a loop nest for memory, and merges those that step as one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jitkern.runtime.sizes import Dim, now, product
from jitkern.runtime.views import View


class Axis(NamedTuple):
    """One loop."""

    size: Dim
    strides: tuple[Dim, ...]  # of each view, in elements
    reduced: bool


def memory_order(views: Sequence[View]) -> list[int]:
    """Return the axes from slowest to fastest. Earlier views have the first say."""
    shape = views[0].shape
    steps = [[abs(now(stride)) for stride in view.strides] for view in views]
    order: list[int] = []
    for axis in (axis for axis in range(len(shape)) if shape[axis] != 1):
        position = len(order)
        for earlier in reversed(range(len(order))):
            pairs = ((step[order[earlier]], step[axis]) for step in steps)
            slower = next((mine > theirs for theirs, mine in pairs if mine and theirs), None)
            if slower is False:
                break
            if slower:
                position = earlier
        order.insert(position, axis)
    return order


def loops(views: Sequence[View], order: Sequence[int], reduced: Sequence[int]) -> list[Axis]:
    """Return as few loops as cover the axes in `order`. Kept axes merge with kept ones only."""
    axes: list[Axis] = []
    for index in order:
        axis = Axis(views[0].shape[index], tuple(view.strides[index] for view in views), index in reduced)
        if axes and axes[-1].reduced == axis.reduced and _continues(axes[-1], axis):
            axis = axis._replace(size=axes.pop().size * axis.size)
        axes.append(axis)
    return axes


def _continues(slow: Axis, fast: Axis) -> bool:
    return all(long == short * fast.size for long, short in zip(slow.strides, fast.strides, strict=True))


def elements(axes: Sequence[Axis]) -> Dim:
    """Return how many positions the loops visit."""
    return product(axis.size for axis in axes)
