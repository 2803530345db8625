"""Reads a checkpoint's `config.json` and `generation_config.json`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from relight.core import checks
from relight.core.errors import InvalidRequestError, StartupError, brief
from relight.core.model import ModelSpec
from relight.core.params import SamplingParams
from relight.models import FAMILIES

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
    max_tokens: int | None


def describe_model(folder: Path, trust_remote_code: bool = False, overrides: dict[str, Any] | None = None) -> ModelSpec:
    file = folder / "config.json"
    if not file.is_file():
        raise StartupError(f"{folder} has no config.json, so it is not a model's folder")
    stored = _read_json(file) | (overrides or {})
    named = stored.get("architectures")
    named = named if isinstance(named, list) else [named] if named else []
    if not named and stored.get("model_type") == "llama":  # a config saved without its model
        named = ["LlamaForCausalLM"]
    architecture = next((name for name in FAMILIES if name in named), None)
    if architecture is None:
        raise StartupError(
            f"architecture {', '.join(map(repr, named)) or 'None'} in {file} is not supported; "
            f"Relight runs {', '.join(FAMILIES)}"
        )
    if stored.get("quantization_config"):
        raise StartupError(f"{file} has a quantization_config; quantized checkpoints are not supported")

    from transformers import AutoConfig  # knows each family's defaults and old spellings

    try:
        loaded = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        if overrides:
            if unknown := overrides.keys() - loaded.to_dict().keys() - {"rope_scaling", "rope_theta"}:
                raise ValueError(f"hf_overrides has {', '.join(sorted(unknown))}, which this model does not use")
            loaded = type(loaded).from_dict(_with_rope(stored, loaded.to_dict(), overrides))
        config = loaded.to_dict()
        return _spec(folder, architecture, json.loads(json.dumps(config, default=str)))
    except Exception as error:  # its validators have kinds of their own
        raise StartupError(f"cannot use {file}: {' '.join(str(error).split()) or brief(error)}") from None


def _with_rope(stored: dict[str, Any], loaded: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """RoPE has an old spelling and a new one, and an override in either must win over the file's."""
    rope = overrides.get("rope_parameters", overrides.get("rope_scaling", loaded["rope_parameters"])) or {}
    theta = overrides.get("rope_theta", rope.get("rope_theta", loaded["rope_parameters"]["rope_theta"]))
    rest = {key: value for key, value in stored.items() if key not in ("rope_scaling", "rope_theta")}
    return rest | {"rope_parameters": rope | {"rope_theta": theta}}


def _spec(folder: Path, architecture: str, config: dict[str, Any]) -> ModelSpec:
    def size(name: str) -> int:
        return checks.integer(name, config.get(name), 1, 2**31 - 1)

    if size("num_attention_heads") % size("num_key_value_heads"):
        raise ValueError("num_key_value_heads does not divide num_attention_heads")
    return ModelSpec(
        folder=str(folder),
        architecture=architecture,
        vocab_size=size("vocab_size"),
        hidden_size=size("hidden_size"),
        num_layers=size("num_hidden_layers"),
        num_heads=size("num_attention_heads"),
        num_kv_heads=size("num_key_value_heads"),
        head_dim=size("head_dim"),
        max_positions=size("max_position_embeddings"),
        tied_head=bool(config["tie_word_embeddings"]),
        stored_dtype=config.get("dtype"),
        rope=config["rope_parameters"],
        config=config,
    )


def read_generation_config(
    spec: ModelSpec, source: str = "auto", overrides: dict[str, Any] | None = None
) -> GenerationConfig:
    """The model's own end-of-text tokens hold whatever the `source`, unless that names others."""
    file = Path(spec.folder) / "generation_config.json"
    own = _read_json(file) if file.exists() else {}
    if source not in ("auto", "vllm"):
        file = Path(source).expanduser() / file.name
    stored = own if source == "auto" else {} if source == "vllm" else _read_json(file)
    if unknown := (overrides or {}).keys() - {*SAMPLING_DEFAULTS, "max_new_tokens", "eos_token_id"}:
        raise StartupError(f"override_generation_config has {', '.join(sorted(unknown))}, which nothing would use")
    stored = {key: value for key, value in (stored | (overrides or {})).items() if value is not None}
    sampling = {name: stored[name] for name in SAMPLING_DEFAULTS if name in stored}
    eos: Any = next(
        (each["eos_token_id"] for each in (stored, own, spec.config) if each.get("eos_token_id") is not None), []
    )
    try:
        checked = SamplingParams(**sampling, max_tokens=stored.get("max_new_tokens"))
        eos_ids = checks.token_ids("eos_token_id", eos if isinstance(eos, list) else [eos])
    except InvalidRequestError as error:
        where = "override_generation_config" if overrides and error.param in overrides else file
        raise StartupError(f"cannot use {where}: {error}") from None
    return GenerationConfig(frozenset(eos_ids), sampling, checked.max_tokens)


def _read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {file}: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"cannot read {file}: it does not hold a JSON object")
    return content
