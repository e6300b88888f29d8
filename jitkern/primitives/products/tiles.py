"""The product in register tiles, and how it is cut up for the caches and the threads."""

from dataclasses import dataclass

from jitkern.generators.brgemm import Format, Output, tile_shape
from jitkern.generators.brgemm.dots import INDEPENDENT_SUMS
from jitkern.generators.brgemm.mirror import MirrorCode
from jitkern.generators.brgemm.pack import Packing
from jitkern.generators.brgemm.problem import Late, template
from jitkern.generators.brgemm.tiled import PARTIAL_TILES, Blocks, TiledCode
from jitkern.graph.primitive import implements
from jitkern.graph.tensor import Tensor, is_constant
from jitkern.primitives.products.panels import pack_panels
from jitkern.primitives.products.steps import (
    Product,
    ProductKernel,
    adjacent,
    may_be_symmetric,
    record_product,
)
from jitkern.runtime import host
from jitkern.runtime.plan import WORK_PER_THREAD, Plan
from jitkern.runtime.sizes import Dim, Size, ceil_div, larger, now, product, round_up, smaller
from jitkern.runtime.views import ITEMSIZES, View
from jitkern.x86 import Isa

BLOCK_STEPS = 512  # the most multiply-adds that one register sums before a fresh sum starts
ALIASING_STRIDE = 2048  # rows that are a multiple of so many bytes apart crowd into few cache sets
FEW_ROWS = 48  # the most that do not repay a copy of a B that is in the caches
BAND_ROWS = 48  # the fewest that are worth a thread's own pass over all of B
MOST_COLUMNS = 4096  # in a group


@dataclass(frozen=True)
class Tiles(Product):
    """By register tiles. With a `width`, B comes from `pack_panels`.

    A third input holds B's last few columns, which go by dot products as they would leave most lanes idle.
    """

    width: int | None = None

    def __str__(self) -> str:
        return f"{self.format.a} by {self.format.b} product in tiles"


def tiled_product(
    a: Tensor, b: Tensor, format: Format, isa: Isa, swapped: bool = False, dotted: int = 0
) -> Tensor:
    """Record a product in tiles, but for the last `dotted` columns. A constant B is packed beforehand."""
    n = b.shape[-1] - dotted
    rest = [b.narrow(-1, n, dotted).move_axis(-1, -2).dense().move_axis(-1, -2)] if dotted else []
    if is_constant(b) and not swapped:
        width = tile_shape(isa, format, int(n)).width
        return record_product(Tiles(format, swapped, width), a, b, pack_panels(b, format, width), *rest)
    usable = b if adjacent(b, -2) or adjacent(b, -1) else b.dense()
    return record_product(Tiles(format, swapped), a, b, usable, *rest)


