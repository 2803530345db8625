"""FP8 (E4M3) conversion, quantization and dequantization.

Before compute capability 8.9 Triton has no such dtype, so kernels receive the bytes as uint8 and convert them by hand.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from relight.ops.kernels import device
from relight.ops.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from relight.ops.kernels.sizes import cdiv, next_power_of_2
from relight.ops.weights import FP8, FP8_MAX, Fp8Weight

DEQUANTIZE_BLOCK_K = 2048
MAX_VALUE = tl.constexpr(FP8_MAX)
REBIAS = tl.constexpr(256.0)  # 2 to the difference between the exponent biases of float16 and FP8


def for_kernels(x: Tensor) -> Tensor:
    """View an FP8 tensor as uint8 on a GPU for which Triton has no FP8 dtype. Any other tensor is returned as it is."""
    return x.view(torch.uint8) if x.dtype == FP8 and device.properties().capability < 89 else x


@triton.jit
def upcast(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Convert FP8 values, or their bytes, exactly to `DTYPE`. A wider input takes a plain cast."""
    if x.dtype == tl.uint8:
        bits = x.to(tl.uint16)
        x = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.float16, bitcast=True) * REBIAS
    return x.to(DTYPE)


@triton.jit
def upcast_pairs(words: tl.tensor, STORED_DTYPE: tl.constexpr, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Unpack the two FP8 values of each int16, the low byte first, and convert them to `DTYPE`."""
    if tl.uint8 == STORED_DTYPE:
        low, high = upcast(words.to(tl.uint8), tl.float16), upcast((words >> 8).to(tl.uint8), tl.float16)
    else:
        low, high = tl.inline_asm_elementwise(
            "{.reg .b16 a, b; .reg .b32 w; prmt.b32 w, $2, 0, 0x3120; mov.b32 {a, b}, w;"
            " cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b;}",
            "=r,=r,r", [words], (tl.float16, tl.float16), True, 2,
        )  # fmt: skip
    return low.to(DTYPE), high.to(DTYPE)


@triton.jit
def downcast(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round float32 values to the nearest value of `DTYPE`, where uint8 stands for FP8."""
    if tl.uint8 == DTYPE:
        magnitude = tl.minimum(tl.abs(x), MAX_VALUE)
        # Adding this power of two rounds away the bits that FP8 does not have.
        power = (tl.maximum(magnitude, 2.0**-6).to(tl.int32, bitcast=True) & 0x7F800000) + (20 << 23)
        magnitude = magnitude + power.to(tl.float32, bitcast=True) - power.to(tl.float32, bitcast=True)
        bits = (magnitude / REBIAS).to(tl.float16).to(tl.uint16, bitcast=True) >> 7
        x = bits | tl.where(x < 0, 0x80, 0).to(tl.uint16)
    return x.to(DTYPE)


@triton.jit
def token_scale(magnitudes: tl.tensor) -> tl.tensor:
    """Return the scale that brings the largest of a token's `magnitudes` to the largest FP8 value."""
    return tl.maximum(tl.max(magnitudes), 1e-30) / MAX_VALUE


@triton.jit
def quantize_values(values: tl.tensor, scale: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return downcast(values * (1 / scale), DTYPE)


@triton.jit
def _quantize_per_token_kernel(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor, K: tl.constexpr, PADDED_K: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    pdl_launch_dependents(USE_PDL)
    pdl_wait(USE_PDL)
    mask = tl.arange(0, PADDED_K) < K
    offsets = tl.program_id(0).to(tl.int64) * K + tl.arange(0, PADDED_K)
    values = tl.load(x + offsets, mask, other=0.0).to(tl.float32)
    scale = token_scale(tl.abs(values))
    tl.store(out + offsets, quantize_values(values, scale, out.dtype.element_ty), mask)
    tl.store(scales + tl.program_id(0), scale)


def quantize_per_token(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize [tokens, in_features] to FP8, and return the values with a float32 scale for each token."""
    m, k = x.shape
    out = for_kernels(x.new_empty(m, k, dtype=FP8))
    scales = x.new_empty(m, dtype=torch.float32)
    padded_k = next_power_of_2(k)
    num_warps = min(max(padded_k // 1024, 1), 16)
    _quantize_per_token_kernel[(m,)](x, out, scales, k, padded_k, num_warps=num_warps, **pdl_options())
    return out, scales


@triton.jit
def _dequantize_fp8_kernel(
    values: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    group_stride: int,
    K: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    n = tl.program_id(0).to(tl.int64)
    offs_k = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)
    w = upcast(tl.load(values + n * K + offs_k, offs_k < K, other=0.0), tl.float32)
    w *= tl.load(scales + offs_k // GROUP_SIZE * group_stride + n, offs_k < K, other=0.0)
    pdl_wait(USE_PDL)
    tl.store(out + n * K + offs_k, w, offs_k < K)


def dequantize(weight: Fp8Weight, dtype: torch.dtype) -> Tensor:
    """Return the weight as a dense [out_features, in_features] of `dtype`."""
    values, scales = weight.values, weight.scales
    n, k = values.shape
    out = torch.empty_like(values, dtype=dtype)
    _dequantize_fp8_kernel[(n, cdiv(k, DEQUANTIZE_BLOCK_K))](
        for_kernels(values), scales, out, scales.stride(0), k, weight.group, DEQUANTIZE_BLOCK_K, **pdl_options()
    )
    return out
