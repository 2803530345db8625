"""Qwen2.5-VL: Qwen2.5 with M-RoPE, behind a tower."""

from relight.models.config.family import SlidingWindowConfig
from relight.models.config.mrope import MRopeConfig
from relight.models.decoder import NestedText
from relight.models.families.qwen2 import Qwen2
from relight.models.vision.qwen2_5 import Qwen25Tower


class Qwen25VLConfig(MRopeConfig, SlidingWindowConfig):
    SECTIONS = 16, 24, 24
    INTERLEAVED = False


class Qwen25VL(NestedText, Qwen2):
    CONFIG = Qwen25VLConfig
    TOWER = Qwen25Tower
