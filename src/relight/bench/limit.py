"""The limit: the least time that a workload can take on a device, from the bytes read and the operations done."""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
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
    A layer reads no more than its window. Each sequence reads its recurrent state in every step, and need not write it.
    Tokens choose their experts at random, and a step reads each chosen one once.
    """
    lengths, shared = workload.lengths(), workload.shared_len
    itemsize: int = getattr(torch, engine.dtype).itemsize
    head = spec.vocab_size * spec.hidden_size
    outside = head * (1 if spec.tied_head else 2)
    layers = engine.num_active_parameters - outside  # that one token uses
    states = [layer.cache for layer in spec.layers if isinstance(layer.cache, Recurrent)]
    state_entries = sum(state.kv_heads * state.values_per_key * state.value_dim * state.head_dim for state in states)
    per_token = 2 * layers / (FP8_SPEEDUP if engine.fp8_activations else 1) + DELTA_RULE_OPERATIONS * state_entries
    operations = sum(per_token * prompt + _attention_operations(spec, prompt) for prompt, _ in lengths)
    operations -= (len(lengths) - 1) * (per_token * shared + _attention_operations(spec, shared))
    steps = max(output for _, output in lengths) - 1  # prefill makes the first token
    caches = Counter(cache for _, cache in spec.paged_layers)
    cached = sum(
        count * 2 * cache.kv_heads * cache.head_dim * _keys_read(workload, cache.window or math.inf)
        for cache, count in caches.items()
    )
    if engine.device != "cpu":
        weights = engine.active_bytes - (outside - head) * itemsize  # A step reads only a few rows of the embedding.
        experts = engine.expert_bytes
    else:  # quantized weights are dense there, and those stored in 16 bits stay so, whatever it computes in
        narrow = spec.stored_dtype in ("bfloat16", "float16") and not engine.quantization
        weights = (layers + head) * (2 if narrow else itemsize)
        experts = sum(3 * mlp.num_experts * mlp.expert_size for mlp in spec.mlps) * spec.hidden_size
        experts *= 2 if narrow else itemsize
    read: float = steps * weights + cached * getattr(torch, engine.cache_dtype).itemsize
    read += _further_experts_read(spec, workload) * experts
    decodes = workload.samples * sum(output - 1 for _, output in lengths)
    read += decodes * Shard(spec).state_bytes(itemsize)
    return operations / ceilings.flops + read / ceilings.bytes_per_second


def _further_experts_read(spec: ModelSpec, workload: Workload) -> float:
    """Count how often all decodes together read every expert, beyond what one token of each step reads."""
    chance = max((mlp.experts_per_token / mlp.num_experts for mlp in spec.mlps if mlp.num_experts), default=0)
    outputs = np.array([output for _, output in workload.lengths()])
    tokens = workload.samples * (outputs[:, None] > np.arange(1, outputs.max())).sum(0)  # by step
    return float((1 - (1 - chance) ** tokens - chance).sum())


def _attention_operations(spec: ModelSpec, length: int) -> int:
    """Count the operations of a prompt's attention: four for each feature of each pair of a query and a visible key."""
    return sum(
        2 * layer.num_heads * layer.head_dim * (length**2 - max(length - (cache.window or length), 0) ** 2)
        for layer, cache in spec.paged_layers
    )


def _keys_read(workload: Workload, window: float) -> float:
    """Count the tokens whose keys one layer reads in all of a workload's decodes."""
    lengths, shared = workload.lengths(), workload.shared_len
    generated = np.arange(1, max(output for _, output in lengths))  # by step
    in_prompt = np.maximum(window - generated, 0)  # what is left of the window for the prompt
    total = np.clip(in_prompt - (min(lengths)[0] - shared), 0, shared).sum()
    for prompt, output in lengths:
        own = workload.samples * np.minimum(generated, window) + np.minimum(prompt - shared, in_prompt)
        total += own[: output - 1].sum()
    return float(total)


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
