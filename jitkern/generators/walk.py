"""Nested loops over a box."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from jitkern.vector import Builder, Int, IntLike


class Run(NamedTuple):
    """One axis of a box: its length, and the bytes that each pointer moves along it."""

    length: IntLike
    steps: Sequence[IntLike]


def runs_of(counts: Sequence[IntLike], *steps: Sequence[IntLike]) -> list[Run]:
    """Return the axes of a box, given the steps of each pointer along them."""
    return [Run(count, each) for count, *each in zip(counts, *steps, strict=True)]


@contextmanager
def walk(b: Builder, runs: Sequence[Run], starts: Sequence[Int]) -> Iterator[Sequence[Int]]:
    """Loop over a box, the first axis slowest, with pointers that follow."""
    if not runs:
        yield starts
        return
    pointers = [b.var(start) for start in starts]
    with b.loop(runs[0].length, 0, -1):
        with walk(b, runs[1:], pointers) as inner:
            yield inner
        for pointer, step in zip(pointers, runs[0].steps, strict=True):
            pointer.set(pointer + step)


@contextmanager
def positions(b: Builder, counts: Sequence[IntLike]) -> Iterator[list[Int]]:
    """Loop over a box, with the position on each axis."""
    with ExitStack() as loops:
        yield [loops.enter_context(b.loop(count)) for count in counts]
