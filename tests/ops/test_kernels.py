"""Each kernel against its reference: on the GPU where there is one, and otherwise under Triton's interpreter."""

import dataclasses
import math

import pytest
import torch

from relight.ops import reference
from relight.ops.layout import KVCache
from tests.support.paging import paged_case

pytest.importorskip("triton")
from relight.ops import kernels
from relight.ops.kernels import decode

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter's bfloat16 products are wrong.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2.5e-2}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter, about infinities
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape).to(DEVICE, dtype)


def tensor(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def assert_close(actual, expected, dtype):
    torch.testing.assert_close(actual.float(), expected.float(), atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


@every_dtype
@pytest.mark.parametrize("width", [576, 4096])
@pytest.mark.parametrize("first_layer", [True, False])
def test_rms_norm(dtype, width, first_layer):
    x, weight = randn(5, width, dtype=dtype), randn(width, dtype=dtype)
    residual = randn(5, width, dtype=dtype)
    actual, expected = (
        ops.rms_norm(x, None if first_layer else residual.clone(), weight, 0.1) for ops in (kernels, reference)
    )
    assert_close(actual[0], expected[0], dtype)
    assert torch.equal(actual[1], expected[1])


@every_dtype
@pytest.mark.parametrize("width", [100, 1536])
def test_silu_gate(dtype, width):
    x = randn(5, 2 * width, dtype=dtype) * 3
    assert_close(kernels.silu_gate(x), reference.silu_gate(x), dtype)


@every_dtype
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(9, 3, 64), (32, 8, 128), (4, 4, 80)])
def test_rope_and_store(dtype, heads, kv_heads, dim):
    qkv, angles = randn(6, heads + 2 * kv_heads, dim, dtype=dtype), randn(6, dim // 2) * 50
    slots, before = tensor([17, 18, 63, 32, 5, 48], torch.int32), randn(2, 4, kv_heads, 16, dim, dtype=dtype)
    actual, expected = before.clone(), before.clone()
    q = kernels.rope_and_store(qkv, angles.cos(), angles.sin(), KVCache(*actual), slots)
    assert_close(q, reference.rope_and_store(qkv, angles.cos(), angles.sin(), KVCache(*expected), slots), dtype)
    assert_close(actual, expected, dtype)


MIXED = [(1, 1), (1, 64), (1, 65), (1, 200), (2, 2), (7, 71), (64, 64), (3, 130), (50, 190)]


def check_attention(sequences, dtype, **shape):
    q, cache, layout = paged_case(sequences, dtype=dtype, device=DEVICE, **shape)
    expected = reference.attention(q.float(), KVCache(*(part.float() for part in cache)), layout, 0.2)
    assert_close(kernels.attention(q, cache, layout, 0.2), expected, dtype)


@every_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "block_size"), [(8, 2, 128, 64), (9, 3, 64, 16), (2, 2, 80, 128), (18, 1, 256, 32)]
)
def test_attention_in_a_mixed_step(dtype, heads, kv_heads, dim, block_size, monkeypatch):
    monkeypatch.setattr(decode, "PROGRAMS_WANTED", 12 * kv_heads)  # three splits, some of them empty
    check_attention(MIXED, dtype, heads=heads, kv_heads=kv_heads, dim=dim, block_size=block_size)


@every_dtype
@pytest.mark.parametrize("programs", [1, decode.PROGRAMS_WANTED], ids=["whole", "split"])
def test_decode_attention(dtype, programs, monkeypatch):
    monkeypatch.setattr(decode, "PROGRAMS_WANTED", programs)
    check_attention([(1, 1100), (1, 30)], dtype, heads=8, kv_heads=2, dim=128, block_size=64)


@pytest.mark.gpu
def test_attention_at_the_sizes_of_a_busy_step():
    sequences = [(1, 100 + 37 * index) for index in range(70)] + [(1, 20_000), (1500, 1500), (700, 5000), (2, 900)]
    check_attention(sequences, torch.bfloat16, heads=32, kv_heads=8, dim=128, block_size=64)


