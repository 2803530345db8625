"""Brings up a rank of an engine, or of the keeper whose memory engines map: weights, memory plan, cache, warm-up."""

import functools
import sys
from collections.abc import Callable

import torch

from relight.core.grammar import Vocabulary
from relight.core.messages import Kept, Ready
from relight.core.model import ModelSpec
from relight.core.options import EngineOptions
from relight.engine.distributed.process_groups import connect
from relight.engine.kv.host_store import HostStore
from relight.engine.kv_transfer.base import KVTransfer
from relight.engine.kv_transfer.receiver import KVReceiver, Outcomes
from relight.engine.kv_transfer.sender import KVSender
from relight.engine.loop import Engine
from relight.engine.runner.commands import CommandReceiver, WorkerChannel
from relight.engine.runner.forward import LOGIT_ROWS
from relight.engine.runner.graphs import max_graph_tokens
from relight.engine.runner.inspection import Inspection
from relight.engine.runner.shard_runner import ShardRunner
from relight.engine.runner.tables import Tables
from relight.engine.runner.worker import Worker
from relight.engine.startup import memory
from relight.engine.startup.capture import capture_graphs
from relight.engine.startup.device import Platform
from relight.engine.startup.model import BlankModel
from relight.engine.startup.model_kind import model_kind
from relight.engine.startup.plan import find_head, max_logprobs
from relight.engine.startup.rank_memory import RankMemory
from relight.engine.startup.scheduling import make_scheduler
from relight.engine.startup.warm_up import profile_run, warm_up_small_steps
from relight.engine.take_over import TakeOver
from relight.models.lora import LoRASlots


def start_keeper(options: EngineOptions, spec: ModelSpec, platform: Platform, notices: list[str]) -> Kept:
    """Load the weights and allocate the cache for engines to map. They stay this process's for as long as it lives."""
    held = RankMemory(options, spec, platform, notices, is_keeper=True)
    kept = held.describe_for_engines()
    torch.cuda.empty_cache()
    if platform.device.type == "cuda":
        torch.cuda.synchronize()
    return kept


def start_engine(
    options: EngineOptions,
    spec: ModelSpec,
    platform: Platform,
    notices: list[str],
    kept: Kept | None = None,
    vocabulary: Vocabulary | None = None,
) -> tuple[Engine, Ready]:
    """Start rank 0. With `kept`, another engine may be serving from its cache, which the warm-up leaves alone."""
    held, rendezvous = RankMemory(options, spec, platform, notices, kept), platform.rendezvous
    kind, plan, tensor_size = model_kind(spec), held.plan, options.tensor_parallel_size
    outcomes = Outcomes(rendezvous) if rendezvous.seat.role == "decode" else None
    runner = kind.runner_class(
        _start_shard(options, platform, held, functools.partial(memory.free_memory, torch.device("cpu"))),
        draft_model=held.models[1] if spec.draft_model else None,
        vocabulary=vocabulary,
        peers=WorkerChannel(rendezvous, range(1, tensor_size)),
        upstream=WorkerChannel(rendezvous, range(tensor_size, options.num_ranks)),
    )
    max_tokens = plan.max_num_batched_tokens
    if (kept or not kind.has_cache) and platform.device.type == "cuda":
        # This process has run no step for a memory plan, which would have loaded the kernels of a large one.
        num_logprobs = max_logprobs(options, spec)
        profile_run(runner, max_tokens=max_tokens, max_model_len=plan.max_model_len, max_logprobs=num_logprobs)
    # This also keeps an engine that can run no step at all from blaming that on a request.
    warm_up_small_steps(runner, plan.max_model_len)
    graph_tokens = min(max_tokens, *map(max_graph_tokens, held.models))
    num_graphs = capture_graphs(runner, graph_tokens, held.notices) if platform.graphs else 0
    runner.end_warm_up()
    torch.cuda.empty_cache()

    scheduler = make_scheduler(options, platform, held, runner, outcomes)
    inspection = Inspection(runner.shard, rendezvous, held.check_weights)
    engine = Engine(
        scheduler,
        runner,
        max(platform.steps_in_flight, options.pipeline_parallel_size),
        take_over=TakeOver(scheduler.cache, runner.shard.host, held.headers, inspection, rendezvous),
        peak_memory=lambda: memory.peak_memory(platform.device) + held.shared_device_bytes,
        wake_sockets=[outcomes.socket] if outcomes else [],
    )
    return engine, _ready(held, platform, num_graphs, graph_tokens)


