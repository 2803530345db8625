"""Every operation in plain PyTorch: the definition that the kernels are tested against, and the CPU path."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from relight.ops.layout import AttentionMetadata, KVCache
from relight.ops.settings import Activation, HeadNorms, NormKind, Scoring
from relight.ops.weights import (
    FP8,
    Fp8Weight,
    IntWeight,
    Weight,
    dequantize,
    num_out_features,
    quantize_rows,
    slice_out_features,
    to_fp8,
)

DECODE_TOKENS = 1  # a sequence with up to this many in a step is a decode
PREFILL_QUERIES = 512  # attended at a time, which bounds the mask
MAX_SCORES = 2**26  # at a time, where they have to be written out
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


def norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float, kind: NormKind
) -> tuple[Tensor, Tensor]:
    """Add `x` to the residual stream, in place, and return the stream normalized and as it is. [tokens, hidden]

    Only a layer norm may have a bias, or no weight.
    """
    residual = x if residual is None else residual.add_(x)
    if kind == "layer" or weight is None:
        return F.layer_norm(residual, residual.shape[-1:], weight, bias, eps), residual
    wide = residual.float()
    wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return wide.to(x.dtype) * weight if kind == "rms" else (wide * (1 + weight.float())).to(x.dtype), residual


def linear(x: Tensor, matrix: Weight, bias: Tensor | None, gated: bool) -> Tensor:
    """[tokens, depth] times [lines, depth]. If `gated`, the SiLU of the result's first half times its second."""
    if isinstance(matrix, Fp8Weight) and matrix.activations:
        values, scales = quantize_rows(x)
        weight = dequantize(matrix, x.shape[1], torch.float32)
        out = F.linear(values.float() * scales[:, None], weight, None if bias is None else bias.float()).to(x.dtype)
    else:
        out = F.linear(x, dequantize(matrix, x.shape[1], x.dtype), bias)
    return activate(out, "silu", True) if gated else out


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    """If `gated`, from [tokens, 2 * width] to [tokens, width]: the first half is activated, and scales the second."""
    if not gated:
        return ACTIVATIONS[activation](x)
    gate, up = x.chunk(2, dim=-1)
    return ACTIVATIONS[activation](gate) * up


def experts(
    x: Tensor,  # [tokens, hidden]
    logits: Tensor,  # [tokens, experts], the router's
    gate_up: Weight,  # each expert's gate and up matrices in turn
    down: Weight,  # each expert's in turn
    top_k: int,
    renormalize: bool,  # whether the chosen experts' shares are made to sum to 1
) -> Tensor:
    """Each token through the gated MLPs of its `top_k` likeliest experts, weighted by their softmax."""
    ranked = logits.float().softmax(-1).sort(descending=True, stable=True)
    shares, chosen = ranked.values[:, :top_k], ranked.indices[:, :top_k]
    shares = shares / shares.sum(-1, keepdim=True) if renormalize else shares
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        tokens, places = (chosen == expert).nonzero().unbind(1)
        first, second = (_of_expert(matrix, expert, logits.shape[1]) for matrix in (gate_up, down))
        result = linear(linear(x[tokens], first, None, True), second, None, False)
        out.index_add_(0, tokens, result * shares[tokens, places, None])
    return out.to(x.dtype)


def _of_expert(matrix: Weight, expert: int, count: int) -> Weight:
    out_features = num_out_features(matrix) // count
    own = slice_out_features(matrix, expert * out_features, (expert + 1) * out_features)
    return own._replace(order=own.order[expert]) if isinstance(own, IntWeight) and own.order is not None else own


