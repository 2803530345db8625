"""Drafts by lookup: what followed the last time that the sequence had the tokens with which it now ends."""

import itertools
import sys
from weakref import WeakKeyDictionary

from relight.engine.scheduler.sequence import Sequence
from relight.engine.spec_decode.proposer import Proposer
from relight.engine.step import Chunk


class NgramProposer(Proposer):
    """Keeps each sequence as a string with a character for each token, which Python searches at the speed of C.

    It looks drafts up as late as it can, and takes the tokens that are still in flight to follow the same match.
    """

    cost = 0.02

    def __init__(self, lengths: range) -> None:
        self._lengths = lengths
        self._texts: WeakKeyDictionary[Sequence, str] = WeakKeyDictionary()

    def drafts(self, sequence: Sequence, chunk: Chunk, count: int) -> tuple[list[int], list[int]]:
        start, num_in_flight = self._continuation(sequence), chunk.end - len(sequence.tokens)
        following = sequence.tokens[start : start + num_in_flight + count] if start else []
        # A match that reaches the end is a loop.
        guess = list(itertools.islice(itertools.cycle(following), num_in_flight + count))
        return guess[num_in_flight - chunk.slack : num_in_flight], guess[num_in_flight:]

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
