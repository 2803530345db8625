"""One simulation of a layout at one rate: how large it is made, and how it is judged."""

import math
import statistics
from typing import NamedTuple

from relight.planner.layout import Layout, Pool
from relight.planner.scenario import Scenario
from relight.planner.search.bounds import bound
from relight.planner.simulation.server import Request, Server
from relight.planner.simulation.trace import new_requests, running_requests

MIN_SECONDS, USUAL_SECONDS = 5, 20
LIFETIMES = 3  # of an average request or chat, that a trace lasts at least
MIN_REQUESTS, USUAL_REQUESTS = 200, 2000
WARM_UP = 1 / 3  # of a trace
MAX_GROWTH = 0.02  # of the wait, in seconds a second; an overload of so much goes unnoticed
# What the scheduler takes for these, where one decode takes 1.
STEP_EFFORT, REQUEST_EFFORT, PROMPT_TOKEN_EFFORT = 10, 20, 0.04


class Trial(NamedTuple):
    layout: Layout
    rate: float  # requests a second, for all of it
    sizes: tuple[int, ...]  # how many instances of each pool are simulated, under their share of that
    effort: float  # that each pool may take


class Outcome(NamedTuple):
    rate: float
    attainment: float
    overloaded: bool  # the queue kept growing, so in time every request would be late
    ttft: float  # at the target's percentile
    tpot: float  # at the target's percentile
    unmeasured: float  # the share of time in steps that are larger than any in the profile
    seconds: float
    requests: int  # that were judged


def affordable_sizes(scenario: Scenario, layout: Layout, rate: float, effort: float) -> tuple[int, ...]:
    """Choose how many instances of each pool to simulate. The prefill ones must bring enough for the decode ones."""
    rate /= layout.servers
    seconds = max(_lifetimes(scenario, layout, rate), USUAL_SECONDS)
    sizes = [max(int(min(effort / seconds / _effort(scenario, pool, rate), pool.size)), 1) for pool in layout.pools]
    sizes[0] = max(sizes[0], math.ceil(layout.pools[0].size * sizes[-1] / layout.pools[-1].size))
    return tuple(sizes)


def run_trial(scenario: Scenario, trial: Trial) -> Outcome:
    layout, rate = trial.layout, trial.rate / trial.layout.servers
    pairs = list(zip(layout.pools, trial.sizes, strict=True))
    rates = [rate * size / pool.size for pool, size in pairs]
    affordable = trial.effort / max(size * _effort(scenario, pool, rate) for pool, size in pairs)
    wanted = min(max(USUAL_SECONDS, USUAL_REQUESTS / rates[-1]), affordable)
    seconds = max(wanted, MIN_SECONDS, MIN_REQUESTS / rates[-1], _lifetimes(scenario, layout, rate))

    alone = layout.pools[-1].instance.role == "prefill"
    requests = new_requests(scenario, rates[0], seconds, 0 if alone else rates[-1] / rates[0])
    running = running_requests(scenario, rates[-1], _tpot(scenario, layout.pools[-1], rate))
    server = Server(scenario, [Pool(pool.instance, size) for pool, size in pairs], running + requests)
    server.run(seconds)
    # In a steady state, those that end in some time are a fair sample. They need no trace beyond it.
    judged = [each for each in requests if WARM_UP * seconds < each.end < math.inf and (alone or each.decodes)]
    if len(judged) < 2:
        return Outcome(trial.rate, 0, True, math.inf, math.inf, server.unmeasured, seconds, 0)
    place = math.ceil(scenario.options.attainment * len(judged)) - 1
    return Outcome(
        rate=trial.rate,
        attainment=attainment(scenario, judged),
        overloaded=_growth(requests, seconds) > MAX_GROWTH,
        ttft=sorted(each.ttft for each in judged)[place],
        tpot=sorted(each.tpot for each in judged)[place],
        unmeasured=server.unmeasured,
        seconds=seconds,
        requests=len(judged),
    )


def attainment(scenario: Scenario, requests: list[Request]) -> float:
    return statistics.fmean(each.ttft <= scenario.ttft and each.tpot <= scenario.tpot for each in requests)


def _growth(requests: list[Request], seconds: float) -> float:
    """Return how fast the median wait grows from the middle third of the trace to the last, by when waits end."""
    thirds: list[list[float]] = [[], [], []]
    for each in requests:
        if each.under_way < seconds:
            thirds[int(3 * each.under_way / seconds)].append(each.under_way - each.arrival)
    _, middle, last = thirds
    return (statistics.median(last) - statistics.median(middle)) / (seconds / 3) if middle and last else math.inf


def _tpot(scenario: Scenario, pool: Pool, rate: float) -> float:
    """Return a pool's best TPOT under a server's rate. It is 0 for prefill instances."""
    return bound(scenario, pool.instance).tpot_at(rate / pool.size)


def _lifetimes(scenario: Scenario, layout: Layout, rate: float) -> float:
    workload = scenario.workload
    decoding = workload.mean_decodes * _tpot(scenario, layout.pools[-1], rate)
    turn = bound(scenario, layout.pools[0].instance).ttft + decoding
    return LIFETIMES * (workload.turns * turn + (workload.turns - 1) * workload.think_time)


def _effort(scenario: Scenario, pool: Pool, rate: float) -> float:
    """Estimate the effort of simulating one of a pool's instances for a second."""
    workload, instance, tpot = scenario.workload, pool.instance, _tpot(scenario, pool, rate)
    effort = REQUEST_EFFORT + PROMPT_TOKEN_EFFORT * (workload.mean_cached + workload.mean_prompt)
    steps = rate / pool.size * math.ceil(workload.mean_prompt / instance.budget)
    if tpot:
        effort += workload.mean_decodes
        steps = min(steps + rate / pool.size * workload.mean_decodes, instance.pipeline_size / tpot)
    return rate / pool.size * effort + STEP_EFFORT * steps
