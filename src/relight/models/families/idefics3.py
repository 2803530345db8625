"""SmolVLM, SmolVLM2 and Idefics3: Llama behind a tower."""

from relight.models.decoder import NestedText
from relight.models.families.llama import Llama
from relight.models.vision.idefics3 import Idefics3Tower, SmolVLMTower


class Idefics3(NestedText, Llama):
    TOWER = Idefics3Tower
    TEXT = "model.text_model."


class SmolVLM(Idefics3):
    TOWER = SmolVLMTower
