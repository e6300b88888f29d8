"""The general product. A block of B stays in the second-level cache while the rows of A pass over it."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from jitkern.generators.brgemm.mirror import DIAGONAL_VECTORS
from jitkern.generators.brgemm.output import Output, Place, each_row
from jitkern.generators.brgemm.pack import Packing
from jitkern.generators.brgemm.problem import ProductKernel, Run, steps
from jitkern.generators.brgemm.tile import Format, Prefetch, Tile, staging_place, vector_counts
from jitkern.generators.kernel import Passed
from jitkern.runtime.sizes import ceil_div
from jitkern.runtime.views import CACHE_LINE, ITEMSIZES
from jitkern.vector import Builder, Int, IntLike, select
from jitkern.vector.scalar import Condition, known

# A product whose C is too narrow to hold partial sums keeps them in scratch memory, for so many tiles.
PARTIAL_TILES = 64
SHORT_DEPTH = 9  # the most steps of k that are written out, as a loop's own cost would show
PANEL_LEAD = 2048  # how many bytes ahead a lone tile fetches its panel
FAR_LEAD = 4096  # the bytes that pass in one wait for memory


class Tail(NamedTuple):
    """Bounds on the columns of a last, narrower panel. They differ where n is read at run time."""

    least: int
    most: int


@dataclass(frozen=True)
class TiledCode(ProductKernel):
    """C = A B by register tiles. A work item is one tile's rows of one group of columns."""

    format: Format
    depth: Passed  # of a block: the steps of k that are summed in registers
    one_block: bool  # whether k takes no more than that
    columns: Passed  # in a group: whole panels
    width: int  # of a panel
    has_full_panels: bool
    tail: Tail
    heights: tuple[int, ...]  # of the tiles, falling; the lower ones are for the last rows
    packing: Packing | None  # how each block of B is copied to scratch memory; None reads it where it is
    prepacked: bool  # whether B is in panels already
    distant: tuple[bool, bool]  # whether to prefetch A, and B, as it comes from beyond the second-level cache
    output_lead: Passed  # how many bytes ahead C is fetched, if at all
    ways: int  # see `Tile.accumulate`
    mirrored: bool  # whether `MirrorCode` follows, so that tiles below the diagonal may be left out

    @property
    def packs_in_first_tile(self) -> bool:
        """Whether the first tile to use a panel packs it, which hides the copy behind arithmetic."""
        return self.packing is not None and (self.prepacked or self.packing.is_plain_copy)

    @property
    def has_partials_apart(self) -> bool:
        """Whether partial sums wait in scratch memory, and not in C."""
        return not self.one_block and ITEMSIZES[self.output.dtype] < ITEMSIZES[self.format.total]

    def emit(self, b: Builder) -> None:
        blocks = nullcontext(b.int(0)) if self.one_block else b.loop(0, self.problem.k, self.depth)
        with self.runs(b, PARTIAL_TILES if self.has_partials_apart else None) as run, blocks as start:
            _Block(self, run, start).emit()


class _Lines(NamedTuple):
    """The rows of a block of A, or the columns of a block of B."""

    origin: Int  # where line 0 would start
    line: Int  # the bytes from one to the next
    step: Int  # the bytes from one step of k to the next

    def at(self, index: Int) -> Int:
        return self.origin + index * self.line


