"""Takes a query tile through a range of KV tiles, for the kernels in `general` and `general_prefix`."""

import triton
import triton.language as tl

from relight.ops.kernels.fp8 import upcast_pairs
from relight.ops.kernels.paged_attention.online_softmax import (
    INITIAL_MAX,
    State,
    add_halves,
    apply_softcap_and_alibi,
    causal_mask,
    merge_states,
    ordered_row_sum,
    partition_end,
    softmax_step,
)


@triton.jit
def empty_state(BLOCK_M: tl.constexpr, NUM_SUMS: tl.constexpr, DIM: tl.constexpr) -> "State":
    """Return the softmax state before any key, with `NUM_SUMS` partial sums for each query."""
    row_max = tl.full([BLOCK_M, 1], INITIAL_MAX, tl.float32)
    return row_max, tl.zeros([BLOCK_M, NUM_SUMS], tl.float32), tl.zeros([BLOCK_M, DIM], tl.float32)


@triton.jit
def kv_tile_offset(
    block_ids: tl.tensor,
    kv_head: tl.tensor,
    start: int,
    NUM_KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """Return the offset in the cache of the KV tile that begins at key `start`."""
    block_id = tl.load(block_ids + start // BLOCK_SIZE).to(tl.int64)
    return ((block_id * NUM_KV_HEADS + kv_head) * BLOCK_SIZE + start % BLOCK_SIZE) * HEAD_DIM


@triton.jit
def _load_kv_tile(tile: tl.tensor, mask_n: tl.tensor, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr) -> tl.tensor:
    """Load a tile of keys or values. FP8 values are loaded in pairs as int16, which the GPU can transpose."""
    PAIRED: tl.constexpr = tile.dtype.element_ty.primitive_bitwidth == 8
    if PAIRED:
        tile = tile.to(tl.pointer_type(tl.int16))
    offs_n, offs_d = tl.arange(0, mask_n.shape[0])[:, None], tl.arange(0, PADDED_DIM >> PAIRED)[None, :]
    return tl.load(tile + (offs_n * (HEAD_DIM >> PAIRED) + offs_d), mask_n & (offs_d < HEAD_DIM >> PAIRED), other=0)


@triton.jit
def _dot_qk(q: tl.tensor, k: tl.tensor, CACHE_DTYPE: tl.constexpr) -> tl.tensor:
    """Return the unscaled scores `q @ k.T`, where `k` may hold FP8 pairs."""
    if k.dtype == tl.int16:
        even_q, odd_q = q.reshape(q.shape[0], k.shape[1], 2).split()
        even_k, odd_k = upcast_pairs(k, CACHE_DTYPE, q.dtype)
        scores = tl.dot(odd_q, odd_k.T, tl.dot(even_q, even_k.T, input_precision="ieee"), input_precision="ieee")
    else:
        scores = tl.dot(q, k.T, input_precision="ieee")
    return scores


@triton.jit
def _dot_pv(acc: tl.tensor, p: tl.tensor, v: tl.tensor, CACHE_DTYPE: tl.constexpr) -> tl.tensor:
    """Return `acc + p @ v`, where `v` may hold FP8 pairs.

    With pairs, `acc` has the even dimensions first, so that no thread has to pass its sums to another.
    """
    if v.dtype == tl.int16:
        even, odd = acc.reshape(acc.shape[0], 2, v.shape[1]).permute(0, 2, 1).split()
        even_v, odd_v = upcast_pairs(v, CACHE_DTYPE, p.dtype)
        even = tl.dot(p, even_v, even, input_precision="ieee")
        odd = tl.dot(p, odd_v, odd, input_precision="ieee")
        acc = tl.join(even, odd).permute(0, 2, 1).reshape(acc.shape)
    else:
        acc = tl.dot(p, v, acc, input_precision="ieee")
    return acc


@triton.jit
def interleave(acc: tl.tensor) -> tl.tensor:
    """Restore the order of the dimensions of an accumulator that has the even ones first."""
    return acc.reshape(acc.shape[0], 2, acc.shape[1] // 2).permute(0, 2, 1).reshape(acc.shape)


@triton.jit
def to_compute_dtype(q: tl.tensor, CACHE_DTYPE: tl.constexpr) -> tl.tensor:
    """Convert queries to the type of the dots. FP8 converts to float16 in one instruction, and to bfloat16 in three."""
    if q.dtype.is_bf16() and not CACHE_DTYPE.is_bf16():
        q = tl.clamp(q.to(tl.float32), -65504.0, 65504.0, tl.PropagateNan.ALL).to(tl.float16)
    return q


@triton.jit
def _visible(
    keys: tl.tensor,  # [1, TILE_SIZE]: positions, relative to the tile's `start`
    queries: tl.tensor,  # [queries, 1], likewise
    start: tl.tensor,
    num_keys: tl.tensor,  # of the sequence
    WINDOW: tl.constexpr,
    HIDES_FIRST_KEY: tl.constexpr,
    BIDIRECTIONAL: tl.constexpr,
) -> tl.tensor:
    """Return which keys of a tile each query sees."""
    if BIDIRECTIONAL:
        mask = keys < num_keys - start
        if WINDOW:
            mask = mask & (tl.abs(queries - keys) < WINDOW)
    else:
        mask = causal_mask(keys, queries, WINDOW)
    if HIDES_FIRST_KEY:
        mask = mask & ((keys + start > 0) | (queries + start == 0))
    return mask


@triton.jit
def attend(
    q: tl.tensor,
    positions: tl.tensor,
    slopes: tl.tensor | None,
    merged: "State",  # of the partitions before the one in hand
    state: "State",  # of that partition's keys before `kv_start`, with partial sums
    boundary: tl.tensor,  # where that partition ends
    kv_start: tl.tensor,
    kv_end: tl.tensor,
    num_keys: tl.tensor,  # that have been written
    keys: tl.tensor,
    values: tl.tensor,
    block_ids: tl.tensor,
    kv_head: tl.tensor,
    scale: float,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    HIDES_FIRST_KEY: tl.constexpr,
    BIDIRECTIONAL: tl.constexpr,
) -> tuple["State", "State"]:
    """Take a query tile through the keys from `kv_start` up to `kv_end`, and return the new `merged` and `state`."""
    CACHE_DTYPE: tl.constexpr = keys.dtype.element_ty
    offs_n = tl.arange(0, TILE_SIZE)[:, None]
    row_max, partial_sums, acc = state
    for start in range(kv_start, kv_end, TILE_SIZE):
        tile_offset = kv_tile_offset(block_ids, kv_head, start, NUM_KV_HEADS, BLOCK_SIZE, HEAD_DIM)
        k = _load_kv_tile(keys + tile_offset, offs_n < num_keys - start, HEAD_DIM, q.shape[1])
        v = _load_kv_tile(values + tile_offset, offs_n < num_keys - start, HEAD_DIM, q.shape[1])
        scores = _dot_qk(q, k, CACHE_DTYPE)
        key_positions = tl.arange(0, TILE_SIZE)[None, :]  # relative to `start`
        scores = apply_softcap_and_alibi(scores, key_positions, positions - start, scale, SOFTCAP, slopes)
        visible = _visible(key_positions, positions - start, start, num_keys, WINDOW, HIDES_FIRST_KEY, BIDIRECTIONAL)
        scores = tl.where(visible, scores, float("-inf"))
        if start == boundary:
            merged = merge_states(merged, (row_max, ordered_row_sum(partial_sums), acc))
            boundary = partition_end(boundary, q.shape[1])
            row_max, partial_sums, acc = empty_state(q.shape[0], TILE_SIZE // 2, q.shape[1])
        p, row_max, alpha = softmax_step(scores, row_max, scale)
        partial_sums = tl.fma(partial_sums, alpha, add_halves(p))
        acc = _dot_pv(acc * alpha, p.to(q.dtype), v, CACHE_DTYPE)
    return merged, (row_max, partial_sums, acc)
