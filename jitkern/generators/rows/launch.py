"""Chooses how one kernel runs some phases, and adds it to a plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from jitkern.generators.formula import Term
from jitkern.generators.rows.kernel import RowsCode
from jitkern.generators.rows.layout import COSTLY, PREFETCH_BYTES, SUM_BLOCK, UNROLL
from jitkern.generators.rows.nest import Axis, elements, loops, memory_order
from jitkern.generators.rows.operands import SHORT_STEPS, STILL, STRIDED, UNIT, Operand
from jitkern.generators.rows.phases import Phase, Port, ports
from jitkern.generators.rows.statements import still_axes
from jitkern.runtime import host
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import Dim, Size, ceil_div, now
from jitkern.runtime.views import ITEMSIZES, View
from jitkern.x86 import Isa

FLAT_ITEM = 256  # elements of a flat map in one work item
LONG_ROW = 8192  # elements from which the rows of a map are shared among threads
UNROLLED_INSTRUCTIONS = 250  # the size that writing out a whole row may give the code
PACKED_INSTRUCTIONS = 500
PACKED_WIDTH, PACKED_ROWS = 20, 256  # rows share vectors if they are so narrow, and so many
FEW_ROWS = 4  # that alternate in memory are better picked apart than left with a lane each
LARGE_BYTES = 28 << 20  # of all operands, from which the output would leave the caches unread anyway


class Work(NamedTuple):
    """Phases on views of one shape. Places past the views are caches, of the dtypes `caches`."""

    phases: tuple[Phase, ...]
    views: Sequence[View]
    reduced: tuple[int, ...] = ()
    caches: Sequence[str] = ()

    def compacted(self) -> Work:
        """Return the work without unused views, and with those that matter most to speed first."""
        written = {port.place for phase in self.phases for port in phase.targets if not port.carried}
        used = {
            port.place for port in ports(self.phases) if not port.carried and port.place < len(self.views)
        }
        order = sorted(used, key=lambda i: (len(still_axes(self.views[i])), i not in written, i))
        places = {old: new for new, old in enumerate(order)}
        places |= {len(self.views) + i: len(order) + i for i in range(len(self.caches))}

        def renumbered(old: tuple[Port, ...]) -> tuple[Port, ...]:
            return tuple(port if port.carried else port._replace(place=places[port.place]) for port in old)

        phases = [
            p._replace(sources=renumbered(p.sources), targets=renumbered(p.targets)) for p in self.phases
        ]
        return self._replace(phases=tuple(phases), views=[self.views[i] for i in order])

    @property
    def passes(self) -> list[Phase]:
        """The phases that go over the elements."""
        return [phase for phase in self.phases if phase.on_elements]


def launch(plan: Plan, work: Work) -> None:
    """Add one kernel that does the work."""
    work = work.compacted()
    axes = loops(work.views, memory_order(work.views), work.reduced)
    kept, inner = [axis for axis in axes if not axis.reduced], [axis for axis in axes if axis.reduced]
    along = bool(inner) and axes[-1].reduced
    if inner and not along and all(port.fold for phase in work.passes for port in phase.targets):
        along = kept[-1].size <= FEW_ROWS and inner[-1].size >= 128
    if not any(phase.folds for phase in work.phases) and len(kept) > 1 and kept[-1].size < LONG_ROW:
        along, inner = True, [kept.pop()]
    single_row = not kept
    kept = kept or [Axis(1, (0,) * len(work.views), False)]
    axes, lane_axis = kept + inner, inner[-1] if along else kept[-1]

    operands = tuple(
        Operand(view.dtype, tuple(_step(axis.strides[i], axis is lane_axis) for axis in axes))
        for i, view in enumerate(work.views)
    )
    large = _bytes(work) >= LARGE_BYTES * min(plan.threads, 2)  # one core can saturate streaming stores
    code = RowsCode(work.phases, operands, "across", _lanes(plan, work), len(kept) - 1, large=large)
    cost = sum(phase.cost for phase in work.passes)
    if cost > COSTLY:
        code = replace(code, unroll=_unroll(cost, lane_axis.size // code.lanes, elements(axes), plan.isa))
    code = _along(code, work, axes, single_row) if along else _across(code, work, axes)
    arguments: list[View | Dim] = [axis.size for axis in axes]
    for i, (view, operand) in enumerate(zip(work.views, operands, strict=True)):
        strides = zip(axes, operand.steps, strict=True)
        arguments += [view, *(axis.strides[i] * view.itemsize for axis, step in strides if step == STRIDED)]
    scratch: Dim = 0
    for dtype in work.caches:
        operand, cache_strides, size = _cache(code, dtype, inner)
        code = replace(code, operands=(*code.operands, operand))
        arguments += [scratch, *cache_strides]
        scratch = scratch + size
    items = elements(kept[:-1]) * ceil_div(kept[-1].size, code.item)
    moved_bytes = sum(view.itemsize for view in work.views if not still_axes(view))
    picoseconds = max(80 * (cost + 4 * len(work.passes)) // code.lanes, 7 * moved_bytes)  # for each element
    plan.launch(code, arguments, work=items, cost=elements(axes) * picoseconds // 1000, scratch=scratch)


def _step(stride: Dim, along_lanes: bool) -> int | None:
    known = SHORT_STEPS if along_lanes else (STILL, UNIT)
    return stride if isinstance(stride, int) and stride in known else STRIDED


def _lanes(plan: Plan, work: Work) -> int:
    """Return as many lanes as the widest value allows. A single number is narrowed before it is spread."""
    dtypes = {port.dtype for port in ports(work.phases)}
    for phase in work.phases:
        dtypes.update(
            dtype for term in phase.formula.terms if isinstance(term, Term) for dtype in term.dtypes
        )
        loaded = [port.place for port in phase.sources if not port.carried and port.place < len(work.views)]
        dtypes.update(work.views[i].dtype for i in loaded if any(work.views[i].strides))
    return plan.isa.vector_bytes // max(4, *(ITEMSIZES[dtype] for dtype in dtypes))


def _unroll(cost: int, vectors: Dim, size: Dim, isa: Isa) -> int:
    """Return how many vectors a costly formula takes at once: as many as repay the time to generate them."""
    if vectors < 32:
        return 2 if cost <= 100 else 1
    if cost <= 180 and isa.vector_bytes == 64 and size >= 1 << 17:
        return 2 * UNROLL
    return UNROLL if cost <= 500 else 2


def _streams(code: RowsCode, work: Work) -> bool:
    last = work.passes[-1]
    output = last.targets[0]
    if last.folds or any(port.place == output.place and not port.carried for port in last.sources):
        return False
    return code.large and work.views[output.place].itemsize >= 4


def _repays_aligning(row_bytes: Dim) -> bool:
    """Tell whether a row has enough whole cache lines to stream. Fewer do if the rows all start alike."""
    return row_bytes >= 1024 or (row_bytes > 512 and row_bytes % 32 == 0)


def _bytes(work: Work) -> int:
    return sum(now(view.size) * view.itemsize for view in work.views if not still_axes(view))


def _across(code: RowsCode, work: Work, axes: list[Axis]) -> RowsCode:
    inner = axes[code.outer + 1 :]
    if not inner:
        return replace(code, item=FLAT_ITEM, stream=_streams(code, work), prefetch=int(code.large))
    code = replace(code, item=2 * UNROLL * code.lanes, blocked=elements(inner) > SUM_BLOCK)
    # The processor itself follows only the widest strips down the columns.
    widest = code.lanes * work.views[0].itemsize == 64 and sum(phase.cost for phase in work.passes) <= 4
    return replace(code, prefetch=2, rows_ahead=128) if code.large and not widest else code


def _along(code: RowsCode, work: Work, axes: list[Axis], single_row: bool) -> RowsCode:
    lanes, inner, width = code.lanes, axes[code.outer + 1 :], axes[-1].size
    cost, length = sum(phase.cost for phase in work.passes), elements(inner)
    longest_tiled = (16 if code.large else 64) * lanes  # short bursts let reads and writes of memory overlap
    tile = 1 if single_row or length > longest_tiled else 4 if length > 8 * lanes else lanes
    code = _prefetching(replace(code, layout="along", tile=tile), work, axes)
    if single_row or width > min(max(UNROLLED_INSTRUCTIONS // cost, 2), 8) * lanes:
        blocked = len(inner) > 1 or length > SUM_BLOCK * 2 * lanes
        streams = _streams(code, work) and _repays_aligning(width * work.views[0].itemsize)
        return replace(code, blocked=blocked, stream=streams)
    code = replace(code, blocked=len(inner) > 1)
    if len(inner) == 1 and width * cost <= PACKED_INSTRUCTIONS and _packs(work, axes, lanes):
        return replace(code, layout="packed", width=int(width), item=lanes, rows_ahead=0)
    if not any(phase.folds for phase in work.phases):
        # A load waits for any earlier store whose vector overlaps its own, even in lanes that are masked off.
        lanes = next((fewer for fewer in (4, 8) if fewer < lanes and width <= fewer), lanes)
        code = replace(code, lanes=lanes)
    if isinstance(width, Size):
        return replace(code, width=int(ceil_div(width, lanes)) * lanes, ragged=True)
    return replace(code, width=width)


def _prefetching(code: RowsCode, work: Work, axes: list[Axis]) -> RowsCode:
    """Choose how far ahead a kernel that runs along its rows fetches them, and into which cache."""
    l1, length = host.cache_sizes().l1, now(elements(axes[code.outer + 1 :]))
    row_bytes = length * work.views[0].itemsize
    if _bytes(work) <= l1 or (len(work.passes) > 1 and not any(axes[code.outer].strides)):
        return code
    if len(work.passes) == 1:
        width = now(axes[-1].size)
        gaps = any(abs(now(stride)) >= 1.5 * width for stride in axes[-2].strides)
        lines = 16 if width <= 8 * code.lanes else 2
        return replace(code, prefetch=1, rows_ahead=lines if gaps and width <= 256 * code.lanes else 0)
    if row_bytes > l1 // 4:  # in the nearest cache, the next row would displace this one
        return replace(code, prefetch=2 if code.large else 0, rows_ahead=1)
    soon = code.large and row_bytes <= PREFETCH_BYTES
    return replace(code, prefetch=1, rows_ahead=max(code.tile, 2 if soon else 1))


def _packs(work: Work, axes: list[Axis], lanes: int) -> bool:
    """Tell whether rows can lie end to end in vectors, and gain enough to put their width in the code."""
    rows, width = axes[-2].size, axes[-1].size
    if rows < PACKED_ROWS or width > min(2 * lanes, PACKED_WIDTH) or width % lanes == 0:
        return False
    for between, within in zip(axes[-2].strides, axes[-1].strides, strict=True):
        if within != 0 and not (within == 1 and (between == 0 or between == width)):
            return False
    odd_part = width // (int(width) & -int(width))  # separating so many vectors takes its square in shuffles
    return odd_part <= 7 or not any(phase.folds for phase in work.phases)


def _cache(code: RowsCode, dtype: str, inner: list[Axis]) -> tuple[Operand, list[Dim], Dim]:
    """Lay out a cache for one tile. Return it, its strides and its size in bytes."""
    lanes, itemsize = code.lanes, ITEMSIZES[dtype]
    if code.layout == "across":
        steps, sizes = (UNIT, *[STRIDED] * len(inner)), [axis.size for axis in inner]
        size: Dim = code.item * itemsize
    else:
        steps, sizes = (*[STRIDED] * len(inner), UNIT), [code.tile, *(axis.size for axis in inner[:-1])]
        size = ceil_div(inner[-1].size, lanes) * (lanes * itemsize)
    strides: list[Dim] = []
    for length in reversed(sizes):
        strides.insert(0, size)
        size = size * length
    return Operand(dtype, (STILL,) * code.outer + steps, cache=True), strides, size
