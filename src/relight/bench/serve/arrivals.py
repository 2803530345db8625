"""When each request is due."""

import math
import random
from itertools import accumulate


def arrival_times(count: int, rate: float, burstiness: float, seed: int) -> list[float]:
    """Seconds from the start. Gaps are gamma distributed with the shape `burstiness`, so 1 is a Poisson process.

    They are scaled to end at `count / rate`: otherwise the rate on offer would vary with the seed.
    """
    rng = random.Random(f"arrivals {seed}")
    gaps = [1.0 if burstiness == math.inf else rng.gammavariate(burstiness, 1) for _ in range(count)]
    times = list(accumulate(gaps))
    return [(time / times[-1] if times[-1] else 1) * count / rate for time in times]


def chat_arrival_times(count: int, turns: int, rate: float, burstiness: float, seed: int) -> list[float]:
    """Return when each chat begins, so that `count` requests come at `rate` in chats of `turns`, or a shorter last."""
    return arrival_times(math.ceil(count / turns), rate / turns, burstiness, seed)
