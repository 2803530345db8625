"""The operations that let rounds overlap: the verdict, plans that move back, and the shift of a head's input."""

import dataclasses

import numpy as np
import pytest
import torch

from relight.core.model import Recurrent
from relight.ops import reference
from relight.ops.layout import KVCache, SharedPrefix
from relight.ops.settings import Scoring
from tests.support.delta_rule import DeltaCase, Run, cut
from tests.support.paging import PagedCase, multiply_in_order, set_num_sms
from tests.support.tensors import DEVICE, assert_close

pytest.importorskip("triton")
from relight.ops import kernels

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter, about infinities
both = pytest.mark.parametrize("ops", [reference, kernels], ids=["reference", "kernels"])
dtypes = pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=str)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def moved_back(metadata, found, by_token):
    plan = metadata.plan.clone()
    plan[found.indices] -= ints(by_token)[found.tokens]
    return dataclasses.replace(metadata, plan=plan)


@both
def test_drafts_stand_up_to_the_first_wrong_one(ops):
    sampled, rejected = ints([[10, 11, 12, 13]] * 6).T.contiguous(), ints([9] * 6)
    drafts = {4: [10, 11, 12], 0: [10, 5, 12], 2: [5, 11, 12], 5: [10, -1, -1], 1: [-1, -1, -1]}
    ops.verify_drafts(sampled, ints(list(drafts)), ints(list(drafts.values())), rejected)
    assert sampled[0].tolist() == [11, 10, 10, 10, 13, 11]
    assert rejected.tolist() == [2, 0, 3, 9, 0, 0]


@both
@dtypes
@pytest.mark.parametrize("window", [0, 100])
def test_an_attention_plan_that_moves_back_gives_the_bits_of_one_made_there(ops, dtype, window):
    """The second sequence's last partition, which begins at 512, comes out empty."""
    shape = {"heads": 8, "kv_heads": 2, "dim": 64, "block_size": 64}
    case, slacks = PagedCase([(1, 60), (5, 509), (3, 70), (20, 90)], **shape, dtype=dtype, device=DEVICE), [15, 9, 0, 0]
    ahead = case.metadata(
        ops, [(row, n, end + slack) for (row, n, end), slack in zip(case.chunks, slacks, strict=True)]
    )
    found = ops.find_attention_lengths(ahead.plan.cpu().numpy(), case.cache)
    moved = moved_back(ahead, found, np.repeat(slacks, [1, 5, 3, 20]))
    assert torch.equal(ops.attention(case.q, case.cache, moved, Scoring(0.2, window)), case.attend(ops, window=window))


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=str)
@pytest.mark.parametrize("scoring", [{}, {"window": 300, "sinks": torch.linspace(-2, 9, 12)}], ids=["plain", "sinks"])
@pytest.mark.parametrize("dim", [32, *(pytest.param(dim, marks=pytest.mark.gpu) for dim in (128, 256, 512))])
def test_attention_that_is_tuned_for_drafts_gives_the_same_bits(dim, scoring, dtype, monkeypatch):
    set_num_sms(monkeypatch, 4)
    multiply_in_order(monkeypatch)
    shape = {"heads": 12, "kv_heads": 2, "dim": dim, "block_size": 64}
    case = PagedCase([(1, 40), (5, 600), (7, 70), (20, 30)], **shape, dtype=dtype, device=DEVICE)
    scoring = {name: value.to(DEVICE) if name == "sinks" else value for name, value in scoring.items()}
    decode_tasks = case.metadata(kernels, None, 5).plan.view(-1, 10)[1:]
    assert {0, {256: 5, 512: 9}.get(dim, 3)} <= set(decode_tasks[:, 4].tolist()), (
        "some tasks are whole, and some are split"
    )
    assert torch.equal(case.attend(kernels, tuned_tokens=5, **scoring), case.attend(kernels, **scoring))


@pytest.mark.parametrize("tuned_tokens", [1, 5])
@pytest.mark.parametrize(
    ("dim", "dtype"),
    [(16, torch.float16), *(pytest.param(dim, torch.bfloat16, marks=pytest.mark.gpu) for dim in (128, 256))],
    ids=str,
)
def test_a_plan_with_shared_prefixes_that_moves_back_gives_the_bits_of_one_made_there(
    dim, dtype, tuned_tokens, monkeypatch
):
    """One sequence moves back to the prefix's end, and another out of its last partition. ALiBi reads each position."""
    set_num_sms(monkeypatch, 2)
    multiply_in_order(monkeypatch)
    shape = {"heads": 6, "kv_heads": 1, "dim": dim, "block_size": 64}
    case = PagedCase([(1, 321), (1, 330), (2, 40), (4, 765)], **shape, dtype=dtype, device=DEVICE)
    prefixes, slacks = [SharedPrefix(320, [3, 0, 1], [])], [4, 0, 2, 9]
    case.share(prefixes)
    scoring = Scoring(0.2, slopes=torch.linspace(1e-3, 0.3, 6, device=DEVICE))
    chunks = [(row, n, end + slack) for (row, n, end), slack in zip(case.chunks, slacks, strict=True)]
    ahead = case.metadata(kernels, chunks, tuned_tokens, prefixes)
    plan = ahead.plan.cpu().numpy()
    assert 768 in plan[9 : 9 * (1 + plan[0])].reshape(-1, 9)[:, 7], "a task has the partition that comes out empty"
    moved = moved_back(ahead, kernels.find_attention_lengths(plan, case.cache), np.repeat(slacks, [1, 1, 2, 4]))
    expected = kernels.attention(case.q, case.cache, case.metadata(kernels), scoring)
    for metadata in moved, case.metadata(kernels, None, tuned_tokens, prefixes):
        assert torch.equal(kernels.attention(case.q, case.cache, metadata, scoring), expected)


