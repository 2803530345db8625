"""The GEMM of one token with an FP8 weight that has scales for blocks of 128, in W8A8. Its time is mostly latency.

A program loads its whole part of the weight while earlier kernels still run, and quantizes the token itself. To give
every SM a part, it takes only a few output features, whose blocks along K it stacks as the rows of one dot. The token's
blocks are that dot's columns, so each block's sum lies on a diagonal, with the bits that it has in the other kernels.
"""

import triton
import triton.language as tl
from torch import Tensor

from relight.ops.kernels.fp8 import for_kernels, quantize_values, token_scale, upcast
from relight.ops.kernels.gemm.epilogue import apply_bias_and_gate, fusion_options, weight_offsets_n
from relight.ops.kernels.gemm.segments import unstack
from relight.ops.kernels.gemm.table import MAX_SCALED_K, Tile
from relight.ops.kernels.gemm.tile_scheduler import ExpertRouting
from relight.ops.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from relight.ops.kernels.sizes import cdiv
from relight.ops.weights import Fp8Weight

BLOCK = tl.constexpr(MAX_SCALED_K)
MIN_COLUMNS = tl.constexpr(16)  # A narrower dot gets other tensor core instructions, which round FP8's sums otherwise.


@triton.jit
def _gemv_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    weight_scales: tl.tensor,
    group_stride: int,
    experts: tl.tensor | None,  # [output rows]
    IS_SETTLED: tl.constexpr,
    ROWS_PER_INPUT: tl.constexpr,
    n_out: int,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STACKED: tl.constexpr,  # the blocks of each output feature in one dot
    GATED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    BLOCK_N_OUT: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    COLUMNS: tl.constexpr = max(STACKED, MIN_COLUMNS)
    row, first_column = tl.program_id(1), tl.program_id(0) * BLOCK_N_OUT
    offs_n = weight_offsets_n(first_column, n_out, BLOCK_N, BLOCK_N_OUT)
    if experts is not None:
        if not IS_SETTLED:
            pdl_wait(USE_PDL)
        offs_n += tl.load(experts + row, volatile=True) * n_out * (BLOCK_N // BLOCK_N_OUT)
    pdl_launch_dependents(USE_PDL)  # It must follow the wait for the routing, as `pdl` explains.

    weights, scales, inputs = (), (), ()
    stacked_n = tl.broadcast_to(offs_n[:, None], BLOCK_N, STACKED).reshape(BLOCK_N * STACKED)
    for first in tl.static_range(0, K // BLOCK, STACKED):
        blocks = first + tl.arange(0, BLOCK_N * STACKED) % STACKED
        exists = blocks < K // BLOCK
        starts = weight + stacked_n.to(tl.int64) * K + blocks * BLOCK
        w = tl.load(starts[:, None] + tl.arange(0, BLOCK), exists[:, None], other=0.0, eviction_policy="evict_first")
        block_scales = tl.load(weight_scales + blocks * group_stride + stacked_n, exists, other=0.0)
        weights += (w,)  # type: ignore[assignment]
        scales += (block_scales,)  # type: ignore[assignment]
    pdl_wait(USE_PDL)

    magnitudes = tl.zeros([COLUMNS, BLOCK], tl.float32)
    for first in tl.static_range(0, K // BLOCK, STACKED):
        offs_k = (first + tl.arange(0, COLUMNS))[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
        values = tl.load(x + row // ROWS_PER_INPUT * K + offs_k, offs_k < K, other=0.0).to(tl.float32)
        magnitudes = tl.maximum(magnitudes, tl.abs(values))
        inputs += (values,)  # type: ignore[assignment]
    x_scale = token_scale(magnitudes)

    row_blocks, column_blocks = tl.arange(0, BLOCK_N * STACKED)[:, None] % STACKED, tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros([1, BLOCK_N], tl.float32)
    for dot in tl.static_range(len(weights)):
        w, a = weights[dot], quantize_values(inputs[dot], x_scale, weight.dtype.element_ty)
        if not a.dtype.is_fp8():
            w, a = upcast(w, tl.float16), upcast(a, tl.float16)
        # The padding is masked, and not multiplied by zeros: ptxas has left garbage where it knew inputs to be zeros.
        is_own = (row_blocks == column_blocks) & (dot * STACKED + row_blocks < K // BLOCK)
        sums = tl.sum(tl.where(is_own, tl.dot(w, a.T), 0.0), 1)
        block_sums = unstack(sums.reshape(1, BLOCK_N, STACKED))
        factors = unstack(scales[dot].reshape(1, BLOCK_N, STACKED))
        for block in tl.static_range(STACKED):
            total = tl.fma(block_sums[block], factors[block], total)
    result = apply_bias_and_gate(total * x_scale, bias, offs_n, out.dtype.element_ty, GATED)
    columns = first_column + tl.arange(0, BLOCK_N_OUT)[None, :]
    tl.store(out + row * n_out + columns, result, columns < n_out)


def launch(
    x: Tensor,
    weight: Fp8Weight,
    bias: Tensor | None,
    out: Tensor,
    gated: bool,
    tile: Tile,
    routing: ExpertRouting | None,
) -> None:
    """Compute one token's GEMM into `out`, which has a row for each of its experts if there is a `routing`."""
    m, n_out = out.shape
    routed = (routing.expert_rows, routing.is_settled, routing.rows_per_input) if routing else (None, False, 1)
    _gemv_kernel[cdiv(n_out * (1 + gated), tile.block_n), m](
        x, for_kernels(weight.values), bias, out, weight.scales, weight.scales.stride(0), *routed,
        n_out, x.shape[1], tile.block_n, tile.block_k // MAX_SCALED_K, gated,
        num_warps=tile.num_warps, **fusion_options(weight.scales, bias), **pdl_options(),
    )  # fmt: skip
