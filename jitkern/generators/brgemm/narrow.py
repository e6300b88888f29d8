"""Prepares the rows of A for the dot-product instructions: narrow, and padded to a whole group."""

from collections.abc import Callable
from dataclasses import dataclass

from jitkern.generators.jitcode import JitCode
from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Builder, Int, Vec, fma, reduce, where

ZERO_POINT = 128  # what a quantized activation of 0 is stored as
_ROUNDER = 1.5 * 2**23  # adding it to a float32 leaves the nearest integer in the low bits
_WAYS = 4


@dataclass(frozen=True)
class NarrowCode(JitCode):
    """Converts rows of `source` to `target`. From floats to uint8 it quantizes, with a scale for each row."""

    source: str
    target: str

    def gen_code(self, b: Builder) -> None:
        source, target, scales, source_stride, length, padded = b.args(6)
        with b.loop(b.begin, b.end) as row:
            reading, writing = source + row * source_stride, target + row * padded * ITEMSIZES[self.target]
            self.convert_row(b, reading, writing, length, padded, scales + row * 4)

    def convert_row(
        self, b: Builder, reading: Int, writing: Int, length: Int, padded: Int, scale_at: Int
    ) -> None:
        """Convert one row. `scale_at` gets its scale, if it is quantized."""
        if self.target == "uint8" and self.source not in ("int8", "uint8"):
            self._quantize(b, reading, writing, length, padded, scale_at)
        else:
            self._convert(b, reading, writing, length, padded)

    def _walk(
        self, reading: Int, length: Int, padded: Int, use: Callable[[Vec, Int, Int | None, int], None]
    ) -> None:
        """Call `use(vector, position, count, way)` along a row. Past its length, lanes hold 0."""
        b, size = reading.b, ITEMSIZES[self.source]
        lanes = b.lanes("float32")
        with b.loop(0, length - (_WAYS * lanes - 1), _WAYS * lanes) as done:
            for way in range(_WAYS):
                at = done + way * lanes
                use(b.load(reading + at * size, self.source), at, None, way)
        with b.loop(done, padded, lanes) as at:
            use(b.load(reading + at * size, self.source, count=length - at), at, padded - at, 0)

    def _convert(self, b: Builder, reading: Int, writing: Int, length: Int, padded: Int) -> None:
        def use(x: Vec, at: Int, count: Int | None, way: int) -> None:
            address = writing + at * ITEMSIZES[self.target]
            if self.target == "bfloat16" and b.isa.bf16 and count is None:
                # This flushes subnormals, as the product would.
                b.store(address, b.raw("vcvtneps2bf16", x, like=x.low(x.lanes // 2)))
            else:
                b.store(address, x + ZERO_POINT if self.source == "int8" else x, self.target, count=count)

        self._walk(reading, length, padded, use)

    def _quantize(
        self, b: Builder, reading: Int, writing: Int, length: Int, padded: Int, scale_at: Int
    ) -> None:
        # Magnitudes order as their bits do, with NaN above all.
        bounds = [b.var(b.zeros("int32")) for _ in range(_WAYS)]
        self._walk(
            reading,
            length,
            padded,
            lambda x, at, count, way: bounds[way].set(bounds[way].max(abs(x).as_int())),
        )
        largest = reduce(bounds[0].max(bounds[1]).max(bounds[2].max(bounds[3])), Vec.max).as_float()
        largest = where(largest < 2.0**-120, 2.0**-120, largest)  # or the factor would overflow
        b.store(scale_at, (largest * (1 / 127) + (largest - largest)).low(1))  # NaN unless the row is finite
        factor = 127 / largest

        def use(x: Vec, at: Int, count: Int | None, way: int) -> None:
            whole = fma(x, factor, _ROUNDER + ZERO_POINT).as_int() & 0xFF
            b.store(writing + at, whole, "uint8", count=count)

        self._walk(reading, length, padded, use)
