"""Paged attention. `tasks` plans a step, `softmax` fixes the arithmetic, and `general` and `hopper` are the kernels."""

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from relight.ops.kernels import card
from relight.ops.kernels.fp8 import for_kernels
from relight.ops.kernels.paged_attention import general, tasks
from relight.ops.kernels.paged_attention.softmax import EXACT, LOG2_E
from relight.ops.kernels.pdl import pdl_options
from relight.ops.layout import AttentionMetadata, KVCache
from relight.ops.settings import Scoring

SPARE_PROGRAMS = 6  # for each processor, beyond one for each task and KV head: they take the spans of split ones
DECODE_REGISTERS = 168  # for each thread, so that a processor holds three programs
# Gluon still changes between releases. With any other, prefills take the general kernel.
GLUON_RELEASES = "3.6.", "3.7.", "3.8.", "3.9."


def plan_attention(
    rows: NDArray[np.int64], counts: NDArray[np.int64], lengths: NDArray[np.int64], heads: int, cache: KVCache
) -> NDArray[np.int32]:
    kv_heads = cache.keys.shape[1]
    group = heads // kv_heads
    heights = _decode_queries(group) // group, _prefill_queries(cache, group) // group
    return tasks.plan(rows, counts, lengths, kv_heads, *heights)


def attention(q: Tensor, cache: KVCache, layout: AttentionMetadata, scoring: Scoring) -> Tensor:
    tokens, heads, dim = q.shape
    _, kv_heads, block_size, _ = cache.keys.shape
    group, tile, processors = heads // kv_heads, _tile_shape(cache), card.describe().processors
    out, table, options = q.new_empty(q.shape), layout.block_table, EXACT | pdl_options()
    scale, window, cap, slopes, cache_scales = scoring
    shared = table, layout.plan, out, scale * LOG2_E.value, window, cap, slopes, table.stride(0), kv_heads, group, dim

    def launch_general(num_tasks: int, queries: int, parts: Tensor | None, registers: int | None) -> None:
        programs = (num_tasks + triton.cdiv(SPARE_PROGRAMS * processors, kv_heads)) * kv_heads
        # Five stages keep two tiles in flight, since each first needs its block's number. An L40 has room for one.
        stages = 5 if card.describe().shared_memory > 150_000 else 3
        tall = queries > 64  # as when all of Falcon's 71 heads share their keys
        general.attend[(programs,)](
            q, *map(for_kernels, cache), *shared, block_size, *tile, queries, cache_scales, parts,
            num_warps=8 if tall else 4, num_stages=stages, maxnreg=None if tall else registers, **options,
        )  # fmt: skip

    if layout.num_decodes:
        parts = q.new_empty(tasks.MAX_PARTS.value, heads, dim + general.PART_EXTRA.value, dtype=torch.float32)
        launch_general(layout.num_decodes, _decode_queries(group), parts, DECODE_REGISTERS)
    if layout.num_decodes < tokens and _suits_hopper(cache, group):
        from relight.ops.kernels.paged_attention import hopper

        windows = (hopper.windows(part, *tile) for part in cache)
        hopper.attend[(processors,)](q, *windows, *shared, block_size, **options)
    elif layout.num_decodes < tokens:
        queries = _prefill_queries(cache, group)
        launch_general(tokens * group // queries, queries, None, None)
    return out


def _power_of_2(least: int) -> int:
    """Triton's own function takes microseconds, during which the device may be waiting for a plan."""
    return 1 << (least - 1).bit_length()


def _tile_shape(cache: KVCache) -> tuple[int, int]:
    """Tokens and padded head size of a tile. It lies within one block, and takes at most 16 KiB of shared memory."""
    _, _, block_size, head_dim = cache.keys.shape
    # A product is at least 16 deep, and 8-bit floats are multiplied by halves of a head.
    padded_dim = max(_power_of_2(head_dim), 32 if cache.keys.itemsize == 1 else 16)
    return max(min(block_size, 64, 16384 // (padded_dim * max(cache.keys.itemsize, 2))), 16), padded_dim


def _suits_hopper(cache: KVCache, group: int) -> bool:
    fits = cache.keys.itemsize == 2 and _tile_shape(cache) in ((64, 64), (64, 128)) and group <= 128
    return fits and card.describe().capability == 90 and triton.__version__.startswith(GLUON_RELEASES)


def _decode_queries(group: int) -> int:
    """The rows of a decode's tile of queries."""
    return max(_power_of_2(group), 16)


def _prefill_queries(cache: KVCache, group: int) -> int:
    """The rows of a prefill's tile of queries."""
    if _suits_hopper(cache, group):
        return 128
    itemsize, dim = max(cache.keys.itemsize, 2), _tile_shape(cache)[1]
    fitting = min(16384 // (dim * itemsize), 64 if itemsize == 2 else 32)
    if card.describe().capability == 90 and cache.keys.itemsize == 2 and dim == 256:
        fitting = 128  # its fast matrix units take 64 rows or more, and it has the shared memory for them
    return max(fitting, _power_of_2(group))
