"""The hand-over's books: the blocks that a prefill engine has offered, and those that a decode engine waits for."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from relight.core.clock import RunningClock
from relight.core.handover import Arrival, KVSource, Offer
from relight.engine.kv.pool import BlockPool
from relight.engine.scheduler.sequence import Sequence
from relight.engine.step import Pull

MAX_PULLED_TOKENS = 16384  # at a time, so that behind a slow link sequences wait in the queue and do not time out
# Of the clock, before a time limit can run out. The engine reads it in every turn of its loop, so after a pause, as by
# Ctrl-Z, the front and the other engines get a few more turns in which to answer.
MIN_READINGS = 3


class Leases:
    """Offered blocks stay held until the front ends their lease or stops renewing it. So new prompts have to wait."""

    def __init__(self, pool: BlockPool, clock: Callable[[], float] = time.monotonic) -> None:
        self.source = KVSource()
        self.period = math.inf
        self._pool = pool
        self._clock = RunningClock(clock=clock)
        self._leases: dict[int, tuple[list[int], float]] = {}  # by record id: blocks, and expiry; the earliest first

    def __len__(self) -> int:
        return len(self._leases)

    def grant(self, record_id: int, blocks: list[int]) -> Offer:
        self._pool.acquire(blocks, 0)
        self._leases[record_id] = blocks, self._now() + self.period
        return Offer(self.source, blocks)

    def renew(self, record_id: int) -> None:
        if lease := self._leases.pop(record_id, None):
            self._leases[record_id] = lease[0], self._now() + self.period

    def end(self, record_id: int) -> None:
        if lease := self._leases.pop(record_id, None):
            self._pool.release(lease[0])

    def expire(self) -> None:
        now = self._now()
        while self._leases and self._leases[first := next(iter(self._leases))][1] < now:
            self.end(first)

    def _now(self) -> float:
        self._clock.max_gap = self.period / MIN_READINGS
        return self._clock.now()


@dataclass
class _Awaited:
    sequence: Sequence
    num_tokens: int
    deadline: float
    num_ranks: int  # that have yet to answer


class Pulls:
    """A sequence has its row and its blocks, and sits steps out while they are filled. If that fails, it computes them.

    A pull that ends in any way but success is *dropped* by the next step, before anything else may use its blocks.
    """

    def __init__(self, block_size: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.num_ranks = 1
        self.timeout = math.inf
        self.dropped: list[int] = []
        self._block_size = block_size
        self._clock = RunningClock(clock=clock)
        self._awaited: dict[int, _Awaited] = {}  # by id, oldest first
        self._last_id = 0

    def __len__(self) -> int:
        return len(self._awaited)

    @property
    def has_room(self) -> bool:
        return sum(each.num_tokens for each in self._awaited.values()) < MAX_PULLED_TOKENS

    def start(self, sequence: Sequence, offer: Offer, keys: list[bytes]) -> Pull:
        """For a sequence that has just been placed, and lacks the blocks of these `keys`."""
        first = sequence.num_scheduled // self._block_size
        sequence.pull = self._last_id = self._last_id + 1
        num_tokens = sequence.num_reusable - sequence.num_scheduled
        deadline = self._now() + self.timeout
        self._awaited[sequence.pull] = _Awaited(sequence, num_tokens, deadline, self.num_ranks)
        return Pull(sequence.pull, offer.source, keys, offer.blocks[first:], sequence.blocks[first:][: len(keys)])

    def note(self, pull_id: int, error: str | None = None) -> None:
        """One rank has made its part of the copy, or has given up."""
        if not (awaited := self._awaited.get(pull_id)):
            return
        awaited.num_ranks -= 1
        sequence = awaited.sequence
        if error:
            self.drop(sequence)
            sequence.offer = None
        elif awaited.num_ranks:
            return
        else:
            del self._awaited[pull_id]
            sequence.pull = 0
            sequence.num_scheduled += awaited.num_tokens
        sequence.arrival = Arrival(time.time(), awaited.num_tokens, error)

    def drop(self, sequence: Sequence) -> None:
        if self._awaited.pop(sequence.pull, None):
            self.dropped.append(sequence.pull)
            sequence.pull = 0

    def expire(self) -> None:
        now = self._now()
        while self._awaited and self._awaited[first := next(iter(self._awaited))].deadline < now:
            self.note(first, f"the copy did not arrive in {self.timeout:.3g} s")

    def _now(self) -> float:
        self._clock.max_gap = self.timeout / MIN_READINGS
        return self._clock.now()
