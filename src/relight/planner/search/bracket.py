"""Closes in on a layout's goodput, one simulation at a time."""

import math
from collections.abc import Iterable

from relight.planner.layout import Layout
from relight.planner.search.trial import Outcome, Trial

LOWEST = 0.01  # of the ceiling; a layout that fails there has no goodput to speak of


class Bracket:
    def __init__(self, first: Trial, ceiling: float, target: float, tolerance: float) -> None:
        """It is settled once a rate that failed is within `tolerance` times one that passed."""
        self.first = first
        self.outcomes: list[Outcome] = []
        self.further: list[Outcome] = []  # for the plot alone
        self._ceiling = ceiling
        self._target = target
        self._tolerance = tolerance

    @property
    def layout(self) -> Layout:
        return self.first.layout

    @property
    def failed(self) -> Outcome | None:
        """The outcome with the lowest rate that missed the target."""
        return min((each for each in self.outcomes if each.overloaded or each.attainment < self._target), default=None)

    @property
    def passed(self) -> Outcome | None:
        """The outcome with the highest rate below every rate that missed the target."""
        failed = self.failed
        return max((each for each in self.outcomes if not failed or each.rate < failed.rate), default=None)

    @property
    def at_most(self) -> float:
        """An upper bound on the goodput, which is the goodput once the bracket is settled."""
        passed, failed = self.passed, self.failed
        if self.next_trial():
            return failed.rate if failed else self._ceiling
        if not passed or not failed or failed.attainment >= self._target:
            return passed.rate if passed else 0
        return crossing([(each.rate, each.attainment) for each in (passed, failed)], self._target)

    def next_trial(self) -> Trial | None:
        passed, failed = self.passed, self.failed
        stride = (0.999 * self._tolerance) ** 2 ** max(len(self.outcomes) - 1, 0)  # while one side is open
        if passed and failed:
            rate = math.sqrt(passed.rate * failed.rate) if failed.rate > self._tolerance * passed.rate else None
        elif passed:
            rate = min(passed.rate * stride, self._ceiling) if passed.rate < self._ceiling else None
        elif failed:
            lowest = LOWEST * self._ceiling
            rate = max(failed.rate / stride, lowest) if failed.rate > lowest else None
        else:
            rate = self.first.rate
        return self.first._replace(rate=rate) if rate else None


def crossing(points: Iterable[tuple[float, float]], target: float) -> float:
    """The rate at which attainment first falls through the target, on a line between the points on either side."""
    ordered = sorted(points)
    index = next((index for index, (_, attainment) in enumerate(ordered) if attainment < target), 0)
    if not index:
        raise ValueError(f"no two rates lie on either side of an attainment of {target}: {ordered}")
    (low, above), (high, below) = ordered[index - 1 : index + 1]
    return low + (high - low) * (above - target) / (above - below)
