"""The attention kernel for every GPU and dtype. Decodes run with a small `BLOCK_M`, and prefills with a large one."""

import triton
import triton.language as tl

from relight.ops.kernels.fp8 import upcast_pairs
from relight.ops.kernels.paged_attention.online_softmax import (
    INITIAL_MAX,
    LOG2_E,
    State,
    add_halves,
    add_sink,
    apply_softcap_and_alibi,
    boundary_after,
    causal_mask,
    merge_states,
    normalize,
    ordered_row_sum,
    partition_end,
    softmax_step,
    window_start,
)
from relight.ops.kernels.paged_attention.tasks import NUM_FIELDS, read_task
from relight.ops.kernels.pdl import pdl_launch_dependents, pdl_wait, prefetch_l2

PARTIAL_EXTRA = tl.constexpr(16)  # floats after a partial state's `acc`: `row_max`, `row_sum` and padding for alignment
PREFETCH_TILES = tl.constexpr(400)  # in all; about one for each program that an H100 holds at once
SEARCHED_TASKS = tl.constexpr(256)  # at a time, for a token's own


@triton.jit
def _empty_state(BLOCK_M: tl.constexpr, NUM_SUMS: tl.constexpr, DIM: tl.constexpr) -> "State":
    """Return the softmax state before any key, with `NUM_SUMS` partial sums for each query."""
    row_max = tl.full([BLOCK_M, 1], INITIAL_MAX, tl.float32)
    return row_max, tl.zeros([BLOCK_M, NUM_SUMS], tl.float32), tl.zeros([BLOCK_M, DIM], tl.float32)


