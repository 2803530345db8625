"""Paged attention.

`tasks` plans a step, `online_softmax` fixes the arithmetic, and `general` and `hopper` are the kernels. The query heads
that share a KV head are a GQA group. A query tile has `BLOCK_M` rows, one for each token and head of a group, and a KV
tile has `TILE_SIZE` keys from one cache block.
"""

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from relight.ops.kernels import device
from relight.ops.kernels.fp8 import for_kernels
from relight.ops.kernels.paged_attention import general, tasks
from relight.ops.kernels.paged_attention.online_softmax import LOG2_E, NO_FP_FUSION
from relight.ops.kernels.pdl import pdl_options
from relight.ops.kernels.sizes import cdiv, next_power_of_2
from relight.ops.layout import AttentionMetadata, KVCache, PlanWords
from relight.ops.settings import Scoring

EXTRA_PROGRAMS_PER_SM = 6  # beyond one program for each task and KV head; they take the partitions of split tasks
MAX_DECODE_REGISTERS = 168  # per thread, so that an SM holds three programs
# Gluon still changes between Triton releases. With any other release, prefills take the general kernel.
GLUON_RELEASES = ("3.6.", "3.7.", "3.8.", "3.9.")


def plan_attention(
    table_rows: NDArray[np.int64],
    query_lens: NDArray[np.int64],
    seq_lens: NDArray[np.int64],
    num_heads: int,
    cache: KVCache,
    tuned_tokens: int = 1,
) -> NDArray[np.int32]:
    """Build a step's task table on the host, once for all layers."""
    num_kv_heads = cache.keys.shape[1]
    gqa_group = num_heads // num_kv_heads
    return tasks.plan(
        table_rows=table_rows,
        query_lens=query_lens,
        seq_lens=seq_lens,
        num_kv_heads=num_kv_heads,
        max_decode_tokens=_decode_block_m(cache, gqa_group, tuned_tokens) // gqa_group,
        max_prefill_tokens=_prefill_block_m(cache, gqa_group) // gqa_group,
        max_partials=_max_partials(tuned_tokens),
    )


def find_attention_lengths(plan: NDArray[np.int32], cache: KVCache) -> PlanWords:
    """Find the decode tasks' lengths in a task table. A partition that a shorter sequence lacks is simply empty."""
    firsts = (1 + np.arange(plan[0])) * (tasks.NUM_FIELDS.value + cache.keys.shape[1])
    return PlanWords(firsts + tasks.SEQ_LEN, plan[firsts].astype(np.int64))


