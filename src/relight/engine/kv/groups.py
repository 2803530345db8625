"""Cache groups: the layers that have one kind of cache, and so share a list of blocks in each sequence."""

import bisect
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from relight.engine.kv.policies import CachePolicy


class CacheGroup(NamedTuple):
    policy: CachePolicy
    pages_per_block: int = 1


class CacheConfig:
    """All that the scheduler knows of a model's cache. It is the same on every rank.

    The runner has a block table for each page of a group's block. The tables are numbered group by group.
    """

    def __init__(self, block_size: int, groups: Iterable[CacheGroup]) -> None:
        self.block_size = block_size
        self.groups = tuple(groups)
        *self.first_tables, total = itertools.accumulate((group.pages_per_block for group in self.groups), initial=0)
        self.pages_per_block = total  # in all groups together, which is also the number of block tables

    def as_tokens(self, num_pages: int) -> int:
        """Convert pages into the tokens that they would hold in every layer, rounded up to whole blocks."""
        return -(-num_pages // self.pages_per_block) * self.block_size

    def peak_pages(self, length: int) -> int:
        """Return how many pages must be there for one sequence to reach `length` tokens."""
        return sum(group.policy.peak_blocks(length) * group.pages_per_block for group in self.groups)

    def longest_sequence(self, num_pages: int, max_length: int) -> int:
        """Return the greatest length, up to `max_length`, that a sequence can reach in a cache of `num_pages`."""
        return bisect.bisect_right(range(1, max_length + 1), num_pages, key=self.peak_pages)
