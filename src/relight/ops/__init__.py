"""The operations that models and the sampler are written in.

`reference` implements them in plain PyTorch, and is the CPU path. `kernels` implements them in Triton, for the GPU.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from relight.ops.layout import AttentionMetadata, KVCache, PlanWords, SharedPrefix, StateCache, StateMetadata, StateRuns
from relight.ops.settings import (
    Activation,
    Angles,
    DeltaRuleWeights,
    ExpertOptions,
    HeadNorms,
    NormKind,
    SandwichNorms,
    Scoring,
)
from relight.ops.weights import LoRAWeights, Weight


class Ops(Protocol):
    """The interface of `reference` and `kernels`. `reference` documents each function and its shapes."""

    DECODE_TOKENS: int
    PREFIX_STATE_FLOATS: int

    def norm(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        kind: NormKind,
        keeps_sum: bool = True,
    ) -> tuple[Tensor, Tensor]: ...

    def sandwich_norm(self, outputs: Sequence[Tensor], residual: Tensor, norms: SandwichNorms) -> list[Tensor]: ...

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None, gated: bool) -> Tensor: ...

    def plan_lora(self, slots: NDArray[np.int64], num_slots: int) -> NDArray[np.int32]: ...

    def add_lora(self, x: Tensor, out: Tensor, lora: LoRAWeights, plan: Tensor, gate: Activation | None) -> Tensor: ...

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor: ...

    def sigmoid_gate(self, x: Tensor, gate: Tensor, addend: Tensor | None) -> Tensor: ...

    def experts(
        self,
        x: Tensor,
        logits: Tensor,
        gate_up: Weight,
        down: Weight,
        top_k: int,
        renormalize: bool,
        options: ExpertOptions = ...,
    ) -> Tensor: ...

    def expert_linear(self, x: Tensor, expert_ids: Tensor, weight: Tensor) -> Tensor: ...

    def rope_and_store(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        angles: Angles | None,
        cache: KVCache,
        slots: Tensor,
        norms: HeadNorms | None = None,
        cache_scales: Tensor | None = None,
    ) -> Tensor: ...

    def min_saved_keys(self, num_heads: int, cache: KVCache) -> float: ...

    def plan_attention(
        self,
        table_rows: NDArray[np.int64],
        query_lens: NDArray[np.int64],
        seq_lens: NDArray[np.int64],
        num_heads: int,
        cache: KVCache,
        tuned_tokens: int = 1,
        prefixes: Sequence[SharedPrefix] | None = None,
    ) -> NDArray[np.int32]: ...

    def find_attention_lengths(self, plan: NDArray[np.int32], cache: KVCache) -> PlanWords: ...

    def attention(self, q: Tensor, cache: KVCache, metadata: AttentionMetadata, scoring: Scoring) -> Tensor: ...

    def plan_encoder_attention(self, lengths: NDArray[np.int64]) -> NDArray[np.int32]: ...

    def encoder_attention(self, q: Tensor, k: Tensor, v: Tensor, plan: Tensor, scale: float) -> Tensor: ...

    def plan_delta_rule(self, runs: StateRuns) -> NDArray[np.int32]: ...

    def find_delta_rule_positions(self, plan: NDArray[np.int32]) -> PlanWords: ...

    def shift_tokens(self, x: Tensor, cache: StateCache, metadata: StateMetadata) -> Tensor: ...

    def gated_delta_rule(
        self,
        qkv: Tensor,
        z: Tensor,
        b: Tensor,
        a: Tensor,
        weights: DeltaRuleWeights,
        cache: StateCache,
        metadata: StateMetadata,
    ) -> Tensor: ...

    def checksum_spans(self, words: Tensor, pages: Tensor, spans: Tensor) -> Tensor: ...

    def find_cutoffs(
        self, scores: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
    ) -> Tensor: ...

    def sample(
        self,
        logits: Tensor,
        scores: Tensor,
        temperature: Tensor,
        cutoffs: Tensor,
        noise_keys: Tensor,
        store: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]: ...

    def verify_drafts(self, sampled: Tensor, rows: Tensor, drafts: Tensor, rejected: Tensor) -> None: ...
