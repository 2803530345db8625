"""Attention gives the same bits whether it reads a shared prefix once, or once for each sequence."""

import dataclasses

import numpy as np
import pytest
import torch

from relight.ops.layout import KVCache, SharedPrefix
from relight.ops.weights import FP8
from tests.support.paging import PagedCase, list_members, multiply_in_order, set_num_sms
from tests.support.tensors import DEVICE, on_hopper

pytest.importorskip("triton")
from relight.ops import kernels
from relight.ops.kernels.paged_attention import prefix_tasks, tasks
from tests.ops.test_attention import GEMMA_4, GPT_OSS, LLAMA, make_scoring

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter, about infinities

STARTS = tasks.partition_starts(128).tolist()


def read_prefix_tasks(plan):
    return [prefix_tasks._Task(*fields) for fields in plan[plan[3] : plan[4]].reshape(-1, 7).tolist()]


def check_bits(sequences, prefixes, kind, dtype, shape, tuned_tokens=1):
    """Return the plan that was used. The prefix tasks' rows alone lead to the shared blocks, and the others' to NaN."""
    case = PagedCase(sequences, dtype=dtype, device=DEVICE, **dict(zip(LLAMA, shape, strict=True)))
    case.share(prefixes)
    scoring = make_scoring(kind, shape[0])._replace(window=0)
    if kind == "fp8":
        case.cache = KVCache(*(part.to(FP8) for part in case.cache))
        scoring = scoring._replace(cache_scales=torch.tensor([0.5, 1.5], device=DEVICE))
    alone = kernels.attention(case.q, case.cache, case.metadata(kernels), scoring)
    assert alone.isfinite().all()

    metadata = case.metadata(kernels, None, tuned_tokens, prefixes)
    plan, table = metadata.plan.cpu().numpy(), case.table.clone()
    readers = {task.table_row for task in read_prefix_tasks(plan)}
    for prefix in prefixes:
        rows = {case.chunks[sequence][0] for sequence in list_members(prefix)} - readers
        table[list(rows), : prefix.length // shape[3]] = 0
    assert not torch.equal(table, case.table)
    metadata = dataclasses.replace(metadata, block_table=table)
    padded = torch.cat([case.q, case.q[:3]])
    assert torch.equal(kernels.attention(padded, case.cache, metadata, scoring)[:-3], alone)
    return plan


@pytest.mark.skipif(DEVICE != "cpu", reason="needs Triton's interpreter")
class TestUnderTheInterpreter:
    @pytest.fixture(autouse=True)
    def _ordered_sums(self, monkeypatch):
        multiply_in_order(monkeypatch)
        monkeypatch.setattr(prefix_tasks, "PREFIX_STATE_FLOATS", 2**18)
        monkeypatch.setattr(kernels, "PREFIX_STATE_FLOATS", 2**18)

    def test_nested_prefixes_in_a_mixed_step_with_drafts(self, monkeypatch):
        """The outer prefix ends within a partition, and the inner one with a partition."""
        set_num_sms(monkeypatch, 1)
        sequences = [(1, 577), (1, 30), (1, 769), (3, 790), (17, 20)]
        prefixes = [SharedPrefix(576, [0], [SharedPrefix(768, [2, 3], [])])]
        plan = check_bits(sequences, prefixes, "all", torch.float32, (3, 1, 16, 64))
        ranges = {(task.kv_start, task.kv_end, task.num_members) for task in read_prefix_tasks(plan)}
        assert ranges == {(0, 512, 5), (512, 576, 1), (512, 768, 4)}

    def test_a_decode_that_is_split_after_its_prefix_in_an_fp8_cache(self, monkeypatch):
        set_num_sms(monkeypatch, 2)
        plan = check_bits([(1, 330), (2, 780)], [SharedPrefix(320, [0, 1], [])], "fp8", torch.float16, (2, 1, 24, 64))
        decode_tasks = plan[9 : 9 * (1 + plan[0])].reshape(-1, 9)
        assert set(decode_tasks[decode_tasks[:, 4] > 0, 7]) == {256, 512, 768}

    @pytest.mark.slow
    @pytest.mark.parametrize("shape", [(32, 2, 16, 16), (8, 1, 512, 64), (6, 3, 80, 128)], ids=str)
    def test_more_members_than_a_task_takes_and_other_heads(self, shape):
        sequences = [(1, 390 + 30 * number) for number in range(5)] + [(1, 129), (2, 130), (5, 520)]
        prefixes = [SharedPrefix(384, [4, 0, 1, 2, 3, 7], []), SharedPrefix(128, [5, 6], [])]
        check_bits(sequences, prefixes, "all", torch.float16, shape)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize(
    ("shape", "kind"),
    [
        (tuple(LLAMA.values()), None),
        (tuple(LLAMA.values()), "fp8"),
        (tuple(LLAMA.values()), "general"),
        ((9, 3, 80, 64), "all"),
        (GPT_OSS, "sinks"),
        ((16, 2, 256, 64), None),
        (GEMMA_4, None),
    ],
    ids=["llama", "fp8", "general", "all", "gpt_oss", "heads_of_256", "heads_of_512"],
)
@pytest.mark.parametrize("tuned_tokens", [1, 5])
def test_on_a_gpu(shape, kind, tuned_tokens, monkeypatch):
    """There are closed and open states, nested prefixes, drafts, decodes that are split, and a prefill."""
    if kind == "general":
        monkeypatch.setattr(kernels.device, "GLUON_RELEASES", ())
    inner = [
        SharedPrefix(3008, [*range(35, 40)], [SharedPrefix(3136, [40, 41, 42], [])]),
        SharedPrefix(2240, [43, 44], []),
    ]
    prefixes = [
        SharedPrefix(2112, [*range(35), 51, 52], inner),
        SharedPrefix(64, [45, 46], []),
        SharedPrefix(1984, [47, 48, 49], []),
    ]
    sequences = [(1, 2113 + 13 * number) for number in range(35)] + [(1, 3137 + 7 * number) for number in range(10)]
    sequences += [(1, 65), (1, 900), (1, 1985), (1, 2000), (1, 7000), (1, 500), (5, 2434), (16, 5000), (40, 300)]
    plan = check_bits(sequences, prefixes, kind, torch.bfloat16, shape, tuned_tokens)
    assert {task.is_open for task in read_prefix_tasks(plan)} == {0, 1}


def random_prefixes(rng, sequences, min_length):
    prefixes = []
    while len(sequences) > 1 and rng.random() < 0.7:
        count, length = rng.integers(2, len(sequences) + 1), min_length + 64 * int(2 ** rng.uniform(0, 8))
        members, sequences = sequences[:count], sequences[count:]
        children = random_prefixes(rng, members, length)
        nested = {sequence for child in children for sequence in list_members(child)}
        prefixes.append(SharedPrefix(length, [sequence for sequence in members if sequence not in nested], children))
    return prefixes


def list_paths(prefixes):
    """Map each sequence to the prefixes that it has, the shortest first."""
    paths = {}
    for prefix in prefixes:
        paths |= {sequence: [prefix] for sequence in prefix.sequences}
        paths |= {sequence: [prefix, *path] for sequence, path in list_paths(prefix.children).items()}
    return paths


@pytest.mark.parametrize("num_states", [10**6, 600, 100])
def test_the_states_of_each_token_cover_its_prefix_in_order(num_states):
    num_shared = 0
    for seed in range(30):
        rng = np.random.default_rng(seed)
        counts = np.sort(rng.choice([1, 1, 1, 2, 7], 60))
        prefixes = random_prefixes(rng, rng.permutation(60).tolist(), 0)
        paths = list_paths(prefixes)
        lengths = counts + [paths[sequence][-1].length if sequence in paths else 0 for sequence in range(60)]
        capacity = prefix_tasks.Capacity(int(rng.choice([2, 32])), int(rng.choice([1, 16, 264])), num_states, 128)
        shared = prefix_tasks.plan(prefixes, np.arange(60) + 100, counts, lengths, capacity)
        plan = shared.append_to(np.zeros(8, np.int32))
        members, tokens = plan[plan[4] : plan[5]].reshape(-1, 3).tolist(), plan[plan[5] :].reshape(-1, 4).tolist()
        sequences, written = np.arange(60).repeat(counts), {}
        for task in read_prefix_tasks(plan):
            assert 0 < task.num_members <= capacity.tokens_per_task
            for token, position, first_state in members[task.first_member :][: task.num_members]:
                sequence = sequences[token]
                assert position == lengths[sequence] - (counts.cumsum()[sequence] - token)
                common = [
                    each for each in paths[sequence] if any(each is other for other in paths[task.table_row - 100])
                ]
                assert task.kv_end <= common[-1].length
                assert 0 <= first_state + task.state < num_states
                assert written.setdefault(first_state + task.state, (token, task)) == (token, task)
        assert plan[plan[2] : plan[3]].tolist()[:: capacity.num_lanes] == [0, len(read_prefix_tasks(plan))]
        for token, (shared_len, first_state, num_closed, is_open) in enumerate(tokens):
            end = 0
            for index in range(num_closed + is_open):
                owner, task = written.pop(first_state + index)
                assert (owner, task.kv_start, task.is_open) == (token, end, index == num_closed)
                end, boundary = task.kv_end, STARTS[STARTS.index(end) + 1]
                assert end < boundary if task.is_open else end == boundary or (index == 0 and end in STARTS)
            assert end == shared_len == shared.shared_lens[token]
            assert shared_len in {lengths[sequences[token]] - counts[sequences[token]], 0 if num_states == 100 else -1}
            num_shared += shared_len > 0
        assert not written
    assert num_shared > 500


@pytest.mark.parametrize(("num_prefixes", "length"), [(1, 16384), (4, 1984)], ids=["agents", "samples"])
def test_an_h100s_lanes_get_about_the_same_work(num_prefixes, length):
    prefixes = [SharedPrefix(length, [*range(64 * number, 64 * number + 64)], []) for number in range(num_prefixes)]
    ones = np.ones(64 * num_prefixes, np.int64)
    shared = prefix_tasks.plan(prefixes, ones.cumsum(), ones, ones + length, prefix_tasks.Capacity(32, 16, 4000, 128))
    plan = shared.append_to(np.zeros(8, np.int32))
    sizes = [task.kv_end - task.kv_start for task in read_prefix_tasks(plan)]
    assert sum(sizes) == 2 * num_prefixes * length
    assert max(np.add.reduceat(sizes, plan[plan[2] : plan[3] - 1])) < 1.15 * sum(sizes) / 16


def test_a_sequence_with_more_partitions_than_the_host_lists_shares_nothing():
    ones, length = np.ones(2, np.int64), STARTS[-1] + 2048
    capacity = prefix_tasks.Capacity(32, 16, 4000, 128)
    assert not prefix_tasks.plan(
        [SharedPrefix(length, [0, 1], [])], ones, ones, ones + length, capacity
    ).shared_lens.any()
