"""Warp-specialized attention of prefills and shared prefixes on compute capability 9.0, with the bits of `general`.

One producer warp loads KV tiles with TMA into a ring buffer in shared memory. Two consumer warp groups take 64 queries
each through every tile, at their own pace, so that one runs its WGMMAs while the other computes its softmax. The kernel
is written in Gluon, Triton's lower layer, because Triton's own pipelining keeps the warp groups in step and spills the
second softmax state.

compute-sanitizer's racecheck reports the bytes by which `warp_specialize` starts its warps. A barrier of all threads
lies between their write and their read, and a kernel of one store and one barrier per partition draws the same report.
"""

import functools

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, warpgroup_mma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from relight.ops.kernels.paged_attention.online_softmax import (
    INITIAL_MAX,
    LOG2_E,
    State,
    add_halves,
    add_sink,
    apply_softcap_and_alibi,
    boundary_after,
    causal_mask,
    merge_states,
    normalize,
    ordered_row_sum,
    partition_end,
    softmax_step,
    window_start,
)
from relight.ops.kernels.paged_attention.prefix_tasks import (
    ROW_MAX,
    ROW_SUM,
    read_lane,
    read_members,
    read_prefix_task,
    state_pointers,
)
from relight.ops.kernels.paged_attention.tasks import read_task
from relight.ops.kernels.pdl import pdl_launch_dependents, pdl_wait
from relight.ops.kernels.ring import Barriers, make_barriers, release, tma_load, wait_until_empty, wait_until_full

NUM_STAGES = gl.constexpr(5)
IO_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
RingBuffer = tuple[gl.shared_memory_descriptor, gl.shared_memory_descriptor, Barriers]  # of key tiles and value tiles


