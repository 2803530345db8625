"""Mistral: Llama without biases, and with a sliding window."""

from torch import nn

from relight.models.families.llama import MLP, Attention, Llama


class Mistral(Llama):
    def make_attention(self, layer: int) -> Attention:
        return Attention(self.spec, self.make_attend(layer), self.ops)

    def make_mlp(self, layer: int) -> nn.Module:
        return MLP(self.spec, self.ops)
