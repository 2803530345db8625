"""The delta rule's reference against its definition, and its kernels against the reference and each other."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch

from relight.core.model import MAX_STATE_WRITES, Recurrent
from relight.ops import reference
from relight.ops.layout import StateRuns
from tests.support.delta_rule import DeltaCase, Run, cut
from tests.support.tensors import DEVICE

pytest.importorskip("triton")
from relight.ops import kernels
from relight.ops.kernels import recurrent
from relight.ops.kernels.recurrent import plan

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter, about infinities

ONE_HEAD, TINY, REAL = Recurrent(1, 16, 1, 16, 4), Recurrent(2, 16, 2, 16, 4), Recurrent(16, 128, 3, 128, 4)
TOLERANCE = {torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 6e-2}  # of the worst token's relative error

# Each list is one sequence's runs, step by step.
BRIEF = [
    # The second run's tokens take the places in the tail of those that it reads.
    [Run(0, 0, 31), Run(0, 31, 35, (16, 32)), Run(0, 35, 36)],
    [Run(1, 0, 3, rejected=2), Run(1, 1, 33, (16, 32)), Run(1, 33, 34)],
]
THOROUGH = [
    cut(0, 1, 2, 3, 4, 15, 16, 17, 31, 32, 33, 49, 66, 100),
    [Run(1, 0, 81, (16, 32, 64, 80)), Run(1, 81, 96, (96,)), Run(1, 96, 97)],
    [Run(2, 0, 15), Run(2, 15, 31, rejected=3), Run(2, 28, 44, (16,), rejected=1), Run(2, 43, 50, (32, 48))],
    [Run(3, 0, 31), Run(3, 31, 47, (32,)), Run(3, 47, 63), Run(3, 63, 97, (48, 96)), Run(3, 97, 98)],
]


def side_by_side(sequences):
    """Return steps with the next run of every sequence that has one, and the decodes first."""
    steps = ([run for run in runs if run] for runs in itertools.zip_longest(*sequences))
    return [sorted(runs, key=lambda run: run.end - run.start > kernels.DECODE_TOKENS) for runs in steps]


def compute(ops, spec, dtype, sequences, lengths=None, padding=2):
    lengths = lengths or [runs[-1].end for runs in sequences]
    num_handles = sum(1 + sum(len(run.writes) for run in runs) for runs in sequences) + len(lengths)
    case = DeltaCase(spec, lengths, dtype, DEVICE, 4096 if spec.head_dim == 128 else 8 * spec.head_dim, num_handles)
    return case, case.run(ops, side_by_side(sequences), padding)


def assert_near(actual, expected, dtype):
    """Compare each token's outputs, or each head's matrix, as a whole."""
    actual, expected = actual.double().flatten(1), expected.double().flatten(1)
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < TOLERANCE[dtype]


def assert_defined(case, outputs):
    """Compare every output and every state with the float64 recurrence."""
    for sequence, out in enumerate(outputs):
        expected, states = case.recurrence(sequence)
        assert_near(out, expected, case.dtype)
        for position, (matrices, history) in states.items():
            assert_near(case.state(sequence, position)[0], matrices, case.dtype)
            assert torch.equal(case.state(sequence, position)[1].double(), history)


@pytest.mark.parametrize("spec", [TINY, Recurrent(1, 32, 3, 32, 3)], ids=["two key heads", "three taps"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_reference_follows_the_recurrence(spec, dtype):
    assert_defined(*compute(reference, spec, dtype, THOROUGH))


@pytest.mark.parametrize(
    ("spec", "dtype", "sequences"),
    [
        pytest.param(TINY, torch.float32, BRIEF, id="brief"),
        pytest.param(TINY, torch.float16, THOROUGH, id="float16", marks=pytest.mark.slow),
        pytest.param(Recurrent(1, 32, 3, 32, 3), torch.float32, THOROUGH, id="three taps", marks=pytest.mark.slow),
        pytest.param(Recurrent(1, 128, 1, 128, 4), torch.float32, BRIEF, id="wide heads", marks=pytest.mark.slow),
        pytest.param(REAL, torch.bfloat16, THOROUGH, id="27B", marks=pytest.mark.gpu),
        pytest.param(Recurrent(2, 128, 2, 128, 4), torch.bfloat16, THOROUGH, id="a rank of 35B", marks=pytest.mark.gpu),
    ],
)
def test_the_kernels_follow_the_recurrence_and_write_what_the_reference_writes(spec, dtype, sequences):
    case, outputs = compute(kernels, spec, dtype, sequences)
    assert_defined(case, outputs)
    twin, expected = compute(reference, spec, dtype, sequences)
    assert_near(torch.cat(outputs), torch.cat(expected), dtype)
    assert not (twin.unwritten_segments() & ~case.unwritten_segments()).any()
    assert all(torch.equal(case.tail(number), twin.tail(number)) for number in range(len(sequences)))


@pytest.mark.parametrize("ops", [reference, kernels], ids=["reference", "kernels"])
def test_a_step_of_padding_alone_gives_zeros_and_writes_nothing(ops):
    case = DeltaCase(ONE_HEAD, [1], torch.float32, DEVICE)
    *arguments, metadata = case.arguments(ops, [], padding=17)
    assert not ops.gated_delta_rule(*arguments, dataclasses.replace(metadata, num_decodes=16)).any()
    assert case.unwritten_segments().all()


def test_rejected_drafts_of_nan_in_the_tail_spoil_nothing():
    runs = [Run(0, 0, 2), Run(0, 2, 18, rejected=16, draft_value=torch.nan), Run(0, 2, 3)]
    case, (out,) = compute(kernels, ONE_HEAD, torch.float32, [runs], lengths=[18])
    assert_near(out[:3], case.recurrence(0)[0][:3], torch.float32)


def test_prefills_beyond_those_that_are_staged_take_the_fused_kernel(monkeypatch):
    monkeypatch.setattr(plan, "MAX_STAGED", 1)
    sequences = [[Run(0, 0, 17, (16,))], [Run(1, 0, 18)]]
    assert_defined(*compute(kernels, ONE_HEAD, torch.float32, sequences))


@pytest.mark.parametrize("counts", [[17], [18] * 31, [18] * 400, [1] * 480 + [242] * 32, [8192]], ids=len)
def test_the_temporaries_hold_a_step_with_the_longest_tails(counts):
    counts = np.array(counts)
    zeros, writes = np.zeros_like(counts), np.zeros((len(counts), MAX_STATE_WRITES), np.int64)
    header = kernels.plan_delta_rule(StateRuns(zeros + 31, counts + 31, zeros, zeros, zeros, writes, writes))
    max_staged, max_intervals = plan.staging_bounds(counts.sum())
    assert 0 < header[plan.NUM_STAGED.value] <= max_staged
    assert header[plan.NUM_INTERVALS.value] <= max_intervals <= counts.sum() // 16 + 100


@pytest.mark.gpu
def test_a_long_prefill_follows_the_recurrence():
    assert_defined(*compute(kernels, REAL, torch.bfloat16, [[Run(0, 0, 3001, (1024, 2992))]]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("spec", "dtype"), [(REAL, torch.bfloat16), (TINY, torch.float16), (TINY, torch.float32)], ids=["27B", "16", "32"]
)
def test_outputs_and_states_have_the_same_bits_in_any_cut_and_any_batch(spec, dtype):
    lengths = [200] + [70] * 40
    with_drafts = []  # rounds that accept 3 of 8 tokens, each of which writes the state of the tokens before it
    for start in range(0, 200, 3):
        end, last = min(start + 8, 200), start - start % 16
        writes = (last,) if last > max(start - 3, 0) else ()
        with_drafts.append(Run(0, start, end, writes, rejected=max(end - start - 3, 0)))
    crowd = [cut(number, 17 + number, 58, 59, 70) for number in range(1, 41)]  # more prefills than are staged
    whole, (expected, *_) = compute(kernels, spec, dtype, [[Run(0, 0, 200, (16, 96, 192))]], lengths, padding=0)
    for sequences in (
        [cut(0, *range(1, 201))],
        [cut(0, 17, 18, 31, 97, 111, 127, 193, 200)],
        [cut(0, 17, 97, 98, 99, 200), *crowd],
        [with_drafts, *crowd],
    ):
        case, (out, *_) = compute(kernels, spec, dtype, sequences, lengths)
        assert torch.equal(out, expected)
        for position in 16, 96, 192:
            assert all(map(torch.equal, case.state(0, position), whole.state(0, position)))


@pytest.mark.gpu
@pytest.mark.parametrize("spec", [REAL, Recurrent(16, 128, 2, 128, 4)], ids=["27B", "35B"])
def test_a_task_of_any_size_gives_the_same_bits(spec, monkeypatch):
    """With more SMs, a task takes one value head in place of a key head, and then half of one."""
    sequences, results = [cut(0, 1, 15, 16, 17, 31, 35), [Run(1, 0, 14), Run(1, 14, 30, (16,)), Run(1, 30, 31)]], []
    for num_sms in 2, 40, 2000:
        gpu = recurrent.device.properties()._replace(num_sms=num_sms)
        monkeypatch.setattr(recurrent.device, "properties", lambda gpu=gpu: gpu)
        case, outputs = compute(kernels, spec, torch.bfloat16, sequences, padding=0)
        results.append([*outputs, *case.state(0, 32), *case.state(1, 16)])
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])


@pytest.mark.gpu
def test_a_graph_that_was_captured_without_sequences_computes_any_step(monkeypatch):
    sequences = THOROUGH[1:]
    lengths = [runs[-1].end for runs in THOROUGH]
    _, expected = compute(kernels, REAL, torch.bfloat16, sequences, lengths)
    case = DeltaCase(REAL, lengths, torch.bfloat16, DEVICE, 4096)
    *inputs, weights, cache, empty = case.arguments(kernels, [], padding=128)
    buffer = torch.zeros(1024, dtype=torch.int32, device=DEVICE)
    metadata = dataclasses.replace(empty, plan=buffer[1:][: len(empty.plan)], num_decodes=127)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = recurrent.gated_delta_rule(*inputs, weights, cache, metadata)

    def replay(*arguments):
        for target, source in zip([*inputs, buffer[1:]], [*arguments[:4], arguments[-1].plan], strict=True):
            target[: len(source)] = source
        graph.replay()
        return out[: len(arguments[0])]

    monkeypatch.setattr(kernels, "gated_delta_rule", replay)
    assert torch.equal(torch.cat(case.run(kernels, side_by_side(sequences))[1:]), torch.cat(expected[1:]))
