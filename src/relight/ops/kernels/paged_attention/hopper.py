"""Prefill attention for compute capability 9.0, with the same bits as the general kernel.

One warp fetches tiles into a ring in shared memory. Two teams of four warps take 64 queries each through every tile, at
their own pace, so that one multiplies while the other computes its weights. It is written in Gluon, Triton's lower
layer, because Triton's own pipelining keeps the teams in step and spills the second state.
"""

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from relight.ops.kernels.paged_attention import softmax
from relight.ops.kernels.paged_attention.softmax import BLANK_TOP, add_halves, finish, fold, next_edge, row_sums, weigh
from relight.ops.kernels.paged_attention.tasks import read_task
from relight.ops.kernels.pdl import await_inputs, start_next

STAGES = gl.constexpr(5)
# Key tiles, value tiles, and for each stage a barrier that says "filled" and one that says "used".
Ring = tuple[gl.shared_memory_descriptor, ...]

_load_tile = getattr(tma, "async_load", tma.async_copy_global_to_shared)  # Triton 3.6 has only the second name


def windows(cache: Tensor, tile: int, padded_dim: int) -> TensorDescriptor:
    """The cache as windows of a tile's height, one beginning at each line. The memory plan keeps those to 32 bits.

    A last tile is read from the far end of an earlier window. Its unwritten slots, which may hold NaN, then lie outside
    the window and arrive as zeros. Only the scratch block has no earlier window.
    """
    dim, box = cache.shape[-1], [1, tile, padded_dim]
    layout = gl.NVMMASharedLayout.get_default_for(box, gl.float16)
    return TensorDescriptor(cache, [cache.numel() // dim, tile, dim], [dim, dim, 1], box, layout)


@gluon.jit
def _item(turn: tl.tensor) -> tl.tensor:
    """The programs deal the sorted work out back and forth, which gives each about the same."""
    programs = gl.num_programs(0)
    return turn * programs + gl.where(turn % 2 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))


@gluon.jit
def _fetch(
    ring: "Ring",
    tasks: tl.tensor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    table: tl.tensor,
    table_width: int,
    KV_HEADS: gl.constexpr,
    BLOCK_SIZE: gl.constexpr,
    WINDOW: gl.constexpr,
) -> None:
    key_tiles, value_tiles, filled, used = ring
    TILE: gl.constexpr = key_tiles.shape[2]
    begin, items, turn, tiles = gl.load(tasks), gl.load(tasks + 1) * KV_HEADS, 0, 0
    while _item(turn) < items:
        _task, _token, count, length, row = read_task(tasks, begin + _item(turn) // KV_HEADS, KV_HEADS)
        blocks, kv_head = table + row * table_width, _item(turn) % KV_HEADS
        for start in range(softmax.oldest_tile(length - count, WINDOW, TILE) if WINDOW else 0, length, TILE):
            line = (gl.load(blocks + start // BLOCK_SIZE) * KV_HEADS + kv_head) * BLOCK_SIZE + start % BLOCK_SIZE
            unwritten, stage = gl.maximum(start + TILE - length, 0), tiles % STAGES
            mbarrier.wait(used.index(stage), tiles // STAGES & 1 ^ 1)
            mbarrier.expect(filled.index(stage), 2 * keys.block_type.nbytes)
            _load_tile(keys, [line - unwritten, unwritten, 0], filled.index(stage), key_tiles.index(stage))
            _load_tile(values, [line - unwritten, unwritten, 0], filled.index(stage), value_tiles.index(stage))
            tiles += 1
        turn += 1


@gluon.jit
def _team(
    ring: "Ring",
    tasks: tl.tensor,
    q: tl.tensor,
    out: tl.tensor,
    scale: float,
    WINDOW: gl.constexpr,
    CAP: gl.constexpr,
    slopes: tl.tensor | None,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    DIM: gl.constexpr,
    FIRST_QUERY: gl.constexpr,
) -> None:
    key_tiles, value_tiles, filled, used = ring
    TILE: gl.constexpr = key_tiles.shape[2]
    WIDTH: gl.constexpr = key_tiles.shape[3]
    LINES: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE, 16])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 16])
    no_scores = gl.zeros([64, TILE], gl.float32, SCORES)
    blank = (
        gl.full([64, 1], BLANK_TOP, gl.float32, SUMS),
        gl.zeros([64, 1], gl.float32, SUMS),
        gl.zeros([64, WIDTH], gl.float32, SUMS),
    )
    begin, items, turn, tiles = gl.load(tasks), gl.load(tasks + 1) * KV_HEADS, 0, 0
    while _item(turn) < items:
        _task, token, count, length, _row = read_task(tasks, begin + _item(turn) // KV_HEADS, KV_HEADS)
        query = FIRST_QUERY + gl.arange(0, 64, gl.SliceLayout(1, LINES))[:, None]
        dims = gl.arange(0, WIDTH, gl.SliceLayout(0, LINES))[None, :]
        origin = (token * KV_HEADS + _item(turn) % KV_HEADS) * GROUP * DIM
        places = (query // GROUP * KV_HEADS * GROUP + query % GROUP) * DIM + dims
        inside = (query < count * GROUP) & (dims < DIM)
        # In registers the queries would crowd the second state; and where the two products have one shape, ptxas 12.8
        # would give both operands the same ones.
        loaded = gl.load(q + origin + places, inside, other=0.0)
        queries = gl.allocate_shared_memory(loaded.dtype, [64, WIDTH], gl.NVMMASharedLayout(128, 16), loaded)
        fence_async_shared()
        line = FIRST_QUERY + gl.arange(0, 64, gl.SliceLayout(1, SCORES))[:, None]
        position, own_slopes = length - count + line // GROUP, slopes
        if slopes is not None:
            own_slopes = gl.load(slopes + _item(turn) % KV_HEADS * GROUP + line % GROUP) * (softmax.LOG2_E / scale)

        merged, first, edge, totals, acc = blank, 0, next_edge(0), add_halves(no_scores), blank[2]
        if WINDOW:
            first = softmax.oldest_tile(length - count, WINDOW, TILE)
            edge = softmax.edge_after(first)
        while first < length:
            top = gl.convert_layout(blank[0], SCORES)  # which fades the last span's sums to nothing
            for start in range(first, gl.minimum(edge, length), TILE):
                stage = tiles % STAGES
                mbarrier.wait(filled.index(stage), tiles // STAGES & 1)
                k = key_tiles.index(stage).reshape([TILE, WIDTH]).permute([1, 0])
                scores = warpgroup_mma(queries, k, no_scores, use_acc=False)
                lines = gl.arange(0, TILE, gl.SliceLayout(0, SCORES))[None, :]
                scores = softmax.adjust(scores, lines, position - start, scale, CAP, own_slopes)
                if (start + TILE > length - count + 1) | (start < length - WINDOW if WINDOW else False):
                    scores = gl.where(softmax.visible(lines, position - start, WINDOW), scores, float("-inf"))
                weights, top, fade = weigh(scores, top, scale)
                totals = gl.fma(totals, gl.convert_layout(fade, totals.type.layout), add_halves(weights))
                acc *= gl.convert_layout(fade, SUMS)
                weights = gl.convert_layout(weights.to(queries.dtype), gl.DotOperandLayout(0, SUMS, 2))
                acc = warpgroup_mma(weights, value_tiles.index(stage).reshape([TILE, WIDTH]), acc)
                mbarrier.arrive(used.index(stage))
                tiles += 1
            merged = fold(merged, (gl.convert_layout(top, SUMS), gl.convert_layout(row_sums(totals), SUMS), acc))
            first, edge = edge, next_edge(edge)
        gl.store(out + origin + places, gl.convert_layout(finish(merged).to(queries.dtype), LINES), inside)
        turn += 1


@gluon.jit(do_not_specialize=["table_width"])
def attend(
    q: tl.tensor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    table: tl.tensor,
    tasks: tl.tensor,
    out: tl.tensor,
    scale: float,
    WINDOW: gl.constexpr,
    CAP: gl.constexpr,
    slopes: tl.tensor | None,
    table_width: int,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    DIM: gl.constexpr,
    BLOCK_SIZE: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    start_next(USE_PDL)
    TILES: gl.constexpr = [STAGES, 1, keys.block_type.shape[1], keys.block_type.shape[2]]
    ring = (
        gl.allocate_shared_memory(keys.dtype, TILES, keys.layout),
        gl.allocate_shared_memory(keys.dtype, TILES, keys.layout),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring[2].index(stage), 1)
        mbarrier.init(ring[3].index(stage), 2)
    fence_async_shared()
    await_inputs(USE_PDL)
    gl.warp_specialize(
        [
            (_team, (ring, tasks, q, out, scale, WINDOW, CAP, slopes, KV_HEADS, GROUP, DIM, 0)),
            (_team, (ring, tasks, q, out, scale, WINDOW, CAP, slopes, KV_HEADS, GROUP, DIM, 64)),
            (_fetch, (ring, tasks, keys, values, table, table_width, KV_HEADS, BLOCK_SIZE, WINDOW)),
        ],
        [4, 1],  # warps, and then registers for each thread, of all but the first
        [240, 24],
    )
