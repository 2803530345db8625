"""The kernel for decodes, in which one program takes one value head of a sequence from its inputs to its output."""

import triton
import triton.language as tl

from relight.ops.kernels.pdl import pdl_launch_dependents, pdl_wait, prefetch_l2
from relight.ops.kernels.recurrent.interval import (
    convolve,
    gated_norm,
    l2_norm,
    load_window,
    next_state,
    read_out,
    solve,
)
from relight.ops.kernels.recurrent.plan import NUM_SEQUENCES, NUM_STAGED, Run, read_run, state_to_write
from relight.ops.kernels.recurrent.records import (
    FIRST_VALUE,
    INTERVAL,
    KEY,
    QUERY,
    VARYING,
    Cache,
    Inputs,
    load_gates,
    load_matrix,
    matrix_rows,
    step_tokens,
    store_history,
    store_matrix,
)


@triton.jit
def _prefetch_state(cache: Cache, run: Run, head: tl.tensor, S: tl.constexpr, USE_PDL: tl.constexpr) -> None:
    if USE_PDL:
        rows = matrix_rows(cache, run.state, head, tl.arange(0, S.dim), S)
        prefetch_l2(rows[:, None] + 16 * tl.arange(0, S.dim // 16)[None, :])


@triton.jit(do_not_specialize=VARYING)
def fused_kernel(
    plan: tl.tensor,
    segments: tl.tensor,
    page_table: tl.tensor,
    table_stride: int,
    num_pages: int,
    first_state_segment: int,
    first_tail_segment: int,
    qkv: tl.tensor,
    b: tl.tensor,
    a: tl.tensor,
    qkv_stride: int,
    b_stride: int,
    a_stride: int,
    conv: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    z: tl.tensor,
    z_stride: int,
    norm: tl.tensor,
    eps: float,
    out: tl.tensor,
    carried: tl.tensor,  # [programs, dim, dim], float32
    S: tl.constexpr,
    BLOCK_V: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Compute the sequences that are not staged.

    Most have one interval. The others carry their state from one to the next in memory, since keeping it in registers
    would leave room for fewer programs.
    """
    HEADS: tl.constexpr = S.key_heads * S.values_per_key
    NUM_BLOCKS: tl.constexpr = S.dim // BLOCK_V
    pdl_launch_dependents(USE_PDL)
    cache = Cache(segments, page_table, table_stride, num_pages, first_state_segment, first_tail_segment)
    inputs = Inputs(qkv, b, a, qkv_stride, b_stride, a_stride)
    first_task = tl.load(plan + NUM_STAGED) * HEADS + tl.program_id(0)
    num_tasks = tl.load(plan + NUM_SEQUENCES) * HEADS
    if first_task < num_tasks:
        _prefetch_state(cache, read_run(plan, first_task // HEADS), first_task % HEADS, S, USE_PDL)
    pdl_wait(USE_PDL)

    features = tl.arange(0, S.dim)
    for task in tl.range(first_task, num_tasks, tl.num_programs(0), disable_licm=True):
        run, head = read_run(plan, task // HEADS), task % HEADS
        key_head, value = head // S.values_per_key, FIRST_VALUE + head % S.values_per_key
        if task != first_task:
            _prefetch_state(cache, run, head, S, USE_PDL)
        for position in tl.range(run.state_position, run.end, INTERVAL, disable_licm=True):
            positions = position + tl.arange(0, INTERVAL)
            is_new = ((positions >= run.start) & (positions < run.end))[:, None]
            tokens, channels = step_tokens(run, positions)[:, None], head * S.dim + features[None, :]
            gates = tl.load(z + tokens * z_stride + channels, is_new, other=0.0)
            head_b, head_a = load_gates(inputs, cache, run, head, positions, S)
            query_window = load_window(inputs, cache, run, conv, key_head, QUERY, positions, S)
            key_window = load_window(inputs, cache, run, conv, key_head, KEY, positions, S)
            value_window = load_window(inputs, cache, run, conv, key_head, value, positions, S)
            queries, keys = l2_norm(convolve(query_window), S.dim**-0.5), l2_norm(convolve(key_window), 1.0)
            values = convolve(value_window)
            solved, scores, log_fade = solve(
                queries, keys, head_b, head_a, tl.load(a_log + head), tl.load(dt_bias + head)
            )

            handle, goes_on = state_to_write(run, position + INTERVAL), position + INTERVAL < run.end
            values = tl.reshape(values.to(tl.float32), [INTERVAL, NUM_BLOCKS, BLOCK_V])
            results = tl.full([INTERVAL, NUM_BLOCKS, BLOCK_V], 0.0, keys.dtype)
            for block in tl.range(NUM_BLOCKS, disable_licm=True):
                own, is_own = block * BLOCK_V + tl.arange(0, BLOCK_V), tl.arange(0, NUM_BLOCKS)[None, :, None] == block
                carried_rows = carried + (tl.program_id(0).to(tl.int64) * S.dim + own) * S.dim
                stored_rows = matrix_rows(cache, run.state, head, own, S)
                rows = tl.multiple_of(tl.where(position == run.state_position, stored_rows, carried_rows), 16)
                state = load_matrix(rows, position, S)
                own_values = tl.sum(tl.where(is_own, values, 0.0), 1)
                own_results, updates = read_out(state, queries, keys, own_values, solved, scores, log_fade)
                results = tl.where(is_own, own_results[:, None, :], results)
                if goes_on | (handle >= 0):
                    state = next_state(state, keys, updates, log_fade)
                    if goes_on:
                        tl.debug_barrier()  # Other threads read what this one writes, both before and afterwards.
                        store_matrix(carried_rows, state, S)
                        tl.debug_barrier()
                    if handle >= 0:
                        store_matrix(matrix_rows(cache, handle, head, own, S), state, S)

            normed = gated_norm(tl.reshape(results, [INTERVAL, S.dim]), gates, tl.load(norm + features), eps)
            tl.store(out + tokens * (HEADS * S.dim) + channels, normed, is_new)
            if (handle >= 0) & (value == FIRST_VALUE):
                store_history(inputs, cache, run, key_head, position + INTERVAL, handle, S)
