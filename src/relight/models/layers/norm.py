"""RMS and layer norms."""

import torch
from torch import Tensor, nn

from relight.ops import Ops
from relight.ops.settings import NormKind


class Norm(nn.Module):
    """Adds its input to the residual stream, and returns the stream normalized and as it is."""

    def __init__(self, width: int, eps: float, ops: Ops, kind: NormKind = "rms", *, affine: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width)) if affine else None
        self.bias = nn.Parameter(torch.empty(width)) if affine and kind == "layer" else None
        self.eps = eps
        self.kind = kind
        self.ops = ops

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        return self.ops.norm(x, residual, self.weight, self.bias, self.eps, self.kind)

    def reset(self) -> None:
        """Set the weight and the bias to the values that leave the normalized stream as it is."""
        if self.weight is not None:
            self.weight.fill_(0 if self.kind == "rms_offset" else 1)
        if self.bias is not None:
            self.bias.zero_()
