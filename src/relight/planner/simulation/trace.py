"""The requests of a simulation. Every rate has the same lengths and the same gaps, scaled."""

import itertools
import math
import random

from relight.bench.serve.arrivals import chat_arrival_times
from relight.planner.scenario import Scenario
from relight.planner.simulation.server import Request


def new_requests(scenario: Scenario, rate: float, seconds: float, decoded: float = 1) -> list[Request]:
    """Make Poisson arrivals of chats, of which the share `decoded` go on to a decode instance."""
    return first_requests(scenario, rate, math.ceil(rate * seconds), decoded)


def first_requests(scenario: Scenario, rate: float, count: int, decoded: float = 1) -> list[Request]:
    """Make what `relight bench serve` sends with the same seed and `--num-prompts`."""
    rng, lengths, turns = (
        random.Random(scenario.seed),
        itertools.cycle(scenario.workload.lengths),
        scenario.workload.turns,
    )
    requests = []
    for time in chat_arrival_times(count, turns, rate, 1, scenario.seed):
        decodes = rng.random() < decoded
        requests.append(Request(time, *next(lengths), decodes=decodes))
        requests += [Request(math.inf, *next(lengths), decodes=decodes, follows=True) for _ in range(turns - 1)]
    return requests[:count]


def running_requests(scenario: Scenario, rate: float, tpot: float) -> list[Request]:
    """Make the requests that a server would be decoding. An empty one is slow to fill, and looks fast until then."""
    lengths = scenario.workload.lengths
    span = tpot * max(output for _, output in lengths)
    earlier = zip(range(int(rate * span)), itertools.cycle(reversed(lengths)))
    requests = [Request(-number / rate, *each, made=1 + int(number / rate / tpot)) for number, each in earlier]
    return [each for each in reversed(requests) if each.made < each.output_len]