@triton.jit
def _kv_tile_offset(
    block_ids: tl.tensor,
    kv_head: tl.tensor,
    start: int,
    NUM_KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """Return the offset in the cache of the KV tile that begins at key `start`."""
    block_id = tl.load(block_ids + start // BLOCK_SIZE).to(tl.int64)
    return ((block_id * NUM_KV_HEADS + kv_head) * BLOCK_SIZE + start % BLOCK_SIZE) * HEAD_DIM


@triton.jit
def _load_kv_tile(tile: tl.tensor, mask_n: tl.tensor, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr) -> tl.tensor:
    """Load a tile of keys or values. FP8 values are loaded in pairs as int16, which the GPU can transpose."""
    PAIRED: tl.constexpr = tile.dtype.element_ty.primitive_bitwidth == 8
    if PAIRED:
        tile = tile.to(tl.pointer_type(tl.int16))
    offs_n, offs_d = tl.arange(0, mask_n.shape[0])[:, None], tl.arange(0, PADDED_DIM >> PAIRED)[None, :]
    return tl.load(tile + (offs_n * (HEAD_DIM >> PAIRED) + offs_d), mask_n & (offs_d < HEAD_DIM >> PAIRED), other=0)


@triton.jit
def _dot_qk(q: tl.tensor, k: tl.tensor, CACHE_DTYPE: tl.constexpr) -> tl.tensor:
    """Return the unscaled scores `q @ k.T`, where `k` may hold FP8 pairs."""
    if k.dtype == tl.int16:
        even_q, odd_q = q.reshape(q.shape[0], k.shape[1], 2).split()
        even_k, odd_k = upcast_pairs(k, CACHE_DTYPE, q.dtype)
        scores = tl.dot(odd_q, odd_k.T, tl.dot(even_q, even_k.T, input_precision="ieee"), input_precision="ieee")
    else:
        scores = tl.dot(q, k.T, input_precision="ieee")
    return scores


@triton.jit
def _dot_pv(acc: tl.tensor, p: tl.tensor, v: tl.tensor, CACHE_DTYPE: tl.constexpr) -> tl.tensor:
    """Return `acc + p @ v`, where `v` may hold FP8 pairs.

    With pairs, `acc` has the even dimensions first, so that no thread has to pass its sums to another.
    """
    if v.dtype == tl.int16:
        even, odd = acc.reshape(acc.shape[0], 2, v.shape[1]).permute(0, 2, 1).split()
        even_v, odd_v = upcast_pairs(v, CACHE_DTYPE, p.dtype)
        even = tl.dot(p, even_v, even, input_precision="ieee")
        odd = tl.dot(p, odd_v, odd, input_precision="ieee")
        acc = tl.join(even, odd).permute(0, 2, 1).reshape(acc.shape)
    else:
        acc = tl.dot(p, v, acc, input_precision="ieee")
    return acc


@triton.jit
def _interleave(acc: tl.tensor) -> tl.tensor:
    """Restore the order of the dimensions of an accumulator that has the even ones first."""
    return acc.reshape(acc.shape[0], 2, acc.shape[1] // 2).permute(0, 2, 1).reshape(acc.shape)


@triton.jit
def _partial_pointers(
    partials: tl.tensor, index: tl.tensor, heads: tl.tensor, NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    """Return the address of the partial state `index` of each of `heads`."""
    return partials + (index * NUM_HEADS + heads) * (HEAD_DIM + PARTIAL_EXTRA)


@triton.jit
def _output(state: "State", cache_scales: tl.tensor | None) -> tl.tensor:
    """Normalize a final state, and apply the values' scale if the cache has one."""
    return normalize(state) if cache_scales is None else normalize(state) * tl.load(cache_scales + 1)


@triton.jit
def _merge_partials(
    partials: tl.tensor,
    first_partial: tl.tensor,
    num_partitions: tl.tensor,
    kv_head: tl.tensor,
    out: tl.tensor,  # at the first head of the GQA group
    cache_scales: tl.tensor | None,
    sinks: tl.tensor | None,
    NUM_KV_HEADS: tl.constexpr,
    GQA_GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    """Merge one token's partial states in order, and store the output of one GQA group."""
    NUM_HEADS: tl.constexpr = NUM_KV_HEADS * GQA_GROUP
    NUM_OUTPUTS: tl.constexpr = GQA_GROUP * HEAD_DIM
    BLOCK: tl.constexpr = min(triton.next_power_of_2(NUM_OUTPUTS), 1024)
    for start in tl.range(0, NUM_OUTPUTS, BLOCK, num_stages=1):
        offsets = start + tl.arange(0, BLOCK)
        merged = (
            tl.full([BLOCK], INITIAL_MAX, tl.float32),
            tl.zeros([BLOCK], tl.float32),
            tl.zeros([BLOCK], tl.float32),
        )
        for partition in tl.range(0, num_partitions, 8, num_stages=1):
            for i in tl.static_range(8):  # unrolled, so that eight partitions' loads are in flight together
                index = first_partial + partition + i
                heads = kv_head * GQA_GROUP + offsets // HEAD_DIM
                partial = _partial_pointers(partials, index, heads, NUM_HEADS, HEAD_DIM)
                mask = offsets < tl.where(partition + i < num_partitions, NUM_OUTPUTS, 0)
                row_max = tl.load(partial + HEAD_DIM, mask, other=INITIAL_MAX)
                row_sum = tl.load(partial + HEAD_DIM + 1, mask, other=0.0)
                acc = tl.load(partial + offsets % HEAD_DIM, mask, other=0.0)
                merged = merge_states(merged, (row_max, row_sum, acc))
        merged = add_sink(merged, sinks, kv_head * GQA_GROUP + offsets // HEAD_DIM % GQA_GROUP)
        tl.store(out + offsets, _output(merged, cache_scales), offsets < NUM_OUTPUTS)


@triton.jit
def _visible(
    keys: tl.tensor,  # [1, TILE_SIZE]: positions, relative to the tile's `start`
    queries: tl.tensor,  # [queries, 1], likewise
    start: tl.tensor,
    num_keys: tl.tensor,  # of the sequence
    WINDOW: tl.constexpr,
    HIDES_FIRST_KEY: tl.constexpr,
    BIDIRECTIONAL: tl.constexpr,
) -> tl.tensor:
    """Return which keys of a tile each query sees."""
    if BIDIRECTIONAL:
        mask = keys < num_keys - start
        if WINDOW:
            mask = mask & (tl.abs(queries - keys) < WINDOW)
    else:
        mask = causal_mask(keys, queries, WINDOW)
    if HIDES_FIRST_KEY:
        mask = mask & ((keys + start > 0) | (queries + start == 0))
    return mask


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
    Q_DTYPE: tl.constexpr = queries.dtype.element_ty
    # FP8 converts to float16 in one instruction, and to bfloat16 in three.
    COMPUTE_DTYPE: tl.constexpr = tl.float16 if Q_DTYPE.is_bf16() and not CACHE_DTYPE.is_bf16() else Q_DTYPE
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
        own_end = partition_end(kv_start)
        boundary = own_end
        kv_end = tl.where(num_partitions == 0, seq_len, tl.minimum(boundary, seq_len))
        if WINDOW:
            kv_start = tl.maximum(kv_start, window_start(seq_len - query_len, WINDOW, TILE_SIZE))
            boundary = boundary_after(kv_start)
        num_keys = seq_len
        if BIDIRECTIONAL_TOKENS:
            # A task may end before its sequence does. The last partition takes the keys between, without a boundary.
            last_token = first_token.to(tl.int32) + query_len - 1
            num_keys += BIDIRECTIONAL_TOKENS - 1 - last_token % BIDIRECTIONAL_TOKENS
            boundary = tl.where(partition == num_partitions - 1, num_keys, boundary)
            kv_end = tl.where(partition >= num_partitions - 1, num_keys, tl.minimum(own_end, num_keys))
        if USE_PDL:
            # While earlier kernels still run, the first programs prefetch up to four KV tiles each.
            prefetches = task_id * NUM_KV_HEADS < PREFETCH_TILES
            num_tiles = tl.where(prefetches, tl.minimum(tl.cdiv(PREFETCH_TILES, end_task * NUM_KV_HEADS), 4), 0)
            prefetch_end = tl.minimum(kv_start + num_tiles * TILE_SIZE, kv_end)
            for start in tl.range(kv_start, prefetch_end, TILE_SIZE, num_stages=1):
                prefetch_offsets = (
                    _kv_tile_offset(block_ids, kv_head, start, NUM_KV_HEADS, BLOCK_SIZE, HEAD_DIM) + offs_n * HEAD_DIM
                )
                prefetch_offsets += tl.minimum(tl.arange(0, max(PADDED_DIM // 32, 1)) * 32, HEAD_DIM - 1)[None, :]
                prefetch_l2(keys + prefetch_offsets)
                prefetch_l2(values + prefetch_offsets)
        pdl_wait(USE_PDL)
        q = tl.load(queries + q_start + q_offsets, q_mask, other=0.0)
        if q.dtype != COMPUTE_DTYPE:
            q = tl.clamp(q.to(tl.float32), -65504.0, 65504.0, tl.PropagateNan.ALL).to(COMPUTE_DTYPE)

        merged = _empty_state(BLOCK_M, 1, PADDED_DIM)
        row_max, partial_sums, acc = _empty_state(BLOCK_M, TILE_SIZE // 2, PADDED_DIM)
        for start in range(kv_start, kv_end, TILE_SIZE):
            tile_offset = _kv_tile_offset(block_ids, kv_head, start, NUM_KV_HEADS, BLOCK_SIZE, HEAD_DIM)
            k = _load_kv_tile(keys + tile_offset, offs_n < num_keys - start, HEAD_DIM, PADDED_DIM)
            v = _load_kv_tile(values + tile_offset, offs_n < num_keys - start, HEAD_DIM, PADDED_DIM)
            scores = _dot_qk(q, k, CACHE_DTYPE)
            key_positions = tl.arange(0, TILE_SIZE)[None, :]  # relative to `start`
            scores = apply_softcap_and_alibi(scores, key_positions, positions - start, scale, SOFTCAP, slopes)
            visible = _visible(
                key_positions, positions - start, start, num_keys, WINDOW, HIDES_FIRST_KEY, BIDIRECTIONAL_TOKENS > 0
            )
            scores = tl.where(visible, scores, float("-inf"))
            if start == boundary:
                merged = merge_states(merged, (row_max, ordered_row_sum(partial_sums), acc))
                boundary = partition_end(boundary)
                row_max, partial_sums, acc = _empty_state(BLOCK_M, TILE_SIZE // 2, PADDED_DIM)
            p, row_max, alpha = softmax_step(scores, row_max, scale)
            partial_sums = tl.fma(partial_sums, alpha, add_halves(p))
            acc = _dot_pv(acc * alpha, p.to(COMPUTE_DTYPE), v, CACHE_DTYPE)

        row_sum = ordered_row_sum(partial_sums)
        if CACHE_DTYPE.primitive_bitwidth == 8:
            acc = _interleave(acc)
            merged = merged[0], merged[1], _interleave(merged[2])
        if num_partitions == 0:
            out_pointers = out + q_start + q_offsets
            whole = merge_states(merged, (row_max, row_sum, acc))
            whole = add_sink(whole, sinks, kv_head * GQA_GROUP + offs_m % GQA_GROUP)
            tl.store(out_pointers, _output(whole, cache_scales), q_mask)
        elif partials is not None:
            index = first_partial + offs_m // GQA_GROUP * num_partitions + partition
            heads = kv_head * GQA_GROUP + offs_m % GQA_GROUP
            partial = _partial_pointers(partials, index, heads, NUM_KV_HEADS * GQA_GROUP, HEAD_DIM)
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
                        _merge_partials(
                            partials, first_partial + token * num_partitions, num_partitions, kv_head, token_out,
                            cache_scales, sinks, NUM_KV_HEADS, GQA_GROUP, HEAD_DIM,
                        )  # fmt: skip
    if tl.program_id(0) == 0:  # PDL needs one program to wait, even if there is no task.
        pdl_wait(USE_PDL)


@triton.jit
def merge_kernel(
    tasks: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,
    cache_scales: tl.tensor | None,
    sinks: tl.tensor | None,
    NUM_KV_HEADS: tl.constexpr,
    GQA_GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Merge the partial states of one KV head of one token, if that token's task is split."""
    pdl_launch_dependents(USE_PDL)
    kv_head, token, num_tasks = tl.program_id(0), tl.program_id(1), tl.load(tasks)
    num_partitions, first_partial = 0, 0
    for first_task in range(0, num_tasks, SEARCHED_TASKS):
        task_ids = first_task + tl.arange(0, SEARCHED_TASKS)
        fields, exists = tasks + (1 + task_ids) * (NUM_FIELDS + NUM_KV_HEADS), task_ids < num_tasks
        offsets, counts = token - tl.load(fields, exists, other=0), tl.load(fields + 4, exists, other=0)
        is_own = (offsets >= 0) & (offsets < tl.load(fields + 1, exists, other=0))
        firsts = tl.load(fields + 5, exists, other=0) + offsets * counts
        num_partitions = tl.maximum(num_partitions, tl.max(tl.where(is_own, counts, 0)))
        first_partial = tl.maximum(first_partial, tl.max(tl.where(is_own, firsts, 0)))
    pdl_wait(USE_PDL)
    if num_partitions > 0:
        token_out = out + (token.to(tl.int64) * NUM_KV_HEADS + kv_head) * GQA_GROUP * HEAD_DIM
        _merge_partials(
            partials, first_partial, num_partitions, kv_head, token_out,
            cache_scales, sinks, NUM_KV_HEADS, GQA_GROUP, HEAD_DIM,
        )  # fmt: skip
