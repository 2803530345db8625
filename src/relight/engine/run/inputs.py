"""Turns a step's chunks into the model's input, and keeps the per-sequence tables that this needs."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from relight.core.rope import Rope
from relight.engine.run.transfer import upload
from relight.engine.schedule.blocks import SCRATCH_BLOCK
from relight.engine.schedule.frequencies import depend_on_length
from relight.engine.schedule.step import Chunk, Step
from relight.models.layers import Batch
from relight.ops import Ops
from relight.ops.layout import KVCache, Layout

IN_FLIGHT = -1  # stands for a token that the host does not know yet


class Inputs:
    """A running sequence owns one row of each table."""

    def __init__(
        self, ops: Ops, heads: int, cache: Tensor, max_num_seqs: int, max_model_len: int, rope: Rope | None = None
    ) -> None:
        self._ops = ops
        self._heads = heads
        self._device = cache.device
        self._caches = [KVCache(*layer) for layer in cache]
        self._block_size = cache.shape[-2]
        self._host_table = np.full((max_num_seqs, -(-max_model_len // self._block_size)), SCRATCH_BLOCK, np.int32)
        self._table = torch.tensor(self._host_table, device=self._device)
        # Each row's newest sampled token. The next step reads it here, and need not wait for the host to see it.
        self.newest = torch.zeros(max_num_seqs, dtype=torch.int32, device=self._device)
        self._rope_lengths = torch.zeros_like(self.newest) if depend_on_length(rope) else None

    def update_tables(self, step: Step) -> None:
        if step.new_blocks:
            rows, places, blocks = np.array(step.new_blocks).T
            self._host_table[rows, places] = blocks
            *where, values = upload(self._device, rows, places, blocks)
            self._table.index_put_(tuple(where), values)
        if step.admitted and self._rope_lengths is not None:
            row_of_each, lengths = upload(self._device, *np.array([(s.row, s.rope_length) for s in step.admitted]).T)
            self._rope_lengths.index_put_((row_of_each,), lengths)

    def send(self, chunks: list[Chunk], pad_to: int = 0, into: Tensor | None = None) -> list[Tensor]:
        """Upload the chunks. Padded to a number of tokens, they land at addresses of `into` that depend only on that.

        Padding belongs to no sequence, and writes to the scratch block.
        """
        tokens: list[int] = []
        for chunk in chunks:
            tokens += chunk.sequence.tokens[chunk.start : chunk.end] or (IN_FLIGHT,)
        rows, counts, ends = _columns(chunks)
        token_rows = rows.repeat(counts)
        positions = np.arange(len(tokens)) + (ends - counts.cumsum()).repeat(counts)
        places, offsets = np.divmod(positions, self._block_size)
        slots = self._host_table[token_rows, places] * self._block_size + offsets
        by_token = np.zeros((4, max(len(tokens), pad_to)), np.int32)
        by_token[:, : len(tokens)] = tokens, token_rows, positions, slots
        plan = self._ops.plan_attention(rows, counts, ends, self._heads, self._caches[0])
        return upload(self._device, *by_token, plan, into=into)  # the plan's length varies, so it comes last

    def send_ends(self, chunks: list[Chunk]) -> tuple[Tensor, Layout]:
        rows, counts, ends = _columns(chunks)
        plan = self._ops.plan_attention(rows, np.ones_like(counts), ends, self._heads, self._caches[0])
        places, sent_plan = upload(self._device, counts.cumsum() - 1, plan)
        return places, Layout(self._table, sent_plan, len(chunks))

    def batch(self, sent: list[Tensor], num_decodes: int, ends: tuple[Tensor, Layout] | None = None) -> Batch:
        tokens, token_rows, positions, slots, plan = sent
        tokens = torch.where(tokens == IN_FLIGHT, self.newest.index_select(0, token_rows), tokens)
        lengths = self._rope_lengths
        if lengths is not None:
            lengths = torch.maximum(lengths.index_select(0, token_rows), positions + 1)
        return Batch(tokens, positions, slots, Layout(self._table, plan, num_decodes), self._caches, ends, lengths)


def _columns(chunks: list[Chunk]) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """Each chunk's row, number of tokens and end."""
    rows = np.array([chunk.sequence.row for chunk in chunks], np.int64)
    ends = np.array([chunk.end for chunk in chunks], np.int64)
    return rows, ends - np.array([chunk.start for chunk in chunks], np.int64), ends
