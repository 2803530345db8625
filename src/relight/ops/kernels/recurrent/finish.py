"""The last kernel, which applies the gated norm to the results and writes the tails.

The tails cannot be written sooner, since a new token may take the place of an old one that the other kernels read.
"""

import triton
import triton.language as tl

from relight.ops.kernels.pdl import pdl_launch_dependents, pdl_wait
from relight.ops.kernels.recurrent.interval import gated_norm
from relight.ops.kernels.recurrent.plan import NUM_SEQUENCES, NUM_TOKENS, read_run
from relight.ops.kernels.recurrent.records import VARYING, Cache, Inputs, find_source, store_tail

NORM_ROWS = tl.constexpr(16)  # for one program; a row is one head of one token


@triton.jit(do_not_specialize=[*VARYING, "num_tokens", "num_tail_programs"])
def finish_kernel(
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
    z: tl.tensor,
    z_stride: int,
    norm: tl.tensor,
    eps: float,
    out: tl.tensor,
    num_tokens: int,
    num_tail_programs: int,  # a multiple of the key heads
    S: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The first programs store each sequence's last tokens in its tail. The others normalize, and zero the padding."""
    HEADS: tl.constexpr = S.key_heads * S.values_per_key
    pdl_launch_dependents(USE_PDL)
    program = tl.program_id(0)
    if program < num_tail_programs:
        cache = Cache(segments, page_table, table_stride, num_pages, first_state_segment, first_tail_segment)
        inputs = Inputs(qkv, b, a, qkv_stride, b_stride, a_stride)
        num_sequences = tl.load(plan + NUM_SEQUENCES)
        pdl_wait(USE_PDL)
        for sequence in range(program // S.key_heads, num_sequences, num_tail_programs // S.key_heads):
            store_tail(find_source(inputs, cache, read_run(plan, sequence), program % S.key_heads, S), S)
    else:
        rows = (program - num_tail_programs) * NORM_ROWS + tl.arange(0, NORM_ROWS)[:, None]
        features = tl.arange(0, S.dim)
        tokens, weight = rows // HEADS, tl.load(norm + features)
        is_real = tokens < tl.load(plan + NUM_TOKENS)
        pdl_wait(USE_PDL)
        results = out + rows.to(tl.int64) * S.dim + features
        gates = tl.load(z + tokens.to(tl.int64) * z_stride + rows % HEADS * S.dim + features, is_real, other=0.0)
        normed = gated_norm(tl.load(results, is_real, other=0.0), gates, weight, eps)
        tl.debug_barrier()  # Several threads may have to read a result before one of them replaces it.
        tl.store(results, tl.where(is_real, normed, 0.0), tokens < num_tokens)
