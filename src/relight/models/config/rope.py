"""Reads RoPE's settings from a config and its overrides, in any of their spellings.

transformers only warns of a bad setting, and its rules differ from family to family and from release to release.
"""

import typing
from typing import Any, NamedTuple

import msgspec

from relight.core.rope import AnyRope, Dynamic, LongRope, Proportional, Yarn

KINDS = {kind.__struct_config__.tag: kind for kind in typing.get_args(AnyRope)}
FULL, SLIDING = "full_attention", "sliding_attention"
NATIVE = "original_max_position_embeddings"
SHAPE = "rope_theta", "partial_rotary_factor"  # these outlast a change of scaling
SCALINGS = "rope_parameters", "rope_scaling"  # the new spelling and the old
KEYS = {*SCALINGS, NATIVE, *SHAPE}


class ConfigSources(NamedTuple):
    """A model's config, and what it was made of."""

    values: dict[str, Any]  # all settings, with the defaults; for RoPE, it has the family's defaults alone
    stored: dict[str, Any]  # the checkpoint's
    overrides: dict[str, Any]  # the user's


class LayerType(NamedTuple):
    """A type of layer that can have RoPE settings of its own."""

    name: str  # as in `layer_types`
    theta_key: str  # where the old spelling has its base


FULL_LAYERS, SLIDING_LAYERS = LayerType(FULL, "rope_theta"), LayerType(SLIDING, "rope_local_base_freq")


def read_rope(
    sources: ConfigSources,
    head_dim: int,
    layer_type: LayerType = FULL_LAYERS,
    *,
    partial: bool = False,
    scales_queries: bool = False,
) -> AnyRope:
    """Read and check the RoPE of one type of layer.

    `partial` allows it to rotate only a part of each head, and `scales_queries` to have `llama_4_scaling_beta`.
    """
    rope = _check(_gather(sources, layer_type), sources.values["max_position_embeddings"], head_dim)
    if rope.partial_rotary_factor != 1 and not partial and not isinstance(rope, Proportional):
        raise ValueError(
            f"partial_rotary_factor {rope.partial_rotary_factor:g} is supported only for Phi-3, Qwen3-Next and "
            "Qwen3.5, or with the RoPE type 'proportional'"
        )
    if isinstance(rope, Yarn) and rope.llama_4_scaling_beta and not scales_queries:
        raise ValueError("llama_4_scaling_beta is supported only for Ministral 3")
    if layer_type.name == SLIDING and isinstance(rope, Dynamic | LongRope):
        raise ValueError(f"RoPE whose frequencies depend on the length is not supported for {SLIDING} layers")
    return rope


def refuse_rope_settings(sources: ConfigSources) -> None:
    """Refuse settings that ask for RoPE, in a model that has none."""
    asked = [key for key in sorted(KEYS) if sources.overrides.get(key)]
    if sources.stored.get("rope_scaling"):
        asked.append("rope_scaling")
    if asked:
        raise ValueError(f"this model has no RoPE, so {asked[0]} cannot be used")


def refuse_settings_by_layer_type(sources: ConfigSources) -> None:
    """Refuse settings for each type of layer, in a model that has one RoPE for all."""
    given = sources.stored | sources.overrides
    if any({FULL, SLIDING} & _object(key, given.get(key)).keys() for key in SCALINGS):
        raise ValueError("RoPE settings for each type of layer are supported only for Gemma 3 and 4")


def states_native_length(sources: ConfigSources) -> bool:
    """Say whether the scaling names the length that it starts from, which is otherwise `max_position_embeddings`."""
    return NATIVE in _gather(sources._replace(values={}), FULL_LAYERS)