def rope_and_store(
    q: Tensor,  # [tokens, heads * head_dim]
    k: Tensor,  # [tokens, kv_heads * head_dim]
    v: Tensor,  # [tokens, kv_heads * head_dim]
    angles: tuple[Tensor, Tensor] | None,  # cosines and sines, float32, each [tokens, up to head_dim / 2]
    cache: KVCache,
    slots: Tensor,  # [tokens], block * block_size + offset
    norms: HeadNorms | None = None,
    cache_scales: Tensor | None = None,
) -> Tensor:
    """Normalize and rotate queries and keys, write keys and values to the cache, and return the queries.

    `q`, `k` and `v` may be views of wider tensors, as long as each token's features are contiguous. The result is
    [tokens, heads, head_dim].
    """
    _, kv_heads, block_size, head_dim = cache.keys.shape
    q, k, v = (x.view(len(x), -1, head_dim) for x in (q, k, v))
    if norms:
        kind: NormKind = "rms_offset" if norms.offset else "rms"
        q, _ = norm(q, None, norms.queries, None, norms.eps, kind)
        k, _ = norm(k, None, norms.keys, None, norms.eps, kind)
    if angles:
        rotated = _rotate(torch.cat([q, k], dim=1), *angles)
        q, k = rotated[:, :-kv_heads], rotated[:, -kv_heads:]
    blocks, offsets = slots // block_size, slots % block_size
    for index, (part, new) in enumerate(zip(cache, (k, v), strict=True)):
        if part.dtype == FP8:
            new = to_fp8(new if cache_scales is None else new.float() / cache_scales[index])
        part[blocks, :, offsets] = new
    return q


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the first dimensions of each head of `x`, which is [tokens, heads, head_dim]."""
    half, cos, sin = cos.shape[1], cos[:, None], sin[:, None]
    low, high, rest = x.tensor_split([half, 2 * half], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1).to(x.dtype)


def plan_attention(
    rows: NDArray[np.int64],  # [sequences], each one's row of the block table
    counts: NDArray[np.int64],  # its tokens in this step
    lengths: NDArray[np.int64],  # its tokens in the cache, with those
    heads: int,
    cache: KVCache,
) -> NDArray[np.int32]:
    """On the host, once for all layers: what `attention` needs to know of a step's sequences."""
    return np.concatenate([rows, counts, lengths], dtype=np.int32)


def attention(q: Tensor, cache: KVCache, metadata: AttentionMetadata, scoring: Scoring) -> Tensor:
    """Compute causal attention of `q`, [tokens, heads, head_dim], over each sequence's cached tokens.

    The block table's entries for blocks that lie before every query's window are not read, so they may be stale.
    """
    out = q.new_empty(q.shape)
    if decodes := metadata.num_decodes:
        out[:decodes] = _decode(q[:decodes] * scoring.scale, cache, metadata, scoring)
    end = decodes
    for row, count, length in metadata.plan.view(3, -1)[:, decodes:].T.tolist():
        start, end = end, end + count
        _prefill_sequence(out[start:end], q[start:end], cache, metadata.block_table[row], length, scoring)
    return out


