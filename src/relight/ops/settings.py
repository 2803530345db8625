"""The settings by which the operations differ between model families."""

from typing import Literal, NamedTuple

from torch import Tensor

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
NormKind = Literal["rms", "rms_offset", "layer"]  # "rms_offset" multiplies by 1 + weight


class HeadNorms(NamedTuple):
    """The weights of QK-norm: an RMS norm of each head's query and key, applied before RoPE."""

    queries: Tensor  # [head_dim]
    keys: Tensor  # [head_dim]
    eps: float
    offset: bool = False  # whether the norm multiplies by 1 + weight


class Scoring(NamedTuple):
    """The settings that turn a query and a key into an attention score."""

    scale: float
    window: int = 0  # the sliding window: a query sees this many keys, its own included; 0 means all
    cap: float = 0.0  # the soft cap: a score becomes cap * tanh(score / cap); 0 turns it off
    slopes: Tensor | None = None  # [heads], float32: ALiBi's penalty for each position between the key and the query
    cache_scales: Tensor | None = None  # [2], float32: an FP8 cache holds keys and values divided by these


class DeltaRuleWeights(NamedTuple):
    """What a gated DeltaNet layer has between its projections."""

    conv: Tensor  # [channels of all queries, then of all keys, then of all values; conv_width]
    a_log: Tensor  # [value heads]: a token's decay is exp(-exp(a_log) * softplus(a + dt_bias))
    dt_bias: Tensor  # [value heads]
    norm: Tensor  # [value_dim]: of the RMS norm of each head's output
    eps: float
