"""What a round of drafts costs, beside a plain step.

    python -m benchmarks.rounds llama-8b ngram         # only verifying
    python -m benchmarks.rounds llama-8b llama-1b
    python -m benchmarks.rounds qwen3.8-27b mtp

Each figure is wall-clock time from one step's result to the next, the host's work included. Drafts are held at their
default length, and what is accepted makes no difference to a round's cost. `verify` is a round whose drafts take no
time to make. With a head, even the plain step writes that head's keys and values.
"""

import itertools
import sys
import time

import torch

from benchmarks.local import start
from relight.core.record import Record, Sampling
from relight.engine.loop import Engine
from relight.engine.scheduler.interfaces import Speculation
from relight.engine.scheduler.sequence import Sequence
from relight.engine.spec_decode.proposer import Proposer
from relight.engine.spec_decode.rounds import Rounds
from relight.engine.step import Chunk

STEPS, SETTLING = 100, 20
LOADS = (1, 256), (1, 4096), (1, 32_000), (8, 1024), (32, 1024)  # sequences, and the tokens in each prompt
_ids = itertools.count()


class Zeros(Proposer):
    def drafts(self, sequence: Sequence, chunk: Chunk, count: int) -> tuple[list[int], list[int]]:
        return [0] * chunk.slack, [0] * count


def advance(engine: Engine, steps: int) -> None:
    while steps:
        assert engine.busy, "the sequences have ended early"
        steps -= bool(engine.advance())


def milliseconds(engine: Engine, speculation: Speculation, sequences: int, context: int) -> float:
    engine.scheduler.speculation = speculation
    ids, max_tokens = list(itertools.islice(_ids, sequences)), 2 * STEPS * (1 + engine.runner.shard.tables.max_drafts)
    for number, each in enumerate(ids):
        prompt = list(range(number, number + context))
        engine.scheduler.submit(Record(id=each, prompt=prompt, sampling=Sampling(max_tokens=max_tokens)))
    advance(engine, SETTLING)
    began = time.perf_counter()
    advance(engine, STEPS)
    seconds = time.perf_counter() - began
    for each in ids:
        engine.scheduler.abort(each)
    while engine.busy:
        engine.advance()
    return 1000 * seconds / STEPS


@torch.inference_mode()
def main(shape: str, drafter: str) -> None:
    engine = start(shape, draft=drafter, adaptive_drafting=False, max_model_len=40_000)
    count = engine.runner.shard.tables.max_drafts
    kinds = {"plain": Speculation(), "verify": Rounds(Zeros(), engine.scheduler.cache, count, length=None)}
    if engine.runner.draft:
        kinds["round"] = engine.scheduler.speculation
    print(f"{shape}, {count} drafts by {drafter}, on {torch.cuda.get_device_name()}; milliseconds, and against plain")
    print("sequences  context", *(f"{name:>16}" for name in kinds))
    for sequences, context in LOADS:
        figures = [milliseconds(engine, speculation, sequences, context) for speculation in kinds.values()]
        print(f"{sequences:>9} {context:>8}", *(f"{figure:>9.3f} {figure / figures[0]:>6.3f}" for figure in figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
