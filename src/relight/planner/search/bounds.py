"""What an instance could do at best, from its step times alone."""

import math
from typing import NamedTuple

import numpy as np

from relight.planner.layout import Instance
from relight.planner.scenario import Scenario
from relight.planner.timing.costs import Costs
from relight.planner.timing.work import Work, decode_work

LOADS = np.geomspace(1e-4, 1, 500).tolist()  # shares of the largest step


class Bound(NamedTuple):
    """The first two are of a request that has the instance to itself, and is longer than those that may miss."""

    ttft: float
    tpot: float
    rate: float  # requests a second; 0 if even such a request misses a limit
    step: float  # the seconds between two tokens at that rate


def bound(scenario: Scenario, instance: Instance) -> Bound:
    workload, costs = scenario.workload, Costs(scenario, instance)
    prompt = workload.prompt_at(scenario.options.attainment)
    ttft = tpot = 0.0
    if instance.role != "decode":
        ttft = scenario.fit.round_trip + _lone_prefill(costs, instance, workload.prefix_len, prompt)
    if instance.role != "prefill" and workload.mean_decodes:
        tpot = sum(costs.step(decode_work(1, workload.prefix_len + prompt)))
    if ttft > scenario.ttft or tpot > scenario.tpot:
        return Bound(ttft, tpot, 0, tpot)
    return Bound(ttft, tpot, *_best_steady_state(scenario, instance, costs))


def _lone_prefill(costs: Costs, instance: Instance, first: int, length: int) -> float:
    seconds = 0.0
    for start in range(first, first + length, instance.budget):
        count = min(instance.budget, first + length - start)
        stages = costs.step(Work(count, 1, 0, count * (start + count / 2), start))
        seconds += stages[0] if start + count < first + length else sum(stages)
    return seconds


def _best_steady_state(scenario: Scenario, instance: Instance, costs: Costs) -> tuple[float, float]:
    """The highest rate, and its time between tokens, if every step were the same. Uneven steps are less efficient."""
    workload, block_size = scenario.workload, scenario.profile.engine.block_size
    prompt, pairs = (0, 0) if instance.role == "decode" else (workload.mean_prompt, workload.mean_pairs)
    decodes = 0 if instance.role == "prefill" else workload.mean_decodes
    room = (costs.num_blocks * block_size - workload.prefix_len) / (workload.mean_context + block_size / 2)
    most_decodes = min(costs.max_num_seqs, room) / instance.pipeline_size
    most = min(instance.budget / (prompt + decodes), most_decodes / decodes if decodes else costs.max_num_seqs)
    link = 1 / costs.pull(workload.mean_prompt / block_size) if instance.role == "decode" else math.inf
    best = 0.0, 0.0
    for load in LOADS:
        requests = load * most  # that a step serves, in all
        tokens = max(round(requests * (prompt + decodes)), 1)
        keys = requests * decodes * (workload.prefix_len + workload.mean_context)
        stages = costs.step(Work(tokens, min(math.ceil(requests * decodes) or 1, tokens), keys, requests * pairs))
        if (rate := min(requests / max(stages), link)) > best[0] and (not decodes or sum(stages) <= scenario.tpot):
            best = rate, sum(stages)
    return best
