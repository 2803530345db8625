"""What a round of drafts costs: `python -m benchmarks.rounds llama-8b llama-1b`.

Each figure is wall-clock time from one step's result to the next, the host's work included. Drafting is held on, and
what is accepted makes no difference to a round's cost. `verify` is a round whose drafts take no time to make, and
`queued` the same step launched over and over, so that the device never waits for the host.
"""

import itertools
import sys
import time
from collections.abc import Callable

import torch

from benchmarks.local import start
from relight.core.record import Record, Sampling
from relight.engine.loop import Engine
from relight.engine.scheduler.interfaces import Speculation
from relight.engine.scheduler.sequence import Sequence
from relight.engine.spec_decode.ngram import NgramProposer
from relight.engine.spec_decode.rounds import Rounds
from relight.engine.step import Step

DRAFTS, STEPS, SETTLING = 4, 100, 20
LOADS = (1, 256), (1, 4096), (1, 32_000), (8, 1024), (32, 1024)  # sequences, and the tokens in each prompt
_ids = itertools.count()


class Constant(NgramProposer):
    def may_propose(self, sequence: Sequence) -> bool:
        return True

    def propose(self, wanted: dict[Sequence, int], step: Step, budget: int) -> list[list[int]]:
        return [[0] * count for count in wanted.values()]


def in_turn(engine: Engine) -> float:
    began = time.perf_counter()
    advance(engine, STEPS)
    return time.perf_counter() - began


def queued(engine: Engine) -> float:
    step = engine.scheduler.schedule()
    assert step, "a round has just been committed"
    engine.runner.launch(step).fence.wait()
    began = time.perf_counter()
    results = [engine.runner.launch(step) for _ in range(STEPS)][-1].wait_results()
    seconds = time.perf_counter() - began
    engine.scheduler.commit(step, results)
    return seconds


def advance(engine: Engine, steps: int) -> None:
    while steps:
        steps -= bool(engine.advance())


def milliseconds(engine: Engine, sequences: int, context: int, measure: Callable[[Engine], float] = in_turn) -> float:
    ids, sampling = list(itertools.islice(_ids, sequences)), Sampling(max_tokens=(STEPS + 2 * SETTLING) * (1 + DRAFTS))
    for number, each in enumerate(ids):
        engine.scheduler.submit(Record(id=each, prompt=list(range(number, number + context)), sampling=sampling))
    advance(engine, SETTLING)
    seconds = measure(engine)
    for each in ids:
        engine.scheduler.abort(each)
    while engine.busy:
        engine.advance()
    return 1000 * seconds / STEPS


@torch.inference_mode()
def main(shape: str, draft_shape: str) -> None:
    sizes = {"kv_cache_tokens": 65536, "max_model_len": 40_000}
    engine = start(shape, draft=draft_shape, num_speculative_tokens=DRAFTS, adaptive_drafting=False, **sizes)
    alone = start(draft_shape, **sizes)
    constant = Rounds(Constant(range(0)), engine.scheduler.cache, DRAFTS, adaptive=False)
    kinds = (Speculation(), in_turn), (constant, queued), (constant, in_turn), (engine.scheduler.speculation, in_turn)
    print(f"{shape}, {DRAFTS} drafts by {draft_shape}, on {torch.cuda.get_device_name()}; milliseconds")
    print("sequences  context    plain    draft   queued  / plain   verify  / plain    round  / (plain + drafts)")
    for load in LOADS:
        figures = []
        for speculation, measure in kinds:
            engine.scheduler.speculation = speculation
            figures.append(milliseconds(engine, *load, measure))
        (plain, device, verify, whole), draft = figures, milliseconds(alone, *load)
        row = plain, draft, device, device / plain, verify, verify / plain, whole, whole / (plain + DRAFTS * draft)
        print(*(f"{size:>8}" for size in load), *(f"{figure:>8.3f}" for figure in row))


if __name__ == "__main__":
    main(*sys.argv[1:])
