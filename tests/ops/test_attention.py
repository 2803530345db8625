"""The attention kernels against their reference, and against each other bit for bit."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch

from relight.ops import reference
from relight.ops.layout import KVCache
from relight.ops.settings import Angles, HeadNorms, Scoring
from relight.ops.weights import FP8
from tests.support.paging import PagedCase, multiply_in_order, set_num_sms
from tests.support.tensors import DEVICE, assert_close, every_dtype, every_half, on_hopper, randn, tensor

pytest.importorskip("triton")
import triton.language as tl

from relight.ops import kernels
from relight.ops.kernels.paged_attention import tasks

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter, about infinities

MIXED = [(1, 1), (1, 64), (1, 65), (1, 300), (2, 2), (3, 130), (7, 71), (64, 64), (40, 275)]
PLAIN = Scoring(0.2)
LLAMA = {"heads": 32, "kv_heads": 8, "dim": 128, "block_size": 64}
SMALL = {"heads": 4, "kv_heads": 1, "dim": 16, "block_size": 64}
SHAPES = [(8, 2, 128, 64), (9, 3, 64, 64), (4, 2, 64, 16), (2, 2, 80, 128), (18, 1, 256, 32)]
FALCON, GPT_OSS, GEMMA_4 = (71, 1, 64, 64), (64, 8, 64, 64), (16, 2, 512, 64)
every_shape = pytest.mark.parametrize("shape", [dict(zip(LLAMA, shape, strict=True)) for shape in SHAPES], ids=str)


def check(sequences, dtype, scoring=PLAIN, fp8_cache=False, **shape):
    case = PagedCase(sequences, dtype=dtype, device=DEVICE, **shape)
    if fp8_cache:
        case.cache = KVCache(*(part.to(FP8) for part in case.cache))
    float_cache = KVCache(*(part.float() for part in case.cache))
    expected = reference.attention(case.q.float(), float_cache, case.metadata(reference), scoring)
    assert_close(kernels.attention(case.q, case.cache, case.metadata(kernels), scoring), expected, dtype)
    return case


def masked_attention(case, row, q, visible):
    """Attend to the keys of the block table's `row` that are `visible`, [queries, keys], for a case of one KV head."""
    keys, values = (part[case.table[row].long()].flatten(0, 2)[: visible.shape[1]] for part in case.cache)
    return (q @ keys.T * 0.2).masked_fill(~visible[:, None].to(DEVICE), -torch.inf).softmax(-1) @ values


def make_scoring(kind, heads):
    settings = {"window": 300, "cap": 2.0, "slopes": torch.linspace(1e-3, 0.3, heads, device=DEVICE)}
    settings["sinks"] = torch.linspace(-2, 9, heads, device=DEVICE)
    return Scoring(0.2, **{name: value for name, value in settings.items() if kind in (name, "all")})


def recompute_inputs(case, chunks, tuned_tokens=1):
    """Return the token indices and the metadata that recompute ranges of a case's only sequence, each on its own."""
    tokens = [token - case.chunks[0][2] for start, end in chunks for token in range(start, end)]
    return tokens, case.metadata(
        kernels, [(case.chunks[0][0], end - start, end) for start, end in chunks], tuned_tokens
    )


def read_tasks(plan, kv_heads):
    """Return a plan's decode tasks and its prefill tasks, each as a list of its fields."""
    (decodes, prefills, *_), *entries = plan.reshape(-1, tasks.NUM_FIELDS.value + kv_heads).tolist()
    assert len(entries) == decodes + prefills
    return entries[:decodes], entries[decodes:]


@every_dtype
@every_shape
def test_a_mixed_step(dtype, shape):
    check(MIXED, dtype, **shape)


@every_dtype
@pytest.mark.parametrize(("max_unsplit", "num_tasks"), [(10**4, 3), (2, 15)], ids=["whole", "split"])
def test_long_decodes(dtype, max_unsplit, num_tasks, monkeypatch):
    monkeypatch.setattr(tasks, "MAX_UNSPLIT", max_unsplit)
    case = check([(1, 30), (1, 2500), (1, 1100)], dtype, heads=3, kv_heads=1, dim=40, block_size=64)
    assert len(read_tasks(case.metadata(kernels).plan, 1)[0]) == num_tasks


