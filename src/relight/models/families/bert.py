"""BERT, an encoder: learned positions and token types, attention in both directions, and a norm after each block."""

import re
from typing import ClassVar

import torch
from torch import Tensor, nn

from relight.core import checks
from relight.core.model import MLPSpec, ModelSpec
from relight.models.base import CausalLM, EncoderInput, LayerContext, ModelInput, Stream
from relight.models.config.family import MAX_COUNT, MultiHeadConfig
from relight.models.layers.axes import Heads, Intermediate
from relight.models.layers.embedding import Embedding
from relight.models.layers.linear import ColumnParallelLinear, RowParallelLinear
from relight.models.layers.mlp import ACTIVATIONS
from relight.models.layers.norm import Norm
from relight.ops import Ops

BUFFERS = "embeddings.position_ids", "embeddings.token_type_ids"
OLD_NORM_NAMES = {"gamma": "weight", "beta": "bias"}


class BertConfig(MultiHeadConfig):
    MAX_SIZES = MultiHeadConfig.MAX_SIZES | {"type_vocab_size": MAX_COUNT}
    IS_ENCODER = True

    def check(self) -> None:
        checks.number("layer_norm_eps", self.values["layer_norm_eps"], 0)
        if self.values.get("is_decoder"):
            raise ValueError("is_decoder is true, but this architecture runs only as an encoder")
        if (kind := self.values.get("position_embedding_type") or "absolute") != "absolute":
            raise ValueError(f"position_embedding_type {kind!r} is not supported; only 'absolute' is")

    def mlp(self, number: int) -> MLPSpec:
        activation = self.activation(self.ACTIVATION_KEY)
        return MLPSpec(activation=activation, gated=False, intermediate_size=self.size("intermediate_size"))


def _norm(spec: ModelSpec, ops: Ops) -> Norm:
    return Norm(spec.hidden_size, spec.config["layer_norm_eps"], ops, "layer")


class Embeddings(nn.Module):
    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__()
        self.word_embeddings = Embedding(spec.vocab_size, spec.hidden_size)
        self.position_embeddings = Embedding(spec.config["max_position_embeddings"], spec.hidden_size)
        self.token_type_embeddings = Embedding(spec.config["type_vocab_size"], spec.hidden_size)
        self.LayerNorm = _norm(spec, ops)

    def forward(self, tokens: Tensor, positions: Tensor, token_types: Tensor) -> Tensor:
        words = self.word_embeddings(tokens).add_(self.token_type_embeddings(token_types))
        return self.LayerNorm.of_sum(self.position_embeddings(positions), words)


class SelfAttention(nn.Module):
    def __init__(self, spec: ModelSpec, number: int, ops: Ops) -> None:
        super().__init__()
        layer = spec.layers[number]
        self.ops, self.head_dim = ops, layer.head_dim
        parts = dict.fromkeys(("query", "key", "value"), Heads(layer))
        self.qkv = ColumnParallelLinear(spec.hidden_size, parts, ops, bias=True)

    def forward(self, x: Tensor, context: LayerContext) -> Tensor:
        assert isinstance(context.attention, EncoderInput)
        q, k, v = self.qkv(x).view(len(x), 3, -1, self.head_dim).unbind(1)
        return self.ops.encoder_attention(q, k, v, context.attention.plan, self.head_dim**-0.5).flatten(1)


class BlockOutput(nn.Module):
    """Projects a block's result, adds it to the block's input, and normalizes the sum."""

    def __init__(self, spec: ModelSpec, features: Heads | Intermediate, ops: Ops) -> None:
        super().__init__()
        self.dense = RowParallelLinear(features, spec.hidden_size, ops, bias=True)
        self.LayerNorm = _norm(spec, ops)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.LayerNorm.of_sum(self.dense(x), residual)


class Layer(nn.Module):
    def __init__(self, spec: ModelSpec, number: int, ops: Ops) -> None:
        super().__init__()
        mlp = spec.mlps[number]
        features, activation = Intermediate(mlp.intermediate_size), ACTIVATIONS[mlp.activation]
        self.attention = nn.ModuleDict(
            {"self": SelfAttention(spec, number, ops), "output": BlockOutput(spec, Heads(spec.layers[number]), ops)}
        )
        dense = ColumnParallelLinear(spec.hidden_size, [features], ops, bias=True, activation=activation)
        self.intermediate = nn.ModuleDict({"dense": dense})
        self.output = BlockOutput(spec, features, ops)

    def forward(self, x: Tensor, residual: Tensor | None, context: LayerContext) -> Stream:
        x = self.attention["output"](self.attention["self"](x, context), x)
        return self.output(self.intermediate["dense"](x), x), None


class Encoder(nn.Module):
    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__()
        self.embeddings = Embeddings(spec, ops)
        self.encoder = nn.Module()
        self.encoder.layer = nn.ModuleList(Layer(spec, number, ops) for number in range(spec.num_layers))


class Bert(CausalLM):
    CONFIG: ClassVar[type[BertConfig]] = BertConfig
    BASE = "bert"
    CLASSIFIER = "bert.pooler.dense", "classifier"

    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__(spec, ops)
        self.add_module(self.BASE, Encoder(spec, ops))

    @property
    def embeddings(self) -> Embeddings:
        found: Embeddings = getattr(self, self.BASE).embeddings
        return found

    @property
    def embedding(self) -> Embedding:
        return self.embeddings.word_embeddings

    @property
    def layers(self) -> nn.ModuleList:
        found: nn.ModuleList = getattr(self, self.BASE).encoder.layer
        return found

    def first_stage_modules(self) -> list[nn.Module]:
        return [module for module in self.embeddings.children() if module is not self.embedding]

    def rename(self, stored: str) -> str | None:
        if stored.endswith(BUFFERS):
            return None
        return super().rename(re.sub(r"(?<=LayerNorm\.)(gamma|beta)$", lambda old: OLD_NORM_NAMES[old[0]], stored))

    def aliases(self, module: str) -> list[str]:
        return [module, module.removeprefix(f"{self.BASE}.")]

    def position_ids(self, inputs: ModelInput) -> Tensor:
        """Return each token's row in the table of positions."""
        return inputs.positions

    def embed(self, inputs: ModelInput) -> Stream:
        types = torch.zeros_like(inputs.tokens) if inputs.token_types is None else inputs.token_types
        return self.embeddings(inputs.tokens, self.position_ids(inputs), types), None

    def finalize(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return x
