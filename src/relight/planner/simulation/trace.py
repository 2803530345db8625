"""The requests of a simulation. Every rate has the same lengths and the same gaps, scaled."""

import itertools
import math
import random

from relight.bench.serve.arrivals import arrival_times
from relight.planner.scenario import Scenario
from relight.planner.simulation.server import Request


def new_requests(scenario: Scenario, rate: float, seconds: float, decoded: float = 1) -> list[Request]:
    """Poisson arrivals, of which the share `decoded` go on to a decode instance."""
    rng, lengths = random.Random(scenario.seed), itertools.cycle(scenario.workload.lengths)
    arrivals = arrival_times(math.ceil(rate * seconds), rate, 1, scenario.seed)
    return [Request(time, *next(lengths), decodes=rng.random() < decoded) for time in arrivals]


def running_requests(scenario: Scenario, rate: float, tpot: float) -> list[Request]:
    """Make the requests that a server would be decoding. An empty one is slow to fill, and looks fast until then."""
    lengths = scenario.workload.lengths
    span = tpot * max(output for _, output in lengths)
    earlier = zip(range(int(rate * span)), itertools.cycle(reversed(lengths)))
    requests = [Request(-number / rate, *each, made=1 + int(number / rate / tpot)) for number, each in earlier]
    return [each for each in reversed(requests) if each.made < each.output_len]
