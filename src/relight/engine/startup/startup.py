"""Brings up a rank of an engine, or of the keeper whose memory engines map: weights, memory plan, cache, warm-up."""

import functools
import sys
from collections.abc import Callable

import torch

from relight.core.errors import StartupError, brief
from relight.core.grammar import Vocabulary
from relight.core.messages import Kept, Ready
from relight.core.model import ModelSpec
from relight.core.options import EngineOptions
from relight.core.rope import MAX_POSITIONS
from relight.engine.distributed.process_groups import connect
from relight.engine.errors import is_out_of_memory
from relight.engine.kv.host_store import HostStore
from relight.engine.kv.hybrid import make_cache_manager
from relight.engine.kv.manager import KVCacheManager
from relight.engine.kv.no_cache import NoCache
from relight.engine.kv_transfer.base import KVTransfer
from relight.engine.kv_transfer.connector import HandOverConnector
from relight.engine.kv_transfer.receiver import KVReceiver, Outcomes
from relight.engine.kv_transfer.sender import KVSender
from relight.engine.loop import Engine
from relight.engine.runner.commands import CommandReceiver, WorkerChannel
from relight.engine.runner.forward import LOGIT_ROWS
from relight.engine.runner.inspection import Inspection
from relight.engine.runner.rehearsal import find_wait
from relight.engine.runner.runner import Runner
from relight.engine.runner.shard_runner import ShardRunner
from relight.engine.runner.tables import Tables
from relight.engine.runner.worker import Worker
from relight.engine.scheduler.aging import Aging
from relight.engine.scheduler.pooled_sequence import EncoderSequence, EveryTokenSequence
from relight.engine.scheduler.scheduler import Scheduler
from relight.engine.scheduler.sequence import Sequence
from relight.engine.spec_decode.draft_length import FREE_TOKENS, DraftLength
from relight.engine.spec_decode.draft_model import DraftModelProposer
from relight.engine.spec_decode.ngram import NgramProposer
from relight.engine.spec_decode.passes import DraftPasses
from relight.engine.spec_decode.proposer import DeviceProposer, Proposer
from relight.engine.spec_decode.rounds import Rounds
from relight.engine.startup import memory
from relight.engine.startup.device import Platform
from relight.engine.startup.model import BlankModel
from relight.engine.startup.plan import find_head, max_logprobs, runner_class
from relight.engine.startup.rank_memory import RankMemory
from relight.engine.startup.warm_up import profile_run, warm_up_small_steps
from relight.engine.take_over import TakeOver
from relight.models.heads.base import BorrowingHead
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
    plan, tensor_size = held.plan, options.tensor_parallel_size
    outcomes = Outcomes(rendezvous) if rendezvous.seat.role == "decode" else None
    runner = runner_class(spec)(
        _start_shard(options, platform, held, functools.partial(memory.free_memory, torch.device("cpu"))),
        draft_model=held.models[1] if spec.draft_model else None,
        vocabulary=vocabulary,
        peers=WorkerChannel(rendezvous, range(1, tensor_size)),
        upstream=WorkerChannel(rendezvous, range(tensor_size, options.num_ranks)),
    )
    max_tokens = plan.max_num_batched_tokens
    if (kept or spec.is_encoder) and platform.device.type == "cuda":
        # It was the keeper that loaded the kernels of a large step, while it planned. An encoder's plan runs no step.
        num_logprobs = max_logprobs(options, spec)
        profile_run(runner, max_tokens=max_tokens, max_model_len=plan.max_model_len, max_logprobs=num_logprobs)
    # This also keeps an engine that can run no step at all from blaming that on a request.
    warm_up_small_steps(runner, plan.max_model_len)
    num_graphs = _capture_graphs(runner, max_tokens, held.notices) if platform.graphs else 0
    runner.end_warm_up()
    torch.cuda.empty_cache()

    config = held.store.layout.config
    cache = (
        NoCache(config, 0, 0)
        if spec.is_encoder
        else make_cache_manager(config, plan.num_pages, max_tokens, held.headers)
    )
    scheduler = Scheduler(
        cache,
        max_num_seqs=plan.max_num_seqs,
        max_num_batched_tokens=max_tokens,
        rope=spec.rope,
        vision=spec.vision,
        sequence_class=_sequence_class(spec),
        num_stages=options.pipeline_parallel_size,
        max_loras=runner.forward.inputs.max_loras,
        aging=Aging() if options.interactive else None,
        batch_share=0.5 if options.interactive else 1.0,
        grammars=runner.grammars,
        speculation=_make_rounds(options, platform, held, cache) if options.max_drafts else None,
        connector=_make_connector(options, platform, cache, runner.shard.kv_transfer, outcomes),
    )
    inspection = Inspection(runner.shard, rendezvous, held.check_weights)
    engine = Engine(
        scheduler,
        runner,
        max(platform.steps_in_flight, options.pipeline_parallel_size),
        take_over=TakeOver(cache, runner.shard.host, held.headers, inspection, rendezvous),
        peak_memory=lambda: memory.peak_memory(platform.device) + held.shared_device_bytes,
        wake_sockets=[outcomes.socket] if outcomes else [],
    )
    return engine, _ready(held, platform, num_graphs)


