"""The general product. A block of B stays in the second-level cache while the rows of A pass over it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from jitkern.generators.brgemm.output import Output, Place
from jitkern.generators.brgemm.pack import Packing
from jitkern.generators.brgemm.problem import Problem, Run, bind, least, output_places, products, runs, steps
from jitkern.generators.brgemm.tile import LINE, Format, Prefetch, Tile, staging_place, vector_counts
from jitkern.generators.jitcode import JitCode
from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Builder, Int
from jitkern.vector.scalar import known

# A product whose C is too narrow to hold partial sums keeps them in scratch memory, for so many tiles.
PARTIAL_TILES = 64


class Blocks(NamedTuple):
    """How one product is cut up. A work item is one tile's rows of one group of columns."""

    depth: Any  # the steps of k that are summed in registers
    columns: Any  # in a group: whole panels
    groups: Any
    tiles: Any  # down a group


@dataclass(frozen=True)
class TiledCode(JitCode):
    """C = A B by register tiles."""

    problem: Problem
    blocks: Blocks
    format: Format
    output: Output
    width: int
    heights: tuple[int, ...]  # falling by 2; the lower ones are for the last rows
    packing: Packing | None  # how each block of B is copied to scratch memory; None reads it in place
    prepacked: bool  # whether B is in panels already
    one_block: bool  # whether k takes no more than one
    whole: bool  # whether a work item is a whole product, of one group
    distant: bool  # whether B and C are expected to come from beyond the second-level cache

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
            else runs(b, problem, blocks.groups, blocks.tiles, longest)
        )
        with walk as run:
            if self.one_block:
                _Block(self, problem, blocks, run, b.int(0)).emit()
            else:
                with b.loop(0, problem.k, blocks.depth) as start:
                    _Block(self, problem, blocks, run, start).emit()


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
        right = problem.matrices[1]
        # Column c of the block of B starts at `origin + c * column_bytes`.
        self.origin = run.starts[1] + start * right.row
        self.column_bytes, self.step_bytes = right.column, right.row

    def emit(self) -> None:
        b, code = self.b, self.code
        if code.packing:
            self._pack(code.packing)
        if code.distant and code.prepacked:
            self._plan_prefetch()
        with steps(b, self.run.first * code.heights[0], self.end_row, code.heights[0]) as row:
            for column, columns, count in self._panels():
                self._tile(row, column, columns, count)

    def _pack(self, packing: Packing) -> None:
        b, size = self.b, ITEMSIZES[packing.format.b]
        column_bytes = self.blocks.depth * size
        origin = b.scratch - self.first_column * column_bytes
        stride = self.column_bytes if packing.transposed else self.step_bytes
        with steps(b, self.first_column, self.end_column, packing.width) as column:
            source = Place(self.origin + column * self.column_bytes, stride)
            columns = least(self.end_column - column, packing.width)
            if (known(self.problem.n) or 1) % packing.width == 0:
                columns = b.int(packing.width)
            packing.pack(b, source, origin + column * column_bytes, self.depth, columns)
        self.origin, self.column_bytes, self.step_bytes = origin, column_bytes, b.int(packing.width * size)

    def _plan_prefetch(self) -> None:
        """Each tile fetches its share of the panel that the next block will have in the place of its own."""
        b, row_bytes = self.b, self.code.width * self.code.format.column_bytes
        to_next_group = self.blocks.columns * self.column_bytes - self.start * self.step_bytes
        last = self.start + self.depth >= self.problem.k
        self.to_next_block = last.choose(to_next_group, self.depth * self.step_bytes)
        self.prefetch_advance = (b.int(row_bytes - 1) // (self.run.stop - self.run.first)) + 1

    def _prefetch(self, row: Int, panel: Int) -> Prefetch | None:
        code = self.code
        if not (code.distant and code.prepacked):
            return None
        tile = (row * (2**32 // code.heights[0] + 1) >> 32) - self.run.first
        share = self.depth // code.format.group * self.prefetch_advance
        lines = -(-code.width * code.format.column_bytes // (2 * LINE))
        return Prefetch(self.b.var(panel + self.to_next_block + tile * share), self.prefetch_advance, lines)

    def _panels(self) -> Iterator[tuple[Int, int, Int | None]]:
        """Yield the first column, the most columns and any run-time count: of full panels, then of the last."""
        b, width, n = self.b, self.code.width, known(self.problem.n)
        if n is None or n >= width:
            with steps(b, self.first_column, self.end_column - (width - 1), width) as column:
                yield column, width, None
        if n is None:
            column = self.problem.n // width * width
            with b.if_(column < self.end_column):
                yield column, width, self.problem.n - column
        elif n % width and known(self.end_column) == n:
            yield b.int(n - n % width), n % width, None
        elif n % width:
            with b.if_(self.end_column == n):
                yield b.int(n - n % width), n % width, None

    def _heights(self, row: Int) -> Iterator[int]:
        """Yield each height, as the branch of the rows that are left for which it is the least that is enough."""
        b, heights = self.b, self.code.heights
        if len(heights) == 1:
            yield heights[0]
        else:
            yield from b.switch(self._height(row), heights)

    def _height(self, row: Int) -> Int:
        heights = self.code.heights
        if len(heights) == 1:
            return self.b.int(heights[0])
        return ((self.problem.m + 1 - row) & -2).min(heights[0]).max(heights[-1])

    def _tile(self, row: Int, column: Int, columns: int, count: Int | None) -> None:
        b, code, left = self.b, self.code, self.problem.matrices[0]
        direct = code.one_block and code.output.is_short
        panel = self.origin + column * self.column_bytes
        depth = (self.depth + (code.format.group - 1)) & -code.format.group
        if code.distant:
            self._prefetch_output(row, column, columns)
        for height in self._heights(row):
            top = least(row, self.problem.m - height)  # a last tile reaches back, so as not to pass the end
            rows = Place(self.run.starts[0] + top * left.row + self.start * left.column, left.row)
            tile = Tile(b, code.format, height, columns, count)
            tile.accumulate(
                [rows.row(index) for index in range(height)],
                panel,
                depth,
                self.step_bytes * code.format.group,
                a_step=left.column * code.format.group,
                padded=code.prepacked or code.packing is not None,
                unroll=max(1, min(4, 32 // (height * len(tile.counts)))),
                prefetch=self._prefetch(row, panel),
            )
            if direct:
                tile.store(code.output, output_places(self.problem, code.output, self.run, top, column))
            else:
                tile.stage()
        if not direct:
            self._finish(row, column, columns, count)

    def _prefetch_output(self, row: Int, column: Int, columns: int) -> None:
        b, code = self.b, self.code
        place = output_places(self.problem, code.output, self.run, row, column)[0]
        start = b.var(place.address)
        with b.loop(code.heights[0], 0, -1):
            for offset in range(0, columns * code.output.column_bytes[0] + LINE, LINE):
                b.prefetch(start + offset, 2)
            start.set(start + place.stride)

    def _finish(self, row: Int, column: Int, columns: int, count: Int | None) -> None:
        """Take a staged tile to the partial sums, or through the epilogue after the last block."""
        b, code, total = self.b, self.code, self.code.format.total
        counts = vector_counts(columns, code.format.lanes(b.isa), count)
        staged = staging_place(b, len(counts))
        rows = least(self.problem.m - row, code.heights[0])
        staged = staged._replace(address=staged.row(self._height(row) - rows))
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
        packed = self.blocks.depth * self.blocks.columns * ITEMSIZES[code.format.b] if code.packing else 0
        first = self.b.scratch + packed + (column - self.first_column) * size
        block = Place(first, self.blocks.columns * size)
        return block._replace(address=block.row(row - self.run.first * code.heights[0]))
