"""Which recurrent states are found again, and what happens when there is room for few of them."""

import random

import pytest

from relight.engine.kv import policies
from tests.support.engines import record
from tests.support.simulation import Simulation, alone

STATE, TAIL = 37, 8  # pages, where a block of 64 tokens is one; Qwen3.8 27B is like that
SIZES = {"block_size": 64, "budget": 2048, "in_flight": 2, "max_num_seqs": 64, "recurrent": (STATE, TAIL)}


def text(length, seed):
    return random.Random(seed).choices(range(10, 1000), k=length)


def run(simulation, *records):
    """Run these records together, and return how much of each one's prompt was found in the cache."""
    for each in records:
        simulation.submit(each)
    while len(simulation.scheduler) or simulation.steps_in_flight:
        simulation.advance()
    assert [simulation.outputs[each.id] for each in records] == list(map(alone, records))
    return [simulation.cached[each.id] for each in records]


@pytest.fixture
def roomy():
    return Simulation(num_blocks=4000, **SIZES)


@pytest.mark.parametrize("output_len", [1, 17, 100])
@pytest.mark.parametrize("prompt_len", [15, 64, 300])
def test_a_turn_that_only_appends_goes_on_from_the_last_state_of_the_turn_before(roomy, prompt_len, output_len):
    run(roomy, first := record(text(prompt_len, "chat"), output_len))
    computed = prompt_len + output_len - 1
    assert run(roomy, record(first.prompt + alone(first) + text(90, "next"), 1)) == [computed - computed % 16]


@pytest.mark.parametrize("prompt_len", [128, 129, 159, 160, 191])
def test_a_turn_that_rewrites_the_generation_prompt_goes_on_from_just_before_it(roomy, prompt_len):
    run(roomy, first := record(text(prompt_len, "chat"), 200))
    [found] = run(roomy, record(first.prompt[:-32] + text(90, "next"), 1))
    assert prompt_len - 32 - 64 < found <= prompt_len - 32


@pytest.mark.parametrize("drafter", [None, "model"])
@pytest.mark.parametrize("output_len", range(200, 280, 13))
def test_a_turn_that_rewrites_the_end_of_the_reply_goes_on_from_just_before_it(output_len, drafter):
    simulation = Simulation(num_blocks=150, drafter=drafter, accuracy=0.9, max_drafts=15, **SIZES)
    for seed in range(4):  # these fill the cache
        run(simulation, record(text(100, seed), 1))
    run(simulation, first := record(text(100, "chat"), output_len))
    [found] = run(simulation, record(first.prompt + alone(first)[:-31] + text(90, "next"), 1))
    assert 100 + output_len - 128 < found


@pytest.mark.parametrize("together", [True, False])
def test_a_shared_prefix_is_found_by_all_but_the_first_two_prompts(roomy, together):
    records = [record(text(300, "system") + text(200, number), 5) for number in range(20)]
    found = run(roomy, *records) if together else [run(roomy, each)[0] for each in records]
    assert found == [0, 0] + [256] * 18


def test_prompts_wait_for_a_long_shared_prefix_that_is_under_way(roomy):
    prefix = text(7000, "system")
    roomy.submit(record(prefix + text(200, "first"), 5))
    for _ in range(2):
        roomy.advance()
    assert run(roomy, *(record(prefix + text(200, number), 5) for number in range(5))) == [6976] * 5


@pytest.mark.parametrize("prompt_len", [9, 16, 17, 64, 90, 2048])
def test_samples_start_together_from_the_last_state_within_their_prompt(roomy, prompt_len):
    found = run(roomy, *(record(text(prompt_len, "samples"), 3, seed=seed) for seed in range(12)))
    assert found == [0] + [(prompt_len - 1) // 16 * 16] * 11
    assert roomy.now <= 6  # steps


def test_a_long_sequence_can_be_resumed_at_regular_intervals(roomy, monkeypatch):
    monkeypatch.setattr(policies, "RESUME_INTERVAL", 1024)
    run(roomy, record(document := text(5000, "long"), 1))
    assert run(roomy, record(document[:3500], 1)) == [3072]


def test_a_long_reply_leaves_no_more_than_three_states_behind(roomy):
    run(roomy, record(text(10, "short"), 500))
    assert roomy.cache.pool.num_pages - roomy.cache.pool.num_blank <= 8 + 3 * STATE


def test_the_host_tier_gives_a_state_back():
    simulation = Simulation(num_blocks=100, host_blocks=2000, **SIZES)
    for seed in range(4):
        run(simulation, record(text(2500, seed), 20))
    assert run(simulation, record(text(2500, 0), 20)) == [2496]
    assert simulation.cache.num_restored_pages >= STATE


def test_short_requests_copy_no_state_to_the_host_but_that_of_their_shared_prefix():
    simulation = Simulation(num_blocks=300, host_blocks=2000, **SIZES)
    run(simulation, *(record(text(2560, "system") + text(100, number), 70) for number in range(30)))
    assert simulation.scheduler.load().preemptions == 0
    assert 0 < len(simulation.host) < 40 + 30 * 3 + 4 * STATE  # The first found no shared state, and has three.


def test_shared_prefixes_are_found_in_a_cache_that_is_always_full():
    simulation = Simulation(num_blocks=700, **SIZES)
    found = run(simulation, *(record(text(640, number % 2) + text(99, number), 20 + number) for number in range(60)))
    assert found.count(640) >= 60 - 2 * 3


def test_a_sequence_that_is_alone_lets_go_of_a_shared_state_that_it_has_no_room_for():
    simulation = Simulation(num_blocks=8, **SIZES)
    run(simulation, *(record(text(128, "system") + text(200, number), 100) for number in range(3)))
    assert simulation.scheduler.load().preemptions == 0


def test_the_state_before_a_generation_prompt_outlasts_the_states_of_many_replies():
    simulation = Simulation(num_blocks=12 * (4 * STATE + TAIL), **SIZES)
    first_turns = [record(text(300, number), 150 + 10 * number) for number in range(12)]
    run(simulation, *first_turns)
    assert run(simulation, *(record(each.prompt[:-4] + text(90, "next"), 1) for each in first_turns)) == [256] * 12


def test_running_sequences_in_a_full_cache_copy_no_state_to_the_host():
    simulation = Simulation(num_blocks=8 * (STATE + TAIL + 8), host_blocks=2000, **SIZES)
    for seed in range(8):
        simulation.submit(record(text(10, seed), 400))
    for _ in range(390):
        simulation.advance()
    assert simulation.scheduler.load().running == 8
    assert not simulation.host


@pytest.mark.parametrize("extra_states", [0, 1, 3])
def test_with_room_for_few_states_sequences_take_turns_and_little_is_computed_twice(extra_states):
    simulation = Simulation(num_blocks=12 + extra_states * (STATE + TAIL), **SIZES)
    run(simulation, *(record(text(30 + number, number), 50) for number in range(60)))
    assert simulation.computed < 1.1 * sum(30 + number + 49 for number in range(60))
