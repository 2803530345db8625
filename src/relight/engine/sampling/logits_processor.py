"""Changes the logits before sampling: bias, allowed ids, penalties and bans."""

import numpy as np
import torch
from torch import Tensor

from relight.engine.copies import upload
from relight.engine.sampling.bad_words import ALWAYS, BadWords, as_bans
from relight.engine.sampling.rows import RowState
from relight.engine.step import Chunk, has_penalties_or_bias

LARGEST_SCORE = 1e30  # leaves room to divide by the lowest temperature


class LogitsProcessor:
    """Its tables have a row for each running sequence, which is rebuilt whenever the sequence is admitted."""

    def __init__(self, newest: Tensor, vocab_size: int, states: dict[int, RowState]) -> None:
        """`newest` has each row's latest token on the device, and `states` is the sampler's, by row."""
        self._newest, self._states = newest, states
        self._device = newest.device
        self._bias = newest.new_empty(len(newest), vocab_size, dtype=torch.float32)
        # Twice the times that a token was generated, plus 1 if it is in the prompt.
        self._counts = newest.new_empty(len(newest), vocab_size)
        self._num_counted = [0] * len(newest)  # how many of the sequence's tokens those take in
        self._penalties = np.zeros((3, len(newest)), np.float32)
        self._uses_tables, self._has_bans = np.zeros((2, len(newest)), bool)
        self._bad_words: dict[int, BadWords] = {}  # by row; the samples of a request share one

    def admit(self, row: int) -> None:
        """Set a row up from its new state."""
        state = self._states[row]
        sampling = state.sampling
        self._admit_bad_words(row, sampling.bad_words)
        self._has_bans[row] = bool(sampling.min_tokens or sampling.bad_words)
        self._uses_tables[row] = has_penalties_or_bias(sampling)
        if not self._uses_tables[row]:
            return
        self._penalties[:, row] = sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty
        self._num_counted[row] = state.prompt_len
        prompt, allowed, biased, biases = upload(
            self._device,
            np.array(state.history[: state.prompt_len]),
            np.array(sampling.allowed_ids),
            np.array(list(sampling.logit_bias)),
            np.array(list(sampling.logit_bias.values()), np.float32),
        )
        bias = self._bias[row].fill_(-torch.inf if sampling.allowed_ids else 0)
        bias.index_fill_(0, allowed.long(), 0).index_add_(0, biased, biases)
        self._counts[row].zero_().index_fill_(0, prompt.long(), 1)

    def apply(self, logits: Tensor, chunks: list[Chunk], rows: np.ndarray) -> Tensor:
        """Return the scores to sample from: `logits` itself if no sequence changes them, and else a float32 copy."""
        penalized = np.flatnonzero(self._uses_tables[rows])
        candidates = {index: self._find_bans(chunks[index]) for index in np.flatnonzero(self._has_bans[rows]).tolist()}
        bans = {index: found for index, found in candidates.items() if found is not None and len(found)}
        if not len(penalized) and not bans:
            return logits
        scores = logits.to(torch.float32, copy=True)
        if len(penalized):
            self._penalize(scores, [chunks[index] for index in penalized], penalized, rows[penalized])
        if bans:
            owners = np.repeat(list(bans), [len(found) for found in bans.values()])
            pairs = np.concatenate(list(bans.values()))
            indices, ban_rows, tokens, after = upload(self._device, owners, rows[owners], *pairs.T)
            banned = (after == ALWAYS) | (after == self._newest[ban_rows])
            places = indices.long() * scores.shape[1] + tokens
            scores.view(-1).index_add_(0, places, torch.where(banned, -torch.inf, 0.0))
        return scores

    def count_sampled(self, chunks: list[Chunk], rows: np.ndarray) -> None:
        """Add the tokens just sampled to the counts, except those that follow drafts, which may not stand."""
        certain = [chunks[index] for index in np.flatnonzero(self._uses_tables[rows]) if not chunks[index].drafts]
        if certain:
            for chunk in certain:
                self._num_counted[chunk.row] = chunk.end + 1
            [sent] = upload(self._device, np.array([chunk.row for chunk in certain]))
            self._counts[sent, self._newest[sent]] += 2

    def _admit_bad_words(self, row: int, words: tuple[tuple[int, ...], ...]) -> None:
        if not words:
            self._bad_words.pop(row, None)
            return
        shared = next((known for known in self._bad_words.values() if known.words is words), None)
        self._bad_words[row] = shared or BadWords(words)

    def _add_counts(self, counts: Tensor, rows_and_tokens: list[tuple[int, int]]) -> None:
        if rows_and_tokens:
            rows, tokens = upload(self._device, *np.array(rows_and_tokens).T)
            counts.view(-1).index_add_(0, rows.long() * counts.shape[1] + tokens, torch.full_like(tokens, 2))

    def _penalize(self, scores: Tensor, chunks: list[Chunk], penalized: np.ndarray, table_rows: np.ndarray) -> None:
        """Apply the bias and the penalties of `chunks` to the scores at the indices `penalized`, in place."""
        certain = (chunk.row for chunk in chunks if not chunk.drafts)
        uncounted = [(row, token) for row in certain for token in self._states[row].history[self._num_counted[row] :]]
        self._add_counts(self._counts, uncounted)
        indices, rows, *penalties = upload(self._device, penalized, table_rows, *self._penalties[:, table_rows])
        repetition, frequency, presence = (penalty[:, None] for penalty in penalties)
        edited, counts = scores[indices].add_(self._bias[rows]), self._counts[rows]
        self._add_counts(counts, [(index, token) for index, chunk in enumerate(chunks) for token in chunk.drafts])
        edited = torch.where(counts > 0, torch.where(edited > 0, edited / repetition, edited * repetition), edited)
        generated = counts.bitwise_right_shift_(1)
        scores[indices] = edited.sub_(frequency * generated).sub_(presence * (generated > 0)).clamp_(max=LARGEST_SCORE)

    def _find_bans(self, chunk: Chunk) -> np.ndarray | None:
        """Return the bans [count, 2] that `min_tokens` and the bad words put on the token at `chunk.end`, if any."""
        state = self._states[chunk.row]
        is_too_early = chunk.end - state.prompt_len < state.sampling.min_tokens
        stop_bans = as_bans(state.sampling.stop_ids) if is_too_early else None
        bad_words = self._bad_words.get(chunk.row)
        if bad_words is None:
            return stop_bans
        first = max(chunk.end - bad_words.max_length, state.prompt_len)
        output = [*state.history[first : chunk.end], *chunk.drafts[max(first - len(state.history), 0) :]]
        word_bans = bad_words.bans(output, last_in_flight=first + len(output) < chunk.end)
        return word_bans if stop_bans is None else np.concatenate([stop_bans, word_bans])
