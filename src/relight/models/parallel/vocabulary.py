"""Divides the embedding and the head by tokens, among the ranks of a stage."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relight.models.base import CausalLM
from relight.models.layers.embedding import Embedding
from relight.ops.collectives import ProcessGroups

ALIGNMENT = 16  # a rank's number of tokens is a multiple of this, since the fast GEMMs need aligned rows


class VocabParallelEmbedding(Embedding):
    """Looks up the tokens from `first` to the end of `rows`, gives zeros for the others, and all-reduces the result."""

    def __init__(self, whole: Embedding, rows: range, first: int, groups: ProcessGroups) -> None:
        with torch.device("meta"):
            super().__init__(*whole.weight.shape)
        self.keep_rows(rows)
        self.first = first
        self.groups = groups

    def forward(self, tokens: Tensor) -> Tensor:
        foreign = (tokens < self.first) | (tokens >= self.rows.stop)
        found = F.embedding((tokens - self.rows.start).masked_fill_(foreign, 0), self.weight)
        return self.groups.tensor_parallel.all_reduce(found.masked_fill_(foreign[:, None], 0))


def divide_vocabulary(model: CausalLM) -> None:
    """Reduce the embedding and the head to this rank's tokens.

    An all-gather needs equal parts, so a part that would run past the end moves back, and repeats some tokens.
    """
    shard, groups, size = model.shard, model.groups, model.spec.vocab_size
    per_rank = min(-(-size // (shard.tensor_size * ALIGNMENT)) * ALIGNMENT, size)
    firsts = range(0, shard.tensor_size * per_rank, per_rank)
    repeated = [max(first + per_rank - size, 0) for first in firsts]
    start = firsts[shard.tensor_rank] - repeated[shard.tensor_rank]
    rows = range(start, start + per_rank)

    def all_gather(_: nn.Module, __: object, logits: Tensor) -> Tensor:
        parts = zip(groups.tensor_parallel.all_gather(logits), repeated, strict=True)
        return torch.cat([part[:, skipped:] for part, skipped in parts], 1)

    if shard.is_first:
        path = next(path for path, module in model.named_modules() if module is model.embedding)
        model.set_submodule(path, VocabParallelEmbedding(model.embedding, rows, firsts[shard.tensor_rank], groups))
    if shard.is_last and not model.pooler:
        model.lm_head.keep_outputs([rows])
        model.lm_head.register_forward_hook(all_gather)
