"""Holds the planner against what was measured on a GPU. It needs none itself.

    python -m benchmarks.prediction benchmarks/h100/goodput.json --others benchmarks/h100/{llama-1b,opt-6.7b}.json

Each rate of `benchmarks.goodput` is simulated with the trace that the server got. The steps in the profiles of other
shapes are predicted from the planner's profile.
"""

import argparse
import json
import random
from pathlib import Path

import numpy as np

from relight.bench.profile.file import Profile, read_profile
from relight.bench.serve.arrivals import arrival_times
from relight.bench.serve.options import ServeOptions
from relight.bench.serve.synthetic import random_lengths
from relight.cli.subject import shape_folder
from relight.planner.inputs import read_scenario
from relight.planner.layout import Instance, Pool
from relight.planner.options import PlanOptions
from relight.planner.scenario import Scenario
from relight.planner.search.bracket import crossing
from relight.planner.search.trial import attainment
from relight.planner.simulation.server import Request, Server
from relight.planner.timing.costs import Costs
from relight.planner.timing.work import decode_work, probe_work

TARGET = 0.9


def scenario_of(shape: str, profile: str, limits: dict[str, float], workload: dict) -> Scenario:
    options = PlanOptions(gpus=1, ttft_ms=limits["ttft"], tpot_ms=limits["tpot"], profile=profile)
    with shape_folder(shape) as folder:
        return read_scenario(folder, options, workload)


def replay(scenario: Scenario, workload: dict, rate: float, count: int) -> list[Request]:
    """What `relight bench serve` sends, to a server with default settings."""
    options = ServeOptions(**workload, num_prompts=count)
    lengths = random_lengths(random.Random(options.seed), options)
    requests = [
        Request(time, *each) for time, each in zip(arrival_times(count, rate, 1, options.seed), lengths, strict=True)
    ]
    Server(scenario, [Pool(Instance("engine"), 1)], requests).run()
    return requests


def compare_goodput(saved: dict, profile: str) -> tuple[float, float]:
    """Measured and predicted."""
    runs, workload = sorted(saved["runs"], key=lambda run: run["request_rate"]), saved["workload"]
    assert not saved["flags"], "only a server with default settings is simulated"
    scenario, predicted = scenario_of(saved["shape"], profile, runs[0]["slo_ms"], workload), {}
    print("rate: attainment, and TTFT and TPOT in ms at the median and p90; each measured / simulated")
    for run in runs:
        requests = replay(scenario, workload, rate := run["request_rate"], run["num_prompts"])
        assert sum(each.output_len for each in requests) == run["total_output_tokens"], "it is another trace"
        predicted[rate] = attainment(scenario, requests)
        times = (
            f"{run[f'p{p}_{name}_ms']:.1f} / {1000 * np.percentile([getattr(each, name) for each in requests], p):.1f}"
            for name in ("ttft", "tpot")
            for p in (50, 90)
        )
        print(f"{rate:5.2f}: {run['slo_attainment']:.1%} / {predicted[rate]:.1%}", *times, sep="   ")
    seconds = runs[0]["num_prompts"] / runs[0]["request_rate"]
    while min(predicted.values()) >= TARGET or predicted[min(predicted)] < TARGET:  # the prediction lies outside
        rate = max(predicted) * 1.03 if min(predicted.values()) >= TARGET else min(predicted) / 1.03
        predicted[rate] = attainment(scenario, replay(scenario, workload, rate, round(rate * seconds)))
    measured = [(run["request_rate"], run["slo_attainment"]) for run in runs]
    return crossing(measured, TARGET), crossing(predicted.items(), TARGET)


def step_errors(profile: str, other: Profile) -> list[float]:
    """For each of the other's probes, by what share the prediction is too slow."""
    scenario = scenario_of(other.model.name, profile, {"ttft": 1, "tpot": 1}, {})
    costs = Costs(scenario, Instance("engine", budget=other.engine.max_num_batched_tokens))

    def predicted(probe, steps: int, context: int) -> float:
        [plain], last = costs.step(decode_work(probe.decodes, context)), probe_work(probe, context)
        overlapped = min(steps - 1, 1) * plain  # the last step is launched while the one before runs
        return (steps - 1) * plain + max(costs.step(last)[0], costs.launch(last) - overlapped)

    ratios = ([predicted(probe, w.steps, w.context) / w.seconds for w in probe.windows] for probe in other.probes)
    return [float(np.median(each)) - 1 for each in ratios]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("goodput", type=Path, help="A file of `benchmarks.goodput`.")
    parser.add_argument("--profile", default="h100", help="As for `relight plan`.")
    parser.add_argument("--others", type=Path, nargs="+", default=[], help="Profiles of built-in shapes.")
    arguments = parser.parse_args()
    measured, predicted = compare_goodput(json.loads(arguments.goodput.read_text()), arguments.profile)
    print(f"goodput: {measured:.2f} measured, {predicted:.2f} predicted ({predicted / measured - 1:+.1%})")
    for other in map(read_profile, arguments.others):
        errors = step_errors(arguments.profile, other)
        print(
            f"{other.model.name}, {len(errors)} kinds of step: a median error of {np.median(np.abs(errors)):.1%}, "
            f"from {min(errors):+.1%} to {max(errors):+.1%}"
        )


if __name__ == "__main__":
    main()
