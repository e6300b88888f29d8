"""Runs a recurrent layer's stages over time: packs their weights, and shares the work among threads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from jitkern.generators.brgemm import Format
from jitkern.generators.brgemm.narrow import ZERO_POINT
from jitkern.generators.recurrent.cells import Cell
from jitkern.generators.recurrent.code import RecurrentCode
from jitkern.generators.recurrent.product import Chunks
from jitkern.generators.recurrent.site import SEQUENCE, SHARED, STATE, STEP, Layout
from jitkern.generators.recurrent.stages import Product, Stage
from jitkern.graph.basic import reduce
from jitkern.graph.constant import stored
from jitkern.graph.primitive import Implementation, Primitive, implements
from jitkern.graph.tensor import Tensor, record
from jitkern.primitives.products.narrow import LONGEST_QUANTIZED, PAIRS, QUADS
from jitkern.primitives.products.panels import pack_panels
from jitkern.reference.rnn import check_lengths
from jitkern.runtime import host
from jitkern.runtime.plan import WORK_PER_THREAD, Callback, Plan
from jitkern.runtime.sizes import Dim, ceil_div, larger, now, smaller
from jitkern.runtime.views import ITEMSIZES, Array, View
from jitkern.x86 import Isa

_UPDATED = ("h", "c", "d_h", "d_c")  # the arrays that the loop both reads and writes
_SHORTEST_NARROWED = 48  # below this depth, narrowing h at each step takes longer than it saves


@dataclass(frozen=True)
class Steps(Primitive):
    """The time loop. It takes the lengths, the stages' panels and the arrays, some of which it writes."""

    code: RecurrentCode
    reverse: bool
    backward: bool

    def __str__(self) -> str:
        return f"{self.code.cell.kind} steps{' backward' if self.backward else ''}"


def run_steps(
    isa: Isa,
    cell: Cell,
    stages: Sequence[Stage],
    weights: Mapping[str, Tensor | None],
    reads: Mapping[str, Tensor | None],
    writes: Mapping[str, Tensor],
    lengths: Tensor | None,
    reverse: bool,
    backward: bool = False,
) -> None:
    """Record the time loop. `weights` are (parts * units, depth), and the other arrays are dense.

    Those are (steps, batch, gates, units), (batch, gates, units) or (gates, units). The states "h" and "c"
    have slots in place of steps: two, or one more than there are steps.
    """
    dtype = next(x.dtype for x in writes.values())
    matrices = {name: _choose_format(w, dtype, isa) for name, w in weights.items() if w is not None}
    arrays = {name: x for name, x in reads.items() if x is not None}
    for stage in stages:
        if stage.product:
            arrays |= _scales(stage.product.weights, matrices[stage.product.weights], stage.units)
    arrays |= writes
    code = RecurrentCode(
        cell,
        dtype,
        tuple(stages),
        tuple(matrices[s.product.weights].format if s.product else Format(dtype, dtype) for s in stages),
        tuple(_layout(name, x) for name, x in arrays.items()),
        None if lengths is None else lengths.dtype,
        single=arrays["h"].shape[1] == 1,
    )
    inputs = [None if lengths is None else lengths.dense()]
    for position, product in enumerate(stage.product for stage in stages):
        if product:
            inputs += _pack(matrices[product.weights].values, product, code.chunks(position, isa))
        else:
            inputs += [None, None]
    # What the loop only writes is no input, so that it may be computed straight into the caller's array.
    inputs += [x if name not in writes or name in _UPDATED else None for name, x in arrays.items()]
    record(Steps(code, reverse, backward), inputs, list(writes.values()))


def _layout(name: str, x: Tensor) -> Layout:
    indexing = STATE if name in ("h", "c") else {4: STEP, 3: SEQUENCE, 2: SHARED}[x.ndim]
    return Layout(name, indexing, int(x.shape[-2]), int(x.shape[-1]))


class _Matrix(NamedTuple):
    """Weights as a product reads them."""

    format: Format
    values: Tensor
    scales: Tensor | None = None  # one for each row of int8 values


