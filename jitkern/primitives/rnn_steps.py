"""Runs a recurrent layer's stages over time: packs their weights, and shares the work among threads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from jitkern.generators.brgemm import Format
from jitkern.generators.brgemm.narrow import ZERO_POINT
from jitkern.generators.recurrent.cells import Cell
from jitkern.generators.recurrent.code import RecurrentCode
from jitkern.generators.recurrent.product import Product
from jitkern.generators.recurrent.site import Layout
from jitkern.generators.recurrent.stages import Stage
from jitkern.graph.basic import computed_as, reduce
from jitkern.graph.constant import stored
from jitkern.graph.primitive import Implementation, Primitive, implements
from jitkern.graph.tensor import Tensor, empty, is_constant, record
from jitkern.primitives.products.narrow import LONGEST_QUANTIZED, PAIRS, QUADS
from jitkern.primitives.products.panels import pack_panels
from jitkern.reference.rnn import check_lengths
from jitkern.runtime import host
from jitkern.runtime.callback import Callback
from jitkern.runtime.plan import WORK_PER_THREAD, Plan
from jitkern.runtime.sizes import Dim, ceil_div, larger, now, round_up, smaller
from jitkern.runtime.views import ITEMSIZES
from jitkern.x86 import Isa

_SHORTEST_NARROWED = 48  # below this depth, narrowing h at each step takes longer than it saves
_MOST_USES_UNPACKED = 6  # so few rows, over all the steps, do not repay the packing of weights
_SHORTEST_UNPACKED = 32
_LARGEST_PART = 96  # sequences that go through the steps together, with their sums in the cache


@dataclass(frozen=True)
class Steps(Primitive):
    """The time loop. It takes the arrays of its code's layouts, of which it writes the last few."""

    code: RecurrentCode
    descending: bool

    def __str__(self) -> str:
        return f"{self.code.cell.kind} steps"


def padded(units: int) -> int:
    """Return the length of a row that has room for whole vectors."""
    return round_up(units, 16)


def run_steps(
    isa: Isa,
    cell: Cell,
    stages: Sequence[Stage],
    weights: Mapping[str, Tensor],
    reads: Mapping[str, Tensor],
    writes: Mapping[str, Tensor],
    descending: bool,
    first_states: Sequence[Tensor],
) -> None:
    """Record the time loop. `weights` are (columns, depth). Of `first_states`, only the magnitude is read.

    The other arrays are (steps, batch, columns), (batch, columns), or (columns,) if sequences share them.
    """
    dtype, (steps, batch, _) = reads["h"].dtype, writes["y" if "y" in writes else "d_gates"].shape
    arrays, stages = dict(reads), list(stages)
    factors = [*weights.values(), *([reads["peephole"]] if "peephole" in reads else [])]
    if steps == 1 and len(factors) == 1 and not any(isinstance(stage, Product) for stage in stages[1:]):
        factors = []  # none of the loop's results meets a weight
    if factors := [*factors, *first_states]:
        largest = [reduce("fmax", abs(w.astype(dtype)), range(w.ndim)).reshape((1,)) for w in factors]
        arrays["largest"] = sum(largest[1:], largest[0])
    for position, stage in enumerate(stages):
        if isinstance(stage, Product):
            product = replace(stage, single=batch == 1)
            stages[position], packed = _pack(product, weights[stage.weights], steps * batch, isa)
            arrays |= {name: x.reshape((-1,)) for name, x in packed.items()}
    reach = max(stage.first_column + stage.columns for stage in stages if isinstance(stage, Product))
    writes = {**writes, "sums": empty((batch, padded(reach + 15)), dtype)}  # the last gate's last vector too
    layouts = [
        Layout(name, x.dtype, x.ndim == 3, int(x.shape[-1]) * ITEMSIZES[x.dtype] if x.ndim > 1 else 0)
        for name, x in {**arrays, **writes}.items()
    ]
    code = RecurrentCode(cell, dtype, tuple(stages), tuple(layouts), single=batch == 1)
    updated = [x for name, x in writes.items() if name in ("d_h", "d_c")]
    record(Steps(code, descending), [*(x.dense() for x in arrays.values()), *updated], list(writes.values()))


