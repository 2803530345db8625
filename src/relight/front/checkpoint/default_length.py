"""Finds the default length limit of a model whose config gives it more positions than it is known to use well."""

from relight.core import checks
from relight.core.model import SafeLength
from relight.core.rope import Dynamic, Rope, Scaled
from relight.models.config.rope import NATIVE, SCALINGS, ConfigSources, states_native_length

DUAL_CHUNK = "dual_chunk_attention_config"


def safe_length(rope: Rope | None, sources: ConfigSources) -> SafeLength | None:
    """Return the longest length that the config vouches for, or None if it vouches for all of the model's positions."""
    config, overrides = sources.values, sources.overrides
    is_scaled = isinstance(rope, Scaled)
    if rope is None or (is_scaled and any(overrides.get(key) for key in SCALINGS)):  # the user's own scaling counts
        return None
    declared = config["max_position_embeddings"]
    found = []
    if config.get(DUAL_CHUNK):
        found.append(_within_one_chunk(config[DUAL_CHUNK]))
    # Dynamic scaling begins at max_position_embeddings, so there that is always the native length.
    if is_scaled and not isinstance(rope, Dynamic) and not states_native_length(sources):
        reached = checks.integer("max_sequence_length", config.get("max_sequence_length") or declared, 1)
        reason = "the config does not say whether max_position_embeddings already includes its RoPE scaling's factor"
        found.append(SafeLength(max(declared, reached), reason))
    positions = rope.positions(declared)
    return min((each for each in found if each.tokens < positions), key=lambda each: each.tokens, default=None)


def _within_one_chunk(settings: object) -> SafeLength:
    """Return the length up to which dual chunk attention equals plain attention."""
    if not isinstance(settings, dict):
        checks.refuse(DUAL_CHUNK, "a JSON object", settings)
    chunk_size = checks.integer(f"{DUAL_CHUNK}.chunk_size", settings.get("chunk_size"), 2)
    native = checks.integer(f"{DUAL_CHUNK}.{NATIVE}", settings.get(NATIVE) or chunk_size, 2)
    reason = "beyond that this model relies on dual chunk attention, which Relight does not apply"
    return SafeLength(min(chunk_size, native), reason)
