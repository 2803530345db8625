"""Lets `n` samples, or requests with the same system prompt, compute what they share once."""

import itertools
from typing import NamedTuple

from relight.engine.scheduler.sequence import Sequence


class Waiter(NamedTuple):
    sequence: Sequence
    num_blocks: int  # of its first ones, that it has in common with the sequence that it waits for


class Promise(NamedTuple):
    keys: list[bytes]
    waiters: list[Waiter]


class PendingPrefixes:
    """Knows which blocks the running sequences are about to compute.

    A waiting sequence that lacks such a block leaves the queue until its *owner* has computed what they share.
    """

    def __init__(self) -> None:
        self._owners: dict[bytes, Sequence] = {}
        self._promises: dict[Sequence, Promise] = {}

    def __contains__(self, owner: Sequence) -> bool:
        return owner in self._promises

    def promise(self, owner: Sequence, keys: list[bytes]) -> None:
        """Note that a sequence which has just been placed will compute the blocks of these keys."""
        if unowned := [key for key in keys if key not in self._owners]:
            self._owners.update(dict.fromkeys(unowned, owner))
            self._promises[owner] = Promise(unowned, [])

    def wait_for_owner(self, sequence: Sequence, keys: list[bytes], num_found: int) -> bool:
        """Make a sequence wait if the block of `keys[num_found]`, the first that it lacks, is promised."""
        owner = self._owners.get(keys[num_found]) if num_found < len(keys) else None
        if owner is None or owner.kv.num_committed >= (num_found + 1) * owner.kv.block_size:
            return False  # If the owner is past that block, a window has left it behind, and it has been evicted.
        promised = list(itertools.takewhile(lambda key: self._owners.get(key) is owner, keys[num_found:]))
        num_shared = num_found + len(promised)
        self._promises[owner].waiters.append(Waiter(sequence, num_shared))
        owner.kv.resume_points.add(num_shared * owner.kv.block_size)
        return True

    def release(self, owner: Sequence, num_blocks: int) -> list[Sequence]:
        """Remove and return the waiters that need no more than the owner's first `num_blocks`."""
        keys, waiters = self._promises[owner]
        self._promises[owner] = Promise(keys, [each for each in waiters if each.num_blocks > num_blocks])
        return [each.sequence for each in waiters if each.num_blocks <= num_blocks]

    def dismiss(self, owner: Sequence) -> list[Sequence]:
        """Withdraw an owner's promise, and return its waiters, which have to join the queue again."""
        keys, waiters = self._promises.pop(owner, Promise([], []))
        for key in keys:
            del self._owners[key]
        return [each.sequence for each in waiters]
