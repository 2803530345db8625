"""RMS and layer norms."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from relight.ops import Ops
from relight.ops.settings import NormKind, SandwichNorms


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

    def of_sum(self, x: Tensor, residual: Tensor) -> Tensor:
        """Return only the normalized sum, which spares storing the sum. `residual` may be overwritten."""
        return self.ops.norm(x, residual, self.weight, self.bias, self.eps, self.kind, False)[0]

    def reset(self) -> None:
        """Set the weight and the bias to the values that leave the normalized stream as it is."""
        if self.weight is not None:
            self.weight.fill_(0 if self.kind == "rms_offset" else 1)
        if self.bias is not None:
            self.bias.zero_()


class Sandwich(nn.Module):
    """Applies all the norms between two blocks of a layer in one operation. The layer owns their weights."""

    def __init__(self, eps: float, ops: Ops) -> None:
        super().__init__()
        self.eps = eps
        self.ops = ops

    def forward(
        self,
        residual: Tensor,
        *outputs: Tensor,
        after: Tensor,
        before: Sequence[Tensor] = (),
        branches: Sequence[Tensor] = (),
        scale: Tensor | None = None,
    ) -> list[Tensor]:
        """Add a block's output to `residual` in place. Return that, and then the next block's inputs.

        The keywords are the fields of `SandwichNorms`.
        """
        norms = SandwichNorms(self.eps, after, before, branches, scale)
        return [residual, *self.ops.sandwich_norm(outputs, residual, norms)]
