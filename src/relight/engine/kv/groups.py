"""Cache groups: the layers that have one kind of cache, and so share a list of blocks in each sequence."""

import bisect
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

from relight.core.model import STATE_INTERVAL
from relight.engine.kv.policies import CachePolicy


class CacheGroup(NamedTuple):
    policy: CachePolicy
    pages_per_block: int = 1


class StatePages(NamedTuple):
    """The sizes of what the recurrent layers keep. Both are 0 in a model without such layers."""

    state: int = 0
    tail: int = 0


class CacheConfig:
    """All that the scheduler knows of a model's cache. It is the same on every rank.

    The runner has a block table for each page of a group's block. The tables are numbered group by group.
    Recurrent states and their tails have the two group numbers after those of `groups`.
    """

    def __init__(self, block_size: int, groups: Iterable[CacheGroup], recurrent: StatePages | None = None) -> None:
        self.block_size = block_size
        self.span = math.gcd(block_size, STATE_INTERVAL)  # the tokens that one of a keeper's checksums covers
        self.spans_per_block = block_size // self.span
        self.groups = tuple(groups)
        *self.first_tables, total = itertools.accumulate((group.pages_per_block for group in self.groups), initial=0)
        self.pages_per_block = total  # in all groups together, which is also the number of block tables
        self.recurrent = recurrent or StatePages()
        self.state_group, self.tail_group = len(self.groups), len(self.groups) + 1
        self.group_names = [group.policy.name for group in self.groups]
        self.group_names += ["recurrent_states", "recurrent_tails"] if self.recurrent.state else []
        # To advance, a sequence reads one state and writes another. It may have to copy the block in which it resumes.
        self.pages_for_states = 2 * self.recurrent.state + self.recurrent.tail + total if self.recurrent.state else 0

    def as_tokens(self, num_pages: int) -> int:
        """Convert pages into the tokens that they would hold in every layer, rounded up to whole blocks."""
        return -(-num_pages // self.pages_per_block) * self.block_size

    def peak_pages(self, length: int) -> int:
        """Return how many pages must be there for one sequence to reach `length` tokens."""
        in_blocks = sum(group.policy.peak_blocks(length) * group.pages_per_block for group in self.groups)
        return in_blocks + self.pages_for_states

    def resume_position(self, position: int) -> int:
        """Return the last position up to `position` at which a sequence's cache can be taken up by another."""
        return position - position % STATE_INTERVAL if self.recurrent.state else position

    def count_blocks_to_resume(self, position: int) -> list[int]:
        """Count what a sequence needs to go on from `position`: blocks in each group that does not lag, and a state."""
        position = self.resume_position(position)
        end = -(-position // self.block_size)
        counts = [end - group.policy.first_needed(position) for group in self.groups if not group.policy.lags]
        return [*counts, int(position > 0)] if self.recurrent.state else counts

    def longest_sequence(self, num_pages: int, max_length: int) -> int:
        """Return the greatest length, up to `max_length`, that a sequence can reach in a cache of `num_pages`."""
        return bisect.bisect_right(range(1, max_length + 1), num_pages, key=self.peak_pages)
