"""Llama 1 to 3 and Code Llama."""

from torch import nn

from relight.models.decoder import DecoderLayer, DecoderLM
from relight.models.layers.attention import SelfAttention
from relight.models.layers.mlp import GatedMLP


class Llama(DecoderLM):
    def make_layer(self, number: int) -> nn.Module:
        spec, bias = self.spec, self.spec.config["attention_bias"]
        attention = SelfAttention(spec, number, self.ops, qkv_bias=bias, out_bias=bias)
        return DecoderLayer(self.make_norm, attention, GatedMLP(spec, number, self.ops, bias=spec.config["mlp_bias"]))
