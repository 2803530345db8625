"""What a product does with a tile of sums. A gated tile has the gates in its first half, and their partners after."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from relight.ops.kernels.activation import activated


class Scales(NamedTuple):
    """Those of the operands that are 8-bit floats."""

    rows: Tensor | None = None  # [rows of the input]
    lines: Tensor | None = None  # [groups, lines of the weight]
    group_stride: int = 0
    group: int = 0  # 0 if a line has one scale, which then waits until its sum is complete


@triton.jit
def weight_lines(first: tl.tensor, width: int, LINES: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """The lines of the weight that make `WIDTH` columns of the result. Past its edge, the last is repeated."""
    line = tl.arange(0, LINES)
    return tl.minimum(first + line % WIDTH, width - 1) + line // WIDTH * width


@triton.jit
def rescale(
    sums: tl.tensor,
    row_scales: tl.tensor | None,
    rows: tl.tensor,
    there: tl.tensor,
    line_scales: tl.tensor | None,
    lines: tl.tensor,
) -> tl.tensor:
    if line_scales is not None:
        sums *= tl.load(line_scales + lines)[None, :]
    if row_scales is not None:
        sums *= tl.load(row_scales + rows, there, other=0.0)
    return sums


@triton.jit
def conclude(
    sums: tl.tensor, bias: tl.tensor | None, lines: tl.tensor, DTYPE: tl.constexpr, GATED: tl.constexpr
) -> tl.tensor:
    """It rounds before the gate, as a separate product must, so that both ways give the same bits."""
    if bias is not None:
        sums += tl.load(bias + lines)[None, :]
    result = sums.to(DTYPE)
    if GATED:
        gate, up = result.reshape(sums.shape[0], 2, sums.shape[1] // 2).permute(0, 2, 1).split()
        result = (activated(gate, "silu") * up.to(tl.float32)).to(DTYPE)
    return result
