"""QK-norm, the rotary embedding (RoPE) and the KV cache write, fused into one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from relight.ops.kernels.fp8 import downcast, for_kernels
from relight.ops.kernels.norms import apply_norm_weight
from relight.ops.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from relight.ops.kernels.sizes import cdiv
from relight.ops.layout import KVCache
from relight.ops.settings import Angles, HeadNorms

HEADS_PER_PROGRAM = 16


@triton.jit
def _store_kv(target: tl.tensor, x: tl.tensor, mask: tl.tensor, scales: tl.tensor | None, PART: tl.constexpr) -> None:
    """Store keys (`PART` 0) or values (`PART` 1) in the cache's dtype, divided by their scale if there is one."""
    if scales is not None:
        x /= tl.load(scales + PART)
    tl.store(target, downcast(x, target.dtype.element_ty), mask)


@triton.jit
def _rope_and_store_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    cos: tl.tensor | None,
    sin: tl.tensor | None,
    query_scales: tl.tensor | None,
    q_norm_weight: tl.tensor | None,
    k_norm_weight: tl.tensor | None,
    eps: float,
    slots: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor | None,
    Q_STRIDE: tl.constexpr,  # from one token to the next
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HALF: tl.constexpr,
    ROTATED: tl.constexpr,  # how many of a head's `HALF` pairs of dimensions are rotated
    NORM_KIND: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    ALL_HEADS: tl.constexpr,  # of queries, keys and values together, or of the queries alone
    BLOCK_HEADS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(USE_PDL)
    pdl_wait(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    # The head index counts through the query heads, then the key heads, then the value heads.
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    pairs = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    lows, highs = pairs, pairs + HALF
    if ROTATED < HALF:  # The dimensions that are not rotated are paired too, with an angle of 0.
        lows = tl.where(pairs < ROTATED, pairs, pairs + ROTATED)
        highs = tl.where(pairs < ROTATED, pairs + ROTATED, highs)
    mask = (head < ALL_HEADS) & (pairs < HALF)
    q_source = q + token * Q_STRIDE + head * (2 * HALF)
    k_source = k + token * K_STRIDE + (head - NUM_HEADS) * (2 * HALF)
    v_source = v + token * V_STRIDE + (head - NUM_HEADS - NUM_KV_HEADS) * (2 * HALF)
    is_query, is_query_or_key = head < NUM_HEADS, head < NUM_HEADS + NUM_KV_HEADS
    # The choice is among whole rows of pointers: with one for each head, Triton would load an element at a time.
    low_source = tl.where(is_query, q_source + lows, tl.where(is_query_or_key, k_source + lows, v_source + lows))
    high_source = tl.where(is_query, q_source + highs, tl.where(is_query_or_key, k_source + highs, v_source + highs))
    low = tl.load(low_source, mask, other=0.0).to(tl.float32)
    high = tl.load(high_source, mask, other=0.0).to(tl.float32)
    slot = tl.load(slots + token).to(tl.int64)

    new_low, new_high = low, high
    if q_norm_weight is not None:
        inv_rms = tl.rsqrt(tl.sum(low * low + high * high, 1)[:, None] / (2 * HALF) + eps)
        norm_weight = tl.where(head < NUM_HEADS, q_norm_weight, k_norm_weight)
        new_low = apply_norm_weight(low * inv_rms, tl.load(norm_weight + lows, mask, other=0.0), NORM_KIND)
        new_high = apply_norm_weight(high * inv_rms, tl.load(norm_weight + highs, mask, other=0.0), NORM_KIND)
        if NORMS_VALUES:
            low, high = (low * inv_rms).to(v.dtype.element_ty), (high * inv_rms).to(v.dtype.element_ty)
            low, high = low.to(tl.float32), high.to(tl.float32)
    if query_scales is not None:
        factor = tl.where(is_query, tl.load(query_scales + token), 1.0)
        new_low, new_high = new_low * factor, new_high * factor
    if cos is not None:
        c = tl.load(cos + token * ROTATED + pairs, pairs < ROTATED, other=1.0)
        s = tl.load(sin + token * ROTATED + pairs, pairs < ROTATED, other=0.0)
        new_low, new_high = new_low * c - new_high * s, new_high * c + new_low * s
    target = out + (token * NUM_HEADS + head) * 2 * HALF
    tl.store(target + lows, new_low, mask & (head < NUM_HEADS))
    tl.store(target + highs, new_high, mask & (head < NUM_HEADS))

    kv_head = head % NUM_KV_HEADS  # NUM_KV_HEADS divides NUM_HEADS
    offset = ((slot // BLOCK_SIZE * NUM_KV_HEADS + kv_head) * BLOCK_SIZE + slot % BLOCK_SIZE) * 2 * HALF
    is_key = mask & (head >= NUM_HEADS) & (head < NUM_HEADS + NUM_KV_HEADS)
    _store_kv(keys + offset + lows, new_low, is_key, scales, 0)
    _store_kv(keys + offset + highs, new_high, is_key, scales, 0)
    is_value = mask & (head >= NUM_HEADS + NUM_KV_HEADS)
    _store_kv(values + offset + lows, low, is_value, scales, 1)
    _store_kv(values + offset + highs, high, is_value, scales, 1)


def rope_and_store(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    angles: Angles | None,
    cache: KVCache,
    slots: Tensor,
    norms: HeadNorms | None = None,
    cache_scales: Tensor | None = None,
) -> Tensor:
    """Apply QK-norm and RoPE, write the keys and values to the cache, and return the queries."""
    num_tokens, width = q.shape
    _, num_kv_heads, block_size, head_dim = cache.keys.shape
    num_heads, half = width // head_dim, head_dim // 2
    all_heads = num_heads + 2 * num_kv_heads
    if k is None or v is None:
        k, v, all_heads = q, q, num_heads
    assert q.stride(1) == k.stride(1) == v.stride(1) == 1, "each token's features must be contiguous"
    cos, sin, query_scales = angles or (None, None, None)
    rotated = half if cos is None else cos.shape[1]
    q_norm_weight, k_norm_weight, eps, norm_kind, norms_values = norms or (None, None, 0.0, "rms", False)
    out = q.new_empty(num_tokens, num_heads, head_dim)
    _rope_and_store_kernel[(num_tokens, cdiv(all_heads, HEADS_PER_PROGRAM))](
        q, k, v, cos, sin, query_scales, q_norm_weight, k_norm_weight, eps,
        slots, out, for_kernels(cache.keys), for_kernels(cache.values), cache_scales,
        q.stride(0), k.stride(0), v.stride(0),
        num_heads, num_kv_heads, block_size, half, rotated, norm_kind, norms_values, all_heads, HEADS_PER_PROGRAM,
        **pdl_options(),
    )  # fmt: skip
    return out
