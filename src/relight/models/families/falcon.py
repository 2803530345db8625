"""Falcon: attention and MLP side by side or in turn, with RoPE or ALiBi."""

import torch
from torch import Tensor, nn

from relight.core.errors import StartupError
from relight.core.model import ModelSpec
from relight.models.base import CausalLM, ModelInput
from relight.models.layers.attention import PagedAttention
from relight.models.layers.embedding import Embedding
from relight.models.layers.linear import Linear
from relight.models.layers.norm import Norm
from relight.models.layers.rope import Angles, Rotary
from relight.models.settings import activation, grouped_qkv_order
from relight.ops import Ops


def _norm(spec: ModelSpec, ops: Ops) -> Norm:
    return Norm(spec.hidden_size, spec.config["layer_norm_epsilon"], ops, "layer")


def _alibi_slopes(spec: ModelSpec) -> Tensor:
    """A geometric series for the first power of two of heads; the other heads' slopes lie between its members."""
    first = 1 << spec.num_heads.bit_length() - 1
    steps = [head + 1 if head < first else head - first + 0.5 for head in range(spec.num_heads)]
    slopes = torch.tensor([2 ** (-8 * step / first) for step in steps], device="cpu")
    # Falcon was trained with its slopes in bfloat16, and adds the bias before it scales the score.
    return slopes.bfloat16().float().mul_(spec.head_dim**-0.5)


class Attention(nn.Module):
    def __init__(self, spec: ModelSpec, layer: int, ops: Ops) -> None:
        super().__init__()
        bias = bool(spec.config["bias"])
        self.query_key_value = Linear(spec.hidden_size, spec.qkv_width, ops, bias, stored_order=grouped_qkv_order(spec))
        self.attend = PagedAttention(spec, layer, ops, slopes=_alibi_slopes(spec) if spec.config["alibi"] else None)
        self.dense = Linear(spec.hidden_size, spec.hidden_size, ops, bias)

    def forward(self, x: Tensor, angles: Angles | None, batch: ModelInput) -> Tensor:
        out: Tensor = self.dense(self.attend(self.query_key_value(x), angles, batch))
        return out


class MLP(nn.Module):
    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__()
        width, bias = spec.config["ffn_hidden_size"], bool(spec.config["bias"])
        self.dense_h_to_4h = Linear(spec.hidden_size, width, ops, bias, activation=activation(spec, "activation"))
        self.dense_4h_to_h = Linear(width, spec.hidden_size, ops, bias)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.dense_4h_to_h(self.dense_h_to_4h(x))
        return out


class Layer(nn.Module):
    """The 7B layout has one norm for both branches, the 40B layout one for each, and Falcon-RW runs them in turn."""

    def __init__(self, spec: ModelSpec, layer: int, ops: Ops) -> None:
        super().__init__()
        new, self.parallel = spec.config["new_decoder_architecture"], spec.config["parallel_attn"]
        norms = spec.config["num_ln_in_parallel_attn"] or (2 if new else 1)
        if new and not self.parallel:
            raise StartupError("new_decoder_architecture needs parallel_attn to be true")
        if self.parallel and norms not in ((1, 2) if new else (1,)):
            raise StartupError(f"num_ln_in_parallel_attn is {norms}; it must be 1, or 2 with new_decoder_architecture")
        self.two_norms = self.parallel and norms == 2
        if self.two_norms:
            self.ln_attn, self.ln_mlp = _norm(spec, ops), _norm(spec, ops)
        else:
            self.input_layernorm = _norm(spec, ops)
        if not self.parallel:
            self.post_attention_layernorm = _norm(spec, ops)
        self.self_attention = Attention(spec, layer, ops)
        self.mlp = MLP(spec, ops)

    def forward(
        self, x: Tensor, residual: Tensor | None, angles: Angles | None, batch: ModelInput
    ) -> tuple[Tensor, Tensor]:
        narrowed = self.self_attention.attend.narrowed
        x, stream = (self.ln_attn if self.two_norms else self.input_layernorm)(x, residual)
        attended, stream = self.self_attention(x, angles, batch), narrowed(stream, batch)
        if not self.parallel:
            x, stream = self.post_attention_layernorm(attended, stream)
            return self.mlp(x), stream
        x = self.ln_mlp(stream, None)[0] if self.two_norms else narrowed(x, batch)
        return self.mlp(x).add_(attended), stream


class Decoder(nn.Module):
    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__()
        self.word_embeddings = Embedding(spec.vocab_size, spec.hidden_size)
        self.h = nn.ModuleList(Layer(spec, layer, ops) for layer in range(spec.num_layers))
        self.ln_f = _norm(spec, ops)


class Falcon(CausalLM):
    BASE = "transformer"

    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__(spec, ops)
        self.transformer = Decoder(spec, ops)
        self.rotary = Rotary(spec.rope, spec.head_dim) if spec.rope else None

    @property
    def embedding(self) -> Embedding:
        return self.transformer.word_embeddings

    @property
    def layers(self) -> nn.ModuleList:
        return self.transformer.h

    def angles(self, batch: ModelInput) -> list[Angles | None]:
        return [self.rotary(batch.positions, batch.rope_lengths) if self.rotary else None] * self.spec.num_layers

    def end(self, x: Tensor, residual: Tensor | None) -> Tensor:
        hidden: Tensor = self.transformer.ln_f(x, residual)[0]
        return hidden
