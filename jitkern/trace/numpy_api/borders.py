"""`np.roll`, and the modes of `np.pad` that repeat an array's own elements, each in one pass."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jitkern.graph.basic import assign, copy
from jitkern.graph.tensor import Tensor, empty
from jitkern.primitives.concat import concat_into, parts_of
from jitkern.primitives.pad import padded_shape, width_pairs
from jitkern.runtime.sizes import larger, smaller
from jitkern.trace.numpy_api.indexing import along


def roll(x: Tensor, counts: Mapping[int, int]) -> Tensor:
    """Return `x` rolled by so many places along some axes."""
    if not counts:
        return copy(x, None, x.view.order)
    result = empty(x.shape, x.dtype, x.view.order)
    _roll_into(result, x, [(axis, counts[axis]) for axis in x.view.order if axis in counts])
    return result


def _roll_into(target: Tensor, x: Tensor, counts: list[tuple[int, int]]) -> None:
    (axis, count), *faster = counts
    length = x.shape[axis]
    moved = count % larger(length, 1)
    parts = [x.narrow(axis, length - moved, moved), x.narrow(axis, 0, length - moved)]
    if faster:
        for place, part in parts_of(target, parts, axis):
            _roll_into(place, part, faster)
    else:
        concat_into(target, parts, axis)


def pad_from_inside(x: Tensor, pad_width: Any, mode: str) -> Tensor:
    """Return `np.pad` in the mode "edge", "reflect", "symmetric" or "wrap"."""
    widths = width_pairs(pad_width, x.ndim)
    result = inside = empty(padded_shape(x.shape, widths), x.dtype, x.view.order)
    # For each padded axis, the fastest first: what is filled once it has had its turn.
    regions: list[tuple[int, Tensor]] = []
    for axis in (axis for axis in x.view.order if any(widths[axis])):
        regions.insert(0, (axis, inside))
        inside = inside.narrow(axis, widths[axis][0], x.shape[axis])
    for turn, (axis, region) in enumerate(regions):
        head, tail = _borders(x, axis, widths[axis], mode)
        if turn == 0:
            concat_into(region, [head, x, tail], axis)
        else:
            for place, border in list(parts_of(region, [head, x, tail], axis))[::2]:
                assign(place, border)
        x = region
    return result if regions else copy(x, None, x.view.order)


def _borders(x: Tensor, axis: int, widths: tuple[int, int], mode: str) -> list[Tensor]:
    """Return the two borders of an axis. Positions near its end count from there, to serve any length."""
    if x.shape[axis] == 0:
        raise ValueError(f"mode {mode!r} cannot extend axis {axis}, which is empty")
    reached = int(smaller(x.shape[axis], 2 * max(widths) + 2))
    ends = np.r_[: reached // 2, reached // 2 - reached : 0]
    sources = np.pad(ends, widths, mode).tolist()  # type: ignore[call-overload]
    head, tail = sources[: widths[0]], sources[widths[0] + reached :]
    return [along(x, axis, places).dense(x.view.order) for places in (head, tail)]
