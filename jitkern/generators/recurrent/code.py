"""The kernel that runs the stages of a recurrent layer, step after step."""

from collections.abc import Iterator
from dataclasses import dataclass

from jitkern.generators.jitcode import JitCode
from jitkern.generators.recurrent.cells import Cell
from jitkern.generators.recurrent.product import Product
from jitkern.generators.recurrent.site import Layout, Site, Step
from jitkern.generators.recurrent.stages import Stage
from jitkern.vector import Builder, Int

_HUGE = 2.0**64  # a subnormal number times a smaller weight is lost in any sum of ordinary size


@dataclass(frozen=True)
class RecurrentCode(JitCode):
    """A work item is a part of the batch; or, `by_panels`, a panel of a product. It fails on a bad length.

    Arguments: the steps of the whole sequence, the batch, the step to start at, the steps to run, their
    direction, the number of parts, and the arrays. "largest" bounds the factors that results may meet.
    """

    cell: Cell
    dtype: str
    stages: tuple[Stage, ...]
    layouts: tuple[Layout, ...]
    single: bool  # whether there is only one sequence
    by_panels: bool = False

    @property
    def products(self) -> list[Product]:
        """The stages that multiply."""
        return [stage for stage in self.stages if isinstance(stage, Product)]

    @property
    def weight_bytes(self) -> int:
        """The bytes that each step reads."""
        return sum(product.weight_bytes for product in self.products)

    def gen_code(self, b: Builder) -> None:
        steps, batch, first, duration, direction, parts, *addresses = b.args(6 + len(self.layouts))
        layouts = {layout.name: layout for layout in self.layouts}
        arrays = layouts, dict(zip(layouts, addresses, strict=True))
        batch = b.int(1) if self.single else batch
        start = Step(b, *arrays, first, b.int(0))
        if "lengths" in layouts:
            with b.loop(batch) as sequence:
                b.fail_if(start.length(sequence).not_below(steps + 1))
        # A state that decays would otherwise spend hundreds of steps as slow subnormal numbers.
        may_flush = "largest" not in layouts or (b.broadcast(start.at("largest"), self.dtype) < _HUGE).all()
        with b.flush_to_zero(inputs=False, when=may_flush):
            for low, high in self._parts(b, batch, parts):
                with b.loop(duration) as done:
                    index = first + done * direction
                    self._step(Step(b, *arrays, index, index * batch), low, high, direction * batch)

    def _parts(self, b: Builder, batch: Int, parts: Int) -> Iterator[tuple[Int, Int]]:
        """Loop over the ranges of sequences that go through the steps together."""
        if self.single or self.by_panels:
            yield b.int(0), batch
            return
        with b.loop(b.begin, b.end) as part:
            yield batch * part // parts, batch * (part + 1) // parts

    def _step(self, step: Step, low: Int, high: Int, rows_ahead: Int) -> None:
        b = step.b
        for stage in self.stages:
            if isinstance(stage, Product):
                panels = (b.begin, b.end) if self.by_panels else (0, stage.panels(b.isa))
                stage.emit(step, low, high, *map(b.int, panels))
                continue
            with b.loop(low, high) as sequence, b.loop(0, stage.units, b.lanes(self.dtype)) as unit:
                site = Site(step, self.cell, stage.units, sequence, unit)
                with b.if_(not site.has("lengths") or step.index < step.length(sequence)):
                    stage.body(site)
                with b.else_():
                    site.stand_still()
                if site.has("gates") and stage is self.stages[-1]:
                    # The next step's gates may have left the cache, or have been written by other cores.
                    for gate in range(len(self.cell.gate_order)):
                        b.prefetch(step.at("gates", sequence + rows_ahead, unit + gate * stage.units), 2)
