"""Measures the best GEMM tiles for a model on this card, and adds them to the card's table in `ops/kernels/gemm/tiles`.

    python -m benchmarks.tiles qwen3.6-35b-a3b                         # for one decode
    python -m benchmarks.tiles ./my-model --tokens 64 256 8192 --forms fp8_blockwise

The model is a shape, or a folder with a config.json. A few of its layers run with random weights. Each candidate is
timed within a whole step, since kernels overlap under programmatic dependent launch (PDL), and the matrices are tuned
one after another. Where outputs are batch invariant, it fails if a chosen tile changes a bit of the step's output.

`--portable` writes nothing. It times dense layers in cuBLAS, and in each tile that an A100 or an L40 could take.
"""

import argparse
import gc
import json
import math
import random
import sys
import typing
from pathlib import Path
from unittest import mock

import torch
import triton
from torch import Tensor

from benchmarks.local import describe, start
from benchmarks.timing import Stopwatch
from relight.bench.workloads import SHAPES, random_ids
from relight.core.record import Record, Sampling
from relight.engine.loop import Engine
from relight.models.warm_up import GEMM_ROWS
from relight.ops.kernels import device
from relight.ops.kernels.gemm import choice, table, tuned
from relight.ops.kernels.gemm.table import Tile
from relight.ops.kernels.gemm.tuned import Entry, Matrix

FORMS = typing.get_args(table.Form)
LAYERS, VOCAB_SIZE = 6, 32768  # so many layers have every kind of the published patterns
CONTEXT, MAX_DECODES = 256, 256  # a larger step is a prefill
MAX_MODEL_LEN = GEMM_ROWS[-1] + 1
SEQUENCE_BYTES = 48 * 2**20  # in the cache, with room for recurrent states
MIN_GAIN = 0.003  # of a step's time; less is noise
# For up to 16 rows, as (block_n, block_k, warps, stages).
FOR_FEW_ROWS = {
    "dense": [(32, 256, 4, 5), (32, 256, 4, 8), (64, 128, 4, 3), (64, 128, 4, 5), (64, 256, 4, 3), (64, 256, 4, 5)],
    "fp8": [(64, 128, 4, 6), (64, 256, 4, 3), (64, 256, 4, 5), (64, 256, 4, 9), (64, 512, 4, 4), (128, 128, 4, 3)],
    "int": [(64, 128, 4, 3), (64, 128, 4, 4), (64, 128, 4, 6), (128, 128, 4, 3)],
}
FOR_MANY_ROWS = {
    "dense": [(64, 128, 4, 4), (128, 64, 4, 4), (256, 64, 8, 3)],
    "fp8": [(64, 128, 4, 4), (64, 256, 4, 3), (64, 256, 4, 6), (128, 128, 4, 3)],
    "int": [(64, 128, 4, 4), (128, 128, 4, 3), (128, 128, 8, 3)],
}
TMA_TILES = [  # for dense weights, as (block_m, block_n, block_k, warps, stages)
    *((64, 64, 128, 4, 6), (64, 128, 128, 4, 4), (128, 64, 128, 4, 4), (128, 64, 64, 4, 8), (128, 128, 64, 4, 3)),
    *((128, 128, 64, 4, 6), (128, 256, 64, 8, 4), (256, 128, 64, 8, 4)),
]
GEMV_SIZES = [(0.25, 4), (0.5, 4), (1, 4), (1, 8), (2, 8)]  # as (times the usual `block_n`, warps)
SPECIALIZED_STAGES = {16: 6, 32: 5, 64: 5, 128: 4}  # by `block_m`: as many as fit
PORTABLE = [  # each fits the shared memory of an L40
    *(Tile("streamed", 16, *tile) for tile in [(32, 256, 4, 4), (64, 128, 4, 5)]),
    *(Tile("streamed", block_m, 64, 128, 4, 4) for block_m in (32, 64)),
    *(Tile("streamed", 128, *tile) for tile in [(128, 64, 4, 4), (256, 64, 8, 3)]),
    Tile("streamed", 256, 128, 64, 8, 3),
]


