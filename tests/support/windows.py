"""Tiny models with sliding windows, and sequences that are ten windows long."""

from tests.support.checkpoints import ids
from tests.support.families import save_variant

LONGEST, OUTPUT = 400, 50
# The first two share a beginning, and the third grows from within its first window to beyond it.
PROMPTS = [ids(LONGEST - OUTPUT), ids(LONGEST - OUTPUT)[:300] + ids(23, 1), ids(20, 2), ids(170, 3)]
SMALL_HEADS = {"head_dim": 16, "query_pre_attn_scalar": 16}
CHANGES = {
    "gemma2": SMALL_HEADS | {"num_hidden_layers": 4},
    "gemma3": SMALL_HEADS | {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]},
    "mistral": {"hidden_size": 64},
    "gemma4-26b-a4b": {},
    "gemma4-e2b": {},
    "gpt-oss": {"head_dim": 16},
}
# As `kv_cache_tokens`. None of them holds the longest sequence in every layer.
CACHE_TOKENS = {"gemma2": 272, "gemma3": 176, "mistral": 128, "gemma4-26b-a4b": 336, "gemma4-e2b": 272, "gpt-oss": 272}
QUICK = "gemma2", "gemma3", "mistral"


def save_windowed(folder, name):
    return save_variant(folder, name, **CHANGES[name])
