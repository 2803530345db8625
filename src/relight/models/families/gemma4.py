"""Gemma 4: wider heads in the layers with full attention, and a scalar at the end of every layer.

26B-A4B has experts beside each MLP. In E2B and E4B, every layer has an embedding of its own, and the last layers read
the keys and values of earlier ones.
"""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import msgspec
import torch
from torch import Tensor, nn

from relight.core import checks
from relight.core.model import LayerSpec, MLPSpec, ModelSpec, Paged
from relight.core.rope import AnyRope
from relight.models.base import LayerContext, ModelInput, Stream
from relight.models.config.family import MAX_COUNT, MAX_WIDTH, SlidingWindowConfig
from relight.models.config.rope import FULL, SLIDING_LAYERS, ConfigSources, read_rope
from relight.models.decoder import Decoder
from relight.models.families.gemma2 import Gemma2
from relight.models.layers.attention import PagedAttention, qkv_axes
from relight.models.layers.axes import Heads, Undivided
from relight.models.layers.embedding import Embedding
from relight.models.layers.experts import ExpertNames, Experts
from relight.models.layers.linear import ColumnParallelLinear, ReplicatedLinear, RowParallelLinear
from relight.models.layers.mlp import ACTIVATIONS, GatedMLP
from relight.models.layers.norm import Norm, Sandwich
from relight.models.layers.per_feature import PerFeatureModule
from relight.models.vision.base import Tower
from relight.models.vision.gemma4 import Gemma4Tower, UnifiedTower
from relight.ops import Ops

# The sizes of the layers with full attention: the key in a published config, by that in `per_layer_config`.
GLOBAL_KEYS = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
GLOBAL_HEAD_DIM = 512  # by default
# Published checkpoints have these for the layers that read another's keys and values too.
KV_TENSOR = re.compile(r"model\.layers\.(\d+)\.self_attn\.(attn\.)?(k|v|kv)_")


