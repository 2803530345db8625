"""Reads a checkpoint's `config.json`. What a family reads in its own way is in that family's file."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from relight.core import checks
from relight.core.checkpoint import tensors_to_download
from relight.core.errors import StartupError, brief
from relight.core.fallback import check_fallback_options
from relight.core.model import ModelSpec
from relight.core.options import EngineOptions, ModelImpl
from relight.core.quantization import choose_quantization
from relight.front.checkpoint.default_length import safe_length
from relight.front.checkpoint.hub import QUANTIZATION_KEYS, read_json
from relight.front.checkpoint.quantization import read_quantization
from relight.front.checkpoint.vision import with_vision
from relight.models import FAMILIES, HEADS, MTP_HEAD, TEXT_TYPES, WRAPPERS, Family
from relight.models.config.rope import ConfigSources

if TYPE_CHECKING:  # it imports torch, which a command's help does without
    from relight.models.config.family import FamilyConfig

TIE = "tie_word_embeddings"
# Each of these may have only the one value.
UNSUPPORTED = {
    "add_cross_attention": False,
    "use_bidirectional_attention": False,
    "per_layer_config": False,
    "is_causal": True,
}
# These change no logit, and transformers would refuse or warn of values that published configs have.
UNUSED = re.compile(
    r".*(dropout|drop|_loss_coef)|use_cache|init(_std|ializer_range)|output_.*|_?attn_implementation|(pad|bos)_token_id"
)


def describe_served(folder: Path, options: EngineOptions) -> ModelSpec:
    """Describe the model in `folder` as `options` would serve it."""
    spec = describe_model(folder, options.hf_overrides, options.model_impl, options.trust_remote_code, options)
    if spec.fallback:
        check_fallback_options(
            spec.architecture, spec.fallback, choose_quantization(spec.quantization, options), options
        )
        loads_dense = options.load_format != "dummy" and not spec.quantization
        if loads_dense and (indexed := tensors_to_download(folder, options.load_format)):
            from relight.fallback.names import check_index

            check_index(spec, indexed)
    return spec


def describe_model(
    folder: Path,
    overrides: dict[str, Any] | None = None,
    impl: ModelImpl = "auto",
    trust_remote_code: bool = False,
    image_options: EngineOptions | None = None,
) -> ModelSpec:
    """Describe the model in `folder`, or refuse its config. Its own code runs only with `trust_remote_code`.

    Without `image_options`, it is described without any tower.
    """
    file, overrides = folder / "config.json", overrides or {}
    if not file.is_file():
        raise StartupError(f"{folder} has no config.json, so it is not a model's folder")
    stored = read_json(file)
    whole = _overridden(stored, overrides)
    architecture = _architecture(file, whole, is_required=impl == "relight")
    if architecture is None or impl == "transformers":
        from relight.fallback.judge.describe import describe_fallback

        quantization = read_quantization(folder, _text_settings(whole))
        spec = describe_fallback(folder, stored, overrides, trust_remote_code)
        return msgspec.structs.replace(spec, quantization=quantization)
    return describe_with(FAMILIES[architecture], folder, architecture, stored, overrides, image_options)


def describe_with(
    family: Family,
    folder: Path,
    architecture: str,
    stored: dict[str, Any],
    overrides: dict[str, Any],
    image_options: EngineOptions | None = None,
) -> ModelSpec:
    """Have a family, or a kind of draft head, read the config that is `stored` in `folder`."""
    file, reader = folder / "config.json", family.load().CONFIG
    whole, texts = _overridden(stored, overrides), [_text_settings(stored), _text_settings(overrides)]
    quantization = read_quantization(folder, _text_settings(whole))
    leaves_tie_open = _disagrees_on_tie(stored) and TIE not in _text_settings(overrides)
    try:
        stored, overrides = map(reader.respell, texts)
        _refuse_unsupported(stored | overrides)
        values = _with_defaults(family.model_type, reader, stored, overrides)
        config = reader(ConfigSources(values, stored, overrides))
        spec = msgspec.structs.replace(_spec(folder, architecture, config), quantization=quantization)
    except Exception as error:  # transformers' validators have kinds of their own
        raise StartupError(f"cannot use {file}: {' '.join(str(error).split()) or brief(error)}") from None
    if leaves_tie_open:
        spec = msgspec.structs.replace(spec, tied_head=False, optional_head=True)
    return with_vision(spec, config, whole, texts, image_options) if image_options else spec


def _overridden(stored: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return a config with its overrides, which may name single settings of a part such as `text_config`.

    The settings of a quantization belong together, so an override replaces them whole.
    """
    whole = stored | overrides
    for key, changes in overrides.items():
        is_part = key.endswith("_config") and key not in QUANTIZATION_KEYS
        if is_part and isinstance(stored.get(key), dict) and isinstance(changes, dict):
            whole[key] = stored[key] | changes
    return whole


def head_architecture(config: dict[str, Any]) -> str | None:
    """Return the key in `HEADS` of a config's architecture, if it is that of a draft head."""
    return next((name for name in HEADS.keys() - {MTP_HEAD} if config.get("architectures") in (name, [name])), None)


