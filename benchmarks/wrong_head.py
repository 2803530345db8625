"""What a draft head that is never right costs, with default settings. Compare the rates of two runs:

    python -m benchmarks.wrong_head qwen3.6-35b-a3b
    python -m benchmarks.wrong_head qwen3.6-35b-a3b mtp

Random weights are not enough to be wrong, since the shared noise can pick the same token for the head and the model.
So the head does all of its work, and is then made to draft token 0.
"""

import itertools
import sys
import time
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.local import start
from relight.bench.offline import WARM_UP_TOKENS
from relight.bench.workloads import WORKLOADS, Workload
from relight.core.record import Record, Sampling
from relight.engine.loop import Engine
from relight.engine.runner.forward import Forward

RUNS = {"single": 3, "batch": 1}


def spoil(head: Forward) -> None:
    compute_logits = head.compute_logits

    def favouring_zero(hidden: Tensor) -> Tensor:
        logits = compute_logits(hidden)
        logits[:, 0].fill_(1e4)
        return logits

    head.compute_logits = favouring_zero


def seconds(engine: Engine, workload: Workload, run: int, ids: Iterator[int], most_tokens: int = sys.maxsize) -> float:
    prompts = workload.prompts(run, engine.runner.model.spec.vocab_size)
    began = time.perf_counter()
    for prompt, (_, length), number in zip(prompts, workload.lengths(), ids, strict=False):
        sampling = Sampling(max_tokens=min(length, most_tokens), temperature=workload.temperature)
        engine.scheduler.submit(Record(id=number, prompt=prompt, sampling=sampling, seed=number))
    while engine.busy:
        engine.advance()
    return time.perf_counter() - began


@torch.inference_mode()
def main(shape: str, head: str | None = None) -> None:
    engine, ids = start(shape, draft=head), itertools.count()
    if engine.runner.draft:
        spoil(engine.runner.draft.forward)
    print(f"{shape} with {head or 'no head'}, on {torch.cuda.get_device_name()}")
    seconds(engine, WORKLOADS["single"], 0, ids, WARM_UP_TOKENS)
    for name, runs in RUNS.items():
        rates = (WORKLOADS[name].score(seconds(engine, WORKLOADS[name], 1 + run, ids)) for run in range(runs))
        figures, counts = ", ".join(f"{rate:,.1f}" for rate in rates), engine.scheduler.speculation.counts
        print(f"{name}: {figures} tokens/s; so far {counts.accepted_tokens} of {counts.draft_tokens} drafts were right")


if __name__ == "__main__":
    main(*sys.argv[1:])
