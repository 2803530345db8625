"""Ministral 3's text model: Mistral with queries that grow past the native length."""

from relight.models.config.family import SlidingWindowConfig
from relight.models.families.mistral import Mistral


class Ministral3Config(SlidingWindowConfig):
    SCALES_QUERIES = True


class Ministral3(Mistral):
    CONFIG = Ministral3Config
