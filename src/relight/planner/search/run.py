"""The search: each kind of instance apart, while a layout with it may be among the best; and then those layouts."""

import functools
import math
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from dataclasses import dataclass

from relight.planner.layout import Instance, Layout, Pool
from relight.planner.scenario import Scenario
from relight.planner.search.bounds import Bound, bound, sending_limit
from relight.planner.search.bracket import Bracket
from relight.planner.search.candidates import instances, layouts
from relight.planner.search.trial import Trial, affordable_sizes, run_trial

SCREENING_EFFORT, FINAL_EFFORT = 100_000, 600_000  # for each pool of a simulation, in decodes
SCREENING_TOLERANCE, FINAL_TOLERANCE = 1.10, 1.05
MAX_LOAD = 0.98  # of the bound; closer to it, a queue takes longer to build up than a trace lasts
FIRST_GUESS = 0.9  # of that
FINALISTS = 2  # colocated ones, and as many split ones, that differ in their parallel sizes
CONTENDER = 0.8  # of the best estimate in its family, that a finalist needs
HANDICAP = 0.97  # of an estimate, for each pool whose instances have several GPUs: a near-tie goes to the simpler one
CURVE = 0.75, 1.15  # of the goodput: further rates for the plot, of the best colocated and the best split layout


@dataclass(frozen=True)
class Plan:
    ranked: list[Bracket]  # the finalists that have any goodput, the best first
    bounds: dict[Instance, Bound]  # of all that fit
    num_layouts: int
    num_simulations: int


class Search:
    def __init__(self, scenario: Scenario, executor: Executor, show: Callable[[str, int, int], None]) -> None:
        """`show` hears the phase, its simulations so far, and those that are known to come in all."""
        self._scenario = scenario
        self._executor = executor
        self._show = show
        self._done: dict[str, int] = {}
        self._bounds = {instance: bound(scenario, instance) for instance in instances(scenario)}
        self._kinds = {each: self._apart(each) for each, best in self._bounds.items() if best.rate}
        self._ceilings = {each: self._ceiling(each) for each in layouts(scenario.options, self._kinds)}

    def run(self) -> Plan:
        while True:
            leaders = self._leading_layouts()
            if not self._advance("Instances", (self._kinds[pool.instance] for each in leaders for pool in each.pools)):
                break
        effort = math.inf if self._scenario.options.whole else FINAL_EFFORT
        finalists = [self._bracket(layout, estimate, effort, FINAL_TOLERANCE) for layout, estimate in leaders.items()]
        while self._advance("Finalists", finalists):
            pass
        ranked = sorted((each for each in finalists if each.at_most), key=lambda each: -each.at_most)
        best = {each.layout.is_split: each for each in reversed(ranked)}
        more = [
            (each, each.first._replace(rate=share * each.at_most, effort=SCREENING_EFFORT))
            for each in best.values()
            for share in CURVE
        ]
        self._simulate("Curves", more, curve_only=True)
        num_layouts = len(layouts(self._scenario.options, self._bounds))
        return Plan(ranked, self._bounds, num_layouts, sum(self._done.values()))

    def _apart(self, instance: Instance) -> Bracket:
        """Bracket one kind of instance by itself. It takes several, since the front evens out their load."""
        options = self._scenario.options
        gpus = options.gpus if instance.role == "engine" else options.gpus_per_node // 2
        layout = Layout((Pool(instance, max(gpus // instance.gpus, 1)),))
        return self._bracket(layout, FIRST_GUESS * self._ceiling(layout), SCREENING_EFFORT, SCREENING_TOLERANCE)

    def _bracket(self, layout: Layout, guess: float, effort: float, tolerance: float) -> Bracket:
        trial = Trial(layout, guess, affordable_sizes(self._scenario, layout, guess, effort), effort)
        return Bracket(trial, self._ceiling(layout), self._scenario.options.attainment, tolerance)

    def _ceiling(self, layout: Layout) -> float:
        rate = layout.servers * min(self._bounds[instance].rate * size for instance, size in layout.pools)
        return MAX_LOAD * (min(rate, sending_limit(self._scenario, layout)) if layout.is_split else rate)

    def _leading_layouts(self) -> dict[Layout, float]:
        """Return the most promising layouts with their goodputs, if each instance does as it did apart."""
        rates = {instance: each.at_most / each.layout.pools[0].size for instance, each in self._kinds.items()}
        estimates = {
            each: min(ceiling, *(each.servers * rates[instance] * size for instance, size in each.pools))
            for each, ceiling in self._ceilings.items()
        }
        ranked = sorted(filter(estimates.get, estimates), key=lambda each: -estimates[each] * _handicap(each))
        leaders = []
        for split in False, True:
            family = [each for each in ranked if each.is_split == split]
            family = [each for each in family if estimates[each] >= CONTENDER * estimates[family[0]]]
            leaders += _firsts(family, _parallel_sizes, FINALISTS)
            # The estimates are too coarse to settle the best one's counts, or its step budget.
            alike = [each for each in family if _parallel_sizes(each) == _parallel_sizes(family[0])]
            leaders += _firsts(alike, lambda each: each.pools[0].size if each.is_split else each, 2)
        return {each: estimates[each] for each in leaders}

    def _advance(self, phase: str, brackets: Iterable[Bracket]) -> bool:
        """Run one more simulation for each bracket that is not settled, and say whether there was any."""
        jobs = [(each, trial) for each in dict.fromkeys(brackets) if (trial := each.next_trial())]
        self._simulate(phase, jobs)
        return bool(jobs)

    def _simulate(self, phase: str, jobs: list[tuple[Bracket, Trial]], *, curve_only: bool = False) -> None:
        total = self._done.setdefault(phase, 0) + len(jobs)
        self._show(phase, self._done[phase], total)
        outcomes = self._executor.map(functools.partial(run_trial, self._scenario), [trial for _, trial in jobs])
        for (bracket, _), outcome in zip(jobs, outcomes, strict=True):
            (bracket.further if curve_only else bracket.outcomes).append(outcome)
            self._done[phase] += 1
            self._show(phase, self._done[phase], total)


def _handicap(layout: Layout) -> float:
    return HANDICAP ** sum(instance.gpus > 1 for instance, _ in layout.pools)


def _parallel_sizes(layout: Layout) -> object:
    return layout.servers, *((instance.tensor_size, instance.pipeline_size) for instance, _ in layout.pools)


def _firsts(ranked: list[Layout], key: Callable[[Layout], object], count: int) -> list[Layout]:
    """Return the first layout with each of the first `count` keys."""
    firsts: dict[object, Layout] = {}
    for layout in ranked:
        firsts.setdefault(key(layout), layout)
        if len(firsts) == count:
            break
    return list(firsts.values())
