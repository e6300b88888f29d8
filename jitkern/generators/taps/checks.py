"""A kernel that only reads indices or offsets, and fails if one is wrong."""

from dataclasses import dataclass

from jitkern.generators.jitcode import JitCode
from jitkern.generators.taps.columns import Flat
from jitkern.vector import Builder, Int, Vec


@dataclass(frozen=True)
class InRange(JitCode):
    """Arguments: integers, the position of the last, the highest that is allowed. A work item is an integer.

    "offsets" must also start at 0, never fall, and end at the highest. "signed" ones may count from the end.
    """

    dtype: str
    kind: str

    def gen_code(self, b: Builder) -> None:
        address, last, highest = b.args(3)
        integers, end = Flat(address, self.dtype), b.end
        ceiling = b.full(highest, integers.register)
        lanes, limit = ceiling.lanes, ceiling + 1
        if self.kind == "offsets":
            b.fail_if((integers.integer(b.int(0)) != 0) | (integers.integer(last) != highest))
            end = end.min(last)

        def signs(position: Int, count: Int | None = None) -> Vec:
            x, following = (b.load(integers.at(position + k), self.dtype, count=count) for k in (0, 1))
            if self.kind == "signed":  # in 32 bits, the sum could overflow
                return (x + limit) | (ceiling - x) if x.itemsize == 8 else ceiling - (x ^ (x >> 31))
            return x | ((following if self.kind == "offsets" else ceiling) - x)

        seen = b.var(b.zeros(integers.register))
        with b.loop(b.begin, end - (2 * lanes - 1), 2 * lanes) as done:
            seen.set(seen | (signs(done) | signs(done + lanes)))
        with b.loop(done, end, lanes) as position:
            seen.set(seen | signs(position, end - position))
        b.fail_if((seen < 0).any())
