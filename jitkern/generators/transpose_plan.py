"""Recognizes the copies that transpose or move short runs, and chooses their tiles and blocks."""

from collections.abc import Sequence

from jitkern.generators.blocks import BLOCK_BYTES, STREAM_BYTES, Axis, BlockCopy, blocked, merged_axes
from jitkern.generators.kernel import Fixed, Passed
from jitkern.generators.splice import splicing
from jitkern.generators.transpose import PREFETCH_AHEAD, SOURCE, TARGET, Side, Tile, Transpose
from jitkern.runtime.sizes import Dim, next_power_of_two, now, smaller
from jitkern.runtime.views import CACHE_LINE, View
from jitkern.vector.dtypes import STORAGE
from jitkern.x86 import Isa

_LARGE_BYTES = 1 << 19  # a smaller copy ignores its strides, so that one plan serves every length
_PREFETCHED_BYTES = 6 << 20  # from which the processor follows too few of a copy's lines by itself
_ALIGN_FROM = 256  # elements in a line
_LONGEST_RUN = 2048  # bytes, for matrices whose elements are runs
_RUNS_AT_ONCE = 16  # more open lines would clash in the first cache
_CONFLICTING_STRIDE = 2048  # lines near multiples of this fall in a few sets of the first cache


def transposing_copy(source: View, target: View, isa: Isa) -> BlockCopy | None:
    """Return the copy between two separate views of one shape, if it transposes or moves narrow elements."""
    converts = source.dtype != target.dtype
    if target.size == 0 or (converts and not {source.dtype, target.dtype} <= STORAGE.keys()):
        return None
    for axis in target.order[:-1]:  # read forwards, as for a quarter turn
        if source.strides[axis] == -1:
            length = source.shape[axis]
            source, target = (view.narrow(axis, length - 1, length, -1) for view in (source, target))
    axes = merged_axes([target, source], target.order)
    if found := _as_matrices(axes, target.itemsize, source.itemsize):
        return _transposing(source, target, found, isa)
    if converts or not axes or axes[-1].strides != (target.itemsize, source.itemsize):
        return None
    run = axes[-1].extent * target.itemsize  # the last axis stays last, as in swapping an image's x and y
    if run <= _LONGEST_RUN and (found := _as_matrices(axes[:-1], run, run)):
        *batch, rows, columns = found
        return splicing(target, [(source, run)], [*batch, columns, rows], isa, _RUNS_AT_ONCE)
    shortest = 32 if now(target.size) > 10_000 else 4 * CACHE_LINE  # a short run's size goes into the code
    if target.itemsize < 4 and shortest < run <= _LARGE_BYTES:  # other loops widen these to 32 bits
        return splicing(target, [(source, run)], axes[:-1] or [Axis(1, (0, 0))], isa)
    return None


def _as_matrices(axes: list[Axis], target_step: Dim, source_step: Dim) -> list[Axis] | None:
    """Return the batch axes, the rows and the columns, if elements of these sizes are transposed."""
    if not axes or axes[-1].strides[TARGET] != target_step or axes[-1].strides[SOURCE] in (0, source_step):
        return None
    for index, columns in enumerate(axes[:-1]):
        if columns.strides[SOURCE] == source_step:
            return [*axes[:index], *axes[index + 1 :], columns]
    return None


def _transposing(source: View, target: View, axes: Sequence[Axis], isa: Isa) -> Transpose:
    """Return the copy of the matrices whose rows and columns are the last two of `axes`."""
    bits = f"int{8 * source.itemsize}"  # which move if nothing converts, so that every NaN keeps its payload
    dtypes = (bits, bits) if source.dtype == target.dtype else (source.dtype, target.dtype)
    most = isa.vector_bytes // max(source.itemsize, target.itemsize, 4)
    axes, tile = _folded(axes, most) or (axes, _tile(axes[-2], axes[-1], most))
    (*_, rows, columns), size = axes, target.size * target.itemsize
    is_tuned = size >= _LARGE_BYTES and tile == _square(most)
    stream = is_tuned and rows.extent >= _ALIGN_FROM and target.itemsize >= 4 and size >= STREAM_BYTES
    # Aligning costs a tile in each line of tiles, and needs all lines to start alike.
    stores, loads = (
        is_tuned and along.extent >= _ALIGN_FROM and step % CACHE_LINE == 0
        for along, step in ((rows, columns.strides[TARGET]), (columns, rows.strides[SOURCE]))
    )
    stores &= not stream or most * target.itemsize == CACHE_LINE  # a streamed line must be written at once
    if stream and not stores and most > 8:  # shorter bursts of stores overlap better with the loads
        tile = _square(8)
    strip, blocks = _strip_and_blocks(source, target, axes, tile, stream)
    ahead: Passed = Fixed(0), Fixed(0)
    if now(size) >= _PREFETCHED_BYTES and not (tile.packed and target.itemsize < 4):  # those are too busy
        in_target = Fixed(0) if stream else _distance(columns.strides[TARGET], strip, PREFETCH_AHEAD)
        ahead = in_target, _distance(rows.strides[SOURCE], 64, 2 * PREFETCH_AHEAD)
    return Transpose((target, source), blocks, stream, strip, ahead, *dtypes, tile, (stores, loads))


