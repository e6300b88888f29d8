"""Dense arrays as kernels see them, and the tiles and vectors into which a row of known width is cut."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from jitkern.generators import pieces as loops
from jitkern.generators.kernel import Part, Passed
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import ceil_div, next_power_of_two
from jitkern.runtime.views import ITEMSIZES, Array, View, numpy_dtype
from jitkern.vector import Builder, Int, IntLike, Mask, Vec
from jitkern.vector.dtypes import STORAGE


class Piece(NamedTuple):
    """`width` columns, from `column` of their tile on, in one vector of `lanes`."""

    column: int
    width: int
    lanes: int
    mask: Mask | None = None  # the lanes in use, if those are not the first


@dataclass(frozen=True)
class Flat(Part):
    """An array without gaps. Positions count its elements."""

    address: Passed
    dtype: str

    @staticmethod
    def of(view: View | None) -> Any:
        """Describe a view, if there is one."""
        return view and Flat(view, view.dtype)

    @classmethod
    def table(cls, plan: Plan, array: Array, dtype: str) -> "Flat":
        """Describe a constant that the plan keeps."""
        return cls(plan.table(array.astype(numpy_dtype(dtype))), dtype)

    @property
    def register(self) -> str:
        """The dtype in which vectors hold the elements."""
        return STORAGE[self.dtype][1]

    def at(self, position: IntLike) -> Int:
        """Return the address of an element."""
        address: Int = self.address + position * ITEMSIZES[self.dtype]
        return address

    def integer(self, position: Int) -> Int:
        """Read one element."""
        return position.b.load_int(self.at(position), self.dtype)

    def load(self, tile: IntLike, piece: Piece) -> Vec:
        """Read a piece of the tile that starts at a position."""
        address = self.at(tile) + piece.column * ITEMSIZES[self.dtype]
        return address.b.load(address, self.dtype, lanes=piece.lanes, count=piece.width)

    def store(self, tile: IntLike, piece: Piece, x: Vec) -> None:
        """Write a piece of the tile that starts at a position."""
        address = self.at(tile) + piece.column * ITEMSIZES[self.dtype]
        x.b.store(address, x, self.dtype, count=piece.width, mask=piece.mask)

    def clear(self, start: Int, stop: Int) -> None:
        """Zero the elements from `start` to `stop`."""
        b, x = start.b, start.b.zeros(self.dtype)
        with b.loop(start, stop - (x.lanes - 1), x.lanes) as position:
            b.store(self.at(position), x)
        with b.if_(position < stop):
            b.store(self.at(position), x, count=stop - position)


def pieces_of(width: int, lanes: int) -> list[Piece]:
    """Return vectors that cover `width` columns. The last may overlap its neighbour, to need no mask."""
    pieces = [Piece(column, lanes, lanes) for column in range(0, width - lanes + 1, lanes)]
    if rest := width % lanes:
        size = next_power_of_two(rest)
        pieces.append(Piece(width - size, size, size) if pieces else Piece(0, rest, size))
    return pieces


def whole_lines(pieces: list[Piece], early: Int, dtype: str) -> list[Piece]:
    """Return the pieces for a tile of whole vectors that is taken to start so many columns `early`."""
    (first, *others), before = pieces, early.b.first(early, dtype)
    last = first._replace(column=len(pieces) * first.lanes, mask=before)
    return [first._replace(mask=~before), *others, last]


def tiles(b: Builder, width: int, lanes: int, most: int) -> Iterator[tuple[Int, list[Piece]]]:
    """Generate the body of a Python `for` over tiles of at most `most` vectors: (first column, pieces)."""
    vectors = ceil_div(width, lanes)
    count = ceil_div(vectors, most)
    span = ceil_div(vectors, count) * lanes
    for column, size in loops.pieces(b, width, span):
        yield column, pieces_of(size, lanes)
