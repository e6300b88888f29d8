"""The two steps that matrix products are made of, and how each is cut up for the caches and the threads."""

from dataclasses import dataclass
from typing import Any

from jitkern.generators.brgemm import Format, Output, tile_shape
from jitkern.generators.brgemm.dots import DotsCode
from jitkern.generators.brgemm.pack import Packing
from jitkern.generators.brgemm.problem import Late, Matrix, Problem, template
from jitkern.generators.brgemm.tiled import PARTIAL_TILES, Blocks, TiledCode
from jitkern.graph.primitive import Epilogue, Implementation, Primitive, implements
from jitkern.graph.constant import is_constant
from jitkern.graph.tensor import Tensor, apply, broadcast_shapes
from jitkern.primitives.panels import pack_panels
from jitkern.runtime import host
from jitkern.runtime.plan import WORK_PER_THREAD, Plan
from jitkern.runtime.sizes import Dim, Size, ceil_div, larger, now, product, smaller
from jitkern.runtime.views import ITEMSIZES, View
from jitkern.x86 import Isa

BLOCK_STEPS = 512  # the most multiply-adds that one register sums before a fresh sum starts
STREAM_STEPS = 32  # the same where B is read once: few enough rows for the processor to fetch them all ahead
VECTORS_PER_NANOSECOND = 8  # multiply-adds


@dataclass(frozen=True)
class Product(Primitive):
    """A (..., m, k) times B (..., k, n), whose leading axes broadcast. A may be padded along k."""

    format: Format
    swapped: bool  # whether the output is the transpose, so that the caller's rows lie along the vectors


@dataclass(frozen=True)
class Tiles(Product):
    """By register tiles. With a `width`, B comes from `pack_panels`."""

    width: int | None = None

    def __str__(self) -> str:
        return f"{self.format.a} by {self.format.b} product in tiles"


@dataclass(frozen=True)
class Dots(Product):
    """By dot products: the elements of both A and B are adjacent along k."""

    def __str__(self) -> str:
        return f"{self.format.a} by {self.format.b} product in dot products"


def tiled_product(a: Tensor, b: Tensor, format: Format, isa: Isa, swapped: bool = False) -> Tensor:
    """Record a product in tiles. A constant B is packed beforehand."""
    if is_constant(b) and not swapped:
        width = tile_shape(isa, format, int(b.shape[-1])).width
        return _record(Tiles(format, swapped, width), a, b, pack_panels(b, format, width))
    return _record(Tiles(format, swapped), a, b, b if adjacent(b, -2) or adjacent(b, -1) else b.dense())


def dot_product(a: Tensor, b: Tensor, format: Format, swapped: bool) -> Tensor:
    """Record a product in dot products."""
    return _record(Dots(format, swapped), a if adjacent(a, -1) else a.dense(), b, b)


def adjacent(x: Tensor, axis: int) -> bool:
    """Tell whether the elements along an axis follow one another in memory."""
    return x.shape[axis] == 1 or x.view.strides[axis] == 1


def _record(step: Product, a: Tensor, b: Tensor, prepared: Tensor) -> Tensor:
    batch, m, n = broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]
    shape = (*batch, n, m) if step.swapped else (*batch, m, n)
    order = [*range(len(batch)), len(batch) + 1, len(batch)] if step.swapped else None
    return apply(step, [a, prepared], shape, step.format.total, order)


class _Generated(Implementation[Any]):
    """What the two share."""

    def accepts(self, epilogue: Epilogue, output: View) -> bool:
        return Output.accepts(self.attrs.format.total, output, epilogue, -2 if self.attrs.swapped else -1)

    def _output(self) -> Output:
        return Output.of(self.outputs[0], self.epilogue, -2 if self.attrs.swapped else -1)

    def _matrices(self, right: View) -> list[View]:
        """Return A, B, C and the epilogue's operands, with as few leading axes as they can all do with."""
        results = [self.outputs[0], *(self.epilogue.operands if self.epilogue else ())]
        if self.attrs.swapped:
            results = [x.transpose([*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]) for x in results]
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


