"""Samples tokens on the device. The noise is a function of seed, position and token id, so a replay is exact."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from relight.engine.alternatives import Alternatives
from relight.engine.copies import Fence, download, upload
from relight.engine.sampling.grammar.manager import GrammarManager
from relight.engine.sampling.grammar.masks import Masks
from relight.engine.sampling.logits_processor import LogitsProcessor
from relight.engine.sampling.logprobs import PendingLogprobs
from relight.engine.sampling.rows import PendingToken, RowState
from relight.engine.sampling.thinking_budgets import ThinkingBudgets
from relight.engine.step import Chunk, Result, Step
from relight.ops import Ops


def noise_keys(seeds: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Hash each seed and position into two int32 words. Mixing the seed first keeps seed + 1 from being a shift."""
    return _split_mix(_split_mix(seeds) + positions.astype(np.uint64)).view(np.int32)


def _split_mix(x: np.ndarray) -> np.ndarray:
    """Apply the output function of SplitMix64."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed: np.ndarray = x ^ (x >> np.uint64(31))
    return mixed


@dataclass
class PendingSamples:
    """Sampled tokens on their way to the host."""

    tokens: Tensor
    logprobs: Tensor
    detailed: list[int]  # the indices of those for which ranks and top logprobs were asked
    details: PendingLogprobs | None
    errors: dict[int, str]

    def read(self) -> list[Result]:
        """Return a result for each token. The step's fence must have been passed."""
        results = list(map(Result, self.tokens.tolist(), self.logprobs.tolist()))
        for index, details in zip(self.detailed, self.details.read() if self.details else [], strict=True):
            results[index].token_logprobs = details
            if results[index].logprob > -torch.inf:  # false for NaN, which must stay
                results[index].logprob = details.logprob
        for index, error in self.errors.items():
            results[index].error = error
        return results


