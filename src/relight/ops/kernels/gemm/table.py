"""Which kernel and tile a product takes.

`PLAIN`, `GATED`, `FLOATS`, and `INTEGERS` up to 16 rows, are the best of many candidates on an H100, within layers.
"""

import functools
import math
from typing import Literal, NamedTuple


class Tile(NamedTuple):
    kernel: Literal["streamed", "tiled", "resident"]  # the last is tiled, with one program for each processor
    rows: int
    lines: int  # of the weight
    depth: int
    warps: int
    stages: int
    splits: int = 1  # programs that share a tile's depth


Form = Literal["dense", "integers", "floats", "blocks"]
ANY = math.inf
# The first entry that covers a product is taken: (most rows, most lines in the weight, tile). None is cuBLAS.
Table = list[tuple[float, float, Tile | None]]
_FEW_ROWS: Table = [
    (16, 4096, Tile("streamed", 16, 32, 256, 4, 8)),
    (16, 32768, Tile("streamed", 16, 64, 128, 4, 5)),
    (16, ANY, Tile("streamed", 16, 32, 256, 4, 8)),
    (32, 2048, Tile("streamed", 16, 32, 256, 4, 8)),
    (32, 4096, Tile("streamed", 16, 64, 128, 4, 10)),
    (32, ANY, Tile("streamed", 32, 64, 128, 4, 4)),
    (64, 2048, Tile("streamed", 16, 64, 128, 4, 10)),
    (64, 4096, Tile("streamed", 32, 64, 128, 4, 8)),
    (64, 8192, Tile("streamed", 32, 64, 128, 4, 4)),
    (64, ANY, Tile("tiled", 64, 64, 128, 4, 3)),
    (128, 4096, Tile("tiled", 64, 64, 128, 4, 6)),
    (128, 8192, None),
    (128, ANY, Tile("tiled", 128, 128, 64, 4, 3)),
    (192, 2048, Tile("tiled", 64, 64, 128, 4, 6)),
]
_RESIDENT = Tile("resident", 128, 256, 64, 8, 3)
PLAIN: Table = [*_FEW_ROWS, (ANY, ANY, None)]
GATED: Table = [*_FEW_ROWS, (192, ANY, None), (256, ANY, _RESIDENT), (1024, ANY, None), (ANY, ANY, _RESIDENT)]
# For lines that are no multiple of 16 bytes, which the copy engine refuses and cuBLAS sums in another order.
UNALIGNED: Table = [(16, ANY, Tile("streamed", 16, 64, 128, 4, 5)), (ANY, ANY, Tile("streamed", 64, 128, 64, 4, 4))]
# Both operands in 8-bit floats.
FLOATS: Table = [
    (16, 8192, Tile("streamed", 16, 64, 512, 4, 4)),
    (16, ANY, Tile("streamed", 16, 64, 256, 4, 5)),
    (32, 8192, Tile("streamed", 32, 64, 512, 4, 4)),
    (32, ANY, Tile("streamed", 32, 64, 256, 4, 4)),
    (64, 4096, Tile("streamed", 32, 64, 512, 4, 4)),
    (64, 8192, Tile("streamed", 32, 64, 256, 4, 4)),
    (64, ANY, Tile("tiled", 64, 64, 256, 4, 3)),
    (128, 4096, Tile("tiled", 64, 64, 256, 4, 6)),
    (128, 8192, Tile("tiled", 64, 128, 128, 4, 8)),
    (256, 4096, Tile("tiled", 128, 64, 128, 4, 6)),
    (512, 8192, Tile("tiled", 128, 128, 128, 4, 6)),
    (256, ANY, Tile("tiled", 128, 128, 128, 4, 3)),
    (ANY, ANY, Tile("resident", 128, 256, 128, 8, 3)),
]
# The same with several scales in a line, which take registers for a second set of sums.
BLOCKS: Table = [
    (16, ANY, Tile("streamed", 16, 64, 128, 4, 6)),
    (32, ANY, Tile("streamed", 32, 64, 128, 4, 6)),
    (64, ANY, Tile("streamed", 64, 64, 128, 4, 6)),
    (128, 8192, Tile("streamed", 64, 64, 128, 4, 6)),
    (256, 8192, Tile("streamed", 128, 64, 128, 4, 6)),
    (ANY, ANY, Tile("streamed", 128, 128, 128, 8, 4)),
]
MAX_WIDENED_ROWS = 512  # beyond this, 8-bit floats for wider inputs are expanded first
# IntWeight have one kernel, which streams a panel at a time. None expands the matrix, and multiplies by that.
INTEGERS: Table = [
    (8, 8192, Tile("streamed", 8, 32, 128, 2, 6, 8)),
    (8, ANY, Tile("streamed", 8, 32, 128, 2, 6, 2)),
    (16, 8192, Tile("streamed", 16, 64, 128, 4, 4, 8)),
    (16, ANY, Tile("streamed", 16, 128, 128, 4, 4, 2)),
    (32, 8192, Tile("streamed", 32, 64, 128, 4, 4, 4)),
    (32, ANY, Tile("streamed", 32, 64, 128, 4, 4, 1)),
    (128, 8192, Tile("streamed", 64, 64, 128, 4, 4, 2)),
    (512, ANY, Tile("streamed", 128, 128, 128, 8, 3, 1)),
    (ANY, ANY, None),
]
# By the rows that an expert has on average; and for 8-bit floats where `FLOATS` does not serve. These fit every card.
ROUTED: Table = [
    (8, ANY, Tile("streamed", 16, 64, 128, 4, 4)),
    (32, ANY, Tile("streamed", 32, 64, 128, 4, 4)),
    (128, ANY, Tile("streamed", 64, 128, 64, 4, 4)),
    (ANY, ANY, Tile("streamed", 128, 128, 64, 8, 3)),
]
FLOAT32 = Tile("streamed", 16, 32, 32, 4, 2)


def first_fit(table: Table, rows: float, lines: int) -> Tile | None:
    return next(tile for max_rows, max_lines, tile in table if rows <= max_rows and lines <= max_lines)


@functools.lru_cache(maxsize=4096)
def choose(rows: int, lines: int, depth: int, gated: bool, form: Form) -> Tile | None:
    ragged = lines // (1 + gated) % 8
    if form == "dense":
        table = UNALIGNED if depth % 8 or ragged else GATED if gated else PLAIN
    elif form == "integers":
        table = INTEGERS
    else:
        table = ROUTED if depth % 16 or ragged else BLOCKS if form == "blocks" else FLOATS
    return first_fit(table, rows, lines)
