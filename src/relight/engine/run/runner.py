"""Runs steps on the device. `launch` only queues work, so the next step is scheduled while this one runs."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from relight.core.grammar import Vocabulary
from relight.engine.run.graphs import Graphs
from relight.engine.run.host_memory import HostMemory
from relight.engine.run.inputs import Inputs
from relight.engine.run.rankings import Rankings
from relight.engine.run.sampler import Sampler, Samples
from relight.engine.run.transfer import Fence, upload
from relight.engine.schedule.step import Chunk, Result, Step
from relight.models.layers import CausalLM
from relight.ops import Ops

LOGIT_ROWS = 256  # anything shaped rows by vocabulary is computed this many rows at a time


@dataclass
class Flight:
    """A step that the device is working on."""

    step: Step
    samples: list[Samples]  # for the chunks that sample, in their order
    scores: dict[int, list[Rankings]]  # of prompts, by chunk
    fence: Fence

    def land(self) -> list[Result]:
        """Wait for the step, and return one result per chunk."""
        self.fence.wait()
        sampled = itertools.chain.from_iterable(samples.read() for samples in self.samples)
        results = [next(sampled) if chunk.samples else Result() for chunk in self.step.chunks]
        for index, parts in self.scores.items():
            rankings = results[index].prompt_rankings = [ranking for part in parts for ranking in part.read()]
            if any(math.isnan(ranking.logprob) for ranking in rankings):
                results[index].logprob = math.nan
        return results


class Runner:
    def __init__(
        self,
        model: CausalLM,
        ops: Ops,
        cache: Tensor,  # [layers, 2, blocks, kv_heads, block_size, head_dim]; another process may own it
        host: HostMemory | None = None,
        *,
        max_num_seqs: int,
        max_model_len: int,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        self.cache = cache
        self.host = host or HostMemory(cache)
        self.model = model
        self._ops = ops
        self._inputs = Inputs(ops, model.spec.num_heads, cache, max_num_seqs, max_model_len, model.spec.rope)
        self._sampler = Sampler(ops, self._inputs.newest, len(model.embedding.weight), vocabulary)
        self._graphs: Graphs | None = None

    def capture_graphs(self, max_tokens: int) -> int:
        """Every kernel must have run before. Returns the number of graphs."""
        self._graphs = Graphs(self.model, self._inputs, max_num_seqs=len(self._inputs.newest), max_tokens=max_tokens)
        return len(self._graphs)

    def launch(self, step: Step) -> Flight:
        self._inputs.update_tables(step)
        for sequence in step.admitted:
            self._sampler.admit(sequence)
        self.host.copy(step.copies, before_saving=bool(step.saves_ahead))

        chunks = step.chunks
        scoring = [
            index
            for index, chunk in enumerate(chunks)
            if chunk.sequence.next_scored < chunk.sequence.prompt_len and chunk.scored
        ]
        hidden, ends = self._forward(chunks, every_token=bool(scoring))
        scores = {index: self._score_prompt(chunks[index], hidden[: ends[index]]) for index in scoring}
        samples, fence = self._sample(chunks, hidden, ends), Fence(hidden.device)
        self.host.save(step.saves_ahead)
        return Flight(step, samples, scores, fence)

    def _forward(self, chunks: list[Chunk], *, every_token: bool) -> tuple[Tensor, list[int]]:
        """Hidden states, of each chunk's last token at least, and where each chunk's end among them."""
        counts = [chunk.end - chunk.start for chunk in chunks]
        ends = list(itertools.accumulate(counts))
        if self._graphs and (hidden := self._graphs.replay(chunks, ends[-1])) is not None:
            return hidden, ends
        sent, num_decodes = self._inputs.send(chunks), counts.count(1)
        if every_token or num_decodes == len(chunks):
            return self.model(self._inputs.batch(sent, num_decodes)), ends
        batch = self._inputs.batch(sent, num_decodes, self._inputs.send_ends(chunks))
        return self.model(batch), list(range(1, len(chunks) + 1))

    def _sample(self, chunks: list[Chunk], hidden: Tensor, ends: list[int]) -> list[Samples]:
        sampling = [chunk for chunk in chunks if chunk.samples]
        if len(sampling) < ends[-1]:
            last_tokens = np.array([end - 1 for chunk, end in zip(chunks, ends, strict=True) if chunk.samples])
            hidden = hidden[upload(hidden.device, last_tokens)[0]]
        hidden = hidden[: len(sampling)]
        parts = [slice(first, first + LOGIT_ROWS) for first in range(0, len(sampling), LOGIT_ROWS)]
        return [self._sampler.sample(self.model.logits(hidden[part]), sampling[part]) for part in parts]

    def _score_prompt(self, chunk: Chunk, hidden: Tensor) -> list[Rankings]:
        """Rank the chunk's prompt tokens. `hidden` ends with the chunk's last token."""
        sequence, scored = chunk.sequence, chunk.scored
        [targets] = upload(hidden.device, np.array(sequence.tokens[scored.start : scored.stop]))
        hidden = hidden[scored.start - 1 - chunk.end :][: len(scored)]
        return [
            Rankings(self._ops, self.model.logits(rows), tokens, [sequence.sampling.prompt_logprobs or 0] * len(rows))
            for rows, tokens in zip(hidden.split(LOGIT_ROWS), targets.split(LOGIT_ROWS), strict=True)
        ]
