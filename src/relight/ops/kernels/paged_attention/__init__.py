"""Paged attention.

`tasks` and `prefix_tasks` plan a step, and `online_softmax` fixes the arithmetic. `general` and `general_prefix` are
the kernels for every GPU, which go through their keys in `tile_loop`, and `split_kv` merges what several programs have
computed. `hopper` has faster kernels for compute capability 9.0.

The query heads that share a KV head are a GQA group. A query tile has `BLOCK_M` rows, one for each token and head of a
group, and a KV tile has `TILE_SIZE` keys from one cache block.

Both kernels support a sliding window, a soft cap, ALiBi and sinks. A sink joins the softmax once, after the last
partition is merged. An FP8 cache always takes the general kernel.

Steps with shared prefixes have CUDA graphs of their own, so other steps launch nothing for them. Prefills, draft heads,
layers with a window, and layers whose query tile holds a single token's heads read their keys for each sequence.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from relight.ops.kernels import device
from relight.ops.kernels.fp8 import for_kernels
from relight.ops.kernels.paged_attention import general, general_prefix, prefix_tasks, split_kv, tasks
from relight.ops.kernels.paged_attention.online_softmax import LOG2_E, NO_FP_FUSION
from relight.ops.kernels.pdl import pdl_options
from relight.ops.kernels.sizes import cdiv, next_power_of_2
from relight.ops.layout import AttentionMetadata, KVCache, PlanWords, SharedPrefix
from relight.ops.settings import Scoring

EXTRA_PROGRAMS_PER_SM = 6  # beyond one program for each task and KV head; they take the partitions of split tasks
MAX_DECODE_REGISTERS = 168  # per thread, so that an SM holds three programs
MERGE_PROGRAMS_PER_SM = 8
MERGE_REGISTERS = 128  # Without a number, ptxas takes the fewest, and loads one partial state after another.


def min_saved_keys(num_heads: int, cache: KVCache) -> float:
    """Return how many reads of a key a step's shared prefixes must save, for planning with them to pay."""
    _, num_kv_heads, _, head_dim = cache.keys.shape
    if _prefix_capacity(cache, num_heads).tokens_per_task == 1:  # as when all of Falcon's 71 heads share one KV head
        return math.inf
    return prefix_tasks.MIN_SAVED_ELEMENTS / (num_kv_heads * head_dim)


def plan_attention(
    table_rows: NDArray[np.int64],
    query_lens: NDArray[np.int64],
    seq_lens: NDArray[np.int64],
    num_heads: int,
    cache: KVCache,
    tuned_tokens: int = 1,
    prefixes: Sequence[SharedPrefix] | None = None,
) -> NDArray[np.int32]:
    """Build a step's task table on the host, once for all layers."""
    num_kv_heads = cache.keys.shape[1]
    gqa_group = num_heads // num_kv_heads
    shared = None
    if prefixes is not None:
        decodes = slice(np.count_nonzero(query_lens <= tasks.DECODE_TOKENS))
        capacity = _prefix_capacity(cache, num_heads)
        shared = prefix_tasks.plan(prefixes, table_rows[decodes], query_lens[decodes], seq_lens[decodes], capacity)
    table = tasks.plan(
        table_rows=table_rows,
        query_lens=query_lens,
        seq_lens=seq_lens,
        num_kv_heads=num_kv_heads,
        padded_dim=_kv_tile_shape(cache)[1],
        max_decode_tokens=_decode_block_m(cache, gqa_group, tuned_tokens) // gqa_group,
        max_prefill_tokens=_prefill_block_m(cache, gqa_group) // gqa_group,
        max_partials=_max_partials(tuned_tokens),
        shared_lens=shared.shared_lens if shared else None,
        merges_apart=_merges_apart(cache, tuned_tokens),
    )
    return shared.append_to(table) if shared else table


def find_attention_lengths(plan: NDArray[np.int32], cache: KVCache) -> PlanWords:
    """Find the decode tasks' lengths in a task table, and the positions of the prefix tasks' members.

    A partition that a shorter sequence lacks is simply empty.
    """
    firsts = (1 + np.arange(plan[0])) * (tasks.NUM_FIELDS.value + cache.keys.shape[1])
    members = prefix_tasks.find_positions(plan)
    return PlanWords(np.append(firsts + tasks.SEQ_LEN, members.indices), np.append(plan[firsts], members.tokens))


