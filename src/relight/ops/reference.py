"""Every operation in plain PyTorch: the definition that the kernels are tested against, and the CPU path."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from relight.ops.layout import AttentionMetadata, KVCache, PlanWords
from relight.ops.reference_checksum import checksum_spans as checksum_spans
from relight.ops.reference_delta_rule import find_delta_rule_positions as find_delta_rule_positions
from relight.ops.reference_delta_rule import gated_delta_rule as gated_delta_rule
from relight.ops.reference_delta_rule import plan_delta_rule as plan_delta_rule
from relight.ops.reference_delta_rule import shift_tokens as shift_tokens
from relight.ops.settings import (
    PLAIN_EXPERTS,
    Activation,
    Angles,
    ClampedSwiGLU,
    ExpertOptions,
    HeadNorms,
    NormKind,
    SandwichNorms,
    Scoring,
)
from relight.ops.weights import (
    FP8,
    Fp4Weight,
    Fp8Weight,
    IntWeight,
    Weight,
    dequantize,
    num_out_features,
    quantize_rows,
    slice_out_features,
    to_fp8,
)

DECODE_TOKENS = 1  # a sequence with up to this many tokens in a step is a decode
PREFILL_QUERIES = 512  # queries that a prefill attends at a time, which bounds the size of the mask
MAX_SCORES = 2**26  # attention scores that a prefill materializes at a time
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


def norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float, kind: NormKind
) -> tuple[Tensor, Tensor]:
    """Add `x` to `residual` in place, and return the normalized sum and the new residual, each [tokens, hidden].

    Only a layer norm may have a bias, or no weight.
    """
    residual = x if residual is None else residual.add_(x)
    if kind == "layer" or weight is None:
        return F.layer_norm(residual, residual.shape[-1:], weight, bias, eps), residual
    normed = residual.float()
    normed = normed * torch.rsqrt(normed.square().mean(-1, keepdim=True) + eps)
    if kind == "rms":
        return normed.to(x.dtype) * weight, residual
    return (normed * (1 + weight.float() if kind == "rms_offset" else weight)).to(x.dtype), residual


def sandwich_norm(outputs: Sequence[Tensor], residual: Tensor, norms: SandwichNorms) -> list[Tensor]:
    """Normalize a block's output, add it to `residual` in place, and return the sum under each norm of `norms.before`.

    `outputs` has the block's output, or those of its two branches. All are [tokens, hidden].
    """

    def normalize(x: Tensor, weight: Tensor) -> Tensor:
        return norm(x, None, weight, None, norms.eps, "rms_float32")[0]

    output = torch.add(*map(normalize, outputs, norms.branches)) if norms.branches else outputs[0]
    residual.add_(normalize(output, norms.after))
    if norms.scale is not None:
        residual.mul_(norms.scale)
    return [normalize(residual, weight) for weight in norms.before]


def linear(x: Tensor, weight: Weight, bias: Tensor | None, gated: bool) -> Tensor:
    """Multiply `x`, [tokens, in_features], by the transpose of `weight`, [out_features, in_features], and add the bias.

    If `gated`, return the SiLU of the result's first half times its second half.
    """
    if isinstance(weight, Fp8Weight) and weight.activations:
        values, scales = quantize_rows(x)
        out = _linear_in_float32(values.float() * scales[:, None], weight, bias).to(x.dtype)
    elif isinstance(weight, Fp4Weight):
        out = _linear_in_float32(x.float(), weight, bias).to(x.dtype)
    else:
        out = F.linear(x, dequantize(weight, x.shape[1], x.dtype), bias)
    return activate(out, "silu", True) if gated else out


def _linear_in_float32(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    """Multiply by a weight whose scales the kernels apply to the sums, so that no element of it is rounded."""
    return F.linear(x, dequantize(weight, x.shape[1], torch.float32), None if bias is None else bias.float())


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    """Apply an activation function to `x`, [tokens, width].

    If `gated`, the first half of `x` is activated and multiplies the second, which gives [tokens, width / 2].
    """
    if not gated:
        return ACTIVATIONS[activation](x)
    gate, up = x.chunk(2, dim=-1)
    return ACTIVATIONS[activation](gate) * up


def sigmoid_gate(x: Tensor, gate: Tensor, addend: Tensor | None) -> Tensor:
    """Multiply `x`, [tokens, width], by the sigmoid of `gate`, [tokens, width or 1], and add `addend`."""
    gated = x.float() * gate.float().sigmoid()
    return (gated if addend is None else gated + addend).to(x.dtype)


def experts(
    x: Tensor,  # [tokens, hidden]
    logits: Tensor,  # [tokens, experts], from the router
    gate_up: Weight,  # [experts * 2 * intermediate_size, hidden]: each expert's gate projection, then its up projection
    down: Weight,  # [experts * hidden, intermediate_size]
    top_k: int,
    renormalize: bool,  # whether the chosen experts' weights are scaled to sum to 1
    options: ExpertOptions = PLAIN_EXPERTS,
) -> Tensor:
    """Run each token through the gated MLPs of its `top_k` likeliest experts, and add up the weighted outputs."""
    num_experts = logits.shape[1]
    probs = (logits.float() * options.logit_scale).softmax(-1).sort(descending=True, stable=True)
    topk_weights, topk_ids = probs.values[:, :top_k], probs.indices[:, :top_k]
    if renormalize:
        topk_weights = topk_weights / topk_weights.sum(-1, keepdim=True)
    if options.expert_scales is not None:
        topk_weights = topk_weights * options.expert_scales[topk_ids]

    def project(inputs: Tensor, weight: Weight, bias: Tensor | None, expert: int) -> Tensor:
        projected = linear(inputs, _expert_weight(weight, expert, num_experts), None, False)
        return projected if bias is None else projected + bias.view(num_experts, -1)[expert]

    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in topk_ids.unique().tolist():
        tokens, choices = (topk_ids == expert).nonzero().unbind(1)
        intermediate = _gate(project(x[tokens], gate_up, options.gate_up_bias, expert), options.activation)
        result = project(intermediate, down, options.down_bias, expert)
        out.index_add_(0, tokens, result * topk_weights[tokens, choices, None])
    return out.to(x.dtype)


def _gate(x: Tensor, activation: Activation | ClampedSwiGLU) -> Tensor:
    if not isinstance(activation, ClampedSwiGLU):
        return activate(x, activation, True)
    gate, up = x.clamp(max=activation.limit).chunk(2, dim=-1)
    return gate * (activation.alpha * gate).sigmoid() * (up.clamp(min=-activation.limit) + 1)


def expert_linear(x: Tensor, expert_ids: Tensor, weight: Tensor) -> Tensor:
    """Multiply each row by the transpose of its expert's matrix in `weight`, [experts, out_features, in_features].

    `expert_ids` is [rows] in int32. `x` is [inputs, in_features], and equally many consecutive rows share each input.
    """
    out, rows_per_input = x.new_empty(len(expert_ids), weight.shape[1]), len(expert_ids) // len(x)
    for expert in expert_ids.unique().tolist():
        [rows] = (expert_ids == expert).nonzero().unbind(1)
        out[rows] = F.linear(x[rows // rows_per_input], weight[expert])
    return out


def _expert_weight(stacked: Weight, expert: int, num_experts: int) -> Weight:
    """Return one expert's part of a weight that stacks all experts along the output features."""
    out_features = num_out_features(stacked) // num_experts
    weight = slice_out_features(stacked, expert * out_features, (expert + 1) * out_features)
    if isinstance(weight, IntWeight) and weight.order is not None:
        return weight._replace(order=weight.order[expert])
    return weight


