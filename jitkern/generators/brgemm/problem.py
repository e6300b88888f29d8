"""A stack of products, as a plan and as a kernel see it, and the walk over its work items."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from jitkern.generators.brgemm.output import Output, Place, each_row
from jitkern.generators.kernel import Fixed, Kernel, Passed
from jitkern.runtime.plan import WORK_PER_THREAD
from jitkern.runtime.sizes import Dim, product
from jitkern.runtime.views import View
from jitkern.vector import Builder, Int, IntLike
from jitkern.vector.scalar import known

SMALL_PRODUCT = 2 * WORK_PER_THREAD  # nanoseconds: threads do not share one product that takes less


class Matrix(NamedTuple):
    """A stack of matrices in a kernel. Strides count bytes."""

    address: Passed
    batch: Passed
    row: Passed
    column: Passed


class Problem(NamedTuple):
    """C = A B for each index of `batch`, in a kernel."""

    batch: Passed
    m: Passed
    n: Passed
    k: Passed
    matrices: tuple[Matrix, ...]  # A, B, C, and the operands of the epilogue


class Operands:
    """The views of A, B, C and the epilogue's operands, with as few leading axes as they can all do with."""

    def __init__(self, views: list[View], output: Output, swapped: bool) -> None:
        batch = views[2].shape[:-2]
        views = [x.broadcast_to((*batch, *x.shape[-2:])) for x in views]
        for axis in reversed(range(len(batch))):
            views = _merged(views, axis) or views
        self.views, self.output = views, output
        self.swapped = swapped  # whether the caller's rows are the columns of C
        self.a, self.b, self.c = views[:3]
        self.m, self.n, self.k = *self.c.shape[-2:], self.b.shape[-2]
        self.count = product(self.c.shape[:-2])

    def problem(self, exact_rows: bool) -> Problem:
        """Describe the views to a kernel. What follows the caller's row count stays out of the code."""

        def stride(view: View, axis: int, follows_rows: bool) -> Dim | Fixed:
            size = 0 if view.shape[axis] == 1 else view.byte_strides[axis]
            return size if follows_rows and size not in (0, view.itemsize) else fixed(size)

        matrices = tuple(
            Matrix(x, x.byte_strides[:-2], stride(x, -2, self.swapped), stride(x, -1, x is self.a))
            for x in self.views
        )
        m, n = Fixed(int(self.m)) if exact_rows else self.m, self.n if self.swapped else fixed(self.n)
        return Problem(self.c.shape[:-2], m, n, fixed(self.k), matrices)


def fixed(size: Dim) -> Dim | Fixed:
    """Put a size in the code, unless it is one that changes from call to call."""
    return Fixed(size) if isinstance(size, int) else size


def _merged(views: list[View], axis: int) -> list[View] | None:
    """Return the views without a leading axis, if it is of length 1 or joins the next one in each of them."""
    size, following = views[2].shape[axis : axis + 2]
    into_rows = axis == views[2].ndim - 3
    merged = []
    for position, view in enumerate(views):
        shape, strides = list(view.shape), list(view.strides)
        if size != 1 and into_rows and position == 1:  # the rows of B are steps of k
            if strides[axis] != 0:
                return None
        elif size != 1:
            if following == 1:
                strides[axis + 1] = strides[axis]
            elif strides[axis] != strides[axis + 1] * following:
                return None
            shape[axis + 1] = size * following
        del shape[axis], strides[axis]
        merged.append(view._replace(shape=tuple(shape), strides=tuple(strides)))
    return merged


class Cut(NamedTuple):
    """How one product is cut into work items, from the fastest axis to the slowest."""

    tiles: Passed  # down a group, within a band
    groups: Passed = Fixed(1)  # of columns
    bands: Passed = Fixed(1)  # of rows, so that a thread keeps the rows that it has in the steps around


class Run(NamedTuple):
    """Consecutive work items of one product: tiles `first` to `stop` of one group."""

    starts: Sequence[Int]  # of each of the problem's matrices
    group: Int
    first: Int
    stop: Int


@dataclass(frozen=True)
class ProductKernel(Kernel):
    """What the kernels for stacks of products share."""

    problem: Passed
    output: Output
    cut: Passed
    whole: bool  # whether a work item is all the tiles of a product, which then has one group and one band

    @contextmanager
    def runs(self, b: Builder, longest: int | None = None) -> Iterator[Run]:
        """Walk the work items, in runs of at most `longest` tiles. It divides only once for each run."""
        matrices, (tiles, groups, bands), zero = self.problem.matrices, self.cut, b.int(0)
        shape = self.problem.batch if self.whole else (*self.problem.batch, bands, groups, tiles)
        if not shape:
            yield Run([x.address for x in matrices], zero, zero, tiles)
            return
        item = b.var(b.begin)
        with b.while_(lambda: item < b.end):
            indices = _indices(item + 0, shape)
            count = (b.end - item).min(shape[-1] - indices[-1])
            count = count.min(longest) if longest else count
            item.set(item + count)
            starts = [sum(map(Int.__mul__, indices, x.batch), x.address) for x in matrices]
            if self.whole:
                stacks = [Place(start, x.batch[-1]) for start, x in zip(starts, matrices, strict=True)]
                with each_row(b, stacks, count) as starts:
                    yield Run(starts, zero, zero, tiles)
            else:
                band, group, tile = indices[-3:]
                first = band * tiles + tile
                yield Run(starts, group, first, first + count)

    def places(self, run: Run, row: Int, column: Int) -> list[Place]:
        """Return one element's place in C, and in each operand of the epilogue."""
        sources = zip(run.starts[2:], self.problem.matrices[2:], self.output.column_bytes, strict=True)
        return [Place(start + row * x.row + column * size, x.row) for start, x, size in sources]


def _indices(index: Int, shape: Sequence[Int]) -> list[Int]:
    """Return the position along each axis of a flat index, with as few divisions as there can be."""
    found = [index.b.int(0)] * len(shape)
    moving = [axis for axis, size in enumerate(shape) if known(size) != 1]
    for axis in reversed(moving[1:]):
        index, found[axis] = index.divmod(shape[axis])
    if moving:
        found[moving[0]] = index
    return found


@contextmanager
def steps(b: Builder, start: IntLike, stop: IntLike, step: IntLike) -> Iterator[Int]:
    """Count as `b.loop` does. A single trip is no loop, so that its counter is a number in the code."""
    first, last, stride = known(start), known(stop), known(step)
    if first is not None and last is not None and stride is not None and first < last <= first + stride:
        yield b.int(first)
    else:
        with b.loop(start, stop, step) as counter:
            yield counter
