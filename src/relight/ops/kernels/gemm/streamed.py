"""The GEMM for small M, which is bound by how fast it streams the weight from memory.

It loads through plain pointers, so it takes any shape. It also runs grouped GEMMs, block-wise FP8 scales and narrow
weights.

With 16-bit inputs (W8A16), an FP8 weight is scaled and rounded before it is multiplied, exactly as `fp8.dequantize`
does it. With FP8 inputs (W8A8), the scales apply to sums: to the whole sum, or to those of `DOT_K` input features.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from relight.ops.kernels.fp8 import upcast
from relight.ops.kernels.gemm.dot import dot_from_registers
from relight.ops.kernels.gemm.epilogue import (
    Fp8Scales,
    apply_bias_and_gate,
    apply_channel_scales,
    fusion_options,
    weight_offsets_n,
)
from relight.ops.kernels.gemm.segments import PANEL, add_splits, fold_at_boundary, segment_start, split_k_buffers
from relight.ops.kernels.gemm.table import MAX_SCALED_K, Tile
from relight.ops.kernels.gemm.tile_scheduler import (
    ExpertRouting,
    count_tiles_m,
    routing_arguments,
    swizzle_tile,
    tile_rows,
)
from relight.ops.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait, prefetch_l2
from relight.ops.kernels.sizes import cdiv

# Up to this K, the next kernel may start as soon as this one does. Beyond it, it starts near this one's end. A measured
# tile may say otherwise.
MAX_EARLY_LAUNCH_K = 4096
NUM_PREFETCHES = tl.constexpr(8)  # of 64 bytes each, per output feature, while the previous kernel still runs


@triton.jit(do_not_specialize=["m", "num_tiles_m", "launches_early"])
def _streamed_gemm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    partials: tl.tensor | None,
    counters: tl.tensor | None,
    x_scales: tl.tensor | None,
    weight_scales: tl.tensor | None,
    group_stride: int,
    GROUP_SIZE: tl.constexpr,
    expert_rows: tl.tensor | None,
    IS_LISTED: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    ROWS_PER_INPUT: tl.constexpr,
    m: int,
    num_tiles_m: int,
    n_out: int,
    k: int,
    launches_early: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DOT_K: tl.constexpr,  # divides both `BLOCK_K` and `GROUP_SIZE`
    NUM_SEGMENTS: tl.constexpr,  # if there are several, `BLOCK_K` divides a panel
    SPLIT_K: tl.constexpr,  # the programs that share a tile: 1 or `NUM_SEGMENTS`
    NUM_STAGES: tl.constexpr,
    GATED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    BLOCK_N_OUT: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    DTYPE: tl.constexpr = out.dtype.element_ty
    tile_id, split = tl.program_id(0) // SPLIT_K, tl.program_id(0) % SPLIT_K
    tile_m, tile_n = swizzle_tile(tile_id, num_tiles_m, tl.cdiv(n_out, BLOCK_N_OUT))
    offs_m, mask_m, expert = tile_rows(tile_m, m, expert_rows, IS_LISTED, NUM_EXPERTS, BLOCK_M, USE_PDL)
    if launches_early:  # It must follow the wait in `tile_rows`, as `pdl` explains.
        pdl_launch_dependents(USE_PDL)
    if expert == NUM_EXPERTS:
        return
    offs_n = weight_offsets_n(tile_n * BLOCK_N_OUT, n_out, BLOCK_N, BLOCK_N_OUT)
    offs_n += expert * n_out * (BLOCK_N // BLOCK_N_OUT)
    weight += offs_n.to(tl.int64)[:, None] * k
    num_panels, first_k, end_k = tl.cdiv(k, PANEL), 0, k
    if SPLIT_K > 1:
        first_k = segment_start(split, num_panels, SPLIT_K) * PANEL
        end_k = segment_start(split + 1, num_panels, SPLIT_K) * PANEL
    if USE_PDL and expert_rows is None:
        prefetch_k = tl.arange(0, NUM_PREFETCHES) * (512 // weight.dtype.element_ty.primitive_bitwidth)
        prefetch_l2(weight + tl.minimum(first_k + prefetch_k, k - 1)[None, :])
        pdl_wait(USE_PDL)
    if x_scales is not None:  # After the loop, nothing would hide this load's latency.
        row_scales = tl.load(x_scales + offs_m // ROWS_PER_INPUT, mask_m, other=0.0)

    W8A16: tl.constexpr = weight_scales is not None and x_scales is None
    if W8A16 and not GROUP_SIZE:
        scales = tl.load(weight_scales + offs_n)[:, None]
    # The weight is the left operand, because the tensor cores want that operand's tile 64 high.
    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    total = tl.zeros_like(acc)
    # Giving `num_stages` to the loop, and not to the launch, pipelines the loads of the scales too.
    for start_k in tl.range(first_k, end_k, BLOCK_K, num_stages=NUM_STAGES):
        for part in tl.static_range(BLOCK_K // DOT_K):
            offs_k = start_k + part * DOT_K + tl.arange(0, DOT_K)[None, :]
            a = tl.load(x + offs_m // ROWS_PER_INPUT * k + offs_k, mask_m & (offs_k < k), other=0.0)
            w = tl.load(weight + offs_k, offs_k < k, other=0.0, eviction_policy="evict_first" if BLOCK_M < 64 else "")
            if GROUP_SIZE:
                group = tl.minimum(start_k + part * DOT_K, k - 1) // GROUP_SIZE
                scales = tl.load(weight_scales + group * group_stride + offs_n)[:, None]
            if W8A16:
                w = upcast(w, tl.float32) * scales
            if not a.dtype.is_fp8():
                a, w = upcast(a, DTYPE), upcast(w, DTYPE)
            if GROUP_SIZE and not W8A16:
                acc = tl.fma(tl.dot(w, a.T, input_precision="ieee"), scales, acc)
            elif W8A16:
                acc = dot_from_registers(w, a.T, acc)
            else:
                acc = tl.dot(w, a.T, acc, input_precision="ieee")
        if SPLIT_K < NUM_SEGMENTS:
            total, acc = fold_at_boundary(total, acc, start_k + BLOCK_K, num_panels, NUM_SEGMENTS)
    pdl_launch_dependents(USE_PDL)
    if SPLIT_K < NUM_SEGMENTS:
        acc += total
    if SPLIT_K > 1:
        is_last, acc = add_splits(acc, mask_m, partials, counters, tile_id, split, SPLIT_K)
        if not is_last:
            return
    columns = tile_n * BLOCK_N_OUT + tl.arange(0, BLOCK_N_OUT)[None, :]
    channel_scales = None if GROUP_SIZE or W8A16 else weight_scales
    scaled = apply_channel_scales(acc.T, channel_scales, offs_n)
    if x_scales is not None:
        scaled *= row_scales
    result = apply_bias_and_gate(scaled, bias, offs_n, DTYPE, GATED)
    tl.store(out + offs_m * n_out + columns, result, mask_m & (columns < n_out))


def launch(
    x: Tensor,
    weight: Tensor,
    scales: Fp8Scales,
    bias: Tensor | None,
    out: Tensor,
    gated: bool,
    tile: Tile,
    num_segments: int,
    routing: ExpertRouting | None = None,
) -> None:
    """Compute a GEMM into `out` with the streamed kernel."""
    m, n_out = out.shape
    k = x.shape[1]
    block_n_out = tile.block_n // 2 if gated else tile.block_n
    num_tiles_m = count_tiles_m(m, tile.block_m, routing)
    num_tiles, split_k = num_tiles_m * cdiv(n_out, block_n_out), num_segments if tile.split_k else 1
    block_k = tile.block_k
    if scales.x is not None and scales.group_size:
        # The sums that are scaled must have one length in every tile, so a shorter tile is lengthened.
        dot_k = math.gcd(MAX_SCALED_K, scales.group_size)
        block_k = max(block_k, dot_k)
    else:
        dot_k = math.gcd(block_k, scales.group_size)
    launches_early = k <= MAX_EARLY_LAUNCH_K if tile.launches_early is None else tile.launches_early
    _streamed_gemm_kernel[(num_tiles * split_k,)](
        x, weight, bias, out, *split_k_buffers(x, tile, num_tiles, split_k),
        scales.x, scales.weight, scales.group_stride, scales.group_size,
        *routing_arguments(routing),
        m, num_tiles_m, n_out, k, int(launches_early),
        tile.block_m, tile.block_n, block_k, dot_k, num_segments, split_k, tile.num_stages, gated,
        num_warps=tile.num_warps, **fusion_options(scales.x, bias), **pdl_options(),
    )  # fmt: skip
