"""Turns a step's chunks into the model's input, and keeps the per-sequence tables that this needs."""

import numpy as np
import torch
from torch import Tensor

from relight.engine.run.transfer import ALIGNMENT, upload
from relight.engine.schedule.blocks import SCRATCH_BLOCK
from relight.engine.schedule.step import Chunk, Step
from relight.models.layers import Batch
from relight.ops.layout import KVCache, Layout

IN_FLIGHT = -1  # stands for a token that the host does not know yet


class Inputs:
    """A running sequence owns one row of each table. One more row, which points at the scratch block, is padding's."""

    def __init__(self, cache: Tensor, max_num_seqs: int, max_model_len: int) -> None:
        self._device = cache.device
        self._caches = [KVCache(*layer) for layer in cache]
        self._block_size = cache.shape[-2]
        self._padding_row = max_num_seqs
        self._host_table = np.full((max_num_seqs + 1, -(-max_model_len // self._block_size)), SCRATCH_BLOCK, np.int32)
        self._table = torch.tensor(self._host_table, device=self._device)
        # Each row's newest sampled token. The next step reads it here, and need not wait for the host to see it.
        self.newest = torch.zeros(max_num_seqs + 1, dtype=torch.int32, device=self._device)
        self._fixed = torch.zeros(7 * (max_num_seqs + 1 + ALIGNMENT), dtype=torch.int32, device=self._device)

    def update_tables(self, step: Step) -> None:
        if step.new_blocks:
            rows, places, blocks = np.array(step.new_blocks).T
            self._host_table[rows, places] = blocks
            *where, values = upload(self._device, rows, places, blocks)
            self._table.index_put_(tuple(where), values)

    def send(self, chunks: list[Chunk], pad_to: int | None = None) -> list[Tensor]:
        """Upload the chunks. Padded to a number of sequences, they land at addresses that depend only on that."""
        tokens: list[int] = []
        for chunk in chunks:
            tokens += chunk.sequence.tokens[chunk.start : chunk.end] or (IN_FLIGHT,)
        padding = 0 if pad_to is None else pad_to - len(chunks)
        rows = np.array([chunk.sequence.row for chunk in chunks] + [self._padding_row] * padding)
        ends = np.array([chunk.end for chunk in chunks] + [1] * padding)
        counts = ends - np.array([chunk.start for chunk in chunks] + [0] * padding)
        starts = np.concatenate([[0], counts.cumsum()])
        token_rows = rows.repeat(counts)
        positions = np.arange(starts[-1]) + (ends - starts[1:]).repeat(counts)
        places, offsets = np.divmod(positions, self._block_size)
        slots = self._host_table[token_rows, places] * self._block_size + offsets
        arrays = np.array(tokens + [0] * padding), token_rows, positions, slots, rows, starts, ends
        return upload(self._device, *arrays, into=None if pad_to is None else self._fixed)

    def batch(self, sent: list[Tensor], num_decodes: int) -> Batch:
        tokens, token_rows, positions, slots, rows, starts, lengths = sent
        tokens = torch.where(tokens == IN_FLIGHT, self.newest.index_select(0, token_rows), tokens)
        return Batch(tokens, positions, slots, Layout(self._table, rows, starts, lengths, num_decodes), self._caches)
