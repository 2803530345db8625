"""What an instance could do at best, from its step times alone."""

import math
from typing import NamedTuple

import numpy as np

from relight.core.shard import Shard
from relight.planner.layout import Instance, Layout
from relight.planner.scenario import Scenario
from relight.planner.timing.costs import GB, Costs
from relight.planner.timing.memory import CacheSize, handed_over_bytes, stage_shards
from relight.planner.timing.work import Work, decode_work

LOADS = np.geomspace(1e-4, 1, 300).tolist()  # shares of the largest step


class Bound(NamedTuple):
    """An instance at its best. `ttft` and `tpot` are of a lone request, with a prompt at the target's percentile."""

    ttft: float
    tpot: float
    states: list[tuple[float, float]]  # rising rates with their TPOT; none if even such a request misses a limit

    @property
    def rate(self) -> float:
        return self.states[-1][0] if self.states else 0

    def tpot_at(self, rate: float) -> float:
        return next((tpot for most, tpot in self.states if most >= rate), self.states[-1][1])


def bound(scenario: Scenario, instance: Instance) -> Bound:
    workload, costs = scenario.workload, Costs(scenario, instance)
    prompt = workload.prompt_at(scenario.options.attainment)
    ttft = tpot = 0.0
    if instance.role != "decode":
        ttft = scenario.fit.round_trip + _lone_prefill(costs, instance, workload.prefix_len, prompt)
    if instance.role != "prefill" and workload.mean_decodes:
        tpot = sum(costs.step(decode_work(1, workload.prefix_len + prompt)))
    hopeless = ttft > scenario.ttft or tpot > scenario.tpot
    return Bound(ttft, tpot, [] if hopeless else _steady_states(scenario, instance, costs))


def sending_limit(scenario: Scenario, layout: Layout) -> float:
    """Return the rate at which KV fills the prefill nodes' links. Only the receivers' links are simulated."""
    if not layout.pools[-1].instance.remote:
        return math.inf
    options, (prefill, size) = scenario.options, layout.pools[0]
    request_bytes = handed_over_bytes(scenario, Shard(scenario.spec), scenario.workload.mean_prompt)
    nodes = math.ceil(size * prefill.gpus / options.gpus_per_node)
    return nodes * options.network_bandwidth * GB / request_bytes


def _stages(costs: Costs, work: Work, head_start: float = 0) -> list[float]:
    """Return each stage's seconds for a step. The host has had `head_start` seconds to launch it."""
    return [max(seconds, costs.launch(work) - head_start) for seconds in costs.step(work)]


def _lone_prefill(costs: Costs, instance: Instance, first: int, length: int) -> float:
    seconds = 0.0
    for start in range(first, first + length, instance.budget):
        count = min(instance.budget, first + length - start)
        stages = _stages(costs, Work(count, 1, 0, count * (start + count / 2), start))
        seconds += stages[0] if start + count < first + length else sum(stages)
    return seconds


def _sequences_that_fit(scenario: Scenario, cache: CacheSize) -> float:
    """Return how many average sequences the cache holds. They share what they still read of the prefix."""
    workload, block_size = scenario.workload, cache.config.block_size
    shared_pages, own_pages = float(cache.config.recurrent.state), float(sum(cache.config.recurrent))
    for policy, pages_per_block in cache.config.groups:
        freed = policy.first_needed(round(workload.prefix_len + workload.mean_context)) * block_size
        shared_pages += max(workload.prefix_len - freed, 0) / block_size * pages_per_block
        own_tokens = workload.mean_context - max(freed - workload.prefix_len, 0)
        own_pages += (own_tokens / block_size + 0.5) * pages_per_block
    return (cache.num_pages - shared_pages) / own_pages


def _steady_states(scenario: Scenario, instance: Instance, costs: Costs) -> list[tuple[float, float]]:
    """List rising rates with their TPOT, as if all requests were average and came at even gaps."""
    workload = scenario.workload
    prompt = 0 if instance.role == "decode" else workload.mean_prompt
    decodes = 0 if instance.role == "prefill" else workload.mean_decodes
    max_decodes = min(costs.max_num_seqs, _sequences_that_fit(scenario, costs.cache)) / instance.pipeline_size
    most = min(instance.budget / (prompt + decodes), max_decodes / decodes if decodes else costs.max_num_seqs)
    pulled_bytes = handed_over_bytes(scenario, stage_shards(scenario, instance)[0], workload.mean_prompt)
    link = 1 / costs.pull(pulled_bytes) if instance.role == "decode" else math.inf

    def step(batch: float, chunk: float, head_start: float = 0) -> list[float]:
        tokens, keys = max(round(batch + chunk), 1), batch * (workload.prefix_len + workload.mean_context)
        pairs = chunk / workload.mean_prompt * workload.mean_pairs
        work = Work(tokens, min(math.ceil(batch) or 1, tokens), keys, pairs)
        return _stages(costs, work.behind_prefix(batch, workload.prefix_len), head_start)

    states: list[tuple[float, float]] = []
    for load in LOADS:
        requests = load * most  # that an average step serves
        batch = requests * decodes
        chunk = min(max(requests, 1) * prompt, instance.budget - batch)
        mixed = requests * prompt / chunk if prompt else 0  # the share of steps that have one
        plain = step(batch, 0)
        longer = step(batch, chunk, plain[0] if decodes else 0)
        stages = [mixed * a + (1 - mixed) * b for a, b in zip(longer, plain, strict=True)]
        rate, tpot = min(requests / max(stages), link), sum(stages) if decodes else 0
        if tpot <= scenario.tpot and (not states or rate > states[-1][0]):
            states.append((rate, tpot))
    return states
