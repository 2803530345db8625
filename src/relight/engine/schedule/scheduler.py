"""Decides what each step computes. It has no phases: prefill, decode and replay are all tokens not yet computed."""

import heapq
import math

from relight.core.messages import Load, Progress
from relight.core.record import Record
from relight.engine.schedule.blocks import BlockPool
from relight.engine.schedule.sequence import Sequence
from relight.engine.schedule.step import Chunk, Result, Step


class Scheduler:
    """Steps are committed in the order in which they were scheduled, and several may be in flight.

    Every sequence fits an empty cache, and the oldest running one may evict all others, so something always advances.
    """

    def __init__(self, *, num_blocks: int, block_size: int, max_num_seqs: int, max_num_batched_tokens: int) -> None:
        self.pool = BlockPool(num_blocks)
        self.block_size = block_size
        self.token_budget = max_num_batched_tokens
        self.num_preemptions = 0
        self._sequences: dict[int, Sequence] = {}
        self._waiting: list[tuple[tuple[int, int], Sequence]] = []  # a heap; aborted entries are dropped lazily
        self._running: list[Sequence] = []  # oldest first
        self._free_rows = list(reversed(range(max_num_seqs)))
        # A sequence that lacks a block which a running one is about to compute follows that leader: it leaves the
        # queue until the leader has computed its prompt. So `n` samples, or a shared system prompt, are computed once.
        self._leaders: dict[bytes, Sequence] = {}
        self._promises: dict[Sequence, tuple[list[bytes], list[Sequence]]] = {}  # a leader's keys and followers

    def __len__(self) -> int:
        return len(self._sequences)

    def load(self, peak_memory: int = 0) -> Load:
        running = len(self._running)
        held = self.pool.num_held * self.block_size
        return Load(running, len(self) - running, held, self.num_preemptions, peak_memory)

    def submit(self, record: Record) -> None:
        sequence = self._sequences[record.id] = Sequence(record, self.block_size)
        self._enqueue(sequence)

    def abort(self, sequence_id: int) -> None:
        if sequence := self._sequences.get(sequence_id):
            self._retire(sequence)

    def schedule(self) -> Step | None:
        step = Step()
        budget = self.token_budget
        preemptions = self.num_preemptions
        for sequence in self._running:  # growing may shorten the list, from its end
            count = min(sequence.num_unscheduled, budget)
            if count and self._grow(sequence, sequence.num_scheduled + count, step):
                budget -= self._assign(sequence, count, step)
        while budget and preemptions == self.num_preemptions and (admitted := self._admit_next(step)):
            budget -= self._assign(admitted, min(admitted.num_unscheduled, budget), step)
        step.chunks.sort(key=lambda chunk: chunk.end - chunk.start > 1)
        return step if step.chunks else None

    def commit(self, step: Step, results: list[Result]) -> list[Progress]:
        """Take in a step that succeeded, and return what the front must hear of it."""
        pairs = zip(step.chunks, results, strict=True)
        progress = (self._commit(chunk, result) for chunk, result in pairs if chunk.epoch == chunk.sequence.epoch)
        return [item for item in progress if item]

    def _assign(self, sequence: Sequence, count: int, step: Step) -> int:
        start = sequence.num_scheduled
        end = sequence.num_scheduled = start + count
        samples = end == len(sequence.tokens) + sequence.num_pending and end < sequence.max_len
        sequence.num_pending += samples
        step.chunks.append(Chunk(sequence, sequence.epoch, start, end, samples))
        return count

    def _grow(self, sequence: Sequence, num_tokens: int, step: Step) -> bool:
        """Give a running sequence room for `num_tokens`, at the cost of the newest ones: itself, in the end."""
        while len(sequence.blocks) * self.block_size < num_tokens:
            if new := self.pool.acquire([], 1):
                step.new_blocks.append((sequence.row, len(sequence.blocks), new[0]))
                sequence.blocks += new
                continue
            newest = self._running[-1]
            self._preempt(newest)
            if newest is sequence:
                return False
        return True

    def _admit_next(self, step: Step) -> Sequence | None:
        """Start the first waiting sequence, if there is room for all of its known tokens."""
        while self._waiting and self._free_rows:
            _, sequence = self._waiting[0]
            if sequence.done:
                heapq.heappop(self._waiting)
                continue
            keys = sequence.reusable_keys()
            found = self.pool.find(keys)
            missing = keys[len(found) :]
            if missing and (leader := self._leaders.get(missing[0])):
                self._promises[leader][1].append(heapq.heappop(self._waiting)[1])
                continue
            if not self._place(sequence, found, step):
                return None
            heapq.heappop(self._waiting)
            self._promise(sequence, missing)
            return sequence
        return None

    def _place(self, sequence: Sequence, found: list[int], step: Step) -> bool:
        num_cached = min(len(found) * self.block_size, sequence.num_reusable)
        shared = found[: num_cached // self.block_size]
        blocks = self.pool.acquire(shared, math.ceil(len(sequence.tokens) / self.block_size) - len(shared))
        if blocks is None:
            return False
        if len(shared) < len(found):  # the last block is partly filled, and a shared block is never written
            step.copies.append((found[-1], blocks[len(shared)]))
        sequence.blocks = blocks
        sequence.row = self._free_rows.pop()
        sequence.num_computed = len(shared) * self.block_size  # the copy counts once its step has succeeded
        sequence.num_scheduled = num_cached
        if sequence.num_cached is None:
            sequence.num_cached = min(num_cached, sequence.prompt_len)
        self._running.append(sequence)
        step.admitted.append(sequence)
        step.new_blocks += [(sequence.row, index, block) for index, block in enumerate(blocks)]
        return True

    def _commit(self, chunk: Chunk, result: Result) -> Progress | None:
        sequence = chunk.sequence
        progress = Progress(sequence.id, chunk.end, num_cached=sequence.num_cached or 0)
        if not math.isfinite(result.logprob):
            progress.finish = "error"
            self._retire(sequence)
            return progress

        sequence.num_computed = chunk.end
        size = self.block_size
        for index in range(chunk.start // size, chunk.end // size):
            self.pool.publish(sequence.key((index + 1) * size), sequence.blocks[index])
        if sequence in self._promises and chunk.end == len(sequence.tokens):
            self._publish_tail(sequence, chunk.end - 1)
            self._dismiss_followers(sequence)

        if result.prompt_rankings:
            progress.position, progress.prompt_rankings = sequence.next_scored, result.prompt_rankings
            sequence.next_scored += len(result.prompt_rankings)
        if result.token is not None:
            progress.token, progress.logprob, progress.ranking = result.token, result.logprob, result.ranking
            progress.finish = sequence.append(result.token)
        elif chunk.end == sequence.max_len:  # a prompt that was only scored
            progress.finish = "length"
        elif not result.prompt_rankings:
            return None
        if progress.finish:
            self._retire(sequence)
        return progress

    def _publish_tail(self, sequence: Sequence, end: int) -> None:
        """Let a sequence with the same tokens find the partly filled block in which `tokens[:end]` end."""
        if end % self.block_size:
            self.pool.publish(sequence.key(end), sequence.blocks[end // self.block_size])

    def _promise(self, leader: Sequence, keys: list[bytes]) -> None:
        if keys := [key for key in keys if key not in self._leaders]:
            self._leaders.update(dict.fromkeys(keys, leader))
            self._promises[leader] = (keys, [])

    def _dismiss_followers(self, leader: Sequence) -> None:
        keys, followers = self._promises.pop(leader, ([], []))
        for key in keys:
            del self._leaders[key]
        for follower in followers:
            self._enqueue(follower)

    def _enqueue(self, sequence: Sequence) -> None:
        heapq.heappush(self._waiting, (sequence.order, sequence))

    def _preempt(self, sequence: Sequence) -> None:
        """Send a sequence back to wait. Whatever of its KV is still cached when its turn comes is found again."""
        if sequence.num_computed == len(sequence.tokens) - 1:
            self._publish_tail(sequence, sequence.num_computed)
        self._unplace(sequence)
        self._enqueue(sequence)
        self.num_preemptions += 1

    def _retire(self, sequence: Sequence) -> None:
        if sequence.blocks:
            self._unplace(sequence)
        sequence.done = True
        del self._sequences[sequence.id]

    def _unplace(self, sequence: Sequence) -> None:
        # A step in flight may still write to these blocks and this row. That is harmless: it writes past what is
        # published, and the device runs it before any step that reuses them.
        self._dismiss_followers(sequence)
        self._running.remove(sequence)
        self._free_rows.append(sequence.row)
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        sequence.num_computed = sequence.num_scheduled = sequence.num_pending = 0
        sequence.epoch += 1
