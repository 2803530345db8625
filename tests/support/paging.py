"""Made-up inputs for the attention operations."""

import itertools

import torch

from relight.ops.layout import KVCache, Layout


def paged_case(sequences, *, heads, kv_heads, dim, block_size, dtype, device):
    """`sequences` has (new tokens, all tokens) for each. Blocks are shuffled, and unwritten slots hold NaN."""
    torch.manual_seed(0)
    needs = [-(-length // block_size) for _, length in sequences]
    free = (torch.randperm(sum(needs) + 2) + 1).tolist()
    shape = (len(free) + 1, kv_heads, block_size, dim)
    cache = KVCache(*(torch.full(shape, torch.nan, dtype=dtype, device=device) for _ in "kv"))
    rows = torch.randperm(len(sequences) + 1)[1:].int()
    table = torch.zeros(len(sequences) + 1, max(needs) + 1, dtype=torch.int32)
    for row, need, (_, length) in zip(rows, needs, sequences, strict=True):
        table[row, :need] = torch.tensor([free.pop() for _ in range(need)])
        positions = torch.arange(length)
        for part in cache:
            written = torch.randn(length, kv_heads, dim).to(device, dtype)
            part[table[row, positions // block_size], :, positions % block_size] = written
    starts = torch.tensor([0, *itertools.accumulate(count for count, _ in sequences)], dtype=torch.int32)
    lengths = torch.tensor([length for _, length in sequences], dtype=torch.int32)
    decodes = sum(count == 1 for count, _ in sequences)
    layout = Layout(*(part.to(device) for part in (table, rows, starts, lengths)), decodes)
    return torch.randn(int(starts[-1]), heads, dim).to(device, dtype), cache, layout
