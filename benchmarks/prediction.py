"""Holds the planner against what was measured on a GPU. It needs none itself.

    python -m benchmarks.prediction benchmarks/h100/goodput.json --others benchmarks/h100/{llama-1b,opt-6.7b}.json
    python -m benchmarks.prediction benchmarks/h100/chats.json

Each rate of `benchmarks.goodput` is simulated with the trace that the server got. The steps in the profiles of other
shapes are predicted from the planner's profile.
"""

import argparse
import json
import math
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from relight.bench.profile.file import Probe, Profile, read_profile
from relight.bench.workloads import SHAPES
from relight.cli.subject import shape_folder
from relight.planner.inputs import read_scenario
from relight.planner.layout import Instance, Layout, Pool
from relight.planner.options import PlanOptions
from relight.planner.scenario import Scenario
from relight.planner.search.bounds import bound
from relight.planner.search.bracket import Bracket, crossing
from relight.planner.search.trial import Trial, attainment, run_trial
from relight.planner.simulation.server import Request, Server
from relight.planner.simulation.trace import first_requests
from relight.planner.timing.costs import Costs
from relight.planner.timing.work import decode_work, probe_work

TARGET = 0.9
STRIDE, TOLERANCE = 1.2, 1.03  # between the simulated rates: at first, and in the end


def scenario_of(shape: str, profile: str, limits: dict[str, float], workload: dict) -> Scenario:
    """`shape` is a built-in one, or a model's folder."""
    options = PlanOptions(gpus=1, ttft_ms=limits["ttft"], tpot_ms=limits["tpot"], profile=profile)
    with shape_folder(shape) if shape in SHAPES else nullcontext(shape) as folder:
        return read_scenario(folder, options, workload)


def default_server(scenario: Scenario) -> Instance:
    return Instance("engine", budget=min(Instance("engine").budget, scenario.profile.engine.max_num_batched_tokens))


def replay(scenario: Scenario, rate: float, count: int) -> list[Request]:
    """Simulate what `relight bench serve` sends, to a server with default settings."""
    requests = first_requests(scenario, rate, count)
    Server(scenario, [Pool(default_server(scenario), 1)], requests).run()
    return requests


def predict_goodput(scenario: Scenario, seconds: float) -> float:
    """Find the goodput of runs in which requests arrive for so long. It knows of no measured run."""
    rate, attainments = bound(scenario, default_server(scenario)).rate, {}
    while (count := round(rate * seconds)) > 1:
        attainments[rate] = attainment(scenario, replay(scenario, rate, count))
        passed = max((each for each, share in attainments.items() if share >= TARGET), default=None)
        failed = min((each for each, share in attainments.items() if share < TARGET), default=None)
        if not (passed and failed):
            rate = rate * STRIDE if passed else rate / STRIDE
        elif failed > TOLERANCE * passed:
            rate = math.sqrt(passed * failed)
        else:
            return crossing(attainments.items(), TARGET)
    raise ValueError("the simulated server meets the limits at no rate")


def steady_goodput(scenario: Scenario) -> float:
    """Find the goodput as `relight plan` judges it. A run that begins with an idle server shows a little more."""
    instance = default_server(scenario)
    ceiling = bound(scenario, instance).rate
    bracket = Bracket(Trial(Layout((Pool(instance, 1),)), 0.9 * ceiling, (1,), math.inf), ceiling, TARGET, TOLERANCE)
    while trial := bracket.next_trial():
        bracket.outcomes.append(run_trial(scenario, trial))
    return bracket.at_most


def compare_goodput(saved: dict, profile: str) -> tuple[float, float]:
    """Measured and predicted."""
    runs = sorted(saved["runs"], key=lambda run: run["request_rate"])
    assert not saved["flags"], "only a server with default settings is simulated"
    scenario = scenario_of(saved["shape"], profile, runs[0]["slo_ms"], saved["workload"])
    print("rate: attainment, TTFT and TPOT in ms at the median and p90, and cached tokens; each measured / simulated")
    for run in runs:
        requests = replay(scenario, run["request_rate"], run["num_prompts"])
        assert run["failed"] or sum(each.output_len for each in requests) == run["total_output_tokens"], "another trace"
        shares = f"{run['slo_attainment']:.1%} / {attainment(scenario, requests):.1%}"
        times = (
            f"{run[f'p{p}_{name}_ms']:.1f} / {1000 * np.percentile([getattr(each, name) for each in requests], p):.1f}"
            for name in ("ttft", "tpot")
            for p in (50, 90)
        )
        cached = f"{run['total_cached_tokens']:,} / {sum(each.cached for each in requests):,}"
        print(f"{run['request_rate']:5.2f}: {shares}", *times, cached, sep="   ")
    measured = crossing([(run["request_rate"], run["slo_attainment"]) for run in runs], TARGET)
    return measured, predict_goodput(scenario, round(runs[0]["num_prompts"] / runs[0]["request_rate"]))


def step_errors(profile: str, other: Profile) -> list[float]:
    """For each of the other's probes, by what share the prediction is too slow."""
    scenario = scenario_of(other.model.name, profile, {"ttft": 1, "tpot": 1}, {})
    costs = Costs(scenario, Instance("engine", budget=other.engine.max_num_batched_tokens))

    def predicted(probe: Probe, steps: int, context: int) -> float:
        [plain], last = costs.step(decode_work(probe.decodes, context, probe.shared_len)), probe_work(probe, context)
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
    saved = json.loads(arguments.goodput.read_text())
    measured, predicted = compare_goodput(saved, arguments.profile)
    print(f"goodput: {measured:.2f} measured, {predicted:.2f} predicted ({predicted / measured - 1:+.1%})")
    scenario = scenario_of(saved["shape"], arguments.profile, saved["runs"][0]["slo_ms"], saved["workload"])
    print(f"in the steady state: {steady_goodput(scenario):.2f} predicted")
    for other in map(read_profile, arguments.others):
        errors = step_errors(arguments.profile, other)
        print(
            f"{other.model.name}, {len(errors)} kinds of step: a median error of {np.median(np.abs(errors)):.1%}, "
            f"from {min(errors):+.1%} to {max(errors):+.1%}"
        )


if __name__ == "__main__":
    main()
