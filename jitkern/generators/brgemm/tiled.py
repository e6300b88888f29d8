"""The general product. A block of B stays in the second-level cache while the rows of A pass over it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from jitkern.generators.brgemm.mirror import DIAGONAL_VECTORS
from jitkern.generators.brgemm.output import Output, Place
from jitkern.generators.brgemm.pack import Packing
from jitkern.generators.brgemm.problem import Problem, Run, bind, least, output_places, products, runs, steps
from jitkern.generators.brgemm.tile import Format, Prefetch, Tile, staging_place, vector_counts
from jitkern.generators.jitcode import JitCode
from jitkern.runtime.sizes import ceil_div
from jitkern.runtime.views import CACHE_LINE, ITEMSIZES
from jitkern.vector import Builder, Int, select
from jitkern.vector.scalar import Condition, known

# A product whose C is too narrow to hold partial sums keeps them in scratch memory, for so many tiles.
PARTIAL_TILES = 64
SHORT_DEPTH = 9  # the most steps of k that are written out, as a loop's own cost would show
PANEL_LEAD = 2048  # how many bytes ahead a lone tile fetches its panel


class Blocks(NamedTuple):
    """How one product is cut up. A work item is one tile's rows of one group of columns."""

    depth: Any  # the steps of k that are summed in registers
    columns: Any  # in a group: whole panels
    groups: Any
    tiles: Any  # down a group, within a band
    bands: Any  # of rows, so that a thread keeps to the rows that it has in the steps before and after


@dataclass(frozen=True)
class TiledCode(JitCode):
    """C = A B by register tiles."""

    problem: Problem
    blocks: Blocks
    format: Format
    output: Output
    width: int
    has_full_panels: bool
    tail: int  # the columns of a last, narrower panel; where n is read at run time, the most that it has
    heights: tuple[int, ...]  # falling; the lower ones are for the last rows
    packing: Packing | None  # how each block of B is copied to scratch memory; None reads it in place
    prepacked: bool  # whether B is in panels already
    one_block: bool  # whether k takes no more than one
    whole: bool  # whether a work item is a whole product, of one group
    distant: bool  # whether B is expected to come from beyond the second-level cache
    ways: int  # see `Tile.accumulate`
    mirrored: bool  # whether `MirrorCode` follows, so that tiles below the diagonal may be left out

    @property
    def packs_in_first_tile(self) -> bool:
        """Whether the first tile to use a panel packs it, which hides the copy behind arithmetic."""
        return self.packing is not None and not self.packing.transposed and self.format.group == 1

    @property
    def has_partials_apart(self) -> bool:
        """Whether partial sums wait in scratch memory, and not in C."""
        return not self.one_block and ITEMSIZES[self.output.dtype] < ITEMSIZES[self.format.total]

    def gen_code(self, b: Builder) -> None:
        problem, blocks = bind(b, self.problem), bind(b, self.blocks)
        longest = b.int(PARTIAL_TILES) if self.has_partials_apart else None
        walk = (
            products(b, problem, blocks.tiles)
            if self.whole
            else runs(b, problem, blocks.groups, blocks.tiles, blocks.bands, longest)
        )
        with walk as run:
            if self.one_block:
                _Block(self, problem, blocks, run, b.int(0)).emit()
            else:
                with b.loop(0, problem.k, blocks.depth) as start:
                    _Block(self, problem, blocks, run, start).emit()


class _Lines(NamedTuple):
    """The rows of a block of A, or the columns of a block of B."""

    origin: Int  # where line 0 would start
    line: Int  # the bytes from one to the next
    step: Int  # the bytes from one step of k to the next

    def at(self, index: Int) -> Int:
        return self.origin + index * self.line