def attention(q: Tensor, cache: KVCache, metadata: AttentionMetadata, scoring: Scoring) -> Tensor:
    """Compute attention over the paged cache, with a launch each for shared prefixes, decodes and prefills."""
    num_tokens, num_heads, head_dim = q.shape
    _, num_kv_heads, block_size, _ = cache.keys.shape
    gqa_group = num_heads // num_kv_heads
    tile_size, padded_dim = _kv_tile_shape(cache)
    gpu = device.properties()
    out = q.new_empty(q.shape)
    options = NO_FP_FUSION | pdl_options()
    merges_apart = _merges_apart(cache, metadata.tuned_tokens)
    # Both kernels take these after the queries, keys and values.
    common_arguments = (
        metadata.block_table, metadata.plan, out,
        scoring.scale * LOG2_E.value, scoring.window, scoring.cap, scoring.slopes, scoring.sinks,
        metadata.block_table.stride(0), num_kv_heads, gqa_group, head_dim, block_size,
    )  # fmt: skip

    def launch_general(num_tasks: int, block_m: int, partials: Tensor | None, max_registers: int | None) -> None:
        num_programs = (num_tasks + cdiv(EXTRA_PROGRAMS_PER_SM * gpu.num_sms, num_kv_heads)) * num_kv_heads
        prefix_states = None if partials is None else metadata.prefix_states
        general.paged_attention_kernel[(num_programs,)](
            q, for_kernels(cache.keys), for_kernels(cache.values), *common_arguments,
            tile_size, padded_dim, block_m, scoring.cache_scales, partials, prefix_states,
            scoring.hides_first_key, scoring.bidirectional_tokens, partials is not None and merges_apart,
            **_general_options(block_m, max_registers), **options,
        )  # fmt: skip

    if metadata.prefix_states is not None:
        _attend_to_prefixes(q, cache, metadata, scoring)
    if metadata.num_decodes:
        partial_size = head_dim + split_kv.PARTIAL_EXTRA.value
        partials = q.new_empty(_max_partials(metadata.tuned_tokens), num_heads, partial_size, dtype=torch.float32)
        block_m = _decode_block_m(cache, gqa_group, metadata.tuned_tokens)
        would_spill = padded_dim > 256 or block_m > _decode_block_m(cache, gqa_group, 1)
        launch_general(metadata.num_decodes, block_m, partials, None if would_spill else MAX_DECODE_REGISTERS)
        if merges_apart:
            num_blocks = cdiv(gqa_group * head_dim, split_kv.MERGED_OUTPUTS.value)
            max_lanes = cdiv(MERGE_PROGRAMS_PER_SM * gpu.num_sms, num_kv_heads * num_blocks)
            split_kv.merge_kernel[num_kv_heads, num_blocks, min(num_tokens, max_lanes)](
                metadata.plan, partials, out, scoring.cache_scales, scoring.sinks,
                num_kv_heads, gqa_group, head_dim, maxnreg=MERGE_REGISTERS, **options,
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


def _attend_to_prefixes(q: Tensor, cache: KVCache, metadata: AttentionMetadata, scoring: Scoring) -> None:
    """Run the prefix tasks, which fill `metadata.prefix_states`. They take a prefill's tiles."""
    assert not any((scoring.window, scoring.hides_first_key, scoring.bidirectional_tokens)), "these share no prefix"
    _, num_heads, head_dim = q.shape
    _, num_kv_heads, block_size, _ = cache.keys.shape
    gqa_group = num_heads // num_kv_heads
    tile_size, padded_dim = _kv_tile_shape(cache)
    grid = (_prefix_capacity(cache, num_heads).num_lanes * num_kv_heads,)
    options = NO_FP_FUSION | pdl_options()
    common_arguments = (
        metadata.block_table, metadata.plan, metadata.prefix_states, scoring.scale * LOG2_E.value, scoring.cap,
        scoring.slopes, metadata.block_table.stride(0), num_kv_heads, gqa_group, head_dim, block_size,
    )  # fmt: skip
    if _use_hopper_kernel(cache, gqa_group):
        from relight.ops.kernels.paged_attention import hopper

        keys, values = (hopper.cache_descriptor(part, tile_size, padded_dim) for part in cache)
        hopper.hopper_prefix_kernel[grid](q, keys, values, *common_arguments, **options)
    else:
        block_m = _prefill_block_m(cache, gqa_group)
        general_prefix.prefix_kernel[grid](
            q, for_kernels(cache.keys), for_kernels(cache.values), *common_arguments,
            tile_size, padded_dim, block_m, scoring.cache_scales, **_general_options(block_m, None), **options,
        )  # fmt: skip


def _general_options(block_m: int, max_registers: int | None) -> dict[str, int | None]:
    """Return the launch options of a kernel that uses `tile_loop`."""
    # Five stages keep two KV tiles in flight, since each first needs its block id. An L40 has room for one tile.
    num_stages = 5 if device.properties().shared_memory_per_sm > 150_000 else 3
    if block_m > 64:  # as when all of Falcon's 71 heads share one KV head
        return {"num_warps": 8, "num_stages": num_stages, "maxnreg": None}
    return {"num_warps": 4, "num_stages": num_stages, "maxnreg": max_registers}


def _prefix_capacity(cache: KVCache, num_heads: int) -> prefix_tasks.Capacity:
    num_kv_heads = cache.keys.shape[1]
    gqa_group = num_heads // num_kv_heads
    block_m, (_, padded_dim) = _prefill_block_m(cache, gqa_group), _kv_tile_shape(cache)
    programs_per_sm = 1 if block_m > 64 else 2  # as many as its registers hold
    return prefix_tasks.Capacity(
        tokens_per_task=block_m // gqa_group,
        num_lanes=max(programs_per_sm * device.properties().num_sms // num_kv_heads, 1),
        num_states=prefix_tasks.PREFIX_STATE_FLOATS // (num_heads * (padded_dim + prefix_tasks.STATE_EXTRA.value)),
        padded_dim=padded_dim,
    )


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
    return fits and device.runs_gluon()


def _decode_block_m(cache: KVCache, gqa_group: int, tuned_tokens: int) -> int:
    """Return the number of rows in a decode's query tile. Each further tile of a sequence reads its keys again.

    On an H100, 64 rows are quicker than 32. With larger heads, either is slower than reading the keys again.
    """
    fits_wide = cache.keys.itemsize <= 2 and cache.keys.shape[3] <= 128 and tuned_tokens > 1
    return max(next_power_of_2(gqa_group), 64 if fits_wide and gqa_group * tuned_tokens > 16 else 16)


def _merges_apart(cache: KVCache, tuned_tokens: int) -> bool:
    """Tell whether partial states are merged by a kernel of their own.

    Otherwise the program that finishes a split task merges them alone, which is slow for several tokens or wide heads.
    """
    return tuned_tokens > 1 or cache.keys.shape[3] > 128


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
