"""Turns a step's chunks into a model's input."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from relight.engine.runner.tables import Tables
from relight.engine.scheduler.frequencies import depend_on_length
from relight.engine.step import Chunk, on_device
from relight.models.base import AttentionInput, CausalLM, ModelInput
from relight.ops.layout import AttentionMetadata, KVCache

IN_FLIGHT = [on_device(0)]


class Inputs:
    def __init__(self, model: CausalLM, cache: Tensor, tables: Tables) -> None:
        self._ops, self._spec, self._groups = model.ops, model.spec, model.groups
        self._num_heads = len(model.shard.heads(model.spec.layers[0]))
        self._layers = model.shard.layers
        self._shares_tokens = model.shard.num_stages == 1  # a pipeline is fed only tokens that the host knows
        self._tables = tables
        self._caches = [KVCache(*layer) for layer in cache]
        self._block_size = cache.shape[-2]
        self._has_lengths = depend_on_length(model.spec.rope)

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
        plan = self._ops.plan_attention(rows, counts, ends, self._num_heads, self._caches[0])
        return [*by_token, plan]  # the plan's length varies, so it comes last

    def end_arrays(self, chunks: list[Chunk]) -> list[NDArray[np.int32]]:
        """Where each chunk's last token is, and the plan for those alone."""
        rows, counts, ends = _columns(chunks)
        plan = self._ops.plan_attention(rows, np.ones_like(counts), ends, self._num_heads, self._caches[0])
        return [counts.cumsum(dtype=np.int32) - 1, plan]

    def batch(self, sent: list[Tensor], num_decodes: int, sent_ends: list[Tensor] | None = None) -> ModelInput:
        tokens, sources, positions, slots, *lengths, plan = sent
        tokens = torch.where(tokens < 0, self._tables.sampled.index_select(0, sources), tokens)
        if self._shares_tokens:  # only rank 0 has those in flight
            self._groups.tensor_parallel.broadcast(tokens)
        metadata = AttentionMetadata(self._tables.blocks, plan, num_decodes)
        wanted_rows = wanted_metadata = None
        if sent_ends:
            wanted_rows = sent_ends[0]
            wanted_metadata = AttentionMetadata(self._tables.blocks, sent_ends[1], len(wanted_rows))
        return ModelInput(
            tokens=tokens,
            positions=positions,
            attention={
                layer: AttentionInput(cache, slots, metadata, wanted_metadata)
                for layer, cache in zip(self._layers, self._caches, strict=True)
            },
            wanted_rows=wanted_rows,
            rope_lengths=lengths[0] if lengths else None,
        )


def _columns(chunks: list[Chunk]) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """Each chunk's row, number of tokens and end."""
    rows = np.array([chunk.sequence.row for chunk in chunks], np.int64)
    ends = np.array([chunk.end for chunk in chunks], np.int64)
    return rows, ends - np.array([chunk.start for chunk in chunks], np.int64), ends
