"""Matrix products: a register tile of C = sum(A_i B_i), and the kernels that are built from it."""

from jitkern.generators.brgemm.output import Output, Place
from jitkern.generators.brgemm.tile import Format, Prefetch, Tile, TileShape, tile_shape

__all__ = ["Format", "Output", "Place", "Prefetch", "Tile", "TileShape", "tile_shape"]
