"""Where each sequence's KV lies. A block is sought by its key: on the device, on the host, and in another engine."""

import math
from typing import NamedTuple

from relight.core.handover import Offer
from relight.engine.kv.host_tier import HostTier
from relight.engine.kv.pool import BlockPool
from relight.engine.kv_transfer.connector import Leases, Pulls
from relight.engine.scheduler.sequence import Sequence
from relight.engine.step import Copy, Step


class Found(NamedTuple):
    """What there is of a waiting sequence's KV."""

    blocks: list[int]  # its first ones, on the device
    missing: list[bytes]  # the keys of all others
    slots: list[int]  # of the host tier, for the first of those
    offer: Offer | None  # of another engine, for the rest


class Cache:
    """Whatever is in no tier is computed again, so a miss is never an error."""

    def __init__(self, num_blocks: int, block_size: int, step_tokens: int) -> None:
        self.block_size = block_size
        self.pool = BlockPool(num_blocks)
        self.host = HostTier(self.pool, math.ceil(step_tokens / block_size))
        self.leases, self.pulls = Leases(self.pool), Pulls(block_size)
        self._copies: list[Copy] = []  # for the next step
        self._refused: tuple[Sequence | None, int] = None, 0  # with the free blocks that it needed

    def expire(self) -> None:
        self.leases.expire()
        self.pulls.expire()

    def still_refuses(self, sequence: Sequence) -> bool:
        """A lookup takes time in proportion to the prompt, so a sequence that found no room is not looked up again
        until it has the free blocks that it needed, or another sequence has started.
        """
        return sequence is self._refused[0] and self.pool.num_free < self._refused[1]

    def find(self, sequence: Sequence) -> Found:
        keys = sequence.keys(sequence.num_reusable)
        blocks = self.pool.find(keys)
        slots = self.host.pool.find(missing := keys[len(blocks) :])
        return Found(blocks, missing, slots, sequence.offer if len(slots) < len(missing) else None)

    def num_to_compute(self, sequence: Sequence, found: Found) -> int:
        """Count the known tokens of a waiting sequence whose KV is in no tier and in no other engine."""
        num_found = (len(found.blocks) + len(found.slots)) * self.block_size
        return len(sequence.tokens) - (sequence.num_reusable if found.offer else min(num_found, sequence.num_reusable))

    def place(self, sequence: Sequence, found: Found, step: Step) -> bool:
        """Give it blocks for all of its known tokens, or none. What was found is shared, or copied into them."""
        size = self.block_size
        num_cached = min((len(found.blocks) + len(found.slots)) * size, sequence.num_reusable)
        shared = found.blocks[: num_cached // size]
        num_new = math.ceil(len(sequence.tokens) / size) - len(shared)
        if not (blocks := self.host.acquire(shared, num_new, found.slots, self._copies)):
            self._refused = sequence, self.pool.cost(shared, num_new)
            return False
        self._refused = None, 0
        fill, (last, rest) = self.pool.draft_fill, divmod(num_cached, size)
        if len(shared) < len(found.blocks):  # the last block is partly filled, and a shared block is never written
            self._copies.append(Copy("clone", found.blocks[-1], blocks[last]))
            fill[blocks[last]] = fill[found.blocks[-1]]
        fill[blocks[last]] = min(fill[blocks[last]], rest)  # what follows there is another sequence's
        sequence.blocks = blocks
        sequence.num_computed = len(shared) * size  # a copy counts once its step has succeeded
        sequence.num_scheduled = num_cached
        if found.offer:
            step.pulls.append(self.pulls.start(sequence, found.offer, found.missing[len(found.slots) :]))
        return True

    def grow(self, sequence: Sequence, num_tokens: int, step: Step) -> int:
        """Take blocks for `num_tokens`, as far as there are free ones. Returns how many tokens it then has room for."""
        while (room := len(sequence.blocks) * self.block_size) < num_tokens:
            if not (new := self.host.acquire([], 1, [], self._copies)):
                break
            step.new_blocks.append((sequence.row, len(sequence.blocks), new[0]))
            sequence.blocks += new
        return room

    def order(self, step: Step) -> None:
        """Give a step, whose chunks are settled, what has to be done to the blocks before it computes."""
        self.host.order_copies(step, self._copies, self.block_size)
        step.dropped, self.pulls.dropped, self._copies = self.pulls.dropped, [], []

    def undo(self, step: Step) -> None:
        self.host.undo(step)
        self.pulls.dropped += step.dropped

    def commit(self, sequence: Sequence, end: int) -> None:
        """A step has computed `tokens[:end]`, so the blocks that it filled may be found."""
        size = self.block_size
        for index in range(sequence.num_computed // size, end // size):
            self.pool.publish(sequence.key((index + 1) * size), sequence.blocks[index])
        sequence.num_computed = end

    def publish_tail(self, sequence: Sequence, end: int) -> None:
        """Let a sequence with the same tokens find the partly filled block in which `tokens[:end]` end."""
        if end % self.block_size:
            self.pool.publish(sequence.key(end), sequence.blocks[end // self.block_size])

    def offer(self, sequence: Sequence) -> Offer:
        """To another engine. What has to be computed anew is not worth offering."""
        useful = len(sequence.tokens) <= sequence.retunes_after
        return self.leases.grant(sequence.id, sequence.blocks if useful else [])

    def release(self, sequence: Sequence) -> None:
        self.pulls.drop(sequence)
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        sequence.num_computed = sequence.num_scheduled = sequence.draft_blocks = 0
