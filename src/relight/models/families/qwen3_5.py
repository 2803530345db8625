"""Qwen3.5, 3.6 and 3.8: gated DeltaNet in most layers, and gated attention in the others."""

from collections.abc import Callable
from typing import ClassVar

import msgspec
from torch import nn

from relight.core import checks
from relight.core.checkpoint import MTP_TENSOR
from relight.core.model import STATE_INTERVAL, LayerSpec, MLPSpec, ModelSpec, Recurrent
from relight.models.config.family import MAX_COUNT, MAX_WIDTH, FamilyConfig
from relight.models.config.mrope import MRopeConfig
from relight.models.config.rope import FULL
from relight.models.decoder import DecoderLayer, NestedText
from relight.models.layers.attention import GatedAttention
from relight.models.layers.delta_net import GatedDeltaNet
from relight.models.layers.experts import ExpertNames, SharedExpertMoE
from relight.models.layers.mlp import ACTIVATIONS, GatedMLP
from relight.models.layers.norm import Norm
from relight.models.vision.qwen3 import Qwen35Tower
from relight.ops import Ops

LINEAR = "linear_attention"


class Qwen35Config(MRopeConfig):
    MAX_SIZES = FamilyConfig.MAX_SIZES | {
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "full_attention_interval"), MAX_COUNT),
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), MAX_COUNT),
        "linear_conv_kernel_dim": STATE_INTERVAL,
    }
    OPTIONAL_KEYS = FamilyConfig.OPTIONAL_KEYS | {"full_attention_interval"}
    PARTIAL_ROPE = True
    SECTIONS = 11, 11, 10
    # Published configs have these keys, which transformers passes over. Other values would describe another model.
    FIXED: ClassVar[dict[str, tuple[object, ...]]] = {
        "attn_output_gate": (True,),
        "output_gate_type": ("silu", "swish"),
        "use_sliding_window": (False,),
    }

    def check(self) -> None:
        super().check()
        given = self.sources.stored | self.sources.overrides
        for key, allowed in self.FIXED.items():
            if given.get(key) is not None and given[key] not in allowed:
                checks.refuse(key, " or ".join(map(repr, allowed)), given[key])
        activation = self.activation("hidden_act")
        if ACTIVATIONS[activation] != "silu":
            raise ValueError(f"hidden_act {activation!r} is not supported in gated DeltaNet; only 'silu' is")
        self._check_layer_types()

    def _check_layer_types(self) -> None:
        layer_types = self.values["layer_types"]
        if unknown := set(layer_types) - {FULL, LINEAR}:
            raise ValueError(f"layer_types has {min(unknown)!r}; only {FULL} and {LINEAR} are supported")
        if interval := self.sources.overrides.get("full_attention_interval"):
            implied = [LINEAR if (number + 1) % interval else FULL for number in range(len(layer_types))]
            if implied != layer_types:
                raise ValueError(f"full_attention_interval {interval} disagrees with layer_types; override that too")
        if FULL not in layer_types:
            raise ValueError(
                f"none of the {len(layer_types)} layers has {FULL}, and Relight needs at least one that does; "
                "keep more layers, or change layer_types"
            )

    def layer(self, number: int) -> LayerSpec:
        if self.values["layer_types"][number] == FULL:
            return msgspec.structs.replace(super().layer(number), output_gate=True)
        key_heads, value_heads = self.size("linear_num_key_heads"), self.size("linear_num_value_heads")
        if value_heads % key_heads:
            raise ValueError(f"linear_num_key_heads {key_heads} does not divide linear_num_value_heads {value_heads}")
        cache = Recurrent(
            kv_heads=key_heads,
            head_dim=self.size("linear_key_head_dim"),
            values_per_key=value_heads // key_heads,
            value_dim=self.size("linear_value_head_dim"),
            conv_width=checks.integer("linear_conv_kernel_dim", self.size("linear_conv_kernel_dim"), 2),
        )
        return LayerSpec(value_heads, cache.value_dim, None, cache, output_gate=True)


class Qwen35MoeConfig(Qwen35Config):
    MAX_SIZES = Qwen35Config.MAX_SIZES | {
        **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), MAX_WIDTH),
        "num_experts": MAX_COUNT,
    }
    FIXED = Qwen35Config.FIXED | {"norm_topk_prob": (True,), "mlp_only_layers": ([],), "decoder_sparse_step": (1,)}

    def mlp(self, number: int) -> MLPSpec:
        experts = self.experts("moe_intermediate_size", count_key="num_experts")
        shared_size = self.size("shared_expert_intermediate_size")
        return msgspec.structs.replace(experts, intermediate_size=shared_size, shared_gate=True)


def make_attention_layer(spec: ModelSpec, number: int, ops: Ops, make_norm: Callable[[], Norm]) -> DecoderLayer:
    attention = GatedAttention(spec, number, ops, bias=spec.config["attention_bias"], head_norm=Qwen35.NORM)
    return DecoderLayer(make_norm, attention, _make_mlp(spec, number, ops))


def _make_mlp(spec: ModelSpec, number: int, ops: Ops) -> nn.Module:
    if not spec.mlps[number].num_experts:
        return GatedMLP(spec, number, ops)
    renormalize = spec.config.get("norm_topk_prob") is not False
    return SharedExpertMoE(spec, number, ops, names=ExpertNames(), renormalize=renormalize)


class Qwen35(NestedText):
    CONFIG = Qwen35Config
    TOWER = Qwen35Tower
    NORM = "rms_offset"
    STORED_BY_KEY_HEAD: ClassVar[bool] = False

    def make_layer(self, number: int) -> nn.Module:
        spec, ops = self.spec, self.ops
        if isinstance(spec.layers[number].cache, Recurrent):
            delta_net = GatedDeltaNet(spec, number, ops, stored_by_key_head=self.STORED_BY_KEY_HEAD)
            return DecoderLayer(self.make_norm, delta_net, _make_mlp(spec, number, ops), attention_name="linear_attn")
        return make_attention_layer(spec, number, ops, self.make_norm)

    def rename(self, stored: str) -> str | None:
        return None if MTP_TENSOR.match(stored) else super().rename(stored)


class Qwen35Moe(Qwen35):
    CONFIG = Qwen35MoeConfig