def _architecture(file: Path, config: dict[str, Any], *, is_required: bool) -> str | None:
    """Return the key in `FAMILIES` of a config's architecture, if it has one."""
    named = config.get("architectures") or []
    if not isinstance(named, list):
        named = [named]
    if isinstance(text := config.get("text_config"), dict):
        named = [WRAPPERS.get(str(name), {}).get(str(text.get("model_type", "mistral")), name) for name in named]
    text_type = text.get("model_type") if isinstance(text, dict) else None
    for name, family in FAMILIES.items():
        if text_type and TEXT_TYPES.get(name, text_type) != text_type:
            continue
        if name in named or (not named and family.model_type == config.get("model_type")):  # saved without its model
            return name
    if head := head_architecture(config):
        raise StartupError(
            f"{file} describes a {head}, which is a draft head and cannot run by itself; "
            "serve the model that it was made for, and give the head as speculative_model"
        )
    if not is_required:
        return None
    raise StartupError(
        f"architecture {', '.join(map(repr, named)) or 'None'} in {file} is not supported by Relight's own model code, "
        f"which runs {', '.join(FAMILIES)}"
    )


def _text_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return the text model's settings, which a multimodal config has one level down."""
    text = config.get("text_config")
    if not isinstance(text, dict):
        return config
    return text | {key: value for key, value in config.items() if key != "text_config" and value is not None}


def _disagrees_on_tie(config: dict[str, Any]) -> bool:
    """Say whether a multimodal config ties the head and its text model's does not, so that only the weights can tell.

    transformers saves a Mistral Small 3 like that, with a head of its own, since the outer config ties by default.
    """
    text = config.get("text_config")
    return isinstance(text, dict) and text.get(TIE) is False and config.get(TIE) is True


def _refuse_unsupported(config: dict[str, Any]) -> None:
    for name, value in config.items():
        if name in UNSUPPORTED and value is not None and bool(value) != UNSUPPORTED[name]:
            raise ValueError(f"{name} is {json.dumps(value)}, but Relight runs only causal decoders with alike layers")


def _with_defaults(
    model_type: str, reader: "type[FamilyConfig]", stored: dict[str, Any], overrides: dict[str, Any]
) -> dict[str, Any]:
    """Have transformers check the config and fill it in. For RoPE the result has the defaults, whatever is stored."""
    from transformers import CONFIG_MAPPING

    kind = CONFIG_MAPPING[model_type]

    def renamed(config: dict[str, Any]) -> dict[str, Any]:
        return {kind.attribute_map.get(key, key): value for key, value in config.items()}

    stored, overrides, defaults = renamed(stored), renamed(overrides), kind().to_dict()
    known = stored.keys() | defaults.keys() | reader.ROPE_KEYS | reader.OPTIONAL_KEYS
    if unknown := overrides.keys() - known:
        raise ValueError(f"hf_overrides has {', '.join(sorted(unknown))}, which this model does not use")
    given: dict[str, Any] = {
        key: _typed_like(defaults.get(key), value)
        for key, value in (stored | overrides).items()
        if key not in {*reader.ROPE_KEYS, "model_type"} and not UNUSED.fullmatch(key)
    }
    for name, max_size in reader.MAX_SIZES.items():  # before transformers, which makes a list as long as the layers
        value = given.get(kind.attribute_map.get(name, name))
        if value is not None and (value or name != "sliding_window"):  # a window that is not in use may be 0
            checks.integer(name, value, 1, max_size)
    if "num_hidden_layers" in overrides and isinstance(given.get("layer_types"), list):
        given["layer_types"] = given["layer_types"][: given["num_hidden_layers"]]
    config: dict[str, Any] = json.loads(json.dumps(kind.from_dict(given).to_dict(), default=str))
    return config | {common: config[own] for common, own in kind.attribute_map.items()}


def _typed_like(default: object, value: object) -> object:
    """Give a number the type of its default, since transformers refuses 30 for 30.0, and 4096.0 for 4096."""
    if type(default) is float and type(value) is int:
        return float(value)
    return int(value) if type(default) is int and type(value) is float and value.is_integer() else value


def _spec(folder: Path, architecture: str, config: "FamilyConfig") -> ModelSpec:
    numbers = range(config.size("num_hidden_layers"))
    return ModelSpec(
        folder=str(folder),
        architecture=architecture,
        vocab_size=config.size("vocab_size"),
        hidden_size=config.size("hidden_size"),
        projected_size=config.projected_size(),
        layers=tuple(map(config.layer, numbers)),
        mlps=tuple(map(config.mlp, numbers)),
        max_positions=config.max_positions,
        safe_length=safe_length(config.rope, config.sources),
        tied_head=bool(config.values[TIE]),
        stored_dtype=config.values.get("dtype"),
        overflows_float16=config.OVERFLOWS_FLOAT16,
        is_encoder=config.IS_ENCODER,
        rope=config.rope,
        config=config.values,
    )
