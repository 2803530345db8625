"""GPT-2: learned positions, layer norms, and matrices that are stored transposed."""

import re

from torch import Tensor, nn

from relight.core.model import ModelSpec
from relight.models.base import CausalLM, ModelInput, Stream
from relight.models.layers.attention import PagedAttention
from relight.models.layers.embedding import Embedding
from relight.models.layers.linear import Linear
from relight.models.layers.norm import Norm
from relight.models.settings import activation
from relight.ops import Ops

MASKS = re.compile(r"\.attn\.(masked_)?bias$")  # old checkpoints store the causal mask


class Attention(nn.Module):
    def __init__(self, family: "GPT2", layer: int) -> None:
        super().__init__()
        spec, ops, transposed = family.spec, family.ops, family.TRANSPOSED
        self.c_attn = Linear(
            spec.hidden_size, spec.qkv_width, ops, True, transposed=transposed, stored_order=family.stored_order()
        )
        self.attend = PagedAttention(spec, layer, ops, scale=family.scale(layer))
        self.c_proj = Linear(spec.hidden_size, spec.hidden_size, ops, True, transposed=transposed)

    def forward(self, x: Tensor, batch: ModelInput) -> Tensor:
        out: Tensor = self.c_proj(self.attend(self.c_attn(x), None, batch))
        return out


class MLP(nn.Module):
    def __init__(self, spec: ModelSpec, ops: Ops, transposed: bool) -> None:
        super().__init__()
        width, function = spec.config["n_inner"] or 4 * spec.hidden_size, activation(spec, "activation_function")
        self.c_fc = Linear(spec.hidden_size, width, ops, True, activation=function, transposed=transposed)
        self.c_proj = Linear(width, spec.hidden_size, ops, True, transposed=transposed)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.c_proj(self.c_fc(x))
        return out


class Layer(nn.Module):
    def __init__(self, family: "GPT2", layer: int) -> None:
        super().__init__()
        self.ln_1 = family.make_norm()
        self.attn = Attention(family, layer)
        self.ln_2 = family.make_norm()
        self.mlp = MLP(family.spec, family.ops, family.TRANSPOSED)

    def forward(self, x: Tensor, residual: Tensor | None, angles: None, batch: ModelInput) -> Stream:
        x, stream = self.ln_1(x, residual)
        x, stream = self.ln_2(self.attn(x, batch), self.attn.attend.narrowed(stream, batch))
        return self.mlp(x), stream


class Decoder(nn.Module):
    def __init__(self, family: "GPT2") -> None:
        super().__init__()
        spec = family.spec
        self.wte = Embedding(spec.vocab_size, spec.hidden_size)
        self.wpe = Embedding(spec.max_positions, spec.hidden_size)
        self.h = nn.ModuleList(Layer(family, layer) for layer in range(spec.num_layers))
        self.ln_f = family.make_norm()


class GPT2(CausalLM):
    BASE = "transformer"
    TRANSPOSED = True

    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__(spec, ops)
        self.transformer = Decoder(self)

    def make_norm(self) -> Norm:
        return Norm(self.spec.hidden_size, self.spec.config["layer_norm_epsilon"], self.ops, "layer")

    def stored_order(self) -> list[int] | None:
        """Where the checkpoint has each line of the queries, keys and values, unless in that order."""
        return None

    def scale(self, layer: int) -> float:
        config = self.spec.config
        scale: float = self.spec.head_dim**-0.5 if config["scale_attn_weights"] else 1.0
        return scale / (layer + 1) if config["scale_attn_by_inverse_layer_idx"] else scale

    @property
    def embedding(self) -> Embedding:
        return self.transformer.wte

    @property
    def layers(self) -> nn.ModuleList:
        return self.transformer.h

    def rename(self, stored: str) -> str | None:
        return None if MASKS.search(stored) else super().rename(stored)

    def begin(self, batch: ModelInput) -> Stream:
        return self.transformer.wte(batch.tokens), self.transformer.wpe(batch.positions)

    def end(self, x: Tensor, residual: Tensor | None) -> Tensor:
        hidden: Tensor = self.transformer.ln_f(x, residual)[0]
        return hidden
