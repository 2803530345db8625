"""The scheduler's side of the hand-over: the blocks that this engine has offered, and those that it waits for."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from relight.core.clock import RunningClock
from relight.core.handover import Arrival, KVSource, Offer
from relight.core.messages import Progress
from relight.engine.kv.manager import Hit, KVCacheManager
from relight.engine.kv.pool import Block
from relight.engine.scheduler.interfaces import KVConnector
from relight.engine.scheduler.sequence import Sequence
from relight.engine.step import Chunk, KeyedBlock, Pull, Step

MAX_PULLED_TOKENS = 16384  # at a time, so that behind a slow link sequences wait in the queue and do not time out
# Of the clock, before a time limit can run out. The engine reads it in every turn of its loop, so after a pause, as by
# Ctrl-Z, the front and the other engines get a few more turns in which to answer.
MIN_READINGS = 3

Outcome = tuple[int, str | None]  # of one rank's part in a pull: the pull's id, and why it failed


class Lease(NamedTuple):
    blocks: list[tuple[int, Block]]  # each after its index
    expiry: float


@dataclass
class AwaitedPull:
    sequence: Sequence
    num_tokens: int
    deadline: float
    num_ranks: int  # that have yet to answer


class HandOverConnector(KVConnector):
    """Offered blocks stay held until the front ends their lease or stops renewing it, so new prompts have to wait.

    A sequence whose KV is being pulled has its row and its blocks, and sits steps out. If the pull fails, it is placed
    again without its offer. A pull that ends in any way but success is *dropped* by the next step, before anything else
    may use its blocks. The groups that lag take no part.
    """

    def __init__(
        self,
        cache: KVCacheManager,
        *,
        source: KVSource | None = None,  # where others find what this engine offers
        outcomes: Iterable[Outcome] = (),  # each pass over it yields those that are new
        num_ranks: int = 1,
        lease_period: float = math.inf,
        pull_timeout: float = math.inf,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._cache = cache
        self._block_size = cache.config.block_size
        self._source, self._outcomes, self._num_ranks = source or KVSource(), outcomes, num_ranks
        self._lease_period, self._pull_timeout = lease_period, pull_timeout
        self._lease_clock = RunningClock(lease_period / MIN_READINGS, clock)
        self._pull_clock = RunningClock(pull_timeout / MIN_READINGS, clock)
        self._leases: dict[int, Lease] = {}  # by record id; the earliest expiry first
        self._awaited: dict[int, AwaitedPull] = {}  # by its sequence's placement, which is its id; the oldest first
        self._failed: list[Sequence] = []  # since the last poll
        self._arrivals: WeakKeyDictionary[Sequence, Arrival] = WeakKeyDictionary()  # until the front has been told
        self._new_pulls: list[Pull] = []  # for the next step
        self._dropped_pulls: list[int] = []  # for the next step
        self._offered: dict[KeyedBlock, None] = {}  # for the next step

    @property
    def busy(self) -> bool:
        return bool(self._leases or self._awaited)

    @property
    def has_room(self) -> bool:
        return sum(each.num_tokens for each in self._awaited.values()) < MAX_PULLED_TOKENS

    def poll(self) -> list[Sequence]:
        for outcome in self._outcomes:
            self.note_outcome(*outcome)
        now = self._lease_clock.now()
        while self._leases and next(iter(self._leases.values())).expiry < now:
            self.end_lease(next(iter(self._leases)))
        now = self._pull_clock.now()
        while self._awaited and next(iter(self._awaited.values())).deadline < now:
            self.note_outcome(next(iter(self._awaited)), f"the copy did not arrive in {self._pull_timeout:.3g} s")
        failed, self._failed = self._failed, []
        return failed

    def can_pull(self, sequence: Sequence) -> bool:
        if sequence.offer is None:
            return False
        needed = self._cache.config.count_blocks_to_resume(sequence.num_reusable)
        return needed == [len(blocks) for blocks in sequence.offer.blocks]

    def start_pull(self, sequence: Sequence, hit: Hit) -> None:
        assert sequence.offer, "only a sequence with an offer can pull"
        origins, targets, first_missing = [], [], len(hit.keys)
        needed = self._cache.blocks_to_resume(sequence.kv, hit.position)
        for group in zip(needed, self._cache.list_found(hit), sequence.offer.blocks, strict=True):
            for (index, block, key), found, offered in zip(*group, strict=True):
                if found is None:
                    origins.append(KeyedBlock(block.group, offered, key))
                    targets.append(KeyedBlock(block.group, block.pages, key))
                    first_missing = min(first_missing, index)
        num_tokens = hit.position - first_missing * self._block_size
        deadline = self._pull_clock.now() + self._pull_timeout
        self._awaited[sequence.placement] = AwaitedPull(sequence, num_tokens, deadline, self._num_ranks)
        self._new_pulls.append(Pull(sequence.placement, sequence.offer.source, origins, targets))
        sequence.awaits_kv = True

    def note_outcome(self, pull_id: int, error: str | None = None) -> None:
        """Take note that one rank has made its part of a copy, or has given up."""
        awaited = self._awaited.get(pull_id)
        if awaited is None:
            return
        awaited.num_ranks -= 1
        if awaited.num_ranks and not error:
            return
        del self._awaited[pull_id]
        sequence = awaited.sequence
        self._arrivals[sequence] = Arrival(time.time(), awaited.num_tokens, error)
        if error:
            self._dropped_pulls.append(pull_id)
            self._failed.append(sequence)
            sequence.offer = None
        else:
            sequence.awaits_kv = False

    def note_chunk(self, sequence: Sequence, chunk: Chunk) -> None:
        if sequence.hands_over and chunk.samples and chunk.end + 1 < sequence.max_len:
            for group in self._cache.blocks_to_resume(sequence.kv, chunk.end):
                self._offered.update((KeyedBlock(block.group, block.pages, key), None) for _, block, key in group)

    def note_token(self, sequence: Sequence, progress: Progress) -> None:
        progress.arrival, sequence.offer = self._arrivals.pop(sequence, None), None
        sequence.is_split = sequence.hands_over
        if sequence.hands_over and not progress.finish:
            progress.offer = self._grant_lease(sequence)

    def release(self, sequence: Sequence) -> None:
        if not sequence.awaits_kv:
            return
        sequence.awaits_kv = False
        if self._awaited.pop(sequence.placement, None):
            self._dropped_pulls.append(sequence.placement)
        if sequence in self._failed:
            self._failed.remove(sequence)

    def renew_lease(self, record_id: int) -> None:
        if lease := self._leases.pop(record_id, None):
            self._leases[record_id] = Lease(lease.blocks, self._lease_clock.now() + self._lease_period)

    def end_lease(self, record_id: int) -> None:
        if lease := self._leases.pop(record_id, None):
            self._cache.release_blocks(lease.blocks)

    def fill_step(self, step: Step) -> None:
        step.kv.pulls, self._new_pulls = self._new_pulls, []
        step.kv.dropped_pulls, self._dropped_pulls = self._dropped_pulls, []
        step.kv.offered, self._offered = list(self._offered), {}

    def undo_step(self, step: Step) -> None:
        self._dropped_pulls += step.kv.dropped_pulls

    def _grant_lease(self, sequence: Sequence) -> Offer:
        """Hold the KV of all of a sequence's tokens but the last, unless its new RoPE frequencies make it useless."""
        is_of_use = len(sequence.tokens) <= sequence.retunes_after
        by_group = self._cache.blocks_to_resume(sequence.kv, len(sequence.tokens) - 1) if is_of_use else []
        blocks = [(index, block) for group in by_group for index, block, _ in group]
        self._cache.pool.hold(block for _, block in blocks)
        self._leases[sequence.id] = Lease(blocks, self._lease_clock.now() + self._lease_period)
        return Offer(self._source, [[each.block.pages for each in group] for group in by_group])
