"""Which of the blocks that a window leaves behind are still there when they are wanted, in a cache that is full."""

import random

import pytest

from relight.engine.kv import policies
from tests.support.engines import record
from tests.support.simulation import Simulation

WINDOW, NO_INTERVAL = 16, 10**6
SIZES = {"num_blocks": 120, "budget": 32, "in_flight": 2, "groups": [(WINDOW, 5), (0, 1)]}  # 480 tokens in every layer


def text(length, seed):
    return random.Random(seed).choices(range(10, 1000), k=length)


def num_cached(simulation, *prompts):
    """Run these prompts together, and return how much of each was found in the cache."""
    records = [simulation.submit(record(prompt, 3)) for prompt in prompts]
    while len(simulation.scheduler) or simulation.steps_in_flight:
        simulation.advance()
    return [simulation.cached[each.id] for each in records]


@pytest.fixture
def full(monkeypatch):
    monkeypatch.setattr(policies, "RESUME_INTERVAL", NO_INTERVAL)
    num_cached(simulation := Simulation(**SIZES), *(text(40, -seed) for seed in range(1, 14)))
    assert simulation.cache.pool.num_blank < 6
    return simulation


def test_long_documents_do_not_push_each_other_out(full):
    documents = text(800, "one"), text(600, "other")
    found = [num_cached(full, documents[turn % 2] + [3 + turn] * 10) for turn in range(4)]
    assert found == [[0], [0], [800], [600]]


def test_a_shared_prefix_is_kept_once_a_second_prompt_has_shown_where_it_ends(full):
    found = [num_cached(full, text(200, "shared") + [3 + turn] * 300) for turn in range(4)]
    assert found == [[0], [0], [200], [200]]


def test_prompts_that_come_together_compute_their_shared_prefix_once(full):
    assert num_cached(full, *(text(200, "shared") + [3 + turn] * 300 for turn in range(3))) == [0, 200, 200]


def test_a_prompt_does_not_wait_for_blocks_that_their_owner_has_left_behind(full):
    owner = full.submit(record(text(1500, "long"), 1))
    for _ in range(15):
        full.advance()
    short = full.submit(record(text(1500, "long")[:12], 1))
    full.drain()
    assert full.finished[-2:] == [short.id, owner.id]


def test_a_long_sequence_can_be_resumed_at_regular_intervals(full, monkeypatch):
    monkeypatch.setattr(policies, "RESUME_INTERVAL", 128)
    num_cached(full, document := text(900, "long"))
    assert num_cached(full, [*document[:700], 3]) == [640]


def test_the_host_tier_keeps_a_preempted_sequence_although_the_other_goes_on_for_long(monkeypatch):
    monkeypatch.setattr(policies, "RESUME_INTERVAL", NO_INTERVAL)
    simulation = Simulation(**SIZES | {"num_blocks": 60}, host_blocks=30)
    for seed in range(2):
        simulation.submit(record(text(560, seed), 300))
    simulation.drain()
    assert simulation.scheduler.load().preemptions > 0
    assert simulation.computed < 2 * (560 + 300) + 10


def test_a_long_prompt_starts_only_with_room_for_chunks_of_a_window():
    simulation = Simulation(num_blocks=12, budget=64, groups=[(WINDOW, 1)])
    simulation.submit(record(text(WINDOW + 4, "running"), 30))
    simulation.advance()
    long, sizes = simulation.submit(record(text(200, "long"), 1)), []
    run = simulation.run
    simulation.run = lambda step: (
        sizes.extend(len(c.tokens) for c in step.chunks if c.sequence_id == long.id) or run(step)
    )
    simulation.drain()
    assert min(sizes[:-1]) >= WINDOW