class Sampler:
    def __init__(self, ops: Ops, sampled: Tensor, rejected: Tensor, vocab_size: int, grammars: GrammarManager) -> None:
        """It fills `sampled` and `rejected`, which `Tables` describes."""
        num_rows = len(rejected)
        self._ops = ops
        self._sampled, self._rejected, self._num_rows = sampled, rejected, num_rows
        self._states: dict[int, RowState] = {}  # by row, as are the arrays
        self._seeds = np.zeros(num_rows, np.uint64)
        self._temperature, self._top_p, self._min_p = np.zeros((3, num_rows), np.float32)
        self._top_k, self._num_logprobs = np.zeros((2, num_rows), np.int32)
        self._has_grammar, self._has_cutoffs = np.zeros((2, num_rows), bool)
        self._processor = LogitsProcessor(sampled[:num_rows], vocab_size, self._states)
        self._masks = Masks(grammars, self._states)
        self._budgets = ThinkingBudgets(grammars.tokenizer, num_rows, self._states)

    def update_rows(self, step: Step) -> None:
        """Set up the rows that a step gives out, and add the tokens that the sequences in the others have gained."""
        for admission in step.admitted:
            sampling, row = admission.sampling, admission.row
            self._states[row] = RowState(sampling, admission.prompt_len, admission.history.copy())
            self._seeds[row] = admission.seed
            self._temperature[row] = sampling.temperature
            self._top_k[row], self._top_p[row], self._min_p[row] = sampling.top_k, sampling.top_p, sampling.min_p
            self._num_logprobs[row] = -1 if sampling.logprobs is None else sampling.logprobs
            self._has_cutoffs[row] = bool(sampling.top_k or sampling.min_p or self._top_p[row] < 1)
            self._has_grammar[row] = bool(sampling.grammar)
            self._processor.admit(row)
            self._budgets.admit(row)
        for row, position, tokens in step.new_history:
            self.extend_history(row, position, tokens)

    def extend_history(self, row: int, position: int, tokens: list[int]) -> None:
        """Give a row its sequence's tokens from a position on, if it keeps a history."""
        if history := self._states[row].history:
            history[position:] = tokens

    def sample(self, logits: Tensor, chunks: list[Chunk]) -> PendingSamples:
        """Sample the token after each chunk from its row of `logits`.

        After drafts, that is done as if they were the sequence's tokens, and leaves no trace in its penalties, its
        grammar or its thinking budget. Those take the accepted ones from its history when it next samples.
        """
        rows = np.array([chunk.row for chunk in chunks])
        scores, errors = self._processor.apply(logits, chunks, rows), {}
        constrained = np.flatnonzero(self._has_grammar[rows]).tolist()
        budgeted = self._budgets.find_due(chunks, rows)
        if constrained or budgeted:
            scores = scores.to(torch.float32, copy=scores is logits)
        if constrained:
            errors = self._masks.apply(scores, chunks, constrained)
        if budgeted:
            errors |= self._budgets.apply(scores, chunks, budgeted)
        keys = noise_keys(self._seeds[rows], np.array([chunk.end for chunk in chunks]))
        tokens, logprobs = self._draw(logits, scores, rows, np.array([len(chunk.drafts) for chunk in chunks]), keys)
        self._processor.count_sampled(chunks, rows)
        host_tokens = download(tokens)
        if constrained or budgeted:
            fence, array = Fence(logits.device), host_tokens.numpy()  # the same memory, and far quicker to index
            for index in constrained + budgeted:
                self._states[chunks[index].row].newest = PendingToken(fence, array, index)

        detailed, details = np.flatnonzero(self._num_logprobs[rows] >= 0), None
        if len(detailed):
            [indices] = upload(logits.device, detailed)
            counts = self._num_logprobs[rows[detailed]].tolist()
            details = PendingLogprobs(self._ops, logits[indices], tokens[indices], counts)
        return PendingSamples(host_tokens, download(logprobs), detailed.tolist(), details, errors)

    def verify(self, chunks: list[Chunk]) -> None:
        """Have the device find which drafts of these chunks stand, and so each sequence's newest token."""
        drafts = np.full((len(chunks), len(self._sampled) // self._num_rows - 1), -1, np.int32)
        for own, chunk in zip(drafts, chunks, strict=True):
            own[: len(chunk.drafts)] = chunk.drafts
        rows, sent = upload(self._sampled.device, np.array([chunk.row for chunk in chunks]), drafts.ravel())
        self._ops.verify_drafts(self._sampled.view(-1, self._num_rows), rows, sent.view(drafts.shape), self._rejected)

    def sample_drafts(self, logits: Tensor, chunks: list[Chunk], depths: range) -> Tensor:
        """Sample the drafts that follow these chunks' verdicts. `logits` has a row for each, depth by depth.

        They take the model's own noise, so that where the drafter's logits are like the model's, the tokens are too.
        """
        rows = np.tile([chunk.row for chunk in chunks], len(depths))
        own_depths = np.repeat(depths, len(chunks))
        positions = np.tile([chunk.end for chunk in chunks], len(depths)) + own_depths
        max_rejected = max(len(chunk.drafts) for chunk in chunks) if self._temperature[rows].any() else 0
        keys = noise_keys(self._seeds[rows, None], positions[:, None] - np.arange(1 + max_rejected))
        by_word = keys.reshape(len(rows), -1, 2).swapaxes(1, 2)
        moved = Alternatives(np.arange(2 * len(rows)), rows.repeat(2), by_word.ravel()) if max_rejected else None
        return self._draw(logits, logits, rows, own_depths, by_word[..., 0].ravel(), moved)[0]

    def score_prompt(self, logits: Tensor, tokens: Tensor, row: int) -> PendingLogprobs:
        """Compute the logprobs of prompt tokens of the sequence in a row, with the top logprobs that it asks for."""
        count = self._states[row].sampling.prompt_logprobs or 0
        return PendingLogprobs(self._ops, logits, tokens, [count] * len(logits))

    def _draw(
        self,
        logits: Tensor,
        scores: Tensor,
        rows: np.ndarray,
        depths: np.ndarray,  # in the table of sampled tokens
        keys: np.ndarray,
        other_keys: Alternatives | None = None,
    ) -> tuple[Tensor, Tensor]:
        places = depths * self._num_rows + rows
        no_cutoffs = np.full(len(rows), -np.inf, np.float32)
        sent_places, sent_keys, temperature, cutoffs = upload(
            logits.device, places, keys, self._temperature[rows], no_cutoffs
        )
        if other_keys:
            other_keys.apply(sent_keys, self._rejected)
        if self._has_cutoffs[rows].any():
            filters = upload(logits.device, self._top_k[rows], self._top_p[rows], self._min_p[rows])
            cutoffs = self._ops.find_cutoffs(scores, temperature, *filters)
        store = self._sampled, sent_places
        return self._ops.sample(logits, scores, temperature, cutoffs, sent_keys.view(-1, 2), store)
