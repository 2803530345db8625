"""Reads a checkpoint's `config.json`."""

import json
import re
from pathlib import Path
from typing import Any

import msgspec

from relight.core import checks
from relight.core.errors import StartupError, brief
from relight.core.model import LayerSpec, ModelSpec, Paged
from relight.front.checkpoint import rope_config
from relight.front.checkpoint.default_length import safe_length
from relight.front.checkpoint.hub import read_json
from relight.front.checkpoint.quantization import read_quantization
from relight.models import FAMILIES

FIRST_FALCON_NAMES = {"n_layer": "num_hidden_layers", "n_head": "num_attention_heads", "n_head_kv": "num_kv_heads"}
PLAIN_HEADS = "falcon", "opt", "gpt2", "gpt_bigcode"  # these families have no head_dim or num_key_value_heads
OPTIONAL_KEYS = {"head_dim", "torch_dtype", "quantization_config", "sliding_window_pattern"}  # absent by default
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
WIDTHS = "hidden_size", "intermediate_size", "moe_intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner"
# Far above any model's, and low enough that a model is built, and found too large, within seconds.
LARGEST = {
    **dict.fromkeys((*WIDTHS, "word_embed_proj_dim"), 2**20),
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "head_dim"), 2**11),
    **dict.fromkeys(("num_local_experts", "num_experts_per_tok", "decoder_sparse_step"), 2**11),
    **dict.fromkeys(("vocab_size", "max_position_embeddings", "query_pre_attn_scalar"), 2**31 - 1),
    **dict.fromkeys(("sliding_window", "sliding_window_pattern"), 2**31 - 1),
}
FAMILY_NUMBERS = "rms_norm_eps", "layer_norm_epsilon", "attn_logit_softcapping", "final_logit_softcapping"


def describe_model(folder: Path, overrides: dict[str, Any] | None = None) -> ModelSpec:
    """No code of the checkpoint's runs for this: each family's config class is transformers' own."""
    file, overrides = folder / "config.json", overrides or {}
    if not file.is_file():
        raise StartupError(f"{folder} has no config.json, so it is not a model's folder")
    stored = read_json(file)
    architecture = _architecture(file, stored | overrides)
    quantization = read_quantization(folder, _respelled(stored | overrides))
    try:
        spec = _spec(folder, architecture, _respelled(stored), _respelled(overrides))
        return msgspec.structs.replace(spec, quantization=quantization)
    except Exception as error:  # transformers' validators have kinds of their own
        raise StartupError(f"cannot use {file}: {' '.join(str(error).split()) or brief(error)}") from None


def _architecture(file: Path, config: dict[str, Any]) -> str:
    named = config.get("architectures")
    named = named if isinstance(named, list) else [named] if named else []
    for name, family in FAMILIES.items():
        if name in named or (not named and family.model_type == config.get("model_type")):  # saved without its model
            return name
    raise StartupError(
        f"architecture {', '.join(map(repr, named)) or 'None'} in {file} is not supported; "
        f"Relight runs {', '.join(FAMILIES)}"
    )


def _respelled(config: dict[str, Any]) -> dict[str, Any]:
    """The text model's settings, under the names that transformers knows."""
    if isinstance(text := config.get("text_config"), dict):
        config = text | {key: value for key, value in config.items() if key != "text_config" and value is not None}
    if config.get("model_type") in ("RefinedWeb", "RefinedWebModel"):
        implied = {"new_decoder_architecture": "n_head_kv" in config, "multi_query": False, "parallel_attn": False}
        config = implied | {FIRST_FALCON_NAMES.get(key, key): value for key, value in config.items()}
    return config


