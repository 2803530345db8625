"""Settles an engine's sizes, once its weights are loaded. Each rank measures itself, and the least room counts."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import torch

from relight.core.errors import ShortageError, StartupError
from relight.core.messages import Plan
from relight.core.model import ModelSpec, length_limit
from relight.core.options import EngineOptions
from relight.engine.kv.layout import CacheLayout
from relight.engine.kv.store import KVStore, blank_buffer
from relight.engine.runner.shard_runner import ShardRunner
from relight.engine.runner.tables import Tables
from relight.engine.startup import memory
from relight.engine.startup.device import Platform
from relight.engine.startup.model_kind import model_kind
from relight.engine.startup.warm_up import profile_forward, profile_run
from relight.models.base import CausalLM
from relight.models.heads.base import DraftHead
from relight.models.lora import LoRASlots
from relight.models.weights import materialize
from relight.ops import reference

SMALLEST_PLANNED_STEP = 256  # tokens; the plan does not lower the step's size below this
MIN_GAIN = 1.1  # beside a tower, the factor by which halving the step must enlarge the cache
TOWER_HINT = "; --language-model-only, or smaller images by --mm-processor-kwargs, would leave the cache more memory"


class Trial(NamedTuple):
    """What the worst step of so many tokens showed."""

    tokens: int
    fits: bool
    card: memory.Card
    room: memory.Room


def make_plan(
    options: EngineOptions,
    platform: Platform,
    models: list[CausalLM],
    layout: CacheLayout,
    notices: list[str],
    *,
    kept_bytes: int,  # the weights' size, in a keeper that holds them
    unloaded_bytes: int,  # and in one that does not
) -> Plan:
    """Size the cache, the host tier and the steps."""
    spec, config, minimum = models[0].spec, layout.config, platform.rendezvous.minimum
    asked_len = length_limit(spec, options.max_model_len)
    if not model_kind(spec).has_cache:
        return _plan_without_cache(options, platform, spec, notices)
    costs = memory.CacheCosts.of(layout)
    free_on_host = memory.free_memory(torch.device("cpu")) // platform.rendezvous.seat.slots - unloaded_bytes
    if platform.device.type == "cuda":
        max_tokens, standby, room = _plan_gpu(options, platform, models, layout, kept_bytes, notices)
    else:
        max_tokens, standby = platform.max_num_batched_tokens, bool(options.standby)
        one_sequence = costs.sequence_bytes(asked_len)
        room = memory.cpu_room(free_on_host, one_sequence, one_sequence * platform.max_num_seqs)
    if spec.vision:
        room = dataclasses.replace(room, account=room.account + TOWER_HINT)
    hint = TOWER_HINT if spec.vision and not (options.kv_cache_tokens or options.kv_cache_memory_bytes) else ""
    num_pages = minimum("pages", memory.plan_pages(options, room, costs))
    try:
        max_model_len = length_limit(spec, options.max_model_len, config.longest_sequence(num_pages, asked_len))
    except StartupError as error:  # A later engine must meet the first one's limit, for which there was memory then.
        raise ShortageError(f"{error}{hint}") from None
    if max_model_len == asked_len:
        notices += _default_length_notices(options, spec)
    if max_model_len < asked_len:
        notices.append(
            f"max_model_len is lowered from {asked_len} to {max_model_len}, the most that the KV cache holds{hint}"
        )
    if platform.device.type == "cpu":
        free_on_host -= num_pages * costs.page_bytes
    num_host_blocks = memory.plan_host_blocks(platform.swap_space, free_on_host, costs.block_bytes, notices)
    max_tokens = minimum("tokens", max_tokens)
    return Plan(
        num_pages=num_pages,
        num_host_pages=minimum("host pages", num_host_blocks * config.pages_per_block),
        max_model_len=max_model_len,
        max_num_seqs=minimum("sequences", min(platform.max_num_seqs, max_tokens)),
        max_num_batched_tokens=max_tokens,
        standby=bool(minimum("standby", int(standby))),
    )


def _plan_without_cache(options: EngineOptions, platform: Platform, spec: ModelSpec, notices: list[str]) -> Plan:
    """Plan for a model without a cache, which takes only the memory of its weights and its steps."""
    notices += _default_length_notices(options, spec)
    return Plan(
        num_pages=0,
        num_host_pages=0,
        max_model_len=length_limit(spec, options.max_model_len),
        max_num_seqs=min(platform.max_num_seqs, platform.max_num_batched_tokens),
        max_num_batched_tokens=platform.max_num_batched_tokens,
        standby=bool(options.standby),
    )


def _default_length_notices(options: EngineOptions, spec: ModelSpec) -> list[str]:
    if options.max_model_len is not None or not spec.safe_length:
        return []
    return [
        f"max_model_len is {spec.safe_length.tokens}, because {spec.safe_length.reason}; "
        f"--max-model-len raises it, up to {spec.max_positions}"
    ]


def max_logprobs(options: EngineOptions, spec: ModelSpec) -> int:
    return spec.vocab_size if options.max_logprobs < 0 else min(options.max_logprobs, spec.vocab_size)


def find_head(models: list[CausalLM]) -> DraftHead | None:
    return next((model for model in models if isinstance(model, DraftHead)), None)


def choose_step(measure: Callable[[int], Trial], max_tokens: int, *, has_tower: bool) -> Trial:
    """Halve the step until it leaves the cache at least as much memory as it takes.

    A tower encodes a whole image in a step of any size. Where that is the peak, halving would only slow prefills down.
    """
    trial = measure(max_tokens)
    while trial.tokens > SMALLEST_PLANNED_STEP and not (trial.fits and trial.room.available >= trial.card.worst_step):
        halved = measure(trial.tokens // 2)
        if has_tower and trial.fits and halved.room.available < MIN_GAIN * trial.room.available:
            break
        trial = halved
    return trial


def _plan_gpu(
    options: EngineOptions,
    platform: Platform,
    models: list[CausalLM],
    layout: CacheLayout,
    kept_bytes: int,
    notices: list[str],
) -> tuple[int, bool, memory.Room]:
    """Run the worst step to see what it takes. Return the step's size, whether there is a standby, and the room."""
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()

    def measure(tokens: int) -> Trial:
        torch.cuda.reset_peak_memory_stats()
        try:
            _profile(options, platform, models, layout, tokens)
            fits = True
        except torch.OutOfMemoryError:
            if tokens <= SMALLEST_PLANNED_STEP:
                raise
            fits = False
        step = torch.cuda.max_memory_reserved() - before
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        card = memory.Card(
            total=total,
            free=free,
            held=torch.cuda.memory_reserved() + kept_bytes,
            weights=before + kept_bytes,
            worst_step=step,
            models=len(models),
            sharers=platform.sharers,
            nccl=platform.backend == "nccl",
            planners=platform.planners,
        )
        return Trial(tokens, fits, card, memory.gpu_room(options, card, keeper=bool(kept_bytes)))

    has_tower = models[0].tower is not None
    tokens, _, card, room = choose_step(measure, platform.max_num_batched_tokens, has_tower=has_tower)
    if tokens < platform.max_num_batched_tokens:
        notices.append(
            f"max_num_batched_tokens is lowered from {platform.max_num_batched_tokens} to {tokens}, to leave "
            "memory for the KV cache"
        )
    standby = bool(kept_bytes)
    if standby:
        costs = memory.CacheCosts.of(layout)
        standby, room = memory.fit_standby(options, card, costs, notices)
    if platform.ops is reference:  # its attention gathers keys, which the profile run's short sequences do not show
        room = dataclasses.replace(room, preferred=room.preferred * 3 // 4)
    return tokens, standby, room


def _profile(
    options: EngineOptions, platform: Platform, models: list[CausalLM], layout: CacheLayout, max_tokens: int
) -> None:
    """Run this rank's part of the worst step of `max_tokens`, with a cache that has only the scratch page."""
    model = models[0]
    max_model_len = length_limit(model.spec, options.max_model_len)
    max_num_seqs = min(platform.max_num_seqs, max_tokens)
    store = KVStore(layout, materialize(blank_buffer(layout, 0, platform.cache_dtype), platform.device))
    tables = Tables(store, max_num_seqs, max_model_len, options.max_drafts)
    slots = LoRASlots(model, options.lora_limits) if options.enable_lora else None
    shard = ShardRunner(model, store, tables, head=find_head(models), slots=slots)
    if model.shard.rank:
        profile_forward(shard.forward, max_tokens=max_tokens, max_num_seqs=max_num_seqs, max_model_len=max_model_len)
    else:
        draft_model = models[1] if model.spec.draft_model else None
        runner = model_kind(model.spec).runner_class(shard, draft_model=draft_model)
        num_logprobs = max_logprobs(options, model.spec)
        profile_run(runner, max_tokens=max_tokens, max_model_len=max_model_len, max_logprobs=num_logprobs)
