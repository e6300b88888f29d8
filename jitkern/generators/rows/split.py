"""Runs statements as one kernel, or as several where a reduction is too long for one.

Blocks depend on the shape alone, so threads may share them without changing a bit of the result.
"""

from __future__ import annotations

from collections.abc import Sequence

from jitkern.generators.formula import Formula, Input
from jitkern.generators.rows.launch import Work, launch
from jitkern.generators.rows.nest import Axis, elements, loops, memory_order
from jitkern.generators.rows.phases import Phase, Port, Schedule, ports
from jitkern.generators.rows.statements import Flow, Statement, register_dtype, still_axes
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import Dim, larger, smaller
from jitkern.runtime.views import Buffer, View

BLOCK_ALONG = 16384  # elements of a row in one block, where vectors run along it
BLOCK_ACROSS = 128  # and where they run across the rows
BLOCK_LINES = 128  # runs of the fastest reduced axis in one block, whose sums are added one by one
MANY_ROWS = 64  # enough to keep threads busy without blocks
PAGE = 4096
NARROW = 64  # so few rows, side by side in memory, fill vectors badly
INTERLEAVED = 16  # positions of the reduced axis that then share the lanes with them


def lower_statements(plan: Plan, statements: Sequence[Statement], kept: set[Buffer]) -> None:
    """Add the kernels that leave the statements' results in the `kept` buffers."""
    flow = Flow(statements, kept)
    if not flow.stores:
        return
    reduced = next((still_axes(s.output) for s in statements if isinstance(s.operation, str)), ())
    schedule = Schedule(flow, reduced)
    work = Work(schedule.phases, flow.views, reduced, schedule.caches)
    if not _needs_split(work):
        launch(plan, work)
    else:
        _phase_by_phase(plan, Work(Schedule(flow, reduced, may_cache=False).phases, flow.views, reduced))


def _axes(work: Work) -> list[Axis]:
    return loops(work.views, memory_order(work.compacted().views), work.reduced)


def _needs_split(work: Work) -> bool:
    folds = [port.fold for port in ports(work.phases) if port.fold]
    if not folds or "argmax" in folds:
        return False
    axes = _axes(work)
    length = elements([axis for axis in axes if axis.reduced])
    if elements([axis for axis in axes if axis.reduced][:-1]) > 2 * BLOCK_LINES:
        return True
    one_pass = len(work.passes) == 1
    if not axes or axes[-1].reduced:
        few_rows = one_pass and elements([axis for axis in axes if not axis.reduced]) < MANY_ROWS
        return length > (2 if few_rows else 32) * BLOCK_ALONG
    if not one_pass and length >= 64 and _is_pages_apart(work, axes):
        return True
    return length > (4 if one_pass or _is_narrow(work, axes) else 16) * BLOCK_ACROSS


def _is_pages_apart(work: Work, axes: list[Axis]) -> bool:
    """Tell whether a column falls in so few cache sets that one pass would leave nothing for the next."""
    down = next(axis for axis in reversed(axes) if axis.reduced)
    steps = (stride * view.itemsize for stride, view in zip(down.strides, work.views, strict=True))
    return any(step != 0 and step % PAGE == 0 for step in steps)


def _is_narrow(work: Work, axes: list[Axis]) -> bool:
    """Tell whether a few rows alternate in memory, so that several of their positions can share a vector."""
    if len(axes) < 2 or axes[-1].reduced or not axes[-2].reduced:
        return False
    positions, rows = axes[-2:]
    if rows.size >= NARROW or rows.size % 32 == 0 or positions.size < 4 * INTERLEAVED:
        return False
    pairs = zip(positions.strides, rows.strides, strict=True)
    return all(between == 0 or between == within * rows.size for between, within in pairs)


def _phase_by_phase(plan: Plan, work: Work) -> None:
    """Give each phase its own kernels, with the row values that they hand on in memory."""
    views, shape = list(work.views), work.views[0].shape
    row_shape = [1 if axis in work.reduced else size for axis, size in enumerate(shape)]
    order = _full_order(work)
    places: dict[int, int] = {}

    def in_memory(port: Port) -> Port:
        if port.carried and port.place not in places:
            places[port.place] = len(views)
            views.append(View.new(row_shape, port.dtype, order).broadcast_to(shape))
        return port._replace(place=places[port.place], carried=False) if port.carried else port

    for phase in work.phases:
        sources, targets = tuple(map(in_memory, phase.sources)), tuple(map(in_memory, phase.targets))
        phases = (phase._replace(sources=sources, targets=targets),)
        if phase.folds:
            _fold(plan, Work(phases, views, work.reduced))
        elif phase.on_elements:
            launch(plan, Work(phases, views))
        else:
            row_phase = phases[0]._replace(on_elements=True)
            launch(plan, Work((row_phase,), [view._replace(shape=tuple(row_shape)) for view in views]))


