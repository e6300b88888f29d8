"""A stack of products as a kernel sees it, and the walk over its work items."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from jitkern.generators.brgemm.output import Output, Place
from jitkern.runtime.sizes import Dim, Size
from jitkern.runtime.views import View
from jitkern.vector import Builder, Int, IntLike
from jitkern.vector.scalar import known

Tree = TypeVar("Tree", bound=tuple[Any, ...])


class Late(NamedTuple):
    """A number that stays out of the code, because it follows a row count."""

    value: Dim


class Slot(NamedTuple):
    """Stands for one of a kernel's arguments."""

    position: int


class Matrix(NamedTuple):
    """A stack of matrices. Strides count bytes."""

    address: Any
    batch: tuple[Any, ...]
    row: Any
    column: Any


class Problem(NamedTuple):
    """C = A B for each index of `batch`.

    A plan fills it with views and numbers, a code key holds its `template`, and a kernel sees `Int`s.
    """

    batch: tuple[Any, ...]
    m: Any
    n: Any
    k: Any
    matrices: tuple[Matrix, ...]  # A, B, C, and the operands of the epilogue


def template(tree: Tree, arguments: list[View | Dim]) -> Tree:
    """Move the views and run-time numbers among nested tuples to `arguments`. The rest shape the code."""

    def slot(value: Any) -> Any:
        if not isinstance(value, View | Size | Late):
            return value
        arguments.append(value.value if isinstance(value, Late) else value)
        return Slot(len(arguments) - 1)

    result: Tree = _map(slot, tree)
    return result


def bind(b: Builder, tree: Tree) -> Tree:
    """Return a template with `Int`s in place of its slots and numbers."""
    result: Tree = _map(
        lambda value: b.arg(value.position) if isinstance(value, Slot) else b.int(value), tree
    )
    return result


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, tuple) or isinstance(tree, View | Late | Slot):
        return function(tree)
    items = [_map(function, item) for item in tree]
    return tuple(items) if type(tree) is tuple else type(tree)(*items)


class Run(NamedTuple):
    """Consecutive work items of one product: tiles `first` to `stop` of one group."""

    starts: Sequence[Int]  # of each of the problem's matrices
    group: Int
    first: Int
    stop: Int


@contextmanager
def runs(
    b: Builder, problem: Problem, groups: Int, tiles: Int, bands: Int, longest: Int | None = None
) -> Iterator[Run]:
    """Walk work items that count products, bands, groups and then tiles, in runs of at most `longest`."""
    item = b.var(b.begin)
    with b.while_(lambda: item < b.end):
        *indices, band, group, tile = _indices(item + 0, (*problem.batch, bands, groups, tiles))
        count = (b.end - item).min(tiles - tile)
        count = count if longest is None else count.min(longest)
        item.set(item + count)
        first = band * tiles + tile
        yield Run(_starts(problem, indices), group, first, first + count)


@contextmanager
def products(b: Builder, problem: Problem, tiles: Int) -> Iterator[Run]:
    """Walk work items that are whole products of one group. It divides only where the last axis wraps."""
    zero = b.int(0)
    if not problem.batch:
        yield Run(_starts(problem, ()), zero, zero, tiles)
        return
    item = b.var(b.begin)
    with b.while_(lambda: item < b.end):
        indices = _indices(item, problem.batch)
        count = (b.end - item).min(problem.batch[-1] - indices[-1])
        starts = [b.var(start) for start in _starts(problem, indices)]
        item.set(item + count)
        with b.loop(count, 0, -1):
            yield Run(starts, zero, zero, tiles)
            for start, matrix in zip(starts, problem.matrices, strict=True):
                start.set(start + matrix.batch[-1])


@contextmanager
def steps(b: Builder, start: IntLike, stop: IntLike, step: IntLike) -> Iterator[Int]:
    """Count as `b.loop` does. A single trip is no loop, so that its counter is a number in the code."""
    first, last, stride = known(start), known(stop), known(step)
    if first is not None and last is not None and stride is not None and first < last <= first + stride:
        yield b.int(first)
    else:
        with b.loop(start, stop, step) as counter:
            yield counter


def least(x: Int, y: IntLike) -> Int:
    """Return the minimum, as a number in the code if both are."""
    left, right = known(x), known(y)
    return x.min(y) if left is None or right is None else x.b.int(min(left, right))


def output_places(problem: Problem, output: Output, run: Run, row: Int, column: Int) -> list[Place]:
    """Return one element's place in C, and in each operand of the epilogue."""
    sources = zip(run.starts[2:], problem.matrices[2:], output.column_bytes, strict=True)
    return [Place(start + row * matrix.row + column * size, matrix.row) for start, matrix, size in sources]


def _indices(index: Int, shape: Sequence[Int]) -> list[Int]:
    """Return the position along each axis of a flat index, with as few divisions as there can be."""
    found = [index.b.int(0)] * len(shape)
    moving = [axis for axis, size in enumerate(shape) if known(size) != 1]
    for axis in reversed(moving[1:]):
        index, found[axis] = index.divmod(shape[axis])
    if moving:
        found[moving[0]] = index
    return found


def _starts(problem: Problem, indices: Sequence[Int]) -> list[Int]:
    return [
        sum((index * stride for index, stride in zip(indices, matrix.batch, strict=True)), matrix.address)
        for matrix in problem.matrices
    ]
