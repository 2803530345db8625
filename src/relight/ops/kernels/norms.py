"""RMSNorm and LayerNorm, fused with the residual add."""

import triton
import triton.language as tl
from torch import Tensor

from relight.ops.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from relight.ops.settings import NormKind


@triton.jit
def apply_norm_weight(normed: tl.tensor, weight: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Multiply normalized values by the norm's weight in float32, with the roundings used in training."""
    if KIND == "rms":
        normed = normed.to(weight.dtype).to(tl.float32)
    return normed * (weight.to(tl.float32) + 1 if KIND == "rms_offset" else weight.to(tl.float32))


@triton.jit
def _add_norm_kernel(
    x: tl.tensor,
    residual: tl.tensor | None,
    weight: tl.tensor | None,
    bias: tl.tensor | None,
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    KIND: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(USE_PDL)
    columns = tl.arange(0, PADDED_WIDTH)
    mask = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    if weight is not None:
        gamma = tl.load(weight + columns, mask, other=0.0)
    pdl_wait(USE_PDL)
    hidden = tl.load(x + offsets, mask, other=0.0)
    if residual is not None:
        hidden = (hidden.to(tl.float32) + tl.load(residual + offsets, mask, other=0.0)).to(hidden.dtype)
        tl.store(residual + offsets, hidden, mask)
    normed = hidden.to(tl.float32)
    if KIND == "layer":
        normed = tl.where(mask, normed - tl.sum(normed) / WIDTH, 0.0)
    normed *= tl.rsqrt(tl.sum(normed * normed) / WIDTH + eps)
    if weight is not None:
        normed = apply_norm_weight(normed, gamma, KIND)
    if bias is not None:
        normed += tl.load(bias + columns, mask, other=0.0)
    tl.store(out + offsets, normed, mask)


def norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float, kind: NormKind
) -> tuple[Tensor, Tensor]:
    """Add `x` to `residual` in place, and return the normalized sum and the new residual."""
    num_tokens, width = x.shape
    out = x.new_empty(x.shape)
    padded_width = triton.next_power_of_2(width)
    num_warps = min(max(padded_width // 512, 1), 16)
    _add_norm_kernel[(num_tokens,)](
        x, residual, weight, bias, out, eps, width, padded_width, kind, num_warps=num_warps, **pdl_options()
    )
    return out, x if residual is None else residual
