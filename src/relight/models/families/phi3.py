"""Phi-3, 3.5 and 4: matrices that are stored fused, and a RoPE that may rotate only a part of each head."""

from torch import nn

from relight.models.config.family import SlidingWindowConfig
from relight.models.decoder import DecoderLayer, DecoderLM
from relight.models.layers.attention import SelfAttention
from relight.models.layers.mlp import GatedMLP


class Phi3Config(SlidingWindowConfig):
    PARTIAL_ROPE = True


class Phi3(DecoderLM):
    CONFIG = Phi3Config

    def make_layer(self, number: int) -> nn.Module:
        attention = SelfAttention(self.spec, number, self.ops, stored_fused=True)
        return DecoderLayer(self.make_norm, attention, GatedMLP(self.spec, number, self.ops, stored_fused=True))
