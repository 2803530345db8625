"""Chooses how many tokens to draft, for the most tokens a second by the measured acceptance and step times."""

import math
import statistics
from collections import defaultdict, deque
from dataclasses import dataclass, field

ACCEPTANCE_DECAY = 0.9  # each round multiplies the earlier counts of accepted and compared tokens by this
PRIOR_ACCEPTED, PRIOR_COMPARED = 2.0, 3.0  # decays like the observed counts
MIN_SPEEDUP = 1.03  # drafts that promise less are not made
PROBE_TIME_SHARE = 0.01  # the share of the time that probes may lose
PLAIN_STEP_INTERVAL = 32  # rounds, after which a step without drafts renews the time that they are compared with
MAX_UNMEASURED_LENGTH = 2  # the longest draft until the cost of drafting has been measured


@dataclass
class Timings:
    """The recent step times at about one load."""

    plain: deque[float] = field(default_factory=lambda: deque(maxlen=2))  # seconds for a step without drafts
    rounds: int = 0  # since the last step without drafts
    # What it adds to a step to draft one token for each sequence, as a share of a step without drafts.
    costs: deque[float] = field(default_factory=lambda: deque(maxlen=4))


class DraftLength:
    """Adapts the length of drafts to the acceptance rate and to the load, which is the number of decoding sequences.

    A *round* is a step with drafts, and a *plain* step has none. The estimate assumes that a token is accepted with
    the same probability at every position, and that each drafted token adds the same time to a round. Where no length
    pays, a *probe* of one token is drafted now and then, to find out whether drafts have become useful.
    """

    def __init__(self, max_drafts: int, guessed_cost: float) -> None:
        self._max_drafts = max_drafts
        self._guessed_cost = guessed_cost
        self._accepted, self._compared = PRIOR_ACCEPTED, PRIOR_COMPARED
        self._timings: defaultdict[int, Timings] = defaultdict(Timings)
        self._probe_debt = 0.0  # seconds that probes have lost, and that their share of the time has yet to cover
        self._probing = False  # the last probe could not show the cost, which is all that speaks against drafts

    def choose(self, load: int, *, timed: bool) -> int:
        """Return the number of tokens to draft for each sequence in the next step.

        `timed` says that the step only decodes, so that its time can serve as a measurement.
        """
        timings = self._timings_at(load)
        if timed and (not timings.plain or timings.rounds >= PLAIN_STEP_INTERVAL):
            return 0
        if length := self._best_length(timings):
            return length
        probe_is_due = self._probing or self._probe_debt <= 0
        return 1 if timed and probe_is_due else 0

    def note_plain(self, load: int, seconds: float) -> None:
        """Record the time of a step that only decoded, without drafts."""
        timings = self._timings_at(load)
        timings.plain.append(seconds)
        timings.rounds = 0
        self._probe_debt = max(self._probe_debt - PROBE_TIME_SHARE * seconds, 0)

    def note_round(self, load: int, seconds: float, *, drafted: int, accepted: int, caught_up: bool) -> None:
        """Record the time of a round. `caught_up` says that it includes tokens that the drafter was behind with."""
        timings = self._timings_at(load)
        if not timings.plain:
            return
        plain = min(timings.plain)
        if not self._best_length(timings):
            self._probing = caught_up and self._best_length(Timings()) > 0
            self._probe_debt = max(self._probe_debt + seconds - plain * (1 + accepted / load), 0)
        timings.rounds += 1
        if drafted and not caught_up:
            timings.costs.append(max(seconds / plain - 1, 0) * load / drafted)

    def note_verdicts(self, accepted: int, rejected: int) -> None:
        """Update the acceptance rate with a round's tokens. Only a sequence's first wrong one counts as rejected."""
        self._accepted = ACCEPTANCE_DECAY * self._accepted + accepted
        self._compared = ACCEPTANCE_DECAY * self._compared + accepted + rejected

    def _timings_at(self, load: int) -> Timings:
        """Return the timings for loads near this one. There are four buckets for each doubling."""
        return self._timings[round(4 * math.log2(load))]

    def _best_length(self, timings: Timings) -> int:
        """Return the length with the highest expected speedup, or 0 if none exceeds `MIN_SPEEDUP`."""
        acceptance_rate = self._accepted / self._compared
        # One slow round may be a hiccup, so it takes two to outvote the guess.
        cost = statistics.median_low([self._guessed_cost, *timings.costs])
        max_length = self._max_drafts if timings.costs else min(self._max_drafts, MAX_UNMEASURED_LENGTH)
        best_length, best_speedup = 0, MIN_SPEEDUP
        expected_tokens = 1.0
        for length in range(1, max_length + 1):
            expected_tokens += acceptance_rate**length
            speedup = expected_tokens / (1 + cost * length)
            if speedup > best_speedup:
                best_length, best_speedup = length, speedup
        return best_length
