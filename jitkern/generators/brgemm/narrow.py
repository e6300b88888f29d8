"""Prepares the rows of A for the dot-product instructions: narrow, and padded to a whole group."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from jitkern.generators.jitcode import JitCode
from jitkern.runtime.views import FLOATS, ITEMSIZES
from jitkern.vector import Builder, Int, Vec, fma, reduce, where

ZERO_POINT = 128  # what 0 is stored as, in rows that have no zero point of their own
_ROUNDER = 1.5 * 2**23  # adding it to a float32 leaves the nearest integer in the low bits
_WAYS = 4


@dataclass(frozen=True)
class NarrowCode(JitCode):
    """Converts rows of `source` to `target`. From floats to integers it quantizes each row to 8 bits."""

    source: str
    target: str

    @property
    def quantizes(self) -> bool:
        """Whether there are scales."""
        return self.source in FLOATS and self.target not in FLOATS

    def gen_code(self, b: Builder) -> None:
        source, target, source_stride, length, padded, scales, zero_points = b.args(7)
        with b.loop(b.begin, b.end) as row:
            reading, writing = source + row * source_stride, target + row * padded * ITEMSIZES[self.target]
            self.convert_row(b, reading, writing, length, padded, scales + row * 4, zero_points + row * 4)

    def convert_row(
        self,
        b: Builder,
        reading: Int,
        writing: Int,
        length: Int,
        padded: Int,
        scale_at: Int,
        zero_point_at: Int | None = None,
    ) -> None:
        """Convert one row. If that quantizes it, store its scale, and a zero point of its own if asked."""
        if self.quantizes:
            factor, offset = self._scale(reading, length, scale_at, zero_point_at)
        for x, at, count, _ in self._vectors(reading, length, padded):
            address = writing + at * ITEMSIZES[self.target]
            if self.quantizes:
                b.store(address, fma(x, factor, offset).as_int() & 0xFF, self.target, count=count)
            elif self.target == "bfloat16" and b.isa.bf16 and count is None:
                # This flushes subnormals, as the product would.
                b.store(address, b.raw("vcvtneps2bf16", x, like=x.low(x.lanes // 2)))
            else:
                shifted = (self.source, self.target) == ("int8", "uint8")
                b.store(address, x + ZERO_POINT if shifted else x, self.target, count=count)

    def _vectors(self, reading: Int, length: Int, padded: Int) -> Iterator[tuple[Vec, Int, Int | None, int]]:
        """Loop along a row, as vector, position, count and way. Past the row's length, lanes hold 0."""
        b, size, lanes = reading.b, ITEMSIZES[self.source], reading.b.lanes("float32")
        with b.loop(0, length - (_WAYS * lanes - 1), _WAYS * lanes) as done:
            for way in range(_WAYS):
                at = done + way * lanes
                yield b.load(reading + at * size, self.source), at, None, way
        with b.loop(done, padded, lanes) as at:
            yield b.load(reading + at * size, self.source, count=length - at), at, padded - at, 0

    def _scale(self, reading: Int, length: Int, scale_at: Int, zero_point_at: Int | None) -> tuple[Vec, Vec]:
        """Store a row's scale and zero point, and return the factor and the offset that quantize it."""
        b = reading.b
        # How far it reaches above 0, and below. Positive floats order as their bits do, with NaN above all.
        bounds = [[b.var(b.zeros("int32")) for _ in range(_WAYS)] for _ in range(2)]
        for x, _, _, way in self._vectors(reading, length, length):
            for side, value in zip(bounds, (x, -x), strict=True):
                side[way].set(side[way].max(value.as_int()))
        above, below = (reduce(functools.reduce(Vec.max, side), Vec.max) for side in bounds)
        if zero_point_at is None:
            above = below = above.max(below)
        # 254 steps leave one for the rounding of the ends, and the floor keeps the reciprocal finite.
        scale = (above.as_float() * 0.5 + below.as_float() * 0.5) / 127
        scale = where(scale < 2.0**-126, 2.0**-126, scale)
        b.store(scale_at, (scale + (scale - scale)).low(1))  # NaN unless the row is finite
        factor, offset = 1 / scale, b.full(_ROUNDER + ZERO_POINT, "float32")
        if zero_point_at is not None:
            offset = fma(below.as_float(), factor, _ROUNDER)
            b.store(zero_point_at, (offset.as_int() & 0xFF).low(1))
        return factor, offset