def _strip_and_blocks(
    source: View, target: View, axes: Sequence[Axis], tile: Tile, stream: bool
) -> tuple[int, Passed]:
    """Return the columns of a strip, and the work items."""
    (*_, rows, columns), is_large = axes, target.size * target.itemsize >= _LARGE_BYTES
    apart = columns.strides[TARGET] if is_large else now(columns.strides[TARGET])
    slack = 0 if stream else CACHE_LINE // 2
    # The cache lines of a source row in one strip, and the rows in one work item.
    if abs(apart) > CACHE_LINE and (apart + slack) % _CONFLICTING_STRIDE <= 2 * slack:
        lines, most_rows = 2 if stream else 1, 1024
    else:  # streaming leaves no target line open, so the source can be read along its rows
        lines, most_rows = (128, 64) if stream else (2, 1024)
    strip = tile.across.positions * max(1, lines * CACHE_LINE // source.itemsize // tile.lanes)
    elements = BLOCK_BYTES // (target.itemsize * tile.down.fold * tile.across.fold)
    row_block = max(most_rows, elements // now(columns.extent) // CACHE_LINE * CACHE_LINE)
    height = min(row_block, now(rows.extent))
    column_block = strip * max(1, elements // (height * strip))
    matrices = max(1, elements // (height * min(column_block, now(columns.extent))))
    return strip, blocked(axes, matrices, row_block, column_block)


def _distance(stride: Dim, lines: int, along: int) -> int:
    """Return the bytes by which to prefetch: so many `lines` on if they are short, or else `along` each."""
    return max(lines * now(stride), 4096) if 0 < now(stride) < 2048 else along


def _square(lanes: int) -> Tile:
    return Tile(lanes, Side(lanes, True), Side(lanes, True))


def _tile(rows: Axis, columns: Axis, most: int) -> Tile:
    """Return the best tile for vectors of at `most` so many lanes."""
    height, width = (int(smaller(axis.extent, most)) for axis in (rows, columns))
    down, across = (max(4, next_power_of_two(side)) for side in (height, width))
    if _worth_packing(width, height, down) and rows.strides[SOURCE] == width * columns.strides[SOURCE]:
        lanes, packed = down, "source"
    elif _worth_packing(height, width, across) and columns.strides[TARGET] == height * rows.strides[TARGET]:
        lanes, packed = across, "target"
    else:
        lanes, packed = min(down, across), ""
    return Tile(
        lanes, Side(min(height, lanes), height >= lanes), Side(min(width, lanes), width >= lanes), packed
    )


def _worth_packing(short: int, long: int, lanes: int) -> bool:
    """Tell whether interleaving `short` vectors takes fewer shuffles than a square tile would."""
    halvings = (short & -short).bit_length() - 1
    odd = short >> halvings
    shuffles = short * (halvings + (odd if odd > 1 else 0))
    return short < lanes and short <= long and shuffles <= lanes * lanes.bit_length()


def _folded(axes: Sequence[Axis], lanes: int) -> tuple[Sequence[Axis], Tile] | None:
    """Return the axes that are left and their tile, if folding short ones fills most of a square."""
    batch = list(axes[:-2])

    def fold(axis: Axis, array: int) -> tuple[Axis, Side, Passed]:
        lines = int(smaller(axis.extent, lanes))
        for outer in batch if 2 * lines <= lanes else ():
            if outer.strides[array] == lines * axis.strides[array] and outer.extent >= lanes // lines:
                batch.remove(outer)
                return outer, Side(lanes - lanes % lines, True, lines), axis.strides[1 - array]
        return axis, Side(lines, lines == lanes), Fixed(0)

    (rows, down, in_source), (columns, across, in_target) = fold(axes[-2], TARGET), fold(axes[-1], SOURCE)
    if down.fold == across.fold == 1 or 2 * min(down.lines, across.lines) <= lanes:
        return None
    return [*batch, rows, columns], Tile(lanes, down, across, "", (in_target, in_source))
