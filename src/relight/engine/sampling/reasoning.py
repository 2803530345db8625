"""Follows a reply through its reasoning, and says which token its thinking budget forces next.

Markers are matched on the tokens' bytes, as the reply's parser matches them on text, so it makes no difference in which
tokens the model spells one.
"""

import codecs
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from relight.core.record import ThinkingBudget

MAX_CHARACTER_BYTES = 4


class Position(NamedTuple):
    """Where a reply stands after some of its tokens."""

    phase: Literal["opening", "reasoning", "call", "answer"]
    tail: bytes = b""  # the last bytes of the phase, as far as they may be part of a marker or a character
    num_tokens: int = 0  # of reasoning so far, without its opener


class ReasoningTracker:
    """Has no state of its own, so drafted tokens leave no trace."""

    def __init__(self, budget: ThinkingBudget, decode_bytes: Callable[[list[int]], bytes]) -> None:
        self.start = Position("reasoning" if budget.has_begun else "opening")
        self._budget, self._decode_bytes = budget, decode_bytes
        # Each token of the closer, with the bytes of those before it. The last comes first.
        ids = list(budget.closer_ids)
        self._closing = [(decode_bytes(ids[:index]), token) for index, token in enumerate(ids)][::-1]
        self._tail_bytes = max(MAX_CHARACTER_BYTES, len(decode_bytes(ids)), *map(len, budget.call_bounds or ()))

    def advance(self, position: Position, tokens: Iterable[int]) -> Position:
        for token in tokens:
            if self.is_final(position):
                break
            position = self._after(position, token)
        return position

    def is_final(self, position: Position) -> bool:
        """Say whether the reply can have no more reasoning."""
        return position.phase == "answer" and self._budget.reopener_id is None

    def tokens_left(self, position: Position) -> int:
        """Return how many tokens at least will follow before one is forced."""
        return max(self._budget.max_tokens - position.num_tokens, 0)

    def forced_token(self, position: Position) -> int | None:
        """Return the closer's next token if the budget is spent. A character that has been begun is finished first."""
        overrun = position.num_tokens - self._budget.max_tokens
        if position.phase != "reasoning" or overrun < 0:
            return None
        if overrun < MAX_CHARACTER_BYTES - 1 and _ends_within_a_character(position.tail):
            return None
        return next(token for before, token in self._closing if position.tail.endswith(before))

    def _after(self, position: Position, token: int) -> Position:
        budget, (phase, tail, num_tokens) = self._budget, position
        if phase == "answer" and token != budget.reopener_id:
            return position
        text = tail + self._decode_bytes([token])
        if phase == "reasoning":
            num_tokens += 1
        elif phase != "call":
            text = text.lstrip()
            if not text.startswith(budget.opener):
                may_open = budget.opener.startswith(text)
                return Position("opening", text, num_tokens) if may_open else Position("answer", b"", num_tokens)
            text = text.removeprefix(budget.opener)
            phase = "reasoning"
        if budget.closer in text:
            return Position("answer", b"", num_tokens)
        if budget.call_bounds:
            start, end = budget.call_bounds
            if phase == "call" and end in text:
                phase, text = "reasoning", text.partition(end)[2]
            if phase == "reasoning" and start in text:
                phase, text = "call", text.partition(start)[2]
        return Position(phase, text[-self._tail_bytes :], num_tokens)


def _ends_within_a_character(text: bytes) -> bool:
    _, num_decoded = codecs.utf_8_decode(text, "ignore", False)
    return num_decoded < len(text)