def _pack(product: Product, weights: Tensor, uses: Dim, isa: Isa) -> tuple[Product, dict[str, Tensor]]:
    """Return a product with its format chosen, and the arrays that it reads for its weights.

    Narrow constants use the dot-product instructions. Widening on load only pays beyond the cache.
    """
    dtype = computed_as(weights.dtype)
    rows = weights.narrow(0, product.first_column, product.columns)
    block = rows.narrow(1, product.first_input, product.depth)
    is_wide = min(product.columns, product.depth) >= _SHORTEST_UNPACKED
    if is_wide and not is_constant(weights) and block.view.is_dense() and uses <= _MOST_USES_UNPACKED:
        return replace(product, format=Format(dtype, block.dtype), is_packed=False), {product.name: block}
    narrow = stored(block) if dtype == "float32" else None
    if narrow and narrow.scales is not None and narrow.scales.shape[1] != 1:
        narrow = None
    values, scales = narrow or (block, None)
    dotted = {"bfloat16": isa.bf16 and PAIRS, "int8": isa.vnni and QUADS}.get(values.dtype)
    if narrow and dotted and _SHORTEST_NARROWED <= product.depth <= LONGEST_QUANTIZED:
        format = dotted
    elif now(weights.size) * ITEMSIZES[dtype] > host.cache_sizes().l2:
        format = Format(dtype, values.dtype)
    else:
        format, values, scales = Format(dtype, dtype), block, None
    product = replace(product, format=format)
    arrays = {product.name: pack_panels(values.transpose(), format, product.width(isa))}
    if scales is not None:
        arrays[f"{product.name} scales"] = scales.broadcast_to((product.columns, 1))
    if format == QUADS:
        arrays[f"{product.name} offsets"] = reduce("sum", values, [1], "int32") * ZERO_POINT
    return product, arrays


@implements(Steps)
class Generated(Implementation[Steps]):
    """Each thread takes some sequences through all the steps, or some panels of each product."""

    steps: Dim
    batch: Dim

    def lower(self, plan: Plan) -> None:
        code = self.attrs.code
        arrays = [*self.inputs[: len(code.layouts) - len(self.outputs)], *self.outputs]
        self.views = {layout.name: view for layout, view in zip(code.layouts, arrays, strict=True)}
        self.gates = self.views["gates" if "gates" in self.views else "d_gates"]
        self.steps, self.batch, _ = self.gates.shape
        threads = larger(smaller(ceil_div(self.batch, 2), plan.threads), 1)
        parts = round_up(ceil_div(self.batch, _LARGEST_PART), threads)
        if not self._splits_products(plan.threads):
            self._launch(plan, code, 0, self.steps, parts)
            return
        with plan.repeat(self.steps) as done:
            for stage in code.stages:
                one = replace(code, stages=(stage,), by_panels=isinstance(stage, Product))
                work = stage.panels(self.isa) if isinstance(stage, Product) else parts
                self._launch(plan, one, done, 1, work)

    def _step_cost(self, code: RecurrentCode) -> Dim:
        """Nanoseconds. A product costs at least as much as reading its weights, which is as two rows do."""
        vectors = code.weight_bytes // self.isa.vector_bytes
        units = sum(stage.units for stage in code.stages if not isinstance(stage, Product))
        return larger(self.batch, 2) * (vectors // 6 + units // 2 + 20)

    def _splits_products(self, threads: int) -> bool:
        """A hand-off in each step pays if the batch is too small to share, or the weights outgrow a cache."""
        code, batch = self.attrs.code, now(self.batch)
        if threads == 1 or self.steps == 0 or now(self._step_cost(code)) < 3 * WORK_PER_THREAD // 2:
            return False
        return batch < 2 * threads or (code.weight_bytes > host.cache_sizes().l2 and batch < 12 * threads)

    def _launch(self, plan: Plan, code: RecurrentCode, done: Dim, count: Dim, work: Dim) -> None:
        first, direction = (self.steps - 1 - done, -1) if self.attrs.descending else (done, 1)
        arguments = [self.steps, self.batch, first, count, direction, work, *self.views.values()]
        lengths = self.views.get("lengths")
        explain = lengths and Callback(lambda x, y: check_lengths(x[:, 0], len(y)), (lengths, self.gates))
        # By panels, the threads are already awake, and keep their own weights in their caches.
        cost = count * self._step_cost(code) * (2 if code.by_panels else 1)
        scratch = self.batch * max((product.scratch_row for product in code.products), default=0)
        plan.launch(code, arguments, work=work, cost=cost, scratch=scratch, on_error=explain)
