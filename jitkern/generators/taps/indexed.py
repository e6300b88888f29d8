"""Moves elements between a plain array and the places of another that index arrays give."""

from collections.abc import Sequence
from dataclasses import dataclass

from jitkern.generators.blocks import Axis, merged_axes
from jitkern.generators.kernel import Fixed, Kernel, Part, Passed
from jitkern.generators.pieces import vectors
from jitkern.generators.splice import pattern_of, write_run
from jitkern.generators.walk import Run, walk
from jitkern.runtime.callback import Callback
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import Dim, now, product
from jitkern.runtime.views import CACHE_LINE, FLOATS, ITEMSIZES, View
from jitkern.vector import Builder, Int
from jitkern.vector.scalar import known

_LONGEST_FIXED_ROW = 1024  # bytes; a longer one's size is read at run time
_UNROLLED = 4  # short rows in a round of the innermost loop


def move_indexed(
    plan: Plan,
    action: str,
    plain: View,
    table: View,
    indexed: Sequence[tuple[View, Dim, Dim]],
    on_error: Callback | None = None,
) -> None:
    """Add the step that does "take" from `table` into `plain`, or "put" or "add" the other way.

    All views have one shape. `indexed` has the indices, the length and the stride in bytes of each axis
    that they pick from. `table` stands still along the axes that only number the indices.
    """
    axes, width, repeats = _loops(action, plain, table, indexed)
    size = table.itemsize
    *outer, (count, steps) = axes
    # What is usual goes into the code, where it costs no instruction.
    usual = [width * size if width <= 16 else size, size, *(view.itemsize for view, *_ in indexed)]
    kernel = MoveIndexed(
        action,
        table.dtype,
        Fixed(int(width) * size) if action == "add" or width * size <= _LONGEST_FIXED_ROW else width * size,
        repeats,
        (plain, table, *(view for view, *_ in indexed)),
        tuple(_Picked(view.dtype, length, _fixed_if(stride, usual[0])) for view, length, stride in indexed),
        tuple(outer),
        Fixed(int(count)) if outer and count <= 2 * _UNROLLED else count,
        tuple(map(_fixed_if, steps, usual)),
        _rows_ahead(width * size, max(now(n * abs(stride)) for _, n, stride in indexed)) * any(steps[2:]),
    )
    # Rows that may meet in the table are stored in order, by one thread.
    extent, (_, apart, *_) = axes[0]
    cost = product(axis.extent for axis in axes) * (width * size + 24) // 64
    kernel.launch(plan, work=extent, cost=cost if action == "take" or apart != 0 else 0, on_error=on_error)


def _loops(
    action: str, plain: View, table: View, indexed: Sequence[tuple[View, Dim, Dim]]
) -> tuple[list[Axis], Dim, bool]:
    """Return the loops in the table's memory order, the width of a row, and whether one element fills it."""
    reach, indices = max(abs(now(stride)) for *_, stride in indexed), indexed[0][0]
    strides = [abs(now(stride)) for stride in table.byte_strides]
    order: Sequence[int] = sorted(range(table.ndim), key=lambda axis: -(strides[axis] or reach))
    if strides.count(0) == 1 and all(map(now, indices.strides)):  # with an index for each element, they lead
        order = indices.order
    axes, size = merged_axes([plain, table, *(view for view, *_ in indexed)], order), table.itemsize
    still = (0,) * len(indexed)
    once = [Axis(1, (0, 0, *still))]
    has_lanes = action != "add" or table.dtype in FLOATS or size >= 4  # narrow integers must wrap
    if has_lanes and axes and axes[-1].strides in ((size, size, *still), (0, size, *still)):
        return axes[:-1] or once, axes[-1].extent, axes[-1].strides[0] == 0
    return axes or once, 1, False


def _rows_ahead(row_bytes: Dim, table_bytes: int) -> int:
    """Return how far to prefetch. Of short rows in the caches, the processor has enough in flight anyway."""
    if now(row_bytes) < 2 * CACHE_LINE:
        return 64 if table_bytes > 6 << 20 else 0
    return 16 if table_bytes > 1 << 20 else 0


