"""Joining arrays along an axis."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any, ClassVar

import numpy as np

from jitkern.generators.blocks import BYTES_PER_NANOSECOND, merged_axes
from jitkern.generators.splice import STREAM_RUNS_FROM, JoinColumns, JoinRuns, repeats, splicing
from jitkern.graph.basic import assign, promote
from jitkern.graph.checks import axis_index
from jitkern.graph.function import public
from jitkern.graph.primitive import Composition, Implementation, Primitive, implements
from jitkern.graph.tensor import Node, Tensor, apply, empty, record
from jitkern.runtime.plan import Plan
from jitkern.runtime.program import MAX_ARGUMENTS
from jitkern.runtime.sizes import Dim, product
from jitkern.runtime.views import Array, View, numpy_dtype

_MOST_SOURCES = 12
_MOST_COLUMNS = 16  # that are shuffled in registers
_LONGEST_ROW = 1 << 18  # bytes; threads share whole rows
_RUNS_IN_A_LAUNCH = MAX_ARGUMENTS // 3  # each has a target, a source and a size


@public(static=["axis"], sequences=["arrays"])
def concat(arrays: Sequence[Tensor], axis: int | None = 0) -> Tensor:
    """Join arrays along `axis`, or flattened if it is None. The result has their memory order."""
    if isinstance(arrays, Tensor):
        raise TypeError(f"arrays must be a list or tuple of arrays, not one array of shape {arrays.shape}")
    if not arrays:
        raise ValueError("arrays is empty: there is nothing to concatenate")
    if axis is None:
        arrays, axis = [x.reshape([x.size]) for x in arrays], 0
    first = arrays[0]
    if first.ndim == 0:
        raise ValueError("arrays[0] has no axes, so it cannot be concatenated")
    axis = axis_index("axis", axis, first.ndim)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for index, x in enumerate(arrays):
        if x.ndim != first.ndim or x.shape[:axis] != before or x.shape[axis + 1 :] != after:
            raise ValueError(
                f"arrays[{index}] has shape {x.shape}, which must match {first.shape} but for axis {axis}"
            )
    shape = (*before, sum(x.shape[axis] for x in arrays), *after)
    telling = next((x for x in arrays if x.shape[axis] > 1), first)  # an axis of length 1 shows no order
    dtype = promote(*arrays)
    return apply(Concat(axis, dtype), arrays, shape, dtype, telling.view.order)


def concat_into(target: Tensor, arrays: Sequence[Tensor], axis: int) -> None:
    """Join arrays in a view of a tensor that none of them shares."""
    record(Concat(axis, target.dtype), arrays, [target])


@dataclass(frozen=True)
class Concat(Primitive):
    """Any number of arrays, joined along `axis` into one of `dtype`."""

    takes_any_order: ClassVar[bool] = True
    axis: int = 0
    dtype: str = "float32"

    def reference(self, *arrays: Array) -> Array:
        return np.concatenate([x.astype(numpy_dtype(self.dtype), copy=False) for x in arrays], self.axis)

    def gradient(self, node: Node, grads: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        return [part for part, _ in parts_of(grads[0], node.inputs, self.axis)]

    def call(self, arrays: Sequence[Tensor]) -> Tensor:
        return concat(arrays, self.axis)

    def example(self) -> tuple[list[Array]]:
        shape = (4,) * (self.axis + 1 if self.axis >= 0 else -self.axis)
        return ([self.example_array(*shape) for _ in range(2)],)


def parts_of(whole: Tensor, arrays: Sequence[Tensor], axis: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the part of `whole` that each array fills, with that array."""
    start: Dim = 0
    for x in arrays:
        yield whole.narrow(axis, start, x.shape[axis]), x
        start = start + x.shape[axis]


