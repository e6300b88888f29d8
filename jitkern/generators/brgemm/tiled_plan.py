"""How the product in register tiles is cut up, for the registers, the caches and the threads."""

from jitkern.generators.brgemm.mirror import launch_mirror, may_be_symmetric
from jitkern.generators.brgemm.output import ALIASING_STRIDE, Output
from jitkern.generators.brgemm.pack import Packing, is_interleaved
from jitkern.generators.brgemm.problem import SMALL_PRODUCT, Cut, Operands, fixed
from jitkern.generators.brgemm.tile import BLOCK_STEPS, INDEPENDENT_SUMS, MOST_ROWS, Format, tile_shape
from jitkern.generators.brgemm.tiled import FAR_LEAD, PARTIAL_TILES, Tail, TiledCode
from jitkern.generators.kernel import Fixed
from jitkern.runtime import host
from jitkern.runtime.plan import Plan
from jitkern.runtime.sizes import Dim, Size, ceil_div, larger, now, round_up, smaller
from jitkern.runtime.views import CACHE_LINE, ITEMSIZES, View

FEW_ROWS = 48  # the most that do not repay a copy of a B that is in the caches
WIDENING_ROWS = 12  # the fewest for which the first tile widens a panel of bytes for the others
BAND_ROWS = 48  # the fewest that are worth a thread's own pass over all of B
FOLLOWED_ROWS = 8  # along so many at once, the processor fetches ahead better than the code can
MOST_COLUMNS = 4096  # in a group


