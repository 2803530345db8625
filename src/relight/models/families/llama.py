"""Llama 1 to 3 and Code Llama. Its relatives replace the methods that make a layer's parts."""

from torch import Tensor, nn

from relight.core.model import ModelSpec
from relight.models.base import CausalLM, ModelInput
from relight.models.layers.attention import PagedAttention
from relight.models.layers.embedding import Embedding
from relight.models.layers.linear import Linear
from relight.models.layers.norm import Norm
from relight.models.layers.rope import Angles, Rotary
from relight.models.settings import activation
from relight.ops import Ops
from relight.ops.settings import HeadNorms


class Attention(nn.Module):
    def __init__(self, spec: ModelSpec, attend: PagedAttention, ops: Ops, bias: bool = False, out_bias: bool = False):
        super().__init__()
        q, kv = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        self.qkv_proj = Linear(spec.hidden_size, {"q_proj": q, "k_proj": kv, "v_proj": kv}, ops, bias)
        self.attend = attend
        self.o_proj = Linear(q, spec.hidden_size, ops, out_bias)

    def head_norms(self) -> HeadNorms | None:
        return None

    def forward(self, x: Tensor, angles: Angles, batch: ModelInput) -> Tensor:
        out: Tensor = self.o_proj(self.attend(self.qkv_proj(x), angles, batch, self.head_norms()))
        return out


class MLP(nn.Module):
    def __init__(self, spec: ModelSpec, ops: Ops, bias: bool = False, activation_key: str = "hidden_act") -> None:
        super().__init__()
        width, function = spec.config["intermediate_size"], activation(spec, activation_key)
        parts = {"gate_proj": width, "up_proj": width}
        self.gate_up_proj = Linear(spec.hidden_size, parts, ops, bias, activation=function, gated=True)
        self.down_proj = Linear(width, spec.hidden_size, ops, bias)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down_proj(self.gate_up_proj(x))
        return out


class Layer(nn.Module):
    def __init__(self, family: "Llama", layer: int) -> None:
        super().__init__()
        self.input_layernorm = family.make_norm()
        self.self_attn = family.make_attention(layer)
        self.post_attention_layernorm = family.make_norm()
        self.mlp_name = family.MLP_NAME
        self.add_module(self.mlp_name, family.make_mlp(layer))

    def forward(self, x: Tensor, residual: Tensor | None, angles: Angles, batch: ModelInput) -> tuple[Tensor, Tensor]:
        x, stream = self.input_layernorm(x, residual)
        stream = self.self_attn.attend.narrowed(stream, batch)
        x, stream = self.post_attention_layernorm(self.self_attn(x, angles, batch), stream)
        return getattr(self, self.mlp_name)(x), stream


class Decoder(nn.Module):
    def __init__(self, family: "Llama") -> None:
        super().__init__()
        spec = family.spec
        self.embed_tokens = Embedding(spec.vocab_size, spec.hidden_size)
        self.layers = nn.ModuleList(family.make_layer(layer) for layer in range(spec.num_layers))
        self.norm = family.make_norm()


class Llama(CausalLM):
    BASE = "model"
    MLP_NAME = "mlp"

    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__(spec, ops)
        assert spec.rope, "the front gives each of these families its RoPE"
        self.model = Decoder(self)
        self.rotary = Rotary(spec.rope, spec.head_dim)

    def make_layer(self, layer: int) -> nn.Module:
        return Layer(self, layer)

    def make_norm(self) -> Norm:
        return Norm(self.spec.hidden_size, self.spec.config["rms_norm_eps"], self.ops)

    def make_attend(self, layer: int) -> PagedAttention:
        return PagedAttention(self.spec, layer, self.ops)

    def make_attention(self, layer: int) -> Attention:
        bias = self.spec.config["attention_bias"]
        return Attention(self.spec, self.make_attend(layer), self.ops, bias, bias)

    def make_mlp(self, layer: int) -> nn.Module:
        return MLP(self.spec, self.ops, self.spec.config["mlp_bias"])

    @property
    def embedding(self) -> Embedding:
        return self.model.embed_tokens

    @property
    def layers(self) -> nn.ModuleList:
        return self.model.layers

    def angles(self, batch: ModelInput) -> list[Angles]:
        return [self.rotary(batch.positions, batch.rope_lengths)] * self.spec.num_layers

    def end(self, x: Tensor, residual: Tensor | None) -> Tensor:
        hidden: Tensor = self.model.norm(x, residual)[0]
        return hidden
