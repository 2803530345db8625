"""The kernel for decodes, in which one program takes some value heads of a sequence from its inputs to its results."""

import triton
import triton.language as tl

from relight.ops.kernels.pdl import pdl_launch_dependents, pdl_wait, prefetch_l2
from relight.ops.kernels.recurrent.interval import (
    convolve,
    load_window,
    next_state,
    queries_and_keys,
    read_out,
    solve,
)
from relight.ops.kernels.recurrent.plan import NUM_SEQUENCES, NUM_STAGED, Run, read_run, state_to_write
from relight.ops.kernels.recurrent.records import (
    FIRST_VALUE,
    INTERVAL,
    VARYING,
    Cache,
    Extent,
    Inputs,
    find_matrix,
    find_source,
    load_gates,
    load_matrix,
    matrix_rows,
    store_history,
    store_matrix,
    store_results,
)


@triton.jit
def _read_task(
    plan: tl.tensor, task: tl.tensor, task_heads: int, TASK_ROWS: tl.constexpr, S: tl.constexpr
) -> tuple[Run, int, int]:
    """Return a task's sequence, its first value head, and its first row of a matrix."""
    HEADS: tl.constexpr = S.key_heads * S.values_per_key
    SPLITS: tl.constexpr = S.dim // TASK_ROWS
    head = task // SPLITS * task_heads
    return read_run(plan, head // HEADS), head % HEADS, task % SPLITS * TASK_ROWS


@triton.jit
def _prefetch(matrix: Extent, rows: tl.tensor, S: tl.constexpr) -> None:
    prefetch_l2(matrix_rows(matrix, rows, S)[:, None] + 16 * tl.arange(0, S.dim // 16)[None, :])


@triton.jit(do_not_specialize=[*VARYING, "task_heads"])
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
    out: tl.tensor,
    carried: tl.tensor,  # [programs, task_heads, dim, dim], float32
    task_heads: int,  # one value head, or all of a key head
    S: tl.constexpr,
    TASK_ROWS: tl.constexpr,  # of a matrix
    BLOCK_V: tl.constexpr,  # the rows of a matrix that it holds at once
    USE_PDL: tl.constexpr,
) -> None:
    """Compute the sequences that are not staged.

    Most have one interval. The others carry their state from one to the next in memory, since keeping it in registers
    would leave room for fewer programs.
    """
    NUM_BLOCKS: tl.constexpr = TASK_ROWS // BLOCK_V
    pdl_launch_dependents(USE_PDL)
    if S.dim > TASK_ROWS:
        task_heads = 1  # as it always is for part of a matrix; the constant spares a loop
    tasks_per_sequence = S.key_heads * S.values_per_key // task_heads * (S.dim // TASK_ROWS)
    cache = Cache(segments, page_table, table_stride, num_pages, first_state_segment, first_tail_segment)
    inputs = Inputs(qkv, b, a, qkv_stride, b_stride, a_stride)
    first_task = tl.load(plan + NUM_STAGED) * tasks_per_sequence + tl.program_id(0)
    num_tasks = tl.load(plan + NUM_SEQUENCES) * tasks_per_sequence
    if USE_PDL and first_task < num_tasks:
        run, first_head, first_row = _read_task(plan, first_task, task_heads, TASK_ROWS, S)
        _prefetch(find_matrix(cache, run.state, first_head, S), first_row + tl.arange(0, BLOCK_V), S)
    pdl_wait(USE_PDL)

    for task in tl.range(first_task, num_tasks, tl.num_programs(0), disable_licm=True):
        run, first_head, first_row = _read_task(plan, task, task_heads, TASK_ROWS, S)
        key_head, task_rows = first_head // S.values_per_key, first_row + tl.arange(0, TASK_ROWS)
        for position in tl.range(run.state_position, run.end, INTERVAL, disable_licm=True):
            positions = position + tl.arange(0, INTERVAL)
            handle, goes_on = state_to_write(run, position + INTERVAL), position + INTERVAL < run.end
            queries, keys = queries_and_keys(find_source(inputs, cache, run, key_head, S), conv, position, S)
            for number in tl.range(task_heads, disable_licm=True):
                # Reading the task again spares the registers that would hold it.
                own_run, head = _read_task(plan, task, task_heads, TASK_ROWS, S)[0], first_head + number
                source = find_source(inputs, cache, own_run, key_head, S)
                matrix, value = find_matrix(cache, own_run.state, head, S), head % S.values_per_key + FIRST_VALUE
                head_a_log, head_dt_bias = tl.load(a_log + head), tl.load(dt_bias + head)
                head_b, head_a = load_gates(source, head, positions, S)
                window = load_window(source, conv, value, position, task_rows, S)
                if USE_PDL:
                    _prefetch(matrix, task_rows, S)
                values = convolve(window).to(keys.dtype).reshape(INTERVAL, NUM_BLOCKS, BLOCK_V)
                solved, scores, log_fade = solve(queries, keys, head_b, head_a, head_a_log, head_dt_bias)
                carried_matrix = carried + (tl.program_id(0).to(tl.int64) * task_heads + number) * S.dim * S.dim

                for block in tl.range(NUM_BLOCKS, disable_licm=True):
                    own = first_row + block * BLOCK_V + tl.arange(0, BLOCK_V)
                    stored_rows, carried_rows = matrix_rows(matrix, own, S), carried_matrix + own * S.dim
                    rows = tl.multiple_of(tl.where(position == run.state_position, stored_rows, carried_rows), 16)
                    narrow = load_matrix(rows, position, keys.dtype, S)
                    own_values = tl.sum(tl.where(tl.arange(0, NUM_BLOCKS)[None, :, None] == block, values, 0.0), 1)
                    results, updates = read_out(narrow, queries, keys, own_values, solved, scores, log_fade)
                    store_results(out, results, own_run, head, positions, own, S)
                    if goes_on | (handle >= 0):
                        # Few tasks come here, so loading the state again is cheaper than keeping it in registers.
                        state = next_state(load_matrix(rows, position, tl.float32, S), keys, updates, log_fade)
                        if goes_on:
                            tl.debug_barrier()  # Other threads read what this one writes, both before and afterwards.
                            store_matrix(carried_rows, state, S)
                            tl.debug_barrier()
                        if handle >= 0:
                            store_matrix(matrix_rows(find_matrix(cache, handle, head, S), own, S), state, S)

            if (handle >= 0) & (first_head % S.values_per_key == 0) & (first_row == 0):
                history_run = _read_task(plan, task, task_heads, TASK_ROWS, S)[0]
                history_source = find_source(inputs, cache, history_run, key_head, S)
                store_history(history_source, cache, position + INTERVAL, handle, S)
