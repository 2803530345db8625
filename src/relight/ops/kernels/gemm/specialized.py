"""The warp-specialized GEMM for block-wise FP8 on compute capability 9.0. It gives the bits of `streamed`.

Each block's sum must leave the tensor cores to be scaled. Triton's own pipelining keeps all warps in step, so the
tensor cores would idle meanwhile. Here two consumer warp groups go through the blocks at their own pace, and one
multiplies while the other scales. A producer warp group fills a ring buffer for them: the weight by TMA, and the inputs
by asynchronous copies, which can gather an expert's rows. The kernel is persistent, and is written in Gluon.

A tile's `BLOCK_N` features are four *slabs*, two for each consumer. In a gated GEMM, a consumer's first slab is of the
gate projection, and its second has the matching features of the up projection.
"""

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from relight.ops.kernels import device
from relight.ops.kernels.activation import apply_activation
from relight.ops.kernels.gemm.epilogue import Fp8Scales, fusion_options
from relight.ops.kernels.gemm.table import Tile
from relight.ops.kernels.gemm.tile_scheduler import ExpertRouting, count_tiles_m, routing_arguments, swizzle_tile
from relight.ops.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from relight.ops.kernels.ring import Barriers, make_barriers, release, tma_load, wait_until_empty, wait_until_full
from relight.ops.kernels.sizes import cdiv, next_power_of_2

SLAB, BLOCK_N, BLOCK_K = gl.constexpr(64), gl.constexpr(256), gl.constexpr(128)
PRODUCER_THREADS = gl.constexpr(128)
NUM_HEADERS = gl.constexpr(2)
OPERAND_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, 8))
VECTOR_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
GATHER_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))
STORE_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
# For each stage, one block along K of the weight's slabs, of the inputs and of the weight's scales.
Blocks = tuple[gl.shared_memory_descriptor, gl.shared_memory_descriptor, gl.shared_memory_descriptor, Barriers]
# For each tile, its output rows, where -1 stands for none, and the scales of their inputs.
Headers = tuple[gl.shared_memory_descriptor, gl.shared_memory_descriptor, Barriers]

_copy_async = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)  # renamed after Triton 3.6


