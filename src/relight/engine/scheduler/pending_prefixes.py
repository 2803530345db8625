"""Lets `n` samples, or requests with the same system prompt, compute what they share once."""

import itertools
from collections import deque
from typing import NamedTuple

from relight.core.record import BATCH_PRIORITY
from relight.engine.kv.manager import Hit
from relight.engine.scheduler.sequence import Sequence


class Waiter(NamedTuple):
    sequence: Sequence
    num_blocks: int  # of its first ones, that it has in common with the sequence that it waits for


class Promise(NamedTuple):
    keys: deque[tuple[int, bytes]]  # those that are not yet computed, each after its index
    waiters: list[Waiter]


class PendingPrefixes:
    """Knows which blocks the running sequences are about to compute.

    A waiting sequence that lacks such a block leaves the queue until its *owner* has computed what they share.
    """

    def __init__(self) -> None:
        self._owner_of: dict[bytes, Sequence] = {}
        self._promises: dict[Sequence, Promise] = {}
        self.owners = self._promises.keys()

    @property
    def num_waiters(self) -> int:
        """How many sequences wait for an owner. One that was aborted counts until its owner has got that far."""
        return sum(len(promise.waiters) for promise in self._promises.values())

    def promise(self, owner: Sequence, hit: Hit) -> None:
        """Note that a sequence which has just been placed will compute the blocks that its hit lacks."""
        lacking = enumerate(hit.keys[hit.num_on_device :], hit.num_on_device)
        if unowned := deque((index, key) for index, key in lacking if key not in self._owner_of):
            self._owner_of.update((key, owner) for _, key in unowned)
            self._promises[owner] = Promise(unowned, [])

    def wait_for_owner(self, sequence: Sequence, hit: Hit) -> bool:
        """Make a sequence wait if the first block that it lacks is promised, or the first that no group has seen.

        The two differ where the owner's prefix is cached but cannot be resumed from, for want of a window or a state.
        A request never waits for a batch's line, whose prompt may get no turn. It takes over the promise instead.
        """
        keys, block_size = hit.keys, sequence.kv.block_size
        firsts = max(hit.num_seen // block_size, hit.num_on_device), hit.num_on_device
        first = next((index for index in firsts if index < len(keys) and keys[index] in self._owner_of), None)
        if first is None:
            return False
        owner = self._owner_of[keys[first]]
        if sequence.priority < BATCH_PRIORITY <= owner.priority:
            self._withdraw(self._promises[owner].keys)
            return False
        promised = list(itertools.takewhile(lambda key: self._owner_of.get(key) is owner, keys[first:]))
        self._promises[owner].waiters.append(Waiter(sequence, first + len(promised)))
        owner.kv.resume_points.add((first + len(promised)) * block_size)
        return True

    def release(self, owner: Sequence, num_blocks: int) -> list[Sequence]:
        """Note that an owner has computed `num_blocks`. Remove and return the waiters that need no more than those."""
        keys, waiters = self._promises[owner]
        while keys and keys[0][0] < num_blocks:
            del self._owner_of[keys.popleft()[1]]
        self._promises[owner] = Promise(keys, [each for each in waiters if each.num_blocks > num_blocks])
        return [each.sequence for each in waiters if each.num_blocks <= num_blocks]

    def dismiss(self, owner: Sequence) -> list[Sequence]:
        """Withdraw an owner's promise, and return its waiters, which have to join the queue again."""
        keys, waiters = self._promises.pop(owner, Promise(deque(), []))
        self._withdraw(keys)
        return [each.sequence for each in waiters]

    def _withdraw(self, keys: deque[tuple[int, bytes]]) -> None:
        while keys:
            del self._owner_of[keys.pop()[1]]
