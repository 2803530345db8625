"""Qwen3: Mistral with a norm on each head's query and key."""

from typing import cast

from torch import Tensor

from relight.core.model import ModelSpec
from relight.models.families.llama import Attention
from relight.models.families.mistral import Mistral
from relight.models.layers.attention import PagedAttention
from relight.models.layers.norm import Norm
from relight.ops import Ops
from relight.ops.settings import HeadNorms, NormKind


class NormedAttention(Attention):
    def __init__(self, spec: ModelSpec, attend: PagedAttention, ops: Ops, kind: NormKind) -> None:
        bias = spec.config["attention_bias"]
        super().__init__(spec, attend, ops, bias, bias)
        self.q_norm = Norm(spec.head_dim, spec.config["rms_norm_eps"], ops, kind)
        self.k_norm = Norm(spec.head_dim, spec.config["rms_norm_eps"], ops, kind)

    def head_norms(self) -> HeadNorms:
        queries, keys = cast(Tensor, self.q_norm.weight), cast(Tensor, self.k_norm.weight)
        return HeadNorms(queries, keys, self.q_norm.eps, self.q_norm.kind == "rms_offset")


class Qwen3(Mistral):
    def make_attention(self, layer: int) -> Attention:
        return NormedAttention(self.spec, self.make_attend(layer), self.ops, "rms")
