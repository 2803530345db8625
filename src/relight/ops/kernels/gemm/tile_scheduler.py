"""Maps a GEMM's programs to its output tiles, and a grouped GEMM's tiles to experts."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from relight.ops.kernels.pdl import pdl_wait
from relight.ops.kernels.sizes import cdiv

GROUP_M = tl.constexpr(16)  # tiles along M that sweep the weight together, so that each part of it is fetched once


class ExpertRouting(NamedTuple):
    """The output rows that each expert computes in a grouped GEMM."""

    # In int32. If `is_listed`, each expert's number of rows, and then for each expert a list with room for `num_rows`.
    # Otherwise the expert of each row, and every row gets a tile of its own.
    expert_rows: Tensor
    num_experts: int
    num_rows: int  # of the output
    rows_per_input: int  # this many consecutive output rows read the same input row
    is_listed: bool = True
    is_settled: bool = False  # whether one token's earlier GEMM has waited for it, so that it may be read at once


def count_tiles_m(m: int, block_m: int, routing: ExpertRouting | None) -> int:
    """Count the tiles along M. With routing this is an upper bound, as every expert may have a partly filled tile."""
    if routing is None:
        return cdiv(m, block_m)
    if not routing.is_listed:
        return m
    return min((m + routing.num_experts * (block_m - 1)) // block_m, m)


def routing_arguments(routing: ExpertRouting | None) -> tuple[Tensor | None, bool, int, int]:
    """Return a kernel's arguments `expert_rows`, `IS_LISTED`, `NUM_EXPERTS` and `ROWS_PER_INPUT`."""
    if routing is None:
        return None, False, 1, 1
    return routing.expert_rows, routing.is_listed, routing.num_experts, routing.rows_per_input


@triton.jit
def swizzle_tile(tile_id: tl.tensor, num_tiles_m: int, num_tiles_n: int) -> tuple[tl.tensor, tl.tensor]:
    """Return a tile's indices along M and N, in the grouped order that reuses the weight in L2."""
    first_tile_m = tile_id // (num_tiles_n * GROUP_M) * GROUP_M
    id_in_group = tile_id % (num_tiles_n * GROUP_M)
    group_m = tl.minimum(num_tiles_m - first_tile_m, GROUP_M)
    return first_tile_m + id_in_group % group_m, id_in_group // group_m


@triton.jit
def tile_rows(
    tile_m: tl.tensor,
    m: int,
    expert_rows: tl.tensor | None,
    IS_LISTED: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a tile's output rows as [BLOCK_M, 1], their mask, and the tile's expert.

    The expert is `NUM_EXPERTS` for a tile that no expert needs. With `expert_rows`, this does the PDL wait.
    """
    index = (tile_m * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    if expert_rows is None:
        offs_m, mask_m, expert = index, index < m, 0
    elif not IS_LISTED:
        pdl_wait(USE_PDL)
        index = (tile_m + tl.arange(0, BLOCK_M))[:, None]
        offs_m, mask_m, expert = index, index == tile_m, tl.load(expert_rows + tile_m)
    else:
        pdl_wait(USE_PDL)
        expert_ids = tl.arange(0, triton.next_power_of_2(NUM_EXPERTS))
        row_counts = tl.load(expert_rows + expert_ids, expert_ids < NUM_EXPERTS, other=0)
        tile_counts = tl.cdiv(row_counts, BLOCK_M)
        is_earlier = (tl.cumsum(tile_counts) <= tile_m) & (expert_ids < NUM_EXPERTS)
        expert = tl.sum(is_earlier.to(tl.int32))
        index -= tl.sum(tl.where(is_earlier, tile_counts, 0)) * BLOCK_M
        mask_m = index < tl.sum(tl.where(expert_ids == expert, row_counts, 0))
        offs_m = tl.load(expert_rows + NUM_EXPERTS + expert.to(tl.int64) * m + index, mask_m, other=0)
    return offs_m.to(tl.int64), mask_m, expert
