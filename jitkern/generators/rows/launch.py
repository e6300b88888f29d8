"""Chooses how one kernel runs a nest, and adds it to a plan."""

from __future__ import annotations

from dataclasses import replace

from jitkern.generators.formula import COPY, Term
from jitkern.generators.rows.kernel import RowsCode
from jitkern.generators.rows.layout import CHEAP, COMPUTING, SUM_BLOCK, UNROLL
from jitkern.generators.rows.nest import Axis, Nest, elements
from jitkern.generators.rows.operands import SHORT_STEPS, STILL, STRIDED, UNIT, Operand
from jitkern.generators.rows.phases import Port, ports
from jitkern.generators.rows.statements import still_axes
from jitkern.generators.rows.words import word_size
from jitkern.runtime import host
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import Dim, Size, ceil_div, now
from jitkern.runtime.views import CACHE_LINE, ITEMSIZES, View

FLAT_ITEM = 256  # elements of a flat map in one work item
LONG_ROW = 8192  # elements from which the rows of a map are shared among threads
UNROLLED_INSTRUCTIONS = 250  # the size that writing out a whole row may give the code
PACKED_INSTRUCTIONS = 500
PACKED_WIDTH, PACKED_ROWS = 20, 256  # rows share vectors if they are so narrow, and so many
MOVING = 4  # instructions in a step that does little but move data
COSTLY = 40  # and in one whose unrolling depends on the size of the work
FEW_ROWS = 4  # that alternate in memory are better picked apart than left with a lane each
LARGE_BYTES = 24 << 20  # of all operands, from which the output would leave the caches unread anyway
NEAR, FAR = 4096, 8192  # bytes by which to prefetch from the outer caches, and from memory
STREAMED_ROW = 512  # bytes, from which a row has enough whole cache lines to write past the caches
COPIED_RUN = 4096  # and from which the processor's own copy makes up for its slow start