class Gemma4Config(SlidingWindowConfig):
    MAX_SIZES = SlidingWindowConfig.MAX_SIZES | {
        **dict.fromkeys((*GLOBAL_KEYS.values(), "num_experts", "top_k_experts"), MAX_COUNT),
        "moe_intermediate_size": MAX_WIDTH,
    }
    OPTIONAL_KEYS = SlidingWindowConfig.OPTIONAL_KEYS | set(GLOBAL_KEYS.values())
    ACTIVATION_KEY = "hidden_activation"
    OVERFLOWS_FLOAT16 = True

    def __init__(self, sources: ConfigSources) -> None:
        if sources.stored.get("rope_parameters"):  # they replace the defaults whole, `partial_rotary_factor` included
            sources = sources._replace(values=sources.values | {"rope_parameters": None})
        given = sources.stored | sources.overrides
        self.global_head_dim: int = given.get("global_head_dim") or GLOBAL_HEAD_DIM
        super().__init__(sources)
        self.sliding_rope = read_rope(sources, self.head_dim, SLIDING_LAYERS)
        self.global_kv_heads = self._read_global_kv_heads(given.get("num_global_key_value_heads"))
        num_layers = self.size("num_hidden_layers")
        num_shared = checks.integer("num_kv_shared_layers", self.values["num_kv_shared_layers"], 0, num_layers - 1)
        self.first_shared = num_layers - num_shared
        self.embedding_size = self._read_embedding_size()

    @staticmethod
    def respell(config: dict[str, Any]) -> dict[str, Any]:
        config = dict(config)
        if config.get("use_bidirectional_attention") == "vision":  # only an image's tokens see later ones
            config["use_bidirectional_attention"] = None
        by_layer = config.pop("per_layer_config", None)
        return config if by_layer is None else config | _global_sizes(by_layer, config)

    def check(self) -> None:
        super().check()
        if self.values["final_logit_softcapping"] is not None:
            checks.number("final_logit_softcapping", self.values["final_logit_softcapping"], 1e-6)
        if (cap := self.values.get("attn_logit_softcapping")) is not None:  # transformers would pass over it
            raise ValueError(f"attn_logit_softcapping {cap} is not supported for Gemma 4; set it to null")

    def read_rope(self) -> AnyRope:
        return read_rope(self.sources, self.global_head_dim)

    def _read_global_kv_heads(self, given: int | None) -> int:
        key = GLOBAL_KEYS["num_key_value_heads"]
        if given and not self.values["attention_k_eq_v"] and given != self.num_kv_heads:
            raise ValueError(f"{key} {given} counts only with attention_k_eq_v; set that, or set {key} to null")
        if given and self.num_heads % given:
            raise ValueError(f"{key} {given} does not divide num_attention_heads {self.num_heads}")
        return given or self.num_kv_heads

    def _read_embedding_size(self) -> int:
        key = "hidden_size_per_layer_input"
        size = checks.integer(key, self.values.get(key) or 0, 0, MAX_COUNT)
        if size:  # every token needs a row
            rows = self.values.get("vocab_size_per_layer_input")
            checks.integer("vocab_size_per_layer_input", rows, self.size("vocab_size"), self.MAX_SIZES["vocab_size"])
        return size

    def layer(self, number: int) -> LayerSpec:
        if self.window(number):
            layer = msgspec.structs.replace(super().layer(number), rope=self.sliding_rope)
        else:
            cache, k_eq_v = Paged(self.global_kv_heads, self.global_head_dim), self.values["attention_k_eq_v"]
            layer = LayerSpec(self.num_heads, self.global_head_dim, self.rope, cache, values_from_keys=k_eq_v)
        return msgspec.structs.replace(layer, kv_source=self._kv_source(number), embedding_size=self.embedding_size)

    def bidirectional_layers(self, given: dict[str, Any]) -> tuple[int, ...]:
        if given.get("use_bidirectional_attention") != "vision":
            return ()
        return tuple(number for number in range(self.size("num_hidden_layers")) if self.window(number))

    def _kv_source(self, number: int) -> int | None:
        """Return the last layer of the same type that has keys and values, if layer `number` has none."""
        if number < self.first_shared:
            return None
        types = self.values["layer_types"]
        alike = [earlier for earlier in range(self.first_shared) if types[earlier] == types[number]]
        if not alike:
            raise ValueError(
                f"num_kv_shared_layers {self.values['num_kv_shared_layers']} leaves no layer with {types[number]} "
                f"whose keys and values layer {number} could read; lower it"
            )
        return alike[-1]

    def mlp(self, number: int) -> MLPSpec:
        mlp = super().mlp(number)
        size = mlp.intermediate_size
        if self.values["use_double_wide_mlp"] and number >= self.first_shared:
            size *= 2
        if self.values.get("enable_moe_block"):
            mlp = self.experts("moe_intermediate_size", "num_experts", "top_k_experts")
        return msgspec.structs.replace(mlp, intermediate_size=size)


def _global_sizes(by_layer: object, config: dict[str, Any]) -> dict[str, Any]:
    """Turn the `per_layer_config` that transformers saves back into the keys that it was made from."""
    full = {number for number, kind in enumerate(config.get("layer_types") or ()) if kind == FULL}
    if full and isinstance(by_layer, dict):
        entries = {int(number): sizes for number, sizes in by_layer.items()}
        sizes = entries.get(min(full), {})
        if entries == dict.fromkeys(full if sizes else (), sizes) and sizes.keys() <= GLOBAL_KEYS.keys():
            return {key: sizes.get(own, config.get(own)) for own, key in GLOBAL_KEYS.items()}
    raise ValueError(
        f"per_layer_config may only give all layers with {FULL} one head_dim and num_key_value_heads; "
        f"use {' and '.join(GLOBAL_KEYS.values())} instead"
    )