def _fixed_if(stride: Dim, usual: Dim) -> Passed:
    return Fixed(int(stride)) if stride == 0 or stride == usual else stride


@dataclass(frozen=True)
class _Picked(Part):
    """An axis of the table that is indexed."""

    dtype: str  # of the indices
    length: Passed
    stride: Passed

    def offset(self, address: Int) -> Int:
        """Return the bytes to the position that an index names, from the end if it is negative."""
        b = address.b
        index = b.var(b.load_int(address, self.dtype))
        with b.if_(index.not_below(self.length), rare=True):
            index.set(index + self.length)
            b.fail_if(index.not_below(self.length))
        offset: Int = index * self.stride
        return offset


@dataclass(frozen=True)
class MoveIndexed(Kernel):
    """A nest of loops that moves one row in each turn. A work item is a turn of the outermost."""

    action: str
    dtype: str
    row_bytes: Passed
    repeats: bool  # whether one plain element serves a whole row
    arrays: Passed  # the plain one, the table, and the indices
    picked: tuple[_Picked, ...]
    outer: Passed  # the `Axis` of each loop but the last
    count: Passed  # the turns of the last
    steps: Passed
    ahead: int  # the turns by which rows are prefetched

    def emit(self, b: Builder) -> None:
        first, *others = (Run(*axis) for axis in (*self.outer, (self.count, self.steps)))
        starts = [array + b.begin * step for array, step in zip(self.arrays, first.steps, strict=True)]
        *outer, (count, _) = Run(b.end - b.begin, first.steps), *others
        with walk(b, outer, starts) as pointers:
            self._rows(b, pointers, b.int(count))

    def _rows(self, b: Builder, starts: Sequence[Int], count: Int) -> None:
        plain, table, *indices = starts
        moving = []
        for axis, address, step in zip(self.picked, indices, self.steps[2:], strict=True):
            if known(step) == 0:
                table = table + axis.offset(address)
            else:
                moving.append((axis, address, step))

        def move(turn: Int) -> None:
            offsets = (axis.offset(address + turn * step) for axis, address, step in moving)
            self._move(b, plain + turn * self.steps[0], sum(offsets, table + turn * self.steps[1]))

        def prefetch(turn: Int) -> None:
            offsets = (b.load_int(at + turn * step, axis.dtype) * axis.stride for axis, at, step in moving)
            row = sum(offsets, table + turn * self.steps[1])
            size = min(known(self.row_bytes) or 6 * CACHE_LINE, _LONGEST_FIXED_ROW)
            for offset in (*range(0, size - 8, CACHE_LINE), size - 1):
                b.prefetch(row + offset)

        if (turns := known(count)) is not None:
            for turn in range(turns):
                move(b.int(turn))
            return
        done = b.int(0)
        for together in (_UNROLLED, 1) if 0 < (known(self.row_bytes) or 0) <= CACHE_LINE else (1,):
            with b.loop(done, count - (together - 1), together) as done:
                for turn in range(together):
                    if self.ahead:
                        prefetch((done + turn + self.ahead).min(count - 1))
                    move(done + turn)

    def _move(self, b: Builder, plain: Int, place: Int) -> None:
        size = ITEMSIZES[self.dtype]
        if self.action == "take":
            write_run(b, plain, place, self.row_bytes)
        elif self.action == "put":
            write_run(b, place, pattern_of(plain, size) if self.repeats else plain, self.row_bytes)
        elif (width := (known(self.row_bytes) or size) // size) == 1 and self.dtype not in FLOATS:
            old, x = (b.load_int(address, f"int{8 * size}") for address in (place, plain))
            b.store_int(place, old | x if self.dtype == "bool" else old + x, f"int{8 * size}")
        else:
            storage = self.dtype.removeprefix("u")
            lanes = min(b.lanes(storage), 1 << (width.bit_length() - 1))
            for column, count in vectors(b, width, lanes):
                if self.repeats:
                    terms = b.broadcast(plain, storage, lanes=lanes)
                else:
                    terms = b.load(plain + column * size, storage, lanes=lanes, count=count)
                totals = terms + b.load(place + column * size, storage, lanes=lanes, count=count)
                b.store(place + column * size, totals, storage, count=count)
