"""The kernel that runs the stages of a recurrent layer, step after step."""

from dataclasses import dataclass
from typing import NamedTuple

from jitkern.generators.brgemm import Format
from jitkern.generators.jitcode import JitCode
from jitkern.generators.recurrent.cells import Cell
from jitkern.generators.recurrent.product import Chunks, Multiplier
from jitkern.generators.recurrent.site import STEP, Layout, Rows, Site
from jitkern.generators.recurrent.stages import Stage
from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Builder, Int, IntLike, select
from jitkern.x86 import Isa


class Arguments(NamedTuple):
    """The first arguments. Each stage's two arrays of panels follow, and then the layouts' arrays."""

    steps: Int  # in the whole sequence
    batch: Int
    lengths: Int
    first: Int  # the step to start at
    count: Int  # of the steps to run
    direction: Int
    reverse: Int  # 1 if a step's state comes from the slot after its own
    slot_mask: Int  # 1 to alternate between two slots for each state, or -1 to keep them all
    parts: Int  # that the batch is cut into


@dataclass(frozen=True)
class RecurrentCode(JitCode):
    """A work item is a part of the batch; or, `by_units`, a chunk of the units. It fails on a bad length."""

    cell: Cell
    dtype: str
    weights: str  # the storage of the panels
    stages: tuple[Stage, ...]
    layouts: tuple[Layout, ...]
    lengths: str | None
    single: bool
    by_units: bool = False

    def chunks(self, stage: Stage, isa: Isa) -> Chunks:
        """Return how a stage's units are cut up."""
        gates = len(stage.product.parts) if stage.product else 1
        return Chunks(isa, Format(self.dtype, self.weights), stage.units, gates, self.single)

    def gen_code(self, b: Builder) -> None:
        args = Arguments(*b.args(len(Arguments._fields)))
        if self.lengths:
            with b.loop(args.batch) as sequence:
                b.fail_if(self._length(b, args, sequence).not_below(args.steps + 1))
        low, high = b.int(0), b.int(1) if self.single else args.batch
        if not self.single and not self.by_units:
            low, high = (args.batch * part // args.parts for part in (b.begin, b.end))
        sums = b.buffer(max(self.chunks(s, b.isa).row_bytes for s in self.stages) * b.isa.registers // 2)
        # A state that decays would otherwise spend hundreds of steps as slow subnormal numbers.
        with b.flush_to_zero(), b.loop(args.count) as done:
            step = args.first + done * args.direction
            firsts = {
                STEP: step * args.batch,
                "before": ((step + args.reverse) & args.slot_mask) * args.batch,
                "after": ((step + 1 - args.reverse) & args.slot_mask) * args.batch,
            }
            for position in range(len(self.stages)):
                _StageWriter(self, b, args, position, step, firsts, sums).run(low, high)

    def _length(self, b: Builder, args: Arguments, sequence: IntLike) -> Int:
        assert self.lengths
        return b.load_int(args.lengths + b.int(sequence) * ITEMSIZES[self.lengths], self.lengths)


class _StageWriter:
    """Writes one stage of one step."""

    def __init__(
        self, code: RecurrentCode, b: Builder, args: Arguments, position: int, step: Int,
        firsts: dict[str, Int], sums: Int,
    ) -> None:  # fmt: skip
        self.code, self.b, self.args, self.step, self.firsts, self.sums = code, b, args, step, firsts, sums
        self.stage = code.stages[position]
        self.chunks = code.chunks(self.stage, b.isa)
        self.itemsize = ITEMSIZES[code.dtype]
        self.panels = b.arg(len(args) + 2 * position), b.arg(len(args) + 2 * position + 1)
        start = len(args) + 2 * len(code.stages)
        self.layouts = {layout.name: layout for layout in code.layouts}
        self.bases = {name: b.arg(index) for index, name in enumerate(self.layouts, start)}

    def run(self, low: Int, high: Int) -> None:
        """Do the sequences from `low` to `high`."""
        b, whole = self.b, self.chunks.whole
        if not whole:
            self._chunk(b.int(0), low, high)
            return
        begin, end = (b.begin, b.end) if self.code.by_units else (b.int(0), b.int(whole + 1))
        with b.loop(begin, end) as index:
            # Going back and forth starts each step with the weights that are still in the cache.
            self._chunk(select(self.step.has_bit(0), begin + end - 1 - index, index), low, high)

    def _chunk(self, chunk: Int, low: Int, high: Int) -> None:
        b, most = self.b, self.chunks.rows
        if self.code.single:
            self._multiply(chunk, 0, b.int(1))
            self._finish(chunk, 0, self.sums)
            return
        first = b.var(low)
        with b.while_(lambda: first < high):
            left = high - first
            height = select(
                left < 2 * most, (left + 1) >> 1, most
            )  # two even tiles beat a full and a thin one
            height = select(left <= most, left, height)
            self._multiply(chunk, first, height)
            with b.loop(height) as row:
                self._finish(chunk, first + row, self.sums + row * self.chunks.row_bytes)
            first.set(first + height)

    def _rows(self, sequence: IntLike) -> Rows:
        return Rows(self.layouts, self.bases, self.itemsize, sequence, self.firsts)

    def _multiply(self, chunk: Int, first: IntLike, height: Int) -> None:
        b, product = self.b, self.stage.product
        if product is None:
            return
        longest = b.var(0)
        if self.code.lengths:
            with b.loop(first, height + first) as sequence:
                longest.set(longest.max(self.code._length(b, self.args, sequence)))
        with b.if_(not self.code.lengths or self.step < longest):
            layout = self.layouts[product.source]
            stride = layout.gates * layout.units * self.itemsize
            source = self._rows(first).address(product.source, product.start)
            places = *self.panels, self.sums
            multiplier = Multiplier(b, self.chunks, product.depth, stride, *places, self.step.has_bit(0))
            multiplier.run(chunk, source, height)

    def _finish(self, chunk: Int, sequence: IntLike, sums: Int) -> None:
        """Do the element-wise work on one sequence's chunk."""
        b, stage, chunks, dtype = self.b, self.stage, self.chunks, self.code.dtype
        lanes = b.lanes(dtype)
        start = chunk * chunks.width
        units = (stage.units - start).min(chunks.width) if chunks.whole else b.int(stage.units)
        gate_bytes = units * self.itemsize
        parts = stage.product.parts if stage.product else ()
        running = not self.code.lengths or self.step < self.code._length(b, self.args, sequence)
        with b.loop(0, units, lanes) as offset:
            count = units - offset if stage.units % lanes else None
            site = Site(b, self.code.cell, dtype, self._rows(sequence), start + offset, count)
            with b.if_(running):
                at = sums + offset * self.itemsize
                stage.body(site, *(b.load(at + gate_bytes * sorted(parts).index(p), dtype) for p in parts))
            if self.code.lengths:
                with b.else_():
                    self._idle(site)

    def _idle(self, site: Site) -> None:
        for name in self.stage.carries:
            site.store(name, site.load(name))
        for name in filter(site.has, self.stage.clears):
            for gate in range(self.layouts[name].gates):
                site.store(name, self.b.zeros(self.code.dtype), gate)
