"""Cuts a row of known width into tiles, each of which fits the vector registers."""

from collections.abc import Iterator
from typing import NamedTuple

from jitkern.runtime.sizes import ceil_div, next_power_of_two
from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Builder, Int, Vec


class Piece(NamedTuple):
    """`width` columns, from `column` of their tile on, in one vector of `lanes`."""

    column: int
    width: int
    lanes: int

    def load(self, b: Builder, tile: Int, storage: str, dtype: str | None = None) -> Vec:
        """Read the piece from the tile that starts at an address."""
        address = tile + self.column * ITEMSIZES[storage]
        return b.load(address, storage, dtype, lanes=self.lanes, count=self.width)

    def store(self, tile: Int, x: Vec, storage: str) -> None:
        """Write the piece to the tile that starts at an address."""
        x.b.store(tile + self.column * ITEMSIZES[storage], x, storage, count=self.width)


def pieces_of(width: int, lanes: int) -> list[Piece]:
    """Return vectors that cover `width` columns. The last may overlap its neighbour, to need no mask."""
    pieces = [Piece(column, lanes, lanes) for column in range(0, width - lanes + 1, lanes)]
    if rest := width % lanes:
        size = next_power_of_two(rest)
        pieces.append(Piece(width - size, size, size) if pieces else Piece(0, rest, size))
    return pieces


def tiles(b: Builder, width: int, lanes: int, most: int) -> Iterator[tuple[Int | int, list[Piece]]]:
    """Generate the body of a Python `for` over tiles of at most `most` vectors: (first column, pieces)."""
    vectors = ceil_div(width, lanes)
    count = ceil_div(vectors, most)
    span = ceil_div(vectors, count) * lanes
    whole, rest = divmod(width, span)
    if whole > 1:
        with b.loop(0, whole * span, span) as column:
            yield column, pieces_of(span, lanes)
    elif whole:
        yield 0, pieces_of(span, lanes)
    if rest:
        yield whole * span, pieces_of(rest, lanes)


def register_for(dtype: str) -> str:
    """Return the dtype in which a float result is computed."""
    return "float64" if dtype == "float64" else "float32"
