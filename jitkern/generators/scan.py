"""Running totals down the middle axis of a dense (outer, length, inner) array."""

import math
import operator
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from jitkern.generators.kernel import Kernel, Passed
from jitkern.generators.pieces import load_columns, store_columns, vectors_between
from jitkern.generators.taps.columns import Flat
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import Dim, ceil_div, larger, round_up, smaller
from jitkern.runtime.views import FLOATS, ITEMSIZES, View
from jitkern.vector import Builder, Int, Vec, maximum, minimum, permute, permute2
from jitkern.vector.dtypes import STORAGE

_COMBINE = {"add": operator.add, "multiply": operator.mul, "maximum": maximum, "minimum": minimum}
_MOST_COLUMNS = 2048  # whose totals stay in the first cache
_ROWS_AT_ONCE = 4


def scan(plan: Plan, operation: str, x: View, y: View, outer: Dim, length: Dim, inner: Dim) -> None:
    """Add the step that stores the running totals of `x` in `y`."""
    dtype = STORAGE[y.dtype][1]
    if operation in ("add", "multiply"):  # so that the error of a long total does not show in float32
        dtype = "float64" if dtype in FLOATS else "int64"
    lanes, cost = plan.isa.vector_bytes // ITEMSIZES[dtype], y.size // 8
    common = operation, dtype, Flat.of(x), Flat.of(y)
    if inner > 1:
        lanes = 1 << int(smaller(inner, lanes)).bit_length() - 1
        share = round_up(ceil_div(inner, ceil_div(plan.threads, outer)), 64)
        columns = smaller(larger(share, 256), _MOST_COLUMNS)
        blocks = ceil_div(inner, columns)
        DownColumns(*common, lanes, length, inner, columns, blocks).launch(
            plan, work=outer * blocks, cost=cost
        )
    elif length <= 8 or (length <= 13 and length % 2):  # odd ones are the cheaper to take apart
        ShortRows(*common, lanes, int(length)).launch(plan, work=outer, cost=cost)
    else:  # a product of later factors alone could overflow, where NumPy's has long been 0
        in_order = operation == "multiply" and x.dtype == "float64"
        LongRows(*common, 1 if in_order else lanes, length).launch(plan, work=outer, cost=cost)


@dataclass(frozen=True)
class _Scan(Kernel):
    operation: str
    dtype: str  # of the totals
    x: Flat
    y: Flat
    lanes: int

    def neutral(self, b: Builder) -> Vec:
        """Return the total of no terms."""
        if self.dtype in FLOATS:
            zero, lowest, highest = -0.0, -math.inf, math.inf
        else:
            zero, lowest, highest = 0, np.iinfo(self.dtype).min, np.iinfo(self.dtype).max
        value = {"add": zero, "multiply": 1, "maximum": lowest, "minimum": highest}[self.operation]
        return b.full(value, self.dtype, self.lanes)

    def combine(self, total: Vec, x: Vec) -> Vec:
        result: Vec = _COMBINE[self.operation](total, x)
        return result

    def load(self, position: Int, count: Int | None = None) -> Vec:
        return position.b.load(self.x.at(position), self.x.dtype, self.dtype, lanes=self.lanes, count=count)

    def store(self, position: Int, total: Vec, count: Int | None = None) -> None:
        position.b.store(self.y.at(position), total, self.y.dtype, count=count)


@dataclass(frozen=True)
class LongRows(_Scan):
    """A work item is a row. Each vector is scanned by itself, and then joins the total before it."""

    length: Passed

    def emit(self, b: Builder) -> None:
        lanes, neutral = self.lanes, self.neutral(b)
        with b.loop(b.begin * self.length, b.end * self.length, self.length) as start:
            total = b.var(neutral)
            for position, count in vectors_between(start, start + self.length, lanes):
                x = self.load(position, count)
                for level in range(lanes.bit_length() - 1):
                    half = 1 << level  # each second run of so many lanes takes in the last lane of the first
                    sources = [(lane & -half) - 1 if lane & half else lanes + lane for lane in range(lanes)]
                    x = self.combine(permute2(x, neutral, sources), x)
                self.store(position, self.combine(total, x), count)
                total.set(self.combine(total, permute(x, [lanes - 1] * lanes)))


@dataclass(frozen=True)
class ShortRows(_Scan):
    """A work item is a row, and takes one lane."""

    length: int

    def emit(self, b: Builder) -> None:
        x, y, length = self.x, self.y, self.length
        for row, rows in vectors_between(b.begin, b.end, self.lanes):
            columns = load_columns(x.at(row * length), x.dtype, length, self.lanes, rows)
            totals = accumulate((column.astype(self.dtype) for column in columns), self.combine)
            store_columns(y.at(row * length), y.dtype, list(totals), rows)


@dataclass(frozen=True)
class DownColumns(_Scan):
    """A work item is a block of columns. It is read row by row, and its totals wait on the stack."""

    length: Passed
    width: Passed
    columns: Passed  # in a block
    blocks: Passed

    def emit(self, b: Builder) -> None:
        lanes, width, size = self.lanes, self.width, ITEMSIZES[self.dtype]
        totals = b.buffer(_MOST_COLUMNS * size)
        with b.loop(b.begin, b.end) as item:
            matrix, block = item.divmod(self.blocks)
            left = block * self.columns
            count = (width - left).min(self.columns)
            last = width - left - lanes  # the last vector steps back, and needs no mask
            with b.loop(0, count, lanes) as column:
                b.store(totals + column * size, self.neutral(b))
            start = matrix * self.length * width + left
            stop = start + self.length * width
            for rows in (_ROWS_AT_ONCE, 1):
                with (
                    b.loop(start, stop - (rows - 1) * width, rows * width) as start,
                    b.loop(0, count, lanes) as column,
                ):
                    total = b.load(totals + column * size, self.dtype, lanes=lanes)
                    position = start + column.min(last)
                    for _ in range(rows):
                        total = self.combine(total, self.load(position))
                        self.store(position, total)
                        position = position + width
                    b.store(totals + column * size, total)
