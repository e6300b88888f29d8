"""Runs a recurrent layer's stages over time: packs their weights, and shares the work among threads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jitkern.generators.recurrent.cells import Cell
from jitkern.generators.recurrent.code import RecurrentCode
from jitkern.generators.recurrent.product import Chunks
from jitkern.generators.recurrent.site import SEQUENCE, SHARED, STATE, STEP, Layout
from jitkern.generators.recurrent.stages import Product, Stage
from jitkern.graph.primitive import Implementation, Primitive, implements
from jitkern.graph.tensor import Tensor, record
from jitkern.primitives.panels import pack_panels
from jitkern.reference.rnn import check_lengths
from jitkern.runtime import host
from jitkern.runtime.plan import WORK_PER_THREAD, Callback, Plan
from jitkern.runtime.sizes import Dim, ceil_div, larger, now, smaller
from jitkern.runtime.views import ITEMSIZES
from jitkern.x86 import Isa


@dataclass(frozen=True)
class Steps(Primitive):
    """The time loop. Its inputs are the lengths, the stages' panels and the arrays, some of which it writes."""

    code: RecurrentCode
    reverse: bool
    backward: bool

    def __str__(self) -> str:
        return f"{self.code.cell.kind} steps{' backward' if self.backward else ''}"


def run_steps(
    isa: Isa,
    cell: Cell,
    stages: Sequence[Stage],
    weights: Mapping[str, Tensor],
    reads: Mapping[str, Tensor | None],
    writes: Mapping[str, Tensor | None],
    lengths: Tensor | None,
    reverse: bool,
    backward: bool = False,
) -> None:
    """Record the time loop. `weights` are (parts * units, depth), and the other arrays are dense.

    Those are (steps, batch, gates, units), (batch, gates, units) or (gates, units). The states "h" and "c" have
    slots in place of steps: two, or one more than there are steps.
    """
    lengths = None if lengths is None else lengths.dense()
    arrays = {name: x for name, x in {**reads, **writes}.items() if x is not None}
    layouts = tuple(
        Layout(
            name,
            STATE if name in ("h", "c") else {4: STEP, 3: SEQUENCE, 2: SHARED}[x.ndim],
            *map(int, x.shape[-2:]),
        )
        for name, x in arrays.items()
    )
    _, batch, _, _ = arrays["h"].shape
    storage = weights["w_hh"].dtype
    code = RecurrentCode(
        cell,
        arrays["h"].dtype,
        storage,
        tuple(stages),
        layouts,
        None if lengths is None else lengths.dtype,
        batch == 1,
    )
    panels: list[Tensor | None] = []
    for stage in stages:
        product = stage.product
        panels += (
            _pack(weights[product.weights], product, code.chunks(stage, isa)) if product else (None, None)
        )
    outputs = [x for x in writes.values() if x is not None]
    # What the loop only writes is no input, so that it may be computed straight into the caller's array.
    inputs = [x if name not in writes or name in _UPDATED else None for name, x in arrays.items()]
    record(Steps(code, reverse, backward), [lengths, *panels, *inputs], outputs)


_UPDATED = ("h", "c", "d_h", "d_c")


def _pack(matrix: Tensor, product: Product, chunks: Chunks) -> tuple[Tensor | None, Tensor]:
    """Return the panels of the whole chunks, and those of the last."""
    first, *others = sorted(product.parts)
    blocks = matrix.narrow(1, product.start * product.depth, product.depth)
    blocks = blocks.reshape((-1, chunks.units, product.depth))
    blocks = blocks.narrow(0, first, chunks.gates, others[0] - first if others else 1)
    split = chunks.units - chunks.last_units
    last = blocks.narrow(1, split, chunks.last_units).reshape((-1, product.depth))
    whole = blocks.narrow(1, 0, split).transpose((0, 2, 1))
    return (
        pack_panels(whole, chunks.format, chunks.width) if split else None,
        pack_panels(last.transpose(), chunks.format, chunks.last_width),
    )


@implements(Steps)
class Generated(Implementation[Steps]):
    """Each thread takes some sequences through all the steps, or some of the units through one stage."""

    def lower(self, plan: Plan) -> None:
        code = self.attrs.code
        self.lengths, *rest = self.inputs
        self.panels, read = rest[: 2 * len(code.stages)], rest[2 * len(code.stages) :]
        self.arrays = [*read[: len(read) - len(self.outputs)], *self.outputs]
        views = {layout.name: view for layout, view in zip(code.layouts, self.arrays, strict=True)}
        self.steps, self.batch = views["d_gates" if self.attrs.backward else "gates"].shape[:2]
        self.slot_mask = 1 if views["h"].shape[0] == 2 else -1
        if self._splits_units(plan.threads):
            with plan.repeat(self.steps) as done:
                for position, stage in enumerate(code.stages):
                    one = replace(code, stages=(stage,), by_units=True)
                    work = code.chunks(stage, self.isa).whole + 1
                    self._launch(plan, one, self.panels[2 * position : 2 * position + 2], done, 1, work)
        else:
            parts = smaller(self.batch, larger(smaller(ceil_div(self.batch, 2), plan.threads), 1))
            self._launch(plan, code, self.panels, 0, self.steps, parts)

    def _weight_bytes(self, stages: Sequence[Stage]) -> int:
        sizes = (stage.units * len(p.parts) * p.depth for stage in stages if (p := stage.product))
        return sum(sizes) * ITEMSIZES[self.attrs.code.weights]

    def _step_cost(self, stages: Sequence[Stage]) -> Dim:
        """Nanoseconds. A product costs at least as much as reading its weights, which is as two rows do."""
        vectors = self._weight_bytes(stages) // self.isa.vector_bytes
        return larger(self.batch, 2) * (vectors // 6 + sum(stage.units for stage in stages) // 2 + 20)

    def _splits_units(self, threads: int) -> bool:
        """A hand-off in every step pays if the batch is too small to share, or the weights outgrow a cache."""
        stages, batch = self.attrs.code.stages, now(self.batch)
        if threads == 1 or self.steps == 0 or now(self._step_cost(stages)) < 2 * WORK_PER_THREAD:
            return False
        large = self._weight_bytes(stages) > host.cache_sizes().l2 // 2
        return batch < 2 * threads or (large and batch < 12 * threads)

    def _launch(
        self, plan: Plan, code: RecurrentCode, panels: Sequence[Any], done: Dim, count: Dim, work: Dim
    ) -> None:
        reverse = self.attrs.reverse
        first, direction = (self.steps - 1 - done, -1) if reverse != self.attrs.backward else (done, 1)
        times = [first, count, direction, int(reverse), self.slot_mask]
        arguments = [self.steps, self.batch, self.lengths, *times, work, *panels, *self.arrays]
        explain = Callback(
            lambda lengths, gates: check_lengths(lengths, len(gates)), (self.lengths, self.arrays[0])
        )
        cost = count * self._step_cost(code.stages)
        plan.launch(code, arguments, work=work, cost=cost, on_error=explain if self.lengths else None)
