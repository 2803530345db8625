"""Random inputs for the attention operations."""

from types import SimpleNamespace

import numpy as np
import torch

from relight.ops import reference
from relight.ops.layout import AttentionMetadata, KVCache
from relight.ops.settings import Scoring


def list_members(prefix):
    """List the sequences that share a `SharedPrefix`, with those that share a longer one too."""
    return prefix.sequences + [sequence for child in prefix.children for sequence in list_members(child)]


class PagedCase:
    """Random queries and a paged cache for `sequences`, each given as (query length, sequence length).

    Blocks are shuffled, and unwritten slots hold NaN.
    """

    def __init__(self, sequences, *, heads, kv_heads, dim, block_size, dtype, device):
        torch.manual_seed(0)
        block_counts = [-(-length // block_size) for _, length in sequences]
        free = (torch.randperm(sum(block_counts) + 2) + 1).tolist()
        shape = (len(free) + 1, kv_heads, block_size, dim)
        self.cache = KVCache(*(torch.full(shape, torch.nan, dtype=dtype, device=device) for _ in "kv"))
        rows = torch.randperm(len(sequences) + 1)[1:].tolist()
        table = torch.zeros(len(sequences) + 1, max(block_counts) + 1, dtype=torch.int32)
        for row, num_blocks, (_, length) in zip(rows, block_counts, sequences, strict=True):
            table[row, :num_blocks] = torch.tensor([free.pop() for _ in range(num_blocks)])
            positions = torch.arange(length)
            for part in self.cache:
                written = torch.randn(length, kv_heads, dim).to(device, dtype)
                part[table[row, positions // block_size], :, positions % block_size] = written
        self.table = table.to(device)
        self.chunks = [(row, *sequence) for row, sequence in zip(rows, sequences, strict=True)]
        self.q = torch.randn(sum(count for count, _ in sequences), heads, dim).to(device, dtype)

    def share(self, prefixes):
        """Give the sequences of each `SharedPrefix` the blocks of one of them."""
        for prefix in prefixes:
            self.share(prefix.children)
            first, *others = (self.chunks[sequence][0] for sequence in list_members(prefix))
            blocks = slice(prefix.length // self.cache.keys.shape[2])
            self.table[others, blocks] = self.table[first, blocks].clone()

    def metadata(self, ops, chunks=None, tuned_tokens=1, prefixes=None):
        """Build the metadata for `chunks`, each (block table row, query length, sequence length), the decodes first."""
        rows, counts, lengths = np.array(chunks or self.chunks).T
        plan = ops.plan_attention(rows, counts, lengths, self.q.shape[1], self.cache, tuned_tokens, prefixes)
        num_decodes = int(counts[counts <= ops.DECODE_TOKENS].sum())
        device = self.table.device
        states = None if prefixes is None else torch.full([ops.PREFIX_STATE_FLOATS], torch.nan, device=device)
        return AttentionMetadata(self.table, torch.from_numpy(plan).to(device), num_decodes, tuned_tokens, states)

    def attend(self, ops, scale=0.2, tuned_tokens=1, **scoring):
        return ops.attention(self.q, self.cache, self.metadata(ops, None, tuned_tokens), Scoring(scale, **scoring))


def attention_kernels(min_saved_keys):
    """Return the references with the kernels' attention, for an engine that shares prefixes which save so many keys."""
    from relight.ops import kernels  # which needs Triton

    names = "DECODE_TOKENS", "PREFIX_STATE_FLOATS", "plan_attention", "find_attention_lengths", "attention"
    changed = {name: getattr(kernels, name) for name in names}
    changed["rope_and_store"] = kernels.rope_and_store  # whose queries are contiguous
    return SimpleNamespace(**vars(reference) | changed | {"min_saved_keys": lambda *_: min_saved_keys})


def set_num_sms(monkeypatch, num_sms):
    from relight.ops.kernels import device  # which needs Triton

    properties = device.properties()._replace(num_sms=num_sms)
    monkeypatch.setattr(device, "properties", lambda: properties)


def multiply_in_order(monkeypatch):
    """The interpreter multiplies with BLAS, whose rounding depends on a row's place."""
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: (a.astype(dtype)[:, :, None] * b).cumsum(1)[:, -1])
