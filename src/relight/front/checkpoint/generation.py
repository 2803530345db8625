"""Reads a checkpoint's `generation_config.json`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from relight.core import checks
from relight.core.errors import InvalidRequestError, StartupError
from relight.core.model import ModelSpec
from relight.core.params import SamplingParams
from relight.front.checkpoint.hub import read_json, read_optional_json

SAMPLING_DEFAULTS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "skip_special_tokens",
)


@dataclass(frozen=True)
class GenerationConfig:
    """What the model's authors ask of generation."""

    eos_ids: frozenset[int]
    sampling: dict[str, Any]  # fields of SamplingParams
    max_tokens: int | None  # for a request that gives none
    max_tokens_cap: int | None  # for every request to the server; the operator's `max_new_tokens`, never the model's


def read_generation_config(
    spec: ModelSpec, source: str = "auto", overrides: dict[str, Any] | None = None
) -> GenerationConfig:
    """Read the defaults that `source` names. The model's own end-of-text tokens hold unless it names others."""
    file = Path(spec.folder) / "generation_config.json"
    own = read_optional_json(file)
    if source == "auto":
        stored = own
    elif source == "vllm":
        stored = {}
    else:
        file = Path(source).expanduser() / file.name
        stored = read_json(file)
    overrides = overrides or {}
    if unknown := overrides.keys() - {*SAMPLING_DEFAULTS, "max_new_tokens", "eos_token_id"}:
        raise StartupError(f"override_generation_config has {', '.join(sorted(unknown))}, which nothing would use")
    stored = {key: value for key, value in (stored | overrides).items() if value is not None}
    sampling = {name: stored[name] for name in SAMPLING_DEFAULTS if name in stored}
    eos: Any = next(
        (each["eos_token_id"] for each in (stored, own, spec.config) if each.get("eos_token_id") is not None), []
    )
    try:
        SamplingParams(**sampling)
        max_tokens = stored.get("max_new_tokens")
        if max_tokens is not None:
            checks.integer("max_new_tokens", max_tokens, 1)
        eos_ids = checks.token_ids("eos_token_id", eos if isinstance(eos, list) else [eos])
    except InvalidRequestError as error:
        where = "override_generation_config" if error.param in overrides else file
        raise StartupError(f"cannot use {where}: {error}") from None
    is_operators = source != "auto" or "max_new_tokens" in overrides
    return GenerationConfig(frozenset(eos_ids), sampling, max_tokens, max_tokens if is_operators else None)
