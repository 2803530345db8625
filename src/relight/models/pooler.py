"""The pooling head, which a pooling model has in place of its language model's head. It computes in float32."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relight.core.pooler import DenseActivation, DenseSpec, Mode, PoolerSpec
from relight.models.layers.axes import Undivided
from relight.models.layers.per_feature import PerFeatureModule

DENSE_ROWS = 128  # of every GEMM, so that a library sums in one order however many prompts a step has
ACTIVATIONS: dict[DenseActivation, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "tanh": torch.tanh,
    "relu": F.relu,
    "gelu": F.gelu,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
}
# The names under which checkpoints have heads. A pooling model reads those that its `PoolerSpec` names.
STORED_HEADS = "lm_head.", "score.", "classifier.", "cls.", "pooler.", "bert.pooler.", "roberta.pooler."


class Segments(NamedTuple):
    """A step's chunks, as runs of its hidden states. Each tensor is in int32."""

    offsets: Tensor  # [chunks + 1]: where each starts, and where the last ends
    positions: Tensor  # [tokens]: each token's in its prompt
    rows: Tensor  # [chunks]: each one's row of `carried`
    carried: Tensor  # [modes, rows, features], float32: what each row's earlier chunks have come to


class Dense(PerFeatureModule):
    KEEPS_FLOAT32 = True

    def __init__(self, spec: DenseSpec) -> None:
        super().__init__([Undivided(spec.out_features)])
        self.spec = spec
        self.weight = nn.Parameter(torch.empty(spec.out_features, spec.in_features))
        self.bias = nn.Parameter(torch.empty(spec.out_features)) if spec.bias else None

    def forward(self, x: Tensor) -> Tensor:
        x = F.normalize(x) if self.spec.normalizes_input else x
        return ACTIVATIONS[self.spec.activation](F.linear(x, self.weight, self.bias))

    def shape_random(self, std: float) -> None:
        """Leave the weights as they were drawn."""


class Pooler(nn.Module):
    def __init__(self, spec: PoolerSpec) -> None:
        super().__init__()
        self.spec = spec
        self.layers = nn.Sequential(*map(Dense, spec.layers))

    def rename(self, stored: str) -> str | None:
        """Return this module's name for a tensor of the checkpoint, or None if it is not one of its own."""
        for number, layer in enumerate(self.spec.layers):
            if stored.startswith(f"{layer.stored_as}."):
                return f"layers.{number}{stored.removeprefix(layer.stored_as)}"
        return None

    def pool(self, hidden: Tensor, segments: Segments) -> Tensor:
        """Return [chunks, modes * features]: for each chunk, the vectors of its prompt up to the chunk's end."""
        modes = zip(self.spec.modes, segments.carried, strict=True)
        return torch.cat([_pool(mode, hidden, segments, carried) for mode, carried in modes], 1)

    def forward(self, pooled: Tensor) -> Tensor:
        """Apply the dense layers to [prompts, features]."""
        if not self.layers:
            return pooled
        padded = F.pad(pooled, (0, 0, 0, -len(pooled) % DENSE_ROWS))
        return torch.cat([self.layers(part) for part in padded.split(DENSE_ROWS)])[: len(pooled)]


def _pool(mode: Mode, hidden: Tensor, segments: Segments, carried: Tensor) -> Tensor:
    """Pool each chunk by one mode, going on from what is `carried` for its row, and update that.

    `segment_reduce` takes a segment's rows in order, and what is carried joins the first of them. So a sum has the same
    bits however its prompt was cut into chunks.
    """
    offsets, positions, rows = segments.offsets, segments.positions, segments.rows
    firsts, lasts = offsets[:-1], offsets[1:] - 1
    if mode == "lasttoken":
        return hidden[lasts].float()
    continues, before = positions[firsts, None] > 0, carried[rows]
    if mode == "cls":
        total = torch.where(continues, before, hidden[firsts].float())
    else:
        x = hidden[: len(positions)].to(torch.float32, copy=True)
        if mode == "weightedmean":
            x *= positions[:, None] + 1
        head = x[firsts]
        x[firsts] = torch.where(continues, torch.maximum(before, head) if mode == "max" else before + head, head)
        total = torch.segment_reduce(x, "max" if mode == "max" else "sum", offsets=offsets, unsafe=True)
    carried[rows] = total
    length = positions[lasts, None].float() + 1
    match mode:
        case "mean":
            return total / length
        case "mean_sqrt_len_tokens":
            return total / length.sqrt()
        case "weightedmean":
            return total / (length * (length + 1) / 2)
    return total
