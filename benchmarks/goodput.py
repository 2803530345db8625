"""The goodput of one colocated server: the highest rate at which 90% of requests meet both limits.

    python -m benchmarks.goodput --output goodput.json
    python -m benchmarks.goodput --workload chats --output chats.json
    python -m benchmarks.goodput --workload chats --output before.json --source ../older/src --first-share 0.8

The search begins at the simulator's prediction. The file has each rate's trace and results, and
`python -m benchmarks.prediction` holds the simulator against it.
"""

import argparse
import json
import math
import os
import tempfile
import time
import urllib.request
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.prediction import TARGET, predict_goodput, scenario_of
from benchmarks.serving import save_model
from relight.bench.local_server import local_server
from relight.bench.serve.options import ServeOptions
from relight.bench.serve.run import measure
from relight.bench.workloads import SHAPES
from relight.planner.search.bracket import crossing

MIN_STRIDE, MAX_STRIDE = 1.08, 1.6  # between rates, until one has passed and one has failed
WARM_UP_SECONDS, WARM_UP_OUTPUT = 2, 8
SERVER_FLAGS = ["--load-format=dummy", "--num-speculative-tokens=0"]  # a draft head with random weights only costs time


class Workload(NamedTuple):
    shape: str
    requests: dict  # keywords of `relight bench serve`
    limits: list[str]
    seconds: float  # for which requests arrive, or chats begin, at each rate
    usual_rate: float  # on an H100; the search begins there if there is no prediction


DISTINCT = {"random_input_len": 800, "random_output_len": 200, "random_range_ratio": 0.75, "seed": 0}
# Agents behind one system prompt: each turn adds a tool's result, and gets the next call.
CHATS = {"random_prefix_len": 16384, "random_turns": 3, "think_time": 0.1}
CHATS |= {"random_input_len": 200, "random_output_len": 64, "random_range_ratio": 0.5, "seed": 0}
WORKLOADS = {
    "distinct": Workload("llama-8b", DISTINCT, ["ttft:250", "tpot:20"], seconds=22, usual_rate=26),
    "chats": Workload("qwen3.6-35b-a3b", CHATS, ["ttft:1000", "tpot:30"], seconds=14, usual_rate=25),
}


def next_rate(runs: list[dict], tolerance: float) -> float | None:
    """Return the rate to try next, or None once one that failed is within `tolerance` times one that passed."""
    passed = max((run["request_rate"] for run in runs if run["slo_attainment"] >= TARGET), default=None)
    failed = min((run["request_rate"] for run in runs if run["slo_attainment"] < TARGET), default=None)
    if passed and failed:
        return round(math.sqrt(passed * failed), 2) if failed > tolerance * passed else None
    last = runs[-1]  # Near the limits, latencies grow about as the rate's square.
    load = math.sqrt(max(last[f"p90_{name}_ms"] / limit for name, limit in last["slo_ms"].items())) or MAX_STRIDE
    stride = min(max(1.03 * (1 / load if passed else load), MIN_STRIDE), MAX_STRIDE)
    return round(last["request_rate"] * (stride if passed else 1 / stride), 2)


def run_at(url: str, rate: float, seconds: float, requests: dict, limits: list[str]) -> dict:
    keywords = {"num_prompts": max(round(rate * seconds), 1), "goodput": limits, "metric_percentiles": "50,90,99"}
    return measure(rate, base_url=url, skip_tokenizer_init=True, **requests, **keywords)


def first_rate(prediction: Future[float], workload: Workload) -> float:
    if error := prediction.exception():  # The measurement is still worth making.
        print(f"there is no prediction, so the search begins at {workload.usual_rate}/s: {error!r}", flush=True)
        return workload.usual_rate
    print(f"predicted: {prediction.result():.2f}/s", flush=True)
    return prediction.result()


