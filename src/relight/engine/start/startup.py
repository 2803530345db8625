"""Brings up an engine, or the keeper whose memory engines map: weights, memory plan, cache, warm-up."""

import functools

import torch
from torch import Tensor

from relight.core.errors import StartupError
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
from relight.engine.start.plan import cache_shape, make_plan, most_logprobs
from relight.engine.start.rehearsal import rehearse_products, rehearse_small_steps, rehearse_worst_step
from relight.engine.start.sharing import SharedMemory
from relight.models import weights
from relight.models.layers import CausalLM


def start_keeper(options: EngineOptions, spec: ModelSpec, platform: Platform, notices: list[str]) -> Kept:
    """The memory stays this process's for as long as it lives."""
    shared = SharedMemory()
    _, plan = _load(options, spec, platform, weights.build(spec, platform.ops), shared, notices)
    kept = Kept(shared.handles, shared.checksum(), plan, notices)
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
    model = weights.build(spec, platform.ops)
    num_parameters = weights.count(model)
    shared = SharedMemory(kept.handles if kept else None)
    if kept:
        plan, notices = kept.plan, kept.notices
        weights.attach(model, shared.allocate(weights.shapes(model), platform.dtype))
        [cache] = shared.allocate([cache_shape(spec, platform, plan.num_blocks)], platform.dtype)
    else:
        cache, plan = _load(options, spec, platform, model, None, notices)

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
        max_model_len=limit,
        max_num_seqs=sequences,
        max_num_batched_tokens=tokens,
        block_size=platform.block_size,
        cache_tokens=plan.num_blocks * platform.block_size,
        host_tokens=plan.num_host_slots * platform.block_size,
        num_parameters=num_parameters,
        num_graphs=num_graphs,
        step_timeout=platform.step_timeout,
        notices=notices,
    )


def _load(
    options: EngineOptions,
    spec: ModelSpec,
    platform: Platform,
    model: CausalLM,
    shared: SharedMemory | None,
    notices: list[str],
) -> tuple[Tensor, Plan]:
    """Give the model its weights, plan, and allocate the cache: in `shared` if that is given."""

    def allocate(shapes: list[torch.Size]) -> list[Tensor]:
        if shared:
            return shared.allocate(shapes, platform.dtype)
        return [torch.empty(shape, device=platform.device, dtype=platform.dtype) for shape in shapes]

    needed, free = weights.count(model) * platform.dtype.itemsize, memory.free_memory(platform.device)
    if needed > free:
        raise StartupError(
            f"the weights need {memory.gib(needed)} in {platform.dtype}, and {memory.gib(free)} is free "
            f"on the {platform.device.type} device"
        )
    weights.attach(model, allocate(weights.shapes(model)))
    if options.load_format == "dummy":
        weights.fill_randomly(model, options.seed)
    else:
        weights.fill_from_checkpoint(model, spec)
    if platform.device.type == "cpu":
        weights.pack_for_cpu(model)
    plan = make_plan(options, spec, platform, model, shared.nbytes if shared else 0, notices)
    return allocate([cache_shape(spec, platform, plan.num_blocks)])[0], plan
