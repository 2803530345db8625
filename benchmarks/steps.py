"""Where the device's time goes in a workload: `python -m benchmarks.steps llama-8b single long`.

With programmatic dependent launch, kernels overlap, so each is charged with the time from the end of the one before, or
from its own start if that is later, to its own end. The workload runs without the front, and a long one is sampled.
Idle time is overstated, since the device drains each time that the profiler starts.

A card at its power limit lowers its clock, so a kernel that moves fewer bytes can be faster in a workload although it
is no faster alone.
"""

import itertools
import sys
from collections import Counter

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.local import start, submit_workload
from relight.engine.loop import Engine

WINDOW, EVERY = 8, 64  # of every so many steps, the first few are profiled


def account(engine: Engine, name: str) -> Counter[str]:
    """Microseconds by kernel, for the whole workload."""
    spent = Counter[str]()
    submit_workload(engine, name)

    def advance(most: int) -> int:
        return sum(engine.advance() is not None for _ in range(most) if engine.busy)

    while engine.busy:
        prefilling = engine.scheduler.load().waiting  # such steps differ too much to stand for others
        torch.cuda.synchronize()
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            profiled = advance(WINDOW)
            torch.cuda.synchronize()
        weight = 1 if prefilling else 1 + advance(EVERY - WINDOW) / profiled
        events = [event for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        events.sort(key=lambda event: event.time_range.end)
        for before, event in itertools.pairwise(events):
            began = max(before.time_range.end, event.time_range.start)
            spent["idle"] += weight * (began - before.time_range.end)
            spent[event.name[:70]] += weight * (event.time_range.end - began)
    return spent


@torch.inference_mode()
def main(shape: str, *workloads: str) -> None:
    engine = start(shape)
    for name in workloads:
        total = (spent := account(engine, name)).total()
        print(f"{shape}, {name}: {total / 1000:,.1f} ms on {torch.cuda.get_device_name()}")
        for kernel, time in spent.most_common(14):
            print(f"{time / 1000:>10,.1f} ms {time / total:>6.1%}  {kernel}")


if __name__ == "__main__":
    main(*sys.argv[1:])
