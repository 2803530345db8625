"""Brings up an engine, or the keeper whose memory engines map: weights, memory plan, cache, warm-up."""

import functools

import torch
from torch import Tensor

from relight.core.grammar import Vocabulary
from relight.core.messages import Kept, Plan, Ready
from relight.core.model import ModelSpec
from relight.core.options import EngineOptions
from relight.engine.loop import Engine
from relight.engine.run.host_memory import HostMemory
from relight.engine.run.runner import Runner
from relight.engine.schedule.scheduler import Scheduler
from relight.engine.start import memory
from relight.engine.start.device import Platform
from relight.engine.start.model import BlankModel
from relight.engine.start.plan import blank_cache, make_plan, most_logprobs
from relight.engine.start.rehearsal import rehearse_products, rehearse_small_steps, rehearse_worst_step
from relight.engine.start.sharing import SharedMemory


def start_keeper(options: EngineOptions, spec: ModelSpec, platform: Platform, notices: list[str]) -> Kept:
    """The memory stays this process's for as long as it lives."""
    shared, blank = SharedMemory(), BlankModel(options, spec, platform)
    _, plan = _load(options, spec, platform, blank, shared, notices)
    kept = Kept(shared.handles, shared.checksum(), blank.storage, plan, notices)
    torch.cuda.empty_cache()
    return kept


def start_engine(
    options: EngineOptions,
    spec: ModelSpec,
    platform: Platform,
    notices: list[str],
    kept: Kept | None = None,
    vocabulary: Vocabulary | None = None,
) -> tuple[Engine, Ready]:
    """With `kept`, another engine may be serving from the same cache, so the warm-up keeps to the scratch block."""
    blank = BlankModel(options, spec, platform, kept.storage if kept else None)
    model, shared = blank.model, SharedMemory(kept.handles if kept else None)
    if kept:
        plan, notices = kept.plan, kept.notices
        blank.attach(shared.allocate)
        [cache] = shared.allocate([blank_cache(spec, platform, plan.num_blocks)])
    else:
        cache, plan = _load(options, spec, platform, blank, None, notices)

    sequences, tokens, limit = plan.max_num_seqs, plan.max_num_batched_tokens, plan.max_model_len
    host = HostMemory(cache, plan.num_host_slots, functools.partial(memory.free_memory, torch.device("cpu")))
    runner = Runner(
        model, platform.ops, cache, host, max_num_seqs=sequences, max_model_len=limit, vocabulary=vocabulary
    )
    if kept:  # it was the keeper that loaded the kernels of a large step, while it planned
        logprobs = most_logprobs(options, spec)
        rehearse_worst_step(runner, tokens=tokens, sequences=sequences, max_model_len=limit, logprobs=logprobs)
    # This also keeps an engine that can run no step at all from blaming that on a request.
    rehearse_small_steps(runner)
    if cache.is_cuda:
        rehearse_products(model, tokens)
    num_graphs = runner.capture_graphs(tokens) if platform.graphs else 0
    torch.cuda.empty_cache()

    scheduler = Scheduler(
        num_blocks=plan.num_blocks,
        block_size=platform.block_size,
        max_num_seqs=sequences,
        max_num_batched_tokens=tokens,
        rope=spec.rope,
    )
    engine = Engine(
        scheduler,
        runner,
        platform.steps_in_flight,
        weights_intact=lambda: not kept or shared.checksum() == kept.checksum,
        peak_memory=lambda: memory.peak_memory(platform.device) + shared.nbytes,
    )
    return engine, Ready(
        device=platform.device.type,
        device_name=platform.name,
        dtype=str(platform.dtype).removeprefix("torch."),
        cache_dtype=str(platform.cache_dtype).removeprefix("torch."),
        quantization=blank.describe(),
        fp8_activations=any(scheme.activations for scheme in blank.storage.schemes.values()),
        max_model_len=limit,
        max_num_seqs=sequences,
        max_num_batched_tokens=tokens,
        block_size=platform.block_size,
        cache_tokens=plan.num_blocks * platform.block_size,
        host_tokens=plan.num_host_slots * platform.block_size,
        num_parameters=blank.num_parameters,
        num_active_parameters=blank.num_active_parameters,
        weight_bytes=blank.weight_bytes,
        num_graphs=num_graphs,
        step_timeout=platform.step_timeout,
        notices=notices,
    )


def _load(
    options: EngineOptions,
    spec: ModelSpec,
    platform: Platform,
    blank: BlankModel,
    shared: SharedMemory | None,
    notices: list[str],
) -> tuple[Tensor, Plan]:
    """Give the model its weights, plan, and allocate the cache: in `shared` if that is given."""

    def allocate(blanks: list[Tensor]) -> list[Tensor]:
        if shared:
            return shared.allocate(blanks)
        return [torch.empty(each.shape, device=platform.device, dtype=each.dtype) for each in blanks]

    blank.load(allocate)
    rules = blank.quantization.rules if blank.quantization else []
    if not platform.fp8_products and any(rule.scheme and rule.scheme.activations for rule in rules):
        notices.append("only the weights are rounded to FP8: activations need a GPU of compute capability 8.9 or more")
    plan = make_plan(options, spec, platform, blank.model, shared.nbytes if shared else 0, notices)
    return allocate([blank_cache(spec, platform, plan.num_blocks)])[0], plan
