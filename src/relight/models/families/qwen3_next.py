"""Qwen3-Next: the layers of Qwen3.5 with experts, but with gated DeltaNet's input matrices stored by key head."""

from relight.core.model import MLPSpec
from relight.models.config.family import MAX_COUNT
from relight.models.families.qwen3_5 import Qwen35, Qwen35Config, Qwen35MoeConfig


class Qwen3NextConfig(Qwen35MoeConfig):
    MAX_SIZES = Qwen35MoeConfig.MAX_SIZES | {"decoder_sparse_step": MAX_COUNT}
    FIXED = Qwen35Config.FIXED

    def mlp(self, number: int) -> MLPSpec:
        if number in self.values["mlp_only_layers"] or (number + 1) % self.size("decoder_sparse_step"):
            return Qwen35Config.mlp(self, number)
        return super().mlp(number)


class Qwen3Next(Qwen35):
    CONFIG = Qwen3NextConfig
    STORED_BY_KEY_HEAD = True
