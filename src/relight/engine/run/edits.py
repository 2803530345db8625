"""Edits to the logits before sampling: bias, allowed ids, penalties and bans."""

import numpy as np
import torch
from torch import Tensor

from relight.core.record import Sampling
from relight.engine.run.transfer import upload
from relight.engine.schedule.sequence import Sequence
from relight.engine.schedule.step import Chunk

ALWAYS = -1
LARGEST_SCORE = 1e30  # leaves room to divide by the lowest temperature


def uses_tables(sampling: Sampling) -> bool:
    penalties = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
    return bool(penalties or sampling.logit_bias or sampling.allowed_ids)


class LogitEdits:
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

    def admit(self, sequence: Sequence) -> None:
        sampling, row = sequence.sampling, sequence.row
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

    def apply(self, logits: Tensor, chunks: list[Chunk], rows: np.ndarray) -> Tensor:
        """The scores to sample from: `logits` itself if no sequence edits them, and otherwise a float32 copy."""
        tabled = np.flatnonzero(self._tabled[rows])
        bans = [
            (index, chunk.sequence.row, *ban)
            for index, chunk in enumerate(chunks)
            if chunk.sequence.sampling.min_tokens or chunk.sequence.sampling.bad_words
            for ban in _bans(chunk)
        ]
        if not len(tabled) and not bans:
            return logits
        scores = logits.to(torch.float32, copy=True)
        if len(tabled):
            self._penalize(scores, [chunks[index] for index in tabled], tabled, rows[tabled])
        if bans:
            indices, ban_rows, tokens, after = upload(self._device, *np.array(bans).T)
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


def _bans(chunk: Chunk) -> list[tuple[int, int]]:
    """The tokens that may not come at `chunk.end`, each with the token before it that this depends on, or ALWAYS.

    The token before may still be in flight, and then only the device can look at it.
    """
    sequence, sampling = chunk.sequence, chunk.sequence.sampling
    generated = chunk.end - sequence.prompt_len
    bans = [(token, ALWAYS) for token in sampling.stop_ids] if generated < sampling.min_tokens else []
    for *lead, token in sampling.bad_words:
        if len(lead) <= generated:
            first = chunk.end - len(lead)
            known = sequence.tokens[first : chunk.end] + chunk.drafts[max(first - len(sequence.tokens), 0) :]
            if known == lead:
                bans.append((token, ALWAYS))
            elif known == lead[:-1]:
                bans.append((token, lead[-1]))
    return bans
