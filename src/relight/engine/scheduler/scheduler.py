"""Decides what each step computes. It has no phases: prefill, decode and replay are all tokens not yet computed."""

import bisect
import itertools
import math
import time
from collections.abc import Iterator

from relight.core.images import VisionSpec
from relight.core.messages import Load, Progress
from relight.core.record import BATCH_PRIORITY, Record
from relight.core.rope import Rope
from relight.engine.kv.manager import Hit, KVCacheManager
from relight.engine.scheduler.admitter import Admitter
from relight.engine.scheduler.aging import Aging
from relight.engine.scheduler.budget import Budget
from relight.engine.scheduler.image_sequence import ImageSequence
from relight.engine.scheduler.interfaces import GrammarPreparer, KVConnector, Speculation
from relight.engine.scheduler.sequence import Sequence
from relight.engine.step import MASK_DEFERRED, Admission, Chunk, Result, Step


class Scheduler:
    """Steps are committed in the order in which they were scheduled, and several may be in flight.

    Every sequence fits an empty cache, and the oldest of the most urgent running ones may evict all others, so
    something always advances; at the latest once the leases have ended, which takes nothing of this engine.
    """

    def __init__(
        self,
        cache: KVCacheManager,
        *,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        rope: Rope | None = None,
        vision: VisionSpec | None = None,
        sequence_class: type[Sequence] = Sequence,  # for records without images
        num_stages: int = 1,
        max_loras: int = 0,
        aging: Aging | None = None,  # without it, the order of priorities is strict
        batch_share: float = 1.0,  # of a step's tokens, the most to which the prompts of a batch's lines fill it
        grammars: GrammarPreparer | None = None,
        speculation: Speculation | None = None,
        connector: KVConnector | None = None,
    ) -> None:
        self.cache = cache
        self.budget = Budget(max_num_batched_tokens)
        self.speculation = speculation or Speculation()
        self.connector = connector or KVConnector()
        self.num_preemptions = 0
        self.num_computed_tokens = 0
        self.num_recomputed_tokens = 0
        self.num_retried_steps = 0
        self._rope, self._vision, self._sequence_class = rope, vision, sequence_class
        self._num_stages = num_stages
        self._batch_share = batch_share
        self._grammars = grammars
        self._awaiting_grammar: set[int] = set()  # ids
        self._sequences: dict[int, Sequence] = {}  # by id
        self._admitter = Admitter(cache, self.connector, aging, max_loras)
        self._running: list[Sequence] = []  # the most urgent first, and among equals the oldest
        self._placed: dict[int, Sequence] = {}  # the running sequences, by placement
        self._placements = itertools.count(1)
        self._free_rows = list(reversed(range(max_num_seqs)))
        self._awaits_pages = False  # whether, in this step, a running sequence waits for pages that a commit will free

    def __len__(self) -> int:
        return len(self._sequences)

    def load(self, peak_memory: int = 0) -> Load:
        as_tokens, host_pool = self.cache.config.as_tokens, self.cache.host.pool
        return Load(
            running=len(self._running),
            waiting=len(self) - len(self._running),
            held_tokens=as_tokens(self.cache.pool.num_held),
            host_tokens=as_tokens(host_pool.num_pages - host_pool.num_blank),
            token_budget=self.budget.tokens,
            preemptions=self.num_preemptions,
            computed_tokens=self.num_computed_tokens,
            recomputed_tokens=self.num_recomputed_tokens,
            retried_steps=self.num_retried_steps,
            restored_tokens=as_tokens(self.cache.num_restored_pages),
            peak_memory=peak_memory,
            deferred=len(self._awaiting_grammar) + self._admitter.pending_prefixes.num_waiters,
            groups=self.cache.group_loads(),
            **vars(self.speculation.counts),
        )

    def submit(self, record: Record) -> None:
        sequence: Sequence
        if record.images:
            assert self._vision, "the front sends images only to a model that sees"
            sequence = ImageSequence(record, self.cache.config.block_size, self._rope, self._vision)
        else:
            sequence = self._sequence_class(record, self.cache.config.block_size, self._rope)
        self._sequences[record.id] = sequence
        if not (self._grammars and record.sampling.grammar) or self._grammars.prepare(sequence):
            self._admitter.enter(sequence)
        else:
            self._awaiting_grammar.add(record.id)

    def abort(self, sequence_id: int) -> None:
        self._awaiting_grammar.discard(sequence_id)
        if sequence := self._sequences.get(sequence_id):
            self._retire(sequence)
        self.connector.end_lease(sequence_id)

    def schedule(self) -> Step | None:
        """Make the next step, or return None if there is nothing to do until a step in flight or a transfer ends."""
        for sequence in self.connector.poll():
            self._send_back(sequence)
        for sequence in self._grammars.poll() if self._grammars else ():
            self._awaiting_grammar.discard(sequence.id)
            self._admitter.enter(sequence)
        self._admitter.adapter_slots.begin_step()
        for line in self._admitter.adapter_slots.lines_in_the_way():
            self._preempt(line)
        self._admitter.raise_overdue()
        if self._request_waits() and self._batch_line_runs():
            self._evict_batch_lines()
        elif self._admitter.is_crowded:
            self._share_the_batch()
        step, num_preemptions, self._awaits_pages = Step(), self.num_preemptions, False
        budget, prefills = self._schedule_decodes(step, self.budget.tokens)
        self._admitter.is_crowded = not self._free_rows
        may_admit = num_preemptions == self.num_preemptions and not self._awaits_pages
        budget = self._schedule_prefills(step, budget, prefills, may_admit=may_admit)
        self.connector.fill_step(step)
        if not (step.chunks or step.admitted or step.kv.dropped_pulls):
            return None
        self.speculation.extend(step, self._placed, budget, self.budget.tokens)
        if step.num_tokens > len(step.chunks):
            step.chunks.sort(key=lambda chunk: chunk.end - chunk.start)
        self.cache.fill_step(step)
        return step

    def commit(self, step: Step, results: list[Result]) -> list[Progress]:
        """Take in a step that succeeded, and return what the front must hear of it."""
        self.num_computed_tokens += step.num_tokens
        progress: list[Progress | None] = []
        for chunk, result in zip(step.chunks, results, strict=True):
            sequence = self._placed.get(chunk.placement)
            if sequence is None:
                continue
            if chunk.is_in_round:
                progress += self._commit_round(sequence, chunk, result)
            else:
                progress.append(self._commit(sequence, chunk.end, chunk.end, result))
        self.speculation.note_commit(step)
        return [item for item in progress if item]

    def undo(self, step: Step) -> None:
        """Forget a step that ran out of memory, once all before it are committed, and make the next ones smaller.

        It may have changed any sequence's state on the device, so all are placed again, and find their blocks cached.
        """
        self.cache.undo_step()
        self.connector.undo_step(step)
        self.speculation.undo_step()
        for sequence in self._running[::-1]:
            self._send_back(sequence)
        self.budget.shrink(min(step.size, self.budget.tokens))  # An image may have made it overrun the budget.
        self.num_retried_steps += 1

    def _schedule_decodes(self, step: Step, budget: int) -> tuple[int, list[Sequence]]:
        """Schedule the running sequences that lack one token. Return the budget left, and those that lack more.

        Each of the latter then has room for its shortest chunk, so that nothing later in the step has to preempt.
        A pipeline has a step in each stage, and they divide the decodes: one goes on once its token is known.
        """
        pipelined = self._num_stages > 1
        max_decodes = min(budget, math.ceil(len(self._running) / self._num_stages))
        num_decodes, prefills = 0, []
        for sequence in self._running:  # preemption shortens this list from its end
            count = sequence.num_unscheduled
            if not count or (count == 1 and (num_decodes == max_decodes or (pipelined and sequence.num_pending))):
                continue
            if sequence.num_scheduled >= sequence.kv.capacity and not self._take_next_block(sequence):
                continue
            if count == 1:
                self._assign(sequence, 1, step)
                num_decodes += 1
            elif sequence.first_cut <= sequence.kv.capacity or self._take_next_block(sequence):
                prefills.append(sequence)
        return budget - num_decodes, prefills

    def _take_next_block(self, sequence: Sequence) -> bool:
        """Give a running sequence room for its shortest chunk. Return False if it has to wait, or was preempted.

        While the steps in flight are about to free pages, it waits for those, and no less urgent sequence takes any.
        Otherwise it evicts the newest of the least urgent sequences, which may be itself. If it has drafts in flight,
        it first waits to see whether it needs the room.
        """
        end = sequence.first_cut
        while not self._awaits_pages:
            if self.cache.grow(sequence.kv, end) >= end:
                return True
            if sequence.num_unverified or any(self.cache.will_free(it.kv, it.num_scheduled) for it in self._running):
                self._awaits_pages = True
            else:
                victim = self._running[-1]
                self._preempt(victim)
                if victim is sequence:
                    break
        return False

    def _schedule_prefills(self, step: Step, budget: int, prefills: list[Sequence], *, may_admit: bool) -> int:
        """Schedule prompts, and return the budget left. A batch's stay out of a step that has any other's."""
        interactive = [sequence for sequence in prefills if sequence.priority < BATCH_PRIORITY]
        if interactive or self._request_waits():
            left = self._spend_on_prefills(step, budget, interactive, BATCH_PRIORITY - 1, may_admit=may_admit)
            if left < budget or len(interactive) == len(prefills):
                return left
        share = budget
        if prefills or self._admitter.queue.first():  # A request that comes next has to wait for this step.
            limit, num_decodes = math.ceil(self._batch_share * self.budget.tokens), self.budget.tokens - budget
            share = min(budget, max(limit - num_decodes, math.ceil(limit / 4)))
        return budget - share + self._spend_on_prefills(step, share, prefills, BATCH_PRIORITY, may_admit=may_admit)

    def _spend_on_prefills(
        self, step: Step, budget: int, prefills: list[Sequence], max_priority: int, *, may_admit: bool
    ) -> int:
        """Spend the budget on the running prefills, and then on waiting sequences. Return what is left of it.

        A prefill that does not fit the step offers half of it to short prompts, and takes whatever they leave.
        """
        prefills.sort(key=lambda sequence: sequence.num_unscheduled)
        long_prefill, reserved, max_tokens = None, 0, math.inf
        if prefills and prefills[-1].num_unscheduled > budget:
            long_prefill = prefills.pop()
            reserved = self._make_room(long_prefill, math.ceil(budget / 2))
            max_tokens = min(long_prefill.num_unscheduled // 2, self.budget.tokens)
        else:
            self._admitter.overtaking.end()
        budget -= reserved
        for sequence in prefills:
            budget -= self._assign_up_to(sequence, budget, step)
        while budget and may_admit and (placed := self._admitter.place_next(self._free_rows, max_tokens, max_priority)):
            admitted, hit = placed
            self._start(admitted, hit, step)
            budget -= self._assign_up_to(admitted, budget, step)
            may_admit = not admitted.closes_step(step, self.budget.tokens)
        budget += reserved
        if long_prefill:
            budget -= self._assign_up_to(long_prefill, budget, step)
        return budget

    def _make_room(self, sequence: Sequence, num_tokens: int) -> int:
        """Take blocks for a chunk as far as there are free pages. Return how many of its tokens then have room."""
        if not self._awaits_pages:
            self.cache.grow(sequence.kv, sequence.num_scheduled + num_tokens)
        return min(num_tokens, sequence.kv.capacity - sequence.num_scheduled)

    def _assign_up_to(self, sequence: Sequence, budget: int, step: Step) -> int:
        """Give a sequence as large a chunk as the budget and the cache allow, and return the budget that it took.

        Its shortest chunk may overrun what is left, which happens at most twice in a step.
        """
        start = sequence.num_scheduled
        allowed = max(budget, sequence.first_cut - start) if budget else 0
        count = sequence.last_cut(start + self._make_room(sequence, min(sequence.num_unscheduled, allowed))) - start
        if count:
            self._assign(sequence, count, step)
        return min(count, budget)

    def _assign(self, sequence: Sequence, count: int, step: Step) -> None:
        start = sequence.num_scheduled
        end = sequence.num_scheduled = start + count
        samples = end == len(sequence.tokens) + sequence.num_pending and end < sequence.max_len
        sequence.num_pending += samples
        chunk = sequence.make_chunk(start, end, samples)
        chunk.slack = sequence.num_unverified
        step.chunks.append(chunk)
        if sequence.adapter:
            chunk.adapter, chunk.lora_slot = sequence.adapter, sequence.lora_slot
        if sequence.kv.states:
            self.cache.note_chunk(sequence.kv, chunk)
        if sequence.next_scored < sequence.prompt_len:  # The logits at one position score the next.
            chunk.first_scored = max(start + 1, sequence.next_scored)
            chunk.scored = sequence.tokens[chunk.first_scored : min(end + 1, sequence.prompt_len)]
        if sequence.needs_history and sequence.num_history_sent < len(sequence.tokens):
            num_sent = sequence.num_history_sent
            step.new_history.append((chunk.row, num_sent, sequence.tokens[num_sent:]))
            sequence.num_history_sent = len(sequence.tokens)
        if sequence.is_split:
            self.connector.note_chunk(sequence, chunk)

    def _request_waits(self) -> bool:
        """Say whether any waiting sequence is not a batch's line."""
        first = self._admitter.queue.first()
        return first is not None and first.priority < BATCH_PRIORITY

    def _batch_line_runs(self) -> bool:
        return bool(self._running) and self._running[-1].priority >= BATCH_PRIORITY

    def _evict_batch_lines(self) -> None:
        """Free the rows and the pages that this step needs for its decodes, and for the requests that it can start."""
        num_growing = sum(each.num_scheduled >= each.kv.capacity for each in self._running)
        num_pages, num_tokens = num_growing * self.cache.config.pages_per_block, 0
        for num_rows, sequence in enumerate(self._admitter.queue.ahead_of(BATCH_PRIORITY), 1):
            hit = self._admitter.find_hit(sequence)
            num_pages += self.cache.pages_to_place(hit)
            num_tokens += len(sequence.tokens) - hit.position
            while self._batch_line_runs() and (len(self._free_rows) < num_rows or self.cache.pool.num_free < num_pages):
                self._preempt(self._running[-1])
            if num_tokens >= self.budget.tokens or not self._batch_line_runs():
                return

    def _share_the_batch(self) -> None:
        """Make room for the first waiting sequence, if another call has far more than its call has."""
        first = self._admitter.queue.first()
        if first and (call := self._admitter.queue.greediest_call(first)) is not None:
            last = next(sequence for sequence in reversed(self._running) if sequence.call == call)
            if last.priority >= first.priority:
                self._preempt(last)

    def _start(self, sequence: Sequence, hit: Hit, step: Step) -> None:
        """Add a sequence, which has just been given its blocks, to the running ones."""
        if sequence.num_cached is None:
            sequence.num_cached, sequence.started = min(hit.num_cached, sequence.prompt_len), time.time()
            sequence.num_cached_on_host = max(sequence.num_cached - hit.num_on_device * self.cache.config.block_size, 0)
        if sequence.kv.has_output:
            self.num_recomputed_tokens += len(sequence.tokens) - 1 - hit.position
        sequence.placement = next(self._placements)
        sequence.num_scheduled, sequence.num_to_compute = hit.position, 0
        self._placed[sequence.placement] = sequence
        bisect.insort(self._running, sequence, key=lambda each: each.priority)
        self._admitter.note_start(sequence, hit)
        history = sequence.tokens.copy() if sequence.needs_history else []
        sequence.num_history_sent = len(history)
        row = self._free_rows.pop()
        step.admitted.append(Admission(row, sequence.sampling, sequence.seed, sequence.prompt_len, history))
        if hit.position > hit.num_cached:
            self.connector.start_pull(sequence, hit)

    def _commit_round(self, sequence: Sequence, chunk: Chunk, result: Result) -> Iterator[Progress | None]:
        """Commit the tokens of a chunk that stand, as if each had had a step of its own."""
        results = self.speculation.verify(sequence, chunk, result)
        if results is None:
            self._send_back(sequence)
            return
        sequence.note_verdict(len(chunk.drafts), len(results) - 1)
        for each in results:
            if sequence.placement == chunk.placement:
                yield self._commit(sequence, len(sequence.tokens), chunk.known_end, each)

    def _commit(self, sequence: Sequence, end: int, known_end: int, result: Result) -> Progress | None:
        """Take in the result for the tokens up to `end`, and return the progress to report, if there is any."""
        if failure := result.failure:
            return self._handle_failure(sequence, end, failure)
        self.cache.commit(sequence.kv, end, known_end)
        if sequence in self._admitter.pending_prefixes.owners:
            self._admitter.wake_waiters(sequence, end)
        progress = _advance(sequence, end, result)
        if progress is None:
            return None
        if sequence.is_split and progress.token is not None:
            self.connector.note_token(sequence, progress)
        if progress.finish or progress.offer:
            self.cache.publish_tail(sequence.kv, end)  # the next step of a beam goes on from here
            self._retire(sequence)
        elif len(sequence.tokens) > sequence.retunes_after:
            self._send_back(sequence)
            sequence.retune()
        return progress

    def _handle_failure(self, sequence: Sequence, end: int, failure: str) -> Progress | None:
        if failure == MASK_DEFERRED:  # It has sampled without its grammar, so its row on the device is spoiled.
            self._send_back(sequence)
            return None
        self._retire(sequence)
        cached, started = sequence.num_cached or 0, sequence.started
        return Progress(sequence.id, end, finish="error", num_cached=cached, started=started, error=failure)

    def _preempt(self, sequence: Sequence) -> None:
        self._send_back(sequence)
        self.num_preemptions += 1
        sequence.num_preemptions += 1

    def _send_back(self, sequence: Sequence) -> None:
        """Make a sequence wait again. Whatever of its KV is still cached when its turn comes is found again."""
        self.cache.expect_back(sequence.kv)
        self._stop(sequence)
        self._admitter.enqueue(sequence)

    def _retire(self, sequence: Sequence) -> None:
        if sequence.placement:
            self._stop(sequence)
        if self._grammars and sequence.sampling.grammar:
            self._grammars.release(sequence)
        sequence.done = True
        self._admitter.note_end(sequence)
        del self._sequences[sequence.id]

    def _stop(self, sequence: Sequence) -> None:
        """Take a running sequence's row and blocks away, which voids its chunks in the steps in flight.

        Such a step may still write to them. That is harmless: it writes past what is published, and the device runs it
        before any step that reuses them.
        """
        self._admitter.note_stop(sequence)
        self._running.remove(sequence)
        del self._placed[sequence.placement]
        self._free_rows.append(sequence.kv.row)
        self.connector.release(sequence)
        self.cache.release(sequence.kv)
        sequence.placement = sequence.num_scheduled = sequence.num_pending = sequence.num_unverified = 0


def _advance(sequence: Sequence, end: int, result: Result) -> Progress | None:
    """Give a sequence the result of a chunk that ends at `end`. Return the progress to report, if there is any."""
    progress = Progress(sequence.id, end, num_cached=sequence.num_cached or 0, started=sequence.started)
    if result.prompt_logprobs:
        progress.position, progress.prompt_logprobs = sequence.next_scored, result.prompt_logprobs
        sequence.next_scored += len(result.prompt_logprobs)
    if result.token is not None:
        progress.token, progress.logprob, progress.token_logprobs = result.token, result.logprob, result.token_logprobs
        progress.finish = sequence.append(result.token)
    elif end == sequence.max_len:  # a prompt that was only scored, or pooled
        progress.finish, progress.pooled = "stop" if result.pooled else "length", result.pooled
    elif not result.prompt_logprobs:
        return None
    progress.num_cached_on_host = sequence.num_cached_on_host
    progress.num_preemptions, sequence.num_preemptions = sequence.num_preemptions, 0
    return progress
