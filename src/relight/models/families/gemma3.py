"""Gemma 3's text model: Gemma 2 with norms on queries and keys, and a second RoPE for the layers with a window."""

import re

from relight.core.errors import StartupError
from relight.core.model import ModelSpec
from relight.models.base import ModelInput
from relight.models.families.gemma2 import Gemma2
from relight.models.families.llama import Attention
from relight.models.families.qwen3 import NormedAttention
from relight.models.layers.rope import Angles, Rotary
from relight.ops import Ops

VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
TEXT = re.compile(r"^(model\.)?language_model\.")


class Gemma3(Gemma2):
    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        if (cap := spec.config["attn_logit_softcapping"]) is not None:  # transformers would pass over it
            raise StartupError(f"attn_logit_softcapping {cap} is not supported for Gemma 3; set it to null")
        super().__init__(spec, ops)
        local_rope = next((layer.rope for layer in spec.layers if layer.rope != spec.rope), None)
        self.local_rotary = Rotary(local_rope, spec.head_dim) if local_rope else None
        self.local = [layer.rope != spec.rope for layer in spec.layers]

    def make_attention(self, layer: int) -> Attention:
        return NormedAttention(self.spec, self.make_attend(layer), self.ops, "rms_offset")

    def angles(self, batch: ModelInput) -> list[Angles]:
        far = self.rotary(batch.positions, batch.rope_lengths)
        near = self.local_rotary(batch.positions, None) if self.local_rotary else far
        return [near if local else far for local in self.local]

    def rename(self, stored: str) -> str | None:
        return None if VISION.match(stored) else super().rename(TEXT.sub("", stored))
