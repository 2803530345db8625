"""The references, against definitions that are too slow to run in the product."""

import math

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from relight.engine.sampling.sampler import noise_keys
from relight.ops import reference
from relight.ops.reference_attention import PREFILL_QUERIES
from tests.support.paging import PagedCase


@pytest.mark.parametrize(("window", "cap", "slope"), [(0, 0, 0), (17, 0, 0), (0, 0.7, 0), (30, 0, 0.1)])
def test_attention_equals_its_definition(window, cap, slope):
    sequences = [(1, 1), (1, 16), (1, 17), (1, 90), (2, 2), (9, 40), (PREFILL_QUERIES + 5, 600)]
    case = PagedCase(sequences, heads=6, kv_heads=2, dim=8, block_size=16, dtype=torch.float32, device="cpu")
    expected, slopes = [], slope * torch.arange(6.0)
    for row, count, length in case.chunks:
        keys, values = (part[case.table[row]].transpose(0, 1).flatten(1, 2).double() for part in case.cache)
        for seen in range(length - count + 1, length + 1):
            query = case.q[len(expected)].double().view(2, 3, 8)
            visible = torch.arange(seen)[-window:]
            scores = query @ keys[:, visible].mT * 0.3
            scores = (cap * (scores / cap).tanh() if cap else scores) - slopes.view(2, 3, 1) * (seen - 1 - visible)
            expected.append(scores.softmax(-1) @ values[:, visible])
    actual = case.attend(reference, 0.3, window=window, cap=cap, slopes=slopes if slope else None)
    torch.testing.assert_close(actual, torch.stack(expected).flatten(1, 2).float())


@pytest.mark.parametrize("window", [2, 17, 18, 33])
def test_attention_reads_no_entry_of_the_block_table_before_the_window(window):
    sequences = [(1, 97), (4, 100), (30, 78)]
    case = PagedCase(sequences, heads=2, kv_heads=1, dim=8, block_size=16, dtype=torch.float32, device="cpu")
    expected = case.attend(reference, window=window)
    for row, count, length in case.chunks:
        case.table[row, : (length - count + 1 - window) // 16] = 10**6  # no such block, so reading it raises
    assert torch.equal(case.attend(reference, window=window), expected)


@pytest.mark.parametrize(("top_k", "top_p", "min_p"), [(5, 1, 0), (0, 0.7, 0), (0, 1, 0.1), (20, 0.8, 0.02), (0, 1, 0)])
def test_cutoffs_keep_what_the_filters_of_transformers_keep(top_k, top_p, min_p):
    torch.manual_seed(0)
    scores = torch.randn(8, 200) * 2
    expected = TopKLogitsWarper(top_k or 200)(None, MinPLogitsWarper(min_p)(None, scores / 0.7))
    expected = TopPLogitsWarper(top_p)(None, expected) if top_p < 1 else expected
    cutoffs = reference.find_cutoffs(scores, *(torch.full([8], value) for value in (0.7, top_k, top_p, min_p)))
    assert torch.equal(scores >= cutoffs[:, None], expected.isfinite())


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_samples_follow_the_softmax(varied):
    draws, logits = 40_000, torch.tensor([2.0, 1.5, 1.0, 0.0, 0.0, -1.0, -2.0, -4.0])
    counting, fixed = np.arange(draws, dtype=np.uint64), np.full(draws, 7, np.uint64)
    keys = torch.from_numpy(noise_keys(*((counting, fixed) if varied == "seed" else (fixed, counting)))).view(-1, 2)
    rows = logits.expand(draws, -1)
    tokens, _ = reference.sample(rows, rows, torch.full([draws], 0.8), torch.full([draws], -math.inf), keys)
    expected = (logits / 0.8).softmax(0) * draws
    chi_squared = ((tokens.bincount(minlength=8) - expected) ** 2 / expected).sum()
    assert chi_squared < 24.3  # exceeded once in 1,000 with 7 degrees of freedom


def test_the_next_seed_is_not_this_seed_one_position_on():
    seeds, positions = (part.flatten().astype(np.uint64) for part in np.meshgrid(range(50), range(50)))
    assert len(set(noise_keys(seeds, positions).view(np.uint64))) == 2500
