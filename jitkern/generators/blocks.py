"""Strided copies whose work items are blocks: a range of positions on every axis."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

from jitkern.generators.kernel import Kernel, Passed
from jitkern.generators.walk import Run, walk
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import Dim, ceil_div, product
from jitkern.runtime.views import View
from jitkern.vector import Builder, Int

BLOCK_BYTES = 1 << 17  # that a copy writes in one work item, roughly
STREAM_BYTES = 12 << 20  # from which the target of a copy would leave the caches unread anyway
BYTES_PER_NANOSECOND = 60  # that a copy writes


class Axis(NamedTuple):
    """One loop, with each array's stride in bytes."""

    extent: Dim
    strides: tuple[Dim, ...]


class Span(NamedTuple):
    """The part of an axis that one work item covers."""

    start: Int
    stop: Int
    extent: Int
    strides: Sequence[Int]


def merged_axes(views: Sequence[View], order: Sequence[int]) -> list[Axis]:
    """Return loops over the axes in `order`, with neighbours joined where every view allows."""
    merged: list[Axis] = []
    for index in order:
        extent, strides = views[0].shape[index], tuple(view.byte_strides[index] for view in views)
        if extent != 1:
            joins = merged and merged[-1].strides == tuple(extent * stride for stride in strides)
            merged.append(Axis(extent * merged.pop().extent if joins else extent, strides))
    return merged


def blocked(axes: Sequence[Axis], *lengths: int) -> Passed:
    """Return each axis with the length and the number of its blocks. `lengths` are for the last axes."""
    padded = [*[1] * len(axes), *lengths][-len(axes) :]
    return tuple((axis, n, ceil_div(axis.extent, n)) for axis, n in zip(axes, padded, strict=True))


@dataclass(frozen=True)
class BlockCopy(Kernel):
    """A copy that is ready to join a plan. The target is the first of the arrays."""

    arrays: Passed
    blocks: Passed  # from `blocked`
    stream: bool  # whether whole cache lines of the target bypass the cache

    def copy_block(self, b: Builder, block: list[Span]) -> None:
        """Emit the work of one item."""
        raise NotImplementedError

    def written_bytes(self) -> Dim:
        """Return the size of a plain copy that would take as long."""
        target: View = self.arrays[0]
        return target.size * target.itemsize

    def lower(self, plan: Plan) -> None:
        """Add the copy to a plan."""
        items = product(count for *_, count in self.blocks)
        self.launch(plan, work=items, cost=self.written_bytes() // BYTES_PER_NANOSECOND)

    def emit(self, b: Builder) -> None:
        with b.loop(b.begin, b.end) as item:
            block: list[Span] = []
            for place, (axis, length, count) in reversed(list(enumerate(self.blocks))):
                item, index = item.divmod(count) if place else (item, item)
                start = index * length
                block.insert(0, Span(start, (start + length).min(axis.extent), *axis))
            self.copy_block(b, block)
        if self.stream:
            b.fence()

    def walk(self, b: Builder, block: Sequence[Span], axes: int) -> AbstractContextManager[Sequence[Int]]:
        """Loop over the last few of these spans, with each array's address. The others are one thick."""
        corner = [sum((x.start * x.strides[i] for x in block), base) for i, base in enumerate(self.arrays)]
        return walk(b, [Run(span.stop - span.start, span.strides) for span in block[-axes:]], corner)
