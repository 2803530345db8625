"""The parts of a config that most families read alike. A family's own file overrides what it reads differently."""

from typing import Any, ClassVar

from relight.core import checks
from relight.core.model import LayerSpec, MLPSpec, Paged
from relight.core.rope import AnyRope
from relight.models.config import rope as rope_config
from relight.models.config.rope import FULL, SLIDING, ConfigSources
from relight.models.layers.mlp import ACTIVATIONS

# Far above any model's sizes, and low enough that a model is built, and found too large, within seconds.
MAX_COUNT, MAX_WIDTH, MAX_INT32 = 2**11, 2**20, 2**31 - 1


class FamilyConfig:
    """Reads a config with Llama's keys. A method refuses a setting that it cannot honour with a `ValueError`."""

    # The upper bound of each size. They are checked before transformers sees them, and again when they are read.
    MAX_SIZES: ClassVar[dict[str, int]] = {
        **dict.fromkeys(("hidden_size", "intermediate_size"), MAX_WIDTH),
        **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "head_dim"), MAX_COUNT),
        **dict.fromkeys(("num_local_experts", "num_experts_per_tok"), MAX_COUNT),
        **dict.fromkeys(("vocab_size", "max_position_embeddings", "sliding_window"), MAX_INT32),
    }
    # Keys that may be overridden although transformers' defaults lack them.
    OPTIONAL_KEYS: ClassVar[set[str]] = {"head_dim", "torch_dtype", "quantization_config"}
    # Keys that transformers never sees, since `read_rope` reads them.
    ROPE_KEYS: ClassVar[set[str]] = rope_config.KEYS
    ACTIVATION_KEY: ClassVar[str] = "hidden_act"
    PARTIAL_ROPE: ClassVar[bool] = False  # whether `partial_rotary_factor` is honoured
    SCALES_QUERIES: ClassVar[bool] = False  # whether YaRN's `llama_4_scaling_beta` is honoured
    OVERFLOWS_FLOAT16: ClassVar[bool] = False  # whether activations can exceed 65,504
    IS_ENCODER: ClassVar[bool] = False

    def __init__(self, sources: ConfigSources) -> None:
        self.sources = sources
        self.values = sources.values
        self.check()
        self.num_heads = self.size("num_attention_heads")
        self.num_kv_heads = self.read_num_kv_heads()
        if self.num_heads % self.num_kv_heads:
            raise ValueError(
                f"num_key_value_heads {self.num_kv_heads} does not divide num_attention_heads {self.num_heads}"
            )
        self.head_dim = self.read_head_dim()
        self.rope = self.read_rope()
        declared = self.size("max_position_embeddings")
        self.max_positions = self.rope.positions(declared) if self.rope else declared

    @staticmethod
    def respell(config: dict[str, Any]) -> dict[str, Any]:
        """Return a stored config, or its overrides, with the keys that transformers knows in place of older ones."""
        return config

    def size(self, key: str) -> int:
        return checks.integer(key, self.values.get(key), 1, self.MAX_SIZES[key])

    def projected_size(self) -> int | None:
        """Return the width to which the last hidden states are projected, if they are."""
        return None

    def activation(self, key: str) -> str:
        """Return the name of the activation under `key`, which must be a supported one."""
        name: str = self.values[key]
        if name not in ACTIVATIONS:
            raise ValueError(f"{key} {name!r} is not supported; the supported ones are {', '.join(ACTIVATIONS)}")
        return name

    def check(self) -> None:
        """Refuse bad values among the settings that the family's modules read from `ModelSpec.config`."""
        for key in "rms_norm_eps", "layer_norm_epsilon":
            if key in self.values:
                checks.number(key, self.values[key], 0)

    def read_num_kv_heads(self) -> int:
        return checks.integer("num_key_value_heads", self.values["num_key_value_heads"], 1)

    def read_head_dim(self) -> int:
        return self._hidden_per_head() if self.values.get("head_dim") is None else self.size("head_dim")

    def read_rope(self) -> AnyRope | None:
        """Return the RoPE that decides the length limit, or None for a model without one."""
        if "rope_parameters" not in self.values:
            rope_config.refuse_rope_settings(self.sources)
            return None
        rope = rope_config.read_rope(
            self.sources, self.head_dim, partial=self.PARTIAL_ROPE, scales_queries=self.SCALES_QUERIES
        )
        rope_config.refuse_settings_by_layer_type(self.sources)
        return rope

    def window(self, number: int) -> int:
        """Return how many keys a query of layer `number` sees by the config, or 0 for all."""
        return 0

    def layer_rope(self, number: int) -> AnyRope | None:
        return self.rope

    def layer(self, number: int) -> LayerSpec:
        """Describe the attention of layer `number`, and the state that it keeps."""
        window = self.window(number)
        cache = Paged(self.num_kv_heads, self.head_dim, window if window < self.max_positions else 0)
        return LayerSpec(self.num_heads, self.head_dim, self.layer_rope(number), cache)

    def mrope_axes(self, given: list[dict[str, Any]]) -> tuple[int, ...]:
        """Return `VisionSpec.mrope_axes`. `given` has the stored settings and their overrides, before `respell`."""
        return ()

    def bidirectional_layers(self, given: dict[str, Any]) -> tuple[int, ...]:
        """Return `VisionSpec.bidirectional_layers`. `given` has the settings before `respell`."""
        return ()

    def mlp(self, number: int) -> MLPSpec:
        """Describe the MLP of layer `number`."""
        activation = self.activation(self.ACTIVATION_KEY)
        return MLPSpec(activation=activation, intermediate_size=self.size("intermediate_size"))

    def experts(
        self, size_key: str, count_key: str = "num_local_experts", top_k_key: str = "num_experts_per_tok"
    ) -> MLPSpec:
        """Describe a mixture of experts from the keys of an expert's intermediate size, their number and top-k."""
        num_experts, top_k = self.size(count_key), self.size(top_k_key)
        activation = self.activation(self.ACTIVATION_KEY)
        if top_k > num_experts:
            raise ValueError(f"{top_k_key} {top_k} exceeds this model's {num_experts} experts; lower it")
        return MLPSpec(
            activation=activation, num_experts=num_experts, experts_per_token=top_k, expert_size=self.size(size_key)
        )

    def _hidden_per_head(self) -> int:
        hidden_size = self.size("hidden_size")
        if hidden_size % self.num_heads:
            raise ValueError(f"num_attention_heads {self.num_heads} does not divide hidden_size {hidden_size}")
        return hidden_size // self.num_heads


class SlidingWindowConfig(FamilyConfig):
    """Also reads `sliding_window`. It applies to the layers that `layer_types` names, or without that to all."""

    def check(self) -> None:
        super().check()
        if self.values.get("sliding_window") is not None:
            self.size("sliding_window")

    def window(self, number: int) -> int:
        window: int = self.values.get("sliding_window") or 0
        layer_types = self.values.get("layer_types")
        if not layer_types:
            return window
        if layer_types[number] == FULL:
            return 0
        if layer_types[number] != SLIDING:
            raise ValueError(f"layer_types has {layer_types[number]!r}; only {FULL} and {SLIDING} are supported")
        if not window:
            raise ValueError(f"layer_types has {SLIDING}, but sliding_window is null or not in use; set it")
        return window


class MultiHeadConfig(FamilyConfig):
    """Reads a config without `head_dim` and `num_key_value_heads`: its heads divide the hidden size among them."""

    def read_num_kv_heads(self) -> int:
        return self.num_heads

    def read_head_dim(self) -> int:
        return self._hidden_per_head()
