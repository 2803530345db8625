"""The heads' norms, rotary embedding and the cache write, in one pass."""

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
    qkv: tl.tensor,
    cos: tl.tensor | None,
    sin: tl.tensor | None,
    query_gain: tl.tensor | None,
    key_gain: tl.tensor | None,
    eps: float,
    slots: tl.tensor,
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor | None,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HALF: tl.constexpr,
    ROTATED: tl.constexpr,  # pairs of dimensions, of `HALF`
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
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * 2 * HALF
    low = tl.load(source + lows, inside, other=0.0).to(tl.float32)
    high = tl.load(source + highs, inside, other=0.0).to(tl.float32)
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
    target = q + (token * HEADS + head) * 2 * HALF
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
    qkv: Tensor,
    angles: tuple[Tensor, Tensor] | None,
    cache: KVCache,
    slots: Tensor,
    norms: HeadNorms | None = None,
    cache_scales: Tensor | None = None,
) -> Tensor:
    tokens, all_heads, head_dim = qkv.shape
    _, kv_heads, block_size, _ = cache.keys.shape
    heads, half = all_heads - 2 * kv_heads, head_dim // 2
    q = qkv.new_empty(tokens, heads, head_dim)
    _rope_and_store[(tokens, triton.cdiv(all_heads, HEADS_PER_PROGRAM))](
        qkv, *angles or (None, None), *norms[:3] if norms else (None, None, 0.0), slots, q, *map(for_kernels, cache),
        cache_scales, heads, kv_heads, block_size, half, angles[0].shape[1] if angles else half,
        "rms_offset" if norms and norms.offset else "rms", HEADS_PER_PROGRAM, **pdl_options(),
    )  # fmt: skip
    return q
