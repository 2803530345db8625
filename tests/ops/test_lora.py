"""LoRA's kernels against their reference, and that against the formula."""

import numpy as np
import pytest
import torch

from relight.core.lora import NO_SLOT
from relight.ops import reference
from relight.ops.weights import LoRAWeights
from tests.support.tensors import DEVICE, assert_close, every_dtype, every_half, randn, tensor

pytest.importorskip("triton")
from relight.ops import kernels
from relight.ops.kernels import lora as lora_kernels

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter, about NaN

RANKS = [[16, 0, 32], [0, 0, 0], [32, 16, 16]]


def make_weights(k, sizes, dtype):
    """Whatever lies past a matrix's rank is NaN, as memory that was never written may be."""
    torch.manual_seed(0)
    owners = tensor(np.repeat(range(len(sizes)), sizes), torch.int32)
    a, b = randn(3, 48, len(sizes), k) / k**0.5, randn(3, 48, sum(sizes)) / 6
    ranks = tensor(RANKS, torch.int32)[:, : len(sizes)].contiguous()
    for slot, matrix in np.ndindex(*ranks.shape):
        a[slot, ranks[slot, matrix] :, matrix] = b[slot, ranks[slot, matrix] :, owners == matrix] = torch.nan
    return LoRAWeights(a.to(dtype), b.to(dtype), ranks, owners)


def apply(ops, x, out, lora, slots, gate=None):
    return ops.add_lora(x, out.clone(), lora, tensor(ops.plan_lora(np.array(slots), 3), torch.int32), gate)


def test_the_reference_adds_each_tokens_own_update_to_each_matrix():
    lora, x, out = make_weights(40, [5, 3, 4], torch.float32), randn(3, 40), randn(3, 12)
    expected = out.clone()
    expected[0, :5] += x[0] @ lora.a[0, :16, 0].T @ lora.b[0, :16, :5]
    expected[0, 8:] += x[0] @ lora.a[0, :32, 2].T @ lora.b[0, :32, 8:]
    assert_close(apply(reference, x, out, lora, [0, NO_SLOT, 1]), expected, torch.float32)


@every_dtype
@pytest.mark.parametrize(
    ("k", "sizes", "gate"), [(300, [250, 9, 30], None), (72, [135, 135], "silu"), (1100, [40], "gelu_tanh")]
)
def test_the_kernels_equal_the_reference(dtype, k, sizes, gate):
    slots = np.random.default_rng(0).permutation([2] * 17 + [0] * 3 + [1] + [NO_SLOT] * 2)
    lora, x, out = make_weights(k, sizes, dtype), randn(23, k, dtype=dtype), randn(23, sum(sizes), dtype=dtype)
    exact = LoRAWeights(lora.a.float(), lora.b.float(), *lora[2:])
    expected = apply(reference, x.float(), out.float(), exact, slots, gate)
    assert_close(apply(kernels, x, out, lora, slots, gate), expected, dtype)


@every_half
def test_a_tokens_bits_depend_neither_on_its_neighbours_nor_on_split_k(dtype, monkeypatch):
    count, k = (3000, 4096) if DEVICE == "cuda" else (20, 1100)
    slots = np.random.default_rng(0).integers(NO_SLOT, 3, count)
    lora, x, out = make_weights(k, [64, 64], dtype), randn(count, k, dtype=dtype), randn(count, 128, dtype=dtype)
    x[np.flatnonzero(slots == 2)[0]] = torch.nan
    tokens = [np.flatnonzero(slots == slot)[-1] for slot in (NO_SLOT, 0, 2)]
    alone = torch.cat([apply(kernels, x[[each]], out[[each]], lora, slots[[each]], "silu") for each in tokens])
    monkeypatch.setattr(lora_kernels, "MAX_SPLIT_TILES", 0)
    assert torch.equal(apply(kernels, x, out, lora, slots, "silu")[tokens], alone)
    assert torch.equal(alone[0], kernels.activate(out, "silu", True)[tokens[0]])


@pytest.mark.parametrize("counts", [[1, 0, 0, 0], [0, 0, 0, 16], [1, 1, 1, 1], [17, 17, 17, 17], [0, 33, 1, 15]])
def test_a_plans_length_follows_from_the_number_of_tokens(counts):
    slots = np.repeat(range(NO_SLOT, 3), counts)
    plan = kernels.plan_lora(slots, 3)
    assert len(plan) == len(kernels.plan_lora(np.full(len(slots), NO_SLOT), 3))
    tokens, tile_slots = np.split(plan, [len(plan) // 17 * 16])
    assert sorted(tokens[tokens >= 0]) == list(range(len(slots)))
    assert np.array_equal(tile_slots.repeat(16)[tokens >= 0], slots[tokens[tokens >= 0]])
