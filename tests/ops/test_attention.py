"""The attention kernels against their reference, and against each other bit for bit."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch

from relight.ops import reference
from relight.ops.layout import KVCache
from relight.ops.matrices import FP8
from relight.ops.settings import Scoring
from tests.support.paging import PagedCase
from tests.support.tensors import DEVICE, assert_close, every_dtype, every_half, on_hopper, randn, tensor

pytest.importorskip("triton")
from relight.ops import kernels
from relight.ops.kernels import paged
from relight.ops.kernels.paged import tasks

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter, about infinities

MIXED = [(1, 1), (1, 64), (1, 65), (1, 300), (2, 2), (3, 130), (7, 71), (17, 130), (64, 64), (40, 275)]
PLAIN = Scoring(0.2)
LLAMA = {"heads": 32, "kv_heads": 8, "dim": 128, "block_size": 64}
SHAPES = [(8, 2, 128, 64), (9, 3, 64, 64), (4, 2, 64, 16), (2, 2, 80, 128), (18, 1, 256, 32)]
FALCON = 71, 1, 64, 64
every_shape = pytest.mark.parametrize("shape", [dict(zip(LLAMA, shape, strict=True)) for shape in SHAPES], ids=str)


def check(sequences, dtype, scoring=PLAIN, narrow=False, **shape):
    case = PagedCase(sequences, dtype=dtype, device=DEVICE, **shape)
    if narrow:
        case.cache = KVCache(*(part.to(FP8) for part in case.cache))
    wide = KVCache(*(part.float() for part in case.cache))
    expected = reference.attention(case.q.float(), wide, case.layout(reference), scoring)
    assert_close(kernels.attention(case.q, case.cache, case.layout(kernels), scoring), expected, dtype)
    return case


def scored(kind, heads):
    settings = {"window": 300, "cap": 2.0, "slopes": torch.linspace(1e-3, 0.3, heads, device=DEVICE)}
    return Scoring(0.2, **{name: value for name, value in settings.items() if kind in (name, "all")})


def listed(plan, kv_heads):
    (decodes, prefills, *_), *lines = plan.reshape(-1, tasks.FIELDS.value + kv_heads).tolist()
    assert len(lines) == decodes + prefills
    return lines[:decodes], lines[decodes:]


@every_dtype
@every_shape
def test_a_mixed_step(dtype, shape):
    check(MIXED, dtype, **shape)


@every_dtype
@pytest.mark.parametrize(("shortest_split", "num_tasks"), [(10**6, 3), (512, 15)], ids=["whole", "split"])
def test_long_decodes(dtype, shortest_split, num_tasks, monkeypatch):
    monkeypatch.setattr(tasks, "SHORTEST_SPLIT", shortest_split)
    case = check([(1, 30), (1, 2500), (1, 1100)], dtype, heads=3, kv_heads=1, dim=40, block_size=64)
    assert len(listed(case.layout(kernels).plan, 1)[0]) == num_tasks


@every_half
@pytest.mark.parametrize(
    ("kind", "shape"),
    [("window", (4, 2, 96, 64)), ("cap", (2, 1, 256, 64)), ("slopes", FALCON), ("all", (4, 2, 64, 64))],
    ids=str,
)
def test_windows_caps_and_slopes(dtype, kind, shape):
    sequences = [(1, 1), (1, 300), (1, 301), (1, 1400), (3, 3), (5, 770)] + [(140, 400)] * (shape != FALCON)
    check(sequences, dtype, scored(kind, shape[0]), **dict(zip(LLAMA, shape, strict=True)))


@every_dtype
@pytest.mark.parametrize(("shape", "scales"), [(SHAPES[0], None), ((3, 1, 80, 16), [0.5, 1.5])], ids=str)
def test_an_8_bit_cache(dtype, shape, scales):
    scoring = Scoring(0.2, cache_scales=scales and tensor(scales))
    check([(1, 1), (1, 65), (1, 700), (2, 2), (20, 275)], dtype, scoring, True, **dict(zip(LLAMA, shape, strict=True)))


def test_a_plan_serves_every_layer_and_leaves_padding_alone():
    case = PagedCase([(1, 600), (5, 9)], heads=2, kv_heads=1, dim=16, block_size=64, dtype=torch.float32, device=DEVICE)
    padded = dataclasses.replace(case.layout(kernels), num_decodes=15)
    for _ in range(2):
        case.q = randn(*case.q.shape)
        out = kernels.attention(torch.cat([case.q, randn(10, 2, 16)]), case.cache, padded, PLAIN)
        assert_close(out[:6], case.attend(reference), torch.float32)


@pytest.mark.parametrize("seed", range(20))
def test_the_tasks_cover_every_pair_of_query_and_key_once(seed):
    rng = np.random.default_rng(seed)
    decodes, prefills = rng.integers(0, 40), rng.integers(0, 4)
    counts = np.concatenate([np.ones(decodes, np.int64), rng.integers(2, 300, prefills)])
    lengths = counts + (2 ** rng.uniform(0, 21, len(counts))).astype(np.int64) - 1
    rows = rng.permutation(len(counts))
    decode_tasks, prefill_tasks = listed(tasks.plan(rows, counts, lengths, 64, 42), 64)
    assert sum(task[7] > 0 for task in decode_tasks) <= tasks.MOST_PARTS.value
    assert all(task[1] <= 42 for task in prefill_tasks)
    covered = {}
    for token, count, length, row, first, last, *_ in decode_tasks + prefill_tasks:
        assert first in tasks.EDGES
        for offset in range(count):
            assert covered.get(token + offset, (row, 0)) == (row, first)
            covered[token + offset] = row, min(last, length - count + offset + 1)
    ends = zip(rows, counts, lengths, strict=True)
    expected = [(row, seen + 1) for row, count, length in ends for seen in range(length - count, length)]
    assert covered == dict(enumerate(expected))


@pytest.mark.gpu
def test_the_sizes_of_a_busy_step():
    sequences = [(1, 100 + 37 * index) for index in range(70)] + [(1, 20_000), (1500, 1500), (700, 5000), (2, 900)]
    check(sequences, torch.bfloat16, **LLAMA)


@pytest.mark.gpu
@on_hopper
@every_half
@pytest.mark.parametrize(("shape", "kind"), [*((shape, None) for shape in SHAPES), (SHAPES[0], "all"), (FALCON, None)])
def test_a_query_gets_the_same_bits_however_it_is_computed(dtype, shape, kind, monkeypatch):
    shape = dict(zip(LLAMA, shape, strict=True))
    scoring = scored(kind, shape["heads"])
    length = 2700
    case = PagedCase([(length, length)], dtype=dtype, device=DEVICE, **shape)
    whole, row = kernels.attention(case.q, case.cache, case.layout(kernels), scoring), case.chunks[0][0]

    def recomputed(spans):
        tokens = [token for start, end in spans for token in range(start, end)]
        layout = case.layout(kernels, [(row, end - start, end) for start, end in spans])
        return torch.equal(kernels.attention(case.q[tokens], case.cache, layout, scoring), whole[tokens])

    assert recomputed([(token, token + 1) for token in range(length)])  # too many for any to be split
    for token in 0, 255, 256, 512, 1279, 1280, 2699:
        assert recomputed([(token, token + 1)])
    assert recomputed([(2000, 2001), *itertools.pairwise([0, 3, 250, 261, 1031, 1033, length])])
    monkeypatch.setattr(paged, "GLUON_RELEASES", ())
    assert recomputed([(0, length)])


@pytest.mark.gpu
@pytest.mark.parametrize("boundary", [2**31, 2**32])
def test_blocks_beyond_a_32_bit_offset_give_the_same_result_as_the_lowest(boundary):
    case = PagedCase(MIXED, dtype=torch.bfloat16, device="cuda", **LLAMA)
    low, used = case.cache, len(case.cache.keys)
    shift = boundary // low.keys[0].numel() - used // 2  # blocks on both sides of the boundary
    high = KVCache(*(part.new_full((shift + used, *part.shape[1:]), torch.nan) for part in low))
    for source, target in zip(low, high, strict=True):
        target[shift:] = source
    moved = dataclasses.replace(case.layout(kernels), block_table=case.table + shift)
    assert torch.equal(kernels.attention(case.q, high, moved, PLAIN), case.attend(kernels))

    qkv, angles = randn(used, 48, 128, dtype=torch.bfloat16), randn(used, 64)
    slots = torch.arange(used, dtype=torch.int32, device="cuda") * 64 + 5
    kernels.rope_and_store(qkv, (angles.cos(), angles.sin()), low, slots)
    kernels.rope_and_store(qkv, (angles.cos(), angles.sin()), high, slots + shift * 64)
    for source, target in zip(low, high, strict=True):
        torch.testing.assert_close(target[shift:], source, atol=0, rtol=0, equal_nan=True)
        assert target[:used].isnan().all()
