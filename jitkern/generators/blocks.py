"""Strided loop nests whose work items are blocks: a range of positions on every axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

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
    strides: list[Int]


def merged_axes(views: Sequence[View], order: Sequence[int]) -> list[Axis]:
    """Return loops over the axes in `order`, with neighbours joined where every view allows."""
    merged: list[Axis] = []
    for index in order:
        extent, strides = views[0].shape[index], tuple(view.byte_strides[index] for view in views)
        if extent != 1:
            joins = merged and merged[-1].strides == tuple(extent * stride for stride in strides)
            merged.append(Axis(extent * merged.pop().extent if joins else extent, strides))
    return merged


def block_arguments(axes: Sequence[Axis], lengths: Sequence[int]) -> tuple[list[Dim], Dim]:
    """Return the arguments that `spans` reads, and the number of work items.

    `lengths` are the block's on the last axes. On the others it has one position.
    """
    arguments: list[Dim] = []
    counts = []
    for axis, length in zip(axes, [*[1] * len(axes), *lengths][-len(axes) :], strict=True):
        counts.append(ceil_div(axis.extent, length))
        arguments += [axis.extent, length, counts[-1], *axis.strides]
    return arguments, product(counts)


def spans(b: Builder, item: Int, first_argument: int, axes: int, arrays: int) -> list[Span]:
    """Return what a work item covers of each axis."""
    found = []
    for axis in reversed(range(axes)):
        first = first_argument + axis * (3 + arrays)
        extent, length, count, *strides = (b.arg(first + field) for field in range(3 + arrays))
        item, index = item.divmod(count) if axis else (item, item)
        start = index * length
        found.append(Span(start, (start + length).min(extent), extent, strides))
    return found[::-1]


def corner(pointers: Sequence[Int], block: Sequence[Span]) -> list[Int]:
    """Return the pointers, moved to the start of these spans."""
    return [sum((span.start * span.strides[i] for span in block), base) for i, base in enumerate(pointers)]


def walk(
    b: Builder, pointers: Sequence[Int], block: Sequence[Span], body: Callable[[Sequence[Int]], None]
) -> None:
    """Emit `body(pointers)` for every position of these spans, given the pointers at their start."""
    if not block:
        body(pointers)
        return
    span, moving = block[0], [b.var(pointer) for pointer in pointers]
    with b.loop(span.stop - span.start, 0, -1):
        walk(b, moving, block[1:], body)
        for pointer, stride in zip(moving, span.strides, strict=True):
            pointer.set(pointer + stride)
