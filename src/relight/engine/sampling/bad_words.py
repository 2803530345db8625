"""Finds the tokens that would complete a bad word."""

from array import array
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

ALWAYS = -1  # in place of the token that a ban depends on


class BadWords:
    """A request's bad words, arranged so that a step neither copies their tokens nor loops over the short ones.

    A *ban* is a pair: a token, and the token after which it may not come, or ALWAYS. A word's last two tokens make its
    ban, which applies once the output ends with the rest of the word.
    """

    def __init__(self, words: tuple[tuple[int, ...], ...]) -> None:
        self.words = words
        self.max_length = max(map(len, words))
        self._single = as_bans(word[0] for word in words if len(word) == 1)
        # The bans of the longer words, by the tokens before their last two.
        by_prefix: dict[bytes, list[tuple[int, int]]] = defaultdict(list)
        for word in words:
            if len(word) > 1:
                by_prefix[array("i", word[:-2]).tobytes()].append((word[-1], word[-2]))
        self._by_prefix = {prefix: np.array(bans) for prefix, bans in by_prefix.items()}

    def bans(self, output: list[int], last_in_flight: bool) -> np.ndarray:
        """Return the bans [count, 2] for the next token.

        `output` holds the last `max_length` generated tokens, but for one that is still in flight. Only the device can
        look at that one, so the bans that depend on it name it.
        """
        if not output and not last_in_flight:
            return self._single
        tokens_before_last = output if last_in_flight else output[:-1]
        before_last = array("i", tokens_before_last).tobytes()
        matched = [bans for prefix, bans in self._by_prefix.items() if before_last.endswith(prefix)]
        if not last_in_flight:
            matched = [as_bans(bans[bans[:, 1] == output[-1], 0]) for bans in matched]
        return np.concatenate([self._single, *matched])


def as_bans(tokens: Iterable[int]) -> np.ndarray:
    """Return bans [count, 2] of these tokens that depend on no other."""
    listed = np.fromiter(tokens, np.int64)
    return np.stack([listed, np.full_like(listed, ALWAYS)], axis=1)
