"""The GEMMs of linear layers: inputs [M, K] times the transpose of a weight [N, K].

M is the number of tokens, N is `out_features` and K is `in_features`. A gated GEMM applies SiLU-and-multiply to its
result, so its output has `n_out` = N / 2 columns. Otherwise `n_out` is N.

With 16-bit inputs on compute capability 9.0 a GEMM is batch invariant, as the order of its sums follows from the weight
alone. Every kernel there, cuBLAS's included, accumulates along K from first to last, whatever its tile: in one pass, in
the `segments` of a packed or narrow weight, or in the blocks of an FP8 weight's scales. Other GPUs and float32 have no
measured table, and use cuBLAS with its defaults for dense weights and for those that are dequantized first.

By M and N, `table` picks the kernel of `streamed`, `tma`, `specialized` or `narrow`, or cuBLAS with split-K turned off.
`tuned` has better tiles for the shapes that were measured. The warm-up compiles the entries that the model can reach.
An engine sets `TORCH_BLAS_PREFER_CUBLASLT=1`, unless that variable is already set.

Integer, FP4 and W8A16 weights are dequantized in registers, or for large M into a temporary dense weight. An FP4
group's scale is a byte that is relative to a float32 scale of its output feature: the first is applied exactly to each
weight, and the second to the whole sum. A *narrow* weight, such as a router's, gives too few programs to hide a long
sum, so it is cut into segments too.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from relight.ops.kernels import device, fp8
from relight.ops.kernels.activation import activate
from relight.ops.kernels.gemm import narrow, packed, streamed, table, tma, tuned
from relight.ops.kernels.gemm.epilogue import NO_SCALES, Fp8Scales
from relight.ops.kernels.gemm.table import Tile
from relight.ops.kernels.gemm.tile_scheduler import ExpertRouting
from relight.ops.kernels.sizes import cdiv
from relight.ops.weights import MAX_PACKED_M, Fp4Weight, Fp8Weight, IntWeight, PackedWeight, Weight, num_out_features


def linear(x: Tensor, weight: Weight, bias: Tensor | None, gated: bool) -> Tensor:
    """Apply a linear layer to `x`, with the kernel and the tile that the table gives for its shape."""
    m, k = x.shape
    n = num_out_features(weight)
    if isinstance(weight, IntWeight) and weight.order is not None:
        x = packed.permute_columns(x, weight.order)
    has_tables, form = _has_tables(x), _form(weight)
    tile = tuned.find(m, form, n, k, gated, 0) if x.itemsize == 2 else None
    tile = tile or (table.choose(m, n, k, gated, form) if has_tables else _untuned_tile(x, n, form))
    if tile:
        return run_gemm(x, weight, bias, gated, tile)
    if isinstance(weight, IntWeight):
        return linear(x, packed.dequantize(weight, k, x.dtype), bias, gated)
    if isinstance(weight, Fp4Weight):
        return linear(x, packed.dequantize(weight, k, x.dtype).mul_(weight.channel_scales[:, None]), bias, gated)
    if isinstance(weight, Fp8Weight):
        return linear(x, fp8.dequantize(weight, x.dtype), bias, gated)
    if has_tables:
        _disable_cublas_split_k()
    out = F.linear(x, weight, bias)
    return activate(out, "silu", True) if gated else out


def grouped_gemm(x: Tensor, weight: Weight, gated: bool, routing: ExpertRouting) -> Tensor:
    """Compute each output row with its own expert's weight. `weight` stacks all experts along N."""
    form, n = _form(weight), num_out_features(weight) // routing.num_experts
    tile = tuned.find(routing.num_rows, form, n, x.shape[1], gated, routing.num_experts) if x.itemsize == 2 else None
    m = cdiv(routing.num_rows, routing.num_experts)
    if not tile and _has_tables(x) and form in ("fp8", "fp8_blockwise"):
        tile = table.first_fit(table.FP8_EXPERTS, m, n)
    return run_gemm(x, weight, None, gated, tile or _portable_tile(x, m), routing)


