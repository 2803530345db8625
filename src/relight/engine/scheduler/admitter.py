"""Keeps the sequences that wait, and decides which of them starts next."""

import math
from collections import deque

from relight.core.record import BATCH_PRIORITY
from relight.engine.kv.manager import Hit, KVCacheManager
from relight.engine.scheduler.adapter_slots import AdapterSlots
from relight.engine.scheduler.aging import Aging
from relight.engine.scheduler.interfaces import KVConnector
from relight.engine.scheduler.overtaking import MAX_SKIPS, Overtaking
from relight.engine.scheduler.pending_prefixes import PendingPrefixes
from relight.engine.scheduler.queue import Queue
from relight.engine.scheduler.sequence import Sequence


class Admitter:
    """A sequence waits in the queue, for a long prefill, for a pending prefix or for a slot, or is to resume."""

    def __init__(self, cache: KVCacheManager, connector: KVConnector, aging: Aging | None, max_loras: int) -> None:
        self.queue = Queue()
        self.overtaking = Overtaking(self.queue)
        self.pending_prefixes = PendingPrefixes()
        self.adapter_slots = AdapterSlots(max_loras, self.queue, aging)
        self.is_crowded = False  # whether the first waiting sequence last found no room
        self._cache, self._connector, self._aging = cache, connector, aging
        self._resuming: deque[Sequence] = deque()  # new ones with output, which may have run on an earlier engine

    @property
    def num_deferred(self) -> int:
        """How many sequences wait for a pending prefix or an adapter's slot, rather than for room."""
        return self.pending_prefixes.num_waiters + self.adapter_slots.num_waiters

    def enter(self, sequence: Sequence) -> None:
        """Take in a sequence that is new to this engine."""
        self.adapter_slots.note_arrival(sequence)
        if sequence.kv.has_output and not sequence.is_split:
            self._resuming.append(sequence)
        else:
            self.enqueue(sequence)

    def enqueue(self, sequence: Sequence) -> None:
        if self._aging:
            self._aging.note_waiting(sequence)
        self.queue.push(sequence)

    def request_waits(self) -> bool:
        """Say whether any sequence in the queue is not a batch's line."""
        first = self.queue.first()
        return first is not None and first.priority < BATCH_PRIORITY

    def raise_overdue(self) -> None:
        if self._aging:
            self._aging.raise_overdue(self.queue)

    def find_hit(self, sequence: Sequence) -> Hit:
        return self._cache.find(sequence.kv, sequence.num_reusable, can_pull=self._connector.can_pull(sequence))

    def place_next(self, free_rows: list[int], max_tokens: float, max_priority: int) -> tuple[Sequence, Hit] | None:
        """Give the first waiting sequence its blocks and the last of `free_rows`, if the cache has room for it.

        Those that have more than `max_tokens` to compute are set aside.
        """
        if free_rows and self._resuming:
            resumed = self._resume_next(free_rows[-1])
            if resumed or self._resuming:
                return resumed
        # Once enough sequences wait for a pending prefix to fill the batch, the rest need no lookup yet.
        max_skips = MAX_SKIPS if max_tokens < math.inf else len(free_rows)
        num_skips = 0
        while free_rows and (sequence := self.queue.first()):
            if num_skips == max_skips or sequence.priority > max_priority or not self.overtaking.allows(sequence):
                return None
            if not self.adapter_slots.allows(sequence):
                self.adapter_slots.set_aside(sequence)
                continue
            if self.adapter_slots.needs_second_load(sequence):
                self.adapter_slots.postpone(sequence)
                continue
            if self._cache.still_refuses(sequence.kv):
                break
            if sequence.num_to_compute > max_tokens:
                self.overtaking.set_aside(sequence)
                num_skips += 1
                continue
            hit = self.find_hit(sequence)
            if self.pending_prefixes.wait_for_owner(sequence, hit):
                self.queue.pop(sequence)
                num_skips += 1
                continue
            sequence.num_to_compute = len(sequence.tokens) - hit.position
            if sequence.num_to_compute > max_tokens:
                continue
            if hit.position > hit.num_cached and not self._connector.has_room:
                return None
            if not self._cache.place(sequence.kv, hit, free_rows[-1]):
                break
            self.queue.pop(sequence)
            return sequence, hit
        self.is_crowded = self.queue.first() is not None
        return None

    def note_start(self, sequence: Sequence, hit: Hit) -> None:
        if self._aging:
            self._aging.note_start()
        self.queue.count_running(sequence.call, +1)
        self.pending_prefixes.promise(sequence, hit)
        self.adapter_slots.note_start(sequence)

    def note_stop(self, sequence: Sequence) -> None:
        for waiter in self.pending_prefixes.dismiss(sequence):
            self.queue.push(waiter)
        self.queue.count_running(sequence.call, -1)
        self.adapter_slots.note_stop(sequence)

    def note_end(self, sequence: Sequence) -> None:
        self.queue.refresh(sequence.call)
        self.adapter_slots.note_end(sequence)

    def wake_waiters(self, owner: Sequence, end: int) -> None:
        """Queue the sequences that need no more of a pending prefix than the `end` tokens that are now computed."""
        if end == len(owner.tokens):
            self._cache.publish_tail(owner.kv, end - 1)
            waiters = self.pending_prefixes.dismiss(owner)
        else:
            waiters = self.pending_prefixes.release(owner, end // self._cache.config.block_size)
        for waiter in waiters:
            self.queue.push(waiter)

    def _resume_next(self, row: int) -> tuple[Sequence, Hit] | None:
        """Place a sequence whose blocks an earlier engine has left, ahead of the queue, which would evict them.

        One whose adapter has to be loaded in the next step stays first, and so keeps the queue waiting too.
        """
        while self._resuming and not self.adapter_slots.needs_second_load(self._resuming[0]):
            sequence = self._resuming.popleft()
            if sequence.done:
                continue
            hit = self._cache.find(sequence.kv, sequence.num_reusable)
            is_cached = 0 < hit.position >= len(sequence.tokens) - 2 * self._cache.config.block_size
            if is_cached and self.adapter_slots.allows(sequence) and self._cache.place(sequence.kv, hit, row):
                return sequence, hit
            self.enqueue(sequence)
        return None
