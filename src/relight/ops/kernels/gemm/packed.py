"""Kernels for INT4, INT8 and FP4 weights: a GEMM that dequantizes in registers, and a full dequantization for large M.

Both take one panel at a time along K, and give the same weights.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from relight.ops.kernels import device
from relight.ops.kernels.gemm.dot import dot_from_registers
from relight.ops.kernels.gemm.epilogue import (
    apply_bias_and_gate,
    apply_channel_scales,
    fusion_options,
    weight_offsets_n,
)
from relight.ops.kernels.gemm.segments import PANEL, add_splits, fold_at_boundary, segment_start, split_k_buffers
from relight.ops.kernels.gemm.table import Tile
from relight.ops.kernels.gemm.tile_scheduler import (
    ExpertRouting,
    count_tiles_m,
    routing_arguments,
    swizzle_tile,
    tile_rows,
)
from relight.ops.kernels.gemm.unpack import scale_fp4, scale_int, unpack_fp4, unpack_int
from relight.ops.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait, prefetch_l2
from relight.ops.kernels.sizes import cdiv
from relight.ops.weights import Fp4Weight, PackedWeight

PREFETCH_PANELS = tl.constexpr(8)  # for each program, while the previous kernel still runs
DEQUANTIZE_BLOCK_N = 64
PERMUTE_BLOCK_K = 512


@triton.jit
def _dequantize_panel(
    codes: tl.tensor,  # [BLOCK_N, words] of pointers into the first panel
    scales: tl.tensor,  # [BLOCK_N] of pointers into the first group
    panel: tl.tensor,
    panel_stride: int,
    group_stride: int,
    K: tl.constexpr,
    GROUP_SIZE: tl.constexpr,  # the columns that one word of `scales` covers
    SUBGROUP_SIZE: tl.constexpr,  # consecutive columns of a panel that are sure to share such a word
    COMPUTE_DTYPE: tl.constexpr,
    FP4: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Load one panel of codes, and return its weights as [BLOCK_N, PANEL] of `DTYPE`."""
    words = tl.load(codes + tl.cast(panel, tl.int64) * panel_stride, eviction_policy="evict_first")
    unscaled = unpack_fp4(words, COMPUTE_DTYPE) if FP4 else unpack_int(words, COMPUTE_DTYPE)
    groups = tl.minimum(panel * PANEL + tl.arange(0, PANEL // SUBGROUP_SIZE) * SUBGROUP_SIZE, K - 1) // GROUP_SIZE
    scale_words = tl.load(scales[:, None] + groups[None, :].to(tl.int64) * group_stride)
    w = scale_fp4(unscaled, scale_words) if FP4 else scale_int(unscaled, scale_words, DTYPE)
    return w.reshape(codes.shape[0], PANEL).to(DTYPE)


@triton.jit(do_not_specialize=["m", "num_tiles_m", "launches_early"])
def _packed_gemm_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,  # [groups, N] of integers, each a scale with its zero point, or four scales of FP4
    panel_stride: int,
    group_stride: int,
    K: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SUBGROUP_SIZE: tl.constexpr,
    COMPUTE_DTYPE: tl.constexpr,
    FP4: tl.constexpr,
    PANEL_WORDS: tl.constexpr,  # the int16 words of one output feature in one panel
    channel_scales: tl.tensor | None,
    bias: tl.tensor | None,
    out: tl.tensor,
    partials: tl.tensor | None,
    counters: tl.tensor | None,
    m: int,
    num_tiles_m: int,
    n_out: int,
    launches_early: int,
    expert_rows: tl.tensor | None,
    IS_LISTED: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    ROWS_PER_INPUT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    NUM_SEGMENTS: tl.constexpr,
    SPLIT_K: tl.constexpr,  # the programs that share a tile: 1 or `NUM_SEGMENTS`
    NUM_STAGES: tl.constexpr,
    GATED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    BLOCK_N_OUT: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    NUM_PANELS: tl.constexpr = (K + PANEL - 1) // PANEL
    tile_id, split = tl.program_id(0) // SPLIT_K, tl.program_id(0) % SPLIT_K
    tile_m, tile_n = swizzle_tile(tile_id, num_tiles_m, tl.cdiv(n_out, BLOCK_N_OUT))
    offs_m, mask_m, expert = tile_rows(tile_m, m, expert_rows, IS_LISTED, NUM_EXPERTS, BLOCK_M, USE_PDL)
    if launches_early:  # It must follow the wait in `tile_rows`, as `pdl` explains.
        pdl_launch_dependents(USE_PDL)
    if expert == NUM_EXPERTS:
        return
    offs_n = weight_offsets_n(tile_n * BLOCK_N_OUT, n_out, BLOCK_N, BLOCK_N_OUT)
    offs_n += expert * n_out * (BLOCK_N // BLOCK_N_OUT)
    codes += offs_n.to(tl.int64)[:, None] * PANEL_WORDS
    first_panel, end_panel = segment_start(split, NUM_PANELS, SPLIT_K), segment_start(split + 1, NUM_PANELS, SPLIT_K)
    if USE_PDL and expert_rows is None:
        prefetch_panels = tl.minimum(first_panel + tl.arange(0, PREFETCH_PANELS), end_panel - 1).to(tl.int64)[None, :]
        prefetch_l2(codes + prefetch_panels * panel_stride)
        pdl_wait(USE_PDL)

    x += offs_m // ROWS_PER_INPUT * K
    codes += tl.arange(0, PANEL_WORDS)[None, :]
    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    total = tl.zeros_like(acc)
    for panel in tl.range(first_panel, end_panel, num_stages=NUM_STAGES):
        offs_k = panel * PANEL + tl.arange(0, PANEL)[None, :]
        a = tl.load(x + offs_k, mask_m & (offs_k < K) if NUM_PANELS * PANEL > K else mask_m, other=0.0)
        w = _dequantize_panel(
            codes, scales + offs_n, panel, panel_stride, group_stride,
            K, GROUP_SIZE, SUBGROUP_SIZE, COMPUTE_DTYPE, FP4, a.dtype,
        )  # fmt: skip
        if SPLIT_K < NUM_SEGMENTS:
            # After the dot, Triton would not wait for a WGMMA with an operand in registers, and ptxas would then make
            # every WGMMA wait for the one before.
            total, acc = fold_at_boundary(total, acc, panel * PANEL, NUM_PANELS, NUM_SEGMENTS)
        acc = dot_from_registers(w, a.T, acc)
    pdl_launch_dependents(USE_PDL)
    if SPLIT_K < NUM_SEGMENTS:
        acc += total

    if SPLIT_K > 1:
        is_last, acc = add_splits(acc, mask_m, partials, counters, tile_id, split, SPLIT_K)
        if not is_last:
            return
    columns = tile_n * BLOCK_N_OUT + tl.arange(0, BLOCK_N_OUT)[None, :]
    scaled = apply_channel_scales(acc.T, channel_scales, offs_n)
    result = apply_bias_and_gate(scaled, bias, offs_n, out.dtype.element_ty, GATED)
    tl.store(out + offs_m * n_out + columns, result, mask_m & (columns < n_out))


@triton.jit
def _dequantize_packed_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    panel_stride: int,
    group_stride: int,
    K: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SUBGROUP_SIZE: tl.constexpr,
    COMPUTE_DTYPE: tl.constexpr,
    FP4: tl.constexpr,
    PANEL_WORDS: tl.constexpr,
    out: tl.tensor,
    n: int,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    NUM_PANELS: tl.constexpr = (K + PANEL - 1) // PANEL
    panel = tl.program_id(0) % NUM_PANELS
    offs_n = tl.minimum(tl.program_id(0) // NUM_PANELS * BLOCK_N + tl.arange(0, BLOCK_N), n - 1).to(tl.int64)
    codes += offs_n[:, None] * PANEL_WORDS + tl.arange(0, PANEL_WORDS)[None, :]
    w = _dequantize_panel(
        codes, scales + offs_n, panel, panel_stride, group_stride,
        K, GROUP_SIZE, SUBGROUP_SIZE, COMPUTE_DTYPE, FP4, out.dtype.element_ty,
    )  # fmt: skip
    offs_k = panel * PANEL + tl.arange(0, PANEL)[None, :]
    pdl_wait(USE_PDL)
    tl.store(out + offs_n[:, None] * K + offs_k, w, offs_k < K)


@triton.jit
def _permute_columns_kernel(
    x: tl.tensor, order: tl.tensor, out: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    pdl_launch_dependents(USE_PDL)
    NUM_TILES: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    row = (tl.program_id(0) // NUM_TILES).to(tl.int64)
    offs_k = tl.program_id(0) % NUM_TILES * BLOCK_K + tl.arange(0, BLOCK_K)
    sources = tl.load(order + offs_k, offs_k < K, other=0)
    pdl_wait(USE_PDL)
    tl.store(out + row * K + offs_k, tl.load(x + row * K + sources), offs_k < K)


def permute_columns(x: Tensor, order: Tensor) -> Tensor:
    """Return `x[:, order]`. torch's kernel does not use PDL, and would keep the GEMM from prefetching its weight."""
    m, k = x.shape
    out = torch.empty_like(x)
    _permute_columns_kernel[(m * cdiv(k, PERMUTE_BLOCK_K),)](x, order, out, k, PERMUTE_BLOCK_K, **pdl_options())
    return out


def launch(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None,
    out: Tensor,
    gated: bool,
    tile: Tile,
    num_segments: int,
    routing: ExpertRouting | None = None,
) -> None:
    """Compute a GEMM with a packed weight into `out`. The columns of `x` must be in the order of the codes."""
    m, n_out = out.shape
    block_n_out = tile.block_n // 2 if gated else tile.block_n
    num_tiles_m = count_tiles_m(m, tile.block_m, routing)
    num_tiles = num_tiles_m * cdiv(n_out, block_n_out)
    split_k = num_segments if tile.split_k else 1
    channel_scales = weight.channel_scales if isinstance(weight, Fp4Weight) else None
    _packed_gemm_kernel[(num_tiles * split_k,)](
        x, *_weight_arguments(weight, x.shape[1], x.dtype), channel_scales, bias, out,
        *split_k_buffers(x, tile, num_tiles, split_k),
        m, num_tiles_m, n_out, int(tile.launches_early is not False),
        *routing_arguments(routing),
        tile.block_m, tile.block_n, num_segments, split_k, _fit_num_stages(weight, x, tile, split_k), gated,
        num_warps=tile.num_warps, **fusion_options(channel_scales, bias), **pdl_options(),
    )  # fmt: skip


def dequantize(weight: PackedWeight, in_features: int, dtype: torch.dtype) -> Tensor:
    """Return the weight as a dense [out_features, in_features], with its columns in the order of the codes.

    An FP4 weight's channel scales are left out, so that nothing is rounded.
    """
    num_panels, n, _ = weight.codes.shape
    out = weight.codes.new_empty(n, in_features, dtype=dtype)
    grid = (num_panels * cdiv(n, DEQUANTIZE_BLOCK_N),)
    arguments = _weight_arguments(weight, in_features, dtype)
    _dequantize_packed_kernel[grid](*arguments, out, n, DEQUANTIZE_BLOCK_N, **pdl_options())
    return out


def _group_sizes(weight: PackedWeight, k: int) -> tuple[int, int]:
    """Return the kernels' `GROUP_SIZE` and `SUBGROUP_SIZE`. A single group is rounded up to whole panels."""
    if isinstance(weight, Fp4Weight):
        return 4 * weight.group, 4 * weight.group
    group_size = PANEL.value * len(weight.codes) if weight.group >= k else weight.group
    return group_size, math.gcd(group_size, PANEL.value)


def _fit_num_stages(weight: PackedWeight, x: Tensor, tile: Tile, split_k: int) -> int:
    """Lower the tile's number of pipeline stages until they fit in shared memory, and a program can fill them.

    A stage holds one panel of inputs, codes, scales and zero points, and small groups have many scales.
    """
    _, subgroup_size = _group_sizes(weight, x.shape[1])
    input_bytes = PANEL.value * x.itemsize
    code_bytes = PANEL.value * weight.bits // 8
    scale_bytes = PANEL.value // subgroup_size * _scale_words(weight).itemsize
    stage_bytes = tile.block_m * input_bytes + tile.block_n * (code_bytes + scale_bytes)
    gpu = device.properties()
    max_stages = (gpu.shared_memory_per_sm - 2048) // stage_bytes
    if gpu.capability < 90:
        max_stages += 1  # one stage is in registers there
    if split_k > 1:
        max_stages = min(max_stages, max(len(weight.codes) // split_k - 1, 2))
    return max(min(tile.num_stages, max_stages), 1)


def _scale_words(weight: PackedWeight) -> Tensor:
    """View what lies together of the weight's scales as one integer, so that one load fetches it."""
    if isinstance(weight, Fp4Weight):
        return weight.scales.view(torch.int32)
    return weight.scale_zeros.view(torch.int64 if weight.scale_zeros.dtype == torch.float32 else torch.int32)


def _compute_dtype(weight: PackedWeight, dtype: torch.dtype) -> tl.dtype:
    """Return the type in which codes are scaled, for inputs of `dtype`."""
    compiled = device.properties().capability > 0  # the interpreter cannot run the inline PTX of the 16-bit dtypes
    if compiled and dtype == torch.float16:
        return tl.float16
    if compiled and dtype == torch.bfloat16 and weight.bits == 4:  # its 7 mantissa bits cannot hold an 8-bit code
        return tl.bfloat16
    return tl.float32


def _weight_arguments(weight: PackedWeight, k: int, dtype: torch.dtype) -> tuple[object, ...]:
    """Return the kernel arguments that describe a weight, from `codes` to `PANEL_WORDS`."""
    codes, scales = weight.codes, _scale_words(weight)
    group_size, subgroup_size = _group_sizes(weight, k)
    return (
        codes, scales, codes.stride(0), scales.stride(0),
        k, group_size, subgroup_size, _compute_dtype(weight, dtype), isinstance(weight, Fp4Weight), codes.shape[2],
    )  # fmt: skip
