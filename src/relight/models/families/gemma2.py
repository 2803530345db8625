"""Gemma 2: a norm after attention and after the MLP too, soft caps, a scaled embedding, and sliding windows."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor, nn

from relight.core import checks
from relight.core.model import ModelSpec
from relight.models.base import LayerContext, Stream
from relight.models.config.family import MAX_INT32, FamilyConfig, SlidingWindowConfig
from relight.models.decoder import DecoderLM
from relight.models.layers.attention import SelfAttention
from relight.models.layers.mlp import GatedMLP
from relight.models.layers.norm import Norm
from relight.ops import Ops
from relight.ops.settings import NormKind


class Gemma2Config(SlidingWindowConfig):
    MAX_SIZES = SlidingWindowConfig.MAX_SIZES | {"query_pre_attn_scalar": MAX_INT32}
    ACTIVATION_KEY = "hidden_activation"
    OVERFLOWS_FLOAT16 = True

    def check(self) -> None:
        super().check()
        for key in "attn_logit_softcapping", "final_logit_softcapping":
            if self.values[key] is not None:
                checks.number(key, self.values[key], 1e-6)


class Layer(nn.Module):
    def __init__(self, make_norm: Callable[[], Norm], attention: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.input_layernorm = make_norm()
        self.self_attn = attention
        self.post_attention_layernorm = make_norm()
        self.pre_feedforward_layernorm = make_norm()
        self.mlp = mlp
        self.post_feedforward_layernorm = make_norm()

    def forward(self, x: Tensor, residual: Tensor | None, context: LayerContext) -> Stream:
        x, residual = self.input_layernorm(x, residual)
        x, _ = self.post_attention_layernorm(self.self_attn(x, context), None)
        x, residual = self.pre_feedforward_layernorm(x, residual)
        x, _ = self.post_feedforward_layernorm(self.mlp(x), None)
        return x, residual


class Gemma2(DecoderLM):
    CONFIG: ClassVar[type[FamilyConfig]] = Gemma2Config
    NORM: ClassVar[NormKind] = "rms_offset"
    HEAD_NORM: ClassVar[NormKind | None] = None

    embedding_scale: Tensor

    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__(spec, ops)
        self.register_buffer("embedding_scale", torch.tensor([spec.hidden_size**0.5], device="cpu"))

    def make_layer(self, number: int) -> nn.Module:
        config = self.spec.config
        attention = SelfAttention(
            self.spec,
            number,
            self.ops,
            qkv_bias=config["attention_bias"],
            out_bias=config["attention_bias"],
            head_norm=self.HEAD_NORM,
            scale=config["query_pre_attn_scalar"] ** -0.5,
            cap=config["attn_logit_softcapping"] or 0.0,
        )
        return Layer(self.make_norm, attention, GatedMLP(self.spec, number, self.ops))

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        x = super().embed_tokens(tokens)
        return x.mul_(self.embedding_scale.to(x.dtype))  # rounded to the weights' type, as it was in training

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = super().logits(hidden), self.spec.config["final_logit_softcapping"]
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits
