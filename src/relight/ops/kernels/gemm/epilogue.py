"""The epilogue that the GEMM kernels share: scales, the bias and the SiLU gate.

In a gated GEMM, the first half of a tile's `BLOCK_N` features is from the gate projection, and the second half has the
matching features of the up projection. The tile then yields `BLOCK_N_OUT` = `BLOCK_N` / 2 output columns.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from relight.ops.kernels.activation import apply_activation


class Fp8Scales(NamedTuple):
    """The scales of a GEMM's operands. An operand without any has None."""

    x: Tensor | None  # [rows of the input]
    weight: Tensor | None  # [groups, N] for FP8, or the channel scales of FP4
    group_stride: int
    group_size: int  # 0 for one scale per output feature


NO_SCALES = Fp8Scales(x=None, weight=None, group_stride=0, group_size=0)


def fusion_options(sum_scales: Tensor | None, bias: Tensor | None) -> dict[str, bool]:
    """Return the launch option that keeps the compiler from fusing `sum_scales` with the bias in some tiles only."""
    return {"enable_fp_fusion": sum_scales is None or bias is None}


@triton.jit
def weight_offsets_n(
    first_column: tl.tensor, n_out: int, BLOCK_N: tl.constexpr, BLOCK_N_OUT: tl.constexpr
) -> tl.tensor:
    """Return the weight's output features that make the `BLOCK_N_OUT` output columns from `first_column` on.

    Past the edge of the output, the last feature is repeated, so that loads need no mask.
    """
    index = tl.arange(0, BLOCK_N)
    return tl.minimum(first_column + index % BLOCK_N_OUT, n_out - 1) + index // BLOCK_N_OUT * n_out


@triton.jit
def apply_channel_scales(acc: tl.tensor, scales: tl.tensor | None, offs_n: tl.tensor) -> tl.tensor:
    """Multiply the accumulator, which is [BLOCK_M, BLOCK_N], by the weight's per-channel scales, if it has any."""
    if scales is not None:
        acc *= tl.load(scales + offs_n)[None, :]
    return acc


@triton.jit
def apply_gate(tile: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Multiply the activation of a tile's first half of columns by its second half, in float32."""
    gate, up = tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()
    return apply_activation(gate, ACTIVATION) * up.to(tl.float32)


@triton.jit
def apply_bias_and_gate(
    acc: tl.tensor, bias: tl.tensor | None, offs_n: tl.tensor, DTYPE: tl.constexpr, GATED: tl.constexpr
) -> tl.tensor:
    """Add the bias to the accumulator, round it to `DTYPE`, and apply SiLU-and-multiply if `GATED`.

    The rounding comes before the gate, as it must in an unfused GEMM, so that both give the same bits.
    """
    if bias is not None:
        acc += tl.load(bias + offs_n)[None, :]
    result = acc.to(DTYPE)
    if GATED:
        result = apply_gate(result, "silu").to(DTYPE)
    return result