def candidates(matrix: Matrix, m: int, is_one_token: bool) -> list[Tile]:
    """List the tiles whose height suits the rows that each expert has, or all rows."""
    rows, kind = (
        m / max(matrix.num_experts, 1),
        {"fp8_blockwise": "fp8", "w8a16": "dense"}.get(matrix.form, matrix.form),
    )
    heights = [each for each in (16, 32, 64, 128) if min(rows, 256) / 4 <= each <= max(2 * rows, 16)]
    sizes = (FOR_FEW_ROWS if m <= 16 else FOR_MANY_ROWS)[kind]
    tiles = [Tile("streamed", height, *each) for height in heights for each in sizes]
    if matrix.form == "dense" and not matrix.num_experts and m > 32 and device.properties().capability >= 90:
        tiles += [Tile("tma", *each) for each in TMA_TILES if each[0] <= 2 * m]
    if matrix.form == "int" and not matrix.num_experts:
        tiles += [tile._replace(split_k=True) for tile in tiles if m <= 128]
    if m <= 16:
        tiles = [tile._replace(launches_early=early) for tile in tiles for early in (False, True)]
    if matrix.form == "fp8_blockwise" and is_one_token and (usual := table.gemv_tile(m * matrix.n, matrix.k)):
        tiles += [usual._replace(block_n=int(usual.block_n * times), num_warps=warps) for times, warps in GEMV_SIZES]
    if matrix.form == "fp8_blockwise" and device.runs_gluon() and rows >= (4 if matrix.num_experts else 128):
        tiles += [Tile("specialized", height, 256, 128, 8, SPECIALIZED_STAGES[height]) for height in heights]
    return tiles


class Step:
    """One step of an engine, which can be run again with other tiles."""

    def __init__(self, engine: Engine, num_tokens: int) -> None:
        self._model, self.num_tokens = engine.runner.model, num_tokens
        rng, is_decode = random.Random(num_tokens), num_tokens <= MAX_DECODES
        lengths = [CONTEXT + 1] * num_tokens if is_decode else [num_tokens]
        for number, length in enumerate(lengths):
            sampling = Sampling(max_tokens=64 if is_decode else 1, temperature=1.0)
            prompt = random_ids(rng, length, VOCAB_SIZE)
            engine.scheduler.submit(Record(id=number, prompt=prompt, sampling=sampling, seed=number))
        with mock.patch.object(self._model, "forward", wraps=self._model.forward) as forward:
            while not (forward.called and len(forward.call_args.args[0].tokens) == num_tokens):
                assert engine.busy, f"no step had {num_tokens} tokens"
                engine.advance()
        self._input = forward.call_args.args[0]
        for number in range(len(lengths)):
            engine.scheduler.abort(number)
        while engine.busy:
            engine.advance()
        with mock.patch.object(tuned, "find", wraps=tuned.find) as find:
            self._model(self._input)
        # Each matrix's M. The last layer of a prefill has fewer rows.
        self.rows = {Matrix(*matrix): m for m, *matrix in sorted(call.args for call in find.call_args_list)}

    def run(self, tiles: dict[Matrix, Tile | None]) -> Tensor:
        """Run the step with these tiles, where None leaves the choice to the rules."""

        def find(m: int, *matrix: object) -> Tile | None:
            return tiles.get(matrix) if m == self.rows[matrix] else None

        with mock.patch.object(tuned, "find", find):
            return self._model(self._input).hidden_states

    def microseconds(self, tiles: dict[Matrix, Tile | None], stopwatch: Stopwatch) -> float:
        try:
            return stopwatch.microseconds(lambda: self.run(tiles), runs=3 if self.num_tokens > 1024 else 9)
        except triton.OutOfResources:
            return math.inf


def tune(step: Step, matrices: list[Matrix], stopwatch: Stopwatch) -> dict[Matrix, Tile | None]:
    """Improve on the tiles that the step has now, one matrix at a time."""
    chosen = {matrix: tuned.find(m, *matrix) for matrix, m in step.rows.items()}
    expected, is_invariant = step.run({}), device.properties().capability == 90
    for matrix in matrices:
        times = {}
        for tile in dict.fromkeys([None, *candidates(matrix, step.rows[matrix], step.num_tokens == 1), chosen[matrix]]):
            times[tile] = step.microseconds(chosen | {matrix: tile}, stopwatch)
        best = min(times, key=times.__getitem__)
        if times[best] < (1 - MIN_GAIN) * times[chosen[matrix]]:
            if is_invariant and not torch.equal(step.run({matrix: best}), expected):
                sys.exit(f"{best} changes the output of {matrix}, so it must not be a candidate")
            chosen[matrix] = best
        figures = f"{times[None]:,.1f} µs by the rules, and {times[chosen[matrix]]:,.1f}"
        print(f"  {tuple(matrix)}: {figures} with {chosen[matrix] and tuple(chosen[matrix])}", flush=True)
    return chosen


