"""Which positions of an axis each output combines, and the tables that tell a kernel so."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jitkern.generators.kernel import Part, Passed
from jitkern.generators.taps.columns import Flat
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import ceil_div
from jitkern.runtime.views import Array

OUTSIDE = -(2**63)  # in place of the offset of a row that lies in the padding


class Taps(NamedTuple):
    """Output i combines the inputs `first[i] + t * dilation` for t below `size`, where those exist.

    `weights` has a row for each output: one factor for its total, or one for each tap, where 0 leaves it out.
    """

    first: Array
    size: int = 1
    dilation: int = 1
    weights: Array | None = None

    @property
    def positions(self) -> Array:
        """The inputs of each output."""
        return self.first[:, None] + np.arange(self.size) * self.dilation

    @property
    def tap_weights(self) -> Array:
        """The factor of every tap."""
        return np.broadcast_to(1.0 if self.weights is None else self.weights, (len(self.first), self.size))

    def transposed(self, length: int) -> "Taps":
        """Return the taps that take a weighted sum's gradient back to its `length` inputs. No dilation."""
        inputs = np.arange(length)
        first = np.searchsorted(self.first + self.size, inputs, side="right")
        stop = np.searchsorted(self.first, inputs, side="right")
        outputs = first[:, None] + np.arange(max((stop - first).max(), 1))
        used = outputs < stop[:, None]
        outputs = np.where(used, outputs, 0)
        taps = np.where(used, inputs[:, None] - self.first[outputs], 0)
        return Taps(first, used.shape[1], 1, np.where(used, self.tap_weights[outputs, taps], 0.0))


def window_taps(count: int, length: int, size: int, stride: int, dilation: int, before: int) -> Taps:
    """Return the taps of `count` sliding windows, without those that are too many to lie in the image."""
    first = np.arange(count) * stride - before
    kept = min(size, ceil_div(length, dilation))
    return Taps(first + np.clip(-(first // dilation), 0, size - kept) * dilation, kept, dilation)


def row_tables(
    axes: Sequence[Taps], lengths: Sequence[int], strides: Sequence[int]
) -> tuple[Array, Array | None]:
    """Merge the axes above a row. Return, for each output row, the offsets of its rows and their weights."""

    def outer(operation: np.ufunc, slower: Array, faster: Array) -> Array:
        merged: Array = operation(slower[:, None, :, None], faster[None, :, None, :])
        return merged.reshape(len(slower) * len(faster), -1)

    per_tap = any(taps.weights is not None and taps.weights.shape[1] > 1 for taps in axes)
    offsets, inside, weights = np.zeros((1, 1), np.int64), np.ones((1, 1), bool), np.ones((1, 1))
    for taps, length, stride in zip(axes, lengths, strides, strict=True):
        positions, factors = taps.positions, taps.tap_weights
        offsets = outer(np.add, offsets, positions * stride)
        inside = outer(np.logical_and, inside, (positions >= 0) & (positions < length) & (factors != 0))
        weights = outer(np.multiply, weights, factors if per_tap else factors[:, :1])
    weighted = any(taps.weights is not None for taps in axes)
    return np.where(inside, offsets, OUTSIDE), weights if weighted else None


@dataclass(frozen=True)
class ColumnSteps(Part):
    """The steps that make a group of output rows from as many staged ones. Distances count elements."""

    gap: Passed  # before the first staged row; it and the space between rows stand for the padding
    pitch: Passed  # from one staged row to the next
    group: Passed
    lanes_hold: str  # the "channels" of a pixel, the "taps" of one output, or neighbouring "outputs"
    advance: Passed  # the outputs that a step makes
    count: Passed
    starts: Flat  # where each step's first tap begins
    picks: Flat | None = None  # the element after that start for each lane, unless they are in order
    vectors: int = 1  # from which they pick
    shares_loads: bool = False  # whether those vectors hold all the taps, and not only the first


def column_steps(
    plan: Plan, taps: Taps, length: int, channels: int, size: int
) -> tuple[ColumnSteps, Array | None]:
    """Plan the last axis, for numbers of `size` bytes. Lanes hold whatever fills them best.

    The second result has the weights, by step, tap and, where lanes hold outputs, lane.
    """

    def steps(group: int, lanes_hold: str, advance: int, starts: Array) -> ColumnSteps:
        return ColumnSteps(
            gap, pitch, group, lanes_hold, advance, len(starts), Flat.table(plan, starts, "int64")
        )

    lanes = plan.isa.vector_bytes // size
    overhang = int(taps.first.max()) + (taps.size - 1) * taps.dilation + 1 - length
    gap = max(-int(taps.first.min()), overhang, 0) * channels
    pitch, outputs = length * channels + gap, len(taps.first) * channels
    group = max(min(2 * lanes // pitch, lanes // outputs), 1)
    if group == 1:
        pitch += -pitch % lanes
    gap += -gap % lanes
    if channels >= lanes:
        return steps(1, "channels", channels, taps.first * channels), taps.weights

    row = (taps.first[:, None] * channels + np.arange(channels)).ravel()
    sources = (np.arange(group)[:, None] * pitch + row).ravel()
    reach = (taps.size - 1) * taps.dilation * channels
    spare = reach if reach <= lanes // 4 else 0  # a few lanes are worth giving up, to share loads
    for advance in range(lanes, 0, -1):  # as many outputs as two vectors hold the sources of
        elements = np.arange(0, len(sources), advance)[:, None] + np.arange(lanes).clip(max=advance - 1)
        elements = elements.clip(max=len(sources) - 1)
        starts = sources[elements].min(axis=1)
        picks = sources[elements] - starts[:, None]
        if picks.max() + spare < 2 * lanes:
            break
    alike = taps.dilation == channels == 1 and (taps.weights is None or taps.weights.shape[1] == 1)
    if alike and taps.size / min(advance, len(sources)) > taps.size / lanes + 4:
        return steps(1, "taps", 1, taps.first), taps.weights
    weights = None if taps.weights is None else taps.weights[elements % outputs // channels].swapaxes(1, 2)
    found = steps(group, "outputs", advance, starts)
    if not np.array_equal(picks, elements - elements[:, :1]):
        table, vectors = Flat.table(plan, picks, f"int{8 * size}"), int(picks.max() + spare) // lanes + 1
        found = replace(
            found, picks=table, vectors=vectors, shares_loads=bool(picks.max() + reach < vectors * lanes)
        )
    return found, weights
