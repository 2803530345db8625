"""Qwen2 and 2.5: a bias on queries, keys and values."""

from torch import nn

from relight.models.config.family import SlidingWindowConfig
from relight.models.decoder import DecoderLayer, DecoderLM
from relight.models.layers.attention import SelfAttention
from relight.models.layers.mlp import GatedMLP


class Qwen2(DecoderLM):
    CONFIG = SlidingWindowConfig

    def make_layer(self, number: int) -> nn.Module:
        attention = SelfAttention(self.spec, number, self.ops, qkv_bias=True)
        return DecoderLayer(self.make_norm, attention, GatedMLP(self.spec, number, self.ops))
