"""Adds the kernel of one nest to a plan, with its arguments and its scratch memory."""

from __future__ import annotations

from dataclasses import replace

from jitkern.generators.rows.kernel import RowsCode
from jitkern.generators.rows.nest import Axis, Nest, elements
from jitkern.generators.rows.operands import STILL, STRIDED, UNIT, Operand
from jitkern.generators.rows.phases import Port
from jitkern.generators.rows.statements import still_axes
from jitkern.generators.rows.tuning import LONG_ROW, Tuning
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import Dim, ceil_div, now
from jitkern.runtime.views import ITEMSIZES, View

LARGE_BYTES = 24 << 20  # of all operands, from which the output would leave the caches unread anyway


def launch(plan: Plan, nest: Nest) -> None:
    """Add one kernel that does the work of a simplified nest."""
    element_bytes = sum(view.itemsize for view in nest.views if not still_axes(view))
    total_bytes = now(elements(nest.axes)) * element_bytes
    large = total_bytes >= LARGE_BYTES * min(plan.threads, 2)  # one core can saturate streaming stores
    if nest.caches and not large:
        nest = _cached_in_output(nest)
    tuning = Tuning(nest, plan.isa.vector_bytes, total_bytes, large)
    code, kept, axes = tuning.code, tuning.kept, tuning.axes

    arguments: list[View | Dim] = [axis.size for axis in axes]
    for i, (view, operand) in enumerate(zip(nest.views, code.operands, strict=True)):
        strides = zip(axes, operand.steps, strict=True)
        arguments += [view, *(axis.strides[i] * view.itemsize for axis, step in strides if step == STRIDED)]
    scratch: Dim = 0
    for dtype in nest.caches:
        operand, cache_strides, size = _cache(code, dtype, tuning.inner)
        code = replace(code, operands=(*code.operands, operand))
        arguments += [scratch, *cache_strides]
        scratch = scratch + size
    items = elements(kept[:-1]) * ceil_div(kept[-1].size, code.item)
    picoseconds = max(80 * (tuning.cost + 4 * len(nest.passes)) // code.lanes, 7 * element_bytes)
    plan.launch(code, arguments, work=items, cost=elements(axes) * picoseconds // 1000, scratch=scratch)


def _cached_in_output(nest: Nest) -> Nest:
    """Keep what a long row hands to its last pass in the result, so that less competes for the caches."""
    row, stores = nest.axes[-1], nest.passes[-1].stores
    if not stores or not row.reduced or nest.in_place:
        return nest
    place, output = stores[0].place, nest.views[stores[0].place]
    if list(nest.caches) != [output.dtype] or row.strides[place] != 1 or now(row.size) < LONG_ROW:
        return nest

    def moved(port: Port) -> Port:
        return port._replace(place=place) if port.place == len(nest.views) and not port.carried else port

    return nest._replace(phases=tuple(phase.rewired(moved) for phase in nest.phases), caches=())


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