def run_gemm(
    x: Tensor, weight: Weight, bias: Tensor | None, gated: bool, tile: Tile, routing: ExpertRouting | None = None
) -> Tensor:
    """Allocate the output of a GEMM, and launch the Triton kernel for this form of weight and this tile."""
    if routing:
        m, n = routing.num_rows, num_out_features(weight) // routing.num_experts
    else:
        m, n = len(x), num_out_features(weight)
    out = x.new_empty(m, n // 2 if gated else n)
    if isinstance(weight, PackedWeight):
        k = x.shape[1]
        num_segments = 1 if routing else table.count_segments(n, k)  # experts give enough programs without a split
        if tile.kernel == "streamed":
            packed.launch(x, weight, bias, out, gated, tile, num_segments, routing)
        else:
            scales = NO_SCALES._replace(weight=weight.channel_scales if isinstance(weight, Fp4Weight) else None)
            tma.launch(x, packed.dequantize(weight, k, x.dtype), scales, bias, out, gated, tile, num_segments)
        return out

    if tile.kernel == "narrow":
        assert isinstance(weight, Tensor)
        narrow.launch(x, weight, bias, out, gated, tile)
        return out

    is_narrow = isinstance(weight, Tensor) and not routing and table.is_narrow(n, x.shape[1])
    scales = NO_SCALES
    if isinstance(weight, Fp8Weight):
        group_stride = group_size = 0
        if len(weight.scales) > 1:
            group_stride, group_size = weight.scales.stride(0), weight.group
        x_scales = None
        if _quantizes_inputs(weight):
            x, x_scales = fp8.quantize_per_token(x)
        scales = Fp8Scales(x=x_scales, weight=weight.scales, group_stride=group_stride, group_size=group_size)
        weight = fp8.for_kernels(weight.values)
    if tile.kernel == "specialized" and not _fits_specialized(x, scales, routing):
        tile = Tile("streamed", tile.block_m, max(tile.block_m, 64), 128, max(tile.block_m // 16, 4), 4)
    if tile.kernel == "streamed":
        streamed.launch(x, weight, scales, bias, out, gated, tile, table.NARROW_SEGMENTS if is_narrow else 1, routing)
    elif tile.kernel == "specialized":
        from relight.ops.kernels.gemm import specialized

        specialized.launch(x, weight, scales, bias, out, gated, tile, routing)
    else:
        tma.launch(x, weight, scales, bias, out, gated, tile)
    return out


def _has_tables(x: Tensor) -> bool:
    """Tell whether the measured tables serve this GPU and this dtype."""
    return device.properties().capability in (0, 90) and x.itemsize == 2


def _fits_specialized(x: Tensor, scales: Fp8Scales, routing: ExpertRouting | None) -> bool:
    """Tell whether the warp-specialized kernel can run a GEMM, which needs scales for whole blocks of its size."""
    has_whole_blocks = scales.group_size == streamed.MAX_SCALED_K and x.shape[1] % scales.group_size == 0
    return has_whole_blocks and (not routing or routing.is_listed) and device.runs_gluon()


def _quantizes_inputs(weight: Fp8Weight) -> bool:
    """Tell whether the GEMM runs as W8A8, which needs the FP8 tensor cores of compute capability 8.9 and up."""
    return weight.activations and device.properties().capability not in range(80, 89)


def _form(weight: Weight) -> table.Form:
    if isinstance(weight, Tensor):
        return "dense"
    if isinstance(weight, PackedWeight):
        return "int"  # FP4 takes about as many bytes and instructions as INT4, and so the same tiles
    if not _quantizes_inputs(weight):
        return "w8a16"
    return "fp8_blockwise" if len(weight.scales) > 1 else "fp8"


def _untuned_tile(x: Tensor, n: int, form: table.Form) -> Tile | None:
    """Return the tile for a GPU or a dtype without measured tables, or None for cuBLAS, after any dequantization."""
    m, k = x.shape
    if form == "dense" or (form in ("int", "w8a16") and m > MAX_PACKED_M):
        return None
    tuned_tile = table.choose(m, n, k, False, form)
    return _portable_tile(x, m)._replace(split_k=bool(tuned_tile and tuned_tile.split_k))


def _portable_tile(x: Tensor, m: float) -> Tile:
    """Return a tile for `m` rows that fits every supported GPU."""
    tile = table.first_fit(table.PORTABLE, m, 0) if x.itemsize == 2 else None
    return tile or table.FLOAT32_TILE


@functools.cache
def _disable_cublas_split_k() -> None:
    """Forbid split-K in cuBLAS for the whole process.

    Only cuBLASLt obeys the setting, and torch prints a warning when it is asked for cuBLASLt. Where cuBLASLt fails,
    torch falls back to plain cuBLAS, which then raises rather than accumulate in another order.
    """
    if torch.cuda.is_available():
        if torch.backends.cuda.preferred_blas_library() != torch._C._BlasBackend.Cublaslt:
            torch.backends.cuda.preferred_blas_library("cublaslt")
        # Each pair is (allow reduced precision, allow split-K).
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = (False, False)
