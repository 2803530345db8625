"""The layout of the KV cache, and the metadata that tells attention where a step's tokens are."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class KVCache(NamedTuple):
    """One layer's paged KV cache. A slot that was not written may hold anything, NaN included."""

    keys: Tensor  # [blocks, kv_heads, block_size, head_dim], in the model's dtype or in FP8
    values: Tensor  # [blocks, kv_heads, block_size, head_dim], in the keys' dtype


@dataclass(frozen=True, eq=False)
class AttentionMetadata:
    """Locates a step's sequences, which lie end to end in one batch of tokens with the decodes first."""

    block_table: Tensor  # [rows, max blocks per sequence], int32; block 0 is the scratch block
    plan: Tensor  # from `plan_attention`; only the `attention` of the same module can read it
    # The number of decode tokens. The kernels also take an upper bound, if it is below a mixed step's number of tokens.
    num_decodes: int
