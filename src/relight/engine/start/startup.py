"""Brings an engine up: weights, memory plan, cache, warm-up."""

import dataclasses
import math

import torch
from torch import Tensor

from relight.core.errors import StartupError
from relight.core.messages import Ready
from relight.core.model import ModelSpec, length_limit
from relight.core.options import EngineOptions
from relight.engine.loop import Engine
from relight.engine.run.graphs import graph_sizes
from relight.engine.run.runner import Runner
from relight.engine.schedule.scheduler import Scheduler
from relight.engine.start import memory
from relight.engine.start.device import Platform
from relight.engine.start.rehearsal import rehearse_small_steps, rehearse_worst_step
from relight.models import weights
from relight.models.layers import CausalLM
from relight.ops import reference

SMALLEST_PLANNED_STEP = 256  # tokens; the plan does not lower the step's size below this


def start_engine(
    options: EngineOptions, spec: ModelSpec, platform: Platform, notices: list[str]
) -> tuple[Engine, Ready]:
    model, num_parameters = _load_model(options, spec, platform)
    block_size, on_gpu = platform.block_size, platform.device.type == "cuda"
    block_bytes = block_size * spec.kv_bytes_per_token(platform.dtype.itemsize)
    if on_gpu:
        platform, room = _plan_gpu(options, spec, platform, model, notices)
    else:
        one_sequence = math.ceil(length_limit(spec, options.max_model_len) / block_size) * block_bytes
        room = memory.cpu_room(memory.free_memory(platform.device), one_sequence, one_sequence * platform.max_num_seqs)
    num_blocks = memory.plan_blocks(options, room, block_size, block_bytes, spec.num_kv_heads)
    max_model_len = length_limit(spec, options.max_model_len, num_blocks * block_size)
    if max_model_len < length_limit(spec, options.max_model_len):
        notices.append(f"max_model_len is lowered from {spec.max_positions} to {max_model_len}, the KV cache's size")

    cache = _allocate_cache(spec, platform, num_blocks)
    sequences, tokens = min(platform.max_num_seqs, platform.max_num_batched_tokens), platform.max_num_batched_tokens
    runner = Runner(model, platform.ops, cache, max_num_seqs=sequences, max_model_len=max_model_len)
    sizes = graph_sizes(sequences) if platform.graphs else []
    if on_gpu:
        rehearse_small_steps(runner, sequences=sequences)
    if sizes:
        runner.capture_graphs(sizes)

    scheduler = Scheduler(
        num_blocks=num_blocks, block_size=block_size, max_num_seqs=sequences, max_num_batched_tokens=tokens
    )
    ready = Ready(
        device=platform.device.type,
        device_name=platform.name,
        dtype=str(platform.dtype).removeprefix("torch."),
        max_model_len=max_model_len,
        max_num_seqs=sequences,
        max_num_batched_tokens=tokens,
        block_size=block_size,
        cache_tokens=num_blocks * block_size,
        num_parameters=num_parameters,
        num_graphs=len(sizes),
        notices=notices,
    )
    return Engine(scheduler, runner, platform.steps_in_flight), ready


def _load_model(options: EngineOptions, spec: ModelSpec, platform: Platform) -> tuple[CausalLM, int]:
    model = weights.build(spec, platform.ops)
    num_parameters = sum(parameter.numel() for parameter in model.parameters())
    needed, free = num_parameters * platform.dtype.itemsize, memory.free_memory(platform.device)
    if needed > free:
        raise StartupError(
            f"the weights need {memory.gib(needed)} in {platform.dtype}, and {memory.gib(free)} is free "
            f"on the {platform.device.type} device"
        )
    weights.attach(model, weights.allocate(model, platform.device, platform.dtype))
    if options.load_format == "dummy":
        weights.fill_randomly(model, options.seed)
    else:
        weights.fill_from_checkpoint(model, spec)
    if platform.device.type == "cpu":
        weights.pack_for_cpu(model)
    return model, num_parameters


def _allocate_cache(spec: ModelSpec, platform: Platform, num_blocks: int) -> Tensor:
    shape = spec.num_layers, 2, num_blocks + 1, spec.num_kv_heads, platform.block_size, spec.head_dim
    return torch.empty(shape, device=platform.device, dtype=platform.dtype)


def _plan_gpu(
    options: EngineOptions, spec: ModelSpec, platform: Platform, model: CausalLM, notices: list[str]
) -> tuple[Platform, memory.Room]:
    """Run the worst step to see what it takes, and halve the step until it leaves the cache at least as much."""
    torch.cuda.empty_cache()
    weight_bytes, asked = torch.cuda.memory_reserved(), platform.max_num_batched_tokens
    while True:
        last_try = platform.max_num_batched_tokens <= SMALLEST_PLANNED_STEP
        torch.cuda.reset_peak_memory_stats()
        try:
            _rehearse(options, spec, platform, model)
            fits = True
        except torch.OutOfMemoryError:
            if last_try:
                raise
            fits = False
        step = torch.cuda.max_memory_reserved() - weight_bytes
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        held = torch.cuda.memory_reserved()
        room = memory.gpu_room(options, total=total, free=free, held=held, weights=weight_bytes, worst_step=step)
        if last_try or (fits and room.available >= step):
            break
        platform = dataclasses.replace(platform, max_num_batched_tokens=platform.max_num_batched_tokens // 2)
    if platform.max_num_batched_tokens < asked:
        notices.append(
            f"max_num_batched_tokens is lowered from {asked} to {platform.max_num_batched_tokens}, to leave "
            "memory for the KV cache"
        )
    if platform.ops is reference:  # its attention gathers keys, which the rehearsal's short sequences do not show
        room = dataclasses.replace(room, preferred=room.preferred * 3 // 4)
    return platform, room


def _rehearse(options: EngineOptions, spec: ModelSpec, platform: Platform, model: CausalLM) -> None:
    limit, tokens = length_limit(spec, options.max_model_len), platform.max_num_batched_tokens
    sequences = min(platform.max_num_seqs, tokens)
    runner = Runner(
        model, platform.ops, _allocate_cache(spec, platform, 0), max_num_seqs=sequences, max_model_len=limit
    )
    logprobs = spec.vocab_size if options.max_logprobs < 0 else min(options.max_logprobs, spec.vocab_size)
    rehearse_worst_step(runner, tokens=tokens, sequences=sequences, max_model_len=limit, logprobs=logprobs)
