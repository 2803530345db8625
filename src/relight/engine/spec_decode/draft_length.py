"""How many tokens to draft: the number that gives the most tokens a second, by measured acceptance and step times."""

import math
import statistics
from collections import defaultdict, deque
from dataclasses import dataclass, field

ACCEPTANCE_DECAY = 0.9  # what a round leaves of the evidence on acceptance
MIN_SPEEDUP = 1.03
PROBE_TIME_SHARE = 0.01  # of the time, which may be lost to finding out whether drafts have become useful
PLAIN_STEP_INTERVAL = 32  # rounds; then a step without drafts shows what they are compared with
MAX_UNMEASURED_LENGTH = 2  # the most, until their cost is measured


@dataclass
class Timings:
    """Of steps at about one load."""

    plain: deque[float] = field(default_factory=lambda: deque(maxlen=2))  # seconds
    rounds: int = 0  # since the last of those
    costs: deque[float] = field(default_factory=lambda: deque(maxlen=4))  # of a token for each sequence, in plain steps


class DraftLength:
    """A *round* is a step with drafts, and the *load* is its number of decoding sequences.

    A token is accepted with one chance whatever its place, and a round's time grows by the same for each token. Where
    no length pays, a *probe* of one token is drafted now and then.
    """

    def __init__(self, max_drafts: int, guessed_cost: float) -> None:
        self._max_drafts = max_drafts
        self._guessed_cost = guessed_cost
        self._accepted, self._compared = 2.0, 3.0  # hope, which fades like any evidence
        self._timings: defaultdict[int, Timings] = defaultdict(Timings)
        self._probe_debt = 0.0  # seconds that probes have lost, and that their share of the time has yet to cover
        self._probing = False  # the last probe could not show the cost, which is all that speaks against drafts

    def choose(self, load: int, *, timed: bool) -> int:
        """`timed` says that the step only decodes, so that its time will tell something."""
        timings = self._timings_at(load)
        if timed and (not timings.plain or timings.rounds >= PLAIN_STEP_INTERVAL):
            return 0
        return self._best_length(timings) or int(timed and (self._probing or self._probe_debt <= 0))

    def note_plain(self, load: int, seconds: float) -> None:
        timings = self._timings_at(load)
        timings.plain.append(seconds)
        timings.rounds = 0
        self._probe_debt = max(self._probe_debt - PROBE_TIME_SHARE * seconds, 0)

    def note_round(self, load: int, seconds: float, *, drafted: int, accepted: int, caught_up: bool) -> None:
        """`caught_up`: the time includes work that the drafter was behind with."""
        if not (timings := self._timings_at(load)).plain:
            return
        plain = min(timings.plain)
        if not self._best_length(timings):
            self._probing = caught_up and self._best_length(Timings()) > 0
            self._probe_debt = max(self._probe_debt + seconds - plain * (1 + accepted / load), 0)
        timings.rounds += 1
        if drafted and not caught_up:
            timings.costs.append(max(seconds / plain - 1, 0) * load / drafted)

    def note_verdicts(self, accepted: int, rejected: int) -> None:
        """Only a sequence's first wrong token counts as rejected."""
        self._accepted = ACCEPTANCE_DECAY * self._accepted + accepted
        self._compared = ACCEPTANCE_DECAY * self._compared + accepted + rejected

    def _timings_at(self, load: int) -> Timings:
        return self._timings[round(4 * math.log2(load))]

    def _best_length(self, timings: Timings) -> int:
        # One slow round may be a hiccup, so it takes two to outvote the guess.
        chance, cost = self._accepted / self._compared, statistics.median_low([self._guessed_cost, *timings.costs])
        best, best_speed, tokens = 0, MIN_SPEEDUP, 1.0
        for length in range(
            1, 1 + (self._max_drafts if timings.costs else min(self._max_drafts, MAX_UNMEASURED_LENGTH))
        ):
            tokens += chance**length
            if (speed := tokens / (1 + cost * length)) > best_speed:
                best, best_speed = length, speed
        return best
