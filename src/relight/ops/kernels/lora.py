"""LoRA's update of a linear layer, for a step whose tokens take different adapters.

The host groups the tokens into tiles of one slot each, once for all layers. The *shrink* kernel multiplies a tile's
inputs by A, and the *expand* kernel multiplies the result by B and adds it to the layer's output.

The bits do not depend on the batch. Every tile has one shape, and the sum along K is cut into fixed segments, which are
added in order whether or not each had a program of its own.
"""

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor, float32

from relight.core.lora import NO_SLOT
from relight.ops import weights
from relight.ops.kernels.gemm.epilogue import apply_gate
from relight.ops.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from relight.ops.kernels.sizes import cdiv
from relight.ops.settings import Activation
from relight.ops.weights import LoRAWeights

BLOCK_M, BLOCK_K, BLOCK_N = tl.constexpr(16), tl.constexpr(128), tl.constexpr(256)
BLOCK_R = tl.constexpr(weights.RANK_STEP)
NUM_SEGMENTS = tl.constexpr(8)
MAX_SPLIT_TILES = 96  # more tiles than this fill the GPU without split-K


def plan_lora(slots: NDArray[np.int64], num_slots: int) -> NDArray[np.int32]:
    """Return the tokens of every tile, where -1 stands for none, followed by the slot of every tile."""
    block = BLOCK_M.value
    max_tiles = min(len(slots), cdiv(len(slots), block) + num_slots)
    counts = np.bincount(slots - NO_SLOT, minlength=1 + num_slots)
    tiles = -(-counts // block)
    gaps = tiles * block - counts
    plan = np.full(max_tiles * (block + 1), NO_SLOT, np.int32)
    plan[np.arange(len(slots)) + (gaps.cumsum() - gaps).repeat(counts)] = np.argsort(slots, kind="stable")
    plan[max_tiles * block :][: tiles.sum()] = np.arange(NO_SLOT, num_slots).repeat(tiles)
    return plan


@triton.jit
def _load_tile(plan: tl.tensor, tile: tl.tensor, num_tiles: int) -> tuple[tl.tensor, tl.tensor]:
    """Return a tile's tokens as a column, and its slot."""
    tokens = tl.load(plan + tile * BLOCK_M + tl.arange(0, BLOCK_M))
    return tokens.to(tl.int64)[:, None], tl.load(plan + num_tiles * BLOCK_M + tile).to(tl.int64)


@triton.jit
def _shrunk_offsets(
    tile: tl.tensor, matrix: tl.tensor, first_rank: tl.tensor, max_rank: int, num_matrices: int, SPLIT_K: tl.constexpr
) -> tl.tensor:
    """Locate the first split's part in `shrunk`, which is [tiles, matrices, rank steps, SPLIT_K, BLOCK_M, BLOCK_R]."""
    start = ((tile.to(tl.int64) * num_matrices + matrix) * max_rank + first_rank) * SPLIT_K * BLOCK_M
    return start + tl.arange(0, BLOCK_M)[:, None] * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]


