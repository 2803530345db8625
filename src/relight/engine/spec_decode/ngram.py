"""Drafts by lookup: what followed the last time that the sequence had the tokens with which it now ends."""

import itertools
import sys
from weakref import WeakKeyDictionary

from relight.engine.scheduler.sequence import Sequence
from relight.engine.step import Chunk, Step


class NgramProposer:
    """Keeps each sequence as a string with a character for each token, which Python searches at the speed of C."""

    cost = 0.02

    def __init__(self, lengths: range) -> None:
        self._lengths = lengths
        self._texts: WeakKeyDictionary[Sequence, str] = WeakKeyDictionary()

    def may_propose(self, sequence: Sequence) -> bool:
        return self._continuation(sequence) > 0

    def propose(self, wanted: dict[Sequence, int], step: Step, budget: int) -> list[list[int]]:
        return [self._draft(sequence, count) for sequence, count in wanted.items()]

    def note_accepted(self, sequence: Sequence, chunk: Chunk, num_accepted: int) -> None:
        pass

    def undo_round(self) -> None:
        pass

    def _draft(self, sequence: Sequence, count: int) -> list[int]:
        start = self._continuation(sequence)
        following = sequence.tokens[start : start + count] if start else []
        return list(itertools.islice(itertools.cycle(following), count))  # a match that reaches the end is a loop

    def _continuation(self, sequence: Sequence) -> int:
        """Return where the latest of the longest matches ends, or 0 if there is none."""
        text = self._texts.get(sequence, "")
        text += "".join([chr(token % sys.maxunicode) for token in sequence.tokens[len(text) :]])
        self._texts[sequence] = text
        found, bound = 0, len(text) - 1
        for length in self._lengths:  # a longer match contains a shorter one, so it ends no later
            if (place := text.rfind(text[-length:], 0, bound)) < 0:
                break
            found = bound = place + length
        return found
