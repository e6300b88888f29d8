"""Kernels that only read indices or offsets, and fail if one is wrong."""

from collections.abc import Callable
from dataclasses import dataclass

from jitkern.generators.jitcode import JitCode
from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Builder, Int, Vec


@dataclass(frozen=True)
class IndicesInRange(JitCode):
    """Arguments: indices, the highest that is allowed. A work item is an index."""

    dtype: str

    def gen_code(self, b: Builder) -> None:
        indices, highest = b.args(2)
        ceiling = b.full(highest, self.dtype)

        def signs(position: Int, count: Int | None) -> Vec:
            index = b.load(indices + position * ITEMSIZES[self.dtype], self.dtype, count=count)
            return index | (ceiling - index)

        _fail_if_any_negative(b, self.dtype, signs)


@dataclass(frozen=True)
class OffsetsInOrder(JitCode):
    """Arguments: offsets, the position of the last, its required value. A work item is an offset."""

    dtype: str

    def gen_code(self, b: Builder) -> None:
        offsets, last, total = b.args(3)
        size = ITEMSIZES[self.dtype]
        b.fail_if(b.load_int(offsets, self.dtype) != 0)
        b.fail_if(b.load_int(offsets + last * size, self.dtype) != total)

        def signs(position: Int, count: Int | None) -> Vec:
            start, stop = (b.load(offsets + position * size + k, self.dtype, count=count) for k in (0, size))
            return stop | (stop - start)

        _fail_if_any_negative(b, self.dtype, signs, b.end.min(last))


def _fail_if_any_negative(
    b: Builder, dtype: str, signs: Callable[[Int, Int | None], Vec], end: Int | None = None
) -> None:
    lanes, end = b.lanes(dtype), b.end if end is None else end
    seen = b.var(b.zeros(dtype))
    with b.loop(b.begin, end - (2 * lanes - 1), 2 * lanes) as done:
        seen.set(seen | (signs(done, None) | signs(done + lanes, None)))
    with b.loop(done, end, lanes) as position:
        seen.set(seen | signs(position, end - position))
    b.fail_if((seen < 0).any())
