"""The real scheduler, over a model of the device."""

import math
import random

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from relight.engine.kv import policies
from relight.engine.scheduler.sequence import Sequence
from relight.engine.step import Result
from tests.support.engines import record
from tests.support.simulation import DYNAMIC, FULL, LONGROPE, MIXED_GROUPS, Simulation, alone, random_records


@settings(
    max_examples=700, derandomize=True, deadline=None, database=None, phases=[Phase.generate]
)  # shrinking takes minutes
@given(
    seed=st.integers(0, 2**32),
    num_blocks=st.integers(2, 9),
    block_size=st.sampled_from([1, 2, 4, 8, 32]),
    max_num_seqs=st.integers(1, 8),
    budget=st.sampled_from([1, 2, 7, 64]),
    in_flight=st.sampled_from([1, 2]),
    stages=st.sampled_from([1, 1, 1, 2, 3]),
    host_blocks=st.sampled_from([0, 1, 4, 50]),
    rope=st.sampled_from([None, None, DYNAMIC, LONGROPE]),
    aging=st.booleans(),
    drafter=st.sampled_from([None, "ngram", "model", "model", "mtp", "dflash"]),
    groups=st.sampled_from([FULL, FULL, *MIXED_GROUPS]),
    recurrent=st.sampled_from([(0, 0), (0, 0), (1, 1), (5, 2)]),
)
def test_every_sequence_finishes_and_every_block_comes_back(seed, **sizes):
    check_a_random_run(random.Random(seed), sizes, max_len=60, num_steps=80)


@pytest.mark.parametrize("seed", range(20))
def test_so_do_sequences_that_are_long_enough_to_keep_every_kind_of_state(seed, monkeypatch):
    monkeypatch.setattr(policies, "RESUME_INTERVAL", 64)
    rng = random.Random(seed)
    choices = {
        "block_size": [16, 32],
        "num_blocks": [8, 15, 40],
        "budget": [7, 40, 512],
        "in_flight": [1, 2],
        "stages": [1, 1, 2],
        "host_blocks": [0, 6, 50],
        "drafter": [None, "ngram", "model", "mtp", "dflash"],
        "recurrent": [(1, 1), (5, 2), (12, 3)],
    }
    check_a_random_run(rng, {name: rng.choice(each) for name, each in choices.items()}, max_len=230, num_steps=40)


def check_a_random_run(rng, sizes, max_len, num_steps):
    # A limit on the load turns drafting off and on, and so do random step times.
    drafting = {"max_drafts": rng.choice([1, 3, 15]), "adaptive": rng.random() < 0.3}
    simulation = Simulation(**sizes, **drafting, draft_limits={"max_load": rng.randrange(4)})
    simulation.seconds = lambda _: rng.random()
    capacity = min(simulation.longest, max_len)
    stems = [rng.choices([1, 2], k=capacity) for _ in range(2)]
    aborted = set()
    for _ in range(num_steps):
        if rng.random() < 0.2:
            for each in random_records(rng, capacity, stems):
                simulation.submit(each)
        if simulation.records and rng.random() < 0.1:
            victim = rng.choice(list(simulation.records))
            simulation.scheduler.abort(victim)
            aborted |= {victim} - set(simulation.finished)
        if rng.random() < 0.02:
            simulation.run_out_of_memory(rng)
        simulation.advance()
    simulation.drain()

    assert set(simulation.finished) == simulation.records.keys() - aborted
    for each in simulation.records.values():
        output, expected = simulation.outputs[each.id], alone(each)
        assert output == (expected[: len(output)] if each.id in aborted else expected)
        if each.sampling.prompt_logprobs is not None and each.id not in aborted:
            assert simulation.scored[each.id] == list(range(1, len(each.prompt)))


@pytest.mark.parametrize("prompt_len", [2, 8, 9, 11])
@pytest.mark.parametrize("in_flight", [1, 2])
def test_samples_compute_their_prompt_once(prompt_len, in_flight):
    simulation = Simulation(num_blocks=32, in_flight=in_flight)
    for seed in range(6):
        simulation.submit(record([1] * prompt_len, 1, seed=seed))
    simulation.drain()
    assert simulation.computed == prompt_len + 5