@pytest.mark.gpu
@pytest.mark.parametrize("boundary", [2**31, 2**32])
def test_blocks_beyond_a_32_bit_offset_give_the_same_result_as_the_lowest(boundary):
    shape = {"heads": 32, "kv_heads": 8, "dim": 128, "block_size": 64}
    q, low, layout = paged_case(MIXED, dtype=torch.bfloat16, device="cuda", **shape)
    used = len(low.keys)
    shift = boundary // low.keys[0].numel() - used // 2  # blocks on both sides of the boundary
    high = KVCache(*(part.new_full((shift + used, *part.shape[1:]), torch.nan) for part in low))
    for source, target in zip(low, high, strict=True):
        target[shift:] = source
    moved = dataclasses.replace(layout, block_table=layout.block_table + shift)
    assert torch.equal(kernels.attention(q, high, moved, 0.2), kernels.attention(q, low, layout, 0.2))

    qkv, angles = randn(used, 48, 128, dtype=torch.bfloat16), randn(used, 64)
    slots = torch.arange(used, dtype=torch.int32, device="cuda") * 64 + 5
    kernels.rope_and_store(qkv, angles.cos(), angles.sin(), low, slots)
    kernels.rope_and_store(qkv, angles.cos(), angles.sin(), high, slots + shift * 64)
    for source, target in zip(low, high, strict=True):
        torch.testing.assert_close(target[shift:], source, atol=0, rtol=0, equal_nan=True)
        assert target[:used].isnan().all()


@every_dtype
@pytest.mark.parametrize("vocab", [300, 20_000])
def test_find_cutoffs(dtype, vocab):
    cases = [  # temperature, top_k, top_p, min_p
        (1.0, 0, 1.0, 0.0),
        (0.0, 0, 1.0, 0.0),
        (0.7, 40, 1.0, 0.0),
        (0.7, 0, 0.9, 0.0),
        (1.3, 0, 1.0, 0.05),
        (1.0, 50, 0.8, 0.01),
        (1e-4, 0, 0.5, 0.0),
        (1.0, 0, 1e-30, 0.0),
        (1.0, 0, 1.0, 1.0),
        (1.0, 30, 0.9, 0.0),  # all of its scores are negative
        (1e30, 30, 0.9, 0.0),  # only 5 of its scores are finite
    ]
    scores = randn(len(cases), vocab, dtype=dtype) * 3
    scores[-2] -= 30
    scores[-1, 5:] = -math.inf
    columns = zip(zip(*cases, strict=True), [torch.float32, torch.int32, torch.float32, torch.float32], strict=True)
    settings = [tensor(*column) for column in columns]
    actual, expected = (
        (scores >= ops.find_cutoffs(scores, *settings)[:, None]) & scores.isfinite() for ops in (kernels, reference)
    )
    assert actual.sum(1).tolist() == expected.sum(1).tolist()


@every_dtype
@pytest.mark.parametrize("vocab", [300, 9000])
def test_sample(dtype, vocab):
    logits = randn(24, vocab, dtype=dtype) * 2
    logits[0, [7, 100, vocab - 1]] = 20  # of equal scores, the lowest id wins
    scores = logits.float()
    scores[1::2, : vocab // 2] = -math.inf
    temperature, cutoffs = tensor([0, 0.6, 1, 5] * 6), tensor([-math.inf, -math.inf, 2] * 8)
    keys = torch.randint(-(2**31), 2**31, (24, 2), dtype=torch.int32).to(DEVICE)
    actual, expected = (ops.sample(logits, scores, temperature, cutoffs, keys) for ops in (kernels, reference))
    assert actual[0].tolist() == expected[0].tolist()
    assert actual[0][0] == 7
    assert_close(actual[1], expected[1], torch.float32)


@pytest.mark.parametrize("ops", [kernels, reference], ids=["kernels", "reference"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_broken_logits_give_a_valid_token_and_a_logprob_that_tells(ops, temperature):
    logits = randn(5, 5000)
    logits[0, 4500], logits[1], logits[2, 3], logits[3] = math.nan, math.nan, math.inf, -math.inf
    settings = tensor([temperature] * 5), tensor([0] * 5, torch.int32), tensor([0.9] * 5), tensor([0] * 5)
    keys = tensor([[1, 2]] * 5, torch.int32)
    tokens, logprobs = ops.sample(logits, logits, settings[0], ops.find_cutoffs(logits, *settings), keys)
    assert ((tokens >= 0) & (tokens < 5000)).all()
    assert logprobs.isfinite().tolist() == [False, False, False, False, True]