class Tiling:
    """Plans one product. With a `panel` width, B is packed already."""

    def __init__(self, plan: Plan, operands: Operands, format: Format, panel: int | None) -> None:
        self.plan, self.operands, self.format, self.prepacked = plan, operands, format, panel is not None
        self.m, self.n, self.k = m, n, k = operands.m, operands.n, operands.k
        self.caches, self.lanes = host.cache_sizes(), format.lanes(plan.isa)
        self.threads = ceil_div(plan.threads, operands.count)  # for each product
        self.b_bytes = k * n * operands.b.itemsize
        self.is_a_far = self._total_bytes(operands.a) > 8 * self.caches.l2
        self.tallest = plan.isa.registers // 2 - 2  # the rows of a tile that is two vectors wide
        # Each step of k then takes a cache line of its own.
        self.walks_across_a = operands.a.strides[-1] != 1 and k != 1 and m > self.tallest

        shape = tile_shape(plan.isa, format, panel or now(n))
        self.width = shape.width
        self.packing = self._widening() if self.prepacked else self._packing()
        self.format = self.packing.format if self.packing else format
        self.in_place = not self.prepacked and not self.packing  # so no panel sets the width
        rows = self._most_rows(shape.rows)
        self.one_tile = m <= rows
        self.heights = (int(m),) if self.one_tile else self._heights(rows)
        if self.in_place and (self.one_tile or self.heights[0] <= 4):
            self.width = tile_shape(plan.isa, format, now(n), self.heights[0]).width

    def launch(self) -> None:
        """Add the kernel to the plan."""
        m, n, k, operands, format = self.m, self.n, self.k, self.operands, self.format
        most = self._most_steps()
        depth = round_up(k if k <= most else ceil_div(k, ceil_div(k, most)), 16)
        # In nanoseconds. Reading B costs as much as a few more rows, and packing it apart as several.
        packs_apart = self.packing and not (self.prepacked or self.packing.is_plain_copy)
        rows = m + (8 * format.group if packs_apart else 3)
        cost = ceil_div(n, self.lanes) * rows * (k // format.group + 4) // 8 + 1
        whole = k <= most and cost < SMALL_PRODUCT and self.b_bytes <= self.caches.l2 // 4
        columns = round_up(n, self.width) if whole else self._group_columns(depth)
        bands = larger(smaller(m // BAND_ROWS, self.threads), 1) if self.prepacked and not whole else 1
        tiles, groups = ceil_div(m, self.heights[0] * bands), ceil_div(n, columns)
        cut = Cut(Fixed(1), groups) if self.one_tile else Cut(tiles, groups, bands)
        work = 1 if whole else tiles * groups * bands

        sums = self.heights[0] * self.width // self.lanes
        has_full_panels, tail = self._tail()
        code = TiledCode(
            operands.problem(exact_rows=self.one_tile),
            operands.output,
            cut,
            whole,
            format,
            depth=fixed(depth),
            one_block=k <= most,
            columns=fixed(columns) if whole and not operands.swapped else columns,
            width=self.width,
            has_full_panels=has_full_panels,
            tail=tail,
            heights=self.heights,
            packing=self.packing,
            prepacked=self.prepacked,
            distant=(self._is_a_distant(whole), self._is_b_distant(whole)),
            output_lead=self._output_lead(),
            ways=min(max(self.plan.isa.registers // 2 // sums, 1), 4) if self.one_tile and k >= 32 else 1,
            mirrored=self._is_mirrored(),
        )
        scratch = depth * columns * ITEMSIZES[format.b] if self.packing else 0
        if code.has_partials_apart:
            scratch += smaller(m, PARTIAL_TILES * self.heights[0]) * columns * ITEMSIZES[format.total]
        code.launch(self.plan, work=operands.count * work, cost=operands.count * cost, scratch=scratch)
        if code.mirrored:
            launch_mirror(self.plan, *operands.views)

    def _packing(self) -> Packing | None:
        """Return how to pack B on the way, or None if it is better read where it is."""
        b, format = self.operands.b, self.format
        transposed, stride = self.n != 1 and b.strides[-1] != 1, abs(b.byte_strides[-2])
        shares_cache = self.walks_across_a and smaller(self.m, self.n) > 2 * FEW_ROWS
        if self.m <= self.tallest:
            room = self.k * stride
        elif stride % ALIASING_STRIDE == 0 or shares_cache:
            room = self.caches.l1 // 2
        else:
            room = self.caches.l2 * 4 if self.m <= FEW_ROWS else self.caches.l2 // 2
        thin = b.itemsize < ITEMSIZES[format.total] or self.n <= self.lanes // 2  # loads seldom cross lines
        if transposed or format.group > 1 or b.dtype != format.b or not (thin or self.k * stride <= room):
            interleaved = int(self.k) if format.group == 1 and is_interleaved(b) else 0
            return Packing(b.dtype, format, self.width, transposed, self.k % format.group == 0, interleaved)
        return None

    def _widening(self) -> Packing | None:
        """Return how to widen packed bytes once for all the tiles, if they would each have to."""
        repays = self.format.a == "int16" and self.m >= WIDENING_ROWS
        return Packing("int8", Format("int16", "int16", 2), self.width, False, True) if repays else None

    def _most_rows(self, usual: int) -> int:
        """Return the height of the tallest tile. A taller one may save a second pass over B."""
        if isinstance(self.m, Size) or isinstance(self.k, Size):  # so each row takes a register
            return MOST_ROWS if self.in_place and self.m <= MOST_ROWS <= self.tallest else usual
        if self.is_a_far and self.k <= 64:  # a tall tile would hop among short rows that it waits for
            return usual
        crowded = self.operands.a.byte_strides[-2] % ALIASING_STRIDE == 0
        if self.width == self.lanes and self.format.group == 1 and not crowded:
            return self.plan.isa.registers * 3 // 4  # loads bound so narrow a tile; its rows share those of B
        return self.tallest if self.in_place and self.m <= self.tallest else usual

    def _heights(self, most: int) -> tuple[int, ...]:
        """Return the heights of the tiles that cover the rows."""
        if isinstance(self.m, Size):
            lowest = ceil_div(INDEPENDENT_SUMS, self.width // self.lanes)
            return (most, *range(most - 2, lowest - 1, -2))
        height = ceil_div(self.m, ceil_div(self.m, most))
        rest = self.m % height  # among many tiles, one that reaches back costs less than its own code would
        return (height, rest) if rest and self.m < 100 * (height - rest) else (height,)

    def _tail(self) -> tuple[bool, Tail]:
        """Return whether there are full panels, and what is known of the one that follows them."""
        n, width = self.n, self.width
        if not isinstance(n, Size) and not self.operands.swapped:
            return n >= width, Tail(n % width, n % width)
        if n > 32 * width:  # too small a part of the work to be worth a variant
            return True, Tail(0, width)
        before = ceil_div(n, self.lanes) - 1  # the last vector
        if n <= 4 * width:  # the width then depends on their number
            before = int(before)
        start = int(before % (width // self.lanes)) * self.lanes
        return n > width, Tail(start, start + self.lanes)

    def _most_steps(self) -> int:
        """Return the most steps of k in a block."""
        m, size, group = self.m, self.b_bytes, self.format.group
        by_rows = not self.prepacked and self.operands.b.strides[-1] == 1 and group == 1
        if not by_rows or m > 32 or self.n <= 256 or self.k <= BLOCK_STEPS or size <= self.caches.l2 // 2:
            return BLOCK_STEPS // 2 if self.walks_across_a else BLOCK_STEPS * group
        # Reading B is most of the work, and the processor fetches ahead along only so many rows.
        return 32 if m <= 14 and size >= self.caches.l3 // 2 else 128

    def _total_bytes(self, x: View) -> Dim:
        """Return the size of an operand, with all its matrices if the innermost stack has several."""
        count = self.operands.count if x.ndim > 2 and x.strides[-3] != 0 else 1
        return count * x.shape[-2] * x.shape[-1] * x.itemsize

    def _is_a_distant(self, whole: bool) -> bool:
        """Tell whether A comes from so far that it is worth fetching ahead, and lies so that it can be."""
        a, k = self.operands.a, self.k
        if not self.is_a_far:
            return False
        if whole:
            return a.ndim > 2 and self.m * k * a.itemsize >= 1024
        return not self.one_tile if self.walks_across_a else a.strides[-2] == k and k <= BLOCK_STEPS

    def _is_b_distant(self, whole: bool) -> bool:
        """Tell whether B comes from so far that it is worth fetching ahead."""
        size, l2, l3, b = self.b_bytes, self.caches.l2, self.caches.l3, self.operands.b
        if whole:
            return b.ndim > 2 and size >= 1024 and self._total_bytes(b) > l3 // 8
        if self.walks_across_a and size < l3 // 2:
            return False
        if self.in_place:
            return self.one_tile and self.k > FOLLOWED_ROWS and self._total_bytes(b) >= l3 // 2
        if self.packing and not self.prepacked:
            return (self.packing.transposed or self.packing.is_plain_copy) and size > l2
        return self.m != 1 and size > (l2 if self.one_tile else l2 // 4)

    def _output_lead(self) -> Dim | Fixed:
        """Return how many bytes ahead to fetch a C that short sums would wait for, or else 0."""
        c = self.operands.c
        if self.k > 64 or c.size * c.itemsize <= self.caches.l3 // 2:
            return Fixed(0)
        if self.n < 8 * self.width:
            return larger(self.heights[0] * c.byte_strides[-2], FAR_LEAD)
        return Fixed(0 if larger(self.m, self.k) <= FOLLOWED_ROWS else 8 * CACHE_LINE)

    def _group_columns(self, depth: Dim) -> Dim:
        """Return how many columns of B the rows of A pass over at a time."""
        m, n, a, width, l2 = self.m, self.n, self.operands.a, self.width, self.caches.l2
        reads_once = self.one_tile and self.in_place  # which is best done in long stretches of B
        is_a_near = m <= FEW_ROWS if depth < 64 else m * depth * a.itemsize <= l2 // 2 and a.strides[-1] == 1
        if is_a_near and not reads_once:  # B then passes through the cache, a panel or a few lines ahead
            return width if self.prepacked else round_up(4 * CACHE_LINE // self.format.column_bytes, width)
        room = l2 // 4 if self.prepacked else l2 // 2  # the next block needs room too, if it is fetched
        panels = larger(room // (depth * width * ITEMSIZES[self.format.b]), 1)
        groups = ceil_div(n, smaller(panels, MOST_COLUMNS // width) * width)
        return ceil_div(n, larger(groups, ceil_div(self.threads, ceil_div(m, 128))) * width) * width

    def _is_mirrored(self) -> bool:
        """Tell whether to compute half of C, should A and B turn out to be one matrix."""
        x = self.operands
        is_plain = x.output == Output(self.format.total) and not self.prepacked and x.c.strides[-1] == 1
        return is_plain and may_be_symmetric(x.a, x.b) and self.m >= 3 * self.width and self.k >= 64
