"""Gives each token the features of the token before it, which may lie in the step, in a tail or in a state."""

import triton
import triton.language as tl

from relight.ops.kernels.recurrent.plan import NUM_SEQUENCES, NUM_WRITES, Run, read_run
from relight.ops.kernels.recurrent.records import TAIL, VARYING, Cache, locate, step_tokens


@triton.jit
def _state_bytes(cache: Cache, features: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return cache.first_state_segment * S.segment_bytes + features * S.itemsize


@triton.jit
def _tail_bytes(cache: Cache, position: tl.tensor, features: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return cache.first_tail_segment * S.segment_bytes + (position % TAIL.value * S.dim + features) * S.itemsize


@triton.jit
def _load_token(
    x: tl.tensor, cache: Cache, run: Run, position: tl.tensor, features: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Load features of the token at a position from wherever it lies, or zeros if that is before the first."""
    positions = tl.full(features.shape, position, tl.int32)
    exists = (features < S.dim) & (positions >= 0)
    is_old, in_state = positions < run.start, positions < run.state_position
    byte = tl.where(in_state, _state_bytes(cache, features, S), _tail_bytes(cache, positions, features, S))
    old = locate(cache, tl.where(in_state, run.state, run.tail), byte, exists & is_old, S)
    return tl.load(tl.where(is_old, old, x + step_tokens(run, position) * S.dim + features), exists, other=0.0)


@triton.jit(do_not_specialize=VARYING)
def shift_kernel(
    plan: tl.tensor,
    segments: tl.tensor,
    page_table: tl.tensor,
    table_stride: int,
    num_pages: int,
    first_state_segment: int,
    first_tail_segment: int,
    x: tl.tensor,
    out: tl.tensor,
    S: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fill each sequence's first row of `out`, and write its new states and its tail."""
    cache = Cache(segments, page_table, table_stride, num_pages, first_state_segment, first_tail_segment)
    features = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = features < S.dim
    for sequence in range(tl.program_id(1), tl.load(plan + NUM_SEQUENCES), tl.num_programs(1)):
        run = read_run(plan, sequence)
        before_first = _load_token(x, cache, run, run.start - 1, features, S)
        tl.store(out + run.first_token.to(tl.int64) * S.dim + features, before_first, mask)
        for write in range(NUM_WRITES):
            state_position, handle = tl.load(run.writes + write), tl.load(run.writes + NUM_WRITES + write)
            if state_position > 0:
                last = _load_token(x, cache, run, state_position - 1, features, S)
                tl.store(locate(cache, handle, _state_bytes(cache, features, S), mask, S), last, mask)
        tl.debug_barrier()  # A new token may take the place of one that another thread reads above.
        for position in range(tl.maximum(run.start, run.end - TAIL), run.end):
            new = tl.load(x + step_tokens(run, position) * S.dim + features, mask)
            tl.store(locate(cache, run.tail, _tail_bytes(cache, position, features, S), mask, S), new, mask)