def _prefill_sequence(out: Tensor, q: Tensor, cache: KVCache, blocks: Tensor, length: int, scoring: Scoring) -> None:
    """Write to `out` the attention of `q`, which has the last queries of a sequence of `length` tokens."""
    block_size, first_position = cache.keys.shape[2], length - len(q)
    first_block = _oldest_visible(first_position, scoring.window) // block_size
    blocks, skipped = blocks[first_block : math.ceil(length / block_size)], first_block * block_size
    keys, values = (_read(cache, part, blocks, scoring, q.dtype).transpose(0, 1).flatten(1, 2) for part in (0, 1))
    max_queries = PREFILL_QUERIES
    if scoring.cap or scoring.slopes is not None:  # these scores are written out
        max_queries = min(max(MAX_SCORES // (q.shape[1] * length), 1), max_queries)
    for start in range(0, len(q), max_queries):
        stop = min(start + max_queries, len(q))
        oldest = _oldest_visible(first_position + start, scoring.window)
        seen = slice(oldest - skipped, first_position + stop - skipped)
        queries = q[start:stop].transpose(0, 1)
        out[start:stop] = _prefill(queries, keys[:, seen], values[:, seen], scoring).transpose(0, 1)


def _oldest_visible(position: int, window: int) -> int:
    return max(position + 1 - window, 0) if window else 0


def _read(cache: KVCache, part: int, blocks: Tensor, scoring: Scoring, dtype: torch.dtype) -> Tensor:
    stored = cache[part].index_select(0, blocks).to(dtype)
    return stored if scoring.cache_scales is None else stored.mul_(scoring.cache_scales[part])


def _adjust(scores: Tensor, ages: Tensor, scoring: Scoring) -> Tensor:
    """`scores` is [..., heads, keys], and `ages` says how far each key lies before its query."""
    if scoring.cap:
        scores = (scores / scoring.cap).tanh_() * scoring.cap
    return scores if scoring.slopes is None else scores - scoring.slopes[:, None] * ages


def _visible(ages: Tensor, window: int) -> Tensor:
    return (ages >= 0) & (ages < window) if window else ages >= 0


def _prefill(q: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
    """Each is [heads, tokens, head_dim], and they end at the same token."""
    positions = torch.arange(keys.shape[1], dtype=torch.int32, device=q.device)
    ages = positions[-q.shape[1] :, None] - positions
    visible = _visible(ages, scoring.window)
    if not scoring.cap and scoring.slopes is None:
        return F.scaled_dot_product_attention(
            q[None], keys[None], values[None], visible, scale=scoring.scale, enable_gqa=True
        )[0]
    scores = (q.reshape(len(keys), -1, q.shape[2]) * scoring.scale @ keys.mT).view(len(q), *ages.shape).float()
    scores = _adjust(scores.transpose(0, 1), ages[:, None], scoring).transpose(0, 1)
    weights = torch.where(visible, scores, -torch.inf).softmax(-1).to(q.dtype)
    return (weights.reshape(len(keys), -1, keys.shape[1]) @ values).view(q.shape)


def _decode(q: Tensor, cache: KVCache, metadata: AttentionMetadata, scoring: Scoring) -> Tensor:
    """All single-token sequences at once, block by block, so that a long one does not pad the others."""
    count, heads, head_dim = q.shape
    _, kv_heads, block_size, _ = cache.keys.shape
    in_place = cache.values.dtype == q.dtype and scoring.cache_scales is None
    indices = _decode_indices(metadata, heads, kv_heads, block_size, scoring.window, in_place)
    owners, blocks, ages, visible, entries, value_rows, bags = indices
    grouped = q.view(count, kv_heads, -1, head_dim).index_select(0, owners)
    scores = (grouped @ _read(cache, 0, blocks, scoring, q.dtype).mT).view(-1, heads, block_size).float()
    scores = torch.where(visible, _adjust(scores, ages, scoring), -torch.inf)
    top = scores.new_full((count, heads), -torch.inf)
    top.scatter_reduce_(0, owners[:, None].expand(-1, heads), scores.amax(-1), "amax")
    weights = (scores - top[owners, :, None]).exp_()
    weights /= torch.zeros_like(top).index_add_(0, owners, weights.sum(-1))[owners, :, None]
    # A weighted sum of chosen rows reads the values where they lie, and never touches an unwritten slot.
    weights = weights.view(-1).index_select(0, entries).to(q.dtype)
    values = cache.values if in_place else _read(cache, 1, blocks, scoring, q.dtype)
    summed = F.embedding_bag(value_rows, values.view(-1, head_dim), bags, mode="sum", per_sample_weights=weights)
    return summed.view(heads, count, head_dim).transpose(0, 1)


@functools.lru_cache(maxsize=2)  # a step's layers ask the same, with a window or without
def _decode_indices(
    metadata: AttentionMetadata, heads: int, kv_heads: int, block_size: int, window: int, in_place: bool
) -> tuple[Tensor, ...]:
    rows, _, lengths = metadata.plan.view(3, -1)[:, : metadata.num_decodes].long()
    arange = functools.partial(torch.arange, device=lengths.device)
    seen = lengths.clamp(max=window) if window else lengths
    # One entry per block in use: its sequence, its place there, and which of its slots the query sees.
    starts = arange(0, int(lengths.max()), block_size)
    in_use = (starts < lengths[:, None]) & (starts + block_size > (lengths - seen)[:, None])
    owners, places = in_use.nonzero().unbind(1)
    blocks = metadata.block_table[rows[owners], places].long()
    ages = (lengths[owners] - 1 - places * block_size)[:, None] - arange(block_size)
    visible = _visible(ages, window)
    # One entry per head and seen token, head by head: its place among the scores, and among the values.
    used, offsets = visible.nonzero().unbind(1)
    head = arange(heads)[:, None]
    entries = (used * heads + head) * block_size + offsets
    value_rows = ((blocks[used] if in_place else used) * kv_heads + head // (heads // kv_heads)) * block_size + offsets
    bags = head * len(used) + seen.cumsum(0) - seen
    flat = entries.flatten(), value_rows.flatten(), bags.flatten()
    return owners.contiguous(), blocks, ages[:, None], visible[:, None], *flat


def find_cutoffs(scores: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """For each row of [rows, vocab], the lowest score that passes min-p, then top-k, then top-p. Equal scores stay."""
    ordered = scores.float().sort(descending=True).values
    best, temperature = ordered[:, :1], temperature[:, None].clamp(min=1e-5)
    floor = best + temperature * min_p[:, None].log()
    kth = ordered.gather(1, (top_k[:, None].long() - 1).clamp(min=0))
    floor = torch.where(top_k[:, None] > 0, torch.maximum(floor, kth), floor)
    mass = torch.where(ordered >= floor, ((ordered - best) / temperature).exp(), 0).cumsum(-1)
    nucleus = ordered.gather(1, (mass < top_p[:, None] * mass[:, -1:]).sum(-1, keepdim=True))
    return torch.where(top_p[:, None] < 1, nucleus, floor)[:, 0]


def sample(
    logits: Tensor,  # [rows, vocab], as the model made them
    scores: Tensor,  # the same after penalties and bans
    temperature: Tensor,  # [rows]; 0 is greedy
    cutoffs: Tensor,  # [rows]; lower scores cannot be chosen
    noise_keys: Tensor,  # [rows, 2], int32
) -> tuple[Tensor, Tensor]:
    """Each row's token (int32), by Gumbel-max, and its logprob, which is not finite if any logit is NaN or +inf."""
    scores = torch.where(scores < cutoffs[:, None], -torch.inf, scores.float())
    if (noisy := temperature > 0).any():
        scores[noisy] = scores[noisy] / temperature[noisy, None] + gumbel_noise(noise_keys[noisy], scores.shape[1])
    best, tokens = scores.max(-1)
    logprobs = logits.float().log_softmax(-1).gather(1, tokens[:, None])[:, 0]
    return tokens.int(), torch.where(best > -torch.inf, logprobs, torch.nan)


def gumbel_noise(keys: Tensor, vocab_size: int) -> Tensor:
    """[rows, vocab] of noise, each value a function of its row's key and its token id alone."""
    ids = torch.arange(vocab_size, dtype=torch.int32, device=keys.device)
    bits = _mix(_mix(ids ^ keys[:, :1]).add_(keys[:, 1:]))
    # Large noise comes from uniforms near 0, where floats are dense, so unlikely tokens keep their true chance.
    uniform = bits.bitwise_and_(0x7FFFFFFF).float().add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finalizer, in place. The masks make the shifts of signed integers logical."""
    x.bitwise_xor_((x >> 16).bitwise_and_(0xFFFF)).mul_(0x85EBCA6B - 2**32)
    x.bitwise_xor_((x >> 13).bitwise_and_(0x7FFFF)).mul_(0xC2B2AE35 - 2**32)
    return x.bitwise_xor_((x >> 16).bitwise_and_(0xFFFF))