class Attention(nn.Module):
    """The attention of layer `number`. `attn` is that of the layer whose keys and values it reads."""

    def __init__(self, spec: ModelSpec, number: int, ops: Ops, attn: PagedAttention) -> None:
        super().__init__()
        layer, bias = spec.layers[number], spec.config["attention_bias"]
        parts = qkv_axes(layer)
        if layer.values_from_keys or not layer.stores_kv:
            del parts["v_proj"]
        if not layer.stores_kv:
            del parts["k_proj"]
        self.qkv_proj = ColumnParallelLinear(spec.hidden_size, parts, ops, bias=bias)
        self.attn = attn
        self.o_proj = RowParallelLinear(Heads(layer), spec.hidden_size, ops, bias=bias)
        make_norm = functools.partial(Norm, layer.head_dim, spec.config["rms_norm_eps"], ops, Gemma4.NORM)
        self.q_norm = make_norm()
        self.k_norm = make_norm() if layer.stores_kv else None

    def forward(self, x: Tensor, context: LayerContext) -> Tensor:
        q, *kv = self.qkv_proj.parts(x)
        k, v = (kv[0], kv[-1]) if kv else (None, None)
        out: Tensor = self.o_proj(self.attn(q, k, v, context, self.q_norm, self.k_norm))
        return out


class Router(nn.Module):
    """The router's weights. `scale` is the weight of its own norm of the residual stream."""

    def __init__(self, hidden_size: int, num_experts: int, ops: Ops) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.empty(hidden_size))
        self.proj = ReplicatedLinear(hidden_size, num_experts, ops, usually_dense=True)
        self.per_expert_scale = nn.Parameter(torch.empty(num_experts))


class Layer(PerFeatureModule):
    """Attention, an MLP with any experts beside it, and any block for the layer's embedding."""

    def __init__(
        self, spec: ModelSpec, number: int, ops: Ops, make_norm: Callable[[], Norm], attn: PagedAttention
    ) -> None:
        super().__init__([Undivided(1)])
        hidden, mlp, embedding_size = spec.hidden_size, spec.mlps[number], spec.layers[number].embedding_size
        self.has_experts = bool(mlp.num_experts)
        self.add_block = Sandwich(spec.config["rms_norm_eps"], ops)
        self.input_layernorm = make_norm()
        self.self_attn = Attention(spec, number, ops, attn)
        self.post_attention_layernorm = make_norm()
        self.pre_feedforward_layernorm = make_norm()
        self.mlp = GatedMLP(spec, number, ops)
        self.post_feedforward_layernorm = make_norm()
        if self.has_experts:
            self.pre_feedforward_layernorm_2 = make_norm()
            self.router = Router(hidden, mlp.num_experts, ops)
            self.experts = Experts(hidden, mlp, ops, names=ExpertNames(), renormalize=True, logit_scale=hidden**-0.5)
            self.post_feedforward_layernorm_1 = make_norm()
            self.post_feedforward_layernorm_2 = make_norm()
        if embedding_size:
            self.per_layer_input_gate = ReplicatedLinear(
                hidden, embedding_size, ops, activation=ACTIVATIONS[mlp.activation], usually_dense=True
            )
            self.embedding = nn.Identity()  # a module, so that it gets only the wanted rows
            self.per_layer_projection = ReplicatedLinear(embedding_size, hidden, ops, usually_dense=True)
            self.post_per_layer_input_norm = make_norm()
        self.layer_scalar = nn.Parameter(torch.empty(1))

    def shape_random(self, std: float) -> None:
        self.layer_scalar.fill_(1)
        if self.has_experts:
            self.router.scale.fill_(1)
            self.router.per_expert_scale.fill_(1)

    def forward(self, x: Tensor, residual: Tensor | None, context: LayerContext) -> Stream:
        x, stream = self.input_layernorm(x, residual)
        attended = self.self_attn(x, context)
        if context.embedding is None:
            return self._feed_forward(stream, attended, self.layer_scalar), None
        stream = self._feed_forward(stream, attended, None)
        x = self.per_layer_projection(self.per_layer_input_gate(stream).mul_(self.embedding(context.embedding)))
        [stream] = self.add_block(stream, x, after=self.post_per_layer_input_norm.weight, scale=self.layer_scalar)
        return stream, None

    def _feed_forward(self, stream: Tensor, attended: Tensor, scale: Tensor | None) -> Tensor:
        """Add attention's output to the stream, then that of the MLP and the experts, and multiply it by `scale`."""
        before, branches = [self.pre_feedforward_layernorm.weight], []
        if self.has_experts:
            before += self.pre_feedforward_layernorm_2.weight, self.router.scale
            branches = [self.post_feedforward_layernorm_1.weight, self.post_feedforward_layernorm_2.weight]
        stream, *inputs = self.add_block(stream, attended, after=self.post_attention_layernorm.weight, before=before)
        outputs = [self.mlp(inputs[0])]
        if self.has_experts:
            outputs.append(self.experts(inputs[1], self.router.proj(inputs[2]), self.router.per_expert_scale))
        after = self.post_feedforward_layernorm.weight
        out: Tensor = self.add_block(stream, *outputs, after=after, branches=branches, scale=scale)[0]
        return out


