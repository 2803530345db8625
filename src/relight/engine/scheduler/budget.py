"""The token budget of a step: it shrinks when memory runs out, and grows back later."""

import math
import time
from collections.abc import Callable

PATIENCE, MAX_PATIENCE = 1.0, 60.0  # seconds before the budget doubles
EASE_IN = 0.1  # seconds


class Budget:
    def __init__(self, ceiling: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._ceiling = self._tokens = ceiling
        self._clock = clock
        self._patience = PATIENCE
        self._shrunk_at = self._eased_until = 0.0

    @property
    def tokens(self) -> int:
        now = self._clock()
        doublings = int((now - self._shrunk_at) / self._patience)
        ceiling = math.ceil(self._ceiling / 4) if now < self._eased_until else self._ceiling
        return min(self._tokens << min(doublings, 32), ceiling)

    def ease_in(self) -> None:
        """Keep the first steps short, so that after a take-over the first streams move early."""
        self._eased_until = self._clock() + EASE_IN

    def shrink(self, failed_tokens: int, *, fatal: bool = False) -> None:
        """A step of this many tokens did not fit. While growing back keeps failing, it is tried ever more rarely."""
        now = self._clock()
        if fatal:  # each try may cost a restart
            self._patience = MAX_PATIENCE
        elif self._tokens == self._ceiling or now - self._shrunk_at > 10 * MAX_PATIENCE:
            self._patience = PATIENCE
        elif failed_tokens > self._tokens:
            self._patience = min(2 * self._patience, MAX_PATIENCE)
        self._tokens, self._shrunk_at = max(failed_tokens // 2, 1), now
