"""Completes the product of a matrix and its own transpose, of which only the upper half was computed."""

from dataclasses import dataclass

from jitkern.generators.brgemm.output import Place
from jitkern.generators.jitcode import JitCode
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import ceil_div
from jitkern.runtime.views import ITEMSIZES, View
from jitkern.vector import Builder, transpose

DIAGONAL_VECTORS = 2  # elements that are nearer to the diagonal than so many vectors may be left alone


def may_be_symmetric(a: View, b: View) -> bool:
    """Tell whether `b` is laid out as the transpose of the matrix `a`. Only a kernel sees if it is that."""
    alike = a.ndim == b.ndim == 2 and a.dtype == b.dtype
    return alike and a.strides == b.strides[::-1] and a.shape == b.shape[::-1]


def launch_mirror(plan: Plan, a: View, b: View, c: View) -> None:
    """Add the kernel that fills the lower half of `c`."""
    n, lanes = c.shape[0], plan.isa.vector_bytes // c.itemsize
    plan.launch(
        MirrorCode(c.dtype), [a, b, c, c.byte_strides[0], n], work=ceil_div(n, lanes), cost=n * n // lanes
    )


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
