"""Chooses the layout of a nest's kernel, its unrolling and its use of the caches."""

from __future__ import annotations

from dataclasses import replace

from jitkern.generators.formula import COPY, Term
from jitkern.generators.rows.folds import LAST_POSITION
from jitkern.generators.rows.kernel import RowsCode
from jitkern.generators.rows.layout import CHEAP, COMPUTING, SUM_BLOCK, UNROLL
from jitkern.generators.rows.nest import Axis, Nest, elements
from jitkern.generators.rows.operands import SHORT_STEPS, STILL, STRIDED, UNIT, Operand
from jitkern.generators.rows.phases import ports
from jitkern.generators.rows.statements import still_axes
from jitkern.generators.rows.words import has_narrow_extreme, result_dtypes, word_size
from jitkern.runtime import host
from jitkern.runtime.sizes import Dim, Size, ceil_div, now
from jitkern.runtime.views import CACHE_LINE, FLOATS, ITEMSIZES

FLAT_ITEM = 256  # elements of a flat map in one work item
LONG_ROW = 8192  # elements from which the rows of a map are shared among threads
UNROLLED_INSTRUCTIONS = 250  # the size that writing out a whole row may give the code
PACKED_INSTRUCTIONS = 500
PACKED_WIDTH, PACKED_ROWS = 20, 256  # rows share vectors if they are so narrow, and so many
MOVING = 4  # instructions in a step that does little but move data
COSTLY = 40  # and in one whose unrolling depends on the size of the work
FEW_ROWS = 4  # that alternate in memory are better picked apart than left with a lane each
ROOMY_BYTES = 8 << 20  # of all operands, up to which prefetching pushes nothing out of the last cache
NEAR, FAR = 4096, 8192  # bytes by which to prefetch from the outer caches, and from memory
STREAMED_ROW = 512  # bytes, from which a row has enough whole cache lines to write past the caches
COPIED_RUN = 4096  # and from which the processor's own copy makes up for its slow start
PEELED_ROW = 1024  # and from which aligning it repays, where vectors are narrow or its ends need masks


