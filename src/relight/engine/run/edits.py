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

    def admit(self, sequence: Sequence) -> None:
        sampling, row = sequence.sampling, sequence.row
        self._tabled[row] = uses_tables(sampling)
        if not self._tabled[row]:
            return
        self._penalties[:, row] = sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty
        tokens, allowed, biased, biases = upload(
            self._device,
            np.array(sequence.tokens),
            np.array(sampling.allowed_ids),
            np.array(list(sampling.logit_bias)),
            np.array(list(sampling.logit_bias.values()), np.float32),
        )
        bias = self._bias[row].fill_(-torch.inf if sampling.allowed_ids else 0)
        bias.index_fill_(0, allowed.long(), 0).index_add_(0, biased, biases)
        prompt, output = tokens[: sequence.prompt_len], tokens[sequence.prompt_len :]
        self._history[row].zero_().index_fill_(0, prompt.long(), 1).index_add_(0, output, torch.full_like(output, 2))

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
            self._penalize(scores, tabled, rows[tabled])
        if bans:
            indices, ban_rows, tokens, after = upload(self._device, *np.array(bans).T)
            banned = (after == ALWAYS) | (after == self._newest[ban_rows])
            places = indices.long() * scores.shape[1] + tokens
            scores.view(-1).index_add_(0, places, torch.where(banned, -torch.inf, 0.0))
        return scores

    def count(self, rows: np.ndarray) -> None:
        """Add the tokens just sampled for these rows to their histories."""
        if len(tabled := rows[self._tabled[rows]]):
            [sent] = upload(self._device, tabled)
            self._history[sent, self._newest[sent]] += 2

    def _penalize(self, scores: Tensor, tabled: np.ndarray, table_rows: np.ndarray) -> None:
        indices, rows, *penalties = upload(self._device, tabled, table_rows, *self._penalties[:, table_rows])
        repetition, frequency, presence = (penalty[:, None] for penalty in penalties)
        edited, history = scores[indices].add_(self._bias[rows]), self._history[rows]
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
            known = sequence.tokens[chunk.end - len(lead) : chunk.end]
            if known == lead:
                bans.append((token, ALWAYS))
            elif known == lead[:-1]:
                bans.append((token, lead[-1]))
    return bans
