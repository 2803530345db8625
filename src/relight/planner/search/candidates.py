"""The instances and the layouts that a model and a cluster allow."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator

from relight.core.errors import StartupError
from relight.core.shard import check_split, max_stages
from relight.planner.layout import Instance, Layout, Pool
from relight.planner.options import PlanOptions
from relight.planner.scenario import Scenario
from relight.planner.timing.memory import cache_size

BUDGETS = 2048, 512, 8192  # the server's default comes first, and wins a tie
DEEPER = 1, 2, 4  # times the shortest pipeline that holds the model


def instances(scenario: Scenario) -> list[Instance]:
    """List the kinds of instance whose cache holds the longest request."""
    options, most = scenario.options, scenario.profile.engine.max_num_batched_tokens
    budgets = list(dict.fromkeys(min(budget, most) for budget in BUDGETS))
    found = []
    for sizes in _sizes(scenario):
        found += [Instance("engine", *sizes, budget) for budget in budgets]
        if scenario.workload.mean_decodes and sizes[0] * sizes[1] < options.gpus:
            found += [Instance("prefill", *sizes, budget) for budget in budgets]
            found += [Instance("decode", *sizes, budgets[0], remote) for remote in {False, options.nodes > 1}]
    return found


def _sizes(scenario: Scenario) -> Iterator[tuple[int, int]]:
    spec, options = scenario.spec, scenario.options
    longest = scenario.workload.longest
    for ranks in range(1, options.gpus_per_node + 1):
        with contextlib.suppress(StartupError):
            check_split(spec, ranks, 1)
            depths = range(1, min(options.nodes * (options.gpus_per_node // ranks), max_stages(spec)) + 1)
            fitting = (n for n in depths if cache_size(scenario, Instance("engine", ranks, n)).holds(longest))
            if least := next(fitting, None):
                # The shortest may leave little for the cache, or GPUs unused.
                filling = next(n for n in depths if n >= least and (len(depths) % n == 0 or n == depths[-1]))
                chosen = {least + 1, *(n * factor for n in (least, filling) for factor in DEEPER)}
                yield from ((ranks, n) for n in depths if n in chosen)


def layouts(options: PlanOptions, kinds: Iterable[Instance]) -> list[Layout]:
    """List the layouts that leave too few GPUs for one more instance of their last pool."""
    roles: dict[str, list[Instance]] = {"engine": [], "prefill": [], "decode": []}
    for instance in kinds:
        roles[instance.role].append(instance)
    cluster = [options.gpus_per_node] * options.nodes
    found = [Layout((Pool(each, _fitting(each, cluster)),)) for each in roles["engine"]]
    for prefill, decode in itertools.product(roles["prefill"], roles["decode"]):
        nodes, servers = (cluster, 1) if decode.remote else (cluster[:1], options.nodes)
        for count in range(1, _fitting(prefill, nodes) + 1):
            if others := _fitting(decode, _left(Pool(prefill, count), nodes)):
                found.append(Layout((Pool(prefill, count), Pool(decode, others)), servers))
    return found


def _fitting(instance: Instance, nodes: list[int]) -> int:
    """Count the instances that fit, given each node's free GPUs. A stage lies on one node."""
    return sum(free // instance.tensor_size for free in nodes) // instance.pipeline_size


def _left(pool: Pool, nodes: list[int]) -> list[int]:
    ranks, stages, left = pool.instance.tensor_size, pool.size * pool.instance.pipeline_size, []
    for free in nodes:
        placed = min(free // ranks, stages)
        stages -= placed
        left.append(free - placed * ranks)
    return left
