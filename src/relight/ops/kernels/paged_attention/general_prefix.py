"""The kernel for shared prefixes on every GPU, and how a decode goes on from the states that a prefix kernel left."""

import triton
import triton.language as tl

from relight.ops.kernels.paged_attention.online_softmax import (
    INITIAL_MAX,
    LOG2_E,
    State,
    merge_states,
    ordered_row_sum,
    partition_end,
)
from relight.ops.kernels.paged_attention.prefix_tasks import (
    MERGED_FLOATS,
    ROW_MAX,
    ROW_SUM,
    read_lane,
    read_members,
    read_prefix_task,
    state_pointers,
)
from relight.ops.kernels.paged_attention.tile_loop import attend, empty_state, to_compute_dtype
from relight.ops.kernels.pdl import pdl_launch_dependents, pdl_wait


@triton.jit(do_not_specialize=["block_table_stride"])
def prefix_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    block_table: tl.tensor,
    tasks: tl.tensor,
    states: tl.tensor,
    scale: float,  # the softmax scale times log2(e)
    SOFTCAP: tl.constexpr,
    alibi_slopes: tl.tensor | None,
    block_table_stride: int,
    NUM_KV_HEADS: tl.constexpr,
    GQA_GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    cache_scales: tl.tensor | None,
    USE_PDL: tl.constexpr,
) -> None:
    """Run the prefix tasks, with one program for each lane and KV head."""
    pdl_launch_dependents(USE_PDL)
    NUM_HEADS: tl.constexpr = NUM_KV_HEADS * GQA_GROUP
    kv_head = tl.program_id(0) % NUM_KV_HEADS
    offs_m = tl.arange(0, BLOCK_M)[:, None]
    offs_d = tl.arange(0, PADDED_DIM)[None, :]
    heads = kv_head * GQA_GROUP + offs_m % GQA_GROUP
    if cache_scales is not None:
        scale *= tl.load(cache_scales)
    slopes = alibi_slopes
    if alibi_slopes is not None:
        slopes = tl.load(alibi_slopes + heads) * (LOG2_E / scale)
    first_task, end_task = read_lane(tasks, tl.program_id(0) // NUM_KV_HEADS)
    pdl_wait(USE_PDL)
    for task_id in range(first_task, end_task):
        members, num_members, table_row, kv_start, kv_end, index, is_open = read_prefix_task(tasks, task_id)
        tokens, positions, first_states = read_members(members, num_members, offs_m, GQA_GROUP)
        q = tl.load(queries + (tokens * NUM_HEADS + heads) * HEAD_DIM + offs_d, offs_d < HEAD_DIM, other=0.0)
        merged, state = attend(
            to_compute_dtype(q, keys.dtype.element_ty), positions, slopes,
            empty_state(BLOCK_M, 1, PADDED_DIM), empty_state(BLOCK_M, TILE_SIZE // 2, PADDED_DIM),
            partition_end(kv_start, PADDED_DIM), kv_start, kv_end, kv_end, keys, values,
            block_table + table_row * block_table_stride, kv_head,
            scale, 0, SOFTCAP, NUM_KV_HEADS, HEAD_DIM, BLOCK_SIZE, TILE_SIZE,
            HIDES_FIRST_KEY=False, BIDIRECTIONAL=False,
        )  # fmt: skip
        row_max, partial_sums, acc = state
        row_max, row_sum, acc = merge_states(merged, (row_max, ordered_row_sum(partial_sums), acc))
        pointers = state_pointers(states, first_states + index, heads, NUM_HEADS, PADDED_DIM)
        mask = offs_m < num_members * GQA_GROUP
        tl.store(pointers + offs_d, acc, mask)
        tl.store(pointers + PADDED_DIM + ROW_MAX, row_max, mask)
        tl.store(pointers + PADDED_DIM + ROW_SUM, row_sum, mask)
        if is_open:
            tl.store(pointers + PADDED_DIM + tl.arange(0, TILE_SIZE // 2)[None, :], partial_sums, mask)


@triton.jit
def _load_prefix_state(pointers: tl.tensor, num_rows: tl.tensor, PADDED_DIM: tl.constexpr) -> "State":
    """Load the first rows' states without their partial sums. The other rows get the state before any key."""
    mask = tl.arange(0, pointers.shape[0])[:, None] < num_rows
    row_max = tl.load(pointers + PADDED_DIM + ROW_MAX, mask, other=INITIAL_MAX)
    row_sum = tl.load(pointers + PADDED_DIM + ROW_SUM, mask, other=0.0)
    return row_max, row_sum, tl.load(pointers + tl.arange(0, PADDED_DIM)[None, :], mask, other=0.0)


@triton.jit
def resume_after_prefix(
    pointers: tl.tensor,  # [BLOCK_M, 1], at each row's first state
    num_rows: tl.tensor,
    num_closed: tl.tensor,
    is_open: tl.tensor,
    NUM_HEADS: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> tuple["State", "State"]:
    """Return `merged` and `state` as `attend` would have left them at the end of a shared prefix."""
    BLOCK_M: tl.constexpr = pointers.shape[0]
    UNROLL: tl.constexpr = max(MERGED_FLOATS // (BLOCK_M * PADDED_DIM), 1)
    merged = empty_state(BLOCK_M, 1, PADDED_DIM)
    for first in tl.range(0, num_closed, UNROLL, num_stages=1):
        for i in tl.static_range(UNROLL):  # so that several states' loads are in flight together
            closed = state_pointers(pointers, first + i, 0, NUM_HEADS, PADDED_DIM)
            state = _load_prefix_state(closed, tl.where(first + i < num_closed, num_rows, 0), PADDED_DIM)
            merged = merge_states(merged, state)
    last = state_pointers(pointers, num_closed, 0, NUM_HEADS, PADDED_DIM)
    row_max, _row_sum, acc = _load_prefix_state(last, is_open * num_rows, PADDED_DIM)
    mask = tl.arange(0, BLOCK_M)[:, None] < is_open * num_rows
    partial_sums = tl.load(last + PADDED_DIM + tl.arange(0, TILE_SIZE // 2)[None, :], mask, other=0.0)
    return merged, (row_max, partial_sums, acc)
