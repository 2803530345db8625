"""The attention kernel for every card and type. Its tile of queries is short for decodes, and tall for prefills."""

import triton
import triton.language as tl

from relight.ops.kernels.fp8 import widen_pairs
from relight.ops.kernels.paged_attention import softmax
from relight.ops.kernels.paged_attention.softmax import (
    BLANK_TOP,
    State,
    add_halves,
    finish,
    fold,
    next_edge,
    row_sums,
    weigh,
)
from relight.ops.kernels.paged_attention.tasks import FIELDS, read_task
from relight.ops.kernels.pdl import await_inputs, prefetch, start_next

PART_EXTRA = tl.constexpr(16)  # a part's line has the weighted sum, the top, the total, and padding that aligns it
AHEAD = tl.constexpr(400)  # tiles; about one for each program that an H100 holds at once


@triton.jit
def _blank(QUERIES: tl.constexpr, TOTALS: tl.constexpr, DIM: tl.constexpr) -> "State":
    top = tl.full([QUERIES, 1], BLANK_TOP, tl.float32)
    return top, tl.zeros([QUERIES, TOTALS], tl.float32), tl.zeros([QUERIES, DIM], tl.float32)


@triton.jit
def _corner(
    blocks: tl.tensor,
    kv_head: tl.tensor,
    start: int,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """Where in the cache the tile at key `start` begins."""
    block = tl.load(blocks + start // BLOCK_SIZE).to(tl.int64)
    return ((block * KV_HEADS + kv_head) * BLOCK_SIZE + start % BLOCK_SIZE) * DIM


@triton.jit
def _load_tile(corner: tl.tensor, written: tl.tensor, DIM: tl.constexpr, PADDED_DIM: tl.constexpr) -> tl.tensor:
    """8-bit floats come in pairs, as int16, which the card can transpose."""
    PAIRED: tl.constexpr = corner.dtype.element_ty.primitive_bitwidth == 8
    if PAIRED:
        corner = corner.to(tl.pointer_type(tl.int16))
    lines, dims = tl.arange(0, written.shape[0])[:, None], tl.arange(0, PADDED_DIM >> PAIRED)[None, :]
    return tl.load(corner + (lines * (DIM >> PAIRED) + dims), written & (dims < DIM >> PAIRED), other=0)


@triton.jit
def _score(queries: tl.tensor, k: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    if k.dtype == tl.int16:
        even, odd = queries.reshape(queries.shape[0], k.shape[1], 2).split()
        even_k, odd_k = widen_pairs(k, STORED, queries.dtype)
        scores = tl.dot(odd, odd_k.T, tl.dot(even, even_k.T, input_precision="ieee"), input_precision="ieee")
    else:
        scores = tl.dot(queries, k.T, input_precision="ieee")
    return scores


@triton.jit
def _add_values(acc: tl.tensor, weights: tl.tensor, v: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    """With pairs, `acc` has the even dimensions first, and so no thread has to pass its sums to another."""
    if v.dtype == tl.int16:
        even, odd = acc.reshape(acc.shape[0], 2, v.shape[1]).permute(0, 2, 1).split()
        even_v, odd_v = widen_pairs(v, STORED, weights.dtype)
        even = tl.dot(weights, even_v, even, input_precision="ieee")
        acc = tl.join(even, tl.dot(weights, odd_v, odd, input_precision="ieee")).permute(0, 2, 1).reshape(acc.shape)
    else:
        acc = tl.dot(weights, v, acc, input_precision="ieee")
    return acc


@triton.jit
def _interleave(x: tl.tensor) -> tl.tensor:
    return x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).reshape(x.shape)


@triton.jit
def _part(parts: tl.tensor, number: tl.tensor, heads: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    return parts + (number * HEADS + heads) * (DIM + PART_EXTRA)


@triton.jit
def _output(state: "State", cache_scales: tl.tensor | None) -> tl.tensor:
    return finish(state) if cache_scales is None else finish(state) * tl.load(cache_scales + 1)


@triton.jit
def _merge(
    parts: tl.tensor,
    first: tl.tensor,
    spans: tl.tensor,
    kv_head: tl.tensor,
    out: tl.tensor,  # at the first head of the group
    cache_scales: tl.tensor | None,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = min(triton.next_power_of_2(GROUP * DIM), 1024)
    for done in tl.range(0, GROUP * DIM, SIZE, num_stages=1):
        places = done + tl.arange(0, SIZE)
        merged = tl.full([SIZE], BLANK_TOP, tl.float32), tl.zeros([SIZE], tl.float32), tl.zeros([SIZE], tl.float32)
        for eight in tl.range(0, spans, 8, num_stages=1):
            for offset in tl.static_range(8):  # so that their loads are in flight together
                part = _part(parts, first + eight + offset, kv_head * GROUP + places // DIM, KV_HEADS * GROUP, DIM)
                there = places < tl.where(eight + offset < spans, GROUP * DIM, 0)
                top, total = tl.load(part + DIM, there, other=BLANK_TOP), tl.load(part + DIM + 1, there, other=0.0)
                merged = fold(merged, (top, total, tl.load(part + places % DIM, there, other=0.0)))
        tl.store(out + places, _output(merged, cache_scales), places < GROUP * DIM)


@triton.jit(do_not_specialize=["table_width"])
def attend(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    tasks: tl.tensor,
    out: tl.tensor,
    scale: float,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    slopes: tl.tensor | None,
    table_width: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    cache_scales: tl.tensor | None,
    parts: tl.tensor | None,  # for decodes, and None for prefills: [MAX_PARTS, heads, DIM + PART_EXTRA], float32
    USE_PDL: tl.constexpr,
) -> None:
    start_next(USE_PDL)
    kv_head, begin, end = tl.program_id(0) % KV_HEADS, 0, tl.load(tasks)
    query, lines, dims = tl.arange(0, QUERIES)[:, None], tl.arange(0, TILE)[:, None], tl.arange(0, PADDED_DIM)[None, :]
    STORED: tl.constexpr = keys.dtype.element_ty
    # 8-bit floats become float16 in one instruction, and bfloat16 in three.
    WORK: tl.constexpr = tl.float16 if q.dtype.element_ty.is_bf16() and not STORED.is_bf16() else q.dtype.element_ty
    if cache_scales is not None:
        scale *= tl.load(cache_scales)
    own_slopes = slopes
    if slopes is not None:
        own_slopes = tl.load(slopes + kv_head * GROUP + query % GROUP) * (softmax.LOG2_E / scale)
    if parts is None:
        begin, end = end, end + tl.load(tasks + 1)
    for number in range(begin + tl.program_id(0) // KV_HEADS, end, tl.num_programs(0) // KV_HEADS):
        task, token, count, length, row = read_task(tasks, number, KV_HEADS)
        spans, base, span, first = tl.load(task + 4), tl.load(task + 5), tl.load(task + 6), tl.load(task + 7)
        blocks = table + row * table_width
        origin = (token * KV_HEADS + kv_head) * GROUP * DIM
        places = (query // GROUP * KV_HEADS * GROUP + query % GROUP) * DIM + dims
        inside = (query < count * GROUP) & (dims < DIM)
        position = tl.minimum(length - count + query // GROUP, length - 1)
        edge = next_edge(first)
        last = tl.where(spans == 0, length, tl.minimum(edge, length))
        if WINDOW:
            first = tl.maximum(first, softmax.oldest_tile(length - count, WINDOW, TILE))
            edge = softmax.edge_after(first)
        if USE_PDL:
            # While the kernels before still run, the first programs have up to four tiles each fetched.
            ahead = tl.where(number * KV_HEADS < AHEAD, tl.minimum(tl.cdiv(AHEAD, end * KV_HEADS), 4), 0) * TILE
            for start in tl.range(first, tl.minimum(first + ahead, last), TILE, num_stages=1):
                early = _corner(blocks, kv_head, start, KV_HEADS, BLOCK_SIZE, DIM) + lines * DIM
                early += tl.minimum(tl.arange(0, max(PADDED_DIM // 32, 1)) * 32, DIM - 1)[None, :]
                prefetch(keys + early)
                prefetch(values + early)
        await_inputs(USE_PDL)
        queries = tl.load(q + origin + places, inside, other=0.0)
        if queries.dtype != WORK:
            queries = tl.clamp(queries.to(tl.float32), -65504.0, 65504.0, tl.PropagateNan.ALL).to(WORK)

        merged = _blank(QUERIES, 1, PADDED_DIM)
        top, totals, acc = _blank(QUERIES, TILE // 2, PADDED_DIM)
        for start in range(first, last, TILE):
            corner = _corner(blocks, kv_head, start, KV_HEADS, BLOCK_SIZE, DIM)
            k = _load_tile(keys + corner, lines < length - start, DIM, PADDED_DIM)
            v = _load_tile(values + corner, lines < length - start, DIM, PADDED_DIM)
            scores = _score(queries, k, STORED)
            scores = softmax.adjust(scores, tl.arange(0, TILE)[None, :], position - start, scale, CAP, own_slopes)
            scores = tl.where(
                softmax.visible(tl.arange(0, TILE)[None, :], position - start, WINDOW), scores, float("-inf")
            )
            if start == edge:
                merged, edge = fold(merged, (top, row_sums(totals), acc)), next_edge(edge)
                top, totals, acc = _blank(QUERIES, TILE // 2, PADDED_DIM)
            weights, top, fade = weigh(scores, top, scale)
            totals = tl.fma(totals, fade, add_halves(weights))
            acc = _add_values(acc * fade, weights.to(WORK), v, STORED)

        total = row_sums(totals)
        if STORED.primitive_bitwidth == 8:
            acc, merged = _interleave(acc), (merged[0], merged[1], _interleave(merged[2]))
        if spans == 0:
            tl.store(out + origin + places, _output(fold(merged, (top, total, acc)), cache_scales), inside)
        elif parts is not None:
            own = base + query // GROUP * spans + span
            part = _part(parts, own, kv_head * GROUP + query % GROUP, KV_HEADS * GROUP, DIM)
            tl.store(part + dims, acc, inside)
            tl.store(part + DIM, top, query < count * GROUP)
            tl.store(part + DIM + 1, total, query < count * GROUP)
            tl.debug_barrier()
            # The last span to be done merges them. The counter is the first span's, and runs on through the layers.
            if tl.atomic_add(task - span * (FIELDS + KV_HEADS) + FIELDS + kv_head, 1) % spans == spans - 1:
                for offset in tl.range(count, num_stages=1):
                    target = out + origin + offset * KV_HEADS * GROUP * DIM
                    _merge(parts, base + offset * spans, spans, kv_head, target, cache_scales, KV_HEADS, GROUP, DIM)
    if tl.program_id(0) == 0:
        await_inputs(USE_PDL)