@gluon.jit
def _place_tile(
    tile_id: tl.tensor, num_tiles_m: tl.tensor, n_out: int, GATED: gl.constexpr, IS_GROUPED: gl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return a tile's index along M, and its first output column. Grouped tiles come in the order of their experts."""
    BLOCK_N_OUT: gl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    num_tiles_n = gl.cdiv(n_out, BLOCK_N_OUT)
    if IS_GROUPED:
        tile_m, tile_n = tile_id // num_tiles_n, tile_id % num_tiles_n
    else:
        tile_m, tile_n = swizzle_tile(tile_id, num_tiles_m, num_tiles_n)
    return tile_m, tile_n * BLOCK_N_OUT


@gluon.jit
def _feature(index: tl.tensor, first_column: tl.tensor, n_out: int, GATED: gl.constexpr) -> tl.tensor:
    """Return the output feature at an index within a tile. Past the edge of the output, the last one is repeated."""
    if GATED:
        column = first_column + index // (2 * SLAB) * SLAB + index % SLAB
        feature = gl.minimum(column, n_out - 1) + index // SLAB % 2 * n_out
    else:
        feature = gl.minimum(first_column + index, n_out - 1)
    return feature


@gluon.jit
def _producer(
    blocks: "Blocks",
    headers: "Headers",
    x: tl.tensor,
    weight: tl.tensor_descriptor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    group_stride: int,
    expert_rows: tl.tensor | None,
    num_tiles: tl.tensor,
    num_tiles_m: tl.tensor,
    m: int,
    n_out: int,
    k: int,
    NUM_EXPERTS: gl.constexpr,
    ROWS_PER_INPUT: gl.constexpr,
    GATED: gl.constexpr,
) -> None:
    """Load the headers and the blocks of all of this program's tiles."""
    slabs, inputs, scales, block_barriers = blocks
    header_rows, header_scales, header_barriers = headers
    BLOCK_M: gl.constexpr = inputs.shape[1]
    expert, first_tile_m, num_rows = 0, 0, m
    if expert_rows is not None:
        num_rows = gl.load(expert_rows)
    block_count = 0
    for tile_id in range(gl.program_id(0), num_tiles, gl.num_programs(0)):
        tile_m, first_column = _place_tile(tile_id, num_tiles_m, n_out, GATED, expert_rows is not None)
        if expert_rows is not None:
            while (tile_m - first_tile_m) * BLOCK_M >= num_rows:
                first_tile_m += gl.cdiv(num_rows, BLOCK_M)
                expert += 1
                num_rows = gl.load(expert_rows + expert)
        index = (tile_m - first_tile_m) * BLOCK_M + gl.arange(0, BLOCK_M, ONE_EACH)
        if expert_rows is None:
            rows = gl.where(index < num_rows, index, -1)
        else:
            rows = gl.load(
                expert_rows + NUM_EXPERTS + gl.cast(expert, gl.int64) * m + index, index < num_rows, other=-1
            )
        header = wait_until_empty(header_barriers, tile_id // gl.num_programs(0))
        header_rows.index(header).store(rows)
        header_scales.index(header).store(gl.load(x_scales + rows // ROWS_PER_INPUT, rows >= 0, other=0.0))
        mbarrier.arrive(header_barriers[0].index(header))

        # A row that the tile lacks reads the first input, and its results are not stored.
        sources = gl.maximum(header_rows.index(header).load(gl.SliceLayout(1, GATHER_LAYOUT)), 0) // ROWS_PER_INPUT
        offs_k = gl.arange(0, BLOCK_K, gl.SliceLayout(0, GATHER_LAYOUT))
        x_block = x + sources.to(gl.int64)[:, None] * k + offs_k[None, :]
        first_feature = expert * n_out * (1 + GATED)
        features = first_feature + _feature(gl.arange(0, BLOCK_N, ONE_EACH), first_column, n_out, GATED)
        scale_block = weight_scales + features
        for start_k in range(0, k, BLOCK_K):
            stage = wait_until_empty(block_barriers, block_count)
            full = block_barriers[0].index(stage)
            mbarrier.expect(full, BLOCK_N * BLOCK_K)
            for slab in gl.static_range(4):
                first = first_feature + _feature(slab * SLAB, first_column, n_out, GATED)
                tma_load(weight, [first, start_k], full, slabs.index(4 * stage + slab))
            _copy_async(inputs.index(stage), x_block)
            _copy_async(scales.index(stage), scale_block)
            async_copy.mbarrier_arrive(full, increment_count=False)
            x_block += BLOCK_K
            scale_block += group_stride
            block_count += 1
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _finish_slab(
    acc: tl.tensor,  # [SLAB, BLOCK_M]
    x_scales: tl.tensor,
    bias: tl.tensor | None,
    FIRST_INDEX: gl.constexpr,
    first_column: tl.tensor,
    n_out: int,
    GATED: gl.constexpr,
    DTYPE: gl.constexpr,
) -> tl.tensor:
    """Apply the inputs' scales and the bias to a slab's sums, and round them."""
    acc *= x_scales[None, :]
    if bias is not None:
        index = FIRST_INDEX + gl.arange(0, SLAB, gl.SliceLayout(1, acc.type.layout))
        acc += gl.load(bias + _feature(index, first_column, n_out, GATED))[:, None]
    return acc.to(DTYPE)


@gluon.jit
def _store_slab(out: tl.tensor, result: tl.tensor, rows: tl.tensor, first_column: tl.tensor, n_out: int) -> None:
    """Store `result`, which is [SLAB, BLOCK_M], at these rows of the output."""
    columns = first_column + gl.arange(0, SLAB, gl.SliceLayout(0, STORE_LAYOUT))[None, :]
    by_row = gl.convert_layout(result.permute(1, 0), STORE_LAYOUT)
    gl.store(out + rows.to(gl.int64)[:, None] * n_out + columns, by_row, (rows >= 0)[:, None] & (columns < n_out))


@gluon.jit
def _consumer(
    blocks: "Blocks",
    headers: "Headers",
    bias: tl.tensor | None,
    out: tl.tensor,
    num_tiles: tl.tensor,
    num_tiles_m: tl.tensor,
    n_out: int,
    k: int,
    GATED: gl.constexpr,
    IS_GROUPED: gl.constexpr,
    FIRST_SLAB: gl.constexpr,
) -> None:
    """Compute and store two slabs of each of this program's tiles, as one warp group."""
    slabs, inputs, scales, block_barriers = blocks
    header_rows, header_scales, header_barriers = headers
    BLOCK_M: gl.constexpr = inputs.shape[1]
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_M, 32])
    DTYPE: gl.constexpr = out.dtype.element_ty
    FIRST_INDEX: gl.constexpr = FIRST_SLAB * SLAB
    zeros = gl.zeros([SLAB, BLOCK_M], gl.float32, LAYOUT)
    block_count = 0
    for tile_id in range(gl.program_id(0), num_tiles, gl.num_programs(0)):
        first, second = zeros, zeros
        for _ in range(0, k, BLOCK_K):
            stage = wait_until_full(block_barriers, block_count)
            x_block = inputs.index(stage).permute([1, 0])
            first_scales = scales.index(stage).slice(FIRST_INDEX, SLAB).load(gl.SliceLayout(1, LAYOUT))
            second_scales = scales.index(stage).slice(FIRST_INDEX + SLAB, SLAB).load(gl.SliceLayout(1, LAYOUT))
            sums = warpgroup_mma(slabs.index(4 * stage + FIRST_SLAB), x_block, zeros, use_acc=False)
            first = gl.fma(sums, first_scales[:, None], first)
            # Naming the old sums keeps ptxas from starting this WGMMA early, in registers that it would have to spill.
            sums = warpgroup_mma(slabs.index(4 * stage + FIRST_SLAB + 1), x_block, sums, use_acc=False)
            release(block_barriers, stage)
            second = gl.fma(sums, second_scales[:, None], second)
            block_count += 1

        first_column = _place_tile(tile_id, num_tiles_m, n_out, GATED, IS_GROUPED)[1]
        header = wait_until_full(header_barriers, tile_id // gl.num_programs(0))
        x_scales = header_scales.index(header).load(gl.SliceLayout(0, LAYOUT))
        rows = header_rows.index(header).load(gl.SliceLayout(1, STORE_LAYOUT))
        release(header_barriers, header)
        left = _finish_slab(first, x_scales, bias, FIRST_INDEX, first_column, n_out, GATED, DTYPE)
        right = _finish_slab(second, x_scales, bias, FIRST_INDEX + SLAB, first_column, n_out, GATED, DTYPE)
        if GATED:
            gated = (apply_activation(left, "silu") * right.to(gl.float32)).to(DTYPE)
            _store_slab(out, gated, rows, first_column + FIRST_INDEX // 2, n_out)
        else:
            _store_slab(out, left, rows, first_column + FIRST_INDEX, n_out)
            _store_slab(out, right, rows, first_column + FIRST_INDEX + SLAB, n_out)


@gluon.jit(do_not_specialize=["m"])
def _specialized_gemm_kernel(
    x: tl.tensor,
    weight: tl.tensor_descriptor,
    bias: tl.tensor | None,
    out: tl.tensor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    group_stride: int,
    expert_rows: tl.tensor | None,  # listed, as in `ExpertRouting`
    m: int,
    n_out: int,
    k: int,
    NUM_EXPERTS: gl.constexpr,
    PADDED_EXPERTS: gl.constexpr,
    ROWS_PER_INPUT: gl.constexpr,
    BLOCK_M: gl.constexpr,
    NUM_STAGES: gl.constexpr,
    GATED: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    pdl_launch_dependents(USE_PDL)
    blocks = (
        gl.allocate_shared_memory(weight.dtype, [4 * NUM_STAGES, SLAB, BLOCK_K], OPERAND_LAYOUT),
        gl.allocate_shared_memory(weight.dtype, [NUM_STAGES, BLOCK_M, BLOCK_K], OPERAND_LAYOUT),
        gl.allocate_shared_memory(gl.float32, [NUM_STAGES, BLOCK_N], VECTOR_LAYOUT),
        make_barriers(NUM_STAGES, 1 + PRODUCER_THREADS),  # TMA arrives once, and each thread for its copies
    )
    headers = (
        gl.allocate_shared_memory(gl.int32, [NUM_HEADERS, BLOCK_M], VECTOR_LAYOUT),
        gl.allocate_shared_memory(gl.float32, [NUM_HEADERS, BLOCK_M], VECTOR_LAYOUT),
        make_barriers(NUM_HEADERS, 1),
    )
    pdl_wait(USE_PDL)
    IS_GROUPED: gl.constexpr = expert_rows is not None
    if IS_GROUPED:
        # Each warp adds up all counts itself. A sum across warps goes through shared memory, which Triton 3.6 then
        # reuses for the partitions' arguments without a barrier.
        experts = gl.arange(0, PADDED_EXPERTS, gl.BlockedLayout([PADDED_EXPERTS // 32], [32], [4], [0]))
        num_tiles_m = gl.sum(gl.cdiv(gl.load(expert_rows + experts, experts < NUM_EXPERTS, other=0), BLOCK_M), 0)
    else:
        num_tiles_m = gl.cdiv(m, BLOCK_M)
    num_tiles = num_tiles_m * gl.cdiv(n_out * (1 + GATED), BLOCK_N)
    gl.warp_specialize(
        [
            (_consumer, (blocks, headers, bias, out, num_tiles, num_tiles_m, n_out, k, GATED, IS_GROUPED, 0)),
            (_consumer, (blocks, headers, bias, out, num_tiles, num_tiles_m, n_out, k, GATED, IS_GROUPED, 2)),
            (_producer, (blocks, headers, x, weight, x_scales, weight_scales, group_stride, expert_rows,
                         num_tiles, num_tiles_m, m, n_out, k, NUM_EXPERTS, ROWS_PER_INPUT, GATED)),
        ],
        [4, 4],  # the warps of the second consumer and of the producer
        [232, 40],  # their registers per thread
    )  # fmt: skip


def launch(
    x: Tensor,
    weight: Tensor,
    scales: Fp8Scales,
    bias: Tensor | None,
    out: Tensor,
    gated: bool,
    tile: Tile,
    routing: ExpertRouting | None,
) -> None:
    """Compute a GEMM into `out`. K and the groups of scales must be whole blocks, and a grouped GEMM has no bias."""
    m, n_out = out.shape
    expert_rows, _, num_experts, rows_per_input = routing_arguments(routing)
    max_tiles = count_tiles_m(m, tile.block_m, routing) * cdiv(n_out * (1 + gated), BLOCK_N.value)
    descriptor = TensorDescriptor.from_tensor(weight, [SLAB.value, BLOCK_K.value], OPERAND_LAYOUT.value)
    _specialized_gemm_kernel[(min(max_tiles, device.properties().num_sms),)](
        x, descriptor, bias, out, scales.x, scales.weight, scales.group_stride, expert_rows, m, n_out, x.shape[1],
        num_experts, max(next_power_of_2(num_experts), 32), rows_per_input, tile.block_m, tile.num_stages, gated,
        **fusion_options(scales.x, bias), **pdl_options(),
    )  # fmt: skip
