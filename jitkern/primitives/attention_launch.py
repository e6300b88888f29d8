"""Arranges attention's arrays as heads, and launches the kernels on them."""

import copy
from collections.abc import Mapping

from jitkern.generators.attention.block import MOST_VECTORS
from jitkern.generators.attention.few import MOST_DEPTH, FewQueriesCode
from jitkern.generators.attention.many import BackwardCode, ManyQueriesCode
from jitkern.generators.attention.problem import Problem
from jitkern.graph import basic
from jitkern.graph.tensor import Tensor
from jitkern.runtime.plan import Argument, Plan
from jitkern.runtime.sizes import Dim, Shape, Size, ceil_div, larger, product, smaller
from jitkern.runtime.views import ITEMSIZES, View
from jitkern.x86 import Isa

LONG = 32768  # keys, or queries, from which adding one block after another would lose accuracy


def backward_parts(key_heads: Dim, queries: Dim, keys: Dim) -> Dim:
    """Return how many parts of the queries sum their own gradients of k and v: for threads, or accuracy."""
    for_threads = smaller(8 // larger(key_heads, 1), queries // 512)
    return larger(larger(for_threads, smaller(4 * queries // LONG, 4 * queries // larger(keys, 1))), 1)


def readable(x: Tensor, repeats: bool = False) -> Tensor:
    """Return `x`, or a copy if the elements of its rows are apart.

    A mask's rows may be `repeats` of one element. Other rows' stride goes into the code, so it must not vary.
    """
    if x.ndim == 0 or x.shape[-1] == 1 or (repeats and x.view.strides[-1] == 0):
        adjacent = True
    else:
        adjacent = x.view.strides[-1] == 1
    if not repeats:
        int(x.shape[-1])  # pins the stride of dense rows
        stride = x.view.strides[-2] + 0  # arithmetic turns a pinned size into an int
        adjacent = adjacent and not (isinstance(stride, Size) and not stride.pinned)
    return x if adjacent else basic.copy(x)


def head_count(shape: Shape) -> Dim:
    """Return the heads of an array of (..., heads, tokens, d). A plain matrix is one."""
    return shape[-3] if len(shape) > 2 else 1


class Heads:
    """Views with the same leading axes: those of the batch, the key heads, and the query heads of each."""

    def __init__(self, views: Mapping[str, View | None], scale: View, causal: bool | str, isa: Isa) -> None:
        given = {name: view for name, view in views.items() if view is not None}
        *batch, self.queries, value_depth = given["out" if "out" in given else "d_out"].shape
        self.keys, self.scale, self.isa = given["k"].shape[-2], scale, isa
        self.depth, self.value_depth = int(given["q"].shape[-1]), int(value_depth)
        self.causal = bool(causal)
        self.diagonal = self.keys - self.queries if causal == "bottom_right" else 0
        self.dtype = basic.computed_as(given["q"].dtype)
        self.lanes = isa.vector_bytes // ITEMSIZES[self.dtype]
        if "mask" in given:
            mask = given["mask"]
            given["mask"] = mask.broadcast_to((*mask.shape[:-2], self.queries, self.keys))
        heads = batch.pop() if batch else 1
        key_heads = max(1, head_count(given["k"].shape), head_count(given["v"].shape))
        self.lengths = [*batch, key_heads, heads // key_heads]
        self.views = {name: self._split_heads(view, heads) for name, view in given.items()}
        if self.queries == 1 and "largest" not in given:
            self._use_heads_as_queries()

    def _split_heads(self, view: View, heads: Dim) -> View:
        *batch, _, group = self.lengths
        own = head_count(view.shape)
        view = view.broadcast_to((*batch, own, *view.shape[-2:]))
        *outer, head, row, column = view.strides
        strides = (head * group, head) if own == heads else (head, 0)
        shape = (*self.lengths, *view.shape[-2:])
        return view._replace(shape=shape, strides=(*outer, *strides, row, column))

    def _use_heads_as_queries(self) -> None:
        """With one query each, the heads that share their keys are done together."""
        if self.causal:
            self.keys, self.causal = smaller(self.keys, self.diagonal + 1), False
        *outer, group = range(len(self.lengths))
        for name in self.views.keys() - {"k", "v"}:
            self.views[name] = self.views[name].transpose((*outer, group + 1, group, group + 2))
        self.queries, self.lengths[-1] = self.lengths[-1], 1

    def _describe(self, keep_group: bool = False) -> tuple[Problem, list[Argument]]:
        axes = [axis for axis, length in enumerate(self.lengths) if length != 1]
        if keep_group and self.lengths[-1] == 1:
            axes.append(len(self.lengths) - 1)
        k, v, mask = self.views["k"], self.views["v"], self.views.get("mask")
        problem = Problem(
            self.dtype,
            self.depth,
            self.value_depth,
            int(k.byte_strides[-2]),
            int(v.byte_strides[-2]),
            len(axes),
            tuple((name, view.dtype) for name, view in self.views.items()),
            self.scale.dtype,
            self.causal,
            mask_per_query=mask is not None and mask.strides[-2] != 0,
            mask_per_key=mask is not None and mask.strides[-1] != 0,
            is_long=self.keys >= LONG,
        )
        arguments: list[Argument] = [self.queries, self.keys, self.diagonal, self.scale]
        arguments += [self.lengths[axis] for axis in axes]
        for view in self.views.values():
            arguments += [view, *(view.byte_strides[axis] for axis in (*axes, -2))]
        return problem, arguments

    def _cost(self, queries: Dim) -> Dim:
        """Return the nanoseconds of the two products, if they ran for so many queries."""
        scores = product(self.lengths) * queries * (self.keys + 8)
        return scores * (self.depth + self.value_depth + 16) // (self.lanes * (14 if self.causal else 7))

    @property
    def are_few(self) -> bool:
        """Whether the queries would fill at most half a vector, and suit the kernel for a few."""
        return self.queries <= self.lanes // 2 and max(self.depth, self.value_depth) <= MOST_DEPTH

    def launch_few(self, plan: Plan, rows: int | None = None) -> None:
        """Add the kernel for a few queries, which takes `rows` at a time."""
        problem, arguments = self._describe()
        code = FewQueriesCode(problem, rows or (1 if self.queries <= 1 else 2 if self.queries == 2 else 4))
        work = product(self.lengths) * ceil_div(self.queries, code.rows)
        plan.launch(code, arguments, work=work, cost=self._cost(self.queries + 2), scratch=code.scratch)

    def launch_many(self, plan: Plan) -> None:
        """Add the kernel for many queries. A few that are left over whole vectors go to the other kernel."""
        left = self._left_over()
        problem, arguments = self._some(0, self.queries - left)._describe()
        code = ManyQueriesCode(problem)
        work = product(self.lengths) * ceil_div(self.queries - left, MOST_VECTORS * self.lanes)
        cost = self._cost(larger(self.queries, self.lanes))
        plan.launch(code, arguments, work=work, cost=cost, scratch=code.scratch)
        if isinstance(left, Size) or left:
            self._some(self.queries - left, left).launch_few(plan, rows=2)

    def _left_over(self) -> Dim:
        """Return the queries past the last whole vector if they are few, or 0, without relying on which."""
        if "largest" in self.views or self.views["k"].itemsize < 4 or max(self.depth, self.value_depth) > 128:
            return 0
        rest = self.queries % self.lanes
        return rest * smaller(larger(self.lanes * 3 // 8 + 1 - rest, 0), 1)

    def _some(self, first: Dim, count: Dim) -> "Heads":
        """Return the same heads with only some of their queries."""
        part = copy.copy(self)
        part.queries, part.diagonal = count, self.diagonal + first
        part.views = self.views | {
            name: view.narrow(view.ndim - 2, first, count)
            for name, view in self.views.items()
            if name in ("q", "out", "mask")
        }
        return part

    def launch_backward(self, plan: Plan, parts: Dim, strides: list[Dim]) -> None:
        """Add the kernel for the gradients. Those of k and v have `parts`, which lie `strides` apart."""
        problem, arguments = self._describe(keep_group=True)
        code, cost = BackwardCode(problem), 3 * self._cost(larger(self.queries, self.lanes))
        work = product(self.lengths[:-1]) * parts
        plan.launch(code, [*arguments, parts, *strides], work=work, cost=cost, scratch=code.scratch)
