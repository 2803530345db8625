"""Takes records in, makes steps and commits them. Prefill, decode and replay are all just tokens not yet computed."""

from collections.abc import Iterator

from relight.core.images import VisionSpec
from relight.core.messages import Load, Progress
from relight.core.record import Record
from relight.core.rope import Rope
from relight.engine.kv.manager import KVCacheManager
from relight.engine.scheduler.admitter import Admitter
from relight.engine.scheduler.aging import Aging
from relight.engine.scheduler.budget import Budget
from relight.engine.scheduler.image_sequence import ImageSequence
from relight.engine.scheduler.interfaces import GrammarPreparer, KVConnector, Speculation
from relight.engine.scheduler.running import Running
from relight.engine.scheduler.sequence import Sequence
from relight.engine.scheduler.step_builder import StepBuilder
from relight.engine.step import MASK_DEFERRED, Chunk, Result, Step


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
        self.num_computed_tokens = 0
        self.num_retried_steps = 0
        self._rope, self._vision, self._sequence_class = rope, vision, sequence_class
        self._grammars = grammars
        self._awaiting_grammar: set[int] = set()  # ids
        self._sequences: dict[int, Sequence] = {}  # by id
        self._admitter = Admitter(cache, self.connector, aging, max_loras)
        self._running = Running(cache, self._admitter, self.connector, max_num_seqs)
        self._builder = StepBuilder(
            cache, self._running, self._admitter, self.connector, num_stages=num_stages, batch_share=batch_share
        )

    def __len__(self) -> int:
        return len(self._sequences)

    def load(self, peak_memory: int = 0) -> Load:
        as_tokens, host_pool = self.cache.config.as_tokens, self.cache.host.pool
        return Load(
            running=len(self._running.sequences),
            waiting=len(self) - len(self._running.sequences),
            held_tokens=as_tokens(self.cache.pool.num_held),
            host_tokens=as_tokens(host_pool.num_pages - host_pool.num_blank),
            token_budget=self.budget.tokens,
            preemptions=self._running.num_preemptions,
            computed_tokens=self.num_computed_tokens,
            recomputed_tokens=self._running.num_recomputed_tokens,
            retried_steps=self.num_retried_steps,
            restored_tokens=as_tokens(self.cache.num_restored_pages),
            peak_memory=peak_memory,
            deferred=len(self._awaiting_grammar) + self._admitter.num_deferred,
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
            self._running.send_back(sequence)
        for sequence in self._grammars.poll() if self._grammars else ():
            self._awaiting_grammar.discard(sequence.id)
            self._admitter.enter(sequence)
        self._admitter.adapter_slots.begin_step()
        budget = self.budget.tokens
        self._running.make_way(budget)
        step, spare = self._builder.build(budget)
        self.connector.fill_step(step)
        if not (step.chunks or step.admitted or step.kv.dropped_pulls):
            return None
        self.speculation.extend(step, self._running.by_placement, spare, budget)
        if step.num_tokens > len(step.chunks):
            step.chunks.sort(key=lambda chunk: chunk.end - chunk.start)
        self.cache.fill_step(step)
        return step

    def commit(self, step: Step, results: list[Result]) -> list[Progress]:
        """Take in a step that succeeded, and return what the front must hear of it."""
        self.num_computed_tokens += step.num_tokens
        progress: list[Progress | None] = []
        by_placement = self._running.by_placement
        for chunk, result in zip(step.chunks, results, strict=True):
            sequence = by_placement.get(chunk.placement)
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
        for sequence in self._running.sequences[::-1]:
            self._running.send_back(sequence)
        self.budget.shrink(min(step.size, self.budget.tokens))  # An image may have made it overrun the budget.
        self.num_retried_steps += 1

    def _commit_round(self, sequence: Sequence, chunk: Chunk, result: Result) -> Iterator[Progress | None]:
        """Commit the tokens of a chunk that stand, as if each had had a step of its own."""
        results = self.speculation.verify(sequence, chunk, result)
        if results is None:
            self._running.send_back(sequence)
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
            self._running.send_back(sequence)
            sequence.retune()
        return progress

    def _handle_failure(self, sequence: Sequence, end: int, failure: str) -> Progress | None:
        if failure == MASK_DEFERRED:  # It has sampled without its grammar, so its row on the device is spoiled.
            self._running.send_back(sequence)
            return None
        self._retire(sequence)
        cached, started = sequence.num_cached or 0, sequence.started
        return Progress(sequence.id, end, finish="error", num_cached=cached, started=started, error=failure)

    def _retire(self, sequence: Sequence) -> None:
        if sequence.placement:
            self._running.stop(sequence)
        if self._grammars and sequence.sampling.grammar:
            self._grammars.release(sequence)
        sequence.done = True
        self._admitter.note_end(sequence)
        del self._sequences[sequence.id]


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
