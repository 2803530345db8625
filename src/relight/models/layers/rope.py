"""Rotary position embedding. Angles are computed from the positions in each step, so there is no table to overrun.

With `dynamic`, position p has the frequencies for the length max(prompt length, p + 1), as in transformers' `generate`
on a freshly loaded model. With `longrope`, all positions have the short factors until the sequence passes the native
length, and then all have the long ones. Both follow from the record, so chunks, preemption and restarts change nothing.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from relight.core.model import LayerSpec
from relight.core.rope import Dynamic, Linear, Llama3, LongRope, Proportional, Rope, Yarn
from relight.ops.settings import Angles


class Rotary(nn.Module):
    """Computes the angles of one kind of RoPE."""

    frequencies: Tensor  # [rotated width / 2], float32
    exponents: Tensor  # [rotated width / 2]; dynamic scaling multiplies each frequency by its stretch to this power
    long_frequencies: Tensor  # [rotated width / 2]; LongRoPE's, for sequences past the native length

    def __init__(self, rope: Rope, head_dim: int) -> None:
        super().__init__()
        self.rope = rope
        self.amplitude = _amplitude(rope)
        width = rope.width(head_dim)
        with torch.device("cpu"):
            dimensions = torch.arange(0, width, 2, dtype=torch.float32)
            frequencies = 1 / rope.rope_theta ** (dimensions / width)
            match rope:
                case Linear():
                    frequencies = frequencies / rope.factor
                case Proportional():
                    frequencies = frequencies / rope.factor
                    frequencies[int(rope.partial_rotary_factor * width) // 2 :] = 0
                case Llama3():
                    frequencies = torch.lerp(frequencies / rope.factor, frequencies, _kept_by_llama3(rope, frequencies))
                case Yarn():
                    frequencies = torch.lerp(frequencies / rope.factor, frequencies, _kept_by_yarn(rope, width))
                case Dynamic():
                    self.register_buffer("exponents", -dimensions / (width - 2))
                case LongRope():
                    self.register_buffer("long_frequencies", frequencies / torch.tensor(rope.long_factor))
                    frequencies = frequencies / torch.tensor(rope.short_factor)
        self.register_buffer("frequencies", frequencies)

    def forward(self, positions: Tensor, lengths: Tensor | None, offsets: Tensor | None = None) -> Angles:
        """Compute each token's angles. Where frequencies depend on a length, `lengths` has that for each token.

        `offsets` are M-RoPE's, as in `ImageInput`.
        """
        rope, frequencies = self.rope, self.frequencies
        if lengths is not None and isinstance(rope, Dynamic):
            stretch = (lengths - rope.native).clamp_(min=0) * (rope.factor / rope.native) + 1
            frequencies = frequencies * stretch[:, None] ** self.exponents
        elif lengths is not None and isinstance(rope, LongRope):
            frequencies = torch.where(lengths[:, None] > rope.native, self.long_frequencies, frequencies)
        angles = (positions[:, None] if offsets is None else positions[:, None] + offsets) * frequencies
        cos, sin = angles.cos(), angles.sin()
        if self.amplitude != 1:
            cos, sin = cos * self.amplitude, sin * self.amplitude
        if isinstance(rope, Yarn) and rope.llama_4_scaling_beta:
            return Angles(cos, sin, (positions // rope.native).log1p().mul_(rope.llama_4_scaling_beta).add_(1))
        return Angles(cos, sin)


class LayerRotaries(nn.Module):
    """Computes every layer's angles, once for all layers that have the same RoPE and head size."""

    def __init__(self, layers: Sequence[LayerSpec]) -> None:
        super().__init__()
        kinds = list(dict.fromkeys((layer.rope, layer.head_dim) for layer in layers if layer.rope))
        self.kinds = nn.ModuleList(Rotary(rope, head_dim) for rope, head_dim in kinds)
        self._kind_of = [kinds.index((layer.rope, layer.head_dim)) if layer.rope else None for layer in layers]

    def forward(self, positions: Tensor, lengths: Tensor | None, offsets: Tensor | None = None) -> list[Angles | None]:
        angles = [rotary(positions, lengths, offsets) for rotary in self.kinds]
        return [None if kind is None else angles[kind] for kind in self._kind_of]


def _kept_by_llama3(rope: Llama3, frequencies: Tensor) -> Tensor:
    """Return each frequency's unscaled share: 1 for short waves, 0 for long ones, and a blend in between."""
    turns = rope.native * frequencies / (2 * math.pi)
    return ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)


def _kept_by_yarn(rope: Yarn, width: int) -> Tensor:
    """Return each frequency's unscaled share: 1 for short waves, 0 for long ones, and linear in the index between."""

    def index_of_wave(turns: float) -> float:
        return width / 2 * math.log(rope.native / (2 * math.pi * turns), rope.rope_theta)

    first, last = index_of_wave(rope.beta_fast), index_of_wave(rope.beta_slow)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    return 1 - ((torch.arange(width // 2) - first) / (last - first or 1e-3)).clamp(0, 1)


def _amplitude(rope: Rope) -> float:
    """Return the factor on queries and keys that keeps attention as sharp over a longer context."""
    if not isinstance(rope, Yarn | LongRope):
        return 1
    if rope.attention_factor is not None:
        return rope.attention_factor
    if isinstance(rope, LongRope):
        return math.sqrt(1 + math.log(rope.factor, rope.native))
    growth = 0.1 * math.log(rope.factor)
    if rope.mscale and rope.mscale_all_dim:
        return rope.attn_factor * (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return rope.attn_factor * (1 + growth)
