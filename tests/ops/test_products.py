"""The matrix products against their reference, and against each other bit for bit."""

import pytest
import torch

from relight.models.warm_up import GEMM_ROWS
from relight.ops import reference
from tests.support.tensors import assert_close, every_dtype, every_half, on_hopper, randn

pytest.importorskip("triton")
from relight.ops import kernels
from relight.ops.kernels import gemm
from relight.ops.kernels.gemm import placement, table

TABLES = {False: table.PLAIN + table.UNALIGNED, True: table.GATED + table.UNALIGNED}  # by whether they are gated
TILES = sorted({(tile, gated) for gated, entries in TABLES.items() for *_, tile in entries if tile})
# Lines, depth, gated and bias: those of Llama 3.1 8B and 3.2 1B, and some of SmolLM2, Qwen2.5 and GPT-2.
MATRICES = [
    *((lines, depth, False, False) for lines, depth in [(6144, 4096), (4096, 4096), (4096, 14336), (128256, 4096)]),
    *((lines, depth, False, False) for lines, depth in [(3072, 2048), (2048, 2048), (2048, 8192), (128256, 2048)]),
    *((lines, depth, False, False) for lines, depth in [(576, 1536), (896, 4864), (3584, 18944), (50257, 768)]),
    *((lines, depth, True, False) for lines, depth in [(28672, 4096), (16384, 2048), (3072, 576)]),
    (4608, 3584, False, True),
    (9728, 896, True, True),
]


def operands(rows, lines, depth, dtype, biased):
    torch.manual_seed(0)
    weight = randn(lines, depth).mul_(depth**-0.5).to(dtype)
    return randn(rows, depth, dtype=dtype), weight, randn(lines, dtype=dtype) if biased else None


@every_half
@pytest.mark.parametrize(("tile", "gated"), TILES, ids=lambda x: "-".join(map(str, x)) if isinstance(x, tuple) else x)
def test_each_tile_where_it_overhangs_every_edge(dtype, tile, gated):
    arguments = *operands(tile.rows + 3, tile.lines + 16, tile.depth + 24, dtype, biased=gated), gated
    assert_close(gemm.multiply(*arguments, tile), reference.linear(*arguments), dtype)


def test_resident_programs_share_several_bands_of_tiles():
    tile = table.choose(1200, 272, 72, True, "dense")
    assert tile.kernel == "resident"
    rows = (placement.BAND.value + 1) * tile.rows + 48  # a whole band, and a short one whose last tile overhangs
    arguments = *operands(rows, 272, 72, torch.float16, biased=False), True
    assert table.choose(rows, 272, 72, True, "dense") == tile
    assert_close(kernels.linear(*arguments), reference.linear(*arguments), torch.float16)


@every_dtype
@pytest.mark.parametrize(("rows", "lines", "depth"), [(1, 70, 96), (70, 72, 37), (300, 96, 64)])
@pytest.mark.parametrize("gated", [False, True])
def test_any_shape(dtype, rows, lines, depth, gated):
    arguments = *operands(rows, lines, depth, dtype, biased=True), gated
    assert_close(kernels.linear(*arguments), reference.linear(*arguments), dtype)


def test_the_rehearsal_reaches_every_entry_of_the_table():
    entries = TABLES[False] + TABLES[True] + table.FLOATS + table.BLOCKS + table.INTEGERS + table.ROUTED
    bounds = {rows for rows, *_ in entries} - {table.ANY} | {table.MAX_WIDENED_ROWS}
    assert bounds <= set(GEMM_ROWS)
    assert max(bounds) < max(GEMM_ROWS)


@pytest.mark.gpu
@on_hopper
@every_half
@pytest.mark.parametrize(("lines", "depth", "gated", "biased"), MATRICES)
def test_a_row_gets_the_same_bits_among_any_number_of_rows(dtype, lines, depth, gated, biased):
    counts = range(1, 257) if lines > 50_000 else [*range(1, 1100), *range(1100, 8192, 97), 8192]
    x, *rest = *operands(counts[-1], lines, depth, dtype, biased), gated
    alone = torch.cat([kernels.linear(part, *rest) for part in x.split(16)])
    differs = torch.stack([(kernels.linear(x[-count:], *rest) != alone[-count:]).any() for count in counts])
    assert [count for count, wrong in zip(counts, differs.tolist(), strict=True) if wrong] == []
