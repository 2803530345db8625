"""Where a step's tokens are, in its batch and in the cache."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class KVCache(NamedTuple):
    """One layer's cache. A slot that was not written may hold anything, NaN included."""

    keys: Tensor  # [blocks, kv_heads, block_size, head_dim], of the model's type or in 8-bit floats
    values: Tensor  # the same


@dataclass(frozen=True, eq=False)
class AttentionMetadata:
    """A step's sequences lie end to end in one batch of tokens. The decodes, which have few tokens, come first."""

    block_table: Tensor  # [rows, most blocks in a sequence], int32; block 0 is for scratch
    plan: Tensor  # what `plan_attention` made of the sequences, for the `attention` of the same module
    num_decodes: int  # the tokens of all decodes; the kernels take any bound that is short of a mixed step's tokens
