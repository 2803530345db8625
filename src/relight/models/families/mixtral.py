"""Mixtral: a sliding window, and a mixture of experts for each MLP."""

from torch import nn

from relight.core.model import MLPSpec
from relight.models.config.family import SlidingWindowConfig
from relight.models.decoder import DecoderLayer, DecoderLM
from relight.models.layers.attention import SelfAttention
from relight.models.layers.experts import ExpertNames, SparseMoE

MLP_NAME = "block_sparse_moe"
EXPERT_NAMES = ExpertNames(gate="w1", up="w3", down="w2")


class MixtralConfig(SlidingWindowConfig):
    def mlp(self, number: int) -> MLPSpec:
        return self.experts("intermediate_size")


class Mixtral(DecoderLM):
    CONFIG = MixtralConfig

    def make_layer(self, number: int) -> nn.Module:
        experts = SparseMoE(self.spec, number, self.ops, names=EXPERT_NAMES, renormalize=True)
        return DecoderLayer(self.make_norm, SelfAttention(self.spec, number, self.ops), experts, MLP_NAME)

    def rename(self, stored: str) -> str | None:
        return super().rename(stored.replace(".mlp.", f".{MLP_NAME}."))  # as transformers 5 holds it
