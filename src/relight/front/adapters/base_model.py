"""Finds the base model where an adapter is given as the model."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from relight.core.errors import StartupError
from relight.core.lora import LoRARequest
from relight.core.options import EngineOptions
from relight.front.adapters.config import read_config
from relight.front.checkpoint import hub
from relight.text.tokenizer_files import has_tokenizer


class BaseModel(NamedTuple):
    options: EngineOptions  # their `model` is the base model
    folder: Path
    adapter: LoRARequest | None = None
    notices: tuple[str, ...] = ()


def find_base_model(options: EngineOptions) -> BaseModel:
    """Fetch the model's folder. If that is an adapter's, take its base model, with any tokenizer of the adapter's."""
    folder = hub.model_folder(options)
    if not (folder / hub.ADAPTER_CONFIG_FILE).is_file():
        return BaseModel(options, folder)
    if (folder / hub.CONFIG_FILE).is_file():
        notice = f"the adapter beside the config of {options.model} is not applied; name it in lora_modules to use it"
        return BaseModel(options, folder, notices=(notice,))
    try:
        config = read_config(folder)
        if not config.base_model_name_or_path:
            raise StartupError("its config has no base_model_name_or_path")
        hub.fetch_adapter_weights(options.model, folder, options)
        own_tokenizer = not (options.tokenizer or options.skip_tokenizer_init) and has_tokenizer(folder)
        base = dataclasses.replace(
            options,
            model=config.base_model_name_or_path,
            revision=None if config.revision == "unsloth" else config.revision,  # a mark that Unsloth used to leave
            tokenizer=str(folder) if own_tokenizer else options.tokenizer,
            enable_lora=True,
            max_loras=options.max_loras or (None if options.enable_lora else 1),
        )
        return BaseModel(base, hub.model_folder(base), LoRARequest("default", 1, str(folder), base.model))
    except StartupError as error:
        raise StartupError(
            f"cannot serve the adapter {options.model!r}: {error}. To name its base model yourself, serve that "
            "with --lora-modules NAME=PATH"
        ) from None
