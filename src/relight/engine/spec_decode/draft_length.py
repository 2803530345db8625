"""Chooses how many tokens each sequence drafts, for the most tokens a second by measured acceptance and step times."""

import math
import statistics
from collections import defaultdict, deque
from dataclasses import dataclass, field

import numpy as np

from relight.engine.step import Step

ACCEPTANCE_DECAY = 0.9  # each round multiplies the earlier counts of accepted and compared tokens by this
IDLE_DECAY = 0.99  # and each step a sequence's own counts by this, so that one which has stopped drafting tries again
PRIOR_ACCEPTED, PRIOR_COMPARED = 2.0, 3.0  # of all sequences together; decays like the observed counts
COMMON_WEIGHT = 2.0  # the rate of all sequences counts as so many of a sequence's own compared tokens
MIN_SPEEDUP = 1.03  # drafts that promise less are not made
MAX_PROBE_SHARE, MIN_PROBE_SHARE = 0.01, 0.0025  # of the time, which probes may lose
PROBE_DECAY = 0.93  # each round that accepts nothing multiplies that share by this
STALE_SHARE = 0.9  # a round that takes less of a plain step's time shows that this time no longer holds
PROBE_STEPS = 2  # so that one step both verifies drafts and makes some, with a draft model that has caught up
PLAIN_STEP_INTERVAL = 128  # rounds, after which a step without drafts renews the time that they are compared with
MAX_UNMEASURED_LENGTH = 2  # the longest draft until the cost of drafting has been measured
FREE_TOKENS = {"cuda": 128, "cpu": 16}  # low guesses; see `DraftLength`


@dataclass
class Timings:
    """The recent step times at about one load."""

    plain: deque[float] = field(default_factory=lambda: deque(maxlen=2))  # seconds for a step without drafts
    rounds: int = 0  # since the last step without drafts
    # What it adds to a step to draft one token for each sequence, as a share of a step without drafts.
    costs: deque[float] = field(default_factory=lambda: deque(maxlen=4))


