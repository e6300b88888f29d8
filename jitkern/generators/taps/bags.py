"""Pools bags of rows: the kernel under `seq_pool` and `embedding_bag`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from jitkern.generators.kernel import Kernel, Part, Passed
from jitkern.generators.taps.columns import Flat, Piece, tiles, whole_lines
from jitkern.generators.taps.sums import combine, identity, in_blocks, stack_for
from jitkern.generators.taps.table import Table
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import Dim, ceil_div, larger
from jitkern.runtime.views import CACHE_LINE, ITEMSIZES, View
from jitkern.vector import Builder, Int, Mask, Vec, fma, maximum, permute, reduce_each, where

MODES = ("sum", "mean", "sqrt", "max")
CHAIN = 64  # additions into one register, after which blocks are added pairwise
SHARE_ELEMENTS = 1 << 15  # a single bag is shared among threads in parts of this size
MANY_BAGS = 1 << 15  # from which the processor cannot learn their lengths


@dataclass(frozen=True)
class Bags(Part):
    """How `total` rows are pooled into `count` bags: by a table of offsets, or else `length` at a time."""

    mode: str
    count: Passed
    total: Passed
    length: Passed
    offsets: Flat | None = None

    @classmethod
    def of(cls, mode: str, count: Dim, total: Dim, offsets: View | None = None) -> "Bags":
        """Describe bags that have offsets, or equal lengths."""
        return cls(mode, count, total, None if offsets else total // larger(count, 1), Flat.of(offsets))

    def bounds(self, bag: Int) -> tuple[Int, Int]:
        """Return a bag's first position and one past its last."""
        if not self.offsets:
            start = bag * self.length
            return start, (start + self.length).min(self.total)
        start, stop = self.offsets.integer(bag), self.offsets.integer(bag + 1)
        bag.b.fail_if(self.total.below(stop) | stop.below(start))  # another thread may have changed them
        return start, stop

    def averaged(self, sums: list[Vec], count: Int) -> list[Vec]:
        """Divide sums of `count` rows, as the mode asks."""
        if self.mode not in ("mean", "sqrt"):
            return sums
        rows = count.b.full(count.max(1), sums[0].dtype, sums[0].lanes)
        divisor = rows if self.mode == "mean" else rows.sqrt()
        return [total / divisor.low(total.lanes) for total in sums]


