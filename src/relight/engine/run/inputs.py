"""Turns a step's chunks into a model's input."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from relight.core.model import ModelSpec
from relight.engine.run.tables import Tables
from relight.engine.run.transfer import upload
from relight.engine.schedule.frequencies import depend_on_length
from relight.engine.schedule.step import Chunk, on_device
from relight.models.layers import Batch
from relight.ops import Ops
from relight.ops.layout import KVCache, Layout

IN_FLIGHT = [on_device(0)]


class Inputs:
    def __init__(self, ops: Ops, spec: ModelSpec, cache: Tensor, tables: Tables) -> None:
        self._ops = ops
        self._spec = spec
        self._tables = tables
        self._device = cache.device
        self._caches = [KVCache(*layer) for layer in cache]
        self._block_size = cache.shape[-2]
        self._has_lengths = depend_on_length(spec.rope)

    def send(self, chunks: list[Chunk]) -> list[Tensor]:
        return upload(self._device, *self.arrays(chunks))

    def arrays(self, chunks: list[Chunk], pad_to: int = 0) -> list[NDArray[np.int32]]:
        """What `batch` takes, on the host. Padding belongs to no sequence, and writes to the scratch block."""
        listed: list[int] = []
        for chunk in chunks:
            known = chunk.sequence.tokens[chunk.start : chunk.end]
            listed += (known + chunk.drafts)[chunk.start - chunk.end :] if chunk.drafts else known or IN_FLIGHT
        # A draft model may lack the ids with which the target's vocabulary is padded.
        tokens = np.minimum(np.array(listed, np.int64), self._spec.vocab_size - 1)
        rows, counts, ends = _columns(chunks)
        token_rows = rows.repeat(counts)
        sources = np.maximum(on_device(0) - tokens, 0) * self._tables.num_rows + token_rows
        positions = np.arange(len(tokens)) + (ends - counts.cumsum()).repeat(counts)
        places, offsets = np.divmod(positions, self._block_size)
        slots = self._tables.host_blocks[token_rows, places] * self._block_size + offsets
        columns = [tokens, sources, positions, slots]
        if self._has_lengths:
            lengths = np.array([chunk.sequence.rope_length for chunk in chunks], np.int64)
            columns.append(np.maximum(lengths.repeat(counts), positions + 1))
        by_token = np.zeros((len(columns), max(len(tokens), pad_to)), np.int32)
        by_token[:, : len(tokens)] = columns
        plan = self._ops.plan_attention(rows, counts, ends, self._spec.num_heads, self._caches[0])
        return [*by_token, plan]  # the plan's length varies, so it comes last

    def send_ends(self, chunks: list[Chunk]) -> tuple[Tensor, Layout]:
        rows, counts, ends = _columns(chunks)
        plan = self._ops.plan_attention(rows, np.ones_like(counts), ends, self._spec.num_heads, self._caches[0])
        places, sent_plan = upload(self._device, counts.cumsum() - 1, plan)
        return places, Layout(self._tables.blocks, sent_plan, len(chunks))

    def batch(self, sent: list[Tensor], num_decodes: int, ends: tuple[Tensor, Layout] | None = None) -> Batch:
        tokens, sources, positions, slots, *lengths, plan = sent
        tokens = torch.where(tokens < 0, self._tables.sampled.index_select(0, sources), tokens)
        layout = Layout(self._tables.blocks, plan, num_decodes)
        return Batch(tokens, positions, slots, layout, self._caches, ends, *lengths)


def _columns(chunks: list[Chunk]) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """Each chunk's row, number of tokens and end."""
    rows = np.array([chunk.sequence.row for chunk in chunks], np.int64)
    ends = np.array([chunk.end for chunk in chunks], np.int64)
    return rows, ends - np.array([chunk.start for chunk in chunks], np.int64), ends
