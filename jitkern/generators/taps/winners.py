"""The gradient of max pooling."""

from collections.abc import Iterator
from dataclasses import dataclass

from jitkern.generators.kernel import Kernel, Passed
from jitkern.generators.taps.axes import OUTSIDE
from jitkern.generators.taps.columns import Flat, tiles
from jitkern.vector import Builder, Int, Mask, Vec, permute, where


def take_winners(share: Vec, x: Vec, largest: Vec, exists: Mask | None = None) -> Vec:
    """Return the lanes of the variable `share` in which `x` is the largest, and leave 0 for later taps."""
    wins = (x == largest) | x.is_nan()
    wins = wins if exists is None else wins & exists
    won = where(wins, share, 0.0)
    share.set(where(wins, 0.0, share))
    return won


@dataclass(frozen=True)
class RouteToWinners(Kernel):
    """Adds each window's gradient to its first largest tap. A work item is a plane, so threads never meet."""

    x: Flat
    y: Flat
    grad: Flat  # of y
    out: Flat
    row_offsets: Flat  # of the taps of each row of y
    plane_size: Passed  # in x
    rows: Passed  # of a plane of y
    row_taps: Passed
    length: Passed  # the pixels in a row of x
    pixels: Passed  # and of y
    channels: int
    before: Passed  # this and the next three are of the window along a row
    size: int
    stride: int
    dilation: int
    most_lanes: int  # fewer than a vector's for short rows, whose updates would otherwise overlap

    def emit(self, b: Builder) -> None:
        lanes, span = min(b.lanes(self.x.dtype), self.most_lanes), (self.size - 1) * self.dilation + 1
        side_by_side = max((lanes - span) // self.stride + 1, 0) if self.channels == 1 else 0
        with b.loop(b.begin, b.end) as plane:
            start = plane * self.plane_size
            self.out.clear(start, start + self.plane_size)
            with b.loop(self.rows) as row:
                windows, entries = (plane * self.rows + row) * self.pixels, row * self.row_taps
                with b.loop(0, self.pixels, side_by_side or 1) as pixel:
                    window, first = (windows + pixel) * self.channels, pixel * self.stride - self.before
                    if side_by_side:
                        count = (self.pixels - pixel).min(side_by_side)
                        self._route_windows(start, entries, window, first, count, lanes)
                    else:
                        self._route_channels(start, entries, window, first)

    def _input_rows(self, plane: Int, entries: Int) -> Iterator[Int]:
        """Generate a body for the first element of each row of a window that lies in the image."""
        with plane.b.loop(entries, entries + self.row_taps) as entry:
            offset = self.row_offsets.integer(entry)
            with plane.b.if_(offset != OUTSIDE):
                yield plane + offset

    def _route_channels(self, plane: Int, entries: Int, window: Int, first: Int) -> None:
        """Route one window, with channels in the lanes."""
        b, out, stop = plane.b, self.out, first + self.size * self.dilation
        for channel, pieces in tiles(b, self.channels, b.lanes(out.dtype), 2):
            maxima = [self.y.load(window + channel, piece) for piece in pieces]
            shares = [b.var(self.grad.load(window + channel, piece)) for piece in pieces]
            for row in self._input_rows(plane, entries):
                with b.loop(first, stop, self.dilation) as column, b.if_(column.below(self.length)):
                    here = row + column * self.channels + channel
                    totals = [out.load(here, piece) for piece in pieces]
                    for piece, largest, share, total in zip(pieces, maxima, shares, totals, strict=True):
                        out.store(here, piece, total + take_winners(share, self.x.load(here, piece), largest))

    def _route_windows(
        self, plane: Int, entries: Int, window: Int, first: Int, count: Int, lanes: int
    ) -> None:
        """Route `count` neighbouring windows, whose taps in a row all lie in one vector."""
        b, dtype, register = plane.b, self.x.dtype, self.out.dtype
        largest = b.load(self.y.at(window), dtype, lanes=lanes, count=count)
        share = b.var(b.load(self.grad.at(window), dtype, lanes=lanes, count=count))
        inside = b.first((self.length - first).min(lanes), register, lanes)
        inside = inside & ~b.first((-first).max(0), register, lanes)
        flags = where(inside, b.full(1, register, lanes), 0.0)
        taps = range(0, self.size * self.dilation, self.dilation)
        picks = [[min(tap + k * self.stride, lanes - 1) for k in range(lanes)] for tap in taps]
        exists = [permute(flags, pick) != 0 for pick in picks]
        for row in self._input_rows(plane, entries):
            x = b.load(self.x.at(row + first), dtype, lanes=lanes, mask=inside)
            target = self.out.at(row + first)
            total = b.load(target, register, lanes=lanes, mask=inside)
            for tap, pick, is_real in zip(taps, picks, exists, strict=True):
                won = take_winners(share, permute(x, pick), largest, is_real)
                owners = [divmod(lane - tap, self.stride) for lane in range(lanes)]
                owned = b.mask([k >= 0 and rest == 0 for k, rest in owners], register)
                total = where(owned, total + permute(won, [max(k, 0) for k, _ in owners]), total)
            b.store(target, total, mask=inside)
