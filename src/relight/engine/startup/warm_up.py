"""Made-up steps, which show how much memory the worst step takes, and compile every kernel before a request needs it.

They run on a new runner, whose block tables point at the scratch page throughout, so they touch no sequence's KV.
"""

import math

from relight.core.images import Image, ImageSpan, VisionSpec
from relight.core.record import Sampling
from relight.engine.runner.forward import LOGIT_ROWS, Forward
from relight.engine.runner.runner import Runner
from relight.engine.step import Admission, Chunk, ChunkImages, Step

PLAIN = Sampling(max_tokens=1)
FILTERED = Sampling(max_tokens=1, temperature=1, top_k=1, top_p=0.5)


def profile_run(runner: Runner, *, max_tokens: int, max_model_len: int, max_logprobs: int) -> None:
    """Run a full step in which every sequence uses all that the sampler offers, and then a round like it."""
    greediest = Sampling(
        max_tokens=1,
        min_tokens=1,
        temperature=1,
        top_p=0.5,
        repetition_penalty=2,
        stop_ids=frozenset([0]),
        logprobs=max_logprobs,
        prompt_logprobs=max_logprobs,
    )
    tables = runner.shard.tables
    step = _make_step(_fullest_lengths(max_tokens, tables.num_rows, max_model_len), greediest)
    _add_images(step, runner.model.spec.vision, max_model_len)
    runner.launch(step).wait()
    if tables.max_drafts:
        longest = _longest_drafted(runner, max_model_len)
        step = _make_step(_fullest_lengths(max_tokens, tables.num_rows, longest), greediest)
        behind, length = step.chunks, min(1 + tables.max_drafts, longest, max_tokens)
        step.chunks = [_make_chunk(admission.row, length) for admission in step.admitted[: max_tokens // length]]
        for chunk, admission in zip(step.chunks, step.admitted, strict=False):
            chunk.drafts = [0] * (length - 1)
            chunk.scored, chunk.first_scored = [0] * (min(admission.prompt_len, length + 1) - 1), 1
        _launch_with_drafter(runner, step, behind, longest)


def profile_forward(forward: Forward, *, max_tokens: int, max_num_seqs: int, max_model_len: int) -> None:
    """Run a worker's part of the worst step: the forward pass, and in the last stage the head."""
    step = _make_step(_fullest_lengths(max_tokens, max_num_seqs, max_model_len), PLAIN)
    _add_images(step, forward.model.spec.vision, max_model_len)
    host_input, _ = forward.prepare(step.chunks, every_token=True)
    hidden = forward.run(host_input)
    if forward.model.shard.is_last and not forward.model.pooler:
        forward.compute_logits(hidden[:LOGIT_ROWS])


def warm_up_small_steps(runner: Runner, max_model_len: int) -> None:
    """Run the kernels that the worst step may leave out: all kinds of attention, and sampling from plain logits."""
    runner.warm_up_sharing()
    longest, max_drafts = _longest_drafted(runner, max_model_len), runner.shard.tables.max_drafts
    for length, sampling in (1, PLAIN), (runner.model.ops.DECODE_TOKENS + 1, FILTERED):
        step = _make_step([min(length, longest)], sampling)
        _launch_with_drafter(runner, step, step.chunks, longest)
    if max_drafts and longest > 1:
        step = _make_step([2], FILTERED)
        step.chunks[0].drafts = [0]
        _launch_with_drafter(runner, step, [], longest)


def _add_images(step: Step, vision: VisionSpec | None, max_model_len: int) -> None:
    """Fill a step's prompts with the largest image.

    Where an image cannot be cut, two more overrun the step's budget. They end the longest sequence, since they gather
    the keys before them.
    """
    if not vision:
        return
    max_tokens = min(vision.max_image_tokens, max_model_len)
    rows = math.isqrt(max_tokens)
    image = Image(hash=b"", rows=rows, columns=max_tokens // rows, pixels=b"", levels=bytes(3 * 256 * 4))
    size, is_whole = image.num_tokens, bool(vision.bidirectional_layers)
    for chunk in step.chunks:
        starts = range(0, chunk.end - (size - 1 if is_whole else 0), size)
        chunk.images = ChunkImages(tuple(ImageSpan(start, image) for start in starts), 0, b"")
    if is_whole:
        last = Chunk(0, 0, 0, max_model_len - size, max_model_len, [0] * size, samples=False)
        last.images = ChunkImages((ImageSpan(last.start, image),), 0, b"")
        step.chunks = sorted([*step.chunks, last, last], key=lambda chunk: chunk.end - chunk.start)


def _launch_with_drafter(runner: Runner, step: Step, behind: list[Chunk], longest: int) -> None:
    """Run a step in which any draft model catches up with `behind`, and any drafter makes as many drafts as it can."""
    if runner.draft:
        passes = runner.draft.passes
        step.draft_chunks = behind if passes.method == "model" else []
        for chunk in step.chunks:
            counts = range(passes.max_drafts, 0, -1)
            chunk.num_proposed = next((count for count in counts if chunk.end + passes.reach(count) <= longest), 0)
    runner.launch(step).wait()


def _longest_drafted(runner: Runner, max_model_len: int) -> int:
    return min(max_model_len, runner.draft.forward.model.spec.max_positions) if runner.draft else max_model_len


def _fullest_lengths(max_tokens: int, max_num_seqs: int, longest: int) -> list[int]:
    """Return the lengths of as many sequences as there may be, with as many tokens, the shortest first."""
    num_seqs = min(max_num_seqs, max_tokens)
    spare = max_tokens - num_seqs
    lengths = []
    for _ in range(num_seqs):
        extra = min(spare, longest - 1)
        lengths.append(1 + extra)
        spare -= extra
    return lengths[::-1]


def _make_chunk(row: int, length: int) -> Chunk:
    """Make a prompt's chunk. In an engine with slots for adapters it names one, since such steps take more memory."""
    return Chunk(row, placement=0, row=row, start=0, end=length, tokens=[0] * length, samples=True, lora_slot=0)


def _make_step(lengths: list[int], sampling: Sampling) -> Step:
    step = Step()
    for row, length in enumerate(lengths):
        chunk = _make_chunk(row, length)
        if sampling.prompt_logprobs is not None:
            # Prompts are scored a part at a time, so two parts take as much memory as any number.
            chunk.first_scored = max(1, length - 2 * LOGIT_ROWS)
            chunk.scored = chunk.tokens[chunk.first_scored :]
        step.admitted.append(Admission(row, sampling, seed=0, prompt_len=length, history=chunk.tokens))
        step.chunks.append(chunk)
    return step
