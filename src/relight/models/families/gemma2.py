"""Gemma 2: Llama with a norm after each branch too, soft caps, a scaled embedding, and a window in some layers."""

import torch
from torch import Tensor, nn

from relight.core.model import ModelSpec
from relight.models.base import ModelInput, Stream
from relight.models.families.llama import MLP, Llama
from relight.models.layers.attention import PagedAttention
from relight.models.layers.norm import Norm
from relight.models.layers.rope import Angles
from relight.ops import Ops


class Layer(nn.Module):
    def __init__(self, family: "Gemma2", layer: int) -> None:
        super().__init__()
        self.input_layernorm = family.make_norm()
        self.self_attn = family.make_attention(layer)
        self.post_attention_layernorm = family.make_norm()
        self.pre_feedforward_layernorm = family.make_norm()
        self.mlp = family.make_mlp(layer)
        self.post_feedforward_layernorm = family.make_norm()

    def forward(self, x: Tensor, residual: Tensor | None, angles: Angles, batch: ModelInput) -> tuple[Tensor, Tensor]:
        x, stream = self.input_layernorm(x, residual)
        stream = self.self_attn.attend.narrowed(stream, batch)
        x, _ = self.post_attention_layernorm(self.self_attn(x, angles, batch), None)
        x, stream = self.pre_feedforward_layernorm(x, stream)
        x, _ = self.post_feedforward_layernorm(self.mlp(x), None)
        return x, stream


class Gemma2(Llama):
    embedding_scale: Tensor

    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__(spec, ops)
        self.register_buffer("embedding_scale", torch.tensor([spec.hidden_size**0.5], device="cpu"))

    def make_layer(self, layer: int) -> nn.Module:
        return Layer(self, layer)

    def make_norm(self) -> Norm:
        return Norm(self.spec.hidden_size, self.spec.config["rms_norm_eps"], self.ops, "rms_offset")

    def make_attend(self, layer: int) -> PagedAttention:
        spec = self.spec
        scale, cap = spec.config["query_pre_attn_scalar"] ** -0.5, spec.config["attn_logit_softcapping"] or 0.0
        return PagedAttention(spec, layer, self.ops, scale=scale, cap=cap)

    def make_mlp(self, layer: int) -> nn.Module:
        return MLP(self.spec, self.ops, activation_key="hidden_activation")

    def begin(self, batch: ModelInput) -> Stream:
        x = self.embedding(batch.tokens)
        return x.mul_(self.embedding_scale.to(x.dtype)), None  # rounded to the weights' type, as it was in training

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = super().logits(hidden), self.spec.config["final_logit_softcapping"]
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits
