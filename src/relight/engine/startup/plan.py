"""Settles an engine's sizes, once its weights are loaded. Each rank measures itself, and the least room counts."""

import dataclasses
import math

import torch

from relight.core.errors import ShortageError, StartupError
from relight.core.messages import Plan
from relight.core.model import ModelSpec, length_limit
from relight.core.options import EngineOptions
from relight.engine.runner.forward import Forward
from relight.engine.runner.runner import Runner
from relight.engine.runner.tables import Tables
from relight.engine.startup import memory
from relight.engine.startup.device import Platform
from relight.engine.startup.warm_up import profile_forward, profile_run
from relight.models.base import CausalLM
from relight.models.weights import materialize
from relight.ops import reference

SMALLEST_PLANNED_STEP = 256  # tokens; the plan does not lower the step's size below this


def blank_caches(models: list[CausalLM], platform: Platform, num_blocks: int) -> list[torch.Tensor]:
    """The shape and type of the model's cache and of the draft model's, without memory."""
    size, shards = platform.block_size, (model.shard for model in models)
    shapes = (
        (len(s.layers), 2, num_blocks + 1, len(s.kv_heads(s.spec.layers[0])), size, s.spec.head_dim) for s in shards
    )
    return [torch.empty(shape, dtype=platform.cache_dtype, device="meta") for shape in shapes]


def make_plan(
    options: EngineOptions,
    spec: ModelSpec,
    platform: Platform,
    models: list[CausalLM],
    kept_bytes: int,
    notices: list[str],
) -> Plan:
    """`kept_bytes` is the size of the weights if this process is a keeper, and otherwise 0."""
    block_size, asked_len = platform.block_size, length_limit(spec, options.max_model_len)
    block_bytes, minimum = block_size * _token_bytes(models, platform), platform.rendezvous.minimum
    free_on_host = memory.free_memory(torch.device("cpu")) // platform.rendezvous.seat.slots
    if platform.device.type == "cuda":
        tokens, standby, room = _plan_gpu(options, spec, platform, models, kept_bytes, notices)
    else:
        tokens, standby = platform.max_num_batched_tokens, bool(options.standby)
        one_sequence = math.ceil(asked_len / block_size) * block_bytes
        room = memory.cpu_room(free_on_host, one_sequence, one_sequence * platform.max_num_seqs)
    kv_heads = max(len(model.shard.kv_heads(model.spec.layers[0])) for model in models)
    num_blocks = minimum("blocks", memory.plan_blocks(options, room, block_size, block_bytes, kv_heads))
    try:
        max_model_len = length_limit(spec, options.max_model_len, num_blocks * block_size)
    except StartupError as error:  # A later engine must meet the first one's limit, for which there was memory then.
        raise ShortageError(str(error)) from None
    if options.max_model_len is None and spec.safe_length and max_model_len == asked_len:
        notices.append(
            f"max_model_len is {asked_len}, because {spec.safe_length.reason}; "
            f"--max-model-len raises it, up to {spec.max_positions}"
        )
    if max_model_len < asked_len:
        notices.append(f"max_model_len is lowered from {asked_len} to {max_model_len}, the KV cache's size")
    if platform.device.type == "cpu":
        free_on_host -= num_blocks * block_bytes
    num_slots = memory.plan_host_slots(platform.swap_space, free_on_host, block_bytes, notices)
    tokens = minimum("tokens", tokens)
    return Plan(
        num_blocks=num_blocks,
        num_host_slots=minimum("slots", num_slots),
        max_model_len=max_model_len,
        max_num_seqs=minimum("sequences", min(platform.max_num_seqs, tokens)),
        max_num_batched_tokens=tokens,
        standby=bool(minimum("standby", int(standby))),
    )


def max_logprobs(options: EngineOptions, spec: ModelSpec) -> int:
    return spec.vocab_size if options.max_logprobs < 0 else min(options.max_logprobs, spec.vocab_size)


def _token_bytes(models: list[CausalLM], platform: Platform) -> int:
    return sum(model.shard.kv_bytes_per_token(platform.cache_dtype.itemsize) for model in models)


def _plan_gpu(
    options: EngineOptions,
    spec: ModelSpec,
    platform: Platform,
    models: list[CausalLM],
    kept_bytes: int,
    notices: list[str],
) -> tuple[int, bool, memory.Room]:
    """Run the worst step to see what it takes, and halve the step until it leaves the cache at least as much."""
    torch.cuda.empty_cache()
    nccl = platform.backend == "nccl"
    before, tokens = torch.cuda.memory_reserved(), platform.max_num_batched_tokens
    while True:
        last_try = tokens <= SMALLEST_PLANNED_STEP
        torch.cuda.reset_peak_memory_stats()
        try:
            _profile(options, spec, platform, models, tokens)
            fits = True
        except torch.OutOfMemoryError:
            if last_try:
                raise
            fits = False
        step = torch.cuda.max_memory_reserved() - before
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        held = torch.cuda.memory_reserved() + kept_bytes
        weights = before + kept_bytes
        card = memory.Card(total, free, held, weights, step, len(models), platform.sharers, nccl, platform.planners)
        room = memory.gpu_room(options, card, keeper=bool(kept_bytes))
        if last_try or (fits and room.available >= step):
            break
        tokens //= 2
    if tokens < platform.max_num_batched_tokens:
        notices.append(
            f"max_num_batched_tokens is lowered from {platform.max_num_batched_tokens} to {tokens}, to leave "
            "memory for the KV cache"
        )
    standby = bool(kept_bytes)
    if standby:
        standby, room = memory.fit_standby(options, card, _token_bytes(models, platform), notices)
    if platform.ops is reference:  # its attention gathers keys, which the rehearsal's short sequences do not show
        room = dataclasses.replace(room, preferred=room.preferred * 3 // 4)
    return tokens, standby, room


def _profile(options: EngineOptions, spec: ModelSpec, platform: Platform, models: list[CausalLM], tokens: int) -> None:
    limit, sequences = length_limit(spec, options.max_model_len), min(platform.max_num_seqs, tokens)
    caches = [materialize(blank, platform.device) for blank in blank_caches(models, platform, 0)]
    if models[0].shard.rank:
        forward = Forward(models[0], caches[0], Tables(caches[0], sequences, limit))
        profile_forward(forward, platform.block_size, tokens=tokens, sequences=sequences, max_model_len=limit)
        return
    runner = Runner(models, caches, max_num_seqs=sequences, max_model_len=limit, max_drafts=options.max_drafts)
    logprobs = max_logprobs(options, spec)
    profile_run(runner, tokens=tokens, sequences=sequences, max_model_len=limit, logprobs=logprobs)
