"""Phi-3, 3.5 and 4: Mistral, from checkpoints whose matrices are stacked already."""

from torch import nn

from relight.models.families.llama import MLP, Attention
from relight.models.families.mistral import Mistral
from relight.models.layers.linear import Linear
from relight.models.settings import activation


class Phi3(Mistral):
    def make_attention(self, layer: int) -> Attention:
        spec, attention = self.spec, super().make_attention(layer)
        attention.qkv_proj = Linear(spec.hidden_size, spec.qkv_width, self.ops)
        return attention

    def make_mlp(self, layer: int) -> nn.Module:
        spec, mlp = self.spec, MLP(self.spec, self.ops)
        width, function = spec.config["intermediate_size"], activation(spec, "hidden_act")
        mlp.gate_up_proj = Linear(spec.hidden_size, 2 * width, self.ops, activation=function, gated=True)
        return mlp
