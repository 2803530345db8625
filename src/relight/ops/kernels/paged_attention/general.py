"""The attention kernel for every GPU and dtype. Decodes run with a small `BLOCK_M`, and prefills with a large one."""

import triton
import triton.language as tl

from relight.ops.kernels.paged_attention.general_prefix import resume_after_prefix
from relight.ops.kernels.paged_attention.online_softmax import (
    LOG2_E,
    add_sink,
    boundary_after,
    merge_states,
    ordered_row_sum,
    partition_end,
    window_start,
)
from relight.ops.kernels.paged_attention.prefix_tasks import OWN_PREFETCH_TILES, read_decode_token, state_pointers
from relight.ops.kernels.paged_attention.split_kv import final_output, merge_partials, partial_pointers
from relight.ops.kernels.paged_attention.tasks import NUM_FIELDS, read_task
from relight.ops.kernels.paged_attention.tile_loop import (
    attend,
    empty_state,
    interleave,
    kv_tile_offset,
    to_compute_dtype,
)
from relight.ops.kernels.pdl import pdl_launch_dependents, pdl_wait, prefetch_l2

PREFETCH_TILES = tl.constexpr(400)  # in all; about one for each program that an H100 holds at once


@triton.jit(do_not_specialize=["block_table_stride"])
def paged_attention_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    block_table: tl.tensor,
    tasks: tl.tensor,
    out: tl.tensor,
    scale: float,  # the softmax scale times log2(e)
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    alibi_slopes: tl.tensor | None,
    sinks: tl.tensor | None,
    block_table_stride: int,
    NUM_KV_HEADS: tl.constexpr,
    GQA_GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    cache_scales: tl.tensor | None,
    partials: tl.tensor | None,  # [partial states, heads, HEAD_DIM + PARTIAL_EXTRA], float32
    prefix_states: tl.tensor | None,  # if the decodes go on from shared prefixes
    HIDES_FIRST_KEY: tl.constexpr,
    BIDIRECTIONAL_TOKENS: tl.constexpr,
    MERGES_APART: tl.constexpr,  # whether `merge_kernel` follows
    USE_PDL: tl.constexpr,
) -> None:
    """Run the table's decode tasks, or its prefill tasks if `partials` is None. Each program keeps to one KV head."""
    pdl_launch_dependents(USE_PDL)
    kv_head = tl.program_id(0) % NUM_KV_HEADS
    first_task, end_task = 0, tl.load(tasks)
    offs_m = tl.arange(0, BLOCK_M)[:, None]
    offs_n = tl.arange(0, TILE_SIZE)[:, None]
    offs_d = tl.arange(0, PADDED_DIM)[None, :]
    CACHE_DTYPE: tl.constexpr = keys.dtype.element_ty
    MERGE_BLOCK: tl.constexpr = min(triton.next_power_of_2(GQA_GROUP * HEAD_DIM), 1024)
    if cache_scales is not None:
        scale *= tl.load(cache_scales)
    slopes = alibi_slopes
    if alibi_slopes is not None:
        slopes = tl.load(alibi_slopes + kv_head * GQA_GROUP + offs_m % GQA_GROUP) * (LOG2_E / scale)
    if partials is None:
        first_task, end_task = end_task, end_task + tl.load(tasks + 1)
    for task_id in range(first_task + tl.program_id(0) // NUM_KV_HEADS, end_task, tl.num_programs(0) // NUM_KV_HEADS):
        task, first_token, query_len, seq_len, table_row = read_task(tasks, task_id, NUM_KV_HEADS)
        num_partitions, first_partial = tl.load(task + 4), tl.load(task + 5)
        partition, kv_start = tl.load(task + 6), tl.load(task + 7)
        block_ids = block_table + table_row * block_table_stride
        q_start = (first_token * NUM_KV_HEADS + kv_head) * GQA_GROUP * HEAD_DIM
        q_offsets = (offs_m // GQA_GROUP * NUM_KV_HEADS * GQA_GROUP + offs_m % GQA_GROUP) * HEAD_DIM + offs_d
        q_mask = (offs_m < query_len * GQA_GROUP) & (offs_d < HEAD_DIM)
        positions = tl.minimum(seq_len - query_len + offs_m // GQA_GROUP, seq_len - 1)
        own_end = partition_end(kv_start, PADDED_DIM)
        boundary = own_end
        kv_end = tl.where(num_partitions == 0, seq_len, tl.minimum(boundary, seq_len))
        if WINDOW:
            kv_start = tl.maximum(kv_start, window_start(seq_len - query_len, WINDOW, TILE_SIZE))
            boundary = boundary_after(kv_start, PADDED_DIM)
        num_keys = seq_len
        if BIDIRECTIONAL_TOKENS:
            # A task may end before its sequence does. The last partition takes the keys between, without a boundary.
            last_token = first_token.to(tl.int32) + query_len - 1
            num_keys += BIDIRECTIONAL_TOKENS - 1 - last_token % BIDIRECTIONAL_TOKENS
            boundary = tl.where(partition == num_partitions - 1, num_keys, boundary)
            kv_end = tl.where(partition >= num_partitions - 1, num_keys, tl.minimum(own_end, num_keys))
        if prefix_states is not None:
            shared_len, first_state, num_closed, is_open = read_decode_token(tasks, first_token)
            kv_start = tl.maximum(kv_start, shared_len)
            boundary = boundary_after(kv_start, PADDED_DIM)
        if USE_PDL:
            # While earlier kernels still run, the first programs prefetch up to four KV tiles each.
            prefetches = task_id * NUM_KV_HEADS < PREFETCH_TILES
            num_tiles = tl.where(prefetches, tl.minimum(tl.cdiv(PREFETCH_TILES, end_task * NUM_KV_HEADS), 4), 0)
            if prefix_states is not None:  # These would all wait for their states first, and leave the memory idle.
                num_tiles = tl.maximum(num_tiles, tl.minimum(OWN_PREFETCH_TILES, (kv_end - kv_start) // TILE_SIZE))
            prefetch_end = tl.minimum(kv_start + num_tiles * TILE_SIZE, kv_end)
            for start in tl.range(kv_start, prefetch_end, TILE_SIZE, num_stages=1):
                prefetch_offsets = (
                    kv_tile_offset(block_ids, kv_head, start, NUM_KV_HEADS, BLOCK_SIZE, HEAD_DIM) + offs_n * HEAD_DIM
                )
                prefetch_offsets += tl.minimum(tl.arange(0, max(PADDED_DIM // 32, 1)) * 32, HEAD_DIM - 1)[None, :]
                prefetch_l2(keys + prefetch_offsets)
                prefetch_l2(values + prefetch_offsets)
        pdl_wait(USE_PDL)
        q = to_compute_dtype(tl.load(queries + q_start + q_offsets, q_mask, other=0.0), CACHE_DTYPE)
        if prefix_states is None:
            merged, state = empty_state(BLOCK_M, 1, PADDED_DIM), empty_state(BLOCK_M, TILE_SIZE // 2, PADDED_DIM)
        else:
            first_states = first_state + offs_m // GQA_GROUP * (num_closed + is_open)
            row_heads = kv_head * GQA_GROUP + offs_m % GQA_GROUP
            pointers = state_pointers(prefix_states, first_states, row_heads, NUM_KV_HEADS * GQA_GROUP, PADDED_DIM)
            num_closed, is_open = tl.where(partition == 0, num_closed, 0), tl.where(partition == 0, is_open, 0)
            merged, state = resume_after_prefix(
                pointers, query_len * GQA_GROUP, num_closed, is_open, NUM_KV_HEADS * GQA_GROUP, TILE_SIZE, PADDED_DIM
            )
        merged, state = attend(
            q, positions, slopes, merged, state, boundary, kv_start, kv_end, num_keys, keys, values, block_ids, kv_head,
            scale, WINDOW, SOFTCAP, NUM_KV_HEADS, HEAD_DIM, BLOCK_SIZE, TILE_SIZE,
            HIDES_FIRST_KEY, BIDIRECTIONAL_TOKENS > 0,
        )  # fmt: skip

        row_max, partial_sums, acc = state
        row_sum = ordered_row_sum(partial_sums)
        if CACHE_DTYPE.primitive_bitwidth == 8:
            acc = interleave(acc)
            merged = merged[0], merged[1], interleave(merged[2])
        if num_partitions == 0:
            out_pointers = out + q_start + q_offsets
            whole = merge_states(merged, (row_max, row_sum, acc))
            whole = add_sink(whole, sinks, kv_head * GQA_GROUP + offs_m % GQA_GROUP)
            tl.store(out_pointers, final_output(whole, cache_scales), q_mask)
        elif partials is not None:
            if prefix_states is not None:  # The first partition's state covers the prefix too.
                row_max, row_sum, acc = merge_states(merged, (row_max, row_sum, acc))
            index = first_partial + offs_m // GQA_GROUP * num_partitions + partition
            heads = kv_head * GQA_GROUP + offs_m % GQA_GROUP
            partial = partial_pointers(partials, index, heads, NUM_KV_HEADS * GQA_GROUP, HEAD_DIM)
            tl.store(partial + offs_d, acc, q_mask)
            tl.store(partial + HEAD_DIM, row_max, offs_m < query_len * GQA_GROUP)
            tl.store(partial + HEAD_DIM + 1, row_sum, offs_m < query_len * GQA_GROUP)
            if not MERGES_APART:
                tl.debug_barrier()
                # The last partition to finish merges them all. The counter belongs to the first partition's task,
                # and is not reset between layers.
                counter = task - partition * (NUM_FIELDS + NUM_KV_HEADS) + NUM_FIELDS + kv_head
                if tl.atomic_add(counter, 1) % num_partitions == num_partitions - 1:
                    for token in tl.range(query_len, num_stages=1):
                        token_out = out + q_start + token * NUM_KV_HEADS * GQA_GROUP * HEAD_DIM
                        for start in tl.range(0, GQA_GROUP * HEAD_DIM, MERGE_BLOCK, num_stages=1):
                            merge_partials(
                                partials, first_partial + token * num_partitions, num_partitions, kv_head, token_out,
                                start + tl.arange(0, MERGE_BLOCK), cache_scales, sinks,
                                NUM_KV_HEADS, GQA_GROUP, HEAD_DIM,
                            )  # fmt: skip
    if tl.program_id(0) == 0:  # PDL needs one program to wait, even if there is no task.
        pdl_wait(USE_PDL)
