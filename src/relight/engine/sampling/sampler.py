"""From logits to tokens, on the device. The noise is a function of seed, position and token id, so replay is exact."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from relight.engine.copies import Fence, download, upload
from relight.engine.runner.tables import Tables
from relight.engine.sampling.grammar.manager import GrammarManager
from relight.engine.sampling.grammar.masks import Masks
from relight.engine.sampling.logits_processor import LogitsProcessor
from relight.engine.sampling.logprobs import PendingLogprobs
from relight.engine.scheduler.sequence import Sequence
from relight.engine.step import Chunk, Result
from relight.ops import Ops


def noise_keys(seeds: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Two int32 words for each pair. Mixing the seed first keeps seed + 1 from being seed at the next position."""
    return _split_mix(_split_mix(seeds) + positions.astype(np.uint64)).view(np.int32)


def _split_mix(x: np.ndarray) -> np.ndarray:
    """The output function of SplitMix64."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed: np.ndarray = x ^ (x >> np.uint64(31))
    return mixed


@dataclass
class Samples:
    """Sampled tokens on their way to the host."""

    tokens: Tensor
    logprobs: Tensor
    ranked: list[int]  # which of them have rankings
    rankings: PendingLogprobs | None
    errors: dict[int, str]

    def read(self) -> list[Result]:
        results = list(map(Result, self.tokens.tolist(), self.logprobs.tolist()))
        for index, ranking in zip(self.ranked, self.rankings.read() if self.rankings else [], strict=True):
            results[index].token_logprobs = ranking
            if results[index].logprob > -torch.inf:  # false for NaN, which must stay
                results[index].logprob = ranking.logprob
        for index, error in self.errors.items():
            results[index].error = error
        return results


class Sampler:
    def __init__(self, ops: Ops, tables: Tables, vocab_size: int, grammars: GrammarManager) -> None:
        self._ops = ops
        self._tables = tables
        self._processor = LogitsProcessor(tables.sampled[: tables.num_rows], vocab_size)
        self._masks = Masks(grammars)
        # By row, like the tables on the device.
        self._seeds = np.zeros(tables.num_rows, np.uint64)
        self._temperature, self._top_p, self._min_p = np.zeros((3, tables.num_rows), np.float32)
        self._top_k, self._logprobs = np.zeros((2, tables.num_rows), np.int32)

    def admit(self, sequence: Sequence) -> None:
        sampling, row = sequence.sampling, sequence.row
        self._seeds[row] = sequence.seed
        self._temperature[row] = sampling.temperature
        self._top_k[row], self._top_p[row], self._min_p[row] = sampling.top_k, sampling.top_p, sampling.min_p
        self._logprobs[row] = -1 if sampling.logprobs is None else sampling.logprobs
        self._processor.admit(sequence)

    def sample(self, logits: Tensor, chunks: list[Chunk]) -> Samples:
        """Sample the token after each chunk from its row of `logits`.

        After drafts, that is done as if they were the sequence's tokens, and leaves no trace in its penalties or its
        grammar. Those take the accepted ones from the sequence when it next samples.
        """
        rows = np.array([chunk.sequence.row for chunk in chunks])
        scores, errors = self._processor.apply(logits, chunks, rows), {}
        if constrained := [index for index, chunk in enumerate(chunks) if chunk.sequence.sampling.grammar]:
            scores = scores.to(torch.float32, copy=scores is logits)
            errors = self._masks.apply(scores, chunks, constrained)
        tokens, logprobs = self._draw(logits, scores, chunks, rows)
        self._processor.count(chunks, rows)
        landing = download(tokens)
        if constrained:
            self._masks.expect(landing, Fence(logits.device), chunks, constrained)

        rankings = None
        if len(ranked := np.flatnonzero(self._logprobs[rows] >= 0)):
            [indices] = upload(logits.device, ranked)
            rankings = PendingLogprobs(
                self._ops, logits[indices], tokens[indices], self._logprobs[rows[ranked]].tolist()
            )
        return Samples(landing, download(logprobs), ranked.tolist(), rankings, errors)

    def guess(self, logits: Tensor, chunks: list[Chunk]) -> None:
        """Sample from a draft model's logits with the target's noise, so that where they are alike, the tokens are."""
        self._draw(logits, logits, chunks, np.array([chunk.sequence.row for chunk in chunks]))

    def _draw(self, logits: Tensor, scores: Tensor, chunks: list[Chunk], rows: np.ndarray) -> tuple[Tensor, Tensor]:
        keys = noise_keys(self._seeds[rows], np.array([chunk.end for chunk in chunks]))
        places = np.array([len(chunk.drafts) for chunk in chunks]) * self._tables.num_rows + rows
        no_cutoffs = np.full(len(rows), -np.inf, np.float32)
        sent_places, sent_keys, temperature, cutoffs = upload(
            logits.device, places, keys, self._temperature[rows], no_cutoffs
        )
        top_k, top_p, min_p = self._top_k[rows], self._top_p[rows], self._min_p[rows]
        if top_k.any() or min_p.any() or top_p.min() < 1:
            cutoffs = self._ops.find_cutoffs(scores, temperature, *upload(logits.device, top_k, top_p, min_p))
        tokens, logprobs = self._ops.sample(logits, scores, temperature, cutoffs, sent_keys.view(-1, 2))
        self._tables.sampled[sent_places] = tokens
        return tokens, logprobs
