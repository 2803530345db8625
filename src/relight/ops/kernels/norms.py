"""RMSNorm and LayerNorm, fused with the residual add, and all the norms between two blocks in one kernel."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from relight.ops.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from relight.ops.kernels.sizes import next_power_of_2
from relight.ops.settings import NormKind, SandwichNorms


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
    KEEPS_SUM: tl.constexpr,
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
        if KEEPS_SUM:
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
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    kind: NormKind,
    keeps_sum: bool = True,
) -> tuple[Tensor, Tensor]:
    """Add `x` to `residual` in place, and return the normalized sum and the new residual."""
    num_tokens, width = x.shape
    out = x.new_empty(x.shape)
    padded_width = next_power_of_2(width)
    num_warps = _count_warps(padded_width)
    _add_norm_kernel[(num_tokens,)](
        x, residual, weight, bias, out, eps, width, padded_width, kind, keeps_sum, num_warps=num_warps, **pdl_options()
    )
    return out, x if residual is None else residual


def _count_warps(padded_width: int) -> int:
    return min(max(padded_width // 512, 1), 16)


@triton.jit
def _rms_normalize(x: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    x = x.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps)


@triton.jit
def _rms_norm(x: tl.tensor, weight: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    """Return the weighted norm of `x` in float32, rounded as if it had been stored."""
    return (_rms_normalize(x, eps, WIDTH) * weight.to(tl.float32)).to(weight.dtype).to(tl.float32)


@triton.jit
def _sandwich_norm_kernel(
    x: tl.tensor,
    other: tl.tensor | None,  # the output of the block's second branch
    residual: tl.tensor,
    x_weight: tl.tensor | None,
    other_weight: tl.tensor | None,
    after: tl.tensor,
    scale: tl.tensor | None,
    before_0: tl.tensor | None,
    before_1: tl.tensor | None,
    before_2: tl.tensor | None,
    out_0: tl.tensor | None,
    out_1: tl.tensor | None,
    out_2: tl.tensor | None,
    eps: float,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(USE_PDL)
    DTYPE: tl.constexpr = residual.dtype.element_ty
    columns = tl.arange(0, PADDED_WIDTH)
    mask = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    # The weights are loaded while the previous kernel still runs.
    after_gamma = tl.load(after + columns, mask, other=0.0)
    if other is not None:
        x_gamma = tl.load(x_weight + columns, mask, other=0.0)
        other_gamma = tl.load(other_weight + columns, mask, other=0.0)
    if scale is not None:
        factor = tl.load(scale).to(tl.float32)
    if out_0 is not None:
        gamma_0 = tl.load(before_0 + columns, mask, other=0.0)
    if out_1 is not None:
        gamma_1 = tl.load(before_1 + columns, mask, other=0.0)
    if out_2 is not None:
        gamma_2 = tl.load(before_2 + columns, mask, other=0.0)
    pdl_wait(USE_PDL)
    output = tl.load(x + offsets, mask, other=0.0)
    hidden = tl.load(residual + offsets, mask, other=0.0)
    if other is not None:
        second = _rms_norm(tl.load(other + offsets, mask, other=0.0), other_gamma, eps, WIDTH)
        output = (_rms_norm(output, x_gamma, eps, WIDTH) + second).to(DTYPE)
    hidden = (hidden + _rms_norm(output, after_gamma, eps, WIDTH)).to(DTYPE)
    if scale is not None:
        hidden = (hidden * factor).to(DTYPE)
    tl.store(residual + offsets, hidden, mask)
    if out_0 is not None:
        normed = _rms_normalize(hidden, eps, WIDTH)
        tl.store(out_0 + offsets, normed * gamma_0, mask)
    if out_1 is not None:
        tl.store(out_1 + offsets, normed * gamma_1, mask)
    if out_2 is not None:
        tl.store(out_2 + offsets, normed * gamma_2, mask)


def sandwich_norm(outputs: Sequence[Tensor], residual: Tensor, norms: SandwichNorms) -> list[Tensor]:
    """Normalize a block's output, add it to `residual` in place, and return the next block's normalized inputs."""
    num_tokens, width = residual.shape
    normed = [residual.new_empty(residual.shape) for _ in norms.before]
    padded_width = next_power_of_2(width)
    _sandwich_norm_kernel[(num_tokens,)](
        *_padded(outputs, 2), residual, *_padded(norms.branches, 2), norms.after, norms.scale,
        *_padded(norms.before, 3), *_padded(normed, 3),
        norms.eps, width, padded_width, num_warps=_count_warps(padded_width), **pdl_options(),
    )  # fmt: skip
    return normed


def _padded(tensors: Sequence[Tensor], count: int) -> list[Tensor | None]:
    return [*tensors, *[None] * (count - len(tensors))]
