"""The description of a model, and the one length limit that follows from it."""

from typing import Any

import msgspec

from relight.core.errors import StartupError


class ModelSpec(msgspec.Struct, frozen=True, kw_only=True):
    """What the front reads from a checkpoint's folder. The engine builds the model from this alone."""

    folder: str
    architecture: str
    vocab_size: int
    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    tied_head: bool
    stored_dtype: str | None
    rope: dict[str, Any]
    config: dict[str, Any]  # the whole configuration, with defaults filled in, for what only one family needs

    def kv_bytes_per_token(self, itemsize: int) -> int:
        return 2 * self.num_layers * self.num_kv_heads * self.head_dim * itemsize


def length_limit(spec: ModelSpec, requested: int | None, cache_tokens: int | None = None) -> int:
    """The most tokens in a sequence: one of that length has positions in the model, and fits an empty cache."""
    if requested is None:
        return min(spec.max_positions, cache_tokens or spec.max_positions)
    if requested > spec.max_positions:
        raise StartupError(f"max_model_len {requested} exceeds this model's {spec.max_positions} positions; lower it")
    if cache_tokens is not None and requested > cache_tokens:
        raise StartupError(
            f"max_model_len {requested} does not fit the KV cache of {cache_tokens} tokens; lower it, "
            "or enlarge the cache with --kv-cache-tokens or --gpu-memory-utilization"
        )
    return requested
