"""Runs steps on the device. `launch` only queues work, so the next step is scheduled while this one runs."""

import functools
from typing import NamedTuple

import numpy as np
from torch import Tensor

from relight.core.grammar import Vocabulary
from relight.engine.copies import Fence, upload
from relight.engine.errors import StepTooLargeError, is_out_of_memory
from relight.engine.runner.commands import CaptureGraphs, ComputeLogits, EndWarmUp, RunStep, WorkerChannel
from relight.engine.runner.draft_runner import DraftRunner, Proposal
from relight.engine.runner.forward import LOGIT_ROWS, Forward, HostInput, select_sampled
from relight.engine.runner.graphs import GraphLimits
from relight.engine.runner.pending_step import PendingStep, UpstreamStep
from relight.engine.runner.shard_runner import ShardRunner
from relight.engine.sampling.grammar.manager import GrammarManager
from relight.engine.sampling.logprobs import PendingLogprobs
from relight.engine.sampling.sampler import Sampler
from relight.engine.step import Chunk, KVOps, Result, Step
from relight.models.base import CausalLM


class PreparedPass(NamedTuple):
    command: RunStep
    ends: list[int]  # where each chunk's hidden states end in the output
    catch_up: HostInput | None  # for the draft model


class Runner:
    """Rank 0's runner, which alone samples. Its peers only help to run a draft head.

    It belongs to the last pipeline stage. Its `peers` share its layers, and the workers `upstream` have earlier ones.
    """

    def __init__(
        self,
        shard: ShardRunner,
        *,
        draft_model: CausalLM | None = None,
        vocabulary: Vocabulary | None = None,
        peers: WorkerChannel | None = None,
        upstream: WorkerChannel | None = None,
    ) -> None:
        self.shard = shard
        self.model, self.forward = shard.model, shard.forward
        self.grammars = GrammarManager(vocabulary)
        self._peers, self._upstream = peers or WorkerChannel(), upstream or WorkerChannel()
        tables, vocab_size = shard.tables, shard.model.spec.vocab_size
        self._sampler = Sampler(shard.model.ops, tables.sampled, tables.rejected, vocab_size, self.grammars)
        self._previous: PendingStep | None = None
        self.draft: DraftRunner | None = None
        if shard.head:
            self.draft = DraftRunner(shard.head, tables, self._sampler, vocab_size, self._peers)
        elif draft_model:
            forward = Forward(draft_model, shard.store, tables, is_draft=True)
            self.draft = DraftRunner(forward, tables, self._sampler, vocab_size, WorkerChannel())

    def capture_graphs(self, max_tokens: int) -> int:
        """Have every rank capture its CUDA graphs, and return how many this one has."""
        limits = GraphLimits(self.shard.tables.num_rows, max_tokens, 1 + self.shard.tables.max_drafts)
        self._upstream.send(CaptureGraphs(limits))
        self._peers.send(CaptureGraphs(limits))
        count = self.forward.capture_graphs(limits)
        if self.draft:
            limits = limits._replace(max_decode_tokens=self.draft.passes.max_tokens, has_prefills=not self.shard.head)
            if self.shard.head:
                self._peers.send(CaptureGraphs(limits, of_head=True))
            count += self.draft.forward.capture_graphs(limits)
        return count

    def warm_up_sharing(self) -> None:
        """Have every rank run the kernels for shared prefixes, which no made-up sequence has."""
        if self.draft:
            for host_input in self.draft.forward.prepare_sharing_warm_up():
                self.draft.forward.run(host_input)
        for host_input in self.forward.prepare_sharing_warm_up():
            command = RunStep(KVOps(), self.shard.host.num_pages, host_input)
            self._upstream.send(command)
            self._peers.send(command)
            self.shard.run_model(command)

    def end_warm_up(self) -> None:
        self._upstream.send(EndWarmUp())
        self._peers.send(EndWarmUp())

    def launch(self, step: Step) -> PendingStep | UpstreamStep:
        """Queue a step. In a pipeline, it goes to the earlier stages now, and this one takes it up later."""
        self.shard.tables.update_host(step.kv.table_entries)
        if not self._upstream:
            return self._try_run(step)
        prepared = self._prepare(step)  # now, since the host's tables will have moved on
        proposal = self.draft.prepare(step.chunks, prepared.ends) if self.draft else None
        return UpstreamStep(functools.partial(self._try_run, step, prepared, proposal))

    def _prepare(self, step: Step) -> PreparedPass:
        """Make the input of a step's forward pass, and send it to the earlier stages."""
        chunks = step.chunks
        every_token = self._wants_every_token(chunks)
        host_input, ends = self.forward.prepare(chunks, every_token=every_token) if chunks else (None, [])
        command = RunStep(step.kv, self.shard.host.num_pages, host_input)
        self._upstream.send(command)
        catch_up = self.draft.forward.prepare(step.draft_chunks)[0] if self.draft and step.draft_chunks else None
        return PreparedPass(command, ends, catch_up)

    def _wants_every_token(self, chunks: list[Chunk]) -> bool:
        return any(chunk.scored or chunk.drafts or chunk.slack for chunk in chunks)

    def _try_run(
        self, step: Step, prepared: PreparedPass | None = None, proposal: Proposal | None = None
    ) -> PendingStep:
        try:
            pending = self._run(step, prepared, proposal)
            self.shard.host.save_ahead(step.kv.saves_ahead)
        except (RuntimeError, MemoryError) as error:
            if self.forward.images:  # It may have counted features as kept that were never written.
                self.forward.images.ring.clear()
            if (self._peers or self._upstream) and is_out_of_memory(error):
                raise StepTooLargeError(step.size) from error
            raise
        self._previous = pending
        return pending

    def _run_model(self, step: Step, prepared: PreparedPass | None) -> tuple[Tensor, list[int]]:
        """Queue a step's cache operations and its forward pass. Return the hidden states, and each chunk's end."""
        self.shard.prepare_cache(step.kv)
        command, ends, catch_up = prepared or self._prepare(step)
        self._peers.send(command)
        if self.draft and catch_up:
            self.draft.forward.run(catch_up)
        return self.shard.run_model(command), ends

    def _run(self, step: Step, prepared: PreparedPass | None, proposal: Proposal | None) -> PendingStep:
        """Queue the forward pass and the sampling after it. A subclass may make something else of the pass."""
        self._sampler.update_rows(step)
        hidden, ends = self._run_model(step, prepared)
        prompt_logprobs = {
            index: self._score_prompt(chunk, hidden[: ends[index]])
            for index, chunk in enumerate(step.chunks)
            if chunk.scored
        }
        chunks = self._settle(step.chunks) if self.shard.tables.max_drafts else step.chunks
        parts = select_sampled(chunks, hidden, ends)
        samples = [self._sampler.sample(self._compute_logits(selected), sampling) for selected, sampling in parts]
        if self.shard.tables.max_drafts and any(chunk.drafts for chunk in chunks):
            self._sampler.verify([chunk for chunk in chunks if chunk.drafts or chunk.num_proposed])
        proposed = None
        if self.draft and (proposal := proposal or self.draft.prepare(chunks, ends)):
            proposed = self.draft.launch(proposal, hidden)
        return PendingStep(chunks, samples, prompt_logprobs, proposed, Fence(hidden.device))

    def _settle(self, chunks: list[Chunk]) -> list[Chunk]:
        """Give the chunks of a round their true places and tokens, which follow from the step before.

        The host waits for that step here, while the device has this one's forward pass to work on. So the sampler
        knows every position and every draft, whatever a sequence asks of it, and yet the device is never idle.
        """
        settled, before = chunks.copy(), dict[int, Result]()
        for index, chunk in enumerate(chunks):
            if chunk.is_in_round and chunk.follows_in_flight:
                if not before:
                    assert self._previous, "a token is in flight only in the step before"
                    rows = (each.row for each in self._previous.chunks)
                    before = dict(zip(rows, self._previous.wait_results(), strict=True))
                result = before[chunk.row]
                settled[index] = chunk.settle(result)
                self._sampler.extend_history(chunk.row, chunk.start - chunk.slack, result.new_tokens)
                if any(each.failure for each in (result, *result.after_drafts)):
                    settled[index].placement = 0  # It is void, and its grammar must not take those tokens.
        return settled

    def _compute_logits(self, hidden: Tensor) -> Tensor:
        self._peers.send(ComputeLogits(len(hidden)))
        return self.forward.compute_logits(hidden)

    def _score_prompt(self, chunk: Chunk, hidden: Tensor) -> list[PendingLogprobs]:
        """Compute the logprobs of a chunk's prompt tokens. `hidden` ends with the chunk's last token."""
        [targets] = upload(hidden.device, np.array(chunk.scored))
        hidden = hidden[chunk.first_scored - 1 - chunk.end :][: len(chunk.scored)]
        return [
            self._sampler.score_prompt(self._compute_logits(part), tokens, chunk.row)
            for part, tokens in zip(hidden.split(LOGIT_ROWS), targets.split(LOGIT_ROWS), strict=True)
        ]