class _Block:
    """Writes the code for one run of tiles, over the steps of k from `start`."""

    def __init__(self, code: TiledCode, run: Run, start: Int) -> None:
        self.b, self.code, self.run, self.start = start.b, code, run, start
        _, self.m, self.n, k, (left, right, *_) = code.problem
        self.depth = k if code.one_block else (k - start).min(code.depth)
        self.first_row, self.first_column = run.first * code.heights[0], run.group * code.columns
        self.end_row = self.m if code.whole else (run.stop * code.heights[0]).min(self.m)
        self.end_column = self.n if code.whole else (self.first_column + code.columns).min(self.n)
        self.rows = _Lines(run.starts[0] + start * left.column, left.row, left.column)
        self.source = self.panels = _Lines(run.starts[1] + start * right.row, right.column, right.row)
        self.free = self.b.scratch  # it holds the packed panels, and then partial sums
        if code.packing:
            size = ITEMSIZES[code.format.b]
            origin = self.free - self.first_column * code.depth * size
            self.panels = _Lines(origin, code.depth * size, self.b.int(code.width * size))
            self.free += code.columns * code.depth * size

    def emit(self) -> None:
        b, code = self.b, self.code
        if code.packing and not code.packs_in_first_tile:
            self._pack(code.packing)
        with steps(b, self.first_row, self.end_row, code.heights[0]) as row:
            for column, counts in self._panels():
                with b.if_(self._is_needed(row, column + code.width)):
                    self._tile(row, column, counts)

    def _is_needed(self, row: Int, end_column: Int) -> Condition | bool:
        if not self.code.mirrored:
            return True
        margin = DIAGONAL_VECTORS * self.code.format.lanes(self.b.isa)
        return (row < end_column + margin) | (self.run.starts[0] != self.run.starts[1])

    def _pack(self, packing: Packing) -> None:
        b, source = self.b, self.source
        with steps(b, self.first_column, self.end_column, packing.width) as column:
            corner = Place(source.at(column), source.line if packing.transposed else source.step)
            left = self.end_column - column if self.code.tail.most else b.int(packing.width)
            packing.pack(b, corner, self.panels.at(column), self.depth, left.min(packing.width))

    def _prefetch_a(self, row: Int) -> Prefetch:
        """Return what a tile fetches of the rows that follow its own."""
        rows, code, left = self.rows, self.code, self.code.problem.matrices[0]
        height, size = code.heights[0], ITEMSIZES[code.format.a]
        if code.whole:  # its share of the next product's A
            first = self.run.starts[0] + left.batch[-1] + row * code.problem.k * size
        elif known(rows.step) is None:  # a transposed A
            return Prefetch(self.b.var(rows.at(row) + CACHE_LINE), rows.step * code.format.group)
        else:
            first = rows.at(row) + (rows.line * height).max(FAR_LEAD)
        advance = height * size * code.format.group
        return Prefetch(self.b.var(first), advance, ceil_div(advance, CACHE_LINE))

    def _prefetch_b(self, row: Int, column: Int) -> Prefetch:
        """Return what a tile fetches of B, for itself or for those that follow it."""
        b, code, source, run = self.b, self.code, self.source, self.run
        here, row_bytes = source.at(column), code.width * code.format.column_bytes
        lines = ceil_div(row_bytes, CACHE_LINE)
        if known(code.cut.tiles) == 1 and not code.packing and not code.whole:
            if code.prepacked:
                return Prefetch(b.var(here + PANEL_LEAD), row_bytes, lines, level=1)
            if code.one_block:  # a later panel
                return Prefetch(b.var(here + 2 * row_bytes), source.step, lines)
            return Prefetch(b.var(here + self.depth * source.step), source.step, lines)

        # The tiles of a run share out what takes the place of this panel next.
        tile = (row * (2**32 // code.heights[0] + 1) >> 32) - run.first  # a division, by multiplying
        next_group = here + code.columns * source.line - self.start * source.step
        if code.whole:  # the next product's B
            size = ITEMSIZES[code.packing.dtype if code.packing else code.format.b]
            step_bytes = self.n.min(code.width) * size
            following = run.starts[1] + code.problem.matrices[1].batch[-1] + column * code.problem.k * size
        elif code.packing and code.packing.transposed:  # with each block, a part of the next group
            step_bytes = source.step * code.width
            following = next_group + self.start * step_bytes
        else:
            step_bytes, is_last = source.step, self.start + self.depth >= code.problem.k
            following = select(is_last, next_group, here + self.depth * source.step)
            if not code.prepacked:  # no one stretch of memory: two lines of each row
                advance = select(2 * tile > lines, 0, step_bytes)
                return Prefetch(b.var(following + 2 * tile * CACHE_LINE), advance, 2)
        advance = (step_bytes * code.format.group - 1) // (run.stop - run.first) + 1
        first = following + tile * advance * (self.depth // code.format.group)
        return Prefetch(b.var(first), advance, lines if known(code.cut.tiles) == 1 else ceil_div(lines, 2))

    def _prefetch_c(self, corner: Place) -> None:
        code, size = self.code, self.code.width * ITEMSIZES[self.code.output.dtype]
        for row, offset in product(range(code.heights[0]), range(0, size, CACHE_LINE)):
            self.b.prefetch(corner.row(row) + code.output_lead + offset)

    def _panels(self) -> Iterator[tuple[Int, list[IntLike]]]:
        """Yield each panel's first column, and its `vector_counts`."""
        b, code, n, (least, most) = self.b, self.code, self.n, self.code.tail
        last, lanes = n - most, code.format.lanes(b.isa)
        if known(n) is None:  # the last panel is never empty, and always counted
            last = (n - 1) // code.width * code.width if code.has_full_panels else b.int(0)
        if code.has_full_panels:
            with steps(b, self.first_column, self.end_column.min(last), code.width) as column:
                yield column, vector_counts(code.width, lanes)
        if most:
            with b.if_(code.whole or self.end_column == n):
                yield last, [lanes if at + lanes <= least else n - last - at for at in range(0, most, lanes)]

    def _height(self, row: Int) -> Int:
        """Return the least height that covers the rows that are left; or 0 for a full tile that packs."""
        heights, left = self.code.heights, self.m - row
        height = self.b.int(heights[0])
        for lower in heights[1:]:
            height = select(left <= lower, lower, height)
        return select(row == self.first_row, 0, height) if self.code.packs_in_first_tile else height

    def _tile(self, row: Int, column: Int, counts: list[IntLike]) -> None:
        b, code = self.b, self.code
        direct = code.one_block and code.output.is_short
        prefetches = [self._prefetch_a(row)] if code.distant[0] else []
        prefetches += [self._prefetch_b(row, column)] if code.distant[1] else []
        if known(code.output_lead) != 0:
            self._prefetch_c(code.places(self.run, row, column)[0])
        cases = (*code.heights, 0) if code.packs_in_first_tile else code.heights
        for case in b.switch(self._height(row), cases) if len(cases) > 1 else cases:
            height = case or code.heights[0]
            top = row.min(self.m - height)  # a last tile reaches back, so as not to pass the end
            format = replace(code.format, b=code.packing.dtype) if code.packing and not case else code.format
            tile = Tile(b, format, height, counts)
            self._accumulate(tile, top, column, prefetches, packs=not case)
            if direct:
                tile.store(code.output, code.places(self.run, top, column))
            else:
                tile.stage(code.heights[0] - height)
        if not direct:
            self._finish(row, column, counts)

    def _accumulate(self, tile: Tile, row: Int, column: Int, ahead: list[Prefetch], packs: bool) -> None:
        code, group = self.code, self.code.format.group
        right = self.source if packs else self.panels
        unroll = 1  # the lower tiles run too seldom to be worth more code
        if len(tile.totals) == code.heights[0]:
            is_short = (known(self.depth) or SHORT_DEPTH + 1) <= SHORT_DEPTH
            unroll = SHORT_DEPTH // 2 + 1 if is_short else 2 if sum(map(len, tile.totals)) <= 12 else 1
        tile.accumulate(
            Place(self.rows.at(row), self.rows.line),
            right.at(column),
            (self.depth + (group - 1)) & -group,
            right.step * group,
            a_step=self.rows.step * group,
            padded=code.prepacked or (code.packing is not None and not packs),
            unroll=unroll,
            ways=code.ways,
            prefetches=ahead,
            copy_to=Place(self.panels.at(column), self.panels.step * group) if packs else None,
        )

    def _finish(self, row: Int, column: Int, counts: list[IntLike]) -> None:
        """Take a staged tile to the partial sums, or through the epilogue after the last block."""
        b, code, total = self.b, self.code, self.code.format.total
        staged = staging_place(b, len(counts))
        rows = (self.m - row).min(code.heights[0])
        staged = staged._replace(address=staged.row(code.heights[0] - rows))
        places = code.places(self.run, row, column)
        partials = self._partials(row, column) if code.has_partials_apart else places[0]
        if not code.one_block:
            with b.if_(self.start > 0), each_row(b, [staged, partials], rows) as (target, source):
                for index, limit in enumerate(counts):
                    at = index * b.isa.vector_bytes
                    b.store(target + at, b.load(target + at, total) + b.load(source + at, total, count=limit))
        is_last: Condition | bool = True  # or need not be told apart, as no epilogue follows
        if not code.one_block and code.output != Output(total):
            with b.if_(self.start + self.depth < code.problem.k):
                Output(total).store_staged(b, staged, total, [partials], rows, counts)
            is_last = self.start + self.depth >= code.problem.k
        with b.if_(is_last):
            code.output.store_staged(b, staged, total, places, rows, counts)

    def _partials(self, row: Int, column: Int) -> Place:
        """Return a tile's place in the scratch memory that follows the packed block."""
        size = ITEMSIZES[self.code.format.total]
        index = (row - self.first_row) * self.code.columns + column - self.first_column
        return Place(self.free + index * size, self.code.columns * size)
