"""An engine of several ranks gives the outputs of one."""

import pytest
import torch

from relight.engine.errors import StepTooLargeError
from relight.engine.runner.pending_step import UpstreamStep
from tests.support.checkpoints import ids, save_llama
from tests.support.engines import LocalEngine, record
from tests.support.samplings import blurred_copy, check_same, records, vocabulary_of
from tests.support.split_engine import split_engine

pytestmark = pytest.mark.timeout(120)

CRAMPED = {"kv_cache_tokens": 192, "max_num_batched_tokens": 47, "swap_space": 0.01}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("deep"), num_hidden_layers=3)


@pytest.fixture(scope="module")
def expected(deep):
    return LocalEngine(deep, vocabulary=vocabulary_of(deep)).run(records())


@pytest.mark.parametrize(
    ("tensor", "stages", "options"),
    [
        (2, 1, CRAMPED | {"platform": {"steps_in_flight": 2}}),
        (1, 3, CRAMPED),
        (2, 2, {}),
        pytest.param(6, 1, {}, marks=pytest.mark.slow),
        pytest.param(2, 3, CRAMPED, marks=pytest.mark.slow),
    ],
)
def test_every_kind_of_sampling_gives_the_same_output(deep, expected, tensor, stages, options):
    with split_engine(deep, tensor, stages, vocabulary=vocabulary_of(deep), **options) as engine:
        check_same(engine.run(records()), expected)
        load = engine.scheduler.load()
        assert bool(load.preemptions) == bool(load.restored_tokens) == bool(options)


@pytest.mark.parametrize(("tensor", "stages"), [(2, 1), (1, 2)])
@pytest.mark.parametrize("drafter", ["model", pytest.param("ngram", marks=pytest.mark.slow)])
def test_drafts_change_nothing(deep, expected, tmp_path, drafter, tensor, stages):
    drafter = blurred_copy(deep, tmp_path) if drafter == "model" else drafter
    options = {"speculative_model": str(drafter), "adaptive_drafting": False, "kv_cache_tokens": 512}
    with split_engine(deep, tensor, stages, vocabulary=vocabulary_of(deep), **options) as engine:
        check_same(engine.run(records()), expected)
        load = engine.scheduler.load()
        assert 0 < load.accepted_tokens < load.draft_tokens


def test_the_earlier_stages_get_their_next_steps_before_the_last_stage_takes_one_up(deep):
    with split_engine(deep, 1, 3) as engine:
        runner, events = engine.engine.runner, []
        launch, run = runner.launch, runner.forward.run
        runner.launch = lambda step: events.append(type(pending := launch(step))) or pending
        runner.forward.run = lambda host_input: events.append("run") or run(host_input)
        engine.run([record(ids(5, seed), 20) for seed in range(6)])
    prompts, filling, full = [UpstreamStep, "run"], [UpstreamStep] * 3, ["run", UpstreamStep] * 20
    assert events[:45] == prompts + filling + full


def test_the_rank_with_the_least_room_sizes_the_engine(deep):
    least = {"kv_cache_tokens": 64, "max_num_seqs": 3, "max_num_batched_tokens": 20}
    with split_engine(deep, 2, sizes={1: least}) as engine:
        ready = engine.ready
    assert (ready.cache_tokens, ready.max_model_len, ready.max_num_seqs, ready.max_num_batched_tokens) == (
        64,
        64,
        3,
        20,
    )


def test_a_step_that_other_ranks_have_begun_is_not_undone(deep):
    with split_engine(deep, 2) as engine:
        engine.engine.runner._sampler.sample = lambda *_: torch.empty(2**50)
        with pytest.raises(StepTooLargeError, match="a step of 30 tokens"):
            engine.run([record(ids(30))])
