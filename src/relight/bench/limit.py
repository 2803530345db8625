"""The limit: the least time that a workload can take on a device, from the bytes read and the operations done."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from relight.bench.workloads import Workload
from relight.core.messages import Ready
from relight.core.model import ModelSpec, Recurrent
from relight.core.shard import Shard


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    flops: float


# Sustained rates, by device and type. A short measurement overstates a card's matrix rate, which drops as it heats.
KNOWN = {("NVIDIA H100 80GB HBM3", "bfloat16"): Ceilings(3.20e12, 694e12)}
FP8_SPEEDUP = 2  # of the matrix rate, over 16 bits
DELTA_RULE_OPERATIONS = 6  # for each token and entry of a state: its key reads it, it is updated, its query reads it


def limit_seconds(spec: ModelSpec, engine: Ready, workload: Workload, ceilings: Ceilings) -> float:
    """Return the time of prefill at the matrix rate, plus that of decode at the memory's.

    All requests decode together. Tokens that several sequences share are computed once, and read once in each step.
    Each sequence reads its recurrent state in every step, and need not write it.
    """
    lengths, shared = workload.lengths(), workload.shared_len
    itemsize: int = getattr(torch, engine.dtype).itemsize
    head = spec.vocab_size * spec.hidden_size
    outside = head * (1 if spec.tied_head else 2)
    layers = engine.num_active_parameters - outside  # the least that a step reads: its tokens may share their experts
    per_pair = sum(2 * layer.num_heads * layer.head_dim for layer, _ in spec.paged_layers)  # half of them are masked
    states = [layer.cache for layer in spec.layers if isinstance(layer.cache, Recurrent)]
    state_entries = sum(state.kv_heads * state.values_per_key * state.value_dim * state.head_dim for state in states)
    per_token = 2 * layers / (FP8_SPEEDUP if engine.fp8_activations else 1) + DELTA_RULE_OPERATIONS * state_entries
    operations = sum(per_token * prompt + per_pair * prompt**2 for prompt, _ in lengths)
    operations -= (len(lengths) - 1) * (per_token * shared + per_pair * shared**2)
    steps = max(output for _, output in lengths) - 1  # prefill makes the first token
    cached_tokens = steps * shared + sum(
        (output - 1) * (prompt - shared + workload.samples * output / 2) for prompt, output in lengths
    )
    if engine.device != "cpu":
        per_weight = (engine.weight_bytes - outside * itemsize) / (engine.num_parameters - outside)
        weights = layers * per_weight + head * itemsize
    else:  # quantized weights are dense there, and those stored in 16 bits stay so, whatever it computes in
        narrow = spec.stored_dtype in ("bfloat16", "float16") and not engine.quantization
        weights = (layers + head) * (2 if narrow else itemsize)
    read = steps * weights + cached_tokens * Shard(spec).kv_bytes_per_token(getattr(torch, engine.cache_dtype).itemsize)
    decodes = workload.samples * sum(output - 1 for _, output in lengths)
    read += decodes * Shard(spec).state_bytes(itemsize)
    return operations / ceilings.flops + read / ceilings.bytes_per_second


def find_ceilings(engine: Ready) -> Ceilings:
    """From the table, or else measured now. The engine must be closed, to leave the device to this."""
    if known := KNOWN.get((engine.device_name, engine.dtype)):
        return known
    side = 8192 if engine.device == "cuda" else 1024
    matrix = torch.randn(side, side, device=engine.device).to(getattr(torch, engine.dtype))
    gibibyte = torch.ones(2**28, device=engine.device)
    return Ceilings(
        gibibyte.nbytes / _best_time(gibibyte.sum), 2 * side**3 / _best_time(lambda: (matrix @ matrix)[0, 0])
    )


def _best_time(work: Callable[[], torch.Tensor]) -> float:
    times = []
    for _ in range(8):
        began = time.perf_counter()
        work().item()
        times.append(time.perf_counter() - began)
    return min(times)
