"""The layout that Llama and most later families share. Such a family only says what each layer is made of."""

import re
from collections.abc import Callable
from typing import ClassVar

from torch import Tensor, nn

from relight.core.model import ModelSpec
from relight.models.base import CausalLM, LayerContext, Stream
from relight.models.layers.embedding import Embedding
from relight.models.layers.norm import Norm
from relight.ops import Ops
from relight.ops.settings import NormKind

# In a multimodal checkpoint: the modules for images and sound, and what comes before the text model's own names.
TOWERS = re.compile(r"(model\.)?((vision|audio)_tower|embed_(vision|audio)|vision_embedder|multi_modal_projector)\.")
TEXT = re.compile(r"^(model\.)?language_model\.")


class DecoderLayer(nn.Module):
    """Attention and then an MLP, each after a norm. `mlp_name` and `attention_name` are the checkpoint's."""

    def __init__(
        self,
        make_norm: Callable[[], Norm],
        attention: nn.Module,
        mlp: nn.Module,
        mlp_name: str = "mlp",
        attention_name: str = "self_attn",
    ) -> None:
        super().__init__()
        self.input_layernorm = make_norm()
        self.attention_name = attention_name
        self.add_module(attention_name, attention)
        self.post_attention_layernorm = make_norm()
        self.mlp_name = mlp_name
        self.add_module(mlp_name, mlp)

    def forward(self, x: Tensor, residual: Tensor | None, context: LayerContext) -> Stream:
        x, residual = self.input_layernorm(x, residual)
        x = getattr(self, self.attention_name)(x, context)
        x, residual = self.post_attention_layernorm(x, residual)
        return getattr(self, self.mlp_name)(x), residual


class Decoder(nn.Module):
    def __init__(self, spec: ModelSpec, layers: list[nn.Module], norm: Norm) -> None:
        super().__init__()
        self.embed_tokens = Embedding(spec.vocab_size, spec.hidden_size)
        self.layers = nn.ModuleList(layers)
        self.norm = norm


class DecoderLM(CausalLM):
    """A model whose checkpoint has `model.embed_tokens`, `model.layers`, `model.norm` and `lm_head`."""

    BASE = "model"
    NORM: ClassVar[NormKind] = "rms"
    MULTIMODAL: ClassVar[bool] = False  # whether a checkpoint may have it as `language_model`, beside unused towers

    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__(spec, ops)
        self.model = self.make_decoder([self.make_layer(number) for number in range(spec.num_layers)])

    def make_decoder(self, layers: list[nn.Module]) -> Decoder:
        return Decoder(self.spec, layers, self.make_norm())

    def make_layer(self, number: int) -> nn.Module:
        raise NotImplementedError

    def make_norm(self) -> Norm:
        """Make a norm of the residual stream."""
        return Norm(self.spec.hidden_size, self.spec.config["rms_norm_eps"], self.ops, self.NORM)

    @property
    def embedding(self) -> Embedding:
        return self.model.embed_tokens

    @property
    def layers(self) -> nn.ModuleList:
        return self.model.layers

    def last_stage_modules(self) -> list[nn.Module]:
        return [self.model.norm]

    def finalize(self, x: Tensor, residual: Tensor | None) -> Tensor:
        hidden: Tensor = self.model.norm(x, residual)[0]
        return hidden

    def rename(self, stored: str) -> str | None:
        if not self.MULTIMODAL:
            return super().rename(stored)
        return None if TOWERS.match(stored) else super().rename(TEXT.sub("", stored))

    def aliases(self, module: str) -> list[str]:
        if not self.MULTIMODAL:
            return []
        return [module, f"language_model.{module}", module.replace("model.", "model.language_model.", 1)]


class NestedText(DecoderLM):
    """A model whose checkpoint may have the text model below `TEXT`, beside the tensors of its `TOWER`."""

    TEXT: ClassVar[str] = "model.language_model."

    def rename(self, stored: str) -> str | None:
        is_towers = self.TOWER and self.TOWER.rename(stored)
        return None if is_towers else super().rename(stored.replace(self.TEXT, "model.", 1))

    def aliases(self, module: str) -> list[str]:
        """Return both spellings: published AWQ configs say `model.layers.0.` of `model.language_model.layers.0.`."""
        return [module, module.replace("model.", self.TEXT, 1)]
