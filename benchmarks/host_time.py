"""Times the host's share of a step: `python -m benchmarks.host_time llama-1b`.

The device is idle when each step begins, so the time is that of scheduling, launching and committing alone. Last, the
workload `batch`, whose requests share nothing, shows what the search for shared prefixes costs.
"""

import gc
import itertools
import statistics
import sys
import time
from unittest import mock

import torch

from benchmarks.local import record_ids, start, submit_workload
from relight.core.record import Record, Sampling
from relight.engine.loop import Engine
from relight.engine.runner.prefix_finder import PrefixFinder

BATCHES, PREFILL_TOKENS = (1, 32, 256), 2000


def time_steps(engine: Engine, num_requests: int, prompt_len: int, max_tokens: int) -> list[float]:
    """Run requests that share no prefix, and return the microseconds of each step."""
    for number in itertools.islice(record_ids, num_requests):
        prompt = [10 + number] + [7] * (prompt_len - 1)
        engine.scheduler.submit(Record(id=number, prompt=prompt, sampling=Sampling(max_tokens=max_tokens), seed=0))
    times = []
    while engine.busy:
        torch.cuda.synchronize()
        began = time.perf_counter()
        engine.advance()
        times.append((time.perf_counter() - began) * 1e6)
    return times


def time_search(engine: Engine) -> tuple[list[float], float]:
    """Run the workload `batch`, and return the seconds of each step's search for shared prefixes, and of the whole."""
    searches, find = [], PrefixFinder.find

    def timed_find(*arguments: object) -> object:
        began = time.perf_counter()
        found = find(*arguments)
        searches.append(time.perf_counter() - began)
        return found

    submit_workload(engine, "batch")
    began = time.perf_counter()
    with mock.patch.object(PrefixFinder, "find", timed_find):
        while engine.busy:
            engine.advance()
    return searches, time.perf_counter() - began


@torch.inference_mode()
def main(shape: str) -> None:
    engine = start(shape, kv_cache_tokens=400_000)  # With evictions, a thread would pin host memory meanwhile.
    gc.freeze()  # as an engine's process does
    for batch in BATCHES:
        print(f"decode, {batch}: {statistics.median(time_steps(engine, batch, 32, 500)):,.0f} µs")
    first_steps = [time_steps(engine, 1, PREFILL_TOKENS, 1)[0] for _ in range(30)]
    print(f"prefill, {PREFILL_TOKENS:,}: {statistics.median(first_steps):,.0f} µs")
    searches, seconds = time_search(engine)
    print(f"search: {1e6 * statistics.mean(searches):.1f} µs, which is {sum(searches) / seconds:.2%} of a step")


if __name__ == "__main__":
    main(*sys.argv[1:])
