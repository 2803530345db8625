"""Gemma 4's assistant: a few narrow layers of Gemma 4 that attend to the keys and values of their target.

It differs from transformers' on purpose in two ways. It sees exactly the keys of its target's window, where that one
can see one more, and a rejected draft's. And it never drafts a token outside the nearest clusters, to which that one
gives a low logit.
"""

import dataclasses
import functools
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from relight.core import checks
from relight.core.model import DraftHeadSpec, LayerSpec, ModelSpec
from relight.models import FAMILIES
from relight.models.base import CausalLM, ModelInput, ModelOutput, Stream
from relight.models.families.gemma4 import Gemma4, Gemma4Config
from relight.models.heads.base import DraftHead
from relight.models.layers.attention import PagedAttention
from relight.models.layers.embedding import IndexTable
from relight.models.layers.linear import ReplicatedLinear
from relight.ops import Ops

# transformers' values for the settings that lie beside the `text_config`.
DEFAULTS = {
    "backbone_hidden_size": 1536,
    "use_ordered_embeddings": False,
    "num_centroids": 2048,
    "centroid_intermediate_top_k": 32,
}
ORDERING = "masked_embedding.token_ordering"


class AssistantConfig(Gemma4Config):
    @staticmethod
    def respell(config: dict[str, Any]) -> dict[str, Any]:
        """Have each layer read as if it had keys and values. `Assistant.fit` then gives it those of the target."""
        if not config:  # its overrides
            return config
        return DEFAULTS | Gemma4Config.respell(config) | {"num_kv_shared_layers": 0}

    def check(self) -> None:
        super().check()
        for key in "hidden_size_per_layer_input", "enable_moe_block", "use_double_wide_mlp":
            if self.values.get(key):
                raise ValueError(f"{key} is {self.values[key]!r}, which an assistant cannot have")
        if checks.flag("use_ordered_embeddings", self.values["use_ordered_embeddings"]):
            vocab_size = self.size("vocab_size")
            num_centroids = checks.integer("num_centroids", self.values["num_centroids"], 1, vocab_size)
            checks.integer("centroid_intermediate_top_k", self.values["centroid_intermediate_top_k"], 1, num_centroids)
            if vocab_size % num_centroids:
                raise ValueError(f"num_centroids {num_centroids} does not divide vocab_size {vocab_size}")


class Clusters(nn.Module):
    """The *ordered embeddings*: the vocabulary in equal clusters, of which only the nearest few may give a draft."""

    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__()
        self.top_k: int = spec.config["centroid_intermediate_top_k"]
        self.centroids = ReplicatedLinear(spec.hidden_size, spec.config["num_centroids"], ops, usually_dense=True)
        self.token_ordering = IndexTable(spec.vocab_size)

    def forward(self, hidden: Tensor, logits: Tensor) -> Tensor:
        """Rule out the other clusters' tokens. The head is so narrow that scoring them too costs little."""
        nearness = self.centroids(hidden)
        clusters = self.token_ordering.indices.view(nearness.shape[1], -1)
        tokens = clusters[nearness.topk(self.top_k, sorted=False).indices].flatten(1)
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens, logits.gather(1, tokens))


class Assistant(DraftHead, Gemma4):
    """It embeds tokens with its target's table. Its own table serves only as its head."""

    CONFIG = AssistantConfig
    MULTIMODAL = False

    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__(spec, ops)
        target_size = spec.config["backbone_hidden_size"]
        self.pre_projection = ReplicatedLinear(2 * target_size, spec.hidden_size, ops)
        self.post_projection = ReplicatedLinear(spec.hidden_size, target_size, ops)
        self.masked_embedding = Clusters(spec, ops) if spec.config["use_ordered_embeddings"] else None

    @classmethod
    def fit(cls, spec: ModelSpec, target: ModelSpec, max_drafts: int | None) -> ModelSpec:
        if not issubclass(FAMILIES[target.architecture].load(), Gemma4):
            raise ValueError(f"it is an assistant of Gemma 4, and the model is {target.architecture}")
        cls.require_equal("backbone_hidden_size", spec.config["backbone_hidden_size"], target.hidden_size)
        layers = [_on_target_cache(spec, number, target) for number in range(spec.num_layers)]
        return replace(spec, layers=tuple(layers), as_head=DraftHeadSpec(method="assistant"))

    @functools.cached_property
    def _attentions(self) -> list[PagedAttention]:
        """Each layer's attention, until `bind` replaces it."""
        return [PagedAttention(layer, self.ops) for layer in self.spec.layers]

    def bind(self, target: CausalLM) -> None:
        """Also take the attention of each layer whose cache it reads, with that one's FP8 scales."""
        super().bind(target)
        for layer, spec in zip(self.layers, self.spec.layers, strict=True):
            layer.set_submodule("self_attn.attn", target.get_submodule(f"model.layers.{spec.kv_source}.self_attn.attn"))

    def embed(self, inputs: ModelInput) -> Stream:
        assert inputs.hidden_states is not None
        return self.pre_projection(torch.cat([self.target.embed_tokens(inputs.tokens), inputs.hidden_states], 1)), None

    def forward(self, inputs: ModelInput) -> ModelOutput:
        """Run one pass, with queries at the newest token's position, which is one past the last key's."""
        output = super().forward(dataclasses.replace(inputs, positions=inputs.positions + 1))
        return dataclasses.replace(output, carried_states=self.post_projection(output.hidden_states))

    def logits(self, hidden: Tensor) -> Tensor:
        logits = super().logits(hidden)
        return self.masked_embedding(hidden, logits) if self.masked_embedding else logits

    def rename(self, stored: str) -> str | None:
        return f"{ORDERING}.indices" if stored == ORDERING else super().rename(stored)


def _on_target_cache(spec: ModelSpec, number: int, target: ModelSpec) -> LayerSpec:
    """Have layer `number` read the last of the target's layers of its type that has keys and values."""
    layer, kind = spec.layers[number], spec.config["layer_types"][number]
    sources = zip(target.layers, target.config["layer_types"], strict=True)
    alike = [source for source, (each, its_kind) in enumerate(sources) if each.stores_kv and its_kind == kind]
    if not alike:
        raise ValueError(f"its layer {number} has {kind}, and no layer of the model does")
    cache = target.layers[alike[-1]].cache
    DraftHead.require_equal(f"number of KV heads in {kind}", layer.cache.kv_heads, cache.kv_heads)
    DraftHead.require_equal(f"head size in {kind}", layer.head_dim, cache.head_dim)
    DraftHead.require_equal("sliding_window", spec.config["sliding_window"], target.config["sliding_window"])
    return replace(layer, cache=cache, kv_source=alike[-1])
