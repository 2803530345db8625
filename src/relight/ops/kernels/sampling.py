"""Gumbel-max sampling and the sampled token's logprob, in one pass over the logits; and the verdict on drafts."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from relight.ops.kernels.reductions import fixed_point_sum
from relight.ops.kernels.sizes import cdiv, next_power_of_2

BLOCK = 4096
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _fmix32(x: tl.tensor) -> tl.tensor:
    """Hash `x` with MurmurHash3's 32-bit finalizer."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _fast_log(x: tl.tensor) -> tl.tensor:
    """Take the GPU's approximate logarithm, which is ample for noise. The interpreter has only the exact one."""
    return tl.log(x) if INTERPRETED else libdevice.fast_logf(x)


@triton.jit
def _gumbel_noise(key: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Return Gumbel noise for each token id, as a function of the id and the two words at `key` alone."""
    low, high = tl.load(key).to(tl.uint32, bitcast=True), tl.load(key + 1).to(tl.uint32, bitcast=True)
    bits = _fmix32(_fmix32(ids.to(tl.uint32) ^ low) + high) & 0x7FFFFFFF
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # -log(1 - u) is taken from its series where the subtraction would lose the digits of u.
    return -_fast_log(tl.where(u < 0.02, u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4))), -_fast_log(1 - u)))


@triton.jit
def _sample_tiles_kernel(
    logits: tl.tensor,
    scores: tl.tensor,
    temperatures: tl.tensor,
    cutoffs: tl.tensor,
    noise_keys: tl.tensor,
    partials: tl.tensor,  # [rows, tiles, 4]: max score, its index in the tile, max logit, sum of exp(logit - max logit)
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Reduce one tile of one row's vocabulary to its best token and its softmax statistics."""
    row, tile = tl.program_id(1).to(tl.int64), tl.program_id(0)
    ids = tile * BLOCK + tl.arange(0, BLOCK)
    logit = tl.load(logits + row * VOCAB_SIZE + ids, ids < VOCAB_SIZE, other=float("-inf")).to(tl.float32)
    score = tl.load(scores + row * VOCAB_SIZE + ids, ids < VOCAB_SIZE, other=float("-inf")).to(tl.float32)
    score = tl.where(score >= tl.load(cutoffs + row), score, float("-inf"))
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        score = score / temperature + _gumbel_noise(noise_keys + 2 * row, ids)
    max_score, argmax = tl.max(score, 0, return_indices=True)
    max_logit = tl.maximum(tl.max(logit), -1e38)
    partial = partials + (row * tl.num_programs(0) + tile) * 4
    tl.store(partial, max_score)
    tl.store(partial + 1, argmax.to(tl.float32))
    tl.store(partial + 2, max_logit)
    tl.store(partial + 3, fixed_point_sum(tl.exp(logit - max_logit)))


@triton.jit
def _sample_reduce_kernel(
    logits: tl.tensor,
    partials: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    table: tl.tensor | None,
    places: tl.tensor | None,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    NUM_TILES: tl.constexpr,
    PADDED_TILES: tl.constexpr,
) -> None:
    """Combine the partial results of one row's tiles into its token and that token's logprob."""
    row, tiles = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_TILES)
    partial = partials + (row * NUM_TILES + tiles) * 4
    max_score, tile = tl.max(tl.load(partial, tiles < NUM_TILES, other=float("-inf")), 0, return_indices=True)
    # Whatever the logits hold, the token is in the vocabulary: the next step embeds it before the host has looked.
    tile = tl.minimum(tile, NUM_TILES - 1)
    token = tile * BLOCK + tl.load(partials + (row * NUM_TILES + tile) * 4 + 1).to(tl.int32)
    token = tl.minimum(token, VOCAB_SIZE - 1)
    tile_maxima = tl.load(partial + 2, tiles < NUM_TILES, other=float("-inf"))
    max_logit = tl.max(tile_maxima)
    sum_exp = tl.sum(tl.load(partial + 3, tiles < NUM_TILES, other=0.0) * tl.exp(tile_maxima - max_logit))
    logprob = tl.load(logits + row * VOCAB_SIZE + token).to(tl.float32) - max_logit - tl.log(sum_exp)
    tl.store(tokens + row, token)
    if table is not None:
        tl.store(table + tl.load(places + row), token)
    tl.store(logprobs + row, tl.where(max_score > float("-inf"), logprob, float("nan")))


def sample(
    logits: Tensor,
    scores: Tensor,
    temperature: Tensor,
    cutoffs: Tensor,
    noise_keys: Tensor,
    store: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Sample a token from each row of `scores`, and return the tokens with their logprobs under `logits`."""
    num_rows, vocab_size = logits.shape
    num_tiles = cdiv(vocab_size, BLOCK)
    partials = logits.new_empty(num_rows, num_tiles, 4, dtype=torch.float32)
    tokens = logits.new_empty(num_rows, dtype=torch.int32)
    logprobs = logits.new_empty(num_rows, dtype=torch.float32)
    _sample_tiles_kernel[(num_tiles, num_rows)](
        logits, scores, temperature, cutoffs, noise_keys, partials, vocab_size, BLOCK, num_warps=8
    )
    _sample_reduce_kernel[(num_rows,)](
        logits, partials, tokens, logprobs, *(store or (None, None)),
        vocab_size, BLOCK, num_tiles, next_power_of_2(num_tiles), num_warps=1,
    )  # fmt: skip
    return tokens, logprobs


@triton.jit
def _verify_kernel(
    sampled: tl.tensor,
    rows: tl.tensor,
    drafts: tl.tensor,
    rejected: tl.tensor,
    NUM_ROWS: tl.constexpr,
    MAX_DRAFTS: tl.constexpr,
    PADDED_DEPTHS: tl.constexpr,
) -> None:
    """Give the verdict on one sequence's drafts."""
    sequence, depths = tl.program_id(0), tl.arange(0, PADDED_DEPTHS)
    row = tl.load(rows + sequence)
    own_drafts = tl.load(drafts + sequence * MAX_DRAFTS + depths, depths < MAX_DRAFTS, other=-1)
    tokens = tl.load(sampled + depths * NUM_ROWS + row, depths <= MAX_DRAFTS, other=0)
    num_accepted = tl.min(tl.where(tokens == own_drafts, PADDED_DEPTHS, depths))
    tl.store(sampled + row, tl.sum(tl.where(depths == num_accepted, tokens, 0)))
    tl.store(rejected + row, tl.sum((own_drafts >= 0).to(tl.int32)) - num_accepted)


def verify_drafts(sampled: Tensor, rows: Tensor, drafts: Tensor, rejected: Tensor) -> None:
    """Store each sequence's last token that stands as its first in `sampled`, and count its rejected drafts."""
    num_depths, num_rows = sampled.shape
    _verify_kernel[(len(rows),)](
        sampled, rows, drafts, rejected, num_rows, num_depths - 1, next_power_of_2(num_depths), num_warps=1
    )