@every_half
@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("window", (4, 2, 96, 64)),
        ("cap", (2, 1, 256, 64)),
        ("slopes", FALCON),
        ("sinks", (6, 2, 40, 64)),
        ("all", (4, 2, 64, 64)),
    ],
    ids=str,
)
def test_sliding_windows_soft_caps_alibi_and_sinks(dtype, kind, shape):
    sequences = [(1, 1), (1, 300), (1, 301), (1, 1400), (3, 3), (2, 770), (17, 17)] + [(140, 400)] * (shape != FALCON)
    check(sequences, dtype, make_scoring(kind, shape[0]), **dict(zip(LLAMA, shape, strict=True)))


@pytest.mark.parametrize("window", [0, 40])
def test_a_hidden_first_key_is_as_if_the_sequence_began_after_it(window):
    scoring = Scoring(0.2, window, hides_first_key=True)
    case = check([(1, 1), (1, 2), (1, 40), (1, 700), (3, 3), (4, 30)], torch.float32, scoring, **SMALL)
    outputs = case.attend(reference, window=window, hides_first_key=True).split([each[1] for each in case.chunks])
    for (row, count, length), found, q in zip(case.chunks, outputs, case.q.split(list(map(len, outputs))), strict=True):
        queries, keys = torch.arange(length - count, length)[:, None], torch.arange(length)
        visible = (keys <= queries) & (keys > queries - (window or length)) & ((keys > 0) | (queries == 0))
        assert_close(found, masked_attention(case, row, q, visible), torch.float32)


@pytest.mark.parametrize(("count", "window", "num_sms"), [(8, 0, 2), (16, 5, 4), (3, 100, 100)])
def test_tokens_that_see_each_other_in_both_directions(count, window, num_sms, monkeypatch):
    """A sequence's tokens take several tasks, of which the first may end in an earlier partition than the last."""
    set_num_sms(monkeypatch, num_sms)
    monkeypatch.setattr(tasks, "MAX_UNSPLIT", 0.25)
    lengths = [count, 66, 514]
    scoring = Scoring(0.2, window, bidirectional_tokens=count)
    case = check([(count, length) for length in lengths], torch.float32, scoring, **SMALL)
    decode_tasks, _ = read_tasks(case.metadata(kernels).plan, 1)
    assert any(seq_len <= 512 and num_partitions == 2 for _, _, seq_len, _, num_partitions, *_ in decode_tasks)
    outputs = case.attend(reference, window=window, bidirectional_tokens=count).split(count)
    for (row, _, length), found, q in zip(case.chunks, outputs, case.q.split(count), strict=True):
        distances = torch.arange(length - count, length)[:, None] - torch.arange(length)
        assert_close(found, masked_attention(case, row, q, distances.abs() < (window or length)), torch.float32)


def test_keys_and_values_are_stored_alike_with_queries_and_without():
    case = PagedCase([(1, 16)], dtype=torch.float32, device=DEVICE, **SMALL)
    (q, k, v), slots = randn(5, 96).split([64, 16, 16], 1), torch.arange(20, 25, dtype=torch.int32, device=DEVICE)
    angles, norms = Angles(randn(5, 4), randn(5, 4)), HeadNorms(randn(16), randn(16), 1e-6)
    for ops in reference, kernels:
        both, alone = (KVCache(*map(torch.zeros_like, case.cache)) for _ in range(2))
        ops.rope_and_store(q, k, v, angles, both, slots, norms)
        ops.rope_and_store(k[:, :0], k, v, angles, alone, slots, norms)
        assert both.keys.any()
        assert all(map(torch.equal, both, alone))


@every_dtype
@pytest.mark.parametrize(("shape", "scales"), [(SHAPES[0], None), ((3, 1, 80, 16), [0.5, 1.5])], ids=str)
def test_an_fp8_cache(dtype, shape, scales):
    scoring = Scoring(0.2, cache_scales=scales and tensor(scales))
    check([(1, 1), (1, 65), (1, 700), (2, 2), (20, 275)], dtype, scoring, True, **dict(zip(LLAMA, shape, strict=True)))


@every_half
@pytest.mark.parametrize("fp8_cache", [False, True])
def test_heads_of_512(dtype, fp8_cache):
    check([(1, 330), (2, 17), (17, 21)], dtype, Scoring(0.05), fp8_cache, heads=8, kv_heads=1, dim=512, block_size=64)


