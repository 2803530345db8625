"""gpt-oss: attention sinks, a window in every other layer, biases throughout, and experts with a clamped SwiGLU."""

from typing import Any

import torch
from torch import Tensor, nn

from relight.core import checks
from relight.core.model import MLPSpec, ModelSpec
from relight.models.base import LayerContext
from relight.models.config.family import SlidingWindowConfig
from relight.models.decoder import DecoderLayer, DecoderLM
from relight.models.layers.attention import PagedAttention, qkv_axes
from relight.models.layers.axes import Heads
from relight.models.layers.experts import ExpertNames, Experts
from relight.models.layers.linear import ColumnParallelLinear, ReplicatedLinear, RowParallelLinear
from relight.models.layers.mlp import ACTIVATIONS
from relight.models.layers.per_feature import PerFeatureModule
from relight.ops import Ops
from relight.ops.settings import ClampedSwiGLU

EXPERT_NAMES = ExpertNames(transposed=True, interleaved=True)
SWIGLU_DEFAULTS = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}  # earlier releases of transformers have no keys for them
# Published configs repeat two settings under OpenAI's own names, which nothing reads.
REPEATED = {"experts_per_token": "num_experts_per_tok", "initial_context_length": "rope_scaling"}


def _swiglu(config: dict[str, Any]) -> ClampedSwiGLU:
    return ClampedSwiGLU(*(checks.number(key, config.get(key, usual), 1e-6) for key, usual in SWIGLU_DEFAULTS.items()))


class GptOssConfig(SlidingWindowConfig):
    OPTIONAL_KEYS = SlidingWindowConfig.OPTIONAL_KEYS | SWIGLU_DEFAULTS.keys()
    OVERFLOWS_FLOAT16 = True

    def check(self) -> None:
        super().check()
        _swiglu(self.values)
        activation = self.activation("hidden_act")
        if ACTIVATIONS[activation] != "silu":
            raise ValueError(f"hidden_act {activation!r} is not supported in gpt-oss, whose gate is a clamped SwiGLU")
        for key, read in REPEATED.items():
            if key in self.sources.overrides:
                raise ValueError(f"hf_overrides has {key}, which this model does not use; override {read} instead")

    def mlp(self, number: int) -> MLPSpec:
        return self.experts("intermediate_size")


class SinkAttention(PerFeatureModule):
    """The attention of layer `number`. A head's *sink* is a learned score that takes a share of each softmax."""

    KEEPS_FLOAT32 = True

    def __init__(self, spec: ModelSpec, number: int, ops: Ops) -> None:
        layer, bias = spec.layers[number], spec.config["attention_bias"]
        super().__init__([Heads(layer, 1)])
        self.sinks = nn.Parameter(torch.empty(layer.num_heads))
        self.qkv_proj = ColumnParallelLinear(spec.hidden_size, qkv_axes(layer), ops, bias=bias)
        self.attn = PagedAttention(layer, ops)
        self.o_proj = RowParallelLinear(Heads(layer), spec.hidden_size, ops, bias=bias)

    def shape_random(self, std: float) -> None:
        self.sinks.div_(std)

    def forward(self, x: Tensor, context: LayerContext) -> Tensor:
        q, k, v = self.qkv_proj.parts(x)
        out: Tensor = self.o_proj(self.attn(q, k, v, context, sinks=self.sinks))
        return out


class MoE(nn.Module):
    def __init__(self, spec: ModelSpec, number: int, ops: Ops) -> None:
        super().__init__()
        mlp = spec.mlps[number]
        self.router = ReplicatedLinear(spec.hidden_size, mlp.num_experts, ops, bias=True, usually_dense=True)
        self.experts = Experts(
            spec.hidden_size, mlp, ops, names=EXPERT_NAMES, renormalize=True, bias=True, clamped=_swiglu(spec.config)
        )

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.experts(x, self.router(x))
        return out


class GptOss(DecoderLM):
    CONFIG = GptOssConfig
    NORM = "rms_float32"

    def make_layer(self, number: int) -> nn.Module:
        spec, ops = self.spec, self.ops
        return DecoderLayer(self.make_norm, SinkAttention(spec, number, ops), MoE(spec, number, ops))
