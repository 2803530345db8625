"""A model with recurrent layers gives the same outputs however its states come about."""

import itertools

import pytest
import torch
from msgspec.structs import replace

from relight import StartupError
from tests.support.checkpoints import ids, save_llama
from tests.support.engines import MODES, LocalEngine, record
from tests.support.families import errors, save_variant, wandering
from tests.support.handover import Pair
from tests.support.oracle import NEAR_TIE, Oracle
from tests.support.processes import wait_until
from tests.support.samplings import FEW, check_same, records, vocabulary_of
from tests.support.split_engine import split_engine

OUTPUT = 35
PROMPTS = [ids(length) for length in (1, 15, 16, 17, 64, 150)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_variant(tmp_path_factory.mktemp("hybrid"), "qwen3.5")


@pytest.fixture(scope="module")
def check(folder):
    oracle = Oracle(folder)

    def check(engine, prompts=PROMPTS, **sampling):
        outcomes = engine.run([wandering(prompt, OUTPUT, **sampling) for prompt in prompts])
        runs = [(prompt, each.tokens, each.logprobs) for prompt, each in zip(prompts, outcomes, strict=True)]
        assert {len(outcome.tokens) for outcome in outcomes} == {OUTPUT}
        assert errors(oracle, runs).max() < NEAR_TIE
        return outcomes

    return check


@pytest.fixture(params=["overlapped", pytest.param("gpu", marks=pytest.mark.gpu)])
def mode(request):
    return MODES[request.param]


@pytest.fixture
def start(folder, mode):
    return lambda **options: LocalEngine(folder, **mode | options)


def found(outcomes):
    return [outcome.progress[0].num_cached for outcome in outcomes]


@pytest.mark.parametrize("options", [{"max_num_batched_tokens": 7}, {"block_size": 64}], ids=["odd", "large blocks"])
def test_chunks_hits_and_samples(start, check, options):
    engine = start(kv_cache_tokens=16384, **options)
    *_, last = check(engine)
    again = check(engine, [PROMPTS[-1] + last.tokens + ids(9), PROMPTS[-1], ids(40), ids(40)])
    assert found(again) == [176, 144, 0, 32]


def test_200_requests_finish_with_room_for_the_states_of_one(start, folder):
    def many():
        return [record(ids(10 + seed % 25, seed), 4, temperature=1.0, seed=seed) for seed in range(200)]

    cramped = start(kv_cache_tokens=48)
    config = cramped.scheduler.cache.config
    assert cramped.scheduler.cache.pool.num_pages < 2 * sum(config.recurrent)
    check_same(cramped.run(many()), start(kv_cache_tokens=65536).run(many()))


def test_preemption_and_the_host_tier(start, check):
    engine = start(kv_cache_tokens=640, swap_space=0.01)
    (host := engine.engine.runner.shard.host).grow(10**6)
    wait_until(lambda: host.num_pages > 500)
    prompts = [*PROMPTS, *(ids(30, seed) for seed in range(1, 7))]
    check(engine, prompts)
    assert found(check(engine, PROMPTS[-1:])) > [100]
    load = engine.scheduler.load()
    assert min(load.preemptions, load.restored_tokens) > 0


@pytest.mark.parametrize("drafter", ["ngram", "model"])
def test_drafts_leave_no_trace_in_a_state(start, check, drafter, tmp_path):
    draft = str(save_llama(tmp_path, num_hidden_layers=1)) if drafter == "model" else drafter
    engine = start(speculative_model=draft, adaptive_drafting=False, num_speculative_tokens=15)
    check(engine, allowed_ids=FEW[:2])
    load = engine.scheduler.load()
    assert (load.accepted_tokens < load.draft_tokens, load.accepted_tokens > 20) == (True, drafter == "ngram")


def test_every_kind_of_sampling_through_steps_that_run_out_of_memory(start, tiny):
    vocabulary = vocabulary_of(tiny)
    engine, launches = start(vocabulary=vocabulary), itertools.count()
    launch = engine.engine.runner.launch

    def launch_and_fail(step):
        pending = launch(step)  # so that it has written all that a step writes
        if next(launches) in (3, 20, 21):
            torch.empty(2**50, device=engine.store.buffer.device)
        return pending

    engine.engine.runner.launch = launch_and_fail
    check_same(engine.run(records()), start(vocabulary=vocabulary, kv_cache_tokens=16384).run(records()))
    assert engine.scheduler.num_retried_steps == 3


@pytest.mark.parametrize("way", ["mapped", "tcp"])
def test_a_hand_over_moves_the_last_state(folder, mode, way):
    pair = Pair(folder, way, **mode)
    for prompt in PROMPTS[1:]:
        before = pair.decode.scheduler.num_computed_tokens
        arrival = pair.finish(pair.offer(record(prompt, 5)))
        assert (arrival and arrival.error) is None
        assert pair.decode.scheduler.num_computed_tokens - before == len(prompt) % 16 + 4


def test_a_damaged_state_is_not_taken(folder):
    pair = Pair(folder, "mapped")
    handed = pair.offer(record(ids(40), 5))
    [alone] = LocalEngine(folder).run([replace(handed, output=[], offer=None)])
    [state] = handed.offer.blocks[-1]
    with torch.inference_mode():
        pair.prefill.store.as_pages()[state[0]][0, 3] ^= 1 << 30
    [outcome] = pair.decode.run([handed])
    assert outcome.progress[0].arrival.error == "the copy did not match its checksums"
    assert handed.output + outcome.tokens == alone.tokens


def test_a_state_of_another_type_is_not_taken_although_the_caches_are_alike(folder):
    pair = Pair(folder, "mapped", {"dtype": "float16"}, dtype="bfloat16", kv_cache_dtype="fp8")
    [outcome] = pair.decode.run([pair.offer(record(ids(40), 5))])
    assert "with torch.bfloat16 states and the decode engine's" in outcome.progress[0].arrival.error


def test_ranks_of_which_a_stage_has_no_attention(folder, check):
    with split_engine(folder, 2, 2) as engine:
        check(engine, PROMPTS[-2:])
        assert found(check(engine, PROMPTS[-1:])) == [144]


def test_a_cache_too_small_for_one_sequences_states_is_refused(folder):
    with pytest.raises(
        StartupError, match=r"less than one block of \d+ bytes and the recurrent states of one sequence"
    ):
        LocalEngine(folder, kv_cache_tokens=None, kv_cache_memory_bytes=40_000)
