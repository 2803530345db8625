"""Brings up a rank of an engine, or of the keeper whose memory engines map: weights, memory plan, cache, warm-up."""

import functools
import sys

import torch

from relight.core.grammar import Vocabulary
from relight.core.messages import Kept, Ready
from relight.core.model import ModelSpec
from relight.core.options import EngineOptions
from relight.core.rope import MAX_POSITIONS
from relight.engine.distributed.process_groups import connect
from relight.engine.kv.host_store import HostStore
from relight.engine.kv_transfer import KVTransfer
from relight.engine.kv_transfer.receiver import KVReceiver, Outcomes
from relight.engine.kv_transfer.sender import KVSender
from relight.engine.loop import Engine
from relight.engine.runner.commands import CommandReceiver, Warm, WorkerChannel
from relight.engine.runner.forward import LOGIT_ROWS
from relight.engine.runner.runner import Runner
from relight.engine.runner.tables import Tables
from relight.engine.runner.worker import Worker
from relight.engine.scheduler.aging import Aging
from relight.engine.scheduler.scheduler import Scheduler
from relight.engine.spec_decode.draft_model import DraftModelProposer
from relight.engine.spec_decode.ngram import NgramProposer
from relight.engine.spec_decode.proposer import Proposer
from relight.engine.spec_decode.rounds import Rounds
from relight.engine.startup import memory
from relight.engine.startup.device import Platform
from relight.engine.startup.model import BlankModel
from relight.engine.startup.plan import max_logprobs
from relight.engine.startup.rank_memory import RankMemory
from relight.engine.startup.warm_up import profile_run, warm_up_small_steps
from relight.models.warm_up import warm_up_gemms


def start_keeper(options: EngineOptions, spec: ModelSpec, platform: Platform, notices: list[str]) -> Kept:
    """The memory stays this process's for as long as it lives."""
    held = RankMemory(options, spec, platform, notices, to_share=True)
    kept = Kept(held.shared.handles, held.shared.checksum(), [each.storage for each in held.blanks], held.plan, notices)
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
    """Rank 0. With `kept`, another engine may be serving from this cache, so the warm-up keeps to the scratch block."""
    held = _join(RankMemory(options, spec, platform, notices, kept), platform)
    plan, tensor_size = held.plan, options.tensor_parallel_size
    sequences, tokens, limit = plan.max_num_seqs, plan.max_num_batched_tokens, plan.max_model_len
    runner = Runner(
        held.models,
        held.caches,
        HostStore(held.caches, plan.num_host_slots, functools.partial(memory.free_memory, torch.device("cpu"))),
        max_num_seqs=sequences,
        max_model_len=limit,
        max_drafts=options.max_drafts,
        vocabulary=vocabulary,
        beside=WorkerChannel(platform.rendezvous, range(1, tensor_size)),
        upstream=WorkerChannel(platform.rendezvous, range(tensor_size, options.num_ranks)),
    )
    if kept:  # it was the keeper that loaded the kernels of a large step, while it planned
        logprobs = max_logprobs(options, spec)
        profile_run(runner, tokens=tokens, sequences=sequences, max_model_len=limit, logprobs=logprobs)
    # This also keeps an engine that can run no step at all from blaming that on a request.
    warm_up_small_steps(runner, limit)
    num_graphs = runner.capture_graphs(tokens) if platform.graphs else 0
    runner.tell(Warm())
    torch.cuda.empty_cache()

    scheduler = Scheduler(
        num_blocks=plan.num_blocks,
        block_size=platform.block_size,
        max_num_seqs=sequences,
        max_num_batched_tokens=tokens,
        rope=spec.rope,
        num_stages=options.pipeline_parallel_size,
        aging=Aging() if options.interactive else None,
        grammars=runner.grammars,
    )
    if options.max_drafts:
        scheduler.rounds = _rounds(options, held.blanks, scheduler)
    engine = Engine(
        scheduler,
        runner,
        max(platform.steps_in_flight, options.pipeline_parallel_size),
        weights_intact=held.weights_intact,
        peak_memory=lambda: memory.peak_memory(platform.device) + held.shared.nbytes,
    )
    pulls, leases = scheduler.cache.pulls, scheduler.cache.leases
    if platform.rendezvous.seat.role == "decode":
        engine.outcomes = Outcomes(platform.rendezvous)
        pulls.num_ranks, pulls.timeout = options.num_ranks, platform.step_timeout / 3
    runner.kv_transfer = _kv_transfer(held, platform)
    if isinstance(runner.kv_transfer, KVSender):
        leases.source, leases.period = runner.kv_transfer.source, platform.step_timeout
    return engine, _ready(held, platform, num_graphs)


def start_worker(
    options: EngineOptions, spec: ModelSpec, platform: Platform, notices: list[str], kept: Kept | None = None
) -> tuple[Worker, Ready]:
    orders = CommandReceiver(platform.rendezvous)
    held = _join(RankMemory(options, spec, platform, notices, kept), platform)
    [model], [cache], plan = held.models, held.caches, held.plan
    tables = Tables(cache, plan.max_num_seqs, plan.max_model_len, options.max_drafts)
    host = HostStore(held.caches, plan.num_host_slots, lambda: sys.maxsize)  # rank 0 decides when to stop growing
    follower = Worker(model, cache, tables, host, orders, held.weights_intact)
    follower.warm_up()
    follower.kv_transfer = _kv_transfer(held, platform)
    torch.cuda.empty_cache()
    return follower, _ready(held, platform, 0)


def _join(held: RankMemory, platform: Platform) -> RankMemory:
    """Do the last of what a rank can do alone, and connect to the others."""
    if platform.device.type == "cuda":
        for model in held.models:
            warm_up_gemms(model, held.plan.max_num_batched_tokens, LOGIT_ROWS)
    if platform.backend:
        connect(held.models[0].groups, held.models[0].shard, platform.rendezvous, platform.backend, platform.device)
    return held


def _kv_transfer(held: RankMemory, platform: Platform) -> KVTransfer:
    shard, cache, rendezvous = held.models[0].shard, held.caches[0], platform.rendezvous
    if rendezvous.seat.role == "prefill":
        return KVSender(shard, cache, held.shared.handles[-1] if held.shared.handles else b"", rendezvous)
    return KVReceiver(shard, cache, rendezvous) if rendezvous.seat.role == "decode" else KVTransfer()


def _ready(held: RankMemory, platform: Platform, num_graphs: int) -> Ready:
    blank, plan = held.blanks[0], held.plan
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
        cache_tokens=plan.num_blocks * platform.block_size,
        host_tokens=plan.num_host_slots * platform.block_size,
        num_parameters=blank.num_parameters,
        num_active_parameters=blank.num_active_parameters,
        weight_bytes=blank.weight_bytes,
        num_graphs=num_graphs,
        step_timeout=platform.step_timeout,
        notices=held.notices,
    )


def _rounds(options: EngineOptions, blanks: list[BlankModel], scheduler: Scheduler) -> Rounds:
    drafter: Proposer = NgramProposer(options.ngram_lengths)
    longest = options.speculative_max_model_len or MAX_POSITIONS
    if blanks[1:]:
        target, draft = blanks
        cost = draft.weight_bytes / target.weight_bytes / options.pipeline_parallel_size
        drafter = DraftModelProposer(scheduler.cache.pool, scheduler.cache.block_size, cost)
        longest = min(longest, draft.model.spec.max_positions)
    max_load = options.speculative_disable_by_batch_size
    return Rounds(drafter, options.max_drafts, adaptive=options.adaptive_drafting, longest=longest, max_load=max_load)
