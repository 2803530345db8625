"""Lets `n` samples, or requests with the same system prompt, compute what they share once."""

import itertools
from typing import NamedTuple

from relight.engine.scheduler.sequence import Sequence


class WaitingSequence(NamedTuple):
    sequence: Sequence
    num_blocks: int  # of its first ones, that it has in common with its leader


class PendingPrefixes:
    """A sequence that lacks a block which a running one is about to compute *follows* that one: it leaves the queue
    until its leader has computed what they share.
    """

    def __init__(self) -> None:
        self._by_key: dict[bytes, Sequence] = {}
        self._promises: dict[Sequence, tuple[list[bytes], list[WaitingSequence]]] = {}  # keys and followers

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._promises

    def promise(self, leader: Sequence, keys: list[bytes]) -> None:
        if keys := [key for key in keys if key not in self._by_key]:
            self._by_key.update(dict.fromkeys(keys, leader))
            self._promises[leader] = (keys, [])

    def follow(self, sequence: Sequence, num_found: int, missing: list[bytes]) -> bool:
        """Make a sequence a follower, if the first block that it lacks is promised. It has `num_found` before that."""
        leader = self._by_key.get(missing[0]) if missing else None
        if leader is None:
            return False
        promised = list(itertools.takewhile(lambda key: self._by_key.get(key) is leader, missing))
        self._promises[leader][1].append(WaitingSequence(sequence, num_found + len(promised)))
        return True

    def release(self, leader: Sequence, num_blocks: int) -> list[Sequence]:
        """Remove and return the followers that need no more than the leader's first `num_blocks`."""
        keys, followers = self._promises[leader]
        self._promises[leader] = keys, [each for each in followers if each.num_blocks > num_blocks]
        return [each.sequence for each in followers if each.num_blocks <= num_blocks]

    def dismiss(self, leader: Sequence) -> list[Sequence]:
        """Returns its followers, which have to wait in the queue again."""
        keys, followers = self._promises.pop(leader, ([], []))
        for key in keys:
            del self._by_key[key]
        return [each.sequence for each in followers]
