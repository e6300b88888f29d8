"""The gradient of max pooling."""

from collections.abc import Iterator
from dataclasses import dataclass

from jitkern.generators.jitcode import JitCode
from jitkern.generators.taps.axes import OUTSIDE
from jitkern.generators.taps.columns import register_for, tiles
from jitkern.generators.taps.moves import fill_with_zeros
from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Builder, Int, IntLike, where


@dataclass(frozen=True)
class RouteToWinners(JitCode):
    """Adds each window's gradient to its first largest tap. A work item is a plane, so no two threads meet.

    Arguments, all dense: x, y, y's gradient, x's gradient; a plane's elements in x and its rows in y; the rows'
    taps and their table of offsets, in halves of an element; a row's pixels in x and in y; the columns' taps and the first.
    """

    dtype: str
    channels: int
    dilation: int
    unrolled: tuple[int, int]  # the taps across rows and along them, or 0 for a loop

    def gen_code(self, b: Builder) -> None:
        x, y, grad, out, plane_size, rows, row_taps, offsets, length, pixels, column_taps, firsts = b.args(12)
        register, size = register_for(self.dtype), ITEMSIZES[self.dtype]
        window = b.var(b.begin * rows * pixels * self.channels)

        def taps(plane: Int, row: Int, pixel: Int) -> Iterator[Int]:
            """Generate a body for the first element of each tap that lies in the image."""
            first, entries = b.load_int(firsts + pixel * 8), offsets + row * row_taps * 8
            for row_tap in _count(b, self.unrolled[0], row_taps):
                offset = b.load_int(entries + row_tap * 8)
                with b.if_(offset != OUTSIDE):
                    start = plane + (offset >> 1)
                    for column_tap in _count(b, self.unrolled[1], column_taps):
                        column = first + column_tap * self.dilation
                        with b.if_(column.below(length)):
                            yield start + column * self.channels

        with b.loop(b.begin * plane_size, b.end * plane_size, plane_size) as plane:
            fill_with_zeros(b, out, plane, plane + plane_size, register)
            with b.loop(rows) as row, b.loop(pixels) as pixel:
                for channel, pieces in tiles(b, self.channels, b.lanes(register), 2):
                    here = (window + channel) * size
                    maxima = [piece.load(b, y + here, self.dtype) for piece in pieces]
                    shares = [b.var(piece.load(b, grad + here, self.dtype)) for piece in pieces]
                    for tap in taps(plane, row, pixel):
                        source, target = (
                            x + (tap + channel) * size,
                            out + (tap + channel) * ITEMSIZES[register],
                        )
                        totals = [piece.load(b, target, register) for piece in pieces]
                        for piece, largest, share, total in zip(pieces, maxima, shares, totals, strict=True):
                            value = piece.load(b, source, self.dtype)
                            wins = (value == largest) | value.is_nan()
                            piece.store(target, where(wins, total + share, total), register)
                            share.set(where(wins, 0.0, share))
                window.set(window + self.channels)


def _count(b: Builder, unrolled: int, count: Int) -> Iterator[IntLike]:
    if unrolled:
        yield from range(unrolled)
    else:
        with b.loop(count) as index:
            yield index
