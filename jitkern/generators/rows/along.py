"""Vectors that run along a row."""

from __future__ import annotations

from contextlib import nullcontext
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

from jitkern.generators.rows.folds import Argmax, Totals, accumulators, across_lanes
from jitkern.generators.rows.layout import Layout, Run
from jitkern.generators.rows.operands import Known, Pointers, Span
from jitkern.generators.rows.phases import Phase, Port
from jitkern.generators.rows.words import run_words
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
        columns = self.columns if code.width else []
        self._columns = {port: self.memory.read(port, pointers, self._row) for port in columns}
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

        def variables() -> Known:
            return {port: [b.var(b.zeros(port.dtype, self.lanes))] for port in carried}

        def tile_at(number: Int, values: Known) -> Tile:
            first, slot = number * code.tile, number & (code.cached_tiles - 1)
            exists = first.below(count)
            here = self.memory.moved(pointers, self.rows, select(exists, first, 0), slot * code.tile)
            rows = select(exists, (count - first).min(code.tile), 0)
            return Tile(here, Span(self.rows, 1, rows), self.scalars | values)

        waiting = [variables() for _ in range(lags[-1] + 1)]  # the row values of each tile in progress
        with b.loop((count + (code.tile - 1)) // code.tile + lags[-1]) as newest:
            tiles = [tile_at(newest - lag, values) for lag, values in enumerate(waiting)]
            for phase, lag in zip(code.phases, lags, strict=True):
                if not phase.on_elements:
                    self.deliver(self.evaluate(phase, *tiles[lag]), *tiles[lag])
            folded = self._side_by_side(code.passes, tiles[: len(code.passes)])
            for results, tile in zip(folded, tiles, strict=False):
                self.deliver(results, *tile)
            for tile, values in reversed(list(zip(tiles, waiting[1:], strict=False))):
                for port, (variable,) in values.items():
                    variable.set(tile.known[port][0])

    def _side_by_side(self, passes: list[Phase], tiles: list[Tile]) -> list[Known]:
        """Emit some passes, each over its own tile. Return the results of their folds."""
        b, code, size = self.b, self.code, self.b.isa.vector_bytes
        rows = reduce(Int.max, map(self._rows, tiles))
        with b.loop(rows) if code.tile > 1 else nullcontext(b.int(0)) as row:
            totals = [self._totals(phase) for phase in passes]
            self._one_row(passes, tiles, totals, row)
            merged = {port: total.merged() for each in totals for port, total in each.items()}
            buffers = {port: b.buffer(size * code.tile) for port in merged}
            for port, vector in merged.items():
                b.store(buffers[port] + row * size, vector)

        results: Known = {}
        for port, vector in merged.items():
            each = [
                b.load(buffers[port] + i * size, vector.dtype, lanes=self.lanes) for i in range(code.tile)
            ]
            results[port] = [across_lanes(port.fold, each)]
        return [{port: results[port] for port in phase.folds} for phase in passes]

    def _totals(self, phase: Phase) -> Totals:
        chains = 1 if self.code.width or len(phase.folds) > 1 else min(self.code.unroll, 2)
        return accumulators(self.b, phase.folds, self.lanes, chains, self.code.blocked)

    def _one_row(self, passes: list[Phase], tiles: list[Tile], totals: list[Totals], row: Int) -> None:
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

    def _step(self, phase: Phase, row: Tile, totals: Totals, position: IntLike) -> None:
        """Evaluate and fold a span of a row. In a long one, an argmax first looks only for new maxima."""
        (line, span, known), here = row, self.memory.moved(row.pointers, self.last, position)
        small = run_words(self.memory, phase, here, span, known) if phase.folds else None
        if small:
            self.prefetch(phase, here, span)
        for port, vectors in (small or self.evaluate(phase, here, span, known)).items():

            def widened(at: IntLike, port: Port = port) -> list[Vec]:
                return self.evaluate(phase, self.memory.moved(line, self.last, at), span, known)[port]

            total = totals[port]
            is_main_loop = span.vectors == self.code.unroll > 1
            if isinstance(total, Argmax) and total.blocked and is_main_loop and not phase.stores:
                total.revisit = widened
                total.watch(vectors, position)
            else:
                lacks_positions = small and port.fold == "argmax"
                total.add(widened(position) if lacks_positions else vectors, position, span.tail)

    def _rows(self, tile: Tile) -> Int:
        return self.b.int(tile.span.tail if tile.span.tail is not None else self.lanes)

    def _has(self, tile: Tile, row: Int) -> Condition | bool:
        return not self.code.staggered or row < self._rows(tile)

    def _run(self, phase: Phase, tile: Tile, line: Pointers, totals: Totals, row: Int) -> Run:
        """Return a pass over the last axis."""
        b, last = self.b, self.last
        known = self._columns | self.hoisted(phase, line, last)
        for port in (port for port in phase.sources if port.carried):
            (rows,) = tile.known[port]
            known[port] = [permute(rows, b.full(row, rows.as_int().dtype, self.lanes))]

        def step(position: IntLike, span: Span) -> None:
            self._step(phase, Tile(line, span, known), totals, position)

        if self.code.stream and not phase.folds:
            # The line that two rows share goes through the caches, and a miss would hold up all later stores.
            start = self.memory.moved(line, last - 1, 8)[phase.targets[0].place]
            with b.if_(start & (CACHE_LINE - 1) != 0):
                b.prefetch(start)
        length = select(self._has(tile, row), self.memory.sizes[last], 0)
        return self.run_of(phase, step, line, last, length)