@functools.cache
def _tile_layout(tile_size: int, padded_dim: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout.get_default_for([1, tile_size, padded_dim], gl.float16)


def cache_descriptor(cache: Tensor, tile_size: int, padded_dim: int) -> TensorDescriptor:
    """Describe the cached keys or values to TMA as overlapping views of `tile_size` rows, one beginning at each row.

    A row is one head of one token, and the memory plan keeps the number of rows within 32 bits. A sequence's last tile
    is read from the far end of an earlier view. Its unwritten slots, which may hold NaN, are then out of bounds and
    arrive as zeros. Only the scratch block has no earlier view.
    """
    head_dim = cache.shape[-1]
    block_shape = [1, tile_size, padded_dim]
    return TensorDescriptor(
        cache,
        shape=[cache.numel() // head_dim, tile_size, head_dim],
        strides=[head_dim, head_dim, 1],
        block_shape=block_shape,
        layout=_tile_layout(tile_size, padded_dim),
    )


@gluon.jit
def _make_ring(keys: tl.tensor_descriptor) -> "RingBuffer":
    """Allocate the ring buffer, and set up its barriers for one producer and two consumers."""
    RING_SHAPE: gl.constexpr = [NUM_STAGES, 1, keys.block_type.shape[1], keys.block_type.shape[2]]
    key_tiles = gl.allocate_shared_memory(keys.dtype, RING_SHAPE, keys.layout)
    value_tiles = gl.allocate_shared_memory(keys.dtype, RING_SHAPE, keys.layout)
    return key_tiles, value_tiles, make_barriers(NUM_STAGES, 1)


@gluon.jit
def _load_tiles(
    ring: "RingBuffer",
    tile_count: tl.tensor,  # the tiles that have gone through the ring
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    block_ids: tl.tensor,
    kv_head: tl.tensor,
    kv_start: tl.tensor,
    kv_end: tl.tensor,
    NUM_KV_HEADS: gl.constexpr,
    BLOCK_SIZE: gl.constexpr,
) -> tl.tensor:
    """Load the KV tiles from `kv_start` up to `kv_end` into the ring buffer, and return the new `tile_count`."""
    key_tiles, value_tiles, barriers = ring
    TILE_SIZE: gl.constexpr = key_tiles.shape[2]
    for start in range(kv_start, kv_end, TILE_SIZE):
        block_id = gl.load(block_ids + start // BLOCK_SIZE)
        cache_row = (block_id * NUM_KV_HEADS + kv_head) * BLOCK_SIZE + start % BLOCK_SIZE
        unwritten = gl.maximum(start + TILE_SIZE - kv_end, 0)
        stage = wait_until_empty(barriers, tile_count)
        full = barriers[0].index(stage)
        mbarrier.expect(full, 2 * keys.block_type.nbytes)
        tma_load(keys, [cache_row - unwritten, unwritten, 0], full, key_tiles.index(stage))
        tma_load(values, [cache_row - unwritten, unwritten, 0], full, value_tiles.index(stage))
        tile_count += 1
    return tile_count


@gluon.jit
def _tile_offsets(
    START_M: gl.constexpr, NUM_COLUMNS: gl.constexpr, LAYOUT: gl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the indices of a warp group's rows, as [64, 1], and of the columns, as [1, NUM_COLUMNS]."""
    rows = START_M + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))[:, None]
    return rows, gl.arange(0, NUM_COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _stage_queries(q: tl.tensor) -> gl.shared_memory_descriptor:
    """Put a warp group's queries in shared memory.

    In registers they would crowd out the second softmax state, and where the two WGMMAs have one shape, ptxas 12.8
    would give `q` and `p` the same registers.
    """
    staged = gl.allocate_shared_memory(q.dtype, q.shape, gl.NVMMASharedLayout(128, 16), q)
    fence_async_shared()
    return staged


@gluon.jit
def _attend(
    ring: "RingBuffer",
    tile_count: tl.tensor,  # the tiles that have gone through the ring
    q: gl.shared_memory_descriptor,
    positions: tl.tensor,  # [64, 1], in the scores' layout
    slopes: tl.tensor | None,
    kv_start: tl.tensor,
    boundary: tl.tensor,  # where the partition of `kv_start` ends
    kv_end: tl.tensor,
    first_position: tl.tensor,  # every query sees the keys up to this one, apart from its window
    scale: float,
    WINDOW: gl.constexpr,
    SOFTCAP: gl.constexpr,
    ACC_LAYOUT: gl.constexpr,
) -> tuple["State", tl.tensor, tl.tensor]:
    """Take 64 queries through the keys from `kv_start` up to `kv_end`.

    Return their merged state, the partial sums of the last partition, and the new `tile_count`.
    """
    key_tiles, value_tiles, barriers = ring
    TILE_SIZE: gl.constexpr = key_tiles.shape[2]
    PADDED_DIM: gl.constexpr = key_tiles.shape[3]
    QK_LAYOUT: gl.constexpr = positions.type.layout
    zero_scores = gl.zeros([64, TILE_SIZE], gl.float32, QK_LAYOUT)
    initial_max = gl.full([64, 1], INITIAL_MAX, gl.float32, ACC_LAYOUT)
    partial_sums, acc = add_halves(zero_scores), gl.zeros([64, PADDED_DIM], gl.float32, ACC_LAYOUT)
    merged = initial_max, gl.zeros([64, 1], gl.float32, ACC_LAYOUT), acc
    while kv_start < kv_end:
        # Resetting `row_max` is enough: `alpha` then scales the previous partition's sums to zero.
        row_max = gl.convert_layout(initial_max, QK_LAYOUT)
        for start in range(kv_start, gl.minimum(boundary, kv_end), TILE_SIZE):
            stage = wait_until_full(barriers, tile_count)
            k = key_tiles.index(stage).reshape([TILE_SIZE, PADDED_DIM]).permute([1, 0])
            scores = warpgroup_mma(q, k, zero_scores, use_acc=False)
            key_positions = gl.arange(0, TILE_SIZE, gl.SliceLayout(0, QK_LAYOUT))[None, :]  # relative to `start`
            scores = apply_softcap_and_alibi(scores, key_positions, positions - start, scale, SOFTCAP, slopes)
            on_diagonal = start + TILE_SIZE > first_position + 1
            if on_diagonal | (start < kv_end - WINDOW if WINDOW else False):
                scores = gl.where(causal_mask(key_positions, positions - start, WINDOW), scores, float("-inf"))
            p, row_max, alpha = softmax_step(scores, row_max, scale)
            partial_sums = gl.fma(partial_sums, gl.convert_layout(alpha, partial_sums.type.layout), add_halves(p))
            acc *= gl.convert_layout(alpha, ACC_LAYOUT)
            p = gl.convert_layout(p.to(q.dtype), gl.DotOperandLayout(0, ACC_LAYOUT, 2))
            acc = warpgroup_mma(p, value_tiles.index(stage).reshape([TILE_SIZE, PADDED_DIM]), acc)
            release(barriers, stage)
            tile_count += 1
        partition_max = gl.convert_layout(row_max, ACC_LAYOUT)
        partition_sum = gl.convert_layout(ordered_row_sum(partial_sums), ACC_LAYOUT)
        merged = merge_states(merged, (partition_max, partition_sum, acc))
        kv_start, boundary = boundary, partition_end(boundary, PADDED_DIM)
    return merged, partial_sums, tile_count


@gluon.jit
def _work_id(wave: tl.tensor) -> tl.tensor:
    """Return this program's work item in a wave, as prefill task * NUM_KV_HEADS + KV head.

    The tasks are sorted by size, and every other wave is dealt in reverse, which gives each program about the same.
    """
    num_programs = gl.num_programs(0)
    return wave * num_programs + gl.where(wave % 2 == 0, gl.program_id(0), num_programs - 1 - gl.program_id(0))


@gluon.jit
def _producer(
    ring: "RingBuffer",
    tasks: tl.tensor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    block_table: tl.tensor,
    block_table_stride: int,
    NUM_KV_HEADS: gl.constexpr,
    BLOCK_SIZE: gl.constexpr,
    WINDOW: gl.constexpr,
) -> None:
    """Load the KV tiles of all of this program's work items into the ring buffer."""
    TILE_SIZE: gl.constexpr = keys.block_type.shape[1]
    first_task, num_work_items = gl.load(tasks), gl.load(tasks + 1) * NUM_KV_HEADS
    wave, tile_count = 0, 0
    while _work_id(wave) < num_work_items:
        task_id = first_task + _work_id(wave) // NUM_KV_HEADS
        _task, _first_token, query_len, seq_len, table_row = read_task(tasks, task_id, NUM_KV_HEADS)
        block_ids = block_table + table_row * block_table_stride
        kv_head = _work_id(wave) % NUM_KV_HEADS
        kv_start = window_start(seq_len - query_len, WINDOW, TILE_SIZE) if WINDOW else 0
        tile_count = _load_tiles(
            ring, tile_count, keys, values, block_ids, kv_head, kv_start, seq_len, NUM_KV_HEADS, BLOCK_SIZE
        )
        wave += 1


@gluon.jit
def _consumer(
    ring: "RingBuffer",
    tasks: tl.tensor,
    queries: tl.tensor,
    out: tl.tensor,
    scale: float,
    WINDOW: gl.constexpr,
    SOFTCAP: gl.constexpr,
    alibi_slopes: tl.tensor | None,
    sinks: tl.tensor | None,
    NUM_KV_HEADS: gl.constexpr,
    GQA_GROUP: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    START_M: gl.constexpr,
) -> None:
    """Compute attention for the 64 rows from `START_M` of each work item's query tile, as one warp group."""
    TILE_SIZE: gl.constexpr = ring[0].shape[2]
    PADDED_DIM: gl.constexpr = ring[0].shape[3]
    QK_LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE_SIZE, 16])
    ACC_LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, PADDED_DIM, 16])
    first_task, num_work_items = gl.load(tasks), gl.load(tasks + 1) * NUM_KV_HEADS
    wave, tile_count = 0, 0
    while _work_id(wave) < num_work_items:
        task_id = first_task + _work_id(wave) // NUM_KV_HEADS
        _task, first_token, query_len, seq_len, _table_row = read_task(tasks, task_id, NUM_KV_HEADS)
        offs_m, offs_d = _tile_offsets(START_M, PADDED_DIM, IO_LAYOUT)
        q_start = (first_token * NUM_KV_HEADS + _work_id(wave) % NUM_KV_HEADS) * GQA_GROUP * HEAD_DIM
        q_offsets = (offs_m // GQA_GROUP * NUM_KV_HEADS * GQA_GROUP + offs_m % GQA_GROUP) * HEAD_DIM + offs_d
        q_mask = (offs_m < query_len * GQA_GROUP) & (offs_d < HEAD_DIM)
        q = _stage_queries(gl.load(queries + q_start + q_offsets, q_mask, other=0.0))
        score_rows = _tile_offsets(START_M, TILE_SIZE, QK_LAYOUT)[0]
        positions = seq_len - query_len + score_rows // GQA_GROUP
        slopes = alibi_slopes
        if alibi_slopes is not None:
            slopes = gl.load(alibi_slopes + _work_id(wave) % NUM_KV_HEADS * GQA_GROUP + score_rows % GQA_GROUP)
            slopes *= LOG2_E / scale

        kv_start, boundary = 0, partition_end(0, PADDED_DIM)
        if WINDOW:
            kv_start = window_start(seq_len - query_len, WINDOW, TILE_SIZE)
            boundary = boundary_after(kv_start, PADDED_DIM)
        merged, _partial_sums, tile_count = _attend(
            ring, tile_count, q, positions, slopes, kv_start, boundary, seq_len, seq_len - query_len,
            scale, WINDOW, SOFTCAP, ACC_LAYOUT,
        )  # fmt: skip
        if sinks is not None:
            acc_rows = _tile_offsets(START_M, PADDED_DIM, ACC_LAYOUT)[0]
            merged = add_sink(merged, sinks, _work_id(wave) % NUM_KV_HEADS * GQA_GROUP + acc_rows % GQA_GROUP)
        gl.store(out + q_start + q_offsets, gl.convert_layout(normalize(merged).to(q.dtype), IO_LAYOUT), q_mask)
        wave += 1


@gluon.jit(do_not_specialize=["block_table_stride"])
def hopper_prefill_kernel(
    queries: tl.tensor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    block_table: tl.tensor,
    tasks: tl.tensor,
    out: tl.tensor,
    scale: float,  # the softmax scale times log2(e)
    WINDOW: gl.constexpr,
    SOFTCAP: gl.constexpr,
    alibi_slopes: tl.tensor | None,
    sinks: tl.tensor | None,
    block_table_stride: int,
    NUM_KV_HEADS: gl.constexpr,
    GQA_GROUP: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    BLOCK_SIZE: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    """Run the table's prefill tasks. The kernel is persistent, with one program per SM."""
    pdl_launch_dependents(USE_PDL)
    ring = _make_ring(keys)
    pdl_wait(USE_PDL)
    gl.warp_specialize(
        [
            (_consumer, (ring, tasks, queries, out, scale, WINDOW, SOFTCAP, alibi_slopes, sinks,
                         NUM_KV_HEADS, GQA_GROUP, HEAD_DIM, 0)),
            (_consumer, (ring, tasks, queries, out, scale, WINDOW, SOFTCAP, alibi_slopes, sinks,
                         NUM_KV_HEADS, GQA_GROUP, HEAD_DIM, 64)),
            (_producer, (ring, tasks, keys, values, block_table, block_table_stride, NUM_KV_HEADS, BLOCK_SIZE, WINDOW)),
        ],
        [4, 1],  # the warps of the second consumer and of the producer
        [240, 24],  # their registers per thread
    )  # fmt: skip


@gluon.jit
def _prefix_producer(
    ring: "RingBuffer",
    first_task: tl.tensor,
    end_task: tl.tensor,
    tasks: tl.tensor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    block_table: tl.tensor,
    block_table_stride: int,
    NUM_KV_HEADS: gl.constexpr,
    BLOCK_SIZE: gl.constexpr,
) -> None:
    """Load the KV tiles of all of this program's prefix tasks into the ring buffer."""
    tile_count = 0
    for task_id in range(first_task, end_task):
        _members, _num_members, table_row, kv_start, kv_end, _index, _is_open = read_prefix_task(tasks, task_id)
        block_ids, kv_head = block_table + table_row * block_table_stride, gl.program_id(0) % NUM_KV_HEADS
        tile_count = _load_tiles(
            ring, tile_count, keys, values, block_ids, kv_head, kv_start, kv_end, NUM_KV_HEADS, BLOCK_SIZE
        )


@gluon.jit
def _store_rows(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """Store each of the 64 rows of `x` at its pointer.

    A narrow tensor in the accumulator's layout has many copies of each element. Storing them all would keep them all in
    registers, so it first takes a layout of its own width.
    """
    if x.shape[1] == 1:
        gl.store(pointers, gl.convert_layout(gl.reshape(x, [64]), pointers.type.layout), mask)
    else:
        LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, x.shape[1], 16])
        starts = gl.convert_layout(pointers, gl.SliceLayout(1, LAYOUT))[:, None]
        stored = gl.convert_layout(mask, gl.SliceLayout(1, LAYOUT))[:, None]
        gl.store(starts + _tile_offsets(0, x.shape[1], LAYOUT)[1], gl.convert_layout(x, LAYOUT), stored)


@gluon.jit
def _prefix_consumer(
    ring: "RingBuffer",
    first_task: tl.tensor,
    end_task: tl.tensor,
    tasks: tl.tensor,
    queries: tl.tensor,
    states: tl.tensor,
    scale: float,
    SOFTCAP: gl.constexpr,
    alibi_slopes: tl.tensor | None,
    NUM_KV_HEADS: gl.constexpr,
    GQA_GROUP: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    START_M: gl.constexpr,
) -> None:
    """Compute and store the states of the 64 rows from `START_M` of each prefix task, as one warp group."""
    TILE_SIZE: gl.constexpr = ring[0].shape[2]
    PADDED_DIM: gl.constexpr = ring[0].shape[3]
    QK_LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE_SIZE, 16])
    ACC_LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, PADDED_DIM, 16])
    NUM_HEADS: gl.constexpr = NUM_KV_HEADS * GQA_GROUP
    first_head = gl.program_id(0) % NUM_KV_HEADS * GQA_GROUP
    tile_count = 0
    for task_id in range(first_task, end_task):
        members, num_members, _table_row, kv_start, kv_end, index, is_open = read_prefix_task(tasks, task_id)
        offs_m, offs_d = _tile_offsets(START_M, PADDED_DIM, IO_LAYOUT)
        tokens = read_members(members, num_members, offs_m, GQA_GROUP)[0]
        q_offsets = (tokens * NUM_HEADS + first_head + offs_m % GQA_GROUP) * HEAD_DIM + offs_d
        q = _stage_queries(gl.load(queries + q_offsets, offs_d < HEAD_DIM, other=0.0))
        score_rows = _tile_offsets(START_M, TILE_SIZE, QK_LAYOUT)[0]
        positions = read_members(members, num_members, score_rows, GQA_GROUP)[1]
        slopes = alibi_slopes
        if alibi_slopes is not None:
            slopes = gl.load(alibi_slopes + first_head + score_rows % GQA_GROUP) * (LOG2_E / scale)
        rows = START_M + gl.arange(0, 64, gl.SliceLayout(1, ACC_LAYOUT))
        first_states = read_members(members, num_members, rows, GQA_GROUP)[2]

        merged, partial_sums, tile_count = _attend(
            ring, tile_count, q, positions, slopes, kv_start, partition_end(kv_start, PADDED_DIM), kv_end, kv_end,
            scale, 0, SOFTCAP, ACC_LAYOUT,
        )  # fmt: skip
        pointers = state_pointers(states, first_states + index, first_head + rows % GQA_GROUP, NUM_HEADS, PADDED_DIM)
        mask = rows < num_members * GQA_GROUP
        _store_rows(pointers, merged[2], mask)
        _store_rows(pointers + PADDED_DIM + ROW_MAX, merged[0], mask)
        _store_rows(pointers + PADDED_DIM + ROW_SUM, merged[1], mask)
        if is_open:
            _store_rows(pointers + PADDED_DIM, partial_sums, mask)