def _sequence_class(spec: ModelSpec) -> type[Sequence]:
    if spec.is_encoder:
        return EncoderSequence
    return EveryTokenSequence if spec.pooler and spec.pooler.reads_every_token else Sequence


def _capture_graphs(runner: Runner, max_tokens: int, notices: list[str]) -> int:
    """Capture the graphs, unless a model of transformers' waits for the device. Return how many there are."""
    forwards = [runner.forward, runner.draft.forward] if runner.draft else [runner.forward]
    foreign = [forward for forward in forwards if forward.model.spec.fallback]
    for forward in foreign:
        if place := find_wait(forward.model, forward.inputs):
            notices.append(
                f"there are no CUDA graphs, so small steps are several times slower: {forward.model.spec.architecture} "
                f"waits for the GPU in the middle of a step, at {place}"
            )
            return 0
    try:
        return runner.capture_graphs(max_tokens)
    except RuntimeError as error:  # torch cannot undo a capture that broke off, so this process must not serve
        if not foreign or is_out_of_memory(error):
            raise
        raise StartupError(
            f"{foreign[0].model.spec.architecture} cannot be captured in a CUDA graph ({brief(error)}); "
            "start with --enforce-eager"
        ) from None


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
    return worker, _ready(held, platform, 0)


def _start_shard(
    options: EngineOptions, platform: Platform, held: RankMemory, free_on_host: Callable[[], int]
) -> ShardRunner:
    """Do the last of what a rank can do alone, and connect it to the others."""
    model, store, plan, rendezvous = held.models[0], held.store, held.plan, platform.rendezvous
    slots = LoRASlots(model, options.lora_limits) if options.enable_lora else None
    if platform.device.type == "cuda":
        overrun = 2 * (model.spec.vision.min_chunk - 1) if model.spec.vision else 0
        overrun += plan.max_model_len if model.spec.is_encoder else 0
        for blank in held.blanks:
            blank.warm_up(plan.max_num_batched_tokens + overrun, LOGIT_ROWS)
        if slots:
            slots.warm_up(plan.max_num_batched_tokens + overrun)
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


def _make_connector(
    options: EngineOptions, platform: Platform, cache: KVCacheManager, transfer: KVTransfer, outcomes: Outcomes | None
) -> HandOverConnector | None:
    if isinstance(transfer, KVSender):
        return HandOverConnector(cache, source=transfer.source, lease_period=platform.step_timeout)
    if outcomes:
        timeout = platform.step_timeout / 3
        return HandOverConnector(cache, outcomes=outcomes, num_ranks=options.num_ranks, pull_timeout=timeout)
    return None


def _ready(held: RankMemory, platform: Platform, num_graphs: int) -> Ready:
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
        num_graphs=num_graphs,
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


def _make_rounds(options: EngineOptions, platform: Platform, held: RankMemory, cache: KVCacheManager) -> Rounds:
    proposer: Proposer = NgramProposer(options.ngram_lengths)
    max_length = min(options.speculative_max_model_len or MAX_POSITIONS, held.plan.max_model_len)
    if held.blanks[1:]:
        target, drafter = held.blanks
        spec, passes = drafter.model.spec, DraftPasses.of(drafter.model.spec, options.max_drafts)
        borrowed = spec.vocab_size * spec.hidden_size * platform.dtype.itemsize
        read = drafter.active_bytes + (borrowed if isinstance(drafter.model, BorrowingHead) else 0)
        cost = read / target.active_bytes / (options.max_drafts if passes.drafts_at_once else 1)
        proposer = DeviceProposer(passes, cost) if spec.as_head else DraftModelProposer(cache.config, passes, cost)
        max_length = min(max_length, spec.max_positions)
    length = DraftLength(held.plan.max_num_seqs, options.max_drafts, proposer.cost, FREE_TOKENS[platform.device.type])
    return Rounds(
        proposer,
        cache,
        options.max_drafts,
        length=length if options.adaptive_drafting else None,
        max_length=max_length,
        max_load=options.speculative_disable_by_batch_size,
    )
