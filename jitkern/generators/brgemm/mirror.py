"""Completes the product of a matrix and its own transpose, of which only the upper half was computed."""

from dataclasses import dataclass

from jitkern.generators.brgemm.output import Place
from jitkern.generators.jitcode import JitCode
from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Builder, transpose

DIAGONAL_VECTORS = 2  # elements that are nearer to the diagonal than so many vectors may be left alone


@dataclass(frozen=True)
class MirrorCode(JitCode):
    """Copies C across its diagonal, if A and B start at one address. A work item is a few rows."""

    dtype: str

    def gen_code(self, b: Builder) -> None:
        left, right, result, stride, n = b.args(5)
        lanes, size = b.lanes(self.dtype), ITEMSIZES[self.dtype]
        b.return_if(left != right)
        with b.loop(b.begin, b.end) as item:
            top = (item * lanes).min(n - lanes)
            with b.loop(0, top - (lanes - 1), lanes) as column:
                source = Place(result + column * stride + top * size, stride)
                target = Place(result + top * stride + column * size, stride)
                rows = transpose([b.load(source.row(row), self.dtype) for row in range(lanes)])
                for row, vector in enumerate(rows):
                    b.store(target.row(row), vector)
