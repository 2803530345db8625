"""Every operation in plain PyTorch: the definition that the kernels are tested against, and the CPU path."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from relight.core.lora import NO_SLOT
from relight.ops.layout import KVCache
from relight.ops.reference_attention import DECODE_TOKENS as DECODE_TOKENS
from relight.ops.reference_attention import PREFIX_STATE_FLOATS as PREFIX_STATE_FLOATS
from relight.ops.reference_attention import attention as attention
from relight.ops.reference_attention import find_attention_lengths as find_attention_lengths
from relight.ops.reference_attention import min_saved_keys as min_saved_keys
from relight.ops.reference_attention import plan_attention as plan_attention
from relight.ops.reference_checksum import checksum_spans as checksum_spans
from relight.ops.reference_delta_rule import find_delta_rule_positions as find_delta_rule_positions
from relight.ops.reference_delta_rule import gated_delta_rule as gated_delta_rule
from relight.ops.reference_delta_rule import plan_delta_rule as plan_delta_rule
from relight.ops.reference_delta_rule import shift_tokens as shift_tokens
from relight.ops.reference_encoder import encoder_attention as encoder_attention
from relight.ops.reference_encoder import plan_encoder_attention as plan_encoder_attention
from relight.ops.settings import (
    PLAIN_EXPERTS,
    Activation,
    Angles,
    ClampedSwiGLU,
    ExpertOptions,
    HeadNorms,
    NormKind,
    SandwichNorms,
)
from relight.ops.weights import (
    FP8,
    Fp4Weight,
    Fp8Weight,
    IntWeight,
    LoRAWeights,
    Weight,
    dequantize,
    num_out_features,
    quantize_rows,
    slice_out_features,
    to_fp8,
)

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


def norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    kind: NormKind,
    keeps_sum: bool = True,
) -> tuple[Tensor, Tensor]:
    """Add `x` to `residual` in place, and return the normalized sum and the new residual, each [tokens, hidden].

    Only a layer norm may have a bias, or no weight. Unless `keeps_sum`, the new residual may hold anything.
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


def plan_lora(slots: NDArray[np.int64], num_slots: int) -> NDArray[np.int32]:
    """Make the plan for `add_lora` from each token's slot, or `NO_SLOT`. Its length follows from the two counts."""
    return slots.astype(np.int32)


def add_lora(x: Tensor, out: Tensor, lora: LoRAWeights, plan: Tensor, gate: Activation | None) -> Tensor:
    """Add to `out`, a layer's result for `x`, each token's update by the adapter in its slot, in place.

    With a `gate`, return that activation of the sum's first half times its second half.
    """
    for slot in set(plan.tolist()) - {NO_SLOT}:
        tokens = (plan == slot).nonzero().flatten()
        for matrix, rank in enumerate(lora.ranks[slot].tolist()):
            if rank:
                update = F.linear(x[tokens], lora.a[slot, :rank, matrix]) @ lora.b[slot, :rank]
                out.index_add_(0, tokens, update.where(lora.owners == matrix, 0))
    return activate(out, gate, True) if gate else out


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