@triton.jit(do_not_specialize=["num_tiles"])
def _lora_shrink_kernel(
    x: tl.tensor,
    a: tl.tensor,
    ranks: tl.tensor,
    plan: tl.tensor,
    shrunk: tl.tensor,
    num_tiles: int,
    k: int,
    MAX_RANK: tl.constexpr,
    NUM_MATRICES: tl.constexpr,
    SPLIT_K: tl.constexpr,  # the programs that share a sum: 1 or `NUM_SEGMENTS`
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(USE_PDL)
    # Programs that read the same inputs run side by side, so all but the first find them in L2.
    part, matrix = tl.program_id(0) // NUM_MATRICES, tl.program_id(0) % NUM_MATRICES
    part, first_rank = part // (MAX_RANK // BLOCK_R), part % (MAX_RANK // BLOCK_R) * BLOCK_R
    tile, split = part // SPLIT_K, part % SPLIT_K
    tokens, slot = _load_tile(plan, tile, num_tiles)
    rank = tl.load(ranks + slot * NUM_MATRICES + matrix, slot >= 0, other=0)
    pdl_wait(USE_PDL)
    if first_rank >= rank:
        return
    a += ((slot * MAX_RANK + first_rank + tl.arange(0, BLOCK_R)[:, None]) * NUM_MATRICES + matrix) * k
    num_blocks = tl.cdiv(k, BLOCK_K)
    total = tl.zeros([BLOCK_M, BLOCK_R], tl.float32)
    for segment in range(split * (NUM_SEGMENTS // SPLIT_K), (split + 1) * (NUM_SEGMENTS // SPLIT_K)):
        acc = tl.zeros_like(total)
        for block in range(segment * num_blocks // NUM_SEGMENTS, (segment + 1) * num_blocks // NUM_SEGMENTS):
            offs_k = block * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
            inputs = tl.load(x + tokens * k + offs_k, (tokens >= 0) & (offs_k < k), other=0.0)
            acc = tl.dot(inputs, tl.load(a + offs_k, offs_k < k, other=0.0).T, acc, input_precision="ieee")
        total += acc
    offsets = _shrunk_offsets(tile, matrix, first_rank, MAX_RANK, NUM_MATRICES, SPLIT_K)
    tl.store(shrunk + offsets + split * BLOCK_M * BLOCK_R, total)


@triton.jit(do_not_specialize=["num_tiles"])
def _lora_expand_kernel(
    out: tl.tensor,
    result: tl.tensor,  # `out` itself, unless there is a gate
    shrunk: tl.tensor,
    b: tl.tensor,
    ranks: tl.tensor,
    owners: tl.tensor,
    plan: tl.tensor,
    num_tiles: int,
    n: int,
    n_out: int,
    MAX_RANK: tl.constexpr,
    NUM_MATRICES: tl.constexpr,
    SPLIT_K: tl.constexpr,
    GATE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(USE_PDL)
    # With a gate, the first half of the features is the gate's, and the second has the matching ones of the rest.
    BLOCK_N_OUT: tl.constexpr = BLOCK_N if GATE is None else BLOCK_N // 2
    tile, block = tl.program_id(0) // tl.cdiv(n_out, BLOCK_N_OUT), tl.program_id(0) % tl.cdiv(n_out, BLOCK_N_OUT)
    index = tl.arange(0, BLOCK_N)[None, :]
    columns = block * BLOCK_N_OUT + index % BLOCK_N_OUT
    features, in_bounds = columns + index // BLOCK_N_OUT * n_out, columns < n_out
    owner = tl.load(owners + features, in_bounds, other=-1)
    tokens, slot = _load_tile(plan, tile, num_tiles)
    max_rank = 0
    for matrix in tl.static_range(NUM_MATRICES):
        max_rank = tl.maximum(max_rank, tl.load(ranks + slot * NUM_MATRICES + matrix, slot >= 0, other=0))
    pdl_wait(USE_PDL)
    if GATE is None and slot < 0:
        return
    values = tl.load(out + tokens * n + features, (tokens >= 0) & in_bounds, other=0.0)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    # Every feature is multiplied by every matrix's `shrunk`, and keeps its own. So no load has to wait for `owner`.
    for first_rank in tl.range(0, max_rank, BLOCK_R, num_stages=1):
        rows = slot * MAX_RANK + first_rank + tl.arange(0, BLOCK_R)[:, None]
        weight = tl.load(b + rows * n + features, in_bounds, other=0.0).to(values.dtype)
        for matrix in tl.static_range(NUM_MATRICES):
            rank = tl.load(ranks + slot * NUM_MATRICES + matrix)
            is_used = tl.where(first_rank < rank, tokens, -1) >= 0
            offsets = _shrunk_offsets(tile, matrix, first_rank, MAX_RANK, NUM_MATRICES, SPLIT_K)
            low = tl.zeros([BLOCK_M, BLOCK_R], tl.float32)
            # If Triton unrolled this loop, it would take each split through shared memory, and not just their sum.
            for split in tl.range(SPLIT_K, num_stages=1):
                low += tl.load(shrunk + offsets + split * BLOCK_M * BLOCK_R, is_used, other=0.0)
            updated = tl.dot(low.to(values.dtype), weight, acc, input_precision="ieee")
            acc = tl.where(owner == tl.where(first_rank < rank, matrix, NUM_MATRICES), updated, acc)
    values = (values.to(tl.float32) + acc).to(values.dtype)
    if GATE is not None:
        values = apply_gate(values, GATE)
    columns = block * BLOCK_N_OUT + tl.arange(0, BLOCK_N_OUT)[None, :]
    tl.store(result + tokens * n_out + columns, values, (tokens >= 0) & (columns < n_out))


def add_lora(x: Tensor, out: Tensor, lora: LoRAWeights, plan: Tensor, gate: Activation | None) -> Tensor:
    """Add each token's update to `out`, and apply any gate."""
    (num_tokens, n), (_, max_rank, num_matrices, k) = out.shape, lora.a.shape
    num_tiles = plan.numel() // (BLOCK_M.value + 1)
    split_k = NUM_SEGMENTS.value if num_tiles <= MAX_SPLIT_TILES else 1
    num_parts, options = num_tiles * num_matrices * (max_rank // BLOCK_R.value) * split_k, pdl_options()
    shrunk = x.new_empty(num_parts * BLOCK_M.value * BLOCK_R.value, dtype=float32)
    sizes = max_rank, num_matrices, split_k
    _lora_shrink_kernel[(num_parts,)](x, lora.a, lora.ranks, plan, shrunk, num_tiles, k, *sizes, num_warps=2, **options)
    n_out = n // 2 if gate else n
    result = out.new_empty(num_tokens, n_out) if gate else out
    _lora_expand_kernel[(num_tiles * cdiv(n, BLOCK_N.value),)](
        out, result, shrunk, lora.b, lora.ranks, lora.owners, plan, num_tiles, n, n_out, *sizes, gate, **options
    )
    return result
