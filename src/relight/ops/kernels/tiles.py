"""What the two attention kernels share: the tile of cached tokens, and the online softmax over such tiles."""

import triton
import triton.language as tl

from relight.ops.layout import KVCache


def kv_tile(cache: KVCache) -> tuple[int, int]:
    """Tokens and padded head size of a tile. It lies within one block, and takes at most 16 KiB of shared memory."""
    _, _, block_size, head_dim = cache.keys.shape
    padded_dim = max(triton.next_power_of_2(head_dim), 16)
    return max(min(block_size, 64, 16384 // (padded_dim * cache.keys.itemsize)), 16), padded_dim


@triton.jit
def absorb(
    scores: tl.tensor,  # [rows, tile], in base 2, with -inf where hidden
    values: tl.tensor,  # [tile, head_dim], with 0 where unwritten
    top: tl.tensor,  # [rows], the largest score so far
    total: tl.tensor,  # [rows], the sum of the weights so far, relative to `top`
    acc: tl.tensor,  # [rows, head_dim], the weighted sum of the values so far, likewise
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights = tl.exp2(scores - new_top[:, None])
    fade = tl.exp2(top - new_top)
    acc = tl.dot(weights.to(values.dtype), values, acc * fade[:, None], input_precision="ieee")
    return new_top, total * fade + tl.sum(weights, 1), acc
