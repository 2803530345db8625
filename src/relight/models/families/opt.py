"""OPT: learned positions and layer norms. The 350m layout has its norms last, and a narrower embedding."""

from typing import cast

from torch import Tensor, nn

from relight.core.model import MLPSpec, ModelSpec
from relight.models.base import CausalLM, LayerContext, ModelInput, Stream
from relight.models.config.family import MAX_WIDTH, MultiHeadConfig
from relight.models.layers.attention import PagedAttention, qkv_axes
from relight.models.layers.axes import Heads, Intermediate
from relight.models.layers.embedding import Embedding
from relight.models.layers.linear import ColumnParallelLinear, ReplicatedLinear, RowParallelLinear
from relight.models.layers.mlp import ACTIVATIONS
from relight.models.layers.norm import Norm
from relight.ops import Ops

FIRST_POSITION = 2  # the table's first rows are not used


class OPTConfig(MultiHeadConfig):
    MAX_SIZES = MultiHeadConfig.MAX_SIZES | {"ffn_dim": MAX_WIDTH, "word_embed_proj_dim": MAX_WIDTH}

    def projected_size(self) -> int:
        return self.size("word_embed_proj_dim")

    def mlp(self, number: int) -> MLPSpec:
        size = self.size("ffn_dim")
        return MLPSpec(activation=self.activation("activation_function"), gated=False, intermediate_size=size)


def _norm(spec: ModelSpec, ops: Ops) -> Norm:
    return Norm(spec.hidden_size, 1e-5, ops, "layer", affine=spec.config["layer_norm_elementwise_affine"])


def _projection(in_features: int, out_features: int, ops: Ops) -> nn.Module:
    return nn.Identity() if in_features == out_features else ReplicatedLinear(in_features, out_features, ops)


class Attention(nn.Module):
    def __init__(self, spec: ModelSpec, number: int, ops: Ops) -> None:
        super().__init__()
        layer, bias = spec.layers[number], spec.config["enable_bias"]
        self.qkv_proj = ColumnParallelLinear(spec.hidden_size, qkv_axes(layer), ops, bias=bias)
        self.attn = PagedAttention(layer, ops)
        self.out_proj = RowParallelLinear(Heads(layer), spec.hidden_size, ops, bias=bias)

    def forward(self, x: Tensor, context: LayerContext) -> Tensor:
        q, k, v = self.qkv_proj.parts(x)
        out: Tensor = self.out_proj(self.attn(q, k, v, context))
        return out


class Layer(nn.Module):
    def __init__(self, spec: ModelSpec, number: int, ops: Ops) -> None:
        super().__init__()
        mlp, bias = spec.mlps[number], spec.config["enable_bias"]
        features, activation = Intermediate(mlp.intermediate_size), ACTIVATIONS[mlp.activation]
        self.self_attn_layer_norm = _norm(spec, ops)
        self.self_attn = Attention(spec, number, ops)
        self.final_layer_norm = _norm(spec, ops)
        self.fc1 = ColumnParallelLinear(spec.hidden_size, [features], ops, bias=bias, activation=activation)
        self.fc2 = RowParallelLinear(features, spec.hidden_size, ops, bias=bias)

    def forward(self, x: Tensor, residual: Tensor | None, context: LayerContext) -> Stream:
        x, residual = self.self_attn_layer_norm(x, residual)
        x, residual = self.final_layer_norm(self.self_attn(x, context), residual)
        return self.fc2(self.fc1(x)), residual


class PostNormLayer(Layer):
    """A layer whose norms follow attention and the MLP. Its output is the whole stream, so it has no residual."""

    def forward(self, x: Tensor, residual: Tensor | None, context: LayerContext) -> Stream:
        x, _ = self.self_attn_layer_norm(self.self_attn(x, context), x)
        x, _ = self.final_layer_norm(self.fc2(self.fc1(x)), x)
        return x, None


class Decoder(nn.Module):
    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__()
        hidden_size, embedding_size = spec.hidden_size, spec.config["word_embed_proj_dim"]
        layer_class = Layer if spec.config["do_layer_norm_before"] else PostNormLayer
        self.embed_tokens = Embedding(spec.vocab_size, embedding_size)
        self.embed_positions = Embedding(FIRST_POSITION + spec.max_positions, hidden_size)
        self.project_in = _projection(embedding_size, hidden_size, ops)
        self.layers = nn.ModuleList(layer_class(spec, number, ops) for number in range(spec.num_layers))
        ends_in_norm = layer_class is Layer and not spec.config["_remove_final_layer_norm"]
        self.final_layer_norm = _norm(spec, ops) if ends_in_norm else None
        self.project_out = _projection(hidden_size, embedding_size, ops)


class OPT(CausalLM):
    CONFIG = OPTConfig
    BASE = "model"

    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__(spec, ops)
        self.model = nn.ModuleDict({"decoder": Decoder(spec, ops)})

    @property
    def decoder(self) -> Decoder:
        return cast(Decoder, self.model["decoder"])

    @property
    def embedding(self) -> Embedding:
        return self.decoder.embed_tokens

    @property
    def layers(self) -> nn.ModuleList:
        return self.decoder.layers

    def first_stage_modules(self) -> list[nn.Module]:
        return [self.decoder.embed_positions, self.decoder.project_in]

    def last_stage_modules(self) -> list[nn.Module]:
        norm, projection = self.decoder.final_layer_norm, self.decoder.project_out
        return [norm, projection] if norm else [projection]

    def rename(self, stored: str) -> str | None:
        return None if stored.endswith("decoder.version") else super().rename(stored)  # a relic of fairseq

    def embed(self, inputs: ModelInput) -> Stream:
        x = self.decoder.project_in(self.embedding(inputs.tokens))
        return x + self.decoder.embed_positions(inputs.positions + FIRST_POSITION), None

    def finalize(self, x: Tensor, residual: Tensor | None) -> Tensor:
        if self.decoder.final_layer_norm:
            x, _ = self.decoder.final_layer_norm(x, residual)
        elif residual is not None:
            x = x + residual
        hidden: Tensor = self.decoder.project_out(x)
        return hidden