class DraftLength:
    """Adapts the length of drafts to each sequence's acceptance rate, and to the load, which is their number.

    A *plain* step neither makes drafts nor verifies any. The estimate assumes that a sequence's tokens are accepted
    with the same probability at every depth, and that each drafted token adds the same time to a step. Where no draft
    pays, a *probe* of one token is drafted now and then, to find out whether drafts have become useful.
    """

    def __init__(self, num_rows: int, max_drafts: int, guessed_cost: float, free_tokens: int) -> None:
        """`free_tokens` is about the size of a step whose arithmetic takes as long as reading the weights."""
        self._max_drafts = max_drafts
        self._guessed_cost, self._free_tokens = guessed_cost, free_tokens
        self._common = np.array([PRIOR_ACCEPTED, PRIOR_COMPARED])  # the accepted tokens, and the compared ones
        self._own = np.zeros((num_rows, 2))  # the same for the sequence in each row
        self._verdicts: list[tuple[int, int, int]] = []  # of the step that is being committed: a row, and those two
        self._timings: defaultdict[int, Timings] = defaultdict(Timings)
        self._making_seconds: float | None = 0.0  # that the last step spent on making drafts, if that is known
        self._probe_debt = 0.0  # seconds that probes have lost, and that their share of the time has yet to cover
        self._probe_share = MAX_PROBE_SHARE
        self._is_probing = False  # whether the latest drafts were asked for only as a probe
        self._probe_steps_left = 0
        self._doubts_cost = False  # whether the measured cost alone spoke against drafts at the last probe

    def is_too_busy(self, num_prompt_tokens: int) -> bool:
        """Say whether a step's prompts keep the device computing, so that no draft can be worth verifying in it."""
        return num_prompt_tokens >= self._free_tokens

    def choose(self, rows: list[int], num_tokens: int, *, timed: bool) -> list[int]:
        """Return the number of tokens to draft for each of these rows' next chunks, in a step of `num_tokens`.

        `timed` says that the step only decodes, so that its time can serve as a measurement.
        """
        timings = self._timings_at(len(rows))
        if timed and (not timings.plain or timings.rounds >= PLAIN_STEP_INTERVAL):
            return [0] * len(rows)
        # One slow round may be a hiccup, so it takes two to outvote the guess.
        cost = statistics.median_low([self._guessed_cost, *timings.costs])
        max_length = self._max_drafts
        if len(timings.costs) < 2:  # One token is enough for a measurement, which takes several steps to come in.
            max_length = 1 if timed else min(max_length, MAX_UNMEASURED_LENGTH)
        guessed_cost = self._guessed_cost + min(num_tokens / self._free_tokens, 1)
        if len(timings.costs) < 2 or not timed:  # A busy server has few steps that can be timed.
            cost = max(cost, guessed_cost)
        accepted, compared = self._own[rows].T
        rates = (accepted + COMMON_WEIGHT * self._common[0] / self._common[1]) / (compared + COMMON_WEIGHT)
        lengths = _best_lengths(rates, cost, max_length)
        self._is_probing = not any(lengths)
        if self._is_probing and timed and (self._probe_steps_left or self._probe_debt <= 0):
            self._probe_steps_left = (self._probe_steps_left or PROBE_STEPS) - 1
            self._doubts_cost = any(_best_lengths(rates, guessed_cost, max_length))
            return [1] * len(rows)
        return lengths

    def note_admission(self, row: int) -> None:
        self._own[row] = 0

    def note_verdict(self, row: int, num_accepted: int, num_drafts: int) -> None:
        """Record what became of a sequence's drafts. Those after the first wrong one were never compared."""
        self._verdicts.append((row, num_accepted, min(num_accepted + 1, num_drafts)))

    def note_step(self, step: Step, seconds: float | None) -> None:
        """Take in a committed step's verdicts, and its time if it only decoded."""
        num_accepted = self._count_verdicts()
        load, is_plain = len(step.chunks), not step.is_round and not any(chunk.slack for chunk in step.chunks)
        timings = self._timings_at(load or 1)
        if seconds is not None and not is_plain and seconds < STALE_SHARE * min(timings.plain, default=0):
            timings.plain.clear()  # as after a graph's first launch, which is slow
        if seconds is None or not (is_plain or timings.plain):
            self._making_seconds = None if step.makes_drafts else 0.0
        elif is_plain:
            timings.plain.append(seconds)
            timings.rounds, self._making_seconds = 0, 0.0
            self._probe_debt = max(self._probe_debt - self._probe_share * seconds, 0)
        else:
            self._note_round(step, timings, seconds, num_accepted)

    def _count_verdicts(self) -> int:
        """Update the acceptance rates, and return how many tokens the step accepted."""
        self._own *= IDLE_DECAY
        if not self._verdicts:
            return 0
        verdicts, self._verdicts = np.array(self._verdicts), []
        rows, counts = verdicts[:, 0], verdicts[:, 1:]
        self._own[rows] = ACCEPTANCE_DECAY * self._own[rows] + counts
        self._common = ACCEPTANCE_DECAY * self._common + counts.sum(0)
        num_accepted = int(counts[:, 0].sum())
        self._probe_share = MAX_PROBE_SHARE if num_accepted else max(self._probe_share * PROBE_DECAY, MIN_PROBE_SHARE)
        return num_accepted

    def _note_round(self, step: Step, timings: Timings, seconds: float, num_accepted: int) -> None:
        """Charge the drafts that a step verifies with the time of making them too.

        A step that makes the next drafts has about that time in its own.
        """
        load, plain = len(step.chunks), min(timings.plain)
        timings.rounds += 1
        if self._is_probing:
            lost = max(seconds - plain, plain * self._guessed_cost * step.makes_drafts)
            self._probe_debt = max(self._probe_debt + lost - plain * num_accepted / load, 0)
            if step.draft_chunks and self._doubts_cost:  # A draft model has to catch up before its cost can be seen.
                self._probe_steps_left = PROBE_STEPS
        extra, num_drafts = max(seconds - plain, 0), step.num_tokens - load
        making = 0.0 if step.makes_drafts else self._making_seconds
        if num_drafts and making is not None and not step.draft_chunks:
            timings.costs.append((extra + making) / plain * load / num_drafts)
        if not step.makes_drafts:
            self._making_seconds = 0.0
        else:
            self._making_seconds = None if num_drafts or step.draft_chunks else extra

    def _timings_at(self, load: int) -> Timings:
        """Return the timings for loads near this one. There are four buckets for each doubling."""
        return self._timings[round(4 * math.log2(load))]


def _best_lengths(rates: np.ndarray, cost: float, max_length: int) -> list[int]:
    """Return the lengths with the highest expected speedup, or zeros if that does not exceed `MIN_SPEEDUP`.

    A draft is worth making if it yields tokens faster than the step as a whole does. Leaving out the others raises
    that bar, so this is repeated until the bar stays.
    """
    if rates.max() > cost:
        chances = rates[:, None].repeat(max_length, 1).cumprod(1)  # that each draft stands
        speedup = 1.0
        while True:
            is_worth = chances > cost * speedup
            found = (len(rates) + chances[is_worth].sum()) / (len(rates) + cost * np.count_nonzero(is_worth))
            if found <= speedup:
                break
            speedup = found
        if speedup > MIN_SPEEDUP:
            lengths: list[int] = is_worth.sum(1).tolist()
            return lengths
    return [0] * len(rates)
