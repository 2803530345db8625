"""8-bit floats. Before compute capability 8.9 Triton has no such type, so kernels get the bytes and convert them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from relight.ops.kernels import card
from relight.ops.kernels.pdl import await_inputs, pdl_options, start_next
from relight.ops.weights import FP8, FP8_MAX, Fp8Weight

TILE = 2048
MAX = tl.constexpr(FP8_MAX)
REBIAS = tl.constexpr(256.0)  # 2 to the difference between float16's exponent bias and theirs


def for_kernels(x: Tensor) -> Tensor:
    return x.view(torch.uint8) if x.dtype == FP8 and card.describe().capability < 89 else x


@triton.jit
def widen(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Exact. Wider types may pass through it too."""
    if x.dtype == tl.uint8:
        bits = x.to(tl.uint16)
        x = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.float16, bitcast=True) * REBIAS
    return x.to(DTYPE)


@triton.jit
def widen_pairs(words: tl.tensor, STORED: tl.constexpr, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The two floats of each int16."""
    if tl.uint8 == STORED:
        first, second = widen(words.to(tl.uint8), tl.float16), widen((words >> 8).to(tl.uint8), tl.float16)
    else:
        first, second = tl.inline_asm_elementwise(
            "{.reg .b16 a, b; .reg .b32 w; prmt.b32 w, $2, 0, 0x3120; mov.b32 {a, b}, w;"
            " cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b;}",
            "=r,=r,r", [words], (tl.float16, tl.float16), True, 2,
        )  # fmt: skip
    return first.to(DTYPE), second.to(DTYPE)


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """From float32 to the nearest value of `DTYPE`."""
    if tl.uint8 == DTYPE:
        size = tl.minimum(tl.abs(x), MAX)
        # The sum with this power of two keeps just the bits that the result has.
        power = (tl.maximum(size, 2.0**-6).to(tl.int32, bitcast=True) & 0x7F800000) + (20 << 23)
        size = size + power.to(tl.float32, bitcast=True) - power.to(tl.float32, bitcast=True)
        x = (size / REBIAS).to(tl.float16).to(tl.uint16, bitcast=True) >> 7 | tl.where(x < 0, 0x80, 0).to(tl.uint16)
    return x.to(DTYPE)


@triton.jit
def _quantize_rows(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    start_next(USE_PDL)
    await_inputs(USE_PDL)
    inside = tl.arange(0, PADDED) < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, PADDED)
    row = tl.load(x + offsets, inside, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(row)), 1e-30) / MAX
    tl.store(out + offsets, narrow(row * (1 / scale), out.dtype.element_ty), inside)
    tl.store(scales + tl.program_id(0), scale)


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    out, scales = for_kernels(x.new_empty(x.shape, dtype=FP8)), x.new_empty(len(x), dtype=torch.float32)
    padded = triton.next_power_of_2(x.shape[1])
    _quantize_rows[(len(x),)](
        x, out, scales, x.shape[1], padded, num_warps=min(max(padded // 1024, 1), 16), **pdl_options()
    )
    return out, scales


@triton.jit
def _expand(
    values: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    group_stride: int,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    line, inner = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    weights = widen(tl.load(values + line * DEPTH + inner, inner < DEPTH, other=0.0), tl.float32)
    weights *= tl.load(scales + inner // GROUP * group_stride + line, inner < DEPTH, other=0.0)
    await_inputs(USE_PDL)
    tl.store(out + line * DEPTH + inner, weights, inner < DEPTH)


def expand(matrix: Fp8Weight, dtype: torch.dtype) -> Tensor:
    """[lines, depth] of weights."""
    values, scales, group, _ = matrix
    out, (lines, depth) = torch.empty_like(values, dtype=dtype), values.shape
    grid = lines, triton.cdiv(depth, TILE)
    _expand[grid](for_kernels(values), scales, out, scales.stride(0), depth, group, TILE, **pdl_options())
    return out
