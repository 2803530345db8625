"""The settings by which the operations differ between model families."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from torch import Tensor

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
# "rms" rounds to the model's dtype before it multiplies by the weight, and "rms_float32" only afterwards.
# "rms_offset" is like the latter, but multiplies by 1 + weight.
NormKind = Literal["rms", "rms_float32", "rms_offset", "layer"]


class ClampedSwiGLU(NamedTuple):
    """gpt-oss's gate: g * sigmoid(alpha * g) * (u + 1), with g cut off at `limit` and u at ±`limit`."""

    alpha: float
    limit: float


class ExpertOptions(NamedTuple):
    """What sets a mixture of experts apart from Mixtral's. The biases are stacked as the weights' outputs are."""

    activation: Activation | ClampedSwiGLU = "silu"
    gate_up_bias: Tensor | None = None  # [experts * 2 * intermediate_size]
    down_bias: Tensor | None = None  # [experts * hidden]
    logit_scale: float = 1.0  # multiplies the router's logits
    expert_scales: Tensor | None = None  # [experts]: multiplies a chosen expert's weight, after any renormalization


PLAIN_EXPERTS = ExpertOptions()


class HeadNorms(NamedTuple):
    """The weights of QK-norm: an RMS norm of each head's query and key, applied before RoPE."""

    queries: Tensor  # [head_dim]
    keys: Tensor  # [head_dim]
    eps: float
    kind: NormKind = "rms"
    values: bool = False  # whether each head's value is normalized too, without a weight


class Angles(NamedTuple):
    """What the positions of a step's tokens do to their queries and keys. All is in float32."""

    cos: Tensor  # [tokens, up to head_dim / 2]
    sin: Tensor
    query_scales: Tensor | None = None  # [tokens]


class SandwichNorms(NamedTuple):
    """The weights, each [hidden], of the "rms_float32" norms between two blocks of a layer."""

    eps: float
    after: Tensor  # of the block's output
    before: Sequence[Tensor] = ()  # of the residual stream: one for each of the next block's inputs, three at most
    branches: Sequence[Tensor] = ()  # if the block's output is the sum of two branches, of each one's output
    scale: Tensor | None = None  # [1]: multiplies the residual stream, once it has the block's output


class Scoring(NamedTuple):
    """The settings that turn a query and a key into an attention score."""

    scale: float
    window: int = 0  # the sliding window: a query sees this many keys, its own included; 0 means all
    cap: float = 0.0  # the soft cap: a score becomes cap * tanh(score / cap); 0 turns it off
    slopes: Tensor | None = None  # [heads], float32: ALiBi's penalty for each position between the key and the query
    cache_scales: Tensor | None = None  # [2], float32: an FP8 cache holds keys and values divided by these
    sinks: Tensor | None = None  # [heads], float32: the score of one more key, which has no value, in each softmax
    # The kernels take a draft head's masks only in steps of decodes alone.
    hides_first_key: bool = False  # whether the key at position 0 is hidden from all later queries
    # If not 0, each sequence has this many tokens in the step, and they see each other in both directions. A window
    # reaches as far ahead as back.
    bidirectional_tokens: int = 0


class DeltaRuleWeights(NamedTuple):
    """What a gated DeltaNet layer has between its projections."""

    conv: Tensor  # [conv_width, channels of all queries, then of all keys, then of all values], contiguous
    a_log: Tensor  # [value heads]: a token's decay is exp(-exp(a_log) * softplus(a + dt_bias))
    dt_bias: Tensor  # [value heads]
    norm: Tensor  # [value_dim]: of the RMS norm of each head's output
    eps: float