class Tuning:
    """The `code` for a nest, whose `kept` axes pick a row, and whose `inner` ones a pass loops over.

    Its operands take `total_bytes`, and are `large` if that overflows the caches.
    """

    def __init__(self, nest: Nest, vector_bytes: int, total_bytes: int, large: bool) -> None:
        self.nest, self.total_bytes, self.caches = nest, total_bytes, host.cache_sizes()
        self.cost, self.avx512 = sum(phase.cost for phase in nest.passes), vector_bytes == 64
        as_bytes = total_bytes > self.caches.l1 and not large and _copies_long_runs(nest)
        self.kept, self.inner, along = (nest.axes, [], False) if as_bytes else _arranged(nest)
        self.axes, lane_axis = self.kept + self.inner, self.inner[-1] if along else self.kept[-1]
        operands = tuple(
            Operand(view.dtype, tuple(_step(axis.strides[i], axis is lane_axis) for axis in self.axes))
            for i, view in enumerate(nest.views)
        )
        lanes = vector_bytes // _widest(nest)
        code = RowsCode(nest.phases, operands, "across", lanes, len(self.kept) - 1, large=large)
        code = replace(code, unroll=self._unroll(code, lane_axis))
        if as_bytes:
            self.code = replace(code, layout="bytes", item=FLAT_ITEM)
        else:
            self.code = (self._along if along else self._down_columns if self.inner else self._flat)(code)

    def _unroll(self, code: RowsCode, lane_axis: Axis) -> int:
        """Return how many vectors a step takes. More hide more latency, but take longer to generate."""
        nest = self.nest
        cost = max(phase.cost for phase in nest.passes) if lane_axis.reduced else self.cost
        if lane_axis.is_spaced:
            if cost > CHEAP or not all(-1 <= stride <= 2 for stride in lane_axis.strides):
                return 1
            writes_bools = not nest.folds and any(nest.views[i].dtype == "bool" for i in nest.written)
            return UNROLL if writes_bools else 2  # masks are packed four at a time
        if nest.folds and not lane_axis.reduced:
            if cost <= MOVING:  # down the columns, take more of each row
                tests_nan = any(port.fold in ("max", "min") and port.dtype in FLOATS for port in nest.folds)
                return 16 if self.avx512 else 6 if tests_nan else 10  # whose test needs the step in registers
            if cost <= CHEAP and len(nest.folds) > 1 and len(nest.passes) == 1:  # such as two moments
                return 12 if code.large else UNROLL if self.avx512 else 2
        elif all(word_size(phase, code.operands, -1) for phase in nest.passes):
            shortest = LONG_ROW + 1 if any(port.fold == "argmax" for port in nest.folds) else 16 * code.lanes
            if (nest.folds or cost <= CHEAP) and lane_axis.size >= shortest:
                return 16  # which are only a few vectors until they are widened
        if cost <= COSTLY:
            return UNROLL
        if lane_axis.size < 32 * code.lanes:
            return 2 if cost <= 100 else 1
        if cost <= 180 and self.avx512 and elements(self.axes) >= 1 << 14:
            return 2 * UNROLL
        return UNROLL if cost <= 500 else 2

    def _streams(self, code: RowsCode) -> bool:
        """Tell whether the first output should go past the caches."""
        last = self.nest.passes[-1]
        if not code.large or last.folds or self.nest.in_place:
            return False
        output = code.operands[last.targets[0].place]
        return output.itemsize >= 4 and output.steps[-1] == UNIT

    def _flat(self, code: RowsCode) -> RowsCode:
        nest, arrays = self.nest, sum(not still_axes(view) for view in self.nest.views)
        if code.large and nest.in_place and arrays > 1 and self.cost <= COMPUTING:
            # Several arrays that change in place are quickest if they take turns, two cache lines at a time.
            vectors = 2 * CACHE_LINE // (code.lanes * nest.views[0].itemsize)
            return replace(code, item=FLAT_ITEM, unroll=min(code.unroll, vectors))
        if self._streams(code) and self.avx512 and self.cost <= CHEAP:
            # Misaligned, every whole vector straddles two lines, and then waits for the streaming stores.
            code = replace(code, lanes=code.lanes // 2, unroll=2 * code.unroll)
        in_last_cache = 2 * self.caches.l2 < self.total_bytes < ROOMY_BYTES
        prefetch = FAR if code.large else NEAR // 2 if in_last_cache and arrays <= 3 else 0
        return replace(code, item=FLAT_ITEM, stream=self._streams(code), prefetch=prefetch)

    def _down_columns(self, code: RowsCode) -> RowsCode:
        rows, length = self.kept[-1].size, elements(self.inner)
        code = replace(code, lanes=_fewest_lanes(rows, code.lanes))
        vectors = ceil_div(rows, code.lanes)
        strips = 1 if vectors < 2 * code.unroll else ceil_div(vectors, code.unroll)  # one reads in order
        stays_narrow = has_narrow_extreme(self.nest.passes[0], code.operands, code.outer)
        if stays_narrow and rows >= 4 * code.lanes and len(self.nest.passes) == 1 and not self.nest.in_place:
            unroll = next(count for count in (16, 8, 4) if rows >= count * code.lanes)
            code = replace(code, unroll=unroll, width=unroll * code.lanes)
        elif not self.nest.in_place:  # make them equally wide, since a narrow one waits for each load
            unroll = int(ceil_div(vectors, strips))
            code = replace(code, unroll=unroll, width=unroll * code.lanes, ragged=rows < unroll * code.lanes)
        code = replace(code, item=code.unroll * code.lanes, blocked=length > SUM_BLOCK)
        is_far = strips != 1 and now(length) >= 64 and self.total_bytes > 2 * self.caches.l2
        if not code.large and not is_far:
            return code
        if strips != 1 and code.item * self.nest.views[0].itemsize <= 2 * CACHE_LINE:
            return replace(code, prefetch=256)  # memory serves longer runs better: fetch the next strips
        return replace(code, prefetch=FAR, lines_ahead=16)

    def _along(self, code: RowsCode) -> RowsCode:
        nest, lanes, rows, width = self.nest, code.lanes, self.kept[-1].size, self.inner[-1].size
        length, itemsize, is_nested = elements(self.inner), nest.views[0].itemsize, len(self.inner) > 1
        only_moves = self.cost <= CHEAP and not nest.folds and not _has_gaps(self.axes)
        crowds = only_moves and self.total_bytes > ROOMY_BYTES
        prefetch = FAR if code.large else NEAR if self.total_bytes > self.caches.l1 and not crowds else 0
        code = replace(code, layout="along", prefetch=prefetch, blocked=is_nested)
        if not is_nested and width * self.cost <= PACKED_INSTRUCTIONS and self._packs(lanes):
            stream = self._streams(code) and lanes * itemsize == CACHE_LINE
            return replace(code, layout="packed", width=int(width), item=lanes, stream=stream)
        if not is_nested and self._searches(code):
            lanes = lanes if width >= lanes else 8
            return replace(code, layout="search", lanes=lanes, tile=lanes)
        if code.prefetch and now(width) <= 256 * lanes and _has_gaps(self.axes):
            code = replace(code, lines_ahead=16 if now(width) <= 8 * lanes else 2)
        # Longer rows would push each other out of the nearest cache, and have less latency to hide.
        if nest.folds and rows != 1 and length <= (32 if len(nest.passes) > 1 else 64) * lanes:
            code = replace(code, tile=4 if length > 8 * lanes else lanes)
        code = replace(code, staggered=self._staggers(code))
        if rows == 1 or width > min(max(UNROLLED_INSTRUCTIONS // self.cost, 2), 8) * lanes:
            stream = self._streams(code) and width * itemsize >= STREAMED_ROW
            if not nest.folds and (nest.in_place or not self.avx512):
                code = replace(code, peels=now(width) * max(itemsize, 4) >= PEELED_ROW)
            return replace(code, blocked=is_nested or length > SUM_BLOCK * code.unroll * lanes, stream=stream)
        lanes = lanes if nest.folds else _fewest_lanes(width, lanes)
        if isinstance(width, Size):
            return replace(code, lanes=lanes, width=int(ceil_div(width, lanes)) * lanes, ragged=True)
        return replace(code, lanes=lanes, width=width)

    def _searches(self, code: RowsCode) -> bool:
        """Tell whether the one pass folds bools, in rows that repay a branch on each step."""
        first, *later = self.nest.passes
        fold, width = first.targets[0].fold, self.inner[0].size
        if (
            later
            or fold not in ("argmax", "max", "min")
            or result_dtypes(first, code.operands, -1) != ["bool"]
        ):
            return False
        return width >= 8 if fold == "argmax" else 16 * code.lanes <= width <= LAST_POSITION

    def _staggers(self, code: RowsCode) -> bool:
        """Tell whether passes over different rows should take turns."""
        passes, row_bytes = self.nest.passes, now(self.inner[-1].size) * self.nest.views[0].itemsize
        pointers = sum(len(phase.loads + phase.stores) for phase in passes)
        if len(passes) == 1 or self.kept[-1].size <= code.tile or pointers > 8:  # more would be spilled
            return False
        # Several long rows leave the nearest cache, which only arithmetic or the wait for memory hides.
        is_cheap = all(phase.cost <= CHEAP for phase in passes) and passes[-1].stores
        return code.large or not is_cheap or len(self.inner) > 1 or row_bytes <= self.caches.l1 // 6

    def _packs(self, lanes: int) -> bool:
        """Tell whether rows can lie end to end in vectors, and gain enough to put their width in the code."""
        rows, row, width = self.kept[-1], self.inner[0], self.inner[0].size
        if rows.size < PACKED_ROWS or width > min(2 * lanes, PACKED_WIDTH) or width % lanes == 0:
            return False
        for between, within in zip(rows.strides, row.strides, strict=True):
            if within != 0 and not (within == 1 and between in (0, width)):
                return False
        odd_part = width // (int(width) & -int(width))  # separating so many vectors takes its square in steps
        return odd_part <= 7 or not self.nest.folds


def _copies_long_runs(nest: Nest) -> bool:
    if len(nest.views) != 2 or len(nest.written) != 1 or nest.folds or nest.in_place:
        return False
    (source, target), run, terms = nest.views, nest.axes[-1], nest.phases[0].formula.terms
    copies = all(term.operation is COPY for term in terms if isinstance(term, Term))
    keeps_dtype = {target.dtype, *(t.dtypes[0] for t in terms if isinstance(t, Term))} == {source.dtype}
    return copies and keeps_dtype and run.strides == (1, 1) and now(run.size) * source.itemsize >= COPIED_RUN


def _arranged(nest: Nest) -> tuple[list[Axis], list[Axis], bool]:
    """Return the axes that pick a row, those that a pass loops over, and whether vectors run along these."""
    axes, point = nest.axes, Axis(1, (0,) * len(nest.views), False)
    kept, inner = [axis for axis in axes if not axis.reduced], [axis for axis in axes if axis.reduced]
    if not nest.folds:
        along = len(kept) > 1 and kept[-1].size < LONG_ROW
        return (kept[:-1], kept[-1:], True) if along else (kept or [point], [], False)
    if not inner:
        return kept or [point], [point._replace(reduced=True)], False
    only_folds = all(port.fold for phase in nest.passes for port in phase.targets)
    along = axes[-1].reduced or (only_folds and kept[-1].size <= FEW_ROWS and inner[-1].size >= 128)
    if not along and len(kept) > 1 and _fills_lanes_slowly(kept[-1], nest) and kept[-2].size >= 16:
        kept[-2], kept[-1] = kept[-1], kept[-2]
    return kept or [point], inner, along


def _fills_lanes_slowly(axis: Axis, nest: Nest) -> bool:
    """Tell whether partial vectors are slower than a trip through memory for each element of full ones."""
    if axis.size < 4:
        return axis.is_spaced or sum(phase.cost for phase in nest.passes) > CHEAP
    return axis.is_spaced and 4 < axis.size < 8 and elements(nest.axes) <= 1 << 20


def _step(stride: Dim, along_lanes: bool) -> int | None:
    if along_lanes:  # this shapes the order of sums, so it must not matter whether the stride is a `Size`
        return int(stride) if SHORT_STEPS[0] <= stride <= SHORT_STEPS[-1] else STRIDED
    return stride if isinstance(stride, int) and stride in (STILL, UNIT) else STRIDED


def _widest(nest: Nest) -> int:
    """Return the bytes in the lanes of the widest value. A single number is narrowed before it is spread."""
    dtypes = {port.dtype for port in ports(nest.phases)}
    for phase in nest.phases:
        terms = (term for term in phase.formula.terms if isinstance(term, Term))
        dtypes.update(dtype for term in terms for dtype in term.dtypes)
        loaded = [port.place for port in phase.loads if port.place < len(nest.views)]
        dtypes.update(nest.views[i].dtype for i in loaded if any(nest.views[i].strides))
    return max(4, *(ITEMSIZES[dtype] for dtype in dtypes))


def _fewest_lanes(count: Dim, lanes: int) -> int:
    """Return enough lanes for a count. Even masked off, more straddle cache lines and wait for stores."""
    return next((fewer for fewer in (4, 8) if fewer < lanes and count <= fewer), lanes)


def _has_gaps(axes: list[Axis]) -> bool:
    """Tell whether, in some view, much of the memory that follows a run of the last axis goes unused."""
    for *slower, step in zip(*(axis.strides for axis in axes), strict=True):
        nearest = min((abs(now(stride)) for stride in slower if now(stride)), default=0)
        if nearest >= 1.5 * now(step) * now(axes[-1].size) > 0:
            return True
    return False