@pytest.mark.parametrize("stages", [2, 4])
def test_a_pipeline_has_an_equal_step_in_every_stage(stages):
    simulation, steps = Simulation(num_blocks=200, max_num_seqs=12, budget=64, stages=stages), []
    for seed in range(12):
        simulation.submit(record([1, 2], 40, seed=seed))
    for _ in range(30):
        simulation.advance()
        steps.append([len(step.chunks) for step, _ in simulation.steps_in_flight])
    assert steps[-15:] == [[12 // stages] * (stages - 1)] * 15  # and the one that has just been committed


def test_a_pipeline_has_a_round_in_every_stage():
    simulation = Simulation(num_blocks=200, budget=64, stages=3, drafter="model")
    for seed in range(6):
        simulation.submit(record([1, 2], 60, seed=seed))
    for _ in range(20):
        simulation.advance()
    drafts = [[len(chunk.drafts) for chunk in step.chunks] for step, _ in simulation.steps_in_flight]
    assert drafts == [[4, 4], [4, 4]]  # and the one that has just been committed


def test_a_sequence_goes_on_when_the_owner_of_its_prefix_is_aborted():
    simulation = Simulation(budget=64, in_flight=2)
    owner, waiter = (simulation.submit(record([1] * 20, 3)) for _ in range(2))
    simulation.advance()
    assert simulation.computed == 20
    simulation.scheduler.abort(owner.id)
    simulation.drain()
    assert simulation.finished == [waiter.id]


def test_only_the_same_salt_finds_cached_blocks():
    simulation, found = Simulation(), []
    for salt in b"a", b"b", b"a":
        each = simulation.submit(record([1] * 10, 1, salt=salt))
        while len(simulation.scheduler):
            simulation.advance()
        found.append(simulation.cached[each.id])
    assert found == [0, 0, 9]


@pytest.mark.parametrize(
    ("rope", "expected"),
    [(None, [0, 4, 4, 4, 8]), (DYNAMIC, [0, 4, 0, 0, 8]), (LONGROPE, [0, 4, 0, 4, 8])],
    ids=["plain", "dynamic", "longrope"],
)
def test_blocks_are_shared_exactly_where_the_frequencies_are_the_same(rope, expected):
    simulation, found = Simulation(rope=rope), []
    for prompt in [1] * 4, [1] * 4 + [2] * 2, [1] * 7, [1] * 4 + [2] * 5, [1] * 4 + [2] * 5:
        each = simulation.submit(record(prompt, 1))
        while len(simulation.scheduler):
            simulation.advance()
        found.append(simulation.cached[each.id])
    assert found == expected


@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.parametrize(("max_tokens", "computed"), [(3, 6), (4, 6 + 7), (9, 6 + 12)])
def test_a_longrope_sequence_past_the_native_length_is_computed_again_once(in_flight, max_tokens, computed):
    simulation = Simulation(rope=LONGROPE, in_flight=in_flight)
    simulation.submit(record([1] * 4, max_tokens))
    simulation.drain()
    assert (simulation.computed, simulation.scheduler.load().preemptions) == (computed, 0)


def test_a_full_cache_preempts_the_newest_sequence():
    simulation = Simulation(num_blocks=4)
    oldest, newest = (simulation.submit(record([token] * 4, 12)) for token in (1, 2))
    simulation.drain()
    assert simulation.scheduler.load().preemptions == 1
    assert simulation.finished == [oldest.id, newest.id]


def test_a_lower_priority_value_runs_first():
    simulation = Simulation(max_num_seqs=1)
    records = [simulation.submit(record([1, 2], 2, priority=priority)) for priority in (0, 5, -1, 0)]
    simulation.drain()
    assert simulation.finished == [records[index].id for index in (2, 0, 3, 1)]


def test_running_sequences_keep_decoding_through_a_long_prefill():
    simulation = Simulation(budget=5)
    short = simulation.submit(record([1], 20))
    simulation.submit(record([2] * 32, 1))
    for _ in range(8):
        simulation.advance()
    assert len(simulation.outputs[short.id]) == 8


def test_logits_that_are_not_finite_end_that_sequence_alone_and_publish_nothing():
    scheduler = Simulation().scheduler
    for token in 1, 2:
        scheduler.submit(record([token] * 9, 5))
    step = scheduler.schedule()
    progress = scheduler.commit(step, [Result(1, math.nan), Result(1, -0.5)])
    assert [(item.token, item.finish) for item in progress] == [(None, "error"), (1, None)]
    keys = [Sequence(record([token] * 9), 4).kv.key(4) for token in (1, 2)]
    assert [block is not None for block in scheduler.cache.pool.find(0, keys)] == [False, True]


@pytest.mark.parametrize("room", [{"max_num_seqs": 4}, {"num_blocks": 8}], ids=["rows", "blocks"])
def test_a_call_of_many_does_not_keep_another_waiting(room):
    simulation = Simulation(**room)
    many = [simulation.submit(record([1] * 3, 25, seed=seed, call=1)) for seed in range(100)]
    for _ in range(5):
        simulation.advance()
    other = simulation.submit(record([2] * 6, 2, call=2))
    for _ in range(6):
        simulation.advance()
    assert simulation.finished == [other.id]
    simulation.drain()
    assert len(simulation.finished) == len(many) + 1


def test_a_stream_of_small_calls_does_not_starve_a_large_one():
    simulation = Simulation(max_num_seqs=2)
    many = {simulation.submit(record([1], 2, call=0)).id for _ in range(10)}
    for call in range(1, 60):
        simulation.submit(record([2], 2, call=call))
        simulation.submit(record([2], 2, call=-call))
        simulation.advance()
    assert many <= set(simulation.finished)


@pytest.mark.parametrize(("host_blocks", "cached"), [(0, 0), (64, 29)])
def test_evicted_blocks_come_back_from_the_host_tier(host_blocks, cached):
    simulation = Simulation(num_blocks=8, host_blocks=host_blocks)
    for token in 1, 2, 1:
        last = simulation.submit(record([token] * 30, 1))
        while len(simulation.scheduler):
            simulation.advance()
    assert simulation.cached[last.id] == cached


def test_in_a_steady_run_no_step_waits_for_a_save():
    simulation, steps = Simulation(num_blocks=64, budget=16, host_blocks=32), []
    run, simulation.run = simulation.run, lambda step: steps.append(step) or run(step)
    for token in range(3, 60):
        simulation.submit(record([token] * 12, 3))
    simulation.drain()
    assert sum(len(step.kv.saves_ahead) for step in steps) > 100
    assert not any(step.kv.copies for step in steps)


def with_a_full_cache(**settings):
    """Return an idle simulation in which each new block evicts one, and the list that its next steps will go to."""
    simulation, steps = Simulation(**settings), []
    for token in range(3, 60):
        simulation.submit(record([token] * 12, 3))
    while len(simulation.scheduler):
        simulation.advance()
    run, simulation.run = simulation.run, lambda step: steps.append(step) or run(step)
    return simulation, steps


def test_when_all_sequences_take_a_block_at_once_the_saves_are_spread_over_the_next_steps():
    simulation, steps = with_a_full_cache(num_blocks=160, budget=64, host_blocks=160, max_num_seqs=16)
    for token in range(60, 76):
        simulation.submit(record([token] * 4, 18))
    simulation.drain()
    # The 16 sequences take a block in every fourth step.
    assert [len(step.kv.saves_ahead) for step in steps[1:13]] == [8, 8, 0, 0] * 3
    assert not any(step.kv.copies for step in steps)


def test_a_long_prompt_does_not_wait_until_all_that_it_evicts_is_saved():
    simulation, steps = with_a_full_cache(num_blocks=64, budget=16, host_blocks=64)
    simulation.submit(record(list(range(3, 203)), 1))
    simulation.drain()
    assert len(steps[0].kv.saves_ahead) > 30
    assert not any(step.kv.copies for step in steps)
