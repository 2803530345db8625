"""A cache as rows of 64-bit words, each with one head's keys or values in one block of one layer.

Two layouts differ only in how they number their rows. A row's *seal* is the sum of its words and of a tag from its
block's key. So a copy that matches its seal is whole and is the KV of those very tokens, whenever it was read.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from relight.core.handover import SenderRank
from relight.core.shard import Shard
from relight.engine.copies import upload

PIECE_BYTES = 32 * 2**20  # rows are summed and copied this much at a time

Numbers = NDArray[np.int64]


@dataclass(frozen=True)
class Part:
    """Some heads of some layers."""

    layers: range
    kv_heads: range

    @classmethod
    def of(cls, rank: Shard | SenderRank) -> "Part":
        if isinstance(rank, Shard):
            return cls(rank.layers, rank.kv_heads(rank.spec.layers[0]))
        return cls(range(*rank.layers), range(*rank.kv_heads))

    def __and__(self, other: "Part") -> "Part":
        return Part(_overlap(self.layers, other.layers), _overlap(self.kv_heads, other.kv_heads))

    def __len__(self) -> int:
        """Its rows in one block."""
        return 2 * len(self.layers) * len(self.kv_heads)

    def rows(self, within: "Part", num_blocks: int, blocks: list[int]) -> Numbers:
        """Block by block, in a cache that holds the part `within`."""
        halves = np.arange(2 * len(self.layers)) + 2 * (self.layers.start - within.layers.start)
        heads, width = np.arange(len(self.kv_heads)) + self.kv_heads.start - within.kv_heads.start, len(within.kv_heads)
        first_block = (halves[:, None] * num_blocks * width + heads).ravel()
        return (np.array(blocks, np.int64)[:, None] * width + first_block).ravel()

    def tags(self, keys: list[bytes]) -> Numbers:
        """In the same order."""
        return np.frombuffer(b"".join(key[:8] for key in keys), np.int64).repeat(len(self))


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def as_rows(cache: Tensor) -> Tensor:
    return cache.flatten(4).flatten(0, 3).view(torch.int64)


def checksums_of(words: Tensor, tags: Tensor) -> Tensor:
    return words.sum(1) + tags


def pieces(num_rows: int, row_bytes: int) -> Iterator[slice]:
    each = max(PIECE_BYTES // row_bytes, 1)
    return (slice(first, first + each) for first in range(0, num_rows, each))


def send(device: torch.device, *arrays: Numbers) -> list[Tensor]:
    return [each.view(torch.int64) for each in upload(device, *(array.view(np.int32) for array in arrays))]