def describe(run: dict) -> str:
    times = ", ".join(f"{name} {run[f'p50_{name}_ms']:.1f} / {run[f'p90_{name}_ms']:.1f}" for name in ("ttft", "tpot"))
    return (
        f"{run['request_rate']:g}/s: attainment {run['slo_attainment']:.1%}, {run['failed']} failed, "
        f"{run['total_cached_tokens'] / max(run['total_input_tokens'], 1):.1%} cached; median / p90 ms: {times}; "
        f"the client's p99 lag: {max(run['p99_send_lag_ms'], run['p99_read_lag_ms']):.1f} ms"
    )


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    """Return the benchmark's arguments, and the other flags, which are the server's."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--output", type=Path, required=True, metavar="FILE", help="Written again after each rate.")
    add("--workload", choices=WORKLOADS, default="distinct")
    add("--shape", help="A built-in shape, or a folder with a config.json. Default: the workload's.")
    add("--limits", nargs=2, metavar=("ttft:MS", "tpot:MS"), help="Default: the workload's.")
    add("--seconds", type=float, help="How long requests arrive at each rate. Default: the workload's.")
    add("--source", type=Path, metavar="FOLDER", help="The `src` of another Relight, from which the server runs.")
    add("--profile", default="h100", help="For the prediction, as for `relight plan`.")
    add("--first-share", type=float, default=1, help="The share of the prediction that is tried first.")
    add("--first-rate", type=float, help="Requests a second, instead of the prediction.")
    add("--runs", type=int, default=5, help="The most rates that are tried.")
    add("--tolerance", type=float, default=1.02, help="Stop once a rate that failed is so near one that passed.")
    arguments, flags = parser.parse_known_args()
    if arguments.source and not (arguments.source / "relight/__init__.py").is_file():
        parser.error(f"{arguments.source} holds no package relight")
    return arguments, flags


def with_source(folder: Path) -> dict[str, str]:
    """Return an environment in which Python finds the `relight` of this folder, and all else where it does now."""
    paths = str(folder.resolve()), os.environ.get("PYTHONPATH")
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def main() -> None:
    arguments, flags = parse_arguments()
    workload = WORKLOADS[arguments.workload]
    shape, limits = arguments.shape or workload.shape, arguments.limits or workload.limits
    seconds, runs = arguments.seconds or workload.seconds, list[dict]()
    config = SHAPES.get(shape) or json.loads(Path(shape, "config.json").read_text())
    environment = with_source(arguments.source) if arguments.source else None

    def predict() -> float:
        scenario = scenario_of(shape, arguments.profile, ServeOptions(goodput=limits).limits(), workload.requests)
        return predict_goodput(scenario, seconds)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as threads:
        save_model(config, Path(folder))
        prediction = None if arguments.first_rate else threads.submit(predict)  # while the server starts
        with local_server(folder, [*SERVER_FLAGS, *flags], environment) as server:
            with urllib.request.urlopen(f"{server.url}/status") as reply:
                cache_tokens = json.load(reply)["kv"]["total_tokens"]
            saved = {"shape": shape, "flags": flags, "date": time.strftime("%Y-%m-%d"), "cache_tokens": cache_tokens}
            saved |= {"workload": workload.requests, "runs": runs}
            rate = round(arguments.first_share * first_rate(prediction, workload), 2) if prediction else None
            rate = rate or arguments.first_rate
            short = workload.requests | {"random_output_len": WARM_UP_OUTPUT}
            run_at(server.url, rate, WARM_UP_SECONDS, short, limits)
            while rate and len(runs) < arguments.runs:
                runs.append(run_at(server.url, rate, seconds, workload.requests, limits) | {"model_id": shape})
                arguments.output.write_text(json.dumps(saved, indent=1) + "\n")
                print(describe(runs[-1]), flush=True)
                rate = next_rate(runs, arguments.tolerance)
    if len({run["slo_attainment"] >= TARGET for run in runs}) == 2:
        print(f"goodput: {crossing([(run['request_rate'], run['slo_attainment']) for run in runs], TARGET):.2f}/s")
    else:
        print(f"the goodput lies beyond these rates; go on with --first-rate {rate}")


if __name__ == "__main__":
    main()
