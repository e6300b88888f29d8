"""Lengths cut into vectors. The bodies of these loops are generated at most twice."""

from collections.abc import Iterator, Sequence

from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Builder, Int, Vec, deinterleave, interleave


def pieces(b: Builder, count: int, size: int) -> Iterator[tuple[Int, int]]:
    """Loop over `count` things, `size` at a time and then the rest, as first and count."""
    whole = count - count % size
    if whole == size:
        yield b.int(0), size
    elif whole:
        with b.loop(0, whole, size) as first:
            yield first, size
    if count % size:
        yield b.int(whole), count % size


def vectors(b: Builder, count: int, lanes: int, unrolled: int = 1) -> Iterator[tuple[Int, int]]:
    """Loop over the vectors of `count` elements, `unrolled` of them in each round, as first and count."""
    for first, size in pieces(b, count, unrolled * lanes):
        for offset in range(0, size, lanes):
            yield first + offset, min(size - offset, lanes)


def vectors_between(start: Int, stop: Int, lanes: int) -> Iterator[tuple[Int, Int | None]]:
    """Loop over the whole vectors of a run-time range, and then the rest, as first and count (or None)."""
    with start.b.loop(start, stop - (lanes - 1), lanes) as first:
        yield first, None
    with start.b.if_(lanes > 1 and first < stop):
        yield first, stop - first


def load_columns(address: Int, storage: str, width: int, lanes: int, rows: Int | None) -> list[Vec]:
    """Read a vector of short rows that lie end to end, or only so many `rows`, as their columns."""
    places = _places(address, storage, width, lanes, rows)
    return deinterleave(*(address.b.load(at, storage, lanes=lanes, count=count) for at, count in places))


def store_columns(address: Int, storage: str, columns: Sequence[Vec], rows: Int | None) -> None:
    """Undo `load_columns`."""
    places = _places(address, storage, len(columns), columns[0].lanes, rows)
    for (at, count), x in zip(places, interleave(*columns), strict=True):
        address.b.store(at, x, storage, count=count)


def _places(
    address: Int, storage: str, width: int, lanes: int, rows: Int | None
) -> Iterator[tuple[Int, Int | None]]:
    for first in range(0, width * lanes, lanes):
        yield address + first * ITEMSIZES[storage], None if rows is None else rows * width - first
