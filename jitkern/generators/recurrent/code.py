"""The kernel that runs the stages of a recurrent layer, step after step."""

from dataclasses import dataclass
from typing import NamedTuple

from jitkern.generators.brgemm import Format
from jitkern.generators.brgemm.narrow import NarrowCode
from jitkern.generators.jitcode import JitCode
from jitkern.generators.recurrent.cells import Cell
from jitkern.generators.recurrent.product import Chunks, Multiplier
from jitkern.generators.recurrent.site import STEP, Layout, Rows, Site
from jitkern.generators.recurrent.stages import Stage
from jitkern.runtime.sizes import round_up
from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Builder, Int, IntLike, Vec, select
from jitkern.x86 import Isa


class Arguments(NamedTuple):
    """The first arguments. Each stage's two arrays of panels follow, and then the layouts' arrays."""

    steps: Int  # in the whole sequence
    batch: Int
    lengths: Int
    first: Int  # the step to start at
    duration: Int  # the steps to run
    direction: Int
    reverse: Int  # 1 if a step's state comes from the slot after its own
    slot_mask: Int  # 1 to alternate between two slots for each state, or -1 to keep them all
    parts: Int  # that the batch is cut into


@dataclass(frozen=True)
class RecurrentCode(JitCode):
    """A work item is a part of the batch; or, `by_units`, a chunk of the units. It fails on a bad length."""

    cell: Cell
    dtype: str
    stages: tuple[Stage, ...]
    formats: tuple[Format, ...]  # of each stage's product
    layouts: tuple[Layout, ...]
    lengths: str | None
    single: bool
    by_units: bool = False

    def chunks(self, position: int, isa: Isa) -> Chunks:
        """Return how a stage's units are cut up."""
        stage = self.stages[position]
        gates = len(stage.product.parts) if stage.product else 1
        return Chunks(isa, self.formats[position], stage.units, gates, self.single)

    @property
    def scratch_row(self) -> int:
        """The scratch bytes for each sequence: its narrowed source row, and then that row's scale."""
        pairs = zip(self.stages, self.formats, strict=True)
        depths = [stage.product.depth for stage, format in pairs if stage.product and format.group > 1]
        return (max(depths) // 32 + 2) * 64 if depths else 0

    def gen_code(self, b: Builder) -> None:
        args = Arguments(*b.args(len(Arguments._fields)))
        if self.lengths:
            with b.loop(args.batch) as sequence:
                b.fail_if(self.length(b, args, sequence).not_below(args.steps + 1))
        low, high = b.int(0), b.int(1) if self.single else args.batch
        if not self.single and not self.by_units:
            low, high = (args.batch * part // args.parts for part in (b.begin, b.end))
        every = [self.chunks(position, b.isa) for position in range(len(self.stages))]
        sums = b.buffer(max(chunks.rows * chunks.row_bytes for chunks in every))
        # A state that decays would otherwise spend hundreds of steps as slow subnormal numbers.
        with b.flush_to_zero(), b.loop(args.duration) as done:
            step = args.first + done * args.direction
            firsts = {
                STEP: step * args.batch,
                "before": ((step + args.reverse) & args.slot_mask) * args.batch,
                "after": ((step + 1 - args.reverse) & args.slot_mask) * args.batch,
            }
            for position in range(len(self.stages)):
                _StageWriter(self, b, position, step, firsts, sums).run(low, high)

    def length(self, b: Builder, args: Arguments, sequence: IntLike) -> Int:
        """Return the steps of a sequence."""
        assert self.lengths
        return b.load_int(args.lengths + b.int(sequence) * ITEMSIZES[self.lengths], self.lengths)


class _StageWriter:
    """Writes one stage of one step."""

    def __init__(
        self, code: RecurrentCode, b: Builder, position: int, step: Int, firsts: dict[str, Int], sums: Int
    ) -> None:
        self.code, self.b, self.step, self.firsts, self.sums = code, b, step, firsts, sums
        self.args = args = Arguments(*b.args(len(Arguments._fields)))
        self.stage = code.stages[position]
        self.chunks = code.chunks(position, b.isa)
        self.itemsize = ITEMSIZES[code.dtype]
        self.panels = b.arg(len(args) + 2 * position), b.arg(len(args) + 2 * position + 1)
        start = len(args) + 2 * len(code.stages)
        self.layouts = {layout.name: layout for layout in code.layouts}
        self.bases = {name: b.arg(index) for index, name in enumerate(self.layouts, start)}

    def run(self, low: Int, high: Int) -> None:
        """Do the sequences from `low` to `high`."""
        b, whole = self.b, self.chunks.whole
        if self.chunks.format.group > 1:
            self._narrow_sources(low, high)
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
            # Two even tiles are faster than a full one and a thin one.
            height = select(left < 2 * most, (left + 1) >> 1, most)
            height = select(left <= most, left, height)
            self._multiply(chunk, first, height)
            with b.loop(height) as row:
                self._finish(chunk, first + row, self.sums + row * self.chunks.row_bytes)
            first.set(first + height)

    def _rows(self, sequence: IntLike) -> Rows:
        return Rows(self.layouts, self.bases, self.itemsize, sequence, self.firsts)

    @property
    def _depth(self) -> int:
        assert self.stage.product
        return round_up(self.stage.product.depth, self.chunks.format.group)

    def _narrowed(self, sequence: IntLike) -> tuple[Int, Int]:
        """Return the addresses of a sequence's narrowed source row, and of its scale."""
        row = self.b.scratch + self.b.int(sequence) * self.code.scratch_row
        return row, row + (self.code.scratch_row - 4)

    def _narrow_sources(self, low: Int, high: Int) -> None:
        """Round, or quantize, the rows that the dot-product instructions will multiply."""
        b, product = self.b, self.stage.product
        assert product
        narrowing = NarrowCode(self.code.dtype, self.chunks.format.a)
        with b.loop(low, high) as sequence:
            source = self._rows(sequence).address(product.source, product.start)
            row, scale = self._narrowed(sequence)
            narrowing.convert_row(b, source, row, b.int(product.depth), b.int(self._depth), scale)

    def _multiply(self, chunk: Int, first: IntLike, height: Int) -> None:
        b, product = self.b, self.stage.product
        if product is None:
            return
        longest = b.var(0)
        if self.code.lengths:
            with b.loop(first, height + first) as sequence:
                longest.set(longest.max(self.code.length(b, self.args, sequence)))
        with b.if_(not self.code.lengths or self.step < longest):
            layout = self.layouts[product.source]
            stride = layout.gates * layout.units * self.itemsize
            source = self._rows(first).address(product.source, product.start)
            if self.chunks.format.group > 1:
                source, stride = self._narrowed(first)[0], self.code.scratch_row
            places = *self.panels, self.sums
            multiplier = Multiplier(b, self.chunks, self._depth, stride, *places, self.step.has_bit(0))
            multiplier.run(chunk, source, height)

    def _finish(self, chunk: Int, sequence: IntLike, sums: Int) -> None:
        """Do the element-wise work on one sequence's chunk."""
        b, stage, chunks, dtype = self.b, self.stage, self.chunks, self.code.dtype
        lanes = b.lanes(dtype)
        start = chunk * chunks.width
        units = (stage.units - start).min(chunks.width) if chunks.whole else b.int(stage.units)
        gate_bytes = units * self.itemsize
        parts = stage.product.parts if stage.product else ()
        running = not self.code.lengths or self.step < self.code.length(b, self.args, sequence)
        with b.loop(0, units, lanes) as offset:
            count = units - offset if stage.units % lanes else None
            site = Site(b, self.code.cell, dtype, self._rows(sequence), start + offset, count)
            self._prefetch_next_step(site)
            with b.if_(running):
                at = sums + offset * self.itemsize
                stage.body(
                    site, *(self._sum(site, at + gate_bytes * sorted(parts).index(p), p) for p in parts)
                )
            if self.code.lengths:
                with b.else_():
                    self._idle(site)

    def _prefetch_next_step(self, site: Site) -> None:
        """The gates' buffer outgrows the cache, or was written by other cores."""
        if site.has("gates") and self.stage is self.code.stages[0]:
            _, _, gates, units = self.layouts["gates"]
            ahead = self.args.direction * self.args.batch * (gates * units * self.itemsize)
            corner = site.rows.address("gates") + site.unit * self.itemsize + ahead
            for gate in range(gates):
                self.b.prefetch(corner + gate * units * self.itemsize, 2)

    def _sum(self, site: Site, address: Int, part: int) -> Vec:
        """Return a product's sum, with the scales of int8 weights and of a quantized source applied."""
        b, format = self.b, self.chunks.format
        assert self.stage.product
        total, weights = b.load(address, format.total), self.stage.product.weights
        if format.b != "int8":
            return total
        scale = site.load(f"{weights} scales", part)
        if format.a == "uint8":
            total = (total - site.load(f"{weights} offsets", part).as_int()).astype("float32")
            scale = scale * b.broadcast(self._narrowed(site.rows.sequence)[1], "float32")
        return total * scale

    def _idle(self, site: Site) -> None:
        for name in self.stage.carries:
            site.store(name, site.load(name))
        for name in filter(site.has, self.stage.clears):
            for gate in range(self.layouts[name].gates):
                site.store(name, self.b.zeros(self.code.dtype), gate)
