"""Runs steps on the device. `launch` only queues work, so the next step is scheduled while this one runs."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from relight.engine.run.graphs import DecodeGraphs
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
    ) -> None:
        self.cache = cache
        self.host = host or HostMemory(cache)
        self._model = model
        self._inputs = Inputs(cache, max_num_seqs, max_model_len)
        self._sampler = Sampler(ops, self._inputs.newest, len(model.embedding.weight))
        self._graphs: DecodeGraphs | None = None

    def capture_graphs(self, sizes: list[int]) -> None:
        self._graphs = DecodeGraphs(self._model, self._inputs, sizes)

    def launch(self, step: Step) -> Flight:
        self._inputs.update_tables(step)
        for sequence in step.admitted:
            self._sampler.admit(sequence)
        self.host.copy(step.copies, step.saves_ahead)

        ends = list(itertools.accumulate(chunk.end - chunk.start for chunk in step.chunks))
        hidden = self._forward(step.chunks, ends[-1])
        scores = {
            index: self._score_prompt(chunk, hidden[ends[index] - (chunk.end - chunk.start) :])
            for index, chunk in enumerate(step.chunks)
            if chunk.sequence.next_scored < chunk.sequence.prompt_len and chunk.scored
        }
        return Flight(step, self._sample(step.chunks, hidden, ends), scores, Fence(hidden.device))

    def _forward(self, chunks: list[Chunk], num_tokens: int) -> Tensor:
        if self._graphs and num_tokens == len(chunks) <= self._graphs.sizes[-1]:
            return self._graphs.replay(chunks)
        num_decodes = sum(chunk.end - chunk.start == 1 for chunk in chunks)
        hidden: Tensor = self._model(self._inputs.batch(self._inputs.send(chunks), num_decodes))
        return hidden

    def _sample(self, chunks: list[Chunk], hidden: Tensor, ends: list[int]) -> list[Samples]:
        sampling = [chunk for chunk in chunks if chunk.samples]
        if len(sampling) < ends[-1]:
            last_tokens = np.array([end - 1 for chunk, end in zip(chunks, ends, strict=True) if chunk.samples])
            hidden = hidden[upload(hidden.device, last_tokens)[0]]
        hidden = hidden[: len(sampling)]
        parts = [slice(first, first + LOGIT_ROWS) for first in range(0, len(sampling), LOGIT_ROWS)]
        return [self._sampler.sample(self._model.lm_head(hidden[part]), sampling[part]) for part in parts]

    def _score_prompt(self, chunk: Chunk, hidden: Tensor) -> list[Rankings]:
        """Rank the chunk's prompt tokens. `hidden` starts at the chunk's first token."""
        sequence, scored = chunk.sequence, chunk.scored
        [targets] = upload(hidden.device, np.array(sequence.tokens[scored.start : scored.stop]))
        hidden = hidden[scored.start - 1 - chunk.start :][: len(scored)]
        return [
            Rankings(self._model.lm_head(rows), tokens, [sequence.sampling.prompt_logprobs or 0] * len(rows))
            for rows, tokens in zip(hidden.split(LOGIT_ROWS), targets.split(LOGIT_ROWS), strict=True)
        ]
