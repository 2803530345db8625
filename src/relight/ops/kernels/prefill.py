"""Attention for sequences with several tokens in the step. It is bound by the matrix units."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from relight.ops.kernels.tiles import absorb, kv_tile
from relight.ops.layout import KVCache, Layout

QUERY_TILE_BYTES = 16384
LAUNCH = {"num_warps": 4}


@triton.jit(do_not_specialize=["table_width", "num_decodes", "num_sequences"])
def _prefill(
    q: tl.tensor,
    keys: tl.tensor_descriptor,  # [blocks * kv_heads * block_size, head_dim]
    values: tl.tensor_descriptor,
    table: tl.tensor,
    rows: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    scale: float,
    table_width: int,
    num_decodes: int,
    num_sequences: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    # Query tiles are numbered so that sequence s starts at tile starts[s] * GROUP // QUERIES + s. That leaves each
    # sequence enough of them, and needs no list from the host. The last tiles have the most work, and go first.
    kv_head = tl.program_id(0) % KV_HEADS
    tile = num_decodes * GROUP // QUERIES + num_decodes + (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS
    sequence, beyond = num_decodes, num_sequences
    while beyond - sequence > 1:
        middle = (sequence + beyond) // 2
        reached = tl.load(starts + middle) * GROUP // QUERIES + middle <= tile
        sequence, beyond = tl.where(reached, middle, sequence), tl.where(reached, beyond, middle)
    first_token = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1) - first_token
    first_query = (tile - first_token * GROUP // QUERIES - sequence) * QUERIES
    if first_query >= count * GROUP:
        return

    past = tl.load(lengths + sequence) - count
    blocks = table + tl.load(rows + sequence).to(tl.int64) * table_width
    query, dims, tokens = first_query + tl.arange(0, QUERIES), tl.arange(0, PADDED_DIM)[None, :], tl.arange(0, TILE)
    heads = ((first_token + query // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + query % GROUP
    inside = (query < count * GROUP)[:, None] & (dims < DIM)
    queries = tl.load(q + heads[:, None] * DIM + dims, inside, other=0.0)

    top = tl.full([QUERIES], float("-inf"), tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    acc = tl.zeros([QUERIES, PADDED_DIM], tl.float32)
    seen_by_all = (past + first_query // GROUP + 1) // TILE * TILE
    for start in range(0, seen_by_all, TILE):
        line = (tl.load(blocks + start // BLOCK_SIZE) * KV_HEADS + kv_head) * BLOCK_SIZE + start % BLOCK_SIZE
        scores = tl.dot(queries, tl.trans(keys.load([line, 0])), input_precision="ieee") * scale
        top, total, acc = absorb(scores, values.load([line, 0]), top, total, acc)

    end = past + tl.minimum((first_query + QUERIES - 1) // GROUP + 1, count)
    for start in tl.range(seen_by_all, end, TILE, num_stages=1):
        line = (tl.load(blocks + start // BLOCK_SIZE) * KV_HEADS + kv_head) * BLOCK_SIZE + start % BLOCK_SIZE
        scores = tl.dot(queries, tl.trans(keys.load([line, 0])), input_precision="ieee") * scale
        scores = tl.where((start + tokens)[None, :] <= (past + query // GROUP)[:, None], scores, float("-inf"))
        v = values.load([line, 0])
        top, total, acc = absorb(
            scores, tl.where((start + tokens < end)[:, None], v, tl.zeros_like(v)), top, total, acc
        )

    tl.store(out + heads[:, None] * DIM + dims, acc / total[:, None], inside)


@functools.cache
def shared_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor if device.type == "cuda" else 0


def prefill(q: Tensor, cache: KVCache, layout: Layout, scale: float, out: Tensor) -> None:
    tokens, heads, dim = q.shape
    _, kv_heads, block_size, _ = cache.keys.shape
    group, (tile, padded_dim) = heads // kv_heads, kv_tile(cache)
    queries = min(QUERY_TILE_BYTES // (padded_dim * q.itemsize), 128 if q.itemsize == 2 else 32)
    stages = 3 if shared_memory(q.device) > 150_000 else 2  # an L40 or a GeForce has room for fewer tiles in flight
    decodes, sequences, table = layout.num_decodes, len(layout.rows), layout.block_table
    tiles = (tokens * group // queries + sequences) - (decodes * group // queries + decodes)
    # A descriptor takes a 32-bit line number, and makes the 64-bit offset itself. The memory plan bounds the lines.
    keys, values = (TensorDescriptor.from_tensor(part.view(-1, dim), [tile, padded_dim]) for part in cache)
    _prefill[(tiles * kv_heads,)](
        q, keys, values, table, layout.rows, layout.starts, layout.lengths, out, scale, table.stride(0),
        decodes, sequences, kv_heads, group, dim, padded_dim, block_size, tile, queries,
        num_stages=stages, **LAUNCH,
    )  # fmt: skip