@implements(Tiles)
class GeneratedTiles(_Generated):
    """Chooses the tile, the blocks, and whether to pack B on the way."""

    def lower(self, plan: Plan) -> None:
        format, prepacked = self.attrs.format, self.attrs.width is not None
        views = self._matrices(self._unpacked_shape() if prepacked else self.inputs[1])
        (m, n), k, right = views[2].shape[-2:], views[1].shape[-2], views[1]
        rows, width = tile_shape(self.isa, format, self.attrs.width or now(n))
        few_rows, caches = m <= rows, host.cache_sizes()
        right_bytes = k * n * right.itemsize
        packing = None if prepacked else self._packing(right, m, width)
        streams = few_rows and not prepacked and not packing and right_bytes > caches.l1
        most_steps = (STREAM_STEPS if streams else BLOCK_STEPS) * format.group
        depth = ceil_div(ceil_div(k, ceil_div(k, most_steps)), 16) * 16
        one_block = k <= most_steps
        cost, count = self._cost(m, n, k), product(views[2].shape[:-2])
        panel_bytes = depth * width * ITEMSIZES[format.b]
        whole = (
            one_block and cost < 2 * WORK_PER_THREAD and ceil_div(n, width) * panel_bytes <= caches.l2 // 2
        )
        if whole:
            panels = ceil_div(n, width)
        elif prepacked and m * depth * views[0].itemsize <= caches.l2 // 2:
            panels = 1  # A stays in the cache, and B streams through
        else:
            most = larger(caches.l2 // (4 if prepacked else 2) // panel_bytes, 1)
            shares = ceil_div(
                plan.threads, count * ceil_div(m, 128)
            )  # so that threads pack different columns
            groups = larger(ceil_div(n, most * width), shares)
            panels = ceil_div(n, groups * width)
        groups, tiles = ceil_div(n, panels * width), ceil_div(m, rows)
        blocks = Blocks(depth, panels * width, 1, 1 if few_rows else Late(tiles))
        if not whole:
            blocks = blocks._replace(columns=Late(blocks.columns), groups=Late(groups))
        lowest = max(2, 8 * format.lanes(self.isa) // width)
        arguments: list[View | Dim] = []
        code = TiledCode(
            template(self._problem(views, few_rows), arguments),
            template(blocks, arguments),
            format,
            self._output(),
            width,
            (int(m),)
            if few_rows
            else tuple(range(rows, min(lowest, rows) - 1, -2))
            if rows % 2 == 0
            else (rows,),
            packing,
            prepacked,
            one_block,
            whole,
            distant=not few_rows and not whole and right_bytes > caches.l2 // 8,
        )
        scratch = panels * panel_bytes if packing else 0
        if code.has_partials_apart:
            scratch = (
                scratch + smaller(tiles, PARTIAL_TILES) * rows * panels * width * ITEMSIZES[format.total]
            )
        work = count if whole else count * groups * tiles
        plan.launch(code, arguments, work=work, cost=count * cost, scratch=scratch)

    def _unpacked_shape(self) -> View:
        """Return the panels as a (..., k, n) view, whose strides hold from one panel or group to the next."""
        panels, group = self.inputs[1], self.attrs.format.group
        k, n = panels.shape[-2] * group, self.outputs[0].shape[-1]
        strides = (*panels.strides[:-3], self.attrs.width, k)
        return View(panels.buffer, panels.dtype, (*panels.shape[:-3], k, n), strides, panels.offset)

    def _packing(self, right: View, m: Dim, width: int) -> Packing | None:
        """Return how to pack B, or None if it is better read where it is."""
        format, (k, n) = self.attrs.format, right.shape[-2:]
        transposed = n != 1 and right.strides[-1] != 1
        small = k * abs(right.byte_strides[-2]) <= host.cache_sizes().l1
        if transposed or format.group > 1 or right.dtype != format.b or not (small or m <= 12):
            return Packing(right.dtype, format, width, transposed)
        return None


@implements(Dots)
class GeneratedDots(_Generated):
    """Chooses the tile of dot products."""

    def lower(self, plan: Plan) -> None:
        views = self._matrices(self.inputs[1])
        (m, n), k = views[2].shape[-2:], views[1].shape[-2]
        lanes, sums = self.attrs.format.lanes(self.isa), self.isa.registers * 3 // 4
        columns = min(lanes, 8) if m <= sums // 8 or n <= 8 else 4
        columns = int(n) if n < columns else columns
        most = min(sums // columns, self.isa.registers // 5)
        rows = most if m > 4 * most else int(ceil_div(m, ceil_div(m, most)))
        by_rows = n == columns
        cost = m * n * (k // lanes + 8) // (VECTORS_PER_NANOSECOND // 2) + 1
        whole, count = cost < 2 * WORK_PER_THREAD, product(views[2].shape[:-2])
        arguments: list[View | Dim] = []
        problem = template(self._problem(views, m == rows), arguments)
        code = DotsCode(problem, self.attrs.format, self._output(), rows, columns, by_rows, whole)
        tiles = 1 if whole else ceil_div(m, rows) if by_rows else ceil_div(n, columns)
        plan.launch(code, arguments, work=count * tiles, cost=count * cost)
