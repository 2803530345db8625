"""Tables that are looked up: of embeddings, and of indices."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Embedding(nn.Module):
    def __init__(self, vocab_size: int, width: int) -> None:
        super().__init__()
        self.num_embeddings = vocab_size  # of the stored table
        self.rows = range(vocab_size)  # the rows of the stored table that this rank keeps
        self.weight = nn.Parameter(torch.empty(vocab_size, width))

    def keep_rows(self, rows: range) -> None:
        """Keep only these rows of the table. Call it before the weights are allocated."""
        self.rows = rows
        self.weight = nn.Parameter(self.weight.new_empty(len(rows), self.weight.shape[1]))

    def forward(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.weight)


class IndexTable(nn.Module):
    """A stored order of `size` things, such as tokens."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.indices = nn.Parameter(torch.empty(size, dtype=torch.int64), requires_grad=False)
