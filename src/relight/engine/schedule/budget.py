"""The token budget of a step: it shrinks when memory runs out, and grows back later."""

import time
from collections.abc import Callable

PATIENCE, MOST_PATIENCE = 1.0, 60.0  # seconds before the budget doubles


class Budget:
    def __init__(self, ceiling: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._ceiling = self._tokens = ceiling
        self._clock = clock
        self._patience = PATIENCE
        self._shrunk_at = 0.0

    @property
    def tokens(self) -> int:
        if self._tokens == self._ceiling:
            return self._ceiling
        doublings = int((self._clock() - self._shrunk_at) / self._patience)
        return min(self._tokens << min(doublings, 32), self._ceiling)

    def shrink(self, failed_tokens: int) -> None:
        """A step of this many tokens did not fit. While growing back keeps failing, it is tried ever more rarely."""
        now = self._clock()
        if self._tokens == self._ceiling or now - self._shrunk_at > 10 * MOST_PATIENCE:
            self._patience = PATIENCE
        elif failed_tokens > self._tokens:
            self._patience = min(2 * self._patience, MOST_PATIENCE)
        self._tokens, self._shrunk_at = max(failed_tokens // 2, 1), now
