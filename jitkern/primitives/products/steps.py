"""The steps that multiply, once the form of a product has been chosen."""

from dataclasses import dataclass, replace

from jitkern.generators.brgemm import Format, Output, tile_shape
from jitkern.generators.brgemm.dots import launch_dots
from jitkern.generators.brgemm.flat import launch_flat
from jitkern.generators.brgemm.problem import Operands
from jitkern.generators.brgemm.streams import launch_streams, suits_streams
from jitkern.generators.brgemm.tiled_plan import Tiling
from jitkern.graph.primitive import Epilogue, Implementation, Primitive, implements
from jitkern.graph.tensor import Tensor, apply, broadcast_shapes, is_constant
from jitkern.primitives.products.panels import pack_panels
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import Dim, product
from jitkern.runtime.views import View
from jitkern.x86 import Isa


@dataclass(frozen=True)
class Product(Primitive):
    """A (..., m, k) times B (..., k, n), whose leading axes broadcast. A may be padded along k.

    B comes in two parts, of which one may be None: the columns for register tiles, and then those for dot
    products.
    """

    format: Format
    form: str  # for `explain`
    swapped: bool = False  # whether the output is the transpose, so that the caller's rows lie along vectors
    width: int | None = None  # of the panels, if the first part of B comes from `pack_panels`

    def __str__(self) -> str:
        return f"{self.format.a} by {self.format.b} product in {self.form}"


class ShortRows(Product):
    """With several rows to a vector: A is dense or transposed, and B tiny."""


def transposed(x: Tensor) -> Tensor:
    """Return a view with the last two axes exchanged."""
    return x.move_axis(-1, -2)


def adjacent(x: Tensor, axis: int) -> bool:
    """Tell whether the elements along an axis follow one another in memory."""
    return x.shape[axis] == 1 or x.view.strides[axis] == 1


def shared_rows(a: Tensor, b: Tensor) -> Dim:
    """Return how many rows of `a` meet each matrix of `b`."""
    return product(a.shape[:-1]) if b.ndim == 2 else a.shape[-2]


def record_product(
    a: Tensor, b: Tensor, format: Format, isa: Isa, dotted: Dim = 0, swapped: bool = False
) -> Tensor:
    """Record a product in tiles, but for the last `dotted` columns. A constant B is packed beforehand."""
    batch, m, n = broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]
    for_tiles = for_dots = width = None
    if dotted != n:
        for_tiles = b.narrow(-1, 0, n - dotted)
        if is_constant(b) and not swapped:
            width = tile_shape(isa, format, int(n - dotted)).width
            for_tiles = pack_panels(for_tiles, format, width)
        elif not adjacent(b, -2) and not adjacent(b, -1):
            for_tiles = for_tiles.dense()
    if dotted != 0:
        a, for_dots = a if adjacent(a, -1) else a.dense(), b.narrow(-1, n - dotted, dotted)
        for_dots = for_dots if adjacent(b, -2) else transposed(transposed(for_dots).dense())
    step = Product(format, "dot products" if for_tiles is None else "tiles", swapped, width)
    shape = (*batch, n, m) if swapped else (*batch, m, n)
    order = [*range(len(batch)), len(batch) + 1, len(batch)] if swapped else None
    return apply(step, [a, for_tiles, for_dots], shape, format.total, order)


def record_short_rows(a: Tensor, b: Tensor) -> Tensor:
    """Record a product with several rows to a vector."""
    step = ShortRows(Format(a.dtype, b.dtype), "short rows")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return apply(step, [a, b.dense(b.view.order)], (*batch, a.shape[-2], b.shape[-1]), a.dtype)


@implements(Product)
class Generated(Implementation[Product]):
    """One kernel for each part of B."""

    def accepts(self, epilogue: Epilogue, output: View) -> bool:
        return Output.accepts(self.attrs.format.total, output, epilogue, self._axis)

    def lower(self, plan: Plan) -> None:
        _, for_tiles, for_dots = self.inputs
        first = self.outputs[0].shape[self._axis] - (for_dots.shape[-1] if for_dots else 0)
        if for_tiles:
            b = self._unpacked(for_tiles, first) if self.attrs.width else for_tiles
            operands, format = self._operands(b), self.attrs.format
            if not self.attrs.width and suits_streams(operands, format, plan.isa):
                launch_streams(plan, operands, format)
            else:
                Tiling(plan, operands, format, self.attrs.width).launch()
        if for_dots:
            dots_format = replace(self.attrs.format, b=for_dots.dtype)
            launch_dots(plan, self._operands(for_dots, first), dots_format)

    @property
    def _axis(self) -> int:
        """The axis of the output that lies along the vectors."""
        return -2 if self.attrs.swapped else -1

    def _operands(self, b: View, first: Dim = 0) -> Operands:
        """Return the operands for `b`, which holds columns of B from `first` on."""
        results = [self.outputs[0], *(self.epilogue.operands if self.epilogue else ())]
        if self.attrs.swapped:
            results = [x.transpose([*range(x.ndim - 2), -1, -2]) for x in results]
        views = [self.inputs[0], b, *(x.narrow(-1, first, b.shape[-1]) for x in results)]
        return Operands(views, Output.of(self.outputs[0], self.epilogue, self._axis), self.attrs.swapped)

    def _unpacked(self, panels: View, n: Dim) -> View:
        """Return panels as a (..., k, n) view, whose strides hold from one panel or group to the next."""
        group = self.attrs.format.group
        k = panels.shape[-2] * group
        strides = (*panels.strides[:-3], panels.shape[-1] // group, k)
        return panels._replace(shape=(*panels.shape[:-3], k, n), strides=strides)


@implements(ShortRows)
class GeneratedShortRows(Generated):
    """Takes the epilogues whose operands are dense, or the same for every row."""

    def accepts(self, epilogue: Epilogue, output: View) -> bool:
        def suits(x: View) -> bool:
            if any(x.shape[axis] != 1 and x.strides[axis] != 0 for axis in range(x.ndim - 1)):
                return x.is_dense() and (x is output or x.shape[-1] != 1)
            return x.shape[-1] == 1 or x.strides[-1] == 0 or x.dtype == self.attrs.format.total

        return super().accepts(epilogue, output) and all(map(suits, (output, *epilogue.operands)))

    def lower(self, plan: Plan) -> None:
        launch_flat(plan, self._operands(self.inputs[1]))
