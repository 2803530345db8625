"""Forces the end of a reply's reasoning once its thinking budget is spent.

Whether a token is forced depends on the token before, which the step before may still be sampling. The host waits for
that one as it does for a grammar's mask, but only once the budget is within reach.
"""

from dataclasses import dataclass

import numpy as np
import torch
from llguidance import LLTokenizer
from torch import Tensor

from relight.engine.copies import upload
from relight.engine.sampling.reasoning import Position, ReasoningTracker
from relight.engine.sampling.rows import RowState
from relight.engine.step import Chunk

NEVER = np.iinfo(np.int64).max
MAX_UNREAD_TOKENS = 256  # that a sequence gains between two looks at it, so that no step has many to read
UNREADABLE = "thinking_token_budget cannot be enforced: llguidance cannot read this model's tokenizer"


@dataclass(slots=True)
class _Reply:
    """What has been read of the reply in one row."""

    tracker: ReasoningTracker
    position: Position
    length: int  # of the sequence, as far as `position` takes it in


class ThinkingBudgets:
    """A row is set up from its sequence's tokens whenever that is admitted, so the result follows from the record."""

    def __init__(self, tokenizer: LLTokenizer | None, num_rows: int, states: dict[int, RowState]) -> None:
        self._tokenizer, self._states = tokenizer, states
        self._replies: dict[int, _Reply | None] = {}  # by row, while it may still reason; None without a tokenizer
        self._due = np.full(num_rows, NEVER)  # the position from which a row's chunks are looked at

    def admit(self, row: int) -> None:
        """Set a row up from its new state."""
        state = self._states[row]
        budget = state.sampling.thinking_budget
        if budget is None:
            self._forget(row)
            return
        self._due[row], self._replies[row] = 0, None
        if self._tokenizer:
            tracker = ReasoningTracker(budget, self._tokenizer.decode_bytes)
            self._replies[row] = _Reply(tracker, tracker.start, state.prompt_len)

    def find_due(self, chunks: list[Chunk], rows: np.ndarray) -> list[int]:
        """Return the indices of the chunks that have to be looked at in this step."""
        if not self._replies:
            return []
        due: list[int] = np.flatnonzero(self._due[rows] <= [chunk.end for chunk in chunks]).tolist()
        return due

    def apply(self, scores: Tensor, chunks: list[Chunk], due: list[int]) -> dict[int, str]:
        """Leave only the forced token in those rows of `scores` that have one. Return the rows that fail, and why.

        It overrides every other rule, except a grammar's mask: a reply never leaves its grammar.
        """
        if self._tokenizer is None:
            return dict.fromkeys(due, UNREADABLE)
        forced = [
            (index, token, bool(self._states[chunks[index].row].sampling.grammar))
            for index in due
            if (token := self._forced_token(chunks[index])) is not None
        ]
        if forced:
            indices, tokens, has_grammar = upload(scores.device, *np.array(forced).T)
            holds = (has_grammar == 0) | (scores[indices, tokens] > -torch.inf)
            scores[indices] = scores[indices].masked_fill_(holds[:, None], -torch.inf)
            scores[indices, tokens] = torch.where(holds, 0.0, -torch.inf)
        return {}

    def _forced_token(self, chunk: Chunk) -> int | None:
        reply = self._replies.get(chunk.row)
        if reply is None:
            return None
        tracker, state = reply.tracker, self._states[chunk.row]
        reply.position = tracker.advance(reply.position, state.history[reply.length :])
        reply.length = len(state.history)
        if tracker.is_final(reply.position):
            self._forget(chunk.row)
            return None
        tokens_left = tracker.tokens_left(reply.position)
        # One step early, so that the row gets as its `newest` the token before the first that may be forced.
        self._due[chunk.row] = reply.length + min(tokens_left, MAX_UNREAD_TOKENS) - 1
        if chunk.end - reply.length < tokens_left:
            return None
        unconfirmed = chunk.drafts
        if chunk.end > reply.length + len(chunk.drafts):
            assert state.newest, "the step that sampled the token in flight has looked at this row"
            unconfirmed = [state.newest.wait()]
        return tracker.forced_token(tracker.advance(reply.position, unconfirmed))

    def _forget(self, row: int) -> None:
        self._replies.pop(row, None)
        self._due[row] = NEVER
