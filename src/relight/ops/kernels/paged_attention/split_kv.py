"""Merges the partial states that the partitions of a split decode task leave, and stores the output."""

import triton
import triton.language as tl

from relight.ops.kernels.paged_attention.online_softmax import INITIAL_MAX, State, add_sink, merge_states, normalize
from relight.ops.kernels.paged_attention.tasks import NUM_DECODE_TOKENS, NUM_FIELDS
from relight.ops.kernels.pdl import pdl_launch_dependents, pdl_wait

PARTIAL_EXTRA = tl.constexpr(16)  # floats after a partial state's `acc`: `row_max`, `row_sum` and padding for alignment
MERGED_OUTPUTS = tl.constexpr(512)  # by one program of `merge_kernel`
SEARCHED_TASKS = tl.constexpr(256)  # at a time, for a token's own


@triton.jit
def partial_pointers(
    partials: tl.tensor, index: tl.tensor, heads: tl.tensor, NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    """Return the address of the partial state `index` of each of `heads`."""
    return partials + (index * NUM_HEADS + heads) * (HEAD_DIM + PARTIAL_EXTRA)


@triton.jit
def final_output(state: "State", cache_scales: tl.tensor | None) -> tl.tensor:
    """Normalize a final state, and apply the values' scale if the cache has one."""
    return normalize(state) if cache_scales is None else normalize(state) * tl.load(cache_scales + 1)


@triton.jit
def merge_partials(
    partials: tl.tensor,
    first_partial: tl.tensor,
    num_partitions: tl.tensor,
    kv_head: tl.tensor,
    out: tl.tensor,  # at the first head of the GQA group
    offsets: tl.tensor,  # of the outputs to merge, within that group
    cache_scales: tl.tensor | None,
    sinks: tl.tensor | None,
    NUM_KV_HEADS: tl.constexpr,
    GQA_GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    """Merge one token's partial states in order, and store some outputs of one GQA group."""
    NUM_HEADS: tl.constexpr = NUM_KV_HEADS * GQA_GROUP
    NUM_OUTPUTS: tl.constexpr = GQA_GROUP * HEAD_DIM
    heads, zeros = kv_head * GQA_GROUP + offsets // HEAD_DIM, tl.zeros(offsets.shape, tl.float32)
    merged = tl.full(offsets.shape, INITIAL_MAX, tl.float32), zeros, zeros
    for partition in tl.range(0, num_partitions, 8, num_stages=1):
        for i in tl.static_range(8):  # unrolled, so that eight partitions' loads are in flight together
            partial = partial_pointers(partials, first_partial + partition + i, heads, NUM_HEADS, HEAD_DIM)
            mask = offsets < tl.where(partition + i < num_partitions, NUM_OUTPUTS, 0)
            row_max = tl.load(partial + HEAD_DIM, mask, other=INITIAL_MAX)
            row_sum = tl.load(partial + HEAD_DIM + 1, mask, other=0.0)
            acc = tl.load(partial + offsets % HEAD_DIM, mask, other=0.0)
            merged = merge_states(merged, (row_max, row_sum, acc))
    merged = add_sink(merged, sinks, kv_head * GQA_GROUP + offsets // HEAD_DIM % GQA_GROUP)
    tl.store(out + offsets, final_output(merged, cache_scales), offsets < NUM_OUTPUTS)


@triton.jit
def _find_partials(tasks: tl.tensor, token: tl.tensor, NUM_KV_HEADS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the index of a decode token's first partial state, and how many it has: none, if its task is not split."""
    first_partial, num_partitions, num_tasks = 0, 0, tl.load(tasks)
    for first_task in range(0, num_tasks, SEARCHED_TASKS):
        task_ids = first_task + tl.arange(0, SEARCHED_TASKS)
        fields, exists = tasks + (1 + task_ids) * (NUM_FIELDS + NUM_KV_HEADS), task_ids < num_tasks
        offsets, counts = token - tl.load(fields, exists, other=0), tl.load(fields + 4, exists, other=0)
        is_own = (offsets >= 0) & (offsets < tl.load(fields + 1, exists, other=0))
        firsts = tl.load(fields + 5, exists, other=0) + offsets * counts
        num_partitions = tl.maximum(num_partitions, tl.max(tl.where(is_own, counts, 0)))
        first_partial = tl.maximum(first_partial, tl.max(tl.where(is_own, firsts, 0)))
    return first_partial, num_partitions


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
    """Merge the partial states of the tokens whose tasks are split. A program keeps to some outputs of one KV head."""
    pdl_launch_dependents(USE_PDL)
    kv_head, offsets = tl.program_id(0), tl.program_id(1) * MERGED_OUTPUTS + tl.arange(0, MERGED_OUTPUTS)
    for token in range(tl.program_id(2), tl.load(tasks + NUM_DECODE_TOKENS), tl.num_programs(2)):
        first_partial, num_partitions = _find_partials(tasks, token, NUM_KV_HEADS)
        pdl_wait(USE_PDL)
        if num_partitions > 0:
            token_out = out + (tl.cast(token, tl.int64) * NUM_KV_HEADS + kv_head) * GQA_GROUP * HEAD_DIM
            merge_partials(
                partials, first_partial, num_partitions, kv_head, token_out, offsets,
                cache_scales, sinks, NUM_KV_HEADS, GQA_GROUP, HEAD_DIM,
            )  # fmt: skip
    if tl.program_id(2) == 0:  # PDL needs one program to wait, even if there is no token.
        pdl_wait(USE_PDL)