def launch(plan: Plan, nest: Nest) -> None:
    """Add one kernel that does the work of a simplified nest."""
    element_bytes = sum(view.itemsize for view in nest.views if not still_axes(view))
    total_bytes = now(elements(nest.axes)) * element_bytes
    large = total_bytes >= LARGE_BYTES * min(plan.threads, 2)  # one core can saturate streaming stores
    if nest.caches and not large:
        nest = _cached_in_output(nest)
    as_bytes = total_bytes > host.cache_sizes().l1 and not large and _copies_long_runs(nest)
    kept, inner, along = (nest.axes, [], False) if as_bytes else _arranged(nest)
    axes, lane_axis = kept + inner, inner[-1] if along else kept[-1]
    operands = tuple(
        Operand(view.dtype, tuple(_step(axis.strides[i], axis is lane_axis) for axis in axes))
        for i, view in enumerate(nest.views)
    )
    code = RowsCode(nest.phases, operands, "across", _lanes(plan, nest), len(kept) - 1, large=large)
    code = replace(code, unroll=_unroll(plan, nest, axes, lane_axis, code.lanes))
    shortest = LONG_ROW if any(port.fold == "argmax" for port in nest.folds) else 16 * code.lanes
    in_words = lane_axis is axes[-1] and all(word_size(phase, operands, -1) for phase in nest.passes)
    if in_words and (nest.folds or _cost(nest) <= CHEAP) and lane_axis.size >= shortest:
        code = replace(code, unroll=16)  # which are only a few vectors until they are widened
    if as_bytes:
        code = replace(code, layout="bytes", item=FLAT_ITEM)
    elif along:
        code = _along(code, nest, axes, total_bytes)
    else:
        code = (
            _down_columns(code, nest, lane_axis.size, elements(inner), total_bytes)
            if inner
            else _flat(code, nest, total_bytes)
        )

    arguments: list[View | Dim] = [axis.size for axis in axes]
    for i, (view, operand) in enumerate(zip(nest.views, operands, strict=True)):
        strides = zip(axes, operand.steps, strict=True)
        arguments += [view, *(axis.strides[i] * view.itemsize for axis, step in strides if step == STRIDED)]
    scratch: Dim = 0
    for dtype in nest.caches:
        operand, cache_strides, size = _cache(code, dtype, inner)
        code = replace(code, operands=(*code.operands, operand))
        arguments += [scratch, *cache_strides]
        scratch = scratch + size
    items = elements(kept[:-1]) * ceil_div(kept[-1].size, code.item)
    picoseconds = max(80 * (_cost(nest) + 4 * len(nest.passes)) // code.lanes, 7 * element_bytes)
    plan.launch(code, arguments, work=items, cost=elements(axes) * picoseconds // 1000, scratch=scratch)


def _cached_in_output(nest: Nest) -> Nest:
    """Keep what a long row hands to its last pass in the result, so that less competes for the caches."""
    row, stores = nest.axes[-1], nest.passes[-1].stores
    if not stores or not row.reduced or _in_place(nest):
        return nest
    place, output = stores[0].place, nest.views[stores[0].place]
    if list(nest.caches) != [output.dtype] or row.strides[place] != 1 or now(row.size) < LONG_ROW:
        return nest

    def moved(port: Port) -> Port:
        return port._replace(place=place) if port.place == len(nest.views) and not port.carried else port

    return nest._replace(phases=tuple(phase.rewired(moved) for phase in nest.phases), caches=())


def _copies_long_runs(nest: Nest) -> bool:
    if len(nest.views) != 2 or len(nest.written) != 1 or nest.folds or _in_place(nest):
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
    """Tell whether a partial vector of spaced elements is slower than a trip through memory for each."""
    if not _is_spaced(axis):
        return False
    return axis.size < 4 or (4 < axis.size < 8 and elements(nest.axes) <= 1 << 20)


def _is_spaced(axis: Axis) -> bool:
    return any(stride not in (STILL, UNIT) for stride in axis.strides)


def _cost(nest: Nest) -> int:
    return sum(phase.cost for phase in nest.passes)


def _step(stride: Dim, along_lanes: bool) -> int | None:
    if along_lanes:  # this shapes the order of sums, so it must not matter whether the stride is a `Size`
        return int(stride) if SHORT_STEPS[0] <= stride <= SHORT_STEPS[-1] else STRIDED
    return stride if isinstance(stride, int) and stride in (STILL, UNIT) else STRIDED


def _lanes(plan: Plan, nest: Nest) -> int:
    """Return as many lanes as the widest value allows. A single number is narrowed before it is spread."""
    dtypes = {port.dtype for port in ports(nest.phases)}
    for phase in nest.phases:
        terms = (term for term in phase.formula.terms if isinstance(term, Term))
        dtypes.update(dtype for term in terms for dtype in term.dtypes)
        loaded = [port.place for port in phase.loads if port.place < len(nest.views)]
        dtypes.update(nest.views[i].dtype for i in loaded if any(nest.views[i].strides))
    return plan.isa.vector_bytes // max(4, *(ITEMSIZES[dtype] for dtype in dtypes))


def _unroll(plan: Plan, nest: Nest, axes: list[Axis], lane_axis: Axis, lanes: int) -> int:
    """Return how many vectors a step takes. More hide more latency, but take longer to generate."""
    cost = max(phase.cost for phase in nest.passes) if lane_axis.reduced else _cost(nest)
    if _is_spaced(lane_axis):
        if cost > CHEAP or not all(-1 <= stride <= 2 for stride in lane_axis.strides):
            return 1
        writes_bools = not nest.folds and any(nest.views[i].dtype == "bool" for i in nest.written)
        return UNROLL if writes_bools else 2  # masks are packed four at a time
    if nest.folds and not lane_axis.reduced and cost <= MOVING:  # down the columns, take more of each row
        return 16 if plan.isa.vector_bytes == 64 else 10
    if cost <= COSTLY:
        return UNROLL
    if lane_axis.size < 32 * lanes:
        return 2 if cost <= 100 else 1
    if cost <= 180 and plan.isa.vector_bytes == 64 and elements(axes) >= 1 << 14:
        return 2 * UNROLL
    return UNROLL if cost <= 500 else 2


def _in_place(nest: Nest) -> bool:
    return any(port.place in nest.written for phase in nest.phases for port in phase.loads)


def _streams(code: RowsCode, nest: Nest) -> bool:
    """Tell whether the first output should go past the caches."""
    if not code.large or nest.passes[-1].folds or _in_place(nest):
        return False
    output = code.operands[nest.passes[-1].targets[0].place]
    return output.itemsize >= 4 and output.steps[-1] == UNIT


def _flat(code: RowsCode, nest: Nest, total_bytes: int) -> RowsCode:
    is_update = _in_place(nest) and not all(map(still_axes, nest.views[1:]))
    if code.large and is_update and _cost(nest) <= COMPUTING:
        # Several arrays that change in place are quickest if they take turns, two cache lines at a time.
        vectors = 2 * CACHE_LINE // (code.lanes * nest.views[0].itemsize)
        return replace(code, item=FLAT_ITEM, unroll=min(code.unroll, vectors))
    few_arrays = sum(not still_axes(view) for view in nest.views) <= 3
    in_last_cache = 2 * host.cache_sizes().l2 < total_bytes < LARGE_BYTES * 2 // 3  # and with room to spare
    prefetch = FAR if code.large else NEAR // 2 if few_arrays and in_last_cache else 0
    return replace(code, item=FLAT_ITEM, stream=_streams(code, nest), prefetch=prefetch)


def _down_columns(code: RowsCode, nest: Nest, rows: Dim, length: Dim, total_bytes: int) -> RowsCode:
    code = replace(code, lanes=_fewest_lanes(rows, code.lanes))
    vectors = ceil_div(rows, code.lanes)
    strips = 1 if vectors < 2 * code.unroll else ceil_div(vectors, code.unroll)  # one reads memory in order
    if not _in_place(nest):  # make them equally wide, since a narrow one waits for each load
        unroll = int(ceil_div(vectors, strips))
        code = replace(code, unroll=unroll, width=unroll * code.lanes, ragged=rows < unroll * code.lanes)
    code = replace(code, item=code.unroll * code.lanes, blocked=length > SUM_BLOCK)
    if not code.large:
        is_far = strips != 1 and now(length) >= 64 and total_bytes > 2 * host.cache_sizes().l2
        return replace(code, prefetch=NEAR, lines_ahead=8) if is_far else code
    if strips != 1 and code.item * nest.views[0].itemsize < 512:
        return replace(code, prefetch=512)  # memory serves longer runs better: fetch the next strips
    return replace(code, prefetch=FAR, lines_ahead=16)


def _along(code: RowsCode, nest: Nest, axes: list[Axis], total_bytes: int) -> RowsCode:
    lanes, rows, inner, width = code.lanes, axes[code.outer].size, axes[code.outer + 1 :], axes[-1].size
    cost, length, passes = _cost(nest), elements(inner), len(nest.passes)
    prefetch = FAR if code.large else NEAR if total_bytes > host.cache_sizes().l1 else 0
    code = replace(code, layout="along", prefetch=prefetch, blocked=len(inner) > 1)
    if len(inner) == 1 and width * cost <= PACKED_INSTRUCTIONS and _packs(nest, axes[-2], axes[-1], lanes):
        stream = _streams(code, nest) and lanes * nest.views[0].itemsize == CACHE_LINE
        return replace(code, layout="packed", width=int(width), item=lanes, stream=stream)
    if code.prefetch and now(width) <= 256 * lanes and _has_gaps(axes):
        code = replace(code, lines_ahead=16 if now(width) <= 8 * lanes else 2)
    # Longer rows would push each other out of the nearest cache, and have less latency to hide.
    if nest.folds and rows != 1 and length <= (32 if passes > 1 else 64) * lanes:
        code = replace(code, tile=4 if length > 8 * lanes else lanes)
    pointers = sum(len(phase.loads + phase.stores) for phase in nest.passes)
    staggered = passes > 1 and rows > code.tile and pointers <= 8  # more would be spilled
    code = replace(code, staggered=staggered and (code.large or not _crowds_the_cache(nest, inner)))
    if rows == 1 or width > min(max(UNROLLED_INSTRUCTIONS // cost, 2), 8) * lanes:
        stream = _streams(code, nest) and width * nest.views[0].itemsize >= STREAMED_ROW
        blocked = code.blocked or length > SUM_BLOCK * code.unroll * lanes
        return replace(code, blocked=blocked, stream=stream)
    lanes = lanes if nest.folds else _fewest_lanes(width, lanes)
    if isinstance(width, Size):
        return replace(code, lanes=lanes, width=int(ceil_div(width, lanes)) * lanes, ragged=True)
    return replace(code, lanes=lanes, width=width)


def _crowds_the_cache(nest: Nest, inner: list[Axis]) -> bool:
    """Tell whether several rows in progress would leave the nearest cache, with little work to hide that."""
    row_bytes = now(inner[-1].size) * nest.views[0].itemsize
    is_cheap = all(phase.cost <= CHEAP for phase in nest.passes)
    return is_cheap and bool(nest.passes[-1].stores) and row_bytes > host.cache_sizes().l1 // 6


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


def _packs(nest: Nest, rows: Axis, row: Axis, lanes: int) -> bool:
    """Tell whether rows can lie end to end in vectors, and gain enough to put their width in the code."""
    width = row.size
    if rows.size < PACKED_ROWS or width > min(2 * lanes, PACKED_WIDTH) or width % lanes == 0:
        return False
    for between, within in zip(rows.strides, row.strides, strict=True):
        if within != 0 and not (within == 1 and between in (0, width)):
            return False
    odd_part = width // (int(width) & -int(width))  # separating so many vectors takes its square in shuffles
    return odd_part <= 7 or not nest.folds


def _cache(code: RowsCode, dtype: str, inner: list[Axis]) -> tuple[Operand, list[Dim], Dim]:
    """Lay out a cache for the rows in progress. Return it, its strides and its size in bytes."""
    lanes, itemsize = code.lanes, ITEMSIZES[dtype]
    if code.layout == "across":
        steps, sizes = (UNIT, *[STRIDED] * len(inner)), [axis.size for axis in inner]
        size: Dim = code.unroll * lanes * itemsize
    else:
        rows = code.tile * code.cached_tiles
        steps, sizes = (*[STRIDED] * len(inner), UNIT), [rows, *(axis.size for axis in inner[:-1])]
        size = ceil_div(inner[-1].size, lanes) * (lanes * itemsize)
    strides: list[Dim] = []
    for length in reversed(sizes):
        strides.insert(0, size)
        size = size * length
    return Operand(dtype, (STILL,) * code.outer + steps, cache=True), strides, size
