"""The GEMMs of linear layers: inputs [M, K] times the transpose of a weight [N, K].

M is the number of tokens, N is `out_features` and K is `in_features`. A gated GEMM applies SiLU-and-multiply to its
result, so its output has `n_out` = N / 2 columns. Otherwise `n_out` is N.

With 16-bit inputs on compute capability 9.0 a GEMM is batch invariant, as the order of its sums follows from the weight
alone. Every kernel there, cuBLAS's included, accumulates along K from first to last, whatever its tile: in one pass, in
the `segments` of a packed or narrow weight, or in the blocks of an FP8 weight's scales. Other GPUs and float32 have no
measured table, and use cuBLAS with its defaults for dense weights and for those that are dequantized first.

`choice` picks the kernel of `streamed`, `tma`, `specialized`, `narrow` or `gemv`, or cuBLAS with split-K turned off:
from `tuned` for a shape that was measured, and otherwise by the rules in `table`. The warm-up compiles all that the
model can reach. An engine sets `TORCH_BLAS_PREFER_CUBLASLT=1`, unless that variable is already set.

Integer, FP4 and W8A16 weights are dequantized in registers, or for large M into a temporary dense weight. An FP4
group's scale is a byte that is relative to a float32 scale of its output feature: the first is applied exactly to each
weight, and the second to the whole sum. A *narrow* weight, such as a router's, gives too few programs to hide a long
sum, so it is cut into segments too.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from relight.ops.kernels import fp8
from relight.ops.kernels.activation import activate
from relight.ops.kernels.gemm import gemv, narrow, packed, streamed, table, tma
from relight.ops.kernels.gemm.choice import choose_tile, has_tables, quantizes_inputs
from relight.ops.kernels.gemm.epilogue import NO_SCALES, Fp8Scales
from relight.ops.kernels.gemm.table import Tile
from relight.ops.kernels.gemm.tile_scheduler import ExpertRouting
from relight.ops.weights import Fp4Weight, Fp8Weight, IntWeight, PackedWeight, Weight, num_out_features


def linear(x: Tensor, weight: Weight, bias: Tensor | None, gated: bool) -> Tensor:
    """Apply a linear layer to `x`, with the kernel and the tile that the table gives for its shape."""
    k = x.shape[1]
    if isinstance(weight, IntWeight) and weight.order is not None:
        x = packed.permute_columns(x, weight.order)
    if tile := choose_tile(x, weight, gated, None):
        return run_gemm(x, weight, bias, gated, tile)
    if isinstance(weight, IntWeight):
        return linear(x, packed.dequantize(weight, k, x.dtype), bias, gated)
    if isinstance(weight, Fp4Weight):
        return linear(x, packed.dequantize(weight, k, x.dtype).mul_(weight.channel_scales[:, None]), bias, gated)
    if isinstance(weight, Fp8Weight):
        return linear(x, fp8.dequantize(weight, x.dtype), bias, gated)
    if has_tables(x):
        _disable_cublas_split_k()
    out = F.linear(x, weight, bias)
    return activate(out, "silu", True) if gated else out


def grouped_gemm(x: Tensor, weight: Weight, gated: bool, routing: ExpertRouting) -> Tensor:
    """Compute each output row with its own expert's weight. `weight` stacks all experts along N."""
    tile = choose_tile(x, weight, gated, routing)
    assert tile, "cuBLAS runs no grouped GEMM"
    return run_gemm(x, weight, None, gated, tile, routing)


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

    if tile.kernel == "gemv":
        assert isinstance(weight, Fp8Weight)
        gemv.launch(x, weight, bias, out, gated, tile, routing)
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
        if quantizes_inputs(weight):
            x, x_scales = fp8.quantize_per_token(x)
        scales = Fp8Scales(x=x_scales, weight=weight.scales, group_stride=group_stride, group_size=group_size)
        weight = fp8.for_kernels(weight.values)
    if tile.kernel == "streamed":
        streamed.launch(x, weight, scales, bias, out, gated, tile, table.NARROW_SEGMENTS if is_narrow else 1, routing)
    elif tile.kernel == "specialized":
        from relight.ops.kernels.gemm import specialized

        specialized.launch(x, weight, scales, bias, out, gated, tile, routing)
    else:
        tma.launch(x, weight, scales, bias, out, gated, tile)
    return out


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
