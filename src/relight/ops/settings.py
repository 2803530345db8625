"""How the operations differ between families."""

from typing import Literal, NamedTuple

from torch import Tensor

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
NormKind = Literal["rms", "rms_offset", "layer"]  # the second multiplies by 1 + weight


class HeadNorms(NamedTuple):
    """An RMS norm of each head's query and key, before they are rotated."""

    queries: Tensor  # [head_dim]
    keys: Tensor
    eps: float
    offset: bool = False  # whether it multiplies by 1 + weight


class Scoring(NamedTuple):
    """From a query and a key to their score."""

    scale: float
    window: int = 0  # a query sees this many keys, its own included; 0 is all
    cap: float = 0.0  # a score becomes cap * tanh(score / cap); 0 leaves it
    slopes: Tensor | None = None  # [heads], float32: what a score loses for each position that its key lies back
    cache_scales: Tensor | None = None  # [2], float32: an 8-bit cache holds keys and values divided by these
