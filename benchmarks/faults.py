"""Many faults in one server's life, with its memory read between them. The memory should stay flat.

    python -m benchmarks.faults --faults 200
    python -m benchmarks.faults --faults 25 --shape llama-1b

Without a shape the model is tiny. The faults are kills, freezes and failed assertions of the engine, so one keeper
lives through them all. Each reading is taken with the server idle and a standby warm. The script exits with status 1 if
a request is lost or changed.
"""

import argparse
import asyncio
import json
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from collections import Counter
from pathlib import Path

from benchmarks.limits import TINY
from relight.bench.chaos import make_bodies, run_chaos
from relight.bench.local_server import LocalServer, local_server
from relight.bench.scenarios import ChaosOptions
from relight.bench.workloads import SHAPES

READINGS = 5


def read_memory(server: LocalServer) -> str:
    """Give each process's resident size, which counts the shared memory that it has touched."""
    with urllib.request.urlopen(f"{server.url}/status") as reply:
        children = server.children(json.load(reply))
    processes = {"front": server.process} | {child["role"]: process for child, process in children}
    readings = [f"{role} {process.memory_info().rss / 2**20:.1f} MiB" for role, process in processes.items()]
    readings.append(f"{server.process.num_fds()} descriptors in the front")
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader"]
        used = dict(line.split(", ") for line in subprocess.check_output(query, text=True).splitlines())
        readings += [f"{child['role']} on the GPU {used.get(str(each.pid), 'unknown')}" for child, each in children]
    return ", ".join(readings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--shape", choices=SHAPES)
    arguments = parser.parse_args()
    config = SHAPES[arguments.shape] if arguments.shape else TINY
    options = ChaosOptions(faults=arguments.faults // READINGS, target="engine", interval=0.3, prompt_tokens=100)
    flags = ["--load-format=dummy", "--skip-tokenizer-init", "--step-timeout=2"]
    flags += ["--max-model-len=1024", "--kv-cache-tokens=2048", "--swap-space=0.25"]  # The streams overfill the cache.
    bodies, totals = make_bodies(options, config["vocab_size"]), Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        with local_server(folder, flags) as server:
            for seed in range(READINGS):
                report = asyncio.run(run_chaos(server, bodies, options, seed=seed))
                totals.update(requests=report.requests, lost=report.lost, changed=report.changed)
                totals.update(fault.signal for fault in report.faults)
                totals["faults"] += len(report.faults)
                print(f"after {totals['faults']} faults: {read_memory(server)}", flush=True)
    print(*(f"{name}: {count}" for name, count in sorted(totals.items())), sep="\n")
    sys.exit(bool(totals["lost"] or totals["changed"]))


if __name__ == "__main__":
    main()
