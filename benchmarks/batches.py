"""What a batch costs: its rate against `LLM.generate`'s, a request's wait beside it, and its growth with the input.

    python -m benchmarks.batches llama-8b
    python -m benchmarks.batches tiny --workload cpu-batch --device cpu
    python -m benchmarks.batches tiny --lines 20000 200000 --device cpu

The weights are random, and the tokenizer is made up and of full size, so that the front has its text to make.
"""

import argparse
import asyncio
import gc
import json
import random
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import httpx
import psutil

from benchmarks.serving import save_model
from relight import LLM, AsyncLLM, SamplingParams
from relight.bench.local_server import local_server
from relight.bench.workloads import SHAPES, WORKLOADS, Workload, random_ids
from relight.cli import transfers
from relight.front.journal.journal import Journal
from relight.server.limiter import RequestLimiter
from relight.server.offline import OfflineBatch
from relight.server.options import ServerOptions
from relight.server.served import ServedModel

TINY_SIZES = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
TINY = SHAPES["llama-13b"] | TINY_SIZES | {"intermediate_size": 128, "vocab_size": 512}
PROMPT_TOKENS, NUM_PROBES, PROBE_GAP = 1024, 30, 0.3  # of the interactive requests; the gap is in seconds
RUNS_IN_THE_BATCH = 8


class Both(LLM, AsyncLLM):
    """One engine for both ways of running a workload, which saves a start."""


def bodies(workload: Workload, run: int, vocab_size: int) -> Iterator[dict]:
    for prompt, (_, length) in zip(workload.prompts(run, vocab_size), workload.lengths(), strict=True):
        yield {"prompt": prompt, "max_tokens": length, "temperature": workload.temperature, "ignore_eos": True}


def write_lines(file: Path, requests: Iterable[dict]) -> Path:
    with file.open("w") as lines:
        for number, body in enumerate(requests):
            print(json.dumps({"custom_id": str(number), "url": "/v1/completions", "body": body}), file=lines)
    return file


def generate(llm: LLM, requests: list[dict]) -> float:
    """Return the seconds that `LLM.generate` takes."""
    params = [SamplingParams(**{name: value for name, value in each.items() if name != "prompt"}) for each in requests]
    began = time.perf_counter()
    llm.generate([each["prompt"] for each in requests], params, use_tqdm=False)
    return time.perf_counter() - began


def run_batch(llm: AsyncLLM, source: Path, target: Path) -> float:
    """Return the seconds that the steps of `relight run-batch` take, without its start."""
    served = ServedModel(llm, ["model"], RequestLimiter(ServerOptions()))
    assert llm.identity  # which is made once, as part of the start
    began = time.perf_counter()
    with Journal(target.with_suffix(".journal")) as journal:
        batch = OfflineBatch(journal)
        batch.read_input(transfers.read_pieces(str(source)), served.options.max_body_bytes)
        batch.bind(served)
        asyncio.run(batch.run(served, None, lambda: None))
        transfers.write_file(target, batch.results())
    return time.perf_counter() - began


def compare_rates(folder: Path, workload: Workload, device: str) -> None:
    # With a host tier, the second run alone would pay for saving what it evicts of the first's blocks.
    with Both(folder, load_format="dummy", device=device, swap_space=0) as llm:
        warm_up, offline, batched = (list(bodies(workload, run, llm.spec.vocab_size)) for run in range(3))
        generate(llm, [each | {"max_tokens": 8} for each in warm_up[:64]])
        gc.freeze()
        seconds = generate(llm, offline)
        batch_seconds = run_batch(llm, write_lines(folder / "in.jsonl", batched), folder / "out.jsonl")
    results = map(json.loads, (folder / "out.jsonl").read_bytes().splitlines())
    assert sum(each["response"]["body"]["usage"]["completion_tokens"] for each in results) == workload.output_tokens
    rates = (
        f"{workload.output_tokens / seconds:,.0f} offline, {workload.output_tokens / batch_seconds:,.0f} by run-batch"
    )
    print(f"{llm.engine_info.device_name}, output tokens/s: {rates}, which is {seconds / batch_seconds:.1%}")


