"""The checksums of spans of the cache's pages, in one pass over their bytes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from relight.ops import reference_checksum
from relight.ops.kernels.sizes import next_power_of_2

MULTIPLIER = tl.constexpr(reference_checksum.MULTIPLIER)
TILE_WORDS = 4096


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    for _ in tl.static_range(3):
        x = (x ^ (x.to(tl.uint64, bitcast=True) >> 32).to(tl.int64, bitcast=True)) * MULTIPLIER
    return x


@triton.jit
def _checksum_kernel(
    words: tl.tensor,
    page_stride: tl.int64,
    part_stride: tl.int64,  # As `int` it would have 32 bits, too few for a large cache of few parts.
    pages: tl.tensor,
    spans: tl.tensor,
    out: tl.tensor,  # [checksums, NUM_PARTS]
    NUM_PARTS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_SPANS: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_RUN: tl.constexpr,
) -> None:
    number, part = tl.program_id(0) // NUM_PARTS, (tl.program_id(0) % NUM_PARTS).to(tl.int64)
    span, columns = tl.load(spans + number), tl.arange(0, BLOCK_RUN)[None, :]
    words += tl.load(pages + number) * page_stride + part * part_stride
    multipliers = _scramble(columns.to(tl.int64) + 1) | 1
    total = tl.zeros([BLOCK_HEADS], tl.int64)
    for first_head in range(0, NUM_HEADS, BLOCK_HEADS):
        heads = first_head + tl.arange(0, BLOCK_HEADS)
        runs = heads * NUM_SPANS + span
        tile = tl.load(words + runs[:, None] * RUN + columns, (heads < NUM_HEADS)[:, None] & (columns < RUN), other=0)
        sums = tl.sum(tile.to(tl.int64) * multipliers, 1)
        total += tl.where(heads < NUM_HEADS, _scramble(sums + part * (NUM_HEADS * NUM_SPANS) + runs + 1), 0)
    tl.store(out + tl.program_id(0), tl.sum(total))


def checksum_spans(words: Tensor, pages: Tensor, spans: Tensor) -> Tensor:
    """Return a checksum of `words[page, :, :, span]` for each of the `pages` and `spans`, which are int64."""
    _, num_parts, num_heads, num_spans, run = words.shape
    out = torch.empty(len(pages), num_parts, dtype=torch.int64, device=words.device)
    block_run = next_power_of_2(run)
    block_heads = min(max(TILE_WORDS // block_run, 1), next_power_of_2(num_heads))
    _checksum_kernel[(out.numel(),)](
        words, *words.stride()[:2], pages, spans, out, num_parts, num_heads, num_spans, run, block_heads, block_run
    )
    return out.sum(1)