def _gather(sources: ConfigSources, layer_type: LayerType) -> dict[str, Any]:
    """Collect the settings for one type of layer: the defaults, then the stored ones, then the overrides."""
    defaults, stored, overrides = sources.values, sources.stored, sources.overrides
    settings = _merged(_merged({}, defaults, layer_type), stored, layer_type)
    # A native length beside the scaling counts for more than a stored one inside it.
    beside = (defaults | stored | overrides).get(NATIVE)
    if beside:
        settings.pop(NATIVE, None)
    if layer_type.name == FULL and not overrides.get("rope_scaling", True):
        settings = _rescaled(settings, {})
    settings = _merged(settings, overrides, layer_type)
    if beside and settings.get("rope_type", settings.get("type")) not in (None, "default", "linear", "dynamic"):
        settings.setdefault(NATIVE, beside)
    return settings


def _merged(settings: dict[str, Any], config: dict[str, Any], layer_type: LayerType) -> dict[str, Any]:
    """Lay `config` over `settings`. Keys that name no type of layer are about those with full attention."""
    if config.get(layer_type.theta_key) is not None:
        settings = settings | {"rope_theta": config[layer_type.theta_key]}
    if layer_type.name == FULL and config.get("partial_rotary_factor") is not None:
        settings = settings | {"partial_rotary_factor": config["partial_rotary_factor"]}
    for key in SCALINGS:
        given = _object(key, config.get(key))
        if given.keys() & {FULL, SLIDING}:
            given = _object(f"{key}.{layer_type.name}", given.get(layer_type.name))
        elif layer_type.name != FULL:
            continue
        if given:
            settings = _rescaled(settings, given)
    return settings


def _rescaled(settings: dict[str, Any], scaling: dict[str, Any]) -> dict[str, Any]:
    kept = {key: settings[key] for key in SHAPE if key in settings}
    return kept | {key: value for key, value in scaling.items() if value is not None}


def _object(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise ValueError(f"{name} must be a JSON object, got {value!r}")
    return value or {}


def _check(settings: dict[str, Any], declared: int, head_dim: int) -> AnyRope:
    """Turn settings into a RoPE, or refuse them. `declared` is the config's `max_position_embeddings`."""
    fields = {NATIVE: declared} | settings
    old_name = fields.pop("type", "default")
    name = fields.pop("rope_type", old_name)
    if name in ("su", "yarn") and "long_factor" in fields:  # two earlier names for it
        name = "longrope"
    if not isinstance(name, str) or name not in KINDS:
        raise ValueError(f"RoPE type {name!r} is not supported; the supported types are {', '.join(KINDS)}")
    if name == "yarn":
        fields.pop("finetuned", None)  # a remark by YaRN's authors
        fields.pop("max_position_embeddings", None)  # Ministral 3's configs repeat it here, where nothing reads it
    native = fields[NATIVE]
    if isinstance(native, float) and native.is_integer():
        native = fields[NATIVE] = int(native)
    if isinstance(native, int) and native > 0 and (name == "longrope" or (name == "yarn" and declared > native)):
        fields.setdefault("factor", max(declared / native, 1))
    try:
        rope: AnyRope = msgspec.convert(fields, KINDS[name])
    except msgspec.ValidationError as error:
        raise ValueError(
            f"bad settings for RoPE type {name!r}: {str(error).replace('$.', '')}; mend them, or replace them with "
            f"--rope-scaling (this type takes {', '.join(KINDS[name].__struct_fields__)})"
        ) from None

    width = rope.width(head_dim)
    if width < 4 or width % 2:
        raise ValueError(
            f"RoPE must turn an even number of dimensions, 4 or more, but head size {head_dim} with "
            f"partial_rotary_factor {rope.partial_rotary_factor:g} gives {width}"
        )
    if isinstance(rope, Dynamic) and rope.native != declared:
        raise ValueError(
            f"dynamic RoPE starts at max_position_embeddings, {declared}, so {NATIVE} cannot be {rope.native}; "
            "leave it out, or override max_position_embeddings"
        )
    if isinstance(rope, LongRope) and {len(rope.short_factor), len(rope.long_factor)} != {width // 2}:
        raise ValueError(
            f"short_factor and long_factor must have {width // 2} entries each, "
            f"got {len(rope.short_factor)} and {len(rope.long_factor)}"
        )
    return rope
