"""The taps that a tile needs: those that reach the image, and not only its padding, from one of its pixels.

Small images and wide dilations leave many that do not. If weights are finite, skipping them changes no sum.
An image that is read in place needs no padded copy either: a pixel of zeros stands for all of the padding.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import dropwhile

import numpy as np

from jitkern.generators.conv.blocks import dense_steps, table_row
from jitkern.generators.conv.problem import Axis, Problem
from jitkern.generators.kernel import Part, Passed
from jitkern.runtime.plan import Plan
from jitkern.runtime.views import Array, View
from jitkern.vector import Builder, Condition, Int, select

MOST_TAPS = 63  # each has a bit
MOST_PIXELS = 2**14  # in a table
TYPICAL_ROWS = 6  # of a tile


def _image_axes(problem: Problem) -> list[Axis]:
    """Return the axes from the first that has a window. Along the others, the pattern only repeats."""
    return list(dropwhile(lambda axis: axis.is_pointwise, problem.axes))


def _inside(axis: Axis) -> Array:
    """Return (outputs, taps) bools: which read the image."""
    places: Array = np.add.outer(np.arange(int(axis.outputs)) * axis.stride - int(axis.before), axis.taps)
    return (places >= 0) & (places < int(axis.length))


def reached_outputs(axis: Axis) -> list[tuple[int, int]]:
    """Return for each tap the first output at which it reads the image, and the one past the last."""
    return [(int(tap.argmax()), int(tap.argmax() + tap.sum())) for tap in _inside(axis).T]


def _needed(problem: Problem, rows: int) -> Array:
    """Return (pixels, taps) bools: what the tile needs that starts at each output pixel of an image."""
    inside: Array = np.ones((1, 1), bool)
    for axis in _image_axes(problem):
        inside = np.kron(inside, _inside(axis))
    needed: Array = np.any([np.roll(inside, -row, axis=0) for row in range(rows)], axis=0)
    return needed


def live_share(problem: Problem, rows: int = TYPICAL_ROWS) -> float:
    """Return the share of the products that skipping leaves. The image's lengths must not be open."""
    pixels = math.prod(axis.outputs for axis in _image_axes(problem))
    if not problem.is_padded or problem.taps > MOST_TAPS or pixels > MOST_PIXELS:
        return 1
    return float(_needed(problem, rows).mean())


@dataclass(frozen=True)
class LiveTaps(Part):
    """Finds them, for sums that run over the taps and then the channels."""

    dtype: str
    weight_sum: Passed
    table: Passed  # a bit for each tap, for the tile that starts at each pixel
    pixel_table: Passed  # the same for each pixel alone, which goes on into the next image
    zeros: Passed
    pixels: Passed
    steps: Passed  # pixels along each axis of an image
    tap_depth: Passed  # the products of one tap

    @classmethod
    def of(cls, plan: Plan, problem: Problem, rows: int, tap_depth: int, weight_sum: View) -> LiveTaps:
        """Plan it for tiles of so many pixels."""
        bits, own = (_needed(problem, count) @ (1 << np.arange(problem.taps)) for count in (rows, 1))
        arrays = bits, np.resize(own, len(own) + rows), np.zeros(tap_depth, weight_sum.dtype)
        table, pixel_table, zeros = map(plan.table, arrays)
        steps = dense_steps([int(axis.outputs) for axis in _image_axes(problem)], 1)
        return cls(weight_sum.dtype, weight_sum, table, pixel_table, zeros, len(bits), steps, tap_depth)

    def place(self, origin: Sequence[Int], pixel: Int) -> Int:
        """Return the number in its image of a block's pixel."""
        first = sum((at * step for at, step in zip(origin[::-1], self.steps[::-1], strict=False)), pixel)
        place: Int = first % self.pixels
        return place

    def is_inside(self, b: Builder, place: Int, tap: Int) -> Condition:
        """Tell whether a tap of the pixel at `place` reads the image."""
        return (table_row(b, self.pixel_table, place, 1)[0] >> tap).has_bit(0)

    @contextmanager
    def spans(self, b: Builder, place: Int, start: Int, end: Int) -> Iterator[list[Int]]:
        """Loop over the taps that a tile needs. Yield each, with its products between `start` and `end`."""
        (bits,), tap = table_row(b, self.table, place, 1), b.var(start // self.tap_depth)
        is_finite = (b.load(self.weight_sum, self.dtype, lanes=1) * 0 == 0).all()
        needed = select(is_finite, bits, -1)
        with b.loop(tap * self.tap_depth, end, self.tap_depth) as at:
            with b.if_((needed >> tap).has_bit(0)):
                yield [tap, at.max(start), (at + self.tap_depth).min(end)]
            tap.set(tap + 1)