class _Block:
    """Writes the code for one run of tiles, over the steps of k from `start`."""

    def __init__(self, code: TiledCode, problem: Problem, blocks: Blocks, run: Run, start: Int) -> None:
        self.code, self.problem, self.blocks, self.run, self.start = code, problem, blocks, run, start
        self.b = start.b
        self.depth = problem.k if code.one_block else (problem.k - start).min(blocks.depth)
        self.first_column = run.group * blocks.columns
        one_group = known(blocks.groups) == 1
        self.end_column = problem.n if one_group else least(self.first_column + blocks.columns, problem.n)
        self.end_row = problem.m if code.whole else least(run.stop * code.heights[0], problem.m)
        self.first_row = run.first * code.heights[0]
        left, right = problem.matrices[:2]
        self.source = self.panels = _Lines(run.starts[1] + start * right.row, right.column, right.row)
        self.rows = _Lines(run.starts[0] + start * left.column, left.row, left.column)
        self.free = self.b.scratch  # it holds the packed panels, and then partial sums
        if code.packing:
            size = ITEMSIZES[code.format.b]
            origin = self.free - self.first_column * blocks.depth * size
            self.panels = _Lines(origin, blocks.depth * size, self.b.int(code.width * size))
            self.free += blocks.columns * blocks.depth * size
        to_next_group = blocks.columns * right.column - start * right.row
        last = start + self.depth >= problem.k
        self.to_next_block = (
            to_next_group if code.one_block else last.choose(to_next_group, self.depth * right.row)
        )
        self.prefetch_advance = (
            self.b.int(code.width * code.format.column_bytes - 1) // (run.stop - run.first) + 1
        )

    def emit(self) -> None:
        b, code = self.b, self.code
        if code.packing and not code.packs_in_first_tile:
            self._pack(code.packing)
        with steps(b, self.first_row, self.end_row, code.heights[0]) as row:
            for column, columns, count in self._panels():
                with b.if_(self._is_needed(row, column + columns)):
                    self._tile(row, column, columns, count)

    def _is_needed(self, row: Int, end_column: Int) -> Condition | bool:
        if not self.code.mirrored:
            return True
        margin = DIAGONAL_VECTORS * self.code.format.lanes(self.b.isa)
        return (row < end_column + margin) | (self.run.starts[0] != self.run.starts[1])

    def _pack(self, packing: Packing) -> None:
        b, source = self.b, self.source
        with steps(b, self.first_column, self.end_column, packing.width) as column:
            corner = Place(source.at(column), source.line if packing.transposed else source.step)
            full = (known(self.problem.n) or 1) % packing.width == 0
            columns = b.int(packing.width) if full else least(self.end_column - column, packing.width)
            packing.pack(b, corner, self.panels.at(column), self.depth, columns)

    def _prefetch(self, row: Int, column: Int) -> Prefetch | None:
        """Return what a tile fetches for those that follow it."""
        b, code, source = self.b, self.code, self.source
        lines = ceil_div(code.width * code.format.column_bytes, CACHE_LINE)
        if known(self.rows.step) is None and not code.whole:  # the next rows of a transposed A
            return Prefetch(b.var(self.rows.at(row) + CACHE_LINE), self.rows.step * code.format.group)
        if not code.distant or not (code.prepacked or code.packs_in_first_tile):
            return None
        if known(self.blocks.tiles) == 1:
            return Prefetch(b.var(source.at(column) + PANEL_LEAD), lines * CACHE_LINE, lines, level=1)
        # The tiles of a run share out the columns that the next block has in the place of these.
        tile = (row * (2**32 // code.heights[0] + 1) >> 32) - self.run.first  # a division, by multiplying
        following = source.at(column) + self.to_next_block
        if code.prepacked:  # one stretch of memory
            share = self.depth // code.format.group * self.prefetch_advance
            return Prefetch(b.var(following + tile * share), self.prefetch_advance, ceil_div(lines, 2))
        advance = select(2 * tile > lines, 0, source.step)  # two lines of each row
        return Prefetch(b.var(following + 2 * tile * CACHE_LINE), advance, 2)

    def _panels(self) -> Iterator[tuple[Int, int, Int | None]]:
        """Yield each panel's first column, its most columns, and any run-time count of them."""
        b, width, tail, n = self.b, self.code.width, self.code.tail, self.problem.n
        if known(n) is None:  # the last panel is never empty, and always counted
            last = (n - 1) // width * width if self.code.has_full_panels else b.int(0)
            count: Int | None = n - last
        else:
            last, count = n - tail, None
        if self.code.has_full_panels:
            with steps(b, self.first_column, least(self.end_column, last), width) as column:
                yield column, width, None
        if tail:
            with b.if_(known(self.blocks.groups) == 1 or self.end_column == n):
                yield last, tail, count

    def _height(self, row: Int) -> Int:
        """Return the least height that covers the rows that are left; or 0 for a full tile that packs."""
        heights, left = self.code.heights, self.problem.m - row
        height = self.b.int(heights[0])
        for lower in heights[1:]:
            height = select(left <= lower, lower, height)
        return select(row == self.first_row, 0, height) if self.code.packs_in_first_tile else height

    def _tile(self, row: Int, column: Int, columns: int, count: Int | None) -> None:
        b, code = self.b, self.code
        direct = code.one_block and code.output.is_short
        cases = (*code.heights, 0) if code.packs_in_first_tile else code.heights
        for case in b.switch(self._height(row), cases) if len(cases) > 1 else cases:
            height = case or code.heights[0]
            top = least(row, self.problem.m - height)  # a last tile reaches back, so as not to pass the end
            format = Format(code.format.a, code.packing.dtype) if code.packing and not case else code.format
            tile = Tile(b, format, height, columns, count)
            self._accumulate(tile, top, column, self._prefetch(row, column), packs=not case)
            if direct:
                tile.store(code.output, output_places(self.problem, code.output, self.run, top, column))
            else:
                tile.stage(code.heights[0] - height)
        if not direct:
            self._finish(row, column, columns, count)

    def _accumulate(self, tile: Tile, row: Int, column: Int, prefetch: Prefetch | None, packs: bool) -> None:
        code, group = self.code, self.code.format.group
        right = self.source if packs else self.panels
        sums = len(tile.totals) * len(tile.counts)
        short = (known(self.depth) or SHORT_DEPTH + 1) <= SHORT_DEPTH and len(tile.totals) == code.heights[0]
        tile.accumulate(
            Place(self.rows.at(row), self.rows.line),
            right.at(column),
            (self.depth + (group - 1)) & -group,
            right.step * group,
            a_step=self.rows.step * group,
            padded=code.prepacked or (code.packing is not None and not packs),
            unroll=SHORT_DEPTH // 2 + 1 if short else 2 if sums <= 12 else 1,
            ways=code.ways,
            prefetch=prefetch,
            copy_to=Place(self.panels.at(column), self.panels.step) if packs else None,
        )

    def _finish(self, row: Int, column: Int, columns: int, count: Int | None) -> None:
        """Take a staged tile to the partial sums, or through the epilogue after the last block."""
        b, code, total = self.b, self.code, self.code.format.total
        counts = vector_counts(columns, code.format.lanes(b.isa), count)
        staged = staging_place(b, len(counts))
        rows = least(self.problem.m - row, code.heights[0])
        staged = staged._replace(address=staged.row(code.heights[0] - rows))
        places = output_places(self.problem, code.output, self.run, row, column)
        if code.one_block:
            code.output.store_staged(b, staged, total, places, rows, counts)
            return
        partials = self._partials(row, column) if code.has_partials_apart else places[0]
        with b.if_(self.start > 0):
            source, target = b.var(partials.address), b.var(staged.address)
            with b.loop(rows, 0, -1):
                for index, limit in enumerate(counts):
                    offset = index * b.isa.vector_bytes
                    b.store(
                        target + offset,
                        b.load(target + offset, total) + b.load(source + offset, total, count=limit),
                    )
                source.set(source + partials.stride)
                target.set(target + staged.stride)
        with b.if_(self.start + self.depth < self.problem.k):
            Output(total).store_staged(b, staged, total, [partials], rows, counts)
        with b.else_():
            code.output.store_staged(b, staged, total, places, rows, counts)

    def _partials(self, row: Int, column: Int) -> Place:
        """Return a tile's place in the scratch memory that follows the packed block."""
        code, size = self.code, ITEMSIZES[self.code.format.total]
        first = self.free + (column - self.first_column) * size
        block = Place(first, self.blocks.columns * size)
        return block._replace(address=block.row(row - self.run.first * code.heights[0]))
