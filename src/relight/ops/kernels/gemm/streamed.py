"""The matrix product for a few rows, which is bound by how fast the weights can be read. It takes any shape."""

import triton
import triton.language as tl
from torch import Tensor

from relight.ops.kernels.fp8 import widen
from relight.ops.kernels.gemm.epilogue import Scales, conclude, rescale, weight_lines
from relight.ops.kernels.gemm.placement import Routes, count_row_tiles, find_rows, in_bands, route_arguments
from relight.ops.kernels.gemm.table import Tile
from relight.ops.kernels.pdl import await_inputs, pdl_options, prefetch, start_next

AHEAD = tl.constexpr(8)  # so many times 64 bytes of each line are fetched while the kernel before still runs
SHALLOW = tl.constexpr(4096)  # up to this depth the next kernel starts with this one, and beyond it near its end


@triton.jit(do_not_specialize=["rows", "row_tiles"])
def _streamed(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    row_scales: tl.tensor | None,
    line_scales: tl.tensor | None,
    group_stride: int,
    GROUP: tl.constexpr,
    routes: tl.tensor | None,
    EXPERTS: tl.constexpr,
    FAN: tl.constexpr,
    rows: int,
    row_tiles: int,
    width: int,
    depth: int,
    ROWS: tl.constexpr,
    LINES: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    GATED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    if depth <= SHALLOW:
        start_next(USE_PDL)
    WIDTH: tl.constexpr = LINES // 2 if GATED else LINES
    DTYPE: tl.constexpr = out.dtype.element_ty
    row_tile, column_tile = in_bands(tl.program_id(0), row_tiles, tl.cdiv(width, WIDTH))
    row, there, expert = find_rows(row_tile, rows, routes, EXPERTS, ROWS, USE_PDL)
    if expert == EXPERTS:
        return
    lines = weight_lines(column_tile * WIDTH, width, LINES, WIDTH) + expert * width * (LINES // WIDTH)
    weight += lines.to(tl.int64)[:, None] * depth
    if USE_PDL and routes is None:
        early = tl.arange(0, AHEAD) * (512 // weight.dtype.element_ty.primitive_bitwidth)
        prefetch(weight + tl.minimum(early, depth - 1)[None, :])
        await_inputs(USE_PDL)

    # The weights are the left operand, whose tile the matrix units want 64 high.
    sums = tl.zeros([LINES, ROWS], tl.float32)
    for start in tl.range(0, depth, DEPTH, num_stages=STAGES):  # stated here, it has the scales fetched ahead too
        inner = start + tl.arange(0, DEPTH)[None, :]
        inputs = tl.load(x + row // FAN * depth + inner, there & (inner < depth), other=0.0)
        weights = tl.load(weight + inner, inner < depth, other=0.0, eviction_policy="evict_first" if ROWS < 64 else "")
        if not inputs.dtype.is_fp8():
            inputs, weights = widen(inputs, DTYPE), widen(weights, DTYPE)
        if GROUP:
            scales = tl.load(line_scales + start // GROUP * group_stride + lines)[:, None]
            sums = tl.fma(tl.dot(weights, inputs.T, input_precision="ieee"), scales, sums)
        else:
            sums = tl.dot(weights, inputs.T, sums, input_precision="ieee")
    start_next(USE_PDL)
    columns = column_tile * WIDTH + tl.arange(0, WIDTH)[None, :]
    products = rescale(sums.T, row_scales, row // FAN, there, None if GROUP else line_scales, lines)
    result = conclude(products, bias, lines, DTYPE, GATED)
    tl.store(out + row * width + columns, result, there & (columns < width))


def multiply(
    x: Tensor,
    weight: Tensor,
    scales: Scales,
    bias: Tensor | None,
    out: Tensor,
    gated: bool,
    tile: Tile,
    routes: Routes | None = None,
) -> None:
    rows, width = out.shape
    row_tiles = count_row_tiles(rows, tile.rows, routes)
    _streamed[(row_tiles * triton.cdiv(width, tile.lines // (1 + gated)),)](
        x, weight, bias, out, *scales, *route_arguments(routes), rows, row_tiles, width, x.shape[1],
        tile.rows, tile.lines, tile.depth, tile.stages, gated, num_warps=tile.warps, **pdl_options(),
    )  # fmt: skip
