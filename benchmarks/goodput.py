"""The goodput of one colocated server: the highest rate at which 90% of requests meet both limits.

    python -m benchmarks.goodput --output goodput.json

The file has each rate's trace and results, and `python -m benchmarks.prediction` holds the simulator against it.
"""

import argparse
import json
import math
import tempfile
import time
import urllib.request
from pathlib import Path

from benchmarks.serving import save_model
from relight.bench.local_server import local_server
from relight.bench.serve.run import measure
from relight.bench.workloads import SHAPES

TARGET = 0.9
STRIDE = 1.12  # between rates, until one has passed and one has failed
WARM_UP_SECONDS = 2
WORKLOAD = {"random_input_len": 800, "random_output_len": 200, "random_range_ratio": 0.75, "seed": 0}
LIMITS = ["ttft:250", "tpot:20"]


def next_rate(runs: list[dict]) -> float:
    passed = max((run["request_rate"] for run in runs if run["slo_attainment"] >= TARGET), default=None)
    failed = min((run["request_rate"] for run in runs if run["slo_attainment"] < TARGET), default=None)
    return round(math.sqrt(passed * failed) if passed and failed else passed * STRIDE if passed else failed / STRIDE, 2)


def run_at(url: str, rate: float, seconds: float) -> dict:
    keywords = {"num_prompts": round(rate * seconds), "goodput": LIMITS, "metric_percentiles": "50,90,99"}
    return measure(rate, base_url=url, skip_tokenizer_init=True, **WORKLOAD, **keywords)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="llama-8b")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="Written again after each rate.")
    parser.add_argument("--first-rate", type=float, default=26, help="Requests a second.")
    parser.add_argument("--runs", type=int, default=5, help="How many rates are tried.")
    parser.add_argument("--seconds", type=float, default=22, help="How long requests arrive at each rate.")
    arguments, flags = parser.parse_known_args()  # the others are the server's
    with tempfile.TemporaryDirectory() as folder:
        save_model(SHAPES[arguments.shape], Path(folder))
        with local_server(folder, ["--load-format=dummy", *flags]) as server:
            with urllib.request.urlopen(f"{server.url}/status") as reply:
                cache_tokens = json.load(reply)["kv"]["total_tokens"]
            runs: list[dict] = []
            saved = {"shape": arguments.shape, "flags": flags, "date": time.strftime("%Y-%m-%d")}
            saved |= {"cache_tokens": cache_tokens, "workload": WORKLOAD, "runs": runs}
            run_at(server.url, arguments.first_rate, WARM_UP_SECONDS)
            for _ in range(arguments.runs):
                rate = next_rate(runs) if runs else arguments.first_rate
                runs.append(run := run_at(server.url, rate, arguments.seconds) | {"model_id": arguments.shape})
                arguments.output.write_text(json.dumps(saved, indent=1) + "\n")
                times = (
                    f"{name} {run[f'p50_{name}_ms']:.1f} / {run[f'p90_{name}_ms']:.1f}" for name in ("ttft", "tpot")
                )
                print(f"{rate:g}/s: attainment {run['slo_attainment']:.1%}; median / p90 ms:", *times, flush=True)


if __name__ == "__main__":
    main()
