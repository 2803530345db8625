"""Decides what each step computes. It has no phases: prefill, decode and replay are all tokens not yet computed."""

import bisect
import functools
import math
import time
from collections.abc import Iterator

from relight.core.messages import Load, Progress
from relight.core.record import Record
from relight.core.rope import Rope
from relight.engine.kv.manager import Cache
from relight.engine.scheduler.aging import Aging
from relight.engine.scheduler.budget import Budget
from relight.engine.scheduler.interfaces import GrammarPreparer
from relight.engine.scheduler.overtaking import MAX_SKIPS, Overtaking
from relight.engine.scheduler.pending_prefixes import PendingPrefixes
from relight.engine.scheduler.queue import Queue
from relight.engine.scheduler.sequence import Sequence
from relight.engine.spec_decode.rounds import NoSpeculation
from relight.engine.step import MASK_DEFERRED, Chunk, Result, Step


class Scheduler:
    """Steps are committed in the order in which they were scheduled, and several may be in flight.

    Every sequence fits an empty cache, and the oldest of the most urgent running ones may evict all others, so
    something always advances; at the latest once the leases have ended, which takes nothing of this engine.
    """

    def __init__(
        self,
        *,
        num_blocks: int,
        block_size: int,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        rope: Rope | None = None,
        num_stages: int = 1,
        aging: Aging | None = None,  # without it, the order of priorities is strict
        grammars: GrammarPreparer | None = None,
    ) -> None:
        self.cache = Cache(num_blocks, block_size, max_num_batched_tokens)
        self.budget = Budget(max_num_batched_tokens)
        self.rounds = NoSpeculation()
        self.num_preemptions = 0
        self.num_computed_tokens = 0
        self.num_retried_steps = 0
        self._rope = rope
        self._num_stages = num_stages
        self._sequences: dict[int, Sequence] = {}
        self._waiting = Queue()
        self._aging = aging
        self._grammars = grammars
        self._overtaking = Overtaking(self._waiting)
        self._pending_prefixes = PendingPrefixes()
        self._crowded = False  # whether the first waiting sequence last found no room
        self._running: list[Sequence] = []  # the most urgent first, and among equals the oldest
        self._free_rows = list(reversed(range(max_num_seqs)))

    def __len__(self) -> int:
        return len(self._sequences)

    def load(self, peak_memory: int = 0) -> Load:
        size, host = self.cache.block_size, self.cache.host
        return Load(
            running=len(self._running),
            waiting=len(self) - len(self._running),
            held_tokens=self.cache.pool.num_held * size,
            host_tokens=(host.pool.num_blocks - host.pool.num_blank) * size,
            token_budget=self.budget.tokens,
            preemptions=self.num_preemptions,
            computed_tokens=self.num_computed_tokens,
            retried_steps=self.num_retried_steps,
            restored_tokens=host.num_restored * size,
            peak_memory=peak_memory,
            **vars(self.rounds.counts),
        )

    def submit(self, record: Record) -> None:
        sequence = self._sequences[record.id] = Sequence(record, self.cache.block_size, self._rope)
        if not (self._grammars and record.sampling.grammar) or self._grammars.prepare(sequence):
            self._enqueue(sequence)

    def abort(self, sequence_id: int) -> None:
        if sequence := self._sequences.get(sequence_id):
            self._retire(sequence)
        self.cache.leases.end(sequence_id)

    def schedule(self) -> Step | None:
        self.cache.expire()
        for prepared in self._grammars.poll() if self._grammars else ():
            self._enqueue(prepared)
        if self.rounds.holds_back(self._running):
            return None
        if self._aging:
            self._aging.raise_overdue(self._waiting)
        if self._crowded:
            self._share_the_batch()
        step, preemptions = Step(), self.num_preemptions
        budget, prefills = self._schedule_decodes(step, self.budget.tokens)
        self._crowded = not self._free_rows
        budget = self._schedule_prefills(step, budget, prefills, may_admit=preemptions == self.num_preemptions)
        if not (step.chunks or step.admitted or step.pulls or self.cache.pulls.dropped):
            return None
        self.rounds.extend(step, budget, self.budget.tokens, functools.partial(self.cache.grow, step=step))
        step.chunks.sort(key=lambda chunk: chunk.end - chunk.start)
        self.cache.order(step)
        return step

    def commit(self, step: Step, results: list[Result]) -> list[Progress]:
        """Take in a step that succeeded, and return what the front must hear of it."""
        self.num_computed_tokens += step.num_tokens
        progress: list[Progress | None] = []
        for chunk, result in zip(step.chunks, results, strict=True):
            if chunk.epoch != chunk.sequence.epoch:
                continue
            if chunk.drafts:
                progress += self._commit_verified(chunk, self.rounds.verify(chunk, result))
            else:
                progress.append(self._commit(chunk, result))
        self.rounds.note_landing(step)
        return [item for item in progress if item]

    def undo(self, step: Step) -> None:
        """Forget a step that ran out of memory, once all before it are committed, and make the next ones smaller.

        It may have changed any sequence's state on the device, so all are placed again, and find their blocks cached.
        """
        self.cache.undo(step)
        self.rounds.undo(step)
        for sequence in self._running[::-1]:
            self._send_back(sequence)
        self.budget.shrink(step.size)
        self.num_retried_steps += 1

    def _enqueue(self, sequence: Sequence) -> None:
        if self._aging:
            self._aging.note_waiting(sequence)
        self._waiting.push(sequence)

    def _schedule_decodes(self, step: Step, budget: int) -> tuple[int, list[Sequence]]:
        """Schedule the running sequences that lack one token. Return the budget left, and those that lack more.

        A pipeline has a step in each stage, and they divide the decodes: one goes on once its token is known.
        """
        pipelined = self._num_stages > 1
        max_decodes = budget
        if pipelined and not self.rounds.is_due(self._running):
            max_decodes = min(budget, math.ceil(len(self._running) / self._num_stages))
        num_decodes, block_size = 0, self.cache.block_size
        prefills = []  # they have had all their blocks since they started
        for sequence in self._running:  # growing may shorten this list, from its end
            count = sequence.num_unscheduled
            if count > 1:
                prefills.append(sequence)
            elif count and num_decodes < max_decodes and not (pipelined and sequence.num_pending):
                end = sequence.num_scheduled + 1
                if end <= len(sequence.blocks) * block_size or self._grow(sequence, end, step):
                    num_decodes += self._assign(sequence, 1, step)
        return budget - num_decodes, prefills

    def _schedule_prefills(self, step: Step, budget: int, prefills: list[Sequence], *, may_admit: bool) -> int:
        """Spend the budget on the running prefills, and then on waiting sequences. Return what is left of it.

        A prefill that does not fit the step offers half of it to short prompts, and takes whatever they leave.
        """
        prefills.sort(key=lambda sequence: sequence.num_unscheduled)
        long_prefill, reserved, max_tokens = None, 0, math.inf
        if prefills and prefills[-1].num_unscheduled > budget:
            long_prefill = prefills.pop()
            reserved = math.ceil(budget / 2)
            max_tokens = min(long_prefill.num_unscheduled // 2, self.budget.tokens)
        else:
            self._overtaking.end()
        budget -= reserved
        for sequence in prefills:
            budget -= self._assign_up_to(sequence, budget, step)
        while budget and may_admit and (admitted := self._admit_next(step, max_tokens)):
            budget -= self._assign_up_to(admitted, budget, step)
        budget += reserved
        if long_prefill:
            budget -= self._assign_up_to(long_prefill, budget, step)
        return budget

    def _share_the_batch(self) -> None:
        """Make room for the first waiting sequence, if another group has far more than its group has."""
        if (first := self._waiting.first()) and (group := self._waiting.greediest_group(first)) is not None:
            last = next(sequence for sequence in reversed(self._running) if sequence.group == group)
            if last.priority >= first.priority:
                self._preempt(last)

    def _assign_up_to(self, sequence: Sequence, budget: int, step: Step) -> int:
        count = min(sequence.num_unscheduled, budget)
        return self._assign(sequence, count, step) if count else 0

    def _assign(self, sequence: Sequence, count: int, step: Step) -> int:
        start = sequence.num_scheduled
        end = sequence.num_scheduled = start + count
        samples = end == len(sequence.tokens) + sequence.num_pending and end < sequence.max_len
        sequence.num_pending += samples
        step.chunks.append(Chunk(sequence, sequence.epoch, start, end, samples))
        if samples and sequence.hands_over and end + 1 < sequence.max_len:
            step.checksummed.update(zip(sequence.blocks, sequence.keys(end), strict=True))
        return count

    def _grow(self, sequence: Sequence, num_tokens: int, step: Step) -> bool:
        """Give a running sequence room for `num_tokens`, by evicting the newest of the least urgent ones.

        Return False if it had to evict itself.
        """
        while self.cache.grow(sequence, num_tokens, step) < num_tokens:
            last = self._running[-1]
            self._preempt(last)
            if last is sequence:
                return False
        return True

    def _admit_next(self, step: Step, max_tokens: float) -> Sequence | None:
        """Start the first waiting sequence, if there is room for all of its known tokens.

        Those that have more than `max_tokens` to compute are set aside.
        """
        max_skips = len(self._free_rows)  # that many followers will fill the batch; the rest need no look yet
        if max_tokens < math.inf:
            max_skips = MAX_SKIPS
        num_skips = 0
        while self._free_rows and (sequence := self._waiting.first()):
            if num_skips == max_skips or not self._overtaking.allows(sequence):
                return None
            if self.cache.still_refuses(sequence):
                break
            if sequence.num_to_compute > max_tokens:
                self._overtaking.set_aside(sequence)
                num_skips += 1
                continue
            found = self.cache.find(sequence)
            if self._pending_prefixes.follow(sequence, len(found.blocks), found.missing):
                self._waiting.pop(sequence)
                num_skips += 1
                continue
            sequence.num_to_compute = self.cache.num_to_compute(sequence, found)
            if sequence.num_to_compute > max_tokens:
                continue
            if found.offer and not self.cache.pulls.has_room:
                return None
            if not self.cache.place(sequence, found, step):
                break
            self._start(sequence, step)
            self._pending_prefixes.promise(sequence, found.missing)
            return sequence
        self._crowded = self._waiting.first() is not None
        return None

    def _start(self, sequence: Sequence, step: Step) -> None:
        """It has its blocks, and is first in the queue."""
        if sequence.num_cached is None:
            sequence.num_cached, sequence.started = min(sequence.num_scheduled, sequence.prompt_len), time.time()
        sequence.num_to_compute = 0
        sequence.row = self._free_rows.pop()
        bisect.insort(self._running, sequence, key=lambda each: each.priority)
        if self._aging:
            self._aging.note_start()
        self._waiting.count_running(sequence.group, +1)
        self._waiting.pop(sequence)
        step.admitted.append(sequence)
        step.new_blocks += [(sequence.row, index, block) for index, block in enumerate(sequence.blocks)]

    def _commit_verified(self, chunk: Chunk, results: list[Result] | None) -> Iterator[Progress | None]:
        """One token at a time, as if each had had a step of its own."""
        sequence = chunk.sequence
        if results is None:
            self._send_back(sequence)
        for depth, result in enumerate(results or ()):
            if sequence.epoch == chunk.epoch:
                sequence.num_scheduled, sequence.num_pending = chunk.start + depth + 1, 1
                yield self._commit(chunk.at(depth), result)

    def _commit(self, chunk: Chunk, result: Result) -> Progress | None:
        sequence = chunk.sequence
        if result.error == MASK_DEFERRED:  # it has sampled without its grammar, so its row on the device is spoiled
            self._send_back(sequence)
            return None
        if failure := result.failure:
            self._retire(sequence)
            cached, started = sequence.num_cached or 0, sequence.started
            return Progress(sequence.id, chunk.end, finish="error", num_cached=cached, started=started, error=failure)
        self.cache.commit(sequence, chunk.end)
        if sequence in self._pending_prefixes:
            self._serve_followers(sequence, chunk.end)
        if not (progress := _advance(sequence, chunk.end, result)):
            return None
        if sequence.hands_over and progress.token is not None and not progress.finish:
            progress.offer = self.cache.offer(sequence)
        if progress.finish or progress.offer:
            self.cache.publish_tail(sequence, chunk.end)  # the next step of a beam goes on from here
            self._retire(sequence)
        elif len(sequence.tokens) > sequence.retunes_after:
            self._send_back(sequence)
            sequence.retune()
        return progress

    def _serve_followers(self, leader: Sequence, end: int) -> None:
        """Queue the followers that need no more of their leader than the `end` tokens that it has computed."""
        if end == len(leader.tokens):
            self.cache.publish_tail(leader, end - 1)
            self._dismiss_followers(leader)
        else:
            for follower in self._pending_prefixes.release(leader, end // self.cache.block_size):
                self._waiting.push(follower)

    def _dismiss_followers(self, leader: Sequence) -> None:
        for follower in self._pending_prefixes.dismiss(leader):
            self._waiting.push(follower)

    def _preempt(self, sequence: Sequence) -> None:
        self._send_back(sequence)
        self.num_preemptions += 1

    def _send_back(self, sequence: Sequence) -> None:
        """Make a sequence wait again. Whatever of its KV is still cached when its turn comes is found again."""
        if sequence.num_computed == len(sequence.tokens) - 1:
            self.cache.publish_tail(sequence, sequence.num_computed)
        self._stop(sequence)
        self._enqueue(sequence)

    def _retire(self, sequence: Sequence) -> None:
        if sequence.blocks:
            self._stop(sequence)
        if self._grammars and sequence.sampling.grammar:
            self._grammars.release(sequence)
        sequence.done = True
        self._waiting.refresh(sequence.group)
        del self._sequences[sequence.id]

    def _stop(self, sequence: Sequence) -> None:
        # A step in flight may still write to these blocks and this row. That is harmless: it writes past what is
        # published, and the device runs it before any step that reuses them.
        self._dismiss_followers(sequence)
        self._running.remove(sequence)
        self._waiting.count_running(sequence.group, -1)
        self._free_rows.append(sequence.row)
        self.cache.release(sequence)
        sequence.num_pending = 0
        sequence.epoch += 1


def _advance(sequence: Sequence, end: int, result: Result) -> Progress | None:
    """Give a sequence the result of a chunk that ends at `end`. Return the progress to report, if there is any."""
    progress = Progress(sequence.id, end, num_cached=sequence.num_cached or 0, started=sequence.started)
    if result.prompt_logprobs:
        progress.position, progress.prompt_logprobs = sequence.next_scored, result.prompt_logprobs
        sequence.next_scored += len(result.prompt_logprobs)
    if result.token is not None:
        progress.token, progress.logprob, progress.token_logprobs = result.token, result.logprob, result.token_logprobs
        progress.finish = sequence.append(result.token)
        progress.arrival, sequence.arrival, sequence.offer = sequence.arrival, None, None
    elif end == sequence.max_len:  # a prompt that was only scored
        progress.finish = "length"
    elif not result.prompt_logprobs:
        return None
    return progress