@implements(Concat)
class Spliced(Implementation[Concat]):
    """One pass over the result, for arrays that each give a short run to every one of its rows."""

    def _split(self) -> tuple[list[tuple[View, Dim]], Sequence[int], Sequence[int]]:
        """Return each source with the bytes of its run, the axes that number the rows, and those within."""
        order = self.outputs[0].order
        place = order.index(self.attrs.axis % len(order))
        runs = [(x, product(x.shape[axis] for axis in order[place:]) * x.itemsize) for x in self.inputs]
        return [(x, size) for x, size in runs if size != 0], order[:place], order[place:]

    def can_use(self) -> bool | str:
        (target,), (runs, outer, inner) = self.outputs, self._split()
        if not 1 < len(runs) <= _MOST_SOURCES or any(x.dtype != target.dtype for x in self.inputs):
            return f"it takes 2 to {_MOST_SOURCES} arrays of one dtype"
        if product(target.shape[axis] for axis in outer) < 2 or sum(size for _, size in runs) > _LONGEST_ROW:
            return "the runs are long enough to be copied one by one"
        views = [target, *(x for x, _ in runs if not repeats(x))]
        return all(view.is_dense(inner) for view in views) or "the runs are not contiguous"

    def lower(self, plan: Plan) -> None:
        (target,), (runs, outer, _) = self.outputs, self._split()
        axes = merged_axes([target, *(x for x, _ in runs if not repeats(x))], outer)
        (rows, strides), size = axes[0], target.itemsize
        steps = (sum(run for _, run in runs), *(run for x, run in runs if not repeats(x)))
        # Shuffling four columns of a vector of rows takes about as long as moving a run of each row.
        most = min(plan.isa.vector_bytes // max(size, 4) * len(runs) // 4, _MOST_COLUMNS)
        if len(axes) == 1 and strides == steps and steps[0] <= most * size and rows >= 32:
            widths, fills = zip(*((int(run) // size, repeats(x)) for x, run in runs), strict=True)
            arguments, cost = [target, *(x for x, _ in runs)], rows * steps[0] // BYTES_PER_NANOSECOND
            plan.launch(JoinColumns(f"int{8 * size}", widths, fills), arguments, work=rows, cost=cost)
        else:
            splicing(target, runs, axes, plan.isa).lower(plan)


@implements(Concat)
class Joined(Implementation[Concat]):
    """Many arrays that each fill one run of the result. One is too small to split, so threads share them."""

    def _runs(self) -> list[tuple[View, View, Dim]]:
        """Return the part of the result, the source and the bytes of each array."""
        target, axis = self.outputs[0], self.attrs.axis
        starts = accumulate((x.shape[axis] for x in self.inputs), initial=0)
        pairs = zip(starts, self.inputs, strict=False)
        return [(target.narrow(axis, start, x.shape[axis]), x, x.size * x.itemsize) for start, x in pairs]

    def can_use(self) -> bool | str:
        dtype, order = self.outputs[0].dtype, self.outputs[0].order
        # An array that the plan computes is better stored straight in its place.
        if len(self.inputs) < 8 or not all(x.buffer.is_argument and x.dtype == dtype for x in self.inputs):
            return "it takes 8 or more arguments of one dtype"
        runs = self._runs()
        if not all(part.is_dense(order) and x.is_dense(order) for part, x, _ in runs):
            return "the runs are not contiguous"
        fit = all(self.isa.vector_bytes <= size <= _LONGEST_ROW for *_, size in runs)
        return fit or "a run is very short or long"

    def lower(self, plan: Plan) -> None:
        runs, target = self._runs(), self.outputs[0]
        code = JoinRuns(stream=target.size * target.itemsize >= max(STREAM_RUNS_FROM, 4096 * len(runs)))
        for first in range(0, len(runs), _RUNS_IN_A_LAUNCH):
            batch = runs[first : first + _RUNS_IN_A_LAUNCH]
            cost = sum(size for *_, size in batch) // BYTES_PER_NANOSECOND
            plan.launch(code, list(chain(*batch)), work=len(batch), cost=cost)


@implements(Concat)
class Turned(Composition[Concat]):
    """Many single columns are joined as rows and then transposed, so that none passes over the result."""

    def can_use(self) -> bool | str:
        (target,), count = self.outputs, len(self.inputs)
        axis = self.attrs.axis % target.ndim
        is_thin = target.strides[axis] == 1 and count > _MOST_SOURCES and target.shape[axis] <= 2 * count
        return (is_thin and target.size > 32 * target.shape[axis]) or "it takes many long columns"

    def expand(self, *tensors: Tensor) -> None:
        (target,), axis = self.outputs, self.attrs.axis % tensors[0].ndim
        rows = empty(target.shape, target.dtype, sorted(target.order, key=lambda each: each != axis))
        concat_into(rows, tensors, axis)
        assign(Tensor(target), rows)


@implements(Concat)
class Copied(Composition[Concat]):
    """One copy for each array, which can convert, transpose, and fuse with what computes the array."""

    def expand(self, *tensors: Tensor) -> None:
        for part, x in parts_of(Tensor(self.outputs[0]), tensors, self.attrs.axis):
            assign(part, x)
