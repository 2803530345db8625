"""Which tile of a product a program computes."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from relight.ops.kernels.pdl import await_inputs

BAND = tl.constexpr(16)  # tiles of rows that cross the weight together, so that each part of it is fetched once for all


class Routes(NamedTuple):
    """For a stack of experts' matrices: the rows of the result that each expert makes."""

    table: Tensor  # int32: each expert's number of rows, and then for each expert a list with room for `rows`
    experts: int
    rows: int  # of the result
    fan: int  # so many rows of the result in turn come from one row of the input


def count_row_tiles(rows: int, height: int, routes: Routes | None) -> int:
    """With routes, the most that there can be: every expert may have a partly filled one."""
    return min((rows + routes.experts * (height - 1)) // height, rows) if routes else -(-rows // height)


def route_arguments(routes: Routes | None) -> tuple[Tensor | None, int, int]:
    return (routes.table, routes.experts, routes.fan) if routes else (None, 1, 1)


@triton.jit
def in_bands(tile: tl.tensor, row_tiles: int, column_tiles: int) -> tuple[tl.tensor, tl.tensor]:
    """A tile's place among the rows and among the columns."""
    band, place = tile // (column_tiles * BAND) * BAND, tile % (column_tiles * BAND)
    height = tl.minimum(row_tiles - band, BAND)
    return band + place % height, place // height


@triton.jit
def find_rows(
    row_tile: tl.tensor,
    rows: int,
    routes: tl.tensor | None,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its rows of the result, as [ROWS, 1]; which of those exist; and its expert, which is `EXPERTS` if it is spare."""
    places = (row_tile * ROWS + tl.arange(0, ROWS))[:, None]
    if routes is None:
        row, there, expert = places, places < rows, 0
    else:
        await_inputs(USE_PDL)
        numbers = tl.arange(0, triton.next_power_of_2(EXPERTS))
        counts = tl.load(routes + numbers, numbers < EXPERTS, other=0)
        tiles = tl.cdiv(counts, ROWS)
        before = (tl.cumsum(tiles) <= row_tile) & (numbers < EXPERTS)
        expert = tl.sum(before.to(tl.int32))
        places -= tl.sum(tl.where(before, tiles, 0)) * ROWS
        there = places < tl.sum(tl.where(numbers == expert, counts, 0))
        row = tl.load(routes + EXPERTS + expert.to(tl.int64) * rows + places, there, other=0)
    return row.to(tl.int64), there, expert
