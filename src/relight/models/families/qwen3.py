"""Qwen3: a norm on each head's query and key."""

from torch import nn

from relight.models.config.family import SlidingWindowConfig
from relight.models.decoder import DecoderLayer, DecoderLM
from relight.models.layers.attention import SelfAttention
from relight.models.layers.mlp import GatedMLP


class Qwen3(DecoderLM):
    CONFIG = SlidingWindowConfig

    def make_layer(self, number: int) -> nn.Module:
        bias = self.spec.config["attention_bias"]
        attention = SelfAttention(self.spec, number, self.ops, qkv_bias=bias, out_bias=bias, head_norm="rms")
        return DecoderLayer(self.make_norm, attention, GatedMLP(self.spec, number, self.ops))
