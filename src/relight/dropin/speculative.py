"""vLLM's three generations of spellings for speculative decoding, as Relight's options."""

import os
from collections.abc import Mapping
from typing import Any

from relight.core import checks
from relight.core.errors import InvalidRequestError, StartupError
from relight.core.options import NGRAM

SPELLINGS: dict[str, type] = {"speculative_config": dict, "spec_model": str, "spec_tokens": int, "spec_method": str}
SHORT_NAMES = {"spec_model": "speculative_model", "spec_tokens": "num_speculative_tokens"}
CONFIG_KEYS = {
    "model": "speculative_model",
    "method": "spec_method",
    "num_speculative_tokens": "num_speculative_tokens",
    "adaptive": "adaptive_drafting",
    "quantization": "speculative_model_quantization",
    "revision": "speculative_model_revision",
    "max_model_len": "speculative_max_model_len",
    "disable_by_batch_size": "speculative_disable_by_batch_size",
    "prompt_lookup_max": "ngram_prompt_lookup_max",
    "prompt_lookup_min": "ngram_prompt_lookup_min",
    # The rest have no effect.
    "draft_tensor_parallel_size": "speculative_draft_tensor_parallel_size",
    "acceptance_method": "spec_decoding_acceptance_method",
    "disable_logprobs": "disable_logprobs_during_spec_decoding",
    "disable_mqa_scorer": "speculative_disable_mqa_scorer",
}
DRAFT_MODEL = "draft_model"
BRACKETED_NGRAM = f"[{NGRAM}]"


def respell(given: dict[str, Any]) -> dict[str, Any]:
    """Return the same options, with each of `SPELLINGS` replaced by Relight's own."""
    config = _config(given.get("speculative_config"))
    settings = [
        (name, SHORT_NAMES.get(name, name), value) for name, value in given.items() if name != "speculative_config"
    ]
    settings += [(f"speculative_config's {key}", CONFIG_KEYS[key], value) for key, value in config.items()]
    options: dict[str, Any] = {}
    spelled: dict[str, str] = {}
    for spelling, name, value in settings:
        if name in ("speculative_model", "spec_method"):
            value = _plain_name(value)
        if name in options and options[name] != value:
            raise StartupError(
                f"{spelled[name]} is {options[name]!r}, but {spelling} is {value!r}; they are one setting, so give one"
            )
        options[name], spelled[name] = value, spelling
    if (method := options.pop("spec_method", None)) is not None:
        options["speculative_model"] = _drafter(method, options.get("speculative_model"))
    return options


def from_yaml(value: object) -> object:
    """Return a string option's value from a config file, in which YAML takes the name `[ngram]` for a list."""
    return NGRAM if value == [NGRAM] else value


def _plain_name(value: object) -> object:
    """Return the name of a draft model or a method, with a path as a string and `[ngram]` as `ngram`."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return NGRAM if value == BRACKETED_NGRAM else value


def _config(given: object) -> dict[str, Any]:
    if given is None:
        return {}
    try:
        config = given if isinstance(given, Mapping) else checks.json_object("speculative_config", given)
    except InvalidRequestError as error:
        raise StartupError(str(error)) from None
    config = {key: value for key, value in config.items() if value is not None}
    _check_method(config.get("method"))  # first, since another method's keys are unknown too
    if unknown := config.keys() - CONFIG_KEYS.keys():
        raise StartupError(
            f"speculative_config has {', '.join(sorted(map(repr, unknown)))}, which nothing would use; "
            f"its keys are {', '.join(CONFIG_KEYS)}"
        )
    return config


def _check_method(method: object) -> None:
    if method not in (None, NGRAM, BRACKETED_NGRAM, DRAFT_MODEL):
        raise StartupError(
            f"the speculative method {method!r} is not supported; use {NGRAM!r}, or {DRAFT_MODEL!r} with a small model"
        )


def _drafter(method: object, model: object) -> object:
    _check_method(method)
    if method == DRAFT_MODEL and model in (None, NGRAM):
        raise StartupError(f"the speculative method {DRAFT_MODEL!r} needs a model: a hub id or a folder")
    if method == NGRAM and model not in (None, NGRAM):
        raise StartupError(f"the speculative method {NGRAM!r} uses no model, but {model!r} is given; leave one out")
    return NGRAM if model is None else model
