"""An encoder's attention over sequences that lie end to end, with no padding and no cache.

Tiles of queries and of keys start at their sequence's first token, and have one size for a model. So a token's bits do
not depend on the rest of the step.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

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

    row_max = tl.full([BLOCK_M], float("-inf"), tl.float32)
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, PADDED_DIM], tl.float32)
    for first_key in range(start, end, BLOCK_N):
        places = first_key + tl.arange(0, BLOCK_N)
        offsets, mask = places.to(tl.int64)[:, None] * TOKEN_STRIDE + columns, (places < end)[:, None] & in_head
        keys, values = tl.load(k + offsets, mask, other=0.0), tl.load(v + offsets, mask, other=0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where((places < end)[None, :], scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))  # finite, since every tile has a key
        weights, decay = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_sum = row_sum * decay + tl.sum(weights, 1)
        acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None], input_precision="ieee")
        row_max = new_max
    tl.store(out + rows * (NUM_HEADS * HEAD_DIM) + columns, acc / row_sum[:, None], (rows < end) & in_head)


def encoder_attention(q: Tensor, k: Tensor, v: Tensor, plan: Tensor, scale: float) -> Tensor:
    """Attend within each sequence of `plan`, in both directions."""
    _, num_heads, head_dim = q.shape
    out, padded_dim = q.new_empty(q.shape), max(next_power_of_2(head_dim), 16)
    key_tile = KEY_TILE if padded_dim * q.itemsize <= WIDE_HEAD_BYTES else KEY_TILE_OF_WIDE_HEADS
    _encoder_attention_kernel[(len(plan) // TASK_WORDS * num_heads,)](
        q, k, v, out, plan, scale * math.log2(math.e), q.stride(0), num_heads, head_dim, padded_dim, TASK_WORDS,
        QUERY_TILE, key_tile, num_warps=4, num_stages=2, **pdl_options(),
    )  # fmt: skip
    return out
