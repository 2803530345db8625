"""Attention within images, against a mask that is written out."""

import pytest
import torch

from relight.ops.image_attention import attend_within_images
from relight.ops.layout import ImageRun, KVCache
from relight.ops.settings import Scoring
from relight.ops.weights import FP8

BLOCK, START, END, HEADS, KV_HEADS = 16, 150, 230, 8, 2
CASES = [
    ("cpu", torch.float32, torch.float32, 32),
    ("cpu", torch.float32, FP8, 32),
    *(
        pytest.param("cuda", torch.bfloat16, cache, head_dim, marks=pytest.mark.gpu)
        for cache, head_dim in [(torch.bfloat16, 128), (torch.bfloat16, 256), (FP8, 256)]
    ),
]


@pytest.mark.parametrize("window", [0, 37, 200, 1024])
@pytest.mark.parametrize(("device", "dtype", "cache_dtype", "head_dim"), CASES)
def test_an_image_sees_itself_both_ways_with_the_same_bits_wherever_it_resumes(
    window, device, dtype, cache_dtype, head_dim
):
    torch.manual_seed(0)
    q = torch.randn(END, HEADS, head_dim, device=device).to(dtype)
    kv = torch.randn(2, 15 * BLOCK, KV_HEADS, head_dim, device=device).to(cache_dtype).float()
    scales = torch.tensor([0.5, 2.0], device=device) if cache_dtype == FP8 else None
    scoring = Scoring(head_dim**-0.5, window, cache_scales=scales)
    table = torch.randperm(15, device=device).int()[None]

    def attend(first):
        """Whatever the first query does not see, and whatever follows the image, is NaN."""
        known = kv.clone()
        known[:, : max(first + 1 - window, 0) if window else 0] = known[:, END:] = torch.nan
        blocks = known.unflatten(1, (15, BLOCK)).transpose(2, 3)[:, table[0].argsort()]
        out = torch.zeros_like(q[first - 3 :])
        run = ImageRun(0, START, END, first, 3)
        attend_within_images(out, q[first - 3 :], KVCache(*blocks.contiguous().to(cache_dtype)), table, [run], scoring)
        assert not out[:3].any()
        return out[3:]

    keys, values = (kv if scales is None else kv * scales[:, None, None, None])[:, :END].repeat_interleave(4, 2)
    scores = torch.einsum("qhd,khd->hqk", q[START:].float(), keys) * scoring.scale
    distances = (torch.arange(START, END)[:, None] - torch.arange(END)).to(device)
    expected = scores.masked_fill(distances >= (window or END), -torch.inf).softmax(-1) @ values.transpose(0, 1)
    whole = attend(START)
    torch.testing.assert_close(whole.float(), expected.transpose(0, 1), atol=1e-4 if device == "cpu" else 4e-2, rtol=0)
    for first in START + 10, END - 1:
        assert torch.equal(attend(first), whole[first - START :])
