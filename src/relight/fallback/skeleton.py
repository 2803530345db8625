"""Builds transformers' model without weights: its parameters are on the meta device, and its constants on the CPU."""

import copy
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto import modeling_auto

from relight.fallback.interfaces import IMPLEMENTATION

# The classes that generate text, by model type. Those of the second kind also take images, and are given none.
GENERATORS = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
# These keys can name code to fetch and run, or change the form of the outputs.
DROPPED_KEYS = re.compile(
    r"auto_map|_?(attn|experts)_implementation(_internal)?|return_dict"
    r"|output_(attentions|hidden_states|router_logits)"
)


class UnfitError(Exception):
    """The model cannot run through the fallback. The message is a clause that says why."""


def builtin_class(stored: Mapping[str, Any]) -> Any:
    """Return the class of transformers' own that generates text with this config, or None."""
    named, model_type = stored.get("architectures") or [], str(stored.get("model_type"))
    for names in GENERATORS:
        for name in (named if isinstance(named, list) else [named]) or [names.get(model_type)]:
            if name in names.values():
                found = getattr(transformers, name)
                if model_type in (found.config_class.model_type, *(key for key in names if names[key] == name)):
                    return found
    return _borrowed_class(named, model_type)


def _borrowed_class(named: object, model_type: str) -> Any:
    """Return the class of another model type with which transformers runs this one, as it runs EXAONE 3 with Llama's.

    Such a checkpoint names its makers' class, which transformers does not have.
    """
    match named, GENERATORS[0].get(model_type):
        case [str(name)], str(borrowed) if name.endswith("ForCausalLM") and not hasattr(transformers, name):
            found, own_config = getattr(transformers, borrowed), transformers.CONFIG_MAPPING[model_type]
            if found.config_class not in (own_config, *own_config.sub_configs.values()):
                return found
    return None


def has_own_code(stored: Mapping[str, Any]) -> bool:
    """Say whether the checkpoint has a model class, and a config class unless transformers has that."""
    auto_map = stored.get("auto_map")
    if not isinstance(auto_map, dict) or "AutoModelForCausalLM" not in auto_map:
        return False
    return "AutoConfig" in auto_map or stored.get("model_type") in transformers.CONFIG_MAPPING


def _find_classes(folder: str, stored: Mapping[str, Any], runs_remote_code: bool) -> tuple[Any, Any]:
    """Return the config class and the model class. Only with `runs_remote_code` is a checkpoint's file imported."""
    own = stored["auto_map"] if runs_remote_code else {}
    reference = own.get("AutoModelForCausalLM")
    model_class: Any = get_class_from_dynamic_module(reference, folder) if reference else builtin_class(stored)
    if "AutoConfig" in own:
        return get_class_from_dynamic_module(own["AutoConfig"], folder), model_class
    model_type = stored["model_type"]
    is_listed = model_type in transformers.CONFIG_MAPPING  # the config of a multimodal model's text part may not be
    return transformers.CONFIG_MAPPING[model_type] if is_listed else model_class.config_class, model_class


def build_skeleton(
    folder: str, stored: Mapping[str, Any], runs_remote_code: bool, dtype: torch.dtype
) -> PreTrainedModel:
    """Build the model for the config `stored`. Buffers that a checkpoint holds become parameters."""
    config_class, model_class = _find_classes(folder, stored, runs_remote_code)
    config = config_class.from_dict(
        _without_dropped_keys(config_class._decode_special_floats(copy.deepcopy(dict(stored))))
    )
    if getattr(config, "is_encoder_decoder", False) and model_class.__name__ not in GENERATORS[0].values():
        raise UnfitError("it has an encoder and a decoder")
    if model_class.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()
    with torch.device("meta"):
        model: PreTrainedModel = model_class._from_config(
            config, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
        )
    _compute_constants(model, model)
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if name not in module._non_persistent_buffers_set:
                delattr(module, name)
                module.register_parameter(name, nn.Parameter(buffer, requires_grad=False))
        for name, parameter in list(module.named_parameters(recurse=False)):
            if not parameter.is_meta:  # some of torch's factories ignore the default device
                module.register_parameter(name, nn.Parameter(parameter.to("meta")))
        if isinstance(own := getattr(module, "config", None), transformers.PreTrainedConfig):
            own._attn_implementation = own._experts_implementation = IMPLEMENTATION
    for parameter in _kept_in_float32(model, dtype):
        parameter.data = parameter.data.float()
    model.requires_grad_(False).eval()
    return model


def _without_dropped_keys(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_dropped_keys(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not DROPPED_KEYS.fullmatch(str(key))
    }


def _compute_constants(module: nn.Module, owner: PreTrainedModel) -> bool:
    """Fill the buffers that no checkpoint holds, as `from_pretrained` does, and say whether there are any."""
    if isinstance(module, PreTrainedModel):
        owner = module
    has_constants = any([_compute_constants(child, owner) for child in module.children()])  # noqa: C419
    names = [name for name in module._non_persistent_buffers_set if getattr(module, name) is not None]
    for name in names:
        blank = getattr(module, name)
        setattr(module, name, torch.full(blank.shape, _unset(blank), dtype=blank.dtype, device="cpu"))
    if names or has_constants:  # a module may fill those of the modules within it
        with torch.no_grad():
            owner._init_weights(module)
    return bool(names) or has_constants


def _unset(buffer: Tensor) -> float:
    """Return a value that no constant has, where the type has room for one."""
    if buffer.is_floating_point() or buffer.is_complex():
        return torch.nan
    return 0 if buffer.dtype == torch.bool else torch.iinfo(buffer.dtype).max


def is_unset(buffer: Tensor) -> bool:
    """Say whether the model's initialization left a constant as it was. A mask is taken to be so if it is all false."""
    is_blank = buffer.isnan() | (buffer == _unset(buffer))
    return bool(is_blank.all() if buffer.dtype == torch.bool else is_blank.any())


def _kept_in_float32(model: PreTrainedModel, dtype: torch.dtype) -> Iterator[nn.Parameter]:
    patterns = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
    for path, parameter in model.named_parameters():
        if parameter.is_floating_point() and any(re.search(pattern, path) for pattern in patterns):
            yield parameter
