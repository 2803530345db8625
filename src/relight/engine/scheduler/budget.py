"""The token budget of a step: it shrinks when memory runs out, and grows back later."""

import math
import time
from collections.abc import Callable

from relight.engine.step import GRAPH_TOKENS

MIN_DOUBLING_INTERVAL, MAX_DOUBLING_INTERVAL = 1.0, 60.0  # seconds before the budget doubles
EASE_IN_SECONDS = 0.1


class Budget:
    """Limits the tokens in a step. The limit halves when a step runs out of memory, and doubles at intervals after."""

    def __init__(self, max_tokens: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._max_tokens = self._tokens = max_tokens
        self._clock = clock
        self._doubling_interval = MIN_DOUBLING_INTERVAL
        self._shrunk_at = self._eased_until = 0.0

    @property
    def tokens(self) -> int:
        """Return the most tokens that a step may have now."""
        now = self._clock()
        doublings = int((now - self._shrunk_at) / self._doubling_interval)
        max_tokens = self._max_tokens
        if now < self._eased_until:
            max_tokens = min(math.ceil(max_tokens / 2), GRAPH_TOKENS)
        return min(self._tokens << min(doublings, 32), max_tokens)

    def ease_in(self) -> None:
        """Keep steps short and within a graph for a moment, so that after a take-over the first streams move early."""
        self._eased_until = self._clock() + EASE_IN_SECONDS

    def shrink(self, failed_tokens: int, *, fatal: bool = False) -> None:
        """Lower the budget to half of a step that ran out of memory. `fatal` says that the step ended its engine.

        While growing back keeps failing, it is tried ever more rarely.
        """
        now = self._clock()
        if fatal:  # each try may cost a restart
            self._doubling_interval = MAX_DOUBLING_INTERVAL
        elif self._tokens == self._max_tokens or now - self._shrunk_at > 10 * MAX_DOUBLING_INTERVAL:
            self._doubling_interval = MIN_DOUBLING_INTERVAL
        elif failed_tokens > self._tokens:
            self._doubling_interval = min(2 * self._doubling_interval, MAX_DOUBLING_INTERVAL)
        self._tokens = max(failed_tokens // 2, 1)
        self._shrunk_at = now
