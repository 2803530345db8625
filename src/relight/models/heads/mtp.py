"""Qwen's multi-token prediction (MTP) head: one more layer with full attention, in the target's own checkpoint."""

import dataclasses
import functools

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from relight.core.checkpoint import MTP_TENSOR
from relight.core.model import DraftHeadSpec, ModelSpec, Paged
from relight.models import MTP_HEAD
from relight.models.base import ModelInput, ModelOutput, Stream
from relight.models.decoder import DecoderLayer
from relight.models.families.qwen3_5 import Qwen35, make_attention_layer
from relight.models.heads.base import BorrowingHead
from relight.models.heads.context import ContextProjection
from relight.models.layers.linear import ReplicatedLinear
from relight.models.layers.norm import Norm
from relight.ops import Ops


class Predictor(nn.Module):
    """The tensors below `mtp.`. Calling it makes the layer's input from tokens and the hidden states before them."""

    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__()
        make_norm = functools.partial(Norm, spec.hidden_size, spec.config["rms_norm_eps"], ops, Qwen35.NORM)
        self.pre_fc_norm_embedding = make_norm()
        self.pre_fc_norm_hidden = make_norm()
        self.fc = ReplicatedLinear(2 * spec.hidden_size, spec.hidden_size, ops, usually_dense=True)
        self.layers = nn.ModuleList([make_attention_layer(spec, 0, ops, make_norm)])
        self.norm = make_norm()
        self.context = ContextProjection(spec, ops)

    def forward(self, embedded: Tensor, hidden: Tensor) -> Tensor:
        normed = [self.pre_fc_norm_embedding(embedded, None)[0], self.pre_fc_norm_hidden(hidden, None)[0]]
        out: Tensor = self.fc(torch.cat(normed, 1))
        return out


class MTP(BorrowingHead):
    """Each token lies one position later than in training. RoPE sees only distances, so that changes no score."""

    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__(spec, ops)
        self.mtp = Predictor(spec, ops)

    @classmethod
    def fit(cls, spec: ModelSpec, target: ModelSpec, max_drafts: int | None) -> ModelSpec:
        if not target.is_recurrent:
            raise ValueError("the model has no DeltaNet layer, whose state would keep the hidden state that it takes")
        for key, allowed in ("mtp_num_hidden_layers", 1), ("mtp_use_dedicated_embeddings", False):
            if spec.config.get(key) not in (None, allowed):
                raise ValueError(f"{key} is {spec.config[key]!r}, and only {allowed} is supported")
        last = max(number for number, layer in enumerate(target.layers) if isinstance(layer.cache, Paged))
        return replace(
            spec,
            architecture=MTP_HEAD,
            layers=(replace(target.layers[last], hides_first_key=True),),
            mlps=(target.mlps[last],),
            tied_head=False,
            optional_head=False,
            as_head=DraftHeadSpec(method="mtp"),
        )

    @property
    def layers(self) -> nn.ModuleList:
        return self.mtp.layers

    def embed(self, inputs: ModelInput) -> Stream:
        embedded = self.target.embed_tokens(inputs.tokens)
        return self.mtp(inputs.images.merge(embedded) if inputs.images else embedded, inputs.hidden_states), None

    def finalize(self, x: Tensor, residual: Tensor | None) -> Tensor:
        hidden: Tensor = self.mtp.norm(x, residual)[0]
        return hidden

    def forward(self, inputs: ModelInput) -> ModelOutput:
        output = super().forward(inputs)
        return dataclasses.replace(output, carried_states=output.hidden_states)

    def store_context(self, inputs: ModelInput) -> None:
        [layer] = self.layers
        assert isinstance(layer, DecoderLayer)
        x, _ = layer.input_layernorm(*self.embed(inputs))
        self.mtp.context.store(x, self, inputs)

    def rename(self, stored: str) -> str | None:
        return stored.removeprefix("model.") if MTP_TENSOR.match(stored) else None

    def aliases(self, module: str) -> list[str]:
        return [module, f"model.{module}"]
