"""Runs steps on the device. `launch` only queues work, so the next step is scheduled while this one runs."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from relight.core.grammar import Vocabulary
from relight.engine.run.draft_model import DraftModel
from relight.engine.run.forward import LOGIT_ROWS, Forward
from relight.engine.run.host_memory import HostMemory
from relight.engine.run.rankings import Rankings
from relight.engine.run.sampler import Sampler, Samples
from relight.engine.run.tables import Tables
from relight.engine.run.transfer import Fence, upload
from relight.engine.schedule.step import Chunk, Result, Step
from relight.models.layers import CausalLM


@dataclass
class Flight:
    """A step that the device is working on."""

    step: Step
    samples: list[Samples]  # for the chunks that sample and their drafts, in their order
    scores: dict[int, list[Rankings]]  # of prompts, by chunk
    fence: Fence

    def land(self) -> list[Result]:
        """Wait for the step, and return one result per chunk."""
        self.fence.wait()
        sampled, results = itertools.chain.from_iterable(samples.read() for samples in self.samples), []
        for chunk in self.step.chunks:
            results.append(next(sampled) if chunk.samples else Result())
            if chunk.drafts:
                results[-1].after_drafts = list(itertools.islice(sampled, len(chunk.drafts)))
        for index, parts in self.scores.items():
            rankings = results[index].prompt_rankings = [ranking for part in parts for ranking in part.read()]
            if any(math.isnan(ranking.logprob) for ranking in rankings):
                results[index].logprob = math.nan
        return results


class Runner:
    def __init__(
        self,
        models: list[CausalLM],  # the target, and then the draft model if there is one
        caches: list[Tensor],  # each one's [layers, 2, blocks, kv_heads, block_size, head_dim]; a keeper may own them
        host: HostMemory | None = None,
        *,
        max_num_seqs: int,
        max_model_len: int,
        most_drafts: int = 0,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        self.model, self.cache, self.caches = models[0], caches[0], caches
        self.host = host or HostMemory(caches)
        self.most_drafts = most_drafts
        self._tables = tables = Tables(self.cache, max_num_seqs, max_model_len, most_drafts)
        self._sampler = Sampler(self.model.ops, tables, vocab_size := self.model.spec.vocab_size, vocabulary)
        self.forward = Forward(self.model, self.cache, tables)
        self.draft = DraftModel(models[1], caches[1], tables, self._sampler, vocab_size) if models[1:] else None

    def capture_graphs(self, tokens: int) -> int:
        sizes = {"sequences": self._tables.num_rows, "tokens": tokens}
        count = self.forward.capture_graphs(tokens_each=1 + self.most_drafts, **sizes)
        # After a round whose drafts were all accepted, the draft model is two tokens behind.
        return count + (self.draft.forward.capture_graphs(tokens_each=2, **sizes) if self.draft else 0)

    def launch(self, step: Step) -> Flight:
        self._tables.update(step)
        for sequence in step.admitted:
            self._sampler.admit(sequence)
        self.host.copy(step.copies, before_saving=bool(step.saves_ahead))
        fill_in_drafts = self.draft.launch(step) if self.draft and step.catch_up else None

        chunks = step.chunks
        scoring = [
            index
            for index, chunk in enumerate(chunks)
            if chunk.sequence.next_scored < chunk.sequence.prompt_len and chunk.scored
        ]
        hidden, ends = self.forward(chunks, every_token=bool(scoring or (self.most_drafts and step.is_round)))
        scores = {index: self._score_prompt(chunks[index], hidden[: ends[index]]) for index in scoring}
        if fill_in_drafts:  # the device has the target's pass to work on meanwhile
            fill_in_drafts()
        samples = list(itertools.starmap(self._sampler.sample, self.forward.logits(chunks, hidden, ends)))
        fence = Fence(hidden.device)
        self.host.save(step.saves_ahead)
        return Flight(step, samples, scores, fence)

    def _score_prompt(self, chunk: Chunk, hidden: Tensor) -> list[Rankings]:
        """Rank the chunk's prompt tokens. `hidden` ends with the chunk's last token."""
        sequence, scored, model = chunk.sequence, chunk.scored, self.model
        [targets] = upload(hidden.device, np.array(sequence.tokens[scored.start : scored.stop]))
        hidden = hidden[scored.start - 1 - chunk.end :][: len(scored)]
        return [
            Rankings(model.ops, model.logits(rows), tokens, [sequence.sampling.prompt_logprobs or 0] * len(rows))
            for rows, tokens in zip(hidden.split(LOGIT_ROWS), targets.split(LOGIT_ROWS), strict=True)
        ]
