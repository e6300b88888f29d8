"""What the steps of matrix products share, and those for few or short rows."""

from dataclasses import dataclass
from typing import TypeVar

from jitkern.generators.brgemm import Format, Output
from jitkern.generators.brgemm.dots import DotsCode
from jitkern.generators.brgemm.flat import FlatCode
from jitkern.generators.brgemm.problem import Late, Matrix, Problem, template
from jitkern.graph.primitive import Epilogue, Implementation, Primitive, implements
from jitkern.graph.tensor import Tensor, apply, broadcast_shapes
from jitkern.runtime.plan import WORK_PER_THREAD, Plan
from jitkern.runtime.sizes import Dim, ceil_div, now, product
from jitkern.runtime.views import View

VECTORS_PER_NANOSECOND = 8  # multiply-adds


@dataclass(frozen=True)
class Product(Primitive):
    """A (..., m, k) times B (..., k, n), whose leading axes broadcast. A may be padded along k."""

    format: Format
    swapped: bool  # whether the output is the transpose, so that the caller's rows lie along the vectors


@dataclass(frozen=True)
class Dots(Product):
    """By dot products: the elements of both A and B are adjacent along k."""

    def __str__(self) -> str:
        return f"{self.format.a} by {self.format.b} product in dot products"


@dataclass(frozen=True)
class Flat(Product):
    """With several rows to a vector: A is one dense matrix, and B one tiny matrix."""

    def __str__(self) -> str:
        return f"{self.format.a} product of short rows"


def dot_product(a: Tensor, b: Tensor, format: Format, swapped: bool) -> Tensor:
    """Record a product in dot products."""
    return record_product(Dots(format, swapped), a if adjacent(a, -1) else a.dense(), b, b)


def flat_product(a: Tensor, b: Tensor) -> Tensor:
    """Record a product of short rows."""
    return record_product(Flat(Format(a.dtype, b.dtype), swapped=False), a, b, b)


def adjacent(x: Tensor, axis: int) -> bool:
    """Tell whether the elements along an axis follow one another in memory."""
    return x.shape[axis] == 1 or x.view.strides[axis] == 1


def may_be_symmetric(a: View, b: View) -> bool:
    """Tell whether `b` is laid out as the transpose of the matrix `a`. Only a kernel sees if it is that."""
    alike = a.ndim == b.ndim == 2 and a.dtype == b.dtype
    return alike and a.strides == b.strides[::-1] and a.shape == b.shape[::-1]


def record_product(step: Product, a: Tensor, b: Tensor, *prepared: Tensor) -> Tensor:
    """Record a step that reads B in its `prepared` form."""
    batch, m, n = broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]
    shape = (*batch, n, m) if step.swapped else (*batch, m, n)
    order = [*range(len(batch)), len(batch) + 1, len(batch)] if step.swapped else None
    return apply(step, [a, *prepared], shape, step.format.total, order)


Step = TypeVar("Step", bound=Product)