def start_worker(
    options: EngineOptions, spec: ModelSpec, platform: Platform, notices: list[str], kept: Kept | None = None
) -> tuple[Worker, Ready]:
    """Start a rank other than the first."""
    commands = CommandReceiver(platform.rendezvous)
    held = RankMemory(options, spec, platform, notices, kept)
    # Rank 0 decides when the host tier stops growing.
    shard = _start_shard(options, platform, held, lambda: sys.maxsize)
    worker = Worker(shard, commands, Inspection(shard, platform.rendezvous, held.check_weights))
    worker.warm_up()
    torch.cuda.empty_cache()
    return worker, _ready(held, platform, 0, 0)


def _start_shard(
    options: EngineOptions, platform: Platform, held: RankMemory, free_on_host: Callable[[], int]
) -> ShardRunner:
    """Do the last of what a rank can do alone, and connect it to the others."""
    model, store, plan, rendezvous = held.models[0], held.store, held.plan, platform.rendezvous
    slots = LoRASlots(model, options.lora_limits) if options.enable_lora else None
    if platform.device.type == "cuda":
        max_tokens = model_kind(model.spec).largest_step(plan)
        for blank in held.blanks:
            blank.warm_up(max_tokens, LOGIT_ROWS)
        if slots:
            slots.warm_up(max_tokens)
    if platform.backend:
        connect(model.groups, model.shard, rendezvous, platform.backend, platform.device)
    kv_transfer: KVTransfer | None = None
    if rendezvous.seat.role == "prefill":
        kv_transfer = KVSender(store, held.cache.handles[0] if held.cache.handles else b"", rendezvous)
    elif rendezvous.seat.role == "decode":
        kv_transfer = KVReceiver(store, rendezvous)
    tables = Tables(store, plan.max_num_seqs, plan.max_model_len, options.max_drafts)
    if held.checksums:
        held.checksums.warm_up()
    host = HostStore(store, plan.num_host_pages, free_on_host, held.host_memory)
    return ShardRunner(model, store, tables, host, kv_transfer, held.checksums, find_head(held.models), slots)


def _ready(held: RankMemory, platform: Platform, num_graphs: int, graph_tokens: int) -> Ready:
    blank, plan, config = held.blanks[0], held.plan, held.store.layout.config
    return Ready(
        device=platform.device.type,
        device_name=platform.name,
        dtype=str(platform.dtype).removeprefix("torch."),
        cache_dtype=str(platform.cache_dtype).removeprefix("torch."),
        quantization=blank.describe(),
        fp8_activations=any(scheme.activations for scheme in blank.storage.schemes.values()),
        max_model_len=plan.max_model_len,
        max_num_seqs=plan.max_num_seqs,
        max_num_batched_tokens=plan.max_num_batched_tokens,
        block_size=platform.block_size,
        cache_tokens=config.as_tokens(plan.num_pages),
        host_tokens=config.as_tokens(plan.num_host_pages),
        num_parameters=blank.num_parameters,
        num_active_parameters=blank.num_active_parameters,
        weight_bytes=blank.weight_bytes,
        active_bytes=blank.active_bytes,
        expert_bytes=blank.expert_bytes,
        num_graphs=num_graphs,
        graph_tokens=graph_tokens,
        batch_invariant=_is_batch_invariant(blank, platform),
        step_timeout=platform.step_timeout,
        notices=held.notices,
    )


def _is_batch_invariant(blank: BlankModel, platform: Platform) -> bool:
    """Say whether a token's bits are known to be the same in any batch.

    A sum across ranks, or one in transformers' code, has an order that is not ours.
    """
    has_own_sums = blank.model.shard.tensor_size == 1 and not blank.model.spec.fallback
    return platform.has_ordered_gemms and has_own_sums
