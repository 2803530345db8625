"""Falcon: attention and MLP side by side or in turn, with RoPE or ALiBi."""

from typing import Any

import torch
from torch import Tensor, nn

from relight.core import checks
from relight.core.model import LayerSpec, MLPSpec, ModelSpec
from relight.core.rope import AnyRope
from relight.models.base import CausalLM, LayerContext, Stream
from relight.models.config.family import MAX_WIDTH, MultiHeadConfig
from relight.models.config.rope import refuse_rope_settings
from relight.models.layers.attention import PagedAttention, grouped_qkv_order, qkv_axes
from relight.models.layers.axes import Heads, Intermediate
from relight.models.layers.embedding import Embedding
from relight.models.layers.linear import ColumnParallelLinear, RowParallelLinear
from relight.models.layers.mlp import ACTIVATIONS
from relight.models.layers.norm import Norm
from relight.ops import Ops

FIRST_MODEL_TYPES = "RefinedWeb", "RefinedWebModel"
FIRST_KEYS = {"n_layer": "num_hidden_layers", "n_head": "num_attention_heads", "n_head_kv": "num_kv_heads"}


class FalconConfig(MultiHeadConfig):
    MAX_SIZES = MultiHeadConfig.MAX_SIZES | {"ffn_hidden_size": MAX_WIDTH}

    @staticmethod
    def respell(config: dict[str, Any]) -> dict[str, Any]:
        """Translate a config of the first release, which had keys and defaults of its own."""
        if config.get("model_type") not in FIRST_MODEL_TYPES:
            return config
        implied = {"new_decoder_architecture": "n_head_kv" in config, "multi_query": False, "parallel_attn": False}
        return implied | {FIRST_KEYS.get(key, key): value for key, value in config.items()}

    def check(self) -> None:
        super().check()
        is_new, is_parallel = self.values["new_decoder_architecture"], self.values["parallel_attn"]
        if is_new and not is_parallel:
            raise ValueError("new_decoder_architecture needs parallel_attn to be true")
        norms = _num_parallel_norms(self.values)
        allowed = (1, 2) if is_new else (1,)
        if is_parallel and norms not in allowed:
            raise ValueError(f"num_ln_in_parallel_attn is {norms}; it must be 1, or 2 with new_decoder_architecture")

    def read_num_kv_heads(self) -> int:
        if self.values["new_decoder_architecture"]:
            return checks.integer("num_kv_heads", self.values["num_kv_heads"], 1)
        return 1 if self.values["multi_query"] else self.num_heads

    def read_rope(self) -> AnyRope | None:
        if self.values["alibi"]:
            refuse_rope_settings(self.sources)
            return None
        return super().read_rope()

    def mlp(self, number: int) -> MLPSpec:
        size = self.size("ffn_hidden_size")
        return MLPSpec(activation=self.activation("activation"), gated=False, intermediate_size=size)


def _num_parallel_norms(config: dict[str, Any]) -> int:
    default = 2 if config["new_decoder_architecture"] else 1
    return config["num_ln_in_parallel_attn"] or default


def _norm(spec: ModelSpec, ops: Ops) -> Norm:
    return Norm(spec.hidden_size, spec.config["layer_norm_epsilon"], ops, "layer")


def _alibi_slopes(layer: LayerSpec) -> Tensor:
    """Return each head's slope: a geometric series for a power of two of heads, and the rest between its members."""
    first = 2 ** (layer.num_heads.bit_length() - 1)
    steps = [head + 1 if head < first else head - first + 0.5 for head in range(layer.num_heads)]
    slopes = torch.tensor([2 ** (-8 * step / first) for step in steps], device="cpu")
    # Falcon was trained with its slopes in bfloat16, and adds the bias before it scales the score.
    return slopes.bfloat16().float().mul_(layer.head_dim**-0.5)


class Attention(nn.Module):
    def __init__(self, spec: ModelSpec, number: int, ops: Ops) -> None:
        super().__init__()
        layer, bias = spec.layers[number], bool(spec.config["bias"])
        axes, order = list(qkv_axes(layer).values()), grouped_qkv_order(layer)
        self.query_key_value = ColumnParallelLinear(spec.hidden_size, axes, ops, bias=bias, stored_order=order)
        self.attn = PagedAttention(layer, ops, slopes=_alibi_slopes(layer) if spec.config["alibi"] else None)
        self.dense = RowParallelLinear(Heads(layer), spec.hidden_size, ops, bias=bias)

    def forward(self, x: Tensor, context: LayerContext) -> Tensor:
        q, k, v = self.query_key_value.parts(x)
        out: Tensor = self.dense(self.attn(q, k, v, context))
        return out


class MLP(nn.Module):
    def __init__(self, spec: ModelSpec, number: int, ops: Ops) -> None:
        super().__init__()
        mlp, bias = spec.mlps[number], bool(spec.config["bias"])
        features, activation = Intermediate(mlp.intermediate_size), ACTIVATIONS[mlp.activation]
        self.dense_h_to_4h = ColumnParallelLinear(spec.hidden_size, [features], ops, bias=bias, activation=activation)
        self.dense_4h_to_h = RowParallelLinear(features, spec.hidden_size, ops, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.dense_4h_to_h(self.dense_h_to_4h(x))
        return out


class Layer(nn.Module):
    """The 7B layout has one norm for attention and MLP, the 40B one for each, and Falcon-RW runs them in turn."""

    def __init__(self, spec: ModelSpec, number: int, ops: Ops) -> None:
        super().__init__()
        self.is_parallel = spec.config["parallel_attn"]
        self.has_two_norms = self.is_parallel and _num_parallel_norms(spec.config) == 2
        if self.has_two_norms:
            self.ln_attn, self.ln_mlp = _norm(spec, ops), _norm(spec, ops)
        else:
            self.input_layernorm = _norm(spec, ops)
        if not self.is_parallel:
            self.post_attention_layernorm = _norm(spec, ops)
        self.self_attention = Attention(spec, number, ops)
        self.mlp = MLP(spec, number, ops)

    def forward(self, x: Tensor, residual: Tensor | None, context: LayerContext) -> Stream:
        first_norm = self.ln_attn if self.has_two_norms else self.input_layernorm
        x, residual = first_norm(x, residual)
        attended = self.self_attention(x, context)
        if not self.is_parallel:
            x, residual = self.post_attention_layernorm(attended, residual)
            return self.mlp(x), residual
        if self.has_two_norms:
            x, residual = self.ln_mlp(residual, None)
        return self.mlp(x).add_(attended), residual


class Decoder(nn.Module):
    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__()
        self.word_embeddings = Embedding(spec.vocab_size, spec.hidden_size)
        self.h = nn.ModuleList(Layer(spec, number, ops) for number in range(spec.num_layers))
        self.ln_f = _norm(spec, ops)


class Falcon(CausalLM):
    CONFIG = FalconConfig
    BASE = "transformer"

    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__(spec, ops)
        self.transformer = Decoder(spec, ops)

    @property
    def embedding(self) -> Embedding:
        return self.transformer.word_embeddings

    @property
    def layers(self) -> nn.ModuleList:
        return self.transformer.h

    def last_stage_modules(self) -> list[nn.Module]:
        return [self.transformer.ln_f]

    def finalize(self, x: Tensor, residual: Tensor | None) -> Tensor:
        hidden: Tensor = self.transformer.ln_f(x, residual)[0]
        return hidden
