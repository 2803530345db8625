"""The last kernel, which writes the tails. A new token may take the place of an old one that the others still read."""

import triton
import triton.language as tl

from relight.ops.kernels.pdl import pdl_launch_dependents, pdl_wait
from relight.ops.kernels.recurrent.plan import NUM_SEQUENCES, NUM_TOKENS, read_run
from relight.ops.kernels.recurrent.records import VARYING, Cache, Inputs, store_tail


@triton.jit(do_not_specialize=[*VARYING, "num_tokens"])
def tail_kernel(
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
    out: tl.tensor,
    num_tokens: int,
    S: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Store each sequence's last tokens in its tail, and fill the padding's outputs with zeros."""
    pdl_launch_dependents(USE_PDL)
    cache = Cache(segments, page_table, table_stride, num_pages, first_state_segment, first_tail_segment)
    inputs = Inputs(qkv, b, a, qkv_stride, b_stride, a_stride)
    key_head, first, stride = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    num_sequences, first_padding = tl.load(plan + NUM_SEQUENCES), tl.load(plan + NUM_TOKENS)
    pdl_wait(USE_PDL)
    for sequence in range(first, num_sequences, stride):
        store_tail(inputs, cache, read_run(plan, sequence), key_head, S)
    for token in range(first_padding + first, num_tokens, stride):
        first_head = (tl.cast(token, tl.int64) * S.key_heads + key_head) * S.values_per_key
        for value in range(S.values_per_key):
            tl.store(out + (first_head + value) * S.dim + tl.arange(0, S.dim), 0.0)
