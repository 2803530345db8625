"""Brings up an engine, or the keeper whose memory engines map: weights, memory plan, cache, warm-up."""

import functools

import torch
from torch import Tensor

from relight.core.errors import concerning_the_draft
from relight.core.grammar import Vocabulary
from relight.core.messages import Kept, Plan, Ready
from relight.core.model import ModelSpec
from relight.core.options import EngineOptions
from relight.core.rope import MOST_POSITIONS
from relight.engine.loop import Engine
from relight.engine.run.host_memory import HostMemory
from relight.engine.run.runner import Runner
from relight.engine.schedule.drafts.drafter import Drafter
from relight.engine.schedule.drafts.model import ModelDrafter
from relight.engine.schedule.drafts.ngram import NgramDrafter
from relight.engine.schedule.drafts.rounds import Rounds
from relight.engine.schedule.scheduler import Scheduler
from relight.engine.start import memory
from relight.engine.start.device import Platform
from relight.engine.start.model import BlankModel, blank_models
from relight.engine.start.plan import blank_caches, make_plan, most_logprobs
from relight.engine.start.rehearsal import rehearse_products, rehearse_small_steps, rehearse_worst_step
from relight.engine.start.sharing import SharedMemory


def start_keeper(options: EngineOptions, spec: ModelSpec, platform: Platform, notices: list[str]) -> Kept:
    """The memory stays this process's for as long as it lives."""
    shared, blanks = SharedMemory(), blank_models(options, spec, platform)
    _, plan = _load(options, spec, platform, blanks, shared, notices)
    kept = Kept(shared.handles, shared.checksum(), [blank.storage for blank in blanks], plan, notices)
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
    blanks = blank_models(options, spec, platform, kept.storages if kept else None)
    models, shared = [blank.model for blank in blanks], SharedMemory(kept.handles if kept else None)
    if kept:
        plan, notices = kept.plan, kept.notices
        for blank in blanks:
            blank.attach(shared.allocate)
        caches = shared.allocate(blank_caches(spec, platform, plan.num_blocks))
    else:
        caches, plan = _load(options, spec, platform, blanks, None, notices)

    sequences, tokens, limit = plan.max_num_seqs, plan.max_num_batched_tokens, plan.max_model_len
    host = HostMemory(caches, plan.num_host_slots, functools.partial(memory.free_memory, torch.device("cpu")))
    runner = Runner(
        models,
        caches,
        host,
        max_num_seqs=sequences,
        max_model_len=limit,
        most_drafts=options.most_drafts,
        vocabulary=vocabulary,
    )
    if kept:  # it was the keeper that loaded the kernels of a large step, while it planned
        logprobs = most_logprobs(options, spec)
        rehearse_worst_step(runner, tokens=tokens, sequences=sequences, max_model_len=limit, logprobs=logprobs)
    # This also keeps an engine that can run no step at all from blaming that on a request.
    rehearse_small_steps(runner, limit)
    if platform.device.type == "cuda":
        for model in models:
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
    if options.most_drafts:
        scheduler.rounds = _rounds(options, blanks, scheduler)
    engine = Engine(
        scheduler,
        runner,
        platform.steps_in_flight,
        weights_intact=lambda: not kept or shared.checksum() == kept.checksum,
        peak_memory=lambda: memory.peak_memory(platform.device) + shared.nbytes,
    )
    blank = blanks[0]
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


def _rounds(options: EngineOptions, blanks: list[BlankModel], scheduler: Scheduler) -> Rounds:
    drafter: Drafter = NgramDrafter(options.ngram_lengths)
    longest = options.speculative_max_model_len or MOST_POSITIONS
    if blanks[1:]:
        target, draft = blanks
        drafter = ModelDrafter(scheduler.pool, scheduler.block_size, cost=draft.weight_bytes / target.weight_bytes)
        longest = min(longest, draft.model.spec.max_positions)
    most_load = options.speculative_disable_by_batch_size
    return Rounds(
        drafter, options.most_drafts, adaptive=options.adaptive_drafting, longest=longest, most_load=most_load
    )


def _load(
    options: EngineOptions,
    spec: ModelSpec,
    platform: Platform,
    blanks: list[BlankModel],
    shared: SharedMemory | None,
    notices: list[str],
) -> tuple[list[Tensor], Plan]:
    """Give the models their weights, plan, and allocate the caches: in `shared` if that is given."""

    def allocate(tensors: list[Tensor]) -> list[Tensor]:
        if shared:
            return shared.allocate(tensors)
        return [torch.empty(each.shape, device=platform.device, dtype=each.dtype) for each in tensors]

    blanks[0].load(allocate)
    for draft in blanks[1:]:
        with concerning_the_draft(options.speculative_model):
            draft.load(allocate)
    rules = [rule for blank in blanks if blank.quantization for rule in blank.quantization.rules]
    if not platform.fp8_products and any(rule.scheme and rule.scheme.activations for rule in rules):
        notices.append("only the weights are rounded to FP8: activations need a GPU of compute capability 8.9 or more")
    plan = make_plan(options, spec, platform, [each.model for each in blanks], shared.nbytes if shared else 0, notices)
    return allocate(blank_caches(spec, platform, plan.num_blocks)), plan
