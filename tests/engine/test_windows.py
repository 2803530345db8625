"""Sliding windows free their blocks, and every kind of reuse still gives what transformers computes."""

import pytest
from msgspec.structs import replace

from relight import StartupError
from relight.core.shard import max_stages
from relight.front.checkpoint.config import describe_model
from tests.support.checkpoints import ids, save_llama
from tests.support.engines import MODES, LocalEngine, record
from tests.support.families import WINDOW, errors, wandering
from tests.support.handover import Pair
from tests.support.oracle import NEAR_TIE, Oracle
from tests.support.processes import wait_until
from tests.support.samplings import FEW
from tests.support.split_engine import split_engine
from tests.support.windows import CACHE_TOKENS, LONGEST, OUTPUT, PROMPTS, QUICK, save_windowed


class Model:
    def __init__(self, folder, name):
        self.folder, self.name = save_windowed(folder, name), name
        self.oracle = Oracle(folder)
        self.sizes = {"kv_cache_tokens": CACHE_TOKENS[name], "max_model_len": LONGEST, "max_num_batched_tokens": 61}

    def check(self, engine, prompts=PROMPTS, **sampling):
        outcomes = engine.run([wandering(prompt, OUTPUT, **sampling) for prompt in prompts])
        runs = [(prompt, each.tokens, each.logprobs) for prompt, each in zip(prompts, outcomes, strict=True)]
        assert {len(outcome.tokens) for outcome in outcomes} == {OUTPUT}
        assert errors(self.oracle, runs).max() < NEAR_TIE
        return outcomes


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CACHE_TOKENS],
)
def model(request, tmp_path_factory):
    return Model(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(params=["overlapped", pytest.param("gpu", marks=pytest.mark.gpu)])
def options(request, model):
    return MODES[request.param] | model.sizes


def test_chunks_and_preemption_in_a_cache_too_small_for_every_layer(model, options):
    engine = LocalEngine(model.folder, **options)
    assert engine.ready.cache_tokens < engine.ready.max_model_len == LONGEST > 10 * WINDOW
    model.check(engine, [*PROMPTS, *(ids(30, seed) for seed in range(4, 12))])
    assert engine.scheduler.load().preemptions > 0


def test_a_prompt_is_scored_through_its_windows(model, options):
    [scored] = LocalEngine(model.folder, **options).run([record(text := ids(LONGEST), 0, prompt_logprobs=0)])
    assert errors(model.oracle, [(text[:1], text[1:], scored.prompt_logprobs)]).max() < NEAR_TIE


def test_the_next_turn_and_a_shared_beginning_are_found_in_the_cache(model, options):
    engine, prompt = LocalEngine(model.folder, **options), PROMPTS[0][:200]
    [first] = model.check(engine, [prompt])
    [second] = model.check(engine, [prompt + first.tokens + ids(9)])
    assert second.progress[0].num_cached == 240  # the last whole block of the first turn
    samples = model.check(engine, [ids(200, "shared")] * 3)
    assert samples[1].progress[0].num_cached == 199


def test_a_hit_ends_where_its_window_is_no_longer_cached(model, options):
    """The layers with a window have lost the beginning to the sequence's own later blocks."""
    engine = LocalEngine(model.folder, **options)
    model.check(engine, PROMPTS[:1])
    [outcome] = model.check(engine, [PROMPTS[0][:100]])
    assert outcome.progress[0].num_cached == 0


def test_the_host_tier_gives_back_the_blocks_that_a_window_freed(model, options):
    engine = LocalEngine(model.folder, **options, swap_space=0.01)
    (host := engine.engine.runner.shard.host).grow(10**6)
    wait_until(lambda: host.num_pages > 500)
    model.check(engine, [PROMPTS[0], PROMPTS[3]])
    outcomes = model.check(engine, [PROMPTS[0][:100], PROMPTS[1]])
    assert [outcome.progress[0].num_cached for outcome in outcomes] == [96, 288]
    assert engine.scheduler.load().restored_tokens > 0


@pytest.mark.parametrize("drafter", ["ngram", "itself", "another shape"])
def test_drafts_cross_the_edges_of_windows(model, options, drafter, tmp_path):
    drafting = {"speculative_model": "ngram", "adaptive_drafting": False, "num_speculative_tokens": 7}
    if drafter != "ngram":  # a draft model's layers are kept whole
        draft = model.folder if drafter == "itself" else save_llama(tmp_path, num_hidden_layers=1, head_dim=32)
        drafting |= {"speculative_model": str(draft), "kv_cache_tokens": LONGEST - 32}
    engine = LocalEngine(model.folder, **options | drafting)
    model.check(engine, **{"allowed_ids": FEW[:2]} if drafter == "ngram" else {})
    load = engine.scheduler.load()
    assert load.accepted_tokens > 0
    assert (load.accepted_tokens == load.draft_tokens) == (drafter == "itself")


def test_a_hand_over_moves_only_the_blocks_that_are_still_read(model, options):
    pair = Pair(model.folder, "mapped", **options)
    for prompt in PROMPTS:
        before = pair.decode.scheduler.num_computed_tokens
        handed = pair.offer(wandering(prompt, OUTPUT))
        assert min(map(len, handed.offer.blocks)) <= WINDOW // 16 + 2
        [outcome] = pair.decode.run([handed])
        pair.prefill.scheduler.abort(handed.id)
        assert outcome.progress[0].arrival.error is None
        assert pair.decode.scheduler.num_computed_tokens - before == OUTPUT - 1
        assert errors(model.oracle, [(prompt + handed.output, outcome.tokens, outcome.logprobs)]).max() < NEAR_TIE


def test_a_failed_hand_over_is_computed_within_the_same_small_cache(model):
    pair = Pair(model.folder, "tcp", **model.sizes)
    handed = pair.offer(wandering(PROMPTS[0], OUTPUT))
    swapped = replace(handed.offer, blocks=[blocks[::-1] for blocks in handed.offer.blocks])
    [outcome] = pair.decode.run([replace(handed, offer=swapped)])
    assert outcome.progress[0].arrival.error == "the copy did not match its checksums"
    assert errors(model.oracle, [(PROMPTS[0] + handed.output, outcome.tokens, outcome.logprobs)]).max() < NEAR_TIE


def test_ranks_whose_stages_have_different_kinds_of_layer(model):
    with split_engine(
        model.folder, 2, min(max_stages(describe_model(model.folder)), 2), **model.sizes | {"swap_space": 0.01}
    ) as engine:
        model.check(engine, PROMPTS[:2])


def test_the_length_limit_is_what_the_layers_without_a_window_can_hold(model):
    ready = LocalEngine(model.folder, kv_cache_tokens=CACHE_TOKENS[model.name]).ready
    # Of their 34 and 66 pages, the windows take 6 and 30. Nothing but its positions limits Mistral.
    # A block of the experts' Gemma takes two of its 63 pages for its wider heads.
    assert ready.max_model_len == {"gemma3": 36 * 16, "mistral": 1024}.get(model.name, 28 * 16)
    with pytest.raises(StartupError, match="max_model_len 400 does not fit the KV cache, which holds a sequence of 64"):
        LocalEngine(model.folder, kv_cache_tokens=64, max_model_len=400)
