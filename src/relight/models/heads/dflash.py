"""DFlash: layers of Qwen3 that fill in a block of masked tokens in one pass.

The keys and values before the block come from several of the target's layers, and never pass through the head's.

Gemma's embedding is taken with its scale, as in the MLX backend of `dflash`. The PyTorch backend leaves that out.
"""

from typing import Any, ClassVar

from msgspec.structs import replace
from torch import Tensor, nn

from relight.core import checks
from relight.core.model import DraftHeadSpec, ModelSpec
from relight.core.options import MAX_DRAFTS
from relight.models.base import ModelInput, Stream
from relight.models.config.family import MAX_COUNT, SlidingWindowConfig
from relight.models.config.rope import SLIDING
from relight.models.decoder import DecoderLayer
from relight.models.heads.base import BorrowingHead
from relight.models.heads.context import ContextProjection
from relight.models.layers.attention import SelfAttention
from relight.models.layers.linear import ReplicatedLinear
from relight.models.layers.mlp import GatedMLP
from relight.models.layers.norm import Norm
from relight.ops import Ops

SETTINGS = "dflash_config"


class DFlashConfig(SlidingWindowConfig):
    """Gathers the head's own settings in `values[SETTINGS]`. A config may have each of them there or at the top."""

    DEFAULTS: ClassVar[dict[str, Any]] = {
        "block_size": 16,
        "mask_token_id": None,
        "target_layer_ids": None,
        "num_target_layers": None,  # only the trainer reads it, to choose the `target_layer_ids`
        "causal": None,  # by default, the layers with a window are
        "input_embedding_scale": 1.0,
        "output_multiplier": 1.0,
        "final_logit_softcapping": None,
    }

    @staticmethod
    def respell(config: dict[str, Any]) -> dict[str, Any]:
        config = dict(config)
        if (is_causal := config.pop("is_causal", None)) is not None:
            config[SETTINGS] = checks.json_object(SETTINGS, config.get(SETTINGS, {})) | {"causal": is_causal}
        return config

    def check(self) -> None:
        super().check()
        stored = self.sources.stored
        for key, allowed in ("is_neox_style", True), ("draft_vocab_size", self.size("vocab_size")):
            if stored.get(key) not in (None, allowed):
                checks.refuse(key, repr(allowed), stored[key])
        given = checks.json_object(SETTINGS, self.values.get(SETTINGS, {}))
        if unknown := [key for key, value in given.items() if value and key not in self.DEFAULTS]:
            raise ValueError(f"{SETTINGS} has {unknown[0]}, which is not supported")
        own = {key: given.get(key, stored.get(key, default)) for key, default in self.DEFAULTS.items()}
        self.check_own(own)
        self.values[SETTINGS] = own

    def check_own(self, own: dict[str, Any]) -> None:
        checks.integer("block_size", own["block_size"], 2)
        checks.integer("mask_token_id", own["mask_token_id"], 0, self.size("vocab_size") - 1)
        if not checks.items("target_layer_ids", own["target_layer_ids"]):
            checks.refuse("target_layer_ids", "at least one layer", [])
        for number in own["target_layer_ids"]:
            checks.integer("target_layer_ids", number, 0, MAX_COUNT)
        if own["causal"] is not None:
            checks.flag("is_causal", own["causal"])
        for key in "input_embedding_scale", "output_multiplier":
            checks.number(key, own[key], 1e-6)
        checks.number("final_logit_softcapping", own["final_logit_softcapping"] or 0, 0)


class DFlashDecoder(nn.Module):
    """The checkpoint's tensors. `fc` and `hidden_norm` turn the target's hidden states into the input of `context`."""

    def __init__(self, spec: ModelSpec, ops: Ops, layers: list[nn.Module], norm: Norm, hidden_norm: Norm) -> None:
        super().__init__()
        num_inputs = len(spec.config[SETTINGS]["target_layer_ids"])
        self.fc = ReplicatedLinear(num_inputs * spec.hidden_size, spec.hidden_size, ops)
        self.hidden_norm = hidden_norm
        self.layers = nn.ModuleList(layers)
        self.norm = norm
        self.context = ContextProjection(spec, ops)


class DFlash(BorrowingHead):
    CONFIG = DFlashConfig
    BASE = "model"

    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__(spec, ops)
        self.settings: dict[str, Any] = spec.config[SETTINGS]
        bias, layers = spec.config["attention_bias"], []
        for number in range(spec.num_layers):
            attention = SelfAttention(spec, number, ops, qkv_bias=bias, out_bias=bias, head_norm="rms")
            layers.append(self.make_layer(attention, GatedMLP(spec, number, ops)))
        self.model = DFlashDecoder(spec, ops, layers, self.make_norm(), self.make_norm())

    @classmethod
    def fit(cls, spec: ModelSpec, target: ModelSpec, max_drafts: int | None) -> ModelSpec:
        own = spec.config[SETTINGS]
        cls.require_equal("hidden_size", spec.hidden_size, target.hidden_size)
        if (deepest := max(own["target_layer_ids"])) >= target.num_layers - 1:
            raise ValueError(
                f"target_layer_ids has {deepest}, and a head can take this model's layers 0 to {target.num_layers - 2}"
            )
        block_size = 1 + (max_drafts or min(own["block_size"] - 1, MAX_DRAFTS))
        layers = []
        for layer, kind in zip(spec.layers, spec.config["layer_types"], strict=True):
            is_causal = kind == SLIDING if own["causal"] is None else own["causal"]
            layers.append(layer if is_causal else replace(layer, bidirectional_tokens=block_size))
        head = DraftHeadSpec(
            method="dflash",
            inner_layers=tuple(own["target_layer_ids"]),
            mask_token=own["mask_token_id"],
            block_size=block_size,
        )
        return replace(spec, layers=tuple(layers), tied_head=False, as_head=head)

    def make_layer(self, attention: nn.Module, mlp: nn.Module) -> nn.Module:
        return DecoderLayer(self.make_norm, attention, mlp)

    def make_norm(self) -> Norm:
        return Norm(self.spec.hidden_size, self.spec.config["rms_norm_eps"], self.ops)

    @property
    def layers(self) -> nn.ModuleList:
        return self.model.layers

    def embed(self, inputs: ModelInput) -> Stream:
        x, scale = self.target.embed_tokens(inputs.tokens), self.settings["input_embedding_scale"]
        return (x if scale == 1 else x.mul_(scale)), None

    def finalize(self, x: Tensor, residual: Tensor | None) -> Tensor:
        hidden: Tensor = self.model.norm(x, residual)[0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        logits = super().logits(hidden)
        multiplier, cap = self.settings["output_multiplier"], self.settings["final_logit_softcapping"]
        if cap:
            return logits.mul_(multiplier / cap).tanh_().mul_(cap)
        return logits if multiplier == 1 else logits.mul_(multiplier)

    def store_context(self, inputs: ModelInput) -> None:
        x, _ = self.model.hidden_norm(self.model.fc(inputs.hidden_states), None)
        self.model.context.store(x, self, inputs)

    def aliases(self, module: str) -> list[str]:
        return [module.removeprefix("model.")]
