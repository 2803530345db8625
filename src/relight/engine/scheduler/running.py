"""The sequences that have a row and blocks: how they start and stop, and which of them give way to waiting ones."""

import bisect
import itertools
import time

from relight.core.record import BATCH_PRIORITY
from relight.engine.kv.manager import Hit, KVCacheManager
from relight.engine.scheduler.admitter import Admitter
from relight.engine.scheduler.interfaces import KVConnector
from relight.engine.scheduler.sequence import Sequence
from relight.engine.step import Admission, Step


class Running:
    """Sequences come from the `admitter`, and go back to it when they are preempted."""

    def __init__(self, cache: KVCacheManager, admitter: Admitter, connector: KVConnector, num_rows: int) -> None:
        self.sequences: list[Sequence] = []  # the most urgent first, and among equals the oldest
        self.by_placement: dict[int, Sequence] = {}
        self.free_rows = list(reversed(range(num_rows)))
        self.num_preemptions = 0
        self.num_recomputed_tokens = 0
        self._cache, self._admitter, self._connector = cache, admitter, connector
        self._placements = itertools.count(1)

    def start(self, sequence: Sequence, hit: Hit, step: Step) -> None:
        """Add a sequence, which has just been given its blocks, to the running ones."""
        if sequence.num_cached is None:
            sequence.num_cached, sequence.started = min(hit.num_cached, sequence.prompt_len), time.time()
            num_on_device = hit.num_on_device * self._cache.config.block_size
            sequence.num_cached_on_host = max(sequence.num_cached - num_on_device, 0)
        if sequence.kv.has_output:
            self.num_recomputed_tokens += len(sequence.tokens) - 1 - hit.position
        sequence.placement = next(self._placements)
        sequence.num_scheduled, sequence.num_to_compute = hit.position, 0
        self.by_placement[sequence.placement] = sequence
        bisect.insort(self.sequences, sequence, key=lambda each: each.priority)
        self._admitter.note_start(sequence, hit)
        history = sequence.tokens.copy() if sequence.needs_history else []
        sequence.num_history_sent = len(history)
        row = self.free_rows.pop()
        step.admitted.append(Admission(row, sequence.sampling, sequence.seed, sequence.prompt_len, history))
        if hit.position > hit.num_cached:
            self._connector.start_pull(sequence, hit)

    def preempt(self, sequence: Sequence) -> None:
        self.send_back(sequence)
        self.num_preemptions += 1
        sequence.num_preemptions += 1

    def send_back(self, sequence: Sequence) -> None:
        """Make a sequence wait again. Whatever of its KV is still cached when its turn comes is found again."""
        self._cache.expect_back(sequence.kv)
        self.stop(sequence)
        self._admitter.enqueue(sequence)

    def stop(self, sequence: Sequence) -> None:
        """Take a running sequence's row and blocks away, which voids its chunks in the steps in flight.

        Such a step may still write to them. That is harmless: it writes past what is published, and the device runs it
        before any step that reuses them.
        """
        self._admitter.note_stop(sequence)
        self.sequences.remove(sequence)
        del self.by_placement[sequence.placement]
        self.free_rows.append(sequence.kv.row)
        self._connector.release(sequence)
        self._cache.release(sequence.kv)
        sequence.placement = sequence.num_scheduled = sequence.num_pending = sequence.num_unverified = 0

    def make_way(self, budget: int) -> None:
        """Preempt the sequences that have to give way to waiting ones, before a step of `budget` tokens is built."""
        for line in self._admitter.adapter_slots.lines_in_the_way():
            self.preempt(line)
        self._admitter.raise_overdue()
        if self._admitter.request_waits() and self._batch_line_runs():
            self._evict_batch_lines(budget)
        elif self._admitter.is_crowded:
            self._share_the_batch()

    def _batch_line_runs(self) -> bool:
        return bool(self.sequences) and self.sequences[-1].priority >= BATCH_PRIORITY

    def _evict_batch_lines(self, budget: int) -> None:
        """Free the rows and the pages that this step needs for its decodes, and for the requests that it can start."""
        num_growing = sum(each.num_scheduled >= each.kv.capacity for each in self.sequences)
        num_pages, num_tokens = num_growing * self._cache.config.pages_per_block, 0
        for num_rows, sequence in enumerate(self._admitter.queue.ahead_of(BATCH_PRIORITY), 1):
            hit = self._admitter.find_hit(sequence)
            num_pages += self._cache.pages_to_place(hit)
            num_tokens += len(sequence.tokens) - hit.position
            while self._batch_line_runs() and (len(self.free_rows) < num_rows or self._cache.pool.num_free < num_pages):
                self.preempt(self.sequences[-1])
            if num_tokens >= budget or not self._batch_line_runs():
                return

    def _share_the_batch(self) -> None:
        """Make room for the first waiting sequence, if another call has far more than its call has."""
        first = self._admitter.queue.first()
        if first and (call := self._admitter.queue.greediest_call(first)) is not None:
            last = next(sequence for sequence in reversed(self.sequences) if sequence.call == call)
            if last.priority >= first.priority:
                self.preempt(last)