@implements(Tiles)
class GeneratedTiles(ProductKernel[Tiles]):
    """Chooses the tile, the blocks, and whether to pack B on the way."""

    def lower(self, plan: Plan) -> None:
        right, rest = self.inputs[1] if self.attrs.width is None else self._unpacked_shape(), self.inputs[2:]
        n = right.shape[-1] - sum(x.shape[-1] for x in rest)
        self._launch_tiles(plan, self._matrices(right.narrow(right.ndim - 1, 0, n)))
        for columns in rest:
            self._launch_dots(plan, self._matrices(columns, n))

    def _launch_tiles(self, plan: Plan, views: list[View]) -> None:
        format, prepacked = self.attrs.format, self.attrs.width is not None
        (m, n), k, right = views[2].shape[-2:], views[1].shape[-2], views[1]
        packing, heights, width = self._tiles(right, m)
        one_tile, sums = m <= heights[0], heights[0] * width // format.lanes(self.isa)
        streams = one_tile and not prepacked and not packing  # so B is read once, best in long stretches

        l2, right_bytes = host.cache_sizes().l2, k * n * right.itemsize
        most_steps = self._block_steps(views, right_bytes, packing)
        one_block = k <= most_steps
        depth = round_up(k if one_block else ceil_div(k, ceil_div(k, most_steps)), 16)
        cost, count = self._cost(m, n, k), product(views[2].shape[:-2])
        whole = one_block and cost < 2 * WORK_PER_THREAD and right_bytes <= l2 // 4
        if whole:
            columns, work = round_up(n, width), count
            blocks = Blocks(depth, columns, groups=1, tiles=1, bands=1)
        else:
            threads = ceil_div(plan.threads, count)  # for each product
            columns = self._group_columns(views, depth, width, ceil_div(threads, ceil_div(m, 128)), streams)
            bands = larger(smaller(m // BAND_ROWS, threads), 1) if prepacked and not one_tile else 1
            groups, tiles = ceil_div(n, columns), ceil_div(m, heights[0] * bands)
            cut = (1, 1) if one_tile else (Late(tiles), Late(bands))
            blocks, work = Blocks(depth, Late(columns), Late(groups), *cut), count * bands * groups * tiles

        near = l2 if one_tile else l2 // 4 if prepacked else 4 * l2  # a B that needs no prefetching
        is_plain = self._output() == Output(format.total) and not prepacked and views[2].strides[-1] == 1
        mirrored = is_plain and may_be_symmetric(views[0], right) and m >= 3 * width and k >= 64
        arguments: list[View | Dim] = []
        code = TiledCode(
            template(self._problem(views, one_tile), arguments),
            template(blocks, arguments),
            format,
            self._output(),
            width,
            *self._tail(n, width),
            heights,
            packing,
            prepacked,
            one_block=one_block,
            whole=whole,
            distant=m != 1 and not whole and right_bytes > near,
            ways=min(max(self.isa.registers // 2 // sums, 1), 4) if one_tile and k >= 32 else 1,
            mirrored=mirrored,
        )
        scratch = depth * columns * ITEMSIZES[format.b] if packing else 0
        if code.has_partials_apart:
            scratch = scratch + smaller(m, PARTIAL_TILES * heights[0]) * columns * ITEMSIZES[format.total]
        plan.launch(code, arguments, work=work, cost=count * cost, scratch=scratch)
        if mirrored:
            arguments, lanes = [*views, views[2].byte_strides[0], n], format.lanes(self.isa)
            plan.launch(MirrorCode(format.total), arguments, work=ceil_div(n, lanes), cost=n * n // lanes)

    def _tiles(self, right: View, m: Dim) -> tuple[Packing | None, tuple[int, ...], int]:
        """Return how B is packed on the way, and the heights and the width of the tiles."""
        format, prepacked, (k, n) = self.attrs.format, self.attrs.width is not None, right.shape[-2:]
        rows, width = tile_shape(self.isa, format, self.attrs.width or now(n))
        packing = None if prepacked else self._packing(right, m, width)
        in_place = not prepacked and not packing  # so no panel sets the width
        is_fixed = not isinstance(m, Size) and not isinstance(k, Size)  # so one register reaches every row
        if is_fixed and width == format.lanes(self.isa) and format.group == 1:
            rows = self.isa.registers * 3 // 4  # loads bound so narrow a tile, and more rows share those of B
        is_free = in_place and is_fixed
        one_tile = m <= (max(self._tallest, rows) if is_free else rows)
        heights = (int(m),) if one_tile else _heights(m, rows, width // format.lanes(self.isa))
        if (one_tile and in_place) or (is_free and heights[0] <= 4):
            width = tile_shape(self.isa, format, now(n), heights[0]).width
        return packing, heights, width

    @property
    def _tallest(self) -> int:
        """The most rows of a tile that is two vectors wide."""
        return self.isa.registers // 2 - 2

    def _tail(self, n: Dim, width: int) -> tuple[bool, int]:
        """Return whether there are full panels, and the most columns of the one that follows them."""
        if not isinstance(n, Size) and not self.attrs.swapped:
            return n >= width, n % width
        lanes = self.attrs.format.lanes(self.isa)
        if n > 4 * width:  # too small a part of the work to be worth a variant
            return True, width
        before, vectors = divmod(int(ceil_div(n, lanes)) - 1, width // lanes)
        return before > 0, (vectors + 1) * lanes

    def _block_steps(self, views: list[View], right_bytes: Dim, packing: Packing | None) -> int:
        """Return the most steps of k in a block."""
        format, caches, (m, n) = self.attrs.format, host.cache_sizes(), views[2].shape[-2:]
        by_rows = self.attrs.width is None and not (packing and packing.transposed) and format.group == 1
        if by_rows and m <= 32 and n > 256 and right_bytes > caches.l2 // 2:
            # Reading B is most of the work, and the processor fetches ahead along only so many rows.
            return 128 if m > 1 else 32 if right_bytes <= caches.l3 // 2 else 16
        if m > self._tallest and views[0].strides[-1] != 1:  # each step of A takes a cache line of its own
            return BLOCK_STEPS // 2
        return BLOCK_STEPS * format.group

    def _group_columns(self, views: list[View], depth: Dim, width: int, shares: Dim, streams: bool) -> Dim:
        """Return how many columns of B the rows of A pass over at a time, in at least `shares` groups."""
        left, n, l2 = views[0], views[2].shape[-1], host.cache_sizes().l2
        left_stays = left.shape[-2] * depth * left.itemsize <= l2 // 2 and left.strides[-1] == 1
        if left_stays and not streams and depth >= 64:
            return width  # B passes through the cache, one panel ahead
        panel_bytes = depth * width * ITEMSIZES[self.attrs.format.b]
        room = l2 // 2 if self.attrs.width is None else l2 // 4  # for the next block too, where it is fetched
        most = smaller(larger(room // panel_bytes, 1), MOST_COLUMNS // width) * width
        groups = larger(ceil_div(n, most), shares)
        return ceil_div(n, groups * width) * width

    def _unpacked_shape(self) -> View:
        """Return the panels as a (..., k, n) view, whose strides hold from one panel or group to the next."""
        panels, group = self.inputs[1], self.attrs.format.group
        k, n = panels.shape[-2] * group, self.outputs[0].shape[-1]
        strides = (*panels.strides[:-3], panels.shape[-1] // group, k)
        return View(panels.buffer, panels.dtype, (*panels.shape[:-3], k, n), strides, panels.offset)

    def _packing(self, right: View, m: Dim, width: int) -> Packing | None:
        """Return how to pack B, or None if it is better read where it is."""
        format, (k, n) = self.attrs.format, right.shape[-2:]
        transposed, lanes = n != 1 and right.strides[-1] != 1, format.lanes(self.isa)
        caches, stride = host.cache_sizes(), abs(right.byte_strides[-2])
        if m <= self._tallest:
            room = k * stride
        elif stride % ALIASING_STRIDE == 0:
            room = caches.l1 // 2
        else:
            room = caches.l2 * 4 if m <= FEW_ROWS else caches.l2 // 2
        thin = right.itemsize < ITEMSIZES[format.total] or n <= lanes // 2  # so loads seldom cross lines
        in_place = right.dtype == format.b and (thin or k * stride <= room)
        if transposed or format.group > 1 or not in_place:
            return Packing(right.dtype, format, width, transposed)
        return None


def _heights(m: Dim, rows: int, vectors: int) -> tuple[int, ...]:
    """Return the heights of the tiles that cover `m` rows, of which one tile holds at most `rows`."""
    if isinstance(m, Size):
        return (rows, *(height for height in range(rows - 2, 0, -2) if height * vectors >= INDEPENDENT_SUMS))
    height = int(ceil_div(m, ceil_div(m, rows)))
    return (height, m % height) if m % height else (height,)
