"""The GEMM for larger M, which moves its tiles with the Tensor Memory Accelerator (TMA).

Each row of its operands and of its output must be a multiple of 16 bytes. An FP8 weight must have per-channel scales.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from relight.ops.kernels import device
from relight.ops.kernels.fp8 import upcast
from relight.ops.kernels.gemm.epilogue import Fp8Scales, apply_bias_and_gate, apply_scales, weight_offsets_n
from relight.ops.kernels.gemm.table import Tile
from relight.ops.kernels.gemm.tile_scheduler import swizzle_tile
from relight.ops.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait, prefetch_l2

MAX_PREFETCH_BYTES = 2**22  # of the weight; prefetching four times as much is slower than prefetching nothing


@triton.jit
def _compute_tile(
    tile_id: tl.tensor,
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    bias: tl.tensor | None,
    out: tl.tensor_descriptor,
    x_scales: tl.tensor | None,
    weight_scales: tl.tensor | None,
    m: int,
    n_out: int,
    k: int,
    LAUNCH_DEPENDENTS: tl.constexpr,  # whether the next kernel may start after the main loop
) -> None:
    """Compute and store one tile of the output."""
    BLOCK_M: tl.constexpr = x.block_shape[0]
    BLOCK_K: tl.constexpr = x.block_shape[1]
    BLOCK_N_OUT: tl.constexpr = weight.block_shape[1]
    BLOCK_N: tl.constexpr = weight.block_shape[0] * BLOCK_N_OUT
    tile_m, tile_n = swizzle_tile(tile_id, tl.cdiv(m, BLOCK_M), tl.cdiv(n_out, BLOCK_N_OUT))
    # Rows past the end are slow to fetch, so the last tile moves back, and writes some results a second time.
    first_row = tl.maximum(tl.minimum(tile_m * BLOCK_M, m - BLOCK_M), 0)
    first_column = tile_n * BLOCK_N_OUT
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for tile_k in range(tl.cdiv(k, BLOCK_K)):
        a = x.load([first_row, tile_k * BLOCK_K])
        w = weight.load([0, first_column, tile_k * BLOCK_K]).reshape(BLOCK_N, BLOCK_K)
        if not a.dtype.is_fp8():
            a, w = upcast(a, out.dtype), upcast(w, out.dtype)
        acc = tl.dot(a, w.T, acc)
    pdl_launch_dependents(LAUNCH_DEPENDENTS)
    offs_n = weight_offsets_n(first_column, n_out, BLOCK_N, BLOCK_N_OUT)
    offs_m = first_row + tl.arange(0, BLOCK_M)[:, None]
    acc = apply_scales(acc, x_scales, offs_m, offs_m < m, weight_scales, offs_n)
    out.store([first_row, first_column], apply_bias_and_gate(acc, bias, offs_n, out.dtype, BLOCK_N > BLOCK_N_OUT))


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
    PERSISTENT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    if USE_PDL and NUM_PREFETCHES:
        BLOCK_N_OUT: tl.constexpr = weight.block_shape[1]
        BLOCK_N: tl.constexpr = weight.block_shape[0] * BLOCK_N_OUT
        tile_m, tile_n = swizzle_tile(tl.program_id(0), tl.cdiv(m, x.block_shape[0]), tl.cdiv(n_out, BLOCK_N_OUT))
        if tile_m == 0:
            offs_n = weight_offsets_n(tile_n * BLOCK_N_OUT, n_out, BLOCK_N, BLOCK_N_OUT).to(tl.int64)
            prefetch_k = tl.arange(0, NUM_PREFETCHES) * (512 // weight_ptr.dtype.element_ty.primitive_bitwidth)
            prefetch_k = tl.minimum(prefetch_k, k - 1)
            prefetch_l2(weight_ptr + offs_n[:, None] * k + prefetch_k[None, :])
    pdl_wait(USE_PDL)
    if PERSISTENT:
        for tile_id in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), flatten=True):
            _compute_tile(tile_id, x, weight, bias, out, x_scales, weight_scales, m, n_out, k, False)
    else:
        _compute_tile(tl.program_id(0), x, weight, bias, out, x_scales, weight_scales, m, n_out, k, USE_PDL)


def launch(
    x: Tensor, weight: Tensor, scales: Fp8Scales, bias: Tensor | None, out: Tensor, gated: bool, tile: Tile
) -> None:
    """Compute a GEMM into `out` with the TMA kernel, which is persistent if the tile says so."""
    m, n_out = out.shape
    k = x.shape[1]
    num_projections = 2 if gated else 1
    block_n_out = tile.block_n // num_projections
    num_tiles = triton.cdiv(m, tile.block_m) * triton.cdiv(n_out, block_n_out)
    persistent = tile.kernel == "persistent"
    if persistent:
        num_programs = min(num_tiles, device.properties().num_sms)
        num_prefetches = 0
    else:
        num_programs = num_tiles
        max_prefetches = MAX_PREFETCH_BYTES // (64 * len(weight))
        num_prefetches = min(triton.next_power_of_2(max_prefetches + 1) // 2, 16)  # rounded down to a power of 2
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
        m, n_out, k, num_tiles, weight, num_prefetches, persistent,
        num_warps=tile.num_warps, num_stages=tile.num_stages, **pdl_options(),
    )  # fmt: skip
