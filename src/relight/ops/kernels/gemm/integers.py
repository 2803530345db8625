"""The product with 4-bit or 8-bit codes, which become weights in registers; and their expansion, for many rows."""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from relight.ops import weights
from relight.ops.kernels import card
from relight.ops.kernels.gemm.epilogue import conclude, weight_lines
from relight.ops.kernels.gemm.placement import Routes, count_row_tiles, find_rows, in_bands, route_arguments
from relight.ops.kernels.gemm.table import Tile
from relight.ops.kernels.pdl import await_inputs, pdl_options, prefetch, start_next
from relight.ops.weights import IntWeight

PANEL = tl.constexpr(weights.PANEL)
AHEAD = tl.constexpr(8)  # panels that a program has fetched while the kernel before still runs
ORDER_TILE = 512
MAX_SPLIT_TILES = 2**20  # far more than the tables give a product that they split


@triton.jit
def _field(words: tl.tensor, SHIFT: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """A code, put into the lowest bits of a float whose last place is worth 1. That is far quicker than converting."""
    if tl.float32 == DTYPE:
        floats = (words.to(tl.int32) >> SHIFT & (1 << BITS) - 1 | 0x4B000000).to(DTYPE, bitcast=True)
    else:  # two at a time
        masks: tl.constexpr = ((1 << BITS) - 1) * 0x10001
        units: tl.constexpr = 0x64006400 if tl.float16 == DTYPE else 0x43004300
        code: tl.constexpr = f"shr.u32 $0, $1, {SHIFT}; lop3.b32 $0, $0, {masks}, {units}, 0xEA;"
        floats = tl.inline_asm_elementwise(code, "=r,r", [words], tl.int16, True, 2).to(DTYPE, bitcast=True)
    return floats


@triton.jit
def _panel(
    codes: tl.tensor,  # [lines, words], at the first panel
    steps: tl.tensor,  # [lines], at the first group; a scale and its zero are one integer, to be fetched as one
    panel: tl.tensor,
    codes_stride: int,
    steps_stride: int,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,  # columns that are sure to share a scale
    WORK: tl.constexpr,  # the type in which weights are worked out
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[lines, PANEL] of weights."""
    LINES: tl.constexpr = codes.shape[0]
    words = tl.load(codes + tl.cast(panel, tl.int64) * codes_stride, eviction_policy="evict_first")
    if codes.shape[1] == PANEL // 4:
        evens = tl.join(_field(words, 0, 4, WORK), _field(words, 8, 4, WORK))
        odds = tl.join(_field(words, 4, 4, WORK), _field(words, 12, 4, WORK))
        fields = tl.join(evens, odds).permute(0, 2, 3, 1)
    else:
        fields = tl.join(_field(words, 0, 8, WORK), _field(words, 8, 8, WORK)).permute(0, 2, 1)
    groups = tl.minimum(panel * PANEL + tl.arange(0, PANEL // RUN) * RUN, DEPTH - 1) // GROUP
    pairs = tl.load(steps[:, None] + groups[None, :].to(tl.int64) * steps_stride)[:, :, None]
    HALF: tl.constexpr = tl.int32 if tl.float32 == DTYPE else tl.int16
    scales = pairs.to(HALF).to(DTYPE, bitcast=True).to(WORK)
    zeros = (pairs >> HALF.primitive_bitwidth).to(HALF).to(DTYPE, bitcast=True).to(WORK)
    unit: tl.constexpr = 2.0**23 if tl.float32 == WORK else 1024.0 if tl.float16 == WORK else 128.0
    weights = (fields.reshape(LINES, PANEL // RUN, RUN) - (zeros + unit)) * scales
    return weights.reshape(LINES, PANEL).to(DTYPE)


@triton.jit(do_not_specialize=["rows", "row_tiles"])
def _multiply(
    x: tl.tensor,
    codes: tl.tensor,
    steps: tl.tensor,
    codes_stride: int,
    steps_stride: int,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    WORK: tl.constexpr,
    WORDS: tl.constexpr,
    bias: tl.tensor | None,
    out: tl.tensor,
    parts: tl.tensor | None,  # [tiles, SPLITS, ROWS, LINES], float32
    arrivals: tl.tensor,
    rows: int,
    row_tiles: int,
    width: int,
    routes: tl.tensor | None,
    EXPERTS: tl.constexpr,
    FAN: tl.constexpr,
    ROWS: tl.constexpr,
    LINES: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
    GATED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    start_next(USE_PDL)
    WIDTH: tl.constexpr = LINES // 2 if GATED else LINES
    PANELS: tl.constexpr = (DEPTH + PANEL - 1) // PANEL
    tile, split = tl.program_id(0) // SPLITS, tl.program_id(0) % SPLITS
    row_tile, column_tile = in_bands(tile, row_tiles, tl.cdiv(width, WIDTH))
    row, there, expert = find_rows(row_tile, rows, routes, EXPERTS, ROWS, USE_PDL)
    if expert == EXPERTS:
        return
    lines = weight_lines(column_tile * WIDTH, width, LINES, WIDTH) + expert * width * (LINES // WIDTH)
    codes += lines.to(tl.int64)[:, None] * WORDS
    begin, end = split * PANELS // SPLITS, (split + 1) * PANELS // SPLITS
    if USE_PDL and routes is None:
        early = tl.minimum(begin + tl.arange(0, AHEAD), end - 1).to(tl.int64)[None, :]
        prefetch(codes + early * codes_stride)
        await_inputs(USE_PDL)

    x += row // FAN * DEPTH
    codes += tl.arange(0, WORDS)[None, :]
    sums = tl.zeros([LINES, ROWS], tl.float32)
    for panel in tl.range(begin, end, num_stages=STAGES):
        inner = panel * PANEL + tl.arange(0, PANEL)[None, :]
        inputs = tl.load(x + inner, there & (inner < DEPTH) if PANELS * PANEL > DEPTH else there, other=0.0)
        weights = _panel(codes, steps + lines, panel, codes_stride, steps_stride, DEPTH, GROUP, RUN, WORK, inputs.dtype)
        sums = tl.dot(weights, inputs.T, sums, input_precision="ieee")

    if parts is not None:  # the last part to arrive adds them all, in order
        parts += (tile * SPLITS * ROWS + tl.arange(0, ROWS)[None, :]) * LINES + tl.arange(0, LINES)[:, None]
        tl.store(parts + split * ROWS * LINES, sums, there.T)
        tl.debug_barrier()
        if tl.atomic_add(arrivals + tile, 1) != SPLITS - 1:
            return
        tl.store(arrivals + tile, 0)
        sums = tl.zeros([LINES, ROWS], tl.float32)
        for part in tl.static_range(SPLITS):
            sums += tl.load(parts + part * ROWS * LINES, there.T, other=0.0, cache_modifier=".cg")
    columns = column_tile * WIDTH + tl.arange(0, WIDTH)[None, :]
    result = conclude(sums.T, bias, lines, out.dtype.element_ty, GATED)
    tl.store(out + row * width + columns, result, there & (columns < width))


@triton.jit
def _expand(
    codes: tl.tensor,
    steps: tl.tensor,
    codes_stride: int,
    steps_stride: int,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    WORK: tl.constexpr,
    WORDS: tl.constexpr,
    out: tl.tensor,
    height: int,
    LINES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    PANELS: tl.constexpr = (DEPTH + PANEL - 1) // PANEL
    panel = tl.program_id(0) % PANELS
    lines = tl.minimum(tl.program_id(0) // PANELS * LINES + tl.arange(0, LINES), height - 1).to(tl.int64)
    codes += lines[:, None] * WORDS + tl.arange(0, WORDS)[None, :]
    DTYPE: tl.constexpr = out.dtype.element_ty
    weights = _panel(codes, steps + lines, panel, codes_stride, steps_stride, DEPTH, GROUP, RUN, WORK, DTYPE)
    inner = panel * PANEL + tl.arange(0, PANEL)[None, :]
    await_inputs(USE_PDL)
    tl.store(out + lines[:, None] * DEPTH + inner, weights, inner < DEPTH)


@triton.jit
def _reorder(
    x: tl.tensor, order: tl.tensor, out: tl.tensor, DEPTH: tl.constexpr, TILE: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    start_next(USE_PDL)
    TILES: tl.constexpr = (DEPTH + TILE - 1) // TILE
    row, inner = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(0) % TILES * TILE + tl.arange(0, TILE)
    sources = tl.load(order + inner, inner < DEPTH, other=0)
    await_inputs(USE_PDL)
    tl.store(out + row * DEPTH + inner, tl.load(x + row * DEPTH + sources), inner < DEPTH)


def reorder(x: Tensor, order: Tensor) -> Tensor:
    """`x[:, order]`. torch's kernel is not pdl_options, and would keep the product from fetching its weights early."""
    out, (rows, depth) = torch.empty_like(x), x.shape
    _reorder[(rows * triton.cdiv(depth, ORDER_TILE),)](x, order, out, depth, ORDER_TILE, **pdl_options())
    return out


def multiply(
    x: Tensor,
    matrix: IntWeight,
    bias: Tensor | None,
    out: Tensor,
    gated: bool,
    tile: Tile,
    routes: Routes | None = None,
) -> None:
    """The inputs are in the order of the codes."""
    rows, width = out.shape
    row_tiles = count_row_tiles(rows, tile.rows, routes)
    tiles = row_tiles * triton.cdiv(width, tile.lines // (1 + gated))
    splits = min(tile.splits, len(matrix.codes))
    parts = x.new_empty(tiles, splits, tile.rows, tile.lines, dtype=torch.float32) if splits > 1 else None
    _multiply[(tiles * splits,)](
        x, *_arguments(matrix, x.shape[1]), bias, out, parts, _arrivals(x.device), rows, row_tiles, width,
        *route_arguments(routes), tile.rows, tile.lines, splits, _fitting_stages(matrix, x, tile), gated,
        num_warps=tile.warps, **pdl_options(),
    )  # fmt: skip


def expand(matrix: IntWeight, depth: int) -> Tensor:
    """[lines, depth] of weights, in the order of the codes."""
    panels, height, _ = matrix.codes.shape
    out = matrix.steps.new_empty(height, depth)
    _expand[(panels * triton.cdiv(height, 64),)](*_arguments(matrix, depth), out, height, 64, **pdl_options())
    return out


def _group_and_run(matrix: IntWeight, depth: int) -> tuple[int, int]:
    group = PANEL.value * len(matrix.codes) if matrix.group >= depth else matrix.group
    return group, math.gcd(group, PANEL.value)


def _fitting_stages(matrix: IntWeight, x: Tensor, tile: Tile) -> int:
    """A stage holds a panel of inputs, codes and steps in shared memory, and small groups have many steps."""
    steps = PANEL.value // _group_and_run(matrix, x.shape[1])[1] * 2 * x.itemsize
    stage = tile.rows * PANEL.value * x.itemsize + tile.lines * (PANEL.value * matrix.bits // 8 + steps)
    capability, _, room = card.describe()
    return max(min(tile.stages, (room - 2048) // stage + (capability < 90)), 1)  # before 9.0, one is in registers


def _arguments(matrix: IntWeight, depth: int) -> tuple[object, ...]:
    codes, steps, (group, run) = matrix.codes, matrix.steps, _group_and_run(matrix, depth)
    work = tl.float32
    if card.describe().capability and steps.dtype == torch.float16:
        work = tl.float16
    elif card.describe().capability and steps.dtype == torch.bfloat16 and matrix.bits == 4:  # it has 7 bits to spare
        work = tl.bfloat16
    pairs = steps.view(torch.int64 if steps.dtype == torch.float32 else torch.int32)
    return codes, pairs, codes.stride(0), pairs.stride(0), depth, group, run, work, codes.shape[2]


@functools.cache
def _arrivals(device: torch.device) -> Tensor:
    """For each tile, how many of its parts are done. Every product leaves them at 0."""
    return torch.zeros(MAX_SPLIT_TILES, dtype=torch.int32, device=device)
