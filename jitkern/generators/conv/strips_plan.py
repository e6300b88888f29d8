"""Chooses the memory order, the strips and the bands of a depthwise layer.

These set the order of a gradient's sums, so the length of a sequence only counts roughly.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TypeVar

from jitkern.generators.conv.blocks import Grid, Shape, evenly
from jitkern.generators.conv.direct_plan import is_filter
from jitkern.generators.conv.move import Strided
from jitkern.generators.conv.problem import Axis, Problem, has_adjacent_channels, rounded
from jitkern.generators.conv.strips import Extent, Strips
from jitkern.runtime import host
from jitkern.runtime.sizes import ceil_div, product, round_up
from jitkern.runtime.views import CACHE_LINE, FLOATS, ITEMSIZES
from jitkern.x86 import Isa

HEIGHTS = (1, 2, 3, 4, 6, 7, 10, 14)  # of a strip. The last also bounds the rows of the image that it passes
MOST_ABREAST = 4
MOST_ROWS, MOST_COLUMNS = 32, 5  # of a slice
MOST_OUTPUTS = 21  # of strips abreast that share their loads
SPARE_REGISTERS = 3
BAND_WEIGHTS = 2304  # channels times taps
CROWDED_ROWS = 9  # that one set of the cache holds, beside the result
# Where vectors lie along the columns:
MOST_STRIDE = 4
LONGEST_ROW = 2**29  # so that the number of a column fits a lane
BAND_VECTORS = 512
SHORT_SEQUENCE = 256  # up to which ragged tiles cost what a filter gains by sharing its loads
# Where they lie along the channels:
BAND_COLUMNS = 128
BAND_OUTPUTS = 4096  # vectors
# Cycles:
OUTPUT = 3  # for a vector of outputs, apart from its products
REORDER = 5  # to transpose a vector
SEQUENCE = 200  # to start on one channel of a sequence

T = TypeVar("T")


def reason_to_decline(problem: Problem) -> str | None:
    """Return why strips do not suit a problem whose axes have not been merged, if there is a reason."""
    x, y = problem.x, problem.outputs[0]
    if not problem.is_depthwise:
        return "it needs one input and one output channel in each group"
    if problem.stores_channels:
        suits = has_adjacent_channels(x)
    else:
        suits = x.strides[-1] == y.strides[-1] == 1 and takes_columns(problem)
    return None if suits and x.dtype in FLOATS else "the memory order or the stride does not suit it"


def takes_columns(problem: Problem) -> bool:
    """Tell whether vectors can lie along the columns."""
    axis = problem.axes[-1]
    return axis.stride <= MOST_STRIDE and all(n < LONGEST_ROW for n in (axis.length, axis.end, axis.before))


def _is_large(problem: Problem) -> bool:
    """Tell whether the images come from memory, and not from a cache."""
    return bool((problem.x.size + problem.outputs[0].size) * problem.x.itemsize > host.cache_sizes().l3 // 4)


def gains_by_reordering(problem: Problem, isa: Isa, dtype: str, is_gradient: bool = False) -> bool:
    """Tell whether a depthwise layer fills its vectors so much better in the other memory order."""
    if not problem.is_depthwise or problem.groups == 1 or product(problem.lengths[1:]) == 1:
        return False  # such a result is in both orders
    lanes, reorder = isa.vector_bytes // ITEMSIZES[dtype], float(REORDER)
    width, cycles = problem.lengths[-1], problem.taps / 2 + OUTPUT
    by_channels = cycles * round_up(problem.groups, lanes) / problem.groups
    if len(problem.axes) == 2:  # a sequence has no rows to share loads
        is_long = rounded(width) > SHORT_SEQUENCE and not (is_gradient or problem.stores_channels)
        shares = is_long and is_filter(problem, lanes)  # but taps that are a vector apart may
        lone_taps = max(2 * lanes - problem.taps, 0) if shares else problem.taps
        by_columns = cycles + 0.7 * lone_taps + SEQUENCE * lanes / rounded(width)
    else:
        by_columns = cycles * round_up(int(width), lanes) / int(width)
    by_columns *= (1 + problem.axes[-1].stride) / 2
    own, other = (by_channels, by_columns) if problem.stores_channels else (by_columns, by_channels)
    if _is_large(problem):  # memory is paid for by the byte; a sequence's rougher estimate keeps its margin
        reorder *= 1.5 if isa.vector_bytes < CACHE_LINE and len(problem.axes) > 2 else 4
    return bool(other + reorder * (1 + math.prod(axis.stride for axis in problem.axes)) < own)


class StripsPlanner:
    """Plans a problem whose axes have not been merged, as a batch of volumes."""

    def __init__(self, problem: Problem, isa: Isa, dtype: str, is_gradient: bool = False) -> None:
        self.problem, self.isa, self.dtype, self.is_gradient = problem, isa, dtype, is_gradient
        self.lanes, self.along_channels = isa.vector_bytes // ITEMSIZES[dtype], problem.stores_channels
        self.batch, self.deep, self.down, self.across = self._as_volume(problem.axes, Axis(1, 1))
        self.x, *self.targets = (
            Strided(y, y.byte_strides[0], self._as_volume(y.byte_strides[1:], 0))
            for y in (problem.x, *problem.outputs)
        )
        planned = rounded if len(problem.axes) == 2 else int
        self.height, self.width = planned(self.down.outputs), planned(self.across.outputs)
        self.streams = _is_large(problem) and (self.along_channels or self.height > 1)

    def _as_volume(self, values: Sequence[T], missing: T) -> tuple[T, ...]:
        """Return one value each for the batch, the planes, the rows and the columns."""
        if len(values) == 2 and self.along_channels:  # strips of channels run down a sequence
            return values[0], missing, values[1], missing
        return (values[0], *[missing] * (4 - len(values)), *values[1:])

    def strips(self) -> Strips:
        """Return the fastest walk."""
        rows, columns = min(itertools.product(self._downs(), self._acrosses()), key=self._cycles)
        axes, groups = (self.deep, self.down, self.across), self.problem.groups
        lengths = self.batch.outputs, self.deep.outputs, groups, self.down.outputs, self.across.outputs
        images = self.x, tuple(self.targets), Grid.of(lengths, (1, 1, *self._band(rows, columns)))
        shape = self.along_channels, rows, columns, int(self.down.before), self.streams
        return Strips(self.problem.x.dtype, self.dtype, *shape, *axes, *images)

    def _downs(self) -> list[Extent]:
        down = self.down
        most = max(taps for taps in range(1, MOST_ROWS + 1) if down.size % taps == 0)
        apart = down.dilation // math.gcd(down.dilation, down.stride)  # such outputs read the same rows
        heights = [rows for rows in HEIGHTS if rows == 1 or rows * down.stride <= HEIGHTS[-1]]
        return [Extent(rows, *way) for rows in heights for way in sorted({(most, apart), (most, 1), (1, 1)})]

    def _acrosses(self) -> list[Extent]:
        # Single columns of channels skip their padding, of which a wide dilation brings much.
        size, is_sparse = self.across.size, self.along_channels and self.across.dilation >= MOST_COLUMNS
        most = MOST_COLUMNS - self.along_channels  # there each column is a vector of its own to load
        widths = [1, size] if 1 < size <= most and not is_sparse else [1]
        sides = range(1, MOST_ABREAST + 1) if self.along_channels or self.height == 1 else [1]
        return [Extent(n, taps, 1 if self.along_channels else self.lanes) for n in sides for taps in widths]

    def _cycles(self, choice: tuple[Extent, Extent]) -> float:
        """Return the cycles of one plane."""
        rows, columns = choice
        outputs, taps = rows.outputs * columns.outputs, rows.taps * columns.taps
        held = rows.outputs
        if taps == self.problem.taps and not self.is_gradient:  # then a sum is stored once its rows are read
            held = min(held, ceil_div(self.down.span, self.down.stride * rows.apart))
        registers = held * columns.outputs + min(rows.outputs, rows.taps) * columns.taps + SPARE_REGISTERS
        if self.across.stride > 1 and not self.along_channels and self.isa.registers <= 16:
            registers += 2  # for the masks of the pieces that a row is picked from
        if registers > self.isa.registers or outputs > (MOST_OUTPUTS if columns.taps > 1 else HEIGHTS[-1]):
            return math.inf
        height, width = len(rows.reads(self.down)), len(columns.reads(self.across))
        loading = height * width * 1.2 + taps / 2  # most inputs straddle two cache lines
        if self.along_channels and height > CROWDED_ROWS and self.x.steps[2] * self.down.dilation % 2048 == 0:
            loading *= 2  # all rows share a set of the cache
        if self.streams and self.along_channels:
            loading *= 1 + height / 4  # memory serves few rows at a time best
        each = max(outputs * taps / 2, 4 * taps, loading) + loading / 4 + height / 4 + 2 * width + 4
        count = rows.apart * ceil_div(self.height, rows.reach) * ceil_div(self.width, columns.reach)
        return float(count * (self.down.size * self.across.size // taps * each + outputs + 12))

    def _band(self, rows: Extent, columns: Extent) -> Shape:
        """Return the channels, rows and columns of a work item."""
        most_channels = ceil_div(BAND_WEIGHTS, self.problem.taps)
        if self.along_channels:
            channels = evenly(self.problem.groups, most_channels, self.lanes)
            most = ceil_div(BAND_OUTPUTS * self.lanes, channels * rows.reach)
            width = evenly(self.width, min(most, BAND_COLUMNS), columns.reach)
            return channels, round_up(ceil_div(BAND_COLUMNS // 2, width), rows.reach), width
        height = round_up(ceil_div(BAND_VECTORS, ceil_div(self.width, self.lanes)), rows.reach)
        channels = min(max(height // self.height, 1), most_channels)
        return channels, height, round_up(BAND_VECTORS * self.lanes, columns.reach)