def with_tile(entries: list[Entry], matrix: Matrix, m: int, num_tokens: int, tile: Tile | None) -> list[Entry]:
    """Put a tile in place of any entry for the same GEMM. It serves down to the next smaller step of the warm-up."""
    rows_per_token, smaller = m // num_tokens, max((rows for rows in GEMM_ROWS if rows < num_tokens), default=0)
    max_m = None if num_tokens == GEMM_ROWS[-1] else m
    if not matrix.num_experts and m <= 16:  # One tile holds them all, and so takes the same time for any number.
        smaller, max_m = 0, 16
        if matrix.form == "fp8_blockwise":  # except for one token, which has a kernel of its own
            smaller, max_m = (0, 1) if m == 1 else (1, 16)
    kept = [entry for entry in entries if not (entry.matrix == matrix and entry.covers(m))]
    return [*kept, Entry(matrix, smaller * rows_per_token + 1, max_m, tile)] if tile else kept


def print_cost_of_portable_tiles(step: Step, stopwatch: Stopwatch) -> None:
    with mock.patch.object(choice, "has_tables", return_value=False):
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = True  # the default, which allows split-K
        cublas = step.microseconds({}, stopwatch)
    print(f"  cuBLAS: {cublas:,.1f} µs")
    for tile in PORTABLE:
        print(f"  {tuple(tile)}: {step.microseconds(dict.fromkeys(step.rows, tile), stopwatch) / cublas - 1:+.1%}")


def few_layers(whole: dict) -> dict:
    """Cut a config down, and give it room for the largest step. A server fills such a step with several prompts."""
    text = whole.get("text_config", whole) | {"num_hidden_layers": LAYERS, "vocab_size": VOCAB_SIZE}
    text |= {key: text[key][:LAYERS] for key in text.keys() & {"layer_types"}}
    if describe(whole).max_positions < MAX_MODEL_LEN:
        text["max_position_embeddings"] = MAX_MODEL_LEN
    return whole | {"text_config": text} if "text_config" in whole else text


def start_few_layers(model: str, quantization: str | None, num_decodes: int) -> Engine:
    config = few_layers(SHAPES.get(model) or json.loads(Path(model, "config.json").read_bytes()))
    options = {"max_model_len": MAX_MODEL_LEN, "swap_space": 0, "enforce_eager": True}
    cache_bytes = 2**30 + num_decodes * SEQUENCE_BYTES
    return start(model, config, quantization=quantization, kv_cache_memory_bytes=cache_bytes, **options)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--tokens", type=int, nargs="+", choices=GEMM_ROWS, default=[1], help="The sizes of the steps.")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS, help="Tune only such weights.")
    parser.add_argument("--quantization", choices=["fp8", "gptq"], help="Quantize a dense model.")
    parser.add_argument("--output", type=Path, metavar="FILE", help="Default: the card's table.")
    parser.add_argument("--portable", action="store_true")
    arguments, stopwatch = parser.parse_args(), Stopwatch()
    entries = tuned.read(tuned.own_file())
    for model in arguments.models:
        engine = start_few_layers(model, arguments.quantization, min(max(arguments.tokens), MAX_DECODES))
        for num_tokens in arguments.tokens:
            print(f"{model}, {LAYERS} layers, {num_tokens} tokens, on {torch.cuda.get_device_name()}")
            step = Step(engine, num_tokens)
            if arguments.portable:
                print_cost_of_portable_tiles(step, stopwatch)
                continue
            matrices = [each for each in step.rows if each.form in arguments.forms]
            matrices = [each for each in matrices if not table.is_narrow(each.n, each.k)]
            chosen = tune(step, matrices, stopwatch)
            for matrix in matrices:
                entries = with_tile(entries, matrix, step.rows[matrix], num_tokens, chosen[matrix])
            tuned.write(arguments.output or tuned.own_file(), entries)
        del engine, step
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