def test_a_tuned_step_merges_more_decode_tokens_than_its_graph_counts_on(monkeypatch):
    """A short prompt after a cached prefix is a decode too, and may have more tokens than all rounds together."""
    set_num_sms(monkeypatch, 4)
    case = PagedCase([(6, 400)], heads=2, kv_heads=1, dim=16, block_size=64, dtype=torch.float32, device=DEVICE)
    metadata = dataclasses.replace(case.metadata(kernels, None, 3), num_decodes=3)
    assert metadata.plan.view(-1, 9)[1:, 4].all(), "every task is split"
    assert_close(kernels.attention(case.q, case.cache, metadata, Scoring(0.2)), case.attend(reference), torch.float32)


def test_a_round_reads_a_long_context_once_and_has_room_to_split_it(monkeypatch):
    set_num_sms(monkeypatch, 132)

    def list_reads(tokens, dim):
        """Return each task's row of the block table, and its first key."""
        cache = KVCache(*torch.empty(2, 0, 4, 64, dim, dtype=torch.bfloat16))
        plan = kernels.plan_attention(np.arange(8), np.full(8, tokens), np.full(8, 100_000), 24, cache, tokens)
        return plan.reshape(-1, 12)[1:, [3, 7]].tolist()

    assert len(plain := list_reads(1, 128)) > 800
    assert sorted(list_reads(4, 128)) == sorted(plain)
    # Larger heads take two tasks, which follow each other so that the second finds its keys in the L2 cache.
    assert list_reads(4, 256)[::2] == list_reads(4, 256)[1::2] == sorted(list_reads(1, 256))


@both
def test_a_delta_rule_plan_that_moves_back_is_the_one_made_there(ops):
    def metadata(runs):
        case = DeltaCase(Recurrent(1, 16, 1, 16, 4), [60, 60, 60], torch.float32, DEVICE)
        return case.arguments(ops, runs)[-1]

    ahead = metadata([Run(0, 9, 12), Run(1, 24, 26, (16,)), Run(2, 0, 40, (32,))])
    found = ops.find_delta_rule_positions(ahead.plan.cpu().numpy())
    moved = moved_back(ahead, found, np.repeat([2, 7, 0], [3, 2, 40]))
    assert torch.equal(moved.plan, metadata([Run(0, 7, 10), Run(1, 17, 19, (16,)), Run(2, 0, 40, (32,))]).plan)


@both
@dtypes
@pytest.mark.parametrize("width", [48, pytest.param(5120, marks=pytest.mark.gpu)])
def test_each_token_gets_the_one_before_it_from_the_step_the_tail_or_the_state(ops, dtype, width):
    sequences = [
        cut(0, 1, 16, 17, 33),
        [Run(1, 0, 15), Run(1, 15, 31, rejected=3), Run(1, 28, 44, (16,), rejected=12), Run(1, 32, 34, (32,))],
        [Run(2, 0, 70, (16, 48, 64)), Run(2, 48, 50), Run(2, 16, 17), Run(2, 64, 66)],  # as after prefix hits
    ]
    segment_bytes = 4096 if width > 64 else 128
    case = DeltaCase(Recurrent(1, 16, 1, width, 2), [70] * 3, dtype, DEVICE, segment_bytes)  # it has room to spare
    case.cache = case.cache._replace(spec=Recurrent(1, 0, 1, width, 2))
    for runs in zip(*sequences, strict=True):
        inputs, *_, cache, metadata = case.arguments(ops, runs, padding=2)
        out = ops.shift_tokens(inputs[:, :width].contiguous(), cache, metadata)
        for run, found in zip(runs, out.split([*(run.end - run.start for run in runs), 2]), strict=False):
            expected = torch.nn.functional.pad(case.inputs[run.sequence][:, :width], (0, 0, 1, 0))
            assert torch.equal(found[: len(found) - run.rejected], expected[run.start : run.end - run.rejected])