def _with_defaults(model_type: str, stored: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """The config, checked and filled in by transformers. It has the family's default for RoPE, whatever is stored."""
    from transformers import CONFIG_MAPPING

    kind = CONFIG_MAPPING[model_type]

    def renamed(config: dict[str, Any]) -> dict[str, Any]:
        return {kind.attribute_map.get(key, key): value for key, value in config.items()}

    stored, overrides, defaults = renamed(stored), renamed(overrides), kind().to_dict()
    known = stored.keys() | defaults.keys() | rope_config.KEYS | OPTIONAL_KEYS
    if unknown := overrides.keys() - known:
        raise ValueError(f"hf_overrides has {', '.join(sorted(unknown))}, which this model does not use")
    given: dict[str, Any] = {
        key: _typed_like(defaults.get(key), value)
        for key, value in (stored | overrides).items()
        if key not in {*rope_config.KEYS, "model_type"} and not UNUSED.fullmatch(key)
    }
    for name, largest in LARGEST.items():  # before transformers, which makes a list as long as the layers
        value = given.get(kind.attribute_map.get(name, name))
        if value is not None and (value or name != "sliding_window"):  # a window that is not in use may be 0
            checks.integer(name, value, 1, largest)
    if "num_hidden_layers" in overrides and isinstance(given.get("layer_types"), list):
        given["layer_types"] = given["layer_types"][: given["num_hidden_layers"]]
    config: dict[str, Any] = json.loads(json.dumps(kind.from_dict(given).to_dict(), default=str))
    return config | {common: config[own] for common, own in kind.attribute_map.items()}


def _typed_like(default: object, value: object) -> object:
    """JSON has one kind of number, but transformers refuses 30 for 30.0, and 4096.0 for 4096."""
    if type(default) is float and type(value) is int:
        return float(value)
    return int(value) if type(default) is int and type(value) is float and value.is_integer() else value


def _spec(folder: Path, architecture: str, stored: dict[str, Any], overrides: dict[str, Any]) -> ModelSpec:
    model_type = FAMILIES[architecture].model_type
    for name, value in (stored | overrides).items():
        if name in UNSUPPORTED and value is not None and bool(value) != UNSUPPORTED[name]:
            raise ValueError(f"{name} is {json.dumps(value)}, but Relight runs only causal decoders with alike layers")
    config = _with_defaults(model_type, stored, overrides)

    def size(name: str) -> int:
        return checks.integer(name, config.get(name), 1, LARGEST[name])

    if config.get("sliding_window") is not None and model_type not in ("llama", *PLAIN_HEADS):
        size("sliding_window")
    for name in FAMILY_NUMBERS:
        if name in config and not (name.endswith("softcapping") and config[name] is None):
            checks.number(name, config[name], 0 if "eps" in name else 1e-6)
    heads, hidden = size("num_attention_heads"), size("hidden_size")
    kv_heads = _num_kv_heads(model_type, config) or heads
    if heads % kv_heads:
        raise ValueError(f"num_key_value_heads {kv_heads} does not divide num_attention_heads {heads}")
    own_head_dim = model_type not in PLAIN_HEADS and config.get("head_dim") is not None
    if not own_head_dim and hidden % heads:
        raise ValueError(f"num_attention_heads {heads} does not divide hidden_size {hidden}")
    head_dim, declared = size("head_dim") if own_head_dim else hidden // heads, size("max_position_embeddings")
    rope, local_rope = rope_config.read(model_type, config, stored, overrides, head_dim)
    positions = rope.positions(declared) if rope else declared
    layers = []
    for layer in range(size("num_hidden_layers")):
        window = 0 if model_type in ("llama", *PLAIN_HEADS) else _sliding_window(config, layer)
        cache = Paged(kv_heads, head_dim, window if window < positions else 0)
        layers.append(LayerSpec(heads, head_dim, local_rope if window and local_rope else rope, cache))
    return ModelSpec(
        folder=str(folder),
        architecture=architecture,
        vocab_size=size("vocab_size"),
        hidden_size=hidden,
        layers=tuple(layers),
        max_positions=positions,
        safe_length=safe_length(rope, config, stored, overrides),
        tied_head=bool(config["tie_word_embeddings"]),
        stored_dtype=config.get("dtype"),
        overflows_float16=FAMILIES[architecture].overflows_float16,
        rope=rope,
        config=config,
    )


def _sliding_window(config: dict[str, Any], layer: int) -> int:
    """How many keys a query of this layer sees, or 0 for all. Without `layer_types`, every layer has the window."""
    window, kinds = config.get("sliding_window") or 0, config.get("layer_types")
    if not kinds:
        return window
    if kinds[layer] not in ("full_attention", "sliding_attention"):
        raise StartupError(f"layer_types has {kinds[layer]!r}; only full_attention and sliding_attention are supported")
    if kinds[layer] == "sliding_attention" and not window:
        raise StartupError("layer_types has sliding_attention, but sliding_window is null or not in use; set it")
    return window if kinds[layer] == "sliding_attention" else 0


def _num_kv_heads(model_type: str, config: dict[str, Any]) -> int | None:
    """None for one to each head."""
    if model_type not in PLAIN_HEADS:
        return checks.integer("num_key_value_heads", config["num_key_value_heads"], 1)
    if model_type == "falcon" and config["new_decoder_architecture"]:
        return checks.integer("num_kv_heads", config["num_kv_heads"], 1)
    return 1 if model_type in ("falcon", "gpt_bigcode") and config["multi_query"] else None
