"""Runs steps on the device. `launch` only queues work, so the next step is scheduled while this one runs."""

import functools
from typing import NamedTuple

import numpy as np
from torch import Tensor

from relight.core.grammar import Vocabulary
from relight.engine.copies import Fence, upload
from relight.engine.errors import StepTooLargeError, is_out_of_memory
from relight.engine.runner.commands import CaptureGraphs, ComputeLogits, EndWarmUp, RunStep, WorkerChannel
from relight.engine.runner.draft_runner import DraftRunner
from relight.engine.runner.forward import LOGIT_ROWS, select_sampled
from relight.engine.runner.graphs import GraphLimits
from relight.engine.runner.pending_step import PendingStep, UpstreamStep
from relight.engine.runner.shard_runner import ShardRunner
from relight.engine.sampling.grammar.manager import GrammarManager
from relight.engine.sampling.logprobs import PendingLogprobs
from relight.engine.sampling.sampler import Sampler
from relight.engine.step import Chunk, KVOps, Step
from relight.models.base import CausalLM


class PreparedPass(NamedTuple):
    command: RunStep
    ends: list[int]  # where each chunk's hidden states end in the output


class Runner:
    """Rank 0's runner, which alone drafts and samples.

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
        self._sampler = Sampler(shard.model.ops, tables.sampled, tables.num_rows, vocab_size, self.grammars)
        self.draft = DraftRunner(draft_model, shard.store, tables, self._sampler, vocab_size) if draft_model else None

    def capture_graphs(self, max_tokens: int) -> int:
        """Have every rank capture its CUDA graphs, and return how many this one has."""
        limits = GraphLimits(self.shard.tables.num_rows, max_tokens, 1 + self.shard.tables.max_drafts)
        self._upstream.send(CaptureGraphs(limits))
        self._peers.send(CaptureGraphs(limits))
        count = self.forward.capture_graphs(limits)
        if self.draft:  # After a round whose drafts were all accepted, the draft model is two tokens behind.
            count += self.draft.forward.capture_graphs(limits._replace(max_decode_tokens=2))
        return count

    def end_warm_up(self) -> None:
        self._upstream.send(EndWarmUp())
        self._peers.send(EndWarmUp())

    def launch(self, step: Step) -> PendingStep | UpstreamStep:
        """Queue a step. In a pipeline, it goes to the earlier stages now, and this one takes it up later."""
        self.shard.tables.update_host(step.kv.table_entries)
        # A draft model has to run first, and its round is alone in flight.
        if self._upstream and not step.draft_chunks:
            return UpstreamStep(functools.partial(self._try_run, step, self._prepare(step.chunks, step.kv)))
        return self._try_run(step)

    def _prepare(self, chunks: list[Chunk], ops: KVOps) -> PreparedPass:
        """Make the input of a step's forward pass, and send it to the earlier stages."""
        every_token = any(chunk.scored or chunk.drafts for chunk in chunks)
        host_input, ends = self.forward.prepare(chunks, every_token=every_token) if chunks else (None, [])
        command = RunStep(ops, self.shard.host.num_pages, host_input)
        self._upstream.send(command)
        return PreparedPass(command, ends)

    def _try_run(self, step: Step, prepared: PreparedPass | None = None) -> PendingStep:
        try:
            return self._run(step, prepared)
        except (RuntimeError, MemoryError) as error:
            if (self._peers or self._upstream) and is_out_of_memory(error):
                raise StepTooLargeError(step.size) from error
            raise

    def _run(self, step: Step, prepared: PreparedPass | None) -> PendingStep:
        self._sampler.update_rows(step)
        self.shard.prepare_cache(step.kv)
        chunks = step.chunks
        drafts = self.draft.launch(step) if self.draft and step.draft_chunks else None
        if drafts and self._upstream:  # The first stage cannot read them from this device.
            chunks, drafts = drafts.fill_in(chunks), None
        command, ends = prepared or self._prepare(chunks, step.kv)
        self._peers.send(command)
        hidden = self.shard.run_model(command)
        prompt_logprobs = {
            index: self._score_prompt(chunk, hidden[: ends[index]])
            for index, chunk in enumerate(chunks)
            if chunk.scored
        }
        if drafts:  # The device has the model's pass to work on while the host waits for them.
            chunks = drafts.fill_in(chunks)
        parts = select_sampled(chunks, hidden, ends)
        samples = [self._sampler.sample(self._compute_logits(selected), sampling) for selected, sampling in parts]
        fence = Fence(hidden.device)
        self.shard.host.save_ahead(step.kv.saves_ahead)
        return PendingStep(chunks, samples, prompt_logprobs, fence)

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