class ProductKernel(Implementation[Step]):
    """What the implementations of the steps share."""

    def accepts(self, epilogue: Epilogue, output: View) -> bool:
        return Output.accepts(self.attrs.format.total, output, epilogue, -2 if self.attrs.swapped else -1)

    def _output(self) -> Output:
        return Output.of(self.outputs[0], self.epilogue, -2 if self.attrs.swapped else -1)

    def _matrices(self, right: View, first: Dim = 0) -> list[View]:
        """Return A, B, C and the epilogue's operands, with as few leading axes as they can all do with.

        `right` holds the columns of B from `first` on.
        """
        results = [self.outputs[0], *(self.epilogue.operands if self.epilogue else ())]
        if self.attrs.swapped:
            results = [x.transpose([*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]) for x in results]
        results = [x.narrow(x.ndim - 1, first, right.shape[-1]) for x in results]
        batch = results[0].shape[:-2]
        views = [*(x.broadcast_to((*batch, *x.shape[-2:])) for x in (self.inputs[0], right)), *results]
        for axis in reversed(range(len(batch))):
            views = _merged(views, axis) or views
        return views

    def _problem(self, views: list[View], exact_rows: bool) -> Problem:
        """Describe the views. What follows the caller's row count stays out of the code."""
        a, b, c = views[:3]
        swapped, (m, n), k = self.attrs.swapped, c.shape[-2:], b.shape[-2]

        def stride(view: View, axis: int, late: bool) -> Dim | Late:
            size = 0 if view.shape[axis] == 1 else view.byte_strides[axis]
            return Late(size) if late and view.shape[axis] != 1 and size != view.itemsize else size

        matrices = [
            Matrix(x, tuple(map(Late, x.byte_strides[:-2])), stride(x, -2, swapped), stride(x, -1, x is a))
            for x in views
        ]
        rows = int(m) if exact_rows else Late(m)
        return Problem(tuple(map(Late, c.shape[:-2])), rows, Late(n) if swapped else n, k, tuple(matrices))

    def _cost(self, m: Dim, n: Dim, k: Dim) -> Dim:
        """Estimate the nanoseconds of one product. Reading B costs as much as a few more rows."""
        format = self.attrs.format
        vectors = ceil_div(n, format.lanes(self.isa)) * (m + 3) * (k // format.group + 4)
        return vectors // VECTORS_PER_NANOSECOND + 1

    def _launch_dots(self, plan: Plan, views: list[View]) -> None:
        """Choose a tile of dot products, and add the kernel."""
        format = Format(views[0].dtype, views[1].dtype)
        (m, n), k = views[2].shape[-2:], views[1].shape[-2]
        lanes, sums = format.lanes(self.isa), self.isa.registers * 3 // 4
        widest = min(lanes, sums // 2)
        columns = min(widest, 8) if m <= sums // 8 else 4
        columns = int(n) if n <= widest else columns
        if m > n > widest:
            columns = _least_wasteful(n, range(4, sums // 4 + 1)) if sums >= 16 else columns
        most = min(sums // columns, self.isa.registers // 5)
        rows = int(m) if m <= most else most
        if m > most > 4 and columns >= 4:
            rows = _least_wasteful(m, range(4, most + 1))
        by_rows = n == columns or m > n
        cost = m * n * (k // lanes + 8) // (VECTORS_PER_NANOSECOND // 2) + 1
        whole, count = cost < 2 * WORK_PER_THREAD, product(views[2].shape[:-2])
        arguments: list[View | Dim] = []
        problem = template(self._problem(views, m <= most), arguments)
        code = DotsCode(problem, format, self._output(), rows, columns, by_rows, whole)
        tiles = 1 if whole else ceil_div(m, rows) if by_rows else ceil_div(n, columns)
        plan.launch(code, arguments, work=count * tiles, cost=count * cost)


def _merged(views: list[View], axis: int) -> list[View] | None:
    """Return the views without a leading axis, if it is of length 1 or joins the next one in each of them."""
    size, following = views[2].shape[axis : axis + 2]
    into_rows = axis == views[2].ndim - 3
    merged = []
    for position, view in enumerate(views):
        shape, strides = list(view.shape), list(view.strides)
        if size != 1 and into_rows and position == 1:  # the rows of B are steps of k
            if strides[axis] != 0:
                return None
        elif size != 1:
            if following == 1:
                strides[axis + 1] = strides[axis]
            elif strides[axis] != strides[axis + 1] * following:
                return None
            shape[axis + 1] = size * following
        del shape[axis], strides[axis]
        merged.append(view._replace(shape=tuple(shape), strides=tuple(strides)))
    return merged


@implements(Dots)
class GeneratedDots(ProductKernel[Dots]):
    """Takes B where it is."""

    def lower(self, plan: Plan) -> None:
        self._launch_dots(plan, self._matrices(self.inputs[1]))


def _least_wasteful(length: Dim, sides: range) -> int:
    """Return the side of the tiles that cover a length with the least overlap, or else with the fewest."""
    return min(sides, key=lambda side: int(ceil_div(now(length), side)) * (side + 0.5))


@implements(Flat)
class GeneratedFlat(ProductKernel[Flat]):
    """Takes the epilogues whose operands are dense, or the same for every row."""

    def accepts(self, epilogue: Epilogue, output: View) -> bool:
        def suits(x: View) -> bool:
            if any(
                size != 1 and stride != 0 for size, stride in zip(x.shape[:-1], x.strides[:-1], strict=True)
            ):
                return x.is_dense() and (x is output or x.shape[-1] != 1)
            return x.shape[-1] == 1 or x.strides[-1] == 0 or x.dtype == self.attrs.format.total

        return super().accepts(epilogue, output) and all(map(suits, (output, *epilogue.operands)))

    def lower(self, plan: Plan) -> None:
        views, output, total = self._matrices(self.inputs[1]), self._output(), self.attrs.format.total
        m, (k, n) = views[0].shape[0], map(int, views[1].shape)
        rows = self.attrs.format.lanes(self.isa) // max(n, k)
        repeated = tuple(
            varies and x.strides[0] == 0 for x, (_, varies) in zip(views[3:], output.operands, strict=True)
        )
        arguments: list[View | Dim] = []
        problem = template(self._problem(views, exact_rows=False), arguments)
        code = FlatCode(problem, total, output, n, k, rows, repeated)
        plan.launch(code, arguments, work=ceil_div(m, rows), cost=m * (k + 2) // (6 * rows))
