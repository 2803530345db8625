"""GPT-2: learned positions, layer norms, and matrices that are stored transposed."""

import re

from torch import Tensor, nn

from relight.core.model import MLPSpec, ModelSpec
from relight.models.base import CausalLM, LayerContext, ModelInput, Stream
from relight.models.config.family import MAX_WIDTH, MultiHeadConfig
from relight.models.layers.attention import PagedAttention, qkv_axes
from relight.models.layers.axes import Heads, Intermediate
from relight.models.layers.embedding import Embedding
from relight.models.layers.linear import ColumnParallelLinear, RowParallelLinear
from relight.models.layers.mlp import ACTIVATIONS
from relight.models.layers.norm import Norm
from relight.ops import Ops

MASKS = re.compile(r"\.attn\.(masked_)?bias$")  # old checkpoints store the causal mask


class GPT2Config(MultiHeadConfig):
    MAX_SIZES = MultiHeadConfig.MAX_SIZES | {"n_inner": MAX_WIDTH}

    def mlp(self, number: int) -> MLPSpec:
        size = self.values["n_inner"] or 4 * self.size("hidden_size")
        return MLPSpec(activation=self.activation("activation_function"), gated=False, intermediate_size=size)


def _norm(spec: ModelSpec, ops: Ops) -> Norm:
    return Norm(spec.hidden_size, spec.config["layer_norm_epsilon"], ops, "layer")


class Attention(nn.Module):
    def __init__(
        self, spec: ModelSpec, number: int, ops: Ops, *, scale: float, transposed: bool, stored_order: list[int] | None
    ) -> None:
        super().__init__()
        layer = spec.layers[number]
        axes = list(qkv_axes(layer).values())
        self.c_attn = ColumnParallelLinear(
            spec.hidden_size, axes, ops, bias=True, transposed=transposed, stored_order=stored_order
        )
        self.attn = PagedAttention(layer, ops, scale=scale)
        self.c_proj = RowParallelLinear(Heads(layer), spec.hidden_size, ops, bias=True, transposed=transposed)

    def forward(self, x: Tensor, context: LayerContext) -> Tensor:
        q, k, v = self.c_attn.parts(x)
        out: Tensor = self.c_proj(self.attn(q, k, v, context))
        return out


class MLP(nn.Module):
    def __init__(self, spec: ModelSpec, number: int, ops: Ops, *, transposed: bool) -> None:
        super().__init__()
        mlp = spec.mlps[number]
        features, activation = Intermediate(mlp.intermediate_size), ACTIVATIONS[mlp.activation]
        self.c_fc = ColumnParallelLinear(
            spec.hidden_size, [features], ops, bias=True, activation=activation, transposed=transposed
        )
        self.c_proj = RowParallelLinear(features, spec.hidden_size, ops, bias=True, transposed=transposed)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.c_proj(self.c_fc(x))
        return out


class Layer(nn.Module):
    def __init__(self, spec: ModelSpec, ops: Ops, attention: Attention, mlp: MLP) -> None:
        super().__init__()
        self.ln_1 = _norm(spec, ops)
        self.attn = attention
        self.ln_2 = _norm(spec, ops)
        self.mlp = mlp

    def forward(self, x: Tensor, residual: Tensor | None, context: LayerContext) -> Stream:
        x, residual = self.ln_1(x, residual)
        x, residual = self.ln_2(self.attn(x, context), residual)
        return self.mlp(x), residual


class Decoder(nn.Module):
    def __init__(self, spec: ModelSpec, ops: Ops, layers: list[Layer]) -> None:
        super().__init__()
        self.wte = Embedding(spec.vocab_size, spec.hidden_size)
        self.wpe = Embedding(spec.max_positions, spec.hidden_size)
        self.h = nn.ModuleList(layers)
        self.ln_f = _norm(spec, ops)


class GPT2(CausalLM):
    CONFIG = GPT2Config
    BASE = "transformer"

    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__(spec, ops)
        self.transformer = Decoder(spec, ops, [self.make_layer(number) for number in range(spec.num_layers)])

    def make_layer(self, number: int) -> Layer:
        spec, ops = self.spec, self.ops
        scale = spec.layers[number].head_dim ** -0.5 if spec.config["scale_attn_weights"] else 1.0
        if spec.config["scale_attn_by_inverse_layer_idx"]:
            scale /= number + 1
        attention = Attention(spec, number, ops, scale=scale, transposed=True, stored_order=None)
        return Layer(spec, ops, attention, MLP(spec, number, ops, transposed=True))

    @property
    def embedding(self) -> Embedding:
        return self.transformer.wte

    @property
    def layers(self) -> nn.ModuleList:
        return self.transformer.h

    def first_stage_modules(self) -> list[nn.Module]:
        return [self.transformer.wpe]

    def last_stage_modules(self) -> list[nn.Module]:
        return [self.transformer.ln_f]

    def rename(self, stored: str) -> str | None:
        return None if MASKS.search(stored) else super().rename(stored)

    def embed(self, inputs: ModelInput) -> Stream:
        return self.transformer.wte(inputs.tokens), self.transformer.wpe(inputs.positions)

    def finalize(self, x: Tensor, residual: Tensor | None) -> Tensor:
        hidden: Tensor = self.transformer.ln_f(x, residual)[0]
        return hidden
