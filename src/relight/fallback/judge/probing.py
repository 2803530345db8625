"""Helpers for running a small part of a model on random numbers, beside what would replace it."""

from collections.abc import Sequence

import torch
from torch import Tensor

TOLERANCE = 1e-4  # of the largest number; float32's rounding stays far below


def random_like(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    return torch.randn(tuple(shape), generator=generator, dtype=torch.float32)


def agree(theirs: object, ours: Tensor) -> bool:
    if not isinstance(theirs, Tensor) or theirs.is_meta or theirs.shape != ours.shape:
        return False
    return bool((theirs - ours).abs().max() <= TOLERANCE * ours.abs().max())
