"""Mistral, also as the text model of Mistral Small 3: no biases, and a sliding window."""

from torch import nn

from relight.models.config.family import SlidingWindowConfig
from relight.models.decoder import DecoderLayer, DecoderLM
from relight.models.layers.attention import SelfAttention
from relight.models.layers.mlp import GatedMLP


class Mistral(DecoderLM):
    CONFIG = SlidingWindowConfig
    MULTIMODAL = True

    def make_layer(self, number: int) -> nn.Module:
        attention = SelfAttention(self.spec, number, self.ops)
        return DecoderLayer(self.make_norm, attention, GatedMLP(self.spec, number, self.ops))
