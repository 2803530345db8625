"""Measures the candidates for `ops/kernels/gemm/table.py`: `python -m benchmarks.tiles llama-8b dense 1 64 256`.

A tile is timed within whole layers, since kernels overlap under programmatic dependent launch (PDL). For each M and
each weight shape, it prints the microseconds of a layer with the table's tile, and with the best ones in its place.
The tile "none" is cuBLAS, after dequantizing an integer weight. That is a yardstick there, and not batch invariant.

The form `portable` instead times a dense layer with all four GEMMs in cuBLAS, as GPUs without tables run it, and then
with all four in each tile that such GPUs could take. The first of those is the one in `PORTABLE`.
"""

import functools
import math
import sys
from collections.abc import Callable
from unittest import mock

import numpy as np
import torch
import triton

from benchmarks.local import start
from benchmarks.timing import Stopwatch
from relight.bench.workloads import SHAPES
from relight.models.base import AttentionInput, ModelInput
from relight.ops import kernels
from relight.ops.kernels.gemm import table
from relight.ops.kernels.gemm.table import Tile
from relight.ops.layout import AttentionMetadata, KVCache

LAYERS, CONTEXT = 6, 256
QUANTIZATIONS = {"int": "gptq", "fp8": "fp8"}  # For the other forms, the shape's own weights serve.
_DENSE = {
    *(tile for *_, tile in table.PLAIN + table.GATED),
    *(Tile("streamed", 16, *tile) for tile in [(32, 256, 4, 4), (64, 128, 4, 3), (64, 256, 4, 4)]),
    *(Tile("streamed", 32, *tile) for tile in [(32, 256, 4, 6), (64, 256, 4, 4)]),
    *(Tile("tma", 64, *tile) for tile in [(32, 128, 4, 8), (128, 64, 4, 8), (256, 64, 4, 5)]),
    *(Tile("tma", 128, *tile) for tile in [(64, 64, 4, 4), (64, 64, 4, 8), (128, 64, 4, 6), (128, 64, 8, 3)]),
    *(Tile("tma", 256, *tile) for tile in [(64, 64, 8, 5), (128, 64, 8, 4)]),
    Tile("persistent", 128, 256, 64, 8, 4),
}
_SMALL_M = (64, 128, 4, 3), (64, 128, 4, 6), (64, 128, 4, 9), (128, 128, 4, 6)
_MEDIUM_M = (64, 128, 4, 4), (128, 128, 4, 4), (128, 128, 8, 4)
_LARGE_M = (64, 128, 4, 3), (128, 128, 8, 3)
_BLOCKWISE = {
    Tile("streamed", 16, *tile)
    for tile in [(64, 128, 4, 4), (64, 128, 4, 8), (64, 256, 4, 3), (64, 256, 4, 5), (64, 256, 4, 9), (64, 512, 4, 4)]
}
CANDIDATES = {
    "fp8_blockwise": _BLOCKWISE,
    "fp8_experts": _BLOCKWISE,
    "dense": _DENSE,
    "fp8": {tile._replace(block_k=2 * tile.block_k) for tile in _DENSE if tile},
    "int": {
        None,
        *(Tile("streamed", 16, *tile, split_k) for tile in _SMALL_M for split_k in (False, True)),
        *(Tile("streamed", m, *tile, split_k) for m in (16, 32, 64) for tile in _MEDIUM_M for split_k in (False, True)),
        *(Tile("streamed", 128, *tile, split_k) for tile in _LARGE_M for split_k in (False, True)),
        *(Tile("tma", 128, *tile) for tile in [(64, 64, 4, 6), (128, 64, 8, 5), (256, 64, 8, 4)]),
        *(Tile("persistent", 128, *tile) for tile in [(128, 128, 8, 3), (256, 64, 8, 3)]),
    },
    "portable": {  # each fits the shared memory of an L40
        *(Tile("streamed", 16, *tile) for tile in [(32, 256, 4, 4), (64, 128, 4, 5)]),
        Tile("streamed", 32, 64, 128, 4, 4),
        Tile("streamed", 64, 64, 128, 4, 4),
        *(Tile("streamed", 128, *tile) for tile in [(128, 64, 4, 4), (256, 64, 8, 3)]),
        Tile("streamed", 256, 128, 64, 8, 3),
    },
}
MAX_STREAMED_INT_M = 512  # beyond it, dequantizing in registers is not worth a trial
Matrix = tuple[int, int, bool]  # N, K and whether it is gated
LayerTimer = Callable[[dict[Matrix, Tile | None]], float]  # the microseconds of a layer in which these tiles are forced