class EmbeddingDecoder(Decoder):
    """A decoder that also makes each layer's own embedding of a token."""

    def __init__(self, spec: ModelSpec, layers: list[nn.Module], norm: Norm) -> None:
        super().__init__(spec, layers, norm)
        self.size = spec.layers[0].embedding_size
        width = spec.num_layers * self.size
        self.embed_tokens_per_layer = Embedding(spec.config["vocab_size_per_layer_input"], width)
        self.per_layer_model_projection = ReplicatedLinear(spec.hidden_size, width, norm.ops, usually_dense=True)
        self.per_layer_projection_norm = Norm(self.size, norm.eps, norm.ops, norm.kind)

    def embed_for_layers(self, tokens: Tensor, x: Tensor) -> Tensor:
        """Return [tokens, layers, size], from a table and from a projection of the model's embedding, `x`."""
        projected = self.per_layer_model_projection(x).mul_(x.shape[1] ** -0.5)
        normed, _ = self.per_layer_projection_norm(projected.view(-1, self.size), None)
        looked_up: Tensor = self.embed_tokens_per_layer(tokens).view(-1, self.size).mul_(self.size**0.5)
        return looked_up.add_(normed).mul_(2**-0.5).view(len(x), -1, self.size)


class Gemma4(Gemma2):
    CONFIG = Gemma4Config
    TOWER: ClassVar[type[Tower] | None] = Gemma4Tower
    NORM = "rms_float32"
    MULTIMODAL = True

    def make_decoder(self, layers: list[nn.Module]) -> Decoder:
        kind = EmbeddingDecoder if self.spec.layers[0].embedding_size else Decoder
        return kind(self.spec, layers, self.make_norm())

    @functools.cached_property
    def _attentions(self) -> list[PagedAttention]:
        """Each layer's attention. Layers that read the same keys and values share one, with its FP8 scales."""
        found: list[PagedAttention] = []
        for layer in self.spec.layers:
            if layer.kv_source is None:
                found.append(PagedAttention(layer, self.ops, scale=1.0, norms_values=True))
            else:
                found.append(found[layer.kv_source])
        return found

    def make_layer(self, number: int) -> nn.Module:
        return Layer(self.spec, number, self.ops, self.make_norm, self._attentions[number])

    def embed_for_layers(self, inputs: ModelInput, x: Tensor) -> Mapping[int, Tensor]:
        if not isinstance(self.model, EmbeddingDecoder):
            return {}
        tokens = inputs.tokens
        if inputs.images and self.spec.vision:  # An image's tokens look up the padding token's row.
            padding = self.spec.vision.config["text_config"].get("pad_token_id") or 0
            tokens = tokens.index_fill(0, inputs.images.rows, padding)
        return dict(enumerate(self.model.embed_for_layers(tokens, x).unbind(1)))

    def rename(self, stored: str) -> str | None:
        name = super().rename(stored.replace(".moe.experts.", ".experts."))  # as some quantized checkpoints have them
        if name and (found := KV_TENSOR.match(name)):
            number = int(found[1])
            if number < self.spec.num_layers and not self.spec.layers[number].stores_kv:
                return None
        return name


class Gemma4Unified(Gemma4):
    TOWER = UnifiedTower
