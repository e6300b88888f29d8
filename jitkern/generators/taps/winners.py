"""The gradient of max pooling."""

from collections.abc import Iterator
from dataclasses import dataclass

from jitkern.generators.jitcode import JitCode
from jitkern.generators.taps.axes import OUTSIDE
from jitkern.generators.taps.columns import register_for, tiles
from jitkern.generators.taps.moves import fill_with_zeros
from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Builder, Int, Mask, Vec, permute, where


@dataclass(frozen=True)
class RouteToWinners(JitCode):
    """Adds each window's gradient to its first largest tap. A work item is a plane, so no two threads meet.

    Arguments: x, y and their gradients, all dense; a plane's elements in x and its rows in y; the taps across
    rows, and their table of byte offsets; a row's pixels in x and in y; the padding before it.
    """

    dtype: str
    channels: int
    size: int  # this and the next two are of the window along a row
    stride: int
    dilation: int
    most_lanes: int  # fewer than a vector's for short rows, whose updates would otherwise overlap

    def gen_code(self, b: Builder) -> None:
        _Router(b, self).emit()


class _Router:
    def __init__(self, b: Builder, code: RouteToWinners) -> None:
        self.b, self.code, self.register = b, code, register_for(code.dtype)
        self.x, self.y, self.out, self.grad, self.plane_size, self.rows, *rest = b.args(11)
        self.row_taps, self.offsets, self.length, self.pixels, self.before = rest
        self.size, self.out_size = ITEMSIZES[code.dtype], ITEMSIZES[self.register]
        self.lanes = min(b.lanes(self.register), code.most_lanes)

    def emit(self) -> None:
        b, code = self.b, self.code
        span = (code.size - 1) * code.dilation + 1
        side_by_side = max((self.lanes - span) // code.stride + 1, 0) if code.channels == 1 else 0
        with b.loop(b.begin, b.end) as plane:
            start = plane * self.plane_size
            fill_with_zeros(b, self.out, start, start + self.plane_size, self.register)
            with b.loop(self.rows) as row:
                windows = (plane * self.rows + row) * self.pixels
                entries = self.offsets + row * self.row_taps * 8
                with b.loop(0, self.pixels, side_by_side or 1) as pixel:
                    window, first = (windows + pixel) * code.channels, pixel * code.stride - self.before
                    if side_by_side:
                        count = (self.pixels - pixel).min(side_by_side)
                        self.route_windows(start, entries, window, first, count)
                    else:
                        self.route_channels(start, entries, window, first)

    def input_rows(self, plane: Int, entries: Int) -> Iterator[Int]:
        """Generate a body for the first element of each row of a window that lies in the image."""
        b = self.b
        with b.loop(self.row_taps) as tap:
            offset = b.load_int(entries + tap * 8)
            with b.if_(offset != OUTSIDE):
                yield plane + offset // self.size

    def column_taps(self) -> Iterator[Int | int]:
        if self.code.size <= 3:
            yield from range(self.code.size)
        else:
            with self.b.loop(self.code.size) as tap:
                yield tap

    def route_channels(self, plane: Int, entries: Int, window: Int, first: Int) -> None:
        """Route one window, with channels in the lanes."""
        b, code = self.b, self.code
        for channel, pieces in tiles(b, code.channels, b.lanes(self.register), 2):
            here = (window + channel) * self.size
            maxima = [piece.load(b, self.y + here, code.dtype) for piece in pieces]
            shares = [b.var(piece.load(b, self.grad + here, code.dtype)) for piece in pieces]
            for row in self.input_rows(plane, entries):
                for tap in self.column_taps():
                    column = first + tap * code.dilation
                    with b.if_(column.below(self.length)):
                        element = row + column * code.channels + channel
                        source, target = self.x + element * self.size, self.out + element * self.out_size
                        totals = [piece.load(b, target, self.register) for piece in pieces]
                        for piece, largest, share, total in zip(pieces, maxima, shares, totals, strict=True):
                            won = _take(share, _wins(piece.load(b, source, code.dtype), largest))
                            piece.store(target, total + won, self.register)

    def route_windows(self, plane: Int, entries: Int, window: Int, first: Int, count: Int) -> None:
        """Route `count` neighbouring windows, whose taps in a row all lie in one vector."""
        b, code, lanes = self.b, self.code, self.lanes
        largest = b.load(self.y + window * self.size, code.dtype, lanes=lanes, count=count)
        share = b.var(b.load(self.grad + window * self.size, code.dtype, lanes=lanes, count=count))
        inside = b.first((self.length - first).min(lanes), self.register, lanes)
        inside = inside & ~b.first((-first).max(0), self.register, lanes)
        flags = where(inside, b.full(1, self.register, lanes), 0.0)
        taps = range(0, code.size * code.dilation, code.dilation)
        picks = [[min(tap + k * code.stride, lanes - 1) for k in range(lanes)] for tap in taps]
        exists = [permute(flags, pick) != 0 for pick in picks]
        for row in self.input_rows(plane, entries):
            x = b.load(self.x + (row + first) * self.size, code.dtype, lanes=lanes, mask=inside)
            target = self.out + (row + first) * self.out_size
            total = b.load(target, self.register, lanes=lanes, mask=inside)
            for tap, pick, is_real in zip(taps, picks, exists, strict=True):
                won = _take(share, _wins(permute(x, pick), largest) & is_real)
                owners = [divmod(lane - tap, code.stride) for lane in range(lanes)]
                owned = b.mask([k >= 0 and rest == 0 for k, rest in owners], self.register)
                total = where(owned, total + permute(won, [max(k, 0) for k, _ in owners]), total)
            b.store(target, total, mask=inside)


def _wins(x: Vec, largest: Vec) -> Mask:
    return (x == largest) | x.is_nan()


def _take(share: Vec, wins: Mask) -> Vec:
    """Return the lanes of the variable `share` that win, and leave nothing in them for later taps."""
    won = where(wins, share, 0.0)
    share.set(where(wins, 0.0, share))
    return won
