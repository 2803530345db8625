"""Finds the prefixes that a step's decodes share, so that attention reads those keys once for all of them.

Sequences share what their block tables say they do, however they came by the blocks: from the cache, as samples, after
a preemption or from an earlier engine. A sequence takes all of its shared blocks when it is placed, so the search runs
only when the decodes are other ones than in the step before.
"""

import functools
import itertools
import math

import numpy as np
from numpy.typing import NDArray

from relight.engine.step import Chunk
from relight.ops.layout import SharedPrefix

MIN_SAVED_BY_PREFIX = 1024  # reads of a key, beyond those that its parent saves; one that saves fewer is left out


class PrefixFinder:
    def __init__(
        self, host_blocks: NDArray[np.int32], tables: list[int], block_size: int, min_saved: float, max_lead: int
    ) -> None:
        """A prefix must be shared in all of `tables`, and a step's prefixes must save `min_saved` reads of a key.

        A chunk that has moved back by all of its slack may still begin `max_lead` positions after a later one does.
        """
        self._host_blocks, self._tables = host_blocks, tables
        self._block_size = block_size
        self._min_saved = min_saved
        self._max_lead = max_lead
        self._listed: dict[int, tuple[int, bytes]] = {}  # by row: a placement, and its blocks when it was first seen
        self._placements: list[int] = []  # of the last search
        self._found: list[SharedPrefix] | None = None

    def find(self, decodes: list[Chunk]) -> list[SharedPrefix] | None:
        """Return the outermost prefixes, or None if they would not save enough."""
        placements = [chunk.placement for chunk in decodes]
        if placements != self._placements:
            self._placements, self._found = placements, self._search(decodes) if self._may_save(decodes) else None
        return self._found

    def _may_save(self, decodes: list[Chunk]) -> bool:
        """Rule most steps out by one block of each sequence: two must share as much as all would on average."""
        if len(decodes) < 2:
            return False
        num_blocks = math.ceil(self._min_saved / (len(decodes) - 1) / self._block_size)
        length = num_blocks * self._block_size
        rows = [chunk.row for chunk in decodes if chunk.start >= length]
        if len(rows) < 2:
            return False
        blocks = self._host_blocks[self._tables[0], :, num_blocks - 1].take(rows)
        return len(set(blocks.tolist())) < len(rows)

    def _search(self, decodes: list[Chunk]) -> list[SharedPrefix] | None:
        blocks = [self._list_blocks(chunk) for chunk in decodes]
        order = sorted(range(len(decodes)), key=blocks.__getitem__)
        counts = [_count_common(blocks[one], blocks[other]) for one, other in itertools.pairwise(order)]
        prefixes, num_saved = _nest(order, [count // len(self._tables) * self._block_size for count in counts])
        return prefixes if num_saved >= self._min_saved else None

    def _list_blocks(self, chunk: Chunk) -> bytes:
        """Return the blocks that precede this chunk and all later ones of its placement, each in every table."""
        if not chunk.placement:  # It is void or made up, and nothing tells it from the next such chunk.
            return b""
        listed = self._listed.get(chunk.row)
        if not listed or listed[0] != chunk.placement:
            num_blocks = max(chunk.start - chunk.slack - self._max_lead, 0) // self._block_size
            blocks = self._host_blocks[self._tables, chunk.row, :num_blocks]
            listed = self._listed[chunk.row] = chunk.placement, blocks.T.tobytes()
        return listed[1]


@functools.lru_cache(maxsize=2048)
def _count_common(one: bytes, other: bytes) -> int:
    """Count the int32 entries with which both lists begin. Most neighbours were neighbours in the last search too."""
    count = min(len(one), len(other)) // 4
    differing = np.flatnonzero(np.frombuffer(one, np.int32, count) != np.frombuffer(other, np.int32, count))
    return int(differing[0]) if len(differing) else count


def _nest(order: list[int], common_lens: list[int]) -> tuple[list[SharedPrefix], int]:
    """Build the prefixes of sequences that are sorted by their blocks, given what each shares with the next.

    Return the outermost ones, and how many reads of a key they all save.
    """
    path, sizes, num_saved = [SharedPrefix(0, [], [])], [0], 0  # the sequence's prefixes, and their sequences so far

    def extend_path(length: int) -> None:
        if length > path[-1].length:
            path.append(SharedPrefix(length, [], []))
            sizes.append(0)

    for sequence, common_len in zip(order, [*common_lens, 0], strict=True):
        extend_path(common_len)
        path[-1].sequences.append(sequence)
        sizes[-1] += 1
        while path[-1].length > common_len:
            prefix, size = path.pop(), sizes.pop()
            extend_path(common_len)
            parent = path[-1]
            sizes[-1] += size
            saved = (size - 1) * (prefix.length - parent.length)
            if saved >= MIN_SAVED_BY_PREFIX:
                parent.children.append(prefix)
                num_saved += saved
            else:
                parent.sequences.extend(prefix.sequences)
                parent.children.extend(prefix.children)
    return path[0].children, num_saved
