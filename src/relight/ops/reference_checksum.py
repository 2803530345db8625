"""The checksum of a span of a page in plain PyTorch. All arithmetic wraps around at 64 bits."""

import numpy as np
import torch
from torch import Tensor

MULTIPLIER = 0x9E3779B97F4A7C15 - 2**64
PIECE_WORDS = 2**19  # are gathered at a time, so that they stay in the processor's cache


def checksum_spans(words: Tensor, pages: Tensor, spans: Tensor) -> Tensor:
    """Return an int64 checksum of `words[page, :, :, span]` for each of the `pages` and `spans`.

    `words` is [pages, parts, heads, spans, run] in int32, and contiguous from the heads on. Each word of a run has a
    multiplier of its own, and each run's sum is scrambled with the run's number, so the order of both counts.
    """
    _, num_parts, num_heads, num_spans, run = words.shape
    multipliers = _scramble(torch.arange(1, run + 1, device=words.device)) | 1
    first_runs = torch.arange(num_parts * num_heads, device=words.device) * num_spans + 1
    each, checksums = max(PIECE_WORDS // (num_parts * num_heads * run), 1), []
    for some_pages, some_spans in zip(pages.split(each), spans.split(each), strict=True):
        sums = _dot(words[some_pages, :, :, some_spans], multipliers).flatten(1)
        checksums.append(_scramble(sums + first_runs + some_spans[:, None]).sum(1))
    return torch.cat(checksums)


def _dot(runs: Tensor, multipliers: Tensor) -> Tensor:
    if runs.is_cpu:  # NumPy does this in one pass, and four times as fast.
        return torch.from_numpy(np.einsum("...i,i", runs.numpy(), multipliers.numpy()))
    return (runs * multipliers).sum(3)


def _scramble(x: Tensor) -> Tensor:
    for _ in range(3):
        x = (x ^ (x >> 32 & 0xFFFFFFFF)) * MULTIPLIER
    return x
