"""Rotary position embedding. Angles are computed from the positions in each step, so there is no table to overrun."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from relight.core.errors import StartupError
from relight.core.model import ModelSpec


def _llama3(frequencies: Tensor, rope: dict[str, Any]) -> Tensor:
    """Slow the long waves by `factor`, keep the short ones, and blend in between."""
    waves_in_context = rope["original_max_position_embeddings"] / (2 * math.pi / frequencies)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = ((waves_in_context - low) / (high - low)).clamp(0, 1)
    scaled: Tensor = (1 - kept) * frequencies / rope["factor"] + kept * frequencies
    return scaled


SCALINGS: dict[str, Callable[[Tensor, dict[str, Any]], Tensor]] = {
    "default": lambda frequencies, _: frequencies,
    "llama3": _llama3,
}


class Rope(nn.Module):
    frequencies: Tensor  # [head_dim / 2], float32

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        kind = spec.rope.get("rope_type", "default")
        if kind not in SCALINGS:
            raise StartupError(f"RoPE type {kind!r} is not supported; the supported types are {', '.join(SCALINGS)}")
        if (share := spec.rope.get("partial_rotary_factor", 1)) != 1:
            raise StartupError(f"partial_rotary_factor {share} is not supported; it must be 1")
        exponents = torch.arange(0, spec.head_dim, 2, device="cpu", dtype=torch.float32) / spec.head_dim
        self.register_buffer("frequencies", SCALINGS[kind](1 / spec.rope["rope_theta"] ** exponents, spec.rope))

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = positions[:, None] * self.frequencies
        return angles.cos(), angles.sin()