@gluon.jit(do_not_specialize=["block_table_stride"])
def hopper_prefix_kernel(
    queries: tl.tensor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    block_table: tl.tensor,
    tasks: tl.tensor,
    states: tl.tensor,
    scale: float,  # the softmax scale times log2(e)
    SOFTCAP: gl.constexpr,
    alibi_slopes: tl.tensor | None,
    block_table_stride: int,
    NUM_KV_HEADS: gl.constexpr,
    GQA_GROUP: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    BLOCK_SIZE: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    """Run the prefix tasks, with one program for each lane and KV head."""
    pdl_launch_dependents(USE_PDL)
    first_task, end_task = read_lane(tasks, gl.program_id(0) // NUM_KV_HEADS)
    ring = _make_ring(keys)
    pdl_wait(USE_PDL)
    gl.warp_specialize(
        [
            (_prefix_consumer, (ring, first_task, end_task, tasks, queries, states, scale, SOFTCAP, alibi_slopes,
                                NUM_KV_HEADS, GQA_GROUP, HEAD_DIM, 0)),
            (_prefix_consumer, (ring, first_task, end_task, tasks, queries, states, scale, SOFTCAP, alibi_slopes,
                                NUM_KV_HEADS, GQA_GROUP, HEAD_DIM, 64)),
            (_prefix_producer, (ring, first_task, end_task, tasks, keys, values, block_table, block_table_stride,
                                NUM_KV_HEADS, BLOCK_SIZE)),
        ],
        [4, 1],  # the warps of the second consumer and of the producer
        [240, 24],  # their registers per thread
    )  # fmt: skip
