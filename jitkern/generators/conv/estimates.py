"""Rough counts of cycles, by which the planners choose."""

import math
from typing import NamedTuple

from jitkern.generators.brgemm import Format, TileShape, tile_shape
from jitkern.generators.conv.blocks import Pieces, Shape
from jitkern.generators.conv.problem import Problem, typical
from jitkern.runtime.sizes import Dim, ceil_div, product, round_up
from jitkern.x86 import Isa

CYCLES_PER_NANOSECOND = 4
ITEM = 250  # to start a work item
TILE = 12  # to start a tile
ROW = 3  # to start copying a row
COPY = 1.5  # to copy a vector
TRANSPOSE = 4  # to copy and transpose a vector


class Tiling(NamedTuple):
    """The estimated cycles of a problem, with one block and one register tile."""

    cycles: float
    block: Shape
    rows: int
    columns: int
    gapless: bool = False

    def nanoseconds(self, problem: Problem) -> Dim:
        """Scale the estimate, which was made for typical lengths, to those of the call."""
        each = math.ceil(self.cycles / math.prod(map(typical, problem.lengths)))
        return product(problem.lengths) * each // CYCLES_PER_NANOSECOND


def imbalance(pieces: Pieces, block_items: int, threads: int) -> float:
    """Return how much longer some blocks take because a thread has fewer items, or the one small block."""
    items = sum(number for _, number in pieces) * block_items
    (block, _), (last, repeats) = pieces[0], pieces[-1]
    missing = block_items * (1 - math.prod(last) / math.prod(block)) if repeats < threads else 0
    return round_up(items, threads) / (items - missing)


def tile_cycles(rows: int, vectors: int, depth: int, aligned: bool = True) -> float:
    """Return the cycles of one tile. Vectors that are not `aligned` straddle cache lines."""
    loads = vectors if aligned else 2 * vectors
    step = max(rows * vectors / 2, (rows + loads) / 2, 4) + loads / 8 + rows / 32
    return depth * step + rows * vectors + TILE


def move_cycles(channels: int, pixels: int, row: int, lanes: int, interleaved: tuple[bool, bool]) -> float:
    """Return the cycles to copy pixels, in rows of `row`, between images that are each interleaved or not."""
    if all(interleaved):
        return pixels * ceil_div(channels, lanes) * COPY
    if any(interleaved):
        return round_up(channels, lanes) * pixels / row * ceil_div(row, lanes) * TRANSPOSE
    return channels * pixels / row * (ceil_div(row, lanes) * COPY + ROW)


def channel_tile(isa: Isa, format: Format, outputs: int, narrow: bool = False) -> TileShape:
    """Return the tile, with output channels as its columns, that wastes least. A `narrow` one is taller."""
    heights = (None, 3) if isa.registers <= 16 else (8, 12) if narrow else (None, 5, 8, 12)

    def cycles(tile: TileShape) -> float:
        each = tile_cycles(tile.rows, tile.width // format.lanes(isa), 256)
        return ceil_div(outputs, tile.width) * each / tile.rows * (1.04 if tile.rows < 6 else 1)

    return min((tile_shape(isa, format, outputs, rows) for rows in heights), key=cycles)
