"""The kernels for prefills, in two stages, so that only what depends on the state is computed in sequence.

The first stage leaves these temporaries for the second, each as [staged intervals, heads, tokens, ...]: the `queries`
and `keys` of each key head, and the `values`, `solved`, `scores` and `log_fade` of each value head.
"""

import triton
import triton.language as tl

from relight.ops.kernels.pdl import pdl_launch_dependents, pdl_wait
from relight.ops.kernels.recurrent.interval import (
    convolve,
    load_window,
    next_state,
    queries_and_keys,
    read_out,
    solve,
)
from relight.ops.kernels.recurrent.plan import (
    NUM_INTERVALS,
    NUM_STAGED,
    NUM_WRITES,
    Run,
    read_owner,
    read_run,
    state_to_write,
)
from relight.ops.kernels.recurrent.records import (
    FIRST_VALUE,
    INTERVAL,
    VARYING,
    Cache,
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
def _staged_rows(interval: tl.tensor, head: tl.tensor, NUM_HEADS: tl.constexpr) -> tl.tensor:
    """Return the indices of one head's tokens in a temporary."""
    return (tl.cast(interval, tl.int64) * NUM_HEADS + head) * INTERVAL + tl.arange(0, INTERVAL)


@triton.jit
def _interval_of_write(run: Run, write: tl.tensor) -> tl.tensor:
    """Count the intervals up to one of a sequence's writes: none for write -1, and all for one that it does not make.

    The scan cannot carry this from write to write. Triton 3.6 drops a carried value that only bounds an inner loop.
    """
    position = tl.load(run.writes + write, (write < NUM_WRITES) & (write >= 0), other=0)
    num_intervals = tl.cdiv(tl.where(position > 0, position, run.end) - run.state_position, INTERVAL)
    return tl.where(write < 0, 0, num_intervals)


@triton.jit(do_not_specialize=VARYING)
def prepare_kernel(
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
    all_queries: tl.tensor,
    all_keys: tl.tensor,
    all_values: tl.tensor,
    all_solved: tl.tensor,
    all_scores: tl.tensor,
    all_log_fades: tl.tensor,
    S: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Compute all that does not depend on the state, with one program for each interval and key head."""
    pdl_launch_dependents(USE_PDL)
    interval, key_head = tl.program_id(0) // S.key_heads, tl.program_id(0) % S.key_heads
    pdl_wait(USE_PDL)
    if interval >= tl.load(plan + NUM_INTERVALS):
        return
    cache = Cache(segments, page_table, table_stride, num_pages, first_state_segment, first_tail_segment)
    inputs = Inputs(qkv, b, a, qkv_stride, b_stride, a_stride)
    run = read_run(plan, read_owner(plan, interval))
    position = run.state_position + (interval - run.first_interval) * INTERVAL
    positions, features = position + tl.arange(0, INTERVAL), tl.arange(0, S.dim)

    source = find_source(inputs, cache, run, key_head, S)
    queries, keys = queries_and_keys(source, conv, position, S)
    key_offsets = _staged_rows(interval, key_head, S.key_heads)[:, None] * S.dim + features
    tl.store(all_queries + key_offsets, queries)
    tl.store(all_keys + key_offsets, keys)
    for value in tl.range(S.values_per_key, disable_licm=True):
        head = key_head * S.values_per_key + value
        head_b, head_a = load_gates(source, head, positions, S)
        value_window = load_window(source, conv, FIRST_VALUE + value, position, features, S)
        solved, scores, log_fade = solve(queries, keys, head_b, head_a, tl.load(a_log + head), tl.load(dt_bias + head))
        rows = _staged_rows(interval, head, S.key_heads * S.values_per_key)
        square = rows[:, None] * INTERVAL + tl.arange(0, INTERVAL)[None, :]
        tl.store(all_values + rows[:, None] * S.dim + features, convolve(value_window))
        tl.store(all_solved + square, solved)
        tl.store(all_scores + square, scores)
        tl.store(all_log_fades + rows, log_fade)
    handle = state_to_write(run, position + INTERVAL)
    if handle >= 0:
        store_history(source, cache, position + INTERVAL, handle, S)


@triton.jit(do_not_specialize=VARYING)
def scan_kernel(
    plan: tl.tensor,
    segments: tl.tensor,
    page_table: tl.tensor,
    table_stride: int,
    num_pages: int,
    first_state_segment: int,
    first_tail_segment: int,
    all_queries: tl.tensor,
    all_keys: tl.tensor,
    all_values: tl.tensor,
    all_solved: tl.tensor,
    all_scores: tl.tensor,
    all_log_fades: tl.tensor,
    out: tl.tensor,
    S: tl.constexpr,
    BLOCK_V: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Take `BLOCK_V` rows of one matrix through a sequence's intervals, and store the results before their norm."""
    HEADS: tl.constexpr = S.key_heads * S.values_per_key
    pdl_launch_dependents(USE_PDL)
    head, sequence = tl.program_id(1), tl.program_id(2)
    pdl_wait(USE_PDL)
    if sequence >= tl.load(plan + NUM_STAGED):
        return
    cache = Cache(segments, page_table, table_stride, num_pages, first_state_segment, first_tail_segment)
    run = read_run(plan, sequence)
    own = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    state = load_matrix(matrix_rows(find_matrix(cache, run.state, head, S), own, S), run.state_position, tl.float32, S)

    # The intervals up to each write, and then the remaining ones, are a loop without branches, which is pipelined.
    for write in tl.range(NUM_WRITES + 1, disable_licm=True):
        write_position = tl.load(run.writes + write, write < NUM_WRITES, other=0)
        first, stop = _interval_of_write(run, write - 1), _interval_of_write(run, write)
        for number in tl.range(first, stop, num_stages=NUM_STAGES):
            key_rows = _staged_rows(run.first_interval + number, head // S.values_per_key, S.key_heads)
            key_offsets = key_rows[:, None] * S.dim + tl.arange(0, S.dim)[None, :]
            rows = _staged_rows(run.first_interval + number, head, HEADS)
            square = rows[:, None] * INTERVAL + tl.arange(0, INTERVAL)[None, :]
            queries, keys = tl.load(all_queries + key_offsets), tl.load(all_keys + key_offsets)
            values = tl.load(all_values + rows[:, None] * S.dim + own[None, :])
            solved, scores = tl.load(all_solved + square), tl.load(all_scores + square)
            log_fade = tl.load(all_log_fades + rows)
            results, updates = read_out(state, queries, keys, values, solved, scores, log_fade)
            state = next_state(state, keys, updates, log_fade)
            positions = run.state_position + number * INTERVAL + tl.arange(0, INTERVAL)
            store_results(out, results, run, head, positions, own, S)
        if write_position > 0:
            handle = tl.load(run.writes + NUM_WRITES + write)
            store_matrix(matrix_rows(find_matrix(cache, handle, head, S), own, S), state, S)
