"""The residual add and the norm, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from relight.ops.kernels.pdl import await_inputs, pdl_options, start_next
from relight.ops.settings import NormKind


@triton.jit
def apply_gain(normed: tl.tensor, gain: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """In float32, with the roundings that the families were trained with."""
    if KIND == "rms":
        normed = normed.to(gain.dtype).to(tl.float32)
    return normed * (gain.to(tl.float32) + 1 if KIND == "rms_offset" else gain.to(tl.float32))


@triton.jit
def _norm(
    x: tl.tensor,
    residual: tl.tensor | None,
    weight: tl.tensor | None,
    bias: tl.tensor | None,
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    KIND: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    start_next(USE_PDL)
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    if weight is not None:
        gain = tl.load(weight + columns, inside, other=0.0)
    await_inputs(USE_PDL)
    stream = tl.load(x + offsets, inside, other=0.0)
    if residual is not None:
        stream = (stream.to(tl.float32) + tl.load(residual + offsets, inside, other=0.0)).to(stream.dtype)
        tl.store(residual + offsets, stream, inside)
    wide = stream.to(tl.float32)
    if KIND == "layer":
        wide = tl.where(inside, wide - tl.sum(wide) / WIDTH, 0.0)
    wide *= tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)
    if weight is not None:
        wide = apply_gain(wide, gain, KIND)
    if bias is not None:
        wide += tl.load(bias + columns, inside, other=0.0)
    tl.store(out + offsets, wide, inside)


def norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float, kind: NormKind
) -> tuple[Tensor, Tensor]:
    tokens, width = x.shape
    out = x.new_empty(x.shape)
    padded = triton.next_power_of_2(width)
    warps = min(max(padded // 512, 1), 16)
    _norm[(tokens,)](x, residual, weight, bias, out, eps, width, padded, kind, num_warps=warps, **pdl_options())
    return out, x if residual is None else residual