def attention(q: Tensor, cache: KVCache, metadata: AttentionMetadata, scoring: Scoring) -> Tensor:
    """Compute attention over the paged cache, with one launch for the decodes and one for the prefills."""
    num_tokens, num_heads, head_dim = q.shape
    _, num_kv_heads, block_size, _ = cache.keys.shape
    gqa_group = num_heads // num_kv_heads
    tile_size, padded_dim = _kv_tile_shape(cache)
    gpu = device.properties()
    out = q.new_empty(q.shape)
    options = NO_FP_FUSION | pdl_options()
    # The program that finishes a split task would merge its tokens one after another.
    merges_apart = metadata.tuned_tokens > 1
    # Both kernels take these after the queries, keys and values.
    common_arguments = (
        metadata.block_table, metadata.plan, out,
        scoring.scale * LOG2_E.value, scoring.window, scoring.cap, scoring.slopes, scoring.sinks,
        metadata.block_table.stride(0), num_kv_heads, gqa_group, head_dim, block_size,
    )  # fmt: skip

    def launch_general(num_tasks: int, block_m: int, partials: Tensor | None, max_registers: int | None) -> None:
        num_programs = (num_tasks + cdiv(EXTRA_PROGRAMS_PER_SM * gpu.num_sms, num_kv_heads)) * num_kv_heads
        # Five stages keep two KV tiles in flight, since each first needs its block id. An L40 has room for one tile.
        num_stages = 5 if gpu.shared_memory_per_sm > 150_000 else 3
        num_warps = 4
        if block_m > 64:  # as when all of Falcon's 71 heads share one KV head
            num_warps, max_registers = 8, None
        general.paged_attention_kernel[(num_programs,)](
            q, for_kernels(cache.keys), for_kernels(cache.values), *common_arguments,
            tile_size, padded_dim, block_m, scoring.cache_scales, partials,
            scoring.hides_first_key, scoring.bidirectional_tokens, partials is not None and merges_apart,
            num_warps=num_warps, num_stages=num_stages, maxnreg=max_registers, **options,
        )  # fmt: skip

    if metadata.num_decodes:
        partial_size = head_dim + general.PARTIAL_EXTRA.value
        partials = q.new_empty(_max_partials(metadata.tuned_tokens), num_heads, partial_size, dtype=torch.float32)
        block_m = _decode_block_m(cache, gqa_group, metadata.tuned_tokens)
        would_spill = padded_dim > 256 or block_m > _decode_block_m(cache, gqa_group, 1)
        launch_general(metadata.num_decodes, block_m, partials, None if would_spill else MAX_DECODE_REGISTERS)
        if merges_apart:  # A graph's step may have more decode tokens than `num_decodes`.
            general.merge_kernel[num_kv_heads, num_tokens](
                metadata.plan, partials, out, scoring.cache_scales, scoring.sinks,
                num_kv_heads, gqa_group, head_dim, **options,
            )  # fmt: skip
    has_prefills = metadata.num_decodes < num_tokens
    assert not has_prefills or not (scoring.hides_first_key or scoring.bidirectional_tokens), "only decodes take these"
    if has_prefills and _use_hopper_kernel(cache, gqa_group):
        from relight.ops.kernels.paged_attention import hopper

        keys = hopper.cache_descriptor(cache.keys, tile_size, padded_dim)
        values = hopper.cache_descriptor(cache.values, tile_size, padded_dim)
        hopper.hopper_prefill_kernel[(gpu.num_sms,)](q, keys, values, *common_arguments, **options)
    elif has_prefills:
        block_m = _prefill_block_m(cache, gqa_group)
        launch_general(num_tokens * gqa_group // block_m, block_m, partials=None, max_registers=None)
    return out


def _kv_tile_shape(cache: KVCache) -> tuple[int, int]:
    """Return a KV tile's number of keys and its padded head dimension.

    A tile lies within one cache block, and takes at most 16 KiB of shared memory unless it has the fewest keys, 16.
    """
    _, _, block_size, head_dim = cache.keys.shape
    # `tl.dot` needs a K of at least 16, and an FP8 cache is multiplied half a head at a time.
    padded_dim = max(next_power_of_2(head_dim), 32 if cache.keys.itemsize == 1 else 16)
    max_keys = 16384 // (padded_dim * max(cache.keys.itemsize, 2))
    return max(min(block_size, 64, max_keys), 16), padded_dim


def _use_hopper_kernel(cache: KVCache, gqa_group: int) -> bool:
    """Tell whether prefills can take the Gluon kernel, given the cache, the GPU and the Triton release."""
    fits = cache.keys.itemsize == 2 and _kv_tile_shape(cache) in ((64, 64), (64, 128)) and gqa_group <= 128
    return fits and device.properties().capability == 90 and triton.__version__.startswith(GLUON_RELEASES)


def _decode_block_m(cache: KVCache, gqa_group: int, tuned_tokens: int) -> int:
    """Return the number of rows in a decode's query tile. Each further tile of a sequence reads its keys again."""
    fits_wide = cache.keys.itemsize <= 2 and cache.keys.shape[3] <= 256
    return max(next_power_of_2(gqa_group), 32 if fits_wide and gqa_group * tuned_tokens > 16 else 16)


def _max_partials(tuned_tokens: int) -> int:
    """Return how many partial states a step may have. Each token of a split task has its own."""
    return int(tasks.MAX_PARTIALS.value) * min(tuned_tokens, tasks.MAX_PARTIALS_SCALE)


def _prefill_block_m(cache: KVCache, gqa_group: int) -> int:
    """Return the number of rows in a prefill's query tile."""
    if _use_hopper_kernel(cache, gqa_group):
        return 128
    itemsize = max(cache.keys.itemsize, 2)
    _, padded_dim = _kv_tile_shape(cache)
    block_m = min(16384 // (padded_dim * itemsize), 64 if itemsize == 2 else 32)
    if device.properties().capability == 90 and cache.keys.itemsize == 2 and padded_dim == 256:
        block_m = 128  # Hopper's fast WGMMA instructions take 64 rows or more, and it has the shared memory for them.
    if padded_dim == 512:
        block_m = 32 if cache.keys.itemsize == 2 else 16  # the most whose accumulator stays in registers
    return max(block_m, next_power_of_2(gqa_group))
