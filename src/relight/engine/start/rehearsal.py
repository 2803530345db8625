"""Made-up steps, which show how much memory the worst step takes, and compile every kernel before a request needs it.

They run on a new runner, whose block table points at the scratch block throughout, so they touch no sequence's KV.
"""

from relight.core.record import Record, Sampling
from relight.engine.run.runner import LOGIT_ROWS, Runner
from relight.engine.schedule.sequence import Sequence
from relight.engine.schedule.step import Chunk, Step

PLAIN = Sampling(max_tokens=1)
FILTERED = Sampling(max_tokens=1, temperature=1, top_k=1, top_p=0.5)


def rehearse_worst_step(runner: Runner, *, tokens: int, sequences: int, max_model_len: int, logprobs: int) -> None:
    """A full step in which every sequence uses all that the sampler offers."""
    greediest = Sampling(
        max_tokens=1,
        min_tokens=1,
        temperature=1,
        top_p=0.5,
        repetition_penalty=2,
        stop_ids=frozenset([0]),
        logprobs=logprobs,
        prompt_logprobs=logprobs,
    )
    sequences = min(sequences, tokens)
    spare = tokens - sequences
    lengths = []
    for _ in range(sequences):
        extra = min(spare, max_model_len - 1)
        lengths.append(1 + extra)
        spare -= extra
    _run(runner, lengths[::-1], greediest)


def rehearse_small_steps(runner: Runner, *, sequences: int) -> None:
    """The kernels that the worst step leaves out: those for few sequences, for many, and for unedited logits."""
    for lengths, sampling in ([1], PLAIN), ([2], FILTERED), ([1] * sequences, PLAIN):
        _run(runner, lengths, sampling)


def _run(runner: Runner, lengths: list[int], sampling: Sampling) -> None:
    step, block_size = Step(), runner.cache.shape[-2]
    for row, length in enumerate(lengths):
        sequence = Sequence(Record(id=row, prompt=[0] * length, sampling=sampling), block_size)
        sequence.row = row
        # Prompts are scored a part at a time, so two parts take as much memory as any number.
        sequence.next_scored = max(sequence.next_scored, length - 2 * LOGIT_ROWS)
        step.admitted.append(sequence)
        step.chunks.append(Chunk(sequence, 0, 0, length, samples=True))
    runner.launch(step).fence.wait()
