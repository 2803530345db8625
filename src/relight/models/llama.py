"""The Llama family."""

from torch import Tensor, nn

from relight.core.errors import StartupError
from relight.core.model import ModelSpec
from relight.models.layers import Batch, CausalLM, Embedding, PagedAttention, RMSNorm
from relight.models.linear import Linear
from relight.models.rope import Rope
from relight.ops import Ops


class Attention(nn.Module):
    def __init__(self, spec: ModelSpec, layer: int, ops: Ops) -> None:
        super().__init__()
        q, kv, bias = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim, spec.config["attention_bias"]
        self.qkv_proj = Linear(spec.hidden_size, {"q_proj": q, "k_proj": kv, "v_proj": kv}, ops, bias)
        self.attend = PagedAttention(spec, layer, ops)
        self.o_proj = Linear(q, spec.hidden_size, ops, bias)

    def forward(self, x: Tensor, angles: tuple[Tensor, Tensor], batch: Batch) -> Tensor:
        out: Tensor = self.o_proj(self.attend(self.qkv_proj(x), angles, batch))
        return out


class MLP(nn.Module):
    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__()
        if (activation := spec.config["hidden_act"]) != "silu":
            raise StartupError(f"hidden_act {activation!r} is not supported for Llama; it must be 'silu'")
        width, bias = spec.config["intermediate_size"], spec.config["mlp_bias"]
        parts = {"gate_proj": width, "up_proj": width}
        self.gate_up_proj = Linear(spec.hidden_size, parts, ops, bias, activation="silu", gated=True)
        self.down_proj = Linear(width, spec.hidden_size, ops, bias)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down_proj(self.gate_up_proj(x))
        return out


class Layer(nn.Module):
    def __init__(self, spec: ModelSpec, layer: int, ops: Ops) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(spec.hidden_size, spec.config["rms_norm_eps"], ops)
        self.self_attn = Attention(spec, layer, ops)
        self.post_attention_layernorm = RMSNorm(spec.hidden_size, spec.config["rms_norm_eps"], ops)
        self.mlp = MLP(spec, ops)

    def forward(
        self, x: Tensor, residual: Tensor | None, angles: tuple[Tensor, Tensor], batch: Batch
    ) -> tuple[Tensor, Tensor]:
        x, stream = self.input_layernorm(x, residual)
        stream = batch.narrowed(stream) if self.self_attn.attend.last else stream
        x, stream = self.post_attention_layernorm(self.self_attn(x, angles, batch), stream)
        return self.mlp(x), stream


class Decoder(nn.Module):
    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__()
        self.embed_tokens = Embedding(spec.vocab_size, spec.hidden_size)
        self.rope = Rope(spec)
        self.layers = nn.ModuleList(Layer(spec, layer, ops) for layer in range(spec.num_layers))
        self.norm = RMSNorm(spec.hidden_size, spec.config["rms_norm_eps"], ops)

    def forward(self, batch: Batch) -> Tensor:
        x, residual, angles = self.embed_tokens(batch.tokens), None, self.rope(batch.positions)
        for layer in self.layers:
            x, residual = layer(x, residual, angles, batch)
        hidden: Tensor = self.norm(x, residual)[0]
        return hidden


class Llama(CausalLM):
    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__(spec, ops)
        self.model = Decoder(spec, ops)

    @property
    def embedding(self) -> Embedding:
        return self.model.embed_tokens

    def forward(self, batch: Batch) -> Tensor:
        hidden: Tensor = self.model(batch)
        return hidden