def test_a_plan_serves_every_layer_and_leaves_padding_alone():
    sequences = [(1, 600), (3, 400), (17, 19)]
    case = PagedCase(sequences, heads=2, kv_heads=1, dim=16, block_size=64, dtype=torch.float32, device=DEVICE)
    padded = dataclasses.replace(case.metadata(kernels), num_decodes=30)
    for _ in range(2):
        case.q = randn(*case.q.shape)
        out = kernels.attention(torch.cat([case.q, randn(10, 2, 16)]), case.cache, padded, PLAIN)
        assert_close(out[:21], case.attend(reference), torch.float32)


@pytest.mark.parametrize("seed", range(20))
def test_the_tasks_cover_every_pair_of_query_and_key_once(seed):
    rng = np.random.default_rng(seed)
    singles, drafts, prefills = rng.integers(0, [40, 10, 4])
    counts = np.concatenate([[1] * singles, rng.integers(2, 17, drafts), rng.integers(17, 300, prefills)]).astype(int)
    lengths = counts + (2 ** rng.uniform(0, 18, len(counts))).astype(np.int64) - 1
    rows = rng.permutation(len(counts))
    dim = 128 << seed % 3
    plan = tasks.plan(rows, counts, lengths, 64, dim, 3, 42, tasks.MAX_PARTIALS.value)
    decode_tasks, prefill_tasks = read_tasks(plan, 64)
    assert all(task[1] <= 3 for task in decode_tasks)
    assert all(task[1] <= 42 for task in prefill_tasks)
    covered, partials = {}, []
    for task in decode_tasks + prefill_tasks:
        token, count, length, row, num_partitions, first_partial, partition, kv_start, *_ = task
        kv_end = tasks.partition_starts(dim)[partition + 1] if num_partitions else length
        for offset in range(count):
            seen = length - count + offset + 1
            assert covered.get(token + offset, (row, 0)) == (row, min(kv_start, seen))
            covered[token + offset] = row, min(kv_end, seen)
            partials += [first_partial + offset * num_partitions + partition] if num_partitions else []
    assert len(partials) == len(set(partials) & set(range(tasks.MAX_PARTIALS.value)))
    ends = zip(rows, counts, lengths, strict=True)
    expected = [(row, seen + 1) for row, count, length in ends for seen in range(length - count, length)]
    assert covered == dict(enumerate(expected))


@pytest.mark.parametrize(("count", "sizes"), [(4, [4]), (5, [2, 3]), (9, [3, 3, 3]), (16, [4, 4, 4, 4])])
def test_a_decode_is_cut_evenly_into_the_fewest_tasks(count, sizes):
    plan = tasks.plan(np.arange(100), np.full(100, count), np.full(100, 20), 8, 128, 4, 32, 1024)
    assert sorted(task[1] for task in read_tasks(plan, 8)[0] if task[3] == 0) == sizes


def test_a_gpu_with_programs_to_spare_takes_each_token_alone(monkeypatch):
    set_num_sms(monkeypatch, 132)
    plans = (tasks.plan(*np.array([[0], [5], [length]]), 8, 128, 4, 32, 1024) for length in (1000, 8000))
    assert [{task[1] for task in read_tasks(plan, 8)[0]} for plan in plans] == [{1}, {2, 3}]


@pytest.mark.parametrize(
    ("kind", "max_partials", "num_partitions"), [("all", 20, [3, 3, 3, 2, 2]), ("fp8", 19, [0, 3, 3, 3])]
)
def test_tokens_decoded_together_get_the_bits_of_a_prefill(kind, max_partials, num_partitions, monkeypatch):
    """The tokens lie on both sides of a partition boundary, and so do the far ends of their windows."""
    multiply_in_order(monkeypatch)
    set_num_sms(monkeypatch, 12)
    monkeypatch.setattr(tasks, "MAX_PARTIALS", tl.constexpr(max_partials))  # the two tasks would take 12 and 8
    case = PagedCase([(17, 514)], heads=6, kv_heads=2, dim=16, block_size=64, dtype=torch.float16, device=DEVICE)
    scoring = make_scoring(kind, 6)._replace(window=256 if kind == "all" else 0)
    if kind == "fp8":
        case.cache = KVCache(*(part.to(FP8) for part in case.cache))
    whole = kernels.attention(case.q, case.cache, case.metadata(kernels), scoring)
    tokens, metadata = recompute_inputs(case, [(506, 514)])
    assert [task[4] for task in read_tasks(metadata.plan, 2)[0]] == num_partitions
    assert torch.equal(kernels.attention(case.q[tokens], case.cache, metadata, scoring), whole[tokens])


