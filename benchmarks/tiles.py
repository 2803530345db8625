"""Measures the candidates for `ops/kernels/gemm/table.py`: `python -m benchmarks.tiles llama-8b dense 1 64 256`.

A tile is timed within whole layers, since kernels overlap under programmatic dependent launch (PDL). For each M and
each weight shape, it prints the microseconds of a layer with the table's tile, and with the best ones in its place.
"""

import math
import sys

import numpy as np
import torch
import triton

from benchmarks.local import start
from benchmarks.timing import Stopwatch
from relight.models.base import AttentionInput, ModelInput
from relight.models.layers.linear import Linear
from relight.ops import kernels
from relight.ops.kernels.gemm import table
from relight.ops.kernels.gemm.table import Tile
from relight.ops.layout import AttentionMetadata, KVCache

LAYERS, CONTEXT = 6, 256
QUANTIZATIONS = {"dense": None, "int": "gptq", "fp8": "fp8"}
_DENSE = {
    *(tile for *_, tile in table.PLAIN + table.GATED),
    *(Tile("streamed", 16, *tile) for tile in [(32, 256, 4, 4), (64, 128, 4, 3), (64, 256, 4, 4)]),
    *(Tile("streamed", 32, *tile) for tile in [(32, 256, 4, 6), (64, 256, 4, 4)]),
    *(Tile("tma", 64, *tile) for tile in [(32, 128, 4, 8), (128, 64, 4, 8), (256, 64, 4, 5)]),
    *(Tile("tma", 128, *tile) for tile in [(64, 64, 4, 4), (64, 64, 4, 8), (128, 64, 4, 6), (128, 64, 8, 3)]),
    *(Tile("tma", 256, *tile) for tile in [(64, 64, 8, 5), (128, 64, 8, 4)]),
    Tile("persistent", 128, 256, 64, 8, 4),
}
_SMALL_M = (32, 128, 2, 6), (64, 128, 4, 4), (64, 128, 4, 7), (128, 128, 4, 5)
_MEDIUM_M = (64, 128, 4, 4), (128, 128, 4, 4), (128, 128, 8, 4)
_LARGE_M = (64, 128, 4, 3), (128, 128, 8, 3)
CANDIDATES = {
    "dense": _DENSE,
    "fp8": {tile._replace(block_k=2 * tile.block_k) for tile in _DENSE if tile},
    "int": {
        None,
        *(Tile("streamed", 8, *tile, split_k) for tile in _SMALL_M for split_k in (1, 2, 4, 8)),
        *(Tile("streamed", m, *tile, split_k) for m in (16, 32, 64) for tile in _MEDIUM_M for split_k in (1, 2, 4, 8)),
        *(Tile("streamed", 128, *tile, split_k) for tile in _LARGE_M for split_k in (1, 2, 4)),
    },
}


def made_up_step(caches: list[KVCache], heads: int, rows: int) -> ModelInput:
    """Decodes that all read the first blocks, so that attention adds little."""
    zeros = torch.zeros(rows, dtype=torch.int32, device="cuda")
    lengths = np.full(rows, CONTEXT // 4 if rows > 16 else CONTEXT)
    plan = kernels.plan_attention(np.zeros(rows, int), np.ones(rows, int), lengths, heads, caches[0])
    blocks = torch.arange(CONTEXT, dtype=torch.int32, device="cuda")[None]
    metadata = AttentionMetadata(blocks, torch.from_numpy(plan).cuda(), rows)
    attention = {layer: AttentionInput(cache, zeros, metadata) for layer, cache in enumerate(caches)}
    return ModelInput(tokens=zeros.clone().random_(10_000), positions=zeros, attention=attention)


@torch.inference_mode()
def main(shape: str, form: str, *row_counts: str) -> None:
    stopwatch, shipped = Stopwatch(), table.choose
    options = {"kv_cache_tokens": CONTEXT, "enforce_eager": True, "quantization": QUANTIZATIONS[form]}
    runner = start(shape, {"num_hidden_layers": LAYERS}, **options).runner
    model, store = runner.model, runner.shard.store
    store.buffer.normal_()
    caches = list(map(store.layer_cache, store.layout.places.values()))
    linears = (each for each in model.modules() if isinstance(each, Linear) and each is not model.lm_head)
    matrices = dict.fromkeys((sum(each.stored_out_features), each.in_features, each.gated) for each in linears)

    def time(batch: ModelInput, matrix: tuple[int, int, bool], tile: Tile | None) -> float:
        table.choose = lambda rows, *other: tile if other == (*matrix, form) else shipped(rows, *other)
        try:
            model(batch)
        except triton.OutOfResources:
            return math.inf
        return stopwatch.microseconds(lambda: model(batch)) / LAYERS

    for rows in map(int, row_counts):
        batch = made_up_step(caches, model.spec.num_heads, rows)
        heights = range(min(rows, 256) // 4, max(2 * rows, 17))
        fitting = [tile for tile in CANDIDATES[form] if not tile or tile.block_m in heights]
        for matrix in matrices:
            times = {tile: time(batch, matrix, tile) for tile in {*fitting, shipped(rows, *matrix, form)}}
            best = [shipped(rows, *matrix, form), *sorted(times, key=times.__getitem__)[:5]]
            listed = (f"{'-'.join(map(str, tile or ['none']))} {times[tile]:.1f}" for tile in best)
            print(f"{rows} x {matrix}:", *listed, sep="  ", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
