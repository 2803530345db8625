"""An encoder's attention: each token sees all of its own sequence, and nothing is cached."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from relight.ops.image_attention import fused_attention

QUERY_TILE = 64
TASK_WORDS = 3


def plan_encoder_attention(lengths: NDArray[np.int64]) -> NDArray[np.int32]:
    """Cut sequences that lie end to end into tasks of up to `QUERY_TILE` queries, the last sequence's first.

    A task is three places in the step: its first query, and the start and the end of its sequence. A step has its
    longest sequences last, and their tasks take longest, so a GPU should start with those.
    """
    num_tasks, ends = -(-lengths // QUERY_TILE), lengths.cumsum()
    starts = (ends - lengths).repeat(num_tasks)
    tile_numbers = np.arange(len(starts)) - (num_tasks.cumsum() - num_tasks).repeat(num_tasks)
    tasks = np.stack([starts + QUERY_TILE * tile_numbers, starts, ends.repeat(num_tasks)], 1)
    return tasks[::-1].astype(np.int32).ravel()


def encoder_attention(q: Tensor, k: Tensor, v: Tensor, plan: Tensor, scale: float) -> Tensor:
    """Attend within each sequence of `plan`, in both directions.

    `q`, `k`, `v` and the result are [tokens, heads, head_dim]. The three may be views of one wider tensor.
    """
    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    for first_query, start, end in plan.view(-1, TASK_WORDS).tolist():
        if first_query == start:
            queries, keys, values = (x[None, start:end].transpose(1, 2) for x in (q, k, v))
            out[start:end] = fused_attention(queries, keys, values, None, scale)[0].transpose(0, 1)
    return out
