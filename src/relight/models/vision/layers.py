"""The parts that the towers share. They never make the host wait for the device."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relight.ops.image_attention import fused_attention

PART_PATCHES = 8192  # the temporaries of a larger image are made for so many of its patches at a time


class Dense(nn.Module):
    """A linear layer. Its weight may be stored as a convolution's, whose `in_shape` is a patch's."""

    def __init__(self, in_shape: int | tuple[int, ...], out_features: int, *, bias: bool = True) -> None:
        super().__init__()
        shape = (in_shape,) if isinstance(in_shape, int) else in_shape
        self.weight = nn.Parameter(torch.empty(out_features, *shape))
        self.bias = nn.Parameter(torch.empty(out_features)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x.to(self.weight.dtype), self.weight.flatten(1), self.bias)


class BoundedDense(nn.Module):
    """A linear layer without a bias. If `is_bounded`, its inputs and outputs are cut off at stored bounds."""

    def __init__(self, in_features: int, out_features: int, is_bounded: bool) -> None:
        super().__init__()
        self.linear = Dense(in_features, out_features, bias=False)
        self.is_bounded = is_bounded
        if is_bounded:
            bounds = (nn.Parameter(torch.empty(())) for _ in range(4))
            self.input_min, self.input_max, self.output_min, self.output_max = bounds

    def forward(self, x: Tensor) -> Tensor:
        if self.is_bounded:
            x = x.clamp(self.input_min, self.input_max)
        out: Tensor = self.linear(x)
        return out.clamp_(self.output_min, self.output_max) if self.is_bounded else out

    def reset(self) -> None:
        """Set any bounds to the values that cut nothing off."""
        for name, bound in self.named_parameters(recurse=False):
            bound.fill_(torch.inf if name.endswith("max") else -torch.inf)


class Table(nn.Module):
    """Learned embeddings of positions."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(size, width))


def in_parts(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a function that keeps the rows of `x` apart, to a bounded number of them at a time."""
    return function(x) if len(x) <= PART_PATCHES else torch.cat([function(part) for part in x.split(PART_PATCHES)])


def look_up(values: Tensor, levels: Tensor) -> Tensor:
    """Turn uint8 `values`, [..., 3, values of one channel], into their channels' `levels`."""
    firsts = torch.arange(0, levels.numel(), levels.shape[1], dtype=torch.int32, device=values.device)
    return levels.flatten().index_select(0, (values + firsts[:, None]).flatten()).view(values.shape)


def grid_positions(rows: int, columns: int, device: torch.device) -> Tensor:
    """Return [rows, columns, 2]: each cell's row and column."""
    axes = torch.arange(rows, device=device), torch.arange(columns, device=device)
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)


def group_squares(grid: Tensor, side: int) -> Tensor:
    """Turn [rows, columns, ...] into [squares, side * side, ...], with the squares row by row."""
    squares: Tensor = grid.unflatten(1, (-1, side)).unflatten(0, (-1, side)).transpose(1, 2)
    return squares.reshape(-1, side * side, *grid.shape[2:])


def axial_angles(positions: Tensor, head_dim: int, theta: float) -> Tensor:
    """Return RoPE's angles, [patches, 2, head_dim / 4], for `positions` on two axes. Each turns half of a head."""
    exponents = torch.arange(0, head_dim // 2, 2, dtype=torch.float32, device=positions.device) / (head_dim // 2)
    angles: Tensor = positions[:, :, None] * (1 / theta**exponents)
    return angles


def attend(q: Tensor, k: Tensor, v: Tensor, max_keys: int | None, scale: float | None = None) -> Tensor:
    """Let every patch see every other. Each argument is [patches, heads, head_dim], and the result is flat."""
    q, k, v = (each.transpose(0, 1)[None] for each in (q, k[:max_keys], v[:max_keys]))
    return fused_attention(q, k, v, None, scale)[0].transpose(0, 1).flatten(1)
