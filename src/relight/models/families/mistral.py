"""Mistral: Llama without biases, and with a sliding window."""

from torch import nn

from relight.models.families.llama import MLP, Attention, Llama
from relight.models.layers import PagedAttention
from relight.models.settings import sliding_window


class Mistral(Llama):
    def make_attend(self, layer: int) -> PagedAttention:
        return PagedAttention(self.spec, layer, self.ops, window=sliding_window(self.spec, layer))

    def make_attention(self, layer: int) -> Attention:
        return Attention(self.spec, self.make_attend(layer), self.ops)

    def make_mlp(self, layer: int) -> nn.Module:
        return MLP(self.spec, self.ops)
