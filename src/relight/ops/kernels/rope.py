"""One kernel for the heads' norms, the rotary embedding and the cache write."""

import triton
import triton.language as tl
from torch import Tensor

from relight.ops.kernels.fp8 import for_kernels, narrow
from relight.ops.kernels.norms import apply_gain
from relight.ops.kernels.pdl import await_inputs, pdl_options, start_next
from relight.ops.layout import KVCache
from relight.ops.settings import HeadNorms

HEADS_PER_PROGRAM = 16


@triton.jit
def _store(target: tl.tensor, x: tl.tensor, mask: tl.tensor, scales: tl.tensor | None, PART: tl.constexpr) -> None:
    if scales is not None:
        x /= tl.load(scales + PART)
    tl.store(target, narrow(x, target.dtype.element_ty), mask)


@triton.jit
def _rope_and_store(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    cos: tl.tensor | None,
    sin: tl.tensor | None,
    query_gain: tl.tensor | None,
    key_gain: tl.tensor | None,
    eps: float,
    slots: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor | None,
    Q_STRIDE: tl.constexpr,  # from one token to the next
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HALF: tl.constexpr,
    ROTATED: tl.constexpr,  # how many of a head's `HALF` pairs of dimensions are rotated
    NORM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    start_next(USE_PDL)
    await_inputs(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[
        :, None
    ]  # counts through queries, keys and values
    pairs = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    lows, highs = pairs, pairs + HALF
    if ROTATED < HALF:  # the dimensions that stay are paired too, with an angle of 0
        lows, highs = (
            tl.where(pairs < ROTATED, pairs, pairs + ROTATED),
            tl.where(pairs < ROTATED, pairs + ROTATED, highs),
        )
    inside = (head < HEADS + 2 * KV_HEADS) & (pairs < HALF)
    q_source = q + token * Q_STRIDE + head * (2 * HALF)
    k_source = k + token * K_STRIDE + (head - HEADS) * (2 * HALF)
    v_source = v + token * V_STRIDE + (head - HEADS - KV_HEADS) * (2 * HALF)
    is_query, is_query_or_key = head < HEADS, head < HEADS + KV_HEADS
    # The choice is among whole rows of pointers: with one for each head, Triton would load an element at a time.
    low_source = tl.where(is_query, q_source + lows, tl.where(is_query_or_key, k_source + lows, v_source + lows))
    high_source = tl.where(is_query, q_source + highs, tl.where(is_query_or_key, k_source + highs, v_source + highs))
    low = tl.load(low_source, inside, other=0.0).to(tl.float32)
    high = tl.load(high_source, inside, other=0.0).to(tl.float32)
    slot = tl.load(slots + token).to(tl.int64)

    new_low, new_high = low, high
    if query_gain is not None:
        shrink = tl.rsqrt(tl.sum(low * low + high * high, 1)[:, None] / (2 * HALF) + eps)
        gain = tl.where(head < HEADS, query_gain, key_gain)
        new_low = apply_gain(low * shrink, tl.load(gain + lows, inside, other=0.0), NORM)
        new_high = apply_gain(high * shrink, tl.load(gain + highs, inside, other=0.0), NORM)
    if cos is not None:
        c = tl.load(cos + token * ROTATED + pairs, pairs < ROTATED, other=1.0)
        s = tl.load(sin + token * ROTATED + pairs, pairs < ROTATED, other=0.0)
        new_low, new_high = new_low * c - new_high * s, new_high * c + new_low * s
    target = out + (token * HEADS + head) * 2 * HALF
    tl.store(target + lows, new_low, inside & (head < HEADS))
    tl.store(target + highs, new_high, inside & (head < HEADS))

    kv_head = head % KV_HEADS  # KV_HEADS divides HEADS
    offset = ((slot // BLOCK_SIZE * KV_HEADS + kv_head) * BLOCK_SIZE + slot % BLOCK_SIZE) * 2 * HALF
    is_key = inside & (head >= HEADS) & (head < HEADS + KV_HEADS)
    _store(keys + offset + lows, new_low, is_key, scales, 0)
    _store(keys + offset + highs, new_high, is_key, scales, 0)
    is_value = inside & (head >= HEADS + KV_HEADS)
    _store(values + offset + lows, low, is_value, scales, 1)
    _store(values + offset + highs, high, is_value, scales, 1)


def rope_and_store(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    angles: tuple[Tensor, Tensor] | None,
    cache: KVCache,
    slots: Tensor,
    norms: HeadNorms | None = None,
    cache_scales: Tensor | None = None,
) -> Tensor:
    assert q.stride(1) == k.stride(1) == v.stride(1) == 1, "each token's features must be contiguous"
    tokens, width = q.shape
    _, kv_heads, block_size, head_dim = cache.keys.shape
    heads, half = width // head_dim, head_dim // 2
    cos, sin = angles or (None, None)
    rotated = half if cos is None else cos.shape[1]
    query_gain, key_gain, eps = (norms.queries, norms.keys, norms.eps) if norms else (None, None, 0.0)
    norm_kind = "rms_offset" if norms and norms.offset else "rms"
    out = q.new_empty(tokens, heads, head_dim)
    _rope_and_store[(tokens, triton.cdiv(heads + 2 * kv_heads, HEADS_PER_PROGRAM))](
        q, k, v, cos, sin, query_gain, key_gain, eps, slots, out, for_kernels(cache.keys), for_kernels(cache.values),
        cache_scales, q.stride(0), k.stride(0), v.stride(0), heads, kv_heads, block_size, half, rotated, norm_kind,
        HEADS_PER_PROGRAM, **pdl_options(),
    )  # fmt: skip
    return out
