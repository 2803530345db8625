"""Attention in both directions, for images. It runs PyTorch's fused kernels on every device.

Each call has one image, and its shapes follow from that image and its place alone. So its bits do not depend on the
rest of a step.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from relight.ops.layout import ImageRun, KVCache
from relight.ops.reference_attention import oldest_visible, read_blocks
from relight.ops.settings import Scoring

# cuDNN's is left out, since it compiles a kernel for each new size of image while all sequences wait.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def fused_attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, scale: float | None) -> Tensor:
    """Compute the attention of tensors that are [batch, heads, tokens, head_dim]."""
    with sdpa_kernel(BACKENDS):
        return F.scaled_dot_product_attention(q, k, v, visible, scale=scale)


def attend_within_images(
    out: Tensor, q: Tensor, cache: KVCache, block_table: Tensor, runs: Sequence[ImageRun], scoring: Scoring
) -> None:
    """Overwrite the images' rows of `out`, so that their queries also see the later keys of their own image.

    `out` and `q` are [tokens, heads, head_dim]. A window limits how far back a query sees, and not how far ahead.
    """
    _, kv_heads, block_size, _ = cache.keys.shape
    for run in runs:
        size, rows = run.end - run.start, slice(run.first_token, run.first_token + run.end - run.first_position)
        oldest, num_cached = oldest_visible(run.start, scoring.window), run.first_position - run.start
        blocks = block_table[run.table_row, oldest // block_size : -(-run.end // block_size)]
        seen = slice(oldest % block_size, oldest % block_size + run.end - oldest)
        keys, values = (
            read_blocks(cache, part, blocks, scoring, q.dtype).transpose(0, 1).flatten(1, 2)[:, seen] for part in (0, 1)
        )
        # A sequence that resumes within the image keeps the whole image's shapes, and may lack the oldest blocks.
        queries = F.pad(q[rows], (0, 0, 0, 0, num_cached, 0)).transpose(0, 1)
        if num_unseen := oldest_visible(run.first_position, scoring.window) - oldest:
            keys[:, :num_unseen] = values[:, :num_unseen] = 0
        visible = None
        if oldest_visible(run.end - 1, scoring.window) > oldest:
            everything = torch.ones(size, run.end - oldest, dtype=torch.bool, device=q.device)
            visible = everything.triu_(run.start - oldest - scoring.window + 1)
        # The KV heads are the batch, so that the query heads of each share its keys without a copy.
        queries = queries.unflatten(0, (kv_heads, -1))
        keys, values = (each[:, None].expand(-1, queries.shape[1], -1, -1) for each in (keys, values))
        attended = fused_attention(queries, keys, values, visible, scoring.scale)
        out[rows] = attended.flatten(0, 1).transpose(0, 1)[num_cached:]
