"""Edits to the logits before sampling: bias, allowed ids, penalties and bans."""

import numpy as np
import torch
from torch import Tensor

from relight.core.record import Sampling
from relight.engine.copies import upload
from relight.engine.sampling.bad_words import ALWAYS, BadWords, as_bans
from relight.engine.scheduler.sequence import Sequence
from relight.engine.step import Chunk

LARGEST_SCORE = 1e30  # leaves room to divide by the lowest temperature


def uses_tables(sampling: Sampling) -> bool:
    penalties = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
    return bool(penalties or sampling.logit_bias or sampling.allowed_ids)


class LogitsProcessor:
    """The tables have a row per running sequence, which is rebuilt from the record whenever it is admitted."""

    def __init__(self, newest: Tensor, vocab_size: int) -> None:
        self._newest = newest
        self._device = newest.device
        self._bias = newest.new_empty(len(newest), vocab_size, dtype=torch.float32)
        # Twice the times that a token was generated, plus 1 if it is in the prompt.
        self._history = newest.new_empty(len(newest), vocab_size)
        self._penalties = np.zeros((3, len(newest)), np.float32)
        self._tabled = np.zeros(len(newest), bool)
        self._counted = [0] * len(newest)  # how many of the sequence's tokens its history has
        self._bad_words: dict[int, BadWords] = {}  # by row; the samples of a request share one

    def admit(self, sequence: Sequence) -> None:
        sampling, row = sequence.sampling, sequence.row
        self._admit_bad_words(row, sampling.bad_words)
        self._tabled[row] = uses_tables(sampling)
        if not self._tabled[row]:
            return
        self._penalties[:, row] = sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty
        self._counted[row] = sequence.prompt_len
        prompt, allowed, biased, biases = upload(
            self._device,
            np.array(sequence.tokens[: sequence.prompt_len]),
            np.array(sampling.allowed_ids),
            np.array(list(sampling.logit_bias)),
            np.array(list(sampling.logit_bias.values()), np.float32),
        )
        bias = self._bias[row].fill_(-torch.inf if sampling.allowed_ids else 0)
        bias.index_fill_(0, allowed.long(), 0).index_add_(0, biased, biases)
        self._history[row].zero_().index_fill_(0, prompt.long(), 1)

    def _admit_bad_words(self, row: int, words: tuple[tuple[int, ...], ...]) -> None:
        if not words:
            self._bad_words.pop(row, None)
            return
        shared = next((known for known in self._bad_words.values() if known.words is words), None)
        self._bad_words[row] = shared or BadWords(words)

    def apply(self, logits: Tensor, chunks: list[Chunk], rows: np.ndarray) -> Tensor:
        """The scores to sample from: `logits` itself if no sequence edits them, and otherwise a float32 copy."""
        tabled = np.flatnonzero(self._tabled[rows])
        bans = {
            index: found
            for index, chunk in enumerate(chunks)
            if chunk.sequence.sampling.min_tokens or chunk.sequence.sampling.bad_words
            if len(found := self._bans(chunk))
        }
        if not len(tabled) and not bans:
            return logits
        scores = logits.to(torch.float32, copy=True)
        if len(tabled):
            self._penalize(scores, [chunks[index] for index in tabled], tabled, rows[tabled])
        if bans:
            owners = np.repeat(list(bans), [len(found) for found in bans.values()])
            pairs = np.concatenate(list(bans.values()))
            indices, ban_rows, tokens, after = upload(self._device, owners, rows[owners], *pairs.T)
            banned = (after == ALWAYS) | (after == self._newest[ban_rows])
            places = indices.long() * scores.shape[1] + tokens
            scores.view(-1).index_add_(0, places, torch.where(banned, -torch.inf, 0.0))
        return scores

    def count(self, chunks: list[Chunk], rows: np.ndarray) -> None:
        """Add the tokens just sampled to their histories, but for those that follow drafts."""
        if certain := [chunks[index] for index in np.flatnonzero(self._tabled[rows]) if not chunks[index].drafts]:
            for chunk in certain:
                self._counted[chunk.sequence.row] = chunk.end + 1
            [sent] = upload(self._device, np.array([chunk.sequence.row for chunk in certain]))
            self._history[sent, self._newest[sent]] += 2

    def _add(self, history: Tensor, rows_and_tokens: list[tuple[int, int]]) -> None:
        if rows_and_tokens:
            rows, tokens = upload(self._device, *np.array(rows_and_tokens).T)
            history.view(-1).index_add_(0, rows.long() * history.shape[1] + tokens, torch.full_like(tokens, 2))

    def _penalize(self, scores: Tensor, chunks: list[Chunk], tabled: np.ndarray, table_rows: np.ndarray) -> None:
        certain = (chunk.sequence for chunk in chunks if not chunk.drafts)
        self._add(self._history, [(s.row, token) for s in certain for token in s.tokens[self._counted[s.row] :]])
        indices, rows, *penalties = upload(self._device, tabled, table_rows, *self._penalties[:, table_rows])
        repetition, frequency, presence = (penalty[:, None] for penalty in penalties)
        edited, history = scores[indices].add_(self._bias[rows]), self._history[rows]
        self._add(history, [(index, token) for index, chunk in enumerate(chunks) for token in chunk.drafts])
        edited = torch.where(history > 0, torch.where(edited > 0, edited / repetition, edited * repetition), edited)
        counts = history.bitwise_right_shift_(1)
        scores[indices] = edited.sub_(frequency * counts).sub_(presence * (counts > 0)).clamp_(max=LARGEST_SCORE)

    def _bans(self, chunk: Chunk) -> np.ndarray:
        """Return the bans [count, 2] that `min_tokens` and the bad words put on the token at `chunk.end`."""
        sequence, sampling = chunk.sequence, chunk.sequence.sampling
        too_early = chunk.end - sequence.prompt_len < sampling.min_tokens
        bans = as_bans(sampling.stop_ids if too_early else ())
        if not sampling.bad_words:
            return bans
        bad_words = self._bad_words[sequence.row]
        first = max(chunk.end - bad_words.max_length, sequence.prompt_len)
        output = sequence.tokens[first : chunk.end] + chunk.drafts[max(first - len(sequence.tokens), 0) :]
        return np.concatenate([bans, bad_words.bans(output, last_in_flight=first + len(output) < chunk.end)])
