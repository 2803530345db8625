"""Gives each token the features of the token before it, which may lie in the step, in a tail or in a state."""

import triton
import triton.language as tl

from relight.ops.kernels.recurrent.plan import NUM_SEQUENCES, NUM_WRITES, Run, read_run
from relight.ops.kernels.recurrent.records import TAIL, VARYING, Cache, find_extent, locate, step_tokens


@triton.jit
def _in_state(cache: Cache, handle: tl.tensor, features: tl.tensor, S: tl.constexpr) -> tl.tensor:
    byte = cache.first_state_segment * S.segment_bytes
    return locate(find_extent(cache, handle, byte, S.dim * S.itemsize, S), features, S)


@triton.jit
def _in_tail(cache: Cache, run: Run, position: tl.tensor, features: tl.tensor, S: tl.constexpr) -> tl.tensor:
    byte = cache.first_tail_segment * S.segment_bytes + (position & (TAIL.value - 1)) * (S.dim * S.itemsize)
    return locate(find_extent(cache, run.tail, byte, S.dim * S.itemsize, S), features, S)


@triton.jit
def _load_token(
    x: tl.tensor, cache: Cache, run: Run, position: tl.tensor, features: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Load features of the token at a position from wherever it lies, or zeros if that is before the first."""
    positions = tl.full(features.shape, position, tl.int32)
    in_state, in_tail = _in_state(cache, run.state, features, S), _in_tail(cache, run, position, features, S)
    old, new = (
        tl.where(positions < run.state_position, in_state, in_tail),
        x + step_tokens(run, position) * S.dim + features,
    )
    return tl.load(tl.where(positions < run.start, old, new), (features < S.dim) & (positions >= 0), other=0.0)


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
                tl.store(_in_state(cache, handle, features, S), last, mask)
        tl.debug_barrier()  # A new token may take the place of one that another thread reads above.
        for position in range(tl.maximum(run.start, run.end - TAIL), run.end):
            new = tl.load(x + step_tokens(run, position) * S.dim + features, mask)
            tl.store(_in_tail(cache, run, position, features, S), new, mask)
