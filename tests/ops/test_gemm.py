"""The dense GEMMs against their reference, and against each other bit for bit."""

from unittest import mock

import pytest
import torch

from relight.models.warm_up import GEMM_ROWS, row_counts
from relight.ops import reference
from tests.support.matrices import random_weight
from tests.support.tensors import assert_close, every_dtype, every_half, on_hopper, randn

pytest.importorskip("triton")
from relight.ops import kernels
from relight.ops.kernels import device, gemm
from relight.ops.kernels.gemm import table, tile_scheduler, tuned

TABLES = {False: table.PLAIN + table.UNALIGNED, True: table.GATED + table.UNALIGNED}  # by whether they are gated
TILES = sorted({(tile, gated) for gated, entries in TABLES.items() for *_, tile in entries if tile})
MEASURED = tuned.read(tuned.FOLDER / "sm_90.json")
# N, K, gated and bias of the linear layers of Llama 3.1 8B and 3.2 1B, and some of SmolLM2, Qwen2.5 and GPT-2.
LAYERS = [
    *((n, k, False, False) for n, k in [(6144, 4096), (4096, 4096), (4096, 14336), (128256, 4096)]),
    *((n, k, False, False) for n, k in [(3072, 2048), (2048, 2048), (2048, 8192), (128256, 2048)]),
    *((n, k, False, False) for n, k in [(576, 1536), (896, 4864), (3584, 18944), (50257, 768)]),
    *((n, k, True, False) for n, k in [(28672, 4096), (16384, 2048), (3072, 576)]),
    (4608, 3584, False, True),
    (9728, 896, True, True),
]


def operands(m, n, k, dtype, biased):
    torch.manual_seed(0)
    weight = randn(n, k).mul_(k**-0.5).to(dtype)
    return randn(m, k, dtype=dtype), weight, randn(n, dtype=dtype) if biased else None


@every_half
@pytest.mark.parametrize(("tile", "gated"), TILES, ids=lambda x: "-".join(map(str, x)) if isinstance(x, tuple) else x)
def test_each_tile_where_it_overhangs_every_edge(dtype, tile, gated):
    arguments = *operands(tile.block_m + 3, tile.block_n + 16, tile.block_k + 24, dtype, biased=gated), gated
    assert_close(gemm.run_gemm(*arguments, tile), reference.linear(*arguments), dtype)


def test_persistent_programs_share_several_groups_of_tiles():
    tile = table.choose(1200, 272, 72, True, "dense")
    assert tile.kernel == "persistent"
    # The rows make a whole group of tiles, and a short group whose last tile overhangs.
    m = (tile_scheduler.GROUP_M.value + 1) * tile.block_m + 48
    arguments = *operands(m, 272, 72, torch.float16, biased=False), True
    assert table.choose(m, 272, 72, True, "dense") == tile
    assert_close(kernels.linear(*arguments), reference.linear(*arguments), torch.float16)


@every_dtype
@pytest.mark.parametrize(("m", "n", "k"), [(1, 70, 96), (70, 72, 37), (300, 96, 64)])
@pytest.mark.parametrize("gated", [False, True])
def test_any_shape(dtype, m, n, k, gated):
    arguments = *operands(m, n, k, dtype, biased=True), gated
    assert_close(kernels.linear(*arguments), reference.linear(*arguments), dtype)


@every_half
@pytest.mark.parametrize("m", [1, 17, 129, 1025])
@pytest.mark.parametrize("gated", [False, True])
def test_a_narrow_weight(dtype, m, gated):
    """K has nine panels, of which the last is short."""
    assert table.is_narrow(34, 1032)
    arguments = *operands(m, 34, 1032, dtype, biased=True), gated
    assert_close(kernels.linear(*arguments), reference.linear(*arguments), dtype)


