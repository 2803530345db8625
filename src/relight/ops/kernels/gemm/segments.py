"""The order in which a GEMM adds along K, if its weight is packed or narrow.

K is cut into segments of whole panels, at positions that follow from the matrix alone. Each segment is accumulated from
zero, and the segments' sums are then added in order. So the bits are the same whether each segment had a program of its
own (split-K), or one program went through them all.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from relight.ops import weights
from relight.ops.kernels.gemm.table import Tile

PANEL = tl.constexpr(weights.PANEL)
MAX_SPLIT_K_TILES = 2**20  # far more than any GEMM has for which the tables choose split-K


def split_k_buffers(x: Tensor, tile: Tile, num_tiles: int, split_k: int) -> tuple[Tensor | None, Tensor | None]:
    """Return the `partials` and `counters` of `add_splits`, which a GEMM without split-K does not need."""
    if split_k == 1:
        return None, None
    return x.new_empty(num_tiles, split_k, tile.block_m, tile.block_n, dtype=torch.float32), _counters(x.device)


@functools.cache
def _counters(device: torch.device) -> Tensor:
    """Return the buffer in which each tile counts its finished splits. Every GEMM leaves it at 0."""
    return torch.zeros(MAX_SPLIT_K_TILES, dtype=torch.int32, device=device)


@triton.jit
def segment_start(segment: tl.tensor, NUM_PANELS: tl.constexpr, NUM_SEGMENTS: tl.constexpr) -> tl.tensor:
    """Return the first panel of a segment. There must be at least as many panels as segments."""
    return segment * NUM_PANELS // NUM_SEGMENTS


@triton.jit
def fold_at_boundary(
    total: tl.tensor, acc: tl.tensor, next_k: tl.tensor, NUM_PANELS: tl.constexpr, NUM_SEGMENTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Add `acc` to `total` and clear it, if input feature `next_k` is at a boundary of the segments.

    A kernel calls this from its one loop along K, since a loop for each segment would drain the pipeline of loads.
    """
    segment = tl.cdiv(next_k * NUM_SEGMENTS, NUM_PANELS * PANEL)  # the first that can start at `next_k` or later
    if segment_start(segment, NUM_PANELS, NUM_SEGMENTS) * PANEL == next_k:
        total += acc
        acc = tl.zeros_like(acc)
    return total, acc


@triton.jit
def add_splits(
    acc: tl.tensor,  # [BLOCK_N, BLOCK_M], the sum of this program's segment
    mask_m: tl.tensor,
    partials: tl.tensor,  # [tiles, SPLIT_K, BLOCK_M, BLOCK_N], float32
    counters: tl.tensor,
    tile_id: tl.tensor,
    split: tl.tensor,
    SPLIT_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return whether this is the last of a tile's programs to finish, and if so the sum of all segments."""
    BLOCK_N: tl.constexpr = acc.shape[0]
    BLOCK_M: tl.constexpr = acc.shape[1]
    rows = tile_id * SPLIT_K * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
    partials += rows * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    tl.store(partials + split * BLOCK_M * BLOCK_N, acc, mask_m.T)
    tl.debug_barrier()
    is_last = tl.atomic_add(counters + tile_id, 1) == SPLIT_K - 1
    total = tl.zeros_like(acc)
    if is_last:
        tl.store(counters + tile_id, 0)
        for index in tl.static_range(SPLIT_K):
            total += tl.load(partials + index * BLOCK_M * BLOCK_N, mask_m.T, other=0.0, cache_modifier=".cg")
    return is_last, total


@triton.jit
def unstack(x: tl.tensor) -> tuple[tl.tensor, ...]:
    """Take [M, N, count] apart into `count` tensors of [M, N], so that a kernel can add them in order."""
    if x.shape[2] == 1:
        parts = (x.reshape(x.shape[0], x.shape[1]),)
    else:
        earlier, later = x.reshape(x.shape[0], x.shape[1], 2, x.shape[2] // 2).permute(0, 1, 3, 2).split()
        parts = unstack(earlier) + unstack(later)
    return parts
