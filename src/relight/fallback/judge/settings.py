"""Applies `--hf-overrides` to a stored config, and checks what must be checked before transformers builds from it."""

import dataclasses
import inspect
import re
from typing import Any

from transformers import PreTrainedConfig

from relight.core.errors import StartupError
from relight.fallback.skeleton import UnfitError
from relight.models.config.family import MAX_COUNT

TEXT = "text_config"
OUTER_KEYS = {"architectures", "model_type", "dtype", "torch_dtype", "quantization_config"}
OLDER_ROPE_KEYS = {"rope_scaling", "rope_theta"}  # transformers reads them into `rope_parameters`
COUNTS = re.compile(r"(n|num)_\w*(layers?|experts)")  # a module or a list's entry is made for each


def with_overrides(stored: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the config to build from. In a multimodal config, a key that the outer level lacks is the text model's."""
    text = stored.get(TEXT)
    if isinstance(text, dict):
        outer = {key: value for key, value in overrides.items() if key in (stored.keys() | OUTER_KEYS) - {TEXT}}
        return stored | outer | {TEXT: with_overrides(text, _text_overrides(stored, overrides))}
    if stored.get("rope_parameters") and (older := overrides.keys() & OLDER_ROPE_KEYS):
        raise StartupError(
            f"{min(older)} cannot be overridden in a config that has rope_parameters, for a model that runs through "
            "transformers; give all of rope_parameters in --hf-overrides"
        )
    config = stored | overrides
    for key, value in config.items():
        if COUNTS.fullmatch(key) and isinstance(value, int) and value > MAX_COUNT:
            raise UnfitError(f"{key} is {value}, and the most is {MAX_COUNT}")
    if isinstance(overrides.get("num_hidden_layers"), int) and isinstance(config.get("layer_types"), list):
        config["layer_types"] = config["layer_types"][: config["num_hidden_layers"]]
    return config


def check_overrides(stored: dict[str, Any], overrides: dict[str, Any], built: PreTrainedConfig) -> None:
    """Refuse a key that transformers would keep and never read."""
    if isinstance(stored.get(TEXT), dict):
        stored, overrides, built = stored[TEXT], _text_overrides(stored, overrides), built.get_text_config()
    known = {field.name for field in dataclasses.fields(built)} | inspect.signature(type(built)).parameters.keys()
    known |= built.attribute_map.keys() | (OLDER_ROPE_KEYS if "rope_parameters" in known else set())
    if unknown := overrides.keys() - stored.keys() - OUTER_KEYS - known:
        raise StartupError(f"hf_overrides has {', '.join(sorted(unknown))}, which this model does not use")


def _text_overrides(stored: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    outer_only = (stored.keys() - stored[TEXT].keys()) | OUTER_KEYS
    return {key: value for key, value in overrides.items() if key not in outer_only} | (overrides.get(TEXT) or {})
