"""The GEMM for larger M, which moves its tiles with the Tensor Memory Accelerator (TMA).

Each row of its operands and of its output must be a multiple of 16 bytes. An FP8 weight must have per-channel
scales and FP8 inputs. An integer or FP4 weight comes dequantized, and is added up in its `segments`.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from relight.ops.kernels import device
from relight.ops.kernels.fp8 import upcast
from relight.ops.kernels.gemm.epilogue import (
    Fp8Scales,
    apply_bias_and_gate,
    apply_channel_scales,
    fusion_options,
    weight_offsets_n,
)
from relight.ops.kernels.gemm.segments import PANEL, fold_at_boundary
from relight.ops.kernels.gemm.table import Tile
from relight.ops.kernels.gemm.tile_scheduler import swizzle_tile
from relight.ops.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait, prefetch_l2
from relight.ops.kernels.sizes import cdiv, next_power_of_2

MAX_PREFETCH_BYTES = 2**22  # of the weight; prefetching four times as much is slower than prefetching nothing


@triton.jit
def _compute_tile(
    tile_id: tl.tensor,
    acc: tl.tensor,  # [BLOCK_M, BLOCK_N] of zeros
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    bias: tl.tensor | None,
    out: tl.tensor_descriptor,
    x_scales: tl.tensor | None,
    weight_scales: tl.tensor | None,
    m: int,
    n_out: int,
    k: int,
    NUM_PANELS: tl.constexpr,
    NUM_SEGMENTS: tl.constexpr,
    LAUNCH_DEPENDENTS: tl.constexpr,  # whether the next kernel may start after the main loop
) -> tl.tensor:
    """Compute and store one tile of the output, and return the cleared accumulator for the next."""
    BLOCK_M: tl.constexpr = x.block_shape[0]
    BLOCK_K: tl.constexpr = x.block_shape[1]
    BLOCK_N_OUT: tl.constexpr = weight.block_shape[1]
    BLOCK_N: tl.constexpr = weight.block_shape[0] * BLOCK_N_OUT
    tile_m, tile_n = swizzle_tile(tile_id, tl.cdiv(m, BLOCK_M), tl.cdiv(n_out, BLOCK_N_OUT))
    # Rows past the end are slow to fetch, so the last tile moves back, and writes some results a second time.
    first_row = tl.maximum(tl.minimum(tile_m * BLOCK_M, m - BLOCK_M), 0)
    first_column = tile_n * BLOCK_N_OUT
    total = tl.zeros_like(acc)
    end_k = NUM_PANELS * PANEL if NUM_SEGMENTS > 1 else k  # the last segment is folded at the end of a whole panel
    for tile_k in range(tl.cdiv(end_k, BLOCK_K)):
        a = x.load([first_row, tile_k * BLOCK_K])
        w = weight.load([0, first_column, tile_k * BLOCK_K]).reshape(BLOCK_N, BLOCK_K)
        if not a.dtype.is_fp8():
            a, w = upcast(a, out.dtype), upcast(w, out.dtype)
        acc = tl.dot(a, w.T, acc)
        if NUM_SEGMENTS > 1:
            total, acc = fold_at_boundary(total, acc, (tile_k + 1) * BLOCK_K, NUM_PANELS, NUM_SEGMENTS)
    if NUM_SEGMENTS == 1:
        total, acc = acc, tl.zeros_like(acc)
    pdl_launch_dependents(LAUNCH_DEPENDENTS)
    offs_n = weight_offsets_n(first_column, n_out, BLOCK_N, BLOCK_N_OUT)
    offs_m = first_row + tl.arange(0, BLOCK_M)[:, None]
    total = apply_channel_scales(total, weight_scales, offs_n)
    if x_scales is not None:
        total *= tl.load(x_scales + offs_m, offs_m < m, other=0.0)
    out.store([first_row, first_column], apply_bias_and_gate(total, bias, offs_n, out.dtype, BLOCK_N > BLOCK_N_OUT))
    return acc


@triton.jit(do_not_specialize=["m", "num_tiles"])
def _tma_gemm_kernel(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,  # [2 if gated else 1, n_out, k]
    bias: tl.tensor | None,
    out: tl.tensor_descriptor,
    x_scales: tl.tensor | None,
    weight_scales: tl.tensor | None,
    m: int,
    n_out: int,
    k: int,
    num_tiles: int,
    weight_ptr: tl.tensor,  # the weight's address, for prefetching
    NUM_PREFETCHES: tl.constexpr,  # of 64 bytes each, per output feature, while earlier kernels still run
    NUM_PANELS: tl.constexpr,  # 0 if there is one segment, so that such GEMMs share a kernel whatever their K
    NUM_SEGMENTS: tl.constexpr,
    PERSISTENT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    BLOCK_M: tl.constexpr = x.block_shape[0]
    BLOCK_N_OUT: tl.constexpr = weight.block_shape[1]
    BLOCK_N: tl.constexpr = weight.block_shape[0] * BLOCK_N_OUT
    if USE_PDL and NUM_PREFETCHES:
        tile_m, tile_n = swizzle_tile(tl.program_id(0), tl.cdiv(m, BLOCK_M), tl.cdiv(n_out, BLOCK_N_OUT))
        if tile_m == 0:
            offs_n = weight_offsets_n(tile_n * BLOCK_N_OUT, n_out, BLOCK_N, BLOCK_N_OUT).to(tl.int64)
            prefetch_k = tl.arange(0, NUM_PREFETCHES) * (512 // weight_ptr.dtype.element_ty.primitive_bitwidth)
            prefetch_k = tl.minimum(prefetch_k, k - 1)
            prefetch_l2(weight_ptr + offs_n[:, None] * k + prefetch_k[None, :])
    pdl_wait(USE_PDL)
    # A tile's last segment leaves the accumulator clear. If the next tile cleared it too, ptxas would make every WGMMA
    # wait for the one before.
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    if PERSISTENT:
        for tile_id in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), flatten=True):
            acc = _compute_tile(
                tile_id,
                acc,
                x,
                weight,
                bias,
                out,
                x_scales,
                weight_scales,
                m,
                n_out,
                k,
                NUM_PANELS,
                NUM_SEGMENTS,
                False,
            )
    else:
        tile_id = tl.program_id(0)
        _compute_tile(
            tile_id, acc, x, weight, bias, out, x_scales, weight_scales, m, n_out, k, NUM_PANELS, NUM_SEGMENTS, USE_PDL
        )


def launch(
    x: Tensor,
    weight: Tensor,
    scales: Fp8Scales,
    bias: Tensor | None,
    out: Tensor,
    gated: bool,
    tile: Tile,
    num_segments: int = 1,
) -> None:
    """Compute a GEMM into `out` with the TMA kernel, which is persistent if the tile says so.

    With several segments, the tile's `block_k` must divide a panel.
    """
    m, n_out = out.shape
    k = x.shape[1]
    num_projections = 2 if gated else 1
    block_n_out = tile.block_n // num_projections
    num_tiles = cdiv(m, tile.block_m) * cdiv(n_out, block_n_out)
    persistent = tile.kernel == "persistent"
    if persistent:
        num_programs = min(num_tiles, device.properties().num_sms)
        num_prefetches = 0
    else:
        num_programs = num_tiles
        max_prefetches = MAX_PREFETCH_BYTES // (64 * len(weight))
        num_prefetches = min(next_power_of_2(max_prefetches + 1) // 2, 16)  # rounded down to a power of 2
    num_panels = cdiv(k, PANEL.value) if num_segments > 1 else 0
    x_desc = TensorDescriptor.from_tensor(x, [tile.block_m, tile.block_k])
    weight_desc = TensorDescriptor(
        weight,
        shape=[num_projections, n_out, k],
        strides=[n_out * k, k, 1],
        block_shape=[num_projections, block_n_out, tile.block_k],
    )
    out_desc = TensorDescriptor.from_tensor(out, [tile.block_m, block_n_out])
    _tma_gemm_kernel[(num_programs,)](
        x_desc, weight_desc, bias, out_desc, scales.x, scales.weight,
        m, n_out, k, num_tiles, weight, num_prefetches, num_panels, num_segments, persistent,
        num_warps=tile.num_warps, num_stages=tile.num_stages, **fusion_options(scales.weight, bias), **pdl_options(),
    )  # fmt: skip