def test_the_warm_up_reaches_every_entry_of_the_table():
    quantized = table.FP8_PER_CHANNEL + table.FP8_BLOCKWISE + table.INT_QUANTIZED + table.FP8_EXPERTS
    entries = TABLES[False] + TABLES[True] + table.NARROW + quantized
    bounds = {max_m for max_m, *_ in entries} - {table.ANY} | {table.MAX_PACKED_M}
    assert bounds <= set(GEMM_ROWS)
    assert max(bounds) < max(GEMM_ROWS)


def test_no_gemm_has_two_measured_tiles():
    assert MEASURED
    for entry in MEASURED:
        assert [other for other in MEASURED if other.matrix == entry.matrix and other.covers(entry.min_m)] == [entry]


@pytest.mark.parametrize("max_tokens", [2048, 8192])
def test_the_warm_up_reaches_every_tile_of_a_measured_matrix(max_tokens, monkeypatch):
    """A measured tile can hide the one size at which the warm-up would have reached a rule's."""

    def choose(matrix, num_tokens):
        m, routing = num_tokens * {0: 1, 32: 4}.get(matrix.num_experts, 8), None  # the experts of each token
        if matrix.num_experts:
            routing = tile_scheduler.ExpertRouting(None, matrix.num_experts, m, 1, is_listed=num_tokens > 1)
        tile = gemm.choose_tile(
            torch.empty(m, matrix.k, dtype=torch.bfloat16, device="meta"), weight, matrix.gated, routing
        )
        return tile and tile._replace(launches_early=None)

    h100 = device.DeviceProperties(capability=90, num_sms=132, shared_memory_per_sm=228 * 1024)
    monkeypatch.setattr(device, "properties", lambda: h100)
    monkeypatch.setattr(tuned, "_own_entries", lambda: MEASURED)
    monkeypatch.setattr(tuned, "find", tuned.find.__wrapped__)
    for matrix in {entry.matrix for entry in MEASURED}:
        form = {"int": "int4", "fp8_blockwise": "fp8 blocks"}.get(matrix.form, matrix.form)
        weight = random_weight(form, max(matrix.num_experts, 1) * matrix.n, matrix.k, torch.bfloat16, "meta")
        reached = {choose(matrix, num_tokens) for num_tokens in row_counts(max_tokens)}
        assert {choose(matrix, num_tokens) for num_tokens in range(1, max_tokens + 1)} == reached, matrix


def test_a_measured_tile_serves_its_own_shape_and_rows_alone(tmp_path, monkeypatch):
    tile = table.Tile("streamed", 16, 32, 64, 4, 2, launches_early=False)
    tuned.write(tmp_path / "tiles.json", [tuned.Entry(tuned.Matrix("dense", 48, 72, False, 0), 2, 16, tile)])
    monkeypatch.setattr(tuned, "_own_entries", lambda: tuned.read(tmp_path / "tiles.json"))
    monkeypatch.setattr(tuned, "find", tuned.find.__wrapped__)
    with mock.patch.object(gemm, "run_gemm", wraps=gemm.run_gemm) as run_gemm:
        for m, n in (1, 48), (2, 48), (16, 48), (17, 48), (2, 40):
            arguments = *operands(m, n, 72, torch.float16, biased=False), False
            assert_close(kernels.linear(*arguments), reference.linear(*arguments), torch.float16)
    assert [call.args[4] == tile for call in run_gemm.call_args_list] == [False, True, True, False, False]


@pytest.mark.gpu
@on_hopper
@every_half
@pytest.mark.parametrize(("n", "k", "gated", "biased"), LAYERS)
def test_a_row_gets_the_same_bits_among_any_number_of_rows(dtype, n, k, gated, biased):
    counts = range(1, 257) if n > 50_000 else [*range(1, 1100), *range(1100, 8192, 97), 8192]
    x, *rest = *operands(counts[-1], n, k, dtype, biased), gated
    alone = torch.cat([kernels.linear(part, *rest) for part in x.split(16)])
    differs = torch.stack([(kernels.linear(x[-count:], *rest) != alone[-count:]).any() for count in counts])
    assert [count for count, wrong in zip(counts, differs.tolist(), strict=True) if wrong] == []
