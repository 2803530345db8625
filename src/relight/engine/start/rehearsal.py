"""Made-up steps, which show how much memory the worst step takes, and compile every kernel before a request needs it.

They run on a new runner, whose block table points at the scratch block throughout, so they touch no sequence's KV.
"""

from collections.abc import Hashable

from relight.core.record import Record, Sampling
from relight.engine.run.runner import LOGIT_ROWS, Runner
from relight.engine.schedule.sequence import Sequence
from relight.engine.schedule.step import Chunk, Step
from relight.models.experts import Experts, Stack
from relight.models.layers import CausalLM
from relight.models.linear import Linear
from relight.ops.matrices import num_lines

PLAIN = Sampling(max_tokens=1)
FILTERED = Sampling(max_tokens=1, temperature=1, top_k=1, top_p=0.5)
PRODUCT_ROWS = 8, 16, 32, 64, 128, 192, 256, 512, 1024, 2048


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


def rehearse_small_steps(runner: Runner) -> None:
    """The kernels that the worst step may leave out: both kinds of attention, and the sampler's for unedited logits."""
    for lengths, sampling in ([1], PLAIN), ([2], FILTERED):
        _run(runner, lengths, sampling)


def rehearse_products(model: CausalLM, tokens: int) -> None:
    """Each kind of matrix with each number of rows that may select another kernel."""
    zeros = model.embedding.weight.new_zeros
    linears = (module for module in model.modules() if isinstance(module, Linear) and not isinstance(module, Stack))
    for linear in {(_kind(each), each is model.lm_head): each for each in linears}.values():
        most = LOGIT_ROWS if linear is model.lm_head else tokens
        for rows in {min(rows, most) for rows in PRODUCT_ROWS}:
            linear(zeros(rows, linear.inputs))
    mixtures = (module for module in model.modules() if isinstance(module, Experts))
    for experts in {(_kind(each.gate_up), _kind(each.down)): each for each in mixtures}.values():
        for rows in {min(rows, tokens) for rows in PRODUCT_ROWS}:
            experts(zeros(rows, experts.gate_up.inputs), zeros(rows, experts.count))


def _kind(linear: Linear) -> Hashable:
    """Layers of one kind run the same kernels."""
    pieces = tuple((num_lines(piece), getattr(piece, "order", None) is None) for piece in linear.pieces)
    scheme = linear.quantized and linear.quantized.scheme
    return linear.inputs, pieces, scheme, linear.activation, linear.gated, linear.bias is None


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
