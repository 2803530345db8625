"""Qwen3-VL: Qwen3 or Qwen3-MoE with M-RoPE, behind a tower whose inner features the first layers add."""

from torch import nn

from relight.models.config.family import SlidingWindowConfig
from relight.models.config.mrope import MRopeConfig
from relight.models.decoder import NestedText
from relight.models.families.qwen3 import Qwen3
from relight.models.families.qwen3_moe import Qwen3Moe, Qwen3MoeConfig
from relight.models.layers.experts import ExpertNames, SparseMoE
from relight.models.vision.qwen3 import Qwen3Tower


class Qwen3VLConfig(MRopeConfig, SlidingWindowConfig):
    SECTIONS = 24, 20, 20


class Qwen3VLMoeConfig(Qwen3VLConfig, Qwen3MoeConfig):
    pass


class Qwen3VL(NestedText, Qwen3):
    CONFIG = Qwen3VLConfig
    TOWER = Qwen3Tower


class Qwen3VLMoe(NestedText, Qwen3Moe):
    CONFIG = Qwen3VLMoeConfig
    TOWER = Qwen3Tower

    def make_experts(self, number: int) -> nn.Module:
        return SparseMoE(self.spec, number, self.ops, names=ExpertNames(transposed=None), renormalize=True)