def rope_and_store(
    q: Tensor,  # [tokens, heads * head_dim]
    k: Tensor | None,  # [tokens, kv_heads * head_dim]
    v: Tensor | None,  # [tokens, kv_heads * head_dim]
    angles: Angles | None,
    cache: KVCache,
    slots: Tensor,  # [tokens], block * block_size + offset
    norms: HeadNorms | None = None,
    cache_scales: Tensor | None = None,
) -> Tensor:
    """Normalize and rotate queries and keys, write keys and values to the cache, and return the queries.

    `q`, `k` and `v` may be views of wider tensors, as long as each token's features are contiguous. The result is
    [tokens, heads, head_dim]. A layer that reads another's keys and values has no `k` and `v`, and writes nothing.
    With a `q` of no heads, it only writes.
    """
    _, _, block_size, head_dim = cache.keys.shape
    q = q.view(len(q), q.shape[1] // head_dim, head_dim)
    if norms:
        q, _ = norm(q, None, norms.queries, None, norms.eps, norms.kind)
    if angles and angles.query_scales is not None:
        q = (q * angles.query_scales[:, None, None]).to(q.dtype)
    if k is None or v is None:
        return _rotate(q, angles) if angles else q
    k, v = (x.view(len(x), -1, head_dim) for x in (k, v))
    if norms:
        k, _ = norm(k, None, norms.keys, None, norms.eps, norms.kind)
        if norms.values:
            v = F.rms_norm(v.float(), [head_dim], eps=norms.eps).to(v.dtype)
    if angles:
        q, k = _rotate(torch.cat([q, k], dim=1), angles).tensor_split([q.shape[1]], 1)
    blocks, offsets = slots // block_size, slots % block_size
    for index, (part, new) in enumerate(zip(cache, (k, v), strict=True)):
        if part.dtype == FP8:
            new = to_fp8(new if cache_scales is None else new.float() / cache_scales[index])
        part[blocks, :, offsets] = new
    return q


def _rotate(x: Tensor, angles: Angles) -> Tensor:
    """Rotate the first dimensions of each head of `x`, which is [tokens, heads, head_dim]."""
    half, cos, sin = angles.cos.shape[1], angles.cos[:, None], angles.sin[:, None]
    low, high, rest = x.tensor_split([half, 2 * half], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1).to(x.dtype)


def plan_attention(
    table_rows: NDArray[np.int64],  # [sequences]: each sequence's row of the block table
    query_lens: NDArray[np.int64],  # [sequences]: its tokens in this step
    seq_lens: NDArray[np.int64],  # [sequences]: its tokens in the cache, this step's included
    num_heads: int,
    cache: KVCache,
    tuned_tokens: int = 1,  # the tokens that a decode is likely to have; this changes no result
) -> NDArray[np.int32]:
    """Build `AttentionMetadata.plan` for a step's sequences on the host, once for all layers."""
    return np.concatenate([table_rows, query_lens, seq_lens], dtype=np.int32)


def find_attention_lengths(plan: NDArray[np.int32], cache: KVCache) -> PlanWords:
    """Find the sequences' lengths in a plan from `plan_attention`."""
    _, query_lens, _ = plan.reshape(3, -1)
    return PlanWords(np.arange(2 * len(query_lens), len(plan)), query_lens.cumsum() - 1)


def attention(q: Tensor, cache: KVCache, metadata: AttentionMetadata, scoring: Scoring) -> Tensor:
    """Compute the attention of `q`, [tokens, heads, head_dim], over each sequence's cached tokens.

    The block table's entries for blocks that lie before every query's window are not read, so they may be stale.
    """
    out = q.new_empty(q.shape)
    num_decodes = metadata.num_decodes
    if num_decodes:
        out[:num_decodes] = _decode(q[:num_decodes] * scoring.scale, cache, metadata, scoring)
    end = num_decodes
    for table_row, query_len, seq_len in metadata.plan.view(3, -1)[:, num_decodes:].T.tolist():
        start, end = end, end + query_len
        _prefill_sequence(out[start:end], q[start:end], cache, metadata.block_table[table_row], seq_len, scoring)
    return out


def _prefill_sequence(out: Tensor, q: Tensor, cache: KVCache, blocks: Tensor, seq_len: int, scoring: Scoring) -> None:
    """Write to `out` the attention of `q`, which has the last queries of a sequence of `seq_len` tokens."""
    block_size, first_position = cache.keys.shape[2], seq_len - len(q)
    first_block = _oldest_visible(first_position, scoring.window) // block_size
    blocks, skipped = blocks[first_block : math.ceil(seq_len / block_size)], first_block * block_size
    keys = _read_blocks(cache, 0, blocks, scoring, q.dtype).transpose(0, 1).flatten(1, 2)
    values = _read_blocks(cache, 1, blocks, scoring, q.dtype).transpose(0, 1).flatten(1, 2)
    max_queries = PREFILL_QUERIES
    if not _fits_sdpa(scoring):
        max_queries = min(max(MAX_SCORES // (q.shape[1] * seq_len), 1), max_queries)
    for start in range(0, len(q), max_queries):
        stop = min(start + max_queries, len(q))
        oldest = _oldest_visible(first_position + start, scoring.window)
        end = seq_len if scoring.bidirectional_tokens else first_position + stop
        seen, queries = slice(oldest - skipped, end - skipped), q[start:stop].transpose(0, 1)
        attended = _prefill(queries, keys[:, seen], values[:, seen], first_position + start, oldest, scoring)
        out[start:stop] = attended.transpose(0, 1)


def _fits_sdpa(scoring: Scoring) -> bool:
    """Say whether PyTorch's fused attention can compute this. Otherwise the scores are materialized."""
    return not scoring.cap and scoring.slopes is None and scoring.sinks is None


def _oldest_visible(position: int, window: int) -> int:
    """Return the position of the first key that a query at `position` sees."""
    return max(position + 1 - window, 0) if window else 0


def _read_blocks(cache: KVCache, part: int, blocks: Tensor, scoring: Scoring, dtype: torch.dtype) -> Tensor:
    """Gather blocks of keys (`part` 0) or values (`part` 1) as `dtype`, with the cache's scale applied."""
    stored = cache[part].index_select(0, blocks).to(dtype)
    return stored if scoring.cache_scales is None else stored.mul_(scoring.cache_scales[part])


def _apply_softcap_and_alibi(scores: Tensor, distances: Tensor, scoring: Scoring) -> Tensor:
    """Apply the soft cap and ALiBi to `scores`, [..., heads, keys]. A distance is query position - key position."""
    if scoring.cap:
        scores = (scores / scoring.cap).tanh_() * scoring.cap
    return scores if scoring.slopes is None else scores - scoring.slopes[:, None] * distances


def _visible(distances: Tensor, window: int) -> Tensor:
    return (distances >= 0) & (distances < window) if window else distances >= 0


def _prefill(q: Tensor, keys: Tensor, values: Tensor, first_query: int, first_key: int, scoring: Scoring) -> Tensor:
    """Compute the attention of tensors that are each [heads, tokens, head_dim], and start at the given positions."""
    arange = functools.partial(torch.arange, dtype=torch.int32, device=q.device)
    distances = arange(first_query, first_query + q.shape[1])[:, None] - arange(first_key, first_key + keys.shape[1])
    visible = _visible(distances.abs() if scoring.bidirectional_tokens else distances, scoring.window)
    if scoring.hides_first_key and first_key == 0:
        visible[:, 0] = distances[:, 0] == 0
    if _fits_sdpa(scoring):
        return F.scaled_dot_product_attention(
            q[None], keys[None], values[None], visible, scale=scoring.scale, enable_gqa=True
        )[0]
    scores = (q.reshape(len(keys), -1, q.shape[2]) * scoring.scale @ keys.mT).view(len(q), *distances.shape).float()
    scores = _apply_softcap_and_alibi(scores.transpose(0, 1), distances[:, None], scoring).transpose(0, 1)
    scores = torch.where(visible, scores, -torch.inf)
    probs = scores.softmax(-1)
    if scoring.sinks is not None:  # the keys' share of a softmax that has the sink too
        probs *= (scores.logsumexp(-1, keepdim=True) - scoring.sinks[:, None, None]).sigmoid()
    return (probs.to(q.dtype).reshape(len(keys), -1, keys.shape[1]) @ values).view(q.shape)


class _DecodeIndices(NamedTuple):
    """The index tensors with which `_decode` reads the blocks that a step's decodes see."""

    seq_ids: Tensor  # [blocks]: the sequence that each block belongs to
    block_ids: Tensor  # [blocks]
    distances: Tensor  # [blocks, 1, block_size]: query position - key position
    mask: Tensor  # [blocks, 1, block_size]: whether the query sees the key
    prob_indices: Tensor  # [heads * visible keys]: an index into the flattened probabilities
    value_indices: Tensor  # [heads * visible keys]: an index into the value vectors
    bag_offsets: Tensor  # [heads * sequences]: where each head of each sequence begins among those indices


def _decode(q: Tensor, cache: KVCache, metadata: AttentionMetadata, scoring: Scoring) -> Tensor:
    """Compute attention for all decodes at once, block by block, so that a long sequence does not pad the others."""
    num_seqs, heads, head_dim = q.shape
    _, kv_heads, block_size, _ = cache.keys.shape
    in_place = cache.values.dtype == q.dtype and scoring.cache_scales is None
    indices = _decode_indices(metadata, heads, kv_heads, block_size, scoring.window, scoring.hides_first_key, in_place)
    seq_ids = indices.seq_ids
    queries = q.view(num_seqs, kv_heads, -1, head_dim).index_select(0, seq_ids)
    scores = queries @ _read_blocks(cache, 0, indices.block_ids, scoring, q.dtype).mT
    scores = _apply_softcap_and_alibi(scores.view(-1, heads, block_size).float(), indices.distances, scoring)
    scores = torch.where(indices.mask, scores, -torch.inf)
    max_scores = scores.new_full((num_seqs, heads), -torch.inf)
    max_scores.scatter_reduce_(0, seq_ids[:, None].expand(-1, heads), scores.amax(-1), "amax")
    probs = (scores - max_scores[seq_ids, :, None]).exp_()
    sums = torch.zeros_like(max_scores) if scoring.sinks is None else (scoring.sinks - max_scores).exp_()
    probs /= sums.index_add_(0, seq_ids, probs.sum(-1))[seq_ids, :, None]
    # `embedding_bag` reads the values where they lie, and never touches an unwritten slot.
    probs = probs.view(-1).index_select(0, indices.prob_indices).to(q.dtype)
    values = cache.values if in_place else _read_blocks(cache, 1, indices.block_ids, scoring, q.dtype)
    out = F.embedding_bag(
        indices.value_indices, values.view(-1, head_dim), indices.bag_offsets, mode="sum", per_sample_weights=probs
    )
    return out.view(heads, num_seqs, head_dim).transpose(0, 1)


@functools.lru_cache(maxsize=2)  # A step's layers need the same indices, with a window or without.
def _decode_indices(
    metadata: AttentionMetadata,
    heads: int,
    kv_heads: int,
    block_size: int,
    window: int,
    hides_first_key: bool,
    in_place: bool,
) -> _DecodeIndices:
    """Index a step's decodes. With `in_place`, the value indices point into the cache, and not into gathered blocks."""
    table_rows, _, seq_lens = metadata.plan.view(3, -1)[:, : metadata.num_decodes].long()
    arange = functools.partial(torch.arange, device=seq_lens.device)
    num_visible = seq_lens.clamp(max=window) if window else seq_lens
    if hides_first_key:
        num_visible = num_visible.clamp(max=seq_lens - 1).clamp(min=1)

    block_starts = arange(0, int(seq_lens.max()), block_size)
    in_use = (block_starts < seq_lens[:, None]) & (block_starts + block_size > (seq_lens - num_visible)[:, None])
    seq_ids, table_columns = in_use.nonzero().unbind(1)
    block_ids = metadata.block_table[table_rows[seq_ids], table_columns].long()
    distances = (seq_lens[seq_ids] - 1 - table_columns * block_size)[:, None] - arange(block_size)
    mask = (distances >= 0) & (distances < num_visible[seq_ids, None])

    key_blocks, key_offsets = mask.nonzero().unbind(1)
    head = arange(heads)[:, None]
    kv_head = head // (heads // kv_heads)
    value_blocks = block_ids[key_blocks] if in_place else key_blocks
    return _DecodeIndices(
        seq_ids=seq_ids.contiguous(),
        block_ids=block_ids,
        distances=distances[:, None],
        mask=mask[:, None],
        prob_indices=((key_blocks * heads + head) * block_size + key_offsets).flatten(),
        value_indices=((value_blocks * kv_heads + kv_head) * block_size + key_offsets).flatten(),
        bag_offsets=(head * len(key_blocks) + num_visible.cumsum(0) - num_visible).flatten(),
    )


def find_cutoffs(scores: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """Return, for each row of `scores`, the lowest score that passes min-p, then top-k, then top-p.

    `scores` is [rows, vocab], the logits after penalties and bans. Scores that equal the cutoff are all kept.
    """
    ordered = scores.float().sort(descending=True).values
    max_score, temperature = ordered[:, :1], temperature[:, None].clamp(min=1e-5)
    cutoff = max_score + temperature * min_p[:, None].log()
    top_k_cutoff = ordered.gather(1, (top_k[:, None].long() - 1).clamp(min=0))
    cutoff = torch.where(top_k[:, None] > 0, torch.maximum(cutoff, top_k_cutoff), cutoff)
    mass = torch.where(ordered >= cutoff, ((ordered - max_score) / temperature).exp(), 0).cumsum(-1)
    top_p_cutoff = ordered.gather(1, (mass < top_p[:, None] * mass[:, -1:]).sum(-1, keepdim=True))
    return torch.where(top_p[:, None] < 1, top_p_cutoff, cutoff)[:, 0]


def sample(
    logits: Tensor,  # [rows, vocab], as the model made them
    scores: Tensor,  # [rows, vocab], the logits after penalties and bans
    temperature: Tensor,  # [rows]; 0 is greedy
    cutoffs: Tensor,  # [rows]; lower scores cannot be chosen
    noise_keys: Tensor,  # [rows, 2], int32
    store: tuple[Tensor, Tensor] | None = None,  # an int32 table that gets the tokens too, and each row's place in it
) -> tuple[Tensor, Tensor]:
    """Sample a token from each row of `scores` by Gumbel-max, and return the tokens (int32) with their logprobs.

    A logprob is taken from `logits`, and is not finite if any logit of its row is NaN or +inf.
    """
    scores = torch.where(scores < cutoffs[:, None], -torch.inf, scores.float())
    noisy = temperature > 0
    if noisy.any():
        scores[noisy] = scores[noisy] / temperature[noisy, None] + gumbel_noise(noise_keys[noisy], scores.shape[1])
    best, tokens = scores.max(-1)
    logprobs = logits.float().log_softmax(-1).gather(1, tokens[:, None])[:, 0]
    if store:
        table, places = store
        table[places] = tokens.int()
    return tokens.int(), torch.where(best > -torch.inf, logprobs, torch.nan)


def verify_drafts(
    sampled: Tensor,  # [1 + most drafts, all rows], int32: what was sampled after no draft, after one, and so on
    rows: Tensor,  # [sequences], int32
    drafts: Tensor,  # [sequences, most drafts], int32, filled up with -1
    rejected: Tensor,  # [all rows], int32
) -> None:
    """Store each sequence's last token that stands as its first in `sampled`, and count its rejected drafts."""
    num_accepted = (drafts == sampled[:-1, rows].T).cumprod(1).sum(1)
    sampled[0, rows] = sampled[num_accepted, rows]
    rejected[rows] = ((drafts >= 0).sum(1) - num_accepted).int()


def gumbel_noise(keys: Tensor, vocab_size: int) -> Tensor:
    """Return [rows, vocab] of Gumbel noise, each value a function of its row's key and its token id alone."""
    ids = torch.arange(vocab_size, dtype=torch.int32, device=keys.device)
    bits = _fmix32(_fmix32(ids ^ keys[:, :1]).add_(keys[:, 1:]))
    # Large noise comes from uniforms near 0, where floats are dense, so unlikely tokens keep their true chance.
    uniform = bits.bitwise_and_(0x7FFFFFFF).float().add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _fmix32(x: Tensor) -> Tensor:
    """Hash `x` in place with MurmurHash3's 32-bit finalizer. The masks make the shifts of signed integers logical."""
    x.bitwise_xor_((x >> 16).bitwise_and_(0xFFFF)).mul_(0x85EBCA6B - 2**32)
    x.bitwise_xor_((x >> 13).bitwise_and_(0x7FFFF)).mul_(0xC2B2AE35 - 2**32)
    return x.bitwise_xor_((x >> 16).bitwise_and_(0xFFFF))
