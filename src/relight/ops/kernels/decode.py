"""Attention for sequences with one token in the step. It is bound by how fast the cache can be read."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from relight.ops.kernels.tiles import absorb, kv_tile
from relight.ops.layout import KVCache, Layout

# A batch that makes fewer programs than this leaves the card idle, so its sequences are split among several.
PROGRAMS_WANTED = 512
MAX_SPLITS = 64
LAUNCH = {"num_warps": 4, "num_stages": 3}


@triton.jit(do_not_specialize=["table_width"])
def _decode(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,  # if SPLIT: [sequences, heads, splits, head_dim], float32
    log_totals: tl.tensor,  # if SPLIT: [sequences, heads, splits]
    scale: float,
    table_width: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    sequence, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)
    length = tl.load(lengths + sequence)
    blocks = table + tl.load(rows + sequence).to(tl.int64) * table_width
    span = tl.cdiv(length, splits * TILE) * TILE
    if split * span >= length:
        return

    members, dims, tokens = tl.arange(0, PADDED_GROUP), tl.arange(0, PADDED_DIM)[None, :], tl.arange(0, TILE)
    heads = tl.program_id(0).to(tl.int64) * GROUP + members
    inside = (members < GROUP)[:, None] & (dims < DIM)
    queries = tl.load(q + heads[:, None] * DIM + dims, inside, other=0.0)

    top = tl.full([PADDED_GROUP], float("-inf"), tl.float32)
    total = tl.zeros([PADDED_GROUP], tl.float32)
    acc = tl.zeros([PADDED_GROUP, PADDED_DIM], tl.float32)
    for start in range(split * span, tl.minimum((split + 1) * span, length), TILE):
        block = tl.load(blocks + start // BLOCK_SIZE).to(tl.int64)
        base = ((block * KV_HEADS + kv_head) * BLOCK_SIZE + start % BLOCK_SIZE) * DIM
        offsets = tokens[:, None] * DIM + dims
        written = start + tokens < length
        k = tl.load(keys + base + offsets, written[:, None] & (dims < DIM), other=0.0)
        v = tl.load(values + base + offsets, written[:, None] & (dims < DIM), other=0.0)
        scores = tl.dot(queries, tl.trans(k), input_precision="ieee") * scale
        top, total, acc = absorb(tl.where(written[None, :], scores, float("-inf")), v, top, total, acc)

    places = heads * splits + split
    tl.store(out + places[:, None] * DIM + dims, acc / total[:, None], inside)
    if SPLIT:
        tl.store(log_totals + places, top + tl.log2(total), members < GROUP)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    log_totals: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    splits: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TILE: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64)  # counts through all sequences
    length = tl.load(lengths + head // HEADS)
    split, dims = tl.arange(0, MAX_SPLITS), tl.arange(0, PADDED_DIM)
    used = split * tl.cdiv(length, splits * TILE) * TILE < length
    places = head * splits + split
    logs = tl.load(log_totals + places, used, other=float("-inf"))
    part = tl.load(parts + places[:, None] * DIM + dims[None, :], used[:, None] & (dims < DIM)[None, :], other=0.0)
    weights = tl.exp2(logs - tl.max(logs))
    tl.store(out + head * DIM + dims, tl.sum(part * weights[:, None], 0) / tl.sum(weights), dims < DIM)


def decode(q: Tensor, cache: KVCache, layout: Layout, scale: float, out: Tensor) -> None:
    count, (_, heads, dim) = layout.num_decodes, q.shape
    _, kv_heads, block_size, _ = cache.keys.shape
    group, (tile, padded_dim) = heads // kv_heads, kv_tile(cache)
    table = layout.block_table
    splits = max(min(PROGRAMS_WANTED // (count * kv_heads), MAX_SPLITS), 1)
    parts = log_totals = out
    if splits > 1:
        parts = q.new_empty(count, heads, splits, dim, dtype=torch.float32)
        log_totals = q.new_empty(count, heads, splits, dtype=torch.float32)
    _decode[(count * kv_heads, splits)](
        q, *cache, table, layout.rows, layout.lengths, parts, log_totals, scale, table.stride(0),
        kv_heads, group, max(triton.next_power_of_2(group), 16), dim, padded_dim, block_size, tile, splits > 1,
        **LAUNCH,
    )  # fmt: skip
    if splits > 1:
        _merge[(count * heads,)](
            parts, log_totals, layout.lengths, out, splits, heads, dim, padded_dim, tile, MAX_SPLITS
        )