def _choose_format(w: Tensor, dtype: str, isa: Isa) -> _Matrix:
    """Narrow constants use the dot-product instructions. Widening on load only pays beyond the cache."""
    narrow = stored(w) if dtype == "float32" else None
    if narrow and narrow.scales is not None and narrow.scales.shape[1] != 1:
        narrow = None
    values, scales = narrow or (w, None)
    if narrow and _SHORTEST_NARROWED <= w.shape[1] <= LONGEST_QUANTIZED:
        format = {"bfloat16": isa.bf16 and PAIRS, "int8": isa.vnni and QUADS}.get(values.dtype)
        if format:
            return _Matrix(format, values, scales)
    if now(w.size) * ITEMSIZES[dtype] > host.cache_sizes().l2:
        return _Matrix(Format(dtype, values.dtype), values, scales)
    return _Matrix(Format(dtype, dtype), w)


def _scales(name: str, matrix: _Matrix, units: int) -> dict[str, Tensor]:
    """Return the scales of int8 weights, and what the zero point of a quantized source adds to the sums."""
    if matrix.scales is None:
        return {}
    columns = {f"{name} scales": matrix.scales.broadcast_to((matrix.values.shape[0], 1))}
    if matrix.format == QUADS:
        columns[f"{name} offsets"] = reduce("sum", matrix.values, [1], "int32") * ZERO_POINT
    return {key: column.dense().reshape((-1, units)) for key, column in columns.items()}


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

    steps: Dim
    batch: Dim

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
                for at, stage in enumerate(code.stages):
                    one = replace(code, stages=(stage,), formats=(code.formats[at],), by_units=True)
                    work = code.chunks(at, self.isa).whole + 1
                    self._launch(plan, one, self.panels[2 * at : 2 * at + 2], done, 1, work)
        else:
            parts = smaller(ceil_div(self.batch, 2), plan.threads)
            self._launch(plan, code, self.panels, 0, self.steps, parts)

    def _step_cost(self, code: RecurrentCode) -> Dim:
        """Nanoseconds. A product costs at least as much as reading its weights, which is as two rows do."""
        vectors = _weight_bytes(code) // self.isa.vector_bytes
        return larger(self.batch, 2) * (vectors // 6 + sum(stage.units for stage in code.stages) // 2 + 20)

    def _splits_units(self, threads: int) -> bool:
        """A hand-off in each step pays if the batch is too small to share, or the weights outgrow a cache."""
        code, batch = self.attrs.code, now(self.batch)
        if threads == 1 or self.steps == 0 or now(self._step_cost(code)) < 3 * WORK_PER_THREAD // 2:
            return False
        return batch < 2 * threads or (_weight_bytes(code) > host.cache_sizes().l2 and batch < 12 * threads)

    def _launch(
        self, plan: Plan, code: RecurrentCode, panels: Sequence[View], done: Dim, count: Dim, work: Dim
    ) -> None:
        reverse = self.attrs.reverse
        first, direction = (self.steps - 1 - done, -1) if reverse != self.attrs.backward else (done, 1)
        times = [first, count, direction, int(reverse), self.slot_mask]
        arguments = [self.steps, self.batch, self.lengths, *times, work, *panels, *self.arrays]
        explain = Callback(_explain_lengths, (self.lengths, self.arrays[0])) if self.lengths else None
        cost, scratch = count * self._step_cost(code), self.batch * code.scratch_row
        if code.by_units:  # the threads are already awake, and keep their own weights in their caches
            cost = cost * 2
        plan.launch(code, arguments, work=work, cost=cost, scratch=scratch, on_error=explain)


def _weight_bytes(code: RecurrentCode) -> int:
    return sum(
        stage.units * len(stage.product.parts) * stage.product.depth * ITEMSIZES[format.b]
        for stage, format in zip(code.stages, code.formats, strict=True)
        if stage.product
    )


def _explain_lengths(lengths: Array, gates: Array) -> None:
    check_lengths(lengths, len(gates))
