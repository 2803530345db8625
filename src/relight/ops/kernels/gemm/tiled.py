"""The matrix product for more rows, fed by the copy engine. Its matrices' lines must be multiples of 16 bytes.

A line of 8-bit floats has one scale.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from relight.ops.kernels import card
from relight.ops.kernels.fp8 import widen
from relight.ops.kernels.gemm.epilogue import Scales, conclude, rescale, weight_lines
from relight.ops.kernels.gemm.placement import in_bands
from relight.ops.kernels.gemm.table import Tile
from relight.ops.kernels.pdl import await_inputs, pdl_options, prefetch, start_next

AHEAD_BYTES = 2**22  # of the weight, at most; four times as many are slower than none


@triton.jit
def _one_tile(
    tile: tl.tensor,
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    bias: tl.tensor | None,
    out: tl.tensor_descriptor,
    row_scales: tl.tensor | None,
    line_scales: tl.tensor | None,
    rows: int,
    width: int,
    depth: int,
    THEN_START_NEXT: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = x.block_shape[0]
    DEPTH: tl.constexpr = x.block_shape[1]
    WIDTH: tl.constexpr = weight.block_shape[1]
    LINES: tl.constexpr = weight.block_shape[0] * WIDTH
    row_tile, column_tile = in_bands(tile, tl.cdiv(rows, ROWS), tl.cdiv(width, WIDTH))
    # Rows past the end are slow to fetch, so the last tile moves back, and writes some results a second time.
    row, column = tl.maximum(tl.minimum(row_tile * ROWS, rows - ROWS), 0), column_tile * WIDTH
    sums = tl.zeros([ROWS, LINES], tl.float32)
    for step in range(tl.cdiv(depth, DEPTH)):
        inputs, weights = x.load([row, step * DEPTH]), weight.load([0, column, step * DEPTH]).reshape(LINES, DEPTH)
        if not inputs.dtype.is_fp8():
            inputs, weights = widen(inputs, out.dtype), widen(weights, out.dtype)
        sums = tl.dot(inputs, weights.T, sums)
    start_next(THEN_START_NEXT)
    lines, own_rows = weight_lines(column, width, LINES, WIDTH), row + tl.arange(0, ROWS)[:, None]
    sums = rescale(sums, row_scales, own_rows, own_rows < rows, line_scales, lines)
    out.store([row, column], conclude(sums, bias, lines, out.dtype, LINES > WIDTH))


@triton.jit(do_not_specialize=["rows", "tiles"])
def _tiled(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,  # [2 if gated else 1, width, depth]
    bias: tl.tensor | None,
    out: tl.tensor_descriptor,
    row_scales: tl.tensor | None,
    line_scales: tl.tensor | None,
    rows: int,
    width: int,
    depth: int,
    tiles: int,
    weights: tl.tensor,  # where `weight` begins
    AHEAD: tl.constexpr,  # so many times 64 bytes of each line are fetched while the kernels before still run
    RESIDENT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    if USE_PDL and AHEAD:
        WIDTH: tl.constexpr = weight.block_shape[1]
        row_tile, column_tile = in_bands(tl.program_id(0), tl.cdiv(rows, x.block_shape[0]), tl.cdiv(width, WIDTH))
        if row_tile == 0:
            lines = weight_lines(column_tile * WIDTH, width, weight.block_shape[0] * WIDTH, WIDTH).to(tl.int64)
            early = tl.minimum(tl.arange(0, AHEAD) * (512 // weights.dtype.element_ty.primitive_bitwidth), depth - 1)
            prefetch(weights + lines[:, None] * depth + early[None, :])
    await_inputs(USE_PDL)
    if RESIDENT:
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
            _one_tile(tile, x, weight, bias, out, row_scales, line_scales, rows, width, depth, False)
    else:
        tile = tl.program_id(0)
        _one_tile(tile, x, weight, bias, out, row_scales, line_scales, rows, width, depth, USE_PDL)


def multiply(
    x: Tensor, weight: Tensor, scales: Scales, bias: Tensor | None, out: Tensor, gated: bool, tile: Tile
) -> None:
    (rows, width), depth, halves = out.shape, x.shape[1], 1 + gated
    columns, resident = tile.lines // halves, tile.kernel == "resident"
    tiles = triton.cdiv(rows, tile.rows) * triton.cdiv(width, columns)
    ahead = 0 if resident else min(triton.next_power_of_2(AHEAD_BYTES // (64 * len(weight)) + 1) // 2, 16)
    _tiled[(min(tiles, card.describe().processors) if resident else tiles,)](
        TensorDescriptor.from_tensor(x, [tile.rows, tile.depth]),
        TensorDescriptor(weight, [halves, width, depth], [width * depth, depth, 1], [halves, columns, tile.depth]),
        bias,
        TensorDescriptor.from_tensor(out, [tile.rows, columns]),
        scales.rows, scales.lines, rows, width, depth, tiles, weight, ahead, resident,
        num_warps=tile.warps, num_stages=tile.stages, **pdl_options(),
    )  # fmt: skip