def pool_bags(
    plan: Plan, table: Table, bags: Bags, out: View, weights: View | None = None, padding: int | None = None
) -> None:
    """Add the steps that pool each bag into a row of `out`, leaving out the index `padding`."""
    if out.size == 0:
        return
    if out.dtype == "uint64":  # a sum has the same bits in the signed twin, which vectors hold
        out = out._replace(dtype="int64")
    if plan.isa.vector_bytes == CACHE_LINE:
        table = table.by_lines(Flat.of(out).register)
    kernel = PoolBags(table, bags, Flat.of(out), Flat.of(weights), padding is not None, padding)
    part = max(SHARE_ELEMENTS // table.width, 4096 if table.reads == "column" else CHAIN)
    if out.shape[0] == 1 and padding is None and table.length > 2 * part:
        count = ceil_div(table.length, part)
        parts = plan.temporary((count, table.width), kernel.out.register)
        shares = Bags("max" if bags.mode == "max" else "sum", count, table.length, part)
        replace(kernel, bags=shares, out=Flat.of(parts)).share(plan, table.cost)
        whole = Bags.of(bags.mode, 1, count)
        kernel = PoolBags(Table.of(parts), whole, kernel.out, of_parts=True, rows=table.length)
    elif bags.offsets and padding is None and bags.count >= MANY_BAGS:
        kernel = replace(kernel, step=_masked_rows(table, bags, plan.isa.vector_bytes))
    kernel.share(plan, kernel.table.cost + out.size // 16)


def _masked_rows(table: Table, bags: Bags, vector_bytes: int) -> int:
    """Return a number of rows that covers most bags, if so many cost less than a mispredicted branch."""
    row_bytes = table.width * ITEMSIZES[table.dtype]
    is_narrow = table.reads in ("dense", "row") and row_bytes <= 2 * vector_bytes
    may_go_by_lines = table.indices and row_bytes == 2 * CACHE_LINE  # which takes a third vector
    seem_equal = bags.total % bags.count == 0
    if not is_narrow or may_go_by_lines or seem_equal:
        return 0
    return next((rows for rows in (3, 6, 9) if 4 * bags.total <= 3 * rows * bags.count), 0)


@dataclass(frozen=True)
class PoolBags(Kernel):
    """The totals of a bag stay in registers, a tile of columns at a time."""

    table: Table
    bags: Bags
    out: Flat
    weights: Flat | None = None
    padded: bool = False
    padding: Passed = None
    of_parts: bool = False  # whether the table holds partial results, to which `rows` rows were pooled
    rows: Passed = None
    by_columns: bool = False  # whether a work item is a column, which may start a tile, and not a bag
    step: int = 0  # rows that are taken at once under masks, so that the end of a short bag needs no branch

    def share(self, plan: Plan, cost: Dim) -> None:
        """Add the kernel to a plan. Where the bags are too few for the threads, these share the columns."""
        width, bags = self.table.width, self.bags.count
        is_wide = width >= (64 if self.table.reads == "column" else 1024)
        by_columns = is_wide and bags < 4 * (plan.threads - 1)
        replace(self, by_columns=by_columns).launch(plan, work=width if by_columns else bags, cost=cost)

    def emit(self, b: Builder) -> None:
        table, lanes = self.table, b.lanes(self.out.dtype)
        bags = (b.int(0), self.bags.count) if self.by_columns else (b.begin, b.end)

        def own_tiles(lanes: int, most: int) -> Iterator[tuple[Int, list[Piece]]]:
            for column, pieces in tiles(b, table.width, lanes, most):
                with b.if_(not self.by_columns or (column >= b.begin) & (column < b.end)):
                    yield column, pieces

        if table.reads == "column":  # going down a few columns to their end suits the caches
            stack = stack_for(b, lanes)
            for column, pieces in own_tiles(lanes, 1):
                with b.loop(*bags) as bag:
                    _Tile(b, self, column, pieces).pool(bag, *self.bags.bounds(bag), stack)
            return
        lanes = table.lanes(lanes)
        most = 8 if lanes == 1 else 26 if b.avx512 else 16
        stack = stack_for(b, min(ceil_div(table.width, lanes), most) + 1)
        for early in table.line_offsets(b):
            with b.loop(*bags) as bag:
                start, stop = self.bags.bounds(bag)
                for column, pieces in own_tiles(lanes, most):
                    if early is not None:
                        column, pieces = column - early, whole_lines(pieces, early, self.out.dtype)
                    _Tile(b, self, column, pieces).pool(bag, start, stop, stack)


class _Tile:
    """Some columns of one bag. A vector holds several `rows` if they lie end to end, or down a column."""

    def __init__(self, b: Builder, kernel: PoolBags, column: Int, results: list[Piece]) -> None:
        self.b, self.kernel, self.column, self.results = b, kernel, column, results
        self.table, self.dtype, mode = kernel.table, kernel.out.register, kernel.bags.mode
        self.combine, self.is_max = partial(combine, mode), mode == "max"
        self.identity = identity(mode, self.dtype)
        self.address = self.table.data + column * self.table.column_step
        lanes, width = b.lanes(self.dtype), self.table.width
        if self.table.reads == "column":
            self.rows, self.pieces = lanes, [Piece(each, lanes, lanes) for each in range(results[0].width)]
        elif self.table.reads == "dense" and lanes >= 2 * width:
            self.rows, self.pieces = lanes // width, [Piece(0, lanes // width * width, lanes)]
        else:
            self.rows, self.pieces = 1, results

    def pool(self, bag: Int, start: Int, stop: Int, stack: Int) -> None:
        """Store the result for the rows from `start` to `stop`."""
        b, kernel = self.b, self.kernel
        self.count = b.var(stop - start) if kernel.padded else stop - start
        totals, count = self.totals(start, stop, stack), kernel.rows if kernel.of_parts else self.count
        first = bag * self.table.width + self.column
        for piece, total in zip(self.results, kernel.bags.averaged(totals, count), strict=True):
            kernel.out.store(first, piece, total)
        with b.if_(self.is_max and count == 0, rare=True):
            for piece in self.results:
                kernel.out.store(first, piece, b.zeros(self.dtype, piece.lanes))

    def new_totals(self) -> list[Vec]:
        return [self.b.var(self.b.full(self.identity, self.dtype, piece.lanes)) for piece in self.pieces]

    def totals(self, start: Int, stop: Int, stack: Int) -> list[Vec]:
        totals = self.new_totals()
        # Independent chains hide the latency of an addition. Their number must not depend on alignment.
        ways = max(4 // (len(totals) - (self.pieces[-1].mask is not None)), 1)
        ways = 1 if self.kernel.step else ways
        block = CHAIN * ways * self.rows
        for first, end in [(start, stop)] if self.is_max else in_blocks(totals, start, stop, block, stack):
            self.add_rows(totals, first, end, ways)
        if self.rows == 1:
            return totals
        merged = reduce_each(totals, self.combine) if self.table.reads == "column" else self.fold(totals[0])
        return [merged.low(self.results[0].lanes)]

    def add_rows(self, totals: list[Vec], start: Int, stop: Int, ways: int) -> None:
        b, rows = self.b, self.rows
        if ways > 1:
            others = [self.new_totals() for _ in range(1, ways)]
            with b.loop(start, stop - (ways * rows - 1), ways * rows) as start:
                for way, chain in enumerate([totals, *others]):
                    self.add_row(chain, start + way * rows)
            for chain in others:
                for total, other in zip(totals, chain, strict=True):
                    total.set(self.combine(total, other))
        # The last rows take two masked vectors at a time, so that short bags mispredict fewer branches.
        vectors = ceil_div(self.kernel.step, rows) or (min(ways, 2) if rows > 1 else 1)
        with b.loop(start, stop, vectors * rows) as position:
            left = b.full((stop - position).min(vectors), totals[0].as_int().dtype, totals[0].lanes)
            for k in range(vectors):
                first = position + k * rows
                if rows > 1:
                    self.add_row(totals, first, (stop - first).min(rows) * (self.pieces[0].width // rows))
                elif k == 0:
                    self.add_row(totals, first)
                else:  # past the end, the last row is read again and ignored
                    exists = {lanes: left.low(lanes) > k for lanes in {x.lanes for x in totals}}
                    self.add_row(totals, first.min(stop - 1), exists=exists)

    def add_row(
        self,
        totals: list[Vec],
        position: Int,
        elements: Int | None = None,
        exists: dict[int, Mask] | None = None,
    ) -> None:
        b, kernel, table = self.b, self.kernel, self.table
        table.prefetch(position, self.address, self.pieces)
        index = table.index(position)
        with b.if_(index != kernel.padding if kernel.padded else True):
            factor = None
            for factors, place in ((table.scales, index), (kernel.weights, position)):
                if factors:
                    x = b.broadcast(factors.at(place), factors.dtype, self.dtype, lanes=totals[0].lanes)
                    factor = x if factor is None else factor * x
            row = self.address + index * table.row_step
            for total, piece in zip(totals, self.pieces, strict=True):
                x = table.load(row, piece, self.dtype, elements, self.identity)
                if factor is None:
                    new = self.combine(total, x)
                else:
                    scale = factor.low(piece.lanes)
                    new = maximum(total, x * scale) if self.is_max else fma(scale, x, total)
                total.set(where(exists[piece.lanes], new, total) if exists else new)
        if kernel.padded:
            with b.else_():
                self.count.set(self.count - 1)

    def fold(self, total: Vec) -> Vec:
        """Combine the rows that lie side by side in a vector."""
        width, rows, lanes = self.table.width, self.rows, total.lanes
        while rows > 1:
            moving, rows = rows // 2, rows - rows // 2
            merged = self.combine(total, permute(total, [(k + rows * width) % lanes for k in range(lanes)]))
            has_partner = self.b.first(moving * width, self.dtype)
            total = merged if moving == rows else where(has_partner, merged, total)
        return total
