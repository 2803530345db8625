"""Runs steps on the device. `launch` only queues work, so the next step is scheduled while this one runs."""

import functools
from typing import NamedTuple

import numpy as np
from torch import Tensor

from relight.core.grammar import Vocabulary
from relight.engine.copies import Fence, upload
from relight.engine.errors import StepTooLargeError, is_out_of_memory
from relight.engine.kv.host_store import HostStore
from relight.engine.runner.commands import Capture, Order, Score, Work, WorkerChannel
from relight.engine.runner.draft_runner import DraftRunner
from relight.engine.runner.forward import LOGIT_ROWS, sampled_rows
from relight.engine.runner.pending_step import PendingStep, UpstreamStep
from relight.engine.runner.shard_runner import ShardRunner
from relight.engine.runner.tables import Tables
from relight.engine.sampling.grammar.manager import GrammarManager
from relight.engine.sampling.logprobs import PendingLogprobs
from relight.engine.sampling.sampler import Sampler
from relight.engine.step import Chunk, Step
from relight.models.base import CausalLM


class Ordered(NamedTuple):
    work: Work
    ends: list[int]  # where each chunk's hidden states end
    scoring: list[int]  # the chunks that yield prompt logprobs


class Runner(ShardRunner):
    """Rank 0's. It belongs to the last stage, with the ranks `beside` it; those `upstream` have the earlier layers."""

    def __init__(
        self,
        models: list[CausalLM],  # the target, and then the draft model if there is one
        caches: list[Tensor],  # each one's [layers, 2, blocks, kv_heads, block_size, head_dim]; a keeper may own them
        host: HostStore | None = None,
        *,
        max_num_seqs: int,
        max_model_len: int,
        max_drafts: int = 0,
        vocabulary: Vocabulary | None = None,
        beside: WorkerChannel | None = None,
        upstream: WorkerChannel | None = None,
    ) -> None:
        tables = Tables(caches[0], max_num_seqs, max_model_len, max_drafts)
        super().__init__(models[0], caches[0], tables, host or HostStore(caches))
        self.caches = caches
        self.max_drafts = max_drafts
        self._beside, self._upstream = beside or WorkerChannel(), upstream or WorkerChannel()
        self.grammars = GrammarManager(vocabulary)
        vocab_size = self.model.spec.vocab_size
        self._sampler = Sampler(self.model.ops, tables, vocab_size, self.grammars)
        self.draft = DraftRunner(models[1], caches[1], tables, self._sampler, vocab_size) if models[1:] else None

    def tell(self, order: Order) -> None:
        self._upstream.tell(order)
        self._beside.tell(order)

    def capture_graphs(self, tokens: int) -> int:
        sizes = {"sequences": self._tables.num_rows, "tokens": tokens, "tokens_each": 1 + self.max_drafts}
        self.tell(Capture(sizes))
        count = self.forward.capture_graphs(**sizes)
        # After a round whose drafts were all accepted, the draft model is two tokens behind.
        return count + (self.draft.forward.capture_graphs(**sizes | {"tokens_each": 2}) if self.draft else 0)

    def launch(self, step: Step) -> PendingStep | UpstreamStep:
        self._tables.note(step.new_blocks)
        if self._upstream and not step.catch_up:  # the draft model has to run first, and its round is alone in flight
            return UpstreamStep(step, functools.partial(self._attempt, step, self._order(step)))
        return self._attempt(step)

    def _order(self, step: Step) -> Ordered:
        chunks = step.chunks
        scoring = [
            index
            for index, chunk in enumerate(chunks)
            if chunk.sequence.next_scored < chunk.sequence.prompt_len and chunk.scored
        ]
        every_token = bool(scoring or (self.max_drafts and step.is_round))
        feed, ends = self.forward.feed(chunks, every_token=every_token) if chunks else (None, [])
        work = Work.of(step, self.host.num_slots, feed)
        self._upstream.tell(work)
        return Ordered(work, ends, scoring)

    def _attempt(self, step: Step, ordered: Ordered | None = None) -> PendingStep:
        try:
            return self._run(step, ordered)
        except (RuntimeError, MemoryError) as error:
            if (self._beside or self._upstream) and is_out_of_memory(error):
                raise StepTooLargeError(step.size) from error
            raise

    def _run(self, step: Step, ordered: Ordered | None) -> PendingStep:
        for sequence in step.admitted:
            self._sampler.admit(sequence)
        self._fill_blocks(step)
        await_drafts = self.draft.launch(step) if self.draft and step.catch_up else lambda: None
        if self._upstream:  # the first stage cannot read them from this device
            await_drafts()
        work, ends, scoring = ordered or self._order(step)
        self._beside.tell(work)
        hidden = self._compute(work)
        scores = {index: self._score_prompt(step.chunks[index], hidden[: ends[index]]) for index in scoring}
        await_drafts()  # the device has the model's pass to work on meanwhile
        parts = sampled_rows(step.chunks, hidden, ends)
        samples = [self._sampler.sample(self._logits(rows), sampling) for rows, sampling in parts]
        fence = Fence(hidden.device)
        self.host.save(step.saves_ahead)
        return PendingStep(step, samples, scores, fence)

    def _logits(self, hidden: Tensor) -> Tensor:
        self._beside.tell(Score(len(hidden)))
        return self.forward.score(hidden)

    def _score_prompt(self, chunk: Chunk, hidden: Tensor) -> list[PendingLogprobs]:
        """Rank the chunk's prompt tokens. `hidden` ends with the chunk's last token."""
        sequence, scored = chunk.sequence, chunk.scored
        [targets] = upload(hidden.device, np.array(sequence.tokens[scored.start : scored.stop]))
        hidden = hidden[scored.start - 1 - chunk.end :][: len(scored)]
        return [
            PendingLogprobs(
                self.model.ops, self._logits(rows), tokens, [sequence.sampling.prompt_logprobs or 0] * len(rows)
            )
            for rows, tokens in zip(hidden.split(LOGIT_ROWS), targets.split(LOGIT_ROWS), strict=True)
        ]
