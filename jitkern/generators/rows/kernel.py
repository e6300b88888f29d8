"""The generator: finds the rows of its work items, and has a layout run the phases on them."""

from __future__ import annotations

from dataclasses import dataclass

from jitkern.generators.jitcode import JitCode
from jitkern.generators.rows.across import Across, Bytes
from jitkern.generators.rows.along import Along
from jitkern.generators.rows.operands import Operand, Pointers
from jitkern.generators.rows.packed import Packed
from jitkern.generators.rows.phases import Phase
from jitkern.generators.rows.search import Search
from jitkern.runtime.sizes import next_power_of_two
from jitkern.vector import Builder, Int

LAYOUTS = {"across": Across, "along": Along, "packed": Packed, "search": Search, "bytes": Bytes}


@dataclass(frozen=True)
class RowsCode(JitCode):
    """A nest of `outer` axes, an axis of rows, and inner axes. A work item is `item` rows."""

    phases: tuple[Phase, ...]
    operands: tuple[Operand, ...]
    layout: str
    lanes: int
    outer: int
    item: int = 1
    width: int = 0  # of a row that is written out, or of a strip of rows across the lanes
    ragged: bool = False  # whether `width` is rounded up to whole vectors, and the true one is an argument
    tile: int = 1  # rows whose passes alternate, along the lanes
    staggered: bool = False  # whether the passes over different tiles share one loop
    unroll: int = 1  # vectors in a step
    peels: bool = True  # whether runs may start with a partial step that aligns the rest
    blocked: bool = False  # whether sums are long enough to need blocks
    large: bool = False  # whether the operands overflow the caches
    stream: bool = False  # whether the first output goes past them
    prefetch: int = 0  # how many bytes ahead of their use operands are fetched, if at all
    lines_ahead: int = 0  # or instead how many runs, where the lanes' axis leaves gaps in memory

    @property
    def passes(self) -> list[Phase]:
        """The phases that go over the elements."""
        return [phase for phase in self.phases if phase.on_elements]

    @property
    def cached_tiles(self) -> int:
        """How many tiles' caches are in use at once, as a power of two."""
        last = len(self.passes) - 1
        first = next((i for i, phase in enumerate(self.passes) if phase.stores), last)
        return next_power_of_two(last - first + 1) if self.staggered else 1

    def gen_code(self, b: Builder) -> None:
        layout = LAYOUTS[self.layout](b, self)
        memory, rows = layout.memory, layout.memory.sizes[self.outer]

        def run(pointers: Pointers, begin: Int, end: Int) -> None:
            first, stop = begin * self.item, (end * self.item).min(rows)
            layout.run(memory.moved(pointers, self.outer, first, cached=0), stop - first)

        if self.outer:
            items = (rows + (self.item - 1)) // self.item  # at each position of the outer axes
            with b.loop(b.begin // items, (b.end + items - 1) // items) as line:
                pointers, rest = memory.bases, line
                for axis in reversed(range(1, self.outer)):
                    rest, index = rest.divmod(memory.sizes[axis])
                    pointers = memory.moved(pointers, axis, index)
                done = line * items
                run(memory.moved(pointers, 0, rest), (b.begin - done).max(0), b.end - done)
        else:
            run(memory.bases, b.begin, b.end)
        if self.stream:
            b.fence()