@pytest.mark.gpu
def test_the_sizes_of_a_busy_step():
    decodes = [(1, 20_000)] + [(1 + index // 5, 100 + 37 * index) for index in range(70)] + [(5, 32_000)]
    check([*decodes, (1500, 1500), (700, 5000), (17, 900)], torch.bfloat16, **LLAMA)


@pytest.mark.gpu
@on_hopper
@every_half
@pytest.mark.parametrize(
    ("shape", "kind"),
    [
        *((shape, None) for shape in [*SHAPES, FALCON]),
        (SHAPES[0], "all"),
        (SHAPES[0], "fp8"),
        (GPT_OSS, "sinks"),
        (GEMMA_4, None),
        (GEMMA_4, "fp8"),
    ],
)
def test_a_query_gets_the_same_bits_however_it_is_computed(dtype, shape, kind, monkeypatch):
    shape = dict(zip(LLAMA, shape, strict=True))
    scoring = make_scoring(kind, shape["heads"])
    length = 2700
    case = PagedCase([(length, length)], dtype=dtype, device=DEVICE, **shape)
    if kind == "fp8":
        case.cache = KVCache(*(part.to(FP8) for part in case.cache))
    whole = kernels.attention(case.q, case.cache, case.metadata(kernels), scoring)

    def recomputed(chunks, tuned_tokens=1):
        tokens, metadata = recompute_inputs(case, chunks, tuned_tokens)
        return torch.equal(kernels.attention(case.q[tokens], case.cache, metadata, scoring), whole[tokens])

    assert recomputed([(token, token + 1) for token in range(length)])  # too many for any to be split
    for token in 0, 255, 256, 512, 1279, 1280, 2699:
        assert recomputed([(token, token + 1)])
    for count, end in itertools.product([2, 5, 16], [16, 257, 514, 556, 1281, length]):
        assert recomputed([(end - count, end)])
        assert recomputed([(end - count, end)], tuned_tokens=5)
    assert recomputed(list(itertools.pairwise(range(0, length, 7))))
    assert recomputed([(2000, 2001), (0, 3), (250, 261), *itertools.pairwise([3, 250, 267, 1031, 1050, length])])
    monkeypatch.setattr(kernels.device, "GLUON_RELEASES", ())
    assert recomputed([(0, length)])
    set_num_sms(monkeypatch, 2000)
    assert recomputed(list(itertools.pairwise(range(2500, length, 16))))  # each would be split, given enough partials


@pytest.mark.gpu
@pytest.mark.parametrize("boundary", [2**31, 2**32])
def test_blocks_beyond_a_32_bit_offset_give_the_same_result_as_the_lowest(boundary):
    case = PagedCase(MIXED, dtype=torch.bfloat16, device="cuda", **LLAMA)
    low, used = case.cache, len(case.cache.keys)
    shift = boundary // low.keys[0].numel() - used // 2  # blocks on both sides of the boundary
    high = KVCache(*(part.new_full((shift + used, *part.shape[1:]), torch.nan) for part in low))
    for source, target in zip(low, high, strict=True):
        target[shift:] = source
    moved = dataclasses.replace(case.metadata(kernels), block_table=case.table + shift)
    assert torch.equal(kernels.attention(case.q, high, moved, PLAIN), case.attend(kernels))

    qkv, angles = randn(used, 6144, dtype=torch.bfloat16).split([4096, 1024, 1024], 1), randn(used, 64)
    slots = torch.arange(used, dtype=torch.int32, device="cuda") * 64 + 5
    kernels.rope_and_store(*qkv, Angles(angles.cos(), angles.sin()), low, slots)
    kernels.rope_and_store(*qkv, Angles(angles.cos(), angles.sin()), high, slots + shift * 64)
    for source, target in zip(low, high, strict=True):
        torch.testing.assert_close(target[shift:], source, atol=0, rtol=0, equal_nan=True)
        assert target[:used].isnan().all()
