"""Runs statements as one kernel, or as several where a reduction is too long or too narrow for one.

Blocks depend on the shape alone, so threads may share them without changing a bit of the result.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jitkern.generators.formula import Formula, Input
from jitkern.generators.rows.launch import launch
from jitkern.generators.rows.nest import Axis, Nest, elements
from jitkern.generators.rows.phases import Phase, Port, Schedule
from jitkern.generators.rows.statements import Flow, Statement, register_dtype, still_axes
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import Dim, larger, product, smaller
from jitkern.runtime.views import Buffer, View

BLOCK_ALONG = 16384  # elements of a row in one block, where vectors run along it
BLOCK_ACROSS = 128  # and where they run across the rows
BLOCK_LINES = 128  # runs of the fastest reduced axis in one block, whose sums are added one by one
MANY_ROWS = 64  # enough to keep threads busy without blocks
PAGE = 4096
NARROW = 64  # a fastest axis that is shorter fills vectors badly
INTERLEAVED = 16  # positions of a reduced axis that share vectors with a narrow kept one
WIDEST_TILED = 2048  # elements of a row that is repeated in memory, and should stay in the nearest cache


class Cut(NamedTuple):
    """A reduced axis in blocks. A first step folds within each block, or if `interleaved` across them."""

    axis: int
    block: Dim
    interleaved: bool = False


def lower_statements(plan: Plan, statements: Sequence[Statement], kept: set[Buffer]) -> None:
    """Add the kernels that leave the statements' results in the `kept` buffers."""
    flow = Flow(statements, kept)
    if not flow.stores:
        return
    reduced = next((still_axes(s.output) for s in statements if isinstance(s.operation, str)), ())
    schedule = Schedule(flow, reduced)
    nest = Nest(schedule.phases, flow.views, reduced, schedule.caches).simplified()
    if _cut(nest) is None:
        launch(plan, _widened(plan, nest))
    else:
        _phase_by_phase(plan, Nest(Schedule(flow, reduced, may_cache=False).phases, flow.views, reduced))


