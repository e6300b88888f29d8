"""Loops over a length that is known while the code is written. Their bodies are generated at most twice."""

from collections.abc import Iterator

from jitkern.vector import Builder, Int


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
