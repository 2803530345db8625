"""OPT: learned positions and layer norms. The 350m layout norms after each branch, and has a narrower embedding."""

from typing import cast

from torch import Tensor, nn

from relight.core.model import ModelSpec
from relight.models.base import CausalLM, ModelInput, Stream
from relight.models.layers.attention import PagedAttention
from relight.models.layers.embedding import Embedding
from relight.models.layers.linear import Linear
from relight.models.layers.norm import Norm
from relight.models.settings import activation
from relight.ops import Ops

FIRST_POSITION = 2  # the table's first rows are not used


def _norm(spec: ModelSpec, ops: Ops) -> Norm:
    return Norm(spec.hidden_size, 1e-5, ops, "layer", affine=spec.config["layer_norm_elementwise_affine"])


class Attention(nn.Module):
    def __init__(self, spec: ModelSpec, layer: int, ops: Ops) -> None:
        super().__init__()
        width, bias = spec.hidden_size, spec.config["enable_bias"]
        self.qkv_proj = Linear(width, dict.fromkeys(("q_proj", "k_proj", "v_proj"), width), ops, bias)
        self.attend = PagedAttention(spec, layer, ops)
        self.out_proj = Linear(width, width, ops, bias)

    def forward(self, x: Tensor, batch: ModelInput) -> Tensor:
        out: Tensor = self.out_proj(self.attend(self.qkv_proj(x), None, batch))
        return out


class Layer(nn.Module):
    def __init__(self, spec: ModelSpec, layer: int, ops: Ops) -> None:
        super().__init__()
        width, bias = spec.config["ffn_dim"], spec.config["enable_bias"]
        self.self_attn_layer_norm = _norm(spec, ops)
        self.self_attn = Attention(spec, layer, ops)
        self.final_layer_norm = _norm(spec, ops)
        self.fc1 = Linear(spec.hidden_size, width, ops, bias, activation=activation(spec, "activation_function"))
        self.fc2 = Linear(width, spec.hidden_size, ops, bias)

    def forward(self, x: Tensor, residual: Tensor | None, angles: None, batch: ModelInput) -> Stream:
        x, stream = self.self_attn_layer_norm(x, residual)
        x, stream = self.final_layer_norm(self.self_attn(x, batch), self.self_attn.attend.narrowed(stream, batch))
        return self.fc2(self.fc1(x)), stream


class NormAfterLayer(Layer):
    """Its output is the whole stream, so it takes and leaves no residual."""

    def forward(self, x: Tensor, residual: Tensor | None, angles: None, batch: ModelInput) -> Stream:
        x, _ = self.self_attn_layer_norm(self.self_attn(x, batch), self.self_attn.attend.narrowed(x, batch))
        x, _ = self.final_layer_norm(self.fc2(self.fc1(x)), x)
        return x, None


class Decoder(nn.Module):
    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__()
        width, narrow = spec.hidden_size, spec.config["word_embed_proj_dim"]
        kind = Layer if spec.config["do_layer_norm_before"] else NormAfterLayer
        self.embed_tokens = Embedding(spec.vocab_size, narrow)
        self.embed_positions = Embedding(FIRST_POSITION + spec.max_positions, width)
        self.project_in = Linear(narrow, width, ops) if narrow != width else nn.Identity()
        self.layers = nn.ModuleList(kind(spec, layer, ops) for layer in range(spec.num_layers))
        ends_in_norm = kind is Layer and not spec.config["_remove_final_layer_norm"]
        self.final_layer_norm = _norm(spec, ops) if ends_in_norm else None
        self.project_out = Linear(width, narrow, ops) if narrow != width else nn.Identity()


class OPT(CausalLM):
    BASE = "model"

    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__(spec, ops)
        self.lm_head = Linear(spec.config["word_embed_proj_dim"], spec.vocab_size, ops)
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

    def rename(self, stored: str) -> str | None:
        return None if stored.endswith("decoder.version") else super().rename(stored)  # a relic of fairseq

    def begin(self, batch: ModelInput) -> Stream:
        x = self.decoder.project_in(self.embedding(batch.tokens))
        return x + self.decoder.embed_positions(batch.positions + FIRST_POSITION), None

    def end(self, x: Tensor, residual: Tensor | None) -> Tensor:
        if self.decoder.final_layer_norm:
            x, _ = self.decoder.final_layer_norm(x, residual)
        elif residual is not None:
            x = x + residual
        hidden: Tensor = self.decoder.project_out(x)
        return hidden
