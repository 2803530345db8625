"""Gemma 3: Gemma 2 with norms on queries and keys, and a second RoPE for the layers with a window."""

from typing import Any

import msgspec

from relight.core.rope import AnyRope, Linear
from relight.models.config.family import MAX_INT32
from relight.models.config.rope import SLIDING_LAYERS, ConfigSources, read_rope
from relight.models.families.gemma2 import Gemma2, Gemma2Config
from relight.models.vision.gemma3 import Gemma3Tower


class Gemma3Config(Gemma2Config):
    MAX_SIZES = Gemma2Config.MAX_SIZES | {"sliding_window_pattern": MAX_INT32}
    OPTIONAL_KEYS = Gemma2Config.OPTIONAL_KEYS | {"sliding_window_pattern"}
    ROPE_KEYS = Gemma2Config.ROPE_KEYS | {SLIDING_LAYERS.theta_key}

    def __init__(self, sources: ConfigSources) -> None:
        super().__init__(sources)
        self.sliding_rope = read_rope(sources, self.head_dim, SLIDING_LAYERS)

    def check(self) -> None:
        super().check()
        cap = self.values["attn_logit_softcapping"]
        if cap is not None:  # transformers would pass over it
            raise ValueError(f"attn_logit_softcapping {cap} is not supported for Gemma 3; set it to null")

    def read_rope(self) -> AnyRope:
        """Return the RoPE of the layers with full attention.

        Unlike other families' configs, Gemma 3's declare the length that their stored linear scaling reaches, so the
        native length is that divided by the stored factor.
        """
        rope = read_rope(self.sources, self.head_dim)
        if not isinstance(rope, Linear):
            return rope
        stored = read_rope(self.sources._replace(overrides={}), self.head_dim)
        if isinstance(stored, Linear) and rope.native == stored.native == self.values["max_position_embeddings"]:
            native = max(round(stored.native / stored.factor), 2)
            return msgspec.structs.replace(rope, original_max_position_embeddings=native)
        return rope

    def layer_rope(self, number: int) -> AnyRope | None:
        return self.sliding_rope if self.window(number) else self.rope

    def bidirectional_layers(self, given: dict[str, Any]) -> tuple[int, ...]:
        return tuple(range(self.size("num_hidden_layers")))


class Gemma3(Gemma2):
    CONFIG = Gemma3Config
    TOWER = Gemma3Tower
    HEAD_NORM = "rms_offset"
    MULTIMODAL = True