def made_up_step(caches: list[KVCache], heads: int, rows: int) -> ModelInput:
    """Decodes that all read the first blocks, so that attention adds little."""
    zeros = torch.zeros(rows, dtype=torch.int32, device="cuda")
    lengths = np.full(rows, CONTEXT // 4 if rows > 16 else CONTEXT)
    plan = kernels.plan_attention(np.zeros(rows, int), np.ones(rows, int), lengths, heads, caches[0])
    blocks = torch.arange(CONTEXT, dtype=torch.int32, device="cuda")[None]
    metadata = AttentionMetadata(blocks, torch.from_numpy(plan).cuda(), rows)
    attention = {layer: AttentionInput(cache, zeros, metadata) for layer, cache in enumerate(caches)}
    return ModelInput(tokens=zeros.clone().random_(10_000), positions=zeros, attention=attention)


def candidates(form: str, rows: int) -> list[Tile | None]:
    """List the candidates whose height suits this many rows."""
    heights = range(min(rows, 256) // 4, max(2 * rows, 17))
    tiles = [tile for tile in CANDIDATES[form] if not tile or tile.block_m in heights]
    if form == "int" and rows > MAX_STREAMED_INT_M:
        return [tile for tile in tiles if not tile or tile.kernel != "streamed"]
    return tiles


def name(tile: Tile | None) -> str:
    return "-".join(map(str, tile or ["none"]))


def print_best_tiles(time: LayerTimer, form: str, m: int, matrix: Matrix) -> None:
    shipped = table.choose(m, *matrix, form)
    times = {tile: time({matrix: tile}) for tile in {*candidates(form, m), shipped}}
    best = [shipped, *sorted(times, key=times.__getitem__)[:5]]
    print(f"{m} x {matrix}:", *(f"{name(tile)} {times[tile]:.1f}" for tile in best), sep="  ", flush=True)


def print_cost_of_portable_tiles(time: LayerTimer, rows: int, matrices: list[Matrix]) -> None:
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = True  # the default, which allows split-K
    cublas = time(dict.fromkeys(matrices))
    tiles = [table.first_fit(table.PORTABLE, rows, 0), *candidates("portable", rows)]
    times = {tile: time(dict.fromkeys(matrices, tile)) for tile in tiles}
    costs = (f"{name(tile)} {each / cublas - 1:+.1%}" for tile, each in times.items())
    print(f"{rows}: cuBLAS {cublas:.1f}", *costs, sep="  ", flush=True)


@torch.inference_mode()
def main(shape: str, form: str, *row_counts: str) -> None:
    stopwatch, shipped = Stopwatch(), table.choose
    options = {"kv_cache_tokens": CONTEXT, "enforce_eager": True, "quantization": QUANTIZATIONS.get(form)}
    # A hybrid model's recurrent layers have matrices much like those of its attention.
    config = {"num_hidden_layers": LAYERS} | {key: 1 for key in SHAPES[shape] if key == "full_attention_interval"}
    runner = start(shape, config, **options).runner
    model, store = runner.model, runner.shard.store
    store.buffer.normal_()
    caches = list(map(store.layer_cache, store.layout.places.values()))
    forced_form = "dense" if form == "portable" else form

    def list_gemms(batch: ModelInput) -> dict[Matrix, int]:
        """Return the M of each GEMM of this form. For experts, that is their average number of rows."""
        with mock.patch.object(table, "choose", wraps=shipped) as choose:
            model(batch)
        return {call.args[1:4]: call.args[0] for call in choose.call_args_list if call.args[4] == forced_form}

    def time(batch: ModelInput, forced: dict[Matrix, Tile | None]) -> float:
        def choose(m: int, n: int, k: int, gated: bool, kind: table.Form) -> Tile | None:
            is_forced = (n, k, gated) in forced and kind == forced_form
            return forced[n, k, gated] if is_forced else shipped(m, n, k, gated, kind)

        warm_seconds = 0.2 if len(batch.tokens) > 512 else 0
        try:
            with mock.patch.object(table, "choose", choose):
                return stopwatch.microseconds(lambda: model(batch), warm_seconds) / LAYERS
        except triton.OutOfResources:
            return math.inf

    for rows in map(int, row_counts):
        batch = made_up_step(caches, model.spec.num_heads, rows)
        time_layer, gemms = functools.partial(time, batch), list_gemms(batch)
        if form == "portable":
            print_cost_of_portable_tiles(time_layer, rows, list(gemms))
        else:
            for matrix, m in gemms.items():
                print_best_tiles(time_layer, form, m, matrix)


if __name__ == "__main__":
    main(*sys.argv[1:])