def _full_order(work: Work) -> list[int]:
    moving = memory_order(work.compacted().views)
    return [axis for axis in range(work.views[0].ndim) if axis not in moving] + moving


def _fold(plan: Plan, work: Work) -> None:
    """Run one pass whose folds go to memory: in blocks, whose results are then folded, if it is long."""
    work = work.compacted()
    if not _needs_split(work):
        launch(plan, work)
        return
    axes = _axes(work)
    shape = tuple(axis.size for axis in axes)
    views = [
        v._replace(shape=shape, strides=tuple(a.strides[i] for a in axes)) for i, v in enumerate(work.views)
    ]
    work = Work(work.phases, views, tuple(i for i, axis in enumerate(axes) if axis.reduced))
    if _is_narrow(work, axes):
        _in_parts(plan, work, len(axes) - 2, INTERLEAVED, interleaved=True)
        return
    deeper = [axes[i] for i in work.reduced[1:]]
    block = (BLOCK_ALONG if axes[-1].reduced else BLOCK_ACROSS) // elements(deeper)
    if deeper:
        block = larger(smaller(block, BLOCK_LINES // elements(deeper[:-1])), 1)
    _in_parts(plan, work, work.reduced[0], block, interleaved=False)


def _in_parts(plan: Plan, work: Work, axis: int, block: Dim, interleaved: bool) -> None:
    """Cut a reduced axis into blocks and a rest. Fold within each block, or if `interleaved` across them."""
    (phase,), shape = work.phases, work.views[0].shape
    blocks = shape[axis] // block
    rest = shape[axis] - blocks * block
    part_axis = axis + interleaved  # of the two axes that replace the one, this one is kept
    reduced = tuple(i + (i > axis or (i == axis and not interleaved)) for i in work.reduced)
    counts = (block, rest) if interleaved else (blocks, int(rest != 0))
    partial_shape = [
        counts[0] + counts[1] if i == axis else 1 if i in work.reduced else n for i, n in enumerate(shape)
    ]
    partials = {port.place: View.new(partial_shape, port.dtype) for port in phase.folds}
    views = list(work.views)
    loaded = {port.place for port in phase.sources if interleaved}
    tiled = {i: _tiled(plan, views[i], axis, block) for i in loaded if views[i].strides[axis] == 0}
    whole_blocks, remainder = (0, blocks, block, 0), (blocks * block, 1, rest, counts[0])
    for first, count, length, done in [whole_blocks, remainder] if rest != 0 else [whole_blocks]:
        part = [_cut(view, axis, first, count, length) for view in views]
        for place, view in tiled.items():
            part[place] = _with_axis(view, part[place].shape, axis)
        for place, partial in partials.items():
            own = partial.narrow(axis, done, part[place].shape[part_axis])
            part[place] = _with_axis(own, part[place].shape, axis if interleaved else axis + 1)
        _fold(plan, Work(work.phases, part, reduced))
    for port in phase.folds:
        partial = partials[port.place]
        total = views[port.place]._replace(shape=partial.shape)
        wide = "float64" if port.dtype == "float32" else port.dtype  # there are few, so precision is free
        combine = _copying(Port(0, wide), Port(1, wide, fold=port.fold))
        _fold(plan, Work(combine, [partial, total], (axis,)))


def _copying(source: Port, target: Port) -> tuple[Phase]:
    return (Phase(True, Formula((Input(0),), (0,)), (source,), (target,)),)


def _cut(view: View, axis: int, first: Dim, count: Dim, length: Dim) -> View:
    """Return `count` blocks of `length` positions of an axis, as two axes."""
    shape, strides, stride = list(view.shape), list(view.strides), view.strides[axis]
    shape[axis : axis + 1], strides[axis : axis + 1] = (count, length), (stride * length, stride)
    return View(view.buffer, view.dtype, tuple(shape), tuple(strides), view.offset + first * stride)


def _with_axis(view: View, shape: Sequence[Dim], axis: int) -> View:
    """Return a view with one more axis, repeated along that and along its axes of one element."""
    strides = list(view.broadcast_to(view.shape).strides)
    strides.insert(axis, 0)
    return view._replace(shape=tuple(shape), strides=tuple(strides))


def _tiled(plan: Plan, view: View, axis: int, count: Dim) -> View:
    """Return a copy that repeats in memory, `count` times, along an axis on which a view stands still."""
    if view.strides[-1] == 0:
        return view
    still = still_axes(view)
    shape = tuple(count if i == axis else 1 if i in still else size for i, size in enumerate(view.shape))
    copy, dtype = View.new(shape, view.dtype), register_dtype(view.dtype)
    launch(plan, Work(_copying(Port(0, dtype), Port(1, dtype)), [view._replace(shape=shape), copy]))
    return copy
