"""Top-k, top-p and min-p without a sort. Each is a cutoff on the score, found by a binary search over its bits.

A score is a logit after penalties and bans.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from relight.ops.kernels.reductions import fixed_point_sum
from relight.ops.kernels.sizes import next_power_of_2

MAX_BLOCK = 16384
# How many leading bits of a float32 it takes to tell the values of a dtype apart.
SIGNIFICANT_BITS = {torch.bfloat16: 16, torch.float16: 19, torch.float32: 32}


@triton.jit
def _key_to_float(key: tl.tensor) -> tl.tensor:
    """Convert a radix-sort key, which is a float's rank among all floats as an unsigned integer, to that float."""
    return tl.where(key >> 31 == 1, key ^ 0x80000000, key ^ 0xFFFFFFFF).to(tl.float32, bitcast=True)


@triton.jit
def _mass_above(
    scores: tl.tensor,
    cutoff: tl.tensor,
    max_score: tl.tensor,
    inv_temperature: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Sum the unnormalized probabilities of the finite scores from `cutoff` up. `inv_temperature` 0 counts them."""
    mass = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCAB_SIZE, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        score = tl.load(scores + ids, ids < VOCAB_SIZE, other=float("-inf")).to(tl.float32)
        kept = (score >= cutoff) & (score > float("-inf"))
        mass += tl.where(kept, tl.exp((score - max_score) * inv_temperature), 0.0)
    return fixed_point_sum(mass)


@triton.jit
def _raise_cutoff(
    scores: tl.tensor,
    cutoff: tl.tensor,
    min_mass: tl.tensor,
    max_score: tl.tensor,
    inv_temperature: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """Return the highest cutoff that keeps at least `min_mass`, or `cutoff` if that is higher."""
    key, bit = tl.full([], 0, tl.uint32), tl.full([], 0x80000000, tl.uint32)
    for _ in range(BITS):
        mass = _mass_above(scores, _key_to_float(key | bit), max_score, inv_temperature, VOCAB_SIZE, BLOCK)
        key, bit = tl.where(mass >= min_mass, key | bit, key), bit >> 1
    return tl.where(_key_to_float(key) > cutoff, _key_to_float(key), cutoff)


@triton.jit
def _cutoffs_kernel(
    scores: tl.tensor,
    temperatures: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    cutoffs: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    scores += row * VOCAB_SIZE
    maxima = tl.full([BLOCK], float("-inf"), tl.float32)
    for start in range(0, VOCAB_SIZE, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        maxima = tl.maximum(maxima, tl.load(scores + ids, ids < VOCAB_SIZE, other=float("-inf")).to(tl.float32))
    max_score = tl.max(maxima)
    temperature = tl.maximum(tl.load(temperatures + row), 1e-5)
    k, p = tl.load(top_k + row).to(tl.float32), tl.load(top_p + row)

    cutoff = max_score + temperature * tl.log(tl.load(min_p + row))
    if k > 0:
        cutoff = _raise_cutoff(scores, cutoff, k, max_score, 0.0, VOCAB_SIZE, BLOCK, BITS)
    if p < 1:
        min_mass = p * _mass_above(scores, cutoff, max_score, 1 / temperature, VOCAB_SIZE, BLOCK)
        cutoff = _raise_cutoff(scores, cutoff, min_mass, max_score, 1 / temperature, VOCAB_SIZE, BLOCK, BITS)
    tl.store(cutoffs + row, cutoff)


def find_cutoffs(scores: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """Return, for each row of `scores`, the cutoff that applies min-p, then top-k, then top-p."""
    num_rows, vocab_size = scores.shape
    cutoffs = scores.new_empty(num_rows, dtype=torch.float32)
    block = min(MAX_BLOCK, next_power_of_2(vocab_size))
    bits = SIGNIFICANT_BITS[scores.dtype]
    _cutoffs_kernel[(num_rows,)](
        scores, temperature, top_k, top_p, min_p, cutoffs, vocab_size, block, bits, num_warps=32
    )
    return cutoffs
