"""The small kernels against their references."""

import math

import pytest
import torch

from relight.ops import reference
from relight.ops.layout import KVCache
from relight.ops.settings import Angles, ClampedSwiGLU, ExpertOptions, HeadNorms, SandwichNorms
from relight.ops.weights import FP8
from tests.support.tensors import DEVICE, assert_close, every_dtype, every_half, randn, tensor

pytest.importorskip("triton")
from relight.ops import kernels

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter, about infinities


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@every_dtype
@pytest.mark.parametrize(
    ("kind", "width", "first_layer", "parameters"),
    [
        ("rms", 576, True, 1),
        ("rms", 4096, False, 1),
        ("rms_float32", 576, False, 1),
        ("rms_offset", 576, False, 1),
        ("layer", 4544, False, 2),
        ("layer", 576, True, 0),
    ],
)
def test_norm(dtype, kind, width, first_layer, parameters):
    x, residual = randn(5, width, dtype=dtype) + 1, randn(5, width, dtype=dtype)
    weight, bias = (randn(width, dtype=dtype) if index < parameters else None for index in range(2))
    actual, expected = (
        ops.norm(x, None if first_layer else residual.clone(), weight, bias, 0.1, kind) for ops in (kernels, reference)
    )
    assert_close(actual[0], expected[0], dtype)
    assert torch.equal(actual[1], expected[1])


@every_dtype
@pytest.mark.parametrize(("num_before", "num_branches", "scale"), [(1, 0, None), (3, 0, None), (0, 2, [0.7])])
def test_sandwich_norm(dtype, num_before, num_branches, scale):
    outputs, residuals = list(3 * randn(num_branches or 1, 5, 576, dtype=dtype)), [randn(5, 576, dtype=dtype)]
    residuals.append(residuals[0].clone())
    weights = (list(1 + randn(count, 576, dtype=dtype) / 4) for count in (num_before, num_branches))
    norms = SandwichNorms(0.1, randn(576, dtype=dtype) / 2, *weights, scale and tensor(scale, dtype))
    pairs = zip((kernels, reference), residuals, strict=True)
    actual, expected = ([residual, *ops.sandwich_norm(outputs, residual, norms)] for ops, residual in pairs)
    assert len(actual) == 1 + num_before
    assert_close(torch.stack(actual), torch.stack(expected), dtype)


@every_dtype
@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
@pytest.mark.parametrize(("width", "gated"), [(100, False), (1536, True)])
def test_activate(dtype, activation, width, gated):
    x = randn(5, 2 * width, dtype=dtype) * 3
    assert_close(kernels.activate(x, activation, gated), reference.activate(x, activation, gated), dtype)


@every_dtype
@pytest.mark.parametrize(("gate_width", "adds"), [(1, True), (1100, False)])
def test_sigmoid_gate(dtype, gate_width, adds):
    x, gate = randn(5, 1100, dtype=dtype), (3 * randn(5, 1201, dtype=dtype))[:, -gate_width:]
    addend = randn(5, 1100, dtype=dtype) if adds else None
    assert_close(kernels.sigmoid_gate(x, gate, addend), reference.sigmoid_gate(x, gate, addend), dtype)


@every_dtype
@pytest.mark.parametrize("family", ["gpt-oss", "gemma4"])
def test_experts_with_biases_scales_and_other_gates(dtype, family):
    x, logits = randn(5, 40, dtype=dtype), randn(5, 6, dtype=dtype)
    weights = randn(6 * 48, 40, dtype=dtype) / 6, randn(6 * 40, 24, dtype=dtype) / 8
    if family == "gpt-oss":
        options = ExpertOptions(ClampedSwiGLU(1.702, 1.0), randn(6 * 48, dtype=dtype), randn(6 * 40, dtype=dtype))
    else:
        options = ExpertOptions("gelu_tanh", logit_scale=0.3, expert_scales=randn(6, dtype=dtype))
    assert_close(*(ops.experts(x, logits, *weights, 3, True, options) for ops in (kernels, reference)), dtype)


@every_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "rotated", "kind"),
    [
        (9, 3, 64, 32, None),
        (32, 8, 128, 64, "rms"),
        (4, 4, 80, 0, None),
        (4, 2, 96, 36, None),
        (2, 1, 256, 128, "rms_offset"),
        (16, 2, 512, 256, "rms_float32"),
        (8, 2, 64, 32, "rms_float32"),
    ],
)
def test_rope_and_store(dtype, heads, kv_heads, dim, rotated, kind):
    sizes, angles = [heads * dim, kv_heads * dim, kv_heads * dim], randn(6, rotated) * 50
    qkv = list(randn(6, sum(sizes), dtype=dtype).split(sizes, 1))
    if heads == 4:  # each of the three has a stride of its own
        qkv[1:] = qkv[1].contiguous(), randn(6, sizes[2] + 16, dtype=dtype)[:, 16:]
    if heads == 8:  # the layer reads another's keys and values
        qkv[1:] = None, None
    norms = kind and HeadNorms(*randn(2, dim, dtype=dtype) / 2, 0.1, kind, values=kind == "rms_float32")
    angles = Angles(angles.cos(), angles.sin(), 1 + randn(6) / 8 if heads == 9 else None) if rotated else None
    slots, before = tensor([17, 18, 63, 32, 5, 48], torch.int32), randn(2, 4, kv_heads, 16, dim, dtype=dtype)
    caches = before.clone(), before.clone()
    actual, expected = (
        ops.rope_and_store(*qkv, angles, KVCache(*cache), slots, norms)
        for ops, cache in zip((kernels, reference), caches, strict=True)
    )
    assert_close(actual, expected, dtype)
    assert_close(*caches, dtype)


@pytest.mark.parametrize("scales", [None, [0.5, 4.0]])
def test_an_8_bit_cache_gets_the_nearest_value_of_every_16_bit_float(scales):
    every = (
        torch.arange(-(2**15), 2**15, device=DEVICE).short().view(torch.float16).nan_to_num(0, torch.inf, -torch.inf)
    )
    qkv, slots = [every.view(16, 16 * 256)] * 3, torch.arange(16, dtype=torch.int32, device=DEVICE)
    caches = torch.zeros(2, 2, 1, 16, 16, 256, device=DEVICE).to(FP8)
    for ops, cache in zip((kernels, reference), caches, strict=True):
        ops.rope_and_store(*qkv, None, KVCache(*cache), slots, None, scales and tensor(scales))
    assert torch.equal(*caches.float())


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
    tables, places = torch.full([2, 50], -1, dtype=torch.int32).to(DEVICE), tensor(range(48, 0, -2)).int()
    actual = kernels.sample(logits, scores, temperature, cutoffs, keys, (tables[0], places))
    expected = reference.sample(logits, scores, temperature, cutoffs, keys, (tables[1], places))
    assert tables[0].tolist() == tables[1].tolist()
    assert tables[0, places].tolist() == actual[0].tolist()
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


@every_half
def test_a_row_is_sampled_alike_when_another_rows_edits_widen_the_scores(dtype):
    logits = randn(8, 9000, dtype=dtype) * 3
    settings = tensor([0.9] * 8), tensor([0, 2000] * 4, torch.int32), tensor([0.95] * 8), tensor([0] * 8)
    keys = torch.randint(-(2**31), 2**31, (8, 2), dtype=torch.int32).to(DEVICE)

    def outcome(scores):
        cutoffs = kernels.find_cutoffs(scores, *settings)
        return (scores.float() >= cutoffs[:, None]), *kernels.sample(logits, scores, settings[0], cutoffs, keys)

    assert all(map(torch.equal, outcome(logits), outcome(logits.float())))
