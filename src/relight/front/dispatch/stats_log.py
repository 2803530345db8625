"""The statistics log: a line every few seconds, while there is work."""

from collections import Counter
from time import monotonic

from relight.core.logs import supervisor_logger
from relight.core.messages import Load

logger = supervisor_logger("relight.stats")

INTERVAL = 10  # seconds


class StatsLog:
    def __init__(self) -> None:
        self._since = monotonic()
        self._before: Counter[str] = Counter()

    def note(self, counts: Counter[str], load: Load, num_unfinished: int, cache_tokens: int) -> None:
        """Log the rates since the last line, if the next one is due."""
        seconds = monotonic() - self._since
        if seconds < INTERVAL:
            return
        new = counts - self._before
        self._before, self._since = counts.copy(), self._since + seconds
        if new or num_unfinished:
            running = min(load.running, num_unfinished)
            drafted = new["draft_tokens"]
            logger.info(
                "%.0f prompt tokens/s, %.0f output tokens/s, %d running, %d waiting, KV cache %.0f%% held, "
                "%.0f%% of prompt tokens cached%s",
                *(new["prompt_tokens"] / seconds, new["generation_tokens"] / seconds),
                *(running, num_unfinished - running, 100 * load.held_tokens / max(cache_tokens, 1)),
                100 * new["prefix_cache_hits"] / max(new["prompt_tokens"], 1),
                f", {new['accepted_tokens'] / drafted:.0%} of drafted tokens accepted" if drafted else "",
            )
