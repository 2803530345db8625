"""An encoder's attention over sequences that lie end to end, with no padding and no cache.

Tiles of queries and of keys start at their sequence's first token, and have one size for a model. So a token's bits do
not depend on the rest of the step.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from relight.ops.kernels.paged_attention.online_softmax import INITIAL_MAX, softmax_step
from relight.ops.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from relight.ops.kernels.sizes import next_power_of_2
from relight.ops.reference_encoder import QUERY_TILE, TASK_WORDS

KEY_TILE, KEY_TILE_OF_WIDE_HEADS = 64, 16
WIDE_HEAD_BYTES = 256  # above this, full tiles of keys and values would not fit every GPU's shared memory


@triton.jit
def _encoder_attention_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    plan: tl.tensor,
    scale: float,  # to scores in base 2
    TOKEN_STRIDE: tl.constexpr,  # of `q`, `k` and `v`
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TASK_WORDS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(USE_PDL)
    task = plan + tl.program_id(0) // NUM_HEADS * TASK_WORDS
    first_query, start, end = tl.load(task), tl.load(task + 1), tl.load(task + 2)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    columns, in_head = tl.program_id(0) % NUM_HEADS * HEAD_DIM + dims, dims < HEAD_DIM
    rows = (first_query + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    pdl_wait(USE_PDL)
    queries = tl.load(q + rows * TOKEN_STRIDE + columns, (rows < end) & in_head, other=0.0)

    row_max = tl.full([BLOCK_M, 1], INITIAL_MAX, tl.float32)
    row_sum = tl.zeros([BLOCK_M, 1], tl.float32)
    acc = tl.zeros([BLOCK_M, PADDED_DIM], tl.float32)
    places = tl.arange(0, BLOCK_N)
    offsets = places[:, None] * TOKEN_STRIDE + columns
    for first_key in range(start, end, BLOCK_N):
        tile, mask = tl.cast(first_key, tl.int64) * TOKEN_STRIDE, (places < end - first_key)[:, None] & in_head
        keys, values = tl.load(k + tile + offsets, mask, other=0.0), tl.load(v + tile + offsets, mask, other=0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if first_key + BLOCK_N > end:
            scores = tl.where((places < end - first_key)[None, :], scores, float("-inf"))
        weights, row_max, alpha = softmax_step(scores, row_max, scale)
        row_sum = row_sum * alpha + tl.sum(weights, 1)[:, None]
        acc = tl.dot(weights.to(values.dtype), values, acc * alpha, input_precision="ieee")
    tl.store(out + rows * (NUM_HEADS * HEAD_DIM) + columns, acc * (1 / row_sum), (rows < end) & in_head)


def encoder_attention(q: Tensor, k: Tensor, v: Tensor, plan: Tensor, scale: float) -> Tensor:
    """Attend within each sequence of `plan`, in both directions."""
    _, num_heads, head_dim = q.shape
    out, padded_dim = q.new_empty(q.shape), max(next_power_of_2(head_dim), 16)
    key_tile = KEY_TILE if padded_dim * q.itemsize <= WIDE_HEAD_BYTES else KEY_TILE_OF_WIDE_HEADS
    _encoder_attention_kernel[(len(plan) // TASK_WORDS * num_heads,)](
        q, k, v, out, plan, scale * math.log2(math.e), q.stride(0), num_heads, head_dim, padded_dim, TASK_WORDS,
        QUERY_TILE, key_tile, num_warps=4, num_stages=3, **pdl_options(),
    )  # fmt: skip
    return out