def _cut(nest: Nest) -> Cut | None:
    """Return how to reduce in two steps, if one would be slow, inexact or hard to share among threads."""
    axes, one_pass = nest.axes, len(nest.passes) == 1
    if not nest.reduced or any(port.fold == "argmax" for port in nest.folds):
        return None
    inner, fastest = [axes[i] for i in nest.reduced], axes[-1]
    length, lines = elements(inner), elements(inner[:-1])
    if fastest.reduced:
        widest = 4 * NARROW if one_pass and len(nest.folds) == 1 else NARROW  # whose strips are longer
        if lines > 1 and fastest.size < smaller(8 * lines, widest) and not axes[-2].reduced:
            return Cut(len(axes) - 1, fastest.size, interleaved=True)  # such as a group's channels, when last
        few_rows = one_pass and elements(axis for axis in axes if not axis.reduced) < MANY_ROWS
        too_long = length > (2 if few_rows else 32) * BLOCK_ALONG
    elif length > 4 * BLOCK_ACROSS and _alternate(axes[-2], fastest):
        return Cut(len(axes) - 2, INTERLEAVED, interleaved=True)
    else:
        # A column whose elements are pages apart falls in few cache sets, so a second pass finds none of it.
        steps = (view.byte_strides[nest.reduced[-1]] for view in nest.views)
        evicted = not one_pass and length >= 64 and any(step != 0 and step % PAGE == 0 for step in steps)
        too_long = evicted or length > (4 if one_pass else 12) * BLOCK_ACROSS
    if not too_long and lines <= 2 * BLOCK_LINES:
        return None
    block = (BLOCK_ALONG if fastest.reduced else BLOCK_ACROSS) // elements(inner[1:])
    if len(inner) > 1:
        block = larger(smaller(block, BLOCK_LINES // elements(inner[1:-1])), 1)
    return Cut(nest.reduced[0], block)


def _alternate(positions: Axis, rows: Axis) -> bool:
    """Tell whether a few rows alternate in memory, so that several of their positions can share a vector."""
    if not positions.reduced or positions.size < 4 * INTERLEAVED or rows.size >= NARROW:
        return False
    return rows.size % 32 != 0 and all(positions.strides[i] == 0 for i in rows.breaks(positions))


def _phase_by_phase(plan: Plan, nest: Nest) -> None:
    """Give each phase its own kernels, with the row values that they hand on in memory."""
    nest = nest.simplified()
    views, shape = list(nest.views), nest.views[0].shape
    row_shape = tuple(1 if axis in nest.reduced else size for axis, size in enumerate(shape))
    places: dict[int, int] = {}

    def in_memory(port: Port) -> Port:
        if port.carried and port.place not in places:
            places[port.place] = len(views)
            views.append(View.new(row_shape, port.dtype).broadcast_to(shape))
        return port._replace(place=places[port.place], carried=False) if port.carried else port

    for phase in nest.phases:
        alone = (phase.rewired(in_memory)._replace(on_elements=True),)
        seen = views if phase.on_elements else [view._replace(shape=row_shape) for view in views]
        _one_pass(plan, Nest(alone, seen, nest.reduced if phase.folds else ()))


def _one_pass(plan: Plan, nest: Nest) -> None:
    """Run a pass whose results go to memory. If it is cut, fold the parts, and then their results."""
    nest = nest.simplified()
    cut = _cut(nest)
    if cut is None:
        launch(plan, _widened(plan, nest))
        return
    partials = _fold_parts(plan, nest, cut)
    totals = [nest.views[port.place]._replace(shape=partial.shape) for port, partial in partials.items()]
    _copy(plan, list(partials.values()), totals, [port.fold for port in partials], cut.axis)


def _fold_parts(plan: Plan, nest: Nest, cut: Cut) -> dict[Port, View]:
    """Fold the whole blocks, and the rest. Return each fold's results, side by side along the cut axis."""
    (axis, block, interleaved), shape = cut, nest.views[0].shape
    blocks = shape[axis] // block
    rest = shape[axis] - blocks * block
    parts: list[tuple[Dim, Dim]] = [(blocks, block), (1, rest)] if rest != 0 else [(blocks, block)]
    counts = [part[interleaved] for part in parts]  # of results
    partial_shape = [sum(counts) if i == axis else 1 if i in nest.reduced else n for i, n in enumerate(shape)]
    partials = {port: View.new(partial_shape, port.dtype) for port in nest.folds}
    reduced = tuple(i + (i > axis or (i == axis and not interleaved)) for i in nest.reduced)
    for part, count, first, done in zip(parts, counts, (0, blocks * block), (0, counts[0]), strict=False):
        views = [_in_blocks(view, axis, first, *part) for view in nest.views]
        for port, partial in partials.items():
            results = _in_blocks(partial, axis, done, *((1, count) if interleaved else (count, 1)))
            views[port.place] = results.broadcast_to(views[port.place].shape)
        _one_pass(plan, Nest(nest.phases, views, reduced))
    return partials


def _in_blocks(view: View, axis: int, first: Dim, count: Dim, length: Dim) -> View:
    """Return `count` blocks of `length` positions of an axis, as two axes."""
    shape, strides, stride = list(view.shape), list(view.strides), view.strides[axis]
    shape[axis : axis + 1], strides[axis : axis + 1] = (count, length), (stride * length, stride)
    return View(view.buffer, view.dtype, tuple(shape), tuple(strides), view.offset + first * stride)


def _widened(plan: Plan, nest: Nest) -> Nest:
    """Merge a narrow fastest axis with the next, if only small broadcast inputs keep the two apart."""
    axes, views = nest.axes, list(nest.views)
    if len(axes) < 3 or axes[-1].reduced or axes[-2].reduced or axes[-1].size >= NARROW:
        return nest
    apart = axes[-1].breaks(axes[-2])
    slower = [axis.size if any(axis.strides[i] for i in apart) else 1 for axis in axes[:-2]]
    shape = (*slower, axes[-2].size, axes[-1].size)
    is_small = product(shape[-2:]) <= WIDEST_TILED and 8 * len(apart) * product(shape) <= elements(axes)
    if not is_small or nest.written.intersection(apart):
        return nest
    # Columns such as a weight come along, since a copy is aligned.
    columns = {i for i, view in enumerate(views) if not any(view.strides[:-2]) and view.strides[-1]}
    apart = sorted({*apart, *(columns - nest.written)})
    tiled = [View.new(shape, views[i].dtype) for i in apart]
    _copy(plan, [views[i]._replace(shape=shape) for i in apart], tiled)
    for i, view in zip(apart, tiled, strict=True):
        views[i] = view.broadcast_to(views[i].shape)
    return nest._replace(views=views).simplified()


def _copy(
    plan: Plan, sources: list[View], targets: list[View], folds: Sequence[str] = (), axis: int = 0
) -> None:
    """Copy some views in one pass, or fold them along an axis. Parts are few, so float64 costs nothing."""
    dtypes = ["float64" if folds and x.dtype == "float32" else register_dtype(x.dtype) for x in sources]
    places = range(len(sources))
    inputs = tuple(Port(i, dtypes[i]) for i in places)
    outputs = tuple(Port(len(sources) + i, dtypes[i], fold=folds[i] if folds else "") for i in places)
    phase = Phase(True, Formula(tuple(map(Input, places)), tuple(places)), inputs, outputs)
    _one_pass(plan, Nest((phase,), sources + targets, (axis,) if folds else ()))
