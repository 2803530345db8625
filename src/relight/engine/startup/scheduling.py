"""Puts an engine's scheduler together, with the features that its options ask for."""

from relight.core.options import EngineOptions
from relight.core.rope import MAX_POSITIONS
from relight.engine.kv.manager import KVCacheManager
from relight.engine.kv_transfer.base import KVTransfer
from relight.engine.kv_transfer.connector import HandOverConnector
from relight.engine.kv_transfer.receiver import Outcomes
from relight.engine.kv_transfer.sender import KVSender
from relight.engine.runner.runner import Runner
from relight.engine.scheduler.aging import Aging
from relight.engine.scheduler.scheduler import Scheduler
from relight.engine.spec_decode.draft_length import FREE_TOKENS, DraftLength
from relight.engine.spec_decode.draft_model import DraftModelProposer
from relight.engine.spec_decode.ngram import NgramProposer
from relight.engine.spec_decode.passes import DraftPasses
from relight.engine.spec_decode.proposer import DeviceProposer, Proposer
from relight.engine.spec_decode.rounds import Rounds
from relight.engine.startup.device import Platform
from relight.engine.startup.model_kind import model_kind
from relight.engine.startup.rank_memory import RankMemory
from relight.models.heads.base import BorrowingHead


def make_scheduler(
    options: EngineOptions, platform: Platform, held: RankMemory, runner: Runner, outcomes: Outcomes | None
) -> Scheduler:
    """Make the scheduler for `runner`. Only a decode engine has the `outcomes` of pulls."""
    spec, plan = runner.model.spec, held.plan
    kind = model_kind(spec)
    cache = kind.make_cache(held.store.layout.config, plan, held.headers)
    return Scheduler(
        cache,
        max_num_seqs=plan.max_num_seqs,
        max_num_batched_tokens=plan.max_num_batched_tokens,
        rope=spec.rope,
        vision=spec.vision,
        sequence_class=kind.sequence_class,
        num_stages=options.pipeline_parallel_size,
        max_loras=runner.forward.inputs.max_loras,
        aging=Aging() if options.interactive else None,
        batch_share=0.5 if options.interactive else 1.0,
        grammars=runner.grammars,
        speculation=_make_rounds(options, platform, held, cache) if options.max_drafts else None,
        connector=_make_connector(options, platform, cache, runner.shard.kv_transfer, outcomes),
    )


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


def _make_connector(
    options: EngineOptions, platform: Platform, cache: KVCacheManager, transfer: KVTransfer, outcomes: Outcomes | None
) -> HandOverConnector | None:
    if isinstance(transfer, KVSender):
        return HandOverConnector(cache, source=transfer.source, lease_period=platform.step_timeout)
    if outcomes:
        timeout = platform.step_timeout / 3
        return HandOverConnector(cache, outcomes=outcomes, num_ranks=options.num_ranks, pull_timeout=timeout)
    return None
