"""Spends a step's token budget: on the decodes, then on the running prefills, and then on waiting sequences."""

import math

from relight.core.record import BATCH_PRIORITY
from relight.engine.kv.manager import KVCacheManager
from relight.engine.scheduler.admitter import Admitter
from relight.engine.scheduler.interfaces import KVConnector
from relight.engine.scheduler.running import Running
from relight.engine.scheduler.sequence import Sequence
from relight.engine.step import Step


class StepBuilder:
    """Gives sequences their chunks, and takes the blocks for those. A step that has to preempt admits nothing."""

    def __init__(
        self,
        cache: KVCacheManager,
        running: Running,
        admitter: Admitter,
        connector: KVConnector,
        *,
        num_stages: int,
        batch_share: float,
    ) -> None:
        self._cache, self._running, self._admitter, self._connector = cache, running, admitter, connector
        self._num_stages, self._batch_share = num_stages, batch_share
        self._max_tokens = 0  # this step's whole budget
        self._awaits_pages = False  # whether, in this step, a running sequence waits for pages that a commit will free

    def build(self, max_tokens: int) -> tuple[Step, int]:
        """Return a step with its chunks and admissions, and what it leaves of a budget of `max_tokens`."""
        self._max_tokens, self._awaits_pages = max_tokens, False
        step, num_preemptions = Step(), self._running.num_preemptions
        budget, prefills = self._schedule_decodes(step, max_tokens)
        self._admitter.is_crowded = not self._running.free_rows
        may_admit = num_preemptions == self._running.num_preemptions and not self._awaits_pages
        return step, self._schedule_prefills(step, budget, prefills, may_admit=may_admit)

    def _schedule_decodes(self, step: Step, budget: int) -> tuple[int, list[Sequence]]:
        """Schedule the running sequences that lack one token. Return the budget left, and those that lack more.

        Each of the latter then has room for its shortest chunk, so that nothing later in the step has to preempt.
        A pipeline has a step in each stage, and they divide the decodes: one goes on once its token is known.
        """
        pipelined = self._num_stages > 1
        max_decodes = min(budget, math.ceil(len(self._running.sequences) / self._num_stages))
        num_decodes, prefills = 0, []
        for sequence in self._running.sequences:  # preemption shortens this list from its end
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
        end, running = sequence.first_cut, self._running.sequences
        while not self._awaits_pages:
            if self._cache.grow(sequence.kv, end) >= end:
                return True
            if sequence.num_unverified or any(self._cache.will_free(it.kv, it.num_scheduled) for it in running):
                self._awaits_pages = True
            else:
                victim = running[-1]
                self._running.preempt(victim)
                if victim is sequence:
                    break
        return False

    def _schedule_prefills(self, step: Step, budget: int, prefills: list[Sequence], *, may_admit: bool) -> int:
        """Schedule prompts, and return the budget left. A batch's stay out of a step that has any other's."""
        interactive = [sequence for sequence in prefills if sequence.priority < BATCH_PRIORITY]
        if interactive or self._admitter.request_waits():
            left = self._spend_on_prefills(step, budget, interactive, BATCH_PRIORITY - 1, may_admit=may_admit)
            if left < budget or len(interactive) == len(prefills):
                return left
        share = budget
        if prefills or self._admitter.queue.first():  # A request that comes next has to wait for this step.
            limit, num_decodes = math.ceil(self._batch_share * self._max_tokens), self._max_tokens - budget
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
            max_tokens = min(long_prefill.num_unscheduled // 2, self._max_tokens)
        else:
            self._admitter.overtaking.end()
        budget -= reserved
        for sequence in prefills:
            budget -= self._assign_up_to(sequence, budget, step)
        while budget and may_admit:
            placed = self._admitter.place_next(self._running.free_rows, max_tokens, max_priority)
            if placed is None:
                break
            admitted, hit = placed
            self._running.start(admitted, hit, step)
            budget -= self._assign_up_to(admitted, budget, step)
            may_admit = not admitted.closes_step(step, self._max_tokens)
        budget += reserved
        if long_prefill:
            budget -= self._assign_up_to(long_prefill, budget, step)
        return budget

    def _make_room(self, sequence: Sequence, num_tokens: int) -> int:
        """Take blocks for a chunk as far as there are free pages. Return how many of its tokens then have room."""
        if not self._awaits_pages:
            self._cache.grow(sequence.kv, sequence.num_scheduled + num_tokens)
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
            self._cache.note_chunk(sequence.kv, chunk)
        if sequence.next_scored < sequence.prompt_len:  # The logits at one position score the next.
            chunk.first_scored = max(start + 1, sequence.next_scored)
            chunk.scored = sequence.tokens[chunk.first_scored : min(end + 1, sequence.prompt_len)]
        if sequence.needs_history and sequence.num_history_sent < len(sequence.tokens):
            num_sent = sequence.num_history_sent
            step.new_history.append((chunk.row, num_sent, sequence.tokens[num_sent:]))
            sequence.num_history_sent = len(sequence.tokens)
        if sequence.is_split:
            self._connector.note_chunk(sequence, chunk)
