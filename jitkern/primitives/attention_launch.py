"""Arranges attention's arrays as heads, and launches the kernels on them."""

from collections.abc import Mapping

from jitkern.generators.attention.backward import Backward
from jitkern.generators.attention.block import MOST_VECTORS, scratch_bytes
from jitkern.generators.attention.forward import Forward
from jitkern.generators.attention.problem import Matrix, Problem
from jitkern.generators.kernel import Fixed
from jitkern.graph.basic import computed_as
from jitkern.runtime import host
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import Dim, Shape, ceil_div, larger, product, smaller
from jitkern.runtime.views import ITEMSIZES, View
from jitkern.x86 import Isa

HEADS_TOGETHER = 4  # in a decoding step, if their keys lie side by side or are short
LONG = 8192  # keys, or queries, from which adding one block after another would lose accuracy


def head_count(shape: Shape) -> Dim:
    """Return the heads of an array of (..., heads, tokens, d). A plain matrix is one."""
    return shape[-3] if len(shape) > 2 else 1


class Heads:
    """Views with the same leading axes: those of the batch, the key heads, and the query heads of each."""

    def __init__(self, views: Mapping[str, View | None], causal: bool | str, isa: Isa) -> None:
        given = {name: view for name, view in views.items() if view is not None}
        *batch, self.queries, value_depth = given["out" if "out" in given else "d_out"].shape
        self.keys, self.scale = given["k"].shape[-2], given.pop("scale")
        self.depth, self.value_depth = int(given["q"].shape[-1]), int(value_depth)
        self.causal = bool(causal)
        self.diagonal = self.keys - self.queries if causal == "bottom_right" else 0
        self.dtype = computed_as(given["q"].dtype)
        self.lanes = isa.vector_bytes // ITEMSIZES[self.dtype]
        if "mask" in given:
            given["mask"] = given["mask"].broadcast_to((*given["mask"].shape[:-2], self.queries, self.keys))
        heads = batch.pop() if batch else 1
        key_heads = max(1, head_count(given["k"].shape), head_count(given["v"].shape))
        self.lengths = [*batch, key_heads, heads // key_heads]
        self.views = {name: self._split_heads(view, heads) for name, view in given.items()}
        self.is_training = "largest" in given
        self.head_strides: tuple[Dim, ...] = ()
        if self.queries == 1 and not self.is_training:
            self._use_heads_as_queries()

    def _split_heads(self, view: View, heads: Dim) -> View:
        *batch, _, group = self.lengths
        own = head_count(view.shape)
        view = view.broadcast_to((*batch, own, *view.shape[-2:]))
        *outer, head, row, column = view.strides
        strides = (head * group, head) if own == heads else (head, 0)
        return view._replace(shape=(*self.lengths, *view.shape[-2:]), strides=(*outer, *strides, row, column))

    def _use_heads_as_queries(self) -> None:
        """With one query each, heads are done together: those that share their keys, or else neighbours."""
        if self.causal:
            self.keys, self.causal = smaller(self.keys, self.diagonal + 1), False
        k, v, axis = self.views["k"], self.views["v"], len(self.lengths) - 1
        are_close = k.strides[-4] == self.depth or (self.depth <= 2 * self.lanes and not self._is_distant())
        has_enough = self.lengths[-2] % HEADS_TOGETHER == 0 and product(self.lengths) >= 2 * HEADS_TOGETHER
        if self.lengths[-1] == 1 and are_close and has_enough:
            axis, self.head_strides = axis - 1, (k.byte_strides[-4], v.byte_strides[-4])
        order = list(range(k.ndim))
        order[axis], order[-2] = order[-2], axis
        for name in self.views.keys() - {"k", "v", "pairs"}:
            self.views[name] = self.views[name].transpose(order)
        self.queries, self.lengths[axis] = self.lengths[axis], 1

    def _problem(self) -> Problem:
        axes = [axis for axis, length in enumerate(self.lengths) if length != 1]
        mask, matrices = self.views.get("mask"), []
        for name, view in self.views.items():
            *steps, stride, _ = view.byte_strides
            # With the stride in the code, one register points at all the keys of a tile.
            is_fixed = name in ("k", "v", "pairs", "d_k", "d_v") and isinstance(stride, int)
            row_stride = Fixed(int(stride)) if is_fixed else stride
            matrices.append(Matrix(name, view.dtype, view, tuple(steps[axis] for axis in axes), row_stride))
        # Rows that lie apart would crowd into few cache sets, so they are only fetched ahead from afar.
        reads_along = self.are_few and self.views["k"].strides[-2] <= 2 * self.depth
        return Problem(
            self.dtype,
            self.depth,
            self.value_depth,
            self.causal,
            mask_per_query=mask is not None and mask.strides[-2] != 0,
            mask_per_key=mask is not None and mask.strides[-1] != 0,
            is_long=self.keys >= LONG,
            prefetches=not self.head_strides and (reads_along or self._is_distant()),
            matrices=tuple(matrices),
            lengths=tuple(self.lengths[axis] for axis in axes),
            head_strides=self.head_strides,
            queries=self.queries,
            keys=self.keys,
            diagonal=self.diagonal,
            scale=self.scale,
            scale_storage=self.scale.dtype,
        )

    def _is_distant(self) -> bool:
        """Tell whether the keys and values come from memory, or nearly."""
        size = product(self.lengths[:-1]) * self.keys * (self.depth + self.value_depth)
        return size * self.views["k"].itemsize > host.cache_sizes().l3 // 4

    def _cost(self) -> Dim:
        """Return the nanoseconds of the two products."""
        queries = self.queries + 2 if self.are_few else larger(self.queries, self.lanes)
        queries = 3 * self.queries if self.head_strides else queries
        scores = product(self.lengths) * queries * (self.keys + 8)
        return scores * (self.depth + self.value_depth + 16) // (self.lanes * (14 if self.causal else 7))

    @property
    def are_few(self) -> bool:
        """Whether the queries would fill at most half a vector, and need no blocks."""
        return bool(self.head_strides) or (not self.is_training and self.queries <= self.lanes // 2)

    def launch_forward(self, plan: Plan) -> None:
        """Add the kernel. The queries past the last whole vector stay out of the blocks, if they are few."""
        if self.head_strides:
            left, rows = self.queries, HEADS_TOGETHER
        elif self.are_few:
            left, rows = self.queries, next(rows for rows in (1, 2, 4, 8) if self.queries <= rows)
        else:
            rest = 0 if self.is_training else self.queries % self.lanes
            most = min(self.lanes * 3 // 8, (self.depth + self.value_depth) // 16)  # sums across lanes cost
            left = rest * smaller(larger(most + 1 - rest, 0), 1)  # 0 if there are more, without relying on it
            rows = 2
        blocks = ceil_div(self.queries - left, MOST_VECTORS * self.lanes)
        problem, items = self._problem(), blocks + ceil_div(left, rows)
        vectors = 0 if self.are_few else 1 if self.queries <= self.lanes else MOST_VECTORS
        Forward(problem, vectors, rows, self.queries - left, blocks, items).launch(
            plan, work=product(self.lengths) * items, cost=self._cost(), scratch=scratch_bytes(problem)
        )

    def launch_backward(self, plan: Plan) -> None:
        """Add the kernel for the gradients."""
        problem, parts = self._problem(), larger(self.views["d_k"].shape[-2] // larger(self.keys, 1), 1)
        Backward(problem, self.lengths[-1], parts).launch(
            plan,
            work=product(self.lengths[:-1]) * parts,
            cost=3 * self._cost(),
            scratch=scratch_bytes(problem),
        )
