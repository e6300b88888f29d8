"""Vectors that run along a row."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

from jitkern.generators.rows.folds import Accumulator, accumulators, across_lanes
from jitkern.generators.rows.layout import Known, Layout, Run
from jitkern.generators.rows.operands import Pointers, Span
from jitkern.generators.rows.phases import Phase, Port
from jitkern.runtime.sizes import ceil_div
from jitkern.runtime.views import CACHE_LINE
from jitkern.vector import Condition, Int, IntLike, Vec, permute, select


class Tile(NamedTuple):
    """Some rows, and what is known of them. While staggered passes start or end, a tile may have none."""

    pointers: Pointers
    span: Span
    known: Known


class Along(Layout):
    """Vectors run along a row. Each pass covers a tile of rows, whose row values then share one vector.

    That hides the latency of combining lanes, and does a square root or a division once for all the rows.
    """

    def run(self, pointers: Pointers, count: Int) -> None:
        code, size = self.code, self.memory.sizes[self.last]
        tail: IntLike | None = code.width % self.lanes or None
        if code.ragged:
            tail = self.b.derived(size, "tail", lambda: size - (code.width - self.lanes))
        self._row = Span(self.last, ceil_div(code.width, self.lanes), tail)  # if it is written out
        self._columns = {
            port: self.memory.read(port, pointers, self._row) for port in self.columns if code.width
        }
        if code.staggered:
            self._staggered(pointers, count)
            return
        with self.b.loop(0, count, code.tile) as first:
            rows = (count - first).min(code.tile) if code.tile > 1 else 1
            self.tile(self.memory.moved(pointers, self.rows, first, cached=0), Span(self.rows, 1, rows))

    def on_elements(self, phase: Phase, pointers: Pointers, span: Span, known: Known) -> Known:
        return self._side_by_side([phase], [Tile(pointers, span, known)])[0]

    def _staggered(self, pointers: Pointers, count: Int) -> None:
        """Run the passes in one loop, each a tile behind the last, so that loads overlap arithmetic."""
        b, code = self.b, self.code
        lags = [0, *accumulate(int(phase.on_elements) for phase in code.phases[:-1])]
        carried = sorted({port for phase in code.phases for port in phase.sources if port.carried})
        waiting = [
            {port: [b.var(b.zeros(port.dtype, self.lanes))] for port in carried} for _ in range(lags[-1] + 1)
        ]
        with b.loop((count + (code.tile - 1)) // code.tile + lags[-1]) as newest:
            tiles = []
            for lag, values in enumerate(waiting):
                first, cached = (
                    (newest - lag) * code.tile,
                    ((newest - lag) & (code.cached_tiles - 1)) * code.tile,
                )
                here = self.memory.moved(pointers, self.rows, select(first.below(count), first, 0), cached)
                rows = select(first.below(count), (count - first).min(code.tile), 0)
                tiles.append(Tile(here, Span(self.rows, 1, rows), self.scalars | values))
            for phase, lag in zip(code.phases, lags, strict=True):
                if not phase.on_elements:
                    self.deliver(self.evaluate(phase, *tiles[lag]), *tiles[lag])
            passes = code.passes
            for results, tile in zip(self._side_by_side(passes, tiles[: len(passes)]), tiles, strict=False):
                self.deliver(results, *tile)
            for tile, values in reversed(list(zip(tiles, waiting[1:], strict=False))):
                for port, (variable,) in values.items():
                    variable.set(tile.known[port][0])

    def _side_by_side(self, passes: Sequence[Phase], tiles: Sequence[Tile]) -> list[Known]:
        """Emit some passes, each over its own tile. Return the results of their folds."""
        b, code, size = self.b, self.code, self.b.isa.vector_bytes
        rows = reduce(
            Int.max, [b.int(code.tile if tile.span.tail is None else tile.span.tail) for tile in tiles]
        )
        with b.loop(rows) if code.tile > 1 else nullcontext(b.int(0)) as row:
            chains = 1 if code.width or len(code.passes) > 1 else min(code.unroll, 2)
            totals = [accumulators(b, phase.folds, self.lanes, chains, code.blocked) for phase in passes]
            self._one_row(passes, tiles, totals, row)
            merged = {port: total.merged() for each in totals for port, total in each.items()}
            buffers = {port: b.buffer(size * code.tile) for port in merged}
            for port, vector in merged.items():
                b.store(buffers[port] + row * size, vector)

        def result(port: Port) -> Vec:
            starts = range(0, size * code.tile, size)
            return across_lanes(
                port.fold, [b.load(buffers[port] + i, merged[port].dtype, lanes=self.lanes) for i in starts]
            )

        return [{port: [result(port)] for port in phase.folds} for phase in passes]

    def _one_row(
        self, passes: Sequence[Phase], tiles: Sequence[Tile], totals: list[dict[Port, Accumulator]], row: Int
    ) -> None:
        every_total = [total for each in totals for total in each.values()]
        # A row that does not exist has no length, but what stands still in it is loaded all the same.
        starts = [self.memory.moved(t.pointers, self.rows, select(self._has(t, row), row, 0)) for t in tiles]
        with self.nested(starts) as lines:
            runs = [self._run(*turn, row) for turn in zip(passes, tiles, lines, totals, strict=True)]
            if self.code.width:
                for run, tile in zip(runs, tiles, strict=True):
                    with self.b.if_(self._has(tile, row)):
                        run.step(0, self._row)
            else:
                self.sweep(runs, self.last, every_total)
            for total in every_total:
                total.flush()

    def _has(self, tile: Tile, row: Int) -> Condition | bool:
        return not self.code.staggered or tile.span.tail is None or row < tile.span.tail

    def _run(
        self, phase: Phase, tile: Tile, line: Pointers, totals: dict[Port, Accumulator], row: Int
    ) -> Run:
        """Return a pass over the last axis."""
        b, last = self.b, self.last
        known = self._columns | self.hoisted(phase, line, last)
        for port in (port for port in phase.sources if port.carried):
            (rows,) = tile.known[port]
            known[port] = [permute(rows, b.full(row, rows.as_int().dtype, self.lanes))]

        def step(position: IntLike, span: Span) -> None:
            here = self.memory.moved(line, last, position)
            for port, vectors in self.evaluate(phase, here, span, known).items():
                totals[port].add(vectors, position, span.tail)

        if self.code.stream and not phase.folds:
            # The line that two rows share goes through the caches, and a miss would hold up all later stores.
            start = self.memory.moved(line, last - 1, 8)[phase.targets[0].place]
            with b.if_(start & (CACHE_LINE - 1) != 0):
                b.prefetch(start)
        length = select(self._has(tile, row), self.memory.sizes[last], 0)
        return Run(step, phase.cost, length, self.head(phase, line, last, length))
