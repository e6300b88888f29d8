"""The generator: finds the rows of its work items, and has a layout run the phases on them."""

from __future__ import annotations

from dataclasses import dataclass

from jitkern.generators.jitcode import JitCode
from jitkern.generators.rows.across import Across
from jitkern.generators.rows.along import Along
from jitkern.generators.rows.layout import Layout
from jitkern.generators.rows.operands import Operand
from jitkern.generators.rows.packed import Packed
from jitkern.generators.rows.phases import Phase
from jitkern.vector import Builder

LAYOUTS = {"across": Across, "along": Along, "packed": Packed}


@dataclass(frozen=True)
class RowsCode(JitCode):
    """A nest of `outer` axes, an axis of rows, and inner axes. A work item is `item` rows."""

    phases: tuple[Phase, ...]
    operands: tuple[Operand, ...]
    layout: str
    lanes: int
    outer: int
    item: int = 1
    width: int = 0  # the length of the last axis, if it is part of the code
    ragged: bool = False  # whether `width` is rounded up to whole vectors, and the true one is an argument
    tile: int = 1  # rows whose passes alternate, along the lanes
    prefetch: int = 0  # the cache level that inputs are fetched into ahead of their use, if any
    rows_ahead: int = 0  # how far ahead; if 0, by a fixed distance in memory
    large: bool = False  # whether the operands overflow the caches
    unroll: int = 1  # of costly passes
    blocked: bool = False  # whether sums are long enough to need blocks
    stream: bool = False  # whether the first output goes past the caches

    def gen_code(self, b: Builder) -> None:
        layout = LAYOUTS[self.layout](b, self)
        if self.outer:
            self._with_outer_axes(b, layout)
        else:
            rows = layout.memory.sizes[0]
            layout.run(layout.memory.bases, b.begin * self.item, (b.end * self.item).min(rows))
        if self.stream:
            b.fence()

    def _with_outer_axes(self, b: Builder, layout: Layout) -> None:
        memory = layout.memory
        rows = memory.sizes[self.outer]
        items = (rows + (self.item - 1)) // self.item
        first_line, first_item = b.begin.divmod(items)
        line, start, left = b.var(first_line), b.var(first_item), b.var(b.end - b.begin)
        with b.while_(lambda: left > 0):
            pointers, rest = memory.bases, line + 0
            for axis in reversed(range(1, self.outer)):
                rest, index = rest.divmod(memory.sizes[axis])
                pointers = memory.moved(pointers, axis, index)
            stop = (start + left).min(items)
            layout.run(memory.moved(pointers, 0, rest), start * self.item, (stop * self.item).min(rows))
            left.set(left - (stop - start))
            line.set(line + 1)
            start.set(0)