def compare_waits(folder: Path, workload: Workload, vocab_size: int, device: str) -> None:
    """Time first tokens on an idle server, and then from the start of a batch on, while it computes most prompts."""
    rng = random.Random(0)
    requests = (each for run in range(RUNS_IN_THE_BATCH) for each in bodies(workload, run, vocab_size))
    content = write_lines(folder / "long.jsonl", requests).read_bytes()
    flags = ["--load-format=dummy", f"--device={device}", "--no-standby", f"--state-dir={folder / 'state'}"]
    with (
        local_server(str(folder), flags) as server,
        httpx.Client(base_url=server.url, trust_env=False, timeout=120) as http,
    ):

        def first_token_ms(gap: float) -> float:
            time.sleep(rng.uniform(0, 2 * gap))
            body = {"prompt": random_ids(rng, PROMPT_TOKENS, vocab_size), "max_tokens": 1}
            return 1000 * http.post("/v1/completions", json=body).raise_for_status().elapsed.total_seconds()

        idle = statistics.median(first_token_ms(0) for _ in range(9))
        file = http.post("/v1/files", files={"file": content}, data={"purpose": "batch"}).json()
        body = {"input_file_id": file["id"], "endpoint": "/v1/completions", "completion_window": "24h"}
        route = f"/v1/batches/{http.post('/v1/batches', json=body).json()['id']}"
        while http.get(route).json()["status"] == "validating":
            time.sleep(0.05)
        delays = []
        while len(delays) < NUM_PROBES:
            delay = first_token_ms(PROBE_GAP) - idle
            if (batch := http.get(route).json())["status"] != "in_progress":
                break
            delays.append(delay)
    assert delays, f"the batch ended before the first request did: {batch}"
    later = f"{statistics.median(delays):.0f} ms later in the median, and {max(delays):.0f} ms at most"
    print(f"first token of {PROMPT_TOKENS}: {idle:.0f} ms when idle; beside a batch {later}, of {len(delays)} requests")
    print("in their order:", *(f"{delay:.0f}" for delay in delays))
    print(f"the batch had by then {batch['request_counts']}")


def measure_growth(folder: Path, num_lines: int, device: str) -> None:
    """Run the real command, and note the most memory that its own process has."""
    requests = ({"prompt": f"Line {number}", "max_tokens": 2} for number in range(num_lines))
    source, target = write_lines(folder / "in.jsonl", requests), folder / f"{num_lines}.jsonl"
    command = [sys.executable, "-m", "relight", "run-batch", "-i", source, "-o", target, "--model", folder]
    began, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen([*command, "--load-format=dummy", f"--device={device}"], stderr=log)
        while True:
            peak = max(peak, process.memory_info().rss)
            cpu_seconds = sum(process.cpu_times()[:2])
            try:
                status = process.wait(0.1)
                break
            except psutil.TimeoutExpired:
                continue
        log.seek(0)
        said = log.read()
    assert status == 0, said
    with target.open() as results:
        assert sum(json.loads(each)["error"] is None for each in results) == num_lines
    seconds = time.perf_counter() - began - float(re.search(r"loaded .* in ([\d.]+) s", said)[1])
    print(
        f"{num_lines:,} lines: {seconds:.1f} s without loading, {1000 * seconds / num_lines:.2f} ms a line; "
        f"the front took {cpu_seconds:.0f} s of CPU and at most {peak / 2**20:.0f} MiB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=[*SHAPES, "tiny"])
    parser.add_argument("--workload", choices=["batch", "cpu-batch"], default="batch")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--lines", type=int, nargs="+", default=[], help="Measure only inputs of these sizes.")
    arguments = parser.parse_args()
    config, workload = SHAPES.get(arguments.shape, TINY), WORKLOADS[arguments.workload]
    with tempfile.TemporaryDirectory() as name:
        save_model(config, folder := Path(name))
        for num_lines in arguments.lines:
            measure_growth(folder, num_lines, arguments.device)
        if not arguments.lines:
            compare_rates(folder, workload, arguments.device)
            compare_waits(folder, workload, config["vocab_size"], arguments.device)


if __name__ == "__main__":
    main()
