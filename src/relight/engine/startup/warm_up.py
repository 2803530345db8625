"""Made-up steps, which show how much memory the worst step takes, and compile every kernel before a request needs it.

They run on a new runner, whose block table points at the scratch block throughout, so they touch no sequence's KV.
"""

from relight.core.record import Record, Sampling
from relight.engine.runner.forward import LOGIT_ROWS, Forward
from relight.engine.runner.runner import Runner
from relight.engine.scheduler.sequence import Sequence
from relight.engine.step import Chunk, Step

PLAIN = Sampling(max_tokens=1)
FILTERED = Sampling(max_tokens=1, temperature=1, top_k=1, top_p=0.5)


def profile_run(runner: Runner, *, tokens: int, sequences: int, max_model_len: int, logprobs: int) -> None:
    """A full step in which every sequence uses all that the sampler offers; and then a round like it."""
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
    block_size = runner.cache.shape[-2]
    runner.launch(_step(block_size, _fullest(tokens, sequences, max_model_len), greediest)).wait()
    if runner.max_drafts:
        longest = _longest_draft(runner, max_model_len)
        step = _step(block_size, _fullest(tokens, sequences, longest), greediest)
        step.catch_up = step.chunks if runner.draft else []
        each = min(1 + runner.max_drafts, longest, tokens)
        step.chunks = [Chunk(one, 0, 0, each, True, [0] * (each - 1)) for one in step.admitted[: tokens // each]]
        runner.launch(step).wait()


def profile_forward(forward: Forward, block_size: int, *, tokens: int, sequences: int, max_model_len: int) -> None:
    """A follower's part in that."""
    step = _step(block_size, _fullest(tokens, sequences, max_model_len), PLAIN)
    hidden = forward.run(forward.feed(step.chunks, every_token=True)[0])
    if forward.model.shard.is_last:
        forward.score(hidden[:LOGIT_ROWS])


def warm_up_small_steps(runner: Runner, max_model_len: int) -> None:
    """The kernels that the worst step may leave out: both kinds of attention, and the sampler's for unedited logits."""
    for length, sampling in (1, PLAIN), (runner.model.ops.DECODE_TOKENS + 1, FILTERED):
        step = _step(runner.cache.shape[-2], [min(length, _longest_draft(runner, max_model_len))], sampling)
        step.catch_up = step.chunks if runner.draft else []
        runner.launch(step).wait()


def _longest_draft(runner: Runner, max_model_len: int) -> int:
    return min(max_model_len, runner.draft.forward.model.spec.max_positions) if runner.draft else max_model_len


def _fullest(tokens: int, sequences: int, longest: int) -> list[int]:
    """The lengths of as many sequences as there may be, with as many tokens, the shortest first."""
    sequences = min(sequences, tokens)
    spare = tokens - sequences
    lengths = []
    for _ in range(sequences):
        extra = min(spare, longest - 1)
        lengths.append(1 + extra)
        spare -= extra
    return lengths[::-1]


def _step(block_size: int, lengths: list[int], sampling: Sampling) -> Step:
    step = Step()
    for row, length in enumerate(lengths):
        sequence = Sequence(Record(id=row, prompt=[0] * length, sampling=sampling), block_size)
        sequence.row = row
        # Prompts are scored a part at a time, so two parts take as much memory as any number.
        sequence.next_scored = max(sequence.next_scored, length - 2 * LOGIT_ROWS)
        step.admitted.append(sequence)
        step.chunks.append(Chunk(sequence, 0, 0, length, samples=True))
    return step
