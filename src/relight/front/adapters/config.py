"""Reads PEFT's `adapter_config.json`, and refuses by name whatever would not be applied."""

import re
from pathlib import Path
from typing import Any

import msgspec

from relight.core.errors import StartupError
from relight.core.lora import Scaling, by_pattern
from relight.front.checkpoint import hub

MERGE = "merge the adapter into its model, and serve that"
# The settings that shape only the training, or that say which modules were trained, which the tensors tell anyway.
HARMLESS = {
    "auto_mapping", "bias", "corda_config", "ensure_weight_tying", "eva_config", "exclude_modules", "fan_in_fan_out",
    "inference_mode", "layers_pattern", "layers_to_transform", "lora_dropout", "lora_ga_config", "megatron_core",
    "peft_version", "qalora_group_size", "runtime_config", "target_modules", "task_type", "unsloth_fixed",
}  # fmt: skip
# Any other initialization, such as PiSSA, changes the model's own weights, which the adapter does not hold.
PLAIN_INITS = True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora"
UNSUPPORTED = {
    "use_dora": "DoRA",
    "modules_to_save": "whole saved modules",
    "trainable_token_indices": "trained embeddings",
    "target_parameters": "adapters on experts",
    "lora_bias": "biases of its own",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "repeated layers",
}


class AdapterConfig(msgspec.Struct, frozen=True):
    """The settings that are read, with PEFT's defaults."""

    peft_type: str = "LORA"
    base_model_name_or_path: str | None = None
    revision: str | None = None  # of the base model
    r: int = 8
    rank_pattern: dict[str, int] | None = None
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool | None = False
    init_lora_weights: bool | str | None = True

    @property
    def scaling(self) -> Scaling:
        return Scaling(self.lora_alpha, self.alpha_pattern or {}, bool(self.use_rslora))

    def rank_of(self, module: str) -> int:
        return by_pattern(self.rank_pattern or {}, module, self.r)


def read_config(folder: Path) -> AdapterConfig:
    file = folder / hub.ADAPTER_CONFIG_FILE
    if not file.is_file():
        raise StartupError(f"{folder} has no {file.name}; give the folder that PEFT's save_pretrained wrote")
    settings = hub.read_json(file)
    try:
        config = msgspec.convert(settings, AdapterConfig)
        for pattern in *(config.rank_pattern or ()), *(config.alpha_pattern or ()):
            by_pattern({pattern: 0}, "", 0)
    except (msgspec.ValidationError, re.error) as error:
        raise StartupError(f"cannot read {file}: {error}") from None
    if feature := _find_unsupported(config, settings):
        raise StartupError(f"it has {feature}, which Relight does not apply; {MERGE}")
    return config


def _find_unsupported(config: AdapterConfig, settings: dict[str, Any]) -> str | None:
    if config.peft_type != "LORA":
        return f"the peft_type {config.peft_type!r}"
    if config.init_lora_weights not in PLAIN_INITS:
        return f"an initialization that changes the model's weights (init_lora_weights is {config.init_lora_weights!r})"
    for name, value in settings.items():
        if value and name not in HARMLESS and name not in config.__struct_fields__:
            return f"{UNSUPPORTED[name]} ({name})" if name in UNSUPPORTED else f"the setting {name!r}"
    return None
