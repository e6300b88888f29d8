"""The two passes of a separable kernel: down the rows of an image, and along them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from jitkern.generators.brgemm import Output
from jitkern.generators.kernel import Part, Passed
from jitkern.generators.taps.axes import OUTSIDE, ColumnSteps
from jitkern.generators.taps.columns import Flat, Piece, tiles
from jitkern.generators.taps.sums import combine, identity, in_blocks, stack_for
from jitkern.vector import Int, IntLike, Mask, Vec, fma, permute, permute2, reduce, select, where
from jitkern.vector.scalar import known

CHAIN = 256  # more taps than this are summed in blocks
READ_AHEAD, WRITE_AHEAD = 8192, 4096  # bytes


@dataclass(frozen=True)
class Fold(Part):
    """How a pass combines its taps."""

    operation: str
    dtype: str
    taps: Passed
    is_long: bool
    weights: Flat | None
    per_tap: bool  # whether each tap has a weight, or only each output

    @property
    def identity(self) -> float:
        """The total of no taps."""
        return identity(self.operation, self.dtype)

    def run(
        self,
        lanes: Sequence[int],
        tap: Callable[[IntLike], tuple[list[Vec], Vec | None]],
        masked: bool = False,
    ) -> list[Vec]:
        """Combine the vectors of so many `lanes` that `tap` returns, with their weight, for each tap.

        If `masked`, a weight of 0 keeps out infinities and NaN too.
        """

        def add(total: Vec | None, x: Vec, weight: Vec | None) -> Vec:
            if weight is None:
                return x if total is None else combine(self.operation, total, x)
            weight = weight.low(x.lanes)
            result = x * weight if total is None else fma(x, weight, total)
            return where(weight != 0, result, 0.0 if total is None else total) if masked else result

        def add_tap(totals: Sequence[Vec], index: IntLike) -> list[Vec]:
            vectors, weight = tap(index)
            return [add(totals[k] if totals else None, x, weight) for k, x in enumerate(vectors)]

        b = self.taps.b
        totals: list[Vec] = []
        if unrolled := known(self.taps):
            for index in range(unrolled):
                totals = add_tap(totals, index)
            return totals
        totals = [b.var(b.full(self.identity, self.dtype, count)) for count in lanes]
        for start, stop in self.blocks(totals, CHAIN):
            with b.loop(start, stop) as counter:
                for total, new in zip(totals, add_tap(totals, counter), strict=True):
                    total.set(new)
        return totals

    def blocks(self, totals: list[Vec], length: int) -> Iterable[tuple[Int, Int]]:
        """Return the ranges of taps to add to `totals`, for a Python `for`."""
        b = self.taps.b
        if self.is_long and self.operation != "max":
            return in_blocks(totals, b.int(0), self.taps, length, stack_for(b, len(totals)))
        return [(b.int(0), self.taps)]


@dataclass(frozen=True)
class RowPass(Part):
    """Combines the input rows of one output row into a staged row."""

    fold: Fold
    dtype: str
    width: Passed
    offsets: Flat  # of each output row's taps, from the start of a plane
    padding: Flat | None  # a row that stands for those outside the image
    lanes: int  # fewer than a vector's for short rows, so that fewer accesses straddle cache lines
    prefetched: int  # how many of the last taps prefetch: those that the output row before did not read

    def stage(self, plane: Int, row: Int, target: Flat, tail: Mask) -> None:
        """Emit the work for one `row` of the plane at an address. `tail` masks its last vector."""
        b, fold, lanes, first = row.b, self.fold, self.lanes, row * self.fold.taps

        def weight(entry: Int, per_tap: bool) -> Vec | None:
            if not fold.weights or per_tap != fold.per_tap:
                return None
            return b.broadcast(fold.weights.at(entry), fold.dtype, lanes=lanes)

        def look_up(index: IntLike) -> tuple[Flat, Vec | None]:
            offset = self.offsets.integer(first + index)
            source = Flat(plane, self.dtype).at(offset)
            source = select(offset == OUTSIDE, self.padding.address, source) if self.padding else source
            return Flat(source, self.dtype), weight(first + index, per_tap=True)

        scale = weight(row, per_tap=False)
        hoisted = [look_up(index) for index in range(known(fold.taps) or 0)]

        def combined(column: Int, mask: Mask | None) -> Vec:
            def tap(index: IntLike) -> tuple[list[Vec], Vec | None]:
                source, factor = hoisted[index] if isinstance(index, int) else look_up(index)
                x = b.load(source.at(column), self.dtype, fold.dtype, lanes=lanes, mask=mask)
                if self.prefetched > (len(hoisted) - 1 - index if hoisted else 0):
                    b.prefetch(source.at(column) + READ_AHEAD)
                return [x * x if fold.operation == "squares" else x], factor

            (total,) = fold.run([lanes], tap)
            return total if scale is None else total * scale

        with b.loop(0, self.width & -lanes, lanes) as column:
            b.store(target.at(column), combined(column, None))
        with b.if_(column < self.width):
            b.store(target.at(column), where(tail, combined(column, tail), fold.identity))


@dataclass(frozen=True)
class ColumnPass(Part):
    """Combines a group of staged rows along their length."""

    fold: Fold
    steps: ColumnSteps
    channels: int
    dilation: int
    output: Output
    targets: Passed  # the result, and the epilogue's operands
    prefetches: bool  # the result, which is too large for the caches

    def finish(self, staged: Flat, first: Int, end: Int, prefetch: bool = False) -> None:
        """Emit the steps that make the outputs from element `first` on. None from `end` on is written."""
        b, position = first.b, first.b.var(first)
        with b.loop(self.steps.count) as step:
            source = Flat(staged.at(self.steps.starts.integer(step)), staged.dtype)
            for vector in range(self.steps.vectors * prefetch):
                b.prefetch(source.address + READ_AHEAD + vector * b.isa.vector_bytes)
            if self.steps.lanes_hold == "channels":
                self._finish_pixel(step, source, position)
            elif self.steps.lanes_hold == "taps":
                self._finish_window(step, source, position)
            else:
                self._finish_vector(step, source, position, end)
            position.set(position + self.steps.advance)

    def _along_row(self, step: Int, lanes: list[int], load: Callable[[IntLike], list[Vec]]) -> list[Vec]:
        """Combine what `load` reads at the distance of each tap."""
        b, fold = step.b, self.fold

        def weight(entry: Int, per_tap: bool) -> Vec | None:
            if not fold.weights or per_tap != fold.per_tap:
                return None
            if self.steps.lanes_hold == "channels":
                return b.broadcast(fold.weights.at(entry), fold.dtype)
            return b.load(fold.weights.at(entry * b.lanes(fold.dtype)), fold.dtype)

        def tap(index: IntLike) -> tuple[list[Vec], Vec | None]:
            return load(index * (self.dilation * self.channels)), weight(first + index, per_tap=True)

        first, scale = step * fold.taps, weight(step, per_tap=False)
        totals = fold.run(lanes, tap, masked=True)
        return totals if scale is None else [total * scale.low(total.lanes) for total in totals]

    def _finish_pixel(self, step: Int, source: Flat, position: Int) -> None:
        def load(tile: Flat, pieces: list[Piece], distance: IntLike) -> list[Vec]:
            return [tile.load(distance, piece) for piece in pieces]

        b, most = step.b, 8 if self.output.is_short else 1
        for column, pieces in tiles(b, self.channels, b.lanes(source.dtype), most):
            reads = partial(load, Flat(source.at(column), source.dtype), pieces)
            totals = self._along_row(step, [piece.lanes for piece in pieces], reads)
            for piece, total in zip(pieces, totals, strict=True):
                self._store(position + column, piece.column, total, piece.width)

    def _finish_window(self, step: Int, source: Flat, position: Int) -> None:
        b, fold, fill = step.b, self.fold, self.fold.identity
        total, add = b.var(b.full(fill, fold.dtype)), partial(combine, fold.operation)
        for start, stop in fold.blocks([total], CHAIN * total.lanes):
            with b.loop(start, stop - total.lanes, total.lanes) as tap:
                total.set(add(total, b.load(source.at(tap), fold.dtype)))
            total.set(add(total, b.load(source.at(tap), fold.dtype, count=stop - tap, fill=fill)))
        result = reduce(total, add).low(1)
        if fold.weights:
            result = result * b.load(fold.weights.at(step), fold.dtype, lanes=1)
        self._store(position, 0, result, None)

    def _finish_vector(self, step: Int, source: Flat, position: Int, end: Int) -> None:
        b, steps, lanes = step.b, self.steps, step.b.lanes(source.dtype)
        picks = b.load(steps.picks.at(step * lanes), steps.picks.dtype) if steps.picks else None

        def load(distance: IntLike) -> list[Vec]:
            return [b.load(source.at(distance + k * lanes), source.dtype) for k in range(steps.vectors)]

        def picked(distance: IntLike) -> list[Vec]:
            vectors, order = load(distance), picks
            if order is None:
                return vectors
            if steps.shares_loads and isinstance(distance, int):
                vectors, order = shared, order + distance if distance else order
            return [permute2(vectors[0], vectors[1], order) if vectors[1:] else permute(vectors[0], order)]

        shared = load(0)
        (total,) = self._along_row(step, [lanes], picked)
        # Lanes past the step's own are overwritten by the next, but another thread's rows must be left alone.
        with b.if_(position + lanes <= end):
            self._store(position, 0, total, None)
        with b.else_():
            self._store(position, 0, total, end - position)

    def _store(self, position: Int, offset: int, total: Vec, count: IntLike | None) -> None:
        steps = zip(self.targets, self.output.column_bytes, strict=True)
        starts = [start + position * size + offset * size for start, size in steps]
        if self.prefetches:
            total.b.prefetch(starts[0] + WRITE_AHEAD)
        self.output.store(total.b, [total], starts, [count])
